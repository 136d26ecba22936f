//! The records of a worker's hold on a run: its claim, its fence and its release.

use std::sync::Arc;
use std::time::Duration;

use uuid::Uuid;

use super::text::storable;

/// A worker's right to write for a run. Each write checks `token` against the run's row, and the right ends when the
/// token there changes.
#[derive(Debug)]
pub(crate) struct Fence {
    pub id: String,
    pub run_id: Uuid,
    pub token: i64,
    pub worker: i64,
    pub build: Arc<str>,
}

/// A run that a worker has just claimed, with what its pass needs in order to begin.
#[derive(Default)]
pub(crate) struct Claim {
    pub id: String,
    pub run_id: Uuid,
    pub name: String,
    pub token: i64,
    /// The input, if it is small or already at hand and the run is known to have no history. The pass then has nothing
    /// to load.
    pub fresh_input: Option<String>,
    /// The run's wake counter, if the inbox is known to have been empty at that count.
    pub inbox_empty_at: Option<i64>,
    /// Whether the run has a parent, which its end may wake.
    pub is_child: bool,
    /// The tick of the schedule that started it, in microseconds since 1970.
    pub scheduled_for: Option<i64>,
    /// Whether it was claimed under a queue's limits, so that its end may let another run be claimed.
    pub is_limited: bool,
    /// Whether it must give up its queue's slot while it waits, and ask for it again.
    pub must_yield_slot: bool,
    /// How many of its workers in a row have died with no progress made.
    pub crashes: i16,
    /// The trace context of the code that started it.
    pub trace: Option<String>,
    /// For how many seconds it had been due when it was claimed, if that is known.
    pub waited: Option<f64>,
}

/// Why a run cannot go on, and the remedy.
#[derive(Clone, Debug)]
pub(crate) struct Stall {
    pub reason: Arc<str>,
    /// Whether another build's code might not stall, so that the run is handed off to other builds.
    pub is_mismatch: bool,
    /// Set if the cause is a Citus node that is away. The run is then not stalled, but queued again for this much later.
    pub postponement: Option<Duration>,
}

impl Stall {
    /// A stall that lasts until an operator acts.
    pub fn for_operator(reason: &str) -> Self {
        Self { reason: storable(reason).into(), is_mismatch: false, postponement: None }
    }

    /// A stall that is caused by this build's code, and that other builds may not have.
    pub fn mismatch(reason: &str) -> Self {
        let reason = format!("{}. Each new build tries the run again", storable(reason)).into();
        Self { reason, is_mismatch: true, postponement: None }
    }
}

/// The state in which a pass leaves its run.
#[derive(Clone, Debug)]
pub(crate) enum Release {
    Completed(Arc<str>),
    Failed(Arc<str>),
    Stalled(Stall),
    Cancelled(Arc<str>),
    /// The run is suspended until it is woken or `delay` has passed. If its wake counter is no longer `wakes`, it has
    /// been woken since the pass last read its inbox, and is queued instead.
    Waiting {
        delay: Option<Duration>,
        wakes: i64,
        /// What the run waits for, as JSON, from `ReplayState::awaits`.
        awaits: Option<Arc<str>>,
    },
    Queued,
}

impl Release {
    /// The run's status, as it is stored.
    pub fn status(&self) -> &'static str {
        match self {
            Self::Completed(_) => "completed",
            Self::Failed(_) => "failed",
            Self::Stalled(_) => "stalled",
            Self::Cancelled(_) => "cancelled",
            Self::Waiting { .. } => "waiting",
            Self::Queued => "queued",
        }
    }

    /// Whether the run has finished.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Completed(_) | Self::Failed(_) | Self::Cancelled(_))
    }
}
