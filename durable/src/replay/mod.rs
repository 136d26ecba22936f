//! What makes a replay repeat the first pass: the keys of operations, the recorded history, the order of outcomes, and
//! the rules for whether code fits a history and what an edit may do to it. [`ReplayState`] puts them together for one pass.
//!
//! Nothing here sends SQL or reads a clock, so the same code serves a worker and a dry replay. This layer may use
//! `model` and `round_trip`.

mod edits;
mod history;
mod keys;
mod open_branches;
mod order;
mod positions;
mod state;
mod task;
mod waits;

pub(crate) use edits::{Forecast, Rules};
pub(crate) use history::{Found, History, Outcome};
#[cfg(feature = "admin")]
pub(crate) use keys::is_later_round;
pub(crate) use keys::{Keys, record_name, split};
use order::Order;
pub(crate) use state::{Call, Dropped, Event, LookAhead, OpId, PendingRecord, ReplayState, Request};
pub(crate) use task::{StandIn, Task};
use waits::Waits;
pub(crate) use waits::{Cancellation, Wait};
