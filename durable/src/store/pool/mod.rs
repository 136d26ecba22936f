//! The engine's own connections.
//!
//! They are in sqlx pools that have the options and hooks of the application's, and are not taken from that one. Otherwise
//! request handlers and tx steps that hold every pooled connection could block a checkpoint or a heartbeat.
//!
//! sqlx pings a connection as it leaves a pool and as it comes back, which would triple a statement's round trips. So
//! statements that follow each other closely reuse a connection, which goes back to its pool when there is a pause.

mod session;

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use session::Session;
use sqlx::pool::PoolConnection;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{Connection, PgConnection, PgPool, Postgres};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::Backoff;
use super::connections::within;
use super::fault::{is_transient, sqlstate};
use super::nodes::Outage;

/// A connection goes back to the pool when it has been idle for between this long and twice this long.
const LONGEST_PAUSE: Duration = Duration::from_millis(300);
/// It also goes back after this long in constant use, so that the pool's hooks and its lifetime still apply.
const LONGEST_REUSE: Duration = Duration::from_secs(5);

/// One pool of the engine's own. [`ConnectionGroup`](super::ConnectionGroup)s keep more than its size from being wanted.
pub(crate) struct Connections {
    pub application: PgPool,
    /// The host and the port of the Citus node that these go to, if they do not go where the application's do.
    node: Option<(String, u16)>,
    /// Set if these go to Citus's coordinator.
    pub(super) outage: OnceLock<Arc<Outage>>,
    size: u32,
    /// Runs the timers, even for a connection that a caller on another runtime has taken.
    runtime: Handle,
    pool: Mutex<PgPool>,
    /// The connections that are out of the pool, and between two statements.
    reusable: Mutex<Vec<Session>>,
    /// Delays the next try after a failure to connect, so that during an outage the number of tries does not grow with
    /// the number of runs that need a connection.
    connect_backoff: Mutex<ConnectBackoff>,
    breaks: AtomicU64,
    /// The task that closes these connections when the application closes its pool.
    _closer: AbortOnDropHandle<()>,
}

struct ConnectBackoff {
    backoff: Backoff,
    /// After a transient failure to connect, the earliest time for the next try, and the failure's cause.
    last_failure: Option<(Instant, String)>,
}

impl ConnectBackoff {
    fn check(&self) -> sqlx::Result<()> {
        match &self.last_failure {
            Some((until, cause)) if Instant::now() < *until => Err(io::Error::other(cause.clone()).into()),
            _ => Ok(()),
        }
    }

    fn record(&mut self, error: Option<&sqlx::Error>) {
        let cause = |error: &sqlx::Error| std::error::Error::source(error).unwrap_or(error).to_string();
        self.last_failure =
            error.filter(|error| is_transient(error)).map(|error| (Instant::now() + self.backoff.next(), cause(error)));
        if error.is_none() {
            self.backoff.reset();
        }
    }
}

impl Connections {
    /// After a failure to connect, the next try is delayed by a backoff of at most `longest_backoff`.
    pub(super) fn new(application: &PgPool, size: u32, longest_backoff: Duration) -> Arc<Self> {
        Self::to(application, None, size, longest_backoff)
    }

    /// Connections that log in to a node as the application's do to the coordinator.
    pub(super) fn to_node(application: &PgPool, size: u32, host: &str, port: u16) -> Arc<Self> {
        Self::to(application, Some((host.to_owned(), port)), size, Duration::ZERO)
    }

    fn to(application: &PgPool, node: Option<(String, u16)>, size: u32, longest_backoff: Duration) -> Arc<Self> {
        Arc::new_cyclic(|this: &Weak<Self>| {
            let (this, closed) = (this.clone(), application.close_event());
            let close = async move {
                closed.await;
                if let Some(this) = this.upgrade() {
                    this.close_idle().await;
                }
            };
            Self {
                application: application.clone(),
                node,
                outage: OnceLock::new(),
                size,
                runtime: Handle::current(),
                pool: Mutex::new(pool_like(application, size)),
                reusable: Mutex::default(),
                connect_backoff: Mutex::new(ConnectBackoff {
                    backoff: Backoff::up_to(longest_backoff),
                    last_failure: None,
                }),
                breaks: AtomicU64::new(0),
                _closer: AbortOnDropHandle::new(tokio::spawn(close)),
            }
        })
    }

    /// Has each statement leave out the nodes that are down, and report its failure.
    pub(super) fn heed(&self, outage: &Arc<Outage>) {
        self.outage.get_or_init(|| outage.clone());
    }

    pub(super) fn are_to_coordinator(&self) -> bool {
        self.outage.get().is_some()
    }

    /// The options are read each time, because applications rotate credentials by setting them on the pool.
    fn options(&self) -> PgConnectOptions {
        let options = (*self.application.connect_options()).clone();
        match &self.node {
            Some((host, port)) => options.host(host).port(*port),
            None => options,
        }
    }

    /// How often one of these connections has broken.
    pub fn breaks(&self) -> u64 {
        self.breaks.load(Relaxed)
    }

    /// A new pool of one connection, for the sqlx APIs that accept only a pool.
    pub(super) fn single_connection_pool(&self) -> PgPool {
        pool_like(&self.application, 1)
    }

    /// Opens a connection that belongs to no pool.
    pub async fn open(&self) -> sqlx::Result<PgConnection> {
        self.open_with(self.options()).await
    }

    pub(super) async fn open_with(&self, options: PgConnectOptions) -> sqlx::Result<PgConnection> {
        Ok(acquire(&self.single_connection_pool(), options).await?.detach())
    }

    pub(super) async fn take(self: &Arc<Self>, time_limit: Duration) -> sqlx::Result<Session> {
        if self.application.is_closed() {
            return Err(sqlx::Error::PoolClosed);
        }
        let reusable = self.reusable.lock().pop();
        match reusable {
            Some(session) => Ok(session),
            None => Box::pin(self.take_from_pool(time_limit)).await,
        }
    }

    async fn take_from_pool(self: &Arc<Self>, time_limit: Duration) -> sqlx::Result<Session> {
        let pool = self.pool.lock().clone();
        if pool.num_idle() == 0 {
            self.connect_backoff.lock().check()?;
        }
        let taken = within(time_limit, async {
            let acquired = acquire(&pool, self.options()).await;
            self.connect_backoff.lock().record(acquired.as_ref().err());
            let connection = acquired?;
            let releaser = self.runtime.spawn(Self::release_when_idle(Arc::downgrade(self)));
            Session::new(connection, AbortOnDropHandle::new(releaser)).await
        });
        // sqlx's pings have no time limit, so a half-open connection can keep its place in the pool for good.
        taken.await.inspect_err(|error| {
            if error.as_database_error().is_none() {
                self.replace_pool();
            }
        })
    }

    pub(super) fn put_back(&self, mut session: Session) {
        let lifetime = self.application.options().get_max_lifetime().unwrap_or(Duration::MAX);
        session.used_at = Instant::now();
        if self.application.is_closed() {
            drop(session);
        } else if session.used_at - session.taken_at > LONGEST_REUSE.min(lifetime) {
            session.release();
        } else {
            self.reusable.lock().push(session);
        }
    }

    async fn release_when_idle(this: Weak<Self>) {
        loop {
            sleep(LONGEST_PAUSE).await;
            let Some(this) = this.upgrade() else { return };
            let is_idle = |session: &mut Session| session.used_at.elapsed() >= LONGEST_PAUSE;
            this.reusable.lock().extract_if(.., is_idle).for_each(Session::release);
        }
    }

    /// Drops the connections that are not in use. Whatever has broken one, such as a restart or a failover, has most likely
    /// broken those too.
    pub(super) fn note_break(&self) {
        self.breaks.fetch_add(1, Relaxed);
        self.reusable.lock().clear();
        self.replace_pool();
    }

    /// Returns the old pool.
    fn replace_pool(&self) -> PgPool {
        let _runtime = self.runtime.enter();
        std::mem::replace(&mut self.pool.lock(), pool_like(&self.application, self.size))
    }

    pub(super) async fn close_idle(&self) {
        let (reusable, pool) = (std::mem::take(&mut *self.reusable.lock()), self.replace_pool());
        for session in reusable {
            session.close().await;
        }
        while let Some(connection) = pool.try_acquire() {
            session::close(connection).await;
        }
    }
}

/// An empty pool with the options and hooks of the application's.
///
/// Under `#[sqlx::test]`, the options name a parent pool, whose 20 connections all tests share. They cannot be made to name none, so
/// this pool gets a parent of its own, which never connects.
fn pool_like(application: &PgPool, size: u32) -> PgPool {
    let server = || (*application.connect_options()).clone();
    let parent = PgPoolOptions::new().max_connections(size).idle_timeout(None).max_lifetime(None);
    let options = application.options().clone().min_connections(0).max_connections(size);
    options.__fair(true).parent(parent.connect_lazy_with(server())).connect_lazy_with(server())
}

async fn acquire(pool: &PgPool, options: PgConnectOptions) -> sqlx::Result<PoolConnection<Postgres>> {
    pool.set_connect_options(options);
    // A pool retries a refused connection until it times out, and its error then names no cause. So if the pool is
    // slow, a direct connection is tried alongside it, only to get the real error.
    let cause = async {
        sleep(Duration::from_millis(250)).await;
        let direct = PgConnection::connect_with(&pool.connect_options()).await;
        // The pool's own connection may have taken the last place under a limit, and be busy with its hooks.
        if direct.as_ref().is_err_and(|error| sqlstate(error).is_some_and(|code| code == "53300")) {
            sleep(Duration::from_secs(2)).await;
        }
        direct?.close().await?;
        std::future::pending().await
    };
    tokio::select! {
        biased;
        acquired = pool.acquire() => acquired,
        failed = cause => failed,
    }
}
