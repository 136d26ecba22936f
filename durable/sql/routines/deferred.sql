-- Deferred work: what is too large for the statement that calls for it, or has failed in a batch with other runs' work.
-- Workers do it a batch at a time, and a batch that leaves more to do defers the rest again. The kinds are:
--
--   'wake'      a wake whose batch failed; the subject is its cause (wakes.sql)
--   'deadline'  the wake for a run's deadline, which is due then (cancellation.sql)
--   'children'  the rest of a run's children; the subject says what to do to them (children.sql)
--   'history'   the history that a run had before it continued as new; the subject is its run_id (retention.sql)
--   'keys'      the automatic deduplication keys of the signals that such a history consumed (retention.sql)
--   'run'       the data of a deleted run; the subject is its run_id (retention.sql)
--   'tags'      the values that a transaction's tags have superseded (tags.sql)
--   'slots'     correcting the count of a queue's kept slots, for no run; the subject is the queue (kept_slots.sql)
--   'heads'     refreshing all of a queue's limit keys once no node is down, for no run; the subject is the queue (ready_queues.sql)

CREATE OR REPLACE FUNCTION durable.defer(
    of_id text, of_origin uuid, new_kind text, new_subject text, last_child text DEFAULT '', until timestamptz DEFAULT 'infinity'
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO durable.deferred (workflow_id, origin, kind, subject, after_id, created_by, due_at)
    VALUES (of_id, of_origin, new_kind, new_subject, last_child, until, durable.now());
    PERFORM durable.commit_as_one();
END $$;

-- What a piece of deferred work is for, in words that can follow "could not".
CREATE OR REPLACE FUNCTION durable.purpose_of(kind text, subject text) RETURNS text LANGUAGE sql IMMUTABLE RETURN CASE
    WHEN kind = 'wake' AND subject = '@terminate' THEN 'terminate the run'
    WHEN kind IN ('wake', 'deadline') THEN 'wake the run'
    WHEN subject = '@cancel' THEN 'cancel the run''s children'
    WHEN subject = '@terminate' THEN 'terminate the run''s children'
    WHEN kind = 'children' THEN 'let the run''s children begin'
    ELSE 'delete the run''s old records'
END;

-- Does one batch of this work. Each failure makes the batch smaller, in case it was too large for a statement_timeout.
CREATE OR REPLACE FUNCTION durable.do_batch(work durable.deferred) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    most integer := greatest(1, 256 >> least(2 * work.tries, 8));
BEGIN
    CASE work.kind
    WHEN 'wake' THEN
        IF cardinality(durable.apply_wakes(ARRAY[(work.workflow_id, 0, work.origin, work.subject)::durable.wakes])) = 0 THEN
            RAISE EXCEPTION 'the run is locked' USING ERRCODE = 'lock_not_available';
        END IF;
    WHEN 'deadline' THEN
        PERFORM FROM durable.runs WHERE id = work.workflow_id AND origin = work.origin AND finished_at IS NULL;
        IF FOUND AND durable.due_cancellation(work.workflow_id, work.origin) IS NOT NULL THEN
            INSERT INTO durable.wakes (workflow_id, origin, cause) VALUES (work.workflow_id, work.origin, '@cancel');
        END IF;
    WHEN 'children' THEN
        PERFORM durable.require_all_shards();
        PERFORM durable.visit_children(work.origin, work.subject, work.after_id, work.created_by, most);
    WHEN 'keys' THEN
        PERFORM durable.erase_keys(work.workflow_id, work.origin, most);
    WHEN 'tags' THEN
        PERFORM durable.erase_old_tags(work.workflow_id, work.origin);
    WHEN 'slots' THEN
        PERFORM durable.recount_slots(work.subject);
    WHEN 'heads' THEN
        PERFORM durable.require_all_shards(), durable.lock_queue(work.subject), durable.note_all_keys(work.subject);
    ELSE
        PERFORM durable.erase_records(work.workflow_id, work.origin, work.subject::uuid, work.kind, most);
    END CASE;
END $$;

-- Records that a batch has failed, and when to try it again. A run that has not been woken for `stall_after` is stalled.
-- Its wake stays, so that a termination is still carried out once the cause is gone. With `is_lock`, the cause is another
-- transaction or a node that is down, and the run only waits.
CREATE OR REPLACE FUNCTION durable.postpone(work durable.deferred, why text, is_lock boolean, stall_after interval)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE durable.deferred
    SET tries = tries + 1, error = left(why, 2000), failing_since = coalesce(failing_since, durable.now()),
        due_at = durable.now() + greatest(
            least(interval '10 milliseconds' * 2 ^ least(tries, 20), stall_after / 5),
            -- Such work piles up for as long as a node is down.
            CASE WHEN NOT durable.has_all_shards() THEN least((durable.now() - coalesce(failing_since, durable.now())) / 4, '1 minute') END)
    WHERE id = work.id;
    IF work.kind = 'wake' AND NOT is_lock AND work.tries >= 4 AND durable.now() - work.failing_since >= stall_after THEN
        PERFORM durable.lock_shard(work.workflow_id);
        PERFORM FROM durable.runs
        WHERE id = work.workflow_id AND origin = work.origin AND started_at IS NOT NULL AND finished_at IS NULL AND status <> 'stalled'
        FOR UPDATE SKIP LOCKED;
        IF FOUND THEN
            PERFORM durable.stall_run(work.workflow_id, format(
                'the engine could not %s in %s tries, although the database answers: %s. Remove the cause, then resume',
                durable.purpose_of(work.kind, work.subject), work.tries + 1, left(why, 2000)), true);
        END IF;
    END IF;
END $$;

-- Does the deferred work that is due, for about 10 ms, and returns how many batches it tried. Each batch has a
-- subtransaction of its own, so one that fails undoes no other.
CREATE OR REPLACE FUNCTION durable.do_deferred(stall_after interval) RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    stop_at timestamptz := clock_timestamp() + interval '10 milliseconds';
    work    durable.deferred;
    tried   integer := 0;
BEGIN
    -- Postgres slows every snapshot down while a transaction has over 64 subtransactions.
    WHILE tried < 48 AND (tried = 0 OR clock_timestamp() < stop_at) LOOP
        SELECT * INTO work FROM durable.deferred WHERE due_at <= durable.now() ORDER BY due_at LIMIT 1 FOR UPDATE SKIP LOCKED;
        EXIT WHEN NOT FOUND;
        tried := tried + 1;
        PERFORM durable.begin_write(NULL);
        BEGIN
            PERFORM durable.commit_as_one(), durable.do_batch(work);
            DELETE FROM durable.deferred WHERE id = work.id;
        EXCEPTION WHEN OTHERS OR query_canceled THEN
            PERFORM durable.postpone(work, SQLERRM, SQLSTATE IN ('55P03', '08006'), stall_after);
        END;
    END LOOP;
    RETURN tried;
END $$;
