-- Citus hooks: functions that the other routines call, and that have work to do only on a distributed schema. There,
-- the files in ../citus/routines replace them. ../README.md says what else a routine must heed in order to run on Citus.

CREATE OR REPLACE FUNCTION durable.is_distributed() RETURNS boolean LANGUAGE sql STABLE RETURN false;

-- Keeps the shard that has this run from being moved until the transaction ends. A row's lock does not move with its shard, so
-- this comes before any statement that locks a run's row, unless that statement is in a shard routine.
CREATE OR REPLACE FUNCTION durable.lock_shard(of_id text) RETURNS boolean LANGUAGE sql RETURN true;

-- Whether this run can be written to now, which it cannot while its node is down or its shard is being moved. Work on many runs passes
-- over such a run, as it does over one that is locked.
CREATE OR REPLACE FUNCTION durable.is_shard_open(of_id text) RETURNS boolean LANGUAGE sql STABLE RETURN true;

-- False while a node is down. A shard routine that asks every shard then leaves out those of that node.
CREATE OR REPLACE FUNCTION durable.has_all_shards() RETURNS boolean LANGUAGE sql STABLE RETURN true;

-- For work that must wait while a node is down.
CREATE OR REPLACE FUNCTION durable.require_all_shards() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT durable.has_all_shards() THEN
        RAISE connection_failure USING MESSAGE = 'this needs the runs of every node, and a node is down';
    END IF;
    RETURN true;
END $$;

-- A fencing token that has never been used.
CREATE OR REPLACE FUNCTION durable.new_token() RETURNS bigint LANGUAGE sql RETURN nextval('durable.tokens');

-- Makes the transaction's commit atomic across all the nodes that it writes to.
CREATE OR REPLACE FUNCTION durable.commit_as_one() RETURNS boolean LANGUAGE sql RETURN true;

-- Changes a setting for the rest of the transaction, on every node that takes part.
CREATE OR REPLACE FUNCTION durable.set_everywhere(setting text, value text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_catalog.set_config(setting, value, true);
END $$;

-- Whether a run with this id is being committed, and cannot be seen yet.
CREATE OR REPLACE FUNCTION durable.is_arriving(wanted text) RETURNS boolean LANGUAGE sql RETURN false;

-- Raises lock_not_available if a run with this id is still being committed, so that the caller tries again.
CREATE OR REPLACE FUNCTION durable.await_run(wanted text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF durable.is_arriving(wanted) THEN
        RAISE EXCEPTION 'the run % is still being committed', pg_catalog.to_json(wanted) USING ERRCODE = 'lock_not_available';
    END IF;
    RETURN true;
END $$;

-- Waits until this run's node shows all that has been committed in two phases.
CREATE OR REPLACE FUNCTION durable.await_node(of_id text) RETURNS boolean LANGUAGE sql RETURN true;

-- Waits for a commit of this checkpoint that is under way although its sender's backend is gone.
CREATE OR REPLACE FUNCTION durable.await_checkpoint(of_id text, of_run_id uuid, of_key text) RETURNS boolean LANGUAGE sql RETURN true;

-- Gives the shard routines to any shard that lacks them.
CREATE OR REPLACE FUNCTION durable.copy_missing_routines() RETURNS void LANGUAGE plpgsql AS $$ BEGIN END $$;

-- Raises an error on any node but the coordinator.
CREATE OR REPLACE FUNCTION durable.require_coordinator() RETURNS boolean LANGUAGE sql RETURN true;
