//! Reporting the attempts that are taking long.

use std::sync::Arc;
use std::time::Duration;

use super::columns::Columns;
use super::connections::TIMEOUT;
use super::{Store, interval};

/// An execution of a step's body that is under way.
pub(crate) struct LongAttempt {
    /// Tells it from the worker's other executions.
    pub number: i64,
    pub id: String,
    pub workflow: &'static str,
    pub key: Arc<str>,
    pub attempt: u32,
    pub age: Duration,
}

impl Store {
    /// Replaces what this worker has reported before. Returns the numbers of those that an operator has interrupted.
    pub async fn report_attempts(&self, worker: i64, attempts: &[LongAttempt]) -> sqlx::Result<Vec<i64>> {
        let mut columns = Columns::default();
        columns.add(attempts, |it| it.number)?;
        columns.add(attempts, |it| it.id.as_str())?;
        columns.add(attempts, |it| it.workflow)?;
        columns.add(attempts, |it| &*it.key)?;
        columns.add(attempts, |it| i32::try_from(it.attempt).unwrap_or(i32::MAX))?;
        columns.add(attempts, |it| interval(it.age))?;
        let sql = self.schema.sql("SELECT * FROM durable.report_attempts($7, $1, $2, $3, $4, $5, $6)");
        self.general.column(TIMEOUT, sqlx::query_with(sql, columns.into_arguments()).bind(worker)).await
    }
}
