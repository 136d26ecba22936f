-- The transaction of a tx step: fencing it, and making sure that it commits only together with its checkpoint.

-- Fences a tx step's transaction, and gives it the backend tags of its worker, its run and itself. The id comes in
-- hexadecimal because this call shares a round trip with BEGIN, where no parameter can be bound.
--
-- To save a call, its one statement also does the work of begin_marked (backend_tags.sql): it takes the worker's tag, and
-- turns synchronous_commit on if it is off.
CREATE OR REPLACE FUNCTION durable.begin_tx_step_for(held_id bytea, held_token bigint, worker_mark bigint, own_mark bigint)
RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off AS $$
BEGIN
    -- KEY SHARE blocks a takeover until this transaction ends, and does not block the run's other steps.
    PERFORM pg_catalog.pg_advisory_xact_lock_shared(worker_mark), pg_catalog.pg_advisory_xact_lock_shared(own_mark),
            pg_catalog.pg_advisory_xact_lock_shared(durable.mark_of(id)),
            CASE WHEN pg_catalog.current_setting('synchronous_commit') = 'off'
                 THEN pg_catalog.set_config('synchronous_commit', 'on', true) END
    FROM durable.runs WHERE id = pg_catalog.convert_from(held_id, 'UTF8') AND token = held_token FOR KEY SHARE;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'this worker no longer holds the run' USING ERRCODE = 'DR001';
    END IF;
END $$;

-- The same for a batch of tx steps. `held_ids` has the runs' ids in hexadecimal, between commas. This waits for no run: if some are locked
-- or lost, it fails with their tokens as the detail. `lock_wait` is the `lock_timeout` for the rest of the transaction.
CREATE OR REPLACE FUNCTION durable.begin_tx_batch(held_ids text, tokens bigint[], worker_mark bigint, own_mark bigint, lock_wait text)
RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    ids       text[] := ARRAY(SELECT convert_from(decode(id, 'hex'), 'UTF8') FROM unnest(string_to_array(held_ids, ',')) AS id);
    -- Each tag takes a place in the server's lock table, which is sized for 64 in a transaction. A fork or a termination of a run beyond
    -- these waits for the batch instead of ending it.
    marks     bigint[] := ARRAY(SELECT durable.mark_of(id) FROM unnest(ids[:32]) AS id);
    is_tagged boolean := durable.begin_marked(ARRAY[worker_mark, own_mark] || marks) IS NOT NULL;
    is_timed  boolean := durable.set_everywhere('lock_timeout', lock_wait) IS NOT NULL;
    held      bigint[] := durable.hold_runs(ids, tokens);
BEGIN
    IF cardinality(held) < cardinality(tokens) THEN
        RAISE EXCEPTION 'some runs of the batch are locked, or no longer held by this worker' USING ERRCODE = 'DR001',
            DETAIL = (SELECT string_agg(token::text, ',') FROM unnest(tokens) AS token WHERE token <> ALL (held));
    END IF;
END $$;

-- What workers of format 1 call. Up to Postgres 16, each CALL with other literals is a new entry in pg_stat_statements.
CREATE OR REPLACE PROCEDURE durable.begin_tx_step(held_id bytea, held_token bigint, worker_mark bigint, own_mark bigint)
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM durable.begin_tx_step_for(held_id, held_token, worker_mark, own_mark);
END $$;

-- Stops a tx step's body from committing. The step's transaction keeps a cursor WITH HOLD open on this function, and
-- Postgres evaluates such a cursor at COMMIT. So a commit fails until the write of the checkpoint has closed the
-- cursor.
CREATE OR REPLACE FUNCTION durable.refuse_commit() RETURNS integer LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'a tx step must not send COMMIT: its transaction commits with its checkpoint'
        USING ERRCODE = 'DR002';
END $$;

-- Closes that cursor, as part of writing the checkpoint. The cursor ends with its transaction, so this fails unless the
-- transaction is still the one that was fenced. Only the replacement for Citus uses `is_repeat`.
CREATE OR REPLACE FUNCTION durable.allow_commit(guard refcursor, is_repeat boolean) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    CLOSE guard;
    RETURN true;
END $$;
