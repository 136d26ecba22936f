//! One pass over a run: replay its history, go on with new operations, and release it.

mod body;
mod driver;
pub(crate) mod dry_replay;
mod ending;
mod inbox;
mod release;
mod residency;
mod status;
mod wake_flag;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

pub(super) use ending::Early;
pub(super) use residency::Residency;
use status::{Shown, ShownStatus};

use super::long_attempts::UnderWay;
use super::registry::Registered;
use super::tx_permits::Reusable;
use super::wake::PassWaker;
use super::{Lease, Worker};
use crate::Ctx;
use crate::model::{Claim, Fence, Loaded, Release};
use crate::replay::{History, Request};
use crate::store::{Fault, GaveUp};
use crate::workflow::{ActiveRun, MayBegin};

/// How many tx steps of one run may be open at once. Each takes a shared lock on the run's row, and many such locks
/// bloat Postgres's multixacts and starve a takeover.
const TX_STEPS_AT_ONCE: usize = 4;

/// What a pass shares with the supervisors of its operations.
pub(super) struct Pass<'w> {
    pub worker: &'w Worker,
    pub lease: &'w Arc<Lease>,
    workflow: &'w Registered,
    /// Whether this is known to be the run's first pass.
    is_first: bool,
    /// Whether the run may be what has been killing its workers. Its calls then join no batch until it has recorded something.
    pub is_suspect: bool,
    residency: &'w Residency,
    pub run: Arc<ActiveRun>,
    /// Limits the run's open transactions to [`TX_STEPS_AT_ONCE`].
    pub open_transactions: Semaphore,
    /// The connection of the tx step that has just committed, for the next one to reuse. It goes back to the pool
    /// whenever the pass has to wait.
    pub reusable: Mutex<Option<Reusable>>,
    pub activity: Mutex<Activity>,
    pub may_begin: MayBegin,
    /// Changes each time that the inbox has been read after a wake.
    pub woken: watch::Sender<()>,
    waker: &'w PassWaker,
    status: ShownStatus,
}

/// What the pass and its supervisors are doing, from which the driver decides whether the run can wait or be released.
#[derive(Default)]
pub(super) struct Activity {
    /// Operations whose effect has begun and is not yet recorded.
    pub working: usize,
    /// Supervisors of operations that are not steps, such as recording a deadline or starting a child.
    pub engine_tasks: usize,
    /// Whether an operation may have had its effect unrecorded, because the workflow dropped it during an execution or its
    /// checkpoint could not be written.
    pub cut_short: bool,
    /// Plain steps that have begun, and that the workflow has stopped polling.
    paused: usize,
    /// Steps that are waiting, for a backoff to end or to be polled.
    idle: usize,
    /// For each time at which a backoff ends, how many steps are waiting for it.
    backoff_ends: BTreeMap<Instant, usize>,
    /// The database's time as last read, and the local instant just after that read.
    clock: Option<(i64, Instant)>,
    /// The value of the run's wake counter at which the pass last had all the run's messages.
    wakes_seen: i64,
    /// Whether the inbox has been read once, so that later reads need only fetch new messages.
    has_read_inbox: bool,
    early: Early,
}

impl Activity {
    /// Whether the pass must go on for an effect that has begun. A paused step may never be polled again.
    fn has_steps_to_finish(&self) -> bool {
        self.working > self.paused
    }
}

/// How a pass ends.
enum End {
    Release(Release),
    /// The run has completed with this output, which is committed already.
    Finished(Arc<str>),
    ContinueAsNew {
        input: Arc<str>,
        keeps_history: bool,
    },
    Lost,
}

/// Means that there is nothing more to do for an operation or a statement: it is recorded or dropped, or the run is stalled
/// or lost. It is returned as an error so that `?` ends the work.
pub(super) struct Done;

/// Counts a step as idle until this is dropped.
pub(super) struct Idle<'p>(&'p Mutex<Activity>, Option<Instant>);

impl Drop for Idle<'_> {
    fn drop(&mut self) {
        let mut activity = self.0.lock();
        activity.idle -= 1;
        if let Some(until) = self.1
            && let Some(steps) = activity.backoff_ends.remove(&until).filter(|steps| *steps > 1)
        {
            activity.backoff_ends.insert(until, steps - 1);
        }
    }
}

/// Counts a step as paused until this is dropped.
pub(super) struct Paused<'p>(&'p Mutex<Activity>);

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.0.lock().paused -= 1;
    }
}

impl Pass<'_> {
    pub fn pause(&self) -> Paused<'_> {
        self.activity.lock().paused += 1;
        Paused(&self.activity)
    }

    pub fn idle(&self, until: Option<Instant>) -> Idle<'_> {
        let mut activity = self.activity.lock();
        activity.idle += 1;
        until.into_iter().for_each(|until| *activity.backoff_ends.entry(until).or_default() += 1);
        Idle(&self.activity, until)
    }

    /// Lets operators see and interrupt an execution of this step, if it takes long.
    pub fn begin_execution(&self, request: &Request, attempt: u32) -> UnderWay<'_> {
        self.waker.executions.begin(request, attempt)
    }

    /// Whether no new effect may begin.
    pub fn is_halting(&self) -> bool {
        self.is_paused() || self.is_ending()
    }

    /// Unlike every other reason to halt, this may go away again while the pass waits for a step that is under way.
    pub fn is_paused(&self) -> bool {
        self.waker.is_paused()
    }

    fn is_ending(&self) -> bool {
        self.has_no_place() || self.run.replay.stall_reason().is_some() || self.waker.is_lost()
    }

    /// Whether the worker is shutting down, or the queue has no slot for the run.
    fn has_no_place(&self) -> bool {
        self.worker.draining.is_cancelled() || self.status.shown() == Shown::NoQueueSlot
    }

    /// Whether the run must be released unfinished.
    fn must_release(&self) -> bool {
        self.is_paused() || self.has_no_place()
    }

    /// Waits until the lease is good and the run is not paused. Never returns if the pass is ending.
    pub async fn until_allowed(&self) {
        loop {
            self.lease.confirmed().await;
            if self.is_ending() {
                return std::future::pending().await;
            } else if !self.is_paused() {
                return;
            }
            Box::pin(self.waker.until_unpaused()).await;
        }
    }

    /// Notes that this worker no longer holds the run, after a statement has found the fence stale.
    pub fn mark_lost(&self) -> Done {
        self.waker.mark_lost();
        Done
    }

    /// Sends a statement for the run until it succeeds. If the engine gives up on it, the run is stalled or lost. `doing`
    /// says what the statement is for, in words that can follow "could not".
    pub async fn retry<T, E: Into<Fault>, F: Future<Output = Result<T, E>>>(
        &self,
        doing: &str,
        work: impl FnMut() -> F,
    ) -> Result<T, Done> {
        self.worker.store.retry_for(&self.run.fence, doing, work).await.map_err(|gave_up| self.give_up(gave_up))
    }

    pub fn give_up(&self, gave_up: GaveUp) -> Done {
        match gave_up {
            GaveUp::Lost => self.waker.mark_lost(),
            GaveUp::Stalled { stall, .. } => self.run.replay.stall_as(stall),
        }
        Done
    }

    /// The database's time, in microseconds.
    pub async fn now(&self) -> Result<i64, Done> {
        let now = self.retry("read the time", || self.worker.store.now()).await?;
        self.activity.lock().clock = Some((now, Instant::now()));
        Ok(now)
    }

    /// Estimates when the database's clock will reach this time. Only reading that clock can confirm that it has.
    fn instant_of(&self, time: i64) -> Instant {
        self.activity.lock().clock.map_or_else(Instant::now, |(seen, at)| {
            at + Duration::from_micros(time.saturating_sub(seen).try_into().unwrap_or(0))
        })
    }
}

/// Makes a pass over a claimed run, and returns the state in which it released the run. `None` if it lost the run.
pub(super) async fn run_pass(
    worker: &Worker,
    lease: &Arc<Lease>,
    residency: &Residency,
    waker: &PassWaker,
    claim: Claim,
) -> Option<Release> {
    let Claim { id, run_id, name, token, fresh_input, inbox_empty_at, is_child, scheduled_for, crashes, .. } = claim;
    let fence = Arc::new(Fence { id, run_id, token, worker: lease.id, build: worker.settings.build.clone() });
    let (store, workflow) = (&worker.store, worker.registry.get(&name)?);
    let is_first = fresh_input.is_some();
    let prepare = async {
        let monitored = worker.monitor_if_crashing(&fence, crashes, residency).await?;
        match fresh_input {
            Some(input) => Ok((monitored, Loaded { input: Some(input), ..Loaded::default() })),
            None => store.load_held(&fence).await.map(|loaded| (monitored, loaded)),
        }
    };
    let (monitored, mut loaded) = match prepare.await {
        Ok(prepared) => prepared,
        Err(GaveUp::Lost) => return None,
        Err(GaveUp::Stalled { stall, .. }) => {
            return Box::pin(release::release(store, &fence, End::Release(Release::Stalled(stall)), false)).await;
        }
    };
    let (input, is_blank) = (loaded.input.take(), loaded.is_blank());
    let history = History::new(fence.build.clone(), workflow.rules, loaded);
    let run = ActiveRun::new(fence.clone(), worker.environment.clone(), workflow.name, history, scheduled_for);
    let run = Arc::new(ActiveRun { is_child, ..run });
    let future = (workflow.run)(Ctx::new(run.clone()), input?, worker.environment.encoding.size_limit);
    let (held_lease, draining) = (lease.clone(), worker.draining.clone());
    let pass = Pass {
        worker,
        lease,
        workflow,
        is_first,
        is_suspect: monitored.is_some(),
        residency,
        waker,
        status: ShownStatus::default(),
        woken: watch::Sender::default(),
        run,
        open_transactions: Semaphore::new(TX_STEPS_AT_ONCE),
        reusable: Mutex::default(),
        activity: Mutex::new(Activity { wakes_seen: inbox_empty_at.unwrap_or_default(), ..Activity::default() }),
        may_begin: Arc::new(move || held_lease.is_good() && !draining.is_cancelled()),
    };
    // Read the inbox first, so that a cancellation which has already been sent is seen before the first step.
    if inbox_empty_at.is_none() {
        let _: Result<(), Done> = pass.read_inbox().await;
        if is_blank && let Some(cancelled) = pass.end_before_start().await {
            return Box::pin(release::release(store, &fence, End::Release(cancelled), false)).await;
        }
    }
    let end = driver::drive(&pass, future, monitored).await;
    pass.note_end(&end);
    let cut_short = pass.activity.lock().cut_short;
    release::release(store, &fence, end, cut_short).await
}
