//! Watching one execution of a step's body, which runs inside the workflow's future.

use std::future::{pending, poll_fn};
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::half_open::CHECK_INTERVAL;
use super::{Done, Supervisor};
use crate::model::StepSpec;
use crate::store::{Fault, FaultKind};
use crate::workflow::{AttemptFailure, Blocked, Grant, Phase, Report, TxGrant};
use crate::{Failure, FailureKind};

/// A step counts as not polled when its workflow has ignored this many probes in a row. A probe wakes the step, and
/// checks whether the workflow has polled it since the previous one.
const UNANSWERED_PROBES: u32 = 3;
const PROBE_INTERVAL: Duration = Duration::from_millis(40);
/// The time between probes of a plain step whose body has begun.
const PAUSE_PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// For each time this many operations that a run has open, its probes are further apart by their interval. So a wide
/// fan-out spends no more of its time on probes than a narrow one.
const OPERATIONS_PER_INTERVAL: usize = 250;

impl Supervisor<'_> {
    /// Grants one execution of the body, and waits for its report. Returns `None` if the workflow drops the step
    /// instead.
    pub(super) async fn execute(&mut self, spec: &StepSpec, tx: Option<TxGrant>) -> Option<Report> {
        let (run, op) = (&self.pass.run, self.request.op);
        let watched = tx.as_ref().map(|tx| (tx.progress.clone(), tx.repeats));
        let tag = watched.as_ref().map(|(progress, _)| progress.tag);
        let ((reply, report), (phase, phases)) = (oneshot::channel(), watch::channel(Phase::Granted));
        let (blocked, writes) = spec.timeout.or(spec.heartbeat).map(|_| watch::channel(Blocked::default())).unzip();
        let (attempt, timing, may_begin) = (self.attempt, self.request.timing, self.pass.may_begin.clone());
        self.began = Instant::now();
        let under_way = self.pass.begin_execution(&self.request, attempt);
        run.replay.grant(op, Some(Grant { attempt, timing, tx, blocked, reply, phase, may_begin }));
        let (report, is_withdrawn) = tokio::select! {
            biased;
            report = report => (report.ok(), false),
            report = self.time_out(spec.timeout.zip(writes.clone()), phases.clone(), tag) => (Some(report), true),
            report = until_silent(spec.heartbeat.zip(writes), phases.clone()) => (Some(report), true),
            () = until_interrupted(&under_way.interrupt, &phases) => (Some(interruption()), true),
            () = self.until_not_polled(&phases, tag.is_some()) => (Some(Report::NotPolled), true),
            report = self.until_half_open(&phases, watched) => (Some(report), true),
        };
        if is_withdrawn {
            run.replay.grant(op, None);
        }
        self.was_interrupted = is_withdrawn && under_way.interrupt.is_cancelled();
        self.has_run_body = *phases.borrow() >= Phase::Body;
        report.inspect(|report| self.measure(spec, report))
    }

    pub(super) fn measure(&self, spec: &StepSpec, report: &Report) {
        crate::telemetry::meters::attempt_ended(
            self.pass.run.workflow,
            spec.name,
            report.outcome(),
            self.began.into_std(),
        );
    }

    /// Waits until the workflow polls the step again, and the run has a slot.
    pub(super) async fn until_polled(&mut self) -> Result<(), Done> {
        self.set_working(false);
        let idle = self.pass.idle(None);
        self.unless_dropped(poll_fn(|cx| self.pass.run.replay.poll_until_polled(self.request.op, cx.waker()))).await?;
        drop(idle);
        self.unless_dropped(self.pass.take_slot()).await
    }

    /// Returns when the body has run out of time. Only the body is timed, not the wait to be polled or the engine's
    /// statements around it.
    async fn time_out(
        &self,
        limit: Option<(Duration, watch::Receiver<Blocked>)>,
        mut phases: watch::Receiver<Phase>,
        tag: Option<i64>,
    ) -> Report {
        let Some((timeout, mut writes)) = limit else { return pending().await };
        let _ = phases.wait_for(|phase| *phase >= Phase::Body).await;
        run_for(timeout, &mut writes).await;
        // A tx step may be slow only because the database is down, and an outage must not reach the workflow as the
        // step's failure.
        let database_answers = match tag {
            Some(tag) => {
                tokio::time::timeout(CHECK_INTERVAL, self.store().tx_state(tag, None)).await.is_ok_and(|s| s.is_ok())
            }
            None => true,
        };
        if *phases.borrow() != Phase::Body {
            return pending().await;
        }
        if !database_answers {
            return Report::Interrupted(Fault::new(
                FaultKind::Other,
                "it ran out of time while the database was not answering",
            ));
        }
        Report::Failed(AttemptFailure::retryable(Failure::timed_out(timeout)))
    }

    /// Returns when the workflow has stopped polling the step, so that the grant can be withdrawn. A grant that is not
    /// picked up keeps the run from being suspended. An open transaction that is not polled holds locks and a
    /// connection, which may be just what the workflow is waiting for.
    async fn until_not_polled(&self, phases: &watch::Receiver<Phase>, is_tx: bool) {
        let mut unanswered = 0;
        while unanswered < UNANSWERED_PROBES {
            self.until_next_probe(PROBE_INTERVAL).await;
            if !is_tx && *phases.borrow() != Phase::Granted {
                loop {
                    self.pause_while_not_polled().await;
                }
            }
            unanswered = if self.pass.run.replay.probe(self.request.op) { 0 } else { unanswered + 1 };
        }
    }

    /// A plain step's grant cannot be withdrawn once its body has begun. If the workflow stops polling it to wait for
    /// something else, such as a child, this marks the step as paused so that the run can give up its slot. Returns
    /// when the step is polled again and the run has a slot.
    async fn pause_while_not_polled(&self) {
        let (pass, op) = (self.pass, self.request.op);
        let mut unanswered = 0;
        while unanswered < UNANSWERED_PROBES {
            self.until_next_probe(PAUSE_PROBE_INTERVAL).await;
            unanswered = if !pass.run.replay.wait_summary().is_waiting || pass.run.replay.probe(op) {
                0
            } else {
                unanswered + 1
            };
        }
        let paused = pass.pause();
        poll_fn(|cx| pass.run.replay.poll_until_polled(op, cx.waker())).await;
        drop(paused);
        pass.take_slot().await;
    }

    async fn until_next_probe(&self, interval: Duration) {
        let factor = 1 + self.pass.run.replay.open_operations() / OPERATIONS_PER_INTERVAL;
        sleep(interval * u32::try_from(factor).unwrap_or(u32::MAX)).await;
    }
}

/// Returns when an operator has interrupted the body. A step that is committing is left to finish.
async fn until_interrupted(interrupt: &CancellationToken, phases: &watch::Receiver<Phase>) {
    interrupt.cancelled().await;
    let _ = phases.clone().wait_for(|phase| *phase >= Phase::Body).await;
    if *phases.borrow() != Phase::Body {
        pending().await
    }
}

pub(super) fn interruption() -> Report {
    let failure = Failure::new(FailureKind::Interrupted, "an operator interrupted the attempt");
    Report::Failed(AttemptFailure::retryable(failure))
}

/// Returns when this much time has passed in which the step was not blocked, with the writes as they then stand.
async fn run_for(time: Duration, writes: &mut watch::Receiver<Blocked>) -> Blocked {
    let (began, blocked_before) = (Instant::now(), writes.borrow().total);
    let mut ends = began + time;
    loop {
        sleep_until(ends).await;
        // A step may always have some write under way, so this waits for the next change and not for there to be none.
        if writes.borrow_and_update().writes > 0 && writes.changed().await.is_err() {
            return pending().await;
        }
        let blocked = *writes.borrow();
        ends = began + time + (blocked.total - blocked_before);
        if ends <= Instant::now() {
            return blocked;
        }
    }
}

/// Returns when the body has gone this long without a heartbeat.
async fn until_silent(
    limit: Option<(Duration, watch::Receiver<Blocked>)>,
    mut phases: watch::Receiver<Phase>,
) -> Report {
    let Some((longest, mut writes)) = limit else { return pending().await };
    let _ = phases.wait_for(|phase| *phase >= Phase::Body).await;
    let mut beats = writes.clone();
    loop {
        let so_far = beats.borrow().heartbeats;
        tokio::select! {
            biased;
            Ok(_) = beats.wait_for(|blocked| blocked.heartbeats > so_far) => {}
            blocked = run_for(longest, &mut writes) => if blocked.heartbeats == so_far { break },
        }
    }
    if *phases.borrow() != Phase::Body {
        return pending().await;
    }
    let failure = Failure::new(FailureKind::Timeout, &format!("the step sent no heartbeat for {longest:?}"));
    Report::Failed(AttemptFailure::retryable(failure))
}
