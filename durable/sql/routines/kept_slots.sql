-- The slots that runs keep until they finish, in a queue with keep_slots: counting them, and lending them to descendants.
--
-- A queue may have any number of kept slots, so a claim cannot count them all. Taking a slot and giving it up each add a
-- change to slot_counts, in the same commit, and merge the earlier changes that nobody has locked. So neither waits.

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

-- How many slots are kept, in the whole queue or under one limit key. A few are counted from the runs' own rows, one run
-- for each slot, so that a row which is deleted by hand cannot leak the slots of a small queue.
CREATE OR REPLACE FUNCTION durable.kept_slots(in_queue text, only_key text) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    counted bigint := (
        SELECT sum(change) FROM durable.slot_counts c
        WHERE queue = in_queue AND scope = coalesce(only_key, '') AND (slot_of IS NULL OR NOT durable.is_still_shared(c)));
BEGIN
    IF counted > 32 THEN
        RETURN counted;
    END IF;
    RETURN (
        WITH RECURSIVE slot (limit_key, slot_of) AS (
            SELECT coalesce(only_key, '') COLLATE "C", '00000000-0000-0000-0000-000000000000'::uuid
            UNION ALL
            SELECT following.* FROM slot s, LATERAL (
                SELECT limit_key, slot_of FROM durable.slot_keepers
                WHERE queue = in_queue AND (limit_key, slot_of) > (s.limit_key, s.slot_of)
                ORDER BY limit_key, slot_of LIMIT 1
            ) AS following
            WHERE following.limit_key = coalesce(only_key, following.limit_key)
        )
        SELECT count(*) - 1 FROM slot);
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

-- The stage that a claim under these limits gives a run.
CREATE OR REPLACE FUNCTION durable.stage_when_claimed(q durable.queue_rules, stage text, limit_key text) RETURNS text
LANGUAGE sql IMMUTABLE RETURN CASE
    WHEN stage = 'borrowing' THEN stage
    WHEN q.keeps_slots AND durable.is_gated(q, 'begun', limit_key) THEN 'keeping'
    ELSE 'begun'
END;

-- Called before a claim makes this run keep a slot, or stop keeping one. A run that has had passes without a kept slot may
-- have descendants, which must now borrow it.
CREATE OR REPLACE FUNCTION durable.change_keeping(run durable.runs) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT durable.is_distributed() THEN
        PERFORM durable.count_slot(run, CASE WHEN run.stage = 'keeping' THEN -1 ELSE 1 END);
    END IF;
    IF run.stage <> 'keeping' AND run.started_at IS NOT NULL THEN
        PERFORM durable.defer(run.id, run.origin, 'children', 'lend');
    END IF;
END $$;
