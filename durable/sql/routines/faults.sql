-- Showing that a statement for a run keeps failing, and stalling the run when the engine gives up. The counting is in
-- src/store/retry/run.rs.

-- Records what the pass keeps failing at. Returns false if the token is stale.
--
-- That this succeeds is the worker's evidence that the database is not away. So it commits as any write does,
-- and takes the lock that a write takes on each table of runs. If one of those is locked, or the run's node or the
-- synchronous standby is down, the fault is not this run's.
CREATE OR REPLACE FUNCTION durable.note_fault(held_id text, held_token bigint, new_doing text, new_tries integer, new_error text)
RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
BEGIN
    PERFORM durable.begin_write(NULL), durable.lock_shard(held_id);
    IF durable.has_all_shards() THEN
        LOCK durable.runs, durable.inputs, durable.results, durable.checkpoints, durable.failed_attempts, durable.messages,
             durable.wakes, durable.updates IN ROW EXCLUSIVE MODE;
    END IF;
    -- The run's row is not locked, because a lock on it may be what the pass is failing at.
    PERFORM FROM durable.runs WHERE id = held_id AND token = held_token;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO durable.faults AS f (workflow_id, token, doing, tries, error)
    VALUES (held_id, held_token, new_doing, new_tries, new_error)
    ON CONFLICT (workflow_id) DO UPDATE SET token = held_token, doing = new_doing, tries = new_tries, error = new_error
    -- On Citus, tokens are in no order.
    WHERE f.token <= held_token OR durable.is_distributed();
    RETURN true;
END $$;

-- Saves one part of a step's outcome whose checkpoint cannot be written. Returns false if the token is stale.
CREATE OR REPLACE FUNCTION durable.save_unrecorded(
    held_id text, held_token bigint, held_run_id uuid, own_key text, new_kind text, place bigint, is_end boolean, new_part text,
    new_fingerprint bigint, new_build text
) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
BEGIN
    PERFORM durable.begin_write(NULL);
    IF durable.hold(held_id, held_token) IS NULL THEN
        RETURN false;
    END IF;
    INSERT INTO durable.unrecorded (workflow_id, run_id, key, token, first_byte, is_last, kind, part, fingerprint, build)
    VALUES (held_id, held_run_id, own_key, held_token, place, is_end, new_kind, new_part, new_fingerprint, new_build)
    ON CONFLICT DO NOTHING;
    RETURN true;
END $$;

-- Records that an at-most-once step is about to begin, by saving the failure that it has if nothing more is heard of it. `mark` is
-- negative, and stands in place of a token. Returns false if the token is stale.
CREATE OR REPLACE FUNCTION durable.note_beginning(
    held_id text, held_token bigint, held_run_id uuid, own_key text, mark bigint, failure text, new_fingerprint bigint, new_build text
) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
BEGIN
    PERFORM durable.begin_write(NULL);
    IF durable.hold(held_id, held_token) IS NULL THEN
        RETURN false;
    END IF;
    -- If this is sent again after a lost reply, the update makes its commit wait for a standby, as the first may not have.
    INSERT INTO durable.unrecorded (workflow_id, run_id, key, token, first_byte, is_last, kind, part, fingerprint, build)
    VALUES (held_id, held_run_id, own_key, mark, 0, true, 'error', failure, new_fingerprint, new_build)
    ON CONFLICT (workflow_id, run_id, key, token, first_byte) DO UPDATE SET is_last = true;
    RETURN true;
END $$;

-- Stalls a run until an operator resumes it. The run has started and is unfinished, and the caller has locked it.
-- `is_cut_short` says that a step may have had its effect without getting a checkpoint.
CREATE OR REPLACE FUNCTION durable.stall_run(wanted text, reason text, is_cut_short boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE durable.runs
    SET status = 'stalled', stall = reason, due_at = NULL, worker = NULL, token = NULL, refused_by = NULL,
        offered_as = CASE WHEN offered_as = '@paused' THEN offered_as END, on_trial = false, cut_short = cut_short OR is_cut_short
    WHERE id = wanted;
    PERFORM durable.note_stalls(ARRAY[wanted]), durable.note_key_changes(ARRAY[wanted]);
END $$;

-- Ends a pass, and stalls its run until an operator resumes it. It shares little with release_runs, which may be
-- what has failed. Returns false if the token is stale.
CREATE OR REPLACE FUNCTION durable.stall_held_run(held_id text, held_token bigint, reason text, is_cut_short boolean)
RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
BEGIN
    PERFORM durable.lock_shard(held_id);
    PERFORM FROM durable.runs WHERE id = held_id AND token = held_token FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM durable.stall_run(held_id, reason, is_cut_short);
    RETURN true;
END $$;

-- Ends a pass that needs a node which is down, and queues its run for later. Returns false if the token is stale.
CREATE OR REPLACE FUNCTION durable.postpone_held_run(held_id text, held_token bigint, delay interval, is_cut_short boolean)
RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    due constant timestamptz := durable.now() + delay;
BEGIN
    UPDATE durable.runs
    SET status = 'queued', due_at = due, worker = NULL, token = NULL, refused_by = NULL, on_trial = false, cut_short = cut_short OR is_cut_short
    WHERE id = held_id AND token = held_token;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM durable.note_key_changes(ARRAY[held_id]);
    RETURN true;
END $$;
