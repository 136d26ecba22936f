-- Retrying a run: its failures that nothing has acted on are taken back, and it goes on under the same id. So no effect that has
-- succeeded is repeated.

-- Whether a live worker may have other code for this finished run than the one that it ended on. With no worker, there is no telling.
CREATE OR REPLACE FUNCTION durable.may_have_new_code(run durable.runs, history durable.checkpoints[]) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    last_build text := (
        SELECT regexp_replace(build, ' [(](late|skipped|kept)[)]$', '') FROM unnest(history) WHERE build IS NOT NULL ORDER BY recorded_at DESC LIMIT 1);
BEGIN
    RETURN (SELECT bool_or(coalesce(build <> last_build, started_at > run.finished_at)) OR count(DISTINCT build) > 1 OR count(*) = 0
            FROM durable.workers w WHERE durable.serves(w, run.name, run.queue));
END $$;

-- Whether a run's failure is this failure of a step, perhaps with context added.
CREATE OR REPLACE FUNCTION durable.comes_from(failure jsonb, of_step jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN failure->>'message' = of_step->>'message' OR failure->'causes' ? (of_step->>'message');

-- The keys of the checkpoints that a retry of this finished run takes back, or else why it cannot help, and what can. With `for_fork`
-- a cancellation is taken back too. `is_undone` says that the run's compensations have undone all its work.
CREATE OR REPLACE FUNCTION durable.plan_retry(
    run durable.runs, history durable.checkpoints[], for_fork boolean, OUT redone text[], OUT refusal text, OUT is_undone boolean
) LANGUAGE plpgsql AS $$
DECLARE
    failure  jsonb;
    unmended text[] := durable.open_failures(history, '{}', NULL);
    undo     text := (SELECT key FROM unnest(history) WHERE durable.compensation_of(key) IS NOT NULL AND durable.has_effect(key) ORDER BY number LIMIT 1);
    handled  text;
BEGIN
    SELECT error INTO failure FROM durable.results WHERE workflow_id = run.id AND run_id = run.run_id;
    redone := ARRAY(
        SELECT key FROM durable.pick(history, unmended, true)
        WHERE (durable.compensation_of(key) IS NULL) = (undo IS NULL) AND (for_fork OR error->>'kind' <> 'cancelled'));
    refusal := durable.forked_as(run.id);
    is_undone := false;

    IF refusal IS NOT NULL THEN
        RETURN;
    ELSIF run.status = 'cancelled' AND NOT for_fork AND (undo IS NULL OR failure->>'kind' <> 'cancelled') THEN
        refusal := 'it is cancelled, and has not failed' || coalesce(': fork it from ' || to_json(unmended[1]), '');
    ELSIF durable.is_compensating(run, history) THEN
        refusal := 'it was terminated during its compensations';
    ELSIF undo IS NOT NULL AND cardinality(redone) = 0 THEN
        -- A compensation can also fail in its own code, or act on a step's failure.
        is_undone := coalesce(failure->>'causes', '') !~ 'the compensation .* failed too';
        IF is_undone OR NOT durable.may_have_new_code(run, history) THEN
            refusal := format('its compensation %s has run: fork it from %s or, if they undid an earlier step too, from that', to_json(undo), to_json(coalesce(
                (SELECT key FROM unnest(history) WHERE durable.compensation_of(key) IS NOT NULL AND error IS NOT NULL AND NOT is_undone ORDER BY number LIMIT 1),
                (SELECT key FROM durable.undone_effects(history) WHERE is_likely ORDER BY number LIMIT 1),
                (SELECT key FROM unnest(history) ORDER BY number LIMIT 1))));
        END IF;
        is_undone := is_undone AND NOT EXISTS (
            SELECT key FROM unnest(history) WHERE durable.has_effect(key) AND error IS NULL AND durable.compensation_of(key) IS NULL
            EXCEPT SELECT key FROM durable.undone_effects(history) WHERE is_likely);
    ELSIF undo IS NULL THEN
        -- The failure that ended the run may be one that it has acted on.
        SELECT min(key) FILTER (WHERE place = 1) INTO handled FROM (
            SELECT key, row_number() OVER (ORDER BY number) AS place FROM durable.pick(history, unmended, false)
            WHERE durable.comes_from(failure, error)) AS same
        WHERE failure->>'kind' = 'cancelled' OR NOT EXISTS (SELECT FROM durable.pick(history, redone, true) WHERE durable.comes_from(failure, error));
        IF handled IS NULL AND cardinality(redone) = 0 AND run.status = 'failed' AND NOT durable.may_have_new_code(run, history) THEN
            SELECT key INTO handled FROM durable.pick(history, unmended, false) WHERE error IS NOT NULL ORDER BY number LIMIT 1;
            refusal := 'no step of it failed, and the same code would fail in the same way: deploy a fix and retry it then' || coalesce(
                ', or fork it from the step whose result it failed on, such as ' || (
                    SELECT to_json(key) FROM unnest(history) WHERE key !~ '@(sleep|deadline|publish|tag):[^/]*$|@undo:|@compensating' AND number IS NOT NULL ORDER BY number DESC LIMIT 1), '');
        END IF;
        IF handled IS NOT NULL THEN
            SELECT format('%s began after %s failed: fork it from %2$s, which repeats %3$s of the steps that succeeded',
                          to_json((array_agg(key ORDER BY number))[1]), to_json(handled), count(*) FILTER (WHERE error IS NULL))
            INTO refusal FROM durable.pick(history, durable.follow_links(history, ARRAY[handled], true), true) WHERE durable.has_effect(key);
        END IF;
    END IF;

    IF refusal IS NULL THEN
        redone := durable.with_dependents(history, redone)
            || ARRAY(SELECT key FROM unnest(history) WHERE undo IS NULL AND (durable.compensation_of(key) IS NOT NULL OR key = '@compensating'));
        redone := redone || ARRAY(SELECT key FROM durable.deadlines(history) WHERE end_key IN (SELECT unnest(redone)));
    END IF;
END $$;

-- Takes these checkpoints back, records `value` in place of the failure of `supplied_key` if that is given, and queues the run. The
-- caller has locked it. Returns what runs again.
CREATE OR REPLACE FUNCTION durable.redo(
    run durable.runs, history durable.checkpoints[], redone text[], supplied_key text, value jsonb, for_fork boolean
) RETURNS jsonb[] LANGUAGE plpgsql AS $$
DECLARE
    moment   timestamptz := durable.now();
    gap      bigint := durable.first_gap(history, redone);
    dropped  jsonb := durable.dropped_reply();
    entry    durable.checkpoints;
    children record;
    message  bigint;
BEGIN
    PERFORM FROM durable.deferred WHERE workflow_id = run.id AND origin = run.origin AND kind = 'children' AND subject IN ('@cancel', '@terminate');
    PERFORM durable.refuse(format('the children of %s are being cancelled: wait until they have ended', to_json(run.id))) WHERE FOUND;

    FOR entry IN SELECT * FROM durable.pick(history, redone, true) LOOP
        DELETE FROM durable.checkpoints WHERE workflow_id = run.id AND run_id = run.run_id AND key = entry.key;
        UPDATE durable.messages SET takers = takers - 1 WHERE workflow_id = run.id AND id = entry.message;
        IF NOT durable.has_effect(entry.key) THEN
            -- A callback that was completed with a failure can be completed again.
            DELETE FROM durable.messages WHERE workflow_id = run.id AND id = entry.message AND starts_with(name, '@callback:') AND error IS NOT NULL;
            -- Progress that this key published stays. Its `execution` is changed, so that the key's next update is not taken for a
            -- repeat of it.
            UPDATE durable.updates SET execution = -place WHERE workflow_id = run.id AND run_id = run.run_id AND key = entry.key;
        ELSIF entry.error->>'kind' <> 'cancelled' THEN
            DELETE FROM durable.unrecorded WHERE workflow_id = run.id AND run_id = run.run_id AND key = entry.key;
            entry.build := regexp_replace(entry.build, ' [(]kept[)]$', '');
            INSERT INTO durable.failed_attempts (workflow_id, run_id, key, attempt, error, build, started_at, failed_at, retry_at, was_last)
            VALUES (run.id, run.run_id, entry.key, entry.attempt, entry.error, entry.build, entry.started_at, entry.recorded_at, moment, true)
            ON CONFLICT (workflow_id, run_id, key, attempt) DO UPDATE SET was_last = true;
        END IF;
    END LOOP;
    FOR entry IN SELECT * FROM durable.pick(history, redone, false) WHERE number > gap LOOP
        entry.build := durable.mark_kept(entry.build);
        UPDATE durable.checkpoints SET build = entry.build WHERE workflow_id = run.id AND run_id = run.run_id AND key = entry.key;
    END LOOP;
    -- The replay drops again the replies and callbacks that it still has no use for.
    FOR message IN SELECT h.message FROM unnest(history) h WHERE h.message IS NOT NULL AND strpos(key, '(request)') > 0 LOOP
        UPDATE durable.messages SET refusal = NULL, answered_at = NULL WHERE workflow_id = run.id AND id = message AND refusal = dropped;
    END LOOP;
    UPDATE durable.callbacks SET is_dropped = false WHERE workflow_id = run.id AND run_id = run.run_id AND is_dropped;
    IF supplied_key IS NOT NULL THEN
        INSERT INTO durable.checkpoints (workflow_id, run_id, key, output, recorded_at) VALUES (run.id, run.run_id, supplied_key, value, moment);
    END IF;

    SELECT * INTO children FROM durable.mend_children(run, run, history, array_remove(redone, supplied_key), for_fork, NULL);
    -- A child that was retried on its own has sent a message for each time that it ended. A deadline that has passed would only end the
    -- run again.
    FOR message IN SELECT id FROM durable.unread_failures(run) WHERE name IN (SELECT unnest(children.outdated)) LOOP
        DELETE FROM durable.messages WHERE workflow_id = run.id AND id = message;
    END LOOP;
    DELETE FROM durable.messages WHERE workflow_id = run.id AND name IN ('@cancel', '@terminate') AND takers = 0 AND sent_at <= moment;
    DELETE FROM durable.results WHERE workflow_id = run.id AND run_id = run.run_id RETURNING error INTO entry.error;
    -- The run begins again, so it needs a slot and counts against its queue's rate.
    UPDATE durable.runs
    SET status = 'queued', due_at = moment, finished_at = NULL, awaits = NULL, stage = 'new', slot_of = NULL, refused_by = NULL, on_trial = false,
        offered_as = NULL, holds_children = children.holds, cut_short = cut_short OR entry.error->>'kind' = 'terminated' AND started_at IS NOT NULL
    WHERE id = run.id;
    PERFORM durable.note_key_changes(ARRAY[run.id]), durable.commit_as_one();
    RETURN durable.describe_redone(run.id, history, array_remove(redone, supplied_key), NULL) || children.listed;
END $$;

-- The failures of children that the run has not received.
CREATE OR REPLACE FUNCTION durable.unread_failures(run durable.runs) RETURNS TABLE (id bigint, name text) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT m.id, m.name FROM durable.messages m
    WHERE workflow_id = run.id AND origin = run.origin AND starts_with(m.name, '@child:') AND takers = 0 AND error IS NOT NULL;
END $$;

-- Retries a finished run that the caller has locked, with `value` as the result of `supplied_key` if that is given. Returns what runs again.
CREATE OR REPLACE FUNCTION durable.retry_with(run durable.runs, supplied_key text, value jsonb) RETURNS jsonb[]
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
    history durable.checkpoints[] := durable.outline_of(run);
    plan    record;
BEGIN
    SELECT * INTO plan FROM durable.plan_retry(run, history, false);
    PERFORM durable.refuse(plan.refusal) WHERE plan.refusal IS NOT NULL;
    IF supplied_key IS NOT NULL AND NOT EXISTS (SELECT FROM durable.pick(history, plan.redone, true) WHERE key = supplied_key AND error IS NOT NULL) THEN
        PERFORM durable.refuse(format('%s is not a step that it failed at', to_json(supplied_key)) || coalesce(
            (SELECT ': fork it from there' FROM unnest(history) WHERE key = supplied_key),
            (SELECT ', as ' || to_json(key) || ' is' FROM durable.pick(history, plan.redone, true) WHERE error IS NOT NULL LIMIT 1), ''));
    END IF;
    RETURN durable.redo(run, history, plan.redone, supplied_key, value, false);
END $$;

-- What a handle calls. It names the failure by its time.
CREATE OR REPLACE FUNCTION durable.retry_run(wanted text, failed_at timestamptz) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    run durable.runs;
BEGIN
    -- A run that has not ended is refused without a lock, which would have to wait for its tx steps.
    SELECT * INTO run FROM durable.runs WHERE id = wanted;
    IF run.finished_at IS NOT NULL THEN
        PERFORM durable.lock_shard(wanted);
        SELECT * INTO run FROM durable.runs WHERE id = wanted FOR UPDATE;
    END IF;
    IF (run.status IN ('failed', 'cancelled') AND run.finished_at = coalesce(failed_at, run.finished_at)) IS NOT TRUE THEN
        PERFORM durable.refuse(format('run %s is %s', to_json(wanted), coalesce(run.status, 'deleted')));
    END IF;
    PERFORM durable.retry_with(run, NULL, NULL);
END $$;
