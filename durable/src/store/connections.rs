//! Running statements on the engine's own connections, within a time limit and a share of those connections.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::{Connection, FromRow, Postgres};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Connections;
use super::fault::breaks_connection;

/// How long a statement of ordinary size may take before its connection is presumed half-open.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
/// The same for a statement that may carry a large payload or a long history.
pub(super) const BULK_TIMEOUT: Duration = Duration::from_secs(120);

/// How long a watched group waits for the database to give any sign of life.
const LONGEST_SILENCE: Duration = Duration::from_secs(5);

pub(super) type Statement = sqlx::query::Query<'static, Postgres, PgArguments>;

/// Runs statements on the engine's connections, using at most a fixed number at once. Each kind of work has its own
/// group, so that one kind cannot keep another waiting.
#[derive(Clone)]
pub(super) struct ConnectionGroup {
    pub connections: Arc<Connections>,
    /// A statement takes a permit from each of these in turn.
    permits: Arc<[Arc<Semaphore>]>,
    /// Whether each statement gets a task of its own. Otherwise a future that is no longer polled, as in a `select!`, would
    /// keep its permit and its connection from everyone else.
    is_shared: bool,
    is_watched: bool,
    calls_begin_write: bool,
}

impl ConnectionGroup {
    /// A group of this many connections that any task may use.
    pub fn shared(connections: &Arc<Connections>, permits: usize) -> Self {
        let permits = [Arc::new(Semaphore::new(permits))].into();
        Self { connections: connections.clone(), permits, is_shared: true, is_watched: false, calls_begin_write: false }
    }

    /// Has the group tell a slow statement from a database that has gone silent, for a person who is waiting. That costs a round trip
    /// before each statement, and a connection now and then during a slow one.
    #[cfg(feature = "admin")]
    pub fn watched(self) -> Self {
        Self { is_watched: true, ..self }
    }

    /// One connection for a task of the engine's own, which always polls its statements to their end.
    pub fn dedicated(connections: &Arc<Connections>) -> Self {
        Self { is_shared: false, ..Self::shared(connections, 1) }
    }

    /// Says that each of the group's statements calls `begin_write`, or does the same. That saves two round trips where
    /// `synchronous_commit` is off.
    pub fn calling_begin_write(self) -> Self {
        Self { calls_begin_write: true, ..self }
    }

    /// A group on the same connections, of whose statements at most this many use them or wait for them at once.
    pub fn share(&self, permits: usize) -> Self {
        let permits = std::iter::once(Arc::new(Semaphore::new(permits))).chain(self.permits.iter().cloned()).collect();
        Self { permits, ..self.clone() }
    }

    /// Runs a statement once. If the future is dropped or the time limit passes, the connection is closed.
    pub async fn rows<T>(&self, time_limit: Duration, query: Statement) -> sqlx::Result<Vec<T>>
    where
        T: for<'r> FromRow<'r, PgRow>,
    {
        self.run(time_limit, query, Vec::new()).await?.iter().map(T::from_row).collect()
    }

    /// Runs `first` and then the others, in one transaction. Returns the rows of all.
    pub async fn transaction(&self, first: Statement, others: Vec<Statement>) -> sqlx::Result<Vec<PgRow>> {
        self.run(BULK_TIMEOUT, first, others).await
    }

    /// Without the box, every future that may send a statement would be large enough to hold the state for opening a
    /// connection.
    fn run(
        &self,
        time_limit: Duration,
        query: Statement,
        others: Vec<Statement>,
    ) -> BoxFuture<'static, sqlx::Result<Vec<PgRow>>> {
        let work = Box::pin(self.clone().fetch_all(time_limit, query, others));
        if !self.is_shared {
            return work;
        }
        let task = AbortOnDropHandle::new(tokio::spawn(work));
        Box::pin(async { task.await.unwrap_or(Err(sqlx::Error::WorkerCrashed)) })
    }

    async fn fetch_all(
        self,
        time_limit: Duration,
        query: Statement,
        others: Vec<Statement>,
    ) -> sqlx::Result<Vec<PgRow>> {
        let mut permits = Vec::with_capacity(self.permits.len());
        for semaphore in &*self.permits {
            permits.push(semaphore.acquire().await);
        }
        let mut taken =
            self.connections.take(if self.is_watched { LONGEST_SILENCE } else { TIMEOUT }.min(time_limit)).await?;
        let outage = self.connections.outage.get();
        let settings = outage.and_then(|outage| outage.settings());
        let fetch = async {
            if !self.is_watched {
                return taken.fetch_all(time_limit, self.calls_begin_write, settings.as_deref(), query, others).await;
            }
            Box::pin(async {
                within(LONGEST_SILENCE, taken.ping()).await?;
                tokio::select! {
                    fetched = taken.fetch_all(time_limit, self.calls_begin_write, settings.as_deref(), query, others) => fetched,
                    silence = self.until_silent() => Err(silence),
                }
            })
            .await
        };
        let result = within(time_limit, fetch).await;
        outage.zip(result.as_ref().err()).inspect(|(outage, error)| outage.note(error));
        match &result {
            Err(error) if breaks_connection(error) => self.connections.note_break(),
            _ => self.connections.put_back(taken),
        }
        result
    }

    /// Returns when a new connection gets no answer. A refusal is an answer too.
    async fn until_silent(&self) -> sqlx::Error {
        loop {
            sleep(LONGEST_SILENCE).await;
            match within(LONGEST_SILENCE, async { Ok(self.connections.open().await) }).await {
                Ok(Ok(connection)) => drop(timeout(LONGEST_SILENCE, connection.close()).await),
                Ok(Err(_)) => {}
                Err(silence) => return silence,
            }
        }
    }

    /// Like [`Self::rows`], for a statement that returns one row.
    pub async fn row<T>(&self, time_limit: Duration, query: Statement) -> sqlx::Result<T>
    where
        T: for<'r> FromRow<'r, PgRow>,
    {
        self.rows(time_limit, query).await?.pop().ok_or(sqlx::Error::RowNotFound)
    }

    /// The same for a statement that returns one column.
    pub async fn column<T>(&self, time_limit: Duration, query: Statement) -> sqlx::Result<Vec<T>>
    where
        (T,): for<'r> FromRow<'r, PgRow>,
    {
        Ok(self.rows(time_limit, query).await?.into_iter().map(|(value,)| value).collect())
    }

    /// The same for a statement that is run for its effect. Returns whether it returned a row.
    pub async fn any(&self, time_limit: Duration, query: Statement) -> sqlx::Result<bool> {
        Ok(!self.rows::<()>(time_limit, query).await?.is_empty())
    }
}

pub(super) async fn within<T>(time_limit: Duration, work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    timeout(time_limit, work).await.unwrap_or_else(|_| {
        Err(io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {time_limit:?}")).into())
    })
}
