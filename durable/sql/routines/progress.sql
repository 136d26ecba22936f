-- Publishing a run's progress.

-- Appends an update to a run's progress, unless this is the same write sent again. Returns false if the token is stale.
--
-- An update restarts if it is the first from its execution of a step, and another execution has published on the topic.
CREATE OR REPLACE FUNCTION durable.publish(
    held_id text, held_token bigint, new_topic text, new_value jsonb,
    new_key text, new_attempt integer, new_execution bigint, new_sequence bigint
) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    run       record;
    latest    record;
    is_repeat boolean := false;
BEGIN
    PERFORM durable.lock_shard(held_id);
    -- The run's row stays locked until the commit, so updates are numbered in commit order and a reader's cursor misses
    -- none. The row is not changed, because an open tx step would keep every old version of it.
    SELECT run_id, origin, published INTO run FROM durable.runs WHERE id = held_id AND token = held_token FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- The run's updates are numbered across its topics, so this reads the latest one of each.
    SELECT topic, place INTO latest FROM durable.updates WHERE workflow_id = held_id AND origin = run.origin
    ORDER BY topic DESC, place DESC LIMIT 1;
    WHILE FOUND LOOP
        run.published := greatest(run.published, latest.place);
        SELECT topic, place INTO latest FROM durable.updates WHERE workflow_id = held_id AND origin = run.origin AND topic < latest.topic
        ORDER BY topic DESC, place DESC LIMIT 1;
    END LOOP;
    IF new_attempt IS NOT NULL THEN
        PERFORM FROM durable.updates
        WHERE workflow_id = held_id AND run_id = run.run_id AND key = new_key AND topic = new_topic AND execution = new_execution
        ORDER BY sequence LIMIT 1;
        IF NOT FOUND THEN
            PERFORM FROM durable.updates WHERE workflow_id = held_id AND run_id = run.run_id AND key = new_key AND topic = new_topic
            ORDER BY execution LIMIT 1;
            is_repeat := FOUND;
        END IF;
    END IF;
    INSERT INTO durable.updates
        (workflow_id, origin, topic, place, value, run_id, key, attempt, execution, sequence, restarts, published_at)
    VALUES (
        held_id, run.origin, new_topic, run.published + 1, new_value, run.run_id, new_key, new_attempt, new_execution,
        new_sequence, is_repeat, durable.now())
    ON CONFLICT (workflow_id, run_id, key, topic, execution, sequence) DO NOTHING;
    RETURN true;
END $$;
