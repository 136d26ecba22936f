//! The part of [`ReplayState`] that takes a recorded cancellation on to the branches that it has not reached yet.
//!
//! Each such branch gets it as the recorded failure of an operation. So a replay needs none of this state to repeat what has
//! happened, and builds it again only to go on.

use super::{OpId, ReplayState, Request, State};
use crate::FailureKind;
use crate::model::{CANCEL, Message};
use crate::replay::open_branches::OpenBranches;
use crate::replay::{Outcome, Wait};

/// How an operation stands to the run's cancellation.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Exposure {
    #[default]
    None,
    /// It was open when the cancellation came. It may finish, but may not wait.
    Open,
    /// Its branch was owed the cancellation when it was called, so it may not begin.
    Owed,
}

#[derive(Default)]
pub(super) struct Spread {
    /// The number of the earliest outcome that is the cancellation, and its message, until the workflow has got that far.
    coming: Option<(i64, Message)>,
    has_come: bool,
    branches: OpenBranches,
}

/// The message of the cancellation, if that is what this outcome is.
fn cancellation_in(outcome: &Outcome) -> Option<Message> {
    let id = outcome.message.filter(|_| outcome.content.failure_kind() == Some(FailureKind::Cancelled))?;
    Some(Message { id, name: CANCEL.to_owned(), sent_at: i64::MIN, content: Some(outcome.content.clone()) })
}

impl Spread {
    pub fn exposure_of_call(&self, path: &str) -> Exposure {
        if self.branches.owed_around(path).is_some() { Exposure::Owed } else { Exposure::None }
    }

    /// Notes that an operation has its outcome, which the workflow has not been given yet.
    pub fn note_outcome(&mut self, outcome: &Outcome) {
        if !self.has_come && self.coming.as_ref().is_none_or(|(number, _)| outcome.number < *number) {
            self.coming = cancellation_in(outcome).map(|message| (outcome.number, message)).or(self.coming.take());
        }
    }

    /// Notes that the workflow has dropped the outcome with this number unseen.
    pub fn note_dropped(&mut self, number: i64) {
        self.coming.take_if(|(first, _)| *first == number);
    }
}

impl<G> State<G> {
    /// Notes that the workflow is being given this outcome of this operation. Any outcome after the cancellation counts as its
    /// coming, since the branch that has the cancellation itself may be one that the workflow is not polling.
    pub(super) fn spread_cancellation(&mut self, id: OpId, outcome: &Outcome) {
        self.spread.note_outcome(outcome);
        if let Some((_, message)) = self.spread.coming.take_if(|(number, _)| *number <= outcome.number) {
            self.spread.has_come = true;
            self.ops.values_mut().for_each(|op| op.exposure = Exposure::Open);
            self.waits.stop_all(message, |request| !request.shielded);
        }
        let Some(op) = self.ops.get(&id).filter(|_| self.spread.has_come) else { return };
        if cancellation_in(outcome).is_some() {
            self.spread.branches.note_received(&op.path);
        } else if op.exposure == Exposure::Open {
            self.spread.branches.note_missed(&op.path);
        }
    }

    pub(super) fn exposure_of(&self, request: &Request) -> Exposure {
        self.ops.get(&request.op).filter(|_| !request.shielded).map_or(Exposure::None, |op| op.exposure)
    }

    /// Registers an operation's wait, which the cancellation ends at once if it has come for that operation.
    pub(super) fn add_wait(&mut self, wait: Wait, request: Request) {
        match self.exposure_of(&request) {
            Exposure::None => self.waits.add(request.op, wait, request),
            Exposure::Open | Exposure::Owed => self.waits.add_stopped(request.op, wait, request),
        }
    }
}

impl<G> ReplayState<G> {
    /// Whether the workflow has been given its run's cancellation.
    pub fn was_cancelled(&self) -> bool {
        self.state.lock().spread.has_come
    }

    /// Notes that this branch has received the cancellation from its fan-out, with no record.
    pub fn note_cancelled(&self, path: &str) {
        self.state.lock().spread.branches.note_received(path);
    }
}
