-- Logical replication copies rows and not sequences. After such a move, a new row could get an id that is taken, or one that
-- puts it before older rows.

-- Advances each sequence that is behind a value which has been stored from it. Returns null, or else what is wrong and the
-- remedy if this role may not do that. A sequence that the role may not even read is passed over.
CREATE OR REPLACE FUNCTION durable.advance_sequences() RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    -- This leaves room for the values that were issued and are no longer stored, such as the tokens of passes that have ended.
    margin   constant bigint := 1000000000;
    sequence regclass;
    highest  bigint;
    behind   text[];
BEGIN
    IF durable.is_distributed() THEN
        RETURN NULL;
    END IF;
    FOR sequence, highest IN VALUES
        (pg_get_serial_sequence('durable.messages', 'id'), (SELECT id FROM durable.messages ORDER BY id * 1 DESC LIMIT 1)),
        (pg_get_serial_sequence('durable.wakes', 'id'), (SELECT max(id) FROM durable.wakes)),
        (pg_get_serial_sequence('durable.debounces', 'id'), (SELECT max(id) FROM durable.debounces)),
        (pg_get_serial_sequence('durable.key_changes', 'id'), (SELECT max(id) FROM durable.key_changes)),
        (pg_get_serial_sequence('durable.deferred', 'id'), (SELECT max(id) FROM durable.deferred)),
        ('durable.tokens', greatest(
            (SELECT max(token) FROM durable.runs WHERE worker IS NOT NULL), (SELECT max(token) FROM durable.unrecorded),
            (SELECT max(revision) FROM durable.timetables)))
    LOOP
        CONTINUE WHEN highest IS NULL OR NOT has_sequence_privilege(sequence, 'USAGE');
        -- A sequence that has been restarted has no last value.
        CONTINUE WHEN coalesce(pg_sequence_last_value(sequence), nextval(sequence)) >= highest;
        IF NOT has_sequence_privilege(sequence, 'UPDATE') THEN
            behind := behind || sequence::text;
        -- Of two callers, the slower must not set the sequence back. Whoever has the lock is advancing it.
        ELSIF pg_try_advisory_xact_lock(hashtext('durable.sequences'), sequence::oid::integer) THEN
            PERFORM setval(sequence, highest + margin) WHERE pg_sequence_last_value(sequence) < highest + margin;
        END IF;
    END LOOP;
    RETURN 'these sequences are behind the rows that were numbered from them, as after logical replication: '
        || array_to_string(behind, ', ') || '. Have the owner run `SELECT durable.advance_sequences()`';
END $$;
