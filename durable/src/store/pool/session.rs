//! One connection that has been taken from the engine's pool.

use std::time::Duration;

use sqlx::pool::PoolConnection;
use sqlx::postgres::PgRow;
use sqlx::{AssertSqlSafe, Connection, Execute, Executor, Postgres, Row, SqlStr};
use tokio::time::{Instant, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::store::connections::{Statement, TIMEOUT};

/// Dropping this closes the connection. If it went back to the pool, the pool would wait for its statement to finish.
pub(in crate::store) struct Session {
    /// `None` only while this is being dropped.
    connection: Option<PoolConnection<Postgres>>,
    pub(super) taken_at: Instant,
    pub(super) used_at: Instant,
    /// Whether the connection's default isolation is stricter than read committed. The engine's statements need read
    /// committed: after taking a lock, they must see what its previous holder did.
    has_strict_isolation: bool,
    /// Whether the connection has `synchronous_commit` off. A worker remembers what it has read, such as a wake counter or that it has lost a
    /// run, so a crash of Postgres must not undo a commit that could be seen.
    has_async_commit: bool,
    /// Whether sqlx's statement cache is on. If not, every statement is prepared without a name.
    has_cache: bool,
    /// The task that gives the connection back to the pool once it is idle.
    _releaser: AbortOnDropHandle<()>,
}

impl Drop for Session {
    fn drop(&mut self) {
        drop(self.connection.take().map(PoolConnection::detach));
    }
}

impl Session {
    /// Asks how the connection is set up, which the pool's hooks may change each time that it leaves the pool.
    pub(super) async fn new(
        connection: PoolConnection<Postgres>,
        releaser: AbortOnDropHandle<()>,
    ) -> sqlx::Result<Self> {
        let now = Instant::now();
        let mut session = Self {
            connection: Some(connection),
            taken_at: now,
            used_at: now,
            has_strict_isolation: true,
            has_async_commit: true,
            has_cache: false,
            _releaser: releaser,
        };
        if let Some(connection) = &mut session.connection {
            let sql = "SELECT pg_catalog.current_setting('default_transaction_isolation'), pg_catalog.current_setting('synchronous_commit')";
            let settings = connection.fetch_one(sql).await?;
            session.has_strict_isolation = settings.try_get::<&str, _>(0)? != "read committed";
            session.has_async_commit = settings.try_get::<&str, _>(1)? == "off";
            // The options have no getter for the cache's size.
            connection.prepare(SqlStr::from_static("SELECT")).await?;
            session.has_cache = connection.cached_statements_size() > 0;
        }
        Ok(session)
    }

    /// Gives the connection back to the pool.
    pub(super) fn release(mut self) {
        self.connection.take();
    }

    pub(super) async fn close(mut self) {
        if let Some(connection) = self.connection.take() {
            close(connection).await;
        }
    }

    pub async fn ping(&mut self) -> sqlx::Result<()> {
        self.connection.as_mut().ok_or(sqlx::Error::PoolClosed)?.ping().await
    }

    /// Runs `query`, and then the others in the same transaction. Returns the rows of all. `calls_begin_write` says that `query`
    /// makes its own commit synchronous. The transaction begins with the statements in `settings`.
    pub async fn fetch_all(
        &mut self,
        time_limit: Duration,
        calls_begin_write: bool,
        settings: Option<&str>,
        query: Statement,
        others: Vec<Statement>,
    ) -> sqlx::Result<Vec<PgRow>> {
        // sqlx prepares a statement in one round trip and executes it in the next. Unless a transaction spans both, a
        // pooler may send them to different backends, and the unnamed statement on the second backend is then another
        // client's.
        let has_name = self.has_cache && Execute::persistent(&query);
        let connection = &mut **self.connection.as_mut().ok_or(sqlx::Error::PoolClosed)?;
        let needs_flush = self.has_async_commit && !calls_begin_write;
        if has_name && !self.has_strict_isolation && !needs_flush && settings.is_none() && others.is_empty() {
            return query.fetch_all(connection).await;
        }
        // The timeout frees the transaction's locks if this worker freezes before its COMMIT. It also runs while the
        // statement is being uploaded, so a bulk statement gets longer.
        let idle = if time_limit > TIMEOUT { "120s" } else { "2s" };
        let flush = if needs_flush { "; SET LOCAL synchronous_commit = on" } else { "" };
        let settings = settings.map(|settings| format!("; {settings}")).unwrap_or_default();
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = '{idle}'{flush}{settings}"
        );
        let mut tx = connection.begin_with(AssertSqlSafe(begin)).await?;
        let mut rows = Vec::new();
        for query in std::iter::once(query).chain(others) {
            match query.fetch_all(&mut *tx).await {
                Ok(more) => rows.extend(more),
                Err(error) => return tx.rollback().await.and(Err(error)),
            }
        }
        tx.commit().await.map(|()| rows)
    }
}

/// A clean close only keeps an error out of the server's log. The socket closes either way.
pub(super) async fn close(connection: PoolConnection<Postgres>) {
    let _ = timeout(Duration::from_secs(1), connection.detach().close()).await;
}
