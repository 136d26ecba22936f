//! Listing and counting runs.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap, HashSet};

use super::{Statement, Store};
use crate::Status;
use crate::model::admin::{Count, Cursor, Filter, Run};

/// A query for the runs that match a filter.
///
/// Held runs and the others are in different indexes, so it is fastest to read them `apart`, as the two halves of a
/// `UNION ALL`, unless another index serves the query. They are then read `together`.
macro_rules! matching_runs {
    (together, $columns:expr, $rest:expr) => {
        matching_runs!(@ $columns, "(worker IS NULL OR worker IS NOT NULL)", $rest)
    };
    (apart, $columns:expr, $rest:expr) => {
        concat!(
            matching_runs!(@ $columns, "worker IS NULL", $rest),
            " UNION ALL ",
            matching_runs!(@ $columns, "worker IS NOT NULL", $rest)
        )
    };
    (@ $columns:expr, $held:expr, $rest:expr) => {
        concat!(
            "(SELECT ", $columns, " FROM durable.runs WHERE ", $held, "
              AND ($1::text[] IS NULL OR status = ANY ($1)) AND ($2::text IS NULL OR name = $2) AND ($3::text IS NULL OR queue = $3)
              AND ($4::text IS NULL OR created_at >= $4::timestamptz) AND ($5::text IS NULL OR created_at < $5::timestamptz)
              AND ($6::text IS NULL OR id BETWEEN $6 AND $6 || pg_catalog.repeat(pg_catalog.chr(1114111), 256))
              AND (NOT $10 OR offered_as = '@paused' AND finished_at IS NULL)
              AND ($11::text IS NULL OR finished_at >= $11::timestamptz AND finished_at < $12::timestamptz
                   OR status = 'stalled' AND coalesce(was_due_at, started_at) >= $11::timestamptz
                                         AND coalesce(was_due_at, started_at) < $12::timestamptz) ", $rest, ")"
        )
    };
}

/// The condition for a filter with tags. An index finds the runs with the tag `$7` = `$8`, and `$9` has an object for each other tag.
macro_rules! has_tags {
    () => {
        "AND id IN (
             SELECT workflow_id FROM durable.tags t WHERE key = $7 AND value = $8
               AND ($9::text[] IS NULL OR (SELECT tags FROM durable.workflows w WHERE w.id = t.workflow_id) @> ALL ($9::jsonb[]))) "
    };
}

/// The queries for a page of runs by this time, the latest first: one for a filter without tags, and one for a filter with. The page has
/// `$14` runs, and begins after the time `$15` and the id `$13`.
macro_rules! latest_by {
    ($time:literal $(, $more:literal)?) => {
        [latest_by!(@ $time, concat!($($more)?)), latest_by!(@ $time, concat!(has_tags!() $(, $more)?))]
    };
    (@ $time:literal, $conditions:expr) => {
        as_json!(matching_runs!(together, run_columns!(), concat!(
            $conditions, " AND ", $time, " <= $15::timestamptz AND (", $time, " < $15::timestamptz OR id < $13)
             ORDER BY ", $time, " DESC, id DESC LIMIT $14"
        )))
    };
}

/// When tags are compared by how many runs have them, counting stops here.
const MANY_RUNS: i64 = 10_000;

pub(super) fn statuses(filter: &Filter) -> Option<Vec<&str>> {
    (!filter.statuses.is_empty()).then(|| filter.statuses.iter().map(Status::as_str).collect())
}

/// Formats a time as text, which the planner can turn into a constant.
pub(super) fn time(micros: Option<i64>) -> Option<String> {
    micros.map(|micros| jiff::Timestamp::from_microsecond(micros).unwrap_or_default().to_string())
}

fn time_or(micros: Option<i64>, otherwise: &str) -> String {
    time(micros).unwrap_or_else(|| otherwise.to_owned())
}

/// Makes one page of the runs from several reads. A run that has changed between two of them may be in both.
fn first(mut runs: Vec<Run>, most: i32, order: impl FnMut(&Run, &Run) -> Ordering) -> Vec<Run> {
    runs.sort_by(order);
    let mut seen = HashSet::new();
    runs.retain(|run| seen.insert(run.id.clone()));
    runs.truncate(most as usize);
    runs
}

impl Store {
    /// Binds the filter for `matching_runs!`, and these tags for `has_tags!`.
    fn filtered(&self, sql: &'static str, filter: &Filter, tags: &[&(String, String)]) -> Statement {
        let query = self.query(sql).bind(statuses(filter)).bind(&filter.workflow).bind(&filter.queue);
        let query = query.bind(time(filter.since)).bind(time(filter.before)).bind(&filter.id_prefix);
        let (key, value) = tags.first().map(|(key, value)| (key, value)).unzip();
        let others = tags.iter().skip(1).map(|(key, value)| serde_json::json!({ key: value }).to_string());
        let query = query.bind(key).bind(value).bind((tags.len() > 1).then(|| others.collect::<Vec<_>>()));
        let stopped = filter.stopped.map(|(since, before)| (time_or(since, "-infinity"), time_or(before, "infinity")));
        let (since, before) = stopped.unzip();
        query.bind(filter.is_paused).bind(since).bind(before)
    }

    /// The filter's tags, from the one that the fewest runs have.
    async fn rarest_first<'f>(&self, filter: &'f Filter) -> sqlx::Result<Vec<&'f (String, String)>> {
        let sql = "
            SELECT pg_catalog.count(*)::text FROM (SELECT 1 FROM durable.tag_values WHERE key = $1 AND value = $2 LIMIT $3) AS runs";
        let mut counted = Vec::new();
        for tag @ (key, value) in &filter.tags {
            let count = || self.query(sql).bind(key).bind(value).bind(MANY_RUNS);
            counted.push((
                if filter.tags.len() > 1 { self.read_each_shard::<u64>(count).await?.iter().sum() } else { 0 },
                tag,
            ));
        }
        counted.sort();
        Ok(counted.into_iter().map(|(_, tag)| tag).collect())
    }

    /// A page of runs, without their tags. It ignores the filter's `problem`.
    pub async fn list_runs(&self, filter: &Filter, most: usize, after: Option<&Cursor>) -> sqlx::Result<Vec<Run>> {
        let most = i32::try_from(most).unwrap_or(i32::MAX);
        match filter {
            Filter { stopped: Some(_), .. } => self.runs_by_stop(filter, most, after).await,
            Filter { id_prefix: Some(_), .. } => self.runs_by_id(filter, most, after).await,
            Filter { is_paused: true, .. } => {
                let runs = self.latest(latest_by!("created_at"), filter, most, after).await?;
                Ok(first(runs, most, |a, b| (b.created_at, &b.id).cmp(&(a.created_at, &a.id))))
            }
            _ => self.newest_runs(filter, most, after).await,
        }
    }

    /// Each status has a range of an index in this order, so each is read apart.
    async fn runs_by_stop(&self, filter: &Filter, most: i32, after: Option<&Cursor>) -> sqlx::Result<Vec<Run>> {
        let mut runs = Vec::new();
        for status in
            Filter::STOPPED.into_iter().filter(|it| filter.statuses.is_empty() || filter.statuses.contains(it))
        {
            let sql = match status {
                Status::Stalled => latest_by!("coalesce(was_due_at, started_at)", "AND status = 'stalled'"),
                _ => latest_by!("finished_at", "AND status = ($1)[1]"),
            };
            runs.extend(self.latest(sql, &Filter { statuses: vec![status], ..filter.clone() }, most, after).await?);
        }
        Ok(first(runs, most, |a, b| (b.stopped_at, &b.id).cmp(&(a.stopped_at, &a.id))))
    }

    async fn latest(
        &self,
        sql: [&'static str; 2],
        filter: &Filter,
        most: i32,
        after: Option<&Cursor>,
    ) -> sqlx::Result<Vec<Run>> {
        let (tags, before) = (self.rarest_first(filter).await?, time_or(after.map(|it| it.at), "infinity"));
        let query = || self.filtered(sql[usize::from(!tags.is_empty())], filter, &tags);
        self.read_each_shard(|| query().bind(after.map_or("", |it| &it.id)).bind(most).bind(&before)).await
    }

    async fn runs_by_id(&self, filter: &Filter, most: i32, after: Option<&Cursor>) -> sqlx::Result<Vec<Run>> {
        macro_rules! page {
            ($how:ident, $tags:expr, $merge:expr) => {
                as_json!(
                    matching_runs!($how, run_columns!(), concat!($tags, "AND id > $13 ORDER BY id LIMIT $14")),
                    $merge
                )
            };
        }
        let tags = self.rarest_first(filter).await?;
        let sql = match tags.is_empty() {
            false => page!(together, has_tags!(), ""),
            true => page!(apart, "", " ORDER BY id LIMIT $14"),
        };
        let query = || self.filtered(sql, filter, &tags).bind(after.map_or("", |it| &it.id)).bind(most);
        Ok(first(self.read_each_shard(query).await?, most, |a, b| a.id.cmp(&b.id)))
    }

    async fn newest_runs(&self, filter: &Filter, most: i32, after: Option<&Cursor>) -> sqlx::Result<Vec<Run>> {
        macro_rules! page {
            ($function:literal, $more:literal) => {
                as_json!(
                    "SELECT ",
                    run_columns!(),
                    " FROM ",
                    $function,
                    "($1, $2, $3, coalesce($4, '-infinity')::timestamptz, coalesce($5, 'infinity')::timestamptz, $6, $7",
                    $more,
                    ")"
                )
            };
        }
        let sql = match filter.tags.is_empty() {
            true => page!("durable.newest_runs", ""),
            false => page!("durable.newest_tagged_runs", ", $8, $9"),
        };
        let ends = after.map(|it| (it.at, it.id.as_str())).into_iter().chain(filter.before.map(|at| (at, "")));
        let (before_at, before_id) = ends.min().unzip();
        let (keys, values): (Vec<&str>, Vec<&str>) = filter.tags.iter().map(|(key, value)| (&**key, &**value)).unzip();
        let query = || {
            let query = self.query(sql).bind(statuses(filter)).bind(&filter.workflow).bind(&filter.queue);
            let query = query.bind(time(filter.since)).bind(time(before_at)).bind(before_id.unwrap_or_default());
            query.bind(most).bind(&keys).bind(&values)
        };
        let mut runs: Vec<Run> = self.read(query).await?;
        runs.sort_by(|a, b| (b.created_at, &b.id).cmp(&(a.created_at, &a.id)));
        Ok(runs)
    }

    /// This is a statement of its own, because on Citus the runs have come from a function that merges the shards'.
    pub async fn add_tags(&self, runs: &mut [Run]) -> sqlx::Result<()> {
        if runs.is_empty() {
            return Ok(());
        }
        let sql = "SELECT pg_catalog.json_build_array(id, tags)::text FROM durable.workflows w WHERE id = ANY ($1)";
        let ids: Vec<&str> = runs.iter().map(|run| &*run.id).collect();
        let tags = self
            .read_shards_of::<(String, BTreeMap<String, String>)>(Some(&ids), || self.query(sql).bind(&ids))
            .await?;
        let mut tags: HashMap<_, _> = tags.into_iter().collect();
        runs.iter_mut().for_each(|run| run.tags = tags.remove(&run.id).unwrap_or_default());
        Ok(())
    }

    /// It ignores the filter's `problem`.
    pub async fn count_runs(&self, filter: &Filter) -> sqlx::Result<Vec<Count>> {
        macro_rules! counts {
            ($tags:expr) => {
                as_json!(matching_runs!(
                    apart,
                    "name AS workflow, queue, status, pg_catalog.count(*) AS runs",
                    concat!($tags, "GROUP BY status, name, queue")
                ))
            };
        }
        let by_kind = as_json!(
            "SELECT * FROM durable.count_runs($1, $2, $3, coalesce($4, '-infinity')::timestamptz, coalesce($5, 'infinity')::timestamptz)"
        );
        let tags = self.rarest_first(filter).await?;
        let query = |sql| self.filtered(sql, filter, &tags);
        let mut counts: Vec<Count> = if !tags.is_empty() {
            self.read_each_shard(|| query(counts!(has_tags!()))).await?
        } else if filter.id_prefix.is_some() || filter.is_paused || filter.stopped.is_some() {
            self.read_each_shard(|| query(counts!(""))).await?
        } else {
            self.read(|| query(by_kind)).await?
        };
        counts.sort_by(|a, b| {
            (&a.workflow, &a.queue, a.status.as_str()).cmp(&(&b.workflow, &b.queue, b.status.as_str()))
        });
        counts.dedup_by(|next, kept| {
            let is_same = (&next.workflow, &next.queue, &next.status) == (&kept.workflow, &kept.queue, &kept.status);
            kept.runs += if is_same { next.runs } else { 0 };
            is_same
        });
        Ok(counts)
    }
}
