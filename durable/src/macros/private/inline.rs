//! The checks of an inline step's initialiser.

use std::marker::PhantomData;

use crate::Failure;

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
/// `Argument`, method lookup prefers the inherent `pass`. That one exists only for a `Result`, and its bound never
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
