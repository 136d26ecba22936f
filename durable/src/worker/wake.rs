//! Turning the wakes that senders have inserted into due runs, and waking this worker's passes when their runs get one.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Duration;

use futures_util::task::AtomicWaker;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::Worker;
use super::claim::MAX_WAIT_FOR_CLAIM;
use super::long_attempts::Executions;
use super::pass::Residency;
use crate::store::{Backoff, HeldState, Upkeep};

/// How many of this worker's runs one statement looks at for wakes.
const RUNS_PER_READ: usize = 2_000;

/// How the worker tells a pass that its run's row has changed: the run has been woken, paused or lost, or must yield its slot.
#[derive(Default)]
pub(super) struct PassWaker {
    pub id: String,
    pub workflow: &'static str,
    pub executions: Executions,
    residency: Weak<Residency>,
    /// The highest value that the run's wake counter has been seen to have. If it rises, there may be new messages.
    wakes: AtomicI64,
    lost: AtomicBool,
    paused: AtomicBool,
    unpaused: Notify,
    must_yield_slot: AtomicBool,
    pass: AtomicWaker,
}

impl PassWaker {
    pub fn new(id: String, workflow: &'static str, must_yield_slot: bool, residency: &Arc<Residency>) -> Self {
        Self {
            id,
            workflow,
            must_yield_slot: must_yield_slot.into(),
            residency: Arc::downgrade(residency),
            ..Self::default()
        }
    }

    /// Frees the slot of a run whose node is down, for the runs of other nodes. Its next step takes one again.
    fn wait_without_slot(&self) {
        if let Some(residency) = self.residency.upgrade().filter(|_| !self.executions.has_plain_step()) {
            residency.give_up_slot();
        }
    }

    pub fn register(&self, pass: &Waker) {
        self.pass.register(pass);
    }

    pub fn wakes(&self) -> i64 {
        self.wakes.load(SeqCst)
    }

    pub fn is_lost(&self) -> bool {
        self.lost.load(SeqCst)
    }

    /// Tells the pass that this worker no longer holds the run.
    pub fn mark_lost(&self) {
        self.lost.store(true, SeqCst);
        self.pass.wake();
    }

    pub fn is_paused(&self) -> bool {
        self.paused.load(SeqCst)
    }

    pub async fn until_unpaused(&self) {
        let unpaused = self.unpaused.notified();
        if self.is_paused() {
            unpaused.await;
        }
    }

    fn set_paused(&self, is_paused: bool) {
        if self.paused.swap(is_paused, SeqCst) != is_paused {
            self.unpaused.notify_waiters();
            self.pass.wake();
        }
    }

    /// Whether the run must give up its queue's slot while it waits, and ask for it again.
    pub fn must_yield_slot(&self) -> bool {
        self.must_yield_slot.load(SeqCst)
    }

    fn set_must_yield_slot(&self, must_yield_slot: bool) {
        if self.must_yield_slot.swap(must_yield_slot, SeqCst) != must_yield_slot {
            self.pass.wake();
        }
    }

    /// Wakes the pass if the wake counter has risen, and returns whether it has.
    fn wake(&self, wakes: i64) -> bool {
        let has_risen = self.wakes.fetch_max(wakes, SeqCst) < wakes;
        if has_risen {
            self.pass.wake();
        }
        has_risen
    }
}

impl Worker {
    /// Drains wakes, passes them on to this worker's passes, and does the other work that a drain finds waiting. Never
    /// returns.
    pub(super) async fn relay_wakes(&self) {
        let store = &*self.store;
        let [mut draining, mut debouncing, mut waking, mut deferred, mut refreshing] =
            ["drain wakes", "end debounces", "look for wakes", "do deferred work", "refresh the heads of limit keys"]
                .map(|doing| Upkeep::new(store, doing));
        let (mut idle, mut next_id) = (Backoff::up_to(self.settings.poll_interval), String::new());
        loop {
            let found = draining.attempt(store.drain_wakes(&next_id)).await.unwrap_or_default();
            let settled = debouncing.attempt_if(found.has_debounces, store.settle_debounces()).await;
            let batches = deferred.attempt_if(found.has_deferred_work, store.do_deferred()).await;
            let has_worked = found.wakes > 0 || settled > Some(0) || batches > Some(0);
            if has_worked {
                self.wakeups.due.notify_one();
                self.wakeups.ended.notify_one();
            }
            let woke_a_pass = waking.attempt(self.wake_passes()).await == Some(true);
            let refreshed = refreshing.attempt_if(found.has_key_changes, self.refresh_key_heads()).await == Some(true);
            if refreshed {
                self.wakeups.due.notify_one();
            }
            next_id = found.next_id;
            if has_worked || woke_a_pass || refreshed {
                idle.reset();
            }
            // A drain that has not reached the last run goes on at once.
            if next_id.is_empty() {
                tokio::select! {
                    () = sleep(idle.next().min(found.debounce_in.unwrap_or(Duration::MAX))) => {}
                    () = self.wakeups.woken.notified() => idle.reset(),
                }
            }
        }
    }

    /// Refreshes the ready queue heads of the limit keys that have changed, and returns whether there were any.
    async fn refresh_key_heads(&self) -> sqlx::Result<bool> {
        // Refreshing locks the keys' queues, and a claim that found a queue locked would take a less urgent run, so
        // this waits for the claim under way. If that claim is slow, skipping the refresh loses nothing, because claims
        // refresh heads too.
        let Ok(_between_claims) = timeout(MAX_WAIT_FOR_CLAIM, self.polling.read()).await else { return Ok(false) };
        Ok(self.store.refresh_key_heads().await? > 0)
    }

    /// Reads the state of every run that this worker holds, and tells each pass what has changed. Returns whether any
    /// run had a new wake.
    async fn wake_passes(&self) -> sqlx::Result<bool> {
        // List the passes before the query. A run that the query does not find has then been lost, not just claimed.
        let mut wakers: Vec<(i64, Arc<PassWaker>)> =
            self.held.lock().iter().map(|(token, waker)| (*token, waker.clone())).collect();
        wakers
            .extract_if(.., |(_, waker)| self.store.is_on_down_node(&waker.id))
            .for_each(|(_, waker)| waker.wait_without_slot());
        if wakers.is_empty() {
            return Ok(false);
        }
        let ids: Vec<&str> = wakers.iter().map(|(_, waker)| waker.id.as_str()).collect();
        let mut held = HashMap::<i64, HeldState>::new();
        for page in ids.chunks(RUNS_PER_READ) {
            held.extend(self.store.held_states(page).await?);
        }
        let mut any = false;
        for (token, waker) in wakers {
            match held.get(&token) {
                Some(&HeldState { wakes, must_yield_slot, is_paused }) => {
                    waker.set_paused(is_paused);
                    waker.set_must_yield_slot(must_yield_slot);
                    any |= waker.wake(wakes);
                }
                None => waker.mark_lost(),
            }
        }
        Ok(any)
    }
}
