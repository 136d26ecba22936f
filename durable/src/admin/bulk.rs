//! Acting on many runs.

use std::fmt;
use std::pin::pin;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use serde::Serialize;
use tokio::time::{MissedTickBehavior, interval};

use super::{Action, Admin, Filter, Operator, Outcome};
use crate::Error;

/// An action on every run that a filter admits, from [`Admin::act_on`]. Await it.
///
/// It takes one run at a time, each in a commit of its own, so it may be dropped at any point, and a refusal does not
/// stop it. It leaves alone the runs that are created meanwhile, and those whose status or tags the filter no longer
/// admits.
#[must_use = "nothing is done until this is awaited"]
pub struct Bulk<'a> {
    admin: Admin,
    filter: Filter,
    action: Action,
    by: Operator,
    is_dry_run: bool,
    per_second: Option<u32>,
    observer: Box<dyn FnMut(&Outcome) + Send + 'a>,
}

/// The totals of a [`Bulk`] action.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Tally {
    /// How many runs it acted on, or in a dry run would have.
    pub done: u64,
    /// How many it left as they were.
    pub refused: u64,
}

impl Tally {
    pub(crate) fn add(&mut self, outcome: &Outcome) {
        *if outcome.refusal.is_none() { &mut self.done } else { &mut self.refused } += 1;
    }
}

impl Admin {
    /// Does this to every run that the filter admits.
    pub fn act_on<'a>(&self, filter: &Filter, action: &Action, by: &Operator) -> Bulk<'a> {
        let (filter, action, by) = (filter.clone(), action.clone(), by.clone());
        Bulk {
            admin: self.clone(),
            filter,
            action,
            by,
            is_dry_run: false,
            per_second: None,
            observer: Box::new(|_| ()),
        }
    }

    /// A tag of the filter's that the run has lost since it was listed, as `key=value`.
    async fn lost_tag(&self, id: &str, filter: &Filter) -> Result<Option<String>, Error> {
        if filter.tags.is_empty() {
            return Ok(None);
        }
        let Some(found) = self.store()?.find_run(id).await? else { return Ok(None) };
        let lost = filter.tags.iter().find(|(key, value)| found.run.tags.get(key) != Some(value));
        Ok(lost.map(|(key, value)| format!("{key}={value}")))
    }
}

impl<'a> Bulk<'a> {
    /// Whether only to find out what would be done and what refused. A dry run is not throttled.
    pub fn dry_run(mut self, is_dry_run: bool) -> Self {
        self.is_dry_run = is_dry_run;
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

    async fn run(self) -> Result<Tally, Error> {
        let Self { admin, mut filter, action, by, is_dry_run, per_second, mut observer } = self;
        action.check(admin.engine.size_limit()).and_then(|()| by.check())?;
        if action.fork_id.is_some() {
            return Err(Error::invalid("fork's id", "can be given only for one run"));
        } else if per_second == Some(0) {
            return Err(Error::invalid("number of runs per second", "must be more than zero"));
        }
        let mut throttle = per_second.filter(|_| !is_dry_run).map(|runs| {
            let mut throttle = interval((Duration::from_secs(1) / runs).max(Duration::from_nanos(1)));
            throttle.set_missed_tick_behavior(MissedTickBehavior::Delay);
            throttle
        });
        let store = admin.store()?;
        let now = store.retry_briefly(|| store.now()).await?;
        filter.before = Some(filter.before.map_or(now, |before| before.min(now)));

        let (mut tally, mut runs) = (Tally::default(), pin!(admin.every(&filter)));
        while let Some(run) = runs.try_next().await? {
            if let Some(throttle) = &mut throttle {
                throttle.tick().await;
            }
            let gone = || Outcome::refused(&run.id, "it has been deleted".into());
            let outcome = match admin.lost_tag(&run.id, &filter).await? {
                Some(tag) => Outcome::refused(&run.id, format!("it no longer has the tag {tag:?}")),
                None => admin
                    .apply(uuid::Uuid::now_v7(), &run.id, &filter, &action, &by, is_dry_run)
                    .await?
                    .unwrap_or_else(gone),
            };
            tally.add(&outcome);
            observer(&outcome);
        }
        Ok(tally)
    }
}

impl<'a> IntoFuture for Bulk<'a> {
    type Output = Result<Tally, Error>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

impl fmt::Debug for Bulk<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bulk")
            .field("action", &self.action.name())
            .field("filter", &self.filter)
            .finish_non_exhaustive()
    }
}
