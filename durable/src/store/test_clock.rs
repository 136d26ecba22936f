//! The test kit's clock.

use sqlx::{Connection, Executor};

use super::connections::TIMEOUT;
use super::{Store, sqlstate};

/// Replaces `durable.now()` with a clock that a test can move, and adds the function behind [`Store::test_idleness`].
const INSTALL: &str = "
    CREATE TABLE IF NOT EXISTS durable.test_clock AS SELECT interval '0' AS lead;
    ALTER TABLE durable.test_clock REPLICA IDENTITY FULL;

    CREATE OR REPLACE FUNCTION durable.now() RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$
    BEGIN
        RETURN pg_catalog.statement_timestamp() + (SELECT lead FROM durable.test_clock);
    END $$;

    -- Being stable, it sees all as of one moment, and so misses no work that is passing from one table to another.
    CREATE OR REPLACE FUNCTION durable.test_outlook(names text[], queues text[], OUT is_idle boolean, OUT next_in bigint)
    LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
    BEGIN
        is_idle := NOT (
            EXISTS (SELECT FROM durable.runs WHERE worker IS NOT NULL)
            OR EXISTS (SELECT FROM durable.wakes)
            OR EXISTS (SELECT FROM durable.deferred WHERE due_at <= durable.now())
            OR EXISTS (SELECT FROM durable.key_changes)
            OR EXISTS (SELECT FROM durable.debounces WHERE due_at <= durable.now())
            OR EXISTS (
                SELECT FROM durable.timetables t WHERE next_at <= durable.now() AND NOT (
                    overlap IN ('wait', 'cancel')
                    AND EXISTS (SELECT FROM durable.runs WHERE schedule = t.name AND finished_at IS NULL))
                  OR overlap = 'cancel' AND next_at <= durable.now() AND EXISTS (
                    SELECT FROM durable.runs r WHERE schedule = t.name AND finished_at IS NULL AND NOT durable.is_held_back(r)
                      AND NOT EXISTS (SELECT FROM durable.tick_cancellations WHERE schedule = t.name AND tick >= t.next_at)))
            OR EXISTS (
                SELECT FROM durable.runs r WHERE schedule IS NOT NULL AND finished_at IS NULL
                GROUP BY schedule HAVING bool_and(durable.is_held_back(r)))
            OR EXISTS (
                SELECT FROM (SELECT name, queue, stage, due_at FROM durable.plain_runs
                             UNION ALL SELECT name, queue, stage, due_at FROM durable.key_fronts) AS f
                LEFT JOIN durable.queue_rules q ON q.name = f.queue
                WHERE due_at <= durable.now() AND f.name = ANY (names) AND (queues IS NULL OR f.queue = ANY (queues))
                  AND stage = ANY (durable.open_stages(q, durable.room(q, '{}'))))
            OR EXISTS (SELECT FROM durable.misfits WHERE addressee > ''));
        next_in := durable.micros(least(
            (SELECT min(due_at) FROM durable.runs WHERE due_at > durable.now()),
            (SELECT min(due_at) FROM durable.debounces WHERE due_at > durable.now()),
            (SELECT min(due_at) FROM durable.deferred d WHERE due_at > durable.now() AND kind = 'deadline'
               AND EXISTS (SELECT FROM durable.runs WHERE id = d.workflow_id AND finished_at IS NULL)),
            (SELECT min(next_at) FROM durable.timetables WHERE next_at > durable.now()),
            (SELECT min(expires_at) FROM durable.rate_uses WHERE expires_at > durable.now())
        )) - durable.micros(durable.now());
    END $$";

impl Store {
    /// Returns whether the database has a test clock, and whether it has any runs or workers.
    pub async fn test_clock_status(&self) -> sqlx::Result<(bool, bool)> {
        let sql = "
            SELECT pg_catalog.to_regclass('durable.test_clock') IS NOT NULL,
                   EXISTS (SELECT 1 FROM durable.runs) OR EXISTS (SELECT 1 FROM durable.workers)";
        match self.general.row(TIMEOUT, self.query(sql)).await {
            Err(error) if sqlstate(&error).is_some_and(|code| code == "42P01") => Ok((false, false)),
            found => found,
        }
    }

    /// Installs the test clock. A migration can restore the real `now()`, so this must be called after each one. An
    /// existing test clock keeps its time.
    pub async fn install_test_clock(&self) -> sqlx::Result<()> {
        let mut connection = self.connections.open().await?;
        connection.execute(self.schema.sql(INSTALL)).await?;
        connection.close().await
    }

    /// Moves the clock, and the expiry of every lease with it so that none lapses. Held runs are woken, so that they
    /// read the time again.
    pub async fn move_test_clock(&self, micros: i64) -> sqlx::Result<()> {
        let sql = "
            WITH lead AS (SELECT $1 * interval '1 microsecond' AS by),
                 leases AS (UPDATE durable.workers SET expires_at = expires_at + by FROM lead),
                 woken AS (UPDATE durable.runs SET wakes = wakes + 1 WHERE worker IS NOT NULL)
            UPDATE durable.test_clock SET lead = test_clock.lead + by FROM lead";
        self.general.any(TIMEOUT, self.query(sql).bind(micros)).await.map(drop)
    }

    /// Whether a worker for these workflows and queues has nothing to do, and the microseconds until something is due.
    pub async fn test_idleness(&self, names: &[&str], queues: Option<&[String]>) -> sqlx::Result<(bool, Option<i64>)> {
        self.general
            .row(TIMEOUT, self.query("SELECT * FROM durable.test_outlook($1, $2)").bind(names).bind(queues))
            .await
    }
}
