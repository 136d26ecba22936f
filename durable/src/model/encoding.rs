//! An engine's settings for the values that it stores.

use std::fmt::Display;

use super::{Error, Failure};
use crate::round_trip::{Codec, Refusal, SecretKeys};

#[derive(Clone)]
pub(crate) struct Encoding {
    pub size_limit: usize,
    pub keys: SecretKeys,
}

impl Encoding {
    /// Encodes a caller's value. `what` names it in the error.
    pub fn encode<T>(&self, what: impl Display, codec: Codec<T>, value: &T) -> Result<String, Error> {
        self.with(what, |size_limit| (codec.encode)(value, size_limit))
    }

    /// The same with a function, which is given the size limit.
    pub fn with(
        &self,
        what: impl Display,
        encode: impl FnOnce(usize) -> Result<String, Refusal>,
    ) -> Result<String, Error> {
        let encoded = self.keys.apply(|| encode(self.size_limit));
        encoded.map_err(|refusal| Error::InvalidValue { what: what.to_string(), refusal })
    }

    pub fn failure(&self, json: &str) -> Result<Failure, String> {
        self.keys.apply(|| Failure::from_json(json))
    }

    /// Decodes a value that the run with this id has stored.
    pub fn decode<T>(&self, id: &str, codec: Codec<T>, json: &str) -> Result<T, Error> {
        self.keys.apply(|| (codec.decode)(json)).map_err(|reason| Error::Decode { id: id.to_owned(), reason })
    }
}
