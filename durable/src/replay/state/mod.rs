//! The state that a pass shares with the operations inside its workflow.
//!
//! The workflow is polled in two phases. During a *delivery*, at most one operation can take its outcome, no step's
//! body is polled, and polling goes on until the workflow has nothing left to do. Between deliveries, bodies run and no
//! operation can take its outcome. So the workflow's own code advances one outcome at a time, whatever wakes it.
//!
//! If the workflow does not poll the operation during its delivery, the operation keeps the outcome for later. It
//! counts as awaited again from its next poll.

mod admission;
mod batches;
mod cancellation;
mod children;
mod inbox;
mod limits;
mod look_ahead;
mod operations;

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub(crate) use inbox::{Dropped, PendingRecord};
pub(crate) use look_ahead::LookAhead;

use admission::Lateness;
use cancellation::{Exposure, Spread};
use children::Children;
use limits::Limits;

use super::{History, Order, Outcome, Task, Waits};
use crate::model::{Content, Retrying, Stall, Timing};

pub(crate) type OpId = u64;

/// How many deferred bodies are woken at a time. The next delivery defers again those that have not run by then, so waking
/// all of them would make the cost of a delivery grow with the width of a fan-out.
const BODIES_AT_ONCE: usize = 32;

/// A call of an operation, as the workflow registers it. [`Request`] describes the fields.
pub(crate) struct Call {
    pub key: Arc<str>,
    /// The path of the context that it is called on. A child's result has a key from elsewhere.
    pub path: Arc<str>,
    pub task: Task,
    pub fingerprint: Option<i64>,
    pub shielded: bool,
    /// `None` if the call can have used any outcome that the workflow has been given.
    pub seen: Option<i64>,
    pub accepts: fn(&str) -> Result<(), String>,
}

/// An operation that the history has no outcome for, and that the worker must therefore carry out.
#[derive(Clone)]
pub(crate) struct Request {
    pub op: OpId,
    pub key: Arc<str>,
    pub task: Task,
    pub fingerprint: Option<i64>,
    /// Whether a cancellation leaves this operation alone.
    pub shielded: bool,
    /// Whether the operation may have been under way when an earlier pass ended. If so, it is allowed to finish despite
    /// a cancellation, like any step that has begun.
    pub may_have_begun: bool,
    /// The highest number among the outcomes that the call can have used, apart from late ones.
    pub seen: i64,
    /// Checks that a JSON value decodes as the operation's result.
    pub accepts: fn(&str) -> Result<(), String>,
    pub retrying: Retrying,
    /// It is set when the operation is admitted.
    pub timing: Timing,
    /// Whether an earlier pass has saved the step's outcome, and could not record it.
    pub is_unrecorded: bool,
    /// A value that was supplied from outside, to be used instead of carrying out the task.
    pub supplied: Option<Content>,
    /// Fires when the workflow drops the operation, or a cancellation ends its wait.
    pub dropped: CancellationToken,
}

/// The state of one pass's replay: the history, the operations that the workflow has called, and their outcomes.
///
/// `G` is the type of a grant, with which the worker lets an operation execute its body. The state only holds a grant
/// until the operation is next polled.
pub(crate) struct ReplayState<G> {
    state: Mutex<State<G>>,
}

struct State<G> {
    history: History,
    order: Order<OpId>,
    ops: HashMap<OpId, Op<G>>,
    next_op: OpId,
    /// The new operations, until they are admitted.
    requests: Vec<Request>,
    waits: Waits<Request>,
    /// See [`PendingRecord::ReturnMessages`].
    messages_to_return: Vec<(Arc<str>, i64)>,
    /// See [`PendingRecord::NoteDropped`].
    dropped: Vec<Dropped>,
    cancelled: CancellationToken,
    /// The highest number that the workflow has been given, apart from those of late outcomes.
    seen: i64,
    spread: Spread,
    children: Children,
    delivery: Option<Delivery>,
    /// The operations whose bodies the workflow tried to poll during a delivery, or when its task had to yield.
    deferred: VecDeque<OpId>,
    /// The numbers that are being written for operations that the workflow has dropped.
    dropped_in_flight: HashSet<i64>,
    limits: Limits,
    lateness: Lateness,
    stall: Option<Stall>,
    /// An outcome or a failed attempt has committed in this pass.
    has_recorded: bool,
    continuation: Option<(&'static str, Arc<str>)>,
}

struct Delivery {
    /// The operation that may take its outcome.
    recipient: Option<OpId>,
    taken: bool,
    /// Operations from this one on were made during the delivery, so none of them has begun.
    first_new_op: OpId,
}

struct Op<G> {
    path: Arc<str>,
    exposure: Exposure,
    is_late: bool,
    waker: Option<Waker>,
    /// Whether the workflow has polled the operation since the last [`probe`](ReplayState::probe).
    polled: bool,
    /// Whether the operation is in [`State::deferred`].
    is_deferred: bool,
    /// The number under which its outcome is being written.
    in_flight: Option<i64>,
    /// Whether this is a tx step that is waiting to commit until every earlier outcome has been delivered.
    wants_to_be_first: bool,
    /// The number under which it is being committed, if it is in a batch behind another call of its run.
    batched_behind: Option<i64>,
    /// The supervisor's waker, if it is waiting for the operation to be polled, or else that of the call's batch.
    supervisor: Option<Waker>,
    grant: Option<G>,
    outcome: Option<Outcome>,
    dropped: Option<CancellationToken>,
}

impl<G> Op<G> {
    fn new(path: Arc<str>, exposure: Exposure) -> Self {
        let (waker, polled, is_deferred, in_flight, wants_to_be_first, supervisor, grant, outcome, dropped) =
            Default::default();
        Self {
            path,
            exposure,
            is_late: false,
            waker,
            polled,
            is_deferred,
            in_flight,
            wants_to_be_first,
            batched_behind: None,
            supervisor,
            grant,
            outcome,
            dropped,
        }
    }

    fn note_poll(&mut self, waker: &Waker) {
        self.polled = true;
        self.supervisor.take().into_iter().for_each(Waker::wake);
        match &mut self.waker {
            Some(known) => known.clone_from(waker),
            None => self.waker = Some(waker.clone()),
        }
    }

    fn wake(&self) {
        self.waker.iter().for_each(Waker::wake_by_ref);
    }
}

/// What an operation gets when it is polled: permission to execute its body, or its outcome.
pub(crate) enum Event<G> {
    Grant(G),
    /// The outcome, and whether it is late.
    Outcome(Outcome, bool),
}

impl<G> State<G> {
    fn stall(&mut self, stall: Stall) {
        // A postponement must not hide a stall that needs an operator.
        self.stall.take_if(|first| first.postponement.is_some() && stall.postponement.is_none());
        self.stall.get_or_insert(stall);
    }

    /// Whether this operation's body may be polled now. If not, it is woken when it may.
    fn admits_body(&mut self, id: OpId, has_budget: bool) -> bool {
        if self.delivery.is_none() && has_budget {
            return true;
        }
        if self.ops.get_mut(&id).is_some_and(|op| !std::mem::replace(&mut op.is_deferred, true)) {
            self.deferred.push_back(id);
        }
        false
    }

    fn finish_write(&mut self, number: i64) {
        self.order.finish_write(number);
        self.dropped_in_flight.remove(&number);
    }
}

/// The methods that the pass and its supervisors call.
impl<G> ReplayState<G> {
    pub fn new(history: History, history_limit: usize) -> Self {
        let limits = Limits::new(history_limit, history.len());
        let order = Order::after(history.last_number());
        let (ops, requests, waits, messages_to_return, cancelled) = Default::default();
        let (delivery, stall, continuation) = (None, None, None);
        let state = State {
            history,
            order,
            ops,
            next_op: 0,
            requests,
            waits,
            messages_to_return,
            cancelled,
            dropped: Vec::new(),
            seen: 0,
            spread: Spread::default(),
            children: Children::default(),
            delivery,
            deferred: VecDeque::new(),
            dropped_in_flight: HashSet::new(),
            limits,
            lateness: Lateness::default(),
            stall,
            has_recorded: false,
            continuation,
        };
        Self { state: Mutex::new(state) }
    }

    /// Stalls the run until an operator resumes it. Only the first reason is kept, and from then on no outcome is
    /// delivered and no operation begins.
    pub fn stall(&self, reason: &str) {
        self.stall_as(Stall::for_operator(reason));
    }

    /// Like [`stall`](Self::stall), for a problem that another build's code might not have.
    pub fn mismatch(&self, reason: &str) {
        self.stall_as(Stall::mismatch(reason));
    }

    pub fn stall_as(&self, stall: Stall) {
        self.state.lock().stall(stall);
    }

    pub fn note_failed_attempt(&self) {
        self.state.lock().has_recorded = true;
    }

    pub fn has_recorded(&self) -> bool {
        self.state.lock().has_recorded
    }

    pub fn stall_reason(&self) -> Option<Stall> {
        self.state.lock().stall.clone()
    }

    /// Begins a delivery of the next outcome, and returns whether there is one. If there is none, wakes the tx step
    /// that is next in order, if it is waiting to commit.
    pub fn begin_delivery(&self) -> bool {
        let state = &mut *self.state.lock();
        if state.stall.is_none() && state.children.release_workflow() {
            state.delivery = Some(Delivery { recipient: None, taken: false, first_new_op: state.next_op });
            return true;
        }
        let Some(id) = state.stall.is_none().then(|| state.order.next()).flatten() else {
            let first = state.order.in_flight().next().and_then(|id| state.ops.get_mut(id));
            if let Some(op) = first.filter(|op| op.wants_to_be_first && state.stall.is_none()) {
                op.wants_to_be_first = false;
                match op.supervisor.take() {
                    Some(batch) => batch.wake(),
                    None => op.wake(),
                }
            }
            return false;
        };
        state.delivery = Some(Delivery { recipient: Some(id), taken: false, first_new_op: state.next_op });
        state.ops.get(&id).into_iter().for_each(Op::wake);
        true
    }

    /// Begins a delivery with no outcome, which lets the workflow's own code run as far as it can.
    pub fn begin_empty_delivery(&self) {
        let state = &mut *self.state.lock();
        state.delivery = Some(Delivery { recipient: None, taken: false, first_new_op: state.next_op });
    }

    pub fn end_delivery(&self) {
        self.state.lock().delivery = None;
    }

    /// Wakes the next few of the bodies that could not be polled when the workflow tried.
    pub fn wake_deferred(&self) {
        let State { deferred, ops, .. } = &mut *self.state.lock();
        for id in deferred.drain(..deferred.len().min(BODIES_AT_ONCE)) {
            if let Some(op) = ops.get_mut(&id) {
                op.is_deferred = false;
                op.wake();
            }
        }
    }

    pub fn has_deferred(&self) -> bool {
        !self.state.lock().deferred.is_empty()
    }

    /// How many operations the workflow has called, and has neither dropped nor been given the outcome of.
    pub fn open_operations(&self) -> usize {
        self.state.lock().ops.len()
    }

    /// Whether this operation is the only one that is open, and its outcome the only one that is being written.
    pub fn is_only_operation(&self, id: OpId) -> bool {
        let state = self.state.lock();
        state.ops.len() == 1 && state.ops.contains_key(&id) && state.order.in_flight().eq([&id])
    }

    pub fn ops_made(&self) -> OpId {
        self.state.lock().next_op
    }

    /// Lets an operation execute its body or, with `None`, withdraws a grant that it has not picked up.
    pub fn grant(&self, id: OpId, grant: Option<G>) {
        if let Some(op) = self.state.lock().ops.get_mut(&id) {
            op.grant = grant;
            op.wake();
        }
    }

    /// Wakes an operation, and returns whether the workflow has polled it since the previous probe.
    pub fn probe(&self, id: OpId) -> bool {
        self.state.lock().ops.get_mut(&id).is_some_and(|op| {
            op.wake();
            std::mem::take(&mut op.polled)
        })
    }

    /// Ready once the operation has been polled since it was last probed.
    pub fn poll_until_polled(&self, id: OpId, waker: &Waker) -> Poll<()> {
        match self.state.lock().ops.get_mut(&id) {
            Some(op) if op.polled => return Poll::Ready(()),
            Some(op) => op.supervisor = Some(waker.clone()),
            None => {}
        }
        Poll::Pending
    }

    /// Assigns the number of an outcome that is about to be written. No higher number is delivered until this one is
    /// passed to [`resolve`](Self::resolve) or [`abandon_number`](Self::abandon_number).
    pub fn assign_number(&self, id: OpId) -> i64 {
        let state = &mut *self.state.lock();
        let number = state.order.assign(id);
        match state.ops.get_mut(&id) {
            Some(op) => op.in_flight = Some(number),
            None => drop(state.dropped_in_flight.insert(number)),
        }
        number
    }

    /// Notes that nothing was committed under this number, and nothing will be.
    pub fn abandon_number(&self, number: i64) {
        self.state.lock().finish_write(number);
    }

    /// Notes that an operation's outcome has committed. If the workflow has dropped the operation meanwhile, the
    /// message that it took must be returned to the inbox.
    pub fn resolve(&self, request: &Request, outcome: Outcome) {
        let state = &mut *self.state.lock();
        state.has_recorded = true;
        state.limits.note_checkpoint();
        state.finish_write(outcome.number);
        match state.ops.get_mut(&request.op) {
            Some(op) => {
                op.is_late = request.timing.is_late();
                state.spread.note_outcome(&outcome);
                state.order.add_awaited(op.outcome.insert(outcome).number, request.op);
            }
            None => state.messages_to_return.extend(outcome.message.map(|message| (request.key.clone(), message))),
        }
    }

    /// The workflow and the input with which the run is to continue as new, once it has asked to.
    pub fn continuation(&self) -> Option<(&'static str, Arc<str>)> {
        self.state.lock().continuation.clone()
    }
}
