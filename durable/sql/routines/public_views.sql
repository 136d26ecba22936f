-- The views that applications may read. They are public, so a column can be added at the end, and never removed.

-- One row for each run, with its input, its result and its tags. No index serves a condition on `tags`, which is what the view tags is for.
CREATE OR REPLACE VIEW durable.workflows AS
SELECT r.id, r.run_id, r.name, r.status, i.input, o.output, o.error,
       r.queue, CASE WHEN r.status = 'stalled' THEN r.stall END AS stall_reason,
       r.created_at, r.started_at, r.due_at, r.finished_at, r.parent_id,
       r.limit_key, r.priority, r.schedule, r.scheduled_for,
       jsonb_strip_nulls(coalesce((
           SELECT jsonb_object_agg(t.key, t.value ORDER BY t.set_at, t.id) FROM durable.tag_values t
           WHERE t.workflow_id = r.id AND t.origin = r.origin GROUP BY t.workflow_id), '{}')) AS tags,
       (r.offered_as = '@paused' AND r.finished_at IS NULL) IS TRUE AS paused,
       CASE WHEN r.status = 'stalled' THEN coalesce(r.was_due_at, r.started_at) ELSE r.finished_at END AS stopped_at
FROM durable.runs r
LEFT JOIN durable.inputs i ON i.workflow_id = r.id AND i.run_id = r.run_id
LEFT JOIN durable.results o ON o.workflow_id = r.id AND o.run_id = r.run_id;

-- One row for each tag of each run. An index gives the runs that have a key and a value, in the order of `created_at`, which is the run's.
-- Without the CASE, the planner would expect hardly any row to match in both its id and its origin, and would sort them all.
CREATE OR REPLACE VIEW durable.tags AS
SELECT t.workflow_id, t.key, t.value, t.created_at FROM durable.tag_values t
JOIN durable.runs r ON r.id = t.workflow_id AND CASE WHEN r.origin = t.origin THEN true END
WHERE t.value IS NOT NULL AND NOT EXISTS (
    SELECT FROM durable.tag_values later
    WHERE later.workflow_id = t.workflow_id AND later.origin = t.origin AND later.key = t.key AND (later.set_at, later.id) > (t.set_at, t.id));

-- The unfinished runs whose workflow and queue no live worker serves.
CREATE OR REPLACE VIEW durable.unserved AS
SELECT id, name, queue, status, created_at FROM durable.runs r
WHERE finished_at IS NULL AND NOT EXISTS (
    SELECT FROM (SELECT expires_at, workflows, queues FROM durable.workers) w
    WHERE durable.worker_serves(w.expires_at, w.workflows, w.queues, r.name, r.queue));

-- The checkpoints of each run. The stored build of one that lay in its run's past ends in " (late)" or " (skipped)", and that of
-- one that a retry or a fork has kept out of order in " (kept)".
CREATE OR REPLACE VIEW durable.steps AS
SELECT c.workflow_id, c.key, c.output, c.error,
       c.refusal, c.number, c.attempt, regexp_replace(c.build, ' [(](late|skipped|kept)[)]$', '') AS build, c.started_at, c.recorded_at,
       CASE substring(c.build FROM ' [(](late|skipped)[)]$') WHEN 'late' THEN 'ran' WHEN 'skipped' THEN 'skipped' END AS late
FROM durable.checkpoints c
JOIN durable.runs r ON r.id = c.workflow_id AND r.run_id = c.run_id;

-- What runs were before they continued as new, for the workflows that keep their history.
CREATE OR REPLACE VIEW durable.past_runs AS
SELECT workflow_id, run_id, input, continued_at FROM durable.kept_histories;

CREATE OR REPLACE VIEW durable.past_steps AS
SELECT c.workflow_id, c.run_id, c.key, c.output, c.error,
       c.number, c.attempt, regexp_replace(c.build, ' [(](late|skipped|kept)[)]$', '') AS build, c.started_at, c.recorded_at,
       CASE substring(c.build FROM ' [(](late|skipped)[)]$') WHEN 'late' THEN 'ran' WHEN 'skipped' THEN 'skipped' END AS late
FROM durable.checkpoints c
JOIN durable.kept_histories k ON k.workflow_id = c.workflow_id AND k.run_id = c.run_id;

-- The failed attempts at each step. A step's final failure is in the view steps instead, until the run is retried.
CREATE OR REPLACE VIEW durable.attempts AS
SELECT a.workflow_id, a.key, a.attempt, a.error, regexp_replace(a.build, ' [(]late[)]$', '') AS build,
       a.started_at, a.failed_at, a.retry_at
FROM durable.failed_attempts a
JOIN durable.runs r ON r.id = a.workflow_id AND r.run_id = a.run_id
WHERE a.attempt > 0;

CREATE OR REPLACE VIEW durable.signals AS
SELECT m.workflow_id, m.name, m.payload, m.dedupe_key, m.sent_at,
       CASE WHEN m.rejection IS NOT NULL THEN 'rejected' WHEN m.takers > 0 THEN 'received' ELSE 'unread' END AS status,
       m.rejection
FROM durable.messages m
JOIN durable.runs r ON r.id = m.workflow_id AND r.origin = m.origin
WHERE NOT starts_with(m.name, '@') AND m.name NOT LIKE '% (request)' AND (m.payload IS NULL AND starts_with(m.dedupe_key, '@auto:')) IS NOT TRUE;

CREATE OR REPLACE VIEW durable.requests AS
SELECT m.workflow_id, left(m.name, -length(' (request)')) AS name, m.payload, m.dedupe_key, m.sent_at,
       CASE WHEN m.rejection IS NOT NULL THEN 'rejected' WHEN m.answer IS NOT NULL THEN 'answered' WHEN m.refusal IS NOT NULL THEN 'refused'
            WHEN m.takers > 0 THEN 'accepted' ELSE 'unread' END AS status,
       m.answer, m.refusal, m.rejection, m.answered_at
FROM durable.messages m
JOIN durable.runs r ON r.id = m.workflow_id AND r.origin = m.origin
WHERE m.name LIKE '% (request)';

CREATE OR REPLACE VIEW durable.progress AS
SELECT u.workflow_id, u.topic, u.place AS cursor, u.value, u.key, u.attempt, u.sequence, u.restarts, u.published_at
FROM durable.updates u
JOIN durable.runs r ON r.id = u.workflow_id AND r.origin = u.origin;

-- The audit log of operators' actions.
CREATE OR REPLACE VIEW durable.actions AS
SELECT workflow_id, action, subject, related_id, operator, reason, acted_at FROM durable.interventions;

-- The same for queues, schedules and workflows, and for bulk actions. One of those is abandoned if its process has gone silent.
CREATE OR REPLACE VIEW durable.fleet_actions AS
SELECT id, kind, name, action, subject, operator, reason, acted_at,
       coalesce(ended_as, CASE WHEN progressed_at < durable.now() - interval '30 seconds' THEN 'abandoned' WHEN total >= 0 THEN 'running' END) AS state,
       total, done, refused, stopped_by, error
FROM durable.fleet_interventions;

-- The attempts that live workers have been running for over a second.
CREATE OR REPLACE VIEW durable.running_steps AS
SELECT a.workflow_id, a.workflow, a.key, a.attempt, a.started_at, to_hex(a.worker) AS worker, a.is_interrupted AS interrupted
FROM durable.long_attempts a JOIN durable.workers w ON w.id = a.worker AND w.expires_at >= durable.now();

CREATE OR REPLACE VIEW durable.queues AS
SELECT name, paused, concurrency, key_concurrency AS concurrency_per_key, keeps_slots,
       (rate).most AS rate, (rate).period AS rate_period,
       (key_rate).most AS rate_per_key, (key_rate).period AS rate_per_key_period
FROM durable.queue_rules;

CREATE OR REPLACE VIEW durable.rate_limits AS
SELECT name, (rate).most AS rate, (rate).period AS rate_period,
       (key_rate).most AS rate_per_key, (key_rate).period AS rate_per_key_period
FROM durable.rate_rules;

CREATE OR REPLACE VIEW durable.schedules AS
SELECT name, timing, zone, missed, grace, overlap, workflow, input, queue, limit_key, priority, deadline, paused, next_at
FROM durable.timetables;
