//! What is logged of failures, and logging from a workflow.

use std::sync::Mutex;
use std::time::Duration;

use durable::testing::ReplayCheck;
use durable::{Ctx, Failure, step, workflow};
use support::script::plain;
use support::{World, failure};

use super::{GO, finished, forgetful};
use crate::assert_has;
use crate::log::Log;

#[tokio::test]
async fn a_steps_last_attempt_and_a_runs_failure_are_logged_once_and_on_one_line_each() {
    #[step(retries = 1, backoff = "1ms")]
    async fn ship() -> Result<(), Failure> {
        Err(Failure::from("the carrier\nanswered 503").context("shipping"))
    }
    #[workflow]
    async fn order(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let shipped = ship(cx).await;
        cx.sleep("to be replayed", Duration::from_millis(50)).await.and(shipped)
    }
    let (world, log) = (World::new().await, Log::capture());
    let engine = forgetful(world.engine()).register::<order>().launch().await.unwrap();
    failure(&order::start(&engine, "order-17").await.unwrap()).await;
    engine.shutdown().await;
    let text = log.text();
    let alarms: Vec<&str> = text.lines().filter(|line| line.contains("503")).collect();
    assert_eq!(alarms.len(), 2, "{text}");
    assert_has!(alarms[0], "WARN", "will not be retried", "order-17", "ship", r"shipping: the carrier\nanswered 503");
    assert_has!(alarms[1], "ERROR", "the run has failed", "order-17", r"shipping: the carrier\nanswered 503");
}

#[tokio::test]
async fn a_workflow_logs_once_however_often_it_is_replayed() {
    static LINES: Mutex<Vec<&str>> = Mutex::new(Vec::new());
    #[workflow]
    async fn chatty(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let say = |cx: &Ctx<'_>, line| cx.log_once(|| LINES.lock().unwrap().push(line));
        say(cx, "began");
        cx.receive(GO).await?;
        say(cx, "received");
        plain(cx, "a").await?;
        say(cx, "stepped");
        cx.receive(GO).await?;
        say(cx, "ended");
        Ok(())
    }
    let world = World::new().await;
    let engine = forgetful(world.engine()).register::<chatty>().launch().await.unwrap();
    let run = chatty::start(&engine, "r").await.unwrap();
    for _ in 0..2 {
        world.until_suspended("r").await;
        chatty::resume(&engine, "r").await.unwrap();
        world.until_suspended("r").await;
        let check = ReplayCheck::new(world.engine().register::<chatty>()).await.unwrap();
        assert!(check.database().await.unwrap().is_safe());
        run.signal(GO, ()).await.unwrap();
        world.until_effect("r", "a").await;
    }
    finished(&run).await;
    assert_eq!(*LINES.lock().unwrap(), ["began", "received", "stepped", "ended"]);
}
