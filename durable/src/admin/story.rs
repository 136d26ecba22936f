//! All that is known of one run.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use super::steps::Attempts;
use super::{
    ActionRecord, Admin, FailureInfo, Filter, Message, Obstacle, PastRun, Payload, Published, Run, StepFilter,
    StepKind, StepRecord, StepState, Timestamp,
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
    /// Its last 500 records in their order, and then the steps that have failed, looked or been running for over a second, and have no
    /// outcome yet. [`Admin::steps`] searches all of them.
    pub steps: Vec<StepRecord>,
    /// If there are earlier records, what to pass to [`Admin::steps_before`].
    pub earlier: Option<u64>,
    /// The last 100 signals and cancellations that were sent to it.
    pub messages: Vec<Message>,
    /// Its first 100 children by id. To list all, filter by the prefix of its `run_id`.
    pub children: Vec<Run>,
    /// The last 100 things that operators did to it, or to a deleted run with its id.
    pub actions: Vec<ActionRecord>,
    /// The keys of the steps that it has failed at or has no outcome of, for which a value can be supplied. The likeliest comes first.
    pub stuck_at: Vec<String>,
    /// The actions that it would refuse whatever their arguments, by [name](super::Action::name), each with the reason. Only
    /// [`Admin::dry_run`] can tell whether a failed run can be retried.
    pub refusals: BTreeMap<String, String>,
    /// The latest progress on each of up to 20 topics.
    pub progress: Vec<Published>,
    /// The last 100 histories that it has kept, the latest first.
    pub past_runs: Vec<PastRun>,
}

/// Some records of a history, from [`Admin::steps`] or [`Admin::steps_before`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepPage {
    /// In their order.
    pub steps: Vec<StepRecord>,
    /// As [`Story::earlier`].
    pub earlier: Option<u64>,
}

pub(super) fn children_of(run: &Run) -> Filter {
    Filter::new().id_prefix(format!("{}/", run.run_id))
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
        let StepPage { steps, earlier } = self.page_of_steps(run, &StepFilter::new()).await?;
        let cause = if run.finished_at.is_some() { store.causes_of(&[id]).await?.pop() } else { None };
        let (error, failed_at) = cause.map_or((None, None), |cause| (cause.error, cause.key));
        let clues = store.clues_of(&found, error.is_some(), failed_at.as_deref()).await?;
        let open = steps.iter().filter(|step| step.recorded_at.is_none() || step.state == StepState::Refused);
        let stuck_at = match run.finished_at {
            None => open.map(|step| step.key.clone()).collect(),
            Some(_) => clues.failed_undo.iter().chain(&failed_at).cloned().collect(),
        };
        let failures = steps.iter().flat_map(|step| &step.failed_attempts).map(|attempt| attempt.failed_at);
        let records = steps.iter().filter_map(|step| step.recorded_at);
        let looks = steps.iter().filter_map(|step| Some(step.polling.as_ref()?.last_look_at));
        let progressed_at = records.chain(failures).chain(looks).chain(run.started_at).chain(run.finished_at).max();
        let mut children = store.list_runs(&children_of(run), MOST_CHILDREN, None).await?;
        store.add_tags(&mut children).await?;
        let mut story = Story {
            run: run.clone(),
            read_at: found.read_at,
            progressed_at,
            error,
            obstacles: Vec::new(),
            steps,
            earlier,
            messages: store.messages_to(id).await?,
            children,
            actions: store.actions_on(id).await?,
            stuck_at,
            refusals: store.refusals_of(id).await?,
            progress: store.progress_of(id).await?,
            past_runs: store.past_runs_of(id).await?,
        };
        story.obstacles = self.obstacles(&story, &found, failed_at.as_deref(), &clues).await?;
        Ok(story)
    }

    /// The 500 records before this number.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if there is no such run.
    pub async fn steps_before(&self, id: impl Into<WorkflowId>, number: u64) -> Result<StepPage, Error> {
        self.steps(id, &StepFilter::new().before(number)).await
    }

    /// The last 500 of the run's records that the filter admits, and then the steps without an outcome that it admits.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if there is no such run.
    pub async fn steps(&self, id: impl Into<WorkflowId>, filter: &StepFilter) -> Result<StepPage, Error> {
        let id = &*id.into().0;
        filter.text.iter().filter(|text| !text.is_empty()).try_for_each(|text| id::check("step key", text))?;
        let run = self.run(id).await?;
        match filter.past_run {
            Some(run_id) => self.page_of_steps(&Run { run_id, worker: None, started_at: None, ..run }, filter).await,
            None => self.page_of_steps(&run, filter).await,
        }
    }

    async fn page_of_steps(&self, run: &Run, filter: &StepFilter) -> Result<StepPage, Error> {
        let store = self.store()?;
        // The steps without a checkpoint are read first. A step that gets its checkpoint between the two reads then
        // appears in both, where the other order would miss it.
        let (mut open, mut running) = (Vec::new(), Vec::new());
        if filter.before.is_none() {
            open = store.open_steps_of(run, filter).await?;
        }
        if filter.before.is_none() && run.worker.is_some() {
            let text = filter.text.as_deref().unwrap_or_default().to_ascii_lowercase();
            running = store.running_steps(Some(run), STEPS_PER_PAGE).await?;
            running.retain(|it| {
                it.key.to_ascii_lowercase().contains(&text) && (!filter.is_failed || open.contains(&it.key))
            });
        }
        let mut rows = store.steps_of(run, filter, STEPS_PER_PAGE + 1).await?;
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
        for step in running {
            let key = step.key.clone();
            attempts.entry(key).or_default().running = Some(step);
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
        if let Payload::Step(key) | Payload::PastStep(_, key) | Payload::Progress(key) = which {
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
