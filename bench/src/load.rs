//! Driving a load, and summing it up.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::task::JoinSet;

pub const TASKS: usize = 64;
/// How long an engine may take to work off a backlog.
pub const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy)]
pub enum Until {
    Elapsed(Duration),
    Calls(u64),
}

pub struct Done {
    pub calls: u64,
    pub took: Duration,
}

impl Done {
    pub fn per_second(&self) -> f64 {
        self.calls as f64 / self.took.as_secs_f64()
    }
}

/// Has each of the tasks make one call after another.
pub async fn drive<F>(tasks: usize, until: Until, call: impl Fn() -> F + Clone + Send + 'static) -> Result<Done>
where
    F: Future<Output = Result<()>> + Send,
{
    let (began, tickets, mut running) = (Instant::now(), Arc::new(AtomicU64::new(0)), JoinSet::new());
    for _ in 0..tasks {
        let (call, tickets) = (call.clone(), tickets.clone());
        running.spawn(async move {
            let mut calls = 0;
            while match until {
                Until::Elapsed(time) => began.elapsed() < time,
                Until::Calls(most) => tickets.fetch_add(1, Relaxed) < most,
            } {
                call().await?;
                calls += 1;
            }
            anyhow::Ok(calls)
        });
    }
    let calls = running.join_all().await.into_iter().sum::<Result<u64>>()?;
    Ok(Done { calls, took: began.elapsed() })
}

pub fn new_id() -> String {
    uuid::Uuid::now_v7().to_string()
}

pub fn median(values: Vec<f64>) -> f64 {
    quantile(values, 0.5)
}

/// The value that this share of the values come before.
pub fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * share) as usize).copied().unwrap_or(f64::NAN)
}
