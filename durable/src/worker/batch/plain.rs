//! A batch of plain steps. Its effect may have happened whatever it returns, so it is never divided.

use std::future::pending;

use tokio::sync::watch;
use tokio::time::sleep;

use super::{Call, Queue, Turn, Verdict, unless_crashed, until};
use crate::workflow::controls::Moment;
use crate::workflow::{AttemptFailure, Phase, Report, run_batch};
use crate::{Attempt, Failure};

impl Queue {
    pub(super) async fn run_all(&self, calls: Vec<Call>, turn: Turn) {
        let Some(calls) = self.ready_to_begin(calls) else { return };
        let (attempts, batched): (Vec<_>, Vec<_>) = calls.iter().map(|call| (call.attempt(), &*call.batched)).unzip();
        let phase = watch::Sender::new(Phase::Body);
        unless_crashed(&calls, Moment::BeforeEffect).await;
        let ended = tokio::select! {
            biased;
            ended = run_batch(&self.environment, &batched, &attempts, None, &phase) => Some(ended),
            failure = self.time_out(&phase) => Some(Err(AttemptFailure::retryable(failure))),
            () = until(|| calls.iter().all(Call::is_dropped) || calls.iter().any(|call| call.interrupt.is_cancelled())) => None,
        };
        drop(turn);
        // The body cannot go on without one of its calls. So to interrupt one is to make them all again, as a crash would.
        let Some(ended) = ended else {
            return calls.into_iter().for_each(|call| Call { is_cut_short: true, ..call }.answer(Verdict::Again, None));
        };
        unless_crashed(&calls, Moment::AfterEffect).await;
        match ended {
            Ok(reports) => calls.into_iter().zip(reports).for_each(|(call, it)| call.answer(Verdict::Ended(it), None)),
            Err(failed) => calls.into_iter().zip(&attempts).for_each(|(call, attempt)| fail(call, attempt, &failed)),
        }
    }

    async fn time_out(&self, phase: &watch::Sender<Phase>) -> Failure {
        let Some(timeout) = self.spec.timeout else { return pending().await };
        sleep(timeout).await;
        if *phase.borrow() != Phase::Body {
            return pending().await;
        }
        Failure::timed_out(timeout)
    }
}

/// Gives a call its batch's failure. A stall or a cancellation is one run's alone, so a call that it may not be meant for is made again.
fn fail(mut call: Call, attempt: &Attempt, failed: &AttemptFailure) {
    let verdict = match &failed.failure {
        failure if failure.stall().is_some() => Verdict::Alone(None),
        failure if failure.is_cancelled() && !attempt.is_cancelled() => Verdict::Again,
        _ => Verdict::Ended(Report::Failed(failed.clone())),
    };
    call.is_cut_short = !matches!(verdict, Verdict::Ended(_));
    call.answer(verdict, None);
}
