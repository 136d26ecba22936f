-- Requests. A request is a signal whose name ends in " (request)", and whose row later gets the answer. It always has a deduplication key,
-- by which a repeat finds that row.

-- Sends a request, unless it has been sent under this key. `sent` is what send returns, or 'stalled' if nothing was sent because the
-- run is. `message` is the request's id, if there is one.
CREATE OR REPLACE FUNCTION durable.send_request(
    to_id text, expected text, new_name text, new_payload jsonb, new_key text, OUT sent text, OUT message bigint, OUT stall text
) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    run durable.runs;
BEGIN
    SELECT * INTO run FROM durable.runs WHERE id = to_id;
    IF run.status = 'stalled' AND run.name = coalesce(expected, run.name) THEN
        SELECT 'stalled', run.stall INTO sent, stall;
    ELSE
        sent := durable.send(to_id, expected, new_name, new_payload, new_key);
        -- The run may have been started since it was read.
        SELECT * INTO run FROM durable.runs WHERE id = to_id;
    END IF;
    SELECT id INTO message FROM durable.messages WHERE workflow_id = to_id AND origin = run.origin AND name = new_name AND dedupe_key = new_key;
END $$;

-- Records a request's answer or refusal, unless it has one, and writes the checkpoint of the operation that gives it. Returns whether
-- that checkpoint is new, or null if the token is stale.
CREATE OR REPLACE FUNCTION durable.answer_request(
    held_id text, held_token bigint, held_run_id uuid, own_key text, new_build text, new_number bigint, new_seen bigint,
    request bigint, new_answer jsonb, new_refusal jsonb
) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    moment timestamptz := durable.now();
BEGIN
    IF durable.hold(held_id, held_token) IS NULL THEN
        RETURN NULL;
    END IF;
    UPDATE durable.messages SET answer = new_answer, refusal = new_refusal, answered_at = moment
    WHERE workflow_id = held_id AND id = request AND answered_at IS NULL;
    INSERT INTO durable.checkpoints (workflow_id, run_id, key, number, output, seen, build, attempt, started_at, recorded_at)
    VALUES (held_id, held_run_id, own_key, new_number, 'null', new_seen, new_build, 1, moment, moment)
    ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;

-- The refusal of a request whose reply the workflow has dropped. A retry or a fork takes it back, since the code may then go another way.
CREATE OR REPLACE FUNCTION durable.dropped_reply() RETURNS jsonb LANGUAGE sql IMMUTABLE
RETURN jsonb '{"kind": "error", "message": "the workflow dropped the request without answering it", "permanent": true}';

-- Notes that the workflow has dropped the replies to these requests, and these callbacks. Every replay does so again.
CREATE OR REPLACE FUNCTION durable.note_dropped(held_id text, held_token bigint, requests bigint[], tokens text[]) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    moment  timestamptz := durable.now();
    dropped jsonb := durable.dropped_reply();
    request bigint;
BEGIN
    IF durable.hold(held_id, held_token) IS NOT NULL THEN
        FOREACH request IN ARRAY requests LOOP
            UPDATE durable.messages SET answered_at = moment, refusal = dropped WHERE workflow_id = held_id AND id = request AND answered_at IS NULL;
        END LOOP;
        UPDATE durable.callbacks SET is_dropped = true WHERE token = ANY (tokens) AND workflow_id || '' = held_id AND NOT is_dropped;
    END IF;
END $$;

-- For each of these requests, by its place from 1, what its caller is waiting for. It returns no row for one that has yet to be answered
-- by a run that is going on.
CREATE OR REPLACE FUNCTION durable.read_answers(ids text[], requests bigint[])
RETURNS TABLE (place integer, answer text, refusal text, rejection text, stall text) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    run     record;
    request record;
BEGIN
    FOR i IN 1..cardinality(ids) LOOP
        -- The run is read first. If it has finished, the request's row is then final too.
        SELECT r.origin, r.finished_at, CASE WHEN r.status = 'stalled' THEN r.stall END AS stall INTO run FROM durable.runs r WHERE id = ids[i];
        SELECT m.origin, m.answer::text, m.refusal::text, m.rejection INTO request FROM durable.messages m WHERE workflow_id = ids[i] AND id = requests[i];
        CONTINUE WHEN request.origin = run.origin AND num_nonnulls(request.answer, request.refusal, request.rejection, run.finished_at, run.stall) = 0;
        RETURN QUERY SELECT i, request.answer, request.refusal, request.rejection, CASE WHEN request.origin = run.origin THEN run.stall END;
    END LOOP;
END $$;
