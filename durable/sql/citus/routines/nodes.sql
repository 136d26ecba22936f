-- The functions that the nodes have too. All the others are for the coordinator alone.
--
-- They are the copies of the shard routines, what those and the statements on one shard call, and the public functions, so that a node
-- can say why it refuses them.
DO $$
DECLARE
    name text;
BEGIN
    -- The tests load these files on plain Postgres too.
    IF EXISTS (SELECT FROM pg_extension WHERE extname = 'citus') THEN
        SET LOCAL citus.enable_ddl_propagation = on;
        FOREACH name IN ARRAY '{now, micros, time_of, worker_serves, addressee, blame, is_distributed, new_token, shard_of, try_lock_shards, require_here,
                                enter_shards, await_commits, for_shard, query_node, require_coordinator, send, enqueue_workflow,
                                signal_workflow, cancel_workflow, terminate_workflow}'::text[]
        LOOP
            PERFORM create_distributed_function(('durable.' || name)::regproc::oid::regprocedure);
        END LOOP;
        SET LOCAL citus.enable_ddl_propagation = off;
    END IF;
    PERFORM durable.copy_routines(durable.all_shards());
END $$;
