//! Recording an operation's outcome, or adopting one that exists, and passing it to the replay.

use std::fmt;
use std::sync::Arc;

use super::{Done, Supervisor};
use crate::FailureKind;
use crate::model::{Content, NewChild, Release, Stall};
use crate::replay::{Outcome, Request, Task};
use crate::store::{GaveUp, Unrecorded, Write, WriteResult};
use crate::worker::pass::Early;
use crate::workflow::undecodable;

impl Supervisor<'_> {
    /// Writes the operation's checkpoint and passes the outcome to the replay.
    pub(super) async fn record(&self, content: Content, child: Option<Arc<NewChild>>) -> Result<(), Done> {
        self.record_outcome(Unrecorded::new(&self.request.key, content), child).await
    }

    /// Records the outcome that an earlier pass has saved for this step. Returns `Ok` only if there is none.
    pub(super) async fn record_if_saved(&mut self) -> Result<(), Done> {
        let (store, pass, key) = (self.store(), self.pass, self.request.key.clone());
        if !self.request.is_unrecorded {
            return Ok(());
        }
        self.begin_work().await?;
        let read = Box::pin(pass.retry("read a step's saved outcome", || store.read_unrecorded(&pass.run.fence, &key)));
        let Some(outcome) = read.await? else {
            self.set_working(false);
            return Ok(());
        };
        if let Some(Err(why)) = outcome.content.output().map(self.request.accepts) {
            return Err(self.stall(undecodable(&key, &why)));
        }
        if outcome.content.failure_kind() == Some(FailureKind::Interrupted) {
            tracing::warn!(id = ?pass.run.fence.id, key = &*key, "a step was interrupted, and will not run again");
        }
        Box::pin(self.record_outcome(outcome, None)).await.and(Err(Done))
    }

    async fn record_outcome(&self, outcome: Unrecorded<'_>, child: Option<Arc<NewChild>>) -> Result<(), Done> {
        let (run, request) = (&self.pass.run, &self.request);
        let number = run.replay.assign_number(request.op);
        let write = Arc::new(Write::Checkpoint {
            step: self.step_write(),
            number: outcome.content.refusal().is_none().then_some(number),
            content: outcome.content.clone(),
            fingerprint: request.fingerprint,
            message: None,
            child,
        });
        let is_early = self.may_deliver_early(&outcome.content);
        if is_early && Box::pin(self.record_as_last(&write, number, &outcome.content)).await {
            return Ok(());
        }
        // The engine's own operations are safe to repeat, so their outcomes need not be saved.
        let to_save = Some(&outcome).filter(|_| matches!(request.task, Task::Step(..)));
        let doing = fmt::from_fn(|f| write!(f, "record the outcome of {:?}", request.key));
        match self.store().record_or_save(&run.fence, doing, write, to_save).await {
            Ok(is_duplicate) if is_early => {
                self.pass.settle_early(if is_duplicate { Early::Outdated } else { Early::None });
                return Ok(());
            }
            Ok(true) => return self.adopt_if_recorded(number).await,
            Ok(false) => self.tidy_beginning().await,
            Err(GaveUp::Stalled { stall, .. }) if request.task.can_be_cut_short() => {
                self.pass.activity.lock().cut_short = true;
                let afterwards = match to_save.map(Unrecorded::is_saved) {
                    Some(true) => {
                        ". The step has had its effect, and will not run again: its outcome has been saved, and is used unless you `supply` a value"
                    }
                    Some(false) => {
                        ". The step has had its effect, and will run again unless you `supply` a value for it"
                    }
                    None => "",
                };
                return Err(self.stall(Stall::for_operator(&format!("{}{afterwards}", stall.reason))));
            }
            Err(gave_up) => return Err(self.pass.give_up(gave_up)),
        }
        match outcome.content {
            Content::Refusal(reason) => run.replay.stall(&reason),
            content => run.resolve(request, Outcome { number, content, message: None }),
        }
        Ok(())
    }

    fn may_deliver_early(&self, content: &Content) -> bool {
        matches!((&self.request.task, content), (Task::Step(spec, ..), Content::Output(_)) if !spec.at_most_once)
            && self.pass.expects_end_after(&self.request)
    }

    /// Delivers the outcome early and, if the workflow then returns, tries once to commit its result with the checkpoint. Returns
    /// whether the checkpoint is known to be written.
    async fn record_as_last(&self, checkpoint: &Arc<Write>, number: i64, content: &Content) -> bool {
        let outcome = Outcome { number, content: content.clone(), message: None };
        let Some(output) = self.pass.deliver_early(&self.request, outcome).await else { return false };
        let finish = Write::Release { fence: self.pass.run.fence.clone(), release: Release::Completed(output.clone()) };
        match self
            .store()
            .write(&Arc::new(Write::Last { checkpoint: checkpoint.clone(), finish: Box::new(finish) }))
            .await
        {
            Ok(WriteResult::Finished) => self.pass.settle_early(Early::Finished(output)),
            Ok(WriteResult::Written) => self.pass.settle_early(Early::None),
            _ => return false,
        }
        true
    }

    /// Reads the step's checkpoint, after a write under `number` that may not have committed or that found the key
    /// taken. If there is one, it becomes the outcome. Returns `Ok` only if there is none.
    pub(super) async fn adopt_if_recorded(&self, number: i64) -> Result<(), Done> {
        let (store, run) = (self.store(), &self.pass.run);
        match self.pass.retry("read a checkpoint", || store.read_checkpoint(&run.fence, &self.request.key)).await? {
            Some(checkpoint) => Err(self.adopt(&checkpoint.content, number).await),
            None => {
                run.replay.abandon_number(number);
                Ok(())
            }
        }
    }

    /// Makes an existing checkpoint the step's outcome. One that does not decode stalls the run, and is left without a
    /// number so that another value can be supplied.
    pub(super) async fn adopt(&self, content: &Content, number: i64) -> Done {
        let Request { key, accepts, .. } = &self.request;
        match content {
            Content::Refusal(reason) => return self.stall(Stall::for_operator(reason)),
            Content::Output(json) if let Err(why) = accepts(json) => return self.stall(undecodable(key, &why)),
            _ => drop(self.pass.adopt(&self.request, number).await),
        }
        Done
    }
}
