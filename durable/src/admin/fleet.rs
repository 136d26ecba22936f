//! Workers and their steps, queues, schedules, and the work over time.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::{Admin, FleetAction, QueueInfo, RateLimitInfo, RunningStep, ScheduleInfo, Timestamp, WorkerInfo};
use crate::{Error, Status};

/// What happened in one interval of time.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Interval {
    /// When it began.
    pub from: Timestamp,
    /// How many runs were accepted in it.
    pub created: u64,
    /// How many completed in it.
    pub completed: u64,
    /// How many failed in it, and have not been retried.
    pub failed: u64,
    /// How many were cancelled in it.
    pub cancelled: u64,
    /// How many were unfinished at its end, asleep or not.
    pub backlog: u64,
}

impl Admin {
    /// The workers, the oldest first.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn workers(&self) -> Result<Vec<WorkerInfo>, Error> {
        let store = self.store()?;
        let (mut workers, loads) = (store.list_workers().await?, self.counting(store.worker_loads()).await?);
        for worker in &mut workers {
            worker.running = loads.iter().filter(|(id, _)| *id == worker.id).map(|(_, runs)| *runs).sum();
        }
        Ok(workers)
    }

    /// The attempts at steps that have been running for over a second, the oldest first, and at most 1,000. Workers report them once a
    /// second. [`Action::interrupt`](super::Action::interrupt) cuts one short.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn running(&self) -> Result<Vec<RunningStep>, Error> {
        Ok(self.store()?.running_steps(None, 1000).await?)
    }

    /// The queues, by name. [`Engine::queue`](crate::Engine::queue) pauses one.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn queues(&self) -> Result<Vec<QueueInfo>, Error> {
        let declared = self.store()?.list_queues().await?.into_iter();
        let mut queues: BTreeMap<String, QueueInfo> = declared.map(|queue| (queue.name.clone(), queue)).collect();
        for count in self.count_unfinished().await? {
            let queue = queues
                .entry(count.queue)
                .or_insert_with_key(|name| QueueInfo { name: name.clone(), ..Default::default() });
            *match count.status {
                Status::Queued => &mut queue.queued,
                Status::Running => &mut queue.running,
                Status::Stalled => &mut queue.stalled,
                _ => &mut queue.waiting,
            } += count.runs;
        }
        let mut actions = self.last_actions("queue", queues.keys()).await?;
        Ok(queues.into_values().map(|queue| QueueInfo { last_action: actions.remove(&queue.name), ..queue }).collect())
    }

    /// The rate limits for steps, by name.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn rate_limits(&self) -> Result<Vec<RateLimitInfo>, Error> {
        Ok(self.store()?.list_rate_limits().await?)
    }

    /// The schedules, by name. [`Engine::schedule`](crate::Engine::schedule) operates one.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn schedules(&self) -> Result<Vec<ScheduleInfo>, Error> {
        let schedules = self.store()?.list_schedules().await?;
        let mut actions = self.last_actions("schedule", schedules.iter().map(|it| &it.name)).await?;
        Ok(schedules.into_iter().map(|it| ScheduleInfo { last_action: actions.remove(&it.name), ..it }).collect())
    }

    /// The last 200 things that were done to queues, schedules and workflows, or to many runs at once. The latest comes first.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn fleet_actions(&self) -> Result<Vec<FleetAction>, Error> {
        Ok(self.store()?.list_fleet_actions(200).await?)
    }

    /// The latest action on each of these queues, schedules or workflows, by name.
    pub(super) fn last_actions<'a>(
        &'a self,
        kind: &'a str,
        names: impl IntoIterator<Item = &'a String>,
    ) -> impl Future<Output = Result<BTreeMap<String, FleetAction>, Error>> + Send + 'a {
        let names: Vec<&str> = names.into_iter().map(String::as_str).collect();
        async move {
            let actions = self.store()?.last_fleet_actions(kind, &names).await?;
            Ok(actions.into_iter().map(|action| (action.name.clone(), action)).collect())
        }
    }

    /// The last `count` intervals of this length, the oldest first. The last is still under way. The figures are worked
    /// out from the runs that are kept, so a deleted run is in none.
    ///
    /// # Errors
    ///
    /// If the length is not from a second to a year, or the count not from 1 to 1,000.
    pub async fn activity(&self, length: Duration, count: usize) -> Result<Vec<Interval>, Error> {
        if !(1..=366 * 86_400).contains(&length.as_secs()) || !(1..=1000).contains(&count) {
            return Err(Error::invalid("intervals", "must be 1 to 1000, of a second to a year each"));
        }
        let (store, length) = (self.store()?, crate::model::micros(length));
        let since = (store.read_time().await? / length + 1 - count as i64) * length;
        let from = |number: i64| Timestamp::from_microsecond(since + number * length).unwrap_or_default();
        let mut intervals: Vec<_> =
            (0..count as i64).map(|it| Interval { from: from(it), ..Interval::default() }).collect();
        let mut backlog = 0;
        for (number, what, runs) in self.counting(store.count_activity(since, length)).await? {
            let interval = &mut intervals[number.min(count - 1)];
            *match what.as_str() {
                "created" => &mut interval.created,
                "completed" => &mut interval.completed,
                "failed" => &mut interval.failed,
                "cancelled" => &mut interval.cancelled,
                _ => &mut backlog,
            } += runs;
        }
        for interval in intervals.iter_mut().rev() {
            interval.backlog = backlog;
            backlog =
                (backlog + interval.completed + interval.failed + interval.cancelled).saturating_sub(interval.created);
        }
        Ok(intervals)
    }
}
