//! The records of what has been done to queues, schedules and workflows, and of bulk actions.

use uuid::Uuid;

use super::Store;
use crate::model::admin::{BulkState, FleetAction, Operator};
use crate::store::connections::TIMEOUT;

impl Store {
    /// The latest first.
    pub async fn list_fleet_actions(&self, most: usize) -> sqlx::Result<Vec<FleetAction>> {
        let sql = as_json!("SELECT * FROM durable.fleet_actions ORDER BY acted_at DESC LIMIT $1");
        self.read(|| self.query(sql).bind(most as i64)).await
    }

    #[cfg(feature = "dashboard")]
    pub async fn find_fleet_action(&self, id: Uuid) -> sqlx::Result<Option<FleetAction>> {
        Ok(self
            .read(|| self.query(as_json!("SELECT * FROM durable.fleet_actions WHERE id = $1")).bind(id))
            .await?
            .pop())
    }

    /// The latest action on each of these queues, schedules or workflows that has had one.
    pub async fn last_fleet_actions(&self, kind: &str, names: &[&str]) -> sqlx::Result<Vec<FleetAction>> {
        let sql = as_json!(
            "SELECT last.* FROM pg_catalog.unnest($2::text[]) AS wanted, LATERAL (
                 SELECT * FROM durable.fleet_actions WHERE kind = $1 AND name = wanted ORDER BY acted_at DESC LIMIT 1) AS last"
        );
        self.read(|| self.query(sql).bind(kind).bind(names)).await
    }

    pub async fn begin_bulk(&self, id: Uuid, action: &str, runs: &str, total: u64, by: &Operator) -> sqlx::Result<()> {
        let sql = "SELECT durable.begin_bulk($1, $2, $3, $4, $5, $6) FROM durable.begin_write(NULL)";
        let query = || self.query(sql).bind(id).bind(action).bind(runs).bind(&by.name).bind(&by.reason);
        self.retry_briefly(|| self.admin.any(TIMEOUT, query().bind(total.cast_signed()))).await.map(drop)
    }

    /// Records how many runs a bulk action has done and refused and, in the end, how it has ended. Returns whether it is to stop.
    pub async fn note_bulk(
        &self,
        id: Uuid,
        counts: [u64; 2],
        end: Option<BulkState>,
        error: Option<&str>,
    ) -> sqlx::Result<bool> {
        let sql = "
            UPDATE durable.fleet_interventions SET done = $2, refused = $3, ended_as = $4, error = $5, progressed_at = durable.now()
            FROM durable.begin_call() WHERE id = $1 AND ended_as IS NULL RETURNING stopped_by IS NOT NULL";
        let [done, refused] = counts.map(u64::cast_signed);
        let query = || self.query(sql).bind(id).bind(done).bind(refused).bind(end.map(BulkState::as_str)).bind(error);
        Ok(self.retry_briefly(|| self.admin.column(TIMEOUT, query())).await?.pop().unwrap_or(false))
    }

    /// Returns false if no bulk action has this id.
    pub async fn stop_bulk(&self, id: Uuid, by: &Operator) -> sqlx::Result<bool> {
        let sql = "
            UPDATE durable.fleet_interventions SET stopped_by = coalesce(stopped_by, CASE WHEN ended_as IS NULL THEN $2 END)
            FROM durable.begin_call() WHERE id = $1 AND kind = 'runs' RETURNING true";
        self.retry_briefly(|| self.admin.any(TIMEOUT, self.query(sql).bind(id).bind(&by.name))).await
    }
}
