//! Queueing runs outside the batches: in a transaction, with options, or in bulk.

use std::borrow::Cow;
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::{Connection, Executor, FromRow, PgConnection, Row};
use uuid::Uuid;

use super::columns::Columns;
use super::connections::BULK_TIMEOUT;
use super::{Schema, Statement, Store, interval};
use crate::Error;
use crate::model::automatic_key;
use crate::model::placement::Placement;
use crate::model::tags::Tags;

/// The most rows and bytes in one statement of a bulk start. A single larger input gets a statement of its own.
const BULK_ROWS: usize = 25_000;
const BULK_BYTES: usize = 8 << 20;

/// Does what `queue_run` does for a new id with no options and no limit key, at less cost to the application's
/// transaction. If it inserts nothing, the start must go through `queue_run`.
const QUEUE_PLAIN: &str = "
    WITH inserted AS (
        INSERT INTO durable.runs (id, run_id, origin, name, queue, priority, status, due_at, created_at, trace)
        SELECT $1, $2, $2, $3, $4, $5, 'queued', durable.now(), durable.now(), $7 WHERE NOT durable.is_distributed()
        ON CONFLICT (id) DO NOTHING RETURNING id
    )
    INSERT INTO durable.inputs (workflow_id, run_id, input) SELECT id, $2, $6::jsonb FROM inserted";
/// The same in a transaction of its own.
pub(super) const QUEUE_PLAIN_ALONE: &str = "SELECT durable.insert_run($1, $2, $3, $4, $5, $6, $7)";

/// Whether a stored input, and the one of a start that has found it, mean the same to the workflow.
pub(crate) type CompareInputs = Box<dyn Fn(&str, &str) -> bool + Send + Sync>;

pub(crate) struct NewRun {
    pub id: String,
    pub run_id: Uuid,
    pub name: Cow<'static, str>,
    pub placement: Placement,
    pub input: String,
    /// `None` if the workflow's type is not known.
    pub is_same_input: Option<CompareInputs>,
    pub trace: Option<String>,
    /// A run that has any of these options cannot be inserted in a batch.
    pub options: StartOptions,
}

/// The input that the run with this id was started with, if it is a run of this workflow.
const FIRST_INPUT: &str = "
    SELECT input::text FROM durable.runs r JOIN durable.inputs i ON i.workflow_id = r.id AND i.run_id = r.origin
    WHERE r.id = $1 AND r.name = $2";

impl NewRun {
    fn first_input_statement(&self, schema: &Schema) -> Statement {
        sqlx::query(schema.sql(FIRST_INPUT)).bind(&self.id).bind(&*self.name)
    }

    /// Returns the stored input if the workflow would get this start's input from it, although it differs as JSON. That is so if
    /// another build stored it, before a parameter or a field was added or removed, or if it holds a secret.
    fn if_same_input(&self, stored: Option<String>) -> Option<String> {
        stored.filter(|stored| self.is_same_input.as_ref().is_some_and(|is_same| is_same(stored, &self.input)))
    }

    /// The signals as `complete_start` takes them. Their deduplication keys are the same in every try of this start, so a
    /// try after a lost reply does not send them again. By the prefix, `retention.sql` knows that they need not be kept for long.
    fn signals_json(&self) -> Option<String> {
        let signals = self.options.signals.iter().enumerate();
        let signals = signals.map(|(n, (name, json))| {
            serde_json::json!([name, json, automatic_key(format_args!("{}:{n}", self.run_id))])
        });
        (!self.options.signals.is_empty()).then(|| serde_json::Value::from_iter(signals).to_string())
    }

    /// Whether the start may signal a run with another id. If that run has finished by the next try, only the try that
    /// signalled it knows which run it was.
    pub fn may_signal_another(&self) -> bool {
        self.options.dedupe_key.is_some() && !self.options.signals.is_empty()
    }

    /// About how many bytes it adds to a statement.
    fn size(&self) -> usize {
        let signals = self.options.signals.iter().map(|(_, payload)| payload.len());
        self.id.len() + self.input.len() + self.options.tags.size() + signals.sum::<usize>()
    }

    /// Binds this run to `sql`, which is one of the two `QUEUE_PLAIN` statements. Returns `None` if the run has options
    /// or a limit key, which they do not handle.
    pub(super) fn plain_statement(&self, schema: &Schema, sql: &'static str) -> Option<Statement> {
        let Self { id, run_id, name, placement, input, trace, options, .. } = self;
        (*options == StartOptions::default() && placement.limit_key.is_none()).then(|| {
            let query = sqlx::query(schema.sql(sql)).bind(id).bind(run_id).bind(&**name).bind(placement.queue());
            query.bind(placement.priority()).bind(input).bind(trace)
        })
    }
}

#[derive(Default, PartialEq)]
pub(crate) struct StartOptions {
    pub delay: Option<Duration>,
    pub deadline: Option<Duration>,
    pub dedupe_key: Option<String>,
    pub debounce_key: Option<String>,
    pub debounce_at_most: Option<Duration>,
    pub tags: Tags,
    /// The name and the payload of each signal that goes with the start.
    pub signals: Vec<(&'static str, String)>,
}

/// The run that a start has made or found.
#[derive(Clone)]
pub(crate) struct Found {
    /// The id that was asked for, or that of the run which holds the deduplication key.
    pub id: String,
    pub is_new: bool,
}

impl Found {
    pub fn made(run: &NewRun) -> Self {
        Self { id: run.id.clone(), is_new: true }
    }
}

/// The result of queueing a run. After an error, nothing has been written.
type Queued = Result<Found, Error>;

/// What `complete_start` returns: the id, how a different run with that id differs, whether the run is new, and whether
/// it finished before it could be signalled.
type StartRow = (String, Option<String>, bool, bool);

fn queued(row: StartRow) -> Queued {
    match row {
        (id, Some(reason), ..) => Err(Error::Conflict { id, reason }),
        (id, None, _, true) => Err(Error::Finished { id }),
        (id, None, is_new, false) => Ok(Found { id, is_new }),
    }
}

const QUEUE_IN_TX: &str = "
    SELECT * FROM durable.queue_run_with(($1, $2, $3, $4, $5, $6, $7::jsonb, $8, $9, $10, $11, $12, $13), $14::jsonb, $15::jsonb)";

impl Store {
    /// Binds the run as a `new_run` with this input, and then its tags.
    pub(super) fn start_statement(&self, sql: &'static str, run: &NewRun, input: &str) -> Statement {
        let NewRun { id, run_id, name, placement, trace, options, .. } = run;
        let query = self.query(sql).bind(id).bind(run_id).bind(&**name);
        let query = query.bind(placement.queue()).bind(&placement.limit_key).bind(placement.priority()).bind(input);
        let query = query.bind(options.delay.map(interval)).bind(options.deadline.map(interval));
        let query = query.bind(&options.dedupe_key).bind(&options.debounce_key);
        query.bind(options.debounce_at_most.map(interval)).bind(trace).bind(options.tags.to_json())
    }

    /// Queues a run in the caller's transaction.
    pub async fn queue_in(&self, tx: &mut PgConnection, run: &NewRun) -> sqlx::Result<Queued> {
        if let Some(query) = run.plain_statement(&self.schema, QUEUE_PLAIN)
            && query.execute(&mut *tx).await?.rows_affected() > 0
        {
            return Ok(Ok(Found::made(run)));
        }
        let row = self.queue_with_input(tx, run, &run.input).await?;
        self.settle_conflict(tx, run, row).await
    }

    async fn queue_with_input(&self, tx: &mut PgConnection, run: &NewRun, input: &str) -> sqlx::Result<StartRow> {
        StartRow::from_row(&self.start_statement(QUEUE_IN_TX, run, input).bind(run.signals_json()).fetch_one(tx).await?)
    }

    /// If the start conflicts only in how its input is stored, this repeats it with the stored input.
    async fn settle_conflict(&self, tx: &mut PgConnection, run: &NewRun, mut row: StartRow) -> sqlx::Result<Queued> {
        if row.1.is_some() {
            let stored = run.first_input_statement(&self.schema).fetch_optional(&mut *tx).await?;
            if let Some(input) = run.if_same_input(stored.map(|row| row.try_get(0)).transpose()?) {
                row = self.queue_with_input(tx, run, &input).await?;
            }
        }
        Ok(queued(row))
    }

    /// Queues a run in a transaction of its own. It fails with a lock timeout rather than wait long for another
    /// transaction.
    pub async fn queue(&self, run: &NewRun) -> sqlx::Result<Queued> {
        self.require_node_of(&run.id)?;
        let sql = "
            SELECT queued.* FROM durable.begin_call() AS first, durable.queue_run_with(
                (CASE WHEN first IS NOT NULL THEN $1 END, $2, $3, $4, $5, $6, $7::jsonb, $8, $9, $10, $11, $12, $13),
                $14::jsonb, $15::jsonb) AS queued";
        let statement = |input: &str| self.start_statement(sql, run, input).bind(run.signals_json());
        let mut row: StartRow = self.callers.row(BULK_TIMEOUT, statement(&run.input)).await?;
        if row.1.is_some() {
            let mut stored = self.callers.column(BULK_TIMEOUT, run.first_input_statement(&self.schema)).await?;
            if let Some(input) = run.if_same_input(stored.pop()) {
                row = self.callers.row(BULK_TIMEOUT, statement(&input)).await?;
            }
        }
        Ok(queued(row))
    }

    /// Queues all these runs in one commit, and tries again after a transient error.
    ///
    /// This uses the application's pool, because it may take long or wait for another transaction, and must not tie up one
    /// of the engine's few connections.
    pub async fn queue_all(&self, runs: &[NewRun]) -> sqlx::Result<Result<Vec<Found>, Error>> {
        // What the last try that got as far as its commit had found.
        let in_doubt = Mutex::new(None::<Vec<Found>>);
        let witness = runs.iter().position(NewRun::may_signal_another);
        self.retry_briefly(|| async {
            let mut connection = self.connections.application.acquire().await?;
            let earlier = in_doubt.lock().clone();
            if let Some((found, at)) = earlier.zip(witness) {
                let query = self.query("SELECT durable.has_signals($1, $2::jsonb)").bind(&found[at].id);
                if query.bind(runs[at].signals_json()).fetch_one(&mut *connection).await?.try_get(0)? {
                    return Ok(Ok(found));
                }
            }
            let mut tx = connection.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
            // It must not keep a pooled connection from tx steps while it waits for another transaction. A lock timeout
            // throws its work away, so it waits longer the more runs it has.
            let sql = "SELECT pg_catalog.set_config('lock_timeout', $1, true) FROM durable.begin_write(NULL)";
            tx.execute(self.query(sql).bind(format!("{}ms", 5 + runs.len() / 10))).await?;
            let found = self.queue_in_chunks(&mut tx, runs).await?;
            if let (Ok(found), Some(_)) = (&found, witness) {
                *in_doubt.lock() = Some(found.clone());
            }
            if found.is_ok() { tx.commit().await } else { tx.rollback().await }.map(|()| found)
        })
        .await
    }

    /// Queues all these runs in the caller's transaction, under a savepoint, so that after an error none is queued.
    pub async fn queue_all_in(
        &self,
        tx: &mut PgConnection,
        runs: &[NewRun],
    ) -> sqlx::Result<Result<Vec<Found>, Error>> {
        let mut savepoint = tx.begin().await?;
        let found = self.queue_in_chunks(&mut savepoint, runs).await?;
        if found.is_ok() { savepoint.commit().await } else { savepoint.rollback().await }.map(|()| found)
    }

    /// Stops at the first run that is refused. The caller must then roll back.
    async fn queue_in_chunks(&self, tx: &mut PgConnection, runs: &[NewRun]) -> sqlx::Result<Result<Vec<Found>, Error>> {
        let (mut all, mut remaining) = (Vec::with_capacity(runs.len()), runs);
        while !remaining.is_empty() {
            let mut bytes = 0;
            let fits = |run: &&NewRun| {
                bytes += run.size();
                bytes <= BULK_BYTES
            };
            let chunk;
            (chunk, remaining) = remaining.split_at(remaining.iter().take(BULK_ROWS).take_while(fits).count().max(1));
            let before = all.len();
            all.extend(chunk.iter().map(Found::made));
            for row in self.bulk_start_statement(chunk)?.fetch_all(&mut *tx).await? {
                let at = row.try_get::<i64, _>("place")? as usize - 1;
                match self.settle_conflict(tx, &chunk[at], StartRow::from_row(&row)?).await? {
                    Ok(found) => all[before + at] = found,
                    Err(error) => return Ok(Err(error)),
                }
            }
        }
        Ok(Ok(all))
    }

    fn bulk_start_statement(&self, runs: &[NewRun]) -> sqlx::Result<Statement> {
        let sql = "
            SELECT found_id, difference, is_new, is_too_late, place FROM durable.queue_runs_with(ARRAY(
                SELECT w::durable.new_run
                FROM unnest($1, $2, $3, $4, $5, $6, $7::jsonb[], $8, $9, $10, $11, $12, $13) AS w), $14::jsonb[], $15::jsonb[])";
        let mut columns = Columns::default();
        columns.add(runs, |run| run.id.as_str())?;
        columns.add(runs, |run| run.run_id)?;
        columns.add(runs, |run| &*run.name)?;
        columns.add(runs, |run| run.placement.queue())?;
        columns.add(runs, |run| run.placement.limit_key.as_deref())?;
        columns.add(runs, |run| run.placement.priority())?;
        columns.add(runs, |run| run.input.as_str())?;
        columns.add(runs, |run| run.options.delay.map(interval))?;
        columns.add(runs, |run| run.options.deadline.map(interval))?;
        columns.add(runs, |run| run.options.dedupe_key.as_deref())?;
        columns.add(runs, |run| run.options.debounce_key.as_deref())?;
        columns.add(runs, |run| run.options.debounce_at_most.map(interval))?;
        columns.add(runs, |run| run.trace.as_deref())?;
        columns.add(runs, |run| run.options.tags.to_json())?;
        columns.add(runs, NewRun::signals_json)?;
        Ok(sqlx::query_with(self.schema.sql(sql), columns.into_arguments()))
    }
}
