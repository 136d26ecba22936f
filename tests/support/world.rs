//! A database with an application in it, and ways to wait on it.

use std::fmt::Debug;
use std::time::Duration;

use durable::{Attempt, Builder, Engine, Error, Failure, Handle, Status, Workflow};
use sqlx::postgres::{PgPoolOptions, PgRow};
use sqlx::{AssertSqlSafe, Executor, FromRow, PgExecutor, PgPool};

use crate::hostile;

/// Only a test that has already failed waits this long.
const GIVE_UP: Duration = Duration::from_secs(60);

#[track_caller]
pub fn soon<T>(work: impl IntoFuture<Output = T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    async move {
        // A cluster's servers share this machine, and each new connection to one of them makes more to the others.
        let limit = if crate::citus::is_known_citus() { 3 * GIVE_UP } else { GIVE_UP };
        tokio::time::timeout(limit, work).await.unwrap_or_else(|_| panic!("still waiting at {caller}"))
    }
}

#[track_caller]
pub fn eventually(mut condition: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    soon(async move {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    })
}

pub async fn stall<W: Workflow<Output: Debug>>(run: &Handle<W>) -> String {
    match soon(run.result()).await {
        Err(Error::Stalled { reason, .. }) => reason,
        other => panic!("expected a stall, got {other:?}"),
    }
}

pub async fn cancellation<W: Workflow<Output: Debug>>(run: &Handle<W>) -> Failure {
    match soon(run.result()).await {
        Err(Error::Cancelled(failure)) => failure,
        other => panic!("expected a cancellation, got {other:?}"),
    }
}

#[track_caller]
pub fn until_status<W: Workflow>(run: &Handle<W>, status: Status) -> impl Future<Output = ()> {
    eventually(async move || run.status().await.is_ok_and(|now| now == status))
}

pub async fn failure<W: Workflow<Output: Debug>>(run: &Handle<W>) -> Failure {
    match soon(run.result()).await {
        Err(Error::Failed(failure)) => failure,
        other => panic!("expected a failure, got {other:?}"),
    }
}

/// What steps have their effects on. It has a pool of its own, apart from any engine's.
#[derive(Clone)]
pub struct Outside(pub PgPool);

impl Outside {
    pub async fn note(&self, attempt: &Attempt, what: &str) -> sqlx::Result<()> {
        Self::note_in(&self.0, attempt, what).await
    }

    pub async fn note_in(executor: impl PgExecutor<'_>, attempt: &Attempt, what: &str) -> sqlx::Result<()> {
        let insert = sqlx::query("INSERT INTO public.effects (run, what) VALUES ($1, $2)");
        insert.bind(attempt.workflow_id()).bind(what).execute(executor).await.map(drop)
    }

    /// Waits for as long as the test keeps this gate closed.
    pub async fn pass(&self, gate: &str) -> sqlx::Result<()> {
        let closed = || sqlx::query_scalar("SELECT EXISTS (SELECT FROM public.gates WHERE name = $1)").bind(gate);
        while closed().fetch_one(&self.0).await? {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }
}

/// A database of one test's own. Dropping it fails the test if any run there is in no legal state.
pub struct World {
    /// The owner's.
    pub pool: PgPool,
    pub db: durable::dev::Database,
    /// How the engines log in, if not as the owner.
    pub(crate) role_url: Option<String>,
}

impl Drop for World {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let illegal = crate::states::illegal_runs_blocking(&self.pool.connect_options())
                .expect("could not check the runs' states");
            assert!(illegal.is_empty(), "these runs are in no legal state:\n{}", illegal.join("\n"));
        }
    }
}

impl World {
    /// On Citus, its schema is distributed.
    pub async fn new() -> Self {
        match crate::citus::is_citus().await {
            true => Self::on(crate::citus::distributed_database().await).await,
            false => Self::undistributed().await,
        }
    }

    /// Like [`new`](Self::new), for tests of what differs on Citus.
    pub async fn undistributed() -> Self {
        if hostile::is_on() { Self::plain().await.use_role(hostile::SETTINGS).await } else { Self::plain().await }
    }

    /// Never distributed, for tests that need an empty database, the test kit, or triggers on the engine's tables.
    pub async fn plain() -> Self {
        Self::on(durable::dev::Database::new().await.unwrap()).await
    }

    /// On a database that has the test's tables already, or needs none.
    pub async fn as_it_is(db: durable::dev::Database) -> Self {
        Self { pool: db.pool().await.unwrap(), db, role_url: None }
    }

    pub async fn on(db: durable::dev::Database) -> Self {
        let world = Self::as_it_is(db).await;
        world
            .sql(
                "CREATE TABLE effects (id bigserial PRIMARY KEY, run text NOT NULL, what text NOT NULL);
                 CREATE TABLE gates (name text PRIMARY KEY)",
            )
            .await;
        world
    }

    pub fn name(&self) -> String {
        self.pool.connect_options().get_database().unwrap().to_owned()
    }

    /// The URL for engines.
    pub fn url(&self) -> &str {
        self.role_url.as_deref().unwrap_or(self.db.url())
    }

    pub fn new_pool(&self, size: u32) -> PgPool {
        let options = if self.role_url.is_some() { hostile::pool_options() } else { PgPoolOptions::new() };
        options.max_connections(size).connect_lazy(self.url()).unwrap()
    }

    /// An engine whose shutdown drops its steps at once, as a crash would. If the pool goes through a proxy, then on Citus all its statements do.
    pub fn engine_on(&self, pool: PgPool) -> Builder {
        let is_direct = pool.connect_options().get_port() == self.pool.connect_options().get_port();
        Engine::builder(pool)
            .state(Outside(self.pool.clone()))
            .shutdown_timeout(Duration::ZERO)
            .connect_to_nodes(is_direct)
    }

    pub fn engine(&self) -> Builder {
        self.engine_on(self.new_pool(10))
    }

    pub async fn worker<W: Workflow>(&self) -> Engine {
        self.engine().register::<W>().launch().await.unwrap()
    }

    pub async fn client(&self) -> Engine {
        self.engine().launch().await.unwrap()
    }

    pub async fn sql(&self, sql: &str) {
        self.pool.execute(AssertSqlSafe(sql)).await.unwrap();
    }

    pub async fn all<T>(&self, sql: &str) -> Vec<T>
    where
        T: Send + Unpin,
        (T,): for<'r> FromRow<'r, PgRow>,
    {
        sqlx::query_scalar(AssertSqlSafe(sql)).fetch_all(&self.pool).await.unwrap()
    }

    pub async fn texts(&self, sql: &str) -> Vec<String> {
        self.all(sql).await
    }

    pub async fn count(&self, from: &str) -> i64 {
        self.all(&format!("SELECT count(*) FROM {from}")).await[0]
    }

    pub async fn effects(&self, run: &str) -> Vec<String> {
        let select = sqlx::query_scalar("SELECT what FROM effects WHERE run = $1 ORDER BY id");
        select.bind(run).fetch_all(&self.pool).await.unwrap()
    }

    pub async fn times(&self, run: &str, what: &str) -> usize {
        self.effects(run).await.iter().filter(|effect| *effect == what).count()
    }

    #[track_caller]
    pub fn until_effect(&self, run: &str, what: &str) -> impl Future<Output = ()> {
        self.until_times(run, what, 1)
    }

    #[track_caller]
    pub fn until_times(&self, run: &str, what: &str, times: usize) -> impl Future<Output = ()> {
        eventually(async move || self.times(run, what).await >= times)
    }

    #[track_caller]
    pub fn until_any(&self, from: &str) -> impl Future<Output = ()> {
        eventually(async move || self.count(from).await > 0)
    }

    /// Waits until this run is waiting and no worker holds it.
    #[track_caller]
    pub fn until_suspended(&self, id: &str) -> impl Future<Output = ()> {
        let suspended = format!("durable.runs WHERE id = '{id}' AND status = 'waiting' AND worker IS NULL");
        eventually(async move || self.count(&suspended).await > 0)
    }

    /// Waits until there are this many runs that have completed.
    #[track_caller]
    pub fn until_completed(&self, runs: i64) -> impl Future<Output = ()> {
        eventually(async move || self.count("durable.workflows WHERE status = 'completed'").await >= runs)
    }

    /// Moves the engines' clock to this time, from which it goes on, and leases with it. Open transactions do not see that.
    pub async fn set_clock(&self, time: &str) {
        let offset =
            self.texts(&format!("SELECT extract(epoch FROM '{time}'::timestamptz - now())::text")).await.remove(0);
        self.sql(&format!(
            "UPDATE durable.workers SET expires_at = greatest(expires_at, '{time}'::timestamptz + (expires_at - durable.now()))
             WHERE expires_at > durable.now();
             CREATE OR REPLACE FUNCTION durable.now() RETURNS timestamptz
             LANGUAGE sql STABLE RETURN statement_timestamp() + interval '{offset} seconds'"
        ))
        .await;
    }

    /// The same for a time on the first day of 2030.
    pub async fn go_to(&self, time: &str) {
        self.set_clock(&format!("2030-01-01 {time}Z")).await;
    }

    /// A worker whose lease outlasts such jumps.
    pub async fn lasting_worker<W: Workflow>(&self) -> Engine {
        self.engine().register::<W>().lease(Duration::from_hours(24)).launch().await.unwrap()
    }

    /// For a fault that must last this long, or a wrong that must be given time to happen. What a test asserts
    /// holds however long it takes.
    pub async fn let_pass(&self, interval: &str) {
        sqlx::query("SELECT pg_sleep_for($1::interval)").bind(interval).execute(&self.pool).await.unwrap();
    }

    /// The keys of a run's checkpoints, in their recorded order.
    pub async fn keys(&self, run: &str) -> Vec<String> {
        let select = sqlx::query_scalar("SELECT key FROM durable.steps WHERE workflow_id = $1 ORDER BY number");
        select.bind(run).fetch_all(&self.pool).await.unwrap()
    }

    pub async fn close(&self, gate: &str) {
        sqlx::query("INSERT INTO gates VALUES ($1)").bind(gate).execute(&self.pool).await.unwrap();
    }

    pub async fn open(&self, gate: &str) {
        sqlx::query("DELETE FROM gates WHERE name = $1").bind(gate).execute(&self.pool).await.unwrap();
    }
}
