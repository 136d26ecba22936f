-- Messages: signals, and the engine's own messages, whose names begin with @. Terminating a run is here too.
--
-- A sender only inserts, into messages and wakes, so it neither waits for the engine nor holds it up. For each wake, a
-- worker raises the run's wake counter (wakes.sql). A pass suspends its run only if the counter has not changed since the
-- pass last read the inbox (inbox.sql), so a run never sleeps through a message that it waits for.

-- Inserts a message and its wake. Returns false if the run already has a message with this name and deduplication key.
CREATE OR REPLACE FUNCTION durable.post(
    to_id text, to_origin uuid, new_name text, new_payload jsonb, new_error jsonb, new_key text
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    problem text;
BEGIN
    LOOP
        INSERT INTO durable.messages (workflow_id, origin, name, payload, error, dedupe_key, sent_at)
        VALUES (to_id, to_origin, new_name, new_payload, new_error, new_key, durable.now())
        ON CONFLICT DO NOTHING;
        EXIT WHEN FOUND;
        PERFORM FROM durable.messages WHERE workflow_id = to_id AND origin = to_origin AND name = new_name AND dedupe_key = new_key;
        IF FOUND THEN
            RETURN false;
        END IF;
        -- The conflict was on the message's id, so the sequence is behind.
        problem := durable.advance_sequences();
        IF problem IS NOT NULL THEN
            RAISE EXCEPTION 'cannot send the message: %', problem USING ERRCODE = 'object_not_in_prerequisite_state';
        END IF;
    END LOOP;
    INSERT INTO durable.wakes (workflow_id, origin, cause) VALUES (to_id, to_origin, new_name);
    RETURN durable.commit_as_one();
END $$;

-- Sends a message to the run with this id. Returns 'sent', 'duplicate', 'finished' or 'unknown'. If the run's workflow
-- is not `expected`, it returns 'named ' followed by that workflow. None of these is an error, so the caller's
-- transaction stays usable.
CREATE OR REPLACE FUNCTION durable.send(to_id text, expected text, new_name text, new_payload jsonb, new_key text)
RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    run record;
BEGIN
    PERFORM durable.require_coordinator();
    SELECT name, origin, finished_at INTO run FROM durable.runs WHERE id = to_id;
    IF NOT FOUND THEN
        RETURN 'unknown';
    ELSIF run.name <> expected THEN
        RETURN 'named ' || run.name;
    ELSIF run.finished_at IS NOT NULL THEN
        PERFORM FROM durable.messages
        WHERE workflow_id = to_id AND origin = run.origin AND name = new_name AND dedupe_key = new_key;
        RETURN CASE WHEN FOUND THEN 'duplicate' ELSE 'finished' END;
    END IF;
    RETURN CASE WHEN durable.post(to_id, run.origin, new_name, new_payload, NULL, new_key) THEN 'sent' ELSE 'duplicate' END;
END $$;

-- Sends a signal for a run, and writes the checkpoint that says whether it was accepted. Returns what send does, 'recorded'
-- if the checkpoint was there already, or null if the token is stale.
--
-- A worker of format 1 sends under the deduplication key `old_key`, and writes the checkpoint afterwards. If it crashed in
-- between, the signal is not sent again.
CREATE OR REPLACE FUNCTION durable.send_from(
    held_id text, held_token bigint, held_run_id uuid, own_key text, new_build text, new_number bigint, new_fingerprint bigint,
    new_seen bigint, to_id text, new_name text, new_payload jsonb, old_key text
) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    moment    timestamptz := durable.now();
    to_origin uuid;
    sent      text;
BEGIN
    IF durable.hold(held_id, held_token) IS NULL THEN
        RETURN NULL;
    END IF;
    INSERT INTO durable.checkpoints (workflow_id, run_id, key, number, output, fingerprint, seen, build, attempt, started_at, recorded_at)
    VALUES (held_id, held_run_id, own_key, new_number, 'true', new_fingerprint, new_seen, new_build, 1, moment, moment)
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN 'recorded';
    END IF;
    PERFORM durable.await_run(to_id);
    SELECT origin INTO to_origin FROM durable.runs WHERE id = to_id;
    PERFORM FROM durable.messages WHERE workflow_id = to_id AND origin = to_origin AND name = new_name AND dedupe_key = old_key;
    IF FOUND THEN
        RETURN 'duplicate';
    END IF;
    sent := durable.send(to_id, NULL, new_name, new_payload, NULL);
    IF sent <> 'sent' THEN
        UPDATE durable.checkpoints SET output = 'false' WHERE workflow_id = held_id AND run_id = held_run_id AND key = own_key;
    END IF;
    RETURN sent;
END $$;

-- Ends the run at once, as terminated. If its row is locked, this returns false, and ends the run's tx steps, since
-- they may be what holds the lock.
CREATE OR REPLACE FUNCTION durable.terminate(doomed text, doomed_origin uuid) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    current uuid;
BEGIN
    PERFORM durable.lock_shard(doomed);
    SELECT run_id INTO current FROM durable.runs
    WHERE id = doomed AND origin = doomed_origin AND finished_at IS NULL FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        UPDATE durable.runs
        SET status = 'cancelled', finished_at = durable.now(), due_at = NULL, worker = NULL, token = NULL,
            stall = NULL, offered_as = NULL
        WHERE id = doomed;
        INSERT INTO durable.results (workflow_id, run_id, error)
        VALUES (doomed, current, '{"kind": "terminated", "message": "the run was terminated", "permanent": true}');
        PERFORM durable.tell_family(ARRAY[doomed], '@terminate'), durable.note_key_changes(ARRAY[doomed]);
        RETURN true;
    END IF;
    -- If the run has finished already, delete the request to terminate it, which must not be there if the run is
    -- retried. The lock prevents a retry meanwhile.
    PERFORM FROM durable.runs WHERE id = doomed AND origin = doomed_origin AND finished_at IS NOT NULL
    FOR NO KEY UPDATE SKIP LOCKED;
    IF FOUND THEN
        DELETE FROM durable.messages WHERE workflow_id = doomed AND origin = doomed_origin AND name = '@terminate';
        RETURN true;
    ELSIF NOT EXISTS (SELECT 1 FROM durable.runs WHERE id = doomed AND origin = doomed_origin) THEN
        RETURN true;
    END IF;
    BEGIN
        PERFORM durable.end_transactions(ARRAY[durable.mark_of(doomed)]);
    EXCEPTION WHEN insufficient_privilege THEN
        -- This role may not end those backends. The worker that holds the run may, and it processes wakes too.
    END;
    RETURN false;
END $$;

-- Carries out the termination that this run has been sent, for a caller who waits for it. Returns false if the run is
-- locked.
CREATE OR REPLACE FUNCTION durable.complete_termination(doomed text) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    doomed_origin uuid;
BEGIN
    SELECT origin INTO doomed_origin FROM durable.runs WHERE id = doomed AND finished_at IS NULL;
    PERFORM FROM durable.messages WHERE workflow_id = doomed AND origin = doomed_origin AND name = '@terminate';
    IF NOT FOUND THEN
        RETURN true;
    ELSIF NOT durable.terminate(doomed, doomed_origin) THEN
        RETURN false;
    END IF;
    DELETE FROM durable.wakes WHERE workflow_id = doomed AND id = ANY (ARRAY(
        SELECT id FROM durable.wakes WHERE workflow_id = doomed AND cause = '@terminate' FOR UPDATE SKIP LOCKED));
    RETURN true;
END $$;
