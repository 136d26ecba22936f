//! What applications call: the engine, its builder, starts and handles.
//!
//! This layer may use `worker` and the layers below it. The admin API and the test kit are built on it.

mod build_id;
mod builder;
mod callback;
mod export;
mod handle;
mod health;
mod message;
mod progress;
mod queue;
mod request;
pub(crate) mod requirements;
mod results;
mod schedule;
mod start;
mod start_all;

use std::fmt;
use std::sync::Arc;

pub use builder::Builder;
pub use callback::Complete;
#[cfg(feature = "admin")]
pub(crate) use callback::check_token;
pub use export::History;
pub use handle::Handle;
#[cfg(feature = "admin")]
pub(crate) use message::complete_termination;
pub use message::{SendSignal, Stop};
pub use progress::Update;
pub use queue::QueueHandle;
pub use request::SendRequest;
pub use schedule::ScheduleHandle;
pub use start::Start;
pub use start_all::StartAll;

use crate::model::{Encoding, current_workflow};
use crate::store::Store;
use crate::worker::{Reservation, Wakeup, Wakeups, Worker, purge};
use crate::{Declaration, Error, Retention};

/// Starts, runs and watches workflows. Clones share one engine, and are cheap.
///
/// An engine is a worker for the workflows that are registered with it, and a client for all. Any number of
/// processes may run one on the same database. Dropping the last clone, and the last [`Handle`], begins a
/// [`shutdown`](Self::shutdown).
///
/// A step can have the engine as `#[state] engine: &Engine`, to start another workflow in its transaction.
#[derive(Clone)]
#[must_use = "an engine shuts down when it is dropped"]
pub struct Engine {
    client: Arc<Client>,
    /// `None` for a client. It is also `None` in the engine that steps get as state: the worker owns that state, and
    /// would otherwise keep itself alive.
    worker: Option<Arc<WorkerGuard>>,
}

/// The parts that every engine has, whether or not it is a worker.
struct Client {
    store: Arc<Store>,
    wakeups: Arc<Wakeups>,
    results: Arc<results::Results>,
    encoding: Encoding,
    poll_interval: std::time::Duration,
}

/// Begins the worker's shutdown when the last clone of the engine is dropped.
struct WorkerGuard(Arc<Worker>);

impl Drop for WorkerGuard {
    fn drop(&mut self) {
        self.0.drain();
    }
}

impl Engine {
    /// Begins to configure an engine on the application's database.
    ///
    /// Tx steps take their connections from `pool`, and never more than three quarters of it. For its own
    /// statements the engine opens up to six more with the pool's options, so that a busy pool cannot stop a
    /// checkpoint or a heartbeat.
    pub fn builder(pool: sqlx::PgPool) -> Builder {
        Builder::new(pool)
    }

    /// Stores a [`Queue`](crate::Queue)'s limits, a [`RateLimit`](crate::RateLimit) or a
    /// [`Schedule`](crate::Schedule) for all workers, in place of any of that name.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] names what is wrong with it.
    pub async fn declare(&self, declaration: impl Into<Declaration>) -> Result<(), Error> {
        let declaration = declaration.into();
        current_workflow::forbid("declare")?;
        declaration.check(&self.client.encoding)?;
        self.store().declare(&declaration, &self.client.encoding).await?;
        self.client.wakeups.broadcast(Wakeup::ALL);
        Ok(())
    }

    /// Deletes the runs that are past this retention, once, and returns how many. It works in small batches, and may
    /// be dropped at any point. [`Builder::retention`] does the same in the background.
    ///
    /// # Errors
    ///
    /// If a time is zero, or the database fails.
    pub async fn purge(&self, retention: &Retention) -> Result<u64, Error> {
        current_workflow::forbid("purge")?;
        retention.check()?;
        Ok(purge(self.store(), retention).await?)
    }

    /// Stops working on runs, and returns once they are free for other workers to take.
    ///
    /// No new step begins. Steps under way get the [`shutdown_timeout`](Builder::shutdown_timeout) to finish
    /// and be recorded; then they are dropped, to be run again elsewhere. Workflows see none of this. The
    /// engine remains usable as a client.
    pub async fn shutdown(&self) {
        if current_workflow::forbid("shutdown").is_err() {
            return;
        }
        if let Some(WorkerGuard(worker)) = self.worker.as_deref() {
            worker.drain();
            worker.stopped().await;
        }
        self.client.store.close_idle().await;
    }

    #[cfg(feature = "admin")]
    pub(crate) fn size_limit(&self) -> usize {
        self.encoding().size_limit
    }

    pub(crate) fn encoding(&self) -> &Encoding {
        &self.client.encoding
    }

    #[cfg(any(feature = "admin", feature = "testing"))]
    pub(crate) fn wakeups(&self) -> &Wakeups {
        &self.client.wakeups
    }

    pub(crate) fn store(&self) -> &Store {
        &self.client.store
    }

    pub(crate) fn worker(&self) -> Option<&Arc<Worker>> {
        self.worker.as_deref().map(|WorkerGuard(worker)| worker)
    }

    async fn reserve(&self, workflow: &str, queue: Option<&str>) -> Option<Reservation> {
        self.worker()?.reserve_for(workflow, queue).await
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("schema", &self.store().schema.name()).finish_non_exhaustive()
    }
}

/// Runs `work` in a task of its own, so that it finishes whatever the caller does with the future.
///
/// `work` may hold a [`Reservation`] of one of the worker's slots. A caller that stopped polling would keep that slot
/// from the worker, and one that dropped the future could leave a run claimed with nobody working on it.
async fn detach<T: Send + 'static>(work: impl Future<Output = Result<T, Error>> + Send + 'static) -> Result<T, Error> {
    tokio::spawn(work).await.unwrap_or(Err(Error::Database(sqlx::Error::WorkerCrashed)))
}
