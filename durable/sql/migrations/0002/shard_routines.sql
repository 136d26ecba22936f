-- What the shard routines need. ../../README.md says what those are.

DO $$
BEGIN
    -- A child that is to be started.
    CREATE TYPE durable.new_child AS (
        name text, queue text, limit_key text, priority smallint, slot_of uuid, parent_id text, parent_origin uuid, tie text,
        created_at timestamptz, trace text, tags jsonb, input text
    );
    -- A run at the front of one of a limit key's ready queues, and how many of that key's slots are free.
    CREATE TYPE durable.key_run AS (
        limit_key text COLLATE "C", name text COLLATE "C", priority smallint, stage text COLLATE "C", due_at timestamptz, id text COLLATE "C",
        room bigint
    );
END $$;

-- Format 1 claimed in another way on Citus, with other indexes, and kept no heads of limit keys.
DO $$
BEGIN
    IF EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass('durable.distribution') AND attname = 'never') THEN
        CREATE INDEX runs_plain ON durable.runs (coalesce(offered_as, name), queue, priority, stage, due_at)
        WHERE due_at IS NOT NULL AND (limit_key IS NULL OR stage IN ('keeping', 'borrowing'));
        DROP INDEX durable.runs_due;
        DROP INDEX durable.runs_urgent;
        DROP INDEX durable.runs_newest;
        DROP TRIGGER discard ON durable.key_changes;
        DROP FUNCTION durable.discard, durable.slots_in_use, durable.gate, durable.shut_gates, durable.is_first_of_key, durable.try_hold,
            durable.start_child, durable.room, durable.key_is_full;
        DELETE FROM durable.slot_counts;
        -- A statement that is waiting for this migration's locks goes on with the old routines, so the keys are refreshed twice.
        INSERT INTO durable.deferred (workflow_id, origin, kind, subject, due_at)
        SELECT '', gen_random_uuid(), 'heads', queue, clock_timestamp() + delay
        FROM unnest(ARRAY(SELECT DISTINCT queue FROM durable.runs WHERE limit_key IS NOT NULL AND finished_at IS NULL)) AS queue,
             unnest('{0, 10 seconds}'::interval[]) AS delay;
    END IF;
END $$;
