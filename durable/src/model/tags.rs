//! Tags: pairs of a key and a value, by which runs are found. `sql/routines/tags.sql` has the same limits.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::Error;
use crate::model::id;

const MOST_TAGS: usize = 32;

/// The tags that a run is started with.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(crate) struct Tags(BTreeMap<String, String>);

impl Tags {
    pub fn set(&mut self, key: String, value: String) {
        self.0.insert(key, value);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The bytes of its keys and values.
    pub fn size(&self) -> usize {
        self.0.iter().map(|(key, value)| key.len() + value.len()).sum()
    }

    pub fn check(&self) -> Result<(), Error> {
        if self.0.len() > MOST_TAGS {
            return Err(Error::invalid("start", format!("has {} tags, and the limit is {MOST_TAGS}", self.0.len())));
        }
        self.0.iter().try_for_each(|(key, value)| check(key, value))
    }

    /// A JSON object, or `None` if there are no tags.
    pub fn to_json(&self) -> Option<String> {
        (!self.is_empty()).then(|| serde_json::Value::from_iter(self.0.clone()).to_string())
    }
}

/// A key has no `=`, so that `key=value` can be split at the first one.
pub(crate) fn check(key: &str, value: &str) -> Result<(), Error> {
    id::check_name("tag's key", key)?;
    if key.contains('=') {
        return Err(Error::invalid("tag's key", format!("is {key:?}, and must not hold \"=\"")));
    }
    if value.is_empty() { Ok(()) } else { id::check_key("tag's value", value) }
}

/// Splits `key=value`.
#[cfg(any(feature = "cli", feature = "dashboard"))]
pub(crate) fn parse(text: &str) -> Result<(String, String), Error> {
    let (key, value) = text.split_once('=').ok_or_else(|| Error::invalid("tag", "must be written as KEY=VALUE"))?;
    check(key, value).map(|()| (key.to_owned(), value.to_owned()))
}

/// The builder method of a type that has its [`Tags`] in this field.
macro_rules! tag_method {
    ($($field:ident).+) => {
        /// Gives the run a tag, by which it can be found. Call it again for another key. A run has up to 32 tags. A key has 1
        /// to 128 bytes and no `=`, and a value has up to 256 bytes.
        ///
        /// A start that finds an existing run leaves that run's tags as they are. A child does not inherit its parent's.
        pub fn tag(mut self, key: impl Into<String>, value: impl std::fmt::Display) -> Self {
            self.$($field).+.set(key.into(), value.to_string());
            self
        }
    };
}
pub(crate) use tag_method;
