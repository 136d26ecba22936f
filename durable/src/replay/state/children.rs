//! The part of [`ReplayState`] that holds a failing workflow back until its attached children have ended.
//!
//! Nothing is recorded of this wait. Children that have ended stay so, and each pass that gets here asks the database again.

use std::task::{Poll, Waker};

use super::ReplayState;

#[derive(Default)]
pub(super) enum Children {
    /// The workflow has started no attached child, or has been told that all have ended.
    #[default]
    None,
    Started,
    /// The workflow waits for them. `last_look` has the run's wake counter at the last look, and a child that was unfinished.
    Awaited {
        workflow: Waker,
        last_look: Option<(i64, String)>,
    },
    /// They have ended, and the workflow is to hear of it in the next delivery.
    Ended(Waker),
}

impl Children {
    pub fn unfinished(&self) -> Option<&str> {
        if let Self::Awaited { last_look: Some((_, id)), .. } = self { Some(id) } else { None }
    }

    /// Wakes the workflow if its wait is over, and returns whether it is.
    pub fn release_workflow(&mut self) -> bool {
        let Self::Ended(workflow) = self else { return false };
        workflow.wake_by_ref();
        *self = Self::None;
        true
    }
}

impl<G> ReplayState<G> {
    /// Ready once the run's attached children have been cancelled and have ended.
    pub fn poll_children_ended(&self, waker: &Waker) -> Poll<()> {
        match &mut self.state.lock().children {
            Children::None => return Poll::Ready(()),
            children @ Children::Started => *children = Children::Awaited { workflow: waker.clone(), last_look: None },
            Children::Awaited { workflow, .. } | Children::Ended(workflow) => workflow.clone_from(waker),
        }
        Poll::Pending
    }

    /// Whether the pass must look for unfinished children, now that the run's wake counter is `wakes`. If so, returns whether
    /// that is its first look.
    pub fn needs_look_at_children(&self, wakes: i64) -> Option<bool> {
        match &self.state.lock().children {
            Children::Awaited { last_look, .. } if last_look.as_ref().is_none_or(|(seen, _)| *seen != wakes) => {
                Some(last_look.is_none())
            }
            _ => None,
        }
    }

    /// Takes the result of a look: one of the unfinished children, if there is any.
    pub fn note_look_at_children(&self, wakes: i64, unfinished: Option<String>) {
        let children = &mut self.state.lock().children;
        if let Children::Awaited { workflow, last_look } = children {
            match unfinished {
                Some(id) => *last_look = Some((wakes, id)),
                None => *children = Children::Ended(workflow.clone()),
            }
        }
    }
}
