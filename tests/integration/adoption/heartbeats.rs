//! Long steps that send heartbeats.

use std::future::pending;
use std::time::Duration;

use durable::admin::StepState;
use durable::{Attempt, Ctx, Failure, FailureKind, step, tx_step, workflow};
use support::proxy::{Failing, Proxy};
use support::{Outside, World, cancellation, failure, stall};

use super::{finished, forgetful, output};
use crate::assert_has;

#[step(heartbeat = "1m")]
async fn copy(#[state] outside: &Outside, #[attempt] attempt: &Attempt) -> Result<(), Failure> {
    for page in attempt.last_heartbeat()?.unwrap_or(0_u8)..4 {
        outside.note(attempt, &page.to_string()).await?;
        outside.pass(&format!("page {page}")).await?;
        attempt.heartbeat(page + 1).await?;
    }
    Ok(())
}

#[workflow]
async fn backup(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    copy(cx).await
}

#[tokio::test]
async fn another_worker_goes_on_from_the_last_heartbeat_which_the_story_shows() {
    let world = World::new().await;
    world.close("page 2").await;
    let first = world.worker::<backup>().await;
    let run = backup::start(&first, "r").await.unwrap();
    world.until_effect("r", "2").await;
    let step = first.admin().story("r").await.unwrap().steps.remove(0);
    assert_eq!(
        (step.state, step.last_heartbeat_at.is_some(), step.polling.is_some()),
        (StepState::Running, true, false)
    );
    first.shutdown().await;
    world.open("page 2").await;

    let _second = world.worker::<backup>().await;
    finished(&run).await;
    assert_eq!(world.effects("r").await, ["0", "1", "2", "2", "3"]);
    assert_eq!((world.count("durable.attempts").await, world.count("durable.steps WHERE attempt = 1").await), (0, 1));
}

#[tokio::test]
async fn silence_is_a_timeout_and_the_cursor_outlasts_retries_looks_and_an_operators_retry() {
    #[step(heartbeat = "400ms", retries = 1, backoff = "1ms", poll = "150ms")]
    async fn stages(#[attempt] attempt: &Attempt) -> Result<Option<Vec<u32>>, Failure> {
        let mut numbers: Vec<u32> = attempt.last_heartbeat()?.unwrap_or_default();
        numbers.push(attempt.number());
        attempt.heartbeat(numbers.clone()).await?;
        match numbers.len() {
            1 => Ok(None),
            2 | 3 => pending().await,
            _ => Ok(Some(numbers)),
        }
    }
    #[workflow]
    async fn staged(cx: &mut Ctx<'_>) -> Result<Vec<u32>, Failure> {
        stages(cx).await
    }
    let world = World::new().await;
    let engine = forgetful(world.engine()).register::<staged>().launch().await.unwrap();
    let run = staged::start(&engine, "r").await.unwrap();
    let failed = failure(&run).await;
    assert_eq!((failed.kind(), failed.message()), (FailureKind::Timeout, "the step sent no heartbeat for 400ms"));
    run.retry().await.unwrap();
    assert_eq!(finished(&run).await, [1, 1, 2, 3]);
}

#[tokio::test]
async fn a_step_does_not_time_out_while_its_heartbeat_waits_for_the_database() {
    #[step(heartbeat = "400ms", timeout = "500ms")]
    async fn beats(#[attempt] attempt: &Attempt) -> Result<(), Failure> {
        attempt.heartbeat(()).await
    }
    #[workflow]
    async fn beating(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        beats(cx).await
    }
    let world = World::plain().await;
    let link = Proxy::to(world.url()).await;
    let engine = world.engine_on(link.pool()).register::<beating>().launch().await.unwrap();
    link.fail(Some(Failing {
        statement: "SELECT durable.insert_runs(".into(),
        holding: "heartbeat",
        sqlstate: Some("55P03"),
    }));
    let run = beating::start(&engine, "r").await.unwrap();
    world.let_pass("900 ms").await;
    assert!(link.fail(None) > 0);
    finished(&run).await;
}

#[tokio::test]
async fn a_heartbeat_gives_the_cancellation_and_refuses_what_it_cannot_keep() {
    #[step]
    async fn endless(#[attempt] attempt: &Attempt) -> Result<(), Failure> {
        loop {
            attempt.heartbeat(()).await?;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
    #[tx_step]
    async fn in_a_tx(_tx: &mut sqlx::PgConnection, #[attempt] attempt: &Attempt) -> Result<(), Failure> {
        attempt.heartbeat(1).await
    }
    #[step(retries = 3, backoff = "1ms")]
    async fn retyped(#[attempt] attempt: &Attempt) -> Result<(), Failure> {
        attempt.last_heartbeat::<u8>()?;
        attempt.heartbeat("page".to_owned()).await.and(Err("again".into()))
    }
    #[workflow]
    async fn odd(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        match cx.workflow_id() {
            "endless" => endless(cx).await,
            "tx" => in_a_tx(cx).await,
            "retyped" => retyped(cx).await,
            _ => {
                #[step(#[attempt] attempt)]
                let refusal = attempt.heartbeat("x".repeat(70_000)).await.unwrap_err().to_string();
                if refusal.contains("65536") { Ok(()) } else { Err(refusal.into()) }
            }
        }
    }
    let world = World::new().await;
    let engine = world.worker::<odd>().await;
    let run = odd::start(&engine, "endless").await.unwrap();
    world.until_any("durable.failed_attempts").await;
    run.cancel().await.unwrap();
    cancellation(&run).await;
    assert_has!(failure(&odd::start(&engine, "tx").await.unwrap()).await, "a tx step cannot send a heartbeat");
    assert_has!(stall(&odd::start(&engine, "retyped").await.unwrap()).await, "last heartbeat", "`u8`");
    assert_eq!(world.count("durable.attempts").await, 1);
    output(odd::start(&engine, "large")).await;
}
