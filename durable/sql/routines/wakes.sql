-- Draining wakes. messages.sql says what they are for.

-- Whether a suspended run has no use for this wake yet, so that a replay would only suspend it again. Its pass has listed
-- its waits in `awaits`, and has named its build there if the list has every message that it waits for. Another build's
-- code may wait for others.
CREATE OR REPLACE FUNCTION durable.sleeps_through(run durable.runs, cause text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    waits jsonb := run.awaits::jsonb;
BEGIN
    IF waits->0->>'complete_for' IS NULL OR starts_with(cause, '@') AND cause !~ '^@(child|callback):'
       OR waits @> jsonb_build_array(jsonb_build_object('message', cause))
    THEN
        RETURN false;
    END IF;
    RETURN (SELECT bool_and(build = waits->0->>'complete_for') FROM durable.workers w WHERE durable.serves(w, run.name, run.queue)) IS TRUE;
END $$;

-- Locks the first `most` wakes of the runs from this id on, and returns them in that order.
CREATE OR REPLACE FUNCTION durable.take_wakes(first_id text, most integer) RETURNS durable.wakes[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT w FROM durable.wakes w WHERE workflow_id >= first_id ORDER BY workflow_id LIMIT most FOR UPDATE SKIP LOCKED);
END $$;

-- Raises the wake counter of each of these wakes' runs, makes suspended runs due, and carries out cancellations and terminations.
-- Returns the wakes that it has dealt with. That leaves out those of a locked run, and those that it had no time to carry out.
CREATE OR REPLACE FUNCTION durable.apply_wakes(taken durable.wakes[]) RETURNS durable.wakes[] LANGUAGE plpgsql AS $$
DECLARE
    ids       text[] := ARRAY(SELECT DISTINCT workflow_id FROM unnest(taken));
    to_cancel text[];
    to_wake   text[];
    orphaned  bigint[];
    locked    text[];
    stop_at   timestamptz;
    wake      durable.wakes;
    done      durable.wakes[] := '{}';
BEGIN
    -- A wake is orphaned if its run has been deleted. Its id may be another run's by now, so the origin decides.
    SELECT array_agg(id) FILTER (WHERE is_stray), array_agg(workflow_id) FILTER (WHERE cause = '@cancel' AND NOT is_stray)
    INTO orphaned, to_cancel
    FROM (SELECT *, w.origin IS DISTINCT FROM (SELECT origin FROM durable.runs WHERE id = w.workflow_id) AS is_stray
          FROM unnest(taken) w) AS judged;
    -- The token does not change, so NO KEY UPDATE is enough. That lock and the run's tx steps do not block each other.
    locked := ARRAY(SELECT id FROM durable.runs WHERE id = ANY (ids) FOR NO KEY UPDATE SKIP LOCKED);
    UPDATE durable.runs SET wakes = wakes + 1 WHERE id = ANY (locked) AND finished_at IS NULL;
    -- A run that is claimed only to be cancelled needs no rate token, so it leaves the stage 'new'.
    IF to_cancel IS NOT NULL THEN
        UPDATE durable.runs SET stage = 'begun' WHERE id = ANY (to_cancel) AND id || '' = ANY (locked) AND stage = 'new';
        PERFORM durable.note_key_changes(to_cancel);
    END IF;
    to_wake := ARRAY(
        SELECT w.workflow_id FROM unnest(taken) w
        WHERE w.workflow_id = ANY (locked) AND (
            SELECT NOT durable.sleeps_through(r, w.cause) FROM durable.runs r
            WHERE id = w.workflow_id AND status || '' = 'waiting' AND token IS NULL));
    -- A run that has not started is woken only by a cancellation, so a signal does not cut short a delayed start.
    WITH woken AS (
        UPDATE durable.runs SET status = 'queued', due_at = least(due_at, durable.now())
        WHERE id = ANY (to_wake) AND (started_at IS NOT NULL OR id = ANY (to_cancel))
        RETURNING queue, limit_key, -priority
    )
    INSERT INTO durable.key_changes (queue, limit_key, rank) SELECT DISTINCT * FROM woken WHERE limit_key IS NOT NULL;

    stop_at := clock_timestamp() + interval '10 milliseconds';
    FOREACH wake IN ARRAY taken LOOP
        IF wake.id = ANY (orphaned) THEN
            -- Each message that came after the deletion has a wake of its own. Any others are being deleted as deferred work.
            DELETE FROM durable.messages WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM durable.messages WHERE workflow_id = wake.workflow_id AND origin = wake.origin
                LIMIT 10 FOR UPDATE SKIP LOCKED));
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
    taken durable.wakes[] := durable.take_wakes(first_id, most);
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

-- What workers of format 1 call. They know nothing of deferred work, so this does some of that too.
CREATE OR REPLACE FUNCTION durable.drain_wakes() RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
BEGIN
    RETURN (durable.drain_wakes_from('')).drained + durable.do_deferred('20 seconds');
END $$;
