//! The application's code that runs around every step, and hears of the runs that go wrong.

use std::fmt;
use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use sqlx::PgConnection;
use tokio::sync::watch;
use tokio::time::sleep;

use super::{Attempt, AttemptFailure, NoValue, Phase};
use crate::model::text;
use crate::{Failure, FailureKind};

/// How long a step's outcome waits for its hooks to return.
const LONGEST_AFTER_BODY: Duration = Duration::from_secs(2);

/// Code that a worker runs for all its workflows, from [`Builder::hooks`](crate::Builder::hooks). Write the methods that you need as
/// `async fn`. None of them runs on a replay.
///
/// For a batched step they run once for each batch, with the attempt of its first call. The calls of a batch have the same context, so go by
/// that, and not by the run's id.
///
/// ```
/// use durable::{Attempt, Failure, Hooks, Incident, StepBody};
/// use sqlx::PgConnection;
///
/// struct Service;
///
/// impl Hooks for Service {
///     async fn around_step(&self, attempt: &Attempt, body: StepBody<'_>) -> Result<(), Failure> {
///         body.await.inspect_err(|failure| eprintln!("{} failed: {failure:#}", attempt.key()))
///     }
///
///     async fn begin_tx(&self, attempt: &Attempt, tx: &mut PgConnection) -> Result<(), Failure> {
///         let tenant: String = attempt.context()?.ok_or_else(|| Failure::permanent("the run has no tenant"))?;
///         sqlx::query("SELECT set_config('app.tenant', $1, true)").bind(tenant).execute(tx).await?;
///         Ok(())
///     }
///
///     async fn on_incident(&self, incident: &Incident) {
///         eprintln!("page someone: {incident}");
///     }
/// }
/// ```
#[allow(unused_variables)]
pub trait Hooks: Send + Sync + 'static {
    /// Wraps each execution of a step's or a tx step's body. Await `body` once, inside whatever span or task-local it should have.
    ///
    /// `body` gives the step's failure, which may be a panic. The hook may return another in its place, or one without running the
    /// step. It cannot turn a failure into a success, and a value that the step has returned is recorded whatever the hook does. Until
    /// the body has ended, the hook's time counts towards the step's `timeout`, which drops both. After that it has two seconds, so spawn
    /// anything slower.
    fn around_step(&self, attempt: &Attempt, body: StepBody<'_>) -> impl Future<Output = Result<(), Failure>> + Send {
        body
    }

    /// Runs first in the transaction of each tx step, to set a tenant or a role with `SET LOCAL`, say. An error is the step's, whose
    /// body then does not run.
    fn begin_tx(&self, attempt: &Attempt, tx: &mut PgConnection) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Ok(()) }
    }

    /// Hears that a run has failed or stalled, on one of the workers that serve its workflow, after that has committed.
    ///
    /// It is for alerts and not for bookkeeping, since a worker that stops at that moment loses the call. No run waits for it, and it
    /// is dropped after a minute.
    fn on_incident(&self, incident: &Incident) -> impl Future<Output = ()> + Send {
        async {}
    }
}

/// A run that has failed or stalled, for [`Hooks::on_incident`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Incident {
    /// The run's id.
    pub id: String,
    /// The name of its workflow.
    pub workflow: String,
    /// What has happened to it.
    pub cause: IncidentCause,
}

/// What an [`Incident`] is about.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum IncidentCause {
    /// The workflow has returned this failure, and any compensations have run. A cancellation is not an incident.
    Failed(Failure),
    /// The run has stalled for this reason, and no other build is left to try it.
    Stalled(String),
}

impl fmt::Display for Incident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the run {:?} of `{}` has ", self.id, self.workflow)?;
        match &self.cause {
            IncidentCause::Failed(failure) => write!(f, "failed: {failure:#}"),
            IncidentCause::Stalled(reason) => write!(f, "stalled: {reason}"),
        }
    }
}

type Hooked<'a> = BoxFuture<'a, Result<(), Failure>>;

/// [`Hooks`], as a trait object.
pub(crate) trait AnyHooks: Send + Sync {
    fn around_step<'a>(&'a self, attempt: &'a Attempt, body: StepBody<'a>) -> Hooked<'a>;
    fn begin_tx<'a>(&'a self, attempt: &'a Attempt, tx: &'a mut PgConnection) -> Hooked<'a>;
    fn on_incident<'a>(&'a self, incident: &'a Incident) -> BoxFuture<'a, ()>;
}

impl<H: Hooks> AnyHooks for H {
    fn around_step<'a>(&'a self, attempt: &'a Attempt, body: StepBody<'a>) -> Hooked<'a> {
        Box::pin(Hooks::around_step(self, attempt, body))
    }

    fn begin_tx<'a>(&'a self, attempt: &'a Attempt, tx: &'a mut PgConnection) -> Hooked<'a> {
        Box::pin(Hooks::begin_tx(self, attempt, tx))
    }

    fn on_incident<'a>(&'a self, incident: &'a Incident) -> BoxFuture<'a, ()> {
        Box::pin(Hooks::on_incident(self, incident))
    }
}

// A hook's future must be `Send`, and a generic step's body is not known to be. So a `StepBody` does not hold the body, and reaches it
// through this, which is set for each poll.
scoped_tls_hkt::scoped_thread_local!(
    static mut POLL_BODY: for<'a> &'a mut (dyn FnMut(&mut Context<'_>) -> Poll<Result<(), Failure>> + 'a)
);

/// A step's body, inside any hooks that were added later, for [`Hooks::around_step`] to await.
#[must_use = "the step does not run until this is awaited"]
pub struct StepBody<'a> {
    hooks: &'a [Arc<dyn AnyHooks>],
    attempt: &'a Attempt,
    /// The future of the first of `hooks`, once it has been called.
    next: Option<Hooked<'a>>,
}

impl Future for StepBody<'_> {
    type Output = Result<(), Failure>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { hooks, attempt, next } = &mut *self;
        match hooks.split_first() {
            Some((first, hooks)) => next
                .get_or_insert_with(|| first.around_step(attempt, Self { hooks, attempt, next: None }))
                .poll_unpin(cx),
            None if POLL_BODY.is_set() => POLL_BODY.with(|poll| poll(cx)),
            None => Poll::Ready(Err("a hook has polled the step's body outside its own future".into())),
        }
    }
}

impl fmt::Debug for StepBody<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StepBody").field(self.attempt).finish()
    }
}

/// Runs a body, which does not panic, inside the hooks. This leaves the phase at `Granted` if a hook kept the body from beginning.
pub(super) async fn around_step<T>(
    hooks: &[Arc<dyn AnyHooks>],
    attempt: &Attempt,
    phase: &watch::Sender<Phase>,
    body: impl Future<Output = Result<T, NoValue>>,
) -> Result<T, NoValue> {
    let (mut body, mut has_begun, mut ended) = (pin!(body), false, None);
    let mut hooked = pin!(catching_panics(StepBody { hooks, attempt, next: None }));
    let mut overdue = pin!(async { sleep(LONGEST_AFTER_BODY).await });
    let returned = poll_fn(|cx| {
        let mut poll_body = |cx: &mut Context<'_>| {
            has_begun = true;
            if ended.is_none() {
                ended = Some(ready!(body.as_mut().poll(cx)));
                // From here on the step's timeout cannot lose its outcome.
                phase.send_replace(Phase::Closing);
            }
            Poll::Ready(if let Some(Err(NoValue::Failed(own))) = &ended { Err(own.failure.clone()) } else { Ok(()) })
        };
        match POLL_BODY.set(&mut poll_body, || hooked.as_mut().poll(cx)) {
            Poll::Pending if ended.is_some() => overdue.as_mut().poll(cx).map(|()| {
                tracing::warn!("a hook was still running long after its step had ended, and is dropped");
                Ok(())
            }),
            polled => polled,
        }
    })
    .await;
    phase.send_replace(if has_begun { Phase::Closing } else { Phase::Granted });
    let failure = match (ended, returned) {
        (Some(Err(NoValue::Failed(own))), Err(failure)) => {
            return Err(NoValue::Failed(AttemptFailure { failure: failure.in_place_of(&own.failure), ..own }));
        }
        (Some(ended), Ok(())) => return ended,
        (Some(ended), Err(failure)) => {
            tracing::warn!(failure = ?format!("{failure:#}"), "a hook failed after its step had succeeded; the result stands");
            return ended;
        }
        (None, returned) => {
            returned.err().unwrap_or_else(|| "a hook returned without running the step to its end".into())
        }
    };
    let failure = if has_begun { failure.in_place_of(&Failure::new(FailureKind::Interrupted, "")) } else { failure };
    Err(NoValue::Failed(AttemptFailure::retryable(failure)))
}

pub(super) async fn begin_tx(
    hooks: &[Arc<dyn AnyHooks>],
    attempt: &Attempt,
    tx: &mut PgConnection,
) -> Result<(), Failure> {
    catching_panics(async {
        for hook in hooks {
            hook.begin_tx(attempt, tx).await?;
        }
        Ok(())
    })
    .await
}

async fn catching_panics(hook: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    let panicked = |panic: &str| Failure::new(FailureKind::Panic, &format!("a hook panicked: {panic}"));
    AssertUnwindSafe(hook).catch_unwind().await.unwrap_or_else(|panic| Err(panicked(text::of_panic(&*panic))))
}
