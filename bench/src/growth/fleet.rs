//! Worker processes.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use durable::Engine;

use super::history::{long, sleeper, until};
use crate::engines::durable::plain;
use crate::engines::{Contender, Durable};
use crate::load::{median, new_id};
use crate::machine;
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
