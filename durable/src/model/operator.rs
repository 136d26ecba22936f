//! Who takes an action, and why.
#![cfg_attr(not(feature = "admin"), allow(dead_code))]

use uuid::Uuid;

use super::id;
use crate::Error;

/// Who acts, and why.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Operator {
    pub(crate) name: String,
    pub(crate) reason: Option<String>,
    pub(crate) dedupe_key: Option<String>,
}

impl Operator {
    /// A person or a program, in up to 256 bytes. The name is recorded as it is given.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), reason: None, dedupe_key: None }
    }

    /// Says why, in up to 1,024 bytes.
    pub fn because(mut self, reason: impl Into<String>) -> Self {
        self.reason = Some(reason.into());
        self
    }

    /// Makes it safe to repeat a call whose answer was lost. Under one key, the same action with the same arguments is done only once
    /// to the same run, queue, schedule or workflow, for as long as its record is kept. A key has up to 256 bytes.
    pub fn dedupe_key(mut self, key: impl Into<String>) -> Self {
        self.dedupe_key = Some(key.into());
        self
    }

    /// Whom an action is recorded under if its caller names nobody.
    pub(crate) fn application() -> Self {
        Self::new("application")
    }

    /// The id under which to record the action that these words describe.
    pub(crate) fn action_id(&self, words: &[&str]) -> Uuid {
        let Some(key) = &self.dedupe_key else { return Uuid::now_v7() };
        let with_word = |id: Uuid, word: &&str| Uuid::new_v5(&id, word.as_bytes());
        words.iter().fold(with_word(Uuid::nil(), &key.as_str()), with_word)
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        id::check_key("operator's name", &self.name)?;
        self.dedupe_key.iter().try_for_each(|key| id::check_key("deduplication key", key))?;
        self.reason.iter().try_for_each(|reason| id::check("reason", reason))
    }
}
