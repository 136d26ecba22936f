//! Reading workers, workflows, queues, schedules, and the state of the database.

use serde::Deserialize;

use super::Store;
use super::listing::time;
use crate::model::admin::{Count, QueueInfo, RateLimitInfo, Run, RunningStep, ScheduleInfo, WorkerInfo};

/// What a checkup needs to know about the server and the schema.
#[derive(Deserialize)]
pub(crate) struct DatabaseInfo {
    pub version: u32,
    pub server: String,
    pub is_distributed: bool,
    pub dead_rows: u64,
    pub live_rows: u64,
    /// How many seconds the oldest transaction has been open, and whose it is.
    pub oldest: Option<(u64, String)>,
}

/// The two rates of a queue or a rate limit, each as an object.
macro_rules! rates {
    () => {
        "CASE WHEN rate > 0 THEN pg_catalog.json_build_object('most', rate, 'seconds', extract(epoch FROM rate_period)) END AS rate,
         CASE WHEN rate_per_key > 0
              THEN pg_catalog.json_build_object('most', rate_per_key, 'seconds', extract(epoch FROM rate_per_key_period))
         END AS rate_per_key"
    };
}

const DATABASE_INFO: &str = as_json!(
    "SELECT (SELECT pg_catalog.max(version) FROM durable.migrations) AS version,
            pg_catalog.split_part(pg_catalog.current_setting('server_version'), ' ', 1) AS server,
            durable.is_distributed(),
            pg_catalog.pg_stat_get_dead_tuples('durable.runs'::regclass) AS dead_rows,
            pg_catalog.pg_stat_get_live_tuples('durable.runs'::regclass) AS live_rows,
            (SELECT pg_catalog.json_build_array(greatest(extract(epoch FROM durable.now() - began)::bigint, 0), whose) FROM (
                 SELECT xact_start, 'that of the backend ' || pid FROM pg_catalog.pg_stat_activity
                 WHERE datname = pg_catalog.current_database() AND backend_type = 'client backend'
                   AND pid <> pg_catalog.pg_backend_pid() AND xact_start IS NOT NULL
                 UNION ALL
                 SELECT prepared, 'the prepared transaction ' || gid FROM pg_catalog.pg_prepared_xacts
                 WHERE database = pg_catalog.current_database()
             ) AS open (began, whose) ORDER BY began LIMIT 1) AS oldest"
);

impl Store {
    pub async fn list_workers(&self) -> sqlx::Result<Vec<WorkerInfo>> {
        let sql = as_json!(
            "SELECT pg_catalog.to_hex(id) AS id, host, pid, build, workflows, queues, concurrency, started_at, expires_at,
                    expires_at >= durable.now() AS is_live
             FROM durable.workers ORDER BY started_at"
        );
        self.read(|| self.query(sql)).await
    }

    /// How many runs each worker is working on. A worker may have several counts, which add up.
    pub async fn worker_loads(&self) -> sqlx::Result<Vec<(String, u64)>> {
        let sql = "
            SELECT pg_catalog.json_build_array(pg_catalog.to_hex(worker), pg_catalog.count(*))::text FROM durable.runs
            WHERE worker IS NOT NULL AND status = 'running' GROUP BY worker";
        self.read_each_shard(|| self.query(sql)).await
    }

    /// Those of these counts whose workflow and queue no live worker serves.
    pub async fn unserved(&self, counts: &[Count]) -> sqlx::Result<Vec<Count>> {
        let sql = "
            SELECT (place - 1)::text FROM unnest($1::text[], $2::text[]) WITH ORDINALITY AS given (workflow, queue, place)
            WHERE NOT EXISTS (SELECT FROM durable.workers w WHERE durable.serves(w, workflow, queue)) ORDER BY place";
        let (workflows, queues): (Vec<&str>, Vec<&str>) = counts.iter().map(|it| (&*it.workflow, &*it.queue)).unzip();
        let places: Vec<usize> = self.read(|| self.query(sql).bind(&workflows).bind(&queues)).await?;
        Ok(places.into_iter().filter_map(|place| counts.get(place).cloned()).collect())
    }

    /// The attempts that have been running for over a second, the oldest first: those of one run, or of all.
    pub async fn running_steps(&self, of: Option<&Run>, most: usize) -> sqlx::Result<Vec<RunningStep>> {
        let sql = as_json!(
            "SELECT *, pg_catalog.date_part('epoch', durable.now() - started_at) AS seconds FROM durable.running_steps
             WHERE $1::text IS NULL OR workflow_id = $1 AND worker = $2 ORDER BY started_at, workflow_id, key LIMIT $3"
        );
        let (id, worker) = (of.map(|run| &run.id), of.and_then(|run| run.worker.as_ref()));
        self.read(|| self.query(sql).bind(id).bind(worker).bind(most as i64)).await
    }

    pub async fn paused_workflows(&self) -> sqlx::Result<Vec<String>> {
        self.read(|| self.query("SELECT pg_catalog.to_json(name)::text FROM durable.paused_workflows")).await
    }

    /// A count for each workflow and queue that has waiting runs. It may be left at zero, since they need not be counted.
    pub async fn waiting_kinds(&self) -> sqlx::Result<Vec<Count>> {
        let sql =
            as_json!("SELECT name AS workflow, queue, status, 0 AS runs FROM durable.kinds() WHERE status = 'waiting'");
        self.read(|| self.query(sql)).await
    }

    /// For how many seconds the first in line of each of these workflows' runs has been due, if one is.
    pub async fn oldest_due(&self, workflows: &[&str]) -> sqlx::Result<Vec<(String, f64)>> {
        let sql = "SELECT pg_catalog.json_build_array(workflow, seconds)::text FROM durable.oldest_due($1)";
        self.read(|| self.query(sql).bind(workflows)).await
    }

    pub async fn list_queues(&self) -> sqlx::Result<Vec<QueueInfo>> {
        let sql = as_json!(
            "SELECT name, paused, concurrency, concurrency_per_key, keeps_slots, ",
            rates!(),
            " FROM durable.queues"
        );
        self.read(|| self.query(sql)).await
    }

    pub async fn list_rate_limits(&self) -> sqlx::Result<Vec<RateLimitInfo>> {
        self.read(|| self.query(as_json!("SELECT name, ", rates!(), " FROM durable.rate_limits ORDER BY name"))).await
    }

    pub async fn list_schedules(&self) -> sqlx::Result<Vec<ScheduleInfo>> {
        let sql = as_json!(
            "SELECT name, timing, zone, missed, overlap, workflow, queue, paused, next_at FROM durable.timetables ORDER BY name"
        );
        self.read(|| self.query(sql)).await
    }

    /// The names of up to ten schedules whose next tick has been due for a minute, and is not waiting for an earlier run.
    pub async fn overdue_schedules(&self) -> sqlx::Result<Vec<String>> {
        let sql = "
            SELECT pg_catalog.to_json(name)::text FROM durable.timetables
            WHERE next_at < durable.now() - interval '1 minute' AND NOT (overlap IN ('wait', 'cancel') AND durable.has_unfinished_tick(name))
            ORDER BY next_at LIMIT 10";
        self.read(|| self.query(sql)).await
    }

    /// Counts, for each interval from `since` on, the runs that were `created` and those that ended with each status.
    /// It also counts the runs that are `unfinished` now. Each row has the interval's index, what was counted, and the
    /// count.
    pub async fn count_activity(&self, since: i64, length: i64) -> sqlx::Result<Vec<(usize, String, u64)>> {
        let sql = "SELECT pg_catalog.json_build_array(number, what, runs)::text FROM durable.count_activity($1::timestamptz, $2)";
        self.read(|| self.query(sql).bind(time(Some(since))).bind(length as f64 / 1e6)).await
    }

    pub async fn database_info(&self) -> sqlx::Result<DatabaseInfo> {
        self.read_one(|| self.query(DATABASE_INFO)).await
    }
}
