//! What the macros' expansions call. Not part of the public API, and free to change in any release.

use std::marker::PhantomData;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
pub use {linkme, serde, sqlx};

use crate::model::IntoFailure;
pub use crate::model::{Isolation, Late, StepSpec};
pub use crate::round_trip::{Codec, private as round_trip};
pub use crate::worker::{STEP_NAMES, StepFunction};
use crate::workflow::{AttemptFailure, NoValue};
pub use crate::workflow::{Step, call, call_or_skip};
use crate::{Ctx, Engine, Error, Failure, Handle, RoundTrip, Schedule, Start, StartChild, Workflow, WorkflowId};

pub fn start<W: Workflow>(engine: &Engine, id: WorkflowId, input: W::Input) -> Start<W> {
    Start::new(engine, id, input)
}

pub fn handle<W: Workflow>(engine: &Engine, id: WorkflowId) -> Handle<W> {
    Handle::new(engine.clone(), id.0, None)
}

pub fn schedule<W: Workflow>(name: String, input: W::Input) -> Schedule {
    Schedule::new(name, W::NAME, input, W::INPUT)
}

pub async fn resume<W: Workflow>(engine: &Engine, id: WorkflowId) -> Result<Handle<W>, Error> {
    handle(engine, id).resume().await
}

pub fn child<'a, 'run, W: Workflow>(cx: &'a mut Ctx<'run>, input: W::Input) -> StartChild<'a, 'run, W> {
    StartChild::new(cx, input)
}

pub async fn continue_as_new<W: Workflow, T>(cx: &mut Ctx<'_>, input: W::Input) -> T {
    crate::workflow::continue_as_new::<W, T>(cx, input).await
}

pub const fn codec<T: RoundTrip>() -> Codec<T> {
    Codec::new()
}

/// Gives the value and error types of a function's `Result`, even if that is written as an alias.
#[diagnostic::on_unimplemented(
    message = "a step or workflow must return a `Result`, and this one returns `{Self}`",
    label = "not a `Result`",
    note = "write `Result<{Self}, durable::Failure>`"
)]
pub trait Returns {
    type Value;
    type Error;
    fn into_result(self) -> Result<Self::Value, Self::Error>;
}

#[diagnostic::do_not_recommend]
impl<T, E> Returns for Result<T, E> {
    type Value = T;
    type Error = E;

    fn into_result(self) -> Self {
        self
    }
}

pub fn into_failure<R: Returns<Error: IntoFailure>>(result: R) -> Result<R::Value, Failure> {
    result.into_result().map_err(IntoFailure::into_failure)
}

/// Runs a step's body, and converts its result to the one type that an execution takes. An error becomes a `Failure`,
/// together with whether `retry_if` allows a retry.
pub async fn generic_step<R: Returns<Error: IntoFailure>>(
    body: impl Future<Output = R>,
    retry_if: impl FnOnce(&R::Error) -> bool,
) -> Result<R::Value, NoValue> {
    body.await
        .into_result()
        .map_err(|error| NoValue::Failed(AttemptFailure { may_retry: retry_if(&error), failure: error.into_failure() }))
}

/// [`generic_step`], boxed. Boxing hides the body's type, so an error in a body is reported only once, at this call. It
/// also keeps a workflow's future from reserving room for bodies that a replay never runs.
pub fn step_body<'a, R: Returns<Error: IntoFailure> + 'a>(
    body: impl Future<Output = R> + Send + 'a,
    retry_if: impl FnOnce(&R::Error) -> bool + Send + 'a,
) -> BoxFuture<'a, Result<R::Value, NoValue>> {
    Box::pin(generic_step(body, retry_if))
}

/// Runs the body of a step that polls, after one of those two has converted its result.
pub fn look<T>(body: impl Future<Output = Result<Option<T>, NoValue>>) -> impl Future<Output = Result<T, NoValue>> {
    body.map(|result| result?.ok_or(NoValue::NotYet))
}

#[diagnostic::on_unimplemented(
    message = "this step can run more than once, and its `{Self}` argument cannot be cloned",
    label = "each attempt needs one of its own",
    note = "take `&{Self}`, or derive `Clone`"
)]
pub trait Repeatable {
    fn again(&self) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Clone> Repeatable for T {
    fn again(&self) -> Self {
        self.clone()
    }
}

pub fn for_each_attempt<T: Repeatable>(argument: &T) -> T {
    argument.again()
}

pub fn limit_key<K: std::fmt::Display + ?Sized>(key: &K) -> String {
    key.to_string()
}

/// The `retry_if` of a step that has none.
pub fn always<E>(_: &E) -> bool {
    true
}

/// A step's argument. Method lookup prefers the inherent `add_to`, so an argument joins the fingerprint if
/// it can be serialised, and is left out if not.
pub struct Argument<'a, T: ?Sized>(pub &'a T);

impl<T: serde::Serialize + ?Sized> Argument<'_, T> {
    pub fn add_to(&self, fingerprint: &mut round_trip::Fingerprint) {
        fingerprint.add(self.0);
    }
}

pub trait Unserialisable {
    fn add_to(&self, _: &mut round_trip::Fingerprint) {}
}

impl<T: ?Sized> Unserialisable for Argument<'_, T> {}

/// The closure around an inline step's initialiser. `AsyncFn` is what keeps it from changing its captures.
pub fn inline_step<A, T, F: AsyncFn(A) -> Result<T, Failure>>(_: &A, initialiser: F) -> F {
    initialiser
}

/// Requires an inline step's declared type, `Self`, to equal its initialiser's type `V`, with a clear message if not.
/// The declared type is `Self` so that the compiler infers `V` from it.
#[diagnostic::on_unimplemented(
    message = "this inline step is declared as `{Self}`, and its initialiser gives `{V}`",
    label = "expected `{Self}`",
    note = "if it gives a `Result`, add `?`, so that an `Err` fails the step"
)]
pub trait Declared<V> {
    fn same(value: V) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T> Declared<T> for T {
    fn same(value: T) -> T {
        value
    }
}

/// The same for an inline step that polls, whose initialiser `Self` is an `Option` of the step's type.
#[diagnostic::on_unimplemented(
    message = "this inline step has `poll`, so its initialiser must give `Option<{T}>`, and it gives `{Self}`",
    label = "give `Some(value)`, or `None` to look again later",
    note = "if it gives a `Result`, add `?`, so that an `Err` fails the step"
)]
pub trait Optional<T> {
    fn into_option(self) -> Option<T>;
}

#[diagnostic::do_not_recommend]
impl<T> Optional<T> for Option<T> {
    fn into_option(self) -> Self {
        self
    }
}

pub fn optional<T>(value: impl Optional<T>) -> Option<T> {
    value.into_option()
}

/// Carries the type of an inline step's initialiser, in order to refuse a `Result` that lacks its `?`. As for
/// [`Argument`], method lookup prefers the inherent `pass`. That one exists only for a `Result`, and its bound never
/// holds. Any other type gets [`AnyInitialiser::pass`].
pub struct Initialiser<T>(PhantomData<T>);

pub fn initialiser<T>(_: &T) -> Initialiser<T> {
    Initialiser(PhantomData)
}

impl<V> Initialiser<V> {
    pub fn declared<T: Declared<V>>(self, value: V) -> T {
        T::same(value)
    }
}

impl<T, E> Initialiser<Result<T, E>> {
    pub fn pass<R: NotAResult<T>>(self, value: R) -> T {
        value.value()
    }
}

pub trait AnyInitialiser<T>: Sized {
    fn pass(self, value: T) -> T {
        value
    }
}

impl<T> AnyInitialiser<T> for Initialiser<T> {}

#[diagnostic::on_unimplemented(
    message = "the initialiser of an inline step is a `Result`",
    label = "add `?` after this",
    note = "an `Err` here would be recorded as the step's value, and the step would be neither retried nor failed"
)]
pub trait NotAResult<T> {
    fn value(self) -> T;
}

#[diagnostic::do_not_recommend]
impl<T> NotAResult<T> for std::convert::Infallible {
    fn value(self) -> T {
        match self {}
    }
}
