-- The values that runs' tags have been given. Of the rows with one key, the last by `set_at` and `id` counts, and workers delete
-- the others. See routines/tags.sql. indexes.sql says why the statements are in a block.
DO $$
BEGIN
    CREATE TABLE durable.tag_values (
        workflow_id text COLLATE "C" NOT NULL,
        origin      uuid NOT NULL,
        key         text COLLATE "C" NOT NULL,
        set_at      timestamptz NOT NULL, -- '-infinity' for a tag that the run was started with
        id          uuid NOT NULL,        -- keeps two transactions that set one tag from waiting for each other
        value       text COLLATE "C",     -- null if the tag was removed
        created_at  timestamptz NOT NULL, -- the run's, by which a listing is ordered
        -- If the workflow set it: in which history, and at which number in that history's order.
        run_id      uuid,
        number      bigint,
        PRIMARY KEY (workflow_id, origin, key, set_at, id)
    ) WITH (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);
    -- The predicate keeps the planner from taking this index for the tags of one run.
    CREATE INDEX tag_values_listed ON durable.tag_values (key, value, created_at, workflow_id) WHERE value IS NOT NULL;

    -- The view workflows reads a run's tags, so on Citus they must be on the run's shard.
    IF EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass('durable.distribution') AND attname = 'never') THEN
        PERFORM create_distributed_table('durable.tag_values', 'workflow_id', colocate_with => 'durable.runs');
    END IF;
END $$;
