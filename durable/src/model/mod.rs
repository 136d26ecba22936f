//! The vocabulary that all the layers share: ids, names, statuses, failures, errors, declarations, and the records
//! that one layer passes to another.
//!
//! These are data, with the rules for what is valid. Nothing here does I/O. This layer may use only `round_trip`.

#[cfg(feature = "admin")]
pub(crate) mod admin;
mod checkpoint;
mod child;
pub(crate) mod context;
pub(crate) mod current_workflow;
pub(crate) mod declare;
pub(crate) mod duration;
mod encoding;
mod error;
mod failure;
mod health;
pub(crate) mod id;
mod message;
mod names;
mod operator;
pub(crate) mod placement;
mod retention;
mod run;
mod sqlstate;
mod status;
mod step;
pub(crate) mod step_options;
pub(crate) mod tags;
pub(crate) mod text;
mod time;

pub(crate) use checkpoint::{Checkpoint, Content, Loaded, Retrying, SOME_WAIT, Timing};
pub(crate) use child::{NewChild, ParentLink};
pub(crate) use encoding::Encoding;
pub use error::Error;
pub(crate) use error::explained;
pub use failure::{
    Failure, FailureContext, FailureError, FailureKind, FindValue, IntoFailure, TYPED_FAILURES, TypedFailure,
    TypedValue,
};
pub use health::Health;
#[cfg(feature = "admin")]
pub(crate) use message::CALLBACK;
pub(crate) use message::{
    Answer, CANCEL, CHILD, CHILDREN, Message, Outgoing, REQUEST, TERMINATE, automatic_key, callback_message,
};
pub use names::{Request, Signal, Topic};
pub use operator::Operator;
pub use retention::Retention;
pub(crate) use run::{Claim, Fence, Release, Stall};
pub(crate) use sqlstate::Interruption;
pub use status::Status;
pub(crate) use step::Spec;
pub use step::{Isolation, Late, StepSpec};
pub use step_options::StepOptions;
pub(crate) use time::{LONGEST_WAIT, micros, micros_of};
