//! The admin API's statements. Reads return each row as JSON, which serde decodes, so a struct's field names must match
//! the query's column names.

/// The columns of a [`Run`](crate::admin::Run), from a row of `runs`. `due_at` is capped at the year 9999, since a
/// `Timestamp` cannot hold a later one.
macro_rules! run_columns {
    () => {
        "id, run_id, name AS workflow, status, queue, limit_key, priority, parent_id, schedule,
         pg_catalog.to_hex(worker) AS worker, created_at, started_at, finished_at,
         CASE WHEN status = 'stalled' THEN coalesce(was_due_at, started_at) ELSE finished_at END AS stopped_at,
         (offered_as = '@paused' AND finished_at IS NULL) IS TRUE AS paused,
         CASE WHEN due_at > '9999-01-01Z' THEN '9999-01-01Z' ELSE due_at END AS due_at"
    };
}

/// A statement that gives each row of this query as JSON.
macro_rules! as_json {
    ($($query:expr),+) => {
        concat!("SELECT pg_catalog.to_json(found)::text FROM (", $($query,)+ ") AS found")
    };
}

mod actions;
mod causes;
mod fleet;
mod fleet_actions;
mod listing;
mod story;

pub(crate) use actions::Acted;
pub(crate) use causes::{Cause, Clues};
pub(crate) use fleet::DatabaseInfo;
use serde::de::DeserializeOwned;
use sqlx::{Arguments, AssertSqlSafe, Execute};
pub(crate) use story::{Awaited, Blockers, FaultRow, RunRow, StepRow};

use super::connections::BULK_TIMEOUT;
use super::{Statement, Store};

impl Store {
    /// Runs a query whose rows are JSON, and decodes them. The statement is not cached, so that it is planned for its
    /// actual arguments: most queries have conditions that a null argument turns off.
    async fn read<T: DeserializeOwned>(&self, query: impl Fn() -> Statement) -> sqlx::Result<Vec<T>> {
        let rows = self.retry_briefly(|| self.admin.column::<String>(BULK_TIMEOUT, query().persistent(false))).await?;
        rows.iter().map(|row| serde_json::from_str(row).map_err(|why| sqlx::Error::Decode(why.into()))).collect()
    }

    /// The same for a query that gives one row.
    async fn read_one<T: DeserializeOwned>(&self, query: impl Fn() -> Statement) -> sqlx::Result<T> {
        self.read(query).await?.pop().ok_or(sqlx::Error::RowNotFound)
    }

    /// The database's time, in microseconds since 1970. Unlike [`now`](Self::now), this does not wait behind a worker's statements.
    pub async fn read_time(&self) -> sqlx::Result<i64> {
        self.read_one(|| self.query("SELECT durable.micros(durable.now())::text")).await
    }

    /// Does [`read`](Self::read) for a query over many runs. On Citus it runs on each shard that is not down, so the caller must merge
    /// the rows. It may name only the tables of runs, and views of those with an alias.
    async fn read_each_shard<T: DeserializeOwned>(&self, query: impl Fn() -> Statement) -> sqlx::Result<Vec<T>> {
        self.read_shards_of(None, query).await
    }

    /// The same for a query that finds only the runs with these ids, if any are given.
    async fn read_shards_of<T: DeserializeOwned>(
        &self,
        ids: Option<&[&str]>,
        query: impl Fn() -> Statement,
    ) -> sqlx::Result<Vec<T>> {
        if !self.is_distributed() {
            return self.read(query).await;
        }
        let on_shards = || {
            let mut query = query();
            let arguments = query.take_arguments().ok().flatten().unwrap_or_default();
            let literals: Vec<String> = (1..=arguments.len()).map(|n| format!("durable.literal(${n})")).collect();
            let (next, literals) = (literals.len() + 1, literals.join(", "));
            let sql = format!("SELECT * FROM durable.query_shards(${next}, ARRAY[{literals}]::text[], ${})", next + 1);
            sqlx::query_with(AssertSqlSafe(self.schema.qualify(&sql)), arguments)
                .bind(query.sql().as_str().to_owned())
                .bind(ids)
        };
        self.read(on_shards).await
    }
}
