-- The heartbeats of long steps. A step's latest is kept in its row with the attempt 0, which polling.sql describes. It adds these to `error`:
--
--   cursor   the value that the step gave
--   beat_at  when it was written
--   order    the pass's token and a counter, by which a write of the same pass that arrives late is ignored
--   digest   a hash of the cursor. Crash-loop detection takes a change in it for progress

-- Records a heartbeat. The caller has checked the fence.
CREATE OR REPLACE FUNCTION durable.note_heartbeat(of_id text, of_run_id uuid, own_key text, new_build text, beat jsonb, took interval)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := durable.now();
    latest jsonb := beat - 'kind' - 'message' || jsonb_build_object('beat_at', moment);
BEGIN
    INSERT INTO durable.failed_attempts AS a (workflow_id, run_id, key, attempt, error, build, started_at, failed_at, retry_at)
    VALUES (of_id, of_run_id, own_key, 0, beat || latest || '{"looks": 0}', new_build, moment - took, moment, moment)
    ON CONFLICT (workflow_id, run_id, key, attempt) DO UPDATE
    SET error = a.error || latest
    WHERE (a.error->'order'->0 = latest->'order'->0 AND a.error->'order'->1 >= latest->'order'->1) IS NOT TRUE;
END $$;
