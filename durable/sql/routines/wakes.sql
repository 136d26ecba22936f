-- Draining wakes. messages.sql says what they are for.

-- Whether a suspended run has no use for this wake yet, so that a replay would only suspend it again. Its pass has listed
-- its waits in `awaits`, and has named its build there if the list has every message that it waits for. Another build's
-- code may wait for others.
CREATE OR REPLACE FUNCTION durable.sleeps_through(workflow text, in_queue text, waits jsonb, cause text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF waits->0->>'complete_for' IS NULL OR starts_with(cause, '@') AND cause !~ '^@(child|callback):'
       OR waits @> jsonb_build_array(jsonb_build_object('message', cause))
    THEN
        RETURN false;
    END IF;
    RETURN (SELECT bool_and(build = waits->0->>'complete_for') FROM durable.workers w WHERE durable.serves(w, workflow, in_queue)) IS TRUE;
END $$;

-- Locks the first `most` wakes of the runs from this id on, and returns them in that order. A shard routine.
CREATE OR REPLACE FUNCTION durable.lock_wakes(first_id text, most integer) RETURNS SETOF durable.wakes LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT * FROM durable.wakes WHERE workflow_id >= first_id ORDER BY workflow_id LIMIT most FOR UPDATE SKIP LOCKED;
END $$;

-- Locks the runs of these wakes, and raises their wake counters. Returns a row for each wake, which has the rest of its run's columns if
-- the run is suspended and the wake could end that. A shard routine.
--
-- A wake is orphaned if its run has been deleted. Its id may be another run's by now, so the origin decides.
CREATE OR REPLACE FUNCTION durable.count_wakes(ids text[], taken durable.wakes[])
RETURNS TABLE (wake bigint, id text, cause text, is_orphaned boolean, is_locked boolean, name text, queue text, awaits text)
LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    -- The token does not change, so NO KEY UPDATE is enough. That lock and the run's tx steps do not block each other.
    locked text[] := ARRAY(SELECT id FROM durable.runs WHERE id = ANY (ids) FOR NO KEY UPDATE SKIP LOCKED);
BEGIN
    -- A run that is claimed only to be cancelled needs no rate token, so it leaves the stage 'new'.
    UPDATE durable.runs r
    SET wakes = wakes + 1, stage = CASE
        WHEN stage = 'new' AND EXISTS (SELECT FROM unnest(taken) w WHERE (w.workflow_id, w.origin, w.cause) = (r.id, r.origin, '@cancel'))
        THEN 'begun' ELSE stage END
    WHERE id = ANY (locked) AND finished_at IS NULL;
    RETURN QUERY
    SELECT w.id, w.workflow_id, w.cause, w.origin IS DISTINCT FROM r.origin, w.workflow_id = ANY (locked),
           -- A run that has not started is woken only by a cancellation, so a signal does not cut short a delayed start.
           CASE WHEN r.status = 'waiting' AND r.token IS NULL AND (r.started_at IS NOT NULL OR w.cause = '@cancel') THEN r.name END,
           r.queue, r.awaits
    FROM unnest(taken) w LEFT JOIN LATERAL (SELECT * FROM durable.runs WHERE id = w.workflow_id LIMIT 1) r ON true;
END $$;

-- Makes these suspended runs due, which the caller has locked. Returns what key_changes needs of them. A shard routine.
CREATE OR REPLACE FUNCTION durable.make_due(ids text[]) RETURNS TABLE (queue text, limit_key text, priority smallint)
LANGUAGE plpgsql STRICT AS $$
BEGIN
    RETURN QUERY
    UPDATE durable.runs r SET status = 'queued', due_at = least(due_at, durable.now()) WHERE id = ANY (ids)
    RETURNING r.queue, r.limit_key, r.priority;
END $$;

-- Raises the wake counter of each of these wakes' runs, makes suspended runs due, and carries out cancellations and terminations.
-- Returns the wakes that it has dealt with. That leaves out those of a locked run, and those that it had no time to carry out.
CREATE OR REPLACE FUNCTION durable.apply_wakes(taken durable.wakes[]) RETURNS durable.wakes[] LANGUAGE plpgsql AS $$
DECLARE
    to_cancel text[];
    to_wake   text[];
    orphaned  bigint[];
    locked    text[];
    stop_at   timestamptz;
    wake      durable.wakes;
    message   bigint;
    done      durable.wakes[] := '{}';
BEGIN
    SELECT array_agg(w.wake) FILTER (WHERE is_orphaned), coalesce(array_agg(id) FILTER (WHERE is_locked), '{}'),
           array_agg(id) FILTER (WHERE is_locked AND NOT is_orphaned AND cause = '@cancel'),
           array_agg(id) FILTER (WHERE CASE WHEN is_locked AND NOT is_orphaned AND name IS NOT NULL
                                            THEN NOT durable.sleeps_through(name, queue, awaits::jsonb, cause) END)
    INTO orphaned, locked, to_cancel, to_wake
    FROM durable.count_wakes(ARRAY(SELECT workflow_id FROM unnest(taken)), taken) w;
    PERFORM durable.note_key_changes(to_cancel) WHERE to_cancel IS NOT NULL;
    INSERT INTO durable.key_changes (queue, limit_key, rank)
    SELECT DISTINCT queue, limit_key, -priority FROM durable.make_due(to_wake) WHERE limit_key IS NOT NULL;

    stop_at := clock_timestamp() + interval '10 milliseconds';
    FOREACH wake IN ARRAY taken LOOP
        IF wake.id = ANY (orphaned) THEN
            -- Each message that came after the deletion has a wake of its own. Any others are being deleted as deferred work.
            FOR message IN
                SELECT id FROM durable.messages WHERE workflow_id = wake.workflow_id AND origin = wake.origin LIMIT 10 FOR UPDATE SKIP LOCKED
            LOOP
                DELETE FROM durable.messages WHERE workflow_id = wake.workflow_id AND id = message;
            END LOOP;
        ELSIF wake.cause = '@terminate' THEN
            CONTINUE WHEN cardinality(done) > 0 AND clock_timestamp() > stop_at;
            CONTINUE WHEN NOT durable.terminate(wake.workflow_id, wake.origin);
        ELSIF wake.workflow_id <> ALL (locked) THEN
            CONTINUE;
        ELSIF wake.cause = '@cancel' THEN
            CONTINUE WHEN cardinality(done) > 0 AND clock_timestamp() > stop_at;
            PERFORM durable.apply_cancellation(wake.workflow_id, wake.origin);
        END IF;
        done := array_append(done, wake);
    END LOOP;
    RETURN done;
END $$;

-- Drains a batch of the wakes of the runs from this id on. Returns how many, and the id at which the next batch is to
-- begin, so that the runs take turns however many wakes some of them have.
--
-- If the batch fails, its wakes are deferred. They are then tried one by one, and only a run that is at fault waits.
CREATE OR REPLACE FUNCTION durable.drain_wakes_from(first_id text, OUT drained integer, OUT next_id text) LANGUAGE plpgsql AS $$
DECLARE
    most  constant integer := 250;
    taken durable.wakes[] := ARRAY(SELECT w FROM durable.lock_wakes(first_id, most) w);
    wake  durable.wakes;
BEGIN
    next_id := coalesce(taken[most].workflow_id || chr(1), '');
    IF cardinality(taken) > 0 THEN
        -- If a crash lowered a wake counter that a pass had seen, that pass would miss the next wake.
        PERFORM durable.begin_marked(NULL);
        BEGIN
            taken := durable.apply_wakes(taken);
        EXCEPTION WHEN OTHERS OR query_canceled THEN
            PERFORM durable.defer(workflow_id, origin, 'wake', cause)
            FROM (SELECT DISTINCT workflow_id, origin, cause FROM unnest(taken)) w
            WHERE NOT EXISTS (SELECT FROM durable.deferred d
                              WHERE (d.workflow_id, d.origin, d.kind, d.subject) = (w.workflow_id, w.origin, 'wake', w.cause)
                              FOR UPDATE SKIP LOCKED);
        END;
    END IF;
    FOREACH wake IN ARRAY taken LOOP
        DELETE FROM durable.wakes WHERE workflow_id = wake.workflow_id AND id = wake.id;
    END LOOP;
    drained := cardinality(taken);
END $$;

-- What a worker calls: drains a batch of wakes, and says which other work is waiting. Each of those has a statement of its
-- own, so that one which fails does not stop the others.
CREATE OR REPLACE FUNCTION durable.drain_and_look(
    first_id text, OUT drained integer, OUT next_id text, OUT has_debounces boolean, OUT has_deferred boolean, OUT has_key_changes boolean,
    OUT debounce_in bigint
) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
BEGIN
    SELECT * INTO drained, next_id FROM durable.drain_wakes_from(first_id);
    SELECT EXISTS (SELECT FROM durable.debounces WHERE due_at <= durable.now()),
           EXISTS (SELECT FROM durable.deferred WHERE due_at <= durable.now()), EXISTS (SELECT FROM durable.key_changes)
    INTO has_debounces, has_deferred, has_key_changes;
    debounce_in := durable.micros((SELECT min(due_at) FROM durable.debounces WHERE due_at > durable.now())) - durable.micros(durable.now());
END $$;

-- What workers of format 1 call. They know nothing of deferred work, nor of a Citus shard that has been split, so this sees to those too.
CREATE OR REPLACE FUNCTION durable.drain_wakes() RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
BEGIN
    PERFORM durable.copy_missing_routines();
    RETURN (durable.drain_wakes_from('')).drained + durable.do_deferred('20 seconds');
END $$;
