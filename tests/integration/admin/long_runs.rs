//! A run whose cause of stopping lies far back in its history, and the keys that operators type.

use durable::admin::{Action, ObstacleKind, StepFilter};
use durable::{Ctx, Failure, step, workflow};
use support::{World, failure, soon, stall};

use super::{WORD, by, errand, until_obstacles};
use crate::assert_has;

#[step(retries = 0)]
async fn count(shelf: u32) -> Result<(), Failure> {
    if shelf == 3 { Err("the shelf is missing".into()) } else { Ok(()) }
}

/// Fails at an early step, and reports that only after 600 more records.
#[workflow]
async fn stocktake(cx: &mut Ctx<'_>, is_undone: bool) -> Result<(), Failure> {
    if is_undone {
        cx.compensate("count", |mut cx| async move { count(&mut cx, 0).await });
    }
    let counted = cx
        .fan_out("shelves", 50, 0..600, u32::to_string, |mut cx, shelf| async move { count(&mut cx, shelf).await })
        .await?;
    counted.into_iter().collect()
}

#[tokio::test]
async fn the_step_that_failed_is_named_and_found_however_far_back_it_lies() {
    let world = World::new().await;
    let engine = world.worker::<stocktake>().await;
    let admin = engine.admin();
    for (id, is_undone, remedy) in [("plain", false, "retry the run"), ("undone", true, "cannot be retried")] {
        failure(&stocktake::start(&engine, id, is_undone).await.unwrap()).await;
        let story = admin.story(id).await.unwrap();
        assert!(story.steps.iter().all(|step| step.error.is_none()), "the failure is among the last records");
        assert_has!(story.obstacles[0], "The step \"shelves/3/count\" failed: the shelf is missing", remedy);
        assert_eq!(story.stuck_at, ["shelves/3/count"]);
    }
    let keys = async |filter| {
        Vec::from_iter(admin.steps("plain", &filter).await.unwrap().steps.into_iter().map(|step| step.key))
    };
    assert_eq!(keys(StepFilter::new().failed()).await, ["shelves/3/count"]);
    assert_eq!(keys(StepFilter::new().key("/17/COUNT")).await, ["shelves/17/count"]);
    assert_eq!(keys(StepFilter::new().key("%")).await, [""; 0]);
    let first = admin.steps("plain", &StepFilter::new().key("count")).await.unwrap();
    assert_eq!(
        (first.steps.len(), keys(StepFilter::new().key("count").before(first.earlier.unwrap())).await.len()),
        (500, 100)
    );
}

#[tokio::test]
async fn a_rejected_signal_and_a_cancellation_are_told_behind_any_number_of_messages() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    let admin = engine.admin();
    errand::start(&engine, "waiting", "receive".to_owned()).await.unwrap();
    admin.act("waiting", &Action::signal("word", "7"), &by()).await.unwrap();
    world.until_any("durable.signals WHERE status = 'rejected'").await;
    stall(&errand::start(&engine, "stalled", "unstorable".to_owned()).await.unwrap()).await;
    admin.act("stalled", &Action::cancel(), &by()).await.unwrap();
    for id in ["waiting", "stalled"] {
        world
            .sql(&format!("SELECT durable.signal_workflow('{id}', 'other', 'null') FROM generate_series(1, 120)"))
            .await;
    }
    assert_has!(until_obstacles(&admin, "waiting", &[ObstacleKind::Signal]).await[0], "does not decode");
    assert_has!(until_obstacles(&admin, "stalled", &[ObstacleKind::Stalled]).await[0], "Its cancellation waits");
}

#[tokio::test]
async fn a_mistyped_key_is_refused_with_the_keys_that_may_be_meant() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    let admin = engine.admin();
    errand::start(&engine, "stuck", "a flaky".to_owned()).await.unwrap();
    until_obstacles(&admin, "stuck", &[ObstacleKind::Backoff]).await;
    let waiting = errand::start(&engine, "waiting", "receive ship".to_owned()).await.unwrap();
    let supply = |key| Action::supply(key, "\"by hand\"");
    for (id, action, meant) in [
        ("stuck", supply("flakey"), "flaky"),
        ("stuck", supply("Flaky"), "flaky"),
        ("stuck", supply("flaky#1"), "flaky"),
        ("stuck", supply("flaky#two"), "flaky"),
        ("stuck", supply("a/flaky"), "flaky"),
        ("stuck", supply("nothing like it"), "flaky"),
        ("stuck", Action::fork("plian"), "plain"),
        ("waiting", supply("shpi"), "ship"),
    ] {
        assert_has!(admin.dry_run(id, &action, &by()).await.unwrap_err(), &format!("you may mean {meant:?}"));
        assert_has!(admin.act(id, &action, &by()).await.unwrap_err(), &format!("you may mean {meant:?}"));
    }
    assert_eq!(world.count("durable.actions").await, 0);

    // A step that the run has yet to reach can still be given its value.
    admin.act("stuck", &supply("flaky#2"), &by()).await.unwrap();
    admin.act("stuck", &supply("a/flaky").ahead(), &by()).await.unwrap();
    admin.act("waiting", &supply("ship"), &by()).await.unwrap();
    waiting.signal(WORD, "hello".to_owned()).await.unwrap();
    assert_eq!(soon(waiting.result()).await.unwrap(), "hello by hand");
}

#[tokio::test]
async fn the_refusals_in_a_story_are_those_that_the_actions_get() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    let admin = engine.admin();
    soon(errand::start(&engine, "completed", "a".to_owned()).await.unwrap().result()).await.unwrap();
    stall(&errand::start(&engine, "stalled", "unstorable".to_owned()).await.unwrap()).await;
    for id in ["asleep", "paused"] {
        errand::start(&engine, id, "sleep".to_owned()).await.unwrap();
        world.until_suspended(id).await;
    }
    admin.act("paused", &Action::pause(), &by()).await.unwrap();
    let signal = Action::signal("word", "null");
    let actions = [
        Action::resume(),
        Action::retry(),
        signal,
        Action::pause(),
        Action::unpause(),
        Action::interrupt(),
        Action::cancel(),
    ];
    for id in ["completed", "stalled", "asleep", "paused"] {
        let refusals = admin.story(id).await.unwrap().refusals;
        for action in &actions {
            let refusal = admin.dry_run(id, action, &by()).await.err().map(|error| match error {
                durable::Error::Refused { reason, .. } => reason,
                other => panic!("{other}"),
            });
            assert_eq!(refusals.get(action.name()), refusal.as_ref(), "{id}: {action:?}");
        }
        assert!(refusals.contains_key("retry"));
    }
}
