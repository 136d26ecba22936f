//! Reading one run's story.

use jiff::Timestamp;
use serde::Deserialize;

use super::{BULK_TIMEOUT, Store};
use crate::model::admin::{
    ActionRecord, FailedAttempt, FailureInfo, Message, PastRun, Payload, Polling, Published, Run, StepFilter,
};

/// A [`Run`], with the further columns of its row that explain why it is not running.
#[derive(Deserialize)]
pub(crate) struct RunRow {
    #[serde(flatten)]
    pub run: Run,
    pub read_at: Timestamp,
    pub stage: String,
    pub stall: Option<String>,
    pub awaits: Option<Vec<Awaited>>,
}

#[derive(Default, Deserialize)]
pub(crate) struct StepRow {
    pub key: String,
    pub number: Option<u64>,
    pub seen: Option<u64>,
    pub error: Option<FailureInfo>,
    pub refusal: Option<String>,
    pub attempt: Option<u32>,
    pub build: Option<String>,
    pub started_at: Option<Timestamp>,
    pub recorded_at: Option<Timestamp>,
    pub child_id: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct AttemptRow {
    pub key: String,
    #[serde(flatten)]
    pub attempt: FailedAttempt,
}

#[derive(Deserialize)]
pub(crate) struct HeartbeatRow {
    pub key: String,
    pub sent_at: Timestamp,
}

#[derive(Deserialize)]
pub(crate) struct PollingRow {
    pub key: String,
    #[serde(flatten)]
    pub polling: Polling,
}

/// One thing that a waiting run waits for, as its pass stored it in the column `awaits`.
#[derive(Deserialize)]
pub(crate) struct Awaited {
    pub key: String,
    pub message: Option<String>,
    pub deadline: Option<i64>,
}

#[derive(Deserialize)]
pub(crate) struct FaultRow {
    /// In words that can follow "could not".
    pub doing: String,
    pub tries: u32,
    pub error: String,
}

/// What may keep a worker from running a run, apart from the run's own waits.
#[derive(Deserialize)]
pub(crate) struct Blockers {
    /// Whether some live worker knows the run's workflow and serves its queue.
    pub is_served: bool,
    pub holder_is_live: bool,
    /// Whether its queue is paused.
    pub paused: bool,
    pub is_workflow_paused: bool,
    /// The queue's concurrency limits, overall and per key. Each is set only if it has been reached.
    pub concurrency: Option<u32>,
    pub key_concurrency: Option<u32>,
    /// When the queue's rate limits, overall and for the run's key, next have a token. Each is set only if there is no
    /// token now.
    pub token_at: Option<Timestamp>,
    pub key_token_at: Option<Timestamp>,
    pub debounced_until: Option<Timestamp>,
    /// Each rate limit that a step of the run waits for, and when the step is to ask it again.
    pub rate_turns: Vec<(String, Timestamp)>,
}

impl Store {
    pub async fn find_run(&self, id: &str) -> sqlx::Result<Option<RunRow>> {
        let sql = as_json!(
            "SELECT ",
            run_columns!(),
            ", durable.now() AS read_at, stage, stall, awaits::json FROM durable.runs WHERE id = $1"
        );
        let mut found = self.read::<RunRow>(|| self.query(sql).bind(id)).await?.pop();
        self.add_tags(found.as_mut().map(|row| std::slice::from_mut(&mut row.run)).unwrap_or_default()).await?;
        Ok(found)
    }

    /// Reads up to `most` checkpoints, from the highest number down. Those that have no number come first.
    pub async fn steps_of(&self, run: &Run, filter: &StepFilter, most: usize) -> sqlx::Result<Vec<StepRow>> {
        let sql = as_json!(
            "SELECT key, number, seen, error - 'value' AS error, refusal, attempt, build, started_at, recorded_at,
                    CASE WHEN key ~ '(^|/)@child:[^/]*$' THEN output END AS child_id
             FROM durable.checkpoints WHERE workflow_id = $1 AND run_id = $2 AND ($3::bigint IS NULL OR number < $3)
               AND ($5::text IS NULL OR pg_catalog.strpos(pg_catalog.lower(key), $5) > 0)
               AND (NOT $6 OR error IS NOT NULL OR refusal IS NOT NULL)
             ORDER BY number DESC, recorded_at DESC LIMIT $4"
        );
        let before = filter.before.map(|number| i64::try_from(number).unwrap_or(i64::MAX));
        let text = filter.text.as_deref().map(str::to_ascii_lowercase);
        let query = || self.query(sql).bind(&run.id).bind(run.run_id).bind(before).bind(most as i64);
        self.read(|| query().bind(&text).bind(filter.is_failed)).await
    }

    /// The keys of up to 100 steps that have failed attempts, looks or heartbeats, and no checkpoint. Those that are due last come first,
    /// since a step that the workflow has dropped stays here.
    pub async fn open_steps_of(&self, run: &Run, filter: &StepFilter) -> sqlx::Result<Vec<String>> {
        let sql = "
            SELECT pg_catalog.to_json(key)::text FROM durable.failed_attempts a
            WHERE workflow_id = $1 AND run_id = $2 AND ($3::text IS NULL OR pg_catalog.strpos(pg_catalog.lower(key), $3) > 0)
              AND (NOT $4 OR attempt > 0)
              AND NOT EXISTS (SELECT FROM durable.checkpoints c WHERE c.workflow_id = $1 AND c.run_id = $2 AND c.key = a.key)
            GROUP BY key ORDER BY pg_catalog.max(retry_at) DESC, key LIMIT 100";
        let text = filter.text.as_deref().map(str::to_ascii_lowercase);
        self.read(|| self.query(sql).bind(&run.id).bind(run.run_id).bind(&text).bind(filter.is_failed)).await
    }

    /// The last 20 failed attempts at each of these steps.
    pub async fn attempts_of(&self, run: &Run, keys: &[&str]) -> sqlx::Result<Vec<AttemptRow>> {
        let sql = as_json!(
            "SELECT key, attempt, error - 'value' AS error, build, started_at, failed_at, retry_at FROM (
                 SELECT *, pg_catalog.row_number() OVER (PARTITION BY key ORDER BY attempt DESC) AS place
                 FROM durable.failed_attempts WHERE workflow_id = $1 AND run_id = $2 AND key = ANY ($3) AND attempt > 0
             ) AS ranked WHERE place <= 20 ORDER BY key, attempt"
        );
        self.read(|| self.query(sql).bind(&run.id).bind(run.run_id).bind(keys)).await
    }

    /// The looks of those of these steps that have polled and found nothing.
    pub async fn looks_of(&self, run: &Run, keys: &[&str]) -> sqlx::Result<Vec<PollingRow>> {
        let sql = as_json!(
            "SELECT key, error->'looks' AS looks, started_at AS first_look_at, failed_at AS last_look_at, retry_at AS next_look_at
             FROM durable.failed_attempts WHERE workflow_id = $1 AND run_id = $2 AND key = ANY ($3) AND attempt = 0
               AND error->'looks' > '0'"
        );
        self.read(|| self.query(sql).bind(&run.id).bind(run.run_id).bind(keys)).await
    }

    /// The latest heartbeat of each of these steps that has sent one.
    pub async fn heartbeats_of(&self, run: &Run, keys: &[&str]) -> sqlx::Result<Vec<HeartbeatRow>> {
        let sql = as_json!(
            "SELECT key, error->'beat_at' AS sent_at FROM durable.failed_attempts
             WHERE workflow_id = $1 AND run_id = $2 AND key = ANY ($3) AND attempt = 0 AND error ? 'cursor'"
        );
        self.read(|| self.query(sql).bind(&run.id).bind(run.run_id).bind(keys)).await
    }

    pub async fn messages_to(&self, id: &str) -> sqlx::Result<Vec<Message>> {
        let sql = as_json!(
            "SELECT m.id, m.name, least(m.sent_at, '9999-01-01Z') AS sent_at, m.takers > 0 AS received, m.rejection, m.answered_at
             FROM durable.messages m JOIN durable.runs r ON r.id = m.workflow_id AND r.origin = m.origin
             WHERE m.workflow_id = $1 AND NOT pg_catalog.starts_with(m.name, '@child:') ORDER BY m.id DESC LIMIT 100"
        );
        Ok(self.read(|| self.query(sql).bind(id)).await?.into_iter().rev().collect())
    }

    /// The latest progress on each of up to 20 topics. It skips through the index, since a topic may have any number of values.
    pub async fn progress_of(&self, id: &str) -> sqlx::Result<Vec<Published>> {
        let sql = as_json!(
            "SELECT topic, key, published_at FROM durable.updates
             WHERE workflow_id = $1 AND origin = (SELECT origin FROM durable.runs WHERE id = $1) AND ($2::text IS NULL OR topic < $2)
             ORDER BY topic DESC, place DESC LIMIT 1"
        );
        let mut found = Vec::<Published>::new();
        while found.len() < 20
            && let Some(next) =
                self.read(|| self.query(sql).bind(id).bind(found.first().map(|it| &it.topic))).await?.pop()
        {
            found.insert(0, next);
        }
        Ok(found)
    }

    /// The last 100, the latest first.
    pub async fn past_runs_of(&self, id: &str) -> sqlx::Result<Vec<PastRun>> {
        let sql = as_json!(
            "SELECT run_id, continued_at FROM durable.kept_histories WHERE workflow_id = $1 ORDER BY continued_at DESC LIMIT 100"
        );
        self.read(|| self.query(sql).bind(id)).await
    }

    pub async fn actions_on(&self, id: &str) -> sqlx::Result<Vec<ActionRecord>> {
        let sql =
            as_json!("SELECT * FROM durable.interventions WHERE workflow_id = $1 ORDER BY acted_at DESC LIMIT 100");
        Ok(self.read(|| self.query(sql).bind(id)).await?.into_iter().rev().collect())
    }

    pub async fn blockers_of(&self, RunRow { run, .. }: &RunRow) -> sqlx::Result<Blockers> {
        let sql = as_json!(
            "SELECT EXISTS (SELECT FROM durable.workers w WHERE durable.serves(w, $2, $3)) AS is_served,
                    EXISTS (SELECT FROM durable.workers WHERE pg_catalog.to_hex(id) = $5 AND expires_at >= durable.now())
                        AS holder_is_live,
                    q.paused IS TRUE AS paused, EXISTS (SELECT FROM durable.paused_workflows WHERE name = $2) AS is_workflow_paused,
                    CASE WHEN durable.room(q, durable.holders()) <= 0 THEN q.concurrency END AS concurrency,
                    CASE WHEN durable.key_is_full(q, $4, durable.holders()) THEN q.key_concurrency END AS key_concurrency,
                    (SELECT t FROM durable.next_token('@' || $3, '', q.rate) t WHERE t > durable.now()) AS token_at,
                    (SELECT t FROM durable.next_token('@' || $3, '=' || $4, q.key_rate) t WHERE t > durable.now()) AS key_token_at,
                    (SELECT pg_catalog.min(least(due_at, '9999-01-01Z')) FROM durable.debounces WHERE workflow_id = $1)
                        AS debounced_until,
                    ARRAY(SELECT pg_catalog.json_build_array(scope, pg_catalog.min(turn_at)) FROM durable.rate_turns
                          WHERE workflow_id = $1 AND turn_at > durable.now() GROUP BY scope) AS rate_turns
             FROM (SELECT) AS one LEFT JOIN durable.queue_rules q ON q.name = $3"
        );
        let query = || {
            self.query(sql).bind(&run.id).bind(&run.workflow).bind(&run.queue).bind(&run.limit_key).bind(&run.worker)
        };
        self.read_one(query).await
    }

    /// What the engine keeps failing to do for this run: in its pass, or as deferred work.
    pub async fn faults_of(&self, run: &Run) -> sqlx::Result<Vec<FaultRow>> {
        let sql = as_json!(
            "WITH run AS MATERIALIZED (SELECT token, origin FROM durable.runs WHERE id = $1)
             SELECT doing, tries, error FROM durable.faults WHERE workflow_id = $1 AND token = (SELECT token FROM run)
             UNION ALL
             SELECT durable.purpose_of(kind, subject), tries, error FROM durable.deferred
             WHERE workflow_id = $1 AND origin = (SELECT origin FROM run) AND tries > 1 LIMIT 10"
        );
        self.read(|| self.query(sql).bind(&run.id)).await
    }

    pub async fn payload_of(&self, run: &Run, which: &Payload) -> sqlx::Result<Option<String>> {
        const INPUT: &str = "SELECT input::text FROM durable.inputs WHERE workflow_id = $1 AND run_id = $2";
        const RESULT: &str =
            "SELECT coalesce(output, error)::text FROM durable.results WHERE workflow_id = $1 AND run_id = $2";
        const STEP: &str = "SELECT coalesce(output, error)::text FROM durable.checkpoints WHERE workflow_id = $1 AND run_id = $2 AND key = $3";
        const MESSAGE: &str =
            "SELECT coalesce(payload, error)::text FROM durable.messages WHERE workflow_id = $1 AND id = $2";
        const ANSWER: &str =
            "SELECT coalesce(answer, refusal)::text FROM durable.messages WHERE workflow_id = $1 AND id = $2";
        const PROGRESS: &str = "
            SELECT value::text FROM durable.updates
            WHERE workflow_id = $1 AND origin = (SELECT origin FROM durable.runs WHERE id = $1) AND topic = $2 ORDER BY place DESC LIMIT 1";
        let of_run = |sql| self.query(sql).bind(&run.id);
        let query = || match which {
            Payload::Input => of_run(INPUT).bind(run.run_id),
            Payload::Result => of_run(RESULT).bind(run.run_id),
            Payload::Step(key) => of_run(STEP).bind(run.run_id).bind(key),
            Payload::PastStep(run_id, key) => of_run(STEP).bind(run_id).bind(key),
            Payload::Message(id) => of_run(MESSAGE).bind(id.cast_signed()),
            Payload::Answer(id) => of_run(ANSWER).bind(id.cast_signed()),
            Payload::Progress(topic) => of_run(PROGRESS).bind(topic),
        };
        Ok(self.retry_briefly(|| self.admin.column(BULK_TIMEOUT, query())).await?.pop().flatten())
    }
}
