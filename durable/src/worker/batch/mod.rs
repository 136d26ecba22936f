//! Gathering the calls of a batched step from all of a worker's runs.
//!
//! Each call has a supervisor like any other, which puts it in a queue here and waits for an [`Answer`]. A batch is whatever is in the
//! queue when the previous batch has only its commit left. So nothing waits for company, and batches grow with the load.
//!
//! A batch deals only with success. After anything else, a batch of tx steps is divided, or its calls are sent back to run alone. The
//! code for ordinary steps then finds out whose fault it is, counts it and records it.

mod plain;
mod turns;
mod tx;

use std::any::TypeId;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;
pub(super) use turns::Turn;
use turns::Turns;

use super::Lease;
use super::pass::Pass;
use super::tx_permits::{Reusable, TxPermits};
use crate::Attempt;
use crate::model::Spec;
use crate::replay::Request;
use crate::store::{StepWrite, yield_while_growing};
use crate::telemetry::trace;
use crate::workflow::controls::Moment;
use crate::workflow::{ActiveRun, BatchedCall, Environment, ExecutionFacts, MayBegin, Report};

/// How often a batch that is taking long looks whether its calls are still wanted.
const WATCH_INTERVAL: Duration = Duration::from_millis(250);

/// What has become of a call.
pub(super) struct Answer {
    pub verdict: Verdict,
    /// The number that was assigned to its outcome, if one was.
    pub number: Option<i64>,
    /// The backend tag of its batch's transaction, if that may still be open.
    pub open: Option<i64>,
    /// Whether a plain step's body has run, and has given no outcome for it.
    pub is_cut_short: bool,
    /// The connection that the call brought along, if it has found no company.
    pub reusable: Option<Reusable>,
}

pub(super) enum Verdict {
    /// The body has run, or has committed.
    Ended(Report),
    /// It has no outcome, unless its number's commit is in doubt, and may join another batch.
    Again,
    /// The same, but it must be executed as an ordinary step.
    Alone(Option<Turn>),
}

/// A call in a queue or in a batch.
struct Call {
    run: Arc<ActiveRun>,
    request: Request,
    batched: Arc<BatchedCall>,
    facts: ExecutionFacts,
    number: Option<i64>,
    is_cut_short: bool,
    /// The connection of its run's previous tx step. Only the first call in a queue keeps that, until it joins a batch.
    reusable: Option<Reusable>,
    interrupt: CancellationToken,
    answer: oneshot::Sender<Answer>,
}

impl Call {
    fn answer(self, verdict: Verdict, open: Option<i64>) {
        let Self { number, is_cut_short, reusable, answer, .. } = self;
        let _ = answer.send(Answer { verdict, number, open, is_cut_short, reusable });
    }

    /// Whether its workflow has dropped it, an operator has interrupted it, or its pass has ended.
    fn is_dropped(&self) -> bool {
        self.request.dropped.is_cancelled() || self.interrupt.is_cancelled() || self.answer.is_closed()
    }

    fn attempt(&self) -> Attempt {
        Attempt::new(&self.run, &self.request.key, self.request.seen, self.request.shielded, self.facts.clone())
    }

    fn step_write(&self) -> StepWrite {
        self.facts.step_write(&self.run, &self.request.key, self.request.seen)
    }
}

/// What calls must have in common in order to share a batch.
#[derive(Clone, PartialEq, Eq, Hash)]
struct QueueKey {
    step: TypeId,
    lease: i64,
    timeout: Option<Duration>,
    /// Their runs' context, if the body or a hook can see it, or if one call's failure is every call's.
    context: Option<Arc<str>>,
}

#[derive(Default)]
pub(super) struct Batcher {
    /// A queue is here for as long as it has a task that empties it.
    queues: Mutex<HashMap<QueueKey, VecDeque<Call>>>,
    /// Held while a batch numbers its calls, so that two batches are in the same order in every run. Each might otherwise wait for the other.
    numbering: Mutex<()>,
    /// These outlast the queues, which come and go while batches are under way.
    turns: Mutex<HashMap<TypeId, Arc<Turns>>>,
}

/// What the batches of one queue share.
struct Queue {
    batcher: Arc<Batcher>,
    key: QueueKey,
    turns: Arc<Turns>,
    spec: Spec,
    environment: Arc<Environment>,
    lease: Arc<Lease>,
    may_begin: MayBegin,
    tx_permits: TxPermits,
}

/// Queues a call. The receiver fails if the worker loses its lease.
pub(super) fn submit(
    pass: &Pass<'_>,
    spec: &Spec,
    request: &Request,
    batched: &Arc<BatchedCall>,
    attempt: u32,
    interrupt: CancellationToken,
) -> oneshot::Receiver<Answer> {
    let (run, batcher, (answer, answered)) = (&pass.run, &pass.worker.batcher, oneshot::channel());
    let context_matters = batched.takes_context || !run.environment.hooks.is_empty() || spec.isolation.is_none();
    let context = run.context.get().filter(|_| context_matters).cloned();
    let key = QueueKey { step: batched.step, lease: pass.lease.id, timeout: spec.timeout, context };
    let facts = ExecutionFacts {
        attempt,
        began: Instant::now(),
        timing: request.timing,
        is_tx: spec.isolation.is_some(),
        is_batched: true,
        blocked: None,
    };
    let mut call = Call {
        run: run.clone(),
        request: request.clone(),
        batched: batched.clone(),
        facts,
        number: None,
        is_cut_short: false,
        reusable: pass.reusable.lock().take().filter(|_| spec.isolation.is_some()),
        interrupt,
        answer,
    };
    match batcher.queues.lock().entry(key) {
        Entry::Occupied(mut calls) => {
            call.reusable.take_if(|_| !calls.get().is_empty());
            calls.get_mut().push_back(call);
        }
        Entry::Vacant(vacant) => {
            let queue = Queue {
                batcher: batcher.clone(),
                key: vacant.key().clone(),
                turns: batcher.turns.lock().entry(batched.step).or_default().clone(),
                spec: spec.clone(),
                environment: run.environment.clone(),
                lease: pass.lease.clone(),
                may_begin: pass.may_begin.clone(),
                tx_permits: pass.worker.tx_permits.clone(),
            };
            vacant.insert([call].into());
            tokio::spawn(Arc::new(queue).empty());
        }
    }
    answered
}

impl Queue {
    async fn empty(self: Arc<Self>) {
        let most = self.spec.batch.unwrap_or(1).max(1);
        loop {
            yield_while_growing(|| self.len(), most).await;
            let Some(mut calls) = self.take(most) else { return };
            let (turn, next_turn) = self.turns.begin();
            if calls.len() > 1 {
                calls[0].reusable = None;
                self.clone().spawn(calls, turn);
            } else if let Some(call) = calls.pop() {
                call.answer(Verdict::Alone(Some(turn)), None);
            }
            if self.spec.isolation.is_some() || self.len() < most {
                next_turn.await;
            }
        }
    }

    fn len(&self) -> usize {
        self.batcher.queues.lock().get(&self.key).map_or(0, VecDeque::len)
    }

    /// Takes the next batch, or removes the queue if it is empty.
    fn take(&self, most: usize) -> Option<Vec<Call>> {
        let mut queues = self.batcher.queues.lock();
        let calls = queues.get_mut(&self.key)?;
        if calls.is_empty() {
            queues.remove(&self.key);
            return None;
        }
        Some(calls.drain(..most.min(calls.len())).collect())
    }

    fn spawn(self: Arc<Self>, calls: Vec<Call>, turn: Turn) {
        let (span, lost) = (trace::batch_span(self.spec.name, calls.len()), self.lease.lost.clone());
        let work = self.environment.encoding.keys.clone().apply_to(async move {
            match self.spec.isolation {
                Some(isolation) => self.commit_all(tx::independent(calls), isolation, turn.lock_wait, Some(turn)).await,
                None => self.run_all(calls, turn).await,
            }
        });
        tokio::spawn(lost.run_until_cancelled_owned(work).instrument(span));
    }

    /// Answers the calls that must not begin. Returns the others, unless too few are left for a batch.
    fn ready_to_begin(&self, mut calls: Vec<Call>) -> Option<Vec<Call>> {
        let may_begin = (self.may_begin)();
        let is_halted = |call: &mut Call| !may_begin || call.is_dropped() || call.run.replay.stall_reason().is_some();
        calls.extract_if(.., is_halted).for_each(|call| call.answer(Verdict::Again, None));
        if calls.len() > 1 {
            return Some(calls);
        }
        calls.into_iter().for_each(|call| call.answer(Verdict::Alone(None), None));
        None
    }
}

/// Never returns if the test kit crashes the worker at this moment of one of the calls.
async fn unless_crashed(calls: &[Call], moment: Moment) {
    if calls.iter().any(|call| call.run.crashes_at(&call.request.key, moment)) {
        std::future::pending().await
    }
}

async fn until(condition: impl Fn() -> bool) {
    loop {
        sleep(WATCH_INTERVAL).await;
        if condition() {
            return;
        }
    }
}
