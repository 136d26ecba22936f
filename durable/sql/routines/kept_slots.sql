-- The slots that runs keep until they finish, in a queue with keep_slots: counting them, and lending them to descendants.
--
-- A queue may have any number of kept slots, so a claim cannot count them all. Taking a slot and giving it up each add a
-- change to slot_counts, in the same commit, and merge the earlier changes that nobody has locked. So neither waits.
--
-- On Citus nothing is counted here, because a change would be seen before the run's own row. A claim counts the runs' rows instead.

-- Whether a row of slot_counts is for a slot that its keeper has given up, and that a descendant still borrows.
CREATE OR REPLACE FUNCTION durable.is_still_shared(c durable.slot_counts) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM FROM durable.slot_keepers WHERE queue = c.queue AND limit_key = c.limit_key AND slot_of = c.slot_of LIMIT 1;
    RETURN FOUND;
END $$;

-- Counts that this run has taken a slot to keep (1), has given it up (-1), or has stopped borrowing one (0).
CREATE OR REPLACE FUNCTION durable.count_slot(run durable.runs, by integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    in_scope text;
BEGIN
    IF durable.is_distributed() THEN
        RETURN;
    END IF;
    FOREACH in_scope IN ARRAY array_remove(ARRAY['', run.limit_key], NULL) LOOP
        INSERT INTO durable.slot_counts (queue, scope, change, limit_key, slot_of)
        SELECT run.queue, in_scope, by, coalesce(run.limit_key, ''), CASE WHEN by < 0 THEN run.slot_of END WHERE by <> 0;
        WITH merged AS (
            DELETE FROM durable.slot_counts WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM durable.slot_counts c
                WHERE queue = run.queue AND scope = in_scope AND (slot_of IS NULL OR NOT durable.is_still_shared(c))
                FOR UPDATE SKIP LOCKED))
            RETURNING change
        )
        INSERT INTO durable.slot_counts (queue, scope, change) SELECT run.queue, in_scope, sum(change) FROM merged HAVING sum(change) <> 0;
    END LOOP;
END $$;

-- How many slots have been counted as kept, in the whole queue or under one limit key.
CREATE OR REPLACE FUNCTION durable.kept_slots(in_queue text, only_key text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(sum(change), 0) FROM durable.slot_counts c
        WHERE queue = in_queue AND scope = coalesce(only_key, '') AND (slot_of IS NULL OR NOT durable.is_still_shared(c)));
END $$;

-- Corrects the count for the whole queue. The count and the runs are read in one snapshot, so runs may finish meanwhile.
CREATE OR REPLACE FUNCTION durable.recount_slots(in_queue text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT durable.is_distributed() THEN
        PERFORM durable.lock_queue(in_queue);
        INSERT INTO durable.slot_counts (queue, scope, change)
        SELECT in_queue, '', (SELECT count(DISTINCT slot_of) FROM durable.slot_keepers WHERE queue = in_queue) - coalesce(sum(change), 0)
        FROM durable.slot_counts c WHERE queue = in_queue AND scope = '' AND (slot_of IS NULL OR NOT durable.is_still_shared(c));
    END IF;
END $$;

-- The slot that a child of this run can borrow: the one that its nearest ancestor has in the child's queue, under the
-- child's limit key. Without that, the child could wait for the slot while the ancestor waits for the child.
CREATE OR REPLACE FUNCTION durable.slot_to_borrow(of_id text, of_origin uuid, in_queue text, in_key text) RETURNS uuid
LANGUAGE plpgsql AS $$
DECLARE
    run durable.runs;
BEGIN
    run.parent_id := of_id;
    run.parent_origin := of_origin;
    LOOP
        SELECT * INTO run FROM durable.runs WHERE id = run.parent_id AND origin = run.parent_origin AND finished_at IS NULL;
        EXIT WHEN run.slot_of IS NOT NULL AND run.queue = in_queue AND run.limit_key IS NOT DISTINCT FROM in_key;
        IF NOT FOUND OR run.tie IS NULL OR run.tie = 'detached' THEN
            RETURN NULL;
        END IF;
    END LOOP;
    PERFORM durable.lock_shard(run.id);
    -- The lock keeps the lender from giving up its slot before the child is seen to share it. If the lender is being claimed
    -- or released just now, this fails, and the caller tries again.
    PERFORM FROM durable.runs WHERE id = run.id AND slot_of::text = run.slot_of::text AND finished_at IS NULL FOR KEY SHARE NOWAIT;
    RETURN CASE WHEN FOUND THEN run.slot_of END;
END $$;

-- Lets a child that has no slot of its own borrow one, if an ancestor has one to lend. Returns whether it now does.
CREATE OR REPLACE FUNCTION durable.borrow_slot(child durable.runs) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    slot uuid;
BEGIN
    IF child.slot_of IS NULL AND child.tie <> 'detached' THEN
        slot := durable.slot_to_borrow(child.parent_id, child.parent_origin, child.queue, child.limit_key);
    END IF;
    IF slot IS NULL THEN
        RETURN false;
    END IF;
    UPDATE durable.runs SET stage = 'borrowing', slot_of = slot WHERE id = child.id AND slot_of IS NULL AND finished_at IS NULL;
    PERFORM durable.note_key_changes(ARRAY[child.id]);
    RETURN true;
END $$;

-- Whether a run with this limit key keeps the slot that a claim under these limits gives it.
CREATE OR REPLACE FUNCTION durable.keeps_slot(q durable.queue_rules, limit_key text) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN (q.keeps_slots AND durable.is_gated(q, 'begun', limit_key)) IS TRUE;

-- Called when a claim has made this run keep a slot, or stop keeping one. A run that has had passes without a kept slot may
-- have descendants, which must now borrow it.
CREATE OR REPLACE FUNCTION durable.change_keeping(run durable.runs, has_had_passes boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    run.slot_of := run.origin;
    PERFORM durable.count_slot(run, CASE WHEN run.stage = 'keeping' THEN 1 ELSE -1 END);
    IF run.stage = 'keeping' AND has_had_passes THEN
        PERFORM durable.defer(run.id, run.origin, 'children', 'lend');
    END IF;
END $$;
