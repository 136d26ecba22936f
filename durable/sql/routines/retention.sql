-- Deleting runs. A run goes in one commit, so an interrupted purge leaves each run whole or gone. If it has many records,
-- which nothing can reach once the run is gone, deleting those is deferred.

-- Whether the checkpoints and failed attempts under this id are too many or too large to be deleted in passing.
CREATE OR REPLACE FUNCTION durable.has_long_history(of_id text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT count(*) > 500 OR sum(size) > 1000000 FROM (
            SELECT pg_column_size(output) AS size FROM durable.checkpoints WHERE workflow_id = of_id
            UNION ALL
            SELECT pg_column_size(error) FROM durable.failed_attempts WHERE workflow_id = of_id
            LIMIT 501
        ) AS first) IS TRUE;
END $$;

-- Deletes a message that a history has consumed, unless it is a cancellation. Of a signal with a deduplication key, the
-- row stays without its payload. Returns whether such a row has stayed for an automatic key, which begins with '@auto:'.
-- A request has no answer by now only if a deploy has removed its `accept`, and is refused.
CREATE OR REPLACE FUNCTION durable.forget_message(of_id text, of_origin uuid, message bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    kept_key text;
    moment   timestamptz := durable.now();
    dropped  jsonb := durable.dropped_reply();
BEGIN
    DELETE FROM durable.messages
    WHERE workflow_id = of_id AND id = message AND origin::text = of_origin::text AND name <> '@cancel' AND dedupe_key IS NULL;
    IF NOT FOUND THEN
        UPDATE durable.messages
        SET payload = NULL, error = NULL,
            refusal = CASE WHEN name LIKE '% (request)' AND rejection IS NULL AND answered_at IS NULL THEN dropped ELSE refusal END,
            answered_at = coalesce(answered_at, CASE WHEN name LIKE '% (request)' AND rejection IS NULL THEN moment END)
        WHERE workflow_id = of_id AND id = message AND origin::text = of_origin::text AND name <> '@cancel'
        RETURNING dedupe_key INTO kept_key;
    END IF;
    RETURN starts_with(kept_key, '@auto:') IS TRUE;
END $$;

-- An automatic key is needed only while its sender may try again after a lost reply, which takes minutes at the most. So it
-- is kept for an hour. This makes sure that the run's automatic keys are looked at when that hour is over. It defers that by two
-- hours, so that the run's other continuations in the next hour need not defer anything.
CREATE OR REPLACE FUNCTION durable.erase_keys_later(of_id text, of_origin uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM durable.deferred
    WHERE workflow_id = of_id AND origin = of_origin AND kind = 'keys' AND least(due_at, 'infinity') > durable.now() + interval '1 hour';
    IF NOT FOUND THEN
        INSERT INTO durable.deferred (workflow_id, origin, kind, subject, due_at)
        VALUES (of_id, of_origin, 'keys', '', durable.now() + interval '2 hours');
        PERFORM durable.commit_as_one();
    END IF;
END $$;

-- Deletes up to `most` of the rows that have stayed for an automatic key whose hour is over, and defers the rest.
CREATE OR REPLACE FUNCTION durable.erase_keys(of_id text, of_origin uuid, most integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    before  timestamptz := durable.now() - interval '1 hour';
    message bigint;
BEGIN
    FOR message IN
        SELECT id FROM durable.messages
        WHERE workflow_id = of_id AND origin = of_origin AND payload IS NULL AND starts_with(dedupe_key, '@auto:')
          AND NOT starts_with(name, '@') AND sent_at < before AND (answered_at < before) IS NOT FALSE
        ORDER BY sent_at LIMIT most
    LOOP
        DELETE FROM durable.messages WHERE workflow_id = of_id AND id = message;
        most := most - 1;
    END LOOP;
    IF most = 0 THEN
        PERFORM durable.defer(of_id, of_origin, 'keys', '');
    END IF;
END $$;

-- Deletes up to `most` of each sort of record that a run no longer needs, and defers the rest.
--
-- With the kind 'history', the run has continued as new. Its cancellations, its unread signals and the deduplication keys of
-- the others stay. With the kind 'run' it has been deleted, and nothing stays.
CREATE OR REPLACE FUNCTION durable.erase_records(of_id text, of_origin uuid, old_run_id uuid, kind text, most integer)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    old       record;
    own_child text;
    rejecter  text;
    has_keys  boolean := false;
    deleted   integer[] := '{0, 0, 0, 0, 0}';
BEGIN
    -- Each row is deleted by its whole key. Given a list of keys, the planner may read all of the run's rows to find them.
    FOR old IN SELECT key, message FROM durable.checkpoints WHERE workflow_id = of_id AND run_id = old_run_id LIMIT most LOOP
        DELETE FROM durable.checkpoints WHERE workflow_id = of_id AND run_id = old_run_id AND key = old.key;
        IF old.message IS NOT NULL AND kind = 'history' THEN
            has_keys := durable.forget_message(of_id, of_origin, old.message) OR has_keys;
        END IF;
        deleted[1] := deleted[1] + 1;
    END LOOP;
    FOR old IN SELECT key, attempt FROM durable.failed_attempts WHERE workflow_id = of_id AND run_id = old_run_id LIMIT most LOOP
        DELETE FROM durable.failed_attempts WHERE workflow_id = of_id AND run_id = old_run_id AND key = old.key AND attempt = old.attempt;
        deleted[2] := deleted[2] + 1;
    END LOOP;

    IF kind = 'history' THEN
        -- A child's id begins with the run_id that its parent had when it started the child.
        SELECT '@child:' || run_id INTO own_child FROM durable.runs WHERE id = of_id;
        FOR old IN
            SELECT id FROM durable.messages
            WHERE workflow_id = of_id AND origin = of_origin AND takers + 0 = 0 AND rejection IS NULL AND starts_with(name, '@')
              AND starts_with(name, '@child:') AND NOT starts_with(name, own_child)
            ORDER BY noticed, id + 0 LIMIT most
        LOOP
            DELETE FROM durable.messages WHERE workflow_id = of_id AND id = old.id;
            deleted[3] := deleted[3] + 1;
        END LOOP;
        FOREACH rejecter IN ARRAY ARRAY[old_run_id::text, ''] LOOP
            FOR old IN
                SELECT id FROM durable.messages
                WHERE workflow_id = of_id AND origin = of_origin AND rejection IS NOT NULL AND payload IS NOT NULL
                  AND coalesce(error #>> '{}', '') = rejecter
                ORDER BY id + 0 LIMIT most - deleted[4]
            LOOP
                has_keys := durable.forget_message(of_id, of_origin, old.id) OR has_keys;
                deleted[4] := deleted[4] + 1;
            END LOOP;
        END LOOP;
        IF has_keys THEN
            PERFORM durable.erase_keys_later(of_id, of_origin);
        END IF;
    ELSE
        FOR old IN SELECT id FROM durable.messages WHERE workflow_id = of_id AND origin = of_origin LIMIT most LOOP
            DELETE FROM durable.messages WHERE workflow_id = of_id AND id = old.id;
            deleted[3] := deleted[3] + 1;
        END LOOP;
        FOR old IN SELECT topic, place FROM durable.updates WHERE workflow_id = of_id AND origin = of_origin ORDER BY topic, place LIMIT most LOOP
            DELETE FROM durable.updates WHERE workflow_id = of_id AND origin = of_origin AND topic = old.topic AND place = old.place;
            deleted[4] := deleted[4] + 1;
        END LOOP;
    END IF;
    deleted[5] := durable.erase_callbacks(of_id, of_origin, old_run_id, most);
    IF most = ANY (deleted) THEN
        PERFORM durable.defer(of_id, of_origin, kind, old_run_id::text);
    END IF;
END $$;

-- Deletes these runs' rows. Those that a run can have any number of are deleted only if it is small. A shard routine.
CREATE OR REPLACE FUNCTION durable.erase_rows(ids text[], are_small boolean[]) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    small text[] := ARRAY(SELECT id FROM unnest(ids, are_small) AS w (id, is_small) WHERE is_small);
BEGIN
    DELETE FROM durable.runs WHERE id = ANY (ids);
    DELETE FROM durable.inputs WHERE workflow_id = ANY (ids);
    DELETE FROM durable.results WHERE workflow_id = ANY (ids);
    DELETE FROM durable.checkpoints WHERE workflow_id = ANY (small);
    DELETE FROM durable.failed_attempts WHERE workflow_id = ANY (small);
    DELETE FROM durable.messages WHERE workflow_id = ANY (small);
    DELETE FROM durable.updates WHERE workflow_id = ANY (small);
    DELETE FROM durable.tag_values WHERE workflow_id = ANY (ids);
    DELETE FROM durable.interventions WHERE workflow_id = ANY (ids) AND action <> 'delete';
END $$;

-- Deletes these runs and their data. They have finished, and the caller has locked them.
CREATE OR REPLACE FUNCTION durable.erase_runs(ids text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    run   record;
    small text[] := ids;
BEGIN
    FOR run IN SELECT id, origin, run_id FROM durable.read_runs(ids) LOOP
        PERFORM count(*) FROM (
            SELECT pg_column_size(payload) AS size FROM durable.messages WHERE workflow_id = run.id
            UNION ALL
            SELECT pg_column_size(value) FROM durable.updates WHERE workflow_id = run.id
            LIMIT 501
        ) AS first HAVING count(*) > 500 OR sum(size) > 1000000;
        IF FOUND OR durable.has_long_history(run.id) THEN
            PERFORM durable.defer(run.id, run.origin, 'run', run.run_id::text);
            small := array_remove(small, run.id);
        END IF;
    END LOOP;
    FOR run IN DELETE FROM durable.kept_histories WHERE workflow_id = ANY (ids) RETURNING workflow_id, origin, run_id LOOP
        IF run.workflow_id <> ALL (small) THEN
            PERFORM durable.defer(run.workflow_id, run.origin, 'history', run.run_id::text);
        END IF;
    END LOOP;
    PERFORM durable.commit_as_one(), count(*) FROM durable.erase_rows(ids, ARRAY(SELECT unnest(ids) = ANY (small)));
    DELETE FROM durable.callbacks WHERE workflow_id = ANY (small);
    DELETE FROM durable.rate_turns WHERE workflow_id = ANY (ids);
    DELETE FROM durable.faults WHERE workflow_id = ANY (ids);
    DELETE FROM durable.stall_notices WHERE workflow_id = ANY (ids);
    DELETE FROM durable.deferred WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM durable.deferred WHERE workflow_id = ANY (ids) AND kind = 'deadline' FOR UPDATE SKIP LOCKED));
    DELETE FROM durable.unrecorded WHERE workflow_id = ANY (ids);
    -- A deduplication key that is locked is being given to another run, so it is skipped. Wakes and debounces are left
    -- too, since workers delete those when they process them.
    DELETE FROM durable.dedupe_keys WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM durable.dedupe_keys WHERE workflow_id = ANY (ids) FOR UPDATE SKIP LOCKED));
END $$;

-- Terminates the run if need be, and deletes it. Returns false if it is locked.
CREATE OR REPLACE FUNCTION durable.delete_run(doomed text, doomed_origin uuid) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    IF NOT durable.terminate(doomed, doomed_origin) THEN
        RETURN false;
    END IF;
    PERFORM FROM durable.runs WHERE id = doomed AND origin = doomed_origin FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        PERFORM durable.erase_runs(ARRAY[doomed]);
    END IF;
    RETURN NOT EXISTS (SELECT 1 FROM durable.runs WHERE id = doomed AND origin = doomed_origin);
END $$;

-- Deletes a batch of the audit log's records of deletions from before this time.
CREATE OR REPLACE FUNCTION durable.forget_deletions(before timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    old record;
BEGIN
    FOR old IN
        SELECT workflow_id, id FROM durable.interventions WHERE action = 'delete' AND acted_at < before ORDER BY acted_at LIMIT 1000
    LOOP
        DELETE FROM durable.interventions WHERE workflow_id = old.workflow_id AND id = old.id;
    END LOOP;
END $$;

-- The first runs that finished with this status after the run (`after_at`, `after_id`), and before `before`. `parent_id` is null for
-- a detached child. A shard routine.
CREATE OR REPLACE FUNCTION durable.finished_runs(of_status text, after_at timestamptz, after_id text, before timestamptz, most integer)
RETURNS TABLE (id text, finished_at timestamptz, parent_id text) LANGUAGE sql STABLE AS $$
    SELECT id, finished_at, CASE WHEN tie <> 'detached' THEN parent_id END FROM durable.runs
    WHERE status = of_status AND finished_at >= after_at AND finished_at < before AND (finished_at > after_at OR id || '' > after_id)
    ORDER BY finished_at, id || '' LIMIT most
$$;

-- Locks those of these runs that have still finished in that way, and returns their ids. A shard routine.
CREATE OR REPLACE FUNCTION durable.lock_finished(ids text[], of_status text, before timestamptz) RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT id FROM durable.runs WHERE id = ANY (ids) AND status || '' = of_status AND least(finished_at, 'infinity') < before
    FOR UPDATE SKIP LOCKED;
END $$;

-- Deletes a batch of the runs that finished with this status from `since` on, and over `age` ago. Returns how many, and
-- when the last of them finished, which is the `since` of the next batch.
CREATE OR REPLACE FUNCTION durable.purge_runs(of_status text, age interval, since bigint, OUT purged integer, OUT reached bigint)
LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    -- Runs differ in size by any factor, so a batch is also bounded by time.
    stop_at  timestamptz := clock_timestamp() + interval '20 milliseconds';
    before   timestamptz := durable.now() - age;
    after_at timestamptz := durable.time_of(since);
    after_id text := '';
    page     integer := 25;
    run      record;
    parent   durable.runs;
    ids      text[];
BEGIN
    purged := 0;
    IF of_status = 'cancelled' AND durable.has_all_shards() THEN
        PERFORM durable.forget_deletions(before);
    END IF;
    WHILE purged < 1000 AND (purged = 0 OR clock_timestamp() < stop_at) LOOP
        ids := '{}';
        FOR run IN SELECT * FROM durable.finished_runs(of_status, after_at, after_id, before, page) LOOP
            after_at := run.finished_at;
            after_id := run.id;
            CONTINUE WHEN NOT (durable.is_shard_open(run.id) AND durable.is_shard_open(coalesce(run.parent_id, run.id)));
            IF run.parent_id <> coalesce(parent.id, '') THEN
                SELECT * INTO parent FROM durable.runs WHERE id = run.parent_id;
            END IF;
            -- A child that is not detached is kept while its parent is unfinished and has not continued as new. A
            -- child's id begins with the run_id that its parent had when it started the child.
            CONTINUE WHEN run.parent_id = parent.id AND parent.finished_at IS NULL AND starts_with(run.id, parent.run_id::text);
            ids := ids || run.id;
            EXIT WHEN cardinality(ids) = 25;
        END LOOP;
        EXIT WHEN NOT FOUND;
        -- A parent can keep any number of children, which are passed over in larger pages.
        page := CASE WHEN cardinality(ids) = 0 THEN least(4 * page, 10000) ELSE 25 END;
        CONTINUE WHEN cardinality(ids) = 0;
        ids := ARRAY(SELECT * FROM durable.lock_finished(ids, of_status, before));
        PERFORM durable.erase_runs(ids);
        purged := purged + cardinality(ids);
    END LOOP;
    reached := durable.micros(after_at);
END $$;
