//! The records that pass between the admin API and the store. Their public paths are in `durable::admin`.

mod action;
mod fleet;
mod listing;
mod story;

pub(crate) use action::check_json;
pub use action::{Action, Operator};
pub use fleet::{QueueInfo, ScheduleInfo, WorkerInfo};
pub use listing::{Count, Cursor, Filter, Run};
pub use story::{ActionRecord, FailedAttempt, FailureInfo, Message, Payload, Polling};
