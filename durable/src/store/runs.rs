//! Claiming, resuming and reading runs.

use std::time::{Duration, Instant};

use sqlx::postgres::PgRow;
use sqlx::{FromRow, Row};
use uuid::Uuid;

use super::connections::{BULK_TIMEOUT, TIMEOUT};
use super::{Store, interval};
use crate::model::{Claim, Fence};

impl FromRow<'_, PgRow> for Claim {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            run_id: row.try_get("run_id")?,
            name: row.try_get("name")?,
            token: row.try_get("token")?,
            fresh_input: row.try_get("fresh_input")?,
            inbox_empty_at: row.try_get("no_mail_at")?,
            is_child: row.try_get("is_child")?,
            scheduled_for: row.try_get("scheduled_for")?,
            is_limited: row.try_get("is_limited")?,
            must_yield_slot: row.try_get("is_gated")?,
            crashes: row.try_get("crashes")?,
            trace: row.try_get("trace")?,
            waited: row.try_get("waited")?,
        })
    }
}

/// When dead rows make a full search of the ready queues slow, a worker spends about one part in this many of its time
/// on full searches. In between, its claims start from the cached heads.
const FULL_SEARCH_ONE_IN: u32 = 20;
/// The longest time between full searches, since some due runs cannot be found from the cached heads.
const LONGEST_FULL_SEARCH_INTERVAL: Duration = Duration::from_secs(10);

/// What one claim passes on to the next.
#[derive(Default)]
pub(crate) struct ClaimState {
    /// Where each ready queue's head was at the last claim, in a form that only the SQL reads. It is set only while
    /// many dead rows lie before the heads, and lets the next claim skip them.
    cached_heads: Option<String>,
    next_full_search: Option<Instant>,
    /// The time from the last claim until the next run is due, if that claim saw one.
    pub next_due_in: Option<Duration>,
    /// Whether a part of the last claim has failed, and may have claimed runs all the same.
    pub is_in_doubt: bool,
}

/// The worker that makes a claim.
pub(crate) struct Claimant<'w> {
    pub worker: i64,
    pub build: &'w str,
    /// The names of its workflows.
    pub names: &'w [&'w str],
    /// `None` if it takes runs from every queue.
    pub queues: Option<&'w [String]>,
}

/// A row of `read_states`.
pub(super) type StateRow = (String, String, String, bool, Option<String>, Option<String>, Option<String>);

/// A row of `claim_runs`.
enum ClaimRow {
    Run(Claim),
    /// An extra row with no id: the heads to cache, and the microseconds until the next run is due.
    Summary(Option<String>, Option<i64>),
}

impl FromRow<'_, PgRow> for ClaimRow {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        match row.try_get::<Option<&str>, _>("id")? {
            Some(_) => Claim::from_row(row).map(Self::Run),
            None => Ok(Self::Summary(row.try_get("fresh_input")?, row.try_get("token")?)),
        }
    }
}

#[derive(Clone)]
pub(crate) struct RunState {
    pub name: String,
    pub status: String,
    pub finished: bool,
    pub stall: Option<String>,
    pub output: Option<String>,
    pub error: Option<String>,
}

impl Store {
    /// Claims up to `most` due runs, the most urgent first.
    pub async fn claim(
        &self,
        claimant: &Claimant<'_>,
        most: usize,
        claim_state: &mut ClaimState,
    ) -> sqlx::Result<Vec<Claim>> {
        let (&Claimant { worker, names, queues, .. }, most) = (claimant, i32::try_from(most).unwrap_or(i32::MAX));
        (claim_state.next_due_in, claim_state.is_in_doubt) = (None, false);
        if let Some(nodes) = self.nodes.get()
            && let Some(claims) = Box::pin(self.claim_on_nodes(nodes, claimant, most, claim_state)).await
        {
            return claims;
        }
        let began = Instant::now();
        let is_full_search =
            claim_state.cached_heads.is_none() || claim_state.next_full_search.is_none_or(|at| at <= began);
        let query = self.query("SELECT * FROM durable.claim_runs($1, $2, $3, $4, $5, $6)").bind(worker).bind(names);
        let query = query.bind(queues).bind(most);
        let mut claims = Vec::new();
        for row in self.general.rows(TIMEOUT, query.bind(claim_state.cached_heads.take()).bind(is_full_search)).await? {
            match row {
                ClaimRow::Run(claim) => claims.push(claim),
                ClaimRow::Summary(cached_heads, due_in) => {
                    (claim_state.cached_heads, claim_state.next_due_in) =
                        (cached_heads, due_in.map(|micros| Duration::from_micros(micros.unsigned_abs())));
                }
            }
        }
        if is_full_search {
            claim_state.next_full_search =
                Some(began + (FULL_SEARCH_ONE_IN * began.elapsed()).min(LONGEST_FULL_SEARCH_INTERVAL));
        }
        Ok(claims)
    }

    /// Records that the pass is ending while a step has begun and has no checkpoint, so the step may have had its
    /// effect.
    pub async fn note_cut_short(&self, fence: &Fence) -> sqlx::Result<()> {
        self.note_pass(fence, "cut short").await.map(drop)
    }

    /// Records that a monitored pass is beginning, so that a crash during it counts against this run. Returns false if
    /// the fence is stale.
    pub async fn note_monitored_pass(&self, fence: &Fence) -> sqlx::Result<bool> {
        self.note_pass(fence, "monitored").await
    }

    /// Records that a monitored pass has made progress, so that the run's earlier crashes no longer count.
    pub async fn note_progress(&self, fence: &Fence) -> sqlx::Result<()> {
        self.note_pass(fence, "progress").await.map(drop)
    }

    async fn note_pass(&self, fence: &Fence, event: &'static str) -> sqlx::Result<bool> {
        let query = self.query("SELECT durable.note_pass($1, $2, $3) FROM durable.begin_call()");
        self.general.row(TIMEOUT, query.bind(&fence.id).bind(fence.token).bind(event)).await.map(|(is_held,)| is_held)
    }

    /// Ends a pass, and stalls its run until an operator resumes it. Returns false if the fence is stale.
    pub async fn stall(&self, fence: &Fence, reason: &str, cut_short: bool) -> sqlx::Result<bool> {
        let query = self.query("SELECT durable.stall_held_run($1, $2, $3, $4) FROM durable.begin_write(ARRAY[$5])");
        let query = query.bind(&fence.id).bind(fence.token).bind(reason).bind(cut_short).bind(fence.worker);
        self.general.row(TIMEOUT, query).await.map(|(stalled,)| stalled)
    }

    /// Ends a pass, and queues its run for later. Returns false if the fence is stale.
    pub async fn postpone(&self, fence: &Fence, delay: Duration, cut_short: bool) -> sqlx::Result<bool> {
        let query = self.query("SELECT durable.postpone_held_run($1, $2, $3, $4) FROM durable.begin_write(ARRAY[$5])");
        let query = query.bind(&fence.id).bind(fence.token).bind(interval(delay)).bind(cut_short).bind(fence.worker);
        self.general.row(TIMEOUT, query).await.map(|(is_held,)| is_held)
    }

    /// Takes a batch of the notices that runs of these workflows have stalled. Each has the run's id, its workflow and, if it is still
    /// stalled, the reason.
    pub async fn take_stall_notices(&self, names: &[&str]) -> sqlx::Result<Vec<(String, String, Option<String>)>> {
        self.general.rows(TIMEOUT, self.query("SELECT * FROM durable.take_stall_notices($1)").bind(names)).await
    }

    /// When the run finished, if it has.
    pub async fn finished_at(&self, id: &str) -> sqlx::Result<Option<i64>> {
        let query = self.query("SELECT durable.micros(finished_at) FROM durable.runs WHERE id = $1").bind(id);
        Ok(self.general.column(TIMEOUT, query).await?.pop().flatten())
    }

    /// Retries the run if `failed_at` is still the time at which it failed. The inner error says why it was refused.
    pub async fn retry(&self, id: &str, failed_at: Option<i64>) -> sqlx::Result<Result<(), String>> {
        let query = self.query("SELECT durable.retry_run($1, durable.time_of($2)) FROM durable.begin_call()");
        match self.callers.any(BULK_TIMEOUT, query.bind(id).bind(failed_at)).await {
            Err(sqlx::Error::Database(error)) if error.code().is_some_and(|code| code == "DR003") => {
                Ok(Err(error.message().to_owned()))
            }
            retried => retried.map(|_| Ok(())),
        }
    }

    /// Returns the id, run id, workflow and scheduled time of the run with this id. With `after`, it returns them for
    /// the next 100 unfinished runs in order of id instead.
    pub async fn run_summaries(&self, id: &str, after: bool) -> sqlx::Result<Vec<(String, Uuid, String, Option<i64>)>> {
        let sql = match after {
            false => "SELECT id, run_id, name, durable.micros(scheduled_for) FROM durable.runs WHERE id = $1",
            true => {
                "
                SELECT id, run_id, name, durable.micros(scheduled_for) FROM durable.runs
                WHERE id > $1 AND finished_at IS NULL ORDER BY id LIMIT 100"
            }
        };
        self.general.rows(BULK_TIMEOUT, self.query(sql).bind(id)).await
    }

    /// Queues the run again with this input, a new run id and no history. Returns false if the fence is stale.
    pub async fn continue_as_new(&self, fence: &Fence, input: &str, keeps_history: bool) -> sqlx::Result<bool> {
        let sql = "SELECT durable.continue_run_with($1, $2, $3::jsonb, $5) FROM durable.begin_write(ARRAY[$4])";
        let query =
            self.query(sql).bind(&fence.id).bind(fence.token).bind(input).bind(fence.worker).bind(keeps_history);
        self.general.row(BULK_TIMEOUT, query).await.map(|(continued,)| continued)
    }

    /// Claims the run for `worker` or, if that is not possible, makes it due. Does nothing if the run is held, has
    /// finished, or does not belong to the workflow `name`.
    pub async fn resume(
        &self,
        id: &str,
        name: &str,
        worker: Option<i64>,
        queues: Option<&[String]>,
    ) -> sqlx::Result<Option<Claim>> {
        let sql = "
            SELECT claim.* FROM durable.begin_call() AS first,
                durable.resume_run(CASE WHEN first IS NOT NULL THEN $1 END, $2, $3, $4) AS claim";
        let query = self.query(sql);
        Ok(self.callers.rows(TIMEOUT, query.bind(id).bind(name).bind(worker).bind(queues)).await?.pop())
    }

    /// The run's workflow, and whether it is held by a worker whose lease has lapsed.
    pub async fn is_abandoned(&self, id: &str) -> sqlx::Result<Option<(String, bool)>> {
        let sql = "
            WITH run AS MATERIALIZED (SELECT name, worker FROM durable.runs WHERE id = $1)
            SELECT name, worker IS NOT NULL AND NOT EXISTS (
                SELECT 1 FROM durable.workers w WHERE w.id = run.worker AND w.expires_at >= durable.now())
            FROM run";
        Ok(self.general.rows(TIMEOUT, self.query(sql).bind(id)).await?.pop())
    }

    /// The state of each of these runs that exists, by id. Results are read only if asked for.
    pub async fn states(&self, ids: &[&str], with_results: bool) -> sqlx::Result<Vec<(String, RunState)>> {
        let (mut rows, unread) = match self.nodes.get() {
            Some(nodes) => Box::pin(nodes.read_states(ids, with_results)).await,
            None => (Vec::new(), ids.to_vec()),
        };
        if !unread.is_empty() {
            let query = self.query("SELECT * FROM durable.read_states($1, $2)").bind(unread).bind(with_results);
            rows.extend(self.general.rows::<StateRow>(BULK_TIMEOUT, query).await?);
        }
        let state = |(id, name, status, finished, stall, output, error)| {
            (id, RunState { name, status, finished, stall, output, error })
        };
        Ok(rows.into_iter().map(state).collect())
    }
}
