-- The fenced writes that are too rare to batch. The batched ones are in record.sql.

-- Checks the fence, and blocks a takeover until the transaction ends. Returns the run's origin, or null if the token is
-- stale.
CREATE OR REPLACE FUNCTION durable.hold(held_id text, held_token bigint) RETURNS uuid LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    held uuid;
BEGIN
    PERFORM durable.lock_shard(held_id);
    SELECT origin INTO held FROM durable.runs WHERE id = held_id AND token = held_token FOR KEY SHARE;
    RETURN held;
END $$;

-- Gives an existing checkpoint, such as a supplied value, its number in the run's order, unless it has one. Returns the
-- checkpoint, or no row if the token is stale.
CREATE OR REPLACE FUNCTION durable.adopt(held_id text, held_token bigint, held_run_id uuid, own_key text, new_number bigint, new_seen bigint)
RETURNS SETOF durable.checkpoints LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
BEGIN
    IF durable.hold(held_id, held_token) IS NOT NULL THEN
        RETURN QUERY
        UPDATE durable.checkpoints SET number = coalesce(number, new_number), seen = coalesce(seen, new_seen)
        WHERE workflow_id = held_id AND run_id = held_run_id AND key = own_key RETURNING *;
    END IF;
END $$;

-- Takes a message that does not decode out of the inbox, and records why. Its `error` is set to the run_id, so that it is
-- deleted with this history.
CREATE OR REPLACE FUNCTION durable.reject(held_id text, held_token bigint, message bigint, why text) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    history uuid;
BEGIN
    PERFORM durable.lock_shard(held_id);
    SELECT run_id INTO history FROM durable.runs WHERE id = held_id AND token = held_token FOR KEY SHARE;
    IF FOUND THEN
        -- A callback can then be completed again.
        UPDATE durable.messages
        SET rejection = why, error = to_jsonb(history), dedupe_key = CASE WHEN NOT starts_with(name, '@callback:') THEN dedupe_key END
        WHERE workflow_id = held_id AND id = message;
    END IF;
END $$;
