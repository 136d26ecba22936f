-- Reads of many runs, in forms that go only to the shards that they need.

CREATE OR REPLACE FUNCTION durable.read_states(ids text[], with_results boolean)
RETURNS TABLE (id text, name text, status text, finished boolean, stall text, output text, error text)
LANGUAGE plpgsql AS $$
DECLARE
    run record;
BEGIN
    FOR run IN SELECT r.id, r.run_id, r.name, r.status, r.finished_at, r.stall FROM durable.runs r WHERE r.id = ANY (ids) LOOP
        output := NULL;
        error := NULL;
        IF with_results AND run.finished_at IS NOT NULL THEN
            -- Both again, since it may have been retried or deleted meanwhile.
            SELECT r.id, r.run_id, r.name, r.status, r.finished_at, r.stall, o.output::text AS output, o.error::text AS error INTO run
            FROM durable.runs r LEFT JOIN durable.results o ON o.workflow_id = r.id AND o.run_id = r.run_id WHERE r.id = run.id;
            CONTINUE WHEN NOT FOUND;
            output := run.output;
            error := run.error;
        END IF;
        RETURN QUERY SELECT run.id, run.name, run.status, run.finished_at IS NOT NULL,
                            CASE WHEN run.status = 'stalled' THEN run.stall END, output, error;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION durable.read_held_runs(ids text[]) RETURNS TABLE (token bigint, wakes bigint, is_gated boolean, is_paused boolean)
LANGUAGE plpgsql AS $$
DECLARE
    run record;
BEGIN
    FOR run IN SELECT r.token, r.wakes, name, queue, stage, limit_key, offered_as FROM durable.runs r WHERE id = ANY (ids) AND r.token IS NOT NULL LOOP
        RETURN QUERY SELECT run.token, run.wakes,
            durable.is_gated((SELECT q FROM durable.queue_rules q WHERE name = run.queue), run.stage, run.limit_key),
            (run.offered_as = '@paused') IS TRUE OR run.name <> ALL (durable.unpaused(ARRAY[run.name]));
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION durable.newest_runs(
    statuses text[], only_name text, only_queue text, since timestamptz, before_at timestamptz, before_id text, most integer
) RETURNS SETOF durable.runs LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT * FROM durable.runs
    WHERE (statuses IS NULL OR status = ANY (statuses)) AND (only_name IS NULL OR name = only_name)
      AND (only_queue IS NULL OR queue = only_queue) AND created_at >= since AND (created_at, id) < (before_at, before_id)
    ORDER BY created_at DESC, id DESC LIMIT most;
END $$;

CREATE OR REPLACE FUNCTION durable.count_activity(since timestamptz, seconds float8)
RETURNS TABLE (number integer, what text, runs bigint) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT floor(date_part('epoch', created_at - since) / seconds)::integer, 'created', count(*)
    FROM durable.runs WHERE created_at >= since GROUP BY 1;
    RETURN QUERY SELECT floor(date_part('epoch', finished_at - since) / seconds)::integer, status, count(*)
    FROM durable.runs WHERE status IN ('completed', 'failed', 'cancelled') AND finished_at >= since GROUP BY 1, 2;
    RETURN QUERY SELECT 0, 'unfinished', count(*) FROM durable.runs WHERE finished_at IS NULL;
END $$;
