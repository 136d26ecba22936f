//! Publishing a run's progress, and reading it.

use std::sync::{Arc, OnceLock};

use tokio::sync::{mpsc, oneshot};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::connections::BULK_TIMEOUT;
use super::{GaveUp, Store};
use crate::model::{Fence, Stall};

/// A progress value that a step or a workflow is publishing.
pub(crate) struct Publication {
    pub topic: &'static str,
    pub value: Arc<str>,
    pub key: Arc<str>,
    /// The step's attempt, or `None` if the workflow itself is publishing.
    pub attempt: Option<u32>,
    /// Together with the key and the topic, `execution` and `sequence` identify the publication, so that it is stored
    /// once even if it is sent again.
    pub execution: i64,
    pub sequence: i64,
}

/// A stored update: its cursor, value, key, attempt and sequence, and whether it supersedes what its step published
/// before.
pub(crate) type Published = (i64, String, String, Option<i32>, i64, bool);

/// Why a pass can publish nothing more.
#[derive(Clone)]
pub(crate) enum Unpublished {
    /// The worker no longer holds the run.
    Lost,
    Stalled(Stall),
}

type Pending = (Publication, oneshot::Sender<Result<(), Unpublished>>);

/// Writes what one pass publishes, a value at a time, in the order given.
///
/// A task of its own does the writing, from the first value until the pass ends. So a future that has published a value, and
/// is then dropped or no longer polled, holds up none of the later ones.
pub(crate) struct Publisher {
    store: Arc<Store>,
    fence: Arc<Fence>,
    writer: OnceLock<(mpsc::UnboundedSender<Pending>, AbortOnDropHandle<()>)>,
}

impl Publisher {
    pub fn new(store: Arc<Store>, fence: Arc<Fence>) -> Self {
        Self { store, fence, writer: OnceLock::new() }
    }

    /// Gives the value its place in the order at once. The future resolves when the value is stored.
    pub fn publish(&self, publication: Publication) -> impl Future<Output = Result<(), Unpublished>> + use<> {
        let (queue, _) = self.writer.get_or_init(|| {
            let (queue, pending) = mpsc::unbounded_channel();
            let writing = write_in_order(self.store.clone(), self.fence.clone(), pending);
            (queue, AbortOnDropHandle::new(tokio::spawn(writing.in_current_span())))
        });
        let (reply, written) = oneshot::channel();
        let _ = queue.send((publication, reply));
        async { written.await.unwrap_or(Err(Unpublished::Lost)) }
    }
}

/// Once a value cannot be written, no later one is, so that readers never see a gap.
async fn write_in_order(store: Arc<Store>, fence: Arc<Fence>, mut pending: mpsc::UnboundedReceiver<Pending>) {
    let mut written = Ok(());
    while let Some((publication, reply)) = pending.recv().await {
        if written.is_ok() {
            let doing = if publication.attempt.is_some() { "publish a step's progress" } else { "publish progress" };
            written = match store.retry_for(&fence, doing, || store.publish(&fence, &publication)).await {
                Ok(true) => Ok(()),
                Ok(false) | Err(GaveUp::Lost) => Err(Unpublished::Lost),
                Err(GaveUp::Stalled { stall, .. }) => Err(Unpublished::Stalled(stall)),
            };
        }
        let _ = reply.send(written.clone());
    }
}

impl Store {
    /// Returns false if the fence is stale.
    async fn publish(&self, fence: &Fence, publication: &Publication) -> sqlx::Result<bool> {
        let Publication { topic, value, key, attempt, execution, sequence } = publication;
        let sql = "SELECT durable.publish($1, $2, $3, $4::jsonb, $5, $6, $7, $8) FROM durable.begin_write(ARRAY[$9])";
        let query = self.query(sql).bind(&fence.id).bind(fence.token).bind(topic).bind(&**value).bind(&**key);
        let query = query.bind(attempt.map(u32::cast_signed)).bind(execution).bind(sequence).bind(fence.worker);
        self.general.row(BULK_TIMEOUT, query).await.map(|(published,)| published)
    }

    /// Reads the next page of updates after the cursor `after` or, without a cursor, only the latest update.
    pub async fn updates(&self, id: &str, topic: &str, after: Option<i64>) -> sqlx::Result<Vec<Published>> {
        let sql = match after {
            Some(_) => {
                "SELECT place, value::text, key, attempt, sequence, restarts FROM (
                     SELECT *, pg_catalog.sum(pg_catalog.pg_column_size(value))
                         OVER (ORDER BY place ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
                     FROM durable.updates
                     WHERE workflow_id = $1 AND origin = (SELECT origin FROM durable.runs WHERE id = $1) AND topic = $2
                       AND place > $3
                     ORDER BY place LIMIT 256
                 ) AS page WHERE coalesce(bytes_before, 0) < 100000 ORDER BY place"
            }
            None => {
                "SELECT place, value::text, key, attempt, sequence, restarts FROM durable.updates
                 WHERE workflow_id = $1 AND origin = (SELECT origin FROM durable.runs WHERE id = $1) AND topic = $2
                   AND $3 IS NULL
                 ORDER BY place DESC LIMIT 1"
            }
        };
        self.general.rows(BULK_TIMEOUT, self.query(sql).bind(id).bind(topic).bind(after)).await
    }
}
