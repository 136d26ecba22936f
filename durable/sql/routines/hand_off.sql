-- Hand-off. When a build's code does not match a run's history, the run is handed to each of the other live builds, one
-- after another. It is stalled while no build is left to try.

-- The name under which a run is queued while it is handed off to this build. Only that build's workers claim the name.
CREATE OR REPLACE FUNCTION durable.addressee(build text, workflow text) RETURNS text
LANGUAGE sql IMMUTABLE RETURN workflow || chr(10) || build;

-- Whether a worker is live, knows the workflow, and takes runs from the queue.
CREATE OR REPLACE FUNCTION durable.worker_serves(expires_at timestamptz, workflows text[], queues text[], workflow text, queue text)
RETURNS boolean LANGUAGE sql STABLE
RETURN expires_at >= durable.now() AND workflow = ANY (workflows) AND (queues IS NULL OR queue = ANY (queues));

-- The same for a row of `workers`. A view of runs cannot call this one, because Citus's nodes do not have the row's type.
CREATE OR REPLACE FUNCTION durable.serves(w durable.workers, workflow text, queue text) RETURNS boolean
LANGUAGE sql STABLE RETURN durable.worker_serves(w.expires_at, w.workflows, w.queues, workflow, queue);

-- The addressees that a run of this workflow and queue could be handed off to: the live builds that serve it and have
-- not had a mismatch with it. The build with the newest worker comes first.
CREATE OR REPLACE FUNCTION durable.addressees(workflow text, in_queue text, refused_by bigint[]) RETURNS text[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT durable.addressee(build, workflow) FROM durable.workers w
        WHERE durable.serves(w, workflow, in_queue) AND hashtextextended(build, 0) <> ALL (refused_by)
        ORDER BY started_at DESC);
END $$;

-- Hands each of these runs off to its first addressee, or stalls it if it has none. The runs have a mismatch, and the
-- caller has locked them. A paused run is handed off once it is unpaused.
CREATE OR REPLACE FUNCTION durable.offer_runs(ids text[]) RETURNS void LANGUAGE plpgsql STRICT AS $$
DECLARE
    run record;
BEGIN
    FOR run IN
        SELECT id, (durable.addressees(name, queue, refused_by))[1] AS addressee FROM durable.read_runs(ids)
        WHERE offered_as IS DISTINCT FROM '@paused'
    LOOP
        UPDATE durable.runs
        SET status = CASE WHEN run.addressee IS NULL THEN 'stalled' ELSE 'queued' END,
            due_at = CASE WHEN run.addressee IS NOT NULL THEN created_at END, offered_as = run.addressee
        WHERE id = run.id;
    END LOOP;
    PERFORM durable.note_stalls(ids), durable.note_key_changes(ids);
END $$;

-- The next kind of mismatched run after this one. Runs are of one kind if they have the same addressee, workflow, queue and
-- `refused_by`. A shard routine.
CREATE OR REPLACE FUNCTION durable.next_misfit(to_whom text, of_name text, in_queue text, refusers bigint[])
RETURNS TABLE (addressee text, name text, queue text, refused_by bigint[]) LANGUAGE sql STABLE AS $$
    SELECT addressee, name, queue, refused_by FROM durable.misfits m
    WHERE (addressee, name, queue, refused_by) > (to_whom, of_name, in_queue, refusers)
    ORDER BY addressee, name, queue, refused_by LIMIT 1
$$;

-- Locks some of the runs of one kind, and returns their ids. A shard routine.
CREATE OR REPLACE FUNCTION durable.lock_misfits(to_whom text, of_name text, in_queue text, refusers bigint[], most integer)
RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT id FROM durable.misfits m WHERE (addressee, name, queue, refused_by) = (to_whom, of_name, in_queue, refusers)
    LIMIT most FOR UPDATE SKIP LOCKED;
END $$;

-- Brings a batch of hand-offs up to date with the builds that are live, and returns how many runs it changed. To find
-- them, it reads only one run of each kind, however many are stalled.
CREATE OR REPLACE FUNCTION durable.renew_offers() RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    kind durable.misfits := ('', '', '', '', '{}');
    live text[];
    ids  text[];
    done integer := 0;
BEGIN
    LOOP
        SELECT '', * INTO kind FROM durable.next_misfit(kind.addressee, kind.name, kind.queue, kind.refused_by);
        IF NOT FOUND OR done >= 1000 THEN
            RETURN done;
        END IF;
        live := durable.addressees(kind.name, kind.queue, kind.refused_by);
        CONTINUE WHEN kind.addressee = ANY (live) OR kind.addressee = '@paused' OR (kind.addressee = '' AND cardinality(live) = 0);
        ids := ARRAY(SELECT * FROM durable.lock_misfits(kind.addressee, kind.name, kind.queue, kind.refused_by, 1000));
        PERFORM durable.offer_runs(ids);
        done := done + cardinality(ids);
    END LOOP;
END $$;
