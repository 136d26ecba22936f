//! What a worker's statements cost beside large backlogs, in rows read and not in time.

use std::time::{Duration, SystemTime};

use durable::dev::Cluster;
use durable::{Overlap, Queue, Rate};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use support::job::job;
use support::script::script;
use support::{World, soon};

const BACKLOG: u32 = 5_000;

/// An open transaction anywhere in a cluster keeps dead rows in sight, and they would be counted.
pub async fn quiet_world() -> World {
    World::on(Cluster::start().await.unwrap().database().await.unwrap()).await
}

/// Ends them all in one statement, with something in this column of their results.
async fn end_every_run(world: &World, status: &str, column: &str) {
    let sql = format!(
        "WITH ended AS (UPDATE durable.runs SET status = '{status}', finished_at = now(), due_at = NULL RETURNING id, run_id)
         INSERT INTO durable.results (workflow_id, run_id, {column}) SELECT id, run_id, '{{}}' FROM ended"
    );
    world.sql(&sql).await;
}

/// What a statement returns, and how many rows and index entries of the engine's it reads.
pub async fn cost(connection: &mut PgConnection, select: &str) -> (Vec<String>, i64) {
    let read = "SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
                WHERE relnamespace = 'durable'::regnamespace";
    let mut tx = connection.begin().await.unwrap();
    let before: i64 = sqlx::query_scalar(read).fetch_one(&mut *tx).await.unwrap();
    let returned = sqlx::query_scalar(AssertSqlSafe(select)).fetch_all(&mut *tx).await.unwrap();
    let after: i64 = sqlx::query_scalar(read).fetch_one(&mut *tx).await.unwrap();
    tx.commit().await.unwrap();
    (returned, after - before)
}

#[tokio::test]
async fn a_claim_reads_nothing_of_any_backlog() {
    claim_beside_backlogs("").await;
}

#[tokio::test]
async fn nor_does_one_that_was_planned_for_empty_tables() {
    claim_beside_backlogs("VACUUM ANALYZE").await;
}

async fn claim_beside_backlogs(while_empty: &str) {
    const CLAIM: &str = "SELECT id FROM durable.claim_runs(1, '{script}', '{keys, full, slow, paused, default, many}', 3) WHERE id IS NOT NULL";
    let world = quiet_world().await;
    let queues = [
        Queue::new("keys").concurrency_per_key(1),
        Queue::new("full").concurrency(1),
        Queue::new("slow").rate(Rate::per_hour(1)),
        Queue::new("many").concurrency_per_key(1).keep_slots(),
    ];
    let engine =
        queues.into_iter().fold(world.engine(), |builder, queue| builder.declare(queue)).launch().await.unwrap();
    engine.queue("paused").pause().await.unwrap();
    let start = |id: String, queue: &str| script::start(&engine, id, String::new()).queue(queue);

    world.sql(while_empty).await;
    let mut claimer = PgConnection::connect(world.url()).await.unwrap();
    start("keys".into(), "keys").limit_key("a").await.unwrap();
    for queue in ["full", "slow", "default"] {
        start(queue.into(), queue).await.unwrap();
    }
    assert_eq!([cost(&mut claimer, CLAIM).await.0, cost(&mut claimer, CLAIM).await.0].concat().len(), 4);

    let backlog = (0..BACKLOG).flat_map(|n| {
        [
            start(format!("a{n}"), "keys").limit_key("a"),
            start(format!("full{n}"), "full"),
            start(format!("slow{n}"), "slow"),
            start(format!("paused{n}"), "paused"),
            start(format!("unserved{n}"), "unserved"),
            start(format!("asleep{n}"), "default").priority(1).delay(Duration::from_secs(3600)),
        ]
    });
    engine.start_all(backlog).await.unwrap();
    let unknown = (0..BACKLOG).map(|n| job::start(&engine, format!("unknown{n}"), 0, String::new(), String::new()));
    engine.start_all(unknown).await.unwrap();

    for analysed in [false, true] {
        if analysed {
            world.sql("ANALYZE").await;
        }
        let (claimed, read) = cost(&mut claimer, CLAIM).await;
        assert!(claimed.is_empty() && read < 200, "{claimed:?} for {read} rows");
        let wanted = [format!("b {analysed}"), format!("plain {analysed}")];
        start(wanted[0].clone(), "keys").limit_key(&wanted[0]).await.unwrap();
        start(wanted[1].clone(), "default").await.unwrap();
        let (claimed, read) = cost(&mut claimer, CLAIM).await;
        assert!(claimed == wanted && read < 200, "{claimed:?} for {read} rows");
    }

    // Nor does it matter how many keys are in line.
    engine.start_all((0..BACKLOG).map(|n| start(format!("many{n}"), "many").limit_key(n))).await.unwrap();
    while let (keys, read) = cost(&mut claimer, "SELECT durable.line_up_keys()::text").await
        && keys != ["0"]
    {
        assert!(read < 128 * 25, "{keys:?} keys for {read} rows");
    }
    world.sql("VACUUM durable.key_changes").await;
    let (claimed, read) = cost(&mut claimer, CLAIM).await;
    assert!(claimed == ["many0", "many1", "many2"] && read < 300, "{claimed:?} for {read} rows");

    for chore in [
        "drain_and_look('')",
        "do_deferred('1 s')",
        "settle_debounces()",
        "release_ticks()",
        "purge_runs('completed', '1 day', 0)",
    ] {
        let (_, read) = cost(&mut claimer, &format!("SELECT durable.{chore}::text")).await;
        assert!(read < 20, "{chore} read {read} rows");
    }
}

#[tokio::test]
async fn a_claim_looks_once_at_each_level_of_priority_and_forgets_none() {
    let world = quiet_world().await;
    let client = world.engine().declare(Queue::new("full").concurrency(1)).launch().await.unwrap();
    let mut claimer = PgConnection::connect(world.url()).await.unwrap();
    let levels = |queue: &'static str| {
        let start = |level: i8| script::start(&client, format!("{queue} {level}"), String::new()).queue(queue);
        client.start_all((i8::MIN..=i8::MAX).map(|level| start(level).priority(level)))
    };
    let claim = |memory: &str| {
        format!("SELECT coalesce(id, fresh_input) FROM durable.claim_runs(1, '{{script}}', NULL, 1{memory})")
    };
    levels("full").await.unwrap();
    // Many levels are not mistaken for dead rows, so the claim returns no memory.
    assert_eq!(cost(&mut claimer, &claim("")).await.0, ["full 127"]);
    let (claimed, read) = cost(&mut claimer, &claim("")).await;
    assert!(claimed.is_empty() && read < 600, "{claimed:?} for {read} rows");

    levels("free").await.unwrap();
    let remember = "SELECT durable.remember_heads(durable.queue_heads('{script}', NULL, NULL), NULL, NULL)";
    let memory = cost(&mut claimer, remember).await.0.remove(0);
    assert_eq!(cost(&mut claimer, &claim(&format!(", '{memory}', false"))).await.0[0], "free 127");
}

#[tokio::test]
async fn debounces_and_backfills_are_worked_off_in_bounded_batches() {
    let world = quiet_world().await;
    let (engine, mut worker) = (world.client().await, PgConnection::connect(world.url()).await.unwrap());
    let start =
        |id: String, key, quiet| script::start(&engine, id, String::new()).debounce(key, Duration::from_secs(quiet));
    engine.start_all((0..BACKLOG).map(|n| start(format!("withdrawn{n}"), "withdrawn", 60))).await.unwrap();
    end_every_run(&world, "cancelled", "error").await;
    engine.start_all((0..BACKLOG).map(|n| start(format!("burst{n}"), "burst", 86_400))).await.unwrap();
    start("last".to_owned(), "burst", 120).await.unwrap();
    world.set_clock(&world.texts("SELECT (now() + '1h')::text").await[0]).await;
    while let (settled, read) = cost(&mut worker, "SELECT durable.settle_debounces()::text").await
        && settled != ["0"]
    {
        assert!(read < i64::from(BACKLOG), "{settled:?} starts for {read} rows");
    }
    assert_eq!(world.texts("SELECT id FROM durable.workflows WHERE status <> 'cancelled'").await, ["last"]);

    let hour = Duration::from_secs(3600);
    engine.declare(script::schedule("s", String::new()).every(hour).overlap(Overlap::Wait)).await.unwrap();
    engine.schedule("s").backfill(SystemTime::now() - BACKLOG * hour..SystemTime::now()).await.unwrap();
    let (released, read) = cost(&mut worker, "SELECT durable.release_ticks()::text").await;
    assert!(released == ["1"] && read < 20, "{released:?} for {read} rows");
}

#[tokio::test]
async fn a_claim_passes_over_no_dead_rows_that_an_old_snapshot_keeps() {
    let world = quiet_world().await;
    let (client, mut claimer) = (world.client().await, PgConnection::connect(world.url()).await.unwrap());
    let mut old = world.pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await.unwrap();
    let start = |id: &str| script::start(&client, id, String::new());
    client.start_all((0..BACKLOG).map(|n| start(&n.to_string()))).await.unwrap();
    end_every_run(&world, "completed", "output").await;
    world.let_pass("100 ms").await;

    start("first").await.unwrap();
    let claim = |memory: &str| {
        format!("SELECT coalesce(id, fresh_input) FROM durable.claim_runs(1, '{{script}}', NULL, 3{memory})")
    };
    let (mut found, read) = cost(&mut claimer, &claim("")).await;
    assert!(found[0] == "first" && read > i64::from(BACKLOG), "{found:?} for {read} rows");
    for id in ["second", "third"] {
        start(id).await.unwrap();
        let read;
        (found, read) = cost(&mut claimer, &claim(&format!(", '{}', false", found[1]))).await;
        assert!(found[0] == id && read < 50, "{found:?} for {read} rows");
    }

    // A worker still finds a line that it does not know, and a run that commits behind what it remembers.
    let mut late = world.pool.begin().await.unwrap();
    let behind = start("behind").in_tx(&mut late).await.unwrap();
    let _worker = world.worker::<script>().await;
    for run in [start("known"), start("unknown").priority(5), start("known again")] {
        soon(run.await.unwrap().result()).await.unwrap();
    }
    world.let_pass("200 ms").await;
    late.commit().await.unwrap();
    soon(behind.result()).await.unwrap();
    sqlx::query("SELECT 1").execute(&mut *old).await.unwrap();
}

#[tokio::test]
async fn a_listing_reads_no_more_than_a_page_of_each_kind() {
    let world = quiet_world().await;
    let engine = world.client().await;
    let mut lister = PgConnection::connect(world.url()).await.unwrap();
    let list = |filter: &str| format!("SELECT id FROM durable.newest_runs({filter}, 10)");
    cost(&mut lister, &list("NULL, NULL, NULL, '-infinity', 'infinity', ''")).await;
    script::start(&engine, "rare", String::new()).queue("rare").await.unwrap();
    world
        .sql(&format!("SELECT durable.enqueue_workflow('w', '{{}}', n::text) FROM generate_series(1, {BACKLOG}) n"))
        .await;
    let at = world.texts("SELECT created_at::text FROM durable.workflows WHERE id = '1'").await.remove(0);
    for (filter, runs) in [
        ("NULL, NULL, NULL, '-infinity', 'infinity', ''", 10),
        ("NULL, NULL, 'rare', '-infinity', 'infinity', ''", 1),
        ("'{failed}', NULL, NULL, '-infinity', 'infinity', ''", 0),
        (&format!("NULL, 'w', NULL, '-infinity', '{at}', '2'"), 10),
    ] {
        let (listed, read) = cost(&mut lister, &list(filter)).await;
        assert!(listed.len() == runs && read < 50, "{listed:?} for {read} rows");
    }
}
