//! The part of [`ReplayState`] that operations call, from inside the workflow's future.

use std::sync::Arc;
use std::task::{Poll, Waker};

use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{Call, Children, Event, Op, OpId, ReplayState, Request};
use crate::model::{Retrying, Stall, Timing};
use crate::replay::{Found, Outcome};

impl<G> ReplayState<G> {
    /// Registers a call, and returns its id and its [`Request::seen`]. A call that does not fit the history stalls the
    /// run, and never gets an event.
    pub fn register(&self, Call { key, path, task, fingerprint, shielded, seen, accepts }: Call) -> (OpId, i64) {
        let state = &mut *self.state.lock();
        let id = state.next_op;
        state.next_op += 1;
        let mut op = Op::new(path.clone(), state.spread.exposure_of_call(&path));
        if task.starts_attached_child() && matches!(state.children, Children::None) {
            state.children = Children::Started;
        }
        let found = state.history.reach(&key, fingerprint);
        let seen = seen.unwrap_or(state.seen);
        let may_have_begun = task.can_be_cut_short() && state.history.may_have_begun(&key, seen)
            || matches!(found, Ok(Found::Unrecorded(_)));
        let is_unrecorded = matches!(found, Ok(Found::Unrecorded(_)));
        let request = |retrying, supplied| {
            let dropped = op.dropped.insert(CancellationToken::new()).clone();
            Request {
                op: id,
                key,
                task,
                fingerprint,
                shielded,
                may_have_begun,
                seen,
                accepts,
                retrying,
                timing: Timing::OnTime,
                is_unrecorded,
                supplied,
                dropped,
            }
        };
        match found {
            Ok(Found::Outcome(outcome, timing)) => {
                op.is_late = timing.is_late();
                state.spread.note_outcome(op.outcome.insert(outcome));
            }
            Ok(Found::Supplied(content)) => state.requests.push(request(Retrying::default(), Some(content))),
            Ok(Found::Nothing(retrying) | Found::Unrecorded(retrying)) => state.requests.push(request(retrying, None)),
            Err(stall) => state.stall(stall),
        }
        state.ops.insert(id, op);
        (id, seen)
    }

    /// Polls an operation. It gets its outcome only in its own delivery, and a grant only between deliveries, while the task
    /// `has_budget` to run a body with.
    pub fn poll_event(&self, id: OpId, waker: &Waker, has_budget: bool) -> Poll<Event<G>> {
        let state = &mut *self.state.lock();
        let Some(op) = state.ops.get_mut(&id) else { return Poll::Pending };
        op.note_poll(waker);
        if let Some(delivery) = state.delivery.as_mut().filter(|delivery| delivery.recipient == Some(id))
            && let Some(outcome) = op.outcome.take()
        {
            delivery.taken = true;
            let is_late = op.is_late;
            state.seen = state.seen.max(if is_late { 0 } else { outcome.number });
            state.history.note_delivered(outcome.number);
            state.history.note_resumed_by(outcome.number);
            state.spread_cancellation(id, &outcome);
            state.ops.remove(&id);
            return Poll::Ready(Event::Outcome(outcome, is_late));
        } else if let Some(Outcome { number, .. }) = &op.outcome {
            state.order.add_awaited(*number, id);
        } else if op.grant.is_some() && state.admits_body(id, has_budget) {
            let grant = state.ops.get_mut(&id).and_then(|op| op.grant.take());
            return grant.map_or(Poll::Pending, |grant| Poll::Ready(Event::Grant(grant)));
        }
        Poll::Pending
    }

    /// Notes that the workflow has polled an operation that is executing, and returns whether its body may be polled
    /// now.
    pub fn may_run(&self, id: OpId, waker: &Waker, has_budget: bool) -> bool {
        let state = &mut *self.state.lock();
        if let Some(op) = state.ops.get_mut(&id) {
            op.note_poll(waker);
        }
        state.admits_body(id, has_budget)
    }

    /// Ready once the outcome with this number will be the next that the workflow gets.
    pub fn poll_first_in_order(&self, id: OpId, number: i64) -> Poll<()> {
        let state = &mut *self.state.lock();
        if state.order.is_first(number) {
            return Poll::Ready(());
        }
        state.ops.get_mut(&id).into_iter().for_each(|op| op.wants_to_be_first = true);
        Poll::Pending
    }

    /// The highest number that the workflow has been given, apart from those of late outcomes.
    pub fn seen(&self) -> i64 {
        self.state.lock().seen
    }

    /// See [`History::first_caller`](crate::replay::History::first_caller).
    pub fn first_caller(&self, key: &str, seen: i64) -> Option<Uuid> {
        self.state.lock().history.first_caller(key, seen)
    }

    /// Whether an earlier pass has run the code that the workflow is running now.
    pub fn is_replaying(&self) -> bool {
        self.state.lock().history.is_replaying()
    }

    pub fn note_id_read(&self) {
        self.state.lock().history.note_id_read();
    }

    /// See [`History::is_kept`](crate::replay::History::is_kept).
    pub fn is_kept(&self, key: &str) -> bool {
        self.state.lock().history.is_kept(key)
    }

    pub fn is_patched(&self, path: &str, name: &str) -> bool {
        self.state.lock().history.is_patched(path, name)
    }

    pub fn is_in_the_past(&self, path: &str) -> bool {
        self.state.lock().history.is_in_the_past(path)
    }

    pub fn continue_as(&self, workflow: &'static str, input: String) {
        self.state.lock().continuation.get_or_insert((workflow, input.into()));
    }

    /// Removes an operation that the workflow has dropped. A replay would drop it at the same point only if a recorded
    /// outcome led to the drop, or the operation was called in the same delivery. Any other drop stalls the run.
    pub fn unregister(&self, id: OpId, key: &Arc<str>) {
        let state = &mut *self.state.lock();
        let Some(op) = state.ops.remove(&id) else { return };
        let is_committed =
            |number| op.outcome.as_ref().map_or(state.order.is_in_flight(number), |it| it.number == number);
        if op.batched_behind.is_some_and(is_committed) && state.delivery.as_ref().is_some_and(|d| d.taken) {
            state.stall(Stall::for_operator(&format!(
                "tx step {key:?} committed in one batch with another item of its fan-out, whose result then made the workflow drop the \
                 fan-out. The workflow has not seen this result, so it will not compensate for it. Check the data, then resume"
            )));
        }
        if let Some(Outcome { number, message, .. }) = op.outcome {
            state.order.remove_awaited(number);
            state.spread.note_dropped(number);
            state.history.note_delivered(number);
            state.messages_to_return.extend(message.map(|message| (key.clone(), message)));
        }
        state.dropped_in_flight.extend(op.in_flight.filter(|number| state.order.is_in_flight(*number)));
        state.waits.remove(id);
        op.dropped.iter().for_each(CancellationToken::cancel);
        op.supervisor.into_iter().for_each(Waker::wake);
        let replayable = state.delivery.as_ref().is_some_and(|d| d.taken || id >= d.first_new_op);
        if !replayable && state.continuation.is_none() && !std::thread::panicking() {
            state.stall(Stall::for_operator(&format!(
                "step {key:?} was dropped for a reason that is not recorded, such as `tokio::time::timeout`, so a \
                 replay could go another way. Use `timeout = \"..\"` in the step's annotation, then resume"
            )));
        }
    }
}
