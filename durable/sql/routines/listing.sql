-- Listing runs, at a cost that does not grow with their number. counting.sql counts them.
--
-- Runs with the same status, workflow and queue are of one kind, and a listing merges the newest runs of each kind from
-- the index runs_listed. That index leaves out held runs, which saves most writes to it. They are read separately, and
-- there are only as many of them as the workers have slots.
--
-- Both functions are shard routines.

-- The kinds of the runs that are not held. It skips through the index, and reads one run of each kind.
CREATE OR REPLACE FUNCTION durable.kinds() RETURNS TABLE (status text, name text, queue text) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY
    WITH RECURSIVE kind (status, name, queue) AS (
        SELECT '', '' COLLATE "C", '' COLLATE "C"
        UNION ALL
        SELECT following.* FROM kind k, LATERAL (
            SELECT status, name, queue FROM durable.runs
            WHERE worker IS NULL AND (status, name, queue) > (k.status, k.name, k.queue)
            ORDER BY status, name, queue LIMIT 1
        ) AS following
    )
    SELECT * FROM kind WHERE status <> '';
END $$;

-- The newest runs that were created from `since` on, and that sort before (`before_at`, `before_id`). A null status
-- list, name or queue matches every run.
CREATE OR REPLACE FUNCTION durable.newest_runs(
    statuses text[], only_name text, only_queue text, since timestamptz, before_at timestamptz, before_id text, most integer
) RETURNS SETOF durable.runs LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    holders bigint[] := durable.holders();
BEGIN
    RETURN QUERY SELECT * FROM durable.runs WHERE id = ANY (ARRAY(
        SELECT id FROM (
            SELECT id, status, name, queue, created_at FROM durable.runs
            WHERE worker = ANY (holders) AND created_at >= since AND (created_at, id) < (before_at, before_id)
            UNION ALL
            SELECT r.id, k.status COLLATE "default", k.name COLLATE "C", k.queue COLLATE "C", r.created_at
            FROM durable.kinds() k, LATERAL (
                SELECT id, created_at FROM durable.runs
                WHERE worker IS NULL AND (status, name, queue) = (k.status, k.name, k.queue)
                  AND created_at >= since AND (created_at, id) < (before_at, before_id)
                ORDER BY created_at DESC, id DESC LIMIT most
            ) AS r
        ) AS candidate
        WHERE coalesce(status = ANY (statuses), true) AND coalesce(name = only_name, true) AND coalesce(queue = only_queue, true)
        ORDER BY created_at DESC, id DESC LIMIT most));
END $$;
