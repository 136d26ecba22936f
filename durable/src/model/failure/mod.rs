//! What steps and workflows fail with.

mod chain;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use chain::{FailureError, IntoFailure};

use crate::model::text::storable;
use crate::model::{Interruption, LONGEST_WAIT, Stall, current_workflow};
use crate::round_trip::{self, RoundTrip};

/// What a step or a workflow fails with.
///
/// A failure is recorded like a value, and the workflow always gets the recorded one, so it is the same on
/// the first pass and on every replay. It keeps the text of the error that it was made from and of that
/// error's sources, but not their types: to branch on a cause, use [`Failure::typed`].
///
/// `?` converts any standard error, an `anyhow::Error` or a string. `{}` shows the message, and `{:#}` adds
/// the causes.
///
/// ```
/// use durable::{Failure, FailureKind};
///
/// fn cents(text: &str) -> Result<u32, Failure> {
///     match text.parse()? {
///         0 => Err(Failure::permanent("nothing to charge")),
///         cents => Ok(cents),
///     }
/// }
///
/// assert!(cents("0").unwrap_err().is_permanent());
/// assert_eq!(cents("ten").unwrap_err().kind(), FailureKind::Error);
/// ```
#[derive(Clone)]
pub struct Failure(Arc<Record>);

/// How a step came to fail, which says what is known about its effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FailureKind {
    /// The code returned an error.
    Error,
    /// The step outlasted its `timeout`. A plain step's effect may have happened.
    Timeout,
    /// The step panicked. A plain step's effect may have happened.
    Panic,
    /// The run was cancelled, or passed its deadline. A workflow that returns this failure ends as `cancelled`.
    Cancelled,
    /// The child that was awaited was cancelled or terminated, and this run was not.
    ChildCancelled,
    /// The run was terminated. Its workflow never sees this.
    Terminated,
    /// The run was [debounced](crate::Start::debounce), and a later one took its place. Its workflow never began.
    Superseded,
    /// A kind from a newer release. A workflow is never given one.
    #[doc(hidden)]
    #[serde(other)]
    Unknown,
}

/// A value that a [`Failure`] can carry to its caller, across a crash too.
///
/// ```
/// use durable::{Failure, RoundTrip, TypedFailure};
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Serialize, Deserialize, RoundTrip, Debug, thiserror::Error)]
/// #[error("the card was declined with code {code}")]
/// struct Declined { code: u16 }
///
/// impl TypedFailure for Declined {
///     const NAME: &str = "declined";
/// }
///
/// let failure = Failure::typed(Declined { code: 51 });
/// assert_eq!(failure.downcast::<Declined>().unwrap().code, 51);
/// ```
pub trait TypedFailure: RoundTrip + fmt::Display {
    /// What the value is stored under. Keep it when you rename or move the type.
    const NAME: &'static str;
}

/// A failure as it is stored. Every field is made storable when it is set, so recording a failure cannot fail.
#[derive(Clone, Serialize, Deserialize)]
struct Record {
    kind: FailureKind,
    message: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    causes: Vec<String>,
    #[serde(default)]
    permanent: bool,
    #[serde(default, rename = "type", skip_serializing_if = "Option::is_none")]
    type_name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    value: Option<Box<RawValue>>,
    /// Set if the failure came from a database error for which a tx step's whole transaction may be repeated.
    #[serde(skip)]
    interruption: Option<Interruption>,
    #[serde(skip)]
    retry_after: Option<Duration>,
}

impl Failure {
    const LARGEST_VALUE: usize = 1 << 20;

    pub(crate) fn new(kind: FailureKind, message: &str) -> Self {
        Self(Arc::new(Record {
            kind,
            message: storable(message),
            causes: Vec::new(),
            permanent: false,
            type_name: None,
            value: None,
            interruption: None,
            retry_after: None,
        }))
    }

    pub(crate) fn cancelled() -> Self {
        Self::permanent(Self::new(FailureKind::Cancelled, "the run was cancelled"))
    }

    /// The same failure as an ordinary error, for another run. That must not take it for its own cancellation or timeout.
    pub(crate) fn into_plain(self) -> Self {
        self.edit(|record| record.kind = FailureKind::Error)
    }

    pub(crate) fn with_cause(self, cause: &str) -> Self {
        self.edit(|record| record.causes.push(storable(cause)))
    }

    fn edit(mut self, edit: impl FnOnce(&mut Record)) -> Self {
        edit(Arc::make_mut(&mut self.0));
        self
    }

    /// A failure that is recorded at once, whatever retries the step has left.
    pub fn permanent(error: impl Into<Failure>) -> Self {
        error.into().edit(|record| record.permanent = true)
    }

    /// A failure whose retry comes after this long, in place of the step's backoff: for a `Retry-After` header, say.
    /// Like any other, it is retried only if the step has `retries` left.
    pub fn retry_after(wait: Duration, error: impl Into<Failure>) -> Self {
        error.into().edit(|record| record.retry_after = Some(wait.min(LONGEST_WAIT)))
    }

    /// A permanent failure that carries a value, which [`downcast`](Self::downcast) gives back.
    ///
    /// A value that does not survive the round trip, or exceeds 1 MiB, is left out, and the reason is
    /// added to the failure's causes.
    pub fn typed<T: TypedFailure>(value: T) -> Self {
        let encoded = round_trip::encode(&value, Self::LARGEST_VALUE).map_err(|refusal| refusal.to_string());
        let raw = encoded.and_then(|json| RawValue::from_string(json).map_err(|error| error.to_string()));
        Self::permanent(value.to_string()).edit(|record| match raw {
            Ok(raw) => (record.type_name, record.value) = (Some(storable(T::NAME)), Some(raw)),
            Err(why) => record.causes.push(storable(&format!("its `{}` value cannot be stored: {why}", T::NAME))),
        })
    }

    /// The value that [`Failure::typed`] stored, if it has `T`'s name.
    ///
    /// In a workflow, a value that has the name and no longer decodes stalls the run, so that a replay
    /// cannot take another path than the first pass did.
    pub fn downcast<T: TypedFailure>(&self) -> Option<T> {
        if self.0.type_name.as_deref() != Some(T::NAME) {
            return None;
        }
        let json = self.0.value.as_deref().map_or("null", RawValue::get);
        let undecodable = |why: &String| {
            current_workflow::stall(|| {
                Stall::mismatch(&format!(
                    "a recorded failure's `{}` value does not decode: {why}. Make the type accept it",
                    T::NAME
                ))
            });
        };
        round_trip::decode(json).inspect_err(undecodable).ok()
    }

    /// Whether the code returned an error, timed out, panicked or was cancelled.
    pub fn kind(&self) -> FailureKind {
        self.0.kind
    }

    /// Whether this failure ends a step's retries.
    pub fn is_permanent(&self) -> bool {
        self.0.permanent
    }

    /// The error's own text. NUL is replaced, and text beyond 8 KiB is cut.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The text of the error's sources, outermost first.
    pub fn causes(&self) -> impl Iterator<Item = &str> {
        self.0.causes.iter().map(String::as_str)
    }

    pub(crate) fn requested_wait(&self) -> Option<Duration> {
        self.0.retry_after
    }

    pub(crate) fn interruption(&self) -> Option<Interruption> {
        self.0.interruption
    }

    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string(&*self.0).expect("a record holds only strings, flags and valid JSON")
    }

    pub(crate) fn from_json(json: &str) -> Result<Self, String> {
        serde_json::from_str(json).map(|record| Self(Arc::new(record))).map_err(|error| error.to_string())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())?;
        if f.alternate() {
            let mut outer = self.message();
            for cause in self.causes() {
                // Many errors repeat their source at the end of their own message.
                if !outer.ends_with(cause) {
                    write!(f, ": {cause}")?;
                }
                outer = cause;
            }
        }
        Ok(())
    }
}

/// Shows only what is stored, and leaves out the typed value, whose JSON text jsonb may change. A workflow that passes
/// this text to a step must pass the same text on a replay.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure")
            .field("kind", &self.0.kind)
            .field("message", &self.0.message)
            .field("causes", &self.0.causes)
            .field("permanent", &self.0.permanent)
            .field("type", &self.0.type_name)
            .finish()
    }
}
