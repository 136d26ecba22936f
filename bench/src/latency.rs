//! How long a workflow takes under a load that does not wait for the engine.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;

use crate::load::{PATIENCE, quantile};

/// The calls of this first stretch are not sampled.
const SETTLING: Duration = Duration::from_secs(1);

pub struct Latency {
    /// Calls a second.
    pub offered: f64,
    /// All that were made.
    pub calls: u64,
    pub samples: usize,
    /// In milliseconds.
    pub p50: f64,
    pub p99: f64,
}

/// Makes calls on a fixed schedule, however many are under way.
/// Each says when it ended, and counts from when it was due.
pub async fn offer<F>(per_second: f64, time: Duration, call: impl Fn() -> F + Send + 'static) -> Result<Latency>
where
    F: Future<Output = Result<Instant>> + Send + 'static,
{
    let calls_in = |time: Duration| (per_second * time.as_secs_f64()).ceil() as u64;
    let (unsampled, calls) = (calls_in(SETTLING), calls_in(SETTLING) + calls_in(time));
    // On a thread, since tokio's timers would make each call up to a millisecond late.
    let running = spawn_blocking(move || {
        let (began, mut running) = (Instant::now(), JoinSet::new());
        for n in 0..calls {
            let due = began + Duration::from_secs_f64(n as f64 / per_second);
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let ended = call();
            running.spawn(async move {
                let millis = (ended.await? - due).as_secs_f64() * 1e3;
                anyhow::Ok((n >= unsampled).then_some(millis))
            });
        }
        running
    });
    let ended = timeout(PATIENCE, running.await?.join_all()).await.context("the offered load was not worked off")?;
    let samples = ended.into_iter().filter_map(Result::transpose).collect::<Result<Vec<f64>>>()?;
    let (p50, p99) = (quantile(samples.clone(), 0.5), quantile(samples.clone(), 0.99));
    Ok(Latency { offered: per_second, calls, samples: samples.len(), p50, p99 })
}
