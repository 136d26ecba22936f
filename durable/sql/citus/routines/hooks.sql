-- What the functions of ../../routines/citus_hooks.sql do on Citus, and the few others that deal with the server and not with runs.
--
-- Citus commits on one node in one phase, and takes no account of the coordinator's ordinary tables, whose commit then
-- comes second and can fail alone. It also overlooks a write to a second node that the transaction has read from before.
-- So a transaction that may write to two places is made to use two phases.

CREATE OR REPLACE FUNCTION durable.is_distributed() RETURNS boolean LANGUAGE sql STABLE RETURN true;

-- The statement deletes nothing. For a write, Citus takes the lock that a move waits for, and counts the shard's node as one that must commit.
CREATE OR REPLACE FUNCTION durable.lock_shard(of_id text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT durable.has_all_shards() THEN
        PERFORM durable.require_up(ARRAY[durable.shard_of(of_id)]);
    END IF;
    DELETE FROM durable.wakes WHERE workflow_id = of_id AND id = -1;
    RETURN true;
END $$;

-- The first call in a transaction locks all the shards that are open, so the answer holds until the commit.
CREATE OR REPLACE FUNCTION durable.is_shard_open(of_id text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    open_shards text := current_setting('durable_citus.open_shards', true);
BEGIN
    IF (open_shards <> '') IS NOT TRUE THEN
        open_shards := set_config('durable_citus.open_shards', ARRAY(SELECT unnest(on_shards) FROM durable.live_nodes(true))::text, true);
    END IF;
    RETURN durable.shard_of(of_id) = ANY (open_shards::bigint[]);
END $$;

CREATE OR REPLACE FUNCTION durable.has_all_shards() RETURNS boolean LANGUAGE sql STABLE RETURN cardinality(durable.down_shards()) = 0;

-- The nodes share no sequence, so a token has 62 random bits. The bit above them sets it apart from those of the sequence.
CREATE OR REPLACE FUNCTION durable.new_token() RETURNS bigint LANGUAGE sql
RETURN (uuid_hash_extended(gen_random_uuid(), 0) & ((1::bigint << 62) - 1)) | (1::bigint << 62);

-- The nodes' indexes cannot be measured from here, so no heads are remembered.
CREATE OR REPLACE FUNCTION durable.scan_cost() RETURNS bigint LANGUAGE sql RETURN 0;

CREATE OR REPLACE FUNCTION durable.commit_as_one() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('durable_citus.two_phases', true) IS DISTINCT FROM 'on' THEN
        DELETE FROM durable.distribution;
        -- The nodes' commits are flushed in any case, and must not outlive the coordinator's.
        PERFORM durable.mark_and_flush(NULL), set_config('durable_citus.two_phases', 'on', true);
    END IF;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION durable.on_local_write() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM durable.commit_as_one();
    RETURN NULL;
END $$;

DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY '{dedupe_keys, debounces, timetables, rate_uses, rate_turns, callbacks, key_changes, stall_notices, unrecorded}'::text[] LOOP
        EXECUTE format(
            'CREATE OR REPLACE TRIGGER commit_as_one AFTER INSERT %s ON durable.%I FOR EACH ROW EXECUTE FUNCTION durable.on_local_write()',
            CASE WHEN name NOT IN ('key_changes', 'stall_notices') THEN 'OR UPDATE OR DELETE' END, name);
    END LOOP;
END $$;

-- With two phases, the coordinator's rows are seen first: by a moment or, if a node fails just then, until Citus has
-- recovered its prepared transactions. Inserting the run again is the one way to tell that it is on its way.
CREATE OR REPLACE FUNCTION durable.is_arriving(wanted text) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    nobody uuid := gen_random_uuid();
BEGIN
    PERFORM FROM durable.runs WHERE id = wanted;
    IF FOUND THEN
        RETURN false;
    END IF;
    BEGIN
        PERFORM durable.set_everywhere('lock_timeout', '50ms');
        INSERT INTO durable.runs (id, run_id, origin, name, queue, status, created_at)
        VALUES (wanted, nobody, nobody, '', '', '', durable.now()) ON CONFLICT (id) DO NOTHING;
        RAISE EXCEPTION 'only a look' USING ERRCODE = 'DR004';
    EXCEPTION
        WHEN lock_not_available THEN RETURN true;
        WHEN SQLSTATE 'DR004' THEN RETURN false;
    END;
END $$;

CREATE OR REPLACE FUNCTION durable.await_node(of_id text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM durable.await_commits() FROM (SELECT count(*) FROM durable.wakes WHERE workflow_id = of_id AND id = -1) AS anchor;
    RETURN true;
END $$;

-- Inserting the key again waits for the node's commit.
CREATE OR REPLACE FUNCTION durable.await_checkpoint(of_id text, of_run_id uuid, of_key text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM durable.begin_write(NULL);
    INSERT INTO durable.checkpoints (workflow_id, run_id, key, recorded_at) VALUES (of_id, of_run_id, of_key, durable.now())
    ON CONFLICT DO NOTHING;
    RAISE EXCEPTION 'only a look' USING ERRCODE = 'DR004';
EXCEPTION WHEN SQLSTATE 'DR004' THEN
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION durable.require_coordinator() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_catalog.pg_dist_local_group WHERE groupid = 0) THEN
        RAISE EXCEPTION 'on Citus, a workflow can be started, signalled or stopped only on the coordinator'
            USING ERRCODE = 'feature_not_supported', HINT = 'Call this neither on a node, nor from a trigger of a distributed '
                'table, nor in a query that reads one. Read the ids first, and pass them in an array.';
    END IF;
    RETURN true;
END $$;

-- Citus passes a setting on to the nodes only from a function that a function's query calls.
CREATE OR REPLACE FUNCTION durable.set_everywhere(setting text, value text) RETURNS void
LANGUAGE plpgsql SET citus.propagate_set_commands = 'local' AS $$
BEGIN
    EXECUTE format('SET LOCAL %I = %L', setting, value);
END $$;

CREATE OR REPLACE FUNCTION durable.mark_and_flush(marks bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_catalog.pg_advisory_xact_lock_shared(mark) FROM pg_catalog.unnest(marks) AS mark;
    IF pg_catalog.current_setting('synchronous_commit') = 'off' THEN
        PERFORM durable.set_everywhere('synchronous_commit', 'on');
    END IF;
END $$;

-- A function's own lock_timeout does not reach the nodes, which is where the waits are.
CREATE OR REPLACE FUNCTION durable.begin_marked(marks bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM durable.mark_and_flush(marks), durable.set_everywhere('lock_timeout', '50ms');
END $$;

CREATE OR REPLACE FUNCTION durable.begin_tx_step_for(held_id bytea, held_token bigint, worker_mark bigint, own_mark bigint)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    held text := pg_catalog.convert_from(held_id, 'UTF8');
BEGIN
    PERFORM durable.mark_and_flush(ARRAY[worker_mark, own_mark, durable.mark_of(held)]);
    IF durable.hold(held, held_token) IS NULL THEN
        RAISE EXCEPTION 'this worker no longer holds the run' USING ERRCODE = 'DR001';
    END IF;
END $$;

-- Citus takes an advisory lock of class 8 on each group of co-located shards that a transaction writes to, and of class 4
-- on any other shard. Only if there is exactly one such lock, which is then the run's, does the step commit in one phase.
--
-- Of a commit in one phase, Citus says only that it failed. So a step's next try takes two, which pass on the cause.
CREATE OR REPLACE FUNCTION durable.allow_commit(guard refcursor, is_repeat boolean) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    CLOSE guard;
    IF is_repeat OR pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL OR 1 <> (
        SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory' AND objsubid IN (4, 8))
    THEN
        PERFORM durable.commit_as_one();
    END IF;
    RETURN true;
END $$;
