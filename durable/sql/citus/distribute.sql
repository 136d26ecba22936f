-- Spreads every table of runs over Citus's nodes, by workflow id. The other tables stay on the coordinator.
--
-- Citus can lock or change rows only one workflow id at a time, runs no recursive query, and would send a call of one of
-- our functions to a node if the statement names a distributed table. The files in routines/ replace the functions
-- for which that matters, so the engine's own statements are the same here as on one Postgres. Whoever changes such a
-- function must change its replacement too.

DO $$
DECLARE
    sharded constant text[] := '{inputs, results, checkpoints, failed_attempts, messages, wakes, updates, interventions, tag_values}';
    name    text;
BEGIN
    PERFORM create_distributed_table('durable.runs', 'id');
    FOREACH name IN ARRAY sharded LOOP
        PERFORM create_distributed_table('durable.' || name, 'workflow_id', colocate_with => 'durable.runs');
    END LOOP;
    FOREACH name IN ARRAY sharded || '{runs}' LOOP
        PERFORM truncate_local_data_after_distributing_table('durable.' || name);
    END LOOP;
END $$;

-- In a block, since Citus would send each statement on with all the text that it came in.
DO $$
BEGIN
    -- A claim takes whichever of these two suits the backlog.
    CREATE INDEX runs_due ON durable.runs (due_at) WHERE due_at IS NOT NULL;
    CREATE INDEX runs_urgent ON durable.runs (priority DESC, due_at) WHERE due_at IS NOT NULL;
    CREATE INDEX runs_newest ON durable.runs (created_at, id);
    DROP INDEX durable.runs_plain;
END $$;

-- It marks the schema as distributed, and is always empty.
CREATE TABLE durable.distribution (never boolean CHECK (false));
ALTER TABLE durable.distribution REPLICA IDENTITY FULL;
GRANT SELECT, INSERT, UPDATE, DELETE ON durable.distribution TO PUBLIC;
DO $$ BEGIN PERFORM citus_add_local_table_to_metadata('durable.distribution'); END $$;
