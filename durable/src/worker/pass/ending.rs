//! Sharing one commit between a run's last checkpoint and its result.
//!
//! Only the workflow can tell that a step was its last. So it is given that step's result before the checkpoint is written, and the
//! pass begins nothing until it has been. If the workflow's own code crashes the process meanwhile, the step runs again. To keep that
//! rare, this is done only in a run's first pass, while writes share their batches, and at the step with which the last such pass ended.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::oneshot;

use super::{Activity, End, Pass};
use crate::model::Release;
use crate::replay::{Outcome, Request};

/// Where a pass stands with a result that the workflow has been given early.
#[derive(Default)]
pub(in crate::worker) enum Early {
    /// Every outcome that the workflow has seen is committed.
    #[default]
    None,
    /// The supervisor is waiting to hear what the workflow returns, if it returns.
    Delivering(oneshot::Sender<Option<Arc<str>>>),
    /// The checkpoint is being written, or the engine has given up on that.
    Writing,
    /// The run has completed with this output, in the checkpoint's commit.
    Finished(Arc<str>),
    /// The step has turned out to have a checkpoint already, which may hold another value. Only a replay can go on from that.
    Outdated,
}

impl Pass<'_> {
    /// Whether the result of this plain step may be given to the workflow early.
    pub fn expects_end_after(&self, request: &Request) -> bool {
        self.is_first
            && self.workflow.usual_operations.load(Relaxed) == request.op + 1
            && self.worker.store.is_under_load()
            && self.run.environment.controls.is_none()
            && self.activity.lock().working == 1
            && self.run.replay.is_only_operation(request.op)
    }

    /// Gives the workflow an outcome that is not written yet. Returns the run's output, if that is then all that is left to write.
    /// The caller must [`settle_early`](Self::settle_early) once it has written the outcome.
    pub async fn deliver_early(&self, request: &Request, outcome: Outcome) -> Option<Arc<str>> {
        let (tell, output) = oneshot::channel();
        self.settle_early(Early::Delivering(tell));
        self.run.replay.resolve(request, outcome);
        output.await.ok().flatten()
    }

    pub fn settle_early(&self, early: Early) {
        self.activity.lock().early = early;
    }

    /// Whether the workflow has seen an outcome that may not be committed, so that nothing may begin.
    pub(super) fn is_ahead(&self) -> bool {
        !matches!(self.activity.lock().early, Early::None)
    }

    /// Ends an early delivery, and returns whether there was one. `returned` is what the workflow has returned, if it has.
    pub(super) fn end_early_delivery(&self, returned: Option<&Release>) -> bool {
        let mut activity = self.activity.lock();
        if !matches!(activity.early, Early::Delivering(_)) {
            return false;
        }
        let Early::Delivering(tell) = std::mem::replace(&mut activity.early, Early::Writing) else { return false };
        drop(activity);
        let _ = tell.send(match returned {
            Some(Release::Completed(output)) if self.run.replay.admit_end_at_once() => {
                self.pass_slot_on();
                Some(output.clone())
            }
            _ => None,
        });
        true
    }

    /// Whether the run may have lost its token by finishing, which only the write's own result can tell.
    pub(super) fn may_be_finishing(&self) -> bool {
        matches!(*self.activity.lock(), Activity { early: Early::Writing, working: 1.., .. })
    }

    pub(super) fn early_end(&self) -> Option<End> {
        match &self.activity.lock().early {
            Early::Finished(output) => Some(End::Finished(output.clone())),
            Early::Outdated => Some(End::Release(Release::Queued)),
            _ => None,
        }
    }

    /// A workflow that has returned needs no slot, so under load the next run is claimed while this one's result is being committed.
    fn pass_slot_on(&self) {
        if self.worker.store.is_under_load() {
            self.residency.finish_without_slot(self.worker);
        }
    }

    /// Passes the slot on if the run has completed. If it did so in this one pass, remembers how many operations it took.
    pub(super) fn note_end(&self, end: &End) {
        if matches!(end, End::Release(Release::Completed(_))) {
            self.pass_slot_on();
        }
        if self.is_first && matches!(end, End::Finished(_) | End::Release(Release::Completed(_))) {
            self.workflow.usual_operations.store(self.run.replay.ops_made(), Relaxed);
        }
    }
}
