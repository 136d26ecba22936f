//! Undoing what a failed run has done.

use std::future::poll_fn;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::Ctx;
use super::scope::Scope;
use crate::Failure;
use crate::replay::{Task, record_name};

/// A run's compensations, by name, oldest first. Registering one is part of the workflow's own code, so every
/// pass builds the same list, and it need not be stored.
pub(super) type Compensations = Arc<Mutex<Vec<(String, BoxFuture<'static, Result<(), Failure>>)>>>;

impl<'run> Ctx<'run> {
    /// Registers `undo` to run if the workflow returns `Err`, whether it failed or was cancelled.
    ///
    /// The run's attached children are cancelled first. When they have ended, the compensations run one at a time, newest
    /// first, each on a [`shielded`](Self::shielded) branch of its own.
    /// What they call are ordinary steps, so a crash among them loses nothing, and a tx step undoes exactly once.
    /// One that fails does not stop the rest, and is added to the causes of the run's failure. A stall, a
    /// shutdown and an outage run none, nor does `terminate`.
    ///
    /// Register it after its step if the step is atomic, as a tx step is. Register it before a child, or before a step
    /// that could fail or lose a race after having its effect, and write `undo` to cope with there being nothing to
    /// undo.
    ///
    /// ```
    /// # use durable::{Ctx, Failure, step, workflow};
    /// # #[step] async fn charge(cents: i64) -> Result<String, Failure> { Ok(String::new()) }
    /// # #[step] async fn refund(receipt: &str) -> Result<(), Failure> { Ok(()) }
    /// # #[step] async fn ship() -> Result<(), Failure> { Ok(()) }
    /// #[workflow]
    /// async fn order(cx: &mut Ctx<'_>, cents: i64) -> Result<(), Failure> {
    ///     let receipt = charge(cx, cents).await?;
    ///     cx.compensate("refund", move |mut cx| async move { refund(&mut cx, &receipt).await });
    ///     ship(cx).await
    /// }
    /// ```
    pub fn compensate<T, F>(&mut self, name: &str, undo: impl FnOnce(Ctx<'static>) -> F + Send + 'static)
    where
        F: Future<Output = Result<T, Failure>> + Send,
    {
        let keys = self.keys.branch_as(record_name("undo", name));
        // The compensation's context gets a list of its own, which is never run. Sharing the run's list would make a
        // reference cycle.
        let (run, compensations, scope) = (self.run.clone(), Arc::default(), Some(Scope::new(self.seen(), None)));
        let cx =
            Ctx { run, keys, shielded: true, compensations, item: None, scope, options: None, lifetime: PhantomData };
        self.compensations.lock().push((name.to_owned(), Box::pin(async move { undo(cx).await.map(drop) })));
    }

    /// Forgets the compensations that have been registered so far: the run has passed its point of no return.
    pub fn clear_compensations(&mut self) {
        let forgotten = std::mem::take(&mut *self.compensations.lock());
        drop(forgotten);
    }

    /// A [`branch`](Self::branch) whose operations a cancellation does not fail. It is for cleaning up. A child that is started
    /// on it is not cancelled with the run or when the run ends, though it is terminated with it.
    #[must_use]
    pub fn shielded(&mut self, key: impl std::fmt::Display) -> Ctx<'run> {
        Ctx { shielded: true, ..self.branch(key) }
    }

    /// A child that completes although it was cancelled still waits for its own children, as it does in [`unwind`](Self::unwind).
    pub(crate) async fn outlast_children(&self) {
        if self.run.is_child && self.run.replay.was_cancelled() {
            poll_fn(|cx| self.run.replay.poll_children_ended(cx.waker())).await;
        }
    }

    /// Runs the compensations, newest first. Returns `failure`, with each compensation's failure added as a cause.
    ///
    /// A compensation must not be followed by an effect of a descendant. So the attached children end first, and a child waits
    /// for its own even if it has nothing to undo.
    pub(crate) async fn unwind(&mut self, mut failure: Failure) -> Failure {
        let compensations = std::mem::take(&mut *self.compensations.lock());
        if self.run.is_child || !compensations.is_empty() {
            poll_fn(|cx| self.run.replay.poll_children_ended(cx.waker())).await;
        }
        // Nothing else is written before a step runs, and a fork must not keep what a compensation may be undoing.
        if !compensations.is_empty() {
            self.run.has_compensations.store(true, Relaxed);
            let _: Result<bool, Failure> = self.perform("@compensating", Task::Patch(true)).await;
        }
        for (name, undo) in compensations.into_iter().rev() {
            if let Err(also) = undo.await {
                failure = failure.with_cause(&format!("the compensation {name:?} failed too: {also:#}"));
            }
        }
        failure
    }
}
