//! Finding runs, learning why they are not running, and mending them. Needs the feature `admin`.
//!
//! An [`Admin`] needs only the database: it knows no workflow's code, and takes and gives payloads as JSON text. The
//! `durable` command and the dashboard are built on it. Its records serialise as the command's `--json` prints them.
//! Some also implement `Deserialize`, but that is not part of the API.
//!
//! ```no_run
//! use durable::Status;
//! use durable::admin::{Action, Filter, Operator};
//!
//! # async fn example(engine: durable::Engine) -> Result<(), durable::Error> {
//! let admin = engine.admin();
//! for obstacle in admin.story("order-123").await?.obstacles {
//!     println!("{obstacle}");
//! }
//!
//! let by = Operator::new("on-call").because("the carrier is back");
//! admin.act("order-123", &Action::retry(), &by).await?;
//!
//! let failed = Filter::new().workflow("checkout").status(Status::Failed);
//! let tally = admin.act_on(&failed, &Action::retry(), &by).per_second(20).await?;
//! println!("{} retried, {} refused", tally.done, tally.refused);
//! # Ok(()) }
//! ```

// This folder is a top layer. It may use `engine` and every layer below it.

mod action;
mod bulk;
mod checkup;
mod fleet;
mod gauges;
mod listing;
mod mistyped;
mod obstacles;
mod partial;
mod problems;
mod start;
mod steps;
mod story;
mod talk;
mod workflows;

pub use action::{Outcome, Redone};
pub use bulk::{Bulk, Tally};
pub use checkup::{Check, Verdict};
pub use fleet::Interval;
pub use gauges::Gauge;
pub use jiff::Timestamp;
pub use listing::Page;
pub use obstacles::{Obstacle, ObstacleKind};
pub use problems::{Problem, Problems};
pub use start::{StartByName, Started};
pub use steps::{StepKind, StepRecord, StepState};
pub use story::{StepPage, Story};
pub use workflows::WorkflowInfo;

use crate::Engine;
pub use crate::model::admin::{
    Action, ActionRecord, BulkState, Count, Cursor, FailedAttempt, FailureInfo, Filter, FleetAction, Message, Operator,
    PastRun, Payload, Polling, Published, QueueInfo, RateLimitInfo, Run, RunningStep, ScheduleInfo, StepFilter,
    WorkerInfo,
};
use crate::store::Store;

/// An operator's view of all the runs in an engine's schema, from [`Engine::admin`]. Clones are cheap.
///
/// Its statements take up to two connections of their own, so a slow count cannot hold up a worker. Every call
/// fails with [`Error::Database`](crate::Error::Database) if the database does, and within about ten seconds if it goes silent.
#[derive(Clone, Debug)]
pub struct Admin {
    engine: Engine,
    allows_partial: bool,
}

impl Engine {
    /// The [admin API](crate::admin). Needs the feature `admin`.
    pub fn admin(&self) -> Admin {
        Admin { engine: self.clone(), allows_partial: false }
    }
}

impl Admin {
    /// The engine that it came from, which also pauses queues and operates schedules.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    fn store(&self) -> Result<&Store, crate::Error> {
        crate::model::current_workflow::forbid("admin").map(|()| self.engine.store())
    }
}
