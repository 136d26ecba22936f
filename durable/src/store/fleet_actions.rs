//! Acting on a queue, a schedule or a workflow, together with the record of who did.

use uuid::Uuid;

use super::Store;
use super::connections::{BULK_TIMEOUT, TIMEOUT};
use super::schedules::tick_ids;
use crate::model::Operator;

/// The arguments of `act_on_fleet`, which `sql/routines/fleet_actions.sql` describes.
pub(crate) struct FleetChange<'a> {
    id: Uuid,
    kind: &'static str,
    name: &'a str,
    action: &'static str,
    by: &'a Operator,
    /// To pause or unpause a schedule: the revision that was read, and the tick that it goes on with.
    pub from_revision: Option<(i64, Option<i64>)>,
    /// The ticks of a schedule for which to start runs.
    pub ticks: &'a [i64],
}

impl<'a> FleetChange<'a> {
    pub fn new(kind: &'static str, name: &'a str, action: &'static str, by: &'a Operator) -> Self {
        Self { id: by.action_id(&[kind, name, action]), kind, name, action, by, from_revision: None, ticks: &[] }
    }

    /// Tells this change from another of its kind under the same deduplication key.
    pub fn with_argument(self, argument: &str) -> Self {
        Self { id: self.by.action_id(&[self.kind, self.name, self.action, argument]), ..self }
    }
}

impl Store {
    /// Returns the ids of the runs that it has started, or `None` if the schedule is gone or has another revision.
    pub async fn change_fleet(&self, change: &FleetChange<'_>) -> sqlx::Result<Option<Vec<String>>> {
        let FleetChange { id, kind, name, action, by, from_revision, ticks } = *change;
        let (ids, (revision, next)) = (tick_ids(name, ticks)?, from_revision.unzip());
        let sql = "SELECT durable.act_on_fleet($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) FROM durable.begin_call()";
        let send = || {
            let query = self.query(sql).bind(id).bind(kind).bind(name).bind(action).bind(&by.name).bind(&by.reason);
            let query = query.bind(revision).bind(next.flatten()).bind(&ids).bind(ticks);
            self.callers.row(if ticks.len() > 1 { BULK_TIMEOUT } else { TIMEOUT }, query)
        };
        self.retry_briefly(send).await.map(|(started,)| started)
    }
}
