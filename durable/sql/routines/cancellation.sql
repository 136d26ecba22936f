-- Cancelling a run. A cancellation is a message, and the run's code deals with it in a pass. But a pass needs a worker and a slot, so
-- whatever needs no code is done when the message's wake is drained.

-- The failure that the run's earliest due cancellation gives it. Null if it has none, or has received one already.
CREATE OR REPLACE FUNCTION durable.due_cancellation(of_id text, of_origin uuid) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    first record;
BEGIN
    SELECT takers, sent_at, error INTO first FROM durable.messages
    WHERE workflow_id = of_id AND origin = of_origin AND name = '@cancel' ORDER BY takers DESC, sent_at LIMIT 1;
    RETURN CASE WHEN first.takers = 0 AND first.sent_at <= durable.now()
        THEN coalesce(first.error, '{"kind": "cancelled", "message": "the run was cancelled", "permanent": true}') END;
END $$;

-- Whether a cancellation or a termination of this run is due, or has been received.
CREATE OR REPLACE FUNCTION durable.is_asked_to_stop(of_id text, of_origin uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    moment timestamptz := durable.now();
BEGIN
    PERFORM FROM durable.messages
    WHERE workflow_id = of_id AND origin = of_origin AND name IN ('@cancel', '@terminate') AND sent_at <= moment LIMIT 1;
    RETURN FOUND;
END $$;

-- Whether the run may have had an effect. A fork that no worker has claimed has those of the steps that it kept.
CREATE OR REPLACE FUNCTION durable.has_begun(run durable.runs) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF run.started_at IS NULL AND NOT run.cut_short THEN
        PERFORM FROM durable.checkpoints WHERE workflow_id = run.id AND run_id = run.run_id AND number IS NOT NULL LIMIT 1;
        RETURN FOUND;
    END IF;
    RETURN true;
END $$;

-- Ends a cancelled run that has not begun, and passes any other's cancellation on to its children. The caller has locked the run.
CREATE OR REPLACE FUNCTION durable.apply_cancellation(of_id text, of_origin uuid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment  timestamptz := durable.now();
    failure jsonb := durable.due_cancellation(of_id, of_origin);
    run     durable.runs;
BEGIN
    SELECT * INTO run FROM durable.runs WHERE id = of_id AND origin = of_origin;
    IF failure IS NULL OR run.id IS NULL OR run.finished_at IS NOT NULL THEN
        RETURN;
    ELSIF durable.has_begun(run) THEN
        -- The pass may be recording the cancellation just now. The children that it starts afterwards are not cancelled.
        PERFORM durable.stop_children(of_id, of_origin, '@cancel', moment);
    ELSE
        UPDATE durable.runs SET status = 'cancelled', finished_at = moment, due_at = NULL WHERE id = of_id;
        INSERT INTO durable.results (workflow_id, run_id, error) VALUES (of_id, run.run_id, failure);
        PERFORM durable.tell_family(ARRAY[of_id], '@cancel'), durable.note_key_changes(ARRAY[of_id]);
    END IF;
END $$;

-- For a pass over a run that has recorded nothing: the failure to end it with, if it was cancelled before it began. A claim can
-- come before the wake of a cancellation has been drained, or before a parent's has reached all its children.
CREATE OR REPLACE FUNCTION durable.cancellation_before_start(of_id text) RETURNS jsonb LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    run    durable.runs;
    moment timestamptz := durable.now();
    sent   timestamptz;
BEGIN
    SELECT * INTO run FROM durable.runs WHERE id = of_id AND run_id = origin AND awaits IS NULL AND NOT cut_short;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF run.tie = 'attached' THEN
        -- Only one of the parent's cancellations counts, and not for the children that it starts afterwards.
        SELECT sent_at INTO sent FROM durable.messages
        WHERE workflow_id = run.parent_id AND origin = run.parent_origin AND name = '@cancel' ORDER BY takers DESC, sent_at LIMIT 1;
        IF sent BETWEEN run.created_at AND moment THEN
            RETURN '{"kind": "cancelled", "message": "the run was cancelled", "permanent": true}';
        END IF;
    END IF;
    RETURN durable.due_cancellation(of_id, run.origin);
END $$;

-- A run's deadline is a cancellation whose `sent_at` is in the future. Its wake is deferred until then.
CREATE OR REPLACE FUNCTION durable.set_deadline(to_id text, to_origin uuid, deadline timestamptz) RETURNS void
LANGUAGE plpgsql STRICT AS $$
BEGIN
    INSERT INTO durable.messages (workflow_id, origin, name, error, sent_at)
    VALUES (to_id, to_origin, '@cancel',
            '{"kind": "cancelled", "message": "the run passed its deadline", "permanent": true}', deadline);
    INSERT INTO durable.deferred (workflow_id, origin, kind, subject, due_at) VALUES (to_id, to_origin, 'deadline', '', deadline);
END $$;
