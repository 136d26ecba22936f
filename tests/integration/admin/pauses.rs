//! Pausing one run, or all the runs of a workflow.

use durable::admin::{Action, Filter, ObstacleKind};
use durable::{Ctx, Engine, Failure, Queue, Status, workflow};
use support::script::{plain, script, transact};
use support::{World, cancellation, eventually, soon, stall, until_status};

use super::{WORD, by, errand, until_obstacles};
use crate::assert_has;

async fn act(engine: &Engine, id: &str, action: Action) {
    engine.admin().act(id, &action, &by()).await.unwrap();
}

/// Returns once the worker has heard of all that was done before, since a run that waits in its memory has been given a later signal.
async fn until_heard(engine: &Engine, id: &str) {
    let run = errand::start(engine, id, "receive".to_owned()).await.unwrap();
    until_status(&run, Status::Waiting).await;
    run.signal(WORD, String::new()).await.unwrap();
    soon(run.result()).await.unwrap();
}

async fn worker(world: &World) -> Engine {
    let ordered = Queue::new("keyed").concurrency_per_key(1);
    world.engine().register::<errand>().register::<script>().declare(ordered).launch().await.unwrap()
}

#[tokio::test]
async fn a_paused_run_records_the_step_under_way_and_begins_no_other() {
    let world = World::new().await;
    let engine = worker(&world).await;
    for (id, first, effect) in [("plain", "a", "a"), ("tx", "tx", "in tx")] {
        world.close(first).await;
        let run = script::start(&engine, id, format!("{first} b")).await.unwrap();
        world.until_effect(id, effect).await;
        act(&engine, id, Action::pause()).await;
        until_heard(&engine, &format!("after {id}")).await;
        world.open(first).await;
        until_status(&run, Status::Queued).await;

        assert_has!(until_obstacles(&engine.admin(), id, &[ObstacleKind::Paused]).await[0], "by on-call (testing)");
        assert_has!(engine.admin().act(id, &Action::resume(), &by()).await.unwrap_err(), "unpause it");
        script::resume(&engine, id).await.unwrap();
        until_heard(&engine, &format!("later than {id}")).await;
        assert_eq!((world.keys(id).await.len(), world.times(id, "b").await), (1, 0));
        act(&engine, id, Action::unpause()).await;
        assert_eq!(soon(run.result()).await.unwrap(), format!("{first} b"));
        assert_eq!(world.times(id, first).await, 1);
    }
}

#[tokio::test]
async fn a_pause_outlasts_signals_cancellations_and_the_worker() {
    let world = World::new().await;
    let client = world.client().await;
    let start = |id, plan: &str| errand::start(&client, id, plan.to_owned());
    let (unbegun, keyed) =
        (start("unbegun", "a").await.unwrap(), start("keyed", "a").queue("keyed").limit_key("k").await.unwrap());
    for id in ["unbegun", "keyed"] {
        act(&client, id, Action::pause()).await;
    }
    let first = worker(&world).await;
    let (signalled, cancelled) =
        (start("signalled", "receive a").await.unwrap(), start("cancelled", "sleep").await.unwrap());
    for id in ["signalled", "cancelled"] {
        world.until_suspended(id).await;
        act(&client, id, Action::pause()).await;
    }
    signalled.signal(WORD, "hello".to_owned()).await.unwrap();
    cancelled.cancel().await.unwrap();
    first.shutdown().await;
    let second = worker(&world).await;
    until_status(&signalled, Status::Queued).await;
    until_status(&cancelled, Status::Queued).await;
    soon(start("of the same key", "b").queue("keyed").limit_key("k").await.unwrap().result()).await.unwrap();
    until_heard(&second, "later").await;

    let paused = Filter::new().paused();
    let listed = client.admin().list(&paused, 10, None).await.unwrap().runs;
    assert_eq!(listed.iter().map(|run| &run.id).collect::<Vec<_>>(), ["cancelled", "signalled", "keyed", "unbegun"]);
    assert_eq!(world.count("durable.workflows WHERE paused AND status = 'queued'").await, 4);
    assert_eq!(world.count("effects WHERE what = 'a'").await, 0);
    assert_eq!(client.admin().act_on(&paused, &Action::unpause(), &by()).await.unwrap().done, 4);
    for (run, result) in [(unbegun, "a"), (keyed, "a"), (signalled, "hello a")] {
        assert_eq!(soon(run.result()).await.unwrap(), result);
    }
    cancellation(&cancelled).await;
}

#[tokio::test]
async fn a_stalled_run_stays_paused_when_a_build_that_fits_it_arrives() {
    let world = World::new().await;
    let stateless =
        Engine::builder(world.new_pool(4)).register::<script>().build_id("stateless").launch().await.unwrap();
    let run = script::start(&stateless, "r", "a".to_owned()).await.unwrap();
    stall(&run).await;
    act(&stateless, "r", Action::pause()).await;
    let engine = worker(&world).await;
    until_heard(&engine, "later").await;
    assert_eq!(world.count("durable.workflows WHERE paused AND status = 'stalled'").await, 1);
    act(&engine, "r", Action::unpause()).await;
    until_status(&run, Status::Completed).await;
}

#[tokio::test]
async fn a_paused_workflow_stops_its_runs_and_those_that_start_later_and_no_others() {
    let world = World::new().await;
    let engine = worker(&world).await;
    let admin = engine.admin();
    world.close("a").await;
    let under_way = script::start(&engine, "under way", "a b".to_owned()).await.unwrap();
    world.until_effect("under way", "a").await;
    admin.pause_workflow("script", &by()).await.unwrap();
    let later = script::start(&engine, "later", "b".to_owned()).await.unwrap();
    let keyed = script::start(&engine, "keyed", "b".to_owned()).queue("keyed").limit_key("k").await.unwrap();
    script::resume(&engine, "later").await.unwrap();
    act(&engine, "keyed", Action::pause()).await;
    until_heard(&engine, "of another workflow").await;
    world.open("a").await;
    until_status(&under_way, Status::Queued).await;
    until_heard(&engine, "yet another").await;

    assert_eq!(world.count("effects WHERE what = 'b'").await, 0);
    assert_has!(until_obstacles(&admin, "later", &[ObstacleKind::WorkflowPaused]).await[0], "by on-call");
    let shown = admin.workflows().await.unwrap().pop().unwrap();
    assert_eq!(
        (&*shown.name, shown.paused, shown.queued, &*shown.last_action.unwrap().operator),
        ("script", true, 3, "on-call")
    );
    admin.unpause_workflow("script", &by()).await.unwrap();
    for run in [under_way, later] {
        soon(run.result()).await.unwrap();
    }
    assert_eq!(keyed.status().await.unwrap(), Status::Queued);
    act(&engine, "keyed", Action::terminate()).await;
    eventually(async || admin.count(&Filter::new().paused()).await.unwrap() == 0).await;
}

#[tokio::test]
async fn a_run_that_fails_in_its_last_step_is_not_paused_when_it_is_retried() {
    let world = World::new().await;
    let engine = worker(&world).await;
    world.close("a").await;
    let run = errand::start(&engine, "r", "a fail:no".to_owned()).await.unwrap();
    world.until_effect("r", "a").await;
    act(&engine, "r", Action::pause()).await;
    world.open("a").await;
    until_status(&run, Status::Failed).await;
    assert!(!engine.admin().run("r").await.unwrap().paused);

    engine.shutdown().await;
    let _fixed = world.engine().register::<errand>().build_id("fixed").launch().await.unwrap();
    act(&world.client().await, "r", Action::retry()).await;
    world.until_any("durable.workflows w JOIN durable.actions a ON a.workflow_id = w.id AND action = 'retry' AND finished_at > acted_at").await;
}

#[workflow]
async fn side_by_side(cx: &mut Ctx<'_>) -> Result<String, Failure> {
    let (mut a, mut b) = (cx.branch("a"), cx.branch("b"));
    let chain = async {
        plain(&mut b, "first").await?;
        transact(&mut b, "tx").await
    };
    tokio::try_join!(plain(&mut a, "long"), chain).map(|(_, last)| last)
}

#[tokio::test]
async fn a_run_that_is_paused_during_a_long_step_holds_no_connection_and_goes_on_at_once_when_unpaused() {
    let world = World::new().await;
    // Tx steps may have one connection of this pool.
    let engine =
        world.engine_on(world.new_pool(2)).register::<errand>().register::<side_by_side>().launch().await.unwrap();
    world.close("long").await;
    world.close("first").await;
    let run = side_by_side::start(&engine, "r").await.unwrap();
    world.until_effect("r", "first").await;
    act(&engine, "r", Action::pause()).await;
    until_heard(&engine, "later").await;
    world.open("first").await;
    world.until_any("durable.steps WHERE key = 'b/plain'").await;
    soon(errand::start(&engine, "other", "tx".to_owned()).await.unwrap().result()).await.unwrap();
    assert_eq!(world.times("r", "in tx").await, 0);

    act(&engine, "r", Action::unpause()).await;
    world.until_effect("r", "tx").await;
    world.open("long").await;
    assert_eq!((soon(run.result()).await.unwrap(), world.times("r", "long").await), ("tx".to_owned(), 1));
}
