//! Steps that must not run twice.

use std::time::Duration;

use durable::admin::{Action, Operator};
use durable::testing::{Kit, Moment};
use durable::{Attempt, Ctx, Failure, FailureKind, Hooks, StepBody, StepOptions, step, workflow};
use support::script::plain;
use support::{Outside, World, failure, stall};

use super::{finished, output};

#[step(at_most_once)]
async fn wire(#[state] outside: &Outside, #[attempt] attempt: &Attempt) -> sqlx::Result<()> {
    let is_on_disk = sqlx::query("SELECT FROM durable.unrecorded WHERE workflow_id = $1").bind(attempt.workflow_id());
    is_on_disk.fetch_one(&outside.0).await?;
    outside.note(attempt, "wired").await?;
    outside.pass("wire").await
}

#[workflow]
async fn payout(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    wire(cx).await
}

#[tokio::test]
async fn a_step_that_is_cut_off_fails_as_interrupted_until_an_operator_retries_it() {
    let world = World::new().await;
    world.close("wire").await;
    let first = world.worker::<payout>().await;
    let run = payout::start(&first, "r").await.unwrap();
    world.until_effect("r", "wired").await;
    first.shutdown().await;
    world.open("wire").await;

    let _second = world.worker::<payout>().await;
    assert_eq!(failure(&run).await.kind(), FailureKind::Interrupted);
    assert_eq!(world.effects("r").await, ["wired"]);
    run.retry().await.unwrap();
    finished(&run).await;
    assert_eq!((world.effects("r").await.len(), world.count("durable.unrecorded").await), (2, 0));
}

#[tokio::test]
async fn a_fork_does_not_repeat_a_step_that_was_under_way_unless_it_is_the_chosen_one() {
    #[workflow]
    async fn both(cx: &mut Ctx<'_>) -> Result<Option<String>, Failure> {
        plain(cx, "first").await?;
        Ok(wire(cx).await.err().map(|it| format!("{:?}", it.kind())))
    }
    let world = World::new().await;
    world.close("wire").await;
    let engine = world.worker::<both>().await;
    for (id, key, ending, wired) in [("a", "plain", Some("Interrupted"), 0), ("b", "wire", None, 1)] {
        both::start(&engine, id).await.unwrap();
        world.until_effect(id, "wired").await;
        // A worker of the first release is told to stall the run.
        let refusals = format!(
            "durable.runs r, durable.read_history(r.id, r.run_id) WHERE id = '{id}' AND refusal LIKE '%newer release%'"
        );
        assert!(support::citus::is_citus().await || world.count(&refusals).await == 1);
        let fork = format!("{id} again");
        engine.admin().act(id, &Action::fork_as(key, &*fork), &Operator::new("test")).await.unwrap();
        if wired > 0 {
            world.open("wire").await;
        }
        assert_eq!(finished(&both::handle(&engine, &fork)).await.as_deref(), ending);
        assert_eq!(world.times(&fork, "wired").await, wired);
    }
}

#[tokio::test]
async fn wherever_the_worker_crashes_the_body_runs_at_most_once() {
    let world = World::plain().await;
    let kit = Kit::launch(world.engine().register::<payout>()).await.unwrap();
    let mut seen = Vec::new();
    let scenario = async |id: &str| {
        let kind = match payout::start(kit.engine(), id).await?.result().await {
            Err(durable::Error::Failed(failure)) => Some(failure.kind()),
            ended => ended.map(|()| None)?,
        };
        seen.push((world.effects(id).await.len(), kind));
        Ok(())
    };
    let moments: Vec<Moment> = kit.crash_everywhere(scenario).await.unwrap().iter().map(|it| it.moment).collect();
    assert_eq!(moments, [Moment::BeforeEffect, Moment::AfterEffect, Moment::AfterCheckpoint]);
    assert_eq!(seen, [(1, None), (0, Some(FailureKind::Interrupted)), (1, Some(FailureKind::Interrupted)), (1, None)]);
}

#[tokio::test]
async fn only_an_error_that_the_step_returns_is_retried() {
    #[step(at_most_once, retries = 5, backoff = "150ms", timeout = "300ms")]
    async fn send(#[attempt] attempt: &Attempt) -> Result<u32, Failure> {
        match (attempt.number(), attempt.workflow_id()) {
            (1, _) => Err("connection refused".into()),
            (2, "hangs") => std::future::pending().await,
            (2, "panics") => std::panic::resume_unwind(Box::new("")),
            (number, _) => Ok(number),
        }
    }
    #[workflow]
    async fn mail(cx: &mut Ctx<'_>) -> Result<u32, Failure> {
        let mut forced = cx.branch("forced");
        assert_eq!(never_again(forced.with_options(StepOptions::new().retries(3))).await.unwrap_err().message(), "1");
        send(cx).await
    }
    #[step(at_most_once)]
    async fn never_again(#[attempt] attempt: &Attempt) -> Result<(), String> {
        Err(attempt.number().to_string())
    }
    let world = World::new().await;
    let engine = super::forgetful(world.engine()).register::<mail>().launch().await.unwrap();
    let (hangs, panics) = (mail::start(&engine, "hangs").await.unwrap(), mail::start(&engine, "panics").await.unwrap());
    assert_eq!(output(mail::start(&engine, "recovers")).await, 2);
    assert_eq!(
        (failure(&hangs).await.kind(), failure(&panics).await.kind()),
        (FailureKind::Timeout, FailureKind::Panic)
    );
}

#[tokio::test]
async fn a_step_whose_body_did_not_begin_is_not_interrupted() {
    #[workflow]
    async fn idles(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let (mut a, mut b) = (cx.branch("a"), cx.branch("b"));
        let mut wired = std::pin::pin!(wire(&mut a));
        // The step is called, and then left unpolled until the run has been suspended.
        let _ = futures_util::FutureExt::now_or_never(&mut wired);
        b.sleep("long", Duration::from_millis(600)).await?;
        wired.await
    }
    struct WantsText;
    impl Hooks for WantsText {
        async fn around_step(&self, attempt: &Attempt, body: StepBody<'_>) -> Result<(), Failure> {
            attempt.context::<String>()?;
            body.await
        }
    }
    #[workflow]
    async fn through_a_helper(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        payout(cx).await
    }
    let world = World::new().await;
    let bare = durable::Engine::builder(world.new_pool(2)).register::<through_a_helper>().launch().await.unwrap();
    stall(&through_a_helper::start(&bare, "stalled").await.unwrap()).await;
    bare.shutdown().await;

    let hooked = world.engine().hooks(WantsText).register::<through_a_helper>().launch().await.unwrap();
    stall(&through_a_helper::start(&hooked, "hooked").context(7).await.unwrap()).await;
    hooked.shutdown().await;

    let engine =
        super::forgetful(world.engine()).register::<idles>().register::<through_a_helper>().launch().await.unwrap();
    for id in ["stalled", "hooked"] {
        finished(&through_a_helper::resume(&engine, id).await.unwrap()).await;
    }
    output(idles::start(&engine, "unpolled")).await;
    assert_eq!(world.count("effects").await, 3);
}
