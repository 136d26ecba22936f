//! Acting on many runs.

use std::fmt;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::{MissedTickBehavior, interval, sleep};
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use super::{Action, Admin, BulkState, Filter, Operator, Outcome};
use crate::model::text::storable;
use crate::store::admin::RunRow;
use crate::{Error, WorkflowId};

/// How often a bulk action records its progress, and so learns that it is to stop.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// An action on many runs, from [`Admin::act_on`] or [`Admin::act_on_ids`]. Await it.
///
/// It takes one run at a time, each in a commit of its own, so it may be dropped at any point, and a refusal does not
/// stop it. It leaves alone the runs that are created meanwhile, and those that the filter no longer
/// admits. Unless it is a dry run, [`Admin::fleet_actions`] shows its progress, and [`Admin::stop_bulk`] stops it from any process.
#[must_use = "nothing is done until this is awaited"]
pub struct Bulk<'a> {
    pub(crate) plan: Plan,
    per_second: Option<u32>,
    observer: Box<dyn FnMut(&Outcome) + Send + 'a>,
}

/// What is to be done to which runs.
#[derive(Debug)]
pub(crate) struct Plan {
    admin: Admin,
    runs: Runs,
    action: Action,
    by: Operator,
    is_dry_run: bool,
}

#[derive(Debug)]
enum Runs {
    Matching(Box<Filter>),
    Named(Vec<String>),
}

/// The totals of a [`Bulk`] action.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Tally {
    /// How many runs it acted on, or in a dry run would have. That includes those that were done before under the same key.
    pub done: u64,
    /// How many it left as they were.
    pub refused: u64,
    /// Whether someone stopped it before it had been through all its runs.
    pub was_stopped: bool,
}

impl Admin {
    /// Does this to every run that the filter admits.
    pub fn act_on<'a>(&self, filter: &Filter, action: &Action, by: &Operator) -> Bulk<'a> {
        self.bulk(Runs::Matching(filter.clone().into()), action, by)
    }

    /// Does this to the runs with these ids. An id that no run has counts as refused.
    pub fn act_on_ids<'a>(
        &self,
        ids: impl IntoIterator<Item: Into<WorkflowId>>,
        action: &Action,
        by: &Operator,
    ) -> Bulk<'a> {
        self.bulk(Runs::Named(ids.into_iter().map(|id| id.into().0).collect()), action, by)
    }

    fn bulk<'a>(&self, runs: Runs, action: &Action, by: &Operator) -> Bulk<'a> {
        let plan = Plan { admin: self.clone(), runs, action: action.clone(), by: by.clone(), is_dry_run: false };
        Bulk { plan, per_second: None, observer: Box::new(|_| ()) }
    }

    /// Asks the bulk action with this [id](super::FleetAction::id) to stop, which it does within a second, after the run that it is acting
    /// on. Nothing changes if it has ended.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if no bulk action has the id.
    pub async fn stop_bulk(&self, id: Uuid, by: &Operator) -> Result<(), Error> {
        by.check()?;
        let exists = self.store()?.stop_bulk(id, by).await?;
        exists.then_some(()).ok_or_else(|| Error::invalid("id", format!("is {id}, which no bulk action has")))
    }
}

impl Plan {
    pub fn check(&self) -> Result<(), Error> {
        self.action.check(self.admin.engine.size_limit()).and_then(|()| self.by.check())?;
        match (&self.runs, &self.action.fork_id) {
            (_, Some(_)) => Err(Error::invalid("fork's id", "can be given only for one run")),
            (Runs::Matching(filter), _) => filter.check(),
            (Runs::Named(ids), _) => ids.iter().try_for_each(|id| crate::model::id::check("workflow id", id)),
        }
    }

    /// The id of its record. It is new each time, unless the operator has a deduplication key.
    pub fn id(&self) -> Uuid {
        self.action.id_for(&format!("{:?}", self.runs), &self.by)
    }

    async fn record(&self, id: Uuid) -> Result<(), Error> {
        let (runs, total) = match &self.runs {
            Runs::Matching(filter) => (filter.describe(), self.admin.count(filter).await?),
            Runs::Named(ids) if ids.len() <= 3 => (ids.join(", "), ids.len() as u64),
            Runs::Named(ids) => (format!("{} and {} more", ids[..3].join(", "), ids.len() - 3), ids.len() as u64),
        };
        let about = self.action.subject.as_ref().map(|subject| format!("{subject:?} for ")).unwrap_or_default();
        Ok(self.admin.store()?.begin_bulk(id, self.action.name(), &(about + &runs), total, &self.by).await?)
    }

    fn ids(&self) -> impl Stream<Item = Result<String, Error>> + Send {
        match &self.runs {
            Runs::Matching(filter) => self.admin.every(filter).map_ok(|run| run.id).left_stream(),
            Runs::Named(ids) => stream::iter(ids.iter().cloned().map(Ok)).right_stream(),
        }
    }

    pub async fn act_on_one(&self, id: &str) -> Result<Outcome, Error> {
        let Self { admin, runs, action, by, is_dry_run } = self;
        let (filter, if_missing) = match runs {
            Runs::Matching(filter) => (&**filter, "it has been deleted"),
            Runs::Named(_) => (&Filter::new(), "there is no such run"),
        };
        if let Some(change) = self.change_since_listed(id, filter).await? {
            return Ok(Outcome::refused(id, change));
        }
        let outcome = admin.apply(action.id_for(id, by), id, filter, action, by, *is_dry_run).await?;
        Ok(outcome.unwrap_or_else(|| Outcome::refused(id, if_missing.to_owned())))
    }

    /// Why the filter no longer admits the run. Its status is checked later, in the commit that acts on it.
    async fn change_since_listed(&self, id: &str, filter: &Filter) -> Result<Option<String>, Error> {
        if filter.tags.is_empty() && !filter.is_paused && filter.stopped.is_none() {
            return Ok(None);
        }
        let Some(RunRow { run, .. }) = self.admin.store()?.find_run(id).await? else { return Ok(None) };
        let stopped = run.stopped_at.map(|at| at.as_microsecond()).zip(filter.stopped.and_then(|(_, before)| before));
        Ok(match filter.tags.iter().find(|(key, value)| run.tags.get(key) != Some(value)) {
            Some((key, value)) => Some(format!("it no longer has the tag {:?}", format!("{key}={value}"))),
            None if filter.is_paused && !run.paused => Some("it is no longer paused".to_owned()),
            None => stopped
                .filter(|(at, before)| at >= before)
                .map(|_| format!("it has gone on, and is {} by now", run.status)),
        })
    }
}

impl<'a> Bulk<'a> {
    /// Whether only to find out what would be done and what refused. A dry run is neither throttled nor recorded.
    pub fn dry_run(mut self, is_dry_run: bool) -> Self {
        self.plan.is_dry_run = is_dry_run;
        self
    }

    /// Acts on at most this many runs a second, so as not to swamp whatever they call. By default there is no limit.
    pub fn per_second(mut self, runs: u32) -> Self {
        self.per_second = Some(runs);
        self
    }

    /// Calls this after each run.
    pub fn on_each(mut self, observer: impl FnMut(&Outcome) + Send + 'a) -> Self {
        self.observer = Box::new(observer);
        self
    }

    /// Fixes which runs it is for and, unless it is a dry run, records it under this id.
    pub(crate) async fn begin(&mut self, id: Uuid) -> Result<(), Error> {
        self.plan.check()?;
        if self.per_second == Some(0) {
            return Err(Error::invalid("number of runs per second", "must be more than zero"));
        }
        if let Runs::Matching(filter) = &mut self.plan.runs {
            **filter = filter.clone().fixed_at(self.plan.admin.store()?.read_time().await?);
        }
        if self.plan.is_dry_run { Ok(()) } else { self.plan.record(id).await }
    }

    /// Goes through the runs, and meanwhile keeps the record up to date.
    pub(crate) async fn carry_out(mut self, id: Uuid) -> Result<Tally, Error> {
        let (tally, stop, admin) = (Mutex::<Tally>::default(), CancellationToken::new(), self.plan.admin.clone());
        let (store, is_recorded) = (admin.store()?, !self.plan.is_dry_run);
        let counts = || {
            let Tally { done, refused, .. } = *tally.lock();
            [done, refused]
        };
        let report = async {
            loop {
                sleep(PROGRESS_INTERVAL).await;
                // If the database fails, so does the action itself.
                if store.note_bulk(id, counts(), None, None).await.unwrap_or(false) {
                    stop.cancel();
                }
            }
        };
        let acted = tokio::select! {
            acted = self.act_on_all(&tally, &stop) => acted,
            never = report, if is_recorded => never,
        };
        let total = *tally.lock();
        if is_recorded {
            let end = match acted {
                Err(_) => BulkState::Failed,
                Ok(()) if total.was_stopped => BulkState::Stopped,
                Ok(()) => BulkState::Finished,
            };
            let error = acted.as_ref().err().map(|error| storable(&error.to_string()));
            // The actions are committed, so a failure to record their end must not hide their tally.
            let _ = store.note_bulk(id, counts(), Some(end), error.as_deref()).await;
        }
        acted.map(|()| total)
    }

    async fn act_on_all(&mut self, tally: &Mutex<Tally>, stop: &CancellationToken) -> Result<(), Error> {
        let Self { plan, per_second, observer } = self;
        let mut throttle = per_second.filter(|_| !plan.is_dry_run).map(|runs| {
            let mut throttle = interval((Duration::from_secs(1) / runs).max(Duration::from_nanos(1)));
            throttle.set_missed_tick_behavior(MissedTickBehavior::Delay);
            throttle
        });
        let mut ids = pin!(plan.ids());
        while let Some(id) = ids.try_next().await? {
            if let Some(throttle) = &mut throttle {
                stop.run_until_cancelled(throttle.tick()).await;
            }
            if stop.is_cancelled() {
                tally.lock().was_stopped = true;
                break;
            }
            let outcome = plan.act_on_one(&id).await?;
            match outcome.refusal {
                None => tally.lock().done += 1,
                Some(_) => tally.lock().refused += 1,
            }
            observer(&outcome);
        }
        Ok(())
    }
}

impl<'a> IntoFuture for Bulk<'a> {
    type Output = Result<Tally, Error>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(mut self) -> Self::IntoFuture {
        Box::pin(async move {
            let id = self.plan.id();
            self.begin(id).await?;
            self.carry_out(id).await
        })
    }
}

impl fmt::Debug for Bulk<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { action, runs, .. } = &self.plan;
        f.debug_struct("Bulk").field("action", &action.name()).field("runs", runs).finish_non_exhaustive()
    }
}
