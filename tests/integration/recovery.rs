//! Runs that take their process down, and outages.

use std::time::Duration;

use durable::Health;
use durable::dev::Cluster;
use support::desk::{ALL, Desk};
use support::process::WorkerProcess;
use support::proxy::Proxy;
use support::script::script;
use support::worker::Settings;
use support::{World, eventually, soon, stall};

use crate::log::Log;
use crate::{WORKER, assert_has};

#[tokio::test]
async fn a_run_that_keeps_killing_its_worker_is_stalled_and_those_beside_it_are_not() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let client = world.client().await;
    let poison = desk.job(&client, "poison", "abort").await.unwrap();
    client.start_all((0..20).map(|n| desk.job(&client, &format!("r{n}"), "slow"))).await.unwrap();
    let settings = Settings { lease: Duration::from_millis(700), concurrency: 32, ..Settings::default() };
    let (mut worker, mut deaths) = (WorkerProcess::spawn(WORKER, world.url(), &settings), 0);
    eventually(async || {
        if worker.exit_status().is_some() {
            (worker, deaths) = (WorkerProcess::spawn(WORKER, world.url(), &settings), deaths + 1);
        }
        world.count("durable.workflows WHERE status IN ('stalled', 'completed')").await == 21
    })
    .await;
    assert_has!(stall(&poison).await, "died 6 times");
    assert_eq!((deaths, world.count("durable.workflows WHERE status = 'completed'").await), (6, 20));
}

#[tokio::test]
async fn a_pass_that_only_waits_for_a_token_does_not_clear_a_killers_record() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let limit = durable::RateLimit::new("desk").rate(durable::Rate::per_hour(1));
    let engine =
        world.engine().register::<support::job::job>().declare(limit).waiting_in_memory(0).launch().await.unwrap();
    engine.queue("q").pause().await.unwrap();
    desk.job(&engine, "throttled", "metered metered").await.unwrap();
    desk.job(&engine, "advancing", "call wait").await.unwrap();
    // Each has died once: one with all that it will record, and one before any.
    world.sql("UPDATE durable.runs SET crashes = 1, progress = (id = 'throttled')::int").await;
    engine.queue("q").unpause().await.unwrap();
    eventually(async || world.count("durable.runs WHERE status = 'waiting' AND worker IS NULL").await == 2).await;
    assert_eq!(world.all::<i16>("SELECT crashes FROM durable.runs ORDER BY id").await, [0, 1]);
}

#[tokio::test]
async fn nothing_runs_beside_a_suspect_in_its_last_trials() {
    let world = World::new().await;
    let client = world.client().await;
    world.close("slow").await;
    script::start(&client, "suspect", "slow".to_owned()).await.unwrap();
    world.sql("UPDATE durable.runs SET crashes = 4, progress = 0").await;
    let engine = world.engine().register::<script>().shutdown_timeout(Duration::from_secs(60)).launch().await.unwrap();
    world.until_effect("suspect", "slow").await;
    script::start(&engine, "other", "a".to_owned()).await.unwrap();
    world.let_pass("300 ms").await;
    assert_eq!(world.effects("other").await, [""; 0]);
    world.open("slow").await;
    world.until_completed(2).await;
}

#[tokio::test]
async fn a_run_that_makes_progress_outlasts_any_number_of_deaths() {
    let world = World::new().await;
    let labels: Vec<String> = (0..4).map(|n| format!("s{n}")).collect();
    for label in &labels {
        world.close(label).await;
    }
    let run = script::start(&world.client().await, "r", labels.join(" ")).await.unwrap();
    let settings = Settings { lease: Duration::from_millis(500), ..Settings::default() };
    for label in &labels {
        for _ in 0..2 {
            let times = world.times("r", label).await;
            let _killed = WorkerProcess::spawn(WORKER, world.url(), &settings);
            world.until_times("r", label, times + 1).await;
        }
        world.open(label).await;
    }
    let _worker = world.worker::<script>().await;
    soon(run.result()).await.unwrap();
}

#[tokio::test]
async fn a_takeover_of_many_runs_goes_on_through_a_crash_of_postgres() {
    let cluster = Cluster::start().await.unwrap();
    let (world, desk) = (World::on(cluster.database().await.unwrap()).await, Desk::open().await);
    let client = world.client().await;
    client.start_all((0..250).map(|n| desk.job(&client, &format!("r{n}"), "call nap nap"))).await.unwrap();
    let settings = Settings { concurrency: 250, ..Settings::default() };
    desk.hold(&[ALL]);
    let first = WorkerProcess::spawn(WORKER, world.url(), &settings);
    desk.until_open(ALL, 250).await;
    let _second = WorkerProcess::launch(WORKER, world.url()).await;
    first.kill();
    desk.until_calls(ALL, 251).await;
    desk.hold(&[]);
    cluster.crash(Duration::from_millis(200)).await.unwrap();
    world.until_completed(250).await;
    assert_eq!(world.count("durable.steps WHERE error IS NOT NULL OR attempt > 1").await, 0);
}

async fn outage(seconds: usize) {
    let log = Log::capture();
    let world = World::new().await;
    let link = Proxy::to(world.url()).await;
    let worker =
        world.engine_on(link.pool()).register::<script>().lease(Duration::from_secs(1)).launch().await.unwrap();
    let client = world.engine_on(link.pool()).launch().await.unwrap();
    world.close("a").await;
    worker.start_all((0..50).map(|n| script::start(&worker, format!("r{n}"), "a tx".to_owned()))).await.unwrap();
    eventually(async || world.count("effects").await == 50).await;
    eventually(async || worker.health().await.is_good() && client.health().await.is_good()).await;

    log.clear();
    link.set_down(true);
    world.open("a").await;
    eventually(async || !worker.health().await.is_good()).await;
    assert_has!(client.health().await, "unavailable: ");
    eventually(async || log.text().contains("WARN")).await;
    log.clear();
    let (began, before) = (std::time::Instant::now(), link.connections());
    tokio::time::sleep(Duration::from_secs(seconds as u64)).await;
    let (lasted, tries) = (began.elapsed().as_secs() as usize + 1, link.connections() - before);
    let lines = log.text();
    println!("{tries} tries to connect and {} lines of log in {seconds} s:\n{lines}", lines.lines().count());
    // On Citus, sqlx may also log the loss of each connection with which the two engines keep track of the nodes.
    let idle = if support::citus::is_citus().await { 6 } else { 0 };
    assert!(lines.lines().count() <= 1 + idle + lasted / 10 && (1..30 + 20 * lasted).contains(&tries));

    link.set_down(false);
    world.until_completed(50).await;
    assert_eq!(world.count("effects WHERE what IN ('a', 'tx')").await, 100);
    eventually(async || worker.health().await.is_good() && client.health().await.is_good()).await;
    worker.shutdown().await;
    assert_eq!(worker.health().await, Health::ShutDown);
}

#[tokio::test]
async fn an_outage_shows_in_health_and_little_in_the_log_and_ends_unaided() {
    outage(3).await;
}

#[tokio::test]
#[ignore = "takes a minute"]
async fn so_does_an_outage_of_a_minute() {
    outage(60).await;
}
