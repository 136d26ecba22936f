//! What a step can know about its own execution.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::ActiveRun;
use super::blocked::Writing;
use super::execution::ExecutionFacts;
use crate::model::Fence;
use crate::round_trip::SecretKeys;
use crate::store::{Publication, Unpublished};
use crate::{Failure, Topic};

/// One attempt at a step. A step gets it through a parameter `#[attempt] attempt: &Attempt`.
pub struct Attempt {
    fence: Arc<Fence>,
    /// `None` in a test.
    pub(super) run: Option<Arc<ActiveRun>>,
    pub(super) key: Arc<str>,
    /// The highest number among the outcomes that the step's call can have used.
    pub(super) seen: i64,
    pub(super) execution: ExecutionFacts,
    /// The cursor in the last heartbeat before this execution, as JSON.
    pub(super) cursor: Option<Arc<str>>,
    cancelled: CancellationToken,
    idempotency_key: OnceLock<String>,
    /// For each topic, a random id for this execution, and how many values the execution has published.
    published: Mutex<HashMap<&'static str, (i64, i64)>>,
}

impl Attempt {
    pub(crate) fn new(
        run: &Arc<ActiveRun>,
        key: &Arc<str>,
        seen: i64,
        shielded: bool,
        execution: ExecutionFacts,
    ) -> Self {
        Self {
            fence: run.fence.clone(),
            run: Some(run.clone()),
            key: key.clone(),
            seen,
            execution,
            cursor: run.cursors.lock().get(key).cloned(),
            cancelled: if shielded { CancellationToken::new() } else { run.replay.cancellation() },
            idempotency_key: OnceLock::new(),
            published: Mutex::default(),
        }
    }

    /// An attempt with this number at a step of an imaginary run, for calling a step's `body` in a test. It is
    /// never cancelled, it has no context, and its progress and its heartbeats go nowhere.
    pub fn for_test(number: u32) -> Self {
        let fence = Arc::new(Fence { id: "test".into(), run_id: Uuid::nil(), token: 0, worker: 0, build: "".into() });
        let (cursor, timing, blocked, cancelled, idempotency_key, published) = Default::default();
        let execution =
            ExecutionFacts { attempt: number, began: Instant::now(), timing, is_tx: false, is_batched: false, blocked };
        Self { fence, run: None, key: "test".into(), seen: 0, execution, cursor, cancelled, idempotency_key, published }
    }

    /// Waits until the run is cancelled, and gives the failure to return if the step chooses to stop.
    ///
    /// A step that does not watch for this runs to its end, and the cancellation goes to the next operation.
    ///
    /// ```
    /// # use durable::{Attempt, Failure, step};
    /// # async fn render() -> Result<u64, Failure> { Ok(0) }
    /// #[step]
    /// async fn long_job(#[attempt] attempt: &Attempt) -> Result<u64, Failure> {
    ///     tokio::select! {
    ///         frames = render() => frames,
    ///         cancelled = attempt.cancelled() => Err(cancelled),
    ///     }
    /// }
    /// ```
    pub async fn cancelled(&self) -> Failure {
        self.cancelled.cancelled().await;
        Failure::cancelled()
    }

    /// Whether [`cancelled`](Self::cancelled) would return at once.
    pub fn is_cancelled(&self) -> bool {
        self.cancelled.is_cancelled()
    }

    /// Publishes progress, at once and whatever becomes of the attempt, even from a tx step. If the step runs
    /// again, the first value that it then publishes tells readers to [start over](crate::Update::restarts).
    ///
    /// Readers get the values in the order in which their futures were first polled. From that poll on, dropping the
    /// future does not take the value back.
    ///
    /// # Errors
    ///
    /// If the value cannot be stored.
    pub fn publish<T>(
        &self,
        topic: Topic<T>,
        value: T,
    ) -> impl Future<Output = Result<(), Failure>> + Send + use<'_, T> {
        let encoded = self.encode(|size_limit| (topic.codec.encode)(&value, size_limit));
        let topic = topic.name;
        async move {
            let value = encoded
                .map_err(|why| Failure::permanent(format!("a value for topic {topic:?} cannot be stored: {why}")))?;
            let Some(run) = &self.run else { return Ok(()) };
            let written = {
                // The lock is held until the value has its place, so that the sequence is in the same order.
                let mut published = self.published.lock();
                let next = published.entry(topic).or_insert_with(|| (Uuid::new_v4().as_u64_pair().1.cast_signed(), 0));
                let (execution, sequence) = std::mem::replace(next, (next.0, next.1 + 1));
                let (value, key, attempt) = (value.into(), self.key.clone(), Some(self.number()));
                run.publisher.publish(Publication { topic, value, key, attempt, execution, sequence })
            };
            let _writing = self.execution.blocked.as_ref().map(|blocked| Writing::begin(blocked, false));
            match written.await {
                Ok(()) => {}
                Err(Unpublished::Lost) => self.wait_to_be_dropped().await,
                // The step goes on without publishing, so that its result is still recorded.
                Err(Unpublished::Stalled(stall)) => run.replay.stall_as(stall),
            }
            Ok(())
        }
    }

    /// For a step that has found its run lost. Its pass is about to drop it, unless it is in a batch.
    pub(super) async fn wait_to_be_dropped(&self) {
        if !self.execution.is_batched {
            std::future::pending().await
        }
    }

    /// Calls `encode` with the engine's size limit and keys. A step may use its attempt on another thread than the pass's.
    pub(super) fn encode<T>(&self, encode: impl FnOnce(usize) -> T) -> T {
        match self.run.as_ref().map(|run| &run.environment.encoding) {
            Some(encoding) => encoding.keys.apply(|| encode(encoding.size_limit)),
            None => SecretKeys::throwaway().apply(|| encode(usize::MAX)),
        }
    }

    /// A UUID for this step of this run, the same on every attempt, worker and build. Give it to the
    /// service that the step calls, so that a step which repeats has its effect once. All the looks of a step that polls
    /// have the same one.
    ///
    /// It is the version 5 UUID of the step's key, with the run's `run_id` as the namespace. In a fork, a step that may
    /// have begun in the original, and that is not meant to be repeated, has the key that it had there.
    pub fn idempotency_key(&self) -> &str {
        self.idempotency_key.get_or_init(|| {
            let original = self.run.as_ref().and_then(|run| run.replay.first_caller(&self.key, self.seen));
            Uuid::new_v5(&original.unwrap_or(self.fence.run_id), self.key.as_bytes()).to_string()
        })
    }

    /// One more than the number of attempts that have failed. An attempt that a crash cut short, or whose
    /// transaction met a conflict, is made again under the same number. A look that finds nothing has not failed, so the
    /// next has the same number too.
    pub fn number(&self) -> u32 {
        self.execution.attempt
    }

    /// The step's key, such as `charge#2`.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// The id that the run was started with.
    pub fn workflow_id(&self) -> &str {
        &self.fence.id
    }

    /// What tells this run from any other that has had, or will have, the same id.
    pub fn run_id(&self) -> Uuid {
        self.fence.run_id
    }
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut attempt = f.debug_struct("Attempt");
        attempt.field("workflow_id", &self.fence.id).field("key", &self.key).field("number", &self.number());
        attempt.finish_non_exhaustive()
    }
}
