//! How long the batches of a step wait for each other, and for locks.
//!
//! A batch waits for the one before only briefly, so that slow bodies can overlap. But those that overlap may need the same locks. If they
//! timed out and were divided, that would make for more transactions and longer waits, until every call went alone. So such a step gets longer
//! limits for a while.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

/// The longest that the next batch waits for the one before. Batches that take turns cannot deadlock each other.
const USUAL_TURN: Duration = Duration::from_millis(25);
const LONG_TURN: Duration = Duration::from_millis(200);
/// A batch that waits longer for a lock is divided, so that one call cannot hold up the others. It is also how two batches that lock the
/// same rows in different orders settle, long before Postgres would look for a deadlock.
pub(super) const USUAL_LOCK_WAIT: Duration = Duration::from_millis(100);
pub(super) const LONG_LOCK_WAIT: Duration = Duration::from_millis(800);
/// The long limits lapse, because the lock may have been the application's.
const LONG_LIMITS_LAST: Duration = Duration::from_secs(10);

/// The next batch of the step waits while this lives.
pub(in crate::worker) struct Turn {
    /// Whether an earlier turn had not ended when this one began.
    pub(super) overlaps: bool,
    pub(super) lock_wait: Duration,
    _under_way: Arc<()>,
    _end: oneshot::Sender<()>,
}

/// The turns of one step on one worker.
#[derive(Default)]
pub(super) struct Turns {
    lengthened_at: Mutex<Option<Instant>>,
    /// Each turn has a clone.
    under_way: Arc<()>,
}

impl Turns {
    /// Returns a turn, and the wait for the next one.
    pub fn begin(&self) -> (Turn, impl Future<Output = ()>) {
        let is_long = self.lengthened_at.lock().is_some_and(|at| at.elapsed() < LONG_LIMITS_LAST);
        let (limit, lock_wait) = if is_long { (LONG_TURN, LONG_LOCK_WAIT) } else { (USUAL_TURN, USUAL_LOCK_WAIT) };
        let ((_end, ended), overlaps) = (oneshot::channel(), Arc::strong_count(&self.under_way) > 1);
        let turn = Turn { overlaps, lock_wait, _under_way: self.under_way.clone(), _end };
        (turn, async move { drop(timeout(limit, ended).await) })
    }

    /// For when a batch that overlapped another has timed out on a lock.
    pub fn lengthen(&self) {
        *self.lengthened_at.lock() = Some(Instant::now());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_long_limits_lapse() {
        let turns = Turns::default();
        turns.lengthen();
        assert_eq!(turns.begin().0.lock_wait, LONG_LOCK_WAIT);
        *turns.lengthened_at.lock() = Some(Instant::now() - LONG_LIMITS_LAST);
        assert_eq!(turns.begin().0.lock_wait, USUAL_LOCK_WAIT);
    }

    #[test]
    fn a_turn_overlaps_only_one_that_has_not_ended() {
        let turns = Turns::default();
        assert_eq!([turns.begin().0, turns.begin().0].map(|turn| turn.overlaps), [false, true]);
        assert!(!turns.begin().0.overlaps);
    }
}
