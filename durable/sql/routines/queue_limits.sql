-- Enforcing a queue's limits. The slots in use are counted from the runs' own rows, so a crash cannot leak one.
-- kept_slots.sql has the slots that runs keep while they wait.
--
-- A transaction that takes a slot first locks the queue's row in queue_rules. Giving up a slot needs no such lock.

CREATE OR REPLACE FUNCTION durable.lock_queue(wanted text) RETURNS durable.queue_rules LANGUAGE plpgsql AS $$
DECLARE
    q durable.queue_rules;
BEGIN
    SELECT * INTO q FROM durable.queue_rules WHERE name = wanted FOR UPDATE;
    RETURN q;
END $$;

-- Locks the queue and returns its limits, or a row of nulls if someone else has the lock.
CREATE OR REPLACE FUNCTION durable.try_lock_queue(wanted text) RETURNS durable.queue_rules LANGUAGE plpgsql AS $$
DECLARE
    q durable.queue_rules;
BEGIN
    SELECT * INTO q FROM durable.queue_rules WHERE name = wanted FOR UPDATE SKIP LOCKED;
    RETURN q;
END $$;

-- Whether a run that waits in its worker's memory must yield its queue's slot, and ask for it again afterwards.
CREATE OR REPLACE FUNCTION durable.is_gated(q durable.queue_rules, stage text, limit_key text) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN q.paused IS TRUE
    OR (stage = 'begun' AND (q.concurrency IS NOT NULL OR (q.key_concurrency IS NOT NULL AND limit_key IS NOT NULL)));

-- The workers that hold runs, whether or not they still have a lease. It is STABLE, so it uses its caller's snapshot.
-- A shard routine.
CREATE OR REPLACE FUNCTION durable.holders() RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE holder (id) AS (
            SELECT min(worker) FROM durable.runs
            UNION ALL
            SELECT (SELECT min(worker) FROM durable.runs WHERE worker > h.id) FROM holder h WHERE h.id IS NOT NULL
        )
        SELECT id FROM holder WHERE id IS NOT NULL);
END $$;

-- The `holders` to pass to the functions below, for a caller who is about to claim as `claimant`. On Citus it is null, and each
-- shard finds its own.
CREATE OR REPLACE FUNCTION durable.holders_with(claimant bigint) RETURNS bigint[] LANGUAGE sql STABLE
RETURN CASE WHEN NOT durable.is_distributed() THEN durable.holders() || claimant END;

-- The slots in use under each of these limit keys or, for a null among them, in the whole queue. Each has a row that counts those of running
-- runs and, if its element of `with_kept` is set, a row for each that is kept. A shard routine.
CREATE OR REPLACE FUNCTION durable.slots_taken(in_queue text, keys text[], with_kept boolean[], holders bigint[])
RETURNS TABLE (place bigint, running bigint, kept uuid) LANGUAGE plpgsql STABLE AS $$
BEGIN
    holders := coalesce(holders, durable.holders());
    RETURN QUERY
    SELECT w.number, taken.* FROM unnest(keys, with_kept) WITH ORDINALITY AS w (key, is_wanted, number), LATERAL (
        SELECT CASE WHEN w.key IS NULL
            THEN (SELECT count(*) FROM durable.runs WHERE worker = ANY (holders) AND queue = in_queue AND stage = 'begun' AND status = 'running')
            ELSE (SELECT count(*) FROM durable.runs
                  WHERE worker = ANY (holders) AND queue = in_queue AND limit_key = w.key AND stage = 'begun' AND status = 'running')
        END, NULL::uuid
        UNION ALL (
            WITH RECURSIVE slot (limit_key, slot_of) AS (
                SELECT coalesce(w.key, '') COLLATE "C", '00000000-0000-0000-0000-000000000000'::uuid WHERE w.is_wanted
                UNION ALL
                SELECT following.* FROM slot s, LATERAL (
                    SELECT limit_key, slot_of FROM durable.slot_keepers k
                    WHERE queue = in_queue AND (limit_key, slot_of) > (s.limit_key, s.slot_of)
                    ORDER BY limit_key, slot_of LIMIT 1
                ) AS following
                WHERE following.limit_key = coalesce(w.key, following.limit_key)
            )
            SELECT 0::bigint, slot_of FROM slot OFFSET 1)
    ) AS taken;
END $$;

-- How many of their `most` slots are free, for each of those keys in order. None is while a node is down, whose runs may have them.
--
-- A few kept slots are counted from the runs' own rows, so that a row which is deleted by hand cannot leak the slots of a small queue.
CREATE OR REPLACE FUNCTION durable.free_slots(most integer, in_queue text, keys text[], holders bigint[]) RETURNS bigint[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    key     text;
    counted bigint[];
    are_few boolean[];
BEGIN
    IF NOT durable.has_all_shards() THEN
        RETURN array_fill(0, ARRAY[cardinality(keys)]);
    END IF;
    FOREACH key IN ARRAY keys LOOP
        counted := counted || durable.kept_slots(in_queue, key);
        are_few := are_few || (counted[cardinality(counted)] <= 32);
    END LOOP;
    RETURN ARRAY(
        SELECT most - sum(running) - CASE WHEN are_few[place] THEN count(DISTINCT kept) ELSE counted[place] END
        FROM durable.slots_taken(in_queue, keys, are_few, holders) GROUP BY place ORDER BY place);
END $$;

-- How many of the queue's slots are free. Null if it has no limit.
CREATE OR REPLACE FUNCTION durable.room(q durable.queue_rules, holders bigint[]) RETURNS bigint LANGUAGE sql STABLE
RETURN CASE WHEN q.concurrency IS NOT NULL THEN (durable.free_slots(q.concurrency, q.name, ARRAY[NULL::text], holders))[1] END;

-- Whether all the slots of this limit key are taken.
CREATE OR REPLACE FUNCTION durable.key_is_full(q durable.queue_rules, in_key text, holders bigint[]) RETURNS boolean LANGUAGE sql STABLE
RETURN CASE WHEN q.key_concurrency IS NULL OR in_key IS NULL THEN false
            ELSE (durable.free_slots(q.key_concurrency, q.name, ARRAY[in_key], holders))[1] <= 0 END;

-- Deletes a limit key's changes and its rows in key_fronts, and returns whether it had changes. The caller holds the queue's lock. It then
-- gives store_key_heads the key's runs from read_keys, which it must call anew if there were changes.
CREATE OR REPLACE FUNCTION durable.forget_key_heads(q durable.queue_rules, in_key text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT durable.has_all_shards() THEN
        PERFORM durable.note_keys_later(q.name);
    END IF;
    DELETE FROM durable.key_fronts WHERE queue = q.name AND limit_key = in_key;
    DELETE FROM durable.key_changes WHERE queue = q.name AND limit_key = in_key;
    RETURN FOUND;
END $$;

-- The first runs of those of these limit keys that have a free slot.
CREATE OR REPLACE FUNCTION durable.read_keys(q durable.queue_rules, keys text[], holders bigint[]) RETURNS durable.key_run[] LANGUAGE plpgsql AS $$
DECLARE
    rooms     bigint[];
    with_room text[] := keys;
BEGIN
    IF q.key_concurrency IS NOT NULL THEN
        rooms := durable.free_slots(q.key_concurrency, q.name, keys, holders);
        SELECT array_agg(key) INTO with_room FROM unnest(keys, rooms) AS w (key, room) WHERE room > 0;
    END IF;
    RETURN ARRAY(
        SELECT ROW(r.*, rooms[array_position(keys COLLATE "C", limit_key)])::durable.key_run FROM durable.first_of_keys(q.name, with_room) r
        WHERE with_room IS NOT NULL);
END $$;

-- Inserts the heads among these runs into key_fronts. None is due before `earliest`.
CREATE OR REPLACE FUNCTION durable.store_key_heads(q durable.queue_rules, runs durable.key_run[], earliest timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO durable.key_fronts (name, queue, priority, stage, due_at, limit_key)
    SELECT name, q.name, priority, stage,
           greatest(due_at, earliest, CASE WHEN stage = 'new' THEN durable.next_token('@' || q.name, '=' || limit_key, q.key_rate) END), limit_key
    FROM durable.heads_among(runs, q.keeps_slots);
END $$;

-- Refreshes the heads of the limit keys in key_changes: a batch for each queue, the most urgent first. It skips a queue
-- that is locked. Returns how many keys it refreshed.
CREATE OR REPLACE FUNCTION durable.line_up_keys() RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    changed text := '';
    q       durable.queue_rules;
    change  durable.key_changes;
    keys    text[];
    done    integer := 0;
BEGIN
    LOOP
        changed := (SELECT min(queue) FROM durable.key_changes WHERE queue > changed);
        IF changed IS NULL THEN
            RETURN done;
        END IF;
        IF NOT EXISTS (SELECT 1 FROM durable.queue_rules WHERE name = changed) THEN
            INSERT INTO durable.queue_rules (name) VALUES (changed) ON CONFLICT DO NOTHING;
        END IF;
        q := durable.try_lock_queue(changed);
        CONTINUE WHEN q.name IS NULL;
        keys := '{}';
        change.rank := -32768;
        change.id := 0;
        FOR i IN 1..128 LOOP
            SELECT * INTO change FROM durable.key_changes
            WHERE queue = changed AND rank > -32768 AND (rank, id) > (change.rank, change.id) ORDER BY rank, id LIMIT 1;
            EXIT WHEN NOT FOUND;
            PERFORM durable.forget_key_heads(q, change.limit_key);
            keys := array_remove(keys, change.limit_key) || change.limit_key;
        END LOOP;
        CONTINUE WHEN cardinality(keys) = 0;
        done := done + cardinality(keys);
        PERFORM durable.store_key_heads(q, durable.read_keys(q, keys, durable.holders_with(NULL)), NULL);
    END LOOP;
END $$;

-- Whether the queue lets a run that has waited in its worker's memory go on now.
CREATE OR REPLACE FUNCTION durable.has_slot_for(q durable.queue_rules, run durable.runs) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    holders bigint[] := durable.holders_with(NULL);
BEGIN
    RETURN (q.paused OR run.stage = 'begun' AND (durable.room(q, holders) <= 0 OR durable.key_is_full(q, run.limit_key, holders)))
        IS NOT TRUE;
END $$;

-- Sets the status of a run that stays in its worker's memory to 'waiting' or 'running', which also yields its slot or
-- takes it again. Returns false if the run cannot have a slot now, and null if the fence is stale. `change` counts the
-- pass's calls, so that a call which was delayed on its way cannot undo a later one.
CREATE OR REPLACE FUNCTION durable.show_status(held_id text, held_token bigint, is_waiting boolean, change integer, waits text)
RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    run durable.runs;
    q   durable.queue_rules;
BEGIN
    SELECT * INTO run FROM durable.runs WHERE id = held_id AND token = held_token;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    SELECT * INTO q FROM durable.queue_rules WHERE name = run.queue;
    IF NOT is_waiting AND run.status = 'waiting' AND durable.is_gated(q, run.stage, run.limit_key) THEN
        -- Check without the lock first, because a claim passes over a queue that is locked.
        IF NOT durable.has_slot_for(q, run) THEN
            RETURN false;
        END IF;
        q := durable.lock_queue(run.queue);
        IF NOT durable.has_slot_for(q, run) THEN
            RETURN false;
        END IF;
    END IF;
    UPDATE durable.runs SET status = CASE WHEN is_waiting THEN 'waiting' ELSE 'running' END, shown = change,
        awaits = CASE WHEN is_waiting THEN waits ELSE awaits END
    WHERE id = held_id AND token = held_token AND shown < change;
    IF is_waiting AND run.limit_key IS NOT NULL THEN
        PERFORM durable.note_key_changes(ARRAY[held_id]);
    END IF;
    RETURN true;
END $$;

-- Sets a queue's limits. If those that apply to each key change, the heads of all its keys are to be refreshed.
CREATE OR REPLACE FUNCTION durable.declare_queue(
    queue_name text, new_concurrency integer, new_key_concurrency integer,
    new_rate durable.rate, new_key_rate durable.rate, new_keeps_slots boolean
) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    old durable.queue_rules;
BEGIN
    INSERT INTO durable.queue_rules (name) VALUES (queue_name) ON CONFLICT DO NOTHING;
    old := durable.lock_queue(queue_name);
    UPDATE durable.queue_rules
    SET concurrency = new_concurrency, key_concurrency = new_key_concurrency, rate = new_rate, key_rate = new_key_rate,
        keeps_slots = new_keeps_slots
    WHERE name = queue_name;
    IF (old.key_concurrency, old.keeps_slots, (old.key_rate).most, (old.key_rate).period)
        IS DISTINCT FROM (new_key_concurrency, new_keeps_slots, new_key_rate.most, new_key_rate.period)
    THEN
        PERFORM durable.note_all_keys(queue_name);
    END IF;
END $$;
