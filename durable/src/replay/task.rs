//! What an operation asks of the worker, as data.

use std::any::Any;
use std::sync::Arc;

use super::Wait;
use crate::model::{Content, Late, NewChild, Outgoing, ParentLink, Spec};

/// The work behind one operation. Times are the database's, in microseconds.
#[derive(Clone)]
pub(crate) enum Task {
    /// A step, with its rate limit key if the call has one. A call that can join a batch also has what the batch needs of it, whose type
    /// belongs to a higher layer.
    Step(Spec, Option<Arc<str>>, Option<Arc<dyn Any + Send + Sync>>, StandIn),
    Wait(Wait),
    Now,
    Uuid,
    /// Records this answer, such as whether the run takes the new side of a patch.
    Patch(bool),
    /// Records a deadline that is this long from now.
    Deadline(i64),
    FixedDeadline(i64),
    Child(Arc<NewChild>),
    Send(Arc<Outgoing>),
    /// Makes a token.
    Callback,
    /// Records a deadline that is this long from now, from which the token is late.
    CallbackDeadline {
        token: Arc<str>,
        after: i64,
    },
    /// Gives an answer or a refusal to the request with this id. It has none if its payload was supplied.
    Answer(Option<i64>, Content),
    Publish {
        topic: &'static str,
        value: Arc<str>,
    },
    Tag {
        key: Arc<str>,
        value: Arc<str>,
    },
}

/// Gives, as JSON, a result that a step can be taken to have without running.
#[derive(Clone, Copy)]
pub(crate) enum StandIn {
    /// The only one that it can have if it succeeds: `()`, or the default of a step that is skipped when it is late. Fails with
    /// the reason why that cannot be stored.
    Known(fn() -> Result<String, String>),
    /// One that is made up.
    Sample(fn() -> Option<String>),
}

impl Task {
    /// Whether the task acts outside its run.
    pub fn has_effect(&self) -> bool {
        matches!(self, Self::Step(..) | Self::Child(_) | Self::Send(_))
    }

    pub fn starts_attached_child(&self) -> bool {
        matches!(self, Self::Child(child) if matches!(child.link, ParentLink::Attached))
    }

    pub fn late(&self) -> Late {
        if let Self::Step(spec, ..) = self { spec.late } else { Late::Unsaid }
    }

    pub fn wait(&self) -> Option<&Wait> {
        if let Self::Wait(wait) = self { Some(wait) } else { None }
    }

    /// Whether the task can have its effect and then get no checkpoint, because the two do not commit together.
    pub fn can_be_cut_short(&self) -> bool {
        if let Self::Step(spec, ..) = self { spec.isolation.is_none() } else { matches!(self, Self::Send(_)) }
    }

    /// Whether the operation can return a failure. If it cannot, a cancellation cannot be recorded as its outcome.
    pub fn can_fail(&self) -> bool {
        !matches!(
            self,
            Self::Now | Self::Uuid | Self::Patch(_) | Self::Answer(..) | Self::Publish { .. } | Self::Tag { .. }
        )
    }
}
