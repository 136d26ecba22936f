//! Recording why a step is to run again, and when: an attempt has failed, or a look has found nothing.

use std::fmt;
use std::time::Duration;

use super::{Done, Supervisor};
use crate::Failure;
use crate::model::{Stall, StepSpec};
use crate::store::Write;

impl Supervisor<'_> {
    /// Records a failed attempt, and returns how long to wait before the next.
    pub(super) async fn record_failed_attempt(&mut self, spec: &StepSpec, failure: &Failure) -> Result<Duration, Done> {
        let wait = failure.requested_wait().unwrap_or_else(|| spec.backoff_after(self.counted_attempt()));
        let (key, attempt) = (&*self.request.key, self.attempt);
        tracing::info!(key, attempt, ?wait, failure = ?failure.message(), "a step failed, and will be retried");
        let write = Write::FailedAttempt { step: self.step_write(), error: failure.to_json(), retry_in: wait };
        self.record_backoff("a failed attempt", write).await?;
        self.attempt = self.attempt.saturating_add(1);
        Ok(wait)
    }

    /// Records a look that has found nothing, and returns how long to wait before the next. The look has answered, so the
    /// attempts that failed before it no longer count against the step's retries.
    pub(super) async fn record_empty_look(&mut self, spec: &StepSpec) -> Result<Duration, Done> {
        let (key, looks) = (&*self.request.key, self.request.retrying.empty_looks + 1);
        let wait = spec.interval_after(looks).ok_or_else(|| {
            self.stall(Stall::mismatch(&format!(
                "the test makes step {key:?} find nothing, and that step has no `poll`"
            )))
        })?;
        tracing::debug!(key, looks, ?wait, "a step found nothing, and will look again");
        self.record_backoff("a look", Write::empty_look(self.step_write(), looks, wait)).await?;
        self.request.retrying.empty_looks = looks;
        self.request.retrying.forgiven_attempts = self.attempt - 1;
        Ok(wait)
    }

    async fn record_backoff(&mut self, what: &str, write: Write) -> Result<(), Done> {
        let (pass, key) = (self.pass, &self.request.key);
        let doing = fmt::from_fn(|f| write!(f, "record {what} at {key:?}"));
        self.store().record(&pass.run.fence, doing, write).await.map_err(|gave_up| pass.give_up(gave_up))?;
        pass.run.replay.note_failed_attempt();
        self.request.may_have_begun = false;
        self.has_token = false;
        self.set_working(false);
        Ok(())
    }

    /// The attempt's number as it counts against `retries`.
    pub(super) fn counted_attempt(&self) -> u32 {
        self.attempt.saturating_sub(self.request.retrying.forgiven_attempts)
    }
}
