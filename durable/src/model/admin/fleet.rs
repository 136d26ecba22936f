//! Workers, their steps, queues, rate limits and schedules, as operators are shown them.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::FleetAction;
use crate::Rate;

/// A worker whose lease has not been taken away.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkerInfo {
    /// The id of its lease, in hexadecimal.
    pub id: String,
    /// The name of its machine.
    pub host: String,
    /// The id of its process there.
    pub pid: u32,
    /// Its [build](crate::Builder::build_id).
    pub build: String,
    /// The workflows that it knows.
    pub workflows: Vec<String>,
    /// The queues that it serves, or `None` for all.
    pub queues: Option<Vec<String>>,
    /// How many runs it may work on at once.
    pub concurrency: u32,
    /// How many it is working on.
    #[serde(default)]
    pub running: u64,
    /// When it took the lease.
    pub started_at: Timestamp,
    /// When the lease lapses unless it is renewed.
    pub expires_at: Timestamp,
    /// False once it has lapsed.
    pub is_live: bool,
}

/// An attempt at a step that a live worker has been running for over a second.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunningStep {
    /// The id of its run.
    pub workflow_id: String,
    /// The name of that run's workflow.
    pub workflow: String,
    /// The step's key.
    pub key: String,
    /// The attempt's number.
    pub attempt: u32,
    /// When the attempt began.
    pub started_at: Timestamp,
    /// For how many seconds it has been running, by the database's clock.
    pub seconds: f64,
    /// The [worker](WorkerInfo::id) that runs it.
    pub worker: String,
    /// Whether an operator has interrupted it. If it stays here, it is blocking its thread.
    pub interrupted: bool,
}

/// A queue that has been declared or paused, or has unfinished runs. Its limits are those of [`Queue`](crate::Queue).
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named for the limits and the statuses")]
pub struct QueueInfo {
    pub name: String,
    pub paused: bool,
    pub concurrency: Option<u32>,
    pub concurrency_per_key: Option<u32>,
    pub keeps_slots: bool,
    #[serde(with = "rate_as_json")]
    pub rate: Option<Rate>,
    #[serde(with = "rate_as_json")]
    pub rate_per_key: Option<Rate>,
    pub queued: u64,
    pub running: u64,
    pub waiting: u64,
    pub stalled: u64,
    /// Who last paused or unpaused it.
    pub last_action: Option<FleetAction>,
}

/// A [`RateLimit`](crate::RateLimit) that has been declared.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are named for the limits")]
pub struct RateLimitInfo {
    pub name: String,
    #[serde(with = "rate_as_json")]
    pub rate: Option<Rate>,
    #[serde(with = "rate_as_json")]
    pub rate_per_key: Option<Rate>,
}

impl RateLimitInfo {
    /// Its limits in words.
    #[cfg(feature = "dashboard")]
    pub(crate) fn limits(&self) -> String {
        QueueInfo { rate: self.rate, rate_per_key: self.rate_per_key, ..QueueInfo::default() }.limits()
    }
}

mod rate_as_json {
    use super::{Deserialize, Duration, Rate, Serialize};

    #[derive(Serialize, Deserialize)]
    struct Json {
        most: u32,
        seconds: f64,
    }

    pub fn serialize<S: serde::Serializer>(rate: &Option<Rate>, serializer: S) -> Result<S::Ok, S::Error> {
        rate.map(|rate| Json { most: rate.most, seconds: rate.period.as_secs_f64() }).serialize(serializer)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Rate>, D::Error> {
        let rate =
            |Json { most, seconds }| Rate { most, period: Duration::try_from_secs_f64(seconds).unwrap_or_default() };
        Ok(Option::deserialize(deserializer)?.map(rate))
    }
}

impl QueueInfo {
    /// Its limits in words.
    #[cfg(feature = "dashboard")]
    pub(crate) fn limits(&self) -> String {
        let rate = |Rate { most, period }| format!("{most} in {}", humantime::format_duration(period));
        let limits = [
            self.concurrency.map(|most| format!("{most} at once")),
            self.concurrency_per_key.map(|most| format!("{most} at once per key")),
            self.rate.map(rate),
            self.rate_per_key.map(|per_key| rate(per_key) + " per key"),
            self.keeps_slots.then(|| "keeps slots".to_owned()),
        ];
        limits.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

/// A [`Schedule`](crate::Schedule), without its input.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are those of the view `durable.schedules`")]
pub struct ScheduleInfo {
    pub name: String,
    pub timing: String,
    pub zone: String,
    pub missed: String,
    pub overlap: String,
    pub workflow: String,
    pub queue: String,
    pub paused: bool,
    pub next_at: Option<Timestamp>,
    /// Who last operated it.
    #[serde(default)]
    pub last_action: Option<FleetAction>,
}
