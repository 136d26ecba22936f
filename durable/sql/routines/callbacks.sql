-- Callbacks. A callback is a message with a name of its own, which only its token can send. The token is the output of a checkpoint such as
-- `@callback:review`. The wait for it is `@receive:@callback:review`, and its deadline is `@deadline:@callback:review`, both in the branch
-- that waits.

-- Stores a token, before the checkpoint that hands it to the workflow. Returns false if the fence is stale.
CREATE OR REPLACE FUNCTION durable.add_callback(
    held_id text, held_token bigint, held_run_id uuid, own_key text, new_token text, new_message text
) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
BEGIN
    IF durable.hold(held_id, held_token) IS NULL THEN
        RETURN false;
    END IF;
    INSERT INTO durable.callbacks (token, workflow_id, run_id, key, message) VALUES (new_token, held_id, held_run_id, own_key, new_message)
    ON CONFLICT DO NOTHING;
    RETURN true;
END $$;

-- Notes which checkpoint has a token's deadline, before that is written. The token is then late on time even while no worker runs.
CREATE OR REPLACE FUNCTION durable.time_callback(held_id text, held_token bigint, own_key text, given text) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
BEGIN
    IF durable.hold(held_id, held_token) IS NOT NULL THEN
        UPDATE durable.callbacks SET deadline = own_key WHERE token = given;
    END IF;
END $$;

-- Completes a callback with a payload or a failure. `sent` is 'sent', 'duplicate', 'late' or 'unknown', and `to_id` is the run's id. It
-- only inserts, so the caller's transaction holds up nothing.
CREATE OR REPLACE FUNCTION durable.send_completion(given text, new_payload jsonb, failure jsonb, OUT sent text, OUT to_id text) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    callback durable.callbacks;
    run      durable.runs;
    moment   bigint := durable.micros(durable.now());
BEGIN
    PERFORM durable.require_coordinator();
    SELECT * INTO callback FROM durable.callbacks WHERE token = given;
    SELECT * INTO run FROM durable.runs WHERE id = callback.workflow_id;
    to_id := run.id;
    IF NOT FOUND THEN
        sent := 'unknown';
        RETURN;
    END IF;
    PERFORM FROM durable.messages WHERE workflow_id = run.id AND origin = run.origin AND name = callback.message AND dedupe_key = 'completion';
    IF FOUND THEN
        sent := 'duplicate';
        RETURN;
    END IF;

    sent := 'late';
    -- A retry may have taken the callback back, or the run may have continued as new.
    PERFORM FROM durable.checkpoints WHERE workflow_id = run.id AND run_id = run.run_id AND key = callback.key AND output #>> '{}' = given;
    IF NOT FOUND OR callback.is_dropped OR run.finished_at IS NOT NULL THEN
        RETURN;
    END IF;
    PERFORM FROM durable.checkpoints
    WHERE workflow_id = run.id AND run_id = run.run_id AND key = callback.deadline AND (output::bigint >= moment) IS NOT TRUE;
    IF NOT FOUND THEN
        sent := CASE WHEN durable.post(run.id, run.origin, callback.message, new_payload, failure, 'completion') THEN 'sent' ELSE 'duplicate' END;
    END IF;
END $$;

-- Deletes up to `most` of the callbacks of a history that has ended, with their completions. Returns how many.
CREATE OR REPLACE FUNCTION durable.erase_callbacks(of_id text, of_origin uuid, old_run_id uuid, most integer) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    old    record;
    erased integer := 0;
BEGIN
    FOR old IN SELECT token, message FROM durable.callbacks WHERE workflow_id = of_id AND run_id = old_run_id LIMIT most LOOP
        DELETE FROM durable.callbacks WHERE token = old.token;
        DELETE FROM durable.messages WHERE workflow_id = of_id AND origin = of_origin AND name = old.message AND dedupe_key = 'completion';
        erased := erased + 1;
    END LOOP;
    RETURN erased;
END $$;
