//! Bytes that are stored compactly.

use std::fmt;
use std::ops::{Deref, DerefMut};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::RoundTrip;
use super::private::{Scalar, Shapes, StoredShape};

/// Bytes that are stored as one Base64 string. A `Vec<u8>` is stored as an array of numbers, which takes over three times as much
/// JSON, and nine times as much jsonb.
///
/// In SQL, `decode(output #>> '{}', 'base64')` gives the bytes.
///
/// ```
/// use durable::{Blob, check_round_trip};
///
/// let pdf = Blob::from(b"%PDF-1.7".to_vec());
/// assert_eq!(check_round_trip(&pdf)?, r#""JVBERi0xLjc=""#);
/// # Ok::<(), durable::Refusal>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Blob(pub Vec<u8>);

impl RoundTrip for Blob {
    type Shape = Scalar;

    fn __describe(_: &mut Shapes) -> StoredShape {
        StoredShape::leaf("Blob")
    }
}

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut text = String::deserialize(deserializer)?;
        // Postgres's `encode` breaks its output into lines.
        text.retain(|c| c != '\n');
        BASE64_STANDARD.decode(text).map(Self).map_err(|why| de::Error::custom(format_args!("it is not Base64: {why}")))
    }
}

impl From<Vec<u8>> for Blob {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl From<Blob> for Vec<u8> {
    fn from(Blob(bytes): Blob) -> Self {
        bytes
    }
}

impl AsRef<[u8]> for Blob {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Deref for Blob {
    type Target = Vec<u8>;

    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for Blob {
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Blob({} bytes)", self.0.len())
    }
}
