//! Queues' limits, and rate limits.

use std::time::Duration;

use uuid::Uuid;

use super::connections::{BULK_TIMEOUT, TIMEOUT};
use super::{Statement, Store, interval};
use crate::model::Fence;
use crate::{Queue, Rate, RateLimit};

/// The answer to a step that asks a rate limit for a token.
pub(crate) enum Token {
    Taken,
    AskAgainIn(Duration),
    NoSuchLimit,
    Lost,
}

fn bind_rates(query: Statement, rates: [Option<Rate>; 2]) -> Statement {
    rates.into_iter().fold(query, |query, rate| {
        query.bind(rate.map(|rate| rate.most.cast_signed())).bind(rate.map(|rate| interval(rate.period)))
    })
}

impl Store {
    pub async fn declare_queue(&self, queue: &Queue) -> sqlx::Result<()> {
        let sql = "SELECT durable.declare_queue($1, $2, $3, ($4, $5), ($6, $7), $8) FROM durable.begin_call()";
        let [all, per_key] = [queue.concurrency, queue.concurrency_per_key].map(|runs| runs.map(u32::cast_signed));
        let query = self.query(sql).bind(&queue.name).bind(all).bind(per_key);
        let query = bind_rates(query, [queue.rate, queue.rate_per_key]).bind(queue.keeps_slots);
        self.callers.any(BULK_TIMEOUT, query).await.map(drop)
    }

    /// Sets the status of a run that stays in its worker's memory to `waiting`, which gives up its queue's slot, or
    /// back to `running`. Returns false if the run cannot have the slot back now, and `None` if the fence is stale.
    ///
    /// `change` must rise with each call in a pass, so that a delayed call cannot undo a later one.
    pub async fn show_status(
        &self,
        fence: &Fence,
        waiting: bool,
        change: i32,
        awaits: Option<&str>,
    ) -> sqlx::Result<Option<bool>> {
        let query = self.query("SELECT durable.show_status($1, $2, $3, $4, $6) FROM durable.begin_write(ARRAY[$5])");
        let query = query.bind(&fence.id).bind(fence.token).bind(waiting).bind(change).bind(fence.worker).bind(awaits);
        self.general.row(TIMEOUT, query).await.map(|(shown,)| shown)
    }

    /// Looks for deadlocks on kept slots in a batch of queues and limit keys, after `reached`, and returns how many it
    /// ended. `reached` is moved on, and is empty after the last batch.
    pub async fn end_slot_deadlocks(&self, reached: &mut (String, String)) -> sqlx::Result<i32> {
        let query = self.query("SELECT * FROM durable.end_deadlocks($1, $2)").bind(&reached.0).bind(&reached.1);
        let ended;
        (reached.0, reached.1, ended) = self.general.row(BULK_TIMEOUT, query).await?;
        Ok(ended)
    }

    pub async fn declare_rate_limit(&self, limit: &RateLimit) -> sqlx::Result<()> {
        let sql = "SELECT durable.declare_rate_limit($1, ($2, $3), ($4, $5)) FROM durable.begin_write(NULL)";
        let query = bind_rates(self.query(sql).bind(&limit.name), [limit.rate, limit.rate_per_key]);
        self.callers.any(BULK_TIMEOUT, query).await.map(drop)
    }

    pub async fn take_token(&self, fence: &Fence, step: &str, limit: &str, key: Option<&str>) -> sqlx::Result<Token> {
        let query = self.query("SELECT durable.take_token($1, $2, $3, $4, $5) FROM durable.begin_write(ARRAY[$6])");
        let query = query.bind(&fence.id).bind(fence.token).bind(Uuid::new_v5(&fence.run_id, step.as_bytes()));
        Ok(match self.general.row::<(Option<i64>,)>(TIMEOUT, query.bind(limit).bind(key).bind(fence.worker)).await? {
            (None,) => Token::Lost,
            (Some(..0),) => Token::NoSuchLimit,
            (Some(0),) => Token::Taken,
            (Some(wait),) => Token::AskAgainIn(Duration::from_micros(wait.unsigned_abs())),
        })
    }
}
