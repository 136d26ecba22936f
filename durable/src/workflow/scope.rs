//! The parts of a workflow that can use only some of its outcomes.
//!
//! A checkpoint records the latest outcome that its call can have used. Retries and forks work out from that what depends on
//! what (`sql/routines/dependencies.sql`).

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use super::Ctx;

/// A fan-out's item, or a compensation. It has what came before the fan-out or the registration, and its own outcomes.
pub(super) struct Scope {
    seen: AtomicI64,
    outer: Option<Arc<Scope>>,
}

impl Scope {
    pub fn new(seen: i64, outer: Option<Arc<Self>>) -> Arc<Self> {
        Arc::new(Self { seen: seen.into(), outer })
    }

    pub fn seen(&self) -> i64 {
        self.seen.load(Relaxed)
    }

    pub fn note_outcome(&self, number: i64) {
        for scope in std::iter::successors(Some(self), |scope| scope.outer.as_deref()) {
            scope.seen.fetch_max(number, Relaxed);
        }
    }
}

impl Ctx<'_> {
    /// The highest number among the outcomes that the code on this context can have used so far.
    pub(super) fn seen(&self) -> i64 {
        self.scope.as_ref().map_or_else(|| self.run.replay.seen(), |scope| scope.seen())
    }
}
