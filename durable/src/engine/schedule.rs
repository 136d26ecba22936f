//! Operating a schedule.

use std::ops::Range;
use std::time::SystemTime;

use super::Engine;
use crate::Error;
use crate::model::{Operator, current_workflow, id, micros_of};
use crate::store::{FleetChange, StoredSchedule};
use crate::worker::Wakeup;

const LONGEST_BACKFILL: usize = 100_000;

/// A schedule that has been declared, from [`Engine::schedule`].
///
/// Every call but `delete` fails with [`Error::UnknownSchedule`] if none has the name.
#[derive(Clone, Debug)]
pub struct ScheduleHandle {
    engine: Engine,
    name: String,
    by: Operator,
}

impl Engine {
    /// A handle on the [`Schedule`](crate::Schedule) of this name. The database is not asked whether there is one.
    pub fn schedule(&self, name: impl Into<String>) -> ScheduleHandle {
        ScheduleHandle { engine: self.clone(), name: name.into(), by: Operator::application() }
    }
}

impl ScheduleHandle {
    /// Says who is acting, for [the record](crate::admin::Admin::fleet_actions). The default is `application`. Needs the feature `admin`.
    #[cfg(feature = "admin")]
    #[must_use]
    pub fn by(self, operator: &Operator) -> Self {
        Self { by: operator.clone(), ..self }
    }

    /// Stops its ticks. The pause lasts through deploys, and runs that have been started go on.
    ///
    /// # Errors
    ///
    /// If there is no such schedule, or the database fails.
    pub async fn pause(&self) -> Result<(), Error> {
        self.set_paused("pause", true).await
    }

    /// Ends a pause, and goes on with the next tick from now. The ticks that fell within the pause get no runs,
    /// whatever the policy for missed ticks.
    ///
    /// # Errors
    ///
    /// As for [`pause`](Self::pause).
    pub async fn unpause(&self) -> Result<(), Error> {
        self.set_paused("unpause", false).await
    }

    /// Starts an extra run whose tick is now, even if the schedule is paused, and returns its id. Unless the schedule
    /// allows overlap, the run waits for the others.
    ///
    /// # Errors
    ///
    /// As for [`pause`](Self::pause). Each call that succeeds makes a run.
    pub async fn trigger(&self) -> Result<String, Error> {
        let now = self.read("trigger").await?.read_at;
        self.start(self.change("trigger"), &[now]).await?.pop().ok_or_else(|| self.unknown())
    }

    /// Starts a run for each past tick in the range that has none, and returns their ids, oldest first. Unless the
    /// schedule allows overlap, they run one at a time in that order. A tick whose run has been purged gets a new one.
    ///
    /// # Errors
    ///
    /// As for [`pause`](Self::pause), and if the range runs backwards or has over 100,000 ticks.
    pub async fn backfill(&self, range: Range<impl Into<SystemTime>>) -> Result<Vec<String>, Error> {
        let (from, to) = (micros_of(range.start.into()), micros_of(range.end.into()));
        if from > to {
            return Err(Error::invalid("range of a backfill", "ends before it begins"));
        }
        let schedule = self.read("backfill").await?;
        let ticks: Vec<i64> =
            schedule.timing()?.between(from, schedule.read_at.min(to - 1)).take(LONGEST_BACKFILL + 1).collect();
        if ticks.len() > LONGEST_BACKFILL {
            return Err(Error::invalid("range of a backfill", format!("has over {LONGEST_BACKFILL} ticks: split it")));
        }
        self.start(self.change("backfill").with_argument(&format!("{:?}", ticks.first().zip(ticks.last()))), &ticks)
            .await
    }

    /// Deletes the schedule, and returns whether there was one. Runs that have been started go on. A schedule that is
    /// merely no longer declared keeps ticking.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn delete(&self) -> Result<bool, Error> {
        self.check("delete")?;
        Ok(self.apply(&self.change("delete")).await?.is_some())
    }

    async fn set_paused(&self, action: &'static str, paused: bool) -> Result<(), Error> {
        let mut change = self.change(action);
        loop {
            let schedule = self.read(action).await?;
            let next = if schedule.paused && !paused { schedule.timing()?.after(schedule.read_at) } else { None };
            change.from_revision = Some((schedule.revision, next));
            if self.apply(&change).await?.is_some() {
                return Ok(());
            }
        }
    }

    async fn start<'a>(&self, mut change: FleetChange<'a>, ticks: &'a [i64]) -> Result<Vec<String>, Error> {
        change.ticks = ticks;
        self.apply(&change).await?.ok_or_else(|| self.unknown())
    }

    fn change(&self, action: &'static str) -> FleetChange<'_> {
        FleetChange::new("schedule", &self.name, action, &self.by)
    }

    async fn apply(&self, change: &FleetChange<'_>) -> Result<Option<Vec<String>>, Error> {
        let started = self.engine.store().change_fleet(change).await?;
        self.engine.client.wakeups.broadcast(Wakeup::ALL);
        Ok(started)
    }

    async fn read(&self, call: &'static str) -> Result<StoredSchedule, Error> {
        self.check(call)?;
        let store = self.engine.store();
        store.retry_briefly(|| store.stored_schedule(&self.name)).await?.ok_or_else(|| self.unknown())
    }

    fn check(&self, call: &'static str) -> Result<(), Error> {
        current_workflow::forbid(call)?;
        id::check_name("schedule's name", &self.name).and(self.by.check())
    }

    fn unknown(&self) -> Error {
        Error::UnknownSchedule { name: self.name.clone() }
    }
}
