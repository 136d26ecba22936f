//! Claiming runs, and giving each a task.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedRwLockReadGuard, OwnedSemaphorePermit, watch};
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use super::pass::{self, Residency};
use super::wake::PassWaker;
use super::wakeups::Expectation;
use super::{Lease, Wakeup, Worker};
use crate::model::{Claim, Release, Stall};
use crate::store::{Backoff, ClaimState, Claimant, yield_while_growing};
use crate::telemetry::{meters, trace};

/// The most runs that one claim takes. This keeps its reply small enough for the socket's buffer.
const MAX_RUNS_PER_CLAIM: usize = 64;
/// How long a claim from a backlog waits for more slots.
const MAX_WAIT_FOR_SLOTS: Duration = Duration::from_millis(4);
/// How long other tasks wait for a claim that is under way before they go on without it.
pub(super) const MAX_WAIT_FOR_CLAIM: Duration = Duration::from_millis(20);

/// Receives a run's output if the pass completes the run, and closes when the pass ends.
pub(crate) type Completion = watch::Receiver<Option<Arc<str>>>;

/// The free slots and the good lease that a worker needs before it sends a claim.
///
/// If a reservation is dropped without being [`resolve`](Self::resolve)d, the claim's reply was lost, and the worker
/// checks which runs it holds.
pub(crate) struct Reservation {
    worker: Arc<Worker>,
    lease: Arc<Lease>,
    slots: OwnedSemaphorePermit,
    resolved: bool,
    _claiming: OwnedRwLockReadGuard<()>,
}

impl Reservation {
    pub fn worker_id(&self) -> i64 {
        self.lease.id
    }

    /// Waits briefly until it has `least` slots, and then takes the others that are free, up to `most` in all.
    async fn grow(&mut self, least: usize, most: usize) {
        let (own, all) = (&mut self.slots, &self.worker.slots);
        if least > own.num_permits() {
            let more = all.clone().acquire_many_owned((least - own.num_permits()) as u32);
            timeout(MAX_WAIT_FOR_SLOTS, more).await.into_iter().flatten().for_each(|more| own.merge(more));
            yield_while_growing(|| own.num_permits() + all.available_permits(), most).await;
        }
        let more = all.available_permits().min(most - own.num_permits());
        all.clone().try_acquire_many_owned(more as u32).into_iter().for_each(|more| own.merge(more));
    }

    /// Begins a pass over each run that was claimed, and returns the last one's completion.
    pub fn resolve(mut self, claims: impl IntoIterator<Item = Claim>) -> Option<Completion> {
        self.resolved = true;
        let mut completion = None;
        for claim in claims {
            let slot = self.slots.split(1)?;
            completion = Some(self.worker.spawn_pass(claim, self.lease.clone(), slot));
        }
        completion
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if !self.resolved {
            self.worker.audit.notify_one();
        }
    }
}

/// Keeps a pass's entry in `Worker::held`, and its slot. Dropping this frees both, however the pass's task ends.
struct HeldRun {
    worker: Arc<Worker>,
    token: i64,
    residency: Arc<Residency>,
}

impl Drop for HeldRun {
    fn drop(&mut self) {
        self.worker.held.lock().remove(&self.token);
    }
}

impl Worker {
    /// Reserves a slot without waiting, if this worker can begin a run of this workflow now. If the run's queue is
    /// known, the worker must also serve it.
    fn try_reserve(self: &Arc<Self>, name: &str, queue: Option<&str>) -> Option<Reservation> {
        self.registry.get(name)?;
        if self.queues().zip(queue).is_some_and(|(served, queue)| !served.iter().any(|name| name == queue)) {
            return None;
        }
        let lease = Some(self.lease()).filter(|lease| lease.is_good() && !self.draining.is_cancelled())?;
        let slots = self.slots.clone().try_acquire_owned().ok()?;
        let _claiming = self.claiming.clone().try_read_owned().ok()?;
        Some(Reservation { worker: self.clone(), lease, slots, resolved: false, _claiming })
    }

    /// Like [`try_reserve`](Self::try_reserve), but the claim loop may have reserved every free slot, so this waits
    /// briefly for that claim and tries again.
    pub async fn reserve_for(self: &Arc<Self>, name: &str, queue: Option<&str>) -> Option<Reservation> {
        let mut reservation = self.try_reserve(name, queue);
        if reservation.is_none() && self.registry.get(name).is_some() {
            // The claim loop may have been given a slot and not have locked `polling` yet, so let it run.
            tokio::task::yield_now().await;
            let _polled = timeout(MAX_WAIT_FOR_CLAIM, self.polling.read()).await;
            reservation = self.try_reserve(name, queue);
        }
        reservation
    }

    /// Waits for one slot. The semaphore serves waiters before [`try_reserve`](Self::try_reserve), so runs that are started
    /// directly cannot starve the queued ones.
    async fn reserve(self: &Arc<Self>) -> Option<Reservation> {
        let slots = self.slots.clone().acquire_owned().await.ok()?;
        let _claiming = self.claiming.clone().read_owned().await;
        let lease = Some(self.lease()).filter(|lease| lease.is_good())?;
        Some(Reservation { worker: self.clone(), lease, slots, resolved: false, _claiming })
    }

    pub(super) async fn claim_until_draining(self: &Arc<Self>) {
        // Polls quickly after any sign of work, and ever more slowly while there is none.
        let mut idle = Backoff::up_to(self.settings.poll_interval);
        let (mut outage, mut claim_state) = (Backoff::default(), ClaimState::default());
        let (mut expectation, mut least) = (Expectation::default(), 0);
        let claim = async {
            loop {
                // Claims that follow each other without a pause must leave slots for the runs that this engine starts.
                let expects_start = expectation.is_open() && self.lease().is_good();
                let most = if expects_start { 1 } else { MAX_RUNS_PER_CLAIM };
                match self.claim_once(least.min(most), most, &mut claim_state).await {
                    Ok((claimed, wanted)) => {
                        // Beginning a claim costs Postgres about as much as ten of its runs, and runs that were claimed together
                        // tend to end together. So while there is a backlog, a claim should not be much smaller than the last.
                        least = if claimed == wanted { claimed / 2 } else { 0 };
                        outage.reset();
                        self.faults.lock().claim = None;
                        if claimed > 0 {
                            idle.reset();
                            expectation.meet();
                        }
                        if claimed < wanted && !expects_start {
                            tokio::select! {
                                () = sleep(idle.next().min(claim_state.next_due_in.unwrap_or(Duration::MAX))) => {}
                                () = self.wakeups.due.notified() => idle.reset(),
                                () = self.wakeups.starting.notified() => expectation.begin(),
                            }
                        }
                    }
                    Err(error) => {
                        self.store.report("claim runs", &error);
                        self.faults.lock().claim = Some(error.to_string());
                        outage.wait().await;
                    }
                }
            }
        };
        // If a shutdown interrupts a claim, its runs are found by the audit, or released with the lease.
        self.draining.run_until_cancelled(claim).await;
    }

    /// Returns how many runs were claimed, and how many were wanted.
    async fn claim_once(
        self: &Arc<Self>,
        least: usize,
        most: usize,
        claim_state: &mut ClaimState,
    ) -> sqlx::Result<(usize, usize)> {
        let Some(mut reservation) = self.reserve().await else { return Ok((0, 1)) };
        let _polling = self.polling.write().await;
        reservation.grow(least, most).await;
        let wanted = reservation.slots.num_permits();
        let claimant = Claimant {
            worker: reservation.worker_id(),
            build: &self.settings.build,
            names: &self.registry.names,
            queues: self.queues(),
        };
        let claims = self.store.claim(&claimant, wanted, claim_state).await?;
        if claim_state.is_in_doubt {
            self.audit.notify_one();
        }
        let claimed = claims.len();
        reservation.resolve(claims);
        Ok((claimed, wanted))
    }

    fn spawn_pass(self: &Arc<Self>, claim: Claim, lease: Arc<Lease>, slot: OwnedSemaphorePermit) -> Completion {
        let Claim { is_child, is_limited, scheduled_for, .. } = claim;
        let workflow = self.registry.get(&claim.name).map_or("", |it| it.name);
        let residency = Arc::new(Residency::new(slot));
        let waker = Arc::new(PassWaker::new(claim.id.clone(), workflow, claim.must_yield_slot, &residency));
        self.held.lock().insert(claim.token, waker.clone());
        let held_run = HeldRun { worker: self.clone(), token: claim.token, residency };
        let span = trace::pass_span(&claim);
        let meter = meters::Pass::begin(workflow, claim.waited);
        let (completed, completion) = watch::channel(None);
        let task = async move {
            let worker = held_run.worker.clone();
            let release = tokio::select! {
                biased;
                () = lease.lost.cancelled() => None,
                release = pass::run_pass(&worker, &lease, &held_run.residency, &waker, claim) => release,
            };
            if let Some(Release::Failed(failure)) = &release {
                worker.report_failure(waker.id.clone(), workflow, failure);
            }
            // Free the slot first, so that a caller who gets the result can use it at once.
            drop(held_run);
            trace::note_release(release.as_ref());
            meter.end(release.as_ref());
            match release {
                Some(Release::Completed(output)) => drop(completed.send_replace(Some(output))),
                Some(Release::Stalled(Stall { reason, is_mismatch: true, .. })) => {
                    tracing::warn!(?reason, "this build cannot go on with the run, which stalls unless another can");
                }
                Some(Release::Stalled(Stall { reason, .. })) => tracing::error!(?reason, "the run has stalled"),
                Some(Release::Waiting { .. } | Release::Queued) => worker.wakeups.due.notify_one(),
                Some(Release::Failed(_) | Release::Cancelled(_)) => {}
                None => tracing::debug!("this worker no longer holds the run"),
            }
            worker.wakeups.ended.notify_one();
            if is_child {
                worker.wakeups.broadcast(Wakeup::WOKEN);
            }
            if is_limited {
                worker.wakeups.due.notify_one();
            }
            if scheduled_for.is_some() {
                worker.wakeups.schedules.notify_one();
            }
        };
        self.runtime.spawn(self.environment.encoding.keys.apply_to(task).instrument(span));
        completion
    }
}
