//! Retrying for a run: through any outage, and otherwise until the run is stalled.
//!
//! No error says by itself whether the database is away. A broken connection can be a restart or a limit on the role, and
//! a read-only transaction can be a failover or the step's own doing. So the engine goes by evidence. After a failure it
//! writes a note of it, which is also what operators are shown. If the note can be written, the database is there, and
//! the failure counts.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Backoff, FEWEST_FAILURES};
use crate::model::text::storable;
use crate::model::{Fence, Stall};
use crate::store::connections::TIMEOUT;
use crate::store::{Fault, FaultKind, Store};

/// What [`FEWEST_FAILURES`] is for conflicts, which an honest transaction can lose many times in a row.
const FEWEST_CONFLICTS: u32 = 400;
/// While other tx steps of this worker are winning their conflicts, a step may just be one of very many on a row. It may then
/// lose this many times as often.
const CROWDED: u32 = 25;
/// Only one conflict in this many is noted, since a conflict is itself an answer from the database.
const CONFLICTS_PER_NOTE: u32 = 10;
/// A refusal is final once it has been counted this often. Postgres also refuses every write when it is close to
/// wraparound, and that is an outage.
const REFUSALS: u32 = 2;
/// If the database has gone away during this many tries in a row, the statement may be what brings it down.
const MOST_OUTAGES: u32 = 25;
/// The bounds of how long a run is put off that needs a node which is away. Between them, it is a quarter of the outage so far.
const POSTPONEMENTS: (Duration, Duration) = (Duration::from_secs(1), Duration::from_mins(1));
/// With no node down, Citus may take this long to recover a two-phase commit. By default it tries once a minute.
const LONGEST_RECOVERY: Duration = Duration::from_mins(5);
/// A try that has held its connection for this long has failed slowly.
const SLOW: Duration = Duration::from_millis(40);

/// Why the engine has stopped trying.
pub(crate) enum GaveUp {
    /// The fence is stale: this worker no longer holds the run.
    Lost,
    /// The run must stall. `last` is the last failure.
    Stalled { stall: Stall, last: Fault },
}

/// Counts the failures in a row of one piece of a run's work. Dropping it clears its note.
pub(crate) struct Retries<'a> {
    store: &'a Arc<Store>,
    fence: &'a Fence,
    /// In words that can follow "could not".
    doing: String,
    tries: u32,
    /// The failures that were not contention, and after which the database answered.
    failures: u32,
    conflicts: u32,
    /// The conflicts so far, of which each counts [`CROWDED`] times unless others were being won.
    weighted_conflicts: u32,
    conflicts_won: u64,
    outages: u32,
    /// When the first try failed, moved on by the length of each outage since.
    since: Instant,
    after_failure: Backoff,
    after_contention: Backoff,
    is_noted: bool,
}

impl<'a> Retries<'a> {
    /// To be made when the first try has failed.
    pub fn new(store: &'a Arc<Store>, fence: &'a Fence, doing: String) -> Self {
        let stall_after = store.stall_after;
        Self {
            store,
            fence,
            doing,
            tries: 0,
            failures: 0,
            conflicts: 0,
            weighted_conflicts: 0,
            conflicts_won: store.retries.conflicts_won.load(Relaxed),
            outages: 0,
            since: Instant::now(),
            after_failure: Backoff::between(stall_after.min(Duration::from_secs(20)) / 400, stall_after / 5),
            after_contention: Backoff::up_to((stall_after / 200).min(Duration::from_millis(100))),
            is_noted: false,
        }
    }

    pub fn tries(&self) -> u32 {
        self.tries
    }

    /// Counts a failed try, and returns how long to pause before the next. If the database is away, this returns only
    /// when it is back.
    pub async fn count(&mut self, fault: Fault) -> Result<Duration, GaveUp> {
        self.store.log(&self.doing, &fault);
        self.tries = self.tries.saturating_add(1);
        // Most failures are of one try, on a connection that has broken, and are not worth a note.
        if self.tries == 1 {
            return Ok(self.after_contention.next());
        }
        if fault.is_contention() {
            self.conflicts = self.conflicts.saturating_add(1);
            if !self.conflicts.is_multiple_of(CONFLICTS_PER_NOTE) {
                return Ok(self.after_contention.next());
            }
            let won = self.store.retries.conflicts_won.load(Relaxed);
            let weight = if std::mem::replace(&mut self.conflicts_won, won) == won { CROWDED } else { 1 };
            self.weighted_conflicts = self.weighted_conflicts.saturating_add(weight * CONFLICTS_PER_NOTE);
        }
        let was_away = self.note(&fault).await?;
        self.outages += u32::from(was_away);
        self.failures += u32::from(!was_away && !fault.is_contention());
        let has_lasted = self.since.elapsed() >= self.store.stall_after;
        let gives_up = match fault.kind {
            _ if was_away => self.outages >= MOST_OUTAGES,
            FaultKind::RunLocked => false,
            FaultKind::NodeAway if self.store.is_distributed() => {
                self.store.outage_length().is_some() || has_lasted && self.since.elapsed() >= LONGEST_RECOVERY
            }
            FaultKind::Conflict => has_lasted && self.weighted_conflicts >= FEWEST_CONFLICTS * CROWDED,
            FaultKind::NotPolled | FaultKind::BadConnection => has_lasted && self.conflicts >= FEWEST_CONFLICTS,
            FaultKind::Refusal => self.failures >= REFUSALS,
            FaultKind::NodeAway | FaultKind::Other => has_lasted && self.failures >= FEWEST_FAILURES,
        };
        if gives_up {
            return Err(self.give_up(fault, was_away));
        }
        Ok(if was_away || fault.is_contention() { self.after_contention.next() } else { self.after_failure.next() })
    }

    /// Shows operators a fault that has not ended a try. Returns whether the database was away when this was called.
    pub async fn note(&mut self, fault: &Fault) -> Result<bool, GaveUp> {
        let (store, Fence { id, token, .. }, began) = (self.store, self.fence, Instant::now());
        let (error, mut writes) = (storable(&fault.text), 0);
        self.is_noted = true;
        let mut write = || {
            writes += 1;
            let query = store.query("SELECT durable.note_fault($1, $2, $3, $4, $5)").bind(id).bind(token);
            store.general.row::<(bool,)>(TIMEOUT, query.bind(&self.doing).bind(self.tries.cast_signed()).bind(&error))
        };
        // While only the run's own shard is away, the worker is in good health.
        let mut was_away = false;
        let (is_held,) = loop {
            tokio::select! {
                biased;
                () = store.until_shard_takes_writes(id, false) => was_away = true,
                written = store.retry_forever("reach the database", &mut write) => break written,
            }
            store.until_shard_takes_writes(id, true).await;
        };
        was_away |= writes > 1;
        if was_away {
            self.since += began.elapsed();
        }
        is_held.then_some(was_away).ok_or(GaveUp::Lost)
    }

    fn give_up(&self, last: Fault, was_away: bool) -> GaveUp {
        let Self { doing, tries, .. } = self;
        let evidence =
            if was_away { "and the database went away during most of them" } else { "although the database answers" };
        let remedy = match last.kind {
            FaultKind::Conflict => "Make the transactions that it conflicts with shorter or fewer",
            FaultKind::NotPolled => "Await the step together with the workflow's other work, as with `join!`",
            _ => "Remove the cause",
        };
        let error = last.text.trim_end_matches('.');
        let reason =
            format!("the engine could not {doing} in {tries} tries, {evidence}: {error}. {remedy}, then resume");
        // The run may need a parent, a child or a row of the application's that is on another node. It goes on by itself once that
        // node is back, and must not keep a worker's slot meanwhile.
        let outage = self.store.outage_length().filter(|_| matches!(last.kind, FaultKind::NodeAway | FaultKind::Other));
        let postponement = outage.map(|length| (length / 4).clamp(POSTPONEMENTS.0, POSTPONEMENTS.1));
        GaveUp::Stalled { stall: Stall { postponement, ..Stall::for_operator(&reason) }, last }
    }
}

impl Drop for Retries<'_> {
    fn drop(&mut self) {
        let (true, Ok(runtime)) = (self.is_noted, tokio::runtime::Handle::try_current()) else { return };
        let store = self.store.clone();
        let query = store.query("DELETE FROM durable.faults WHERE workflow_id = $1 AND token = $2 AND doing = $3");
        let query = query.bind(&self.fence.id).bind(self.fence.token).bind(&self.doing);
        // If this fails, the note is shown until the pass ends.
        runtime.spawn(async move { store.general.any(TIMEOUT, query).await });
    }
}

impl Store {
    /// Repeats `work` for a run until it succeeds, the run is lost, or the run must stall. `doing` says what the work is, in
    /// words that can follow "could not".
    pub async fn retry_for<T, E: Into<Fault>, F: Future<Output = Result<T, E>>>(
        self: &Arc<Self>,
        fence: &Fence,
        doing: impl ToString,
        mut work: impl FnMut() -> F,
    ) -> Result<T, GaveUp> {
        let mut fault = match work().await {
            Ok(done) => return Ok(done),
            Err(error) => error.into(),
        };
        let mut retries = Box::new(Retries::new(self, fence, doing.to_string()));
        let mut took = Duration::ZERO;
        loop {
            sleep(Box::pin(retries.count(fault)).await?).await;
            if took > SLOW {
                self.retries.slow.take(took).await;
            }
            let began = Instant::now();
            fault = match work().await {
                Ok(done) => {
                    if took > SLOW {
                        self.retries.slow.give_back();
                    }
                    return Ok(done);
                }
                Err(error) => error.into(),
            };
            took = began.elapsed();
        }
    }

    /// Notes that a tx step has committed after being interrupted.
    pub fn note_conflict_won(&self) {
        self.retries.conflicts_won.fetch_add(1, Relaxed);
    }
}
