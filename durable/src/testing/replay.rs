//! Checking this build against histories that other builds wrote.

use std::fmt;
use std::sync::Arc;

use super::ReplayReport;
use crate::model::Fence;
use crate::worker::{Registered, Registry, dry_replay};
use crate::workflow::Environment;
use crate::{Builder, Error, History};

/// Replays runs against this program's workflows, as a deploy would, and says what the deploy would do to each: whether it
/// would stall, which steps would run late, and which recorded ones would be left behind.
///
/// No step runs and nothing is written, so a role that can only read will do. For the same reason it cannot find a
/// `#[state]` that is missing.
///
/// ```no_run
/// # use durable::{Ctx, Engine, Failure, workflow};
/// # #[workflow] async fn checkout(cx: &mut Ctx<'_>) -> Result<(), Failure> { Ok(()) }
/// # async fn before_deploy(production: sqlx::PgPool) -> Result<(), durable::Error> {
/// let check = durable::testing::ReplayCheck::new(Engine::builder(production).register::<checkout>()).await?;
/// let report = check.database().await?;
/// assert!(report.is_safe(), "{report}");
/// # Ok(()) }
/// ```
pub struct ReplayCheck {
    registry: Registry,
    environment: Arc<Environment>,
    build: Arc<str>,
    ignored: Vec<String>,
}

impl ReplayCheck {
    /// A check of the workflows that are registered with this builder. Nothing is launched or migrated, and the pool
    /// is used only by [`database`](Self::database), so for saved histories it may be a lazy one to nowhere.
    ///
    /// # Errors
    ///
    /// If two workflows have one name, or the executable cannot be read.
    pub async fn new(builder: Builder) -> Result<Self, Error> {
        let (registry, environment, build) = builder.into_replay().await?;
        Ok(Self { registry, environment: Arc::new(environment), build, ignored: Vec::new() })
    }

    /// Leaves out the runs of these workflows, which another program serves. Otherwise the runs of a workflow that is not
    /// registered make a deploy [unsafe](ReplayReport::is_safe), because it may have been removed or renamed.
    #[must_use]
    pub fn ignoring(mut self, workflows: impl IntoIterator<Item: Into<String>>) -> Self {
        self.ignored.extend(workflows.into_iter().map(Into::into));
        self
    }

    /// Checks every unfinished run in the builder's database, one at a time.
    ///
    /// # Errors
    ///
    /// If the database fails, or has no schema that this release can read. It need not have been migrated yet.
    pub async fn database(&self) -> Result<ReplayReport, Error> {
        let (store, mut report, mut last) = (&self.environment.store, ReplayReport::default(), String::new());
        store.check_tables().await?;
        loop {
            let page = store.retry_briefly(|| store.run_summaries(&last, true)).await?;
            if page.is_empty() {
                store.close_idle().await;
                return Ok(report);
            }
            for (id, _, workflow, _) in page {
                if self.registered(&workflow, &mut report).is_some()
                    && let Some(history) = History::read(store, &id).await?
                {
                    self.check(&history, &mut report);
                }
                last = id;
            }
        }
    }

    /// Checks histories that were [`export`](crate::Handle::export)ed, of finished runs too.
    pub fn histories<'h>(&self, histories: impl IntoIterator<Item = &'h History>) -> ReplayReport {
        let mut report = ReplayReport::default();
        histories.into_iter().for_each(|history| self.check(history, &mut report));
        report
    }

    /// The workflow of a run that is to be checked. If there is none, this counts the run as unknown.
    fn registered(&self, name: &str, report: &mut ReplayReport) -> Option<&Registered> {
        if self.ignored.iter().any(|ignored| ignored == name) {
            return None;
        }
        let workflow = self.registry.get(name);
        if workflow.is_none() {
            *report.unknown.entry(name.to_owned()).or_default() += 1;
        }
        workflow
    }

    fn check(&self, history: &History, report: &mut ReplayReport) {
        let History { id, run_id, workflow: name, scheduled_for, .. } = history;
        let Some(workflow) = self.registered(name, report) else { return };
        let fence = Arc::new(Fence { id: id.clone(), run_id: *run_id, token: 0, worker: 0, build: self.build.clone() });
        let replay = || dry_replay(workflow, &self.environment, fence, history.to_loaded(), *scheduled_for);
        report.add(id, name, self.environment.encoding.keys.apply(replay));
    }
}

impl fmt::Debug for ReplayCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReplayCheck").field("workflows", &self.registry.names).finish_non_exhaustive()
    }
}
