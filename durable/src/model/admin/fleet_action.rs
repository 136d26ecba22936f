//! The record of what has been done to a queue, a schedule, a workflow, or many runs at once.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// Something that was done to a queue, a schedule, a workflow, or many runs at once.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FleetAction {
    /// For [`Admin::stop_bulk`](crate::admin::Admin::stop_bulk).
    pub id: Uuid,
    /// `queue`, `schedule`, `workflow` or, for a bulk action, `runs`.
    pub kind: String,
    /// The name of the queue, the schedule or the workflow. Empty for a bulk action.
    pub name: String,
    /// What was done, such as `pause`.
    pub action: String,
    /// In words, the runs that a bulk action is for, or that a schedule was made to start.
    pub subject: Option<String>,
    /// Who did it.
    pub operator: String,
    /// Why.
    pub reason: Option<String>,
    /// When it was done, or was begun.
    pub acted_at: Timestamp,
    /// Where a bulk action stands. Only a bulk action has this and the fields below.
    pub state: Option<BulkState>,
    /// How many runs it was for when it began.
    pub total: Option<u64>,
    /// How many it has acted on.
    pub done: Option<u64>,
    /// How many it has left as they were.
    pub refused: Option<u64>,
    /// Who asked it to stop.
    pub stopped_by: Option<String>,
    /// Why it failed.
    pub error: Option<String>,
}

/// Where a bulk action stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum BulkState {
    /// It is under way.
    Running,
    /// It has been through all its runs.
    Finished,
    /// Someone has stopped it.
    Stopped,
    /// An error has ended it.
    Failed,
    /// Nothing has been heard of it for 30 seconds, as when its process has ended.
    Abandoned,
}

impl BulkState {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Finished => "finished",
            Self::Stopped => "stopped",
            Self::Failed => "failed",
            Self::Abandoned => "abandoned",
        }
    }
}

/// Such as `pause by on-call at 2030-01-31T09:00:00Z (the carrier is down)`.
impl std::fmt::Display for FleetAction {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} by {} at {:.0}", self.action, self.operator, self.acted_at)?;
        self.reason.iter().try_for_each(|reason| write!(f, " ({reason})"))
    }
}
