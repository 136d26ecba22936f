-- What a retry or a fork does with the children whose start stays in the history, and whose result does not.

-- Those children. One that the workflow itself has cancelled is `is_unwanted`, as far as can be told from the name of its workflow.
CREATE OR REPLACE FUNCTION durable.unreceived_children(history durable.checkpoints[], redone text[])
RETURNS TABLE (id text, start_key text, result_key text, is_unwanted boolean) LANGUAGE sql IMMUTABLE SET enable_nestloop = off AS $$
    WITH kept AS MATERIALIZED (SELECT * FROM durable.pick(history, redone, false))
    SELECT output #>> '{}', key, replace(key, '@child:', '@result:'),
           substring(key FROM '@child:([^/#]*)(?:#[0-9]+)?$') IN (
               SELECT substring(key FROM '@cancel:([^/#]*)(?:#[0-9]+)?$') FROM kept WHERE key ~ '@cancel:[^/]*$' AND error IS NULL)
    FROM kept start
    WHERE key ~ '@child:[^/]*$' AND output IS NOT NULL AND NOT EXISTS (SELECT FROM kept WHERE key = replace(start.key, '@child:', '@result:'))
      -- If only compensations are redone, the rest of the run stays as it ended.
      AND (durable.compensation_of(key) IS NOT NULL OR NOT (SELECT every(durable.compensation_of(k) IS NOT NULL) IS TRUE FROM unnest(redone) k))
    ORDER BY number
$$;

-- Retries a child that has failed or, `for_fork`, has been cancelled. Returns what runs again in it, or else the `obstacle`, and whether
-- that is that it has undone its own work. The caller has locked it.
CREATE OR REPLACE FUNCTION durable.continue_child(
    child durable.runs, for_fork boolean, OUT listed jsonb[], OUT obstacle text, OUT is_undone boolean
) LANGUAGE plpgsql AS $$
DECLARE
    history durable.checkpoints[];
    redone  text[];
BEGIN
    listed := '{}';
    IF child.status = 'cancelled' OR child.finished_at IS NULL AND durable.is_asked_to_stop(child.id, child.origin) THEN
        IF NOT for_fork THEN
            obstacle := 'it has been cancelled';
            RETURN;
        END IF;
        PERFORM durable.refuse(format('its child %s is being cancelled: wait until that has ended', to_json(child.id))) WHERE child.finished_at IS NULL;
    END IF;
    IF child.status IN ('failed', 'cancelled') THEN
        history := durable.outline_of(child);
        SELECT * INTO redone, obstacle, is_undone FROM durable.plan_retry(child, history, for_fork);
        IF obstacle IS NULL THEN
            listed := durable.redo(child, history, redone, NULL, NULL, for_fork);
        END IF;
    END IF;
END $$;

-- Lets those children go on, and report to `heir`, which is `parent` itself or its fork. A child that cannot go on is a reason to refuse a
-- retry. A fork starts it anew if its result is the `chosen` key or it has undone its own work, and otherwise gets its failure again.
--
-- Returns what runs again in the children, the names of the messages whose failures no longer stand, the keys of the starts to be
-- made anew and of those whose failure stands, and whether any child waits for `heir` to be claimed (see release_children).
CREATE OR REPLACE FUNCTION durable.mend_children(
    parent durable.runs, heir durable.runs, history durable.checkpoints[], redone text[], for_fork boolean, chosen text,
    OUT listed jsonb[], OUT outdated text[], OUT anew text[], OUT stuck text[], OUT holds boolean
) LANGUAGE plpgsql AS $$
DECLARE
    start     record;
    child     durable.runs;
    more      jsonb[];
    item      jsonb;
    obstacle  text;
    is_undone boolean;
    has_failed boolean;
BEGIN
    SELECT '{}', '{}', '{}', '{}', false INTO listed, outdated, anew, stuck, holds;
    FOR start IN SELECT * FROM durable.unreceived_children(history, redone) LOOP
        PERFORM durable.lock_shard(start.id), durable.await_run(start.id);
        SELECT * INTO child FROM durable.runs WHERE id = start.id FOR NO KEY UPDATE;
        CONTINUE WHEN child.tie = 'detached';
        SELECT '{}', NULL, false INTO more, obstacle, is_undone;
        IF child.parent_origin IS DISTINCT FROM parent.origin THEN
            -- It has been deleted, or belongs to the run that this one was forked from, or to an earlier fork.
            SELECT bool_and(error IS NOT NULL) INTO has_failed FROM durable.messages WHERE workflow_id = parent.id AND name = '@child:' || start.id;
            CONTINUE WHEN NOT has_failed OR has_failed IS NULL AND child.id IS NULL;
            PERFORM durable.refuse(format('its child %s belongs to another run now: fork from %s', to_json(start.id), to_json(start.start_key)))
            WHERE has_failed IS NULL AND start.result_key IS DISTINCT FROM chosen;
            obstacle := 'it has been deleted or belongs to another run';
        ELSIF start.is_unwanted AND child.status <> 'completed' AND durable.is_asked_to_stop(child.id, child.origin) THEN
            obstacle := CASE WHEN start.result_key = chosen THEN 'the workflow has cancelled it' END;
        -- A run that has not failed has put up with its children's failures.
        ELSIF start.result_key = chosen OR parent.status IN ('failed', 'cancelled') OR parent.status = 'completed' AND child.status <> 'failed' THEN
            SELECT * INTO more, obstacle, is_undone FROM durable.continue_child(child, for_fork);
            IF obstacle IS NULL THEN
                outdated := array_append(outdated, '@child:' || child.id);
            END IF;
        END IF;

        IF obstacle IS NOT NULL AND NOT for_fork THEN
            PERFORM durable.refuse(format('its child %s cannot be retried (%s): mend that child and supply its result as %3$s, or fork '
                                          'the run from %3$s, which may start the child anew',
                                          to_json(start.id), split_part(obstacle, ': ', 1), to_json(start.result_key)));
        ELSIF obstacle IS NOT NULL AND heir.id <> parent.id AND (is_undone OR start.result_key = chosen) THEN
            anew := array_append(anew, start.start_key);
        ELSIF obstacle IS NOT NULL THEN
            stuck := array_append(stuck, start.start_key);
        ELSIF child.parent_origin = parent.origin AND child.status <> 'completed' THEN
            UPDATE durable.runs SET parent_id = heir.id, parent_origin = heir.origin WHERE id = child.id AND heir.id <> parent.id;
            UPDATE durable.runs SET due_at = NULL
            WHERE id = child.id AND status = 'queued' AND stage IN ('new', 'begun') AND stall IS NULL AND started_at IS NOT NULL;
            holds := holds OR FOUND;
        END IF;
        FOREACH item IN ARRAY more LOOP
            listed := array_append(listed, item);
        END LOOP;
    END LOOP;
END $$;
