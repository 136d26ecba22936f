//! A request's round trip beside a wake's, and how many requests runs answer in a second.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use durable::{Ctx, Engine, Failure, Handle, Request, workflow};
use tokio::time::sleep;

use super::wake_parts::whole;
use crate::compare::idle_pause;
use crate::engines::Durable;
use crate::load::{TASKS, Until, drive, median};
use crate::stage::{Stage, pool};

const ADD: Request<u64, u64> = Request::new("add");
const SAMPLES: u64 = 40;

#[workflow]
async fn counter(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    let mut total = 0;
    loop {
        let (more, reply) = cx.accept(ADD).await?;
        total += more;
        reply.send(cx, total).await?;
    }
}

async fn launch(stage: &Stage, in_memory: usize, runs: usize) -> Result<(Engine, Vec<Handle<counter>>)> {
    let engine =
        Engine::builder(pool(stage.url()).await?).register::<counter>().waiting_in_memory(in_memory).launch().await?;
    let runs = engine.start_all((0..runs).map(|n| counter::start(&engine, n.to_string()))).await?;
    Ok((engine, runs))
}

/// The median, in milliseconds.
async fn round_trip(in_memory: usize) -> Result<f64> {
    let stage = Stage::new().await?;
    let ((engine, runs), mut times) = (launch(&stage, in_memory, 1).await?, Vec::new());
    // The first requests also make the history long enough for the run to stay in memory between the others.
    for n in 1..=2 * SAMPLES {
        let began = Instant::now();
        ensure!(runs[0].request(ADD, 1).await? == n, "an answer is wrong");
        if n > SAMPLES {
            times.push(began.elapsed().as_secs_f64() * 1e3);
        }
        if n >= SAMPLES {
            sleep(idle_pause()).await;
        }
    }
    engine.shutdown().await;
    Ok(median(times))
}

async fn per_second(runs: usize) -> Result<f64> {
    let stage = Stage::new().await?;
    let (engine, runs) = launch(&stage, 1024, runs).await?;
    let runs = Arc::new(runs);
    let call = move || {
        let request = runs[fastrand::usize(..runs.len())].request(ADD, 1);
        async move { Ok(request.await.map(drop)?) }
    };
    let done = drive(TASKS, Until::Elapsed(Duration::from_secs(3)), call).await?;
    engine.shutdown().await;
    stage.expect("SELECT count(*) FROM durable.requests WHERE status = 'answered'", done.calls).await?;
    Ok(done.per_second())
}

pub async fn all() -> Result<()> {
    let names =
        ["a wake, ms", "to a run in memory, ms", "to a parked run, ms", "to one run, a second", "to 64 runs, a second"];
    let mut figures = names.map(|_| Vec::new());
    for _ in 0..3 {
        let round = [
            whole::<Durable>().await?,
            round_trip(1024).await?,
            round_trip(0).await?,
            per_second(1).await?,
            per_second(64).await?,
        ];
        figures.iter_mut().zip(round).for_each(|(figures, figure)| figures.push(figure));
    }
    names.iter().zip(figures).for_each(|(name, figures)| println!("{name}: {:.2}", median(figures)));
    Ok(())
}
