-- What a statement does before it uses a shard's own tables, where Citus does not see to it.

-- Takes the lock that keeps a shard from being moved, and returns the shards that it has locked. It does not wait for one that is being
-- moved. Citus lets only the tables' owner take that lock, which is the one that any write through Citus takes.
CREATE OR REPLACE FUNCTION durable.try_lock_shards(shards bigint[]) RETURNS bigint[] LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '1ms' AS $$
DECLARE
    share_lock constant integer := 5;
BEGIN
    IF cardinality(shards) > 0 THEN
        PERFORM lock_shard_metadata(share_lock, shards);
    END IF;
    RETURN shards;
EXCEPTION WHEN lock_not_available THEN
    RETURN ARRAY(SELECT shard FROM unnest(shards) AS shard WHERE cardinality(shards) > 1 AND durable.try_lock_shards(ARRAY[shard]) <> '{}');
END $$;

-- On a node: returns these shards if they are all placed here. A shard's tables stay behind for a while when it has been moved.
CREATE OR REPLACE FUNCTION durable.require_here(shards bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    IF NOT shards <@ ARRAY(SELECT shardid FROM pg_dist_placement JOIN pg_dist_local_group USING (groupid) WHERE shardid = ANY (shards)) THEN
        RAISE connection_failure USING MESSAGE = 'a shard has been moved to another node';
    END IF;
    RETURN shards;
END $$;

-- On a node: called first by a statement that an engine sends there itself. Returns these shards, which stay here until the commit.
-- `started` is what probe_node returned, and tells this node from any other server that the engine may reach under its name.
CREATE OR REPLACE FUNCTION durable.enter_shards(shards bigint[], started bigint) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    IF durable.micros(pg_postmaster_start_time()) <> started THEN
        RAISE connection_failure USING MESSAGE = 'this is not the node that the coordinator reaches, or it has restarted';
    ELSIF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'the default isolation of this connection has become stricter than read committed';
    -- The lock comes first. Otherwise a move could end between the check and the lock.
    ELSIF durable.try_lock_shards(shards) <> shards THEN
        RAISE connection_failure USING MESSAGE = 'a shard is being moved to another node';
    END IF;
    PERFORM set_config('lock_timeout', '50ms', true),
            CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END;
    RETURN durable.require_here(shards);
END $$;

-- On a node: waits for the transactions that are between their two phases now. The coordinator's part of those may be visible already.
CREATE OR REPLACE FUNCTION durable.await_commits() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    pending text[];
    since   timestamptz;
BEGIN
    LOOP
        SELECT array_agg(gid), min(prepared) INTO pending, since FROM pg_prepared_xacts
        WHERE database = current_database() AND starts_with(gid, 'citus_') AND (pending IS NULL OR gid = ANY (pending));
        EXIT WHEN pending IS NULL;
        IF clock_timestamp() > since + interval '1 second' THEN
            RAISE connection_failure USING MESSAGE = format('the two-phase commit %s is waiting for Citus to recover it', pending[1]);
        END IF;
        PERFORM pg_sleep(0.001);
    END LOOP;
    RETURN true;
END $$;
