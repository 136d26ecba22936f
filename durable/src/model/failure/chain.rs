//! Conversions between [`Failure`] and standard errors.

use std::error::Error;
use std::fmt;

use sqlx::error::DatabaseError;

use super::{Failure, FailureKind, TypedValue};
use crate::model::Interruption;
use crate::model::text::storable;

const MOST_CAUSES: usize = 32;

/// A [`Failure`] as a standard error, from [`Failure::into_error`]. Converting it back, even after it has
/// been boxed or given context, restores the failure's kind, permanence and value.
pub struct FailureError {
    failure: Failure,
    source: Box<Link>,
}

/// One of a [`FailureError`]'s sources. A boxed `anyhow::Error` hides the type of the error inside it, but not the
/// types of that error's sources. So a `FailureError` always has at least one source, and each carries the failure,
/// from which [`from_chain`] restores it.
#[derive(Debug, thiserror::Error)]
#[error("{text}")]
struct Link {
    text: String,
    failure: Failure,
    #[source]
    next: Option<Box<dyn Error + Send + Sync>>,
}

impl Failure {
    /// This failure as a standard error. `Failure` cannot be one itself and also convert from all of them.
    pub fn into_error(self) -> FailureError {
        let link = |text: &str, next| Box::new(Link { text: text.to_owned(), failure: self.clone(), next });
        let last = match self.kind() {
            FailureKind::Timeout => "a timeout",
            FailureKind::Panic => "a panic",
            FailureKind::Interrupted => "an interruption",
            FailureKind::Cancelled
            | FailureKind::ChildCancelled
            | FailureKind::Terminated
            | FailureKind::Superseded => "a cancellation",
            FailureKind::Error if self.is_permanent() => "a permanent failure",
            FailureKind::Error | FailureKind::Unknown => "a failure",
        };
        let source = self.0.causes.iter().rfold(link(last, None), |next, cause| link(cause, Some(next)));
        FailureError { failure: self, source }
    }
}

impl FailureError {
    /// The failure that this stands for.
    pub fn failure(&self) -> &Failure {
        &self.failure
    }
}

impl fmt::Display for FailureError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.failure.message())
    }
}

impl fmt::Debug for FailureError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.failure, f)
    }
}

impl Error for FailureError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&*self.source)
    }
}

impl<E: Into<Box<dyn Error + Send + Sync>>> From<E> for Failure {
    fn from(error: E) -> Self {
        from_chain(&*error.into())
    }
}

/// The same as `Into<Failure>`, but with a helpful compiler error for a type that does not convert.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be the error of a step or a workflow",
    label = "this does not convert to `durable::Failure`",
    note = "use `Failure`, a string, `anyhow::Error`, or a type that is `std::error::Error + Send + Sync`"
)]
pub trait IntoFailure {
    fn into_failure(self) -> Failure;
}

#[diagnostic::do_not_recommend]
impl<E: Into<Failure>> IntoFailure for E {
    fn into_failure(self) -> Failure {
        self.into()
    }
}

fn from_chain(error: &(dyn Error + 'static)) -> Failure {
    let mut texts = Vec::new();
    let mut interruption = None;
    let (mut original, mut value) = (None, None);
    let mut next = Some(error);
    while let Some(error) = next.filter(|_| texts.len() <= MOST_CAUSES) {
        next = error.source();
        if let Some(Link { failure, .. }) = next.and_then(|source| source.downcast_ref()) {
            texts.extend([failure.message()].into_iter().chain(failure.causes()).map(str::to_owned));
            original = Some(failure.clone());
            break;
        }
        value = value.or_else(|| TypedValue::find(error));
        let reported = error.downcast_ref::<Box<dyn DatabaseError>>().and_then(|error| Interruption::of(&**error));
        interruption = interruption.or(reported).or(error.downcast_ref());
        texts.push(storable(&error.to_string()));
    }
    let failure = original.unwrap_or_else(|| Failure::new(FailureKind::Error, "")).edit(|record| {
        record.message = texts.remove(0);
        record.causes = texts;
        record.interruption = record.interruption.or(interruption.copied());
    });
    failure.with_value(value)
}

impl From<Failure> for Box<dyn Error> {
    fn from(failure: Failure) -> Self {
        Box::new(failure.into_error())
    }
}

#[cfg(feature = "anyhow")]
impl From<Failure> for anyhow::Error {
    fn from(failure: Failure) -> Self {
        Self::new(failure.into_error())
    }
}
