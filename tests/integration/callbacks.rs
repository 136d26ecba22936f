//! Callbacks and their tokens.

use std::time::Duration;

use durable::admin::{Action, ObstacleKind, Operator};
use durable::testing::Kit;
use durable::{Callback, Ctx, Engine, Error, Failure, FailureKind, Handle, Signal, workflow};
use support::script::plain;
use support::{World, eventually, failure, soon};

use crate::assert_has;

const GO: Signal<()> = Signal::new("go");
const HOUR: Duration = Duration::from_secs(3600);

/// Hands its token out, waits as `how` says, and then for `GO`.
#[workflow]
pub async fn review(cx: &mut Ctx<'_>, how: String) -> Result<Option<u8>, Failure> {
    let callback = cx.callback::<u8>("review").await?;
    plain(cx, callback.token()).await?;
    let verdict = match how.as_str() {
        "later" => cx.receive(GO).await.and(callback.result(cx).await.map(Some))?,
        "for an hour" => callback.result(cx).timeout(HOUR).await?,
        "or fail" => return callback.result(cx).timeout(HOUR).await?.map(Some).ok_or_else(|| "no verdict".into()),
        "race" => {
            let (mut a, mut b) = (cx.branch("a"), cx.branch("b"));
            tokio::select! {
                biased;
                verdict = callback.result(&mut a).into_future() => Some(verdict?),
                slept = b.sleep("limit", HOUR) => slept.map(|()| None)?,
            }
        }
        "then fail" => {
            cx.compensate("undo", |mut cx| async move { cx.receive(GO).await });
            return Err("no use".into());
        }
        "after a step" => plain(cx, "step").await.and(cx.receive(GO).await).and(callback.result(cx).await.map(Some))?,
        "continue" => return review::continue_as_new(cx, "at once".to_owned()).await,
        _ => return callback.result(cx).await.map(Some),
    };
    cx.receive(GO).await.map(|()| verdict)
}

pub async fn start(world: &World, engine: &Engine, id: &str, how: &str) -> (Handle<review>, String) {
    let run = review::start(engine, id, how.to_owned()).await.unwrap();
    eventually(async || !world.effects(id).await.is_empty()).await;
    (run, world.effects(id).await.remove(0))
}

#[tokio::test]
async fn a_token_completes_one_wait_once_even_before_the_workflow_gets_there() {
    let world = World::new().await;
    let engine = world.engine().register::<review>().waiting_in_memory(0).launch().await.unwrap();
    let ((run, token), (other, other_token)) =
        (start(&world, &engine, "r", "later").await, start(&world, &engine, "s", "at once").await);
    assert_ne!(token, other_token);
    let (one, two) = tokio::join!(engine.complete(&token, 1_u8), engine.complete(&token, 2_u8));
    let (one, two) = (one.unwrap(), two.unwrap());
    assert_ne!(one, two);
    for _ in 0..2 {
        run.signal(GO, ()).await.unwrap();
    }
    assert_eq!(soon(run.result()).await.unwrap(), Some(if one { 1 } else { 2 }));
    assert!(!engine.fail(&token, "too late").await.unwrap());
    assert_eq!(world.effects("r").await, [token]);

    world.until_suspended("s").await;
    let story = engine.admin().story("s").await.unwrap();
    assert_eq!(
        (story.obstacles[0].kind, story.obstacles[0].subject.as_deref()),
        (ObstacleKind::Callback, Some("review"))
    );
    assert_eq!(world.texts(&format!("SELECT durable.complete_callback('{other_token}', '3')")).await, ["sent"]);
    assert_eq!(soon(other.result()).await.unwrap(), Some(3));
    assert!(!format!("{:?}", engine.admin().story("s").await.unwrap()).contains(&other_token));
}

#[tokio::test]
async fn a_completion_happens_if_and_only_if_its_transaction_commits_and_a_bad_token_leaves_that_usable() {
    let world = World::new().await;
    let engine = world.worker::<review>().await;
    let (run, token) = start(&world, &engine, "r", "at once").await;
    let mut tx = world.pool.begin().await.unwrap();
    assert!(engine.complete(&token, 1_u8).in_tx(&mut tx).await.unwrap());
    tx.rollback().await.unwrap();

    let mut tx = world.pool.begin().await.unwrap();
    let altered = format!("{}{}", &token[..31], if token.ends_with('0') { '1' } else { '0' });
    for bad in [&altered, "", "r", "\0", "' OR true --", &"a".repeat(10_000)] {
        assert!(matches!(engine.complete(bad, 9_u8).in_tx(&mut tx).await, Err(Error::UnknownToken)));
    }
    assert!(engine.complete(&token, 2_u8).in_tx(&mut tx).await.unwrap());
    tx.commit().await.unwrap();
    assert_eq!(soon(run.result()).await.unwrap(), Some(2));
    run.delete().await.unwrap();
    assert_eq!(world.texts(&format!("SELECT durable.complete_callback('{token}', '3')")).await, ["unknown"]);
    assert_eq!(world.count("durable.callbacks").await, 0);
}

#[tokio::test]
async fn a_token_is_late_once_its_wait_has_timed_out_or_lost_or_its_run_has_moved_on() {
    let world = World::plain().await;
    let kit = Kit::launch(world.engine().register::<review>()).await.unwrap();
    let mut tokens = Vec::new();
    for how in ["for an hour", "race", "then fail", "terminated", "continue"] {
        tokens.push(start(&world, kit.engine(), how, how).await.1);
    }
    review::handle(kit.engine(), "terminated").terminate().await.unwrap();
    soon(kit.advance(HOUR)).await.unwrap();
    let continued = tokens.pop().unwrap();
    assert!(matches!(kit.engine().complete(continued, 1_u8).await, Err(Error::UnknownToken)));

    // No worker has seen this deadline pass.
    tokens.push(start(&world, kit.engine(), "unseen", "for an hour").await.1);
    soon(kit.settle()).await.unwrap();
    kit.engine().queue("default").pause().await.unwrap();
    soon(kit.advance(HOUR * 2)).await.unwrap();
    for token in tokens {
        assert!(matches!(kit.engine().complete(token, 1_u8).await, Err(Error::LateToken)));
    }
    assert_eq!(world.count("durable.messages WHERE name ~ '@callback'").await, 0);
}

#[tokio::test]
async fn a_payload_that_does_not_decode_is_set_aside_and_the_token_works_again() {
    let world = World::new().await;
    let engine = world.worker::<review>().await;
    let (run, token) = start(&world, &engine, "r", "at once").await;
    assert!(engine.complete(&token, "three".to_owned()).await.unwrap());
    world.until_any("durable.messages WHERE rejection IS NOT NULL").await;
    assert!(engine.complete(&token, 3_u8).await.unwrap());
    assert_eq!(soon(run.result()).await.unwrap(), Some(3));
}

#[tokio::test]
async fn a_retry_or_a_fork_opens_a_token_that_failed_or_timed_out_again() {
    let world = World::plain().await;
    let kit = Kit::launch(world.engine().register::<review>()).await.unwrap();
    let engine = kit.engine();
    for (id, action) in [
        ("failed", Action::retry()),
        ("timed out", Action::retry()),
        ("forked", Action::fork("@receive:@callback:review")),
    ] {
        let (run, token) = start(&world, engine, id, "or fail").await;
        match id {
            "failed" => assert!(engine.fail(&token, "the reviewer is away").await.unwrap()),
            "forked" => {
                assert_eq!(world.texts(&format!("SELECT durable.fail_callback('{token}', 'away')")).await, ["sent"])
            }
            _ => soon(kit.advance(HOUR)).await.unwrap(),
        }
        let failure = failure(&run).await;
        assert_eq!(failure.kind(), FailureKind::Error);
        assert_has!(failure, if id == "timed out" { "no verdict" } else { "away" });
        let fork = engine.admin().act(id, &action, &Operator::new("on-call")).await.unwrap().fork_id;
        assert!(engine.complete(&token, 4_u8).await.unwrap());
        assert_eq!(soon(review::handle(engine, fork.as_deref().unwrap_or(id)).result()).await.unwrap(), Some(4));
    }
}

#[tokio::test]
async fn a_fork_keeps_a_failure_that_is_unread_and_a_second_fork_does_not_take_the_token() {
    let world = World::plain().await;
    let engine = world.worker::<review>().await;
    let (admin, by) = (engine.admin(), Operator::new("on-call"));
    let (_, token) = start(&world, &engine, "r", "after a step").await;
    world.until_any("durable.steps WHERE key = 'plain#2'").await;
    assert!(engine.fail(&token, "declined").await.unwrap());
    admin.act("r", &Action::fork("plain#2"), &by).await.unwrap();
    let second = admin.act("r", &Action::fork_as("plain#2", "second"), &by).await;
    assert_has!(format!("{second:?}"), "belongs to an earlier fork");

    let fork = review::handle(&engine, "r-fork");
    fork.signal(GO, ()).await.unwrap();
    assert_has!(failure(&fork).await, "declined");
}

async fn pay(mut cx: Ctx<'_>, (n, approval): (usize, Callback<()>)) -> Result<(), Failure> {
    approval.result(&mut cx).timeout(HOUR).await?.ok_or("no approval")?;
    plain(&mut cx, &format!("pay {n}")).await.map(drop)
}

/// Pays each of two items when its own approval comes.
#[workflow]
async fn payouts(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    let callbacks = [cx.callback::<()>("approval").await?, cx.callback("approval").await?];
    cx.fan_out("items", 2, callbacks.into_iter().enumerate(), |(n, _)| *n, pay).await?.into_iter().collect()
}

#[tokio::test]
async fn callbacks_that_are_awaited_side_by_side_are_retried_and_forked_each_on_its_own() {
    let world = World::plain().await;
    let kit = Kit::launch(world.engine().register::<payouts>()).await.unwrap();
    let run = payouts::start(kit.engine(), "r").await.unwrap();
    soon(kit.advance(HOUR)).await.unwrap();
    assert_has!(failure(&run).await, "no approval");
    run.retry().await.unwrap();
    let tokens = world.texts("SELECT output #>> '{}' FROM durable.steps WHERE key LIKE '@callback:%' ORDER BY key");
    for token in tokens.await {
        assert!(kit.engine().complete(token, ()).await.unwrap());
    }
    soon(run.result()).await.unwrap();

    let first = world.texts("SELECT min(key) FROM durable.steps WHERE key LIKE '%/plain'").await.remove(0);
    let fork = Action::fork(first.replace("plain", "@receive:@callback:approval"));
    kit.engine().admin().act("r", &fork, &Operator::new("on-call")).await.unwrap();
    let token =
        world.texts("SELECT DISTINCT output #>> '{}' FROM durable.steps WHERE key = '@callback:approval'").await;
    assert!(kit.engine().complete(&token[0], ()).await.unwrap());
    soon(payouts::handle(kit.engine(), "r-fork").result()).await.unwrap();
    assert_eq!(world.effects("r-fork").await, ["pay 0"]);
}
