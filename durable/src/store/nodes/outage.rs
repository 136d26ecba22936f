//! What the engine's connections to the coordinator know of the nodes that are down, and tell of those that may be.

use std::io::ErrorKind::TimedOut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::store::fault::is_node_failure;

#[derive(Default)]
pub(in crate::store) struct Outage {
    settings: Mutex<Option<Arc<str>>>,
    began_at: Mutex<Option<Instant>>,
    is_suspected: AtomicBool,
    /// Asks for the next round of checks at once.
    pub(super) alarm: Notify,
    /// Ends the pause of an engine that has been idle.
    pub(super) in_use: Notify,
}

impl Outage {
    /// While any node is down, the statements with which a transaction on the coordinator must begin. The routines then leave that
    /// node's shards out, and a statement for one of its runs soon fails.
    pub fn settings(&self) -> Option<Arc<str>> {
        self.settings.lock().clone()
    }

    /// Since when some node has been down, if one is.
    pub(super) fn began_at(&self) -> Option<Instant> {
        *self.began_at.lock()
    }

    pub(super) fn set_down(&self, shards: impl Iterator<Item = i64>) {
        let shards = shards.map(|shard| shard.to_string()).collect::<Vec<_>>().join(",");
        let settings = format!(
            "SET LOCAL durable_citus.down_shards = '{{{shards}}}'; SET LOCAL citus.node_connection_timeout = 500"
        );
        let mut began_at = self.began_at.lock();
        *began_at = (!shards.is_empty()).then(|| began_at.unwrap_or_else(Instant::now));
        *self.settings.lock() = (!shards.is_empty()).then(|| settings.into());
    }

    /// Has every node checked if this error of a statement on the coordinator may mean that one is down.
    pub fn note(&self, error: &sqlx::Error) {
        if is_node_failure(error) || matches!(error, sqlx::Error::Io(error) if error.kind() == TimedOut) {
            self.is_suspected.store(true, SeqCst);
            // During an outage such errors are frequent, and the next round comes within a second.
            if self.settings().is_none() {
                self.sound_alarm();
            }
        }
    }

    pub(super) fn sound_alarm(&self) {
        self.alarm.notify_one();
        self.in_use.notify_one();
    }

    pub(super) fn take_suspicion(&self) -> bool {
        self.is_suspected.swap(false, SeqCst)
    }
}
