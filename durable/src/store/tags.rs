//! Setting a tag for a workflow.

use super::connections::TIMEOUT;
use super::{StepWrite, Store};
use crate::model::{Fence, Timing};

/// What became of a workflow's tag.
pub(crate) enum Tagged {
    Written,
    /// The operation had a checkpoint already, and nothing was written.
    Recorded,
    /// The fence is stale.
    Lost,
    /// The run cannot have the tag, for this reason.
    Refused(String),
}

impl Store {
    /// Sets a tag on behalf of a run, and writes the operation's checkpoint in the same commit.
    pub async fn tag_from(&self, step: &StepWrite, number: i64, key: &str, value: &str) -> sqlx::Result<Tagged> {
        let sql = "SELECT durable.tag_from($1, $2, $3, $4, $5, $6, $7, $8, $9) FROM durable.begin_write(ARRAY[$10])";
        let Fence { id, token, worker, .. } = &*step.fence;
        let query = self.query(sql).bind(id).bind(token).bind(&*step.key).bind(step.build()).bind(number);
        let query = query.bind(step.seen).bind(step.timing == Timing::Late).bind(key).bind(value).bind(worker);
        let (verdict,): (String,) = self.general.row(TIMEOUT, query).await?;
        Ok(match verdict.as_str() {
            "written" => Tagged::Written,
            "recorded" => Tagged::Recorded,
            "lost" => Tagged::Lost,
            _ => Tagged::Refused(verdict),
        })
    }
}
