//! One execution of a step's body, inside the workflow's future.

use std::future::{pending, poll_fn};
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use futures_util::FutureExt;
use tokio::sync::{oneshot, watch};
use tokio::task::coop::has_budget_remaining;

use super::controls::Moment;
use super::{ActiveRun, Attempt, Blocked, Step, TxGrant, hooks, supplies};
use crate::model::{Stall, Timing, current_workflow, text};
use crate::store::{Fault, StepWrite};
use crate::telemetry::trace;
use crate::{Failure, FailureKind, Refusal, RoundTrip};

/// A supervisor's permission for one execution of a step's body. The supervisor withdraws it by dropping the receiver
/// of `reply`.
pub(crate) struct Grant {
    pub attempt: u32,
    pub timing: Timing,
    pub tx: Option<TxGrant>,
    /// `None` unless the step has a time limit.
    pub blocked: Option<watch::Sender<Blocked>>,
    pub reply: oneshot::Sender<Report>,
    pub phase: watch::Sender<Phase>,
    /// Checked when the step picks up the grant, which can be long after it was given.
    pub may_begin: MayBegin,
}

/// What an [`Attempt`] and a checkpoint need to know of an execution. Most of it comes from the [`Grant`].
#[derive(Clone)]
pub(crate) struct ExecutionFacts {
    pub attempt: u32,
    pub began: Instant,
    pub timing: Timing,
    pub is_tx: bool,
    /// Whether it is part of a batch, which goes on for the other runs if this one is lost.
    pub is_batched: bool,
    pub blocked: Option<watch::Sender<Blocked>>,
}

impl ExecutionFacts {
    /// What a write for this execution, made now, says of its step.
    pub fn step_write(&self, run: &ActiveRun, key: &Arc<str>, seen: i64) -> StepWrite {
        let Self { attempt, began, timing, .. } = *self;
        StepWrite { fence: run.fence.clone(), key: key.clone(), attempt, took: began.elapsed(), seen, timing }
    }
}

/// Returns whether the worker may still begin an effect: its lease is good, and it is not shutting down.
pub(crate) type MayBegin = Arc<dyn Fn() -> bool + Send + Sync>;

/// How far an execution has got.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Phase {
    /// The body has not begun.
    Granted,
    /// The body is running.
    Body,
    /// The body has ended. A tx step still has to commit or roll back.
    Closing,
}

/// The failure of one attempt, and whether the step's `retry_if` allows another.
#[derive(Clone)]
pub struct AttemptFailure {
    pub(crate) failure: Failure,
    pub(crate) may_retry: bool,
}

impl AttemptFailure {
    pub(crate) fn retryable(failure: impl Into<Failure>) -> Self {
        Self { failure: failure.into(), may_retry: true }
    }
}

/// Why a body has given no value.
pub enum NoValue {
    /// It has returned an error.
    Failed(AttemptFailure),
    /// The step polls, and the body has returned `None`.
    NotYet,
}

/// How an execution ended, as reported to the supervisor.
pub(crate) enum Report {
    /// The body's value, as checked JSON, still to be recorded.
    Returned(Arc<str>),
    /// The body succeeded, and this is why its value cannot be recorded.
    Unstorable(String),
    Failed(AttemptFailure),
    /// The step polls, and this look has found nothing.
    NotYet,
    /// The transaction committed, with this value in its checkpoint.
    Committed(Arc<str>),
    /// A tx step's transaction was interrupted, perhaps while it was committing, and may succeed if it is repeated.
    Interrupted(Fault),
    /// The workflow has stopped polling the step, or polled it only when it could no longer begin. The execution has had no
    /// effect, unless its transaction committed.
    NotPolled,
    /// The execution did not begin, because the rate limit had no token. The step should ask again after this long.
    Throttled(std::time::Duration),
    /// The fence is stale.
    Lost,
    /// The run cannot go on, for this reason.
    Stall(Stall),
}

impl Report {
    pub(super) fn of_value(key: &str, encoded: Result<String, Refusal>) -> Self {
        match encoded {
            Ok(json) => Self::Returned(json.into()),
            Err(refusal) => Self::Unstorable(format!("the result of step {key:?} cannot be stored: {refusal}")),
        }
    }

    pub fn of_failure(failed: AttemptFailure) -> Self {
        failed.failure.stall().cloned().map_or(Self::Failed(failed), Self::Stall)
    }

    /// A one-word label for spans and metrics.
    pub fn outcome(&self) -> &'static str {
        match self {
            Self::Returned(_) | Self::Committed(_) => "ok",
            Self::Failed(AttemptFailure { failure, .. }) => match failure.kind() {
                FailureKind::Timeout => "timeout",
                FailureKind::Panic => "panic",
                _ => "error",
            },
            Self::NotYet => "not_yet",
            Self::Unstorable(_) | Self::Stall(_) => "stalled",
            Self::Interrupted(_) | Self::NotPolled | Self::Throttled(_) | Self::Lost => "interrupted",
        }
    }
}

/// One execution of a step's body. Dropping it sends its report to the supervisor.
pub struct Execution<'s, T> {
    /// Declared before `runner` so that it is dropped first. The connection is then free when the report arrives.
    pub(super) tx: Option<TxGrant>,
    pub(super) runner: BodyRunner<'s, T>,
}

/// Polls the body and holds the report. It is separate from the rest of an [`Execution`] so that it stays usable while
/// a transaction borrows the connection.
pub struct BodyRunner<'s, T> {
    pub(super) step: &'s Step<T>,
    pub(super) facts: ExecutionFacts,
    pub(super) report: Option<Report>,
    reply: Option<oneshot::Sender<Report>>,
    pub(super) phase: watch::Sender<Phase>,
    span: tracing::Span,
}

impl<'s, T> Execution<'s, T> {
    pub(super) fn new(step: &'s Step<T>, Grant { attempt, timing, tx, blocked, reply, phase, .. }: Grant) -> Self {
        let span = trace::step_span(&step.key, attempt);
        let facts =
            ExecutionFacts { attempt, began: Instant::now(), timing, is_tx: tx.is_some(), is_batched: false, blocked };
        Self { tx, runner: BodyRunner { step, facts, report: None, reply: Some(reply), phase, span } }
    }

    /// What runs a plain step's body.
    pub fn runner(&mut self) -> &mut BodyRunner<'s, T> {
        &mut self.runner
    }
}

/// The methods that give the values of a body's supplied parameters return `None` if there is none. The run then stalls.
impl<'s, T> BodyRunner<'s, T> {
    /// The value of an `#[attempt]` parameter.
    pub fn attempt(&self) -> Attempt {
        let Step { run, key, seen, shielded, .. } = self.step;
        Attempt::new(run, key, *seen, *shielded, self.facts.clone())
    }

    /// The value of a `#[state]` parameter.
    pub fn state<S: ?Sized + 'static>(&mut self) -> Option<&'s S> {
        self.or_stall(supplies::state(&self.step.run, &self.step.key))
    }

    /// The value of a `#[context]` parameter that is an `Option`.
    pub fn optional_context<C: RoundTrip>(&mut self) -> Option<Option<C>> {
        self.or_stall(supplies::optional_context(&self.step.run))
    }

    /// The value of any other `#[context]` parameter.
    pub fn context<C: RoundTrip>(&mut self) -> Option<C> {
        self.or_stall(supplies::context(&self.step.run, &self.step.key))
    }

    fn or_stall<V>(&mut self, found: Result<V, Stall>) -> Option<V> {
        found.map_err(|stall| self.report = Some(Report::Stall(stall))).ok()
    }

    /// Runs a body, checks that its value can be stored, and sets the report. It does nothing if there is a report already.
    pub async fn run(&mut self, body: impl Future<Output = Result<T, NoValue>>) {
        let Step { run, key, codec, lacks_key, .. } = self.step;
        if *lacks_key {
            self.report = Some(Report::Stall(Stall::mismatch(&format!(
                "step {key:?} gives a secret, and the engine has no key. Pass one to `secret_key` on the builder, then resume"
            ))));
        }
        if self.report.is_some() {
            return;
        }
        if run.crashes_at(key, Moment::BeforeEffect) {
            return pending().await;
        }
        self.phase.send_replace(Phase::Body);
        let body = catching_panics(body);
        let body = match &run.environment.hooks[..] {
            [] => body.left_future(),
            hooks => {
                Box::pin(async { hooks::around_step(hooks, &self.attempt(), &self.phase, body).await }).right_future()
            }
        };
        let Some(result) = self.poll_as_step(body).await else { return };
        if run.environment.hooks.is_empty() {
            self.phase.send_replace(Phase::Closing);
        }
        if run.crashes_at(key, Moment::AfterEffect) {
            return pending().await;
        }
        self.report = Some(match result {
            Ok(value) => Report::of_value(key, (codec.encode)(&value, run.environment.encoding.size_limit)),
            Err(NoValue::Failed(failed)) => Report::of_failure(failed),
            Err(NoValue::NotYet) => Report::NotYet,
        });
    }

    /// Polls `work` as part of the step: in its span, never during a delivery, and unable to call other steps. Returns
    /// `None` if the supervisor withdraws the grant first.
    pub(super) async fn poll_as_step<F: Future>(&self, work: F) -> Option<F::Output> {
        let mut work = pin!(work);
        poll_fn(|cx| {
            if self.reply.as_ref().is_none_or(oneshot::Sender::is_closed) {
                Poll::Ready(None)
            } else if self.step.run.replay.may_run(self.step.op, cx.waker(), has_budget_remaining()) {
                self.span.in_scope(|| current_workflow::enter(None, || work.as_mut().poll(cx))).map(Some)
            } else {
                Poll::Pending
            }
        })
        .await
    }
}

pub(super) async fn catching_panics<T>(body: impl Future<Output = Result<T, NoValue>>) -> Result<T, NoValue> {
    AssertUnwindSafe(body).catch_unwind().await.unwrap_or_else(|panic| {
        let message = format!("the step panicked: {}", text::of_panic(&*panic));
        Err(NoValue::Failed(AttemptFailure::retryable(Failure::new(FailureKind::Panic, &message))))
    })
}

impl<T> Drop for BodyRunner<'_, T> {
    fn drop(&mut self) {
        trace::note_outcome(&self.span, self.report.as_ref().map_or("abandoned", Report::outcome));
        if let (Some(reply), Some(report)) = (self.reply.take(), self.report.take()) {
            let _ = reply.send(report);
        }
    }
}
