//! Each workflow as a whole: how its runs stand, and pausing all of them.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Admin, Count, FleetAction, Operator};
use crate::model::id;
use crate::store::FleetChange;
use crate::worker::Wakeup;
use crate::{Error, Status};

/// A workflow that a live worker knows, that is paused, or that has unfinished runs.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct WorkflowInfo {
    /// Its name.
    pub name: String,
    /// Whether it is [paused](Admin::pause_workflow).
    pub paused: bool,
    /// How many live workers know it.
    pub workers: u64,
    /// How many of its runs are queued.
    pub queued: u64,
    /// How many are running.
    pub running: u64,
    /// How many are waiting.
    pub waiting: u64,
    /// How many are stalled.
    pub stalled: u64,
    /// How many of all those no live worker serves.
    pub unserved: u64,
    /// For how many seconds the first run in line has been due, or zero.
    pub oldest_due_seconds: f64,
    /// Who last paused or unpaused it.
    pub last_action: Option<FleetAction>,
}

impl Admin {
    /// The workflows, by name.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn workflows(&self) -> Result<Vec<WorkflowInfo>, Error> {
        let counts = self.count_unfinished().await?;
        let workflows = self.sum_up(&counts, &self.unserved(&counts).await?).await?;
        let mut actions = self.last_actions("workflow", workflows.iter().map(|it| &it.name)).await?;
        Ok(workflows.into_iter().map(|it| WorkflowInfo { last_action: actions.remove(&it.name), ..it }).collect())
    }

    /// Stops every run of the workflow with this name before its next step, as [`Action::pause`](super::Action::pause) does for one. That
    /// includes the runs that are started later. The pause lasts through deploys.
    ///
    /// # Errors
    ///
    /// If the name is not valid, or the database fails.
    pub async fn pause_workflow(&self, name: &str, by: &Operator) -> Result<(), Error> {
        self.change_workflow(name, "pause", by).await
    }

    /// Ends a workflow's pause. Runs that were paused one by one stay paused.
    ///
    /// # Errors
    ///
    /// As for [`pause_workflow`](Self::pause_workflow).
    pub async fn unpause_workflow(&self, name: &str, by: &Operator) -> Result<(), Error> {
        self.change_workflow(name, "unpause", by).await
    }

    async fn change_workflow(&self, name: &str, action: &'static str, by: &Operator) -> Result<(), Error> {
        id::check_name("workflow name", name).and(by.check())?;
        self.store()?.change_fleet(&FleetChange::new("workflow", name, action, by)).await?;
        self.engine.wakeups().broadcast(Wakeup::ALL);
        Ok(())
    }

    /// The workflows with these counts of their runs, and without their last actions.
    pub(super) async fn sum_up(&self, counts: &[Count], unserved: &[Count]) -> Result<Vec<WorkflowInfo>, Error> {
        fn entry<'w>(all: &'w mut BTreeMap<String, WorkflowInfo>, name: &str) -> &'w mut WorkflowInfo {
            all.entry(name.to_owned())
                .or_insert_with(|| WorkflowInfo { name: name.to_owned(), ..WorkflowInfo::default() })
        }
        let (store, mut all) = (self.store()?, BTreeMap::new());
        for worker in store.list_workers().await?.iter().filter(|worker| worker.is_live) {
            worker.workflows.iter().for_each(|name| entry(&mut all, name).workers += 1);
        }
        store.paused_workflows().await?.iter().for_each(|name| entry(&mut all, name).paused = true);
        unserved.iter().for_each(|count| entry(&mut all, &count.workflow).unserved += count.runs);
        for count in counts {
            let workflow = entry(&mut all, &count.workflow);
            *match count.status {
                Status::Queued => &mut workflow.queued,
                Status::Running => &mut workflow.running,
                Status::Stalled => &mut workflow.stalled,
                _ => &mut workflow.waiting,
            } += count.runs;
        }
        let oldest = store.oldest_due(&all.keys().map(String::as_str).collect::<Vec<_>>()).await?;
        oldest.into_iter().for_each(|(name, seconds)| entry(&mut all, &name).oldest_due_seconds = seconds);
        Ok(all.into_values().collect())
    }
}
