-- Taking over the runs of workers that have lost their lease, and detecting crash loops.

-- The workers that hold runs and have no lease. The leases are read after the holders, so that a worker which has only
-- just started is found with its lease.
CREATE OR REPLACE FUNCTION durable.departed() RETURNS SETOF bigint LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    holders bigint[] := durable.holders();
BEGIN
    RETURN QUERY SELECT holder FROM unnest(holders) AS holder WHERE NOT EXISTS (SELECT 1 FROM durable.workers WHERE id = holder);
END $$;

-- The reason with which a crash loop stalls a run.
CREATE OR REPLACE FUNCTION durable.blame(crashes integer) RETURNS text LANGUAGE sql STABLE RETURN format(
    'its worker died %s times in a row before it recorded anything more, so it may be what takes the process down. '
    'Look in its next step for an abort, a stack overflow or too much memory, then resume', crashes);

-- Queues some of the runs of departed workers again, and returns their ids. A shard routine.
--
-- If those workers have died, any of their running runs may be the cause, so the death is counted against each. From
-- `suspect_at` deaths in a row with no progress, a run gets monitored passes, and only deaths during those count. At
-- `stall_at` deaths it is stalled.
CREATE OR REPLACE FUNCTION durable.requeue_held(departed bigint[], have_died boolean, suspect_at integer, stall_at integer, most integer)
RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    ids text[] := ARRAY(SELECT id FROM durable.runs WHERE worker = ANY (departed) LIMIT most FOR UPDATE SKIP LOCKED);
BEGIN
    UPDATE durable.runs r SET (crashes, progress) = (
        SELECT CASE WHEN records = r.progress THEN r.crashes + 1 ELSE 1 END, records FROM durable.records_of(r.id, r.run_id) AS records)
    WHERE have_died AND id = ANY (ids) AND status = 'running' AND (crashes < suspect_at OR on_trial);

    UPDATE durable.runs
    SET status = CASE WHEN crashes < stall_at THEN 'queued' ELSE 'stalled' END,
        due_at = CASE WHEN crashes < stall_at THEN created_at END,
        stall = CASE WHEN crashes >= stall_at THEN durable.blame(crashes) END,
        worker = NULL, token = NULL, refused_by = NULL, cut_short = true, on_trial = false
    WHERE id = ANY (ids);
    RETURN QUERY SELECT unnest(ids);
END $$;

-- Does that for a batch of the runs. Returns how many, and whether some are left.
CREATE OR REPLACE FUNCTION durable.requeue_runs(
    departed bigint[], have_died boolean, suspect_at integer, stall_at integer, OUT requeued integer, OUT some_locked boolean
) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    ids text[] := ARRAY(SELECT * FROM durable.requeue_held(departed, have_died, suspect_at, stall_at, 100));
BEGIN
    PERFORM durable.note_stalls(ids), durable.note_key_changes(ids), durable.forget_attempts(departed);
    requeued := cardinality(ids);
    some_locked := departed && durable.holders();
END $$;

-- How many checkpoints and failed attempts a run has, or -1 if they are too many to count. Crash-loop detection takes a
-- change in this number as progress. A monitored pass reports its progress itself, so a long run that makes some is not stalled.
-- A step's look counts for more than all those rows, since it may delete some of them. So does a heartbeat that moves its cursor.
CREATE OR REPLACE FUNCTION durable.records_of(of_id text, of_run_id uuid) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT CASE WHEN count(*) > 1000 THEN -1 ELSE count(*) + 1001 * coalesce(sum(looks), 0) END FROM (
            SELECT NULL::bigint AS looks FROM durable.checkpoints WHERE workflow_id = of_id AND run_id = of_run_id
            UNION ALL
            SELECT CASE WHEN attempt = 0 THEN (error->>'looks')::bigint + coalesce((error->>'digest')::bigint, 0) END
            FROM durable.failed_attempts WHERE workflow_id = of_id AND run_id = of_run_id
            LIMIT 1001
        ) AS first);
END $$;

-- Notes what a takeover would need to know of a pass: that it has 'cut short' a step, that it is 'monitored' so that a crash counts against
-- its run, or that it has made 'progress' since. Returns false if the fence is stale.
CREATE OR REPLACE FUNCTION durable.note_pass(held_id text, held_token bigint, event text) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    UPDATE durable.runs
    SET cut_short = cut_short OR event = 'cut short',
        on_trial = event = 'monitored' OR on_trial AND event <> 'progress',
        crashes = CASE WHEN event = 'progress' THEN 0 ELSE crashes END
    WHERE id = held_id AND token = held_token;
    RETURN FOUND;
END $$;
