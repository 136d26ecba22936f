//! Sending messages to runs, and reading them.

use std::sync::Arc;

use sqlx::postgres::PgRow;
use sqlx::{FromRow, PgConnection, Row};
use uuid::Uuid;

use super::connections::{BULK_TIMEOUT, TIMEOUT};
use super::{GaveUp, Statement, StepWrite, Store};
use crate::model::{Content, Fence, Message, Outgoing};

/// What became of a message that was sent.
pub(crate) enum Sent {
    /// The message was stored, or one with the same deduplication key had been stored before.
    Accepted,
    Finished,
    Unknown,
    OtherWorkflow(String),
    /// The sender is a run, and its fence is stale.
    Lost,
}

impl Sent {
    pub(super) fn parse(code: Option<String>) -> Self {
        match code.as_deref() {
            None => Self::Lost,
            Some("finished") => Self::Finished,
            Some("unknown") => Self::Unknown,
            Some(other) => other.strip_prefix("named ").map_or(Self::Accepted, |name| Self::OtherWorkflow(name.into())),
        }
    }
}

impl FromRow<'_, PgRow> for Message {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        let text = |column: &str| row.try_get::<Option<&str>, _>(column).map(|text| text.map(Arc::from));
        Ok(Self {
            id: row.try_get("id")?,
            name: row.try_get::<Option<String>, _>("name")?.unwrap_or_default(),
            sent_at: row.try_get("sent_at")?,
            content: text("payload")?.map(Content::Output).or(text("error")?.map(Content::Error)),
        })
    }
}

/// The most of the engine's own messages that one statement reads, or acknowledges.
const INBOX_PAGE: usize = 1_000;

/// What a pass already has of its run's inbox.
pub(crate) struct InboxRead {
    /// Whether it has nothing yet. The messages that earlier passes acknowledged must then be read too.
    pub is_first: bool,
    /// The engine's own messages that it has and has not acknowledged.
    pub received: Vec<i64>,
    /// The names of which it still has signals, and needs no more.
    pub in_memory: Vec<String>,
}

impl InboxRead {
    /// How many signals of each name are read. The first read takes few, since many passes receive only one.
    pub fn signals_of_a_name(&self) -> usize {
        if self.is_first { 16 } else { 128 }
    }
}

/// One read of a run's unread messages.
pub(crate) struct Inbox {
    /// The run's wake counter, as it was just before the messages were read.
    pub wakes: i64,
    /// The database's time just before the messages were read, in microseconds since 1970.
    pub read_at: i64,
    pub messages: Vec<Message>,
}

impl Store {
    fn message_statement(&self, sql: &'static str, message: &Outgoing) -> Statement {
        let Outgoing { to, workflow, name, payload, dedupe_key } = message;
        self.query(sql).bind(to).bind(workflow).bind(name).bind(payload).bind(dedupe_key)
    }

    pub async fn send_in(&self, tx: &mut PgConnection, message: &Outgoing) -> sqlx::Result<Sent> {
        let query = self.message_statement("SELECT durable.send($1, $2, $3, $4::jsonb, $5)", message);
        query.fetch_one(tx).await?.try_get(0).map(Sent::parse)
    }

    /// Sends in a transaction of its own. If an open transaction has sent the same deduplication key, this fails with a
    /// lock timeout rather than wait long for it.
    pub async fn send(&self, message: &Outgoing) -> sqlx::Result<Sent> {
        self.require_node_of(&message.to)?;
        let sql = "SELECT durable.send($1, $2, $3, $4::jsonb, $5) FROM durable.begin_call()";
        Ok(Sent::parse(self.callers.column(BULK_TIMEOUT, self.message_statement(sql, message)).await?.pop()))
    }

    /// Sends on behalf of a run, and writes the operation's checkpoint in the same commit. Returns `None`, and sends nothing, if
    /// the operation has a checkpoint already.
    pub async fn send_from(
        &self,
        step: &StepWrite,
        number: i64,
        fingerprint: Option<i64>,
        message: &Outgoing,
    ) -> sqlx::Result<Option<Sent>> {
        let sql = "
            SELECT durable.send_from($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11::jsonb, $12)
            FROM durable.begin_write(ARRAY[$13])";
        let Fence { id, token, run_id, worker, .. } = &*step.fence;
        let query = self.query(sql).bind(id).bind(token).bind(run_id).bind(&*step.key).bind(step.build());
        let query = query.bind(number).bind(fingerprint).bind(step.seen);
        let query = query.bind(&message.to).bind(message.name).bind(&message.payload);
        let query = query.bind(Uuid::new_v5(run_id, step.key.as_bytes()).to_string()).bind(worker);
        let (code,): (Option<String>,) = self.general.row(BULK_TIMEOUT, query).await?;
        Ok((code.as_deref() != Some("recorded")).then(|| Sent::parse(code)))
    }

    /// Reads a page of the run's unread messages. Only the first, with no `after`, has signals. Returns `None` if the fence is stale.
    async fn read_inbox_page(
        &self,
        fence: &Fence,
        read: &InboxRead,
        received: &[i64],
        after: Option<i64>,
    ) -> sqlx::Result<Option<Inbox>> {
        let query = self.query("SELECT * FROM durable.read_inbox($1, $2, $3, $4, $5, $6, $7, $8)").bind(&fence.id);
        let signals = if after.is_none() { read.signals_of_a_name() } else { 0 };
        let query = query.bind(fence.token).bind(signals as i32).bind(&read.in_memory).bind(INBOX_PAGE as i32);
        let query = query.bind(after.unwrap_or(0)).bind(read.is_first).bind(received);
        let mut rows = self.general.rows::<Message>(BULK_TIMEOUT, query).await?.into_iter();
        // The first row is a header, with the wake counter in `id` and the time in `sent_at`.
        Ok(rows.next().map(|header| Inbox { wakes: header.id, read_at: header.sent_at, messages: rows.collect() }))
    }

    /// Reads the first signals of each name, and all the engine's own messages that the pass does not have.
    pub async fn read_inbox(self: &Arc<Self>, fence: &Fence, read: &InboxRead) -> Result<Inbox, GaveUp> {
        let (mut inbox, mut after, mut received) = (None::<Inbox>, None, read.received.chunks(INBOX_PAGE));
        loop {
            let some_received = received.next().unwrap_or_default();
            let page = || self.read_inbox_page(fence, read, some_received, after);
            let mut page = self.retry_for(fence, "read the run's messages", page).await?.ok_or(GaveUp::Lost)?;
            let own: Vec<i64> = page.messages.iter().filter(|it| !it.is_signal()).map(|it| it.id).collect();
            after = own.last().copied().or(after).or(Some(0));
            // The counter and the time are those of the first page, since all that was sent before then is being read.
            if let Some(mut earlier) = inbox.take() {
                earlier.messages.append(&mut page.messages);
                page = earlier;
            }
            if own.len() < INBOX_PAGE && received.len() == 0 {
                return Ok(page);
            }
            inbox = Some(page);
        }
    }

    /// Fetches a payload that was too large to come with its message.
    pub async fn payload(&self, fence: &Fence, message: i64) -> sqlx::Result<Option<Content>> {
        let sql =
            "SELECT payload::text FROM durable.messages WHERE workflow_id = $1 AND id = $2 AND payload IS NOT NULL";
        let payload = self.general.column::<String>(BULK_TIMEOUT, self.query(sql).bind(&fence.id).bind(message));
        Ok(payload.await?.pop().map(|json| Content::Output(json.into())))
    }

    /// Sets aside a message that does not decode.
    pub async fn reject(&self, fence: &Fence, message: i64, reason: &str) -> sqlx::Result<()> {
        let sql = "SELECT durable.reject($1, $2, $3, $4)";
        let query = self.query(sql).bind(&fence.id).bind(fence.token).bind(message).bind(reason);
        self.general.any(TIMEOUT, query).await.map(drop)
    }

    /// Deletes the checkpoints of waits that the workflow dropped without seeing their outcome. `taken` has the key of
    /// each, and the message that it received. Returns those of the messages that are now unread again.
    pub async fn return_messages(&self, fence: &Fence, taken: &[(Arc<str>, i64)]) -> sqlx::Result<Vec<Message>> {
        let (keys, messages): (Vec<&str>, Vec<i64>) = taken.iter().map(|(key, message)| (&**key, *message)).unzip();
        let sql = "SELECT l.* FROM durable.begin_write(ARRAY[$5]), durable.give_back($1, $2, $3, $4) l";
        let query = self.query(sql).bind(&fence.id).bind(fence.token).bind(keys).bind(messages).bind(fence.worker);
        self.general.rows(BULK_TIMEOUT, query).await
    }
}
