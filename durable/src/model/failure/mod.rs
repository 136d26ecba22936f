//! What steps and workflows fail with.

mod chain;
mod typed;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use chain::{FailureError, IntoFailure};
pub use typed::{FindValue, TYPED_FAILURES, TypedFailure, TypedValue};

use crate::model::text::storable;
use crate::model::{Interruption, LONGEST_WAIT, Stall};
use crate::round_trip::SecretKeys;

/// What a step or a workflow fails with.
///
/// A failure is recorded like a value, and the workflow always gets the recorded one, so it is the same on
/// the first pass and on every replay. It keeps the text of the error that it was made from and of that
/// error's sources. Of their types it keeps only a [`TypedFailure`], which is how a workflow branches on a cause.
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
    /// The step began and was cut off: by a crash or an operator if it is `at_most_once`, or by a [hook](crate::Hooks::around_step). A plain
    /// step's effect may have happened.
    Interrupted = 8,
    /// A kind from a newer release. A workflow is never given one.
    #[doc(hidden)]
    #[serde(other)]
    // serde needs this to come last, and it keeps the number that it was released with.
    Unknown = 7,
}

/// Adds [`Failure::context`] to a `Result`.
///
/// ```
/// use durable::{Ctx, Failure, FailureContext, step, workflow};
/// # #[step] async fn charge(month: u32) -> Result<(), Failure> { Ok(()) }
///
/// #[workflow]
/// async fn renew(cx: &mut Ctx<'_>, month: u32) -> Result<(), Failure> {
///     charge(cx, month).await.context(format!("could not bill month {month}"))
/// }
/// ```
pub trait FailureContext {
    /// Gives the failure, if there is one, this context.
    #[must_use]
    fn context(self, context: impl fmt::Display) -> Self;
}

impl<T> FailureContext for Result<T, Failure> {
    fn context(self, context: impl fmt::Display) -> Self {
        self.map_err(|failure| failure.context(context))
    }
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
    /// Set if the step cannot run until something is put right. If the step returns the failure, its run stalls instead.
    #[serde(skip)]
    stall: Option<Stall>,
    /// The keys of the engine that read it, for the secrets in its value.
    #[serde(skip)]
    keys: Option<SecretKeys>,
}

impl Failure {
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
            stall: None,
            keys: None,
        }))
    }

    pub(crate) fn cancelled() -> Self {
        Self::permanent(Self::new(FailureKind::Cancelled, "the run was cancelled"))
    }

    pub(crate) fn stalling(stall: Stall) -> Self {
        Self::new(FailureKind::Error, &stall.reason).edit(|record| record.stall = Some(stall))
    }

    pub(crate) fn timed_out(after: Duration) -> Self {
        Self::new(FailureKind::Timeout, &format!("the step timed out after {after:?}"))
    }

    /// This failure, which a hook gives in place of a step's own. It keeps all that decides whether the step is retried.
    pub(crate) fn in_place_of(self, Self(own): &Self) -> Self {
        self.edit(|record| {
            record.kind = if own.kind == FailureKind::Error { record.kind } else { own.kind };
            record.permanent |= own.permanent;
            record.retry_after = record.retry_after.or(own.retry_after);
            if record.type_name.is_none() {
                (record.type_name, record.value) = (own.type_name.clone(), own.value.clone());
            }
            record.interruption = own.interruption;
            record.stall.clone_from(&own.stall);
        })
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

    /// The opposite of [`permanent`](Self::permanent): a failure that the step's options may retry, even a [`typed`](Self::typed) one.
    pub fn retryable(error: impl Into<Failure>) -> Self {
        error.into().edit(|record| record.permanent = false)
    }

    /// Makes this the message, and the old message the first cause. The kind, the value and all else stay.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        self.edit(|record| {
            record.causes.insert(0, std::mem::replace(&mut record.message, storable(&context.to_string())));
        })
    }

    /// Whether the run itself was stopped: it was cancelled, passed its deadline, or was terminated or superseded. The
    /// [cancellation of a child](FailureKind::ChildCancelled) does not count.
    pub fn is_cancelled(&self) -> bool {
        matches!(self.kind(), FailureKind::Cancelled | FailureKind::Terminated | FailureKind::Superseded)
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

    pub(crate) fn stall(&self) -> Option<&Stall> {
        self.0.stall.as_ref()
    }

    pub(crate) fn interruption(&self) -> Option<Interruption> {
        self.0.interruption
    }

    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string(&*self.0).expect("a record holds only strings, flags and valid JSON")
    }

    pub(crate) fn from_json(json: &str) -> Result<Self, String> {
        let record: Record = serde_json::from_str(json).map_err(|error| error.to_string())?;
        Ok(Self(Arc::new(Record { keys: record.value.as_ref().and_then(|_| SecretKeys::current()), ..record })))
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
