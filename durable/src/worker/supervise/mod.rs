//! Supervisors. Each takes one operation from its first attempt to its checkpoint, from outside the workflow's future.

mod at_most_once;
mod backoff;
mod batched;
mod checkpoint;
mod execution;
mod half_open;
mod rate_limit;
mod records;
mod tag;
mod tx;

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use super::pass::{Done, Pass};
use crate::FailureKind;
use crate::model::text::storable;
use crate::model::{Content, Retrying, Spec, Stall, StepSpec, Timing};
use crate::replay::{Request, StandIn, Task, Wait};
use crate::store::{Beginning, StepWrite, Store};
use crate::workflow::controls::Substitute;
use crate::workflow::{AttemptFailure, Report};

/// The worker's task for one operation. It decides when the body executes, retries it, and records the outcome.
struct Supervisor<'p> {
    pass: &'p Pass<'p>,
    request: Request,
    attempt: u32,
    began: Instant,
    /// Whether this operation is counted in the pass's `Activity::working`.
    working: bool,
    /// Whether the attempt or look that is under way has taken its rate limit's token.
    has_token: bool,
    /// Changes if the run has been woken since the step last asked for a token.
    woken: Option<watch::Receiver<()>>,
    /// Whether the latest execution got as far as the step's body.
    has_run_body: bool,
    /// Whether an operator has interrupted the latest attempt.
    was_interrupted: bool,
    /// What says in the database that the attempt at an at-most-once step has begun.
    beginning: Option<Beginning>,
}

/// How an attempt ended, if that is still to be recorded.
enum Attempted {
    Recordable(Content),
    Failed(AttemptFailure),
    /// The step polls, and this look has found nothing.
    NotYet,
    /// The attempt did not begin, and should ask the rate limit for a token again after this long.
    Throttled(Duration),
}

pub(super) fn supervise<'p>(pass: &'p Pass<'p>, request: Request) -> BoxFuture<'p, ()> {
    let attempt = request.retrying.failed_attempts.saturating_add(1);
    pass.activity.lock().engine_tasks += usize::from(!matches!(request.task, Task::Step(..)));
    let (began, (working, has_token, woken, has_run_body, was_interrupted, beginning)) =
        (Instant::now(), Default::default());
    let mut supervisor = Supervisor {
        pass,
        request,
        attempt,
        began,
        working,
        has_token,
        woken,
        has_run_body,
        was_interrupted,
        beginning,
    };
    Box::pin(async move {
        let _: Result<(), Done> = supervisor.run().await;
    })
}

impl<'p> Supervisor<'p> {
    async fn run(&mut self) -> Result<(), Done> {
        if let Some(supplied) = self.request.supplied.take() {
            self.begin_work().await?;
            return Err(self.adopt(&supplied, self.pass.run.replay.assign_number(self.request.op)).await);
        }
        match self.request.task.clone() {
            Task::Step(spec, _, _, stand_in) => {
                self.record_if_saved().await?;
                if let (StandIn::Known(default), Timing::Skipped) = (stand_in, self.request.timing) {
                    return self.skip(default).await;
                }
                if let Some(problem) = spec.problem() {
                    let key = &self.request.key;
                    return Err(self.stall(Stall::mismatch(&format!(
                        "step {key:?} cannot run: {problem}. Correct that, then resume"
                    ))));
                }
                self.load_cursor().await?;
                self.run_step(&spec).await
            }
            task => self.run_engine_task(task).await,
        }
    }

    /// Records a late step's default as its result, without running it.
    async fn skip(&mut self, default: fn() -> Result<String, String>) -> Result<(), Done> {
        let json = default().map_err(|why| {
            let key = &self.request.key;
            self.stall(Stall::mismatch(&format!(
                "step {key:?} is skipped, and its default cannot be stored: {why}. Change that default"
            )))
        })?;
        self.begin_work().await?;
        self.record(Content::Output(json.into()), None).await
    }

    /// Reads the cursor that an earlier pass's heartbeat has left, if there is one.
    async fn load_cursor(&self) -> Result<(), Done> {
        let (store, run, key) = (self.store(), &self.pass.run, &self.request.key);
        if self.request.retrying.has_heartbeat {
            let read = Box::pin(self.pass.retry("read a step's last heartbeat", || store.read_cursor(&run.fence, key)));
            let cursor = self.unless_dropped(read).await??;
            run.cursors.lock().extend(cursor.map(|cursor| (key.clone(), cursor.into())));
        }
        Ok(())
    }

    async fn run_step(&mut self, spec: &Spec) -> Result<(), Done> {
        let mut backoff = Some(self.request.retrying.retry_in).filter(|wait| !wait.is_zero());
        loop {
            if let Some(wait) = backoff.take() {
                self.back_off(wait, self.request_so_far(), pending::<()>()).await?;
                self.adopt_if_supplied().await?;
            }
            self.unless_dropped(self.pass.take_slot()).await?;
            let cancellation = self.pass.run.replay.cancellation();
            let substitute = self.pass.run.environment.controls.as_ref().and_then(|it| it.substitute(spec.name));
            let attempted = match substitute {
                None if spec.batch.is_some() => Box::pin(self.attempt_batched(spec)).await?,
                None => self.attempt_alone(spec).await?,
                Some(result) => {
                    self.begin_work().await?;
                    self.interpret_substitute(spec, result)
                }
            };
            // An interruption takes the place of a worker's restart, so it never uses up a step's last attempt.
            let has_attempts_left = std::mem::take(&mut self.was_interrupted) || self.counted_attempt() <= spec.retries;
            match attempted {
                // The step has stopped because it saw the cancellation. The pass records the cancellation as the step's
                // failure, so that the workflow does not receive it a second time.
                Attempted::Failed(AttemptFailure { failure, .. })
                    if failure.kind() == FailureKind::Cancelled
                        && !self.request.shielded
                        && cancellation.is_cancelled() =>
                {
                    self.pass.run.replay.wait_for_cancellation(self.request_so_far());
                    return Err(Done);
                }
                Attempted::Failed(AttemptFailure { failure, may_retry: true })
                    if !failure.is_permanent()
                        && has_attempts_left
                        && (!spec.at_most_once || failure.kind() == FailureKind::Error) =>
                {
                    self.take_back_beginning().await?;
                    backoff = Some(self.record_failed_attempt(spec, &failure).await?);
                }
                Attempted::Failed(AttemptFailure { failure, .. }) => {
                    let (id, key, attempt) = (&self.pass.run.fence.id, &*self.request.key, self.attempt);
                    tracing::warn!(?id, key, attempt, failure = ?format!("{failure:#}"), "a step failed, and will not be retried");
                    return self.record(Content::Error(failure.to_json().into()), None).await;
                }
                Attempted::NotYet => backoff = Some(self.record_empty_look(spec).await?),
                Attempted::Throttled(wait) => self.wait_for_token(wait).await?,
                Attempted::Recordable(content) => return self.record(content, None).await,
            }
        }
    }

    /// Uses a value that was supplied for the step, if there is one. This is checked after each backoff, because a step
    /// that keeps failing or polling is the one that an operator is likely to supply a value for.
    async fn adopt_if_supplied(&mut self) -> Result<(), Done> {
        let (store, run, key) = (self.store(), &self.pass.run, &self.request.key);
        let read = self.pass.retry("read a checkpoint", || store.read_checkpoint(&run.fence, key));
        let Some(supplied) = self.unless_dropped(read).await?? else { return Ok(()) };
        self.begin_work().await?;
        Err(self.adopt(&supplied.content, run.replay.assign_number(self.request.op)).await)
    }

    /// Waits for this long, or until `or_until` is ready. A cancellation ends the wait, and is recorded as the step's
    /// failure.
    async fn back_off(&self, wait: Duration, request: Request, or_until: impl Future) -> Result<(), Done> {
        let (run, until) = (&self.pass.run, Instant::now() + wait);
        run.replay.wait(Wait::default(), request);
        if !wait.is_zero() {
            let _idle = self.pass.idle(Some(until));
            let _ = self.unless_dropped(timeout_at(until, or_until)).await?;
        }
        run.replay.stop_waiting(self.request.op).then_some(()).ok_or(Done)
    }

    /// Like [`back_off`](Self::back_off), between the transactions of one attempt. The run stays in memory, because their
    /// count is kept nowhere else.
    async fn pause(&self, wait: Duration) -> Result<(), Done> {
        self.pass.run.replay.wait(Wait::default(), self.request_so_far());
        self.unless_dropped(sleep(wait)).await?;
        self.pass.run.replay.stop_waiting(self.request.op).then_some(()).ok_or(Done)
    }

    /// The request, updated with the number of attempts that have failed.
    fn request_so_far(&self) -> Request {
        let retrying = Retrying { failed_attempts: self.attempt - 1, ..Retrying::default() };
        Request { retrying, ..self.request.clone() }
    }

    async fn attempt_alone(&mut self, spec: &StepSpec) -> Result<Attempted, Done> {
        match spec.isolation {
            Some(isolation) => self.attempt_tx(spec, isolation).await,
            None => self.attempt_plain(spec).await,
        }
    }

    async fn attempt_plain(&mut self, spec: &StepSpec) -> Result<Attempted, Done> {
        if let Some(wait) = self.take_rate_token().await? {
            return Ok(Attempted::Throttled(wait));
        }
        loop {
            self.begin_work().await?;
            let report = match spec.at_most_once {
                true => Box::pin(self.execute_at_most_once(spec)).await?,
                false => self.execute(spec, None).await,
            };
            let may_have_had_effect = self.has_run_body && matches!(report, Some(Report::Stall(_)));
            self.pass.activity.lock().cut_short |= report.is_none() || may_have_had_effect;
            match report.ok_or(Done)? {
                Report::NotPolled => self.until_polled().await?,
                report => return self.interpret_report(report),
            }
        }
    }

    fn interpret_report(&self, report: Report) -> Result<Attempted, Done> {
        match report {
            Report::Returned(json) => Ok(Attempted::Recordable(Content::Output(json))),
            Report::Unstorable(why) => Ok(Attempted::Recordable(refusal(&why))),
            Report::Failed(failed) => Ok(Attempted::Failed(failed)),
            Report::NotYet => Ok(Attempted::NotYet),
            Report::Stall(stall) => Err(self.stall(stall)),
            Report::Throttled(wait) => Ok(Attempted::Throttled(wait)),
            Report::Lost => Err(self.pass.mark_lost()),
            Report::Committed(_) | Report::Interrupted(_) | Report::NotPolled => Err(Done),
        }
    }

    fn interpret_substitute(&self, spec: &StepSpec, substitute: Substitute) -> Attempted {
        match substitute {
            // A test may give a step that polls the `None` that its body would return.
            Substitute::Value(json)
                if spec.poll.is_some() && &*json == "null" && (self.request.accepts)(&json).is_err() =>
            {
                Attempted::NotYet
            }
            Substitute::Value(json) => Attempted::Recordable(Content::Output(json)),
            Substitute::Failure(failure) => Attempted::Failed(AttemptFailure::retryable(failure)),
            Substitute::NotYet => Attempted::NotYet,
        }
    }

    /// Waits until an effect may begin, and marks the step as working. From then on the pass waits for this step before
    /// it releases the run.
    async fn begin_work(&mut self) -> Result<(), Done> {
        self.until_allowed().await?;
        self.set_working(true);
        Ok(())
    }

    async fn until_allowed(&self) -> Result<(), Done> {
        self.unless_dropped(self.pass.until_allowed()).await
    }

    fn set_working(&mut self, working: bool) {
        let mut activity = self.pass.activity.lock();
        activity.working = activity.working + usize::from(working) - usize::from(self.working);
        self.working = working;
    }

    async fn unless_dropped<T>(&self, work: impl Future<Output = T>) -> Result<T, Done> {
        self.request.dropped.run_until_cancelled(work).await.ok_or(Done)
    }

    fn store(&self) -> &'p Arc<Store> {
        &self.pass.worker.store
    }

    fn step_write(&self) -> StepWrite {
        let (fence, key) = (self.pass.run.fence.clone(), self.request.key.clone());
        StepWrite {
            fence,
            key,
            attempt: self.attempt,
            took: self.began.elapsed(),
            seen: self.request.seen,
            timing: self.request.timing,
        }
    }

    fn stall(&self, stall: Stall) -> Done {
        self.pass.run.replay.stall_as(stall);
        Done
    }
}

impl Drop for Supervisor<'_> {
    fn drop(&mut self) {
        self.set_working(false);
        self.pass.run.cursors.lock().remove(&self.request.key);
        self.pass.activity.lock().engine_tasks -= usize::from(!matches!(self.request.task, Task::Step(..)));
    }
}

/// The checkpoint for a plain step whose result cannot be stored. Its effect has happened, so the step is neither run
/// again nor failed.
fn refusal(why: &str) -> Content {
    let reason = format!("{why}. The step has run, and will not run again: `supply` a value for it, then resume");
    Content::Refusal(storable(&reason).into())
}
