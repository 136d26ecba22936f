//! How long the dashboard's requests take beside a million runs.

use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Result, ensure};
use durable::admin::Filter;
use durable::dashboard::Dashboard;
use durable::{Ctx, Engine, Failure, step, workflow};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::history::{sleeper, until};
use super::tables::multiply;
use crate::load::median;
use crate::stage::{Stage, pool};

#[step]
async fn check(n: u32, fails: bool) -> Result<(), Failure> {
    if fails && n == 0 { Err(Failure::permanent("the carrier answered 503")) } else { Ok(()) }
}

#[workflow]
async fn checks(cx: &mut Ctx<'_>, steps: u32, fails: bool) -> Result<(), Failure> {
    let each = move |mut cx, n| async move { check(&mut cx, n, fails).await };
    cx.fan_out("each", 200, 0..steps, u32::to_string, each).await?.into_iter().collect()
}

async fn milliseconds(server: SocketAddr, path: &str) -> Result<f64> {
    let (began, mut stream, mut reply) = (Instant::now(), TcpStream::connect(server).await?, String::new());
    stream.write_all(format!("GET /{path} HTTP/1.0\r\n\r\n").as_bytes()).await?;
    stream.read_to_string(&mut reply).await?;
    ensure!(reply.starts_with("HTTP/1.0 200"), "{path}: {reply}");
    Ok(began.elapsed().as_secs_f64() * 1e3)
}

pub async fn all() -> Result<()> {
    let stage = Stage::new().await?;
    let builder = Engine::builder(pool(stage.url()).await?).register::<sleeper>().register::<checks>();
    let engine = builder.history_limit(200_000).launch().await?;
    sleeper::start(&engine, "asleep", 0).await?;
    engine.queue("paused").pause().await?;
    checks::start(&engine, "queued", 1, false).queue("paused").await?;
    for (id, steps, fails) in [("completed", 1, false), ("failed", 1, true), ("long", 100_000, true)] {
        ensure!(checks::start(&engine, id, steps, fails).await?.result().await.is_err() == fails);
    }
    until(&stage, "SELECT count(*) FROM durable.workflows WHERE status = 'waiting'", 1).await?;
    for (id, copies) in [("completed", 600_000), ("asleep", 300_000), ("queued", 80_000), ("failed", 19_999)] {
        multiply(&stage, id, copies).await?;
    }
    stage.sql("VACUUM ANALYZE").await?;
    stage.expect("SELECT count(*) FROM durable.runs", 1_000_000).await?;

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let server = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, Dashboard::new(&engine).router()).into_future());
    let problem = format!("api/runs?problem={}", engine.admin().problems(&Filter::new()).await?.problems[0].key);
    for path in [
        "api/overview?minutes=5",
        "api/overview?minutes=10080",
        "api/runs",
        "api/runs?status=failed&status=stalled&stopped=1",
        "api/runs?stopped=1",
        "api/runs?stopped=1&workflow=sleeper",
        "api/runs?stopped=1&prefix=ab",
        "api/runs?paused=1",
        &problem,
        "api/problems",
        "api/run?id=completed",
        "api/run?id=long",
        "api/steps?id=long&failed=1",
        "api/steps?id=long&step=/777/",
        "api/running",
        "api/workflows",
        "api/queues",
        "api/schedules",
        "api/workers",
        "api/actions",
        "api/checkup",
        "metrics",
    ] {
        let mut times = Vec::new();
        for _ in 0..5 {
            times.push(milliseconds(server, path).await?);
        }
        println!("{:>6.0} ms  {path}", median(times));
    }
    engine.shutdown().await;
    Ok(())
}
