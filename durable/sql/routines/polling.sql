-- Steps that poll. The wait between two looks is a backoff after which no attempt has failed. So a step that has found nothing has
-- one row in failed_attempts, with the attempt 0, and each further look updates that row:
--
--   error       has the number of those looks, as `looks`
--   started_at  is when the first of them began
--   failed_at   is when the last of them ended
--   retry_at    is when the next is due
--
-- Whatever reads or deletes a backoff thus does the same for a poll, and so does a worker of format 1. Only what lists failed
-- attempts has to leave this row out.

-- Records a look that has found nothing. The caller has checked the fence.
CREATE OR REPLACE FUNCTION durable.note_look(
    of_id text, of_run_id uuid, own_key text, new_build text, tally jsonb, took interval, delay interval
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- As many failed attempts as a run's story shows.
    kept constant integer := 20;
    moment timestamptz := durable.now();
    latest record;
    oldest integer;
BEGIN
    INSERT INTO durable.failed_attempts AS a (workflow_id, run_id, key, attempt, error, build, started_at, failed_at, retry_at)
    VALUES (of_id, of_run_id, own_key, 0, tally, new_build, moment - took, moment, moment + delay)
    ON CONFLICT (workflow_id, run_id, key, attempt) DO UPDATE
    SET error = a.error || excluded.error, build = excluded.build, failed_at = excluded.failed_at, retry_at = excluded.retry_at
    WHERE a.error->'looks' < excluded.error->'looks';
    IF NOT FOUND THEN
        RETURN; -- the same write, sent again after its reply was lost
    END IF;

    -- The look has answered, which renews the step's retries as retrying the run does. The step can thus fail any number of
    -- times, so its older failed attempts are deleted, a batch with each look.
    SELECT attempt, was_last INTO latest FROM durable.failed_attempts
    WHERE workflow_id = of_id AND run_id = of_run_id AND key = own_key ORDER BY attempt DESC LIMIT 1;
    IF latest.attempt > 0 AND NOT latest.was_last THEN
        UPDATE durable.failed_attempts SET was_last = true
        WHERE workflow_id = of_id AND run_id = of_run_id AND key = own_key AND attempt = latest.attempt;
    END IF;
    IF latest.attempt > kept THEN
        SELECT attempt INTO oldest FROM durable.failed_attempts
        WHERE workflow_id = of_id AND run_id = of_run_id AND key = own_key AND attempt > 0 ORDER BY attempt LIMIT 1;
        DELETE FROM durable.failed_attempts
        WHERE workflow_id = of_id AND run_id = of_run_id AND key = own_key
          AND attempt BETWEEN oldest AND oldest + least(latest.attempt - kept - oldest, 500);
    END IF;
END $$;
