//! The most that batched writes allow: the statements of `direct`, `queued` and `tx-batch` with no engine, in batches that never split.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgPool};

use crate::compare::{Conditions, WARM_UP, Workload, measure};
use crate::engines::{BATCH_OF_DEPOSITS, Contender, Durable, Durare, any_account};
use crate::load::{TASKS, Until, drive, median, new_id};
use crate::name;
use crate::stage::{ACCOUNTS, Stage, pool};

const TIME: Duration = Duration::from_secs(2);
/// Into how many batches the runs that are under way are divided. The best of these counts.
const BATCHES: [usize; 2] = [2, 4];
const PARTS: i32 = 100;

static TURN: AtomicI32 = AtomicI32::new(0);

/// Some runs, each of whose ids is its run id too. In the statements, `$1` is the ids, `$2` the tokens and `$3` a step's key.
struct Batch {
    ids: Vec<String>,
    tokens: Vec<i64>,
}

/// An array that has this value for each run.
fn each(value: &str) -> String {
    format!("array_fill({value}, ARRAY[cardinality($1::text[])])")
}

struct Statements {
    start: Arc<str>,
    step: Arc<str>,
    last_step: Arc<str>,
    batched_step: Arc<str>,
    finish: Arc<str>,
}

impl Statements {
    fn new() -> Self {
        let [ids, word, json, key] =
            ["$1, $1::uuid[]", &each("'w'::text"), &each("'null'::text"), &each("$3::text")].map(String::from);
        let [one, took, no_text] = ["1", "interval '0'", "NULL::text"].map(each);
        let (priority, worker, completed) = (each("0::smallint"), each("$2::bigint"), each("'completed'::text"));
        let outputs = format!("{ids}, {word}, {key}, {one}, {took}, $2, {json}, {one}, {one}");
        let step = format!("durable.write_outputs('{{1}}', $2, {outputs})");
        let finish = format!("durable.finish_runs({ids}, $2, {completed}, {json}, '{{}}')");
        Self {
            start: format!(
                "SELECT durable.insert_runs({ids}, {word}, {word}, {no_text}, {priority}, {json}, {worker}, '{{}}')"
            )
            .into(),
            step: format!("SELECT {step}").into(),
            last_step: format!("SELECT CASE WHEN {step} THEN 'busy' <> ALL ({finish}) ELSE false END").into(),
            batched_step: format!(
                "SELECT count(*) = 0 AND durable.allow_commit('guard', true) FROM durable.store_outputs({outputs})"
            )
            .into(),
            finish: format!("SELECT 'busy' <> ALL ({finish}), $3::text").into(),
        }
    }
}

/// The engine's functions wait only briefly for a lock, even for that of a table which is being extended.
fn unless_timed_out<T>(result: sqlx::Result<T>) -> sqlx::Result<Option<T>> {
    match result {
        Err(sqlx::Error::Database(error)) if error.code().is_some_and(|code| code == "55P03") => Ok(None),
        result => result.map(Some),
    }
}

impl Batch {
    async fn start(connection: &mut PgConnection, sql: &Statements, runs: usize, is_queued: bool) -> Result<Self> {
        let ids: Vec<String> = std::iter::repeat_with(new_id).take(runs).collect();
        let start =
            || sqlx::query_scalar(AssertSqlSafe(sql.start.clone())).bind(&ids).bind((!is_queued).then_some(1_i64));
        let tokens = loop {
            if let Some(tokens) = unless_timed_out(start().fetch_one(&mut *connection).await)? {
                break tokens;
            }
        };
        if !is_queued {
            return Ok(Self { ids, tokens });
        }
        let mut claimed = Vec::<(String, i64)>::new();
        while claimed.len() < runs {
            let claim =
                sqlx::query_as("SELECT id, token FROM durable.claim_runs(1, '{w}', NULL, $1) WHERE id IS NOT NULL");
            claimed.extend(claim.bind(i32::try_from(runs - claimed.len())?).fetch_all(&mut *connection).await?);
        }
        let (ids, tokens) = claimed.into_iter().unzip();
        Ok(Self { ids, tokens })
    }

    /// A claim can keep another batch's runs locked for a moment. The statement then returns false, and is sent again.
    async fn send(&self, connection: &mut PgConnection, sql: &Arc<str>, key: &str) -> Result<()> {
        let query =
            || sqlx::query_scalar::<_, bool>(AssertSqlSafe(sql.clone())).bind(&self.ids).bind(&self.tokens).bind(key);
        while unless_timed_out(query().fetch_one(&mut *connection).await)? != Some(true) {}
        Ok(())
    }

    async fn deposit(&self, connection: &mut PgConnection, sql: &Statements, key: &str) -> Result<()> {
        let hex = |id: &String| id.bytes().map(|byte| format!("{byte:02x}")).collect::<String>();
        let ids = self.ids.iter().map(hex).collect::<Vec<_>>().join(",");
        let begin = format!(
            "BEGIN; SELECT durable.begin_tx_batch('{ids}', ARRAY{:?}, 1, 2, '1s');
             DECLARE guard CURSOR WITH HOLD FOR SELECT durable.refuse_commit()",
            self.tokens
        );
        // Batches that overlap write to different rows, so that they cannot deadlock.
        let part = TURN.fetch_add(1, Relaxed) % PARTS;
        let mut tx = connection.begin_with(AssertSqlSafe(begin)).await?;
        let accounts: Vec<i32> =
            self.ids.iter().map(|_| (any_account(ACCOUNTS / PARTS) - 1) * PARTS + part + 1).collect();
        sqlx::query(BATCH_OF_DEPOSITS).bind(accounts).execute(&mut *tx).await?;
        self.send(&mut tx, &sql.batched_step, key).await?;
        Ok(tx.commit().await?)
    }
}

async fn by_hand(pool: PgPool, sql: Arc<Statements>, workload: Workload, runs: usize) -> Result<()> {
    let connection = &mut *pool.acquire().await?;
    let batch = Batch::start(connection, &sql, runs, workload == Workload::Queued).await?;
    if workload == Workload::TxBatch {
        for key in ["a", "b", "c"] {
            batch.deposit(connection, &sql, key).await?;
        }
        return batch.send(connection, &sql.finish, "").await;
    }
    for (sql, key) in [(&sql.step, "a"), (&sql.step, "b"), (&sql.last_step, "c")] {
        batch.send(connection, sql, key).await?;
    }
    Ok(())
}

/// In the workload's own unit.
async fn statements(workload: Workload, batches: usize) -> Result<f64> {
    let (stage, sql, size) = (Stage::new().await?, Arc::new(Statements::new()), TASKS / batches);
    let pool = pool(stage.url()).await?;
    durable::Engine::builder(pool.clone()).migrate().await?;
    let call = move || by_hand(pool.clone(), sql.clone(), workload, size);
    let (warm, done) =
        (drive(batches, WARM_UP, call.clone()).await?, drive(batches, Until::Elapsed(TIME), call).await?);
    let runs = (warm.calls + done.calls) * size as u64;
    stage.expect(Durable::COMPLETED, runs).await?;
    stage.expect("SELECT count(*) FROM durable.checkpoints", 3 * runs).await?;
    let is_tx = workload == Workload::TxBatch;
    stage.expect("SELECT sum(cents) FROM public.accounts", if is_tx { 3 * runs } else { 0 }).await?;
    Ok(done.per_second() * size as f64 * if is_tx { 3.0 } else { 1.0 })
}

pub async fn all() -> Result<()> {
    let conditions = Conditions { time: TIME, proxy: None, has_latency: false };
    for workload in [Workload::Direct, Workload::Queued, Workload::TxBatch] {
        let mut figures = [const { Vec::new() }; 3];
        for _ in 0..3 {
            let mut best = 0_f64;
            for batches in BATCHES {
                best = best.max(statements(workload, batches).await?);
            }
            figures[0].push(best);
            figures[1].extend(measure::<Durable>(workload, &conditions).await?.map(|it| it.figure));
            figures[2].extend(measure::<Durare>(workload, &conditions).await?.map(|it| it.figure));
        }
        let [by_hand, ours, theirs] = figures.map(median);
        println!(
            "{}: {by_hand:.0} a second with no engine, {ours:.0} with durable, {theirs:.0} with durare",
            name(&workload)
        );
    }
    Ok(())
}
