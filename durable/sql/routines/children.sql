-- What a run's cancellation, end or claim does to its children. A run can have any number of them, so the statement
-- deals with the first hundred, and defers the rest.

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
    FOR child IN
        SELECT * FROM durable.runs
        WHERE parent_origin = of_origin AND tie <> 'detached' AND finished_at IS NULL AND id || '' > after_id
        ORDER BY id || '' LIMIT most
    LOOP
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
    IF seen = most THEN
        -- The run may go on to start other children, which this cancellation is not for.
        created_by := least(created_by, durable.now() + (clock_timestamp() - statement_timestamp()));
        PERFORM durable.defer(child.parent_id, of_origin, 'children', what, child.id, created_by);
    END IF;
END $$;

-- Sends `what`, which is '@cancel' or '@terminate', to the children of these runs.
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
    held  uuid := durable.hold(held_id, held_token);
    child text;
BEGIN
    IF held IS NOT NULL AND durable.await_children(held_id) THEN
        PERFORM durable.visit_children(held, '@cancel') WHERE cancels;
        SELECT id INTO child FROM durable.runs
        WHERE parent_origin = held AND tie <> 'detached' AND finished_at IS NULL AND tie || '' = 'attached' ORDER BY id || '' DESC LIMIT 1;
        RETURN NEXT child;
    END IF;
END $$;

-- Called when a run has just been claimed, to make due the children that were retried with it. They wait for this so
-- that they can borrow the parent's slot. If they were due first, the parent could keep a slot that they need while it
-- waits for them. All of it is deferred, because borrowing can fail on a lock and a claim must not.
CREATE OR REPLACE FUNCTION durable.release_children(parent durable.runs) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM durable.await_children(parent.id), durable.defer(parent.id, parent.origin, 'children', 'release');
    UPDATE durable.runs SET holds_children = false WHERE id = parent.id;
END $$;

-- Called when these runs have finished and their results are stored. It sends each result to the run's parent, sends
-- `to_children` to its children, gives up a slot that it kept, and deletes its rows in rate_turns.
CREATE OR REPLACE FUNCTION durable.tell_family(ids text[], to_children text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM durable.post(
        r.parent_id, r.parent_origin, '@child:' || r.id, o.output,
        -- A cancelled child's error gets another kind, so that the parent does not end as if it had been cancelled
        -- itself.
        CASE WHEN r.status = 'cancelled' THEN o.error || '{"kind": "child_cancelled"}' ELSE o.error END, NULL)
    FROM durable.runs r, LATERAL (
        SELECT output, error FROM durable.results WHERE workflow_id = r.id AND run_id = r.run_id LIMIT 1
    ) o
    WHERE r.id = ANY (ids) AND r.tie IN ('attached', 'shielded');
    PERFORM durable.tell_children(ARRAY(SELECT origin FROM durable.runs WHERE id = ANY (ids)), to_children);
    PERFORM durable.count_slot(r, -(stage = 'keeping')::integer) FROM durable.runs r WHERE id = ANY (ids) AND slot_of::text IS NOT NULL;
    DELETE FROM durable.rate_turns WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM durable.rate_turns WHERE workflow_id = ANY (ids) FOR UPDATE SKIP LOCKED));
END $$;
