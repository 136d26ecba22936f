//! The writes that can be committed together in one batch, and the statement that commits them.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use sqlx::postgres::PgArguments;

use super::columns::Columns;
use super::connections::ConnectionGroup;
use super::{NewRun, Schema, Statement, interval, shortcuts};
use crate::model::{Content, Fence, NewChild, Release, Stall, Timing};
use crate::round_trip::private::Fingerprint;

/// One row of a batch. Every kind but `Start` is fenced: it is written only if the writer still holds the run.
pub(crate) enum Write {
    Start {
        run: Arc<NewRun>,
        /// With a worker, the run is inserted already claimed by it, unless a queue's limit applies.
        worker: Option<i64>,
    },
    Checkpoint {
        step: StepWrite,
        number: Option<i64>,
        content: Content,
        fingerprint: Option<i64>,
        /// The id of the message that the checkpoint receives, which is marked as read in the same commit.
        message: Option<i64>,
        /// A child run to start in the same commit. The checkpoint's content is the child's id.
        child: Option<Arc<NewChild>>,
    },
    FailedAttempt {
        step: StepWrite,
        error: String,
        retry_in: Duration,
    },
    Release {
        fence: Arc<Fence>,
        release: Release,
    },
    /// A run's last checkpoint, and the release that finishes the run. That is written only if the checkpoint is.
    Last {
        checkpoint: Arc<Write>,
        finish: Box<Write>,
    },
}

/// Whether a [`Write`] inserts a run's row, only locks it, or updates it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Start,
    Step,
    Release,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Start, Self::Step, Self::Release];
}

/// Which attempt at which step a checkpoint or a failed attempt belongs to.
pub(crate) struct StepWrite {
    pub fence: Arc<Fence>,
    pub key: Arc<str>,
    pub attempt: u32,
    pub took: Duration,
    /// The highest number among the outcomes that the call can have used.
    pub seen: i64,
    pub timing: Timing,
}

impl StepWrite {
    pub(super) fn build(&self) -> Cow<'_, str> {
        self.timing.mark(&self.fence.build)
    }

    pub(super) fn attempt(&self) -> i32 {
        i32::try_from(self.attempt).unwrap_or(i32::MAX)
    }
}

#[derive(Default)]
struct ReleaseColumns<'a> {
    status: &'static str,
    delay: Option<Duration>,
    wakes: Option<i64>,
    awaits: Option<&'a str>,
    stall: Option<&'a Stall>,
    output: Option<&'a str>,
    error: Option<&'a str>,
}

impl<'a> ReleaseColumns<'a> {
    fn of(release: &'a Release) -> Self {
        let columns = Self { status: release.status(), ..Self::default() };
        match release {
            Release::Completed(output) => Self { output: Some(output), ..columns },
            Release::Failed(error) | Release::Cancelled(error) => Self { error: Some(error), ..columns },
            Release::Stalled(stall) => Self { stall: Some(stall), ..columns },
            Release::Waiting { delay, wakes, awaits } => {
                Self { delay: *delay, wakes: Some(*wakes), awaits: awaits.as_deref(), ..columns }
            }
            Release::Queued => columns,
        }
    }
}

/// What became of one [`Write`].
#[derive(Debug)]
pub(crate) enum WriteResult {
    Written,
    /// Both parts of a [`Write::Last`] were written. Any other result is that of its checkpoint.
    Finished,
    /// The run was inserted already claimed, with this fencing token.
    Claimed(i64),
    /// The run's id or the checkpoint's key exists already, perhaps because an earlier try of this same write
    /// committed.
    Duplicate,
    /// The fence is stale: the writer no longer holds the run.
    Lost,
    /// Another transaction has locked the run's row. The store tries again, so its callers never see this.
    Busy,
    /// A node has not written it, because it concerns more than the run's own shard. The store sends it to the coordinator.
    Related,
}

impl Write {
    /// Records that a step which polls has now found nothing this many times. `sql/routines/polling.sql` says why that is stored
    /// as the attempt 0. The kind and the message are for the admin API of format 1, which expects a failure in every such row.
    pub fn empty_look(step: StepWrite, looks: u64, next_in: Duration) -> Self {
        let error =
            format!(r#"{{"kind": "polling", "message": "nothing yet: the step is polling", "looks": {looks}}}"#);
        Self::FailedAttempt { step: StepWrite { attempt: 0, ..step }, error, retry_in: next_in }
    }

    /// Records a heartbeat, in the same row. `sql/routines/heartbeats.sql` describes it.
    pub fn heartbeat(step: StepWrite, cursor: &str) -> Self {
        static SENT: AtomicU64 = AtomicU64::new(0);
        let (token, count) = (step.fence.token, SENT.fetch_add(1, Relaxed));
        let mut fingerprint = Fingerprint::new();
        let digest = fingerprint.add_json(cursor).map_or(0, |()| fingerprint.finish() as u32);
        let error = format!(
            r#"{{"kind": "heartbeat", "message": "the step has sent a heartbeat", "order": [{token}, {count}],
                "digest": {digest}, "cursor": {cursor}}}"#
        );
        Self::FailedAttempt { step: StepWrite { attempt: 0, ..step }, error, retry_in: Duration::ZERO }
    }

    pub(super) fn payload_size(&self) -> usize {
        match self {
            Self::Start { run, .. } => run.input.len(),
            Self::Checkpoint { content, child, .. } => {
                content.text().len() + child.as_ref().map_or(0, |c| c.input.len())
            }
            Self::FailedAttempt { error, .. } => error.len(),
            Self::Release {
                release: Release::Completed(text) | Release::Failed(text) | Release::Cancelled(text),
                ..
            } => text.len(),
            Self::Release { .. } => 0,
            Self::Last { checkpoint, finish } => checkpoint.payload_size() + finish.payload_size(),
        }
    }

    pub(super) fn kind(&self) -> Kind {
        match self {
            Self::Start { .. } => Kind::Start,
            Self::Checkpoint { .. } | Self::FailedAttempt { .. } => Kind::Step,
            Self::Release { .. } | Self::Last { .. } => Kind::Release,
        }
    }

    pub(super) fn id(&self) -> &str {
        match self {
            Self::Start { run, .. } => &run.id,
            Self::Checkpoint { step, .. } | Self::FailedAttempt { step, .. } => &step.fence.id,
            Self::Release { fence, .. } => &fence.id,
            Self::Last { checkpoint, .. } => checkpoint.id(),
        }
    }

    /// Whether a node may be able to write it without the coordinator. A cancelled run may have steps that wait for a rate limit.
    pub(super) fn may_go_to_node(&self) -> bool {
        match self {
            Self::Start { run, .. } => run.placement.limit_key.is_none(),
            Self::Checkpoint { child, .. } => child.is_none(),
            Self::FailedAttempt { .. } => true,
            Self::Release { release, .. } => !matches!(release, Release::Cancelled(_) | Release::Stalled(_)),
            Self::Last { checkpoint, finish } => checkpoint.may_go_to_node() && finish.may_go_to_node(),
        }
    }

    fn worker(&self) -> Option<i64> {
        match self {
            Self::Start { worker, .. } => *worker,
            Self::Checkpoint { step, .. } | Self::FailedAttempt { step, .. } => Some(step.fence.worker),
            Self::Release { fence, .. } => Some(fence.worker),
            Self::Last { checkpoint, .. } => checkpoint.worker(),
        }
    }

    /// Its rows, each with whether it depends on a checkpoint.
    pub(super) fn rows(&self) -> impl Iterator<Item = (&Self, bool)> {
        let (first, second) = match self {
            Self::Last { checkpoint, finish } => (&**checkpoint, Some((&**finish, true))),
            _ => (self, None),
        };
        std::iter::once((first, false)).chain(second)
    }
}

/// Writes a whole batch, with one function for each kind of write. The functions are `STRICT`, and a kind with no rows
/// is bound as nulls, so Postgres does not call its function.
///
/// Unless every checkpoint was written, the finishes take their tokens from `$50`, where those that depend on a checkpoint have none.
const WRITE: &str = "
    SELECT durable.insert_runs($2, $3, $4, $5, $6, $7, $8, $9, $10),
           checkpoints,
           durable.write_attempts($27, $28, $29, $30, $31, $32, $33, $34, $35),
           durable.release_runs($36, $37, $38, $39, $40, $41, $42, $43),
           durable.finish_runs($44, $45, CASE WHEN 'written' = ALL (checkpoints) THEN $46 ELSE $50 END, $47, $48, $49)
    FROM durable.begin_write($1) AS first, durable.write_checkpoints(
        CASE WHEN first IS NOT NULL THEN $11 END, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22, $23, $24, $25, $26) AS checkpoints";

/// The same on a Citus node, for the shards `$51`. It calls the shard routines that those functions call.
const WRITE_ON_NODE: &str = "
    SELECT durable.store_runs_here(shards, $2, $3, $4, $5, $6, $7, $8, $9, $10, durable.now()),
           checkpoints,
           durable.write_attempts_here(shards, $27, $28, $29, $30, $31, $32, $33, $34, $35),
           durable.store_releases_here(shards, $36, $37, $38, $39, $40, $41, $42, $43, true),
           durable.store_results_here(shards, $44, $45, CASE WHEN 'written' = ALL (checkpoints) THEN $46 ELSE $50 END, $47, $48, $49, true)
    FROM durable.enter_shards($51, $52) AS shards,
         durable.store_checkpoints_here(shards, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22, $23, $24) AS checkpoints";

/// What one of [`WRITE`]'s functions returns: a code for each row in order, or null if it had no rows.
pub(super) type ResultCodes = Option<Vec<String>>;
type WriteRow = (Option<Vec<Option<i64>>>, ResultCodes, ResultCodes, ResultCodes, ResultCodes);

/// Commits the writes together, and returns their results in the same order.
pub(super) async fn send(
    group: &ConnectionGroup,
    time_limit: Duration,
    schema: &Schema,
    writes: &[&Write],
) -> sqlx::Result<Vec<WriteResult>> {
    match shortcuts::try_send(group, time_limit, schema, writes).await? {
        Some(results) => Ok(results),
        None => results(writes, group.row(time_limit, statement(schema, writes)?).await?),
    }
}

pub(super) fn statement(schema: &Schema, writes: &[&Write]) -> sqlx::Result<Statement> {
    Ok(sqlx::query_with(schema.sql(WRITE), arguments(writes, None)?))
}

/// The statement for a node, to which its shards and `started` are yet to be bound. `claimants` stand in for the starts' workers.
pub(super) fn node_statement(
    schema: &Schema,
    writes: &[&Write],
    claimants: Option<&[Option<i64>]>,
) -> sqlx::Result<Statement> {
    Ok(sqlx::query_with(schema.sql(WRITE_ON_NODE), arguments(writes, claimants)?))
}

/// Asks which of the starts among these writes may be inserted already claimed. `None` if none names a worker.
pub(super) fn claimants_statement(schema: &Schema, writes: &[&Write]) -> sqlx::Result<Option<Statement>> {
    let starts = writes
        .iter()
        .filter_map(|write| if let Write::Start { run, worker } = write { Some((run, *worker)) } else { None });
    let starts: Vec<_> = starts.collect();
    if starts.iter().all(|(_, worker)| worker.is_none()) {
        return Ok(None);
    }
    let mut columns = Columns::default();
    columns.add(&starts, |(run, _)| &*run.name)?;
    columns.add(&starts, |(run, _)| run.placement.queue())?;
    columns.add(&starts, |(run, _)| run.placement.limit_key.as_deref())?;
    columns.add(&starts, |(_, worker)| *worker)?;
    Ok(Some(sqlx::query_with(schema.sql("SELECT durable.claimants($1, $2, $3, $4)"), columns.into_arguments())))
}

/// The result of each of these writes, from the row that their [`statement`] returned.
pub(super) fn results(
    writes: &[&Write],
    (tokens, checkpoints, attempts, releases, finishes): WriteRow,
) -> sqlx::Result<Vec<WriteResult>> {
    let mut starts = tokens.into_iter().flatten().map(|token| match token {
        None => WriteResult::Duplicate,
        Some(0) => WriteResult::Written,
        Some(token) => WriteResult::Claimed(token),
    });
    let [mut checkpoints, mut attempts, mut releases, mut finishes] =
        [checkpoints, attempts, releases, finishes].map(|codes| {
            codes.into_iter().flatten().map(|code| match code.as_str() {
                "written" => WriteResult::Written,
                "duplicate" => WriteResult::Duplicate,
                "lost" => WriteResult::Lost,
                "related" => WriteResult::Related,
                _ => WriteResult::Busy,
            })
        });
    let results = writes.iter().map(|write| match write {
        Write::Start { .. } => starts.next(),
        Write::Checkpoint { .. } => checkpoints.next(),
        Write::FailedAttempt { .. } => attempts.next(),
        Write::Release { release, .. } if release.is_final() => finishes.next(),
        Write::Release { .. } => releases.next(),
        Write::Last { .. } => checkpoints.next().zip(finishes.next()).map(|both| match both {
            (WriteResult::Written, WriteResult::Written) => WriteResult::Finished,
            (checkpoint, _) => checkpoint,
        }),
    });
    results.collect::<Option<_>>().ok_or_else(|| sqlx::Error::Protocol("a write got no result".into()))
}

fn arguments(writes: &[&Write], claimants: Option<&[Option<i64>]>) -> sqlx::Result<PgArguments> {
    let (mut starts, mut checkpoints, mut attempts, mut releases, mut finishes) =
        (vec![], vec![], vec![], vec![], vec![]);
    let mut independent_tokens = vec![];
    for (write, is_dependent) in writes.iter().flat_map(|write| write.rows()) {
        match write {
            Write::Start { run, worker } => starts.push((run, *worker)),
            Write::Checkpoint { step, number, content, fingerprint, message, child } => {
                checkpoints.push((step, (*number, content, (*fingerprint, *message, child.as_deref()))));
            }
            Write::FailedAttempt { step, error, retry_in } => attempts.push((step, (error, *retry_in))),
            Write::Release { fence, release } if release.is_final() => {
                finishes.push((&**fence, release));
                independent_tokens.push(if is_dependent { 0 } else { fence.token });
            }
            Write::Release { fence, release } => releases.push((fence, ReleaseColumns::of(release))),
            Write::Last { .. } => {}
        }
    }
    starts.iter_mut().zip(claimants.unwrap_or_default()).for_each(|((_, worker), claimant)| *worker = *claimant);

    let mut columns = Columns::default();
    columns.add_workers(writes)?;

    columns.add(&starts, |(run, _)| run.id.as_str())?;
    columns.add(&starts, |(run, _)| run.run_id)?;
    columns.add(&starts, |(run, _)| &*run.name)?;
    columns.add(&starts, |(run, _)| run.placement.queue())?;
    columns.add(&starts, |(run, _)| run.placement.limit_key.as_deref())?;
    columns.add(&starts, |(run, _)| run.placement.priority())?;
    columns.add(&starts, |(run, _)| run.input.as_str())?;
    columns.add(&starts, |(_, worker)| *worker)?;
    columns.add(&starts, |(run, _)| run.trace.as_deref())?;

    columns.add_steps(&checkpoints)?;
    columns.add(&checkpoints, |(_, (number, ..))| *number)?;
    columns.add(&checkpoints, |(_, (_, content, _))| content.output())?;
    columns.add(&checkpoints, |(_, (_, content, _))| content.error())?;
    columns.add(&checkpoints, |(_, (_, content, _))| content.refusal())?;
    columns.add(&checkpoints, |(_, (.., (fingerprint, ..)))| *fingerprint)?;
    columns.add(&checkpoints, |(step, _)| step.seen)?;
    columns.add(&checkpoints, |(_, (.., (_, message, _)))| *message)?;
    columns.add(&checkpoints, |(_, (.., (.., child)))| child.and_then(|child| serde_json::to_string(child).ok()))?;
    columns.add(&checkpoints, |(_, (.., (.., child)))| child.map(|child| child.input.as_str()))?;

    columns.add_steps(&attempts)?;
    columns.add(&attempts, |(_, (error, _))| error.as_str())?;
    columns.add(&attempts, |(_, (_, retry_in))| interval(*retry_in))?;

    columns.add(&releases, |(fence, _)| fence.id.as_str())?;
    columns.add(&releases, |(fence, _)| fence.token)?;
    columns.add(&releases, |(_, release)| release.status)?;
    columns.add(&releases, |(_, release)| release.delay.map(interval))?;
    columns.add(&releases, |(_, release)| release.wakes)?;
    columns.add(&releases, |(_, release)| release.stall.map(|stall| &*stall.reason))?;
    columns
        .add(&releases, |(fence, release)| release.stall.filter(|stall| stall.is_mismatch).map(|_| &*fence.build))?;
    columns.add(&releases, |(_, release)| release.awaits)?;

    columns.add_finishes(&finishes)?;
    columns.add(&independent_tokens, |token| *token)?;
    Ok(columns.into_arguments())
}

impl Columns {
    /// The argument of `begin_write`.
    pub(super) fn add_workers(&mut self, writes: &[&Write]) -> sqlx::Result<()> {
        let mut workers: Vec<i64> = writes.iter().filter_map(|write| write.worker()).collect();
        workers.dedup();
        self.add(&workers, |worker| *worker)
    }

    /// The arguments of `finish_runs`.
    pub(super) fn add_finishes(&mut self, rows: &[(&Fence, &Release)]) -> sqlx::Result<()> {
        self.add_fences(rows, |(fence, _)| fence)?;
        self.add(rows, |(_, release)| release.status())?;
        self.add(rows, |(_, release)| ReleaseColumns::of(release).output)?;
        self.add(rows, |(_, release)| ReleaseColumns::of(release).error)
    }

    fn add_fences<'r, R>(&mut self, rows: &'r [R], fence: impl Fn(&'r R) -> &'r Fence) -> sqlx::Result<()> {
        self.add(rows, |row| fence(row).id.as_str())?;
        self.add(rows, |row| fence(row).run_id)?;
        self.add(rows, |row| fence(row).token)
    }

    fn add_steps<R>(&mut self, rows: &[(&StepWrite, R)]) -> sqlx::Result<()> {
        self.add_fences(rows, |(step, _)| &step.fence)?;
        self.add(rows, |(step, _)| step.build())?;
        self.add(rows, |(step, _)| &*step.key)?;
        self.add(rows, |(step, _)| step.attempt())?;
        self.add(rows, |(step, _)| interval(step.took))
    }
}
