//! Moving money, and checking from the application's own tables that every promise was kept.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use durable::{Attempt, Ctx, Failure, FailureKind, Request, RoundTrip, Signal, step, tx_step, workflow};
use serde::{Deserialize, Serialize};
use sqlx::{Executor, PgConnection};
use tokio::time::sleep;

use crate::{Outside, World};

pub const ACCOUNTS: i32 = 20;
pub const VERDICT: Signal<bool> = Signal::new("verdict");
/// The answer is the run's screening.
pub const RULING: Request<bool, i64> = Request::new("ruling");
pub const LEASE: Duration = Duration::from_millis(1500);

/// No constraint keeps an effect from being doubled. `pass` tells apart the passes over a run, and rises.
pub const TABLES: &str = "
    CREATE TABLE accounts AS SELECT id, 1000000::bigint AS cents FROM generate_series(0, 19) id;
    CREATE TABLE transfers (id text PRIMARY KEY, approved boolean, token text, answer bigint);
    CREATE TABLE ledger (transfer text, run text COLLATE \"C\", leg text, account int, cents bigint, pass bigint, screening bigint,
                         at timestamptz DEFAULT clock_timestamp());
    CREATE TABLE executions (id bigserial, run text, step text, pass bigint, process int,
                             at timestamptz DEFAULT clock_timestamp());
    CREATE INDEX ON executions (run)";

/// Each promise, and the rows that break it.
const BREACHES: [(&str, &str); 9] = [
    (
        "an at-most-once step runs in one pass only",
        "SELECT run FROM executions WHERE step = 'alert' GROUP BY run HAVING count(DISTINCT pass) > 1",
    ),
    (
        "a step goes on from its last heartbeat",
        "SELECT a.run, a.step FROM executions a JOIN executions b ON b.run = a.run AND b.pass < a.pass AND b.step > a.step
         WHERE a.step LIKE 'page%' AND b.step LIKE 'page%'",
    ),
    ("money is conserved", "SELECT sum(cents) FROM accounts HAVING sum(cents) <> 1000000 * count(*)"),
    (
        "balances agree with the ledger",
        "SELECT id FROM accounts a WHERE cents <> 1000000 + (SELECT coalesce(sum(cents), 0) FROM ledger WHERE account = a.id)",
    ),
    (
        "every accepted transfer is finished, with each tx effect once",
        "SELECT t.id, array_agg(leg ORDER BY leg) FROM transfers t LEFT JOIN ledger ON transfer = t.id GROUP BY t.id
         HAVING array_agg(leg ORDER BY leg) IS DISTINCT FROM
             CASE WHEN approved THEN '{close, credit, debit}' ELSE '{close, debit, refund}'::text[] END",
    ),
    (
        "a request's answer is what the run recorded",
        "SELECT t.id FROM transfers t JOIN ledger ON transfer = t.id WHERE answer <> screening",
    ),
    ("a start that was rolled back does nothing", "SELECT run FROM executions WHERE run LIKE 'ghost%'"),
    (
        "no plain step runs in a later pass than the one whose result stands",
        "SELECT later.* FROM ledger JOIN executions kept ON kept.id = screening
         JOIN executions later ON later.run = kept.run AND later.step = kept.step AND later.pass > kept.pass",
    ),
    (
        "a superseded worker commits nothing",
        "SELECT l.* FROM ledger l JOIN executions e ON e.run = l.run AND e.pass > l.pass AND e.at < l.at",
    ),
];

/// The promises that were broken, each with a few examples.
pub async fn breaches(world: &World) -> Vec<String> {
    if world.count("pg_extension WHERE extname = 'citus'").await > 0 {
        world.sql("SELECT undistribute_table('accounts'), undistribute_table('ledger')").await;
    }
    failed(world, &BREACHES).await
}

pub(crate) async fn failed(world: &World, checks: &[(&str, &str)]) -> Vec<String> {
    let mut found = Vec::new();
    for (promise, sql) in checks {
        let rows = world.texts(&format!("SELECT breach::text FROM ({sql}) breach LIMIT 3")).await;
        found.extend((!rows.is_empty()).then(|| format!("{promise}: {rows:?}")));
    }
    found
}

#[derive(Clone, Serialize, Deserialize, RoundTrip)]
pub struct Order {
    pub id: String,
    pub from: i32,
    pub to: i32,
    pub cents: i64,
    pub mischief: Option<Mischief>,
}

/// How a transfer's verdict reaches its run.
#[derive(Clone, Copy, PartialEq)]
pub enum Channel {
    Signal,
    WithStart,
    Request,
    Callback,
    Poll,
}

impl Order {
    /// This follows from the amount, because workers of the first release read orders too.
    pub fn channel(&self) -> Channel {
        match self.cents % 10 {
            _ if self.mischief.is_some() => Channel::Signal,
            1 => Channel::WithStart,
            2 | 3 => Channel::Request,
            4 | 5 => Channel::Callback,
            6 => Channel::Poll,
            _ => Channel::Signal,
        }
    }
}

/// What a step does the first time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, RoundTrip)]
pub enum Mischief {
    Panic,
    Abort,
    Commit,
    Rollback,
    LingerInStep,
    /// While it holds an account's row.
    LingerInTx,
    HangInStep,
    /// While it holds an account's row.
    HangInTx,
}

const LINGER: Duration = Duration::from_millis(400);

pub(crate) fn new_pass() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros() as i64
}

/// Notes an execution outside any transaction, through any outage. Returns its id, and whether it is the first.
async fn note(outside: &Outside, attempt: &Attempt, step: &str, pass: i64) -> (i64, bool) {
    let sql = "INSERT INTO executions (run, step, pass, process) VALUES ($1, $2, $3, $4)
               RETURNING id, NOT EXISTS (SELECT FROM executions WHERE run = $1 AND step = $2)";
    loop {
        let insert = sqlx::query_as(sql).bind(attempt.workflow_id()).bind(step).bind(pass);
        match insert.bind(std::process::id().cast_signed()).fetch_one(&outside.0).await {
            Ok(noted) => return noted,
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}

#[step(retries = 1, backoff = "10ms")]
async fn screen(
    #[state] outside: &Outside,
    #[attempt] attempt: &Attempt,
    order: &Order,
    #[unchecked] pass: i64,
) -> Result<i64, Failure> {
    let (execution, is_first) = note(outside, attempt, "screen", pass).await;
    match (order.mischief, is_first) {
        (Some(Mischief::Panic), true) => std::panic::resume_unwind(Box::new("mischief")),
        (Some(Mischief::Abort), true) => std::process::abort(),
        (Some(Mischief::LingerInStep), true) => sleep(LINGER).await,
        (Some(Mischief::HangInStep), true) => std::future::pending().await,
        // So that whatever the first worker still has on its way gets there first.
        (Some(Mischief::LingerInStep), false) => sleep(2 * LEASE).await,
        _ => {}
    }
    Ok(execution)
}

#[tx_step]
async fn post(
    tx: &mut PgConnection,
    #[state] outside: &Outside,
    #[attempt] attempt: &Attempt,
    order: &Order,
    leg: &str,
    screening: Option<i64>,
    #[unchecked] pass: i64,
) -> sqlx::Result<()> {
    let (account, cents) = match leg {
        "debit" => (order.from, -order.cents),
        "credit" => (order.to, order.cents),
        "refund" => (order.from, order.cents),
        _ => (order.from, 0),
    };
    sqlx::query("UPDATE accounts SET cents = cents + $2 WHERE id = $1")
        .bind(account)
        .bind(cents)
        .execute(&mut *tx)
        .await?;
    let sql = "INSERT INTO ledger VALUES ($1, $2, $3, $4, $5, $6, $7)";
    let insert = sqlx::query(sql).bind(&order.id).bind(attempt.workflow_id()).bind(leg).bind(account).bind(cents);
    insert.bind(pass).bind(screening).execute(&mut *tx).await?;
    let (_, is_first) = note(outside, attempt, leg, pass).await;
    match order.mischief.filter(|_| is_first && leg == "debit") {
        Some(Mischief::Commit) => drop(tx.execute("COMMIT").await),
        Some(Mischief::Rollback) => drop(tx.execute("ROLLBACK").await),
        Some(Mischief::LingerInTx) => sleep(LINGER).await,
        Some(Mischief::HangInTx) => std::future::pending().await,
        _ => {}
    }
    Ok(())
}

#[derive(Serialize)]
struct Closing {
    order: Order,
    screening: i64,
    #[serde(skip)]
    pass: i64,
}

/// Posts the leg `close`, as `post` would.
#[tx_step(batch = 16)]
async fn close(
    tx: &mut PgConnection,
    #[state] outside: &Outside,
    #[attempt] attempts: &[Attempt],
    calls: &[Closing],
) -> sqlx::Result<Vec<()>> {
    for (attempt, Closing { order, screening, pass }) in attempts.iter().zip(calls) {
        post::body(tx, outside, attempt, order, "close", Some(*screening), *pass).await?;
    }
    Ok(vec![(); calls.len()])
}

#[tx_step]
async fn hand_out(tx: &mut PgConnection, id: &str, token: &str) -> sqlx::Result<()> {
    sqlx::query("UPDATE transfers SET token = $2 WHERE id = $1").bind(id).bind(token).execute(tx).await.map(drop)
}

#[step(poll = "50ms")]
async fn look_for_verdict(#[state] outside: &Outside, id: &str) -> Result<Option<bool>, Failure> {
    let verdict = sqlx::query_scalar("SELECT approved FROM transfers WHERE id = $1").bind(id);
    Ok(verdict.fetch_one(&outside.0).await.unwrap_or(None))
}

#[step(at_most_once)]
async fn alert(
    #[state] outside: &Outside,
    #[attempt] attempt: &Attempt,
    #[unchecked] pass: i64,
) -> Result<(), Failure> {
    note(outside, attempt, "alert", pass).await;
    sleep(Duration::from_millis(20)).await;
    Ok(())
}

#[step(heartbeat = "10m")]
async fn read_file(
    #[state] outside: &Outside,
    #[attempt] attempt: &Attempt,
    #[unchecked] pass: i64,
) -> Result<(), Failure> {
    for page in attempt.last_heartbeat()?.unwrap_or(0)..4 {
        note(outside, attempt, &format!("page {page}"), pass).await;
        attempt.heartbeat(page + 1).await?;
    }
    Ok(())
}

async fn verdict(cx: &mut Ctx<'_>, order: &Order, screening: i64, pass: i64) -> Result<bool, Failure> {
    match order.channel() {
        Channel::Signal | Channel::WithStart => cx.receive(VERDICT).await,
        Channel::Request => {
            let (is_approved, reply) = cx.accept(RULING).await?;
            cx.tag("approved", is_approved).await;
            reply.send(cx, screening).await.map(|()| is_approved)
        }
        Channel::Callback => {
            let callback = cx.callback("verdict").await?;
            hand_out(cx, &order.id, callback.token()).await?;
            match alert(cx, pass).await {
                Err(failure) if failure.kind() != FailureKind::Interrupted => Err(failure),
                _ => callback.result(cx).await,
            }
        }
        Channel::Poll => {
            read_file(cx, pass).await?;
            look_for_verdict(cx, &order.id).await
        }
    }
}

#[workflow]
pub async fn credit(cx: &mut Ctx<'_>, order: Order) -> Result<(), Failure> {
    post(cx, &order, "credit", None, new_pass()).await
}

#[workflow]
pub async fn transfer(cx: &mut Ctx<'_>, order: Order) -> Result<(), Failure> {
    let pass = new_pass();
    post(cx, &order, "debit", None, pass).await?;
    let undone = order.clone();
    cx.compensate("refund", move |mut cx| async move { post(&mut cx, &undone, "refund", None, pass).await });
    let screening = screen(cx, &order, pass).await?;
    let is_approved = verdict(cx, &order, screening, pass).await?;
    if is_approved {
        credit::child(cx, order.clone()).await?;
    }
    match order.channel() {
        // Workers of the first release run these too.
        Channel::Signal => post(cx, &order, "close", Some(screening), pass).await?,
        _ => close(cx, Closing { order, screening, pass }).await?,
    }
    if is_approved { Ok(()) } else { Err(Failure::permanent("refused")) }
}
