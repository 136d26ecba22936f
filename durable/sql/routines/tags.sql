-- Tags: pairs of a key and a value, by which runs are found.
--
-- To set a tag is to insert a row in tag_values that supersedes the earlier ones with its key. So an application's transaction only
-- inserts, and neither waits for the workflow nor holds it up. Only workers delete the rows that no longer count. A row can
-- commit after its run has been deleted, so every reader checks the origin.

-- A run's tags, as an object. Of two values for one key, jsonb keeps the last.
CREATE OR REPLACE FUNCTION durable.tags_of(of_id text, of_origin uuid) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    tags jsonb;
BEGIN
    SELECT jsonb_object_agg(key, value ORDER BY set_at, id) INTO tags FROM durable.tag_values WHERE workflow_id = of_id AND origin = of_origin;
    RETURN jsonb_strip_nulls(coalesce(tags, '{}'));
END $$;

-- Why a run cannot have these tags, or null if it can. src/model/tags.rs has the same limits.
CREATE OR REPLACE FUNCTION durable.problem_with_tags(tags jsonb) RETURNS text LANGUAGE plpgsql IMMUTABLE STRICT AS $$
BEGIN
    IF jsonb_typeof(tags) <> 'object' THEN
        RETURN 'the tags must be a JSON object of strings';
    END IF;
    RETURN (
        SELECT coalesce(min(CASE
            WHEN octet_length(key) NOT BETWEEN 1 AND 128 THEN 'a tag''s key must have 1 to 128 bytes'
            WHEN strpos(key, '=') > 0 THEN format('the key of the tag %s must not hold "="', to_json(key))
            WHEN jsonb_typeof(value) <> 'string' THEN format('the value of the tag %s must be a string', to_json(key))
            WHEN octet_length(value #>> '{}') > 256 THEN format('the value of the tag %s must have at most 256 bytes', to_json(key))
        END), CASE WHEN count(*) > 32 THEN format('the run would have %s tags, and the limit is 32', count(*)) END)
        FROM jsonb_each(tags));
END $$;

-- Gives a run the tags that it is started with. It does nothing if the run has another origin, or if it has been done before.
CREATE OR REPLACE FUNCTION durable.tag_new_run(of_id text, of_origin uuid, tags jsonb) RETURNS void LANGUAGE plpgsql STRICT
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    created timestamptz;
    tag     record;
BEGIN
    SELECT created_at INTO created FROM durable.runs WHERE id = of_id AND origin = of_origin;
    FOR tag IN SELECT * FROM jsonb_each_text(tags) WHERE created IS NOT NULL LOOP
        INSERT INTO durable.tag_values (workflow_id, origin, key, set_at, id, value, created_at)
        VALUES (of_id, of_origin, tag.key, '-infinity', of_origin, tag.value, created) ON CONFLICT DO NOTHING;
    END LOOP;
END $$;

-- Inserts a value that supersedes all those that can be seen, even if the clock has gone back.
CREATE OR REPLACE FUNCTION durable.put_tag(run durable.runs, of_key text, new_value text, by_run_id uuid, at_number bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz;
    new_id uuid := gen_random_uuid();
BEGIN
    SELECT max(set_at) INTO moment FROM durable.tag_values WHERE workflow_id = run.id AND origin = run.origin AND key = of_key;
    moment := greatest(moment + interval '1 microsecond', clock_timestamp());
    INSERT INTO durable.tag_values (workflow_id, origin, key, set_at, id, value, created_at, run_id, number)
    VALUES (run.id, run.origin, of_key, moment, new_id, new_value, run.created_at, by_run_id, at_number);
END $$;

-- Deletes the run's superseded values, or all its values if the run is gone. The row that removed a tag stays, because an earlier
-- value may have yet to commit.
CREATE OR REPLACE FUNCTION durable.erase_old_tags(of_id text, of_origin uuid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    is_gone  boolean;
    old      record;
    last_key text;
BEGIN
    PERFORM durable.lock_shard(of_id);
    -- The lock waits for a deletion that is under way, which may not have seen these values.
    PERFORM FROM durable.runs WHERE id = of_id AND origin = of_origin FOR KEY SHARE;
    is_gone := NOT FOUND;
    FOR old IN
        SELECT key, set_at, id FROM durable.tag_values WHERE workflow_id = of_id AND origin = of_origin ORDER BY key DESC, set_at DESC, id DESC
    LOOP
        IF is_gone OR old.key = last_key THEN
            DELETE FROM durable.tag_values
            WHERE workflow_id = of_id AND origin = of_origin AND key = old.key AND set_at = old.set_at AND id = old.id;
        END IF;
        last_key := old.key;
    END LOOP;
END $$;

-- Sets a tag for the workflow, and writes the operation's checkpoint, whose output has the tag's `key`, its `value` and what it `was`.
-- The verdict is 'written', 'recorded' if the checkpoint was there already, 'lost' if the token is stale, or else why the run cannot
-- have the tag.
--
-- A call that is late lies in the run's past. It replaces only a value that the run was started with, or that an earlier call set.
-- Otherwise its output is null.
CREATE OR REPLACE FUNCTION durable.tag_from(
    held_id text, held_token bigint, own_key text, new_build text, new_number bigint, new_seen bigint, is_late boolean,
    of_key text, new_value text
) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    moment  timestamptz := durable.now();
    run     durable.runs;
    old     durable.tag_values;
    problem text;
    outcome jsonb;
BEGIN
    PERFORM durable.lock_shard(held_id);
    SELECT * INTO run FROM durable.runs WHERE id = held_id AND token = held_token FOR KEY SHARE;
    IF NOT FOUND THEN
        RETURN 'lost';
    END IF;
    SELECT * INTO old FROM durable.tag_values WHERE workflow_id = held_id AND origin = run.origin AND key = of_key
    ORDER BY set_at DESC, id DESC LIMIT 1;
    IF is_late AND old.set_at > '-infinity' AND (old.run_id <> run.run_id OR old.number <= new_seen) IS NOT TRUE THEN
        outcome := 'null';
    ELSIF old.value IS NULL THEN
        problem := durable.problem_with_tags(durable.tags_of(held_id, run.origin) || jsonb_build_object(of_key, new_value));
        IF problem IS NOT NULL THEN
            RETURN problem;
        END IF;
    END IF;
    outcome := coalesce(outcome, jsonb_build_object('key', of_key, 'value', new_value, 'was', old.value));
    INSERT INTO durable.checkpoints (workflow_id, run_id, key, number, output, seen, build, attempt, started_at, recorded_at)
    VALUES (held_id, run.run_id, own_key, new_number, outcome, new_seen, new_build, 1, moment, moment)
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN 'recorded';
    ELSIF outcome <> 'null' THEN
        PERFORM durable.put_tag(run, of_key, new_value, run.run_id, CASE WHEN is_late THEN new_seen ELSE new_number END);
        PERFORM durable.erase_old_tags(held_id, run.origin) WHERE old.id IS NOT NULL;
    END IF;
    RETURN 'written';
END $$;

-- Gives a fork the tags of `run`, as they would be without the calls that the fork has not kept. Those are undone from the last to the
-- first, each only if the tag still has the value that it set. The fork's checkpoints must have been copied.
CREATE OR REPLACE FUNCTION durable.copy_tags(run durable.runs, fork durable.runs) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    tags    jsonb := durable.tags_of(run.id, run.origin);
    settled jsonb := '{}';
    call    record;
BEGIN
    FOR call IN
        SELECT key, output->>'key' AS tag, output->'value' AS value, output->'was' AS was FROM durable.checkpoints
        WHERE workflow_id = run.id AND run_id = run.run_id AND key ~ '(^|/)@tag:[^/]*$' AND output <> 'null' ORDER BY number DESC
    LOOP
        CONTINUE WHEN settled->call.tag IS NOT NULL;
        PERFORM FROM durable.checkpoints WHERE workflow_id = fork.id AND run_id = fork.run_id AND key = call.key;
        IF FOUND OR tags->call.tag IS DISTINCT FROM call.value THEN
            settled := settled || jsonb_build_object(call.tag, true);
        ELSE
            tags := tags || jsonb_build_object(call.tag, call.was);
        END IF;
    END LOOP;
    PERFORM durable.tag_new_run(fork.id, fork.origin, jsonb_strip_nulls(tags));
END $$;

-- Does what newest_runs does for the runs that have every one of the tags in `keys` and `vals`.
--
-- Each tag has an index that gives its runs in order, and so have the statuses, the name and the queue together. Which of these soonest
-- fills a page is not known beforehand. So this tries the newest runs of each in turn, and more of them in every round, until one has
-- filled the page or has no more. It reads a few times as many rows as the best one needs. A shard routine.
CREATE OR REPLACE FUNCTION durable.newest_tagged_runs(
    statuses text[], only_name text, only_queue text, since timestamptz, before_at timestamptz, before_id text, most integer,
    keys text[], vals text[]
) RETURNS SETOF durable.runs LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    sources    constant integer := cardinality(keys) + (num_nonnulls(statuses, only_name, only_queue) > 0)::integer;
    wanted     constant jsonb[] := ARRAY(SELECT jsonb_build_object(k, v) FROM unnest(keys, vals) AS w (k, v));
    tried      integer := most;
    of_key     text;
    of_value   text;
    candidates text[];
    matching   text[];
BEGIN
    <<rounds>>
    LOOP
        FOR source IN 1 .. sources LOOP
            of_key := keys[source];
            of_value := vals[source];
            IF of_key IS NULL THEN
                SELECT array_agg(id) INTO candidates FROM durable.newest_runs(statuses, only_name, only_queue, since, before_at, before_id, tried);
            ELSE
                SELECT array_agg(workflow_id) INTO candidates FROM (
                    SELECT workflow_id FROM durable.tag_values
                    WHERE key = of_key AND value = of_value AND created_at >= since AND (created_at, workflow_id) < (before_at, before_id)
                    ORDER BY created_at DESC, workflow_id DESC LIMIT tried) AS newest;
            END IF;
            -- The conditions are in a CASE so that no index but the primary key can serve them.
            SELECT array_agg(id) INTO matching FROM (
                SELECT id FROM durable.runs r WHERE id = ANY (candidates) AND CASE
                    WHEN coalesce(status = ANY (statuses), true) AND coalesce(name = only_name, true) AND coalesce(queue = only_queue, true)
                         AND created_at >= since AND (created_at, id) < (before_at, before_id)
                    THEN (SELECT jsonb_object_agg(t.key, t.value ORDER BY t.set_at, t.id) FROM durable.tag_values t
                          WHERE t.workflow_id = r.id AND t.origin = r.origin GROUP BY t.workflow_id) @> ALL (wanted) END
                ORDER BY created_at DESC, id DESC LIMIT most) AS page;
            EXIT rounds WHEN coalesce(cardinality(candidates), 0) < tried OR cardinality(matching) = most;
        END LOOP;
        tried := tried * 4;
    END LOOP;
    RETURN QUERY SELECT * FROM durable.runs WHERE id = ANY (matching);
END $$;
