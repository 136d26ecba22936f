-- Schedules. Workers compute the times of the ticks. A tick's run is inserted in the same commit that moves next_at
-- past that tick.

-- Inserts those of these runs whose id is free, and returns their ids. A shard routine.
CREATE OR REPLACE FUNCTION durable.store_ticks(
    ids text[], ticks bigint[], dues timestamptz[], of_schedule text, workflow text, in_queue text, in_key text, at_priority smallint, payload jsonb
) RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    WITH inserted AS (
        INSERT INTO durable.runs
            (id, run_id, origin, name, queue, limit_key, priority, status, due_at, created_at, schedule, scheduled_for)
        SELECT id, run_id, run_id, workflow, in_queue, in_key, at_priority, CASE WHEN due IS NULL THEN 'waiting' ELSE 'queued' END, due,
               least(due, durable.now()), of_schedule, durable.time_of(tick)
        FROM (SELECT *, gen_random_uuid() AS run_id FROM unnest(ids, ticks, dues) AS w (id, tick, due)) AS w
        ON CONFLICT (id) DO NOTHING
        RETURNING id, run_id
    )
    INSERT INTO durable.inputs (workflow_id, run_id, input) SELECT id, run_id, payload FROM inserted RETURNING workflow_id;
END $$;

-- Starts a run for each of these ticks that has none, and returns their ids. If the schedule allows no overlap, the
-- runs are held back until release_ticks makes them due.
CREATE OR REPLACE FUNCTION durable.start_ticks(s durable.timetables, ids text[], ticks bigint[]) RETURNS text[]
LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    dues    timestamptz[] := ARRAY(
        SELECT CASE WHEN s.overlap = 'allow' THEN durable.now() + (place - 1) * interval '1 microsecond' END
        FROM generate_subscripts(ids, 1) AS place);
    started text[] := ARRAY(SELECT * FROM durable.store_ticks(ids, ticks, dues, s.name, s.workflow, s.queue, s.limit_key, s.priority, s.input));
BEGIN
    PERFORM durable.commit_as_one();
    IF s.overlap = 'allow' THEN
        PERFORM durable.note_key_changes(started) WHERE s.limit_key IS NOT NULL;
        PERFORM durable.set_deadline(id, origin, due_at + s.deadline) FROM durable.read_runs(started) WHERE s.deadline IS NOT NULL;
    END IF;
    RETURN ARRAY(SELECT id FROM (SELECT unnest(ids), unnest(ticks)) AS w (id, tick) WHERE id IN (SELECT unnest(started)) ORDER BY tick);
END $$;

-- While a node is down, any schedule may have an unfinished run there.
CREATE OR REPLACE FUNCTION durable.has_unfinished_tick(wanted text) RETURNS boolean LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    IF NOT durable.has_all_shards() THEN
        RETURN true;
    END IF;
    RETURN EXISTS (SELECT 1 FROM durable.ticks_under_way WHERE schedule = wanted)
        OR EXISTS (SELECT 1 FROM durable.ticks_held_back WHERE schedule = wanted);
END $$;

-- Cancels the schedule's run that is under way, unless this tick has cancelled one already. A tick is tried again for as long
-- as it waits, and meanwhile the runs of a backfill may begin one after another.
CREATE OR REPLACE FUNCTION durable.cancel_for_tick(wanted text, seen bigint, new_tick timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    run    record;
    is_new boolean := false;
BEGIN
    PERFORM FROM durable.tick_cancellations WHERE schedule = wanted AND tick >= new_tick;
    IF FOUND THEN
        RETURN;
    END IF;
    FOR run IN SELECT id, origin FROM durable.ticks_under_way WHERE schedule = wanted LOOP
        IF NOT is_new THEN
            -- If the schedule has moved on, the run that was found may be this tick's own.
            INSERT INTO durable.tick_cancellations AS c (schedule, tick)
            SELECT name, new_tick FROM durable.timetables WHERE name = wanted AND revision = seen
            ON CONFLICT (schedule) DO UPDATE SET tick = excluded.tick WHERE c.tick < excluded.tick;
            is_new := FOUND;
            EXIT WHEN NOT is_new;
        END IF;
        PERFORM durable.post(run.id, run.origin, '@cancel', NULL, NULL, 'overlap');
    END LOOP;
END $$;

-- Starts these ticks, and moves the schedule on to the tick `following`. Returns false if the schedule has changed
-- since the worker read revision `seen`, or if it must wait for a run to end.
CREATE OR REPLACE FUNCTION durable.fire_schedule(wanted text, seen bigint, ids text[], ticks bigint[], following bigint)
RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    s durable.timetables;
BEGIN
    SELECT * INTO s FROM durable.timetables WHERE name = wanted AND revision = seen;
    -- If overlap is not allowed, `ids` has at most one tick. A backfill may have started that tick's run already.
    PERFORM FROM durable.runs WHERE id = ids[1];
    IF NOT FOUND AND cardinality(ids) > 0 AND s.overlap <> 'allow' AND durable.has_unfinished_tick(wanted) THEN
        PERFORM durable.require_all_shards();
        IF s.overlap = 'cancel' THEN
            PERFORM durable.cancel_for_tick(wanted, seen, durable.time_of(ticks[1]));
        END IF;
        IF s.overlap <> 'skip' THEN
            RETURN false;
        END IF;
        ids := '{}';
        ticks := '{}';
    END IF;
    UPDATE durable.timetables SET revision = nextval('durable.tokens'), next_at = durable.time_of(following)
    WHERE name = (SELECT name FROM durable.timetables WHERE name = wanted AND revision = seen FOR UPDATE SKIP LOCKED);
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM durable.start_ticks(s, ids, ticks);
    RETURN true;
END $$;

-- Looks at a batch of the schedules after `reached` that have held-back runs, and makes the oldest run due for each that
-- has none under way. Returns how many. `reached` is set to where the next batch begins, or to null after the last.
--
-- It finds the schedules from the runs alone, because runs outlive a schedule that is deleted.
CREATE OR REPLACE FUNCTION durable.release_ticks_after(INOUT reached text, OUT released integer) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    run durable.held_back;
BEGIN
    released := 0;
    IF NOT durable.has_all_shards() THEN
        reached := NULL;
        RETURN;
    END IF;
    FOR i IN 1..50 LOOP
        SELECT * INTO run FROM durable.ticks_held_back WHERE schedule > reached ORDER BY schedule, scheduled_for LIMIT 1;
        reached := run.schedule;
        EXIT WHEN NOT FOUND;
        -- The lock table is small, so the lock is taken only for a schedule that has a run to release.
        CONTINUE WHEN EXISTS (SELECT 1 FROM durable.ticks_under_way WHERE schedule = run.schedule);
        CONTINUE WHEN NOT pg_try_advisory_xact_lock(hashtext('durable.timetables'), hashtext(run.schedule));
        CONTINUE WHEN EXISTS (SELECT 1 FROM durable.ticks_under_way WHERE schedule = run.schedule);
        PERFORM durable.lock_shard(run.id);
        PERFORM FROM durable.held_back WHERE id = run.id FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        UPDATE durable.runs SET status = 'queued', due_at = durable.now() WHERE id = run.id;
        PERFORM durable.note_key_changes(ARRAY[run.id]);
        PERFORM durable.set_deadline(run.id, run.origin, durable.now() + deadline)
        FROM durable.timetables WHERE name = run.schedule;
        released := released + 1;
    END LOOP;
END $$;

-- What workers of format 1 call. It goes on to the first batch that releases a run.
CREATE OR REPLACE FUNCTION durable.release_ticks() RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    last_schedule text := '';
    done          integer := 0;
BEGIN
    WHILE done = 0 AND last_schedule IS NOT NULL LOOP
        SELECT * INTO last_schedule, done FROM durable.release_ticks_after(last_schedule);
    END LOOP;
    RETURN done;
END $$;
