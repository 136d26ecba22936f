//! What a workflow and its steps call: [`Ctx`], [`Attempt`], children and waits.
//!
//! A step borrows its arguments from the workflow, so its body has to be polled from inside the workflow's future,
//! which may stop polling it at any time. Everything else about a step (waiting, timing out, recording) is therefore
//! done from outside, by the worker. The two halves communicate through the [`ActiveRun`].
//!
//! This layer may use `store` and the layers below it. It knows nothing of the worker.

mod active_run;
mod attempt;
mod batch;
mod blocked;
mod callback;
mod child;
mod context;
pub(crate) mod controls;
mod definition;
mod execution;
mod fan_out;
mod heartbeat;
mod hooks;
mod request;
mod saga;
mod scope;
mod states;
mod step;
mod supplies;
mod tx;
mod values;
mod wait;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use uuid::Uuid;

pub(crate) use active_run::{ActiveRun, Environment};
pub use attempt::Attempt;
pub(crate) use batch::{BatchedCall, run_batch};
pub use batch::{call_batched, call_batched_or_skip};
pub(crate) use blocked::Blocked;
pub use callback::{Callback, CallbackResult};
pub(crate) use child::continue_as_new;
pub use child::{Child, StartChild};
pub use definition::{CallSite, Workflow};
pub use execution::{AttemptFailure, NoValue};
pub(crate) use execution::{ExecutionFacts, Grant, MayBegin, Phase, Report};
pub(crate) use hooks::AnyHooks;
pub use hooks::{Hooks, Incident, IncidentCause, StepBody};
pub use request::{Accept, Reply};
pub use states::States;
pub(crate) use states::missing_state;
pub(crate) use step::undecodable;
pub use step::{Step, StepCall, call, call_or_skip};
pub use supplies::BatchSupplier;
pub(crate) use tx::{Pooled, TxConnection, TxGrant, TxProgress};
pub use wait::Receive;

use crate::StepOptions;
use crate::replay::Keys;
use crate::round_trip::private::Fingerprint;

/// A workflow's context: what its steps are called with.
///
/// A step borrows the context mutably while it runs, so two cannot race on one. For concurrent work, make
/// a [`branch`](Self::branch) for each.
pub struct Ctx<'run> {
    run: Arc<ActiveRun>,
    keys: Keys,
    /// Whether a cancellation leaves this context's operations alone.
    shielded: bool,
    compensations: saga::Compensations,
    /// The fan-out item that this context belongs to, if any.
    item: Option<Arc<fan_out::Item>>,
    scope: Option<Arc<scope::Scope>>,
    /// What overrides the options of the next step that is called on this context.
    options: Option<Box<StepOptions>>,
    /// Keeps the context out of `tokio::spawn`.
    lifetime: PhantomData<&'run ()>,
}

impl<'run> Ctx<'run> {
    pub(crate) fn new(run: Arc<ActiveRun>) -> Self {
        Self {
            run,
            keys: Keys::default(),
            shielded: false,
            compensations: Arc::default(),
            item: None,
            scope: None,
            options: None,
            lifetime: PhantomData,
        }
    }

    /// A context whose steps have keys of their own, such as `flight/book`, for concurrent work.
    ///
    /// Key a branch by what it is for, not by its position, so that it survives edits. A key that is used
    /// again is counted like a step's name. Outcomes reach the workflow in their recorded order, so `join!`,
    /// `try_join!`, `select! { biased; .. }` and `FuturesUnordered` replay as they first ran. A plain step that
    /// they drop, because another failed or won, may have had its effect.
    ///
    /// ```
    /// # use durable::{Ctx, Failure, step, workflow};
    /// # #[step]
    /// # async fn book(what: &str) -> Result<u32, Failure> { Ok(what.len() as u32) }
    /// #[workflow]
    /// async fn trip(cx: &mut Ctx<'_>) -> Result<(u32, u32), Failure> {
    ///     let (mut flight, mut hotel) = (cx.branch("flight"), cx.branch("hotel"));
    ///     tokio::try_join!(book(&mut flight, "LIS"), book(&mut hotel, "Alfama"))
    /// }
    /// ```
    #[must_use]
    pub fn branch(&mut self, key: impl fmt::Display) -> Ctx<'run> {
        let (run, compensations) = (self.run.clone(), self.compensations.clone());
        Self {
            run,
            keys: self.keys.branch(&key.to_string()),
            shielded: self.shielded,
            compensations,
            item: self.item.clone(),
            scope: self.scope.clone(),
            options: None,
            lifetime: PhantomData,
        }
    }

    /// Gives the next step that is called on this context these options, in place of those in its annotation. Its key does not change.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use durable::{Ctx, Failure, StepOptions, step, workflow};
    /// # #[step(retries = 5)] async fn charge(cents: i64) -> Result<(), Failure> { Ok(()) }
    /// #[workflow]
    /// async fn pay_now(cx: &mut Ctx<'_>, cents: i64) -> Result<(), Failure> {
    ///     let hurried = StepOptions::new().retries(1).timeout(Duration::from_secs(3));
    ///     charge(cx.with_options(hurried), cents).await
    /// }
    /// ```
    #[must_use = "pass this to the step, in place of the context"]
    pub fn with_options(&mut self, options: StepOptions) -> &mut Self {
        self.options = Some(Box::new(options));
        self
    }

    /// The id that the run was started with.
    pub fn workflow_id(&self) -> &str {
        self.run.replay.note_id_read();
        &self.run.fence.id
    }

    /// What tells this run from any other that has had, or will have, the same id.
    pub fn run_id(&self) -> Uuid {
        self.run.replay.note_id_read();
        self.run.fence.run_id
    }

    /// Runs `log` unless an earlier pass has been here, so that a replay does not repeat it. It costs no checkpoint, and a crash at
    /// the wrong moment can lose the line.
    ///
    /// ```
    /// # use durable::{Ctx, Failure, workflow};
    /// #[workflow]
    /// async fn renew(cx: &mut Ctx<'_>, month: u32) -> Result<(), Failure> {
    ///     cx.log_once(|| tracing::info!(month, "renewing"));
    ///     Ok(())
    /// }
    /// ```
    pub fn log_once(&self, log: impl Fn()) {
        if !self.run.is_dry && !self.run.replay.is_replaying() {
            log();
        }
    }

    /// For the options of a step that are computed from its states.
    #[doc(hidden)]
    pub fn __states(&self) -> &States {
        &self.run.environment.states
    }

    /// A method, so that an inline step works whether `cx` is a context or a reference to one.
    #[doc(hidden)]
    pub fn __reborrow(&mut self) -> &mut Self {
        self
    }
}

/// The fingerprint of a signal's payload or a child's input, together with its destination.
fn fingerprint(to: &str, json: &str) -> Option<i64> {
    let mut fingerprint = Fingerprint::new();
    fingerprint.add(to);
    fingerprint.add_json(json).ok()?;
    Some(fingerprint.finish())
}

impl fmt::Debug for Ctx<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ctx").field("workflow_id", &self.workflow_id()).finish_non_exhaustive()
    }
}
