//! The records that pass between the admin API and the store. Their public paths are in `durable::admin`.

mod action;
mod filter;
mod fleet;
mod fleet_action;
mod listing;
mod story;

pub use action::Action;
pub(crate) use action::check_json;
pub use filter::{Filter, StepFilter};
pub use fleet::{QueueInfo, RateLimitInfo, RunningStep, ScheduleInfo, WorkerInfo};
pub use fleet_action::{BulkState, FleetAction};
pub use listing::{Count, Cursor, Run};
pub use story::{ActionRecord, FailedAttempt, FailureInfo, Message, PastRun, Payload, Polling, Published};

pub use super::Operator;
