-- The functions that applications may call. They are public, so a call that has worked must always work, with the same meaning.

-- Starts a run in the caller's transaction. Returns its id, or that of the unfinished run that has its deduplication
-- key.
CREATE OR REPLACE FUNCTION durable.enqueue_workflow(
    workflow text, input jsonb, id text DEFAULT NULL, queue text DEFAULT 'default',
    delay interval DEFAULT NULL, deadline interval DEFAULT NULL, priority integer DEFAULT 0,
    limit_key text DEFAULT NULL, dedupe_key text DEFAULT NULL,
    debounce_key text DEFAULT NULL, debounce_at_most interval DEFAULT NULL, traceparent text DEFAULT NULL,
    tags jsonb DEFAULT NULL
) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    run_id  uuid := gen_random_uuid();
    size    bigint := octet_length(input::text);
    problem text;
BEGIN
    PERFORM durable.require_coordinator();
    id := coalesce(id, run_id::text);
    problem := CASE
        WHEN coalesce(octet_length(workflow), 0) NOT BETWEEN 1 AND 128 THEN 'the workflow name must have 1 to 128 bytes'
        WHEN coalesce(octet_length(queue), 0) NOT BETWEEN 1 AND 128 THEN 'the queue name must have 1 to 128 bytes'
        WHEN octet_length(id) NOT BETWEEN 1 AND 1024 THEN 'the id must have 1 to 1024 bytes'
        WHEN jsonb_typeof(input) IS DISTINCT FROM 'object'
            THEN 'the input must be a JSON object keyed by parameter name, or {} for none'
        WHEN size > 33554432 THEN format('the input has %s bytes, and the limit is 33554432', size)
        WHEN delay < '0' THEN 'the delay must not be negative'
        WHEN deadline <= '0' THEN 'the deadline must be more than zero'
        WHEN greatest(delay, deadline, debounce_at_most) > '1000 years' THEN 'no interval may be over 1000 years'
        WHEN traceparent !~ '^00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}$' THEN 'the traceparent is not in the W3C''s format'
        WHEN priority NOT BETWEEN -128 AND 127 THEN 'the priority must be from -128 to 127'
        WHEN octet_length(limit_key) NOT BETWEEN 1 AND 256 THEN 'the limit key must have 1 to 256 bytes'
        WHEN octet_length(dedupe_key) NOT BETWEEN 1 AND 256 THEN 'the deduplication key must have 1 to 256 bytes'
        WHEN octet_length(debounce_key) NOT BETWEEN 1 AND 256 THEN 'the debounce key must have 1 to 256 bytes'
        WHEN debounce_key IS NOT NULL AND coalesce(delay, '0') = '0' THEN 'a debounce needs a delay of more than zero'
        WHEN debounce_key IS NOT NULL AND dedupe_key IS NOT NULL THEN 'a run cannot be both deduplicated and debounced'
        WHEN debounce_at_most <= '0' THEN 'debounce_at_most must be more than zero'
        WHEN debounce_at_most IS NOT NULL AND debounce_key IS NULL THEN 'debounce_at_most needs a debounce key'
        ELSE durable.problem_with_tags(tags)
    END;
    IF problem IS NOT NULL THEN
        RAISE EXCEPTION 'cannot enqueue the workflow: %', problem USING ERRCODE = 'invalid_parameter_value';
    END IF;

    SELECT * INTO id, problem FROM durable.queue_run((
        id, run_id, workflow, queue, limit_key, coalesce(priority, 0), input, delay, deadline,
        dedupe_key, debounce_key, debounce_at_most, traceparent)::durable.new_run);
    IF problem IS NOT NULL THEN
        RAISE EXCEPTION 'the id % is taken: %', to_json(id), problem USING ERRCODE = 'unique_violation';
    END IF;
    IF tags IS NOT NULL THEN
        PERFORM durable.tag_new_run(id, run_id, tags);
    END IF;
    RETURN id;
END $$;

-- The enqueue_workflow of format 1, for the views and functions of the application's that were bound to it. See renamed.sql.
CREATE OR REPLACE FUNCTION durable.enqueue_untagged(
    workflow text, input jsonb, id text DEFAULT NULL, queue text DEFAULT 'default',
    delay interval DEFAULT NULL, deadline interval DEFAULT NULL, priority integer DEFAULT 0,
    limit_key text DEFAULT NULL, dedupe_key text DEFAULT NULL,
    debounce_key text DEFAULT NULL, debounce_at_most interval DEFAULT NULL, traceparent text DEFAULT NULL
) RETURNS text LANGUAGE sql
RETURN durable.enqueue_workflow(workflow, input, id, queue, delay, deadline, priority, limit_key, dedupe_key, debounce_key, debounce_at_most, traceparent);

-- Sets these tags on a run, finished or not, and removes those whose value is null. Returns false if no run has the id.
CREATE OR REPLACE FUNCTION durable.tag_workflow(id text, tags jsonb) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    wanted  constant text := id;
    run     durable.runs;
    old     jsonb;
    problem text := durable.problem_with_tags(jsonb_strip_nulls(coalesce(tags, 'null')));
BEGIN
    PERFORM durable.require_coordinator();
    IF problem IS NULL THEN
        SELECT * INTO run FROM durable.runs r WHERE r.id = wanted;
        IF NOT FOUND THEN
            RETURN false;
        END IF;
        old := durable.tags_of(run.id, run.origin);
        -- Transactions that race can take a run past the limit, so only a call that adds a key is held to it.
        IF NOT old ?& ARRAY(SELECT jsonb_object_keys(jsonb_strip_nulls(tags))) THEN
            problem := durable.problem_with_tags(jsonb_strip_nulls(old || tags));
        END IF;
    END IF;
    IF problem IS NOT NULL THEN
        RAISE EXCEPTION 'cannot tag the run: %', problem USING ERRCODE = 'invalid_parameter_value';
    END IF;
    PERFORM durable.put_tag(run, key, value, NULL, NULL) FROM jsonb_each_text(tags) WHERE value IS NOT NULL OR old ? key;
    PERFORM durable.defer(run.id, run.origin, 'tags', '');
    RETURN true;
END $$;

-- Sends a signal. This function and the two below return 'sent', 'duplicate', 'finished' or 'unknown'.
CREATE OR REPLACE FUNCTION durable.signal_workflow(id text, signal text, payload jsonb, dedupe_key text DEFAULT NULL)
RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    size    bigint := octet_length(payload::text);
    problem text := CASE
        WHEN coalesce(octet_length(signal), 0) NOT BETWEEN 1 AND 128 THEN 'its name must have 1 to 128 bytes'
        WHEN starts_with(signal, '@') THEN 'its name must not begin with @'
        WHEN octet_length(dedupe_key) NOT BETWEEN 1 AND 256 THEN 'the deduplication key must have 1 to 256 bytes'
        WHEN size > 33554432 THEN format('the payload has %s bytes, and the limit is 33554432', size)
    END;
BEGIN
    IF problem IS NOT NULL THEN
        RAISE EXCEPTION 'cannot send the signal: %', problem USING ERRCODE = 'invalid_parameter_value';
    END IF;
    RETURN durable.send(id, NULL, signal, coalesce(payload, 'null'), dedupe_key);
END $$;

CREATE OR REPLACE FUNCTION durable.cancel_workflow(id text) RETURNS text
LANGUAGE sql RETURN durable.send(id, NULL, '@cancel', NULL, NULL);

CREATE OR REPLACE FUNCTION durable.terminate_workflow(id text) RETURNS text
LANGUAGE sql RETURN durable.send(id, NULL, '@terminate', NULL, NULL);

-- Completes the callback with this token. This function and the next return 'sent', 'duplicate', 'late' or 'unknown'.
CREATE OR REPLACE FUNCTION durable.complete_callback(token text, payload jsonb) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    size bigint := octet_length(payload::text);
BEGIN
    IF size > 33554432 THEN
        RAISE EXCEPTION 'cannot complete the callback: the payload has % bytes, and the limit is 33554432', size
            USING ERRCODE = 'invalid_parameter_value';
    END IF;
    RETURN (durable.send_completion(token, coalesce(payload, 'null'), NULL)).sent;
END $$;

CREATE OR REPLACE FUNCTION durable.fail_callback(token text, message text) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (durable.send_completion(
        token, NULL, jsonb_build_object('kind', 'error', 'message', left(coalesce(message, 'the callback failed'), 2048), 'permanent', true))).sent;
END $$;
