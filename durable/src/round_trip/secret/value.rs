//! [`Secret`], and its serde impls. None of their errors quotes the value.

use std::fmt;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

use super::{KEYS, PREFIX, lack_of_key};
use crate::round_trip::private::{Compound, Shapes, StoredShape};
use crate::round_trip::{MAX_SIZE_LIMIT, RoundTrip, decode, encode, walk};

/// A value that is encrypted before it leaves the process, with the engine's [`secret_key`](crate::Builder::secret_key).
///
/// It can be anywhere in an input, a result, a signal or any other stored value. The engine never shows it, and it does not count
/// towards the hash of a step's arguments. Only the engine can serialize it.
///
/// ```
/// use durable::{Ctx, Failure, Secret, step, workflow};
/// # async fn authorize(_: &str) -> std::io::Result<String> { Ok(String::new()) }
///
/// #[step]
/// async fn charge(card: &Secret<String>) -> std::io::Result<String> {
///     authorize(card.expose()).await
/// }
///
/// #[workflow]
/// async fn pay(cx: &mut Ctx<'_>, card: Secret<String>) -> Result<String, Failure> {
///     charge(cx, &card).await
/// }
///
/// assert_eq!(format!("{:?}", Secret::new("4242 4242 4242 4242".to_owned())), "Secret(..)");
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Secret<T>(T);

impl<T> Secret<T> {
    /// Wraps a value.
    pub fn new(value: T) -> Self {
        Self(value)
    }

    /// The value. Whatever is made from it, such as an error's message, is no longer protected.
    pub fn expose(&self) -> &T {
        &self.0
    }
}

impl<T> From<T> for Secret<T> {
    fn from(value: T) -> Self {
        Self(value)
    }
}

impl<T> fmt::Debug for Secret<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

impl<T: RoundTrip> RoundTrip for Secret<T> {
    type Shape = Compound;

    fn __describe(shapes: &mut Shapes) -> StoredShape {
        StoredShape::Secret(T::__describe(shapes).into())
    }
}

/// It is an object so that a build which expects a plain string cannot take the envelope for the value.
#[derive(Serialize, Deserialize)]
struct Stored {
    secret: String,
}

const NO_ENGINE: &str = "only a durable engine can serialize or deserialize a `Secret`";

impl<T: Serialize + DeserializeOwned> Serialize for Secret<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // A walk feeds hashes and messages, so it sees nothing. The content has a round trip of its own below.
        if walk::is_walking::<S>() {
            return serializer.serialize_str("[secret]");
        }
        let json = encode(&self.0, MAX_SIZE_LIMIT).map_err(|_| {
            ser::Error::custom("the content of a secret cannot be stored: `check_round_trip` on that content says why")
        })?;
        let secret = KEYS.try_with(|keys| keys.encrypt(&json)).unwrap_or(Err(NO_ENGINE)).map_err(ser::Error::custom)?;
        Stored { secret }.serialize(serializer)
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Secret<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let not_encrypted = || de::Error::custom("a secret is expected, and this value is not encrypted");
        let Stored { secret } = Stored::deserialize(deserializer).map_err(|_| not_encrypted())?;
        let envelope = secret.strip_prefix(PREFIX).ok_or_else(not_encrypted)?;
        let json = KEYS.try_with(|keys| keys.decrypt(envelope)).unwrap_or_else(|_| Err(NO_ENGINE.to_owned()));
        let json = json.map_err(de::Error::custom)?;
        let other_type = "the content of a secret is not of the type that is expected";
        decode(&json).map(Self).map_err(|why| de::Error::custom(lack_of_key(&why).unwrap_or(other_type)))
    }
}
