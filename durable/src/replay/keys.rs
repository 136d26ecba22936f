//! Step keys: `charge`, `charge#2`, `flight/book`.
//!
//! A key is the branch path, the step's name, and a count from its second use. Names cannot hold `/`, `#`,
//! `%` or `@`, and branch keys have them escaped, so two different uses never share a key, and `@` is free
//! for records that are not steps. This is a stored format.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

/// The limit on a branch path, in bytes. A child's id contains a key, so the longest id must also have room for a name
/// of 128 bytes, a count, and the id's prefix.
const LONGEST_PATH: usize = 768;

/// Hands out the keys of one context.
#[derive(Debug, Default)]
pub(crate) struct Keys {
    /// Empty, or ends in `/`.
    path: Arc<str>,
    steps: HashMap<String, u64>,
    branches: HashMap<String, u64>,
}

impl Keys {
    pub fn step(&mut self, name: &str) -> String {
        counted(format!("{}{name}", self.path), self.steps.entry(name.to_owned()).or_default())
    }

    pub fn path(&self) -> &Arc<str> {
        &self.path
    }

    pub fn has_used(&self, name: &str) -> bool {
        self.steps.contains_key(name)
    }

    pub fn branch(&mut self, key: &str) -> Self {
        self.branch_as(escape(key))
    }

    /// A branch whose key is escaped already, or is a [`record_name`].
    pub fn branch_as(&mut self, key: String) -> Self {
        let path = counted(format!("{}{key}", self.path), self.branches.entry(key).or_default());
        Self { path: (shortened(path, LONGEST_PATH) + "/").into(), ..Self::default() }
    }
}

/// The name of one of the engine's own records, such as `@sleep:cool_off`.
pub(crate) fn record_name(kind: &str, name: &str) -> String {
    format!("@{kind}:{}", shortened(escape(name), 128))
}

/// Replaces the end of a text that is too long with a hash of the whole. [`escape`] never produces `%~`, so a shortened
/// text cannot equal one that was not shortened.
fn shortened(mut text: String, longest: usize) -> String {
    if text.len() > longest {
        let digest = blake3::hash(text.as_bytes()).to_hex();
        text.truncate(text.floor_char_boundary(longest / 2));
        text.push_str("%~");
        text.push_str(&digest[..32]);
    }
    text
}

fn counted(mut key: String, uses: &mut u64) -> String {
    *uses += 1;
    if *uses > 1 {
        let _ = write!(key, "#{uses}");
    }
    key
}

fn escape(key: &str) -> String {
    let mut escaped = String::with_capacity(key.len());
    for c in key.chars() {
        if matches!(c, '/' | '#' | '%' | '@') || c.is_ascii_control() {
            let _ = write!(escaped, "%{:02X}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// A key's path and name.
pub(crate) fn split(key: &str) -> (&str, &str) {
    let (path, last) = key.split_at(key.rfind('/').map_or(0, |slash| slash + 1));
    (path, last.split_once('#').map_or(last, |(name, _)| name))
}

/// Whether a key is that of a later call of the same step, in the same branch.
#[cfg(feature = "admin")]
pub(crate) fn is_later_round(key: &str, other: &str) -> bool {
    let round = |key: &str| {
        let (path, name) = split(key);
        key[path.len() + name.len()..].strip_prefix('#').map_or(Some(1), |round| round.parse::<u64>().ok())
    };
    split(key) == split(other) && round(key).zip(round(other)).is_some_and(|(round, other)| round > other)
}

/// The paths of the branches that a key or a path is in, from the outermost, which is empty.
pub(super) fn paths(key: &str) -> impl Iterator<Item = &str> {
    std::iter::once("").chain(key.match_indices('/').map(|(slash, _)| &key[..=slash]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uses_are_counted_from_the_second() {
        let mut keys = Keys::default();
        assert_eq!([keys.step("a"), keys.step("b"), keys.step("a")], ["a", "b", "a#2"]);
        assert_eq!(keys.branch("a").step("a"), "a/a");
        assert_eq!(keys.branch("a").branch("b").step("c"), "a#2/b/c");
        assert_eq!(split("a#2/b/c#3"), ("a#2/b/", "c"));
    }

    #[test]
    fn a_branch_key_cannot_pass_for_a_path_or_a_count() {
        let mut keys = Keys::default();
        assert_eq!(keys.branch("a/b#2%@\0é").step("s"), "a%2Fb%232%25%40%00é/s");
        assert_eq!(keys.branch("").step("s"), "/s");
    }

    #[test]
    fn long_paths_are_shortened_and_stay_distinct() {
        let long = "é".repeat(2000);
        let mut keys = Keys::default();
        let first = keys.branch(&long).branch(&long).step("s");
        let second = keys.branch(&long).branch(&long).step("s");
        assert_ne!(first, second);
        assert!(first.len() + 128 + 21 + 64 <= crate::model::id::LONGEST_ID);
    }
}
