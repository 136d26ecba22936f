//! The share of the application's pool that tx steps may hold.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::store::Connections;
use crate::workflow::{Pooled, TxConnection};

/// How long consecutive tx steps of one run may reuse a connection, counted from when it left the pool. Reuse saves the
/// two pings that sqlx sends on release and acquire. A connection is never passed straight to another run, because the
/// pool's hooks must run in between.
const LONGEST_REUSE: Duration = Duration::from_millis(250);

/// A connection that is kept for the run's next tx step, with its permit from [`TxPermits::open`].
pub(super) type Reusable = (Pooled, OwnedSemaphorePermit);

#[derive(Clone)]
pub(super) struct TxPermits {
    connections: Arc<Connections>,
    /// One permit for each transaction under way. The supervisor holds it, so it is freed even if the workflow stops
    /// polling the step.
    open: Arc<Semaphore>,
    /// One permit for each connection from the pool. It stays with the connection, so a step that is no longer polled
    /// can hold it after its transaction has been ended.
    pooled: Arc<Semaphore>,
}

impl TxPermits {
    /// Leaves a quarter of the pool to other users, and at least one connection if the pool has two. If tx steps held
    /// the whole pool and their bodies also queried it, they would all time out.
    pub fn new(connections: Arc<Connections>) -> Self {
        let size = connections.application.options().get_max_connections() as usize;
        let share = (size - size.div_ceil(4)).max(1);
        Self { connections, open: Arc::new(Semaphore::new(share)), pooled: Arc::new(Semaphore::new(share)) }
    }

    pub async fn take(&self, reusable: Option<Reusable>) -> sqlx::Result<(TxConnection, OwnedSemaphorePermit)> {
        if let Some((pooled, open)) = reusable.filter(|(pooled, _)| pooled.since.elapsed() < LONGEST_REUSE) {
            return Ok((TxConnection::Pooled(pooled), open));
        }
        let open = self.open.clone().acquire_owned().await.map_err(|_| sqlx::Error::PoolClosed)?;
        let tx_connection = match self.pooled.clone().try_acquire_owned() {
            Ok(_permit) => {
                let connection = Box::pin(self.connections.application.acquire()).await?;
                TxConnection::Pooled(Pooled { connection, since: Instant::now(), _permit })
            }
            // A step that is no longer polled holds a pooled connection whose backend has been ended. A connection from
            // outside the pool takes that backend's place.
            Err(_) => TxConnection::Own(Box::pin(self.connections.open()).await?),
        };
        Ok((tx_connection, open))
    }
}
