//! Reading a run's history, and the checkpoint writes that are too rare to batch.

use std::sync::Arc;
use std::time::Duration;

use sqlx::postgres::PgRow;
use sqlx::{FromRow, Row};

use super::connections::BULK_TIMEOUT;
use super::{GaveUp, Store};
use crate::model::{Checkpoint, Content, Fence, Loaded, Retrying, Timing};

/// Columns are read by position, which is much faster than by name for a long history.
impl FromRow<'_, PgRow> for Checkpoint {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        let text = |column: usize| row.try_get::<Option<&str>, _>(column);
        let content = match (text(1)?, text(2)?) {
            (Some(output), _) => Content::Output(output.into()),
            (None, Some(error)) => Content::Error(error.into()),
            (None, None) => Content::Refusal(text(3)?.unwrap_or_default().into()),
        };
        let (number, fingerprint, message) = (row.try_get(0)?, row.try_get(4)?, row.try_get(5)?);
        Ok(Self { number, content, fingerprint, message, build: row.try_get(6)? })
    }
}

/// A row of a history. Its first columns are those of a [`Checkpoint`].
enum Entry {
    /// `None` if the run has been deleted, or has continued as new.
    Input(Option<String>),
    CutShort,
    Checkpoint(String, Checkpoint),
    Retrying(String, Retrying),
    Unrecorded(String, Checkpoint),
    /// The column `awaits`.
    Awaits(String),
}

impl FromRow<'_, PgRow> for Entry {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        Ok(match row.try_get::<i8, _>(7)?.cast_unsigned() {
            b'c' => Self::Checkpoint(row.try_get(8)?, Checkpoint::from_row(row)?),
            b'a' => {
                let failed_attempts = row.try_get::<i32, _>("attempt")?.unsigned_abs();
                let forgiven_attempts = row.try_get::<Option<i32>, _>("forgiven")?.unwrap_or(0).unsigned_abs();
                let empty_looks = row.try_get::<Option<i64>, _>("number")?.unwrap_or(0).unsigned_abs();
                let has_heartbeat = row.try_get::<Option<i64>, _>("message")?.is_some();
                let retry_in = Duration::try_from_secs_f64(row.try_get("retry_in")?).unwrap_or_default();
                let timing = Timing::split(row.try_get::<Option<&str>, _>("build")?.unwrap_or_default()).1;
                Self::Retrying(
                    row.try_get("key")?,
                    Retrying { failed_attempts, forgiven_attempts, empty_looks, has_heartbeat, retry_in, timing },
                )
            }
            b'u' => Self::Unrecorded(row.try_get("key")?, Checkpoint::from_row(row)?),
            b'w' => Self::Awaits(row.try_get("output")?),
            b's' => Self::CutShort,
            _ => Self::Input(row.try_get("output")?),
        })
    }
}

macro_rules! entries_of {
    ($function:literal) => {
        concat!("SELECT number, output, error, refusal, fingerprint, message, build, kind, key, attempt, forgiven, retry_in FROM ", $function)
    };
}

impl Entry {
    fn add_to(self, loaded: &mut Loaded) {
        match self {
            Self::Input(input) => loaded.input = input,
            Self::CutShort => loaded.cut_short = true,
            Self::Checkpoint(key, checkpoint) => loaded.checkpoints.push((key, checkpoint)),
            Self::Retrying(key, retrying) => loaded.retrying.push((key, retrying)),
            Self::Unrecorded(key, checkpoint) => loaded.unrecorded.push((key, checkpoint)),
            Self::Awaits(json) => {
                let waits: Vec<serde_json::Value> = serde_json::from_str(&json).unwrap_or_default();
                let on_time = waits.iter().filter(|wait| wait["late"].is_null());
                loaded.last_waits = on_time.filter_map(|wait| Some(wait["key"].as_str()?.to_owned())).collect();
            }
        }
    }
}

impl Store {
    /// Reads the input and history of a run that may be going on, from one snapshot.
    pub async fn load(&self, id: &str, run_id: uuid::Uuid) -> sqlx::Result<Loaded> {
        let query = self
            .query(entries_of!("durable.read_history($1, $2) WHERE attempt IS DISTINCT FROM -1"))
            .bind(id)
            .bind(run_id);
        let mut loaded = Loaded::default();
        self.large.rows::<Entry>(BULK_TIMEOUT, query).await?.into_iter().for_each(|entry| entry.add_to(&mut loaded));
        // Workers of format 1 call `read_history`, so it cannot have rows of a new kind. A finished run has stood at its end.
        let sql = "
            SELECT CASE WHEN finished_at IS NULL THEN awaits ELSE '[{\"key\": \"@end\"}]' END FROM durable.runs
            WHERE id = $1 AND run_id = $2";
        let awaits = self.general.column::<Option<String>>(BULK_TIMEOUT, self.query(sql).bind(id).bind(run_id)).await?;
        awaits.into_iter().flatten().for_each(|awaits| Entry::Awaits(awaits).add_to(&mut loaded));
        Ok(loaded)
    }

    /// Reads the input and history of a run that this worker holds, a page at a time. A pass must call this after its
    /// claim has committed, because until then the run's previous holder can still add checkpoints.
    pub async fn load_held(self: &Arc<Self>, fence: &Fence) -> Result<Loaded, GaveUp> {
        let mut loaded = Loaded::default();
        loop {
            let (kind, key) = match (loaded.retrying.last(), loaded.checkpoints.last()) {
                (Some((key, _)), _) => (b'a', key.as_str()),
                (None, last) => (b'c', last.map_or("", |(key, _)| key)),
            };
            let read = || {
                let query = self.query(entries_of!("durable.read_history_page($1, $2, $3, $4)")).bind(&fence.id);
                self.general.rows::<Entry>(BULK_TIMEOUT, query.bind(fence.run_id).bind(kind.cast_signed()).bind(key))
            };
            let page = self.retry_for(fence, "load the run's history", read).await?;
            let is_last = page.last().is_none_or(|entry| matches!(entry, Entry::Input(_)));
            page.into_iter().for_each(|entry| entry.add_to(&mut loaded));
            if is_last {
                return Ok(loaded);
            }
        }
    }

    pub async fn read_checkpoint(&self, fence: &Fence, key: &str) -> sqlx::Result<Option<Checkpoint>> {
        let sql = "
            SELECT number, output::text, error::text, refusal, fingerprint, message, build
            FROM durable.read_checkpoint($1, $2, $3)";
        let query = self.query(sql).bind(&fence.id).bind(fence.run_id).bind(key);
        Ok(self.general.rows(BULK_TIMEOUT, query).await?.pop())
    }

    /// The cursor in the step's latest heartbeat, as JSON.
    pub async fn read_cursor(&self, fence: &Fence, key: &str) -> sqlx::Result<Option<String>> {
        let sql = "
            SELECT (error->'cursor')::text FROM durable.failed_attempts
            WHERE workflow_id = $1 AND run_id = $2 AND key = $3 AND attempt = 0";
        let query = self.query(sql).bind(&fence.id).bind(fence.run_id).bind(key);
        Ok(self.general.column(BULK_TIMEOUT, query).await?.pop().flatten())
    }

    /// Gives an existing checkpoint this number, unless it has one, and returns the checkpoint. Returns `None` if the
    /// fence is stale.
    ///
    /// The row is updated even if it has a number. If the backend that committed the checkpoint was terminated, that
    /// commit can be visible before it is replicated. Waiting for this later commit also waits for that one.
    pub async fn adopt(&self, fence: &Fence, key: &str, number: i64, seen: i64) -> sqlx::Result<Option<Checkpoint>> {
        let sql = "
            SELECT number, output::text, error::text, refusal, fingerprint, message, build
            FROM durable.begin_write(ARRAY[$6]), durable.adopt($1, $4, $2, $3, $5, $7)";
        let query = self.query(sql).bind(&fence.id).bind(fence.run_id).bind(key);
        let query = query.bind(fence.token).bind(number).bind(fence.worker).bind(seen);
        Ok(self.general.rows(BULK_TIMEOUT, query).await?.pop())
    }

    /// Records a value that was supplied from outside as a step's result, without a fence. Returns whether the key now
    /// holds that value.
    pub async fn supply(&self, id: &str, key: &str, output: &str) -> sqlx::Result<bool> {
        let query = self.query("SELECT durable.supply_value($1, $2, $3::jsonb) FROM durable.begin_call()");
        self.callers.row(BULK_TIMEOUT, query.bind(id).bind(key).bind(output)).await.map(|(holds,)| holds)
    }
}
