-- The routines of format 1 that only other routines called, and that nothing calls any more with those arguments. In a new schema,
-- a function with one of these names is the application's.
DO $$
BEGIN
    IF to_regproc('durable.claim_runs') IS NOT NULL THEN
        DROP FUNCTION IF EXISTS durable.records_before, durable.fork_run, durable.refuse_if_forked, durable.retry_children, durable.take_action,
            durable.take_runs, durable.lock_misfits, durable.verdicts, durable.fronts_of_key, durable.line_up_key, durable.claim_for_key;
    END IF;
END $$;
