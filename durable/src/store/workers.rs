//! Leases, and taking runs away from workers that have lost theirs.

use std::time::Duration;

use super::connections::{BULK_TIMEOUT, TIMEOUT};
use super::{Store, interval};

/// Once this many of a run's workers in a row have died with no progress made, the run gets monitored passes.
pub(crate) const MONITOR_AT: i16 = 2;
/// Once this many have died in that way, the run is stalled as a crash loop.
const STALL_AT: i16 = 6;

/// The state on the server of the transaction that carries some backend tag.
pub(crate) enum TxState {
    Open {
        pid: i32,
        is_idle: bool,
    },
    /// It has committed, failed or been rolled back, or has not begun.
    Ended,
    /// The backend that it was seen on has exited.
    BackendExited,
}

/// What a worker must know of a run that it holds.
pub(crate) struct HeldState {
    /// The run's wake counter.
    pub wakes: i64,
    /// Whether the run must give up its queue's slot while it waits.
    pub must_yield_slot: bool,
    pub is_paused: bool,
}

impl Store {
    /// Takes out a lease, and adds to the names of the steps that are known. `worker` must be an id that has never held a run.
    pub async fn register_worker(
        &self,
        worker: i64,
        build: &str,
        [workflows, steps]: [&[&str]; 2],
        queues: Option<&[String]>,
        concurrency: u32,
        lease: Duration,
    ) -> sqlx::Result<()> {
        let sql = "
            WITH known AS (
                INSERT INTO durable.step_names
                SELECT pg_catalog.unnest($9::text[]) UNION SELECT '@' || pg_catalog.unnest($3::text[]) ORDER BY 1 ON CONFLICT DO NOTHING)
            INSERT INTO durable.workers (id, build, workflows, started_at, expires_at, queues, host, pid, concurrency)
            VALUES ($1, $2, $3, durable.now(), durable.now() + $4, $5, $6, $7, $8)";
        let query = self.query(sql).bind(worker).bind(build).bind(workflows).bind(interval(lease)).bind(queues);
        let query = query.bind(whoami::hostname().unwrap_or_default()).bind(i64::from(std::process::id()));
        let query = query.bind(concurrency.cast_signed()).bind(steps);
        self.liveness.any(TIMEOUT, query).await.map(drop)
    }

    /// Extends the lease, and returns false if it has been revoked. A lease that has lapsed but has not been revoked is
    /// renewed, since no run is taken from a worker while its row exists.
    pub async fn renew(&self, worker: i64, lease: Duration, time_limit: Duration) -> sqlx::Result<bool> {
        // A heartbeat that was delayed on its way must not shorten what a later one granted.
        let sql = "
            UPDATE durable.workers SET expires_at = greatest(expires_at, durable.now() + $2)
            WHERE id = $1 RETURNING id";
        let query = self.query(sql).bind(worker).bind(interval(lease));
        self.liveness.any(time_limit, query).await
    }

    pub async fn unregister_worker(&self, worker: i64) -> sqlx::Result<()> {
        let query = self.query("DELETE FROM durable.workers WHERE id = $1").bind(worker);
        self.liveness.any(TIMEOUT, query).await.map(drop)
    }

    /// Revokes every lease that has lapsed, and returns the ids of those workers.
    pub async fn revoke_lapsed(&self) -> sqlx::Result<Vec<i64>> {
        let sql = "
            DELETE FROM durable.workers
            WHERE id IN (SELECT id FROM durable.workers WHERE expires_at < durable.now() FOR UPDATE SKIP LOCKED)
            RETURNING id";
        self.general.column(TIMEOUT, self.query(sql)).await
    }

    /// The workers that hold runs and have no lease.
    pub async fn departed(&self) -> sqlx::Result<Vec<i64>> {
        self.general.column(TIMEOUT, self.query("SELECT * FROM durable.departed()")).await
    }

    /// Terminates the backends whose open transaction carries one of these backend tags. A tag is a worker's id, or
    /// belongs to one tx step. Returns how many backends it found, so zero means that those transactions are over.
    pub async fn end_transactions(&self, tags: &[i64]) -> sqlx::Result<i64> {
        let query = self.query("SELECT durable.end_transactions($1)").bind(tags);
        self.general.row(TIMEOUT, query).await.map(|(count,)| count)
    }

    /// `backend` is the process id that an earlier call returned for this tag, if one did.
    pub async fn tx_state(&self, tag: i64, backend: Option<i32>) -> sqlx::Result<TxState> {
        let sql = "
            SELECT pid, is_idle, $2::integer IS NULL OR EXISTS (SELECT FROM pg_catalog.pg_stat_get_activity($2))
            FROM (SELECT) AS one LEFT JOIN durable.marked_backends(ARRAY[$1]) ON true";
        Ok(match self.general.row(TIMEOUT, self.query(sql).bind(tag).bind(backend)).await? {
            (Some(pid), Some(is_idle), _) => TxState::Open { pid, is_idle },
            (.., true) => TxState::Ended,
            (.., false) => TxState::BackendExited,
        })
    }

    /// Queues a batch of the runs of departed workers again. With `have_died`, crash-loop detection counts this as a crash.
    /// Returns how many runs it took, and whether some are left.
    pub async fn requeue(&self, departed: &[i64], have_died: bool) -> sqlx::Result<(i32, bool)> {
        let query = self.query("SELECT * FROM durable.requeue_runs($1, $2, $3, $4)").bind(departed).bind(have_died);
        self.general.row(BULK_TIMEOUT, query.bind(MONITOR_AT).bind(STALL_AT)).await
    }

    /// Hands off runs with a mismatch to the builds that have come up, and withdraws hand-offs to the builds that have
    /// gone. Returns how many runs it updated.
    pub async fn update_hand_offs(&self) -> sqlx::Result<i32> {
        self.general.row(TIMEOUT, self.query("SELECT durable.renew_offers()")).await.map(|(renewed,)| renewed)
    }

    /// The fencing token and the state of each of these runs that is held.
    pub async fn held_states(&self, ids: &[&str]) -> sqlx::Result<Vec<(i64, HeldState)>> {
        let rows = self.general.rows(TIMEOUT, self.query("SELECT * FROM durable.read_held_runs($1)").bind(ids)).await?;
        let state =
            |(token, wakes, must_yield_slot, is_paused)| (token, HeldState { wakes, must_yield_slot, is_paused });
        Ok(rows.into_iter().map(state).collect())
    }

    /// The id, run id and token of each run that this worker holds.
    pub async fn held_by(&self, worker: i64) -> sqlx::Result<Vec<(String, uuid::Uuid, i64)>> {
        let sql = "SELECT * FROM durable.runs_held_by($1)";
        let query = self.query(sql).bind(worker);
        self.general.rows(TIMEOUT, query).await
    }
}
