//! Which branches of a workflow have yet to receive its run's cancellation.
//!
//! A cancellation fails the waits that the run has at that moment. A branch that is in a step then is *owed* it, and its next
//! operation fails instead. So is a branch around that one, until any branch inside it has received the cancellation.

use std::collections::HashMap;

use super::keys::paths;

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Received,
    /// One of its own operations was under way.
    Owed,
    /// An operation was under way in a branch inside it.
    OwedWithin,
}

/// The branches that the cancellation has met, by path.
#[derive(Default)]
pub(super) struct OpenBranches(HashMap<String, Standing>);

impl OpenBranches {
    /// Notes that an operation of this branch was under way when the cancellation came, and has ended without it.
    pub fn note_missed(&mut self, path: &str) {
        for outer in paths(path) {
            self.0.entry(outer.to_owned()).or_insert(Standing::OwedWithin);
        }
        self.0.insert(path.to_owned(), Standing::Owed);
    }

    /// The branch, this one or one around it, on whose behalf an operation here must fail.
    pub fn owed_around<'p>(&self, path: &'p str) -> Option<&'p str> {
        if self.0.is_empty() {
            return None;
        }
        let (nearest, standing) = paths(path).filter_map(|outer| Some((outer, self.0.get(outer)?))).last()?;
        (*standing != Standing::Received).then_some(nearest)
    }

    /// Notes that an operation of this branch has failed with the cancellation.
    pub fn note_received(&mut self, path: &str) {
        let owed = self.owed_around(path);
        for outer in paths(path)
            .filter(|outer| Some(*outer) == owed || self.0.get(*outer) != Some(&Standing::Owed))
            .collect::<Vec<_>>()
        {
            self.0.insert(outer.to_owned(), Standing::Received);
        }
    }
}
