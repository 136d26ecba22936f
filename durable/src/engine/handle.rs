//! A typed handle on a run.

use std::fmt;
use std::marker::PhantomData;

use super::{Engine, detach};
use crate::model::{current_workflow, id};
use crate::round_trip::{Codec, RoundTrip};
use crate::store::{Backoff, Found, RunState};
use crate::worker::{Completion, Wakeup};
use crate::{Error, Status, Workflow};

/// A run of the workflow `W`, from its `start`, `resume` or `handle`. Dropping it does nothing to the run.
///
/// Every call fails with [`Error::NotFound`] if no run has the id, and with [`Error::Conflict`] if a run of
/// another workflow has it.
pub struct Handle<W> {
    pub(super) engine: Engine,
    id: String,
    /// Set if this handle's start or resume began a pass in this process. That pass can deliver the output without a
    /// read from the database.
    completion: Option<Completion>,
    is_new: bool,
    workflow: PhantomData<fn() -> W>,
}

impl<W: Workflow> Handle<W> {
    pub(crate) fn new(engine: Engine, id: String, completion: Option<Completion>) -> Self {
        Self { engine, id, completion, is_new: false, workflow: PhantomData }
    }

    pub(super) fn started(engine: Engine, Found { id, is_new }: Found, completion: Option<Completion>) -> Self {
        Self { is_new, ..Self::new(engine, id, completion) }
    }

    /// Whether the start that gave this handle made the run. It is false if that start found a run with its id or its
    /// deduplication key, and for a handle from `handle` or `resume`. Of the starts that race for one run, exactly one made it.
    pub fn is_new(&self) -> bool {
        self.is_new
    }

    /// The run's id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Waits for the run to finish, on any worker, and returns its recorded output. Waiting holds no
    /// connection, and lasts through an outage.
    ///
    /// # Errors
    ///
    /// [`Error::Failed`] if the workflow returned `Err`, [`Error::Cancelled`] if that was its cancellation,
    /// and [`Error::Stalled`] if the run has stalled. [`Error::Database`] if its result cannot be read although the
    /// database answers.
    pub async fn result(&self) -> Result<W::Output, Error> {
        self.check("result")?;
        let undecodable = |reason| Error::Decode { id: self.id.clone(), reason };
        if let Some(mut completion) = self.completion.clone() {
            let output = completion.wait_for(Option::is_some).await.ok().and_then(|output| output.clone());
            if let Some(output) = output {
                return self.engine.encoding().decode(&self.id, W::OUTPUT, &output);
            }
        }
        match self.of_this_workflow(self.engine.client.results.wait(&self.id, W::NAME).await?)? {
            RunState { output: Some(output), .. } => self.engine.encoding().decode(&self.id, W::OUTPUT, &output),
            RunState { error: Some(error), status, .. } if status == "cancelled" => {
                Err(self.engine.encoding().failure(&error).map_or_else(undecodable, Error::Cancelled))
            }
            RunState { error: Some(error), .. } => {
                Err(self.engine.encoding().failure(&error).map_or_else(undecodable, Error::Failed))
            }
            RunState { stall: Some(reason), .. } => Err(Error::Stalled { id: self.id.clone(), reason }),
            RunState { status, .. } => Err(undecodable(format!("it is {status:?}, and has no result"))),
        }
    }

    /// Where the run stands now.
    ///
    /// # Errors
    ///
    /// If there is no such run, or the database fails.
    pub async fn status(&self) -> Result<Status, Error> {
        self.check("status")?;
        Ok(Status::parse(&self.state().await?.status))
    }

    pub(super) async fn state(&self) -> Result<RunState, Error> {
        let (store, ids) = (self.engine.store(), [self.id.as_str()]);
        self.of_this_workflow(store.retry_briefly(|| store.states(&ids, false)).await?.pop().map(|(_, state)| state))
    }

    /// Records `value` as the result of the step with this key, as if it had run. This is the way past a
    /// step whose result could not be stored; `resume` the run afterwards.
    ///
    /// The first writer wins. A tx step that is under way rolls back and returns the supplied value. A plain
    /// step that a worker reaches in its current pass may still have its effect.
    ///
    /// # Errors
    ///
    /// [`Error::AlreadyRecorded`] if the step has another outcome, or the run has finished.
    pub async fn supply<T: RoundTrip>(&self, key: &str, value: T) -> Result<(), Error> {
        self.check("supply")?;
        id::check_step_key(key)?;
        let json = self.engine.encoding().encode(format_args!("value for {key:?}"), Codec::new(), &{ value })?;
        self.status().await?;
        let store = self.engine.store();
        let supplied = store.retry_briefly(|| store.supply(&self.id, key, &json)).await?;
        supplied.then_some(()).ok_or_else(|| Error::AlreadyRecorded { id: self.id.clone(), key: key.to_owned() })
    }

    /// Continues a failed run under the same id. Each step that failed runs again, unless the workflow has acted on that failure,
    /// and so does each receive that timed out and each child that failed. Every step that succeeded keeps its result.
    ///
    /// A step keeps its idempotency key and its old attempts, and gets its `retries` anew. If compensations have run, only those
    /// that failed are retried, and the run may also be a cancelled one. The run waits for its queue's limits as a new one does,
    /// but not for another run that has since taken its deduplication key, or for a later tick of its schedule. A deadline that has
    /// passed is dropped.
    ///
    /// # Errors
    ///
    /// [`Error::Refused`] if a retry cannot help, with the action that can. That is so if the run has not failed, if an effect
    /// depends on the failure that ended it, if its compensations have all succeeded, if a child that it needs was cancelled, or if it
    /// has been forked. A run that failed in its own code can be retried only once another build serves it.
    pub async fn retry(&self) -> Result<(), Error> {
        self.check("retry")?;
        self.state().await?;
        let store = self.engine.store();
        // The retry names the failure by its time. If the statement is sent again after a lost reply, it therefore
        // cannot retry a later failure.
        let (failed_at, mut tries) = (store.retry_briefly(|| store.finished_at(&self.id)).await?, 0);
        let retry = || {
            tries += 1;
            store.retry(&self.id, failed_at)
        };
        if let Err(reason) = store.retry_briefly(retry).await?
            && (tries == 1 || store.retry_briefly(|| store.finished_at(&self.id)).await? == failed_at)
        {
            return Err(Error::Refused { action: "retry", id: self.id.clone(), reason });
        }
        self.engine.client.wakeups.broadcast(Wakeup::DUE);
        Ok(())
    }

    /// Deletes the run with all its data, and frees its id. One that has not finished is
    /// [`terminate`](Self::terminate)d first. Its children are runs of their own, and stay.
    ///
    /// # Errors
    ///
    /// If there is no such run, or the database fails.
    pub async fn delete(&self) -> Result<(), Error> {
        self.check("delete")?;
        let store = self.engine.store();
        let found = store.retry_briefly(|| store.identify(&self.id)).await?;
        let (name, origin) = found.ok_or_else(|| Error::NotFound { id: self.id.clone() })?;
        self.check_name(&name)?;
        let mut backoff = Backoff::up_to(self.engine.client.poll_interval);
        while !store.retry_briefly(|| store.delete(&self.id, origin)).await? {
            backoff.wait().await;
        }
        self.engine.client.wakeups.broadcast(Wakeup::ALL);
        Ok(())
    }

    pub(crate) async fn resume(mut self) -> Result<Self, Error> {
        self.check("resume")?;
        let handle = self.clone();
        self.completion = detach(async move { handle.claim_or_make_due().await }).await?;
        Ok(self)
    }

    /// Claims the run for this engine's worker if it can, and otherwise makes the run due. If a worker whose lease has
    /// lapsed holds the run, this engine's worker first takes over from it.
    async fn claim_or_make_due(&self) -> Result<Option<Completion>, Error> {
        let (engine, store) = (&self.engine, self.engine.store());
        let found = store.retry_briefly(|| store.is_abandoned(&self.id)).await?;
        let (name, is_abandoned) = found.ok_or_else(|| Error::NotFound { id: self.id.clone() })?;
        self.check_name(&name)?;
        if let Some(worker) = engine.worker().filter(|_| is_abandoned) {
            store.retry_briefly(|| worker.sweep(true)).await?;
        }
        let resume = || async {
            let reservation = engine.reserve(W::NAME, None).await;
            let worker = reservation.as_ref().map(|reservation| reservation.worker_id());
            let claim = store.resume(&self.id, W::NAME, worker, engine.worker().and_then(|it| it.queues())).await?;
            Ok(reservation.and_then(|reservation| reservation.resolve(claim)))
        };
        let completion = store.retry_briefly(resume).await?;
        engine.client.wakeups.broadcast(Wakeup::DUE);
        Ok(completion)
    }

    pub(super) fn check(&self, call: &'static str) -> Result<(), Error> {
        current_workflow::forbid(call)?;
        id::check("workflow id", &self.id)
    }

    pub(super) fn of_this_workflow(&self, state: Option<RunState>) -> Result<RunState, Error> {
        let state = state.ok_or_else(|| Error::NotFound { id: self.id.clone() })?;
        self.check_name(&state.name).map(|()| state)
    }

    pub(super) fn check_name(&self, name: &str) -> Result<(), Error> {
        if name == W::NAME {
            return Ok(());
        }
        Err(Error::other_workflow(self.id.clone(), name))
    }
}

impl<W> Clone for Handle<W> {
    fn clone(&self) -> Self {
        let Self { engine, id, completion, is_new, workflow } = self;
        Self {
            engine: engine.clone(),
            id: id.clone(),
            completion: completion.clone(),
            is_new: *is_new,
            workflow: *workflow,
        }
    }
}

impl<W: Workflow> fmt::Debug for Handle<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").field("workflow", &W::NAME).field("id", &self.id).finish()
    }
}
