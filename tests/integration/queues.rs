//! Queues: who serves them, in what order, and how many at once.

use std::time::Duration;

use durable::{Ctx, Failure, Queue, Rate, Status, workflow};
use sqlx::Executor;
use sqlx::postgres::PgPoolOptions;
use support::desk::{ALL, Desk};
use support::job::{GO, job};
use support::process::WorkerProcess;
use support::script::script;
use support::{World, cancellation, soon, until_status};

use crate::{WORKER, assert_has};

#[tokio::test]
async fn a_worker_takes_only_the_queues_that_it_serves() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let engine = world.engine().register::<job>().queues(["other", "it's"]).launch().await.unwrap();
    let unserved = desk.job(&engine, "unserved", "call").await.unwrap();
    job::resume(&engine, "unserved").await.unwrap();
    desk.job(&engine, "a-unserved", "call").await.unwrap();
    desk.job(&engine, "served", "child").queue("other").await.unwrap();
    let input = format!(r#"{{"port": {}, "key": "k", "plan": "call"}}"#, desk.port);
    world.sql(&format!("SELECT durable.enqueue_workflow('job', '{input}', queue => 'it''s', limit_key => 'k')")).await;
    world.until_completed(3).await;
    assert_eq!(world.count("durable.workflows WHERE status = 'queued' AND queue = 'q'").await, 2);
    let _all = world.worker::<job>().await;
    soon(unserved.result()).await.unwrap();
    world.until_completed(5).await;
}

#[tokio::test]
async fn runs_begin_by_priority_and_then_in_order_with_limits_or_without() {
    for queue in [Queue::new("q"), Queue::new("q").concurrency(1)] {
        let (world, desk) = (World::new().await, Desk::open().await);
        let client = world.engine().declare(queue).launch().await.unwrap();
        desk.job(&client, "late", "call").priority(100).delay(Duration::from_secs(3600)).await.unwrap();
        let runs = [("x", 0), ("a-1", 0), ("a-2", 5), ("y", -128), ("b-1", 5), ("z", 127), ("a-3", 5), ("w", 0)];
        for (id, priority) in runs {
            desk.job(&client, id, "call").priority(priority).await.unwrap();
        }
        let _worker = world.engine().register::<job>().concurrency(1).launch().await.unwrap();
        world.until_completed(8).await;
        assert_eq!(desk.callers(ALL), ["z", "a-2", "b-1", "a-3", "x", "a-1", "w", "y"]);
    }
}

#[tokio::test]
async fn a_paused_queue_takes_starts_and_signals_and_runs_nothing() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let engine = world.worker::<job>().await;
    let plan = format!("{} wait call", "nap ".repeat(20));
    let waiting = desk.job(&engine, "waiting", &plan).await.unwrap();
    until_status(&waiting, Status::Waiting).await;
    engine.queue("q").pause().await.unwrap();
    engine.declare(Queue::new("q").concurrency(5)).await.unwrap();
    waiting.signal(GO, ()).await.unwrap();
    world.until_any("durable.runs WHERE id = 'waiting' AND worker IS NULL").await;
    let before = desk.callers(ALL);
    desk.job(&engine, "plain", "call").await.unwrap();
    desk.job(&engine, "a-1", "call").await.unwrap();
    job::resume(&engine, "plain").await.unwrap();
    soon(desk.job(&engine, "elsewhere", "sleep").queue("other").await.unwrap().result()).await.unwrap();
    assert_eq!(desk.callers(ALL), before);
    assert_eq!(world.count("durable.queues WHERE name = 'q' AND paused AND concurrency = 5").await, 1);
    engine.queue("q").unpause().await.unwrap();
    world.until_completed(4).await;
}

#[tokio::test]
async fn limits_hold_across_processes_and_slots_come_back_after_kills() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let client = world.engine().declare(Queue::new("q").concurrency(5).concurrency_per_key(2)).launch().await.unwrap();
    let ids = (0..30).flat_map(|n| ["a-", "b-", "c-", "plain"].map(|key| format!("{key}{n}")));
    client.start_all(ids.map(|id| desk.job(&client, &id, "call nap call"))).await.unwrap();

    desk.hold(&[ALL]);
    let first = WorkerProcess::launch(WORKER, world.url()).await;
    desk.until_open(ALL, 5).await;
    let mut others = Vec::new();
    for _ in 0..3 {
        others.push(WorkerProcess::launch(WORKER, world.url()).await);
    }
    first.kill();
    desk.hold(&[]);
    desk.until_calls(ALL, 100).await;
    others.remove(0).kill();
    world.until_completed(120).await;
    assert_eq!(desk.peak(ALL), 5);
    assert_eq!(["a", "b", "c"].map(|key| desk.peak(key)).into_iter().max(), Some(2));

    desk.hold(&[ALL]);
    client.start_all((0..9).map(|n| desk.job(&client, &format!("k{}-{n}", n % 3), "call"))).await.unwrap();
    desk.until_open(ALL, 5).await;
}

#[tokio::test]
async fn limits_hold_where_transactions_are_serializable_by_default() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let client = world.engine().declare(Queue::new("q").concurrency(3).concurrency_per_key(1)).launch().await.unwrap();
    let mut workers = Vec::new();
    for level in ["serializable", "repeatable read", "repeatable read"] {
        let set = format!("SET default_transaction_isolation = '{level}'");
        let options = PgPoolOptions::new().after_connect(move |connection, _| {
            let set = sqlx::AssertSqlSafe(set.clone());
            Box::pin(async move { connection.execute(set).await.map(drop) })
        });
        let pool = options.connect_lazy(world.url()).unwrap();
        workers.push(world.engine_on(pool).register::<job>().launch().await.unwrap());
    }
    let ids = (0..10).flat_map(|n| ["a", "b", "c", "d"].map(|key| format!("{key}-{n}")));
    client.start_all(ids.map(|id| desk.job(&client, &id, "call nap call"))).await.unwrap();
    world.until_completed(40).await;
    assert!(desk.peak(ALL) <= 3);
    assert_eq!(["a", "b", "c", "d"].map(|key| desk.peak(key)), [1; 4]);
}

/// Behind a pooler, each statement may go to a backend with another default.
#[tokio::test]
async fn a_default_isolation_that_changes_under_a_connection_reaches_no_claim() {
    let world = World::plain().await;
    let engine = world.engine().register::<script>().declare(Queue::new("q").concurrency(1)).launch().await.unwrap();
    let trigger = "
        CREATE TABLE levels (level text);
        CREATE FUNCTION turn_strict() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO public.levels VALUES (current_setting('transaction_isolation'));
            SET default_transaction_isolation = 'repeatable read';
            RETURN NULL;
        END $$;
        CREATE TRIGGER turn_strict AFTER INSERT OR UPDATE ON durable.runs FOR EACH ROW EXECUTE FUNCTION turn_strict()";
    world.sql(trigger).await;
    for n in 0..5 {
        soon(script::start(&engine, format!("r{n}"), "a".into()).queue("q").await.unwrap().result()).await.unwrap();
    }
    assert_eq!(world.texts("SELECT DISTINCT level FROM levels").await, ["read committed"]);
}

#[tokio::test]
async fn a_key_at_its_limit_holds_up_no_other() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let client = world.engine().declare(Queue::new("q").concurrency_per_key(1)).launch().await.unwrap();
    desk.hold(&["a"]);
    client.start_all((0..10_000).map(|n| desk.job(&client, &format!("a-{n}"), "call"))).await.unwrap();
    let other = desk.job(&client, "b-0", "call").await.unwrap();
    let _worker = world.worker::<job>().await;
    soon(other.result()).await.unwrap();
    desk.until_open("a", 1).await;
    assert_eq!(desk.callers("a"), ["a-0"]);
}

#[tokio::test]
async fn limits_can_be_set_raised_lowered_and_lifted_while_runs_are_under_way() {
    for limit in [Queue::concurrency, Queue::concurrency_per_key] {
        let (world, desk) = (World::new().await, Desk::open().await);
        let (worker, client) = (world.worker::<job>().await, world.client().await);
        let start = async |ids: std::ops::Range<u32>| {
            worker.start_all(ids.map(|n| desk.job(&worker, &format!("a-{n}"), "call"))).await.unwrap()
        };
        let settles_at = async |open| {
            desk.until_open(ALL, open).await;
            world.let_pass("300 ms").await;
            assert_eq!(desk.open_calls(ALL), open);
        };
        desk.hold(&[ALL]);
        let first = start(0..2).await;
        desk.until_open(ALL, 2).await;
        client.declare(limit(Queue::new("q"), 3)).await.unwrap();
        start(2..10).await;
        settles_at(3).await;
        client.declare(limit(Queue::new("q"), 5)).await.unwrap();
        settles_at(5).await;
        client.declare(limit(Queue::new("q"), 4)).await.unwrap();
        first[0].terminate().await.unwrap();
        first[1].delete().await.unwrap();
        desk.until_calls(ALL, 6).await;
        support::eventually(async || desk.open_calls(ALL) <= 4).await;
        settles_at(4).await;
        client.declare(Queue::new("q")).await.unwrap();
        settles_at(8).await;
    }
}

#[tokio::test]
async fn a_waiting_run_gives_up_its_slot_and_needs_one_to_go_on() {
    for in_memory in [0, 100] {
        let (world, desk) = (World::new().await, Desk::open().await);
        let builder = world.engine().register::<job>().waiting_in_memory(in_memory);
        let engine = builder.declare(Queue::new("q").concurrency(1)).launch().await.unwrap();
        // The naps make a history that is worth keeping in memory.
        let first = desk.job(&engine, "a-1", &format!("{} call wait call", "nap ".repeat(40))).await.unwrap();
        desk.until_calls("a", 1).await;
        desk.hold(&["b"]);
        let second = desk.job(&engine, "b-1", "call child again").await.unwrap();
        desk.until_open("b", 1).await;
        first.signal(GO, ()).await.unwrap();
        world.let_pass("300 ms").await;
        desk.hold(&[]);
        soon(first.result()).await.unwrap();
        soon(second.result()).await.unwrap();
        assert_eq!((desk.callers(ALL).len(), desk.peak(ALL)), (5, 1));
    }
}

#[tokio::test]
async fn a_queue_that_keeps_slots_runs_each_account_in_order_through_waits_and_kills() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let queue = Queue::new("q").concurrency(2).concurrency_per_key(1).keep_slots();
    let client = world.engine().declare(queue).launch().await.unwrap();
    let ids = (0..4).flat_map(|n| ["a", "b", "c"].map(|key| format!("{key}-{n}")));
    client.start_all(ids.map(|id| desk.job(&client, &id, "call sleep child again"))).await.unwrap();
    let first = WorkerProcess::launch(WORKER, world.url()).await;
    desk.until_calls(ALL, 5).await;
    desk.hold(&[ALL]);
    desk.until_open(ALL, 1).await;
    let _others = [WorkerProcess::launch(WORKER, world.url()).await, WorkerProcess::launch(WORKER, world.url()).await];
    first.kill();
    desk.hold(&[]);
    world.until_completed(24).await;
    for key in ["a", "b", "c"] {
        let mut callers = desk.callers(key);
        callers.retain(|id| !id.contains("@child"));
        callers.dedup();
        assert_eq!(callers, (0..4).map(|n| format!("{key}-{n}")).collect::<Vec<_>>());
        assert_eq!(desk.peak(key), 1);
    }
    assert!(desk.peak(ALL) <= 2);
}

#[tokio::test]
async fn a_kept_slot_is_freed_by_any_end() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let queue = Queue::new("q").concurrency_per_key(1).keep_slots();
    let engine = world.engine().register::<job>().declare(queue).launch().await.unwrap();
    let plans = ["call wait", "call wait", "call wait", "call fail", "call"].into_iter().enumerate();
    let runs = engine.start_all(plans.map(|(n, plan)| desk.job(&engine, &format!("a-{n}"), plan))).await.unwrap();
    until_status(&runs[0], Status::Waiting).await;
    assert_eq!(desk.callers(ALL), ["a-0"]);
    runs[0].cancel().await.unwrap();
    cancellation(&runs[0]).await;
    until_status(&runs[1], Status::Waiting).await;
    runs[1].terminate().await.unwrap();
    until_status(&runs[2], Status::Waiting).await;
    runs[2].delete().await.unwrap();
    soon(runs[4].result()).await.unwrap();
}

#[tokio::test]
async fn a_child_stands_where_its_parent_does_unless_told_otherwise() {
    #[workflow]
    async fn leaf(_cx: &mut Ctx<'_>) -> Result<(), Failure> {
        Ok(())
    }
    #[workflow]
    async fn parent(cx: &mut Ctx<'_>) -> Result<String, Failure> {
        leaf::child(cx).await?;
        leaf::child(cx).queue("\"r\"").limit_key(7).priority(-1).await?;
        Ok(leaf::child(cx).queue("").await.unwrap_err().to_string())
    }
    let world = World::new().await;
    let engine = world.engine().register::<parent>().register::<leaf>().launch().await.unwrap();
    let run = parent::start(&engine, "p").queue("q").limit_key("k").priority(3).await.unwrap();
    assert_eq!(soon(run.result()).await.unwrap(), "the queue name is empty");
    let children =
        "SELECT concat_ws(' ', queue, limit_key, priority) FROM durable.workflows WHERE name = 'leaf' ORDER BY id";
    assert_eq!(world.texts(children).await, ["q k 3", "\"r\" 7 -1"]);
}

#[tokio::test]
async fn what_cannot_work_is_refused_and_nothing_is_stored() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let engine = world.client().await;
    for (queue, problem) in [
        (Queue::new(""), "queue name is empty"),
        (Queue::new("q").concurrency(0), "concurrency is 0"),
        (Queue::new("q").concurrency_per_key(u32::MAX), "per key is 4294967295"),
        (Queue::new("q").rate(Rate::per_second(0)), "rate is 0"),
        (Queue::new("q").rate_per_key(Rate::new(1, Duration::ZERO)), "period must be more than zero"),
        (Queue::new("q").keep_slots(), "no slots to keep"),
    ] {
        assert_has!(engine.declare(queue.clone()).await.unwrap_err(), problem);
        assert_has!(world.engine().declare(Queue::new("good")).declare(queue).launch().await.unwrap_err(), problem);
    }
    assert_has!(world.engine().register::<job>().queues([""; 0]).launch().await.unwrap_err(), "`queues` is empty");
    assert_has!(desk.job(&engine, "r", "").queue("q\0").await.unwrap_err(), "queue name has a NUL");
    assert_has!(desk.job(&engine, "r", "").limit_key("k".repeat(257)).await.unwrap_err(), "limit key has 257 bytes");
    for (option, problem) in [("priority => 128", "priority"), ("limit_key => ''", "limit key")] {
        let sql = sqlx::AssertSqlSafe(format!("SELECT durable.enqueue_workflow('job', '{{}}', {option})"));
        assert_has!(world.pool.execute(sql).await.unwrap_err(), problem);
    }
    assert_eq!(world.count("durable.queues").await + world.count("durable.workflows").await, 0);
}

fn one_per_account() -> Queue {
    Queue::new("q").concurrency_per_key(1).keep_slots()
}

#[tokio::test]
async fn a_child_that_outlives_its_cancelled_parent_still_holds_the_accounts_slot() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let engine = world.engine().register::<job>().declare(one_per_account()).launch().await.unwrap();
    desk.hold(&["a"]);
    let first = desk.job(&engine, "a-1", "child").await.unwrap();
    let second = desk.job(&engine, "a-2", "call").await.unwrap();
    desk.until_open("a", 1).await;
    first.cancel().await.unwrap();
    world.let_pass("500 ms").await;
    desk.hold(&[]);
    soon(second.result()).await.unwrap();
    assert_eq!(desk.peak("a"), 1, "{:?}", desk.callers("a"));
}

#[tokio::test]
async fn a_bulk_start_keeps_its_order_when_some_have_a_deduplication_key() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let engine = world.engine().register::<job>().declare(one_per_account()).launch().await.unwrap();
    let start = |id| desk.job(&engine, id, "call");
    engine.start_all([start("a-1"), start("a-2"), start("a-3"), start("a-4").dedupe_key("k")]).await.unwrap();
    world.until_completed(4).await;
    assert_eq!(desk.callers("a"), ["a-1", "a-2", "a-3", "a-4"]);
}

#[tokio::test]
async fn an_accounts_order_holds_when_its_workflows_have_different_workers() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let engine = world.engine().register::<job>().declare(one_per_account()).launch().await.unwrap();
    let first = script::start(&engine, "first", String::new()).queue("q").limit_key("a");
    let first = first.await.unwrap();
    let second = desk.job(&engine, "a-2", "call").await.unwrap();
    world.let_pass("500 ms").await;
    let _other = world.worker::<script>().await;
    soon(first.result()).await.unwrap();
    soon(second.result()).await.unwrap();
    assert_eq!(world.texts("SELECT id FROM durable.workflows ORDER BY started_at").await, ["first", "a-2"]);
}

#[tokio::test]
async fn an_urgent_run_is_not_behind_a_backlog_of_other_keys() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let client = world.engine().declare(Queue::new("q").concurrency_per_key(1)).launch().await.unwrap();
    client.start_all((0..5_000).map(|n| desk.job(&client, &format!("k{n}-1"), "call"))).await.unwrap();
    desk.job(&client, "urgent-1", "call").priority(100).await.unwrap();
    let _worker = world.engine().register::<job>().concurrency(1).launch().await.unwrap();
    desk.until_calls(ALL, 1).await;
    assert_eq!(desk.callers(ALL)[0], "urgent-1");
}

#[tokio::test]
async fn priority_holds_between_a_limited_queue_and_another() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let client = world.engine().declare(Queue::new("q").concurrency(10)).launch().await.unwrap();
    desk.job(&client, "high", "call").priority(9).await.unwrap();
    desk.job(&client, "middle", "call").queue("other").await.unwrap();
    desk.job(&client, "low", "call").priority(-9).await.unwrap();
    desk.hold(&[ALL]);
    let _worker = world.engine().register::<job>().concurrency(2).launch().await.unwrap();
    desk.until_open(ALL, 2).await;
    let mut callers = desk.callers(ALL);
    callers.sort();
    assert_eq!(callers, ["high", "middle"]);
}

#[tokio::test]
async fn priority_holds_across_every_level_with_limits_or_without() {
    let limited = Queue::new("q").concurrency(1);
    for (queue, has_keys) in
        [(Queue::new("q"), false), (limited, false), (Queue::new("q").concurrency_per_key(1), true)]
    {
        let (world, desk) = (World::new().await, Desk::open().await);
        let client = world.engine().declare(queue).launch().await.unwrap();
        let id = |level: i8| {
            if has_keys && level % 2 == 0 {
                format!("k{}-{level}", level.unsigned_abs())
            } else {
                format!("{}", level.cast_unsigned())
            }
        };
        let start = |level: i8| desk.job(&client, &id(level), "call").queue(if level % 3 == 0 { "other" } else { "q" });
        client.start_all((i8::MIN..=i8::MAX).map(|level| start(level).priority(level))).await.unwrap();
        let _worker = world.engine().register::<job>().concurrency(1).launch().await.unwrap();
        desk.until_calls(ALL, 40).await;
        assert_eq!(desk.callers(ALL)[..40], (88..=127).rev().map(id).collect::<Vec<_>>());
    }
}
