//! Schedules and their ticks. Times are in microseconds since 1970.

use std::time::Duration;

use sqlx::postgres::PgRow;
use sqlx::{FromRow, Row};

use super::connections::{BULK_TIMEOUT, TIMEOUT};
use super::{Store, interval};
use crate::model::declare::Timing;
use crate::{Error, Schedule};

pub(crate) const SCHEDULES_PAGE: usize = 200;

/// The columns of a schedule's row that are needed to work out its ticks.
pub(crate) struct StoredSchedule {
    pub name: String,
    /// Changes with every update of the row, so that a write can check that the row is still as it was read.
    pub revision: i64,
    timing: String,
    zone: String,
    pub missed: String,
    pub overlap: String,
    pub grace: i64,
    pub paused: bool,
    pub next_at: Option<i64>,
    pub read_at: i64,
    /// Whether its next tick has to wait for an earlier run to end.
    pub is_waiting: bool,
}

impl FromRow<'_, PgRow> for StoredSchedule {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        Ok(Self {
            name: row.try_get("name")?,
            revision: row.try_get("revision")?,
            timing: row.try_get("timing")?,
            zone: row.try_get("zone")?,
            missed: row.try_get("missed")?,
            overlap: row.try_get("overlap")?,
            grace: row.try_get("grace")?,
            paused: row.try_get("paused")?,
            next_at: row.try_get("next_at")?,
            read_at: row.try_get("read_at")?,
            is_waiting: row.try_get("is_waiting")?,
        })
    }
}

impl StoredSchedule {
    /// Parses the stored timing. This can fail only for a schedule that another build has declared.
    pub fn timing(&self) -> Result<Timing, Error> {
        Timing::parse(&self.timing, &self.zone)
            .map_err(|why| Error::invalid("schedule", format!("{:?} {why}", self.name)))
    }
}

macro_rules! stored_schedules {
    ($filter:literal) => {
        concat!(
            "SELECT name, revision, timing, zone, missed, overlap, durable.micros('epoch'::timestamptz + grace) AS grace,
                    paused, durable.micros(next_at) AS next_at, durable.micros(durable.now()) AS read_at,
                    overlap = 'wait' AND durable.has_unfinished_tick(name) AS is_waiting
             FROM durable.timetables t ",
            $filter
        )
    };
}

/// The id of a tick's run. **This is a stored format**, and must not change: a backfill avoids repeating a tick only
/// because that tick's id is taken.
fn tick_id(schedule: &str, tick: i64) -> sqlx::Result<String> {
    let time = jiff::Timestamp::from_microsecond(tick).map_err(|error| sqlx::Error::Encode(error.into()))?;
    Ok(format!("{schedule}@{time}"))
}

pub(super) fn tick_ids(schedule: &str, ticks: &[i64]) -> sqlx::Result<Vec<String>> {
    ticks.iter().map(|tick| tick_id(schedule, *tick)).collect()
}

impl Store {
    /// Creates or replaces a schedule. `next` becomes the time of its next tick, unless the schedule exists and either
    /// is paused or already has this timing and zone.
    pub async fn declare_schedule(
        &self,
        schedule: &Schedule,
        timing: &Timing,
        input: &str,
        next: Option<i64>,
    ) -> sqlx::Result<()> {
        let sql = "
            INSERT INTO durable.timetables AS t
                (name, revision, timing, zone, missed, grace, overlap, workflow, input, queue, limit_key, priority,
                 deadline, next_at)
            SELECT $1, pg_catalog.nextval('durable.tokens'), $2, $3, $4, $5, $6, $7, $8::jsonb, $9, $10, $11, $12, durable.time_of($13)
            FROM durable.begin_call()
            ON CONFLICT (name) DO UPDATE
            SET revision = excluded.revision, timing = $2, zone = $3, missed = $4, grace = $5, overlap = $6, workflow = $7,
                input = excluded.input, queue = $9, limit_key = $10, priority = $11, deadline = $12,
                next_at = CASE WHEN t.paused OR (t.timing, t.zone) = ($2, $3) THEN t.next_at ELSE excluded.next_at END";
        let Schedule { name, workflow, missed, grace, overlap, placement, deadline, .. } = schedule;
        let query = self.query(sql).bind(name).bind(&timing.text).bind(timing.zone());
        let query =
            query.bind(missed.as_str()).bind(interval(*grace)).bind(overlap.as_str()).bind(workflow).bind(input);
        let query = query.bind(placement.queue()).bind(&placement.limit_key).bind(placement.priority());
        self.callers.any(BULK_TIMEOUT, query.bind(deadline.map(interval)).bind(next)).await.map(drop)
    }

    pub async fn stored_schedule(&self, name: &str) -> sqlx::Result<Option<StoredSchedule>> {
        Ok(self.general.rows(TIMEOUT, self.query(stored_schedules!("WHERE name = $1")).bind(name)).await?.pop())
    }

    /// A page of the schedules that have a tick due within this time, soonest first, after this one.
    pub async fn schedules_due(
        &self,
        within: Duration,
        after: Option<&StoredSchedule>,
    ) -> sqlx::Result<Vec<StoredSchedule>> {
        let sql = stored_schedules!(
            "WHERE next_at <= durable.now() + $4
               AND (t.next_at, name) > (coalesce(durable.time_of($1), '-infinity'), $2)
             ORDER BY t.next_at, name LIMIT $3"
        );
        let query = self.query(sql).bind(after.and_then(|it| it.next_at)).bind(after.map_or("", |it| &it.name));
        self.general.rows(TIMEOUT, query.bind(SCHEDULES_PAGE as i64).bind(interval(within))).await
    }

    /// Starts runs for these ticks, and makes `next` the schedule's next tick. Returns false if the schedule has
    /// changed since it was read, or must wait for a run to end.
    pub async fn fire(&self, schedule: &StoredSchedule, ticks: &[i64], next: Option<i64>) -> sqlx::Result<bool> {
        let query = self.query("SELECT durable.fire_schedule($1, $2, $3, $4, $5) FROM durable.begin_write(NULL)");
        let query = query.bind(&schedule.name).bind(schedule.revision).bind(tick_ids(&schedule.name, ticks)?);
        self.general.row(BULK_TIMEOUT, query.bind(ticks).bind(next)).await.map(|(fired,)| fired)
    }

    /// In a schedule that allows no overlap, a run is held back until the earlier ones have finished. This makes due
    /// those that need wait no longer, in a batch of the schedules after this name. Returns where the next batch begins, if
    /// there is one, and how many runs it made due.
    pub async fn release_ticks(&self, after: &str) -> sqlx::Result<(Option<String>, i32)> {
        self.general.row(TIMEOUT, self.query("SELECT * FROM durable.release_ticks_after($1)").bind(after)).await
    }
}
