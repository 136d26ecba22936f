//! The lease under which a worker holds all its runs.
//!
//! Fencing, not the lease, is what keeps a superseded worker from committing. The lease decides when others
//! may take over, and keeps this worker from beginning an effect once they might have.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{Registry, Settings, Worker};
use crate::store::{Backoff, Store};

pub(super) struct Lease {
    /// The worker's id under this lease, which is also the backend tag of the transactions that write for it.
    pub id: i64,
    tags: AtomicI64,
    validity: watch::Sender<Validity>,
    /// Fires when the lease is gone, and with it every run that it covered.
    pub lost: CancellationToken,
}

#[derive(Clone, Copy)]
struct Validity {
    /// When the lease expires. It is counted from when the last heartbeat was sent, so it is never later than the
    /// expiry in the database.
    good_until: Instant,
    /// When the lease was last renewed after it had lapsed.
    recovered_at: Option<Instant>,
}

/// A random backend tag. It is positive, and too large to collide with an advisory lock that a person numbered.
fn random_tag() -> i64 {
    // `fastrand` is avoided because an application may give it the same seed in every process.
    let (_, random) = uuid::Uuid::new_v4().as_u64_pair();
    (random >> 1).cast_signed()
}

impl Lease {
    /// A backend tag for one transaction. Tags count up from the lease's random id, so those of two leases practically
    /// never collide.
    pub fn next_tag(&self) -> i64 {
        self.id.wrapping_add(self.tags.fetch_add(1, Relaxed))
    }

    pub async fn take(store: &Store, registry: &Registry, settings: &Settings) -> sqlx::Result<Arc<Self>> {
        let (id, sent) = (random_tag(), Instant::now());
        store
            .register_worker(
                id,
                &settings.build,
                [&registry.names, &registry.step_names()],
                settings.queues.as_deref(),
                settings.concurrency,
                settings.lease,
            )
            .await?;
        let validity = watch::Sender::new(Validity { good_until: sent + settings.lease, recovered_at: None });
        Ok(Arc::new(Self { id, tags: AtomicI64::new(1), validity, lost: CancellationToken::new() }))
    }

    pub fn is_good(&self) -> bool {
        Instant::now() < self.validity.borrow().good_until && !self.lost.is_cancelled()
    }

    /// Waits until the lease is good, which may take a heartbeat. Never returns once the lease is lost.
    pub async fn confirmed(&self) {
        if !self.is_good() {
            let mut renewals = self.validity.subscribe();
            while !self.is_good() {
                let _ = renewals.changed().await;
            }
        }
    }

    /// Whether this worker may revoke the lapsed leases of others. After a database outage every lease has lapsed, so a
    /// worker that has just recovered gives the others `grace` to renew theirs.
    pub fn may_revoke_others(&self, grace: Duration) -> bool {
        self.is_good() && self.validity.borrow().recovered_at.is_none_or(|at| at.elapsed() >= grace)
    }

    fn extend(&self, good_until: Instant) {
        self.validity.send_modify(|validity| {
            let now = Instant::now();
            if now >= validity.good_until {
                validity.recovered_at = Some(now);
            }
            validity.good_until = good_until;
        });
    }
}

impl Worker {
    async fn replace_lease(&self) {
        let take = || Lease::take(&self.store, &self.registry, &self.settings);
        self.lease.send_replace(self.store.retry_forever("take a lease", take).await);
        self.wakeups.due.notify_one();
    }

    /// Renews the lease four times in each term, and takes a new one if it is lost. Never returns.
    pub(super) async fn send_heartbeats(&self) {
        let term = self.settings.lease;
        let mut backoff = Backoff::up_to((term / 4).min(Duration::from_secs(1)));
        loop {
            let (lease, sent) = (self.lease(), Instant::now());
            let renewed = self.store.renew(lease.id, term, (term / 3).max(Duration::from_secs(1))).await;
            self.faults.lock().heartbeat = renewed.as_ref().err().map(ToString::to_string);
            match renewed {
                Ok(true) => {
                    lease.extend(sent + term);
                    backoff.reset();
                    if timeout_at(sent + term / 4, lease.lost.cancelled()).await.is_ok() {
                        self.store.retry_forever("give up a lease", || self.release_lease(&lease)).await;
                        self.replace_lease().await;
                    }
                }
                Ok(false) => {
                    tracing::warn!("this worker's lease lapsed and its runs were taken over; taking a new lease");
                    crate::telemetry::meters::lease_lost();
                    lease.lost.cancel();
                    self.replace_lease().await;
                }
                Err(error) => {
                    self.store.report("renew the lease", &error);
                    backoff.wait().await;
                }
            }
        }
    }
}
