//! Engines telling each other of work.

use std::time::{Duration, Instant};

use sqlx::postgres::PgListener;
use support::proxy::Proxy;
use support::script::script;
use support::{World, eventually, soon};

const LISTENERS: &str = "pg_stat_activity WHERE datname = current_database() AND query ~ '^LISTEN'";

#[tokio::test]
async fn another_engines_start_makes_an_idle_worker_look() {
    let world = World::new().await;
    let link = Proxy::to(world.url()).await;
    let builder = world.engine_on(link.pool()).register::<script>().queues(["looked-for"]);
    let _worker = builder.poll_interval(Duration::from_hours(24)).launch().await.unwrap();
    world.until_any(LISTENERS).await;
    // Its pauses double. From here, eight more looks would take minutes.
    world.let_pass("2 s").await;
    link.record();
    script::start(&world.client().await, "r", String::new()).await.unwrap();
    eventually(async || link.requests_with("looked-for") >= 8).await;
}

/// Listens where workers do, and also returns the name of that channel.
async fn listen(world: &World) -> (PgListener, String) {
    let worker = world.worker::<script>().await;
    world.until_any(LISTENERS).await;
    let channel = world.texts(&format!("SELECT split_part(query, '\"', 2) FROM {LISTENERS}")).await.remove(0);
    worker.shutdown().await;
    let mut listener = PgListener::connect(world.url()).await.unwrap();
    listener.listen(&channel).await.unwrap();
    (listener, channel)
}

async fn count_until_now(world: &World, listener: &mut PgListener, channel: &str) -> u128 {
    world.sql(&format!("SELECT pg_notify('{channel}', 'the end')")).await;
    let mut heard = 0;
    while soon(listener.recv()).await.unwrap().payload() != "the end" {
        heard += 1;
    }
    heard
}

#[tokio::test]
async fn a_lone_start_is_announced_before_it_commits_and_notified_after() {
    let world = World::new().await;
    let ((mut listener, _), link) = (listen(&world).await, Proxy::to(world.url()).await);
    let client = world.engine_on(link.pool()).launch().await.unwrap();
    let insert = link.hold_request("the new run");
    let start = tokio::spawn(script::start(&client, "the new run", String::new()).into_future());
    // A worker of the first release ignores 16, and claims at 1.
    while !soon(listener.recv()).await.unwrap().payload().starts_with("16 ") {}
    insert.sprung().await;
    insert.release();
    soon(start).await.unwrap().unwrap();
    assert!(soon(listener.recv()).await.unwrap().payload().starts_with("1 "));
}

#[tokio::test]
async fn starts_that_keep_failing_are_announced_only_now_and_then() {
    let world = World::plain().await;
    let ((mut listener, channel), client) = (listen(&world).await, world.client().await);
    world.sql("ALTER TABLE durable.runs ADD CHECK (false)").await;
    let began = Instant::now();
    for _ in 0..50 {
        script::start(&client, "r", String::new()).await.unwrap_err();
    }
    let most = 1 + began.elapsed().as_millis() / 100;
    let heard = count_until_now(&world, &mut listener, &channel).await;
    assert!(heard <= most, "{heard} notifications");
}

#[tokio::test]
async fn notifications_are_coalesced_and_are_no_part_of_the_applications_transaction() {
    let world = World::new().await;
    let (mut listener, channel) = listen(&world).await;
    let (client, mut tx) = (world.client().await, world.pool.begin().await.unwrap());
    script::start(&client, "uncommitted", String::new()).in_tx(&mut tx).await.unwrap();
    soon(listener.recv()).await.unwrap();
    tx.rollback().await.unwrap();

    let starts = (0..1_000).map(|n| script::start(&client, n.to_string(), String::new()).into_future());
    futures_util::future::try_join_all(starts).await.unwrap();
    let heard = count_until_now(&world, &mut listener, &channel).await;
    assert!(heard < 250, "{heard} notifications");
}

#[tokio::test]
async fn a_listener_that_goes_silent_delays_nothing_for_long_and_is_replaced() {
    let world = World::new().await;
    let link = Proxy::to(world.url()).await;
    let probe = link.hold_request("SELECT 1\0");
    link.record();
    let _worker =
        world.engine_on(link.pool()).register::<script>().lease(Duration::from_secs(2)).launch().await.unwrap();
    probe.sprung().await;
    let run = script::start(&world.client().await, "r", "a".to_owned()).await.unwrap();
    soon(run.result()).await.unwrap();
    eventually(async || link.requests_with("LISTEN \"") >= 2).await;
}
