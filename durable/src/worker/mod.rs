//! Running workflows: holding a lease, claiming runs, and making a pass over each. Every worker also shares in the
//! upkeep: takeovers, wakes, schedules and retention.
//!
//! This layer may use `workflow` and the layers below it. It knows nothing of the engine that launched it.

mod batch;
mod claim;
mod crash_loop;
mod incidents;
mod lease;
mod long_attempts;
mod missing_states;
mod pass;
mod registry;
mod retention;
mod runtime_nudge;
mod schedules;
mod slot_deadlocks;
mod supervise;
mod takeover;
mod tx_permits;
mod wake;
mod wakeups;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock, Semaphore, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use claim::{Completion, Reservation};
use lease::Lease;
pub(crate) use missing_states::missing_states;
#[cfg(feature = "testing")]
pub(crate) use pass::dry_replay::dry_replay;
#[cfg(feature = "testing")]
pub(crate) use registry::Registered;
pub(crate) use registry::Registry;
pub use registry::{INLINE_STEPS, STEP_NAMES, StepFunction, StepSite};
pub(crate) use retention::purge;
use runtime_nudge::RuntimeNudge;
pub(crate) use wakeups::{Wakeup, Wakeups};

use crate::store::Store;
use crate::workflow::Environment;
use crate::{Health, Retention};

pub(crate) struct Settings {
    pub build: Arc<str>,
    /// The queues to claim from, or `None` for all.
    pub queues: Option<Vec<String>>,
    pub retention: Option<Retention>,
    pub concurrency: u32,
    /// How many waiting runs may stay in memory without a slot.
    pub residents: u32,
    pub lease: Duration,
    pub poll_interval: Duration,
    pub shutdown_timeout: Duration,
}

impl Settings {
    /// How long an idle worker waits between two rounds of a job that it would otherwise do this often. No job polls more
    /// often than `poll_interval`, so that a long one keeps the worker quiet.
    fn idle_interval(&self, usual: Duration) -> Duration {
        usual.max(self.poll_interval)
    }
}

/// The errors of the latest heartbeat and the latest claim, if they failed.
#[derive(Default)]
struct Faults {
    heartbeat: Option<String>,
    claim: Option<String>,
}

/// The part of an engine that claims runs and makes passes over them.
pub(crate) struct Worker {
    store: Arc<Store>,
    /// The runtime on which passes are spawned, even for a run that is started from another runtime.
    runtime: tokio::runtime::Handle,
    wakeups: Arc<Wakeups>,
    registry: Registry,
    environment: Arc<Environment>,
    settings: Settings,
    lease: watch::Sender<Arc<Lease>>,
    /// One permit for each run that may be running. It is taken before the run is claimed.
    slots: Arc<Semaphore>,
    /// One permit for each run that may wait in memory. A pass that only waits exchanges its slot for one of these.
    residents: Arc<Semaphore>,
    /// One permit for each run that may commit its result without a slot. There are as many as slots, because a crash repeats the last
    /// step of each such run.
    finishing: Arc<Semaphore>,
    tx_permits: tx_permits::TxPermits,
    batcher: Arc<batch::Batcher>,
    monitor_permits: crash_loop::MonitorPermits,
    faults: Mutex<Faults>,
    /// The passes under way, by fencing token.
    held: Mutex<HashMap<i64, Arc<wake::PassWaker>>>,
    /// Read-locked from before a claim is sent until its tokens are in `held`. The audit takes the write lock to wait
    /// for the claims under way.
    claiming: Arc<RwLock<()>>,
    /// Write-locked while the claim loop has slots reserved for a claim. Others take the read lock to wait for that
    /// claim.
    polling: RwLock<()>,
    /// Notified when a claim's reply is lost, so that the audit looks for the runs that it may have claimed.
    audit: Notify,
    /// The calls of hooks that a shutdown waits for, as it does for passes.
    reports: TaskTracker,
    /// Fires when a shutdown begins. Passes then begin nothing more, and release their runs.
    draining: CancellationToken,
    stopped: CancellationToken,
}

impl Worker {
    pub async fn launch(
        store: Arc<Store>,
        wakeups: Arc<Wakeups>,
        registry: Registry,
        environment: Environment,
        settings: Settings,
    ) -> sqlx::Result<Arc<Self>> {
        crate::telemetry::meters::describe();
        let lease = store.retry_briefly(|| Lease::take(&store, &registry, &settings)).await?;
        let worker = Arc::new(Self {
            runtime: tokio::runtime::Handle::current(),
            lease: watch::Sender::new(lease),
            slots: Arc::new(Semaphore::new(settings.concurrency as usize)),
            residents: Arc::new(Semaphore::new(settings.residents as usize)),
            finishing: Arc::new(Semaphore::new(settings.concurrency as usize)),
            tx_permits: tx_permits::TxPermits::new(store.connections.clone()),
            batcher: Arc::default(),
            environment: Arc::new(environment),
            monitor_permits: crash_loop::MonitorPermits::default(),
            faults: Mutex::default(),
            held: Mutex::default(),
            claiming: Arc::default(),
            polling: RwLock::default(),
            audit: Notify::new(),
            reports: TaskTracker::new(),
            draining: CancellationToken::new(),
            stopped: CancellationToken::new(),
            store,
            wakeups,
            registry,
            settings,
        });
        // Hand off stalled runs to this build before returning, so that a caller does not see a stall that this build
        // is about to try. An error is ignored, because the takeover loop soon does the same.
        let _ = worker.store.update_hand_offs().await;
        tokio::spawn(worker.clone().run());
        Ok(worker)
    }

    fn lease(&self) -> Arc<Lease> {
        self.lease.borrow().clone()
    }

    /// Runs all the worker's loops until it has drained or the pool is closed, and then gives up the lease.
    async fn run(self: Arc<Self>) {
        let _stopped = self.stopped.clone().drop_guard();
        // Heartbeats have a task of their own. A step that blocks its thread can hold up a task that it has just woken, and
        // nothing that a step does wakes this one.
        let _nudge =
            RuntimeNudge::start(self.runtime.clone(), (self.settings.lease / 8).min(Duration::from_millis(250)));
        let (mut heartbeats, worker) = (JoinSet::new(), self.clone());
        heartbeats.spawn(async move { worker.send_heartbeats().await });
        let drained = async {
            self.claim_until_draining().await;
            let _ = tokio::time::timeout(self.settings.shutdown_timeout, self.wait_for_passes()).await;
        };
        tokio::select! {
            () = drained => {}
            _ = heartbeats.join_next() => {}
            () = self.take_over() => {}
            () = self.audit_claims() => {}
            () = self.relay_wakes() => {}
            () = self.wakeups.listen(self.settings.lease.max(Duration::from_secs(1))) => {}
            () = self.run_schedules() => {}
            () = self.report_stalls() => {}
            () = self.report_long_attempts() => {}
            () = self.end_slot_deadlocks() => {}
            () = self.enforce_retention() => {}
            () = self.store.connections.application.close_event() => {
                tracing::warn!("the pool was closed before `shutdown`; this worker's runs wait out its lease");
            }
        }
        heartbeats.shutdown().await;
        self.slots.close();
        self.draining.cancel();
        let lease = self.lease();
        lease.lost.cancel();
        match tokio::time::timeout(Duration::from_secs(5), self.release_lease(&lease)).await {
            Ok(Ok(()) | Err(sqlx::Error::PoolClosed)) => {}
            Ok(Err(error)) => tracing::warn!(%error, "could not give up the lease; it will lapse"),
            Err(_) => tracing::warn!("could not give up the lease in time; it will lapse"),
        }
        self.store.close_idle().await;
    }

    /// Purges expired runs, if a retention is set. Never returns.
    async fn enforce_retention(&self) {
        match &self.settings.retention {
            Some(retention) => retention::enforce(&self.store, retention, &self.settings).await,
            None => std::future::pending().await,
        }
    }

    /// The queues that this worker serves, or `None` for all.
    pub fn queues(&self) -> Option<&[String]> {
        self.settings.queues.as_deref()
    }

    /// Waits until the passes have ended, by taking for good every permit that one can hold, and then for the hooks.
    async fn wait_for_passes(&self) {
        let Settings { concurrency, residents, .. } = self.settings;
        for (permits, all) in [(&self.slots, concurrency), (&self.residents, residents), (&self.finishing, concurrency)]
        {
            permits.acquire_many(all).await.into_iter().for_each(|all| all.forget());
        }
        self.reports.close();
        self.reports.wait().await;
    }

    pub fn health(&self) -> Health {
        let faults = self.faults.lock();
        let in_doubt = || (!self.lease().is_good()).then(|| "the lease has not been renewed in time".to_owned());
        match faults
            .heartbeat
            .clone()
            .or_else(|| faults.claim.clone())
            .or_else(in_doubt)
            .or_else(|| self.store.failing_upkeep())
        {
            _ if self.draining.is_cancelled() => Health::ShutDown,
            Some(cause) => Health::Unavailable { cause },
            None => Health::Good,
        }
    }

    #[cfg(feature = "testing")]
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// Simulates a crash: drops every pass at once, and goes on under a new lease.
    #[cfg(feature = "testing")]
    pub fn crash(&self) {
        self.lease().lost.cancel();
    }

    /// Begins a graceful shutdown.
    pub fn drain(&self) {
        self.draining.cancel();
    }

    pub async fn stopped(&self) {
        self.stopped.cancelled().await;
    }
}
