//! The calls of a step whose body takes many at once.
//!
//! Such a call owns its argument, so the worker can run it together with other runs' calls, in a task of its own. A call that has no
//! company is executed inside its workflow instead, as any step is, with a slice of one.

use std::any::{Any, TypeId};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use sqlx::PgTransaction;
use tokio::sync::watch;

use super::execution::catching_panics;
use super::fan_out::Item;
use super::step::{Skippable, call_with, skipped, stand_in};
use super::{Attempt, AttemptFailure, Ctx, Environment, NoValue, Phase, Report, StepCall, hooks};
use crate::replay::StandIn;
use crate::round_trip::Codec;
use crate::{Failure, RoundTrip};

type Results<'a, T> = BoxFuture<'a, Result<Vec<T>, NoValue>>;

/// A batched step's body, as the generated code gives it. It has a transaction if it is a tx step.
pub trait BatchBody<A, T>:
    for<'a> Fn(&'a [Attempt], Option<&'a mut PgTransaction<'_>>, &'a [A]) -> Results<'a, T> + Send + Sync + 'static
{
}

impl<A, T, F> BatchBody<A, T> for F where
    F: for<'a> Fn(&'a [Attempt], Option<&'a mut PgTransaction<'_>>, &'a [A]) -> Results<'a, T> + Send + Sync + 'static
{
}

/// One call, with the types of its argument and its result.
struct Typed<A, T> {
    /// It is taken out while the body runs, which needs all its arguments side by side.
    argument: Mutex<Option<A>>,
    body: Box<dyn BatchBody<A, T>>,
    codec: Codec<T>,
}

/// The arguments of some calls, which go back to those when this is dropped.
struct Borrowed<'c, A, T> {
    calls: &'c [&'c Typed<A, T>],
    arguments: Vec<A>,
}

impl<A, T> Drop for Borrowed<'_, A, T> {
    fn drop(&mut self) {
        for (call, argument) in self.calls.iter().zip(self.arguments.drain(..)) {
            *call.argument.lock() = Some(argument);
        }
    }
}

impl<A, T> Typed<A, T> {
    /// Runs the body on these calls, and checks that it gives a result for each.
    async fn run(
        &self,
        calls: &[&Self],
        attempts: &[Attempt],
        tx: Option<&mut PgTransaction<'_>>,
    ) -> Result<Vec<T>, NoValue> {
        let borrowed =
            Borrowed { calls, arguments: calls.iter().map_while(|call| call.argument.lock().take()).collect() };
        let results = (self.body)(attempts, tx, &borrowed.arguments).await?;
        if results.len() == attempts.len() {
            return Ok(results);
        }
        let (given, returned) = (attempts.len(), results.len());
        let problem =
            format!("a batched step must return one result for each call, and it returned {returned} for {given}");
        tracing::warn!(key = attempts.first().map(Attempt::key), "{problem}");
        Err(NoValue::Failed(AttemptFailure::retryable(Failure::permanent(problem))))
    }
}

/// [`Typed`], as a trait object.
trait Untyped: Any + Send + Sync {
    fn has_argument(&self) -> bool;

    /// Runs the body on these calls, which are of the same step, and gives a report for each.
    fn run<'a>(
        &'a self,
        calls: &'a [&BatchedCall],
        attempts: &'a [Attempt],
        tx: Option<&'a mut PgTransaction<'_>>,
        size_limit: usize,
    ) -> Results<'a, Report>;
}

impl<A: Send + Sync + 'static, T: Send + 'static> Untyped for Typed<A, T> {
    fn has_argument(&self) -> bool {
        self.argument.lock().is_some()
    }

    fn run<'a>(
        &'a self,
        calls: &'a [&BatchedCall],
        attempts: &'a [Attempt],
        tx: Option<&'a mut PgTransaction<'_>>,
        size_limit: usize,
    ) -> Results<'a, Report> {
        let calls: Vec<&Self> = calls.iter().filter_map(|call| (&*call.typed as &dyn Any).downcast_ref()).collect();
        Box::pin(async move {
            let results = Typed::run(self, &calls, attempts, tx).await?.into_iter().zip(attempts);
            Ok(results
                .map(|(value, attempt)| Report::of_value(attempt.key(), (self.codec.encode)(&value, size_limit)))
                .collect())
        })
    }
}

/// What a batch needs of one call.
pub(crate) struct BatchedCall {
    /// The same for all calls of one step function.
    pub step: TypeId,
    /// Whether the body takes the run's context.
    pub takes_context: bool,
    item: Option<Arc<Item>>,
    typed: Arc<dyn Untyped>,
}

impl BatchedCall {
    /// False while an execution that has timed out has yet to be dropped by its workflow.
    pub fn can_join(&self) -> bool {
        self.typed.has_argument()
    }

    /// Whether two calls of one run may commit together, because the outcome of neither can make the workflow drop the other.
    pub fn is_independent_of(&self, other: &Self) -> bool {
        self.item.as_ref().zip(other.item.as_ref()).is_some_and(|(own, other)| own.is_sibling_of(other))
    }
}

/// Runs the hooks and the body for a batch, and gives a report for each call. `phase` says when the body has ended.
pub(crate) async fn run_batch(
    environment: &Environment,
    calls: &[&BatchedCall],
    attempts: &[Attempt],
    mut tx: Option<&mut PgTransaction<'_>>,
    phase: &watch::Sender<Phase>,
) -> Result<Vec<Report>, AttemptFailure> {
    let Some((call, attempt)) = calls.first().zip(attempts.first()) else { return Ok(Vec::new()) };
    if let Some(tx) = &mut tx {
        hooks::begin_tx(&environment.hooks, attempt, tx).await.map_err(AttemptFailure::retryable)?;
    }
    let body = catching_panics(call.typed.run(calls, attempts, tx, environment.encoding.size_limit));
    hooks::around_step(&environment.hooks, attempt, phase, body).await.map_err(|no_value| match no_value {
        NoValue::Failed(failed) => failed,
        NoValue::NotYet => AttemptFailure::retryable("a batched step cannot poll"),
    })
}

/// Calls a batched step on `cx`.
pub fn call_batched<T: RoundTrip + Send + 'static, A: Send + Sync + 'static>(
    cx: &mut Ctx<'_>,
    call: StepCall,
    takes_context: bool,
    argument: A,
    body: impl BatchBody<A, T>,
) -> BoxFuture<'static, Result<T, Failure>> {
    batched(cx, call, takes_context, argument, body, stand_in::<T>())
}

/// The same for a step with `late = "skip"`.
pub fn call_batched_or_skip<T: RoundTrip + Skippable + Send + 'static, A: Send + Sync + 'static>(
    cx: &mut Ctx<'_>,
    call: StepCall,
    takes_context: bool,
    argument: A,
    body: impl BatchBody<A, T>,
) -> BoxFuture<'static, Result<T, Failure>> {
    batched(cx, call, takes_context, argument, body, skipped::<T>())
}

fn batched<T: RoundTrip + Send + 'static, A: Send + Sync + 'static, F: BatchBody<A, T>>(
    cx: &mut Ctx<'_>,
    call: StepCall,
    takes_context: bool,
    argument: A,
    body: F,
    stand_in: StandIn,
) -> BoxFuture<'static, Result<T, Failure>> {
    let typed = Arc::new(Typed { argument: Mutex::new(Some(argument)), body: Box::new(body), codec: Codec::new() });
    let untyped = BatchedCall { step: TypeId::of::<F>(), takes_context, item: cx.item.clone(), typed: typed.clone() };
    let (is_tx, mut step) =
        (call.spec.isolation.is_some(), call_with::<T>(cx, call, Some(Arc::new(untyped)), stand_in));
    Box::pin(async move {
        while let Some(mut execution) = step.next_execution().await {
            if !is_tx {
                let attempt = execution.runner().attempt();
                execution.runner().run(alone(&typed, attempt, None)).await;
            } else if let Some((mut tx, mut committer)) = execution.begin().await {
                let attempt = committer.runner().attempt();
                committer.runner().run(alone(&typed, attempt, Some(&mut tx))).await;
                committer.finish(tx).await;
            }
        }
        step.outcome().await
    })
}

fn alone<'a, T: Send, A: Send + Sync>(
    call: &'a Typed<A, T>,
    attempt: Attempt,
    tx: Option<&'a mut PgTransaction<'_>>,
) -> BoxFuture<'a, Result<T, NoValue>> {
    Box::pin(async move { call.run(&[call], &[attempt], tx).await?.pop().ok_or(NoValue::NotYet) })
}
