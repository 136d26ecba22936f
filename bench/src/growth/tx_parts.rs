//! Where a tx step's time goes: its statements, added one at a time, and then the engine around them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sqlx::{AssertSqlSafe, Connection, PgPool};

use crate::compare::{WARM_UP, tx};
use crate::engines::{Contender, DEPOSIT, Durable, Durare, any_account};
use crate::load::{Until, drive, median, new_id};
use crate::stage::{POOL, Stage, pool};

const TIME: Until = Until::Elapsed(Duration::from_secs(2));
/// As many as the engine would open.
const TRANSACTIONS: usize = POOL as usize * 3 / 4;

/// Each has those before it too.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Part {
    Update,
    Checkpoint,
    Fence,
    Guard,
}

/// Three transactions on one connection, as for a workflow.
async fn by_hand(pool: PgPool, part: Part) -> Result<()> {
    let (mut connection, id, run) = (pool.acquire().await?, new_id(), fastrand::u32(1..=1_000));
    for step in 0..3 {
        let mut begin = "BEGIN ISOLATION LEVEL READ COMMITTED;".to_owned();
        if part >= Part::Fence {
            begin += &format!("SELECT durable.begin_tx_step_for('{run}', {run}, 1, {});", fastrand::u32(..));
        }
        if part >= Part::Guard {
            begin += "DECLARE guard CURSOR WITH HOLD FOR SELECT durable.refuse_commit()";
        }
        let mut tx = connection.begin_with(AssertSqlSafe(begin)).await?;
        sqlx::query(DEPOSIT).bind(any_account(crate::stage::ACCOUNTS)).execute(&mut *tx).await?;
        if part >= Part::Checkpoint {
            let seen = if part >= Part::Guard { "durable.allow_commit('guard', false)::int" } else { "1" };
            let insert = format!(
                "INSERT INTO durable.checkpoints (workflow_id, run_id, key, output, recorded_at, seen)
                 VALUES ($1, $1::uuid, $2, 'null', durable.now(), {seen}) ON CONFLICT DO NOTHING"
            );
            sqlx::query(AssertSqlSafe(insert)).bind(&id).bind(step.to_string()).execute(&mut *tx).await?;
        }
        tx.commit().await?;
    }
    Ok(())
}

async fn statements(part: Part) -> Result<f64> {
    let stage = Stage::new().await?;
    let pool = pool(stage.url()).await?;
    durable::Engine::builder(pool.clone()).migrate().await?;
    let held = "INSERT INTO durable.runs (id, run_id, origin, name, queue, status, created_at, worker, token)
                SELECT n, u, u, '', '', 'running', now(), 1, n FROM generate_series(1, 1000) n, gen_random_uuid() u";
    stage.sql(held).await?;
    let call = move || by_hand(pool.clone(), part);
    let (warm, done) = (drive(TRANSACTIONS, WARM_UP, call.clone()).await?, drive(TRANSACTIONS, TIME, call).await?);
    stage.expect("SELECT sum(cents) FROM public.accounts", 3 * (warm.calls + done.calls)).await?;
    Ok(3.0 * done.per_second())
}

async fn whole<C: Contender>() -> Result<f64> {
    let stage = Stage::new().await?;
    let engine = Arc::new(C::launch(stage.url(), false).await?);
    let (warm, done) = (tx(&engine, WARM_UP).await?, tx(&engine, TIME).await?);
    engine.stop().await?;
    stage.expect("SELECT sum(cents) FROM public.accounts", 3 * (warm.calls + done.calls)).await?;
    Ok(3.0 * done.per_second())
}

pub async fn all() -> Result<()> {
    let names = ["BEGIN, UPDATE, COMMIT", "and a checkpoint", "and the fence", "and the guard", "durable", "durare"];
    let mut figures = names.map(|_| Vec::new());
    for _ in 0..3 {
        for part in [Part::Update, Part::Checkpoint, Part::Fence, Part::Guard] {
            figures[part as usize].push(statements(part).await?);
        }
        figures[4].push(whole::<Durable>().await?);
        figures[5].push(whole::<Durare>().await?);
    }
    names.iter().zip(figures).for_each(|(name, figures)| println!("{name}: {:.0} steps/s", median(figures)));
    Ok(())
}
