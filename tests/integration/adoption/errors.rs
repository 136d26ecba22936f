//! The user's own error types.

use std::time::Duration;

use anyhow::Context as _;
use durable::{Attempt, Ctx, Error, Failure, FailureContext, FailureKind, RoundTrip, TypedFailure, step, workflow};
use serde::{Deserialize, Serialize};
use support::script::plain;
use support::{World, cancellation, failure};

use super::{GO, forgetful, output};
use crate::assert_has;

#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize, RoundTrip, TypedFailure)]
#[failure(name = "gateway")]
enum GatewayError {
    #[error("busy")]
    Busy,
    #[error("declined at attempt {0}")]
    Declined(u32),
}

fn answer(attempt: &Attempt) -> Result<(), GatewayError> {
    Err(if attempt.number() < 3 { GatewayError::Busy } else { GatewayError::Declined(attempt.number()) })
}

#[derive(Debug, thiserror::Error)]
#[error("could not pay")]
struct Outer(#[from] GatewayError);

#[step(retries = 5, backoff = "1ms", retry_if = |error| *error == GatewayError::Busy)]
async fn direct(#[attempt] attempt: &Attempt) -> Result<(), GatewayError> {
    answer(attempt)
}

#[step(retries = 2, backoff = "1ms")]
async fn converted(#[attempt] attempt: &Attempt) -> Result<(), Failure> {
    Ok(answer(attempt)?)
}

#[step(retries = 2, backoff = "1ms")]
async fn through_anyhow(#[attempt] attempt: &Attempt, has_context: bool) -> anyhow::Result<()> {
    if has_context { answer(attempt).context("paying") } else { Ok(answer(attempt)?) }
}

#[step(retries = 2, backoff = "1ms")]
async fn as_a_source(#[attempt] attempt: &Attempt) -> Result<(), Outer> {
    Ok(answer(attempt)?)
}

#[step(retries = 2, backoff = "1ms")]
async fn boxed<T: RoundTrip>(
    #[attempt] attempt: &Attempt,
    value: &T,
) -> Result<T, Box<dyn std::error::Error + Send + Sync>> {
    answer(attempt)?;
    Ok(serde_json::from_value(serde_json::to_value(value)?)?)
}

#[step(retries = 2, backoff = "1ms")]
async fn by_hand(#[attempt] attempt: &Attempt) -> Result<(), Failure> {
    answer(attempt).map_err(|error| Failure::retryable(Failure::typed(error)))
}

#[tokio::test]
async fn a_steps_own_error_is_retried_and_then_matched_after_a_replay_however_it_was_passed_on() {
    #[workflow]
    async fn pay(cx: &mut Ctx<'_>) -> Result<Vec<Option<GatewayError>>, Failure> {
        let mut failures = vec![direct(cx).await, converted(cx).await, as_a_source(cx).await, boxed(cx, &()).await];
        failures.extend([through_anyhow(cx, true).await, through_anyhow(cx, false).await, by_hand(cx).await]);
        cx.sleep("to be replayed", Duration::from_millis(50)).await?;
        Ok(failures.into_iter().map(|result| result.unwrap_err().downcast()).collect())
    }
    let world = World::new().await;
    let engine = forgetful(world.engine()).register::<pay>().launch().await.unwrap();
    assert_eq!(output(pay::start(&engine, "r")).await, vec![Some(GatewayError::Declined(3)); 7]);
    assert_eq!(world.count("durable.attempts WHERE error->>'type' = 'gateway' AND error->>'value' = 'Busy'").await, 14);
}

#[tokio::test]
async fn an_error_with_a_hand_written_impl_is_kept_by_a_step_and_by_a_workflow() {
    #[derive(Debug, PartialEq, thiserror::Error, Serialize, Deserialize, RoundTrip)]
    #[error("short by {0}")]
    struct Short(u32);
    impl TypedFailure for Short {
        const NAME: &str = "short";
    }
    #[step(retries = 1, backoff = "1ms")]
    async fn withdraw(#[attempt] attempt: &Attempt) -> Result<(), Short> {
        Err(Short(attempt.number()))
    }
    #[workflow]
    async fn cash(cx: &mut Ctx<'_>) -> Result<(), Short> {
        withdraw(cx).await.map_err(|failure| Short(failure.downcast::<Short>().unwrap().0 * 10))
    }
    let world = World::new().await;
    let engine = world.worker::<cash>().await;
    assert_eq!(failure(&cash::start(&engine, "r").await.unwrap()).await.downcast(), Some(Short(20)));
}

#[test]
fn context_keeps_a_failures_value_and_permanence() {
    let failure = Err::<(), _>(Failure::typed(GatewayError::Busy).context("charging")).context("month 3").unwrap_err();
    assert_eq!(format!("{failure:#}"), "month 3: charging: busy");
    assert_eq!(
        (failure.downcast(), failure.is_permanent(), failure.is_cancelled()),
        (Some(GatewayError::Busy), true, false)
    );
}

#[tokio::test]
async fn a_cancellation_with_context_still_cancels_and_a_childs_is_not_the_runs_own() {
    #[workflow]
    async fn waits(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        cx.receive(GO).await.context("waiting for approval")
    }
    #[workflow]
    async fn parent(cx: &mut Ctx<'_>) -> Result<(bool, bool), Failure> {
        let child = waits::child(cx).start().await?;
        child.cancel(cx).await?;
        let failure = child.result(cx).await.unwrap_err();
        Ok((failure.is_cancelled(), failure.kind() == FailureKind::ChildCancelled))
    }
    let world = World::new().await;
    let engine = world.engine().register::<waits>().register::<parent>().launch().await.unwrap();
    let run = waits::start(&engine, "r").await.unwrap();
    world.until_suspended("r").await;
    run.cancel().await.unwrap();
    let failure = cancellation(&run).await;
    assert_eq!((failure.message(), failure.is_cancelled()), ("waiting for approval", true));
    assert_eq!(output(parent::start(&engine, "p")).await, (false, true));
}

#[tokio::test]
async fn a_retry_knows_a_failure_that_was_acted_on_despite_its_context() {
    #[workflow]
    async fn apologises(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let paid = direct(cx).await;
        plain(cx, "sorry").await?;
        paid.context("paying")
    }
    let world = World::new().await;
    let engine = world.worker::<apologises>().await;
    let run = apologises::start(&engine, "r").await.unwrap();
    failure(&run).await;
    engine.shutdown().await;
    let Err(Error::Refused { reason, .. }) = run.retry().await else { panic!("the retry was not refused") };
    assert_has!(reason, "\"plain\" began after \"direct\" failed");
}
