//! The idempotency keys that a fork shares with the run that it was forked from.
//!
//! A step of the original may have had its effect without getting a checkpoint. If that step does not depend on what the fork
//! does again, the fork's execution of it is a repeat like one after a crash, and must have the same key.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use uuid::Uuid;

use crate::model::Checkpoint;
use crate::replay::keys::paths;

/// The key of the record that `note_original` in the SQL writes. It lists the original, the original's own original, and so on.
const FORK: &str = "@fork";

#[derive(Deserialize)]
struct Original {
    run_id: Uuid,
    /// The key of the step that the fork is from.
    chosen: String,
    /// The highest number among the checkpoints that were copied from it.
    through: i64,
    /// The keys of the steps that are to have their effect again.
    renewed: HashSet<String>,
    /// The paths of the branches whose compensations have run, and may have undone a step that has no checkpoint.
    compensated: HashSet<String>,
    /// Whether it may have been stopped in the middle of a step.
    was_cut_short: bool,
    /// The keys of the checkpoints that were copied from it, and the paths of their branches.
    #[serde(skip)]
    copied: HashSet<String>,
}

/// What a fork knows of the runs that it comes from.
pub(super) struct Originals(Vec<Original>);

impl Original {
    /// Whether the original may have made this call, as it is made now.
    fn may_have_made(&self, key: &str, seen: i64) -> bool {
        if self.renewed.contains(key) || paths(key).any(|path| self.compensated.contains(path)) {
            return false;
        }
        seen <= self.through || self.is_beside_chosen(key)
    }

    /// Whether the key is in a branch that does not depend on the chosen step's. That is one of which something was copied, or one
    /// that begins with the same step.
    fn is_beside_chosen(&self, key: &str) -> bool {
        let mut chosen = paths(&self.chosen);
        let Some((own, other)) = paths(key).map(|own| (own, chosen.next())).find(|(own, other)| Some(*own) != *other)
        else {
            return false;
        };
        let counterpart = other.map(|other| format!("{other}{}", &key[own.len()..]));
        self.copied.contains(own)
            || counterpart.is_some_and(|it| {
                !key[own.len()..].contains('/') && (self.copied.contains(&it) || self.renewed.contains(&it))
            })
    }
}

impl Originals {
    /// Takes the record out of a history. `None` if the run is no fork.
    pub fn take(checkpoints: &mut HashMap<String, Checkpoint>) -> Option<Self> {
        let mut originals: Vec<Original> = serde_json::from_str(checkpoints.remove(FORK)?.content.text()).ok()?;
        for original in &mut originals {
            let copied =
                checkpoints.iter().filter(|(_, it)| it.number.is_some_and(|number| number <= original.through));
            original.copied = copied.flat_map(|(key, _)| paths(key).chain([key.as_str()])).map(str::to_owned).collect();
        }
        Some(Self(originals))
    }

    fn callers(&self, key: &str, seen: i64) -> impl Iterator<Item = &Original> {
        self.0.iter().take_while(move |original| original.may_have_made(key, seen))
    }

    /// The `run_id` of the earliest original that may have made this call.
    pub fn first_caller(&self, key: &str, seen: i64) -> Option<Uuid> {
        self.callers(key, seen).last().map(|original| original.run_id)
    }

    /// Whether an original may have been stopped in the middle of this call.
    pub fn may_have_begun(&self, key: &str, seen: i64) -> bool {
        self.callers(key, seen).any(|original| original.was_cut_short && seen <= original.through)
    }
}
