//! Worker processes, and workers at a distance.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use durable::Engine;

use super::history::{long, sleeper, until};
use crate::compare::{WARM_UP, direct, tx};
use crate::engines::durable::plain;
use crate::engines::{Contender, Durable};
use crate::load::{Until, median, new_id};
use crate::machine;
use crate::proxy::Proxy;
use crate::stage::{Stage, pool};

pub struct Worker(Child);

impl Worker {
    pub async fn spawn(url: &str) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut worker = Self(command.args(["worker", url]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        let output = BufReader::new(worker.0.stdout.take().context("the worker has no output")?);
        ensure!(tokio::task::spawn_blocking(|| output.lines().next()).await?.is_some(), "the worker did not launch");
        Ok(worker)
    }

    pub fn memory(&self, which: &str) -> Result<f64> {
        machine::memory(self.0.id(), which)
    }

    pub fn cpu_time(&self) -> Duration {
        machine::cpu_time(&[self.0.id().cast_signed()])
    }
}

impl Drop for Worker {
    /// Closes its input, and waits for it to shut down.
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

pub async fn serve(url: &str) -> Result<()> {
    let builder = Engine::builder(pool(url).await?).register::<plain>().register::<sleeper>().register::<long>();
    let engine = builder.launch().await?;
    println!("launched");
    tokio::task::spawn_blocking(|| std::io::stdin().read_to_end(&mut Vec::new())).await??;
    engine.shutdown().await;
    Ok(())
}

/// Working off a backlog, from its commit to the last completion.
pub async fn processes() -> Result<()> {
    const RUNS: u64 = 20_000;
    for processes in [1, 2, 4] {
        let mut figures = Vec::new();
        for _ in 0..3 {
            let stage = Stage::new().await?;
            let client = Engine::builder(pool(stage.url()).await?).launch().await?;
            let _workers =
                futures_util::future::try_join_all((0..processes).map(|_| Worker::spawn(stage.url()))).await?;
            client.start_all((0..RUNS).map(|_| plain::start(&client, new_id(), 3))).await?;
            until(&stage, Durable::COMPLETED, RUNS).await?;
            let micros = "SELECT 1e6 * extract(epoch FROM max(finished_at) - min(started_at)) FROM durable.workflows";
            figures.push(RUNS as f64 * 1e6 / stage.number(micros).await? as f64);
            stage.expect(Durable::STEPS, 3 * RUNS).await?;
        }
        println!("{processes}: {:.0} workflows/s", median(figures));
    }
    Ok(())
}

pub async fn delay() -> Result<()> {
    for round_trip in [Duration::ZERO, Duration::from_millis(1)] {
        let (stage, time) = (Stage::new().await?, Until::Elapsed(Duration::from_secs(5)));
        let proxy = Proxy::start(stage.url(), round_trip)?;
        println!("{}", proxy.describe(stage.url()).await?);
        let engine = Arc::new(Durable::launch(&proxy.url(stage.url())?, false).await?);
        let (warm, direct, tx) =
            (direct(&engine, WARM_UP).await?, direct(&engine, time).await?, tx(&engine, time).await?);
        let began = Instant::now();
        engine.run(new_id(), 1_000).await?;
        let (step, workflows, steps) = (began.elapsed() / 1_000, direct.per_second(), 3.0 * tx.per_second());
        println!(
            "{round_trip:>4?} a round trip: direct {workflows:.0} workflows/s, tx {steps:.0} steps/s, chain {step:.0?} a step"
        );
        engine.stop().await?;
        stage.expect(Durable::COMPLETED, warm.calls + direct.calls + tx.calls + 1).await?;
    }
    Ok(())
}
