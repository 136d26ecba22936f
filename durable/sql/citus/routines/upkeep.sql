-- The other work on many runs. Each finds its runs without a lock, then locks one and looks at it again.

CREATE OR REPLACE FUNCTION durable.queue_runs(runs durable.new_run[])
RETURNS TABLE (place bigint, found_id text, difference text) LANGUAGE sql BEGIN ATOMIC
    SELECT n, queued.* FROM generate_subscripts(runs, 1) AS n, durable.queue_run(runs[n], n) AS queued;
END;

CREATE OR REPLACE FUNCTION durable.start_ticks(s durable.timetables, ids text[], ticks bigint[]) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    tick    record;
    started text[] := '{}';
BEGIN
    FOR tick IN
        SELECT id, durable.time_of(at) AS at, gen_random_uuid() AS run_id,
               CASE WHEN s.overlap = 'allow' THEN 'queued' ELSE 'waiting' END AS status,
               CASE WHEN s.overlap = 'allow' THEN durable.now() + (place - 1) * interval '1 microsecond' END AS due_at
        FROM unnest(ids, ticks) WITH ORDINALITY AS given (id, at, place)
    LOOP
        INSERT INTO durable.runs
            (id, run_id, origin, name, queue, limit_key, priority, status, due_at, created_at, schedule, scheduled_for)
        VALUES (tick.id, tick.run_id, tick.run_id, s.workflow, s.queue, s.limit_key, s.priority, tick.status, tick.due_at,
                durable.now(), s.name, tick.at)
        ON CONFLICT (id) DO NOTHING;
        CONTINUE WHEN NOT FOUND;
        INSERT INTO durable.inputs (workflow_id, run_id, input) VALUES (tick.id, tick.run_id, s.input);
        PERFORM durable.set_deadline(tick.id, tick.run_id, tick.due_at + s.deadline);
        started := started || tick.id;
    END LOOP;
    RETURN started;
END $$;

CREATE OR REPLACE FUNCTION durable.tell_family(ids text[], to_children text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    one text;
    run record;
BEGIN
    FOREACH one IN ARRAY ids LOOP
        SELECT r.parent_id, r.parent_origin, r.origin, r.tie IN ('attached', 'shielded') AS reports,
               CASE WHEN r.tie IS NOT NULL THEN o.output END AS output,
               CASE WHEN r.status = 'cancelled' THEN o.error || '{"kind": "child_cancelled"}' ELSE o.error END AS error,
               EXISTS (SELECT 1 FROM durable.checkpoints WHERE workflow_id = one AND key LIKE '%@child:%') AS has_children
        INTO run FROM durable.runs r JOIN durable.results o ON o.workflow_id = r.id AND o.run_id = r.run_id WHERE r.id = one;
        IF run.reports THEN
            PERFORM durable.post(run.parent_id, run.parent_origin, '@child:' || one, run.output, run.error, NULL);
        END IF;
        -- Finding them takes every shard.
        IF run.has_children OR to_children = '@terminate' THEN
            PERFORM durable.await_children(one), durable.tell_children(ARRAY[run.origin], to_children);
        END IF;
    END LOOP;
    DELETE FROM durable.rate_turns WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM durable.rate_turns WHERE workflow_id = ANY (ids) FOR UPDATE SKIP LOCKED));
END $$;

CREATE OR REPLACE FUNCTION durable.take_wakes(first_id text, most integer) RETURNS durable.wakes[] LANGUAGE plpgsql AS $$
DECLARE
    wake  durable.wakes;
    taken durable.wakes[] := '{}';
BEGIN
    PERFORM durable.begin_write(NULL);
    FOR wake IN SELECT * FROM durable.wakes WHERE workflow_id >= first_id ORDER BY workflow_id LIMIT most LOOP
        PERFORM FROM durable.wakes WHERE workflow_id = wake.workflow_id AND id = wake.id FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        taken := array_append(taken, wake);
    END LOOP;
    RETURN taken;
END $$;

CREATE OR REPLACE FUNCTION durable.apply_wakes(taken durable.wakes[]) RETURNS durable.wakes[] LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := durable.now();
    wake   durable.wakes;
    run    durable.runs;
    done   durable.wakes[] := '{}';
BEGIN
    FOREACH wake IN ARRAY taken LOOP
        SELECT * INTO run FROM durable.runs WHERE id = wake.workflow_id AND origin = wake.origin FOR NO KEY UPDATE SKIP LOCKED;
        IF FOUND THEN
            IF wake.cause = '@cancel' AND run.stage = 'new' THEN
                run.stage := 'begun';
            END IF;
            IF run.status = 'waiting' AND run.token IS NULL AND (run.started_at IS NOT NULL OR wake.cause = '@cancel')
               AND NOT durable.sleeps_through(run, wake.cause)
            THEN
                run.status := 'queued';
                run.due_at := least(run.due_at, moment);
            END IF;
            UPDATE durable.runs SET wakes = wakes + 1, stage = run.stage, status = run.status, due_at = run.due_at
            WHERE id = wake.workflow_id AND finished_at IS NULL;
            PERFORM durable.apply_cancellation(wake.workflow_id, wake.origin) WHERE wake.cause = '@cancel';
            CONTINUE WHEN wake.cause = '@terminate' AND NOT durable.terminate(wake.workflow_id, wake.origin);
        ELSE
            PERFORM FROM durable.runs WHERE id = wake.workflow_id AND origin = wake.origin;
            CONTINUE WHEN FOUND;
            DELETE FROM durable.messages WHERE workflow_id = wake.workflow_id AND origin = wake.origin;
        END IF;
        done := array_append(done, wake);
    END LOOP;
    RETURN done;
END $$;

CREATE OR REPLACE FUNCTION durable.offer_runs(ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    one text;
    run durable.runs;
BEGIN
    FOREACH one IN ARRAY ids LOOP
        SELECT * INTO run FROM durable.runs WHERE id = one;
        IF run.offered_as = '@paused' THEN
            PERFORM durable.note_stall(one, run.name) WHERE run.status = 'stalled';
            CONTINUE;
        END IF;
        run.offered_as := (durable.addressees(run.name, run.queue, run.refused_by))[1];
        UPDATE durable.runs
        SET offered_as = run.offered_as, status = CASE WHEN run.offered_as IS NULL THEN 'stalled' ELSE 'queued' END,
            due_at = CASE WHEN run.offered_as IS NOT NULL THEN created_at END
        WHERE id = one;
        PERFORM durable.note_stall(one, run.name) WHERE run.offered_as IS NULL;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION durable.lock_misfits(kind durable.misfits) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    one text;
    ids text[] := '{}';
BEGIN
    FOR one IN
        SELECT id FROM durable.misfits
        WHERE (addressee, name, queue, refused_by) = (kind.addressee, kind.name, kind.queue, kind.refused_by) LIMIT 200
    LOOP
        PERFORM FROM durable.runs WHERE id = one AND stall IS NOT NULL AND refused_by IS NOT NULL FOR UPDATE SKIP LOCKED;
        ids := ids || CASE WHEN FOUND THEN ARRAY[one] END;
    END LOOP;
    RETURN ids;
END $$;

CREATE OR REPLACE FUNCTION durable.requeue_runs(
    departed bigint[], have_died boolean, suspect_at integer, stall_at integer, OUT requeued integer, OUT some_locked boolean
) LANGUAGE plpgsql AS $$
DECLARE
    one     text;
    run     durable.runs;
    records bigint;
BEGIN
    requeued := 0;
    some_locked := false;
    PERFORM durable.forget_attempts(departed);
    FOR one IN SELECT id FROM durable.runs WHERE worker = ANY (departed) LOOP
        SELECT * INTO run FROM durable.runs WHERE id = one AND worker = ANY (departed) FOR UPDATE SKIP LOCKED;
        some_locked := some_locked OR NOT FOUND;
        CONTINUE WHEN NOT FOUND;
        IF have_died AND run.status = 'running' AND (run.crashes < suspect_at OR run.on_trial) THEN
            records := durable.records_of(run.id, run.run_id);
            run.crashes := CASE WHEN records = run.progress THEN run.crashes + 1 ELSE 1 END;
            run.progress := records;
        END IF;
        run.stall := CASE WHEN run.crashes >= stall_at THEN durable.blame(run.crashes) END;
        UPDATE durable.runs
        SET status = CASE WHEN run.stall IS NULL THEN 'queued' ELSE 'stalled' END,
            due_at = CASE WHEN run.stall IS NULL THEN created_at END, stall = run.stall, crashes = run.crashes, progress = run.progress,
            worker = NULL, token = NULL, refused_by = NULL, cut_short = true, on_trial = false
        WHERE id = one;
        PERFORM durable.note_stall(one, run.name) WHERE run.stall IS NOT NULL;
        requeued := requeued + 1;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION durable.purge_runs(of_status text, age interval, since bigint, OUT purged integer, OUT reached bigint)
LANGUAGE plpgsql AS $$
DECLARE
    before timestamptz := durable.now() - age;
    first  timestamptz := durable.time_of(since);
    after  text := '';
    run    record;
BEGIN
    purged := 0;
    reached := since;
    IF of_status = 'cancelled' THEN
        PERFORM durable.forget_deletions(before);
    END IF;
    WHILE purged = 0 LOOP
        FOR run IN
            SELECT id, finished_at, tie, parent_id FROM durable.runs
            WHERE status = of_status AND finished_at >= first AND (finished_at, id) > (first, after) AND finished_at < before
            ORDER BY finished_at, id LIMIT 50
        LOOP
            first := run.finished_at;
            after := run.id;
            IF run.tie IN ('attached', 'shielded') THEN
                PERFORM FROM durable.runs WHERE id = run.parent_id AND finished_at IS NULL AND starts_with(run.id, run_id::text);
                CONTINUE WHEN FOUND;
            END IF;
            PERFORM FROM durable.runs WHERE id = run.id AND finished_at = run.finished_at FOR UPDATE SKIP LOCKED;
            CONTINUE WHEN NOT FOUND;
            PERFORM durable.erase_runs(ARRAY[run.id]);
            purged := purged + 1;
            reached := durable.micros(first);
        END LOOP;
        EXIT WHEN NOT FOUND;
    END LOOP;
END $$;
