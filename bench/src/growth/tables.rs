//! Throughput as tables fill, with live rows and with dead ones.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use durable::Status;
use durable::admin::{Admin, Filter};
use sqlx::Executor;

use super::history::{sleeper, until};
use crate::compare::{WARM_UP, direct, queued};
use crate::engines::{Contender, Durable};
use crate::load::{Until, median};
use crate::machine::memory;
use crate::stage::{Stage, pool};

const MILLION: u64 = 1_000_000;

pub async fn launch() -> Result<(Stage, Arc<Durable>)> {
    let stage = Stage::new().await?;
    let engine = Arc::new(Durable::launch(stage.url(), true).await?);
    Ok((stage, engine))
}

/// Copies a run with all its rows, under ids that are spread as random ones are. Each copy is half a second older than the last.
pub async fn multiply(stage: &Stage, id: &str, copies: u64) -> Result<()> {
    for (table, column) in
        [("runs", "id"), ("inputs", "workflow_id"), ("results", "workflow_id"), ("checkpoints", "workflow_id")]
    {
        let others = format!(
            "SELECT string_agg(attname, ', ') FROM pg_attribute
             WHERE attrelid = 'durable.{table}'::regclass AND attnum > 0 AND attname <> '{column}'"
        );
        let others = stage.text(&others).await?;
        let earlier = |values: String, time: &str| values.replace(time, &format!("{time} - n * interval '0.5 s'"));
        let values = ["created_at", "finished_at"].into_iter().fold(others.clone(), earlier);
        let copy = format!(
            "INSERT INTO durable.{table} ({column}, {others})
             SELECT copy, {values} FROM durable.{table},
                 (SELECT n, md5('{id}' || n)::uuid::text COLLATE \"C\" AS copy FROM generate_series(2, {copies}) n) copies
             WHERE {column} = '{id}' ORDER BY copy"
        );
        stage.sql(&copy).await?;
    }
    Ok(())
}

/// Prints how long an operator waits, in the median of five.
async fn look_through(admin: &Admin) -> Result<()> {
    let completed = Filter::new().status(Status::Completed);
    for (what, filter) in [
        ("all", Filter::new()),
        ("failed", Filter::new().status(Status::Failed)),
        ("a prefix", completed.id_prefix("ab")),
    ] {
        let (mut lists, mut counts) = (Vec::new(), Vec::new());
        for _ in 0..5 {
            let began = Instant::now();
            admin.list(&filter, 50, None).await?;
            lists.push(began.elapsed().as_secs_f64() * 1e3);
            let began = Instant::now();
            admin.count(&filter).await?;
            counts.push(began.elapsed().as_secs_f64() * 1e3);
        }
        println!("{what}: a page in {:.1} ms, a count in {:.0} ms", median(lists), median(counts));
    }
    Ok(())
}

pub async fn full() -> Result<()> {
    let (stage, filled) = launch().await?;
    let sleeping = durable::Engine::builder(pool(stage.url()).await?).register::<sleeper>().launch().await?;
    sleeper::start(&sleeping, "asleep", 0).await?;
    filled.run("finished".to_owned(), 3).await?;
    until(&stage, "SELECT count(*) FROM durable.workflows WHERE due_at > now()", 1).await?;
    multiply(&stage, "asleep", MILLION).await?;
    multiply(&stage, "finished", MILLION).await?;
    stage.sql("VACUUM ANALYZE").await?;
    stage.expect("SELECT count(*) FROM durable.workflows", 2 * MILLION).await?;
    look_through(&filled.client.admin()).await?;

    let mut figures = [vec![], vec![]];
    for _ in 0..3 {
        let (_stage, empty) = launch().await?;
        for (engine, figures) in [&empty, &filled].into_iter().zip(&mut figures) {
            direct(engine, WARM_UP).await?;
            figures.push(direct(engine, Until::Elapsed(Duration::from_secs(5))).await?.per_second());
        }
        empty.stop().await?;
    }
    let [empty, full] = figures.map(median);
    println!("empty {empty:.0} workflows/s, full {full:.0}: {:.0}%", 100.0 * full / empty);
    sleeping.shutdown().await;
    filled.stop().await
}

pub async fn soak() -> Result<()> {
    let (stage, engine) = launch().await?;
    let mut runs = 0;
    for minute in 1..=10 {
        let done = direct(&engine, Until::Elapsed(Duration::from_secs(60))).await?;
        println!(
            "minute {minute:>2}: {:.0} workflows/s, {:.1} MB",
            done.per_second(),
            memory(std::process::id(), "VmRSS")?
        );
        runs += done.calls;
    }
    engine.stop().await?;
    stage.expect(Durable::COMPLETED, runs).await
}

pub async fn old_snapshot() -> Result<()> {
    const RUNS: u64 = 50_000;
    for is_held in [false, true] {
        let (stage, engine) = launch().await?;
        let mut old = stage.pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
        if is_held {
            old.execute("SELECT 1").await?;
        }
        let mut figures = Vec::new();
        for _ in 0..4 {
            figures.push(format!("{:.0}", queued(&engine, &stage, RUNS).await?.per_second()));
        }
        let wake = crate::compare::wake(&*engine, 20).await?;
        let which = if is_held { "held" } else { "none" };
        println!("{which}: {} workflows/s for each {RUNS}, and then a wake in {wake:.2} ms", figures.join(", "));
        engine.stop().await?;
    }
    Ok(())
}
