//! Deduplication and debounce.

use std::collections::BTreeSet;
use std::time::Duration;

use durable::{Engine, FailureKind, Handle, Status};
use futures_util::future::try_join_all;
use sqlx::Executor;
use support::desk::{ALL, Desk};
use support::job::{GO, job};
use support::process::WorkerProcess;
use support::script::script;
use support::{World, cancellation, soon};

use crate::{WORKER, assert_has};

const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn a_key_has_one_run_until_that_finishes() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let engines = [world.worker::<job>().await, world.client().await, world.client().await];
    let mut winners = BTreeSet::new();
    for round in 0..5 {
        let starts = (0..12).map(|n| desk.job(&engines[n % 3], &format!("r{round}.{n}"), "call wait").dedupe_key("k"));
        let runs = try_join_all(starts.map(IntoFuture::into_future)).await.unwrap();
        winners.extend(runs.iter().map(|run| run.id().to_owned()));
        let sql = "SELECT durable.enqueue_workflow('job', '{}', dedupe_key => 'k')";
        assert_eq!(world.texts(sql).await, [runs[0].id()]);
        runs[0].signal(GO, ()).await.unwrap();
        soon(runs[11].result()).await.unwrap();
    }
    assert_eq!(desk.callers(ALL), Vec::from_iter(winners));
    assert_eq!(world.count("durable.workflows").await, 5);
}

#[tokio::test]
async fn deduplication_goes_by_workflow_and_leaves_ids_and_transactions_their_meaning() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let (engine, worker) = (world.client().await, world.worker::<job>().await);
    soon(desk.job(&engine, "old", "").dedupe_key("k").await.unwrap().result()).await.unwrap();

    let mut tx = world.pool.begin().await.unwrap();
    desk.job(&engine, "undone", "wait").dedupe_key("k").in_tx(&mut tx).await.unwrap();
    let blocked = tokio::spawn(desk.job(&engine, "new", "wait").dedupe_key("k").into_future());
    soon(desk.job(&worker, "unrelated", "sleep").await.unwrap().result()).await.unwrap();
    job::handle(&worker, "old").delete().await.unwrap();
    tx.rollback().await.unwrap();
    assert_eq!(soon(blocked).await.unwrap().unwrap().id(), "new");

    assert_eq!(desk.job(&engine, "unrelated", "sleep").dedupe_key("k").await.unwrap().id(), "unrelated");
    assert_has!(desk.job(&engine, "new", "other").dedupe_key("k").await.unwrap_err(), "another input");
    assert_eq!(script::start(&engine, "s", String::new()).dedupe_key("k").await.unwrap().id(), "s");
}

async fn debounced(desk: &Desk, engine: &Engine, id: &str, key: &str) -> Handle<job> {
    desk.job(engine, id, "call").debounce(key, HOUR).await.unwrap()
}

#[tokio::test]
async fn a_burst_makes_one_run_with_the_last_input_once_it_is_quiet() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let client = world.client().await;
    let _workers = [WorkerProcess::launch(WORKER, world.url()).await, WorkerProcess::launch(WORKER, world.url()).await];
    world.set_clock("2030-01-01 00:00Z").await;
    let first = debounced(&desk, &client, "a-1", "k").await;
    let other = debounced(&desk, &client, "other", "l").await;
    world.set_clock("2030-01-01 00:50Z").await;
    debounced(&desk, &client, "a-2", "k").await;
    let last = debounced(&desk, &client, "a-3", "k").await;
    debounced(&desk, &client, "a-1", "k").await;

    world.set_clock("2030-01-01 01:10Z").await;
    let superseded = cancellation(&first).await;
    assert_eq!(
        (superseded.kind(), superseded.message()),
        (FailureKind::Superseded, "the run was superseded by \"a-2\"")
    );
    soon(other.result()).await.unwrap();
    assert_eq!(last.status().await.unwrap(), Status::Waiting);
    world.set_clock("2030-01-01 02:00Z").await;
    soon(last.result()).await.unwrap();
    assert_eq!(desk.callers(ALL), ["other", "a-3"]);
}

#[tokio::test]
async fn a_start_that_commits_after_a_later_one_has_run_still_runs() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let engine = world.worker::<job>().await;
    let start = |id| desk.job(&engine, id, "call").debounce("k", Duration::from_millis(1));
    let mut tx = world.pool.begin().await.unwrap();
    let slow = start("slow").in_tx(&mut tx).await.unwrap();
    soon(start("quick").await.unwrap().result()).await.unwrap();
    tx.commit().await.unwrap();
    soon(slow.result()).await.unwrap();
}

#[tokio::test]
async fn starts_that_keep_coming_cannot_put_off_a_run_past_its_longest() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let client = world.client().await;
    for time in ["00:00", "00:45", "01:30", "02:15", "03:00"] {
        world.set_clock(&format!("2030-01-01 {time}Z")).await;
        desk.job(&client, time, "call").debounce("k", HOUR).debounce_at_most(2 * HOUR).await.unwrap();
    }
    world.set_clock("2030-01-01 04:10Z").await;
    let _worker = world.engine().register::<job>().concurrency(1).launch().await.unwrap();
    world.until_completed(2).await;
    assert_eq!(desk.callers(ALL), ["01:30", "03:00"]);
    assert_eq!(world.count("durable.workflows WHERE error->>'kind' = 'superseded'").await, 3);
}

#[tokio::test]
async fn options_that_do_not_go_together_are_refused() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let engine = world.client().await;
    let start = || desk.job(&engine, "r", "");
    for (start, options, problem) in [
        (start().dedupe_key(""), "dedupe_key => ''", "deduplication key"),
        (start().debounce("", HOUR), "debounce_key => '', delay => '1h'", "debounce key"),
        (start().debounce("k", Duration::ZERO), "debounce_key => 'k'", "more than zero"),
        (start().debounce("k", HOUR).dedupe_key("k"), "debounce_key => 'k', delay => '1h', dedupe_key => 'k'", "both"),
        (start().debounce_at_most(HOUR), "debounce_at_most => '1h'", "debounce_at_most"),
    ] {
        assert_has!(start.await.unwrap_err(), problem);
        let sql = sqlx::AssertSqlSafe(format!("SELECT durable.enqueue_workflow('job', '{{}}', {options})"));
        assert_has!(world.pool.execute(sql).await.unwrap_err(), problem);
    }
}

#[tokio::test]
async fn resuming_the_last_start_of_a_burst_does_not_let_an_older_input_run_after_it() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let client = world.client().await;
    world.go_to("00:00").await;
    let engine = world.lasting_worker::<job>().await;
    let old = desk.job(&client, "old", "call").debounce("k", HOUR).await.unwrap();
    desk.job(&client, "new", "call").debounce("k", HOUR).await.unwrap();
    soon(job::resume(&engine, "new").await.unwrap().result()).await.unwrap();
    world.go_to("02:00").await;
    assert_eq!(cancellation(&old).await.kind(), FailureKind::Superseded);
    assert_eq!(desk.callers(ALL), ["new"]);
}

#[tokio::test]
async fn a_debounced_start_that_is_due_is_not_superseded() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let client = world.client().await;
    world.go_to("00:00").await;
    let first = desk.job(&client, "first", "call").debounce("k", HOUR).await.unwrap();
    world.go_to("05:00").await;
    desk.job(&client, "second", "call").debounce("k", HOUR).await.unwrap();
    let _worker = world.lasting_worker::<job>().await;
    soon(first.result()).await.unwrap();
}

#[tokio::test]
async fn a_superseded_input_never_runs_whatever_becomes_of_it_or_of_its_successor() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let client = world.client().await;
    world.go_to("00:00").await;
    let engine = world.lasting_worker::<job>().await;
    let (mut olds, mut news) = (Vec::new(), Vec::new());
    for key in ["cancelled", "terminated", "deleted", "revived", "withdrawn"] {
        olds.push(debounced(&desk, &client, &format!("old {key}"), key).await);
        news.push(debounced(&desk, &client, &format!("new {key}"), key).await);
    }
    news[0].cancel().await.unwrap();
    cancellation(&news[0]).await;
    news[1].terminate().await.unwrap();
    news[2].delete().await.unwrap();
    job::resume(&engine, "old revived").await.unwrap();
    let withdrawn = olds.pop().unwrap();
    withdrawn.cancel().await.unwrap();
    cancellation(&withdrawn).await;

    world.go_to("02:00").await;
    for old in &olds {
        assert_eq!(cancellation(old).await.kind(), FailureKind::Superseded, "{}", old.id());
    }
    world.until_completed(2).await;
    assert_eq!(BTreeSet::from_iter(desk.callers(ALL)), ["new revived", "new withdrawn"].map(String::from).into());
}

#[tokio::test]
async fn a_start_that_commits_after_a_later_one_was_resumed_still_runs() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let client = world.client().await;
    world.go_to("00:00").await;
    let engine = world.lasting_worker::<job>().await;
    let mut tx = world.pool.begin().await.unwrap();
    let slow = desk.job(&client, "slow", "call").debounce("k", HOUR).in_tx(&mut tx).await.unwrap();
    debounced(&desk, &client, "quick", "k").await;
    soon(job::resume(&engine, "quick").await.unwrap().result()).await.unwrap();
    tx.commit().await.unwrap();
    world.go_to("02:00").await;
    soon(slow.result()).await.unwrap();
}

#[tokio::test]
async fn a_run_that_is_locked_while_its_successor_is_resumed_is_superseded_later() {
    let (world, desk) = (World::new().await, Desk::open().await);
    let client = world.client().await;
    world.go_to("00:00").await;
    let engine = world.lasting_worker::<job>().await;
    let old = debounced(&desk, &client, "old", "k").await;
    debounced(&desk, &client, "new", "k").await;
    let mut lock = world.pool.begin().await.unwrap();
    lock.execute("SELECT FROM durable.runs WHERE id = 'old' FOR UPDATE").await.unwrap();
    soon(job::resume(&engine, "new").await.unwrap().result()).await.unwrap();
    lock.rollback().await.unwrap();
    world.go_to("02:00").await;
    assert_eq!(cancellation(&old).await.kind(), FailureKind::Superseded);
}
