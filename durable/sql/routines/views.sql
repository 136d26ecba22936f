-- The engine's private views. Most select the rows of one partial index on runs, which migrations/0001/runs.sql
-- defines, and must keep that index's predicate.
--
-- Replacing a view locks it. So the views are together in one file that seldom changes, in the order in which a claim
-- reads them.

-- The runs with a mismatch. `addressee` is where a run is handed off to, and is empty while the run is stalled.
CREATE OR REPLACE VIEW durable.misfits AS
SELECT id, coalesce(offered_as, '') AS addressee, name, queue, refused_by FROM durable.runs
WHERE stall IS NOT NULL AND refused_by IS NOT NULL;

-- The ready queues of the runs that need no slot of a limit key. It includes the runs that are not due yet.
CREATE OR REPLACE VIEW durable.plain_runs AS
SELECT id, coalesce(offered_as, name) AS name, queue, limit_key, priority, stage, due_at, started_at, holds_children FROM durable.runs
WHERE due_at IS NOT NULL AND (limit_key IS NULL OR stage IN ('keeping', 'borrowing'));

-- The same for the runs that do need a slot of their limit key.
CREATE OR REPLACE VIEW durable.keyed_runs AS
SELECT id, coalesce(offered_as, name) AS name, queue, limit_key, priority, stage, due_at, started_at FROM durable.runs
WHERE due_at IS NOT NULL AND limit_key IS NOT NULL AND stage IN ('new', 'begun');

-- The unfinished runs that keep a slot, or borrow one that is kept.
CREATE OR REPLACE VIEW durable.slot_keepers AS
SELECT queue, coalesce(limit_key, '') AS limit_key, slot_of FROM durable.runs WHERE slot_of IS NOT NULL AND finished_at IS NULL;

-- The runs that have not started and have no due time. Such a run is held back until something makes it due: the end of
-- its debounce, its turn in a schedule that allows no overlap, a cancellation or a resume.
CREATE OR REPLACE VIEW durable.held_back AS
SELECT id, origin, schedule, scheduled_for FROM durable.runs WHERE status = 'waiting' AND due_at IS NULL AND started_at IS NULL;

CREATE OR REPLACE VIEW durable.ticks_held_back AS SELECT * FROM durable.held_back WHERE schedule IS NOT NULL;

-- The unfinished runs of schedules that are not held back.
CREATE OR REPLACE VIEW durable.ticks_under_way AS SELECT * FROM durable.runs
WHERE schedule IS NOT NULL AND finished_at IS NULL AND (due_at IS NOT NULL OR started_at IS NOT NULL);

-- Messages, with the columns of the type delivery first. A large payload is left out.
CREATE OR REPLACE VIEW durable.messages_to_read AS
SELECT id, name, durable.micros(sent_at) AS sent_at,
       CASE WHEN pg_column_size(payload) < 2000 THEN payload::text END AS payload, error::text,
       workflow_id, origin, takers, noticed, rejection
FROM durable.messages;
