//! Group commit: writes from many runs share one statement and one flush to disk.
//!
//! Two writer tasks take their batches from one [`WriteQueue`]. When a batch fails, each caller sends its own write again alone, on
//! another connection group. So a row that is bad or blocked neither fails the others nor holds them up.
//!
//! On Citus, each node that the engine connects to has a queue and two tasks of its own.

use std::io;
use std::sync::{Arc, Weak};

use sqlx::FromRow;
use tokio::sync::oneshot;

use super::batch::Kind;
use super::connections::{BULK_TIMEOUT, ConnectionGroup, TIMEOUT};
use super::fault::is_lock_timeout;
use super::nodes::{Node, Route};
use super::write_queue::{BATCH_ROWS, WriteQueue};
use super::{Connections, Fault, FaultKind, GaveUp, Schema, Store, Unrecorded, Write, WriteResult, batch};
use crate::model::Fence;

/// With two writer tasks, one can gather the next batch while the other waits for the disk.
pub(super) const WRITERS: usize = 2;
const LARGEST_BATCHED_PAYLOAD: usize = 128 << 10;
/// When writes must commit together, a statement is closed once it has this many bytes of them.
const STATEMENT_BYTES: usize = 1 << 20;

type Queue = WriteQueue<(Arc<Write>, oneshot::Sender<WriteResult>)>;

/// A handle on the queue of writes. The queue needs no bound, because each write has a caller waiting for it.
///
/// Dropping this closes the queue. The writer tasks share another, so that nobody waits for them once their runtime has shut down.
pub(super) struct Writer(Arc<Queue>);

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Writer {
    /// Spawns the writer tasks, which end when this is dropped. The connections are to `node`, if one is given.
    pub fn spawn(connections: &Arc<Connections>, schema: &Schema, node: Option<&Weak<Node>>) -> Self {
        let queue = Arc::new(Queue::new());
        let of_tasks = Arc::new(Self(queue.clone()));
        for _ in 0..WRITERS {
            let group = ConnectionGroup::dedicated(connections).calling_begin_write();
            tokio::spawn(flush(of_tasks.clone(), group, schema.clone(), node.cloned()));
        }
        Self(queue)
    }

    pub fn is_under_load(&self) -> bool {
        self.0.is_under_load()
    }

    /// Queues the write and waits for its batch. Returns `None` if the batch failed, in which case it may or may not
    /// have committed.
    async fn batched(&self, write: &Arc<Write>) -> Option<WriteResult> {
        let (reply, result) = oneshot::channel();
        self.0.push(write.kind(), (write.clone(), reply));
        result.await.ok()
    }
}

/// The loop of one writer task.
async fn flush(writer: Arc<Writer>, group: ConnectionGroup, schema: Schema, node: Option<Weak<Node>>) {
    while let Some(mut requests) = writer.0.next_batch().await {
        let size = requests.len();
        let results = loop {
            let writes: Vec<&Write> = requests.iter().map(|(write, _)| &**write).collect();
            let began = std::time::Instant::now();
            let results = match node.as_ref().map(Weak::upgrade) {
                None => batch::send(&group, TIMEOUT, &schema, &writes).await,
                Some(Some(node)) => node.write(&group, &writes).await,
                Some(None) => return,
            };
            crate::telemetry::meters::batch_written(writes.len(), began);
            // A start has most likely met an open transaction that starts the same id. The other writes go on together.
            let starts = writes.iter().filter(|write| write.kind() == Kind::Start).count();
            if starts == 0 || starts == writes.len() || !results.as_ref().is_err_and(is_lock_timeout) {
                break results;
            }
            requests.retain(|(write, _)| write.kind() != Kind::Start);
        };
        writer.0.end_batch(size);
        match results {
            Ok(results) => requests.into_iter().zip(results).for_each(|((_, reply), result)| drop(reply.send(result))),
            Err(error) => tracing::debug!(%error, rows = requests.len(), "a batch failed; its rows go one by one"),
        }
    }
}

impl Store {
    /// Whether a write is likely to share its batch, or to wait for one.
    pub fn is_under_load(&self) -> bool {
        self.writer.is_under_load() || self.nodes.get().is_some_and(|nodes| nodes.is_under_load())
    }

    /// Sends a write once, in a batch unless its payload is too large for one.
    pub async fn write(&self, write: &Arc<Write>) -> sqlx::Result<WriteResult> {
        if write.payload_size() > LARGEST_BATCHED_PAYLOAD {
            return self.write_alone(write).await;
        }
        let result = match self.nodes.get().map(|nodes| nodes.route(write.id())) {
            Some(Route::Node(node)) if write.may_go_to_node() => match node.writer.batched(write).await {
                Some(WriteResult::Related) => self.writer.batched(write).await,
                result => result,
            },
            Some(Route::Alone) => None,
            _ => self.writer.batched(write).await,
        };
        result.ok_or_else(|| io::Error::other("its batch failed").into())
    }

    pub async fn write_alone(&self, write: &Write) -> sqlx::Result<WriteResult> {
        self.require_node_of(write.id())?;
        let (group, time_limit) = match write {
            _ if write.payload_size() > LARGEST_BATCHED_PAYLOAD => (&self.large, BULK_TIMEOUT),
            Write::Start { .. } => (&self.callers, TIMEOUT),
            _ => (&self.general, TIMEOUT),
        };
        Ok(batch::send(group, time_limit, &self.schema, &[write]).await?.remove(0))
    }

    /// Commits a fenced write. Returns whether it was a duplicate.
    pub async fn record(self: &Arc<Self>, fence: &Fence, doing: impl ToString, write: Write) -> Result<bool, GaveUp> {
        self.record_or_save(fence, doing, Arc::new(write), None).await
    }

    /// The same for a checkpoint. Whenever it cannot be written, the step's outcome is saved elsewhere, if one is given.
    pub async fn record_or_save(
        self: &Arc<Self>,
        fence: &Fence,
        doing: impl ToString,
        write: Arc<Write>,
        outcome: Option<&Unrecorded<'_>>,
    ) -> Result<bool, GaveUp> {
        let alone = || async {
            let written = self.write_alone(&write).await;
            if let (Err(_), Some(outcome)) = (&written, outcome)
                && let Err(error) = self.save_unrecorded(&write, outcome).await
            {
                self.report("save a step's outcome", &error);
            }
            // A step's outcome needs only its run's own node, so another node's outage is no reason to give it up.
            let is_own = write.kind() == Kind::Step && write.may_go_to_node();
            unless_busy(written.map_err(|error| match Fault::from(error) {
                fault if is_own && fault.kind == FaultKind::NodeAway => Fault { kind: FaultKind::Other, ..fault },
                fault => fault,
            })?)
        };
        let is_duplicate = is_duplicate(&match self.write(&write).await {
            Ok(WriteResult::Busy) | Err(_) => Box::pin(self.retry_for(fence, doing, alone)).await?,
            Ok(result) => result,
        })?;
        if let Some(outcome) = outcome {
            self.forget_unrecorded(fence, outcome).await;
        }
        Ok(is_duplicate)
    }

    /// Commits fenced writes for one run together or not at all. Returns, for each write, whether it was a duplicate.
    pub async fn record_together(
        self: &Arc<Self>,
        fence: &Fence,
        doing: &str,
        writes: Vec<Write>,
    ) -> Result<Vec<bool>, GaveUp> {
        match <[Write; 1]>::try_from(writes) {
            Ok([only]) => Ok(vec![self.record(fence, doing, only).await?]),
            Err(writes) => {
                let writes: Vec<&Write> = writes.iter().collect();
                self.retry_for(fence, doing, || self.write_together(fence, &writes))
                    .await?
                    .iter()
                    .map(is_duplicate)
                    .collect()
            }
        }
    }

    /// Sends the writes once. If they are too many for one statement, they take several in one transaction.
    async fn write_together(&self, fence: &Fence, writes: &[&Write]) -> Result<Vec<WriteResult>, Fault> {
        let (mut rows, mut bytes) = (0, 0);
        let fits_with_previous = |previous: &&Write, _: &&Write| {
            (rows, bytes) = (rows + 1, bytes + previous.payload_size());
            let fits = rows < BATCH_ROWS && bytes < STATEMENT_BYTES;
            if !fits {
                (rows, bytes) = (0, 0);
            }
            fits
        };
        let parts: Vec<&[&Write]> = writes.chunk_by(fits_with_previous).collect();
        let mut results = Vec::new();
        match parts[..] {
            [] => {}
            [only] => results = batch::send(&self.general, BULK_TIMEOUT, &self.schema, only).await?,
            _ => {
                // The run is locked first, so that no part finds it busy when another has been written.
                let hold = self.query("SELECT durable.hold($1, $2) FROM durable.begin_write(ARRAY[$3])");
                let hold = hold.bind(&fence.id).bind(fence.token).bind(fence.worker);
                let statements = parts.iter().map(|part| batch::statement(&self.schema, part));
                let answers = self.large.transaction(hold, statements.collect::<sqlx::Result<_>>()?).await?;
                for (part, row) in parts.iter().zip(answers.iter().skip(1)) {
                    results.extend(batch::results(part, FromRow::from_row(row)?)?);
                }
            }
        }
        results.into_iter().map(unless_busy).collect()
    }
}

fn unless_busy(result: WriteResult) -> Result<WriteResult, Fault> {
    match result {
        WriteResult::Busy => Err(Fault::new(FaultKind::RunLocked, "another transaction has locked the run's row")),
        result => Ok(result),
    }
}

fn is_duplicate(result: &WriteResult) -> Result<bool, GaveUp> {
    match result {
        WriteResult::Lost => Err(GaveUp::Lost),
        result => Ok(matches!(result, WriteResult::Duplicate)),
    }
}
