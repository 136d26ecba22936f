//! Trees of runs in queues with `keep_slots`.

use durable::{Ctx, Engine, Failure, Queue, Signal, Status, workflow};
use support::{World, eventually, soon, stall, until_status};

use crate::assert_has;

const GO: Signal<()> = Signal::new("go");

/// Follows the plan's first word, and has a child follow the rest. The word is the child's queue, with its key after a
/// colon if that is another. `wait` waits for a signal first, and `late` waits for one between starting the child and
/// awaiting it.
#[workflow]
async fn chain(cx: &mut Ctx<'_>, plan: String) -> Result<(), Failure> {
    let mut words = plan.split_whitespace().peekable();
    if words.next_if_eq(&"wait").is_some() {
        cx.receive(GO).await?;
    }
    let is_late = words.next_if_eq(&"late").is_some();
    let Some(place) = words.next() else { return Ok(()) };
    let child = chain::child(cx, words.collect::<Vec<_>>().join(" "));
    let child = match place.split_once(':') {
        Some((queue, key)) => child.queue(queue).limit_key(key),
        None => child.queue(place),
    };
    let child = child.start().await?;
    if is_late {
        cx.receive(GO).await?;
    }
    child.result(cx).await
}

async fn worker(world: &World, queues: impl IntoIterator<Item = Queue>) -> Engine {
    let builder = world.engine().register::<chain>().waiting_in_memory(0);
    queues.into_iter().fold(builder, |builder, queue| builder.declare(queue)).launch().await.unwrap()
}

fn one_at_a_time(name: &str) -> Queue {
    Queue::new(name).concurrency(1).keep_slots()
}

#[tokio::test]
async fn a_descendant_borrows_the_slot_of_any_ancestor_in_its_queue() {
    let world = World::new().await;
    let engine = worker(&world, [Queue::new("a").concurrency_per_key(1).keep_slots(), one_at_a_time("b")]).await;
    for plan in ["c a", "c c c a a", "b a b a b", "a:other a:key"] {
        let run = chain::start(&engine, plan, plan.into()).queue("a").limit_key("key").await.unwrap();
        soon(run.result()).await.unwrap();
    }
}

#[tokio::test]
async fn so_it_does_when_the_setting_is_turned_on_under_a_tree() {
    let world = World::new().await;
    let engine = worker(&world, [Queue::new("a").concurrency(1)]).await;
    engine.queue("held").pause().await.unwrap();
    let run = chain::start(&engine, "r", "late held wait a wait".into()).queue("a").await.unwrap();
    until_status(&run, Status::Waiting).await;
    engine.queue("held").unpause().await.unwrap();
    let signal = async |depth: &str| {
        let waiting = format!("durable.workflows WHERE status = 'waiting' AND input->>'plan' = '{depth}'");
        world.until_any(&waiting).await;
        chain::handle(&engine, world.texts(&format!("SELECT id FROM {waiting}")).await.remove(0))
            .signal(GO, ())
            .await
            .unwrap();
    };
    signal("wait a wait").await;
    world.until_any("durable.workflows WHERE status = 'waiting' AND input->>'plan' = 'wait'").await;

    engine.declare(one_at_a_time("a")).await.unwrap();
    run.signal(GO, ()).await.unwrap();
    world.until_any("durable.runs WHERE stage = 'borrowing'").await;
    signal("wait").await;
    soon(run.result()).await.unwrap();
}

#[tokio::test]
async fn two_trees_that_each_need_the_others_slot_are_found_and_one_is_stalled() {
    let world = World::new().await;
    let engine = worker(&world, ["0", "a", "b"].map(one_at_a_time)).await;
    let mut runs = Vec::new();
    for (queue, plan) in [("a", "wait c b"), ("b", "wait a")] {
        let run = chain::start(&engine, queue, plan.into()).queue(queue).await.unwrap();
        until_status(&run, Status::Waiting).await;
        runs.push(run);
    }
    // The first waits for a slot that may yet be freed, which is no deadlock.
    runs[0].signal(GO, ()).await.unwrap();
    world.until_any("durable.workflows WHERE queue = 'b' AND status = 'queued'").await;
    eventually(async || world.count("durable.workflows WHERE status = 'waiting'").await == 3).await;
    assert_eq!(world.all::<i32>("SELECT ended FROM durable.end_deadlocks('', '')").await, [0]);

    // This one only waits behind the deadlock, and its queue is searched first.
    let behind = chain::start(&engine, "behind", "a".into()).queue("0").await.unwrap();
    until_status(&behind, Status::Waiting).await;
    runs[1].signal(GO, ()).await.unwrap();
    world.until_any("durable.workflows WHERE status = 'stalled'").await;
    let stalled = usize::from(runs[1].status().await.unwrap() == Status::Stalled);
    assert_has!(stall(&runs[stalled]).await, "deadlock", "queue \"a\"", "queue \"b\"", "terminate");
    runs[stalled].terminate().await.unwrap();
    soon(runs[1 - stalled].result()).await.unwrap();
    soon(behind.result()).await.unwrap();
}

#[tokio::test]
async fn so_is_a_child_with_another_key_in_a_full_queue_and_a_higher_limit_mends_it() {
    let world = World::new().await;
    let engine = worker(&world, [one_at_a_time("a")]).await;
    let run = chain::start(&engine, "r", "a:other".into()).queue("a").limit_key("key").await.unwrap();
    assert_has!(stall(&run).await, "deadlock", "Raise that queue's limit");
    engine.declare(Queue::new("a").concurrency(2).keep_slots()).await.unwrap();
    soon(chain::resume(&engine, "r").await.unwrap().result()).await.unwrap();
}

#[tokio::test]
async fn so_is_a_wide_fan_out_and_the_search_of_one_that_can_go_on_ends_at_once() {
    #[workflow]
    async fn wide(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let child = |mut cx, _| async move { chain::child(&mut cx, String::new()).queue("b").await };
        cx.fan_out("child", 300, 0..300, |n| *n, child).await.map(drop)
    }
    let world = crate::plans::quiet_world().await;
    let builder = world.engine().register::<chain>().register::<wide>().waiting_in_memory(0);
    let engine = builder.declare(one_at_a_time("a")).declare(one_at_a_time("b")).launch().await.unwrap();
    let other = chain::start(&engine, "other", "wait a".into()).queue("b").await.unwrap();
    until_status(&other, Status::Waiting).await;
    wide::start(&engine, "wide").queue("a").await.unwrap();
    world.until_suspended("wide").await;
    let mut worker = world.pool.acquire().await.unwrap();
    let (_, read) = crate::plans::cost(&mut worker, "SELECT durable.end_deadlocks('', '')::text").await;
    assert!(read < 250, "{read} rows");

    other.signal(GO, ()).await.unwrap();
    world.until_any("durable.workflows WHERE stall_reason LIKE '%deadlock%'").await;
}

#[tokio::test]
async fn a_count_that_a_migration_has_left_too_high_is_corrected() {
    let world = World::plain().await;
    let engine = worker(&world, [Queue::new("a").concurrency(40).keep_slots()]).await;
    world.sql("INSERT INTO durable.slot_counts (queue, scope, change) VALUES ('a', '', 40)").await;
    let run = chain::start(&engine, "r", String::new()).queue("a").await.unwrap();
    world.sql("SELECT durable.defer('', gen_random_uuid(), 'slots', 'a')").await;
    soon(run.result()).await.unwrap();
}

#[tokio::test]
async fn a_large_limit_is_kept_exactly_as_runs_finish_are_terminated_and_leave_children_behind() {
    #[workflow]
    async fn leaver(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let _child = stubborn::child(cx).start().await?;
        cx.receive(GO).await
    }
    #[workflow]
    async fn stubborn(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        while cx.receive(GO).await.is_err() {}
        Ok(())
    }

    let world = World::plain().await;
    let builder = world.engine().register::<chain>().register::<leaver>().register::<stubborn>();
    let engine = builder.declare(Queue::new("a").concurrency(50).keep_slots()).launch().await.unwrap();
    let leaver = leaver::start(&engine, "leaver").queue("a").await.unwrap();
    world.until_any("durable.workflows WHERE name = 'stubborn' AND status = 'waiting'").await;
    leaver.signal(GO, ()).await.unwrap();
    soon(leaver.result()).await.unwrap();
    let starts = (0..60).map(|n| chain::start(&engine, format!("r{n:02}"), "wait".into()).queue("a").limit_key(n % 2));
    let runs = engine.start_all(starts).await.unwrap();
    let until_begun = async |begun: i64| {
        let count = async || world.count("durable.workflows WHERE name = 'chain' AND started_at IS NOT NULL").await;
        eventually(async || count().await >= begun).await;
        assert_eq!(world.all::<i64>("SELECT durable.kept_slots('a', NULL)").await, [50]);
        assert_eq!(count().await, begun);
    };
    until_begun(49).await;
    runs[0].signal(GO, ()).await.unwrap();
    runs[1].terminate().await.unwrap();
    runs[2].delete().await.unwrap();
    until_begun(51).await;
    world.sql("SELECT durable.signal_workflow(id, 'go', 'null') FROM durable.workflows WHERE name = 'stubborn'").await;
    until_begun(52).await;

    // A run stops keeping its slot at its next claim once the setting is off.
    engine.declare(Queue::new("a").concurrency(50)).await.unwrap();
    world.sql("SELECT durable.signal_workflow(id, 'go', 'null') FROM durable.workflows").await;
    eventually(async || world.count("durable.workflows WHERE finished_at IS NULL").await == 0).await;
    assert_eq!(
        world.count("(SELECT FROM durable.slot_counts GROUP BY scope HAVING sum(change) <> 0) AS wrong").await,
        0
    );
}
