//! Configuring and launching an engine.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use sqlx::PgPool;

use super::build_id::build_id;
use super::results::Results;
use super::{Client, Engine, WorkerGuard, requirements};
use crate::model::{Encoding, Timing, current_workflow, id};
use crate::round_trip::{DEFAULT_SIZE_LIMIT, MAX_SIZE_LIMIT, SecretKeys};
use crate::store::{Schema, Store};
use crate::worker::{Registry, Settings, Wakeups, Worker, missing_states};
use crate::workflow::controls::TestControls;
use crate::workflow::{AnyHooks, Environment, States};
use crate::{Declaration, Error, Hooks, Retention, Workflow};

const DAY: Duration = Duration::from_secs(86_400);

/// Configures an [`Engine`]. A value that cannot work is reported by [`launch`](Self::launch).
#[must_use = "a builder does nothing until `launch`"]
pub struct Builder {
    pool: PgPool,
    schema: String,
    registry: Result<Registry, Error>,
    states: States,
    requires_states: bool,
    hooks: Vec<Arc<dyn AnyHooks>>,
    keys: Result<SecretKeys, String>,
    build: Option<String>,
    queues: Option<Vec<String>>,
    declarations: Vec<Declaration>,
    retention: Option<Retention>,
    concurrency: usize,
    waiting_in_memory: usize,
    lease: Duration,
    poll_interval: Duration,
    shutdown_timeout: Duration,
    stall_after: Duration,
    size_limit: usize,
    history_limit: usize,
    auto_migrate: bool,
    poll_only: bool,
    connects_to_nodes: bool,
    pub(crate) controls: Option<Arc<dyn TestControls>>,
}

impl Builder {
    pub(super) fn new(pool: PgPool) -> Self {
        Self {
            pool,
            schema: Schema::DEFAULT.to_owned(),
            registry: Ok(Registry::default()),
            states: States::default(),
            requires_states: false,
            hooks: Vec::new(),
            keys: Ok(SecretKeys::default()),
            build: None,
            queues: None,
            declarations: Vec::new(),
            retention: None,
            concurrency: 64,
            waiting_in_memory: 1024,
            lease: Duration::from_secs(15),
            poll_interval: Duration::from_millis(250),
            shutdown_timeout: Duration::from_secs(20),
            stall_after: Duration::from_secs(20),
            size_limit: DEFAULT_SIZE_LIMIT,
            history_limit: 1_000_000,
            auto_migrate: true,
            poll_only: false,
            connects_to_nodes: true,
            controls: None,
        }
    }

    /// Makes the engine a worker for this workflow. With none registered, it is only a client.
    pub fn register<W: Workflow>(mut self) -> Self {
        self.registry = self.registry.and_then(|mut registry| registry.add::<W>().map(|()| registry));
        self
    }

    /// Provides the value for step parameters `#[state] name: &S`, and the `self` of `S`'s methods that are steps. There is one for
    /// each type: a second replaces the first.
    ///
    /// A state of type `Arc<S>` or `Box<S>` serves for `S` too, which is how to provide a trait object:
    /// `state::<Arc<dyn Gateway>>(Arc::new(client))`.
    pub fn state<S: Send + Sync + 'static>(mut self, state: S) -> Self {
        self.states.insert(state);
        self
    }

    /// Makes [`launch`](Self::launch) fail if a step that a registered workflow calls in its own body lacks its
    /// [`state`](Self::state). Otherwise the launch logs an error for each, and the worker serves the runs that do not reach those steps.
    pub fn require_states(mut self) -> Self {
        self.requires_states = true;
        self
    }

    /// Adds code that runs around every step, and hears of the runs that fail or stall. Hooks that are added first run first, and wrap
    /// the others.
    pub fn hooks(mut self, hooks: impl Hooks) -> Self {
        self.hooks.push(Arc::new(hooks));
        self
    }

    /// Adds a key for [`Secret`](crate::Secret)s, which should be 32 random bytes. The last one given encrypts, and all decrypt.
    ///
    /// The id is stored with each secret. It has 1 to 64 ASCII letters, digits, `_`, `-` or `.`.
    #[cfg(feature = "secret")]
    pub fn secret_key(mut self, id: impl Into<String>, key: [u8; 32]) -> Self {
        self.keys = self.keys.and_then(|mut keys| keys.add(id.into(), key).map(|()| keys));
        self
    }

    /// Makes this worker take runs only from these queues. By default it serves all.
    pub fn queues(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.queues = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Does [`Engine::declare`] at launch, before any run is taken. The launch fails if two declarations of one kind have
    /// the same name and differ.
    pub fn declare(mut self, declaration: impl Into<Declaration>) -> Self {
        self.declarations.push(declaration.into());
        self
    }

    /// Makes this worker delete finished runs, of any workflow, when their time is up. By default none is deleted.
    pub fn retention(mut self, retention: Retention) -> Self {
        self.retention = Some(retention);
        self
    }

    /// How many runs this engine works on at once. The default is 64.
    ///
    /// Under load, up to as many more have returned, and are only waiting for their results to commit.
    pub fn concurrency(mut self, runs: usize) -> Self {
        self.concurrency = runs;
        self
    }

    /// How many waiting runs this engine may keep in memory, without a slot, so that a short wait does not cost
    /// a replay. The default is 1,024. Any others wait in the database alone.
    pub fn waiting_in_memory(mut self, runs: usize) -> Self {
        self.waiting_in_memory = runs;
        self
    }

    /// How long this worker may be silent before others take over its runs. The default is 15 seconds, and
    /// the least is 50 milliseconds. It does not limit how long a step may take.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// The longest that an idle engine waits between looks for due runs, signals and awaited results. The
    /// default is 250 milliseconds. No other upkeep polls more often, except what the [`lease`](Self::lease) needs.
    pub fn poll_interval(mut self, interval: Duration) -> Self {
        self.poll_interval = interval;
        self
    }

    /// Whether to do without NOTIFY and LISTEN, by which engines otherwise tell each other of new work. Turn this on
    /// behind a pooler in transaction mode. Another process then sees a start or a signal within its
    /// [`poll_interval`](Self::poll_interval).
    pub fn poll_only(mut self, poll_only: bool) -> Self {
        self.poll_only = poll_only;
        self
    }

    /// How long steps under way get to finish when the engine shuts down, or when another branch stalls
    /// their run. The default is 20 seconds.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.shutdown_timeout = timeout;
        self
    }

    /// How long a tx step, or one of the engine's statements for a run, may keep failing while the database answers
    /// others. The run then stalls, with the last error. The default is 20 seconds. An outage does not count.
    pub fn stall_after(mut self, time: Duration) -> Self {
        self.stall_after = time;
        self
    }

    /// The most checkpoints in one run's history. A run that needs more stalls, and a warning is logged from a tenth of
    /// this on. The default is 1,000,000.
    pub fn history_limit(mut self, checkpoints: usize) -> Self {
        self.history_limit = checkpoints;
        self
    }

    /// The most bytes of JSON in one input or result. The default is 32 MiB, and the most is 48 MiB.
    pub fn size_limit(mut self, bytes: usize) -> Self {
        self.size_limit = bytes;
        self
    }

    /// The Postgres schema that holds the engine's tables, views and functions. The default is `durable`.
    pub fn schema(mut self, name: impl Into<String>) -> Self {
        self.schema = name.into();
        self
    }

    /// Names this build of the program, by its commit for example. The default is a hash of the executable.
    ///
    /// A replay is checked most strictly against checkpoints that the same build wrote, so the name must change
    /// whenever the code does.
    pub fn build_id(mut self, id: impl Into<String>) -> Self {
        self.build = Some(id.into());
        self
    }

    /// Whether [`launch`](Self::launch) migrates the schema, which is the default, or only checks it.
    pub fn auto_migrate(mut self, migrate: bool) -> Self {
        self.auto_migrate = migrate;
        self
    }

    /// Whether, on a [distributed](Self::distribute) schema, the engine also connects to Citus's nodes, which is the default. It logs
    /// in there as the pool does to the coordinator. Otherwise, or if it cannot, it goes through the coordinator, which is much slower.
    pub fn connect_to_nodes(mut self, connects: bool) -> Self {
        self.connects_to_nodes = connects;
        self
    }

    /// Creates or updates the schema, and launches nothing. Any number of processes may do so at once.
    ///
    /// # Errors
    ///
    /// If the database is unreachable or not UTF-8, or its schema is from a newer, incompatible release.
    pub async fn migrate(self) -> Result<(), Error> {
        self.migrated("migrate").await.map(drop)
    }

    /// Migrates the schema, and spreads its runs over the nodes of a Citus cluster, by workflow id. It launches
    /// nothing.
    ///
    /// The pool must be on the coordinator, and no worker may be running. Starts and signals wait while any runs are
    /// moved. Engines need no setting for it, and a second call does nothing.
    ///
    /// # Errors
    ///
    /// As for [`migrate`](Self::migrate), and [`Error::CannotDistribute`] with what to change first.
    pub async fn distribute(self) -> Result<(), Error> {
        self.migrated("distribute").await?.distribute().await
    }

    async fn migrated(self, call: &'static str) -> Result<Store, Error> {
        current_workflow::forbid(call)?;
        let store = Store::new(self.pool, Schema::new(&self.schema)?, self.stall_after);
        let migrated = match store.migrate().await {
            Err(error) => Err(requirements::add_findings(&store, error).await),
            Ok(()) => requirements::advance_sequences(&store, false).await,
        };
        store.close_idle().await;
        migrated.map(|()| store)
    }

    /// Migrates the schema if need be, and starts working on runs, on the current tokio runtime.
    ///
    /// # Errors
    ///
    /// As for [`migrate`](Self::migrate), and [`Error::Config`] if a setting is out of range or two
    /// workflows, or two different declarations of one kind, have one name. So it is if a state is missing, under
    /// [`require_states`](Self::require_states). If a declaration is refused, none is stored. If one
    /// of the database's settings or a missing privilege is the cause, the message names it, with the remedy.
    pub async fn launch(self) -> Result<Engine, Error> {
        current_workflow::forbid("launch")?;
        let schema = Schema::new(&self.schema)?;
        self.check()?;
        let store = Arc::new(Store::new(self.pool.clone(), schema, self.stall_after));
        match self.launch_on(store.clone()).await {
            Err(error) => Err(requirements::add_findings(&store, error).await),
            launched => launched,
        }
    }

    fn check(&self) -> Result<(), Error> {
        let &Self { concurrency, lease, poll_interval, size_limit, .. } = self;
        check_range("concurrency", concurrency, 1..=1_000_000)?;
        check_range("waiting_in_memory", self.waiting_in_memory, 0..=1_000_000)?;
        check_range("lease", lease, Duration::from_millis(50)..=DAY)?;
        check_range("poll_interval", poll_interval, Duration::from_millis(1)..=DAY)?;
        check_range("stall_after", self.stall_after, Duration::from_millis(100)..=DAY)?;
        check_range("history_limit", self.history_limit, 10..=1_000_000_000)?;
        check_range("size_limit", size_limit, 2..=MAX_SIZE_LIMIT)?;
        if self.build.as_ref().is_some_and(|id| id.is_empty() || id.len() > 128 || id.contains('\0')) {
            return Err(Error::config("`build_id` must have 1 to 128 bytes, and no NUL"));
        }
        if self.build.as_ref().is_some_and(|id| Timing::split(id).1 != Timing::OnTime) {
            return Err(Error::config(
                "`build_id` must not end in \" (late)\", \" (skipped)\" or \" (kept)\", with which checkpoints are marked",
            ));
        }
        if self.queues.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::config("`queues` is empty, so this worker would take no run"));
        }
        if self.retention.is_some() && self.registry.as_ref().is_ok_and(|registry| registry.names.is_empty()) {
            return Err(Error::config("`retention` needs a worker: register a workflow, or call `Engine::purge`"));
        }
        self.queues.iter().flatten().try_for_each(|queue| id::check_name("queue name", queue))?;
        self.retention.iter().try_for_each(Retention::check)?;
        Declaration::check_all(&self.declarations, &self.encoding()?)
    }

    fn encoding(&self) -> Result<Encoding, Error> {
        Ok(Encoding { size_limit: self.size_limit, keys: self.keys.clone().map_err(Error::config)? })
    }

    async fn launch_on(self, store: Arc<Store>) -> Result<Engine, Error> {
        let encoding = self.encoding()?;
        let Self { mut states, concurrency, lease, poll_interval, shutdown_timeout, .. } = self;
        let registry = self.registry?;
        if self.auto_migrate { store.migrate().await } else { store.check_schema().await }?;
        store.find_nodes(self.connects_to_nodes).await?;
        requirements::advance_sequences(&store, !registry.names.is_empty()).await?;

        let wakeups = Arc::new(Wakeups::new(&store, self.poll_only));
        let results = Arc::new(Results::new(store.clone(), wakeups.clone(), poll_interval));
        let client = Arc::new(Client {
            store: store.clone(),
            wakeups: wakeups.clone(),
            results,
            encoding: encoding.clone(),
            poll_interval,
        });
        let mut engine = Engine { client, worker: None };
        if states.get::<Engine>().is_none() {
            states.insert(engine.clone());
        }
        // A test may replace the steps that need a state.
        if self.controls.is_none() {
            let missing = missing_states(&registry, &states);
            if self.requires_states && !missing.is_empty() {
                return Err(Error::config(missing.join("; ")));
            }
            missing.iter().for_each(|problem| tracing::error!("{problem}. A run that reaches the step will stall"));
        }
        for declaration in &self.declarations {
            store.declare(declaration, &encoding).await?;
        }
        if !registry.names.is_empty() {
            let build = build_id(self.build, &registry).await?;
            let environment = Environment {
                states,
                encoding,
                history_limit: self.history_limit,
                store: store.clone(),
                hooks: self.hooks,
                controls: self.controls,
                role_setters: Default::default(),
            };
            let settings = Settings {
                build,
                queues: self.queues,
                retention: self.retention,
                concurrency: concurrency as u32,
                residents: self.waiting_in_memory as u32,
                lease,
                poll_interval,
                shutdown_timeout,
            };
            let worker = Worker::launch(store.clone(), wakeups, registry, environment, settings).await?;
            engine.worker = Some(Arc::new(WorkerGuard(worker)));
            requirements::log_findings(&store).await;
        }
        Ok(engine)
    }
}

#[cfg(feature = "testing")]
impl Builder {
    pub(crate) fn has_workflows(&self) -> bool {
        !self.registry.as_ref().is_ok_and(|registry| registry.names.is_empty())
    }

    pub(crate) fn store(&self) -> Result<Store, Error> {
        Ok(Store::new(self.pool.clone(), Schema::new(&self.schema)?, self.stall_after))
    }

    /// Returns what a dry replay needs: the workflows, their environment and the build's name. It makes no database
    /// call.
    pub(crate) async fn into_replay(self) -> Result<(Registry, Environment, Arc<str>), Error> {
        let (store, (states, hooks, controls, role_setters)) = (Arc::new(self.store()?), Default::default());
        let environment = Environment {
            states,
            encoding: self.encoding()?,
            history_limit: self.history_limit,
            store,
            hooks,
            controls,
            role_setters,
        };
        let registry = self.registry?;
        let build = build_id(self.build, &registry).await?;
        Ok((registry, environment, build))
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("schema", &self.schema).finish_non_exhaustive()
    }
}

fn check_range<T: PartialOrd + fmt::Debug>(setting: &str, value: T, range: RangeInclusive<T>) -> Result<(), Error> {
    if range.contains(&value) {
        return Ok(());
    }
    let (least, most) = range.into_inner();
    Err(Error::config(format!("`{setting}` is {value:?}, and must be from {least:?} to {most:?}")))
}
