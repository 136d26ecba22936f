//! Acting on a run in an operator's name.

use std::collections::BTreeMap;

use uuid::Uuid;

use super::listing::{statuses, time};
use super::{BULK_TIMEOUT, Store};
use crate::model::admin::{Action, Filter, Operator};
use crate::model::{Content, automatic_key};
use crate::store::NewRun;

/// What has come of an action.
pub(crate) struct Acted {
    pub refusal: Option<String>,
    pub fork_id: Option<String>,
    /// What runs again, as JSON.
    pub redone: String,
    pub is_repeat: bool,
}

impl Store {
    /// Applies an action to a run. Returns `None` if there is no such run, or the run is newer than the filter allows.
    ///
    /// A repeat with the same `action_id` does nothing, so the call is safe to retry after a lost reply.
    pub async fn apply_action(
        &self,
        id: &str,
        action_id: Uuid,
        filter: &Filter,
        action: &Action,
        by: &Operator,
        is_dry_run: bool,
    ) -> sqlx::Result<Option<Acted>> {
        let sql = "
            SELECT refusal, fork_id, coalesce(redone::text, '[]'), is_repeat FROM durable.begin_write(NULL),
                durable.act_on_run(($1, $2, $3, $4, $5, $6, $7, NULL), $8::jsonb, $9, $10::timestamptz, $11) AS acted";
        let query =
            self.query(sql).bind(id).bind(action_id).bind(action.name()).bind(&action.subject).bind(&action.fork_id);
        let query = query.bind(&by.name).bind(&by.reason).bind(&action.json);
        let query = query.bind(statuses(filter)).bind(time(filter.before)).bind(is_dry_run);
        let acted = self.admin.rows(BULK_TIMEOUT, query).await?.pop();
        Ok(acted.map(|(refusal, fork_id, redone, is_repeat)| Acted { refusal, fork_id, redone, is_repeat }))
    }

    /// The actions that the run would refuse whatever their arguments, each with the reason.
    pub async fn refusals_of(&self, id: &str) -> sqlx::Result<BTreeMap<String, String>> {
        self.read_one(|| self.query("SELECT durable.refusals($1)::text").bind(id)).await
    }

    /// Whether the run has a record of any sort under this key.
    pub async fn has_key(&self, id: &str, key: &str) -> sqlx::Result<bool> {
        let sql = "
            SELECT (EXISTS (SELECT FROM durable.steps WHERE workflow_id = $1 AND key = $2)
                    OR EXISTS (SELECT FROM durable.attempts WHERE workflow_id = $1 AND key = $2))::text";
        self.read_one(|| self.query(sql).bind(id).bind(key)).await
    }

    /// The names of the steps in every build that has run a worker. Empty if only workers of format 1 have known this workflow.
    pub async fn step_names(&self, workflow: &str) -> sqlx::Result<Vec<String>> {
        let sql = "
            SELECT pg_catalog.to_json(name)::text FROM durable.step_names
            WHERE name NOT LIKE '@%' AND EXISTS (SELECT FROM durable.step_names WHERE name = '@' || $1)";
        self.read(|| self.query(sql).bind(workflow)).await
    }

    /// The token of the callback that the message with this name completes.
    #[cfg(feature = "dashboard")]
    pub async fn token_for(&self, id: &str, message: &str) -> sqlx::Result<Option<String>> {
        let sql =
            "SELECT pg_catalog.to_json(token)::text FROM durable.callbacks WHERE workflow_id = $1 AND message = $2";
        Ok(self.read(|| self.query(sql).bind(id).bind(message)).await?.pop())
    }

    /// The id of the request that the action with this id has sent.
    pub async fn request_of(&self, id: &str, name: &str, action_id: Uuid) -> sqlx::Result<Option<i64>> {
        let sql = "
            SELECT m.id FROM durable.messages m JOIN durable.runs r ON r.id = m.workflow_id AND r.origin = m.origin
            WHERE m.workflow_id = $1 AND m.name = $2 AND m.dedupe_key = $3";
        let query = self.query(sql).bind(id).bind(name).bind(automatic_key(action_id));
        Ok(self.admin.column(BULK_TIMEOUT, query).await?.pop())
    }

    pub async fn complete_as_operator(&self, token: &str, content: &Content, by: &Operator) -> sqlx::Result<String> {
        let sql = "SELECT durable.complete_by_hand($1, $2::jsonb, $3::jsonb, $4, $5) FROM durable.begin_write(NULL)";
        let query = self.completion(sql, token, content).bind(&by.name).bind(&by.reason);
        self.admin.row(BULK_TIMEOUT, query).await.map(|(sent,)| sent)
    }

    /// Starts a run and records who started it. Returns the run's id, how an existing run with that id differs if it
    /// does, and whether the run is new.
    pub async fn start_as_operator(&self, run: &NewRun, by: &Operator) -> sqlx::Result<(String, Option<String>, bool)> {
        let sql = "
            SELECT started.* FROM durable.begin_write(NULL), durable.start_by_hand(
                ($1, $2, $3, $4, $5, $6, $7::jsonb, $8, $9, $10, $11, $12, $13), $15, $16) AS started,
                durable.tag_new_run(started.found_id, $2, $14::jsonb)";
        self.admin.row(BULK_TIMEOUT, self.start_statement(sql, run, &run.input).bind(&by.name).bind(&by.reason)).await
    }
}
