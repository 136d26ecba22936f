//! Telling the application's hooks of the runs that fail or stall.

use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::Worker;
use crate::store::Upkeep;
use crate::{Failure, Incident, IncidentCause};

const LONGEST_HOOK: Duration = Duration::from_secs(60);
const NOTICE_INTERVAL: Duration = Duration::from_millis(500);

impl Worker {
    /// Logs that this worker has ended a run as failed, and tells the hooks in a task of their own.
    pub(super) fn report_failure(self: &Arc<Self>, id: String, workflow: &str, failure: &str) {
        let Ok(failure) = Failure::from_json(failure) else { return };
        tracing::error!(?id, workflow, failure = ?format!("{failure:#}"), "the run has failed");
        if !self.environment.hooks.is_empty() {
            let incident = Incident { id, workflow: workflow.to_owned(), cause: IncidentCause::Failed(failure) };
            let worker = self.clone();
            self.reports.spawn(async move { worker.tell_hooks(incident).await });
        }
    }

    /// Takes the notices that `sql/routines/stall_notices.sql` describes, if there are hooks to tell. Never returns.
    pub(super) async fn report_stalls(&self) {
        if self.environment.hooks.is_empty() {
            return pending().await;
        }
        let mut upkeep = Upkeep::new(&self.store, "look for runs that have stalled");
        while !self.draining.is_cancelled() {
            let told = self.reports.track_future(async {
                let notices = upkeep.attempt(self.store.take_stall_notices(&self.registry.names)).await?;
                let (is_empty, notices) = (notices.is_empty(), notices.into_iter());
                let incidents = notices.filter_map(|(id, workflow, reason)| {
                    Some(Incident { id, workflow, cause: IncidentCause::Stalled(reason?) })
                });
                join_all(incidents.map(|incident| self.tell_hooks(incident))).await;
                Some(is_empty)
            });
            if told.await != Some(false) {
                sleep(self.settings.idle_interval(NOTICE_INTERVAL)).await;
            }
        }
        pending().await
    }

    async fn tell_hooks(&self, incident: Incident) {
        for hook in &self.environment.hooks {
            let heard = AssertUnwindSafe(async { hook.on_incident(&incident).await }).catch_unwind();
            if !matches!(timeout(LONGEST_HOOK, heard).await, Ok(Ok(()))) {
                tracing::warn!(id = ?incident.id, "a hook panicked or ran out of time while it heard of an incident");
            }
        }
    }
}
