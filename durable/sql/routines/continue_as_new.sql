-- Continuing a run as new.

-- Queues the run again under the same id, with a new run_id, a new input and no history. Returns false if the token is
-- stale. The old history is deleted, unless the workflow `keeps_history`.
CREATE OR REPLACE FUNCTION durable.continue_run_with(held_id text, held_token bigint, new_input jsonb, keeps_history boolean)
RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    moment     timestamptz := durable.now();
    old        record;
    new_run_id uuid := gen_random_uuid();
    old_input  jsonb;
BEGIN
    PERFORM durable.lock_shard(held_id);
    SELECT run_id, origin INTO old FROM durable.runs WHERE id = held_id AND token = held_token FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM durable.stop_children(held_id, old.origin, '@cancel');
    UPDATE durable.runs
    SET run_id = new_run_id, status = 'queued', due_at = durable.now(), worker = NULL, token = NULL, cut_short = false,
        refused_by = NULL, crashes = 0, on_trial = false, trace = NULL, awaits = NULL
    WHERE id = held_id;
    PERFORM durable.note_key_changes(ARRAY[held_id]);
    INSERT INTO durable.inputs (workflow_id, run_id, input) VALUES (held_id, new_run_id, new_input);

    IF keeps_history THEN
        SELECT input INTO old_input FROM durable.inputs WHERE workflow_id = held_id AND run_id = old.run_id;
        INSERT INTO durable.kept_histories (workflow_id, run_id, origin, input, continued_at)
        VALUES (held_id, old.run_id, old.origin, old_input, moment);
        PERFORM durable.commit_as_one();
    END IF;

    -- The first input stays, since it is what a repeated start is compared with.
    DELETE FROM durable.inputs WHERE workflow_id = held_id AND run_id = old.run_id AND run_id <> old.origin;
    DELETE FROM durable.rate_turns WHERE workflow_id = held_id;
    DELETE FROM durable.unrecorded WHERE workflow_id = held_id;
    -- A cancellation stays unless the workflow has seen one.
    DELETE FROM durable.messages
    WHERE workflow_id = held_id AND origin = old.origin AND name = '@cancel' AND sent_at <= moment AND EXISTS (
        SELECT 1 FROM durable.messages c
        WHERE c.workflow_id = held_id AND c.origin = old.origin AND c.name = '@cancel' AND c.takers > 0);
    IF keeps_history THEN
        -- No checkpoint has this run_id, so only the results of children that nobody awaits any more are deleted.
        PERFORM durable.erase_records(held_id, old.origin, gen_random_uuid(), 'history', 1000);
    ELSIF durable.has_long_history(held_id) THEN
        PERFORM durable.defer(held_id, old.origin, 'history', old.run_id::text);
    ELSE
        PERFORM durable.erase_records(held_id, old.origin, old.run_id, 'history', 1000);
    END IF;
    RETURN true;
END $$;

-- What workers of format 1 call.
CREATE OR REPLACE FUNCTION durable.continue_run(held_id text, held_token bigint, new_input jsonb) RETURNS boolean
LANGUAGE sql RETURN durable.continue_run_with(held_id, held_token, new_input, false);

-- Has a batch of the histories deleted that have been kept for longer than `age`, and returns how many.
CREATE OR REPLACE FUNCTION durable.purge_histories(age interval) RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    purged integer;
BEGIN
    WITH expired AS (
        DELETE FROM durable.kept_histories WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM durable.kept_histories WHERE continued_at < durable.now() - age
            ORDER BY continued_at LIMIT 100 FOR UPDATE SKIP LOCKED))
        RETURNING workflow_id, origin, run_id
    )
    SELECT count(durable.defer(workflow_id, origin, 'history', run_id::text)::text) INTO purged FROM expired;
    RETURN purged;
END $$;
