//! Reading why runs have stopped, from all of their records and not only the latest.

use serde::Deserialize;

use super::{RunRow, Store};
use crate::model::admin::FailureInfo;

/// Why a run has failed, been cancelled or stalled.
#[derive(Deserialize)]
pub(crate) struct Cause {
    pub id: String,
    pub stall: Option<String>,
    pub error: Option<FailureInfo>,
    /// The key of the last step whose failure is in the run's.
    pub key: Option<String>,
}

/// What explains a run's state, or decides the remedy.
#[derive(Deserialize)]
pub(crate) struct Clues {
    pub is_compensated: bool,
    /// The key of the first step of a compensation that has failed.
    pub failed_undo: Option<String>,
    /// Whether it had any effect after the step that it failed at.
    pub has_gone_on: bool,
    /// The id of its latest fork.
    pub fork: Option<String>,
    /// Those of its waits that have ended, by key.
    pub ended_waits: Vec<String>,
    /// The names of the messages that it waits for, and of which one has been set aside.
    pub rejected: Vec<String>,
    pub has_unread_cancellation: bool,
}

impl Store {
    pub async fn causes_of(&self, ids: &[&str]) -> sqlx::Result<Vec<Cause>> {
        let sql = as_json!(
            "SELECT r.id, r.stall, o.error - 'value' AS error, (
                 SELECT (pg_catalog.array_agg(c.key ORDER BY c.number DESC))[1] FROM durable.checkpoints c
                 WHERE c.workflow_id = r.id AND c.run_id = r.run_id AND c.error IS NOT NULL AND o.error IS NOT NULL
                   AND pg_catalog.strpos(c.key, '@undo:') = 0
                   AND (c.error->>'message' = o.error->>'message' OR o.error->'causes' ? (c.error->>'message'))
                 GROUP BY c.workflow_id) AS key
             FROM durable.runs r LEFT JOIN durable.results o ON o.workflow_id = r.id AND o.run_id = r.run_id WHERE r.id = ANY ($1)"
        );
        self.read_shards_of(Some(ids), || self.query(sql).bind(ids)).await
    }

    /// `failed_at` is the run's [`Cause::key`]. The whole history is read only for a run that has an error.
    pub async fn clues_of(&self, row: &RunRow, has_error: bool, failed_at: Option<&str>) -> sqlx::Result<Clues> {
        let sql = as_json!(
            "WITH record AS NOT MATERIALIZED (SELECT * FROM durable.checkpoints WHERE workflow_id = $1 AND run_id = $2),
                  message AS NOT MATERIALIZED (
                      SELECT * FROM durable.messages WHERE workflow_id = $1 AND origin = (SELECT origin FROM durable.runs WHERE id = $1))
             SELECT $3 AND EXISTS (SELECT FROM record WHERE key LIKE '%@undo:%') AS is_compensated,
                    (SELECT key FROM record WHERE $3 AND key LIKE '%@undo:%' AND error IS NOT NULL ORDER BY number LIMIT 1) AS failed_undo,
                    $4::text IS NOT NULL AND EXISTS (
                        SELECT FROM record WHERE number > (SELECT number FROM record WHERE key = $4)
                          AND key ~ '(^|/)([^@/]|@child:|@signal:|@cancel:)[^/]*$') AS has_gone_on,
                    (SELECT related_id FROM durable.interventions WHERE workflow_id = $1 AND action = 'fork' ORDER BY acted_at DESC LIMIT 1) AS fork,
                    ARRAY(SELECT key FROM record WHERE key = ANY ($5)) AS ended_waits,
                    ARRAY(SELECT DISTINCT name FROM message WHERE name = ANY ($6) AND rejection IS NOT NULL) AS rejected,
                    EXISTS (SELECT FROM message WHERE name = '@cancel' AND takers = 0 AND sent_at <= $7::timestamptz) AS has_unread_cancellation"
        );
        let keys: Vec<&str> = row.awaits.iter().flatten().map(|it| &*it.key).collect();
        let messages: Vec<&str> = row.awaits.iter().flatten().filter_map(|it| it.message.as_deref()).collect();
        let query = || {
            let query = self.query(sql).bind(&row.run.id).bind(row.run.run_id).bind(has_error).bind(failed_at);
            query.bind(&keys).bind(&messages).bind(row.read_at.to_string())
        };
        self.read_one(query).await
    }
}
