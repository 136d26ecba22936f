//! The values that failures carry.

use std::error::Error;
use std::fmt;

use serde_json::value::RawValue;

use super::Failure;
use crate::model::text::storable;
use crate::model::{Stall, current_workflow};
use crate::round_trip::{self, RoundTrip};

const LARGEST_VALUE: usize = 1 << 20;

/// An error that a [`Failure`] carries to its caller as a value, across a crash too.
///
/// Derive it for your own error type. A step that fails with that type is retried as its options say, and the workflow gets the
/// last error back from [`Failure::downcast`]. So it does if the step has passed the error on with `?`, or as the source of another.
///
/// ```
/// use durable::{Ctx, Failure, RoundTrip, TypedFailure, step, workflow};
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Debug, thiserror::Error, Serialize, Deserialize, RoundTrip, TypedFailure)]
/// enum GatewayError {
///     #[error("the card was declined with code {code}")]
///     Declined { code: u16 },
///     #[error("the gateway is busy")]
///     Busy,
/// }
///
/// #[step(retries = 5, retry_if = |error| matches!(error, GatewayError::Busy))]
/// async fn charge() -> Result<(), GatewayError> {
///     Err(GatewayError::Declined { code: 51 })
/// }
///
/// #[workflow]
/// async fn pay(cx: &mut Ctx<'_>) -> Result<bool, Failure> {
///     match charge(cx).await {
///         Err(failure) if matches!(failure.downcast(), Some(GatewayError::Declined { .. })) => Ok(false),
///         charged => charged.map(|()| true),
///     }
/// }
/// ```
///
/// The derive stores the value under the type's name, or under the one in `#[failure(name = "..")]`. It takes `crate = path` there
/// too. If the trait is implemented by hand, or the type is generic, the value is kept only where the type is the very error of a
/// step or a workflow, or is passed to [`Failure::typed`].
pub trait TypedFailure: RoundTrip + fmt::Display {
    /// What the value is stored under. Keep it when you rename or move the type.
    const NAME: &'static str;
}

/// Gives an error's value, if the error is of one particular type.
pub type FindValue = fn(&(dyn Error + 'static)) -> Option<TypedValue>;

/// A function for each type in the executable that derives [`TypedFailure`].
#[durable_postgres_macros::versioned]
#[linkme::distributed_slice]
#[allow(unsafe_code, reason = "the slice is gathered by the linker, from a section of its own")]
pub static TYPED_FAILURES: [FindValue];

/// A [`TypedFailure`]'s name, and its JSON or the reason why it cannot be stored.
#[derive(Debug)]
pub struct TypedValue(&'static str, Result<Box<RawValue>, String>);

impl TypedValue {
    #[allow(missing_docs)]
    pub fn of<T: TypedFailure>(value: &T) -> Self {
        let encoded = round_trip::encode(value, LARGEST_VALUE).map_err(|refusal| refusal.to_string());
        Self(T::NAME, encoded.and_then(|json| RawValue::from_string(json).map_err(|error| error.to_string())))
    }

    /// The value of this error, not of its sources, if its type derives [`TypedFailure`].
    pub(crate) fn find(error: &(dyn Error + 'static)) -> Option<Self> {
        TYPED_FAILURES.iter().find_map(|find| find(error))
    }
}

impl Failure {
    /// A permanent failure that carries a value, which [`downcast`](Self::downcast) gives back.
    ///
    /// A value that does not survive the round trip, or exceeds 1 MiB, is left out, and the reason is
    /// added to the failure's causes.
    pub fn typed<T: TypedFailure>(value: T) -> Self {
        Self::permanent(value.to_string()).with_value(Some(TypedValue::of(&value)))
    }

    /// Gives the failure this value, if it is one, in place of any that an inner error gave it.
    pub(crate) fn with_value(self, value: Option<TypedValue>) -> Self {
        let Some(TypedValue(name, json)) = value else { return self };
        self.edit(|record| match json {
            Ok(json) => (record.type_name, record.value) = (Some(storable(name)), Some(json)),
            Err(why) => {
                let cause = storable(&format!("its `{name}` value cannot be stored: {why}"));
                record.causes.retain(|earlier| *earlier != cause);
                record.causes.push(cause);
            }
        })
    }

    /// The [`TypedFailure`] that this carries, if it has `T`'s name.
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
        let decode = || round_trip::decode(json);
        self.0.keys.as_ref().map_or_else(decode, |keys| keys.apply(decode)).inspect_err(undecodable).ok()
    }
}
