//! Where each branch of a replay stands in the run's history, and so which checkpoints lie ahead of an operation.
//!
//! A checkpoint lies ahead of an operation if the replay has not reached it, and it was recorded after the one that the replay
//! reached last in its branch. That must be the operation's own branch, or one around it. Or it is a branch beside those that
//! the replay has not entered yet. The checkpoints of a branch that runs concurrently say nothing about this one.

use std::collections::{BTreeMap, HashMap};

use super::keys::paths;
use crate::model::{Checkpoint, Timing};

/// How many of the last checkpoints in each branch one question looks at. This keeps a long catch-up linear.
const LOOKED_AT: usize = 64;

#[derive(Default)]
pub(super) struct Positions {
    /// For the path of each branch that the replay has entered, the number of the checkpoint that it last reached in there.
    reached: HashMap<String, i64>,
    /// For each path, the keys of the unreached checkpoints in there, by number. It is built when it is first needed, and an
    /// entry that no longer counts is removed when it is next met.
    unreached: Option<HashMap<String, BTreeMap<i64, String>>>,
}

impl Positions {
    /// Notes a call. `number` is that of its checkpoint, unless it has none or was late.
    pub fn note_call(&mut self, key: &str, number: Option<i64>) {
        for path in paths(key) {
            match self.reached.get_mut(path) {
                Some(position) => *position = number.unwrap_or(*position),
                None => drop(self.reached.insert(path.to_owned(), number.unwrap_or(0))),
            }
        }
    }

    /// Whether the replay has not yet gone past this unreached checkpoint.
    pub fn is_ahead(&self, key: &str, number: i64) -> bool {
        number > paths(key).map_while(|path| self.reached.get(path)).last().copied().unwrap_or(0)
    }

    /// The keys of the last few checkpoints that lie ahead of the operation with this key.
    pub fn ahead_of<'c>(&mut self, key: &str, checkpoints: &'c HashMap<String, Checkpoint>) -> Vec<&'c str> {
        let mut ahead = Vec::new();
        if checkpoints.is_empty() {
            return ahead;
        }
        let index = self.unreached.get_or_insert_with(|| by_path(checkpoints));
        for path in paths(key) {
            let (Some(entries), mut stale) = (index.get_mut(path), Vec::new()) else { break };
            let (position, enough) = (self.reached.get(path).copied().unwrap_or(0), ahead.len() + LOOKED_AT);
            for (number, other) in entries.iter().rev().take_while(|(number, _)| **number > position) {
                let inner_branch = paths(other).find(|inner| inner.len() > path.len());
                match checkpoints.get_key_value(other) {
                    Some((other, _)) if inner_branch.is_none_or(|inner| !self.reached.contains_key(inner)) => {
                        ahead.push(other)
                    }
                    _ => stale.push(*number),
                }
                if ahead.len() == enough {
                    break;
                }
            }
            stale.iter().for_each(|number| drop(entries.remove(number)));
        }
        ahead
    }
}

/// A late checkpoint's number says when it was written, and not where it stands, so those are left out.
fn by_path(checkpoints: &HashMap<String, Checkpoint>) -> HashMap<String, BTreeMap<i64, String>> {
    let mut index = HashMap::<String, BTreeMap<i64, String>>::new();
    for (key, checkpoint) in checkpoints {
        if let (Some(number), Timing::OnTime) = (checkpoint.number, checkpoint.timing()) {
            paths(key).for_each(|path| drop(index.entry(path.to_owned()).or_default().insert(number, key.clone())));
        }
    }
    index
}
