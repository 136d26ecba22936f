//! Cancelling, terminating and deadlines.

use std::time::Duration;

use durable::testing::Kit;
use durable::{Attempt, Ctx, Error, Failure, FailureKind, Signal, Status, step, workflow};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use support::script::{plain, script};
use support::{Outside, World, cancellation, eventually, soon, stall, until_status};

use crate::assert_has;

const NEVER: Signal<()> = Signal::new("never");
const HOUR: Duration = Duration::from_secs(3600);

#[step(retries = 1, backoff = "1h")]
async fn backs_off() -> Result<(), Failure> {
    Err("not now".into())
}

#[step(retries = 3)]
async fn watchful(#[state] outside: &Outside, #[attempt] attempt: &Attempt) -> Result<(), Failure> {
    outside.note(attempt, "watching").await?;
    Err(attempt.cancelled().await)
}

#[step]
async fn clean_up(#[state] outside: &Outside, #[attempt] attempt: &Attempt) -> sqlx::Result<()> {
    outside.note(attempt, if attempt.is_cancelled() { "cleaned, in a hurry" } else { "cleaned" }).await
}

/// Cleans up by hand, with a step and a sleep that the cancellation must not reach as well.
#[workflow]
async fn tidy(cx: &mut Ctx<'_>, how: String) -> Result<usize, Failure> {
    let outcomes = match how.as_str() {
        "waits" => {
            let [mut a, mut b, mut c] = ["a", "b", "c"].map(|key| cx.branch(key));
            tokio::join!(a.sleep("nap", HOUR), b.receive(NEVER), backs_off(&mut c)).into()
        }
        "watchful" => [watchful(cx).await, Ok(()), Ok(())],
        _ => [plain(cx, "running").await.map(drop), plain(cx, "next").await.map(drop), Ok(())],
    };
    cx.sleep("settle", Duration::from_millis(1)).await?;
    clean_up(cx).await?;
    let cancelled: Vec<Failure> = outcomes.into_iter().filter_map(Result::err).collect();
    match how.as_str() {
        "waits" => Ok(cancelled.iter().filter(|failure| failure.kind() == FailureKind::Cancelled).count()),
        _ => Err(cancelled[0].clone()),
    }
}

#[tokio::test]
async fn every_current_wait_fails_and_later_operations_run() {
    let world = World::new().await;
    let engine = world.worker::<tidy>().await;
    let run = tidy::start(&engine, "r", "waits".into()).await.unwrap();
    world.until_any("durable.attempts").await;
    until_status(&run, Status::Waiting).await;
    world.sql("SELECT durable.cancel_workflow('r'), durable.cancel_workflow('r')").await;
    // A workflow that does not return its cancellation completes.
    assert_eq!(soon(run.result()).await.unwrap(), 3);
    assert_eq!(world.effects("r").await, ["cleaned"]);
    assert!(!run.cancel().await.unwrap());
    assert!(matches!(tidy::handle(&engine, "x").cancel().await, Err(Error::NotFound { .. })));
}

#[tokio::test]
async fn a_running_step_finishes_and_the_next_operation_fails() {
    let world = World::new().await;
    world.close("running").await;
    let first = world.worker::<tidy>().await;
    let run = tidy::start(&first, "r", "steps".into()).await.unwrap();
    world.until_effect("r", "running").await;
    assert!(run.cancel().await.unwrap());
    world.until_any("durable.runs WHERE wakes > 0").await;
    world.let_pass("500 ms").await;
    world.open("running").await;
    assert_eq!(cancellation(&run).await.kind(), FailureKind::Cancelled);
    assert_eq!(run.status().await.unwrap(), Status::Cancelled);
    assert_eq!(world.effects("r").await, ["running", "cleaned"]);
}

#[tokio::test]
async fn a_step_can_watch_for_cancellation_and_is_not_retried() {
    let world = World::new().await;
    let engine = world.worker::<tidy>().await;
    let run = tidy::start(&engine, "r", "watchful".into()).await.unwrap();
    world.until_effect("r", "watching").await;
    run.cancel().await.unwrap();
    cancellation(&run).await;
    assert_eq!(world.effects("r").await, ["watching", "cleaned"]);
}

#[tokio::test]
async fn a_cancellation_happens_if_and_only_if_its_transaction_commits() {
    let world = World::new().await;
    let client = world.client().await;
    let (mut kept, mut undone) = (world.pool.begin().await.unwrap(), world.pool.begin().await.unwrap());
    let mut runs = Vec::new();
    for id in ["cancelled", "terminated", "spared"] {
        runs.push(script::start(&client, id, "a".into()).await.unwrap());
    }
    let delayed = script::start(&client, "delayed", "a".into()).delay(HOUR).await.unwrap();
    runs[0].cancel().in_tx(&mut kept).await.unwrap();
    runs[1].terminate().in_tx(&mut kept).await.unwrap();
    delayed.cancel().in_tx(&mut kept).await.unwrap();
    runs[2].cancel().in_tx(&mut undone).await.unwrap();
    runs[2].terminate().in_tx(&mut undone).await.unwrap();
    kept.commit().await.unwrap();

    let _worker = world.worker::<script>().await;
    assert_eq!(cancellation(&runs[0]).await.kind(), FailureKind::Cancelled);
    assert_eq!(cancellation(&runs[1]).await.kind(), FailureKind::Terminated);
    assert_eq!(cancellation(&delayed).await.kind(), FailureKind::Cancelled);
    assert_eq!(soon(runs[2].result()).await.unwrap(), "a");
    assert_eq!(world.texts("SELECT run FROM effects").await, ["spared"]);
    undone.rollback().await.unwrap();
}

#[tokio::test]
async fn terminating_stops_a_run_outright_wherever_it_is() {
    let world = World::new().await;
    world.close("a").await;
    world.close("tx1").await;
    let engine = world.engine().register::<script>().concurrency(2).launch().await.unwrap();
    let in_plain = script::start(&engine, "plain", "a b".into()).await.unwrap();
    let in_tx = script::start(&engine, "tx", "tx1 b".into()).await.unwrap();
    world.until_effect("plain", "a").await;
    world.until_effect("tx", "in tx1").await;
    assert!(soon(in_tx.terminate()).await.unwrap());
    assert_eq!(in_tx.status().await.unwrap(), Status::Cancelled);
    assert_eq!(world.texts("SELECT durable.terminate_workflow('plain')").await, ["sent"]);
    assert_eq!(cancellation(&in_plain).await.kind(), FailureKind::Terminated);

    // Both slots come back, though the gates are still closed.
    script::start(&engine, "x", "a".into()).await.unwrap();
    script::start(&engine, "y", "a".into()).await.unwrap();
    eventually(async || world.count("effects WHERE run IN ('x', 'y')").await == 2).await;
    assert_eq!(world.count("effects WHERE what IN ('b', 'tx1')").await + world.count("durable.steps").await, 0);

    engine.shutdown().await;
    let bare = durable::Engine::builder(world.new_pool(2)).register::<script>().launch().await.unwrap();
    let stalled = script::handle(&bare, "x");
    stall(&stalled).await;
    bare.shutdown().await;
    assert!(soon(stalled.terminate()).await.unwrap());
    cancellation(&stalled).await;
}

#[tokio::test]
async fn a_deadline_cancels_a_run_that_waits_or_works() {
    #[workflow]
    async fn patient(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        cx.receive(NEVER).await
    }

    let world = World::new().await;
    let builder = world.engine().register::<patient>().register::<tidy>().register::<script>();
    let engine = builder.launch().await.unwrap();
    let soon_over = Duration::from_millis(700);
    let waiting = patient::start(&engine, "waiting").deadline(soon_over).await.unwrap();
    let working = tidy::start(&engine, "working", "watchful".into()).deadline(soon_over).await.unwrap();
    let prompt = script::start(&engine, "prompt", "a".into()).deadline(HOUR).await.unwrap();
    assert_has!(cancellation(&waiting).await, "deadline");
    assert_has!(cancellation(&working).await, "deadline");
    assert_eq!(world.count("durable.workflows WHERE finished_at >= created_at + '700 ms' AND id <> 'prompt'").await, 2);
    assert_eq!(soon(prompt.result()).await.unwrap(), "a");
    assert_has!(patient::start(&engine, "zero").deadline(Duration::ZERO).await.unwrap_err(), "more than zero");
}

#[tokio::test]
async fn a_cancellation_that_a_step_and_a_wait_both_see_is_delivered_once() {
    #[step]
    async fn watchful(#[state] outside: &Outside, #[attempt] attempt: &Attempt) -> Result<(), Failure> {
        outside.note(attempt, "watching").await?;
        Err(attempt.cancelled().await)
    }
    #[workflow]
    async fn watched(cx: &mut Ctx<'_>) -> Result<String, Failure> {
        let (mut a, mut b) = (cx.branch("a"), cx.branch("b"));
        let raced = tokio::select! {
            biased;
            done = watchful(&mut a) => done,
            never = b.receive(NEVER).into_future() => never,
        };
        assert!(raced.is_err());
        plain(cx, "release").await?;
        cx.sleep("settle", Duration::from_millis(200)).await?;
        plain(cx, "refund").await
    }
    let world = World::new().await;
    let engine = world.worker::<watched>().await;
    let run = watched::start(&engine, "r").await.unwrap();
    world.until_effect("r", "watching").await;
    run.cancel().await.unwrap();
    assert_eq!(soon(run.result()).await.unwrap(), "refund");
}

#[tokio::test]
async fn a_step_that_was_under_way_at_a_crash_is_not_recorded_as_cancelled() {
    #[workflow]
    async fn order(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        plain(cx, "charge").await?;
        cx.compensate("refund", |mut cx| async move { plain(&mut cx, "refund").await });
        cx.receive(NEVER).await
    }
    let world = World::new().await;
    world.close("charge").await;
    let (first, client) = (world.worker::<order>().await, world.client().await);
    order::start(&first, "r").await.unwrap();
    let run = order::handle(&client, "r");
    world.until_effect("r", "charge").await;
    run.cancel().await.unwrap();
    first.shutdown().await;
    world.open("charge").await;
    let _second = world.worker::<order>().await;
    cancellation(&run).await;
    assert_eq!(world.effects("r").await, ["charge", "charge", "refund"]);
}

#[tokio::test]
async fn a_cancelled_fan_out_ends_though_an_item_was_in_a_step() {
    #[workflow]
    async fn approvals(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let ask = |mut cx, who| async move {
            plain(&mut cx, who).await?;
            cx.receive(NEVER).await
        };
        cx.fan_out("ask", 2, ["ann", "bob"], |who| *who, ask).await.map(drop)
    }
    let world = World::new().await;
    world.close("bob").await;
    let engine = world.worker::<approvals>().await;
    let run = approvals::start(&engine, "r").await.unwrap();
    world.until_any("durable.steps").await;
    run.cancel().await.unwrap();
    world.until_any("durable.steps WHERE error IS NOT NULL").await;
    world.open("bob").await;
    cancellation(&run).await;
    assert_eq!(world.count("durable.steps WHERE key = 'ask/bob/plain' AND error IS NULL").await, 1);
}

/// One branch waits. The other is in the step `busy` when the cancellation comes, and then does what `then` says.
#[workflow]
async fn two_branches(cx: &mut Ctx<'_>, then: String) -> Result<(), Failure> {
    let (mut waiting, mut branch) = (cx.branch("waiting"), cx.branch("busy"));
    let busy = if then == "on the root" { &mut *cx } else { &mut branch };
    let (first, second) = tokio::join!(waiting.receive(NEVER), async {
        match then.as_str() {
            "nested" => plain(&mut busy.branch("inner"), "busy").await?,
            "shielded" => plain(&mut busy.shielded("inner"), "busy").await?,
            _ => plain(busy, "busy").await?,
        };
        let next = match then.as_str() {
            "wait" => busy.receive(NEVER).await,
            "child" => script::child(busy, "next".to_owned()).await.map(drop),
            "branch" => plain(&mut busy.branch("inner"), "next").await.map(drop),
            _ => plain(busy, "next").await.map(drop),
        };
        plain(busy, "own clean-up").await.and(next)
    });
    plain(cx, "clean-up").await?;
    second.and_then(|()| Err(format!("only {first:?}").into()))
}

#[tokio::test]
async fn a_branch_that_is_in_a_step_gets_the_cancellation_once_afterwards_even_after_a_crash() {
    let kinds = ["step", "wait", "child", "branch", "nested", "shielded", "on the root"];
    for crashes in [false, true] {
        let world = World::new().await;
        world.close("busy").await;
        let (mut engine, client) = (world.worker::<two_branches>().await, world.client().await);
        for kind in kinds {
            let run = two_branches::start(&client, kind, kind.to_owned()).await.unwrap();
            world.until_effect(kind, "busy").await;
            run.cancel().await.unwrap();
        }
        eventually(async || world.count("durable.steps WHERE error IS NOT NULL").await == 7).await;
        if crashes {
            engine.shutdown().await;
            engine = world.worker::<two_branches>().await;
        }
        world.open("busy").await;
        for kind in kinds {
            cancellation(&two_branches::handle(&engine, kind)).await;
            let mut effects = world.effects(kind).await;
            effects.dedup();
            assert_eq!(effects, ["busy", "own clean-up", "clean-up"], "{kind}");
        }
    }
}

#[tokio::test]
async fn a_step_that_fails_after_the_cancellation_has_come_does_not_back_off() {
    #[step(retries = 1, backoff = "1h")]
    async fn fails_slowly(#[state] outside: &Outside, #[attempt] attempt: &Attempt) -> Result<(), Failure> {
        outside.note(attempt, "begun").await?;
        outside.pass("fail").await?;
        Err("not now".into())
    }
    #[workflow]
    async fn both(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let (mut a, mut b) = (cx.branch("a"), cx.branch("b"));
        tokio::join!(a.receive(NEVER), fails_slowly(&mut b)).1
    }
    let world = World::new().await;
    world.close("fail").await;
    let engine = world.worker::<both>().await;
    let run = both::start(&engine, "r").await.unwrap();
    world.until_effect("r", "begun").await;
    run.cancel().await.unwrap();
    world.until_any("durable.steps WHERE error IS NOT NULL").await;
    world.open("fail").await;
    cancellation(&run).await;
}

/// A tree with this many children at each level, whose leaves wait at the gate `leaf`.
#[workflow]
async fn spreading(cx: &mut Ctx<'_>, widths: Vec<u32>) -> Result<(), Failure> {
    let Some((width, rest)) = widths.split_first() else {
        return spreading_leaf::child(cx).queue("leaves").await;
    };
    let each = |mut cx, _| async move { spreading::child(&mut cx, rest.to_vec()).await };
    cx.try_fan_out("each", 1000, 0..*width, |n| *n, each).await.map(drop)
}

#[workflow]
async fn spreading_leaf(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    cx.compensate("undo", |mut cx| async move { plain(&mut cx, "undo").await });
    plain(cx, "leaf").await.map(drop)
}

#[tokio::test]
async fn a_cancellation_or_a_deadline_reaches_every_descendant_while_no_ancestor_can_have_a_slot() {
    for by_deadline in [false, true] {
        let world = World::plain().await;
        let kit = Kit::launch(world.engine().register::<spreading>().register::<spreading_leaf>()).await.unwrap();
        let engine = kit.engine();
        engine.queue("leaves").pause().await.unwrap();
        let run = spreading::start(engine, "r", vec![2, 60]).deadline(HOUR).await.unwrap();
        soon(kit.settle()).await.unwrap();
        engine.queue("default").pause().await.unwrap();
        if by_deadline {
            soon(kit.advance(HOUR)).await.unwrap();
        } else {
            run.cancel().await.unwrap();
        }
        let ended = "durable.workflows WHERE name = 'spreading_leaf' AND status = 'cancelled'";
        eventually(async || world.count(ended).await == 120).await;

        for queue in ["leaves", "default"] {
            engine.queue(queue).unpause().await.unwrap();
        }
        assert_eq!(cancellation(&run).await.kind(), FailureKind::Cancelled);
        eventually(async || world.count("durable.workflows WHERE status <> 'cancelled'").await == 0).await;
        assert_eq!(world.count("effects").await, 0);
    }
}

#[tokio::test]
async fn a_run_that_is_claimed_before_its_cancellation_has_reached_it_runs_no_code() {
    let world = World::plain().await;
    let (parents, client) = (world.worker::<spreading>().await, world.client().await);
    spreading::start(&client, "parent", vec![]).await.unwrap();
    world.until_any("durable.workflows WHERE parent_id = 'parent'").await;
    parents.shutdown().await;
    spreading_leaf::start(&client, "own").await.unwrap();
    world
        .sql("SELECT durable.cancel_workflow('parent'), durable.cancel_workflow('own'); DELETE FROM durable.wakes")
        .await;
    let _worker = world.worker::<spreading_leaf>().await;
    eventually(async || world.count("durable.workflows WHERE status = 'cancelled'").await == 2).await;
    assert_eq!(world.count("effects").await, 0);
}

#[tokio::test]
async fn a_run_that_has_not_begun_gives_up_its_deduplication_key_in_the_commit_that_stops_it() {
    let world = World::new().await;
    let client = world.client().await;
    let start = |id: &str| script::start(&client, id, "a".to_owned()).dedupe_key("key");
    let first = start("first").await.unwrap();
    let mut tx = world.pool.begin().await.unwrap();
    first.cancel().in_tx(&mut tx).await.unwrap();
    let second = start("second").in_tx(&mut tx).await.unwrap();
    second.terminate().in_tx(&mut tx).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!((second.id(), start("third").await.unwrap().id()), ("second", "third"));

    // A run that has begun may still have effects, so it keeps the key until it ends.
    world.close("a").await;
    let _worker = world.worker::<script>().await;
    world.until_effect("third", "a").await;
    script::handle(&client, "third").cancel().await.unwrap();
    assert_eq!(start("fourth").await.unwrap().id(), "third");
}

#[tokio::test]
async fn a_run_that_waits_with_a_paused_step_leaves_memory_and_runs_that_step_again() {
    #[workflow]
    async fn quotes(cx: &mut Ctx<'_>) -> Result<String, Failure> {
        let ask = |mut cx, who| async move { plain(&mut cx, who).await };
        let mut quotes = FuturesUnordered::from_iter([ask(cx.branch("far"), "far"), ask(cx.branch("near"), "near")]);
        quotes.next().await.transpose()?;
        cx.receive(NEVER).await?;
        quotes.next().await.unwrap()
    }
    let world = World::new().await;
    world.close("far").await;
    world.close("near").await;
    let engine = world.engine().register::<quotes>().waiting_in_memory(0).launch().await.unwrap();
    let run = quotes::start(&engine, "r").await.unwrap();
    world.until_effect("r", "far").await;
    world.open("near").await;
    world.until_any("durable.run_states WHERE state = 'suspended'").await;
    world.open("far").await;
    run.signal(NEVER, ()).await.unwrap();
    assert_eq!(soon(run.result()).await.unwrap(), "far");
    assert_eq!((world.times("r", "far").await, world.times("r", "near").await), (2, 1));
}

#[tokio::test]
async fn a_second_cancellation_does_not_reach_a_child_that_cleans_up_after_the_first() {
    #[workflow]
    async fn careful(cx: &mut Ctx<'_>) -> Result<String, Failure> {
        let _ = cx.receive(NEVER).await;
        script::child(cx, "clean-up".to_owned()).await
    }
    let world = World::new().await;
    let engine = world.worker::<careful>().await;
    let run = careful::start(&engine, "r").await.unwrap();
    world.until_suspended("r").await;
    run.cancel().await.unwrap();
    world.until_any("durable.workflows WHERE parent_id = 'r'").await;
    run.cancel().await.unwrap();
    let _children = world.worker::<script>().await;
    assert_eq!(soon(run.result()).await.unwrap(), "clean-up");
}
