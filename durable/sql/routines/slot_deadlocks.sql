-- Finding the runs that can never go on because of kept slots. That happens when each run that keeps one of a queue's
-- slots waits for a descendant which needs a slot that it cannot borrow, in that queue or in another that is as full.
--
-- The search follows what each run waits for, and the run is deadlocked if nothing that it reaches can go on. A node is one of
--
--   {"run": id}
--   {"children_of": origin, "after": id}               a run's unfinished children, after this one
--   {"queue": name, "key": key, "after": [key, slot]}  the kept slots of a queue, or of one of its limit keys, after this one
--
-- A list leads to its first item and to the rest of the list. So the search soon ends if the first few items can go on.

-- The messages that this run waits for, if it is suspended and only its children can wake it. Otherwise null.
CREATE OR REPLACE FUNCTION durable.awaited_children(run durable.runs) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[];
BEGIN
    IF run.status = 'waiting' AND run.token IS NULL AND run.due_at IS NULL THEN
        names := ARRAY(SELECT coalesce(wait->>'message', '') FROM jsonb_array_elements(run.awaits::jsonb) AS wait);
    END IF;
    IF (SELECT bool_and(starts_with(name, '@child:')) FROM unnest(names) AS name) IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    PERFORM FROM durable.wakes WHERE workflow_id = run.id LIMIT 1;
    RETURN CASE WHEN NOT FOUND THEN names END;
END $$;

-- The run that has had a slot longest, of the first slot after this one in the queue. Its fields are null if there is none.
CREATE OR REPLACE FUNCTION durable.next_keeper(in_queue text, after_key text, after_slot uuid) RETURNS durable.runs
LANGUAGE plpgsql STABLE AS $$
DECLARE
    keeper durable.runs;
BEGIN
    SELECT limit_key, slot_of INTO after_key, after_slot FROM durable.slot_keepers
    WHERE queue = in_queue AND (limit_key, slot_of) > (after_key, after_slot) ORDER BY limit_key, slot_of LIMIT 1;
    SELECT * INTO keeper FROM durable.runs
    WHERE queue = in_queue AND coalesce(limit_key, '') = after_key AND slot_of = after_slot AND finished_at IS NULL
    ORDER BY created_at LIMIT 1;
    RETURN keeper;
END $$;

-- The nodes that this one waits for. A null among them means that it can go on, or may later.
CREATE OR REPLACE FUNCTION durable.waits_for(node jsonb) RETURNS jsonb[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    run    durable.runs;
    q      durable.queue_rules;
    wanted text := coalesce(node->>'run', node->>'after', '');
    parent uuid := node->>'children_of';
    names  text[];
BEGIN
    IF parent IS NOT NULL THEN
        SELECT * INTO run FROM durable.runs
        WHERE parent_origin = parent AND tie <> 'detached' AND finished_at IS NULL AND id || '' > wanted
        ORDER BY id || '' LIMIT 1;
        node := node || jsonb_build_object('after', run.id);
    ELSIF node ? 'queue' THEN
        run := durable.next_keeper(
            node->>'queue', coalesce(node->'after'->>0, node->>'key', ''),
            coalesce(node->'after'->>1, '00000000-0000-0000-0000-000000000000')::uuid);
        run.id := CASE WHEN run.limit_key <> node->>'key' THEN NULL ELSE run.id END;
        node := node || jsonb_build_object('after', jsonb_build_array(coalesce(run.limit_key, ''), run.slot_of));
    END IF;
    IF NOT node ? 'run' THEN
        -- A list that is empty from the start holds nothing up.
        RETURN CASE WHEN run.id IS NOT NULL THEN ARRAY[jsonb_build_object('run', run.id), node]
                    WHEN wanted = '' THEN ARRAY[NULL::jsonb] ELSE '{}'::jsonb[] END;
    END IF;

    SELECT * INTO run FROM durable.runs WHERE id = wanted;
    names := durable.awaited_children(run);
    IF cardinality(names) < 4 THEN
        RETURN ARRAY(SELECT jsonb_build_object('run', substr(name, length('@child:') + 1)) FROM unnest(names) AS name);
    ELSIF names IS NOT NULL THEN
        -- A pass lists four waits at most, and those for children last. So it may be waiting for any of its other children too.
        RETURN ARRAY[jsonb_build_object('children_of', run.origin)];
    END IF;
    SELECT * INTO q FROM durable.queue_rules WHERE name = run.queue AND run.due_at <= durable.now() AND run.slot_of IS NULL;
    RETURN ARRAY[CASE
        WHEN durable.key_is_full(q, run.limit_key, '{}') THEN jsonb_build_object('queue', q.name, 'key', run.limit_key)
        WHEN durable.room(q, '{}') <= 0 THEN jsonb_build_object('queue', q.name)
    END];
END $$;

-- If this run is deadlocked, all the nodes that it waits for, the nearest first. Otherwise null.
CREATE OR REPLACE FUNCTION durable.deadlock_of(wanted text) RETURNS jsonb[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    reached jsonb;
    nodes   jsonb[] := '{}';
BEGIN
    FOR reached IN
        WITH RECURSIVE search (node) AS (
            SELECT jsonb_build_object('run', wanted)
            UNION
            SELECT unnest(durable.waits_for(node)) FROM search WHERE node IS NOT NULL
        )
        SELECT node FROM search
    LOOP
        IF reached IS NULL THEN
            RETURN NULL;
        END IF;
        nodes := array_append(nodes, reached);
    END LOOP;
    RETURN nodes;
END $$;

-- Ends the deadlock that this run is in, if it is in one: by lending a slot if any run in it can borrow one, and otherwise
-- by stalling the run. Returns whether it did either.
CREATE OR REPLACE FUNCTION durable.end_deadlock(keeper durable.runs) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    nodes   jsonb[] := durable.deadlock_of(keeper.id);
    node    jsonb;
    run     durable.runs;
    blocked durable.runs;
BEGIN
    IF nodes IS NULL THEN
        RETURN false;
    END IF;
    FOREACH node IN ARRAY nodes LOOP
        run.id := node->>'run';
        SELECT * INTO run FROM durable.runs WHERE id = run.id;
        CONTINUE WHEN run.due_at IS NULL;
        IF durable.borrow_slot(run) THEN
            RETURN true;
        ELSIF blocked.id IS NULL THEN
            blocked := run;
        END IF;
    END LOOP;
    -- A run that only waits behind the deadlock goes on by itself once that has ended. One that is part of it waits for its own slot.
    IF NOT nodes && ARRAY[jsonb_build_object('queue', keeper.queue), jsonb_build_object('queue', keeper.queue, 'key', keeper.limit_key)] THEN
        RETURN false;
    END IF;
    PERFORM durable.lock_shard(keeper.id);
    PERFORM FROM durable.runs
    WHERE id = keeper.id AND status = 'waiting' AND token IS NULL AND wakes = keeper.wakes FOR UPDATE SKIP LOCKED;
    IF NOT FOUND OR blocked.id IS NULL THEN
        RETURN false;
    END IF;
    PERFORM durable.stall_run(keeper.id, format(
        'it keeps a slot of the queue %s and waits for its descendant %s, which needs a slot of the queue %s. All of those are '
        'kept by runs that are waiting in the same way, so this is a deadlock. Raise that queue''s limit and resume, or terminate '
        'this run. To avoid it, give such children a queue without `keep_slots`',
        to_json(keeper.queue), to_json(blocked.id), to_json(blocked.queue)), false);
    RETURN true;
END $$;

-- Checks one run for each of a batch of the queues and limit keys that have kept slots. One is enough, because a deadlock
-- includes all that keep the slots of some queue or key. The batch begins after `in_queue` and `in_key`, which are set to where
-- the next one begins. After the last they are empty.
CREATE OR REPLACE FUNCTION durable.end_deadlocks(INOUT in_queue text, INOUT in_key text, OUT ended integer) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    stop_at timestamptz := clock_timestamp() + interval '10 milliseconds';
    keeper  durable.runs;
BEGIN
    ended := 0;
    WHILE durable.has_all_shards() LOOP
        SELECT queue, limit_key INTO in_queue, in_key FROM durable.slot_keepers
        WHERE (queue, limit_key) > (in_queue, in_key) ORDER BY queue, limit_key LIMIT 1;
        IF NOT FOUND THEN
            in_queue := '';
            in_key := '';
            RETURN;
        END IF;
        keeper := durable.next_keeper(in_queue, in_key, '00000000-0000-0000-0000-000000000000');
        IF durable.awaited_children(keeper) IS NOT NULL THEN
            BEGIN
                ended := ended + durable.end_deadlock(keeper)::integer;
            EXCEPTION WHEN lock_not_available OR query_canceled THEN
                -- The next batch begins after this run, which is searched again in the next round.
                RETURN;
            END;
        END IF;
        EXIT WHEN clock_timestamp() > stop_at;
    END LOOP;
END $$;
