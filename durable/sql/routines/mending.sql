-- What retrying and forking share. Both take some checkpoints out of a history, so that those operations run again, and
-- dependencies.sql decides which. The functions here and in retry.sql and fork.sql raise DR003, with the reason, to refuse.

CREATE OR REPLACE FUNCTION durable.refuse(reason text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION '%', reason USING ERRCODE = 'DR003';
END $$;

-- A run's checkpoints. Only those of deadlines and of children's starts have their outputs.
CREATE OR REPLACE FUNCTION durable.outline_of(run durable.runs) RETURNS durable.checkpoints[] LANGUAGE plpgsql AS $$
DECLARE
    entry   durable.checkpoints;
    history durable.checkpoints[] := '{}';
BEGIN
    FOR entry IN SELECT * FROM durable.checkpoints WHERE workflow_id = run.id AND run_id = run.run_id LOOP
        IF entry.key !~ '@(sleep|deadline|child):[^/]*$' THEN
            entry.output := NULL;
        END IF;
        history := array_append(history, entry);
    END LOOP;
    RETURN history;
END $$;

-- The checkpoints that have these keys or, unless `wanted`, those that do not. They are in the run's order.
CREATE OR REPLACE FUNCTION durable.pick(history durable.checkpoints[], keys text[], wanted boolean) RETURNS SETOF durable.checkpoints
LANGUAGE sql IMMUTABLE SET enable_nestloop = off AS $$
    SELECT c.* FROM unnest(history) c LEFT JOIN (SELECT DISTINCT unnest(keys)) AS k (key) ON k.key = c.key
    WHERE (k.key IS NOT NULL) = wanted ORDER BY c.number
$$;

-- Once an operation has been taken out, a replay may have to run it before it can reach the checkpoints that came later. Those
-- that stay are marked, so that the replay does not take them for a sign that the code has changed. This is the number after which
-- they are. A deadline is recorded again at once, and does not count.
CREATE OR REPLACE FUNCTION durable.first_gap(history durable.checkpoints[], redone text[]) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN (SELECT min(CASE WHEN build ~ ' [(](late|skipped)[)]$' THEN seen ELSE coalesce(number, seen) END)
        FROM durable.pick(history, redone, true) WHERE key !~ '@(sleep|deadline):[^/]*$' OR error IS NOT NULL);

CREATE OR REPLACE FUNCTION durable.mark_kept(build text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN build ~ ' [(](late|skipped|kept)[)]$' THEN build ELSE build || ' (kept)' END;

-- What an operator is shown of the operations that run again: the effects, the waits that failed, and the one that was `chosen`. A
-- compensation runs again only if the run fails, unless it is all that is redone.
CREATE OR REPLACE FUNCTION durable.describe_redone(of_id text, history durable.checkpoints[], redone text[], chosen text) RETURNS jsonb[]
LANGUAGE sql IMMUTABLE RETURN ARRAY(
    SELECT jsonb_build_object(
        'run', of_id, 'key', key, 'had_succeeded', error IS NULL AND number IS NOT NULL OR refusal IS NOT NULL,
        'is_certain', durable.compensation_of(key) IS NULL OR every(durable.compensation_of(key) IS NOT NULL) OVER ())
    FROM durable.pick(history, redone, true)
    WHERE durable.has_effect(key) OR key = chosen OR error IS NOT NULL AND key !~ '@result:[^/]*$' ORDER BY number);

-- Whether the run has begun its compensations and has not ended them, so that one may have had its effect without a checkpoint.
CREATE OR REPLACE FUNCTION durable.is_compensating(run durable.runs, history durable.checkpoints[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM durable.results WHERE workflow_id = run.id AND run_id = run.run_id AND error->>'kind' IS DISTINCT FROM 'terminated';
    RETURN NOT FOUND AND EXISTS (SELECT FROM unnest(history) WHERE key = '@compensating' OR durable.compensation_of(key) IS NOT NULL);
END $$;

-- Why a run that has been forked must not go on, or null. The fork does its work in its place.
CREATE OR REPLACE FUNCTION durable.forked_as(wanted text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    fork_id text;
BEGIN
    SELECT related_id INTO fork_id FROM durable.interventions WHERE workflow_id = wanted AND action = 'fork' ORDER BY acted_at DESC LIMIT 1;
    RETURN to_json(wanted) || (' has been forked as ' || to_json(fork_id)) || '. Act on that, or fork again under an id that you give';
END $$;

-- Deals with the children whose start stays in the history of `parent`, and whose result does not. From now on they report to `heir`,
-- which is the parent itself or its fork. A failed child is retried. For a fork, so is a cancelled one, and one that has undone its own
-- work is started anew; any other that cannot go on gives its failure again. For a retry, such a child is a reason to refuse.
--
-- Returns what runs again in the children, the names of the messages whose failures no longer stand, the keys of the starts to be
-- made anew, and whether any child waits for `heir` to be claimed (see release_children).
CREATE OR REPLACE FUNCTION durable.mend_children(
    parent durable.runs, heir durable.runs, history durable.checkpoints[], redone text[], for_fork boolean,
    OUT listed jsonb[], OUT outdated text[], OUT anew text[], OUT holds boolean
) LANGUAGE plpgsql AS $$
DECLARE
    kept     durable.checkpoints[] := ARRAY(SELECT c FROM durable.pick(history, redone, false) c);
    -- A child that the workflow itself has cancelled stays so. The history has only the name of its workflow.
    unwanted text[] := ARRAY(SELECT DISTINCT substring(key FROM '@cancel:([^/#]*)(?:#[0-9]+)?$') FROM unnest(kept) WHERE error IS NULL);
    start    record;
    child    durable.runs;
    own      durable.checkpoints[];
    plan     record;
    item     jsonb;
BEGIN
    SELECT '{}', '{}', '{}', false INTO listed, outdated, anew, holds;
    FOR start IN
        SELECT key, output #>> '{}' AS id, to_json(replace(key, '@child:', '@result:')) AS result_key
        FROM durable.pick(kept, ARRAY(SELECT replace(key, '@result:', '@child:') FROM unnest(kept) WHERE key ~ '@result:[^/]*$'), false)
        WHERE key ~ '@child:[^/]*$' AND output IS NOT NULL
          -- If only compensations are redone, the rest of the run stays as it ended.
          AND (durable.compensation_of(key) IS NOT NULL OR NOT (SELECT every(durable.compensation_of(k) IS NOT NULL) IS TRUE FROM unnest(redone) k))
    LOOP
        SELECT * INTO child FROM durable.runs WHERE id = start.id FOR NO KEY UPDATE;
        CONTINUE WHEN child.tie = 'detached';
        -- It has been deleted, or belongs to the run that this one was forked from, or to an earlier fork.
        IF child.parent_origin IS DISTINCT FROM parent.origin THEN
            SELECT bool_or(error IS NULL) AS has_completed INTO plan FROM durable.messages WHERE workflow_id = parent.id AND name = '@child:' || start.id;
            PERFORM durable.refuse(format('its child %s has been deleted or belongs to another run: fork from %s', to_json(start.id), start.result_key))
            WHERE CASE WHEN plan.has_completed IS NULL THEN child.id IS NOT NULL ELSE NOT plan.has_completed AND NOT for_fork END;
            CONTINUE;
        END IF;

        IF child.status <> 'completed' AND heir.id <> parent.id THEN
            UPDATE durable.runs SET parent_id = heir.id, parent_origin = heir.origin WHERE id = child.id;
        END IF;
        IF child.status = 'cancelled' OR child.finished_at IS NULL AND durable.is_asked_to_stop(child.id, child.origin) THEN
            CONTINUE WHEN child.name = ANY (unwanted) OR parent.finished_at IS NULL;
            PERFORM durable.refuse(format('its child %s has been cancelled: %s', to_json(child.id), CASE
                WHEN for_fork THEN 'wait until that has ended' ELSE 'fork the run, which continues the child too' END))
            WHERE NOT for_fork OR child.finished_at IS NULL;
        END IF;
        CONTINUE WHEN child.status = 'failed' AND (parent.finished_at IS NULL OR parent.status = 'completed');

        IF child.status IN ('failed', 'cancelled') THEN
            own := durable.outline_of(child);
            SELECT * INTO plan FROM durable.plan_retry(child, own, for_fork);
            IF plan.refusal IS NOT NULL THEN
                PERFORM durable.refuse(format('its child %s cannot be retried, because %s. Fork from %s, which starts that child anew',
                                              to_json(child.id), plan.refusal, start.result_key))
                WHERE NOT for_fork;
                IF plan.is_undone AND heir.id <> parent.id THEN
                    anew := array_append(anew, start.key);
                    UPDATE durable.runs SET parent_id = parent.id, parent_origin = parent.origin WHERE id = child.id;
                END IF;
                CONTINUE;
            END IF;
            FOREACH item IN ARRAY durable.redo(child, own, plan.redone, NULL, NULL, for_fork) LOOP
                listed := array_append(listed, item);
            END LOOP;
        END IF;
        outdated := array_append(outdated, '@child:' || child.id);
        UPDATE durable.runs SET due_at = NULL
        WHERE id = child.id AND status = 'queued' AND stage IN ('new', 'begun') AND stall IS NULL AND started_at IS NOT NULL;
        holds := holds OR FOUND;
    END LOOP;
END $$;
