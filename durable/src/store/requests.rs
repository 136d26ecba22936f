//! Sending requests and answering them, and making and completing callbacks.

use sqlx::{PgConnection, Row};

use super::connections::{BULK_TIMEOUT, TIMEOUT};
use super::{Sent, Statement, StepWrite, Store};
use crate::Error;
use crate::model::{Answer, Content, Fence, callback_message};
use crate::replay::Dropped;

/// What became of a request that was sent.
pub(crate) enum Requested {
    /// The id of its message, which may be from an earlier request with the same key.
    Stored(i64),
    /// Nothing was sent, because the run is stalled for this reason.
    Stalled(String),
    NotSent(Sent),
}

/// Whether a completion was the callback's first, from what `send_completion` returns.
pub(crate) fn was_first(sent: &str) -> Result<bool, Error> {
    match sent {
        "late" => Err(Error::LateToken),
        "unknown" => Err(Error::UnknownToken),
        sent => Ok(sent == "sent"),
    }
}

impl Store {
    pub async fn send_request(
        &self,
        to: &str,
        workflow: &str,
        name: &str,
        payload: &str,
        dedupe_key: &str,
    ) -> sqlx::Result<Requested> {
        let sql = "
            SELECT sent, message, stall FROM durable.begin_call() AS first,
                durable.send_request(CASE WHEN first IS NOT NULL THEN $1 END, $2, $3, $4::jsonb, $5)";
        let query = self.query(sql).bind(to).bind(workflow).bind(name).bind(payload).bind(dedupe_key);
        let (sent, message, stall): (String, Option<i64>, Option<String>) =
            self.callers.row(BULK_TIMEOUT, query).await?;
        Ok(match (Sent::parse(Some(sent)), message, stall) {
            (Sent::Accepted, Some(message), _) => Requested::Stored(message),
            (_, _, Some(reason)) => Requested::Stalled(reason),
            (sent, ..) => Requested::NotSent(sent),
        })
    }

    /// Reads these requests, each by its run and its id. Returns those whose wait is over, each by its index.
    pub async fn answers(&self, requests: &[(&str, i64)]) -> sqlx::Result<Vec<(usize, Answer)>> {
        type Text = Option<String>;
        let (ids, messages): (Vec<&str>, Vec<i64>) = requests.iter().copied().unzip();
        let query = self.query("SELECT * FROM durable.read_answers($1, $2)").bind(ids).bind(messages);
        let rows = self.general.rows::<(i32, Text, Text, Text, Text)>(BULK_TIMEOUT, query).await?;
        let answer = |(place, answer, refusal, rejection, stall): (i32, Text, Text, Text, Text)| {
            let given = answer.map(|it| Content::Output(it.into())).or(refusal.map(|it| Content::Error(it.into())));
            let answer = given.map(Answer::Given).or(rejection.map(Answer::Rejected)).or(stall.map(Answer::Stalled));
            (place.unsigned_abs() as usize - 1, answer.unwrap_or(Answer::Finished))
        };
        Ok(rows.into_iter().map(answer).collect())
    }

    /// Answers a request and writes the operation's checkpoint. Returns whether that is new, or `None` if the fence is stale.
    pub async fn answer(
        &self,
        step: &StepWrite,
        number: i64,
        to: Option<i64>,
        content: &Content,
    ) -> sqlx::Result<Option<bool>> {
        let sql = "
            SELECT durable.answer_request($1, $2, $3, $4, $5, $6, $7, $8, $9::jsonb, $10::jsonb)
            FROM durable.begin_write(ARRAY[$11])";
        let Fence { id, token, run_id, worker, .. } = &*step.fence;
        let query = self.query(sql).bind(id).bind(token).bind(run_id).bind(&*step.key).bind(step.build());
        let query = query.bind(number).bind(step.seen).bind(to).bind(content.output()).bind(content.error());
        self.general.row(BULK_TIMEOUT, query.bind(worker)).await.map(|(is_new,)| is_new)
    }

    pub async fn note_dropped(&self, fence: &Fence, dropped: &[Dropped]) -> sqlx::Result<()> {
        let (mut requests, mut tokens) = (Vec::new(), Vec::new());
        for dropped in dropped {
            match dropped {
                Dropped::Reply(request) => requests.push(*request),
                Dropped::Callback(token) => tokens.push(token.as_str()),
            }
        }
        let query = self.query("SELECT durable.note_dropped($1, $2, $3, $4) FROM durable.begin_write(ARRAY[$5])");
        let query = query.bind(&fence.id).bind(fence.token).bind(requests).bind(tokens).bind(fence.worker);
        self.general.any(BULK_TIMEOUT, query).await.map(drop)
    }

    /// Returns false if the fence is stale.
    pub async fn add_callback(&self, fence: &Fence, key: &str, token: &str) -> sqlx::Result<bool> {
        let query =
            self.query("SELECT durable.add_callback($1, $2, $3, $4, $5, $6) FROM durable.begin_write(ARRAY[$7])");
        let query = query.bind(&fence.id).bind(fence.token).bind(fence.run_id).bind(key).bind(token);
        self.general
            .row(TIMEOUT, query.bind(callback_message(token)).bind(fence.worker))
            .await
            .map(|(is_held,)| is_held)
    }

    /// Notes that the checkpoint `key` has this token's deadline, unless the fence is stale.
    pub async fn time_callback(&self, fence: &Fence, key: &str, token: &str) -> sqlx::Result<()> {
        let query = self.query("SELECT durable.time_callback($1, $2, $3, $4) FROM durable.begin_write(ARRAY[$5])");
        let query = query.bind(&fence.id).bind(fence.token).bind(key).bind(token).bind(fence.worker);
        self.general.any(TIMEOUT, query).await.map(drop)
    }

    pub(super) fn completion(&self, sql: &'static str, token: &str, content: &Content) -> Statement {
        self.query(sql).bind(token).bind(content.output()).bind(content.error())
    }

    /// Completes a callback in the caller's transaction, and returns what `send_completion` does.
    pub async fn complete_in(&self, tx: &mut PgConnection, token: &str, content: &Content) -> sqlx::Result<String> {
        let sql = "SELECT sent FROM durable.send_completion($1, $2::jsonb, $3::jsonb)";
        self.completion(sql, token, content).fetch_one(tx).await?.try_get(0)
    }

    /// The same in a transaction of its own.
    pub async fn complete(&self, token: &str, content: &Content) -> sqlx::Result<String> {
        let sql = "SELECT (durable.send_completion($1, $2::jsonb, $3::jsonb)).sent FROM durable.begin_call()";
        self.callers.row(BULK_TIMEOUT, self.completion(sql, token, content)).await.map(|(sent,)| sent)
    }
}
