//! Steps that must not run twice. `store/unrecorded.rs` says how their beginning is stored.

use super::{Done, Supervisor};
use crate::model::StepSpec;
use crate::store::Beginning;
use crate::workflow::Report;

impl Supervisor<'_> {
    /// Like [`execute`](Self::execute), once the database has the step's beginning. If the body does not run after all, as when the
    /// worker shuts down just then, the beginning is taken back.
    pub(super) async fn execute_at_most_once(&mut self, spec: &StepSpec) -> Result<Option<Report>, Done> {
        let (pass, store, step, fingerprint) = (self.pass, self.store(), self.step_write(), self.request.fingerprint);
        let beginning = *self.beginning.insert(Beginning::new());
        match pass.retry("record that a step begins", || store.note_beginning(&step, fingerprint, beginning)).await {
            Ok(true) => {}
            Ok(false) => return Err(pass.mark_lost()),
            Err(Done) => {
                // One of the tries may have committed.
                self.tidy_beginning().await;
                return Err(Done);
            }
        }
        let report = self.execute(spec, None).await;
        if !self.has_run_body {
            self.take_back_beginning().await?;
        }
        Ok(report)
    }

    /// Lets an at-most-once step run again.
    pub(super) async fn take_back_beginning(&mut self) -> Result<(), Done> {
        let Some(beginning) = self.beginning.take() else { return Ok(()) };
        let (store, fence, key) = (self.store(), &self.pass.run.fence, &self.request.key);
        Box::pin(self.pass.retry("take back a step's beginning", || store.forget_beginning(fence, key, beginning)))
            .await
    }

    /// Tries once to delete a beginning that is no longer needed. Beside a checkpoint it does no harm, and is deleted with its run.
    pub(super) async fn tidy_beginning(&self) {
        if let Some(beginning) = self.beginning {
            let _ = Box::pin(self.store().forget_beginning(&self.pass.run.fence, &self.request.key, beginning)).await;
        }
    }
}
