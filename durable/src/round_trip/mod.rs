//! Makes sure that a value which is stored as jsonb comes back unchanged. This module is the bottom layer, and knows
//! nothing of the rest of the library.
//!
//! There are two checks. At compile time, [`RoundTrip`] refuses the types that lose data by construction. At run time,
//! [`encode`] makes a dry run of storing one value and reading it back, before the value is written:
//!
//! ```text
//! value --serde_json--> text --jsonb model--> stored text --serde_json--> returned value
//!   |                                                                          |
//!   +--walk--> tape ======================== compare ============ tape <--walk-+
//! ```
//!
//! A tape is a recording of a value in serde's data model. The check compares tapes and not JSON, because in JSON
//! `Some(None)` and `None` look alike.

mod blob;
mod codec;
mod compare;
#[cfg(feature = "rust_decimal")]
mod decimal;
mod fingerprint;
mod impls;
mod jsonb;
mod path;
pub mod private;
mod refusal;
mod render;
mod sample;
pub(crate) mod secret;
pub(crate) mod stored_shape;
mod tape;
mod walk;
mod wrappers;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use blob::Blob;
pub use codec::Codec;
pub(crate) use codec::{decode, encode};
#[cfg(feature = "admin")]
pub(crate) use jsonb::check_limits;
pub use refusal::Refusal;
pub(crate) use sample::sample;
#[cfg(feature = "secret")]
pub use secret::Secret;
pub(crate) use secret::SecretKeys;
pub use wrappers::{Unchecked, Verbatim};

/// The most bytes of JSON that one value may take, unless the engine is given another limit.
pub(crate) const DEFAULT_SIZE_LIMIT: usize = 32 << 20;

/// The highest size limit that can be set. Postgres cannot parse an array of more than 2^24 elements, and each element
/// takes three bytes or more. Text of this size also fits jsonb's 256 MiB, whatever it holds.
pub(crate) const MAX_SIZE_LIMIT: usize = 3 << 24;

/// The most values in one value's JSON, at all levels together. Postgres needs about 120 bytes of memory for each while it
/// parses them, however short they are.
const ELEMENT_LIMIT: usize = 4_000_000;

/// The deepest nesting of arrays and objects that serde_json decodes.
const DEPTH_LIMIT: usize = 127;

/// A type that can be stored as jsonb and read back as it was.
///
/// Step results, workflow inputs and outputs, signal payloads and progress need it. Derive it beside serde's
/// traits:
///
/// ```
/// use durable::RoundTrip;
/// use serde::{Deserialize, Serialize};
///
/// #[derive(Serialize, Deserialize, RoundTrip)]
/// struct Order {
///     id: i64,
///     note: Option<String>,
/// }
/// ```
///
/// Types that lose data by construction do not compile:
///
/// - `Option` of anything that can itself be `null`, such as `()` or another `Option`;
/// - maps whose keys are not strings, numbers, booleans or enums without fields;
/// - `HashMap` and `HashSet`, which iterate in another order on every replay;
/// - references;
/// - serde's `untagged` and `skip`, and names that are written one way and read another.
///
/// What depends on the value, such as a NaN or a NUL, is checked before each write.
/// [`check_round_trip`] runs that check by itself.
///
/// In generic code, bound the type that is stored: `where Option<T>: RoundTrip`.
///
/// # Attributes of the derive
///
/// | Attribute | On | Meaning |
/// |---|---|---|
/// | `#[durable(unchecked)]` | a field, variant or type | leaves it to the run-time check alone |
/// | `#[durable(bound = "T: RoundTrip")]` | a type | replaces the inferred `where` clause |
/// | `#[durable(crate = path)]` | a type | names this crate, if it is not `::durable` |
///
/// The derive is the only supported way to implement this trait. For a type with hand-written
/// serde impls, put `#[durable(unchecked)]` on the type. For another crate's, use [`Unchecked`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not known to survive being stored as jsonb",
    label = "this needs `{Self}: RoundTrip`",
    note = "if the type is yours, add `#[derive(Serialize, Deserialize, RoundTrip)]` to it",
    note = "for chrono, time, jiff, rust_decimal, bytes, url, indexmap or sqlx's `Json`, turn on that feature of `durable-postgres`",
    note = "otherwise wrap it in `durable::Unchecked`, or mark the field `#[durable(unchecked)]`, to rely on the run-time check alone"
)]
pub trait RoundTrip: Serialize + DeserializeOwned {
    /// What the type looks like in JSON, which decides whether it can be in an `Option` or a key.
    #[doc(hidden)]
    type Shape;

    /// Never called. The derive asserts here that its fields' types are `RoundTrip`, because on a recursive type the
    /// same bounds in a `where` clause would be cyclic.
    #[doc(hidden)]
    fn __assert_fields() {}

    /// How the type is stored, for a manifest.
    #[doc(hidden)]
    fn __describe(_: &mut stored_shape::Shapes) -> stored_shape::StoredShape {
        stored_shape::StoredShape::unchecked::<Self>()
    }
}

/// Runs the check that precedes every write, with the default size limit of 32 MiB, and returns the
/// value's JSON exactly as Postgres would print it. It needs no database, so it suits unit tests. A `Secret` is
/// encrypted with a key that is then thrown away.
///
/// ```
/// let json = durable::check_round_trip(&vec![Some(0.5), None])?;
/// assert_eq!(json, "[0.5, null]");
///
/// let refusal = durable::check_round_trip(&vec![Some(f64::NAN)]).unwrap_err();
/// assert!(refusal.to_string().starts_with("at `[0]`, NaN would come back as null"));
/// # Ok::<(), durable::Refusal>(())
/// ```
///
/// # Errors
///
/// If the value would come back changed or not at all, or is too large or too deep.
pub fn check_round_trip<T: RoundTrip>(value: &T) -> Result<String, Refusal> {
    SecretKeys::throwaway().apply(|| encode(value, DEFAULT_SIZE_LIMIT))
}
