//! How long the batches of a step wait for each other, and for locks.
//!
//! A batch waits for the one before only briefly, so that slow bodies can overlap. But those that overlap may need the same locks. If they
//! timed out and were divided, that would make for more transactions and longer waits, until every call went alone. So such a step gets longer
//! limits, and keeps them for as long as its batches are that slow.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::timeout;

const USUAL_TURN: Duration = Duration::from_millis(25);
const LONGEST_TURN: Duration = Duration::from_millis(200);
/// A batch waits for a lock this many times as long as for its turn.
const TURNS_PER_LOCK_WAIT: u32 = 4;

/// A batch that waits longer for a lock is divided, so that one call cannot hold up the others. It is also how two batches that lock the
/// same rows in different orders settle, long before Postgres would look for a deadlock.
pub(super) const USUAL_LOCK_WAIT: Duration = USUAL_TURN.saturating_mul(TURNS_PER_LOCK_WAIT);
pub(super) const LONGEST_LOCK_WAIT: Duration = LONGEST_TURN.saturating_mul(TURNS_PER_LOCK_WAIT);

/// The next batch of the step waits while this lives.
pub(in crate::worker) struct Turn {
    /// Whether an earlier turn had not ended when this one began.
    pub(super) overlaps: bool,
    pub(super) lock_wait: Duration,
    _under_way: Arc<()>,
    _end: oneshot::Sender<()>,
}

/// The turns of one step on one worker.
pub(super) struct Turns {
    /// The longest that the next batch waits for the one before.
    limit: Mutex<Duration>,
    /// Each turn has a clone.
    under_way: Arc<()>,
}

impl Default for Turns {
    fn default() -> Self {
        Self { limit: Mutex::new(USUAL_TURN), under_way: Arc::default() }
    }
}

impl Turns {
    /// Returns a turn, and the wait for the next one.
    pub fn begin(&self) -> (Turn, impl Future<Output = ()>) {
        let ((_end, ended), limit) = (oneshot::channel(), *self.limit.lock());
        let (overlaps, lock_wait) = (Arc::strong_count(&self.under_way) > 1, limit * TURNS_PER_LOCK_WAIT);
        let turn = Turn { overlaps, lock_wait, _under_way: self.under_way.clone(), _end };
        (turn, async move { drop(timeout(limit, ended).await) })
    }

    /// For when a batch that overlapped another has timed out on a lock.
    pub fn lengthen(&self) {
        *self.limit.lock() = LONGEST_TURN;
    }

    /// The limit comes down a little at a time, because one batch may have been quick only for being small.
    pub fn note_commit(&self, took: Duration) {
        let limit = &mut *self.limit.lock();
        *limit = (took * 2).clamp(*limit * 3 / 4, *limit).max(USUAL_TURN);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limits_rise_only_when_told_to_and_fall_only_with_quick_batches() {
        let turns = Turns::default();
        let after_commits = |millis| {
            (0..10).for_each(|_| turns.note_commit(Duration::from_millis(millis)));
            turns.begin().0.lock_wait.as_millis()
        };
        assert_eq!(after_commits(500), 100);
        turns.lengthen();
        assert_eq!([500, 40, 500, 1].map(after_commits), [800, 320, 320, 100]);
    }

    #[test]
    fn a_turn_overlaps_only_one_that_has_not_ended() {
        let turns = Turns::default();
        assert_eq!([turns.begin().0, turns.begin().0].map(|turn| turn.overlaps), [false, true]);
        assert!(!turns.begin().0.overlaps);
    }
}
