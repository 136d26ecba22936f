//! Passing a cancellation on to a run's children, and finding out that a run is not to begin.

use super::Store;
use super::connections::{BULK_TIMEOUT, TIMEOUT};
use crate::model::Fence;

impl Store {
    /// Returns the id of one of the run's unfinished attached children, if it has any, and first cancels them all if `cancels` is
    /// set. Returns `None` if the fence is stale.
    pub async fn end_children(&self, fence: &Fence, cancels: bool) -> sqlx::Result<Option<Option<String>>> {
        let sql = "SELECT child FROM durable.begin_write(ARRAY[$3]), durable.end_children($1, $2, $4) AS child";
        let query = self.query(sql).bind(&fence.id).bind(fence.token).bind(fence.worker).bind(cancels);
        Ok(self.general.column(BULK_TIMEOUT, query).await?.pop())
    }

    /// The failure, as JSON, of a run with no history that was cancelled before its first pass.
    pub async fn cancellation_before_start(&self, fence: &Fence) -> sqlx::Result<Option<String>> {
        let query = self.query("SELECT durable.cancellation_before_start($1)::text").bind(&fence.id);
        self.general.row(TIMEOUT, query).await.map(|(failure,)| failure)
    }
}
