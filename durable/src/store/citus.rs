//! Distributing the schema over Citus's nodes. `sql/README.md` explains how the routines run there.

use std::sync::atomic::Ordering::Relaxed;

use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};

use super::Store;
use super::migrate::PREPARE_TRANSACTION;
use super::migration_sql::{KNOWN, NARROW_SEARCH_PATH, statement};
use crate::Error;

const DISTRIBUTE: &str = include_str!("../../sql/citus/distribute.sql");

/// A statement that is true if the schema cannot be distributed, and why.
const OBSTACLES: [(&str, &str); 6] = [
    (
        "SELECT NOT EXISTS (SELECT FROM pg_extension WHERE extname = 'citus')",
        "the database does not have the extension `citus`",
    ),
    (
        "SELECT NOT EXISTS (SELECT FROM pg_dist_node JOIN pg_dist_local_group USING (groupid) WHERE groupid = 0)",
        "this is not a coordinator that knows its own address: connect to the coordinator, and call `citus_set_coordinator_host`",
    ),
    ("SELECT current_setting('citus.shard_replication_factor') <> '1'", "citus.shard_replication_factor must be 1"),
    (
        "SELECT EXISTS (SELECT FROM run_command_on_workers('SHOW synchronous_commit') WHERE result = 'off')
                AND current_setting('synchronous_commit') <> 'off'",
        "a node has synchronous_commit off, and would lose checkpoints in a crash",
    ),
    ("SELECT to_regclass('durable.test_clock') IS NOT NULL", "it has the test kit's clock"),
    (
        "SELECT EXISTS (SELECT FROM durable.workers WHERE expires_at >= durable.now())",
        "it has live workers: shut them down first",
    ),
];

/// Keeps out a worker that launches meanwhile.
const LOCK_WORKERS: &str = "LOCK durable.workers IN EXCLUSIVE MODE";

const LOCK_RUNS: &str = "
    SET LOCAL citus.multi_shard_modify_mode = 'sequential';
    LOCK durable.runs, durable.inputs, durable.results, durable.checkpoints, durable.failed_attempts, durable.messages,
         durable.wakes, durable.updates, durable.interventions, durable.tag_values";

impl Store {
    /// In one transaction, with no time limit. Does nothing if it has been done.
    pub async fn distribute(&self) -> Result<(), Error> {
        self.move_to_nodes().await.map_err(|error| self.while_doing("distribute", error))
    }

    async fn move_to_nodes(&self) -> Result<(), Error> {
        let mut connection = self.open_for_migration().await?;
        let mut tx = connection.begin().await?;
        tx.execute(AssertSqlSafe(format!("{PREPARE_TRANSACTION}; DO $$ BEGIN\n{NARROW_SEARCH_PATH} END $$"))).await?;
        // The schema is current, so all that this does is to take the lock that keeps out migrations and other such calls.
        tx.execute(AssertSqlSafe(statement(&self.schema))).await?;
        tx.execute(self.schema.sql(LOCK_WORKERS)).await?;
        if self.asks(&mut tx, "SELECT durable.is_distributed()").await? {
            return Ok(tx.rollback().await?);
        }
        if let Some(reason) = self.obstacle(&mut tx).await? {
            tx.rollback().await?;
            return Err(Error::CannotDistribute { schema: self.schema.name().to_owned(), reason: reason.to_owned() });
        }
        tx.execute(self.schema.sql(LOCK_RUNS)).await?;
        tx.execute(self.schema.sql(DISTRIBUTE)).await?;
        // This time it finds a distributed schema, and applies the routines for one.
        tx.execute(AssertSqlSafe(statement(&self.schema))).await?;
        tx.commit().await?;
        tracing::info!(schema = self.schema.name(), "distributed");
        Ok(())
    }

    /// Whether the schema was distributed when it was last checked or migrated.
    pub fn is_distributed(&self) -> bool {
        self.is_distributed.load(Relaxed)
    }

    async fn obstacle(&self, tx: &mut PgConnection) -> sqlx::Result<Option<&'static str>> {
        for (sql, reason) in OBSTACLES {
            if self.asks(tx, sql).await? {
                return Ok(Some(reason));
            }
        }
        let is_newer = self.schema.sql("SELECT max(version) > $1 FROM durable.migrations");
        let is_newer: bool = sqlx::query_scalar(is_newer).bind(KNOWN).fetch_one(tx).await?;
        Ok(is_newer.then_some("a newer release has migrated it: distribute it with that one"))
    }

    async fn asks(&self, tx: &mut PgConnection, sql: &'static str) -> sqlx::Result<bool> {
        sqlx::query_scalar(self.schema.sql(sql)).fetch_one(tx).await
    }
}
