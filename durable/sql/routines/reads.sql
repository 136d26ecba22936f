-- The reads that are frequent enough to need planner settings, and so are functions.

-- Everything that a replay needs, from one snapshot, in rows of four kinds:
--
--   'c'  a checkpoint
--   'a'  a step's latest failed attempt; `forgiven` is how many attempts no longer count against its retries.
--        A step that polls has this row too, with the attempt 0 if none has failed (see polling.sql)
--   'i'  the input, in the column `output`
--   's'  present if some pass has ended in the middle of a step
--
-- Once a run has continued as new, its old run_id has no checkpoints, attempts or input here, even though the first
-- input is still stored.
CREATE OR REPLACE FUNCTION durable.read_history(of_id text, of_run_id uuid) RETURNS TABLE (
    kind "char", key text, number bigint, output text, error text, refusal text, fingerprint bigint, message bigint,
    build text, attempt integer, forgiven integer, retry_in float8
) LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
#variable_conflict use_column
DECLARE
    saved record;
BEGIN
    -- Workers of format 1 know nothing of saved outcomes, and would run such a step again. So they are given a refusal, with the attempt -1.
    FOR saved IN SELECT DISTINCT ON (key) key, build FROM durable.unrecorded WHERE workflow_id = of_id AND run_id = of_run_id AND is_last LOOP
        PERFORM FROM durable.checkpoints WHERE workflow_id = of_id AND run_id = of_run_id AND key = saved.key;
        CONTINUE WHEN FOUND;
        RETURN QUERY SELECT 'c'::"char", saved.key::text COLLATE "default", NULL::bigint, NULL, NULL,
            format('step %s has begun on a newer release, and must not run again: resume the run on that release', to_json(saved.key)),
            NULL::bigint, NULL::bigint, saved.build, -1, NULL::integer, NULL::float8;
    END LOOP;
    RETURN QUERY
    SELECT 'c'::"char", key, number, output::text, error::text, refusal, fingerprint, message, build,
           NULL::integer, NULL::integer, NULL::float8
    FROM durable.checkpoints WHERE workflow_id = of_id AND run_id = of_run_id
    UNION ALL
    SELECT 'a', key, NULL, NULL, NULL, NULL, NULL, NULL, (array_agg(build ORDER BY attempt DESC))[1], max(attempt), max(attempt) FILTER (WHERE was_last),
           extract(epoch FROM max(retry_at) - durable.now())::float8
    FROM durable.failed_attempts WHERE workflow_id = of_id AND run_id = of_run_id GROUP BY key
    UNION ALL
    SELECT 'i', NULL, NULL, input::text, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
    FROM durable.inputs i JOIN durable.runs r ON r.id = i.workflow_id AND r.run_id = i.run_id
    WHERE i.workflow_id = of_id AND i.run_id = of_run_id
    UNION ALL
    SELECT 's', NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
    FROM durable.runs WHERE id = of_id AND cut_short;
END $$;

-- The same in pages of about 2,000 rows or a megabyte, for a pass. Its run is held, so the history does not change between
-- pages. A page begins after the row with this kind and key, and the first after the kind 'c' and an empty key. The last
-- page ends with the row 'i', which has no input if the run has none. In a row 'a', `number` is how many looks have found nothing,
-- and `message` is set if the step has sent a heartbeat.
CREATE OR REPLACE FUNCTION durable.read_history_page(of_id text, of_run_id uuid, after_kind "char", after_key text) RETURNS TABLE (
    kind "char", key text, number bigint, output text, error text, refusal text, fingerprint bigint, message bigint,
    build text, attempt integer, forgiven integer, retry_in float8
) LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    -- A row counts as 500 bytes beside its value.
    room  bigint := 1000000;
    saved jsonb;
    due   timestamptz;
    look_due timestamptz;
    is_cut_short boolean;
BEGIN
    IF after_kind = 'c' THEN
        kind := 'c';
        FOR key, number, saved, error, refusal, fingerprint, message, build IN
            SELECT c.key, c.number, c.output, c.error::text, c.refusal, c.fingerprint, c.message, c.build FROM durable.checkpoints c
            WHERE workflow_id = of_id AND run_id = of_run_id AND c.key > after_key ORDER BY c.key
        LOOP
            output := saved::text;
            RETURN NEXT;
            room := room - 500 - coalesce(octet_length(output), octet_length(error), 0);
            IF room <= 0 THEN
                RETURN;
            END IF;
        END LOOP;
        after_key := '';
    END IF;

    -- A step may have failed any number of times, so this reads only the last attempt at each.
    kind := 'a';
    output := NULL;
    key := after_key;
    LOOP
        SELECT a.key INTO key FROM durable.failed_attempts a
        WHERE workflow_id = of_id AND run_id = of_run_id AND a.key > read_history_page.key ORDER BY a.key LIMIT 1;
        EXIT WHEN NOT FOUND;
        SELECT a.attempt, a.retry_at, a.build INTO attempt, due, build FROM durable.failed_attempts a
        WHERE workflow_id = of_id AND run_id = of_run_id AND a.key = read_history_page.key ORDER BY a.attempt DESC LIMIT 1;
        SELECT a.attempt INTO forgiven FROM durable.failed_attempts a
        WHERE workflow_id = of_id AND run_id = of_run_id AND a.key = read_history_page.key AND was_last
        ORDER BY a.attempt + 0 DESC LIMIT 1;
        SELECT (a.error->>'looks')::bigint, (a.error->>'digest')::bigint, a.retry_at INTO number, message, look_due FROM durable.failed_attempts a
        WHERE workflow_id = of_id AND run_id = of_run_id AND a.key = read_history_page.key AND a.attempt = 0;
        retry_in := extract(epoch FROM greatest(due, look_due) - durable.now());
        RETURN NEXT;
        room := room - 2000;
        IF room <= 0 THEN
            RETURN;
        END IF;
    END LOOP;

    kind := 'u';
    number := NULL;
    FOR key, fingerprint, build IN
        SELECT u.key, u.fingerprint, u.build FROM durable.unrecorded u WHERE workflow_id = of_id AND run_id = of_run_id AND is_last
    LOOP
        RETURN NEXT;
    END LOOP;
    SELECT awaits, cut_short INTO output, is_cut_short FROM durable.runs WHERE id = of_id;
    kind := 'w';
    IF output IS NOT NULL THEN
        RETURN NEXT;
    END IF;
    kind := 's';
    IF is_cut_short THEN
        RETURN NEXT;
    END IF;
    kind := 'i';
    SELECT input::text INTO output FROM durable.inputs i JOIN durable.runs r ON r.id = i.workflow_id AND r.run_id = i.run_id
    WHERE i.workflow_id = of_id AND i.run_id = of_run_id;
    RETURN NEXT;
END $$;

CREATE OR REPLACE FUNCTION durable.read_checkpoint(of_id text, of_run_id uuid, of_key text) RETURNS SETOF durable.checkpoints
LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    PERFORM durable.await_checkpoint(of_id, of_run_id, of_key);
    RETURN QUERY SELECT * FROM durable.checkpoints WHERE workflow_id = of_id AND run_id = of_run_id AND key = of_key;
END $$;

-- The status of each of these runs and, if `with_results` is set, the results of those that have finished. A shard routine.
CREATE OR REPLACE FUNCTION durable.read_states(ids text[], with_results boolean)
RETURNS TABLE (id text, name text, status text, finished boolean, stall text, output text, error text)
LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    RETURN QUERY
    SELECT r.id, r.name, r.status, r.finished_at IS NOT NULL, CASE WHEN r.status = 'stalled' THEN r.stall END,
           o.output::text, o.error::text
    FROM durable.runs r
    LEFT JOIN LATERAL (
        SELECT o.output, o.error FROM durable.results o
        WHERE with_results AND r.finished_at IS NOT NULL AND workflow_id = r.id AND run_id = r.run_id LIMIT 1
    ) o ON true
    WHERE r.id = ANY (ids);
END $$;

-- The rows of these runs. A shard routine.
CREATE OR REPLACE FUNCTION durable.read_runs(ids text[]) RETURNS SETOF durable.runs LANGUAGE sql STABLE AS $$
    SELECT * FROM durable.runs WHERE id = ANY (ids)
$$;

-- The id, run id and token of each run that this worker holds. A shard routine.
CREATE OR REPLACE FUNCTION durable.runs_held_by(holder bigint) RETURNS TABLE (id text, run_id uuid, token bigint) LANGUAGE sql STABLE AS $$
    SELECT id, run_id, token FROM durable.runs WHERE worker OPERATOR(pg_catalog.=) holder
$$;

-- For each of these runs that is held: its token, its wake counter, whether it must yield its slot while it waits, and whether it is
-- paused. The runs are looked up by id, because the index on worker has dead entries for all the runs that a worker has held.
CREATE OR REPLACE FUNCTION durable.read_held_runs(ids text[]) RETURNS TABLE (token bigint, wakes bigint, is_gated boolean, is_paused boolean)
LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    RETURN QUERY
    SELECT r.token, r.wakes, durable.is_gated(q, stage, limit_key),
           (r.offered_as = '@paused') IS TRUE OR r.name = ANY (ARRAY(SELECT p.name FROM durable.paused_workflows p ORDER BY 1))
    FROM durable.read_runs(ids) r LEFT JOIN LATERAL (SELECT q FROM durable.queue_rules q WHERE q.name = r.queue LIMIT 1) rules ON true
    WHERE r.token + 0 IS NOT NULL;
END $$;

-- What workers of format 1 call.
CREATE OR REPLACE FUNCTION durable.read_wakes(ids text[]) RETURNS TABLE (token bigint, wakes bigint, is_gated boolean) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT h.token, h.wakes, h.is_gated FROM durable.read_held_runs(ids) h;
END $$;
