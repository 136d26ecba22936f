-- Spreads every table of runs over Citus's nodes, by workflow id. The other tables stay on the coordinator.
-- ../README.md explains how the routines run there.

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

-- It marks the schema as distributed, and is always empty.
CREATE TABLE durable.distribution (never boolean CHECK (false));
ALTER TABLE durable.distribution REPLICA IDENTITY FULL;
GRANT SELECT, INSERT, UPDATE, DELETE ON durable.distribution TO PUBLIC;
DO $$ BEGIN PERFORM citus_add_local_table_to_metadata('durable.distribution'); END $$;
