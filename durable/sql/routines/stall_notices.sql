-- Telling an application's hooks of the runs that stall. Often no pass is there to do so, as when a run's workers keep dying. So whatever
-- stalls a run leaves a notice, which a worker with hooks for that workflow takes. A run has at most one.

-- Leaves a notice for each of these runs that is stalled, and that the caller has locked. This also notes when it stalled, in a column
-- that only a claim has any other use for.
CREATE OR REPLACE FUNCTION durable.note_stalls(ids text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    moment constant timestamptz := durable.now();
    run    record;
BEGIN
    FOR run IN SELECT id, name FROM durable.read_runs(ids) WHERE status || '' = 'stalled' LOOP
        UPDATE durable.runs SET was_due_at = moment WHERE id = run.id;
        -- The update locks an earlier notice, which would otherwise be taken, and thrown away, before this stall can be seen.
        INSERT INTO durable.stall_notices (workflow_id, name) VALUES (run.id, run.name) ON CONFLICT (workflow_id) DO UPDATE SET name = run.name;
    END LOOP;
END $$;

-- Deletes a batch of the notices for these workflows, and returns a row for each. `reason` is null if its run is no longer stalled.
CREATE OR REPLACE FUNCTION durable.take_stall_notices(names text[]) RETURNS TABLE (id text, workflow text, reason text) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    wanted text;
BEGIN
    FOR wanted, workflow IN
        DELETE FROM durable.stall_notices WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM durable.stall_notices WHERE name = ANY (names) AND durable.is_shard_open(workflow_id) LIMIT 16 FOR UPDATE SKIP LOCKED))
        RETURNING workflow_id, name
    LOOP
        id := wanted;
        PERFORM durable.await_node(wanted);
        SELECT CASE WHEN r.status = 'stalled' THEN r.stall END INTO reason FROM durable.runs r WHERE r.id = wanted;
        RETURN NEXT;
    END LOOP;
END $$;
