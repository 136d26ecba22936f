-- Citus must see a statement's arguments to know its shard, and the nodes plan it anew in any case. With one connection
-- to each node, a transaction sees there all that it has written, and a commit prepares no more than it must.
--
-- The copies of the shard routines, and the functions that call them on a node, have only that node's tables to plan for.
DO $$
DECLARE
    routine regprocedure;
BEGIN
    FOR routine IN
        SELECT p.oid FROM pg_proc p JOIN pg_language l ON l.oid = prolang
        WHERE pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'durable.runs'::regclass) AND lanname = 'plpgsql'
          AND (substring(proname FROM '^(.*)_(?:here|shard0|[0-9]+)$') = ANY (ARRAY(SELECT name FROM durable.shard_routines()))) IS NOT TRUE
    LOOP
        EXECUTE format(
            'ALTER ROUTINE %s RESET plan_cache_mode RESET enable_seqscan RESET enable_bitmapscan '
            'SET search_path = pg_catalog, pg_temp SET jit = off SET citus.max_adaptive_executor_pool_size = 1', routine);
    END LOOP;
END $$;
