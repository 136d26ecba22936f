-- Finding the runs to claim next, at a cost that does not grow with any backlog.
--
-- Runs with the same workflow, queue, priority and stage form a ready queue, in order of due time. A claim looks only
-- at the head of each ready queue, by skipping through an index.
--
-- Each limit key has ready queues of its own, and there may be any number of keys. So claims look at the table
-- key_fronts, which has the heads of only those keys that have a free slot. Only the holder of the queue's lock writes
-- to that table. Any other transaction that changes something about a key inserts a row into key_changes, and so waits
-- for nobody. The lock's holder deletes those rows before it reads the key's runs, so it misses no change. It may use what it
-- has read earlier under the same lock only if there were none to delete.

-- Records that the heads of these runs' limit keys must be refreshed. Call it whenever a run has joined or left a ready
-- queue, or has given up a slot.
CREATE OR REPLACE FUNCTION durable.note_key_changes(ids text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO durable.key_changes (queue, limit_key, rank)
    SELECT queue, limit_key, -max(priority) FROM durable.read_runs(ids) WHERE limit_key IS NOT NULL
    GROUP BY queue, limit_key ORDER BY min(due_at);
END $$;

-- The limit keys that have runs in a queue's ready queues, and those runs' priorities. A shard routine.
CREATE OR REPLACE FUNCTION durable.keys_of_queue(of_queue text) RETURNS TABLE (limit_key text, priority smallint) LANGUAGE sql STABLE AS $$
    SELECT DISTINCT limit_key, priority FROM durable.keyed_runs r WHERE queue = of_queue
$$;

-- Does note_key_changes for all of those.
CREATE OR REPLACE FUNCTION durable.note_all_keys(of_queue text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO durable.key_changes (queue, limit_key, rank) SELECT of_queue, limit_key, -priority FROM durable.keys_of_queue(of_queue);
    PERFORM durable.note_keys_later(of_queue) WHERE NOT durable.has_all_shards();
END $$;

-- Called with the queue's lock when its keys have been read while a node is down. It has them all read again once that is back.
CREATE OR REPLACE FUNCTION durable.note_keys_later(of_queue text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM durable.defer('', gen_random_uuid(), 'heads', of_queue)
    WHERE NOT EXISTS (SELECT FROM durable.deferred WHERE workflow_id = '' AND kind = 'heads' AND subject = of_queue);
END $$;

-- The heads of these workflows' ready queues in plain_runs, due or not. A null `only_queue` means all queues. A shard routine.
CREATE OR REPLACE FUNCTION durable.plain_heads(names text[], only_queue text)
RETURNS TABLE (name text, queue text, priority smallint, stage text, due_at timestamptz) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE front (name, queue, priority, stage, due_at) AS (
        SELECT unnest(names) COLLATE "C", coalesce(only_queue, '') COLLATE "C", (-32768)::smallint, '' COLLATE "C", NULL::timestamptz
        UNION ALL
        SELECT following.* FROM front f, LATERAL (
            SELECT name, queue, priority, stage, due_at FROM durable.plain_runs r
            WHERE name = f.name AND (queue, priority, stage) > (f.queue, f.priority, f.stage)
            ORDER BY queue, priority, stage, due_at LIMIT 1
        ) AS following
        WHERE following.queue = coalesce(only_queue, following.queue)
    )
    SELECT * FROM front WHERE due_at IS NOT NULL
$$;

-- The heads of all these workflows' ready queues, in the order in which to serve them.
--
-- `known` is what remember_heads returned earlier. If it is given, only the ready queues in it are looked for in
-- plain_runs, each from its remembered due time on. On Citus it is heads that have just been read from the nodes, and stand as they are.
CREATE OR REPLACE FUNCTION durable.queue_heads(names text[], only_queue text, known durable.key_fronts[])
RETURNS durable.key_fronts[] LANGUAGE plpgsql AS $$
DECLARE
    heads durable.key_fronts[];
BEGIN
    IF known IS NULL THEN
        heads := ARRAY(SELECT (name, queue, priority, stage, due_at, NULL)::durable.key_fronts FROM durable.plain_heads(names, only_queue));
    ELSIF durable.is_distributed() THEN
        heads := ARRAY(SELECT l FROM unnest(known) l WHERE l.name = ANY (names) AND l.limit_key IS NULL);
    ELSE
        heads := ARRAY(
            SELECT (l.name, l.queue, l.priority, l.stage, front.due_at, NULL)::durable.key_fronts
            FROM unnest(known) l, LATERAL (
                SELECT due_at FROM durable.plain_runs
                WHERE (name, queue, priority, stage) = (l.name, l.queue, l.priority, l.stage) AND due_at >= l.due_at
                ORDER BY due_at LIMIT 1
            ) AS front
            WHERE l.queue = coalesce(only_queue, l.queue) AND l.name = ANY (names));
    END IF;
    IF EXISTS (SELECT 1 FROM durable.key_fronts) THEN
        heads := heads || ARRAY(
            WITH RECURSIVE front (name, queue, priority, stage, due_at, limit_key) AS (
                SELECT unnest(names) COLLATE "C", coalesce(only_queue, '') COLLATE "C", (-32768)::smallint, '' COLLATE "C",
                       NULL::timestamptz, NULL COLLATE "C"
                UNION ALL
                SELECT following.* FROM front f, LATERAL (
                    SELECT * FROM durable.key_fronts
                    WHERE name = f.name AND (queue, priority, stage) > (f.queue, f.priority, f.stage)
                    ORDER BY queue, priority, stage, due_at LIMIT 1
                ) AS following
                WHERE following.queue = coalesce(only_queue, following.queue)
            )
            SELECT ROW(front.*)::durable.key_fronts FROM front WHERE due_at IS NOT NULL);
    END IF;
    IF cardinality(heads) > 1 THEN
        heads := ARRAY(SELECT f FROM unnest(heads) f ORDER BY priority DESC, due_at);
    END IF;
    RETURN heads;
END $$;

-- The first two runs of each of these limit keys' ready queues, due or not. A shard routine.
CREATE OR REPLACE FUNCTION durable.first_of_keys(in_queue text, keys text[])
RETURNS TABLE (limit_key text, name text, priority smallint, stage text, due_at timestamptz, id text) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE front (limit_key, name, priority, stage, due_at, id) AS (
        SELECT unnest(keys) COLLATE "C", '' COLLATE "C", 0::smallint, '' COLLATE "C", NULL::timestamptz, NULL COLLATE "C"
        UNION
        SELECT f.limit_key, following.* FROM front f, LATERAL (
            SELECT name, priority, stage, due_at, id FROM durable.keyed_runs r
            WHERE queue = in_queue AND limit_key = f.limit_key AND (name, priority, stage) > (f.name, f.priority, f.stage)
            ORDER BY name, priority, stage, due_at LIMIT 2
        ) AS following
    )
    SELECT * FROM front WHERE id IS NOT NULL
$$;

-- The heads among these runs of limit keys. With `in_order`, one workflow's runs may not overtake another's, so only a key's earliest
-- head of each priority and stage counts.
CREATE OR REPLACE FUNCTION durable.heads_among(runs durable.key_run[], in_order boolean) RETURNS SETOF durable.key_run LANGUAGE sql IMMUTABLE AS $$
    SELECT DISTINCT ON (limit_key, priority, stage, CASE WHEN NOT in_order THEN name END) limit_key, name, priority, stage, due_at, id, room
    FROM unnest(runs) WITH ORDINALITY ORDER BY limit_key, priority, stage, CASE WHEN NOT in_order THEN name END, due_at, ordinality
$$;

-- A run that leaves a ready queue leaves a dead index entry before the head. The entry stays until a vacuum, and for as
-- long as an old snapshot needs it. A worker whose search had to pass many such entries remembers where each head was,
-- and looks only from there on. It still makes a full search now and then. The two functions below serve this.

-- A counter that rises with the work that this backend has done in the index runs_plain.
CREATE OR REPLACE FUNCTION durable.scan_cost() RETURNS bigint LANGUAGE sql AS $$
    -- The body is a string, so the index is looked up by name when it runs. REINDEX CONCURRENTLY keeps only the name.
    SELECT pg_stat_get_xact_blocks_fetched('durable.runs_plain'::regclass)
         + pg_stat_get_xact_tuples_returned('durable.runs_plain'::regclass) / 10
$$;

-- The `memory` for a worker's next claim: where to start looking in each ready queue of plain_runs. Due times are not
-- in commit order, so each start is at least 50 ms in the past, to find the runs that commit late.
--
-- Every ready queue that has a head is remembered, whatever their number, and so are some of the `known` ones that are empty now.
CREATE OR REPLACE FUNCTION durable.remember_heads(fronts durable.key_fronts[], known durable.key_fronts[], queues text[]) RETURNS text
-- In other styles a time has its zone's abbreviation, which may be read back as another zone's.
LANGUAGE plpgsql SET DateStyle = ISO AS $$
BEGIN
    RETURN ARRAY(
        SELECT (name, queue, priority, stage, least(min(due_at), durable.now() - interval '50 ms'), NULL)::durable.key_fronts
        FROM (SELECT name, queue, priority, stage, due_at FROM unnest(fronts) WHERE limit_key IS NULL
              UNION ALL
              SELECT name, queue, priority, stage, NULL FROM unnest(known)) AS line
        WHERE queues IS NULL OR queue = ANY (queues)
        GROUP BY name, queue, priority, stage ORDER BY min(due_at), priority DESC LIMIT cardinality(fronts) + 1000);
END $$;
