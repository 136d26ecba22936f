-- The state of each run, as docs/architecture.md names them. It is null for a row that is in no legal state, so
--
--     SELECT id FROM durable.run_states WHERE state IS NULL
--
-- finds what a bug or an edit by hand has broken. The engine does not read this. The tests do, whenever one ends.
CREATE OR REPLACE VIEW durable.run_states AS
SELECT r.id, CASE
    -- What holds in every state.
    WHEN (    (worker IS NULL) = (token IS NULL)
          AND num_nulls(parent_id, parent_origin, tie) IN (0, 3)
          AND coalesce(tie IN ('attached', 'shielded', 'detached'), true)
          AND CASE stage WHEN 'new' THEN slot_of IS NULL AND worker IS NULL
                         WHEN 'begun' THEN slot_of IS NULL
                         WHEN 'keeping' THEN slot_of = r.origin AND started_at IS NOT NULL
                         WHEN 'borrowing' THEN slot_of <> r.origin END
          AND i.workflow_id IS NOT NULL
          AND (finished_at IS NULL) = (o.workflow_id IS NULL)
         ) IS NOT TRUE THEN NULL

    WHEN finished_at IS NOT NULL THEN CASE
        WHEN num_nonnulls(worker, due_at, stall, addressee) > 0 THEN NULL
        WHEN status = 'completed' AND o.output IS NOT NULL AND o.error IS NULL THEN 'completed'
        WHEN status IN ('failed', 'cancelled') AND o.output IS NULL AND o.error IS NOT NULL THEN status
    END

    WHEN worker IS NOT NULL THEN CASE
        WHEN started_at IS NULL OR num_nonnulls(due_at, stall, addressee) > 0 THEN NULL
        WHEN status = 'running' THEN 'running'
        WHEN status = 'waiting' THEN 'waiting in memory'
    END

    -- From here on, the run is unfinished and nobody holds it.
    WHEN on_trial THEN NULL

    WHEN stall IS NOT NULL THEN CASE
        WHEN started_at IS NULL THEN NULL
        WHEN status = 'queued' AND num_nulls(due_at, refused_by, offered_as) = 0 THEN 'handed off'
        WHEN status <> 'stalled' OR num_nonnulls(due_at, addressee) > 0 THEN NULL
        WHEN refused_by IS NULL THEN 'stalled'
        ELSE 'mismatched'
    END

    WHEN num_nonnulls(refused_by, addressee) > 0 THEN NULL
    WHEN status = 'queued' AND due_at IS NOT NULL THEN 'queued'
    WHEN status = 'queued' AND tie IN ('attached', 'shielded') THEN 'behind its parent'
    -- Something must be there to release it.
    WHEN h.id IS NOT NULL THEN CASE
        WHEN r.schedule IS NOT NULL OR r.id IN (SELECT workflow_id FROM durable.debounces) THEN 'held back'
    END
    WHEN status = 'waiting' AND started_at IS NULL THEN 'delayed'
    WHEN status = 'waiting' THEN 'suspended'
END AS state
-- A run may be paused in any state.
FROM (SELECT *, nullif(offered_as, '@paused') AS addressee FROM durable.runs) r
LEFT JOIN durable.inputs i ON i.workflow_id = r.id AND i.run_id = r.run_id
LEFT JOIN durable.results o ON o.workflow_id = r.id AND o.run_id = r.run_id
LEFT JOIN durable.held_back h ON h.id = r.id;
