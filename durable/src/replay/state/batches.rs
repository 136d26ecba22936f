//! The part of [`ReplayState`] that a batch of tx steps calls before it commits, from a task of its own.
//!
//! A tx step must not commit and then be dropped unseen. An ordinary one makes sure of that from inside the workflow's future: it commits
//! only while it is polled, and when its outcome is the next to be delivered. A batch checks the same for each of its runs, from outside.

use std::task::{Poll, Waker};

use super::{OpId, ReplayState};

impl<G> ReplayState<G> {
    /// Assigns these operations consecutive numbers, and returns the first. `None` if the workflow has dropped one of them.
    pub fn assign_numbers(&self, ids: &[OpId]) -> Option<i64> {
        let state = &mut *self.state.lock();
        if !ids.iter().all(|id| state.ops.contains_key(id)) {
            return None;
        }
        let mut first = None;
        for id in ids {
            let number = state.order.assign(*id);
            state.ops.get_mut(id)?.in_flight = Some(number);
            first = first.or(Some(number));
        }
        first
    }

    /// Ready once no outcome can reach the workflow before this one of this operation. Gives false if the operation has been dropped.
    pub fn poll_next_to_be_delivered(&self, id: OpId, number: i64, waker: &Waker) -> Poll<bool> {
        let state = &mut *self.state.lock();
        let Some(op) = state.ops.get_mut(&id) else { return Poll::Ready(false) };
        if state.delivery.is_none() && state.order.is_first(number) {
            return Poll::Ready(true);
        }
        (op.wants_to_be_first, op.supervisor) = (true, Some(waker.clone()));
        Poll::Pending
    }

    /// Wakes these operations, so that [`poll_all_polled`](Self::poll_all_polled) can tell whether the workflow still awaits them. There
    /// is no need if it has nothing else to wait for.
    pub fn probe_all(&self, ids: &[OpId]) {
        let state = &mut *self.state.lock();
        let has_no_other = state.ops.len() <= ids.len();
        for id in ids {
            let Some(op) = state.ops.get_mut(id) else { continue };
            op.polled = has_no_other;
            if !has_no_other {
                op.wake();
            }
        }
    }

    /// Ready once each has been polled since it was probed. Gives false if one has been dropped.
    pub fn poll_all_polled(&self, ids: &[OpId], waker: &Waker) -> Poll<bool> {
        let state = &mut *self.state.lock();
        for id in ids.iter().rev() {
            let Some(op) = state.ops.get_mut(id) else { return Poll::Ready(false) };
            if !op.polled {
                op.supervisor = Some(waker.clone());
                return Poll::Pending;
            }
        }
        for id in ids.iter().skip(1) {
            state.ops.get_mut(id).into_iter().for_each(|op| op.batched_behind = op.in_flight);
        }
        Poll::Ready(true)
    }
}
