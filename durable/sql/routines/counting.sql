-- Counting runs. Each count is of one range of an index, so no row is grouped, and few are fetched. listing.sql says what a kind is.
-- The functions are STABLE, so all the counts of one call come from one snapshot. The first two are shard routines.

-- How many runs there are of each kind, among those that were created in this range. A null status list, name or queue matches every run.
CREATE OR REPLACE FUNCTION durable.count_runs(statuses text[], only_name text, only_queue text, since timestamptz, before_at timestamptz)
RETURNS TABLE (workflow text, queue text, status text, runs bigint) LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
#variable_conflict use_column
DECLARE
    holders bigint[] := durable.holders();
BEGIN
    RETURN QUERY
    SELECT name, queue, status, sum(counted)::bigint FROM (
        SELECT name, queue, status, 1 AS counted FROM durable.runs
        WHERE worker = ANY (holders) AND created_at >= since AND created_at < before_at
        UNION ALL
        SELECT k.name COLLATE "C", k.queue COLLATE "C", k.status COLLATE "default", (
            SELECT count(*) FROM durable.runs
            WHERE worker IS NULL AND (status, name, queue) = (k.status, k.name, k.queue) AND created_at >= since AND created_at < before_at)
        FROM durable.kinds() k
        WHERE coalesce(k.status = ANY (statuses), true) AND coalesce(k.name = only_name, true) AND coalesce(k.queue = only_queue, true)
    ) AS kind
    WHERE coalesce(status = ANY (statuses), true) AND coalesce(name = only_name, true) AND coalesce(queue = only_queue, true)
    GROUP BY name, queue, status HAVING sum(counted) > 0;
END $$;

-- Counts how many runs were 'created', and how many ended with each status, in each interval of `seconds` from `since`
-- on. The first interval is number 0, and number 1,000 has no end. One more row counts the runs that are 'unfinished' now.
CREATE OR REPLACE FUNCTION durable.count_activity(since timestamptz, seconds float8) RETURNS TABLE (number integer, what text, runs bigint)
LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    holders bigint[] := durable.holders();
    latest  integer := least(greatest(floor(date_part('epoch', durable.now() - since) / seconds), 0), 1000);
BEGIN
    RETURN QUERY
    WITH span AS MATERIALIZED (
        SELECT n, since + make_interval(secs => n * seconds) AS begins,
               CASE WHEN n < latest THEN since + make_interval(secs => (n + 1) * seconds) ELSE 'infinity' END AS ends
        FROM generate_series(0, latest) AS n
    ), recent AS MATERIALIZED (
        SELECT * FROM durable.kinds() k WHERE (
            SELECT true FROM durable.runs r
            WHERE worker IS NULL AND (r.status, r.name, r.queue) = (k.status, k.name, k.queue) AND created_at >= since ORDER BY created_at LIMIT 1)
    )
    SELECT n, event, sum(counted)::bigint FROM (
        SELECT floor(date_part('epoch', created_at - since) / seconds)::integer, 'created', 1::bigint FROM durable.runs
        WHERE worker = ANY (holders) AND created_at >= since
        UNION ALL
        SELECT n, 'created', (
            SELECT count(*) FROM durable.runs r
            WHERE worker IS NULL AND (r.status, r.name, r.queue) = (k.status, k.name, k.queue) AND created_at >= begins AND created_at < ends)
        FROM span, recent k
        UNION ALL
        SELECT n, ended, (SELECT count(*) FROM durable.runs r WHERE r.status = ended AND finished_at >= begins AND finished_at < ends)
        FROM span, unnest('{completed, failed, cancelled}'::text[]) AS ended
    ) AS events (n, event, counted) GROUP BY n, event;
    RETURN QUERY SELECT 0, 'unfinished', coalesce(sum(c.runs), 0)::bigint
    FROM durable.count_runs('{queued, running, waiting, stalled}', NULL, NULL, '-infinity', 'infinity') c;
END $$;

-- For how many seconds the first in line of each of these workflows' runs has been due. It reads only the heads of the ready queues.
CREATE OR REPLACE FUNCTION durable.oldest_due(names text[]) RETURNS TABLE (workflow text, seconds float8) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    RETURN QUERY SELECT name, date_part('epoch', durable.now() - min(due_at)) FROM unnest(durable.queue_heads(names, NULL, NULL))
    WHERE due_at <= durable.now() GROUP BY name;
END $$;
