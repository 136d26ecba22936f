//! Where the time of a step goes when one run has the engine to itself.

use std::time::Instant;

use anyhow::Result;
use durable::{Ctx, Engine, Failure, tx_step, workflow};
use sqlx::{Connection, PgConnection};

use crate::engines::{Contender, Durable, Durare};
use crate::load::{median, new_id};
use crate::stage::{Stage, pool};

const STEPS: u32 = 500;
/// They are short and many, so that a change in the machine's speed reaches every figure alike.
const ROUNDS: u64 = 15;

#[tx_step]
async fn ordinary(_tx: &mut PgConnection, _n: u32) -> sqlx::Result<()> {
    Ok(())
}

#[tx_step(batch = 256)]
async fn batched(_tx: &mut PgConnection, calls: &[u32]) -> sqlx::Result<Vec<()>> {
    Ok(vec![(); calls.len()])
}

#[workflow]
async fn tx_chain(cx: &mut Ctx<'_>, is_batched: bool) -> Result<(), Failure> {
    for n in 0..STEPS {
        if is_batched { batched(cx, n).await? } else { ordinary(cx, n).await? }
    }
    Ok(())
}

async fn repeat(connection: &mut PgConnection, sql: &'static str) -> Result<()> {
    for _ in 0..STEPS {
        sqlx::query(sql).bind(new_id()).execute(&mut *connection).await?;
    }
    Ok(())
}

pub async fn all() -> Result<()> {
    const INSERT: &str = "INSERT INTO keys VALUES ($1)";
    const CHECKPOINT: &str = "SELECT durable.write_checkpoint('held', 0, '', $1, 1, '0', 1, 'null', NULL, 0)";
    let stage = Stage::new().await?;
    let (ours, theirs) = (Durable::launch(stage.url(), false).await?, Durare::launch(stage.url(), false).await?);
    let engine = Engine::builder(pool(stage.url()).await?).register::<tx_chain>().launch().await?;
    let held = "
        CREATE TABLE keys (key text COLLATE \"C\" PRIMARY KEY);
        INSERT INTO durable.runs (id, run_id, origin, name, queue, status, created_at, worker, token)
        SELECT 'held', u, u, '', '', 'running', now(), 1, 0 FROM gen_random_uuid() u";
    // It has a database of its own, where no worker takes that run over.
    let by_hand = Stage::new().await?;
    Engine::builder(by_hand.pool.clone()).migrate().await?;
    by_hand.sql(held).await?;
    let mut connection = PgConnection::connect(by_hand.url()).await?;

    let names = ["an INSERT", "a fenced checkpoint", "durable", "durare", "an empty tx step", "the same, batched"];
    let mut figures = names.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for (part, figures) in figures.iter_mut().enumerate() {
            let began = Instant::now();
            match part {
                0 => repeat(&mut connection, INSERT).await?,
                1 => repeat(&mut connection, CHECKPOINT).await?,
                2 => ours.run(new_id(), STEPS).await?,
                3 => theirs.run(new_id(), STEPS).await?,
                _ => tx_chain::start(&engine, new_id(), part == 5).await?.result().await?,
            }
            figures.push(began.elapsed().as_secs_f64() * 1e6 / f64::from(STEPS));
        }
    }
    engine.shutdown().await;
    ours.stop().await.and(theirs.stop().await)?;
    let steps = ROUNDS * u64::from(STEPS);
    by_hand.expect(Durable::STEPS, steps).await?;
    stage.expect(Durable::STEPS, 3 * steps).await?;
    names.iter().zip(figures).for_each(|(name, figures)| println!("{name}: {:.0} µs", median(figures)));
    Ok(())
}
