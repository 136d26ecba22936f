-- Starting a run's children, and what its cancellation, end or claim does to them. A run can have any number of them, so the
-- statement deals with the first hundred, and defers the rest.

-- A shard routine.
CREATE OR REPLACE FUNCTION durable.store_children(ids text[], children durable.new_child[]) RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    WITH wanted AS MATERIALIZED (
        SELECT *, gen_random_uuid() AS run_id FROM ROWS FROM (unnest(ids), unnest(children)) AS w (id)
    ), inserted AS (
        INSERT INTO durable.runs
            (id, run_id, origin, name, queue, limit_key, priority, stage, slot_of, status, due_at, created_at,
             parent_id, parent_origin, tie, trace)
        SELECT id, run_id, run_id, name, queue, limit_key, priority, CASE WHEN slot_of IS NULL THEN 'new' ELSE 'borrowing' END,
               slot_of, 'queued', created_at, created_at, parent_id, parent_origin, tie, trace
        FROM wanted
    ), tagged AS (
        INSERT INTO durable.tag_values (workflow_id, origin, key, set_at, id, value, created_at)
        SELECT id, run_id, key, '-infinity', run_id, value, created_at FROM wanted, jsonb_each_text(tags)
    )
    INSERT INTO durable.inputs (workflow_id, run_id, input) SELECT id, run_id, input::jsonb FROM wanted;
END $$;

-- Inserts a child run for each written checkpoint that starts one. The checkpoint's output is the child's id.
-- `children` has each child's options as JSON, and the queue, limit key and priority default to the parent's.
CREATE OR REPLACE FUNCTION durable.start_children(ids text[], outputs text[], children text[], payloads text[], verdicts text[])
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    child_ids text[];
    wanted    durable.new_child[];
BEGIN
    SELECT array_agg(w.output::jsonb #>> '{}'), array_agg((
        c.name, placed.queue, placed.limit_key, coalesce(c.priority, parent.priority),
        CASE WHEN c.tie <> 'detached' AND (parent.slot_of IS NOT NULL OR (SELECT keeps_slots FROM durable.queue_rules WHERE name = placed.queue))
             THEN durable.slot_to_borrow(parent.id, parent.origin, placed.queue, placed.limit_key) END,
        parent.id, parent.origin, c.tie, durable.now(), c.trace, c.tags, w.input)::durable.new_child)
    INTO child_ids, wanted
    FROM (SELECT * FROM unnest(ids, outputs, children, payloads, verdicts) AS w (parent_id, output, child, input, verdict)
          WHERE child IS NOT NULL AND verdict = 'written' OFFSET 0) AS w,
         jsonb_to_record(w.child::jsonb) AS c (name text, tie text, queue text, limit_key text, priority smallint, trace text, tags jsonb),
         LATERAL (SELECT * FROM durable.read_runs(ARRAY[w.parent_id]) LIMIT 1) AS parent,
         LATERAL (SELECT coalesce(c.queue, parent.queue) AS queue, coalesce(c.limit_key, parent.limit_key) AS limit_key) AS placed;
    IF child_ids IS NOT NULL THEN
        INSERT INTO durable.key_changes (queue, limit_key, rank)
        SELECT DISTINCT queue, limit_key, -priority FROM unnest(wanted) WHERE limit_key IS NOT NULL AND slot_of IS NULL;
        PERFORM durable.commit_as_one(), count(*) FROM durable.store_children(child_ids, wanted);
    END IF;
END $$;

-- Whether the run may have children, as far as its own rows tell. On Citus, finding the children themselves takes every shard.
CREATE OR REPLACE FUNCTION durable.has_started_children(of_id text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM FROM durable.checkpoints WHERE workflow_id = of_id AND key LIKE '%@child:%' LIMIT 1;
    RETURN FOUND;
END $$;

-- The first of a run's unfinished children after this one that are not detached. A shard routine.
CREATE OR REPLACE FUNCTION durable.children_after(of_origin uuid, after_id text, most integer) RETURNS SETOF durable.runs
LANGUAGE sql STABLE AS $$
    SELECT * FROM durable.runs
    WHERE parent_origin = of_origin AND tie <> 'detached' AND finished_at IS NULL AND id || '' > after_id
    ORDER BY id || '' LIMIT most
$$;

-- The id of one of a run's unfinished attached children, if it has any. A shard routine.
CREATE OR REPLACE FUNCTION durable.attached_child(of_origin uuid) RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT id FROM durable.runs
    WHERE parent_origin = of_origin AND tie <> 'detached' AND finished_at IS NULL AND tie || '' = 'attached' ORDER BY id || '' DESC LIMIT 1
$$;

-- Does `what` to a batch of a run's unfinished children that are not detached, and defers it for the others:
--
--   '@cancel', '@terminate'  sends that message; a shielded child gets only '@terminate'
--   'release'                makes due those that were retried with the run (retry.sql)
--   'lend'                   lets them and their descendants borrow a slot that an ancestor keeps (kept_slots.sql)
CREATE OR REPLACE FUNCTION durable.visit_children(
    of_origin uuid, what text, after_id text DEFAULT '', created_by timestamptz DEFAULT 'infinity', most integer DEFAULT 100
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    child durable.runs;
    seen  integer := 0;
BEGIN
    FOR child IN SELECT * FROM durable.children_after(of_origin, after_id, most) LOOP
        seen := seen + 1;
        CASE what
        WHEN 'release' THEN
            UPDATE durable.runs SET due_at = durable.now() WHERE id = child.id AND status = 'queued' AND due_at IS NULL;
            CONTINUE WHEN NOT FOUND;
            PERFORM durable.borrow_slot(child), durable.note_key_changes(ARRAY[child.id]);
        WHEN 'lend' THEN
            PERFORM durable.borrow_slot(child);
            PERFORM durable.defer(child.id, child.origin, 'children', what) WHERE child.started_at IS NOT NULL;
        ELSE
            CONTINUE WHEN what = '@cancel' AND (child.tie = 'shielded' OR child.created_at > created_by);
            CONTINUE WHEN what = '@cancel' AND durable.is_asked_to_stop(child.id, child.origin);
            PERFORM durable.post(child.id, child.origin, what, NULL, NULL, NULL);
        END CASE;
    END LOOP;
    -- The children on a node that is down have been left out, so all are visited again once it is back.
    IF seen = most OR NOT durable.has_all_shards() THEN
        after_id := CASE WHEN durable.has_all_shards() THEN child.id ELSE after_id END;
        -- The run may go on to start other children, which this cancellation is not for.
        created_by := least(created_by, durable.now() + (clock_timestamp() - statement_timestamp()));
        PERFORM durable.defer(coalesce(child.parent_id, ''), of_origin, 'children', what, after_id, created_by);
    END IF;
END $$;

-- Sends `what`, which is '@cancel' or '@terminate', to this run's children. Those that it had before it continued as new have been
-- cancelled already.
CREATE OR REPLACE FUNCTION durable.stop_children(of_id text, of_origin uuid, what text, created_by timestamptz DEFAULT 'infinity')
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT durable.is_distributed() OR what = '@terminate' OR durable.has_started_children(of_id) THEN
        PERFORM durable.visit_children(of_origin, what, '', created_by);
    END IF;
END $$;

-- What workers of format 1 call.
CREATE OR REPLACE FUNCTION durable.await_children(parent_id text) RETURNS boolean LANGUAGE sql RETURN true;

CREATE OR REPLACE FUNCTION durable.tell_children(origins uuid[], what text) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    PERFORM durable.visit_children(origin, what) FROM unnest(origins) AS origin;
END $$;

-- For a pass: the id of one of the run's unfinished attached children, or null if it has none. With `cancels`, it first cancels
-- them all. Returns no row if the token is stale.
CREATE OR REPLACE FUNCTION durable.end_children(held_id text, held_token bigint, cancels boolean) RETURNS SETOF text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    held uuid := durable.hold(held_id, held_token);
BEGIN
    IF held IS NULL THEN
        RETURN;
    ELSIF durable.is_distributed() AND NOT durable.has_started_children(held_id) THEN
        RETURN NEXT NULL;
    ELSE
        PERFORM durable.require_all_shards();
        PERFORM durable.visit_children(held, '@cancel') WHERE cancels;
        RETURN NEXT (SELECT * FROM durable.attached_child(held));
    END IF;
END $$;

-- Called when a run has just been claimed, to make due the children that were retried with it. They wait for this so
-- that they can borrow the parent's slot. If they were due first, the parent could keep a slot that they need while it
-- waits for them. All of it is deferred, because borrowing can fail on a lock and a claim must not.
CREATE OR REPLACE FUNCTION durable.release_children(parent durable.runs) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM durable.defer(parent.id, parent.origin, 'children', 'release');
    UPDATE durable.runs SET holds_children = false WHERE id = parent.id;
END $$;

-- Called when these runs have finished and their results are stored. It sends each result to the run's parent, sends
-- `to_children` to its children, gives up a slot that it kept, and deletes its rows in rate_turns.
CREATE OR REPLACE FUNCTION durable.tell_family(ids text[], to_children text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    run    durable.runs;
    result durable.results;
BEGIN
    FOR run IN SELECT * FROM durable.read_runs(ids) LOOP
        IF run.tie IN ('attached', 'shielded') THEN
            SELECT * INTO result FROM durable.results WHERE workflow_id = run.id AND run_id = run.run_id;
            -- A cancelled child's error gets another kind, so that the parent does not end as if it had been cancelled itself.
            IF run.status = 'cancelled' THEN
                result.error := result.error || '{"kind": "child_cancelled"}';
            END IF;
            PERFORM durable.post(run.parent_id, run.parent_origin, '@child:' || run.id, result.output, result.error, NULL);
        END IF;
        PERFORM durable.stop_children(run.id, run.origin, to_children);
        IF run.slot_of IS NOT NULL THEN
            PERFORM durable.count_slot(run, -(run.stage = 'keeping')::integer);
        END IF;
    END LOOP;
    DELETE FROM durable.rate_turns WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM durable.rate_turns WHERE workflow_id = ANY (ids) FOR UPDATE SKIP LOCKED));
END $$;
