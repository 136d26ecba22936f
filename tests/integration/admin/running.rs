//! Seeing the steps that are running, and interrupting them.

use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use durable::admin::{Action, Admin, RunningStep, StepState};
use durable::{Attempt, Ctx, Failure, FailureKind, step, tx_step, workflow};
use futures_util::FutureExt;
use sqlx::PgConnection;
use support::proxy::Proxy;
use support::script::script;
use support::{Outside, World, eventually, failure, soon};

use super::by;
use crate::assert_has;

async fn hang_at_first(attempt: &Attempt) {
    if attempt.number() == 1 {
        pending().await
    }
}

#[step(retries = 0, backoff = "1ms")]
async fn call(#[attempt] attempt: &Attempt) -> Result<(), Failure> {
    hang_at_first(attempt).await;
    Ok(())
}

#[tx_step(retries = 0, backoff = "1ms")]
async fn book(tx: &mut PgConnection, #[attempt] attempt: &Attempt) -> sqlx::Result<()> {
    Outside::note_in(&mut *tx, attempt, "booked").await?;
    sqlx::query("SET LOCAL statement_timeout = 0").execute(&mut *tx).await?;
    sqlx::query("SELECT pg_sleep(3600) WHERE $1").bind(attempt.number() == 1).execute(tx).await.map(drop)
}

#[step(at_most_once, retries = 3)]
async fn fire(#[attempt] attempt: &Attempt) -> Result<(), Failure> {
    hang_at_first(attempt).await;
    Ok(())
}

#[step(batch = 8, retries = 0, backoff = "1ms")]
async fn call_all(#[attempt] attempts: &[Attempt], calls: &[u8]) -> Result<Vec<()>, Failure> {
    if attempts.iter().all(|attempt| attempt.number() == 1) {
        pending().await
    }
    Ok(vec![(); calls.len()])
}

#[tx_step(batch = 8, retries = 0, backoff = "1ms")]
async fn book_all(tx: &mut PgConnection, #[attempt] attempts: &[Attempt], calls: &[u8]) -> sqlx::Result<Vec<()>> {
    for attempt in attempts {
        Outside::note_in(&mut *tx, attempt, "booked").await?;
        hang_at_first(attempt).await;
    }
    Ok(vec![(); calls.len()])
}

static IS_BLOCKING: AtomicBool = AtomicBool::new(true);

#[step]
async fn block() -> Result<(), Failure> {
    while IS_BLOCKING.load(SeqCst) {
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

#[workflow]
async fn hanging(cx: &mut Ctx<'_>, how: String) -> Result<(), Failure> {
    match how.as_str() {
        "call" => call(cx).await,
        "book" => book(cx).await,
        "fire" => fire(cx).await,
        "block" => block(cx).await,
        "call_all" => {
            let (mut a, mut b) = (cx.branch("a"), cx.branch("b"));
            tokio::try_join!(call_all(&mut a, 0), call_all(&mut b, 1)).map(drop)
        }
        _ => cx
            .try_fan_out("each", 2, [0, 1], |n| n.to_string(), |mut cx, n| async move { book_all(&mut cx, n).await })
            .await
            .map(drop),
    }
}

async fn until_running(admin: &Admin, steps: usize) -> Vec<RunningStep> {
    let mut running = Vec::new();
    eventually(async || {
        running = admin.running().await.unwrap();
        running.len() == steps
    })
    .await;
    running
}

#[tokio::test]
async fn a_hung_attempt_is_seen_and_once_interrupted_is_made_again_without_a_retry_left() {
    let world = World::new().await;
    let engine = world.worker::<hanging>().await;
    let admin = engine.admin();
    let mut runs = Vec::new();
    for how in ["call", "book", "call_all", "book_all"] {
        runs.push(hanging::start(&engine, how, how.to_owned()).await.unwrap());
    }
    let running = until_running(&admin, 6).await;
    assert!(
        running.iter().all(|step| step.attempt == 1 && step.seconds >= 1.0 && step.workflow == "hanging"),
        "{running:?}"
    );
    let story = admin.story("call").await.unwrap();
    assert_eq!(
        (&*story.steps[0].key, story.steps[0].state, story.steps[0].attempt),
        ("call", StepState::Running, Some(1))
    );
    assert_has!(
        admin.act("call", &Action::interrupt_step("cal"), &by()).await.unwrap_err(),
        "not running",
        "you may mean \"call\""
    );

    admin.act("call", &Action::interrupt_step("call"), &by()).await.unwrap();
    assert_eq!(admin.act_on_ids(["book", "call_all", "book_all"], &Action::interrupt(), &by()).await.unwrap().done, 3);
    for run in runs {
        soon(run.result()).await.unwrap();
    }
    assert_eq!((world.times("book", "booked").await, world.times("book_all", "booked").await), (1, 2));
    assert_eq!(world.texts("SELECT error->>'kind' FROM durable.attempts").await, ["interrupted"; 6]);
    until_running(&admin, 0).await;
}

#[tokio::test]
async fn the_other_calls_of_an_interrupted_batch_are_made_again_and_pay_no_attempt() {
    let world = World::new().await;
    let engine = world.worker::<hanging>().await;
    let (admin, run) = (engine.admin(), hanging::start(&engine, "r", "call_all".to_owned()).await.unwrap());
    until_running(&admin, 2).await;
    admin.act("r", &Action::interrupt_step("a/call_all"), &by()).await.unwrap();
    world.until_any("durable.steps WHERE key = 'a/call_all'").await;
    assert_eq!(world.texts("SELECT key FROM durable.attempts").await, ["a/call_all"]);
    run.terminate().await.unwrap();
}

#[tokio::test]
async fn an_at_most_once_step_that_is_interrupted_fails() {
    let world = World::new().await;
    let engine = world.worker::<hanging>().await;
    let run = hanging::start(&engine, "r", "fire".to_owned()).await.unwrap();
    until_running(&engine.admin(), 1).await;
    engine.admin().act("r", &Action::interrupt(), &by()).await.unwrap();
    assert_eq!(failure(&run).await.kind(), FailureKind::Interrupted);
    assert_eq!(world.count("durable.attempts").await, 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn a_step_that_blocks_its_thread_is_seen_too() {
    let world = World::new().await;
    let engine = world.worker::<hanging>().await;
    let run = hanging::start(&engine, "r", "block".to_owned()).await.unwrap();
    let seen = AssertUnwindSafe(until_running(&engine.admin(), 1)).catch_unwind().await;
    IS_BLOCKING.store(false, SeqCst);
    assert_eq!(seen.unwrap()[0].key, "block");
    soon(run.result()).await.unwrap();
}

#[tokio::test]
async fn a_worker_reports_nothing_while_no_step_is_slow_and_its_reports_go_with_it() {
    let world = World::new().await;
    let link = Proxy::to(world.url()).await;
    let engine = world.engine_on(link.pool()).register::<script>().launch().await.unwrap();
    link.record();
    world.let_pass("1.5 s").await;
    assert_eq!(link.requests_with("report_attempts("), 0);
    world.close("a").await;
    script::start(&engine, "r", "a".to_owned()).await.unwrap();
    world.until_any("durable.running_steps WHERE workflow_id = 'r' AND key = 'plain'").await;
    assert!(link.requests_with("report_attempts(") > 0);
    engine.shutdown().await;
    assert_eq!(world.count("durable.long_attempts").await, 0);
}
