-- Forking. A fork is a new run with another's input, and with its checkpoints apart from a chosen one and those that depend on it.

-- Whether a fork from `target` goes on although the run has compensated.
CREATE OR REPLACE FUNCTION durable.follows_compensations(history durable.checkpoints[], target durable.checkpoints) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT durable.compensation_of(target.key) IS NULL
        AND EXISTS (SELECT FROM unnest(history) WHERE durable.compensation_of(key) IS NOT NULL AND durable.has_effect(key))
$$;

CREATE OR REPLACE FUNCTION durable.is_childs_failure(entry durable.checkpoints) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT entry.key ~ '@result:[^/]*$' AND (entry.error IS NOT NULL OR entry.number IS NULL)
$$;

-- The keys of these starts of children, and of the signals and cancellations that may have been for those children. Nothing else that
-- came after a start is taken to depend on it, since it gives only an id.
CREATE OR REPLACE FUNCTION durable.with_messages_to(history durable.checkpoints[], starts text[]) RETURNS text[] LANGUAGE sql IMMUTABLE
RETURN starts || ARRAY(SELECT key FROM unnest(durable.follow_links(history, starts, true)) key WHERE key ~ '@(signal|cancel):[^/]*$');

-- The keys of the checkpoints that a fork from `target` leaves out. With `despite_undo`, it may keep what compensations have undone.
CREATE OR REPLACE FUNCTION durable.plan_fork(run durable.runs, history durable.checkpoints[], target durable.checkpoints, despite_undo boolean)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    redone text[] := durable.with_dependents(history, ARRAY[target.key]);
    undo   text[] := ARRAY(SELECT key FROM unnest(history) WHERE durable.compensation_of(key) IS NOT NULL);
    culprit text;
BEGIN
    IF durable.compensation_of(target.key) IS NULL AND NOT despite_undo AND durable.is_compensating(run, history) THEN
        PERFORM durable.refuse(CASE WHEN run.finished_at IS NULL AND run.status <> 'stalled' THEN 'its compensations are under way: wait until it has ended'
            ELSE format('it has %s during its compensations. Find out what they undid, and then fork even if compensated',
                        CASE WHEN run.status = 'stalled' THEN 'stalled' ELSE 'been terminated' END) END);
    END IF;
    IF durable.follows_compensations(history, target) THEN
        -- What went on beside the target, and may have been undone, has to be done again too. An operator who must choose a child that
        -- has failed cannot also choose the first step that was undone, so that choice includes it.
        redone := durable.with_dependents(history, redone || ARRAY(
            SELECT key FROM durable.undone_effects(history)
            WHERE number > target.seen OR is_likely AND durable.is_childs_failure(target) AND NOT despite_undo));
        IF NOT despite_undo THEN
            SELECT key INTO culprit FROM unnest(durable.open_failures(history, '{}', NULL)) key WHERE durable.compensation_of(key) IS NOT NULL;
            PERFORM durable.refuse(format(
                'its compensation %s has failed, so a fork would repeat what is not undone: retry the run first', to_json(culprit)))
            WHERE culprit IS NOT NULL;
            SELECT key INTO culprit FROM durable.undone_effects(history) u
            WHERE is_likely AND NOT EXISTS (SELECT FROM unnest(redone) k WHERE k = u.key) ORDER BY number LIMIT 1;
            PERFORM durable.refuse(format(
                'its compensations have undone steps before %s, probably from %s on. Fork from there or, if they did not undo that step, '
                'fork even if compensated', to_json(target.key), to_json(culprit)))
            WHERE culprit IS NOT NULL;
        END IF;
    END IF;
    IF durable.compensation_of(target.key) IS NULL THEN
        redone := redone || undo || text '@compensating';
        -- Any other failure that nothing has acted on would end the fork as it ended the run.
        IF run.status IN ('failed', 'cancelled') THEN
            redone := redone || durable.with_dependents(history, durable.open_failures(history, redone, target.key));
        END IF;
    END IF;
    -- A fork from the result of a child that completed starts that child anew.
    IF target.key ~ '@result:[^/]*$' AND target.number IS NOT NULL AND target.error IS NULL THEN
        redone := redone || durable.with_messages_to(history, ARRAY[replace(target.key, '@result:', '@child:')]);
    END IF;
    -- A wait that is redone, or was left open, gets a new deadline, unless the run is still in that wait.
    RETURN redone || ARRAY(
        SELECT key FROM durable.deadlines(history) WHERE end_key IN (SELECT unnest(redone))
        UNION ALL
        SELECT key FROM durable.deadlines(history) WHERE end_key IS NULL AND (run.finished_at IS NOT NULL OR deadline <= durable.micros(durable.now())));
END $$;

-- The checkpoint with this key. A step that was under way when the run stopped has none, and nor has a child's result that the run
-- did not wait for. For those this makes one up, with no number.
CREATE OR REPLACE FUNCTION durable.fork_target(run durable.runs, history durable.checkpoints[], from_key text) RETURNS durable.checkpoints
LANGUAGE plpgsql AS $$
DECLARE
    target durable.checkpoints;
BEGIN
    SELECT * INTO target FROM unnest(history) WHERE key = from_key AND key <> '@fork';
    IF NOT FOUND THEN
        SELECT from_key, number INTO target.key, target.seen FROM unnest(history) WHERE key = replace(from_key, '@result:', '@child:') AND key <> from_key;
        IF FOUND THEN
            RETURN target;
        END IF;
        SELECT from_key, coalesce(max(number), 0) INTO target.key, target.seen FROM unnest(history);
        PERFORM FROM durable.failed_attempts WHERE workflow_id = run.id AND run_id = run.run_id AND key = from_key LIMIT 1;
        IF NOT FOUND THEN
            PERFORM FROM durable.unrecorded WHERE workflow_id = run.id AND run_id = run.run_id AND key = from_key LIMIT 1;
            PERFORM durable.refuse(format('it has no step with the key %s', to_json(from_key))) WHERE NOT FOUND;
        END IF;
    END IF;
    IF target.number IS NULL THEN
        PERFORM FROM durable.results WHERE workflow_id = run.id AND run_id = run.run_id AND error->>'kind' IS DISTINCT FROM 'terminated';
        PERFORM durable.refuse(format('it ended without an outcome of %s: fork from the step that ended it', to_json(from_key))) WHERE FOUND;
    END IF;
    RETURN target;
END $$;

-- Copies the checkpoints that a fork keeps, and the progress that they published. Their callbacks become the fork's.
CREATE OR REPLACE FUNCTION durable.copy_history(run durable.runs, fork durable.runs, history durable.checkpoints[], redone text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    gap       bigint := durable.first_gap(history, redone);
    kept      jsonb := (SELECT jsonb_object_agg(key, true) FROM durable.pick(history, redone || text '@fork', false));
    entry     durable.checkpoints;
    published durable.updates;
    lost      text[] := '{}';
BEGIN
    FOR entry IN SELECT * FROM durable.checkpoints WHERE workflow_id = run.id AND run_id = run.run_id LOOP
        CONTINUE WHEN kept->entry.key IS NULL;
        entry.build := CASE WHEN entry.number > gap THEN durable.mark_kept(entry.build) ELSE entry.build END;
        -- A step's argument may be made from the run's id, and the fork has another. So arguments are compared only where they can show
        -- that a step depends on one that is redone.
        entry.fingerprint := CASE WHEN entry.build LIKE '% (kept)' THEN entry.fingerprint END;
        INSERT INTO durable.checkpoints
            (workflow_id, run_id, key, number, output, error, refusal, fingerprint, seen, message, build, attempt, started_at, recorded_at)
        VALUES (fork.id, fork.run_id, entry.key, entry.number, entry.output, entry.error, entry.refusal, entry.fingerprint, entry.seen,
                entry.message, entry.build, entry.attempt, entry.started_at, entry.recorded_at);
        IF entry.key ~ '(^|/)@callback:[^/]*$' AND entry.output IS NOT NULL THEN
            UPDATE durable.callbacks SET workflow_id = fork.id, run_id = fork.run_id, is_dropped = false
            WHERE token = entry.output #>> '{}' AND workflow_id || '' = run.id;
            lost := CASE WHEN FOUND THEN lost ELSE lost || entry.key END;
        END IF;
    END LOOP;
    -- A token completes one wait, so an earlier fork keeps it. This fork can do without only if it keeps the waits of that name too.
    PERFORM durable.refuse(format('the callback %s belongs to an earlier fork: fork from there, which makes a new token', to_json(first_lost)))
    FROM (SELECT (array_agg(key ORDER BY number) FILTER (WHERE key IN (SELECT unnest(lost))))[1] AS first_lost
          FROM unnest(history) WHERE cardinality(lost) > 0 AND kept->key IS NOT NULL AND key ~ '(^|/|@receive:)@callback:[^/]*$'
          GROUP BY substring(key FROM '@callback:([^/#]*)[^/]*$') HAVING 2 * count(*) FILTER (WHERE key ~ '@receive:') < count(*)) AS waiting
    WHERE first_lost IS NOT NULL;
    -- What the run published before it continued as new is kept too, under a run_id that is no other's.
    FOR published IN SELECT * FROM durable.updates WHERE workflow_id = run.id AND origin = run.origin LOOP
        CONTINUE WHEN published.run_id = run.run_id AND kept->published.key IS NULL;
        published.run_id := CASE WHEN published.run_id = run.run_id THEN fork.run_id
            ELSE encode(substr(sha256(uuid_send(fork.run_id) || uuid_send(published.run_id)), 1, 16), 'hex')::uuid END;
        INSERT INTO durable.updates (workflow_id, origin, topic, place, value, run_id, key, attempt, execution, sequence, restarts, published_at)
        VALUES (fork.id, fork.origin, published.topic, published.place, published.value, published.run_id, published.key, published.attempt,
                published.execution, published.sequence, published.restarts, published.published_at);
    END LOOP;
END $$;

-- Gives a fork the beginnings of the at-most-once steps that have no outcome, apart from the chosen one, so that it does not run them again.
CREATE OR REPLACE FUNCTION durable.copy_beginnings(run durable.runs, fork durable.runs, history durable.checkpoints[], from_key text)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO durable.unrecorded (workflow_id, run_id, key, token, first_byte, is_last, kind, part, build)
    SELECT fork.id, fork.run_id, key, token, first_byte, is_last, kind, part, durable.mark_kept(build) FROM durable.unrecorded
    WHERE workflow_id = run.id AND run_id = run.run_id AND token < 0 AND key <> from_key AND key NOT IN (SELECT h.key FROM unnest(history) h);
END $$;

-- Gives a fork the signals that are unread or that this history received, except the one that the step `from_key` itself received. It
-- also gets the results of the children and callbacks whose start it keeps, apart from the failures that no longer stand, and the
-- deduplication keys and answers of what the run received before it continued as new.
CREATE OR REPLACE FUNCTION durable.copy_messages(
    run durable.runs, fork durable.runs, history durable.checkpoints[], redone text[], from_key text, outdated text[]
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- These are objects for the sake of looking their keys up. This one says of each message that was received whether it still is.
    is_taken jsonb := (SELECT jsonb_object_agg(message, is_kept) FROM (
        SELECT message, true AS is_kept FROM durable.pick(history, redone, false)
        UNION ALL SELECT message, false FROM durable.pick(history, redone, true) WHERE key <> from_key) AS m WHERE message IS NOT NULL);
    awaited  jsonb := (SELECT jsonb_object_agg(name, true) FROM (
        SELECT '@child:' || (output #>> '{}') FROM durable.pick(history, redone, false) WHERE key ~ '@child:[^/]*$' AND output IS NOT NULL
        UNION ALL SELECT message FROM durable.callbacks WHERE workflow_id = fork.id AND run_id = fork.run_id) AS m (name));
    retried  jsonb := (SELECT jsonb_object_agg(name, true) FROM unnest(outdated) name);
    chosen   bigint := (SELECT message FROM unnest(history) WHERE key = from_key);
    msg      durable.messages;
BEGIN
    FOR msg IN SELECT * FROM durable.messages WHERE workflow_id = run.id AND origin = run.origin AND rejection IS NULL LOOP
        CONTINUE WHEN msg.id = chosen OR starts_with(msg.name, '@') AND awaited->msg.name IS NULL;
        IF msg.takers > 0 AND is_taken->(msg.id::text) IS NULL THEN
            CONTINUE WHEN starts_with(msg.name, '@') OR starts_with(msg.dedupe_key, '@auto:') IS NOT FALSE;
            msg.payload := NULL;
        ELSE
            CONTINUE WHEN msg.error IS NOT NULL
                AND (retried->msg.name IS NOT NULL OR is_taken->(msg.id::text) = 'false' AND starts_with(msg.name, '@callback:'));
            msg.takers := (is_taken->(msg.id::text) = 'true' IS TRUE)::integer;
            IF msg.takers = 0 OR msg.refusal = durable.dropped_reply() THEN
                SELECT NULL, NULL, NULL INTO msg.answer, msg.refusal, msg.answered_at;
            END IF;
        END IF;
        -- An earlier fork with this id may have been deleted, and its copy not yet.
        DELETE FROM durable.messages WHERE workflow_id = fork.id AND id = msg.id;
        INSERT INTO durable.messages (workflow_id, id, origin, name, payload, error, dedupe_key, sent_at, takers, answer, refusal, answered_at)
        VALUES (fork.id, msg.id, fork.origin, msg.name, msg.payload, msg.error, msg.dedupe_key, msg.sent_at, msg.takers,
                msg.answer, msg.refusal, msg.answered_at);
    END LOOP;
END $$;

-- Writes the record `@fork`, by which a replay knows which steps keep the idempotency keys that they had in `run`. See
-- src/replay/history/inherited.rs.
CREATE OR REPLACE FUNCTION durable.note_original(run durable.runs, fork durable.runs, history durable.checkpoints[], redone text[], from_key text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment    timestamptz := durable.now();
    originals jsonb := '[]';
    earlier   jsonb;
    failure   jsonb;
BEGIN
    -- A second fork is there to do things again, and must not share keys with the first.
    IF run.status <> 'completed' AND durable.forked_as(run.id) IS NULL THEN
        SELECT output INTO earlier FROM durable.checkpoints WHERE workflow_id = run.id AND run_id = run.run_id AND key = '@fork';
        SELECT error INTO failure FROM durable.results WHERE workflow_id = run.id AND run_id = run.run_id;
        originals := jsonb_build_array(jsonb_build_object(
            'run_id', run.run_id,
            'chosen', from_key,
            'through', (SELECT coalesce(max(number), 0) FROM durable.pick(history, redone, false)),
            'renewed', ARRAY(SELECT key FROM durable.pick(history, redone, true) WHERE durable.has_effect(key)
                             AND (key = from_key OR coalesce(error->>'kind', '') NOT IN ('timeout', 'panic', 'interrupted', 'cancelled'))),
            'compensated', ARRAY(SELECT DISTINCT split_part(key, '@undo:', 1) FROM unnest(history) WHERE key ~ '@undo:' AND durable.has_effect(key)),
            'was_cut_short', run.cut_short OR run.token IS NOT NULL OR failure->>'kind' IS NOT DISTINCT FROM 'terminated'
        )) || coalesce(earlier, '[]');
    END IF;
    INSERT INTO durable.checkpoints (workflow_id, run_id, key, output, recorded_at) VALUES (fork.id, fork.run_id, '@fork', originals, moment);
END $$;

-- Queues `fork_id` as a fork of `run` from the step `from_key`, and returns what runs again. The caller has locked the run, and must
-- terminate it if it is unfinished.
CREATE OR REPLACE FUNCTION durable.make_fork(run durable.runs, from_key text, fork_id text, despite_undo boolean) RETURNS jsonb[]
LANGUAGE plpgsql SET enable_nestloop = off AS $$
DECLARE
    history  durable.checkpoints[] := durable.outline_of(run);
    target   durable.checkpoints := durable.fork_target(run, history, from_key);
    redone   text[];
    fork     durable.runs;
    children record;
    given    jsonb;
BEGIN
    IF target.recorded_at IS NULL THEN
        history := history || target;
    END IF;
    redone := durable.plan_fork(run, history, target, despite_undo);

    fork.run_id := gen_random_uuid();
    INSERT INTO durable.runs (id, run_id, origin, name, queue, limit_key, priority, status, due_at, created_at, scheduled_for)
    VALUES (fork_id, fork.run_id, fork.run_id, run.name, run.queue, run.limit_key, run.priority, 'queued', durable.now(),
            durable.now(), run.scheduled_for)
    ON CONFLICT (id) DO NOTHING RETURNING * INTO fork;
    PERFORM durable.refuse(format('the id %s is taken', to_json(fork_id))) WHERE NOT FOUND;
    SELECT input INTO given FROM durable.inputs WHERE workflow_id = run.id AND run_id = run.run_id;
    INSERT INTO durable.inputs (workflow_id, run_id, input) VALUES (fork_id, fork.run_id, given);

    -- This locks the children, so none can end between here and the copying of their results.
    SELECT * INTO children FROM durable.mend_children(run, fork, history, redone, true, from_key);
    -- A child that gives its failure again would only have the fork do the undone work, and undo it once more.
    IF cardinality(children.stuck) > 0 AND NOT despite_undo AND durable.follows_compensations(history, target) THEN
        PERFORM durable.refuse(format(
            'a child of it cannot go on, and would make the fork fail and compensate too: fork from %s, which starts each such child anew',
            to_json(replace(children.stuck[1], '@child:', '@result:'))))
        WHERE NOT durable.is_childs_failure(target);
        redone := redone || durable.with_messages_to(history, children.stuck);
    END IF;
    redone := redone || durable.with_messages_to(history, children.anew);
    -- A claim looks for held children only if the run has started.
    UPDATE durable.runs SET holds_children = true, started_at = created_at WHERE id = fork_id AND children.holds;
    PERFORM durable.copy_history(run, fork, history, redone);
    PERFORM durable.copy_beginnings(run, fork, history, from_key);
    PERFORM durable.copy_messages(run, fork, history, redone, from_key, children.outdated);
    PERFORM durable.copy_tags(run, fork);
    PERFORM durable.note_original(run, fork, history, redone, from_key);
    IF run.finished_at IS NULL THEN
        UPDATE durable.dedupe_keys SET workflow_id = fork_id, origin = fork.origin WHERE workflow_id = run.id AND origin = run.origin;
    END IF;
    PERFORM durable.note_key_changes(ARRAY[fork_id]), durable.commit_as_one();
    RETURN durable.describe_redone(run.id, history, redone, from_key) || children.listed
        || ARRAY(SELECT durable.describe_children(ARRAY(SELECT c FROM durable.pick(history, redone, true) c WHERE durable.compensation_of(key) IS NULL)))
        || ARRAY(SELECT jsonb_build_object('run', run.id, 'key', key, 'had_succeeded', true, 'list', 'maybe_undone')
                 FROM durable.pick(history, redone, false)
                 WHERE durable.compensation_of(from_key) IS NULL AND key IN (SELECT key FROM durable.undone_effects(history)) ORDER BY number);
END $$;

-- Refuses to fork an unfinished run whose work the fork could not take over.
CREATE OR REPLACE FUNCTION durable.check_takeover(run durable.runs) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    saved text;
BEGIN
    PERFORM FROM durable.runs WHERE id = run.parent_id AND origin = run.parent_origin AND finished_at IS NULL;
    PERFORM durable.refuse(format(
        'its parent %s would not get the result of a fork: fork the parent from %s, or terminate this run first',
        to_json(run.parent_id), to_json(substr(run.id, 38))))
    WHERE FOUND AND run.tie <> 'detached';
    FOR saved IN SELECT key FROM durable.unrecorded u WHERE workflow_id = run.id AND run_id = run.run_id AND is_last AND token > 0 LOOP
        PERFORM FROM durable.checkpoints WHERE workflow_id = run.id AND run_id = run.run_id AND key = saved;
        PERFORM durable.refuse(format('the outcome of %s is saved and not recorded yet: resume the run first', to_json(saved))) WHERE NOT FOUND;
    END LOOP;
END $$;
