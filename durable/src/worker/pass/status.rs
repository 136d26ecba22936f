//! The status that a held run shows in the database, `running` or `waiting`. It also decides whether the run counts
//! against its queue's limit.
//!
//! Most runs show `waiting` only once a wait has lasted a while, and go on afterwards without waiting for the status to
//! change back. A run that must yield its slot shows `waiting` at once, to free the queue's slot, and begins no step
//! until it has the slot back.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use super::{Done, Pass};
use crate::store::Backoff;

/// How long a run keeps asking for its queue's slot from memory, for each operation that a replay would repeat. After that
/// it is released, and waits for its turn in the queue.
const ASK_PER_OPERATION: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct ShownStatus {
    shown: watch::Sender<Shown>,
    /// Numbers the status writes, so that a delayed one cannot undo a later one.
    changes: AtomicI32,
    /// The list of waits that was last written with the status.
    awaits: Mutex<Option<Arc<str>>>,
    /// While the queue refuses the run its slot, until when it asks again, and how often.
    asking: Mutex<Option<(Instant, Backoff)>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Shown {
    #[default]
    Running,
    Waiting,
    /// The run asked for its slot back and the queue has none, so the pass must end.
    NoQueueSlot,
}

impl ShownStatus {
    pub fn shown(&self) -> Shown {
        *self.shown.borrow()
    }
}

impl Pass<'_> {
    /// Waits until the run has what a step needs: a slot in this worker, and one in its queue.
    pub async fn take_slot(&self) {
        self.residency.take_slot(self.worker).await;
        if self.waker.must_yield_slot() {
            let _ = self.status.shown.subscribe().wait_for(|shown| *shown == Shown::Running).await;
        }
    }

    /// Returns the write that brings the status up to date, if one is needed.
    pub(super) fn show_status(&self, has_waited_long: bool) -> Option<BoxFuture<'_, Result<(), Done>>> {
        let waiting = if self.waker.must_yield_slot() { !self.residency.has_slot() } else { has_waited_long };
        match (self.status.shown(), waiting) {
            // Change the status in memory first, so that no step begins on a slot that is being given up.
            (Shown::Running, true) => self.status.shown.send_replace(Shown::Waiting),
            (Shown::Waiting, false) => Shown::Waiting,
            (Shown::Waiting, true) if has_waited_long && *self.status.awaits.lock() != self.awaits() => Shown::Waiting,
            _ => return None,
        };
        Some(self.write_status(waiting).boxed())
    }

    pub(super) fn awaits(&self) -> Option<Arc<str>> {
        self.run.replay.awaits(&self.run.fence.build)
    }

    async fn write_status(&self, waiting: bool) -> Result<(), Done> {
        let (worker, change) = (self.worker, self.status.changes.fetch_add(1, Relaxed).saturating_add(1));
        let awaits = self.awaits().filter(|_| waiting);
        self.status.awaits.lock().clone_from(&awaits);
        let show = || worker.store.show_status(&self.run.fence, waiting, change, awaits.as_deref());
        let has_slot = self.retry("show the run's status", show).await?.ok_or_else(|| self.mark_lost())?;
        if waiting {
            if self.waker.must_yield_slot() {
                worker.wakeups.due.notify_one();
            }
        } else if has_slot {
            self.status.asking.lock().take();
            self.status.shown.send_replace(Shown::Running);
        } else if self.activity.lock().has_steps_to_finish() {
            // The pass cannot end while a step is under way.
            sleep(worker.settings.poll_interval).await;
        } else if !self.pause_before_asking_again().await {
            self.status.shown.send_replace(Shown::NoQueueSlot);
        }
        Ok(())
    }

    /// Waits in memory for a moment, and then for a slot in this worker. Returns false if the run should be released instead.
    ///
    /// A parent's children take its queue's slots all the time. If it were released each time, it would be replayed once
    /// for every few children.
    async fn pause_before_asking_again(&self) -> bool {
        let worker = self.worker;
        let (until, pause) = {
            let mut asking = self.status.asking.lock();
            let (until, backoff) = asking.get_or_insert_with(|| {
                let operations = u32::try_from(self.run.replay.ops_made()).unwrap_or(u32::MAX);
                (Instant::now() + ASK_PER_OPERATION * operations, Backoff::up_to(worker.settings.poll_interval))
            });
            (*until, backoff.next())
        };
        if Instant::now() + pause >= until || !self.residency.wait_in_memory(worker) {
            return false;
        }
        // The children may need the worker's slot that has just been freed.
        worker.wakeups.due.notify_one();
        let slot = timeout_at(until, async {
            sleep(pause).await;
            self.residency.take_slot(worker).await;
        });
        worker.draining.run_until_cancelled(slot).await.is_some_and(|slot| slot.is_ok())
    }
}
