//! Which runs to find, and which of a run's steps.

use std::fmt;
use std::time::SystemTime;

use jiff::Timestamp;
use uuid::Uuid;

use crate::model::{id, micros_of, tags};
use crate::{Error, Status};

/// Which runs to list, count or act on. A new one admits all, and each condition narrows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    pub(crate) statuses: Vec<Status>,
    pub(crate) workflow: Option<String>,
    pub(crate) queue: Option<String>,
    pub(crate) id_prefix: Option<String>,
    pub(crate) tags: Vec<(String, String)>,
    pub(crate) since: Option<i64>,
    pub(crate) before: Option<i64>,
    pub(crate) is_paused: bool,
    /// The times from and before which runs must have stopped, if they must have.
    pub(crate) stopped: Option<(Option<i64>, Option<i64>)>,
    pub(crate) problem: Option<String>,
}

impl Filter {
    pub(crate) const STOPPED: [Status; 4] = [Status::Stalled, Status::Completed, Status::Failed, Status::Cancelled];
    /// The statuses of the runs that have a problem, unless a filter names others.
    pub(crate) const TROUBLED: [Status; 2] = [Status::Failed, Status::Stalled];

    /// A filter that admits every run.
    pub fn new() -> Self {
        Self::default()
    }

    /// Admits runs with this status. Call it again to admit another too.
    pub fn status(mut self, status: Status) -> Self {
        self.statuses.push(status);
        self
    }

    /// Admits only runs of the workflow with this name.
    pub fn workflow(mut self, name: impl Into<String>) -> Self {
        self.workflow = Some(name.into());
        self
    }

    /// Admits only runs in this queue.
    pub fn queue(mut self, name: impl Into<String>) -> Self {
        self.queue = Some(name.into());
        self
    }

    /// Admits only runs whose id begins with exactly this text, and lists them in the order of their ids.
    pub fn id_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.id_prefix = Some(prefix.into());
        self
    }

    /// Admits only runs that have this [tag](crate::Start::tag). Call it again to require another too.
    pub fn tag(mut self, key: impl Into<String>, value: impl fmt::Display) -> Self {
        self.tags.push((key.into(), value.to_string()));
        self
    }

    /// Admits only runs that were created at this time or later.
    pub fn created_since(mut self, time: impl Into<SystemTime>) -> Self {
        self.since = Some(micros_of(time.into()));
        self
    }

    /// Admits only runs that were created before this time.
    pub fn created_before(mut self, time: impl Into<SystemTime>) -> Self {
        self.before = Some(micros_of(time.into()));
        self
    }

    /// Admits only runs that have been [paused](crate::admin::Action::pause) one by one.
    pub fn paused(mut self) -> Self {
        self.is_paused = true;
        self
    }

    /// Admits only runs that have finished or are stalled, and lists first the one that did so last, whatever the other conditions.
    pub fn stopped(mut self) -> Self {
        self.stopped.get_or_insert_default();
        self
    }

    /// The same, for runs that did so at this time or later.
    pub fn stopped_since(mut self, time: impl Into<SystemTime>) -> Self {
        self.stopped.get_or_insert_default().0 = Some(micros_of(time.into()));
        self
    }

    /// The same, for runs that did so before this time.
    pub fn stopped_before(mut self, time: impl Into<SystemTime>) -> Self {
        self.stopped.get_or_insert_default().1 = Some(micros_of(time.into()));
        self
    }

    /// Admits only runs that have the [problem](crate::admin::Problem) with this key. Finding them means reading every failed or stalled
    /// run that the other conditions admit.
    pub fn problem(mut self, key: impl Into<String>) -> Self {
        self.problem = Some(key.into());
        self.stopped()
    }

    /// Leaves out the runs that are created from this time on and, if it admits only runs that have stopped, those that stop from then on.
    /// It also spells out the statuses that are implied, so that an action can check them.
    pub(crate) fn fixed_at(mut self, now: i64) -> Self {
        let earlier = |before: Option<i64>| Some(before.map_or(now, |before| before.min(now)));
        self.before = earlier(self.before);
        if self.statuses.is_empty() && self.stopped.is_some() {
            self.statuses = if self.problem.is_some() { Self::TROUBLED.into() } else { Self::STOPPED.into() };
        }
        if self.stopped.is_some()
            || !self.statuses.is_empty() && self.statuses.iter().all(|it| Self::STOPPED.contains(it))
        {
            let (_, before) = self.stopped.get_or_insert_default();
            *before = earlier(*before);
        }
        self
    }

    /// Its conditions in words, for a record.
    pub(crate) fn describe(&self) -> String {
        let time = |at: Option<i64>| Timestamp::from_microsecond(at?).ok().map(|at| format!("{at:.0}"));
        let statuses = self.statuses.iter().map(Status::as_str).collect::<Vec<_>>().join(" or ");
        let (stopped_since, stopped_before) = self.stopped.unwrap_or_default();
        let conditions = [
            ("status", Some(statuses).filter(|it| !it.is_empty())),
            ("workflow", self.workflow.clone()),
            ("queue", self.queue.clone()),
            ("id prefix", self.id_prefix.clone()),
            ("problem", self.problem.clone()),
            ("only", self.is_paused.then(|| "paused".to_owned())),
            ("created since", time(self.since)),
            ("created before", time(self.before)),
            ("stopped since", time(stopped_since)),
            ("stopped before", time(stopped_before)),
        ];
        let tags = self.tags.iter().map(|(key, value)| ("tag", Some(format!("{key}={value}"))));
        let conditions = tags.chain(conditions).filter_map(|(name, value)| Some(format!("{name} {}", value?)));
        conditions.collect::<Vec<_>>().join(", ")
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.statuses.iter().try_for_each(|status| id::check_name("status", status.as_str()))?;
        self.workflow.iter().try_for_each(|name| id::check_name("workflow name", name))?;
        self.queue.iter().try_for_each(|name| id::check_name("queue name", name))?;
        self.tags.iter().try_for_each(|(key, value)| tags::check(key, value))?;
        self.problem.iter().try_for_each(|key| id::check_name("problem", key))?;
        self.id_prefix.iter().try_for_each(|prefix| id::check("id prefix", prefix))
    }
}

/// Which of a run's steps to find with [`Admin::steps`](crate::admin::Admin::steps). A new one admits all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct StepFilter {
    pub(crate) text: Option<String>,
    pub(crate) is_failed: bool,
    pub(crate) before: Option<u64>,
    pub(crate) past_run: Option<Uuid>,
}

impl StepFilter {
    /// A filter that admits every step.
    pub fn new() -> Self {
        Self::default()
    }

    /// Admits only steps whose key has this text in it. The case of ASCII letters does not matter.
    pub fn key(mut self, text: impl Into<String>) -> Self {
        self.text = Some(text.into());
        self
    }

    /// Admits only steps that have failed, that are failing, or whose result could not be stored.
    pub fn failed(mut self) -> Self {
        self.is_failed = true;
        self
    }

    /// Admits only the records before this number, which is a page's [`earlier`](crate::admin::StepPage::earlier).
    pub fn before(mut self, number: u64) -> Self {
        self.before = Some(number);
        self
    }

    /// Looks in the history that the run kept under this id when it continued as new. See [`Story::past_runs`](crate::admin::Story).
    pub fn past_run(mut self, run_id: Uuid) -> Self {
        self.past_run = Some(run_id);
        self
    }
}
