//! Converting what a step's or a workflow's function returns.

use std::error::Error;
use std::marker::PhantomData;
use std::ops::Deref;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::model::{IntoFailure, TypedValue};
use crate::workflow::{AttemptFailure, NoValue};
use crate::{Failure, TypedFailure};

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

/// Tells whether a type is a `Result`. Lookup prefers the inherent constant to that of [`MaybeResult`].
pub struct Returned<R>(PhantomData<R>);

impl<T, E> Returned<Result<T, E>> {
    pub const IS_RESULT: bool = true;
}

pub trait MaybeResult {
    const IS_RESULT: bool = false;
}

impl<R> MaybeResult for Returned<R> {}

/// The value that the callers of a function get. One that returns no `Result` is refused in one place, and its callers get its own type.
pub trait ValueOf<const IS_RESULT: bool> {
    type Value;
}

impl<T, E> ValueOf<true> for Result<T, E> {
    type Value = T;
}

impl<R> ValueOf<false> for R {
    type Value = R;
}

/// Finds the value in a function's error. Method lookup takes the first `value` whose bound holds: this type's, or [`WrappedError`]'s, or
/// else [`OtherError`]'s.
pub struct TypedError<'e, E>(WrappedError<'e, E>);

/// For an error like anyhow's, which hides the type of the error inside it when it is converted to a `Failure`.
pub struct WrappedError<'e, E>(&'e E);

pub struct OtherError;

pub fn typed_error<E>(error: &E) -> TypedError<'_, E> {
    TypedError(WrappedError(error))
}

impl<E: TypedFailure> TypedError<'_, E> {
    pub fn value(&self) -> Option<TypedValue> {
        Some(TypedValue::of(self.0.0))
    }
}

impl<E: AsRef<dyn Error + Send + Sync>> WrappedError<'_, E> {
    pub fn value(&self) -> Option<TypedValue> {
        TypedValue::find(self.0.as_ref())
    }
}

impl OtherError {
    pub fn value(&self) -> Option<TypedValue> {
        None
    }
}

impl<'e, E> Deref for TypedError<'e, E> {
    type Target = WrappedError<'e, E>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<E> Deref for WrappedError<'_, E> {
    type Target = OtherError;

    fn deref(&self) -> &OtherError {
        &OtherError
    }
}

/// Finds the value of an error that is a `T`, for the derive. Lookup prefers the inherent constant, which needs `T` to be a standard error.
pub struct Finder<T>(PhantomData<T>);

impl<T: TypedFailure + Error + 'static> Finder<T> {
    pub const FIND: super::FindValue = |error| error.downcast_ref::<T>().map(TypedValue::of);
}

pub trait FindsNothing {
    const FIND: super::FindValue = |_| None;
}

impl<T> FindsNothing for Finder<T> {}

/// The `retry_if` of a step that has none.
pub fn always<E>(_: &E) -> bool {
    true
}

fn failure_of<E: IntoFailure>(error: E, value_of: impl FnOnce(&E) -> Option<TypedValue>) -> Failure {
    let value = value_of(&error);
    error.into_failure().with_value(value)
}

pub fn into_result<R: Returns<Value = T, Error = E>, T, E>(returned: R) -> Result<T, E> {
    returned.into_result()
}

pub fn into_failure<T, E: IntoFailure>(
    result: Result<T, E>,
    value_of: impl FnOnce(&E) -> Option<TypedValue>,
) -> Result<T, Failure> {
    result.map_err(|error| failure_of(error, value_of))
}

/// Runs a step's body, and converts its result to the one type that an execution takes. An error becomes a `Failure`,
/// together with whether `retry_if` allows a retry.
pub async fn generic_step<R: Returns<Error: IntoFailure>>(
    body: impl Future<Output = R>,
    retry_if: impl FnOnce(&R::Error) -> bool,
    value_of: impl FnOnce(&R::Error) -> Option<TypedValue>,
) -> Result<R::Value, NoValue> {
    let failed = |error| AttemptFailure { may_retry: retry_if(&error), failure: failure_of(error, value_of) };
    body.await.into_result().map_err(failed).map_err(NoValue::Failed)
}

/// [`generic_step`], boxed. Boxing hides the body's type, so an error in a body is reported only once, at this call. It
/// also keeps a workflow's future from reserving room for bodies that a replay never runs.
pub fn step_body<'a, R: Returns<Error: IntoFailure> + 'a>(
    body: impl Future<Output = R> + Send + 'a,
    retry_if: impl FnOnce(&R::Error) -> bool + Send + 'a,
    value_of: impl FnOnce(&R::Error) -> Option<TypedValue> + Send + 'a,
) -> BoxFuture<'a, Result<R::Value, NoValue>> {
    Box::pin(generic_step(body, retry_if, value_of))
}

/// Runs the body of a step that polls, after one of those two has converted its result.
pub fn look<T>(body: impl Future<Output = Result<Option<T>, NoValue>>) -> impl Future<Output = Result<T, NoValue>> {
    body.map(|result| result?.ok_or(NoValue::NotYet))
}
