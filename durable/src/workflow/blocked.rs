//! The time that a step spends waiting for the engine to write its progress or its heartbeats. During an outage that may be long, and must
//! not reach the workflow as the step's timeout.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

/// A write that takes no longer than this is ordinary, and counts as the step's own time.
const ORDINARY: Duration = Duration::from_millis(250);

#[derive(Clone, Copy, Default)]
pub(crate) struct Blocked {
    /// How many writes are under way.
    pub writes: usize,
    /// How long the slow ones that have ended took in all.
    pub total: Duration,
    /// How many heartbeats have been written.
    pub heartbeats: u64,
}

/// Counts a write as under way until this is dropped.
pub(super) struct Writing<'a> {
    blocked: &'a watch::Sender<Blocked>,
    since: Instant,
    is_heartbeat: bool,
}

impl<'a> Writing<'a> {
    pub fn begin(blocked: &'a watch::Sender<Blocked>, is_heartbeat: bool) -> Self {
        blocked.send_modify(|blocked| blocked.writes += 1);
        Self { blocked, since: Instant::now(), is_heartbeat }
    }
}

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        self.blocked.send_modify(|blocked| {
            blocked.writes -= 1;
            blocked.total += Some(self.since.elapsed()).filter(|took| *took > ORDINARY).unwrap_or_default();
            blocked.heartbeats += u64::from(self.is_heartbeat);
        });
    }
}
