//! The record of a bulk action, stopping one, and repeating any action safely.

use durable::Error;
use durable::admin::{Action, BulkState, Filter, Operator};
use support::proxy::Proxy;
use support::{World, eventually, failure, soon};

use super::{by, errand};
use crate::assert_has;

#[tokio::test]
async fn a_bulk_action_is_recorded_can_be_stopped_from_elsewhere_and_under_its_key_goes_on() {
    let world = World::new().await;
    let (engine, elsewhere) = (world.client().await, world.client().await.admin());
    let admin = engine.admin();
    engine.start_all((0..200).map(|n| errand::start(&engine, format!("r{n}"), String::new()))).await.unwrap();
    let (filter, signal, keyed) =
        (Filter::new().workflow("errand"), Action::signal("word", "1"), by().dedupe_key("incident"));
    assert_eq!(admin.act_on(&filter, &signal, &keyed).dry_run(true).await.unwrap().done, 200);
    assert!(admin.fleet_actions().await.unwrap().is_empty());

    let stop = async {
        eventually(async || elsewhere.fleet_actions().await.unwrap().first().is_some_and(|it| it.done > Some(0))).await;
        let record = elsewhere.fleet_actions().await.unwrap().remove(0);
        assert_eq!((record.state, record.total, &*record.operator), (Some(BulkState::Running), Some(200), "on-call"));
        assert_has!(record.subject.unwrap(), "\"word\" for workflow errand");
        elsewhere.stop_bulk(record.id, &Operator::new("lead")).await.unwrap();
    };
    let (tally, ()) =
        soon(async { tokio::join!(admin.act_on(&filter, &signal, &keyed).per_second(2).into_future(), stop) }).await;
    let (tally, record) = (tally.unwrap(), admin.fleet_actions().await.unwrap().remove(0));
    assert!(tally.was_stopped && world.count("durable.signals").await == tally.done as i64, "{tally:?}");
    assert_eq!(
        (record.state, record.done, record.stopped_by.as_deref()),
        (Some(BulkState::Stopped), Some(tally.done), Some("lead"))
    );

    assert_eq!(admin.act_on(&filter, &signal, &keyed).await.unwrap().done, 200);
    assert_eq!(world.count("durable.signals").await, 200);
    assert_eq!(
        world.texts("SELECT concat_ws(' ', state, done, reason) FROM durable.fleet_actions").await,
        ["finished 200 testing"]
    );
    assert_has!(admin.stop_bulk(uuid::Uuid::nil(), &by()).await.unwrap_err(), "no bulk action has");

    let named = admin.act_on_ids(["r1", "nobody"], &Action::delete(), &by()).await.unwrap();
    assert_eq!((named.done, named.refused), (1, 1));
}

#[tokio::test]
async fn under_one_key_every_action_is_done_once() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    let (admin, keyed) = (engine.admin(), by().dedupe_key("incident"));
    world.close("broken").await;
    let start = async || admin.start("errand", r#"{"plan": "ship flaky sleep"}"#, &keyed).await.unwrap();
    let (first, second) = (start().await, start().await);
    assert_eq!((first.is_new, second.is_new, &second.id), (true, false, &first.id));
    let id = &*first.id;
    failure(&errand::handle(&engine, id)).await;
    world.open("broken").await;

    let actions = [
        Action::retry(),
        Action::pause(),
        Action::supply("flaky", "\"by hand\""),
        Action::signal("word", "1"),
        Action::signal("word", "2"),
        Action::tag("stage", "mended"),
        Action::untag("stage"),
        Action::unpause(),
        Action::fork("ship"),
        Action::delete(),
    ];
    for action in &actions {
        if action.name() == "pause" {
            world.until_any("durable.attempts WHERE key = 'flaky'").await;
        }
        let (first, again) =
            (admin.act(id, action, &keyed).await.unwrap(), admin.act(id, action, &keyed).await.unwrap());
        assert_eq!((first.is_repeat, again.is_repeat, again.fork_id), (false, true, first.fork_id), "{action:?}");
        match action.name() {
            "tag" => assert_eq!(admin.run(id).await.unwrap().tags["stage"], "mended"),
            "untag" => {
                assert_eq!((admin.run(id).await.unwrap().tags.len(), world.count("durable.signals").await), (0, 2))
            }
            _ => {}
        }
    }
    assert!(matches!(admin.act(id, &Action::delete(), &by().dedupe_key("another")).await, Err(Error::NotFound { .. })));

    engine.declare(errand::schedule("nightly", String::new()).cron("@yearly")).await.unwrap();
    let schedule = engine.schedule("nightly").by(&keyed);
    assert_eq!(schedule.trigger().await.unwrap(), schedule.trigger().await.unwrap());
    assert_eq!(world.count("durable.workflows WHERE schedule = 'nightly'").await, 1);
    assert_eq!([schedule.delete().await.unwrap(), schedule.delete().await.unwrap()], [true; 2]);
}

#[tokio::test]
async fn a_run_that_has_ceased_to_match_since_it_was_listed_is_left_alone() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    let link = Proxy::to(world.url()).await;
    let admin = world.engine_on(link.pool()).launch().await.unwrap().admin();
    link.record();
    world.close("broken").await;
    for (id, plan) in [("asleep", "ship sleep"), ("completed", "ship"), ("first", "ship")] {
        failure(&errand::start(&engine, id, plan.to_owned()).await.unwrap()).await;
    }
    world.open("broken").await;
    // The deletion waits for this lock on the first of its runs, when it has listed them all.
    let mut lock = world.pool.begin().await.unwrap();
    sqlx::query("SELECT FROM durable.runs WHERE id = 'first' FOR UPDATE").execute(&mut *lock).await.unwrap();
    let meanwhile = async {
        eventually(async || link.requests_with("act_on_run") > 0).await;
        for id in ["asleep", "completed"] {
            errand::handle(&engine, id).retry().await.unwrap();
        }
        world.until_completed(1).await;
        lock.rollback().await.unwrap();
    };
    let delete = admin.act_on(&Filter::new().stopped(), &Action::delete(), &by()).into_future();
    let (tally, ()) = soon(async { tokio::join!(delete, meanwhile) }).await;
    assert_eq!(tally.map(|it| (it.done, it.refused)).unwrap(), (1, 2));
    assert_eq!(world.texts("SELECT id FROM durable.workflows ORDER BY id").await, ["asleep", "completed"]);
}
