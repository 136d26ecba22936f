-- Starting runs. The functions that may be called in an application's transaction take no lock that a worker waits for.

-- For each of these new runs, the worker that it names, provided that no limit or pause keeps that worker from claiming it at once.
CREATE OR REPLACE FUNCTION durable.claimants(names text[], queues text[], limit_keys text[], workers bigint[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF cardinality(array_remove(workers, NULL)) = 0 THEN
        RETURN workers;
    END IF;
    RETURN ARRAY(
        SELECT CASE WHEN limit_key IS NULL
            AND queue <> ALL (ARRAY(SELECT name FROM durable.queue_rules WHERE name = ANY (queues) AND governs_all))
            AND name <> ALL (ARRAY(SELECT p.name FROM durable.paused_workflows p ORDER BY 1))
            THEN worker END
        FROM (SELECT unnest(names), unnest(queues), unnest(limit_keys), unnest(workers)) AS w (name, queue, limit_key, worker));
END $$;

-- Inserts a batch of runs. One that names a worker is inserted already claimed. Returns, for each run in order, its token, 0 if it
-- was queued, or null if its id is taken. `moment` is when they are started. A shard routine.
CREATE OR REPLACE FUNCTION durable.store_runs(
    ids text[], run_ids uuid[], names text[], queues text[], limit_keys text[], priorities smallint[],
    payloads text[], workers bigint[], traces text[], moment timestamptz
) RETURNS bigint[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    inserted uuid[];
    tokens   bigint[];
BEGIN
    WITH new AS (
        INSERT INTO durable.runs
            (id, run_id, origin, name, queue, limit_key, priority, stage, status, due_at, worker, token,
             created_at, started_at, trace)
        SELECT id, run_id, run_id, name, queue, limit_key, priority,
               CASE WHEN worker IS NULL THEN 'new' ELSE 'begun' END,
               CASE WHEN worker IS NULL THEN 'queued' ELSE 'running' END,
               CASE WHEN worker IS NULL THEN moment END,
               worker, CASE WHEN worker IS NOT NULL THEN durable.new_token() END, moment,
               CASE WHEN worker IS NOT NULL THEN moment END, trace
        FROM (
            SELECT unnest(ids), unnest(run_ids), unnest(names), unnest(queues), unnest(limit_keys), unnest(priorities),
                   unnest(workers), unnest(traces)
        ) AS w (id, run_id, name, queue, limit_key, priority, worker, trace)
        ON CONFLICT (id) DO NOTHING
        RETURNING run_id, token
    )
    SELECT array_agg(run_id), array_agg(coalesce(token, 0)) INTO inserted, tokens FROM new;
    INSERT INTO durable.inputs (workflow_id, run_id, input)
    SELECT id, run_id, input::jsonb FROM (SELECT unnest(ids), unnest(run_ids), unnest(payloads)) AS w (id, run_id, input)
    WHERE run_id = ANY (inserted);
    IF inserted IS DISTINCT FROM run_ids THEN
        tokens := ARRAY(
            SELECT tokens[array_position(inserted, run_id)] FROM unnest(run_ids) WITH ORDINALITY AS w (run_id, place)
            ORDER BY place);
    END IF;
    RETURN tokens;
END $$;

-- Does store_runs within the queues' limits and pauses.
CREATE OR REPLACE FUNCTION durable.insert_runs(
    ids text[], run_ids uuid[], names text[], queues text[], limit_keys text[], priorities smallint[],
    payloads text[], workers bigint[], traces text[]
) RETURNS bigint[] LANGUAGE plpgsql STRICT
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '5ms' AS $$
DECLARE
    claimants bigint[] := durable.claimants(names, queues, limit_keys, workers);
    tokens    bigint[] := durable.store_runs(ids, run_ids, names, queues, limit_keys, priorities, payloads, claimants, traces, durable.now());
BEGIN
    IF cardinality(array_remove(limit_keys, NULL)) > 0 THEN
        PERFORM durable.note_key_changes(ids);
    END IF;
    RETURN tokens;
END $$;

-- A cheaper insert_runs for a single queued run with no limit key, which is most of what a lightly loaded client
-- writes. Returns false if it inserted nothing, in which case the caller uses insert_runs.
CREATE OR REPLACE FUNCTION durable.insert_run(
    new_id text, new_run_id uuid, new_name text, new_queue text, new_priority smallint, payload text, new_trace text
) RETURNS boolean LANGUAGE plpgsql
SET lock_timeout = '5ms' AS $$
BEGIN
    IF durable.is_distributed() THEN
        RETURN false;
    END IF;
    PERFORM durable.begin_write(NULL);
    WITH inserted AS (
        INSERT INTO durable.runs (id, run_id, origin, name, queue, priority, status, due_at, created_at, trace)
        VALUES (new_id, new_run_id, new_run_id, new_name, new_queue, new_priority, 'queued', durable.now(), durable.now(), new_trace)
        ON CONFLICT (id) DO NOTHING RETURNING id
    )
    INSERT INTO durable.inputs (workflow_id, run_id, input) SELECT id, new_run_id, payload::jsonb FROM inserted;
    RETURN FOUND;
END $$;

-- Gives the deduplication key to this run and returns null, unless an unfinished run has the key. In that case it
-- returns that run's id. A run that is asked to stop before it has begun will do nothing, and has given up its key.
CREATE OR REPLACE FUNCTION durable.take_dedupe_key(run durable.new_run) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    holder durable.dedupe_keys;
    other  durable.runs;
BEGIN
    LOOP
        INSERT INTO durable.dedupe_keys VALUES (run.name, run.dedupe_key, run.id, run.run_id) ON CONFLICT DO NOTHING;
        EXIT WHEN FOUND;
        SELECT * INTO holder FROM durable.dedupe_keys WHERE name = run.name AND key = run.dedupe_key;
        IF durable.is_arriving(holder.workflow_id) THEN
            RETURN holder.workflow_id;
        END IF;
        SELECT * INTO other FROM durable.runs WHERE id = holder.workflow_id AND origin = holder.origin AND finished_at IS NULL;
        IF FOUND AND (durable.has_begun(other) OR NOT durable.is_asked_to_stop(other.id, other.origin)) THEN
            RETURN holder.workflow_id;
        END IF;
        UPDATE durable.dedupe_keys SET workflow_id = run.id, origin = run.run_id
        WHERE name = run.name AND key = run.dedupe_key AND origin = holder.origin;
        EXIT WHEN FOUND;
    END LOOP;
    RETURN NULL;
END $$;

-- Queues one run in the caller's transaction, unless its id is taken or an unfinished run has its deduplication key.
-- `found_id` is the id of the new run, or of the existing one. If the id is taken by a run with another workflow or
-- input, `difference` says which. A conflict is not an error, so the transaction stays usable.
CREATE OR REPLACE FUNCTION durable.queue_run(run durable.new_run, place bigint DEFAULT 1, OUT found_id text, OUT difference text)
LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    due timestamptz := durable.now() + coalesce(run.delay, '0') + (place - 1) * interval '1 microsecond';
BEGIN
    LOOP
        IF run.dedupe_key IS NOT NULL THEN
            IF NOT EXISTS (SELECT 1 FROM durable.runs WHERE id = run.id) THEN
                found_id := durable.take_dedupe_key(run);
                EXIT WHEN found_id <> run.id;
            END IF;
        END IF;

        found_id := run.id;
        INSERT INTO durable.runs (id, run_id, origin, name, queue, limit_key, priority, status, due_at, created_at, trace)
        VALUES (run.id, run.run_id, run.run_id, run.name, run.queue, run.limit_key, run.priority,
                CASE WHEN run.delay > '0' THEN 'waiting' ELSE 'queued' END,
                CASE WHEN run.debounce_key IS NULL THEN due END, durable.now(), run.trace)
        ON CONFLICT (id) DO NOTHING;
        IF FOUND THEN
            INSERT INTO durable.inputs (workflow_id, run_id, input) VALUES (run.id, run.run_id, run.input);
            PERFORM durable.commit_as_one();
            IF run.deadline IS NOT NULL THEN
                PERFORM durable.set_deadline(run.id, run.run_id, due + run.deadline);
            END IF;
            IF run.debounce_key IS NOT NULL THEN
                PERFORM durable.debounce(run, due);
            ELSIF run.limit_key IS NOT NULL THEN
                INSERT INTO durable.key_changes (queue, limit_key, rank) VALUES (run.queue, run.limit_key, -run.priority);
            END IF;
            RETURN;
        END IF;

        SELECT CASE
            WHEN r.name <> run.name THEN format('it is a run of the workflow %s', to_json(r.name))
            WHEN run.input IS DISTINCT FROM
                (SELECT input FROM durable.inputs i WHERE i.workflow_id = run.id AND i.run_id = r.origin)
                THEN 'it was started with another input'
        END INTO difference
        FROM durable.runs r WHERE r.id = run.id;
        EXIT WHEN FOUND;
        -- The run was deleted between the two statements, so its id is free again.
    END LOOP;
END $$;

-- Inserts those of these runs that have neither a deduplication key nor a debounce key, and whose id is free. `places` orders them, and
-- `moment` is when they are started. Returns the place of each that it has not inserted. A shard routine.
CREATE OR REPLACE FUNCTION durable.store_queued(ids text[], runs durable.new_run[], places integer[], moment timestamptz)
RETURNS SETOF integer LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    WITH wanted AS MATERIALIZED (
        SELECT w.*, moment + (place - 1) * interval '1 microsecond' AS created_at FROM ROWS FROM (unnest(places), unnest(runs)) AS w (place)
    ), inserted AS (
        INSERT INTO durable.runs (id, run_id, origin, name, queue, limit_key, priority, status, due_at, created_at, trace)
        SELECT id, run_id, run_id, name, queue, limit_key, priority,
               CASE WHEN delay > '0' THEN 'waiting' ELSE 'queued' END, created_at + coalesce(delay, '0'), created_at, trace
        FROM wanted WHERE dedupe_key IS NULL AND debounce_key IS NULL
        ON CONFLICT (id) DO NOTHING
        RETURNING run_id
    ), marked AS MATERIALIZED (
        SELECT w.*, i.run_id IS NOT NULL AS is_new FROM wanted w FULL JOIN inserted i USING (run_id)
    ), stored AS (
        INSERT INTO durable.inputs (workflow_id, run_id, input) SELECT id, run_id, input FROM marked WHERE is_new
    )
    SELECT place FROM marked WHERE NOT is_new;
END $$;

-- Does what queue_run does for many runs. Their due times are a microsecond apart, so they keep their order in their
-- ready queues. Returns a row only for each run that was not simply inserted, with its place in `runs`, counted from 1.
CREATE OR REPLACE FUNCTION durable.queue_runs(runs durable.new_run[])
RETURNS TABLE (place bigint, found_id text, difference text) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    ids    text[];
    places integer[];
    run    record;
BEGIN
    SELECT array_agg(id), array_agg(ordinality::integer) INTO ids, places FROM unnest(runs) WITH ORDINALITY;
    places := ARRAY(SELECT * FROM durable.store_queued(ids, runs, places, durable.now()));
    PERFORM durable.commit_as_one();
    FOR run IN
        WITH marked AS MATERIALIZED (
            SELECT w.*, skipped IS NULL AS is_new,
                   durable.now() + coalesce(w.delay, '0') + (w.ordinality - 1) * interval '1 microsecond' AS due
            FROM unnest(runs) WITH ORDINALITY AS w FULL JOIN unnest(places) AS skipped ON skipped = w.ordinality
            WHERE num_nonnulls(skipped, w.limit_key, w.deadline) > 0
        ), noted AS (
            INSERT INTO durable.key_changes (queue, limit_key, rank)
            SELECT queue, limit_key, -max(priority) FROM marked WHERE is_new AND limit_key IS NOT NULL
            GROUP BY queue, limit_key ORDER BY min(due)
        )
        SELECT *, (id, run_id, name, queue, limit_key, priority, input, delay, deadline,
                   dedupe_key, debounce_key, debounce_at_most, trace)::durable.new_run AS whole
        FROM marked WHERE NOT is_new OR deadline IS NOT NULL ORDER BY ordinality
    LOOP
        IF run.is_new THEN
            PERFORM durable.set_deadline(run.id, run.run_id, run.due + run.deadline);
        ELSE
            RETURN QUERY SELECT run.ordinality, * FROM durable.queue_run(run.whole, run.ordinality);
        END IF;
    END LOOP;
END $$;

-- Completes a start for which queue_run has given `found_id` and `difference`. `is_new` says whether the start made the run, in this try
-- or in an earlier one whose reply was lost. Only such a run gets the tags.
--
-- Any run that is found gets the `signals`, each of which is an array of a name, a payload as text and a deduplication key.
-- `is_too_late` says that the run has finished without them.
CREATE OR REPLACE FUNCTION durable.complete_start(
    run durable.new_run, tags jsonb, signals jsonb, INOUT found_id text, INOUT difference text, OUT is_new boolean, OUT is_too_late boolean
) LANGUAGE plpgsql AS $$
DECLARE
    target record;
BEGIN
    is_new := false;
    is_too_late := false;
    LOOP
        IF difference IS NOT NULL OR found_id <> run.id AND signals IS NULL THEN
            RETURN;
        END IF;
        SELECT origin, finished_at INTO target FROM durable.runs WHERE id = found_id;
        EXIT WHEN FOUND AND (target.finished_at IS NULL OR found_id = run.id);
        -- The run has just been deleted, or has finished and so given up its deduplication key.
        PERFORM durable.await_run(found_id);
        SELECT * INTO found_id, difference FROM durable.queue_run(run);
    END LOOP;
    is_new := target.origin = run.run_id;
    IF is_new AND tags IS NOT NULL THEN
        PERFORM durable.tag_new_run(run.id, run.run_id, tags);
    END IF;
    IF signals IS NULL THEN
        RETURN;
    ELSIF target.finished_at IS NULL THEN
        PERFORM durable.post(found_id, target.origin, s->>0, (s->>1)::jsonb, NULL, s->>2) FROM jsonb_array_elements(signals) AS s;
    ELSE
        is_too_late := NOT durable.has_signals(found_id, signals);
    END IF;
END $$;

-- Whether the run with this id has been sent a start's signals. They commit together, so the first stands for all.
CREATE OR REPLACE FUNCTION durable.has_signals(of_id text, signals jsonb) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    first_name constant text := signals->0->>0;
    first_key  constant text := signals->0->>2;
    of_origin  uuid;
BEGIN
    SELECT origin INTO of_origin FROM durable.runs WHERE id = of_id;
    PERFORM FROM durable.messages WHERE workflow_id = of_id AND origin = of_origin AND name = first_name AND dedupe_key = first_key;
    RETURN FOUND;
END $$;

-- Does queue_run and then complete_start.
CREATE OR REPLACE FUNCTION durable.queue_run_with(
    run durable.new_run, tags jsonb, signals jsonb, OUT found_id text, OUT difference text, OUT is_new boolean, OUT is_too_late boolean
) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    SELECT * INTO found_id, difference FROM durable.queue_run(run);
    SELECT * INTO found_id, difference, is_new, is_too_late FROM durable.complete_start(run, tags, signals, found_id, difference);
END $$;

-- The same for many runs, with an element of `tags` and of `signals` for each. A run that was simply inserted may have no row.
CREATE OR REPLACE FUNCTION durable.queue_runs_with(runs durable.new_run[], tags jsonb[], signals jsonb[])
RETURNS TABLE (place bigint, found_id text, difference text, is_new boolean, is_too_late boolean) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    run durable.new_run;
BEGIN
    FOR place, found_id, difference IN
        SELECT coalesce(q.place, w.n), q.found_id, q.difference FROM durable.queue_runs(runs) AS q
        FULL JOIN (SELECT n FROM unnest(tags, signals) WITH ORDINALITY AS e (t, s, n) WHERE num_nonnulls(t, s) > 0) AS w ON w.n = q.place
        ORDER BY 1
    LOOP
        run := runs[place];
        SELECT * INTO found_id, difference, is_new, is_too_late
        FROM durable.complete_start(run, tags[place], signals[place], coalesce(found_id, run.id), difference);
        RETURN NEXT;
    END LOOP;
END $$;
