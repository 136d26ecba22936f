//! The part of [`ReplayState`] that deals with messages: waits, cancellation, and the writes that they call for.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{OpId, ReplayState, Request, State};
use crate::model::{CHILD, CHILDREN, Message, Timing};
use crate::replay::{Cancellation, Wait};

/// How many waits one statement ends, roughly. This keeps the statement to a reasonable size.
const WAITS_AT_ONCE: usize = 500;
/// How many waits are listed in the run's row, which must stay narrow. `waits_for` in the SQL knows this number.
const WAITS_SHOWN: usize = 4;

/// A write about waits and messages that the pass must make. A pass makes one at a time, so no two can disagree about a
/// message.
pub(crate) enum PendingRecord {
    /// Undo these checkpoints, by key and message. Their waits were dropped before the workflow saw them, as
    /// the loser of a `select!` is, and the messages must not be lost.
    ReturnMessages(Vec<(Arc<str>, i64)>),
    /// Refuse these requests and close these callbacks. This has no checkpoint, and every replay does it again.
    NoteDropped(Vec<Dropped>),
    /// Record this cancellation as the failure of each operation that it ends.
    Cancel(Cancellation<Request>),
    /// Record that each of these waits has received its message or, with `None`, has reached its deadline.
    EndWaits(Vec<(Request, Option<Message>)>),
}

/// Something that the workflow has let go of, and that someone outside may be counting on.
pub(crate) enum Dropped {
    /// The reply to the request with this id.
    Reply(i64),
    /// The callback with this token.
    Callback(String),
}

/// What a pass with nothing to do is waiting for.
pub(crate) struct WaitSummary {
    pub is_waiting: bool,
    pub expects_messages: bool,
    /// Whether the inbox must be read again although the run has not been woken.
    pub needs_more_signals: bool,
    pub next_deadline: Option<i64>,
    pub is_cancelling: bool,
    pub is_terminating: bool,
}

fn end_ready_waits<G>(state: &mut State<G>) -> Option<PendingRecord> {
    Some(state.waits.end_ready(WAITS_AT_ONCE, |request| !request.shielded))
        .filter(|ended| !ended.is_empty())
        .map(PendingRecord::EndWaits)
}

fn tell_steps_if_cancelling<G>(state: &State<G>) {
    if state.waits.is_cancelling() {
        state.cancelled.cancel();
    }
}

impl<G> ReplayState<G> {
    /// The next write that the waits and messages call for, if there is one.
    ///
    /// A cancellation is held back while an outcome is being written or delivered, and until `no_engine_tasks` says
    /// that none of the engine's own records is being made. A sleep or a child takes two operations, and this way the
    /// cancellation finds it waiting in the second, not between the two.
    pub fn next_pending_record(&self, no_engine_tasks: bool) -> Option<PendingRecord> {
        let state = &mut *self.state.lock();
        if state.stall.is_some() {
            return None;
        }
        if !state.messages_to_return.is_empty() {
            let some = state.messages_to_return.len().saturating_sub(WAITS_AT_ONCE);
            return Some(PendingRecord::ReturnMessages(state.messages_to_return.split_off(some)));
        }
        if !state.dropped.is_empty() {
            let some = state.dropped.len().saturating_sub(WAITS_AT_ONCE);
            return Some(PendingRecord::NoteDropped(state.dropped.split_off(some)));
        }
        if state.waits.is_terminating() || state.waits.needs_more_signals() {
            return None;
        }
        // A child that has finished has had its effects, so its result goes before a cancellation.
        if state.waits.has_child_results()
            && let Some(record) = end_ready_waits(state)
        {
            return Some(record);
        }
        if no_engine_tasks
            && state.order.is_empty()
            && let Some(cancellation) = state.waits.cancel(|request| !request.shielded)
        {
            // Some of the waiters may be steps in backoff. This ends their supervisors.
            cancellation.waiters.iter().for_each(|request| request.dropped.cancel());
            if cancellation.is_first {
                state.cancelled = CancellationToken::new();
            }
            return Some(PendingRecord::Cancel(cancellation));
        }
        end_ready_waits(state)
    }

    /// Notes a drop, if it is the workflow's own doing, as continuing as new is. Suspending a workflow drops all that it holds, but never in a delivery.
    pub fn note_dropped(&self, dropped: Dropped) {
        let state = &mut *self.state.lock();
        if (state.delivery.is_some() || state.continuation.is_some()) && !std::thread::panicking() {
            state.dropped.push(dropped);
        }
    }

    /// Forgets the dropped replies that are not refused yet, now that the workflow has returned. Their callers then hear that the run has
    /// finished, and a retry can still answer them.
    pub fn forget_dropped(&self) {
        self.state.lock().dropped.retain(|dropped| matches!(dropped, Dropped::Callback(_)));
    }

    /// Puts messages back into the inbox.
    pub fn add_messages(&self, messages: Vec<Message>) {
        let state = &mut *self.state.lock();
        state.waits.add_messages(messages);
        tell_steps_if_cancelling(state);
    }

    /// See [`Waits::begin_read`](crate::replay::Waits::begin_read).
    pub fn begin_read(&self) -> (Vec<i64>, Vec<String>) {
        self.state.lock().waits.begin_read()
    }

    /// See [`Waits::finish_read`](crate::replay::Waits::finish_read).
    pub fn finish_read(&self, messages: Vec<Message>, read_at: i64, of_a_name: usize, left_out: Vec<String>) {
        let state = &mut *self.state.lock();
        state.waits.finish_read(messages, read_at, of_a_name, left_out);
        tell_steps_if_cancelling(state);
    }

    /// Registers an operation's wait, unless the workflow has dropped the operation.
    pub fn wait(&self, wait: Wait, request: Request) {
        let state = &mut *self.state.lock();
        if state.ops.contains_key(&request.op) {
            state.add_wait(wait, request);
        }
    }

    /// Like [`wait`](Self::wait), for a step that has stopped because it saw the cancellation.
    pub fn wait_for_cancellation(&self, request: Request) {
        let state = &mut *self.state.lock();
        if state.ops.contains_key(&request.op) {
            state.waits.add_stopped(request.op, Wait::default(), request);
        }
    }

    /// Removes the wait of a step that is about to try again. Returns false if the workflow has dropped the step, or a
    /// cancellation has ended the wait or is due to. So a cancellation reaches a step however short its backoff is.
    pub fn stop_waiting(&self, id: OpId) -> bool {
        let waits = &mut self.state.lock().waits;
        !waits.is_to_be_cancelled(id, |request| !request.shielded) && waits.remove(id).is_some()
    }

    /// A token that fires when a cancellation is due. It is replaced once the cancellation is given to the workflow, so
    /// that steps which begin later do not see it.
    pub(crate) fn cancellation(&self) -> CancellationToken {
        self.state.lock().cancelled.clone()
    }

    /// A few of the waits, as JSON. It is a stored format, for operators' tools and for the SQL. If the list names every
    /// message that is awaited, its first entry has this build as `complete_for`, and other messages do not wake the run.
    pub fn awaits(&self, build: &str) -> Option<Arc<str>> {
        let state = self.state.lock();
        let (waits, is_complete) = state.waits.some(WAITS_SHOWN);
        let mut described: Vec<_> = (waits.into_iter())
            .map(|(wait, request)| {
                let mut described = json!({ "key": *request.key, "message": wait.message, "deadline": wait.deadline });
                if request.timing != Timing::OnTime {
                    described["late"] = true.into();
                }
                described
            })
            .collect();
        let child = state.children.unfinished();
        described
            .extend(child.map(|id| json!({ "key": CHILDREN, "message": format!("{CHILD}{id}"), "deadline": null })));
        let first = described.first_mut()?;
        if is_complete {
            first["complete_for"] = build.into();
        }
        Some(Value::from(described).to_string().into())
    }

    pub fn wait_summary(&self) -> WaitSummary {
        let State { waits, children, .. } = &*self.state.lock();
        WaitSummary {
            is_waiting: !waits.is_empty() || children.unfinished().is_some(),
            expects_messages: waits.expects_messages() || children.unfinished().is_some(),
            is_cancelling: waits.is_cancelling(),
            needs_more_signals: waits.needs_more_signals(),
            next_deadline: waits.next_deadline(),
            is_terminating: waits.is_terminating(),
        }
    }
}
