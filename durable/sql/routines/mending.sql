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
CREATE OR REPLACE FUNCTION durable.first_gap(history durable.checkpoints[], redone text[]) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT (SELECT min(CASE WHEN build ~ ' [(](late|skipped)[)]$' THEN seen ELSE coalesce(number, seen) END)
            FROM durable.pick(history, redone, true) WHERE key !~ '@(sleep|deadline):[^/]*$' OR error IS NOT NULL)
$$;

CREATE OR REPLACE FUNCTION durable.mark_kept(build text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN build ~ ' [(](late|skipped|kept)[)]$' THEN build ELSE build || ' (kept)' END;

-- What an operator is shown of the operations that run again: the effects, the waits that failed, and the one that was `chosen`. A
-- compensation runs again only if the run fails, unless it is all that is redone.
CREATE OR REPLACE FUNCTION durable.describe_redone(of_id text, history durable.checkpoints[], redone text[], chosen text) RETURNS jsonb[]
LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(
        SELECT jsonb_build_object(
            'run', of_id, 'key', key, 'had_succeeded', error IS NULL AND number IS NOT NULL OR refusal IS NOT NULL,
            'list', CASE WHEN durable.compensation_of(key) IS NULL OR every(durable.compensation_of(key) IS NOT NULL) OVER ()
                         THEN 'steps' ELSE 'compensations' END)
        FROM durable.pick(history, redone, true)
        WHERE durable.has_effect(key) OR key = chosen OR error IS NOT NULL AND key !~ '@result:[^/]*$' ORDER BY number)
$$;

-- The same for all that these children have done, and their own children, since those are started anew.
CREATE OR REPLACE FUNCTION durable.describe_children(starts durable.checkpoints[]) RETURNS SETOF jsonb LANGUAGE plpgsql AS $$
DECLARE
    child_id text;
    child    durable.runs;
    done     durable.checkpoints[];
BEGIN
    FOR child_id IN SELECT output #>> '{}' FROM unnest(starts) WHERE key ~ '@child:[^/]*$' AND output IS NOT NULL ORDER BY number LOOP
        SELECT * INTO child FROM durable.runs WHERE id = child_id;
        done := ARRAY(SELECT c FROM unnest(durable.outline_of(child)) c WHERE error IS NULL AND durable.compensation_of(key) IS NULL);
        RETURN QUERY SELECT unnest(durable.describe_redone(child_id, done, ARRAY(SELECT key FROM unnest(done)), NULL));
        RETURN QUERY SELECT durable.describe_children(done);
    END LOOP;
END $$;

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
