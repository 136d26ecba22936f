-- The routines of format 1 that only other routines called, and that nothing calls any more.
DO $$
BEGIN
    DROP FUNCTION IF EXISTS durable.records_before, durable.fork_run, durable.refuse_if_forked, durable.retry_children, durable.take_action;
END $$;
