-- Backend tags. A transaction that writes for a worker holds a shared advisory lock on the worker's id. By that tag, a
-- takeover can find and end the backends of a frozen worker, and no others.

-- Gives the transaction these tags, if any, and makes sure that its commit is synchronous.
CREATE OR REPLACE FUNCTION durable.begin_marked(marks bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    mark   bigint;
    locked boolean;
BEGIN
    FOREACH mark IN ARRAY coalesce(marks, '{}') LOOP
        locked := pg_catalog.pg_advisory_xact_lock_shared(mark) IS NOT NULL;
    END LOOP;
    -- A step's next effect must wait until this commit is on disk, even if the application turns that off for its own
    -- commits.
    IF pg_catalog.current_setting('synchronous_commit') = 'off' THEN
        PERFORM pg_catalog.set_config('synchronous_commit', 'on', true);
    END IF;
END $$;

-- Called first in a transaction of the engine's own that writes, for these workers if any.
--
-- After taking a lock, such a transaction must see what the lock's previous holder did. The engine asks a connection for its
-- default isolation, but a pooler may then send the statement to a backend that has another. At this error's code, every release
-- replaces its connection, asks again, and repeats the statement.
CREATE OR REPLACE FUNCTION durable.begin_write(workers bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    is_marked boolean := durable.begin_marked(workers) IS NOT NULL;
BEGIN
    IF pg_catalog.current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        RAISE EXCEPTION 'the engine cannot write on this connection, whose default isolation has become stricter than read committed'
            USING ERRCODE = 'read_only_sql_transaction';
    END IF;
END $$;

-- Called first in a transaction that writes for a caller, on a connection that the engine shares. Such a write may meet
-- a lock that the application holds. It then fails almost at once, and the caller tries again after a pause.
CREATE OR REPLACE FUNCTION durable.begin_call() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM durable.begin_write(NULL), pg_catalog.set_config('lock_timeout', '5ms', true);
END $$;

-- The backends whose transaction has one of these tags.
--
-- This function and the next act as the role that logged in. That role owns the backends, whatever role the
-- application's connections set afterwards. pg_stat_get_activity is not in a FROM, where a dump would name all its columns,
-- which differ between versions of Postgres.
CREATE OR REPLACE FUNCTION durable.marked_backends(marks bigint[]) RETURNS TABLE (pid integer, is_idle boolean)
LANGUAGE sql SET role = 'none' BEGIN ATOMIC
    SELECT l.pid, coalesce((SELECT (pg_stat_get_activity(l.pid)).state LIKE 'idle%'), false)
    FROM pg_locks l
    WHERE locktype = 'advisory' AND objsubid = 1 AND granted
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND ((classid::bigint << 32) | objid::bigint) = ANY (marks);
END;

-- Ends the backends whose transaction has one of these tags, and returns how many there were.
CREATE OR REPLACE FUNCTION durable.end_transactions(marks bigint[]) RETURNS bigint
LANGUAGE sql SET role = 'none' BEGIN ATOMIC
    SELECT count(pg_terminate_backend(pid)) FROM durable.marked_backends(marks);
END;

-- The backend tag that the transactions of this run's tx steps have.
CREATE OR REPLACE FUNCTION durable.mark_of(id text) RETURNS bigint
LANGUAGE sql IMMUTABLE RETURN hashtextextended(id, hashtext('durable.runs'));
