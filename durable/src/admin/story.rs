//! All that is known of one run.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::steps::Attempts;
use super::{
    ActionRecord, Admin, FailureInfo, Filter, Message, Obstacle, Payload, Run, StepKind, StepRecord, Timestamp,
};
use crate::model::id;
use crate::store::admin::StepRow;
use crate::{Error, History, WorkflowId};

const STEPS_PER_PAGE: usize = 500;
const MOST_CHILDREN: usize = 100;

/// What a run has done, and why it is not doing more. It holds no payload: [`Admin::payload`] gives those.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Story {
    /// The run itself.
    #[serde(flatten)]
    pub run: Run,
    /// The database's time when this was read.
    pub read_at: Timestamp,
    /// When it last began, recorded something or ended.
    pub progressed_at: Option<Timestamp>,
    /// How it failed, or was cancelled.
    pub error: Option<FailureInfo>,
    /// Why it is not running. Empty if it is, or if it has completed or been cancelled.
    pub obstacles: Vec<Obstacle>,
    /// Its last 500 records in their order, and then the steps that have failed or looked, and have no outcome yet. A step in its
    /// first attempt is not among them, since nothing is written before a step runs.
    pub steps: Vec<StepRecord>,
    /// If there are earlier records, what to pass to [`Admin::steps_before`].
    pub earlier: Option<u64>,
    /// The last 100 signals and cancellations that were sent to it.
    pub messages: Vec<Message>,
    /// Its first 100 children by id. To list all, filter by the prefix of its `run_id`.
    pub children: Vec<Run>,
    /// The last 100 things that operators did to it, or to a deleted run with its id.
    pub actions: Vec<ActionRecord>,
}

/// Some earlier records of a long history, from [`Admin::steps_before`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepPage {
    /// In their order.
    pub steps: Vec<StepRecord>,
    /// As [`Story::earlier`].
    pub earlier: Option<u64>,
}

impl Admin {
    /// One run's story.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if there is no such run. [`actions`](Self::actions) says whether someone deleted it.
    pub async fn story(&self, id: impl Into<WorkflowId>) -> Result<Story, Error> {
        let id = &*id.into().0;
        id::check("workflow id", id)?;
        let store = self.store()?;
        let found = store.find_run(id).await?.ok_or_else(|| Error::NotFound { id: id.to_owned() })?;
        let run = &found.run;
        let StepPage { steps, earlier } = self.page_of_steps(run, None).await?;
        let error = store.error_of(run).await?;
        let failures = steps.iter().flat_map(|step| &step.failed_attempts).map(|attempt| attempt.failed_at);
        let records = steps.iter().filter_map(|step| step.recorded_at);
        let looks = steps.iter().filter_map(|step| Some(step.polling.as_ref()?.last_look_at));
        let progressed_at = records.chain(failures).chain(looks).chain(run.started_at).chain(run.finished_at).max();
        let children = Filter::new().id_prefix(format!("{}/", run.run_id));
        let mut story = Story {
            run: run.clone(),
            read_at: found.read_at,
            progressed_at,
            error,
            obstacles: Vec::new(),
            steps,
            earlier,
            messages: store.messages_to(id).await?,
            children: store.list_runs(&children, MOST_CHILDREN, None).await?,
            actions: store.actions_on(id).await?,
        };
        story.obstacles = self.obstacles(&story, &found).await?;
        Ok(story)
    }

    /// The 500 records before this number.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if there is no such run.
    pub async fn steps_before(&self, id: impl Into<WorkflowId>, number: u64) -> Result<StepPage, Error> {
        let id = &*id.into().0;
        self.page_of_steps(&self.run(id).await?, Some(number)).await
    }

    async fn page_of_steps(&self, run: &Run, before: Option<u64>) -> Result<StepPage, Error> {
        let store = self.store()?;
        // The steps without a checkpoint are read first. A step that gets its checkpoint between the two reads then
        // appears in both, where the other order would miss it.
        let open = if before.is_none() { store.open_steps_of(run).await? } else { Vec::new() };
        let mut rows = store.steps_of(run, before, STEPS_PER_PAGE + 1).await?;
        let has_earlier = rows.len() > STEPS_PER_PAGE;
        rows.truncate(STEPS_PER_PAGE);
        rows.reverse();
        let earlier = rows.first().filter(|_| has_earlier).map(|row| row.number.unwrap_or(u64::MAX >> 11));

        let keys: Vec<&str> = rows.iter().map(|row| &row.key).chain(&open).map(String::as_str).collect();
        let mut attempts = BTreeMap::<String, Attempts>::new();
        for row in store.attempts_of(run, &keys).await? {
            attempts.entry(row.key).or_default().failed.push(row.attempt);
        }
        for row in store.looks_of(run, &keys).await? {
            attempts.entry(row.key).or_default().polling = Some(row.polling);
        }
        for row in store.heartbeats_of(run, &keys).await? {
            attempts.entry(row.key).or_default().last_heartbeat_at = Some(row.sent_at);
        }
        // A wait is taken to have begun when the last outcome that the workflow had seen before it was recorded, or
        // with the run if there was none.
        let given_at: HashMap<_, _> = rows.iter().filter_map(|row| row.number.zip(row.recorded_at)).collect();
        let mut steps = Vec::new();
        for mut row in rows {
            if matches!(StepRecord::parse_key(&row.key).0, StepKind::Sleep | StepKind::Receive | StepKind::AwaitChild) {
                let began =
                    row.seen.and_then(|seen| if seen == 0 { run.started_at } else { given_at.get(&seen).copied() });
                row.started_at = began.min(row.started_at).or(row.started_at);
            }
            let attempts = attempts.remove(&row.key).unwrap_or_default();
            steps.push(StepRecord::new(row, attempts));
        }
        steps.extend(
            attempts
                .into_iter()
                .map(|(key, attempts)| StepRecord::new(StepRow { key, ..StepRow::default() }, attempts)),
        );
        Ok(StepPage { steps, earlier })
    }

    /// What operators have done under this id, the oldest first. The record of a deletion outlives the run, for as long
    /// as [`Retention::cancelled`](crate::Retention::cancelled) says.
    ///
    /// # Errors
    ///
    /// If the id is not valid.
    pub async fn actions(&self, id: impl Into<WorkflowId>) -> Result<Vec<ActionRecord>, Error> {
        let id = &*id.into().0;
        id::check("workflow id", id)?;
        Ok(self.store()?.actions_on(id).await?)
    }

    /// One of a run's values as JSON text, or `None` if it has no such value.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if there is no such run.
    pub async fn payload(&self, id: impl Into<WorkflowId>, which: &Payload) -> Result<Option<String>, Error> {
        let id = &*id.into().0;
        if let Payload::Step(key) = which {
            id::check("step key", key)?;
        }
        Ok(self.store()?.payload_of(&self.run(id).await?, which).await?)
    }

    /// What [`Handle::export`](crate::Handle::export) gives, for a run of any workflow.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if there is no such run.
    pub async fn export(&self, id: impl Into<WorkflowId>) -> Result<History, Error> {
        let id = &*id.into().0;
        id::check("workflow id", id)?;
        History::read(self.store()?, id).await?.ok_or_else(|| Error::NotFound { id: id.to_owned() })
    }
}
