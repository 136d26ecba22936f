-- The attempts at steps that are under way, and are taking long. Nothing is written before a step runs. Instead each worker reports, once a
-- second, those that have run for over a second. So a quick step costs nothing, and a worker with none that is slow sends nothing.

-- Makes these the worker's rows, and returns the numbers of those that an operator has interrupted.
CREATE OR REPLACE FUNCTION durable.report_attempts(
    reporter bigint, numbers bigint[], ids text[], names text[], keys text[], attempts integer[], ages interval[]
) RETURNS SETOF bigint LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
BEGIN
    DELETE FROM durable.long_attempts WHERE worker = reporter AND (number = ANY (numbers)) IS NOT TRUE;
    INSERT INTO durable.long_attempts (worker, number, workflow_id, workflow, key, attempt, started_at)
    SELECT reporter, number, id, name, key, attempt, durable.now() - age
    FROM unnest(numbers, ids, names, keys, attempts, ages) AS given (number, id, name, key, attempt, age)
    WHERE EXISTS (SELECT FROM durable.workers w WHERE w.id = reporter)
    ON CONFLICT DO NOTHING;
    RETURN QUERY SELECT number FROM durable.long_attempts WHERE worker = reporter AND is_interrupted;
END $$;

CREATE OR REPLACE FUNCTION durable.forget_attempts(departed bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM durable.long_attempts WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM durable.long_attempts WHERE worker = ANY (departed) FOR UPDATE SKIP LOCKED));
END $$;

-- Asks the run's worker to interrupt its attempt at the step with this key or, with null, all its long attempts.
CREATE OR REPLACE FUNCTION durable.interrupt(run durable.runs, of_key text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE durable.long_attempts SET is_interrupted = true WHERE workflow_id = run.id AND worker = run.worker AND key = coalesce(of_key, key);
    PERFORM durable.refuse(coalesce('the step ' || to_json(of_key), 'its step') || ' is not running') WHERE NOT FOUND;
END $$;
