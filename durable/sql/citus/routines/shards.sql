-- Where the shards are, and keeping them there.
--
-- Beside Citus's documented interfaces, the engine relies on the names of the shards' own tables, on being allowed to write to those, and
-- on the lock that a move takes. So it runs only on the versions for which that has been tested.

CREATE OR REPLACE FUNCTION durable.check_citus_version() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    version text := (SELECT split_part(extversion, '-', 1) FROM pg_extension WHERE extname = 'citus');
BEGIN
    IF version <> '14.0' THEN
        RAISE feature_not_supported USING MESSAGE = format(
            'this release runs only on Citus 14.0, and the database has the extension in version %s', version);
    END IF;
END $$;

DO $$ BEGIN PERFORM durable.check_citus_version(); END $$;

CREATE OR REPLACE FUNCTION durable.shard_of(id text) RETURNS bigint LANGUAGE sql STRICT AS $$
    SELECT pg_catalog.get_shard_id_for_distribution_column('durable.runs'::pg_catalog.regclass, id)
$$;

CREATE OR REPLACE FUNCTION durable.node_of(shard bigint) RETURNS integer LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT groupid FROM pg_dist_placement WHERE shardid = shard);
END $$;

CREATE OR REPLACE FUNCTION durable.all_shards() RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT shardid FROM pg_dist_shard WHERE logicalrelid = 'durable.runs'::regclass ORDER BY shardid);
END $$;

-- The shards of the nodes that are down. An engine that knows of any sets this in each of its transactions.
CREATE OR REPLACE FUNCTION durable.down_shards() RETURNS bigint[] LANGUAGE sql STABLE
RETURN coalesce(nullif(current_setting('durable_citus.down_shards', true), ''), '{}')::bigint[];

-- Fails at once where Citus would wait for a connection.
CREATE OR REPLACE FUNCTION durable.require_up(shards bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF shards && durable.down_shards() THEN
        RAISE connection_failure USING MESSAGE = 'the node that has the run is down';
    END IF;
END $$;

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

-- An id that would be in one of these shards. Citus sends a statement that names it to that shard's node.
CREATE OR REPLACE FUNCTION durable.id_among(shards bigint[]) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    FOR number IN 1..1000000 LOOP
        IF durable.shard_of(number::text) = ANY (shards) THEN
            RETURN number::text;
        END IF;
    END LOOP;
    RAISE feature_not_supported USING MESSAGE = format('a node has only the shards %s, which hold too few ids to be reached', shards);
END $$;

-- For each node that is not down, its shards and an id among them, in a random order. With `is_locking`, it has only the shards that
-- try_lock_shards has locked.
CREATE OR REPLACE FUNCTION durable.live_nodes(is_locking boolean) RETURNS TABLE (on_id text, on_shards bigint[]) LANGUAGE plpgsql AS $$
BEGIN
    -- The shards and their placements come from one snapshot, or a shard that is split meanwhile would be missed.
    FOR on_shards IN
        SELECT array_agg(shardid ORDER BY random()) FROM pg_dist_shard JOIN pg_dist_placement USING (shardid)
        WHERE logicalrelid = 'durable.runs'::regclass AND shardid <> ALL (durable.down_shards()) GROUP BY groupid ORDER BY random()
    LOOP
        IF is_locking THEN
            on_shards := durable.try_lock_shards(on_shards);
            CONTINUE WHEN cardinality(on_shards) = 0;
        END IF;
        on_id := durable.id_among(on_shards);
        RETURN NEXT;
    END LOOP;
END $$;

-- What an engine needs in order to send its statements to the nodes: a row for each shard, in the order of the hashes of their ids.
CREATE OR REPLACE FUNCTION durable.shard_map()
RETURNS TABLE (shard bigint, last_hash integer, node integer, host text, port integer, is_moving boolean, has_routines boolean) LANGUAGE plpgsql AS $$
DECLARE
    staying bigint[] := durable.try_lock_shards(durable.all_shards());
BEGIN
    PERFORM durable.check_citus_version();
    RETURN QUERY
    SELECT shardid, shardmaxvalue::integer, groupid, nodename, nodeport, shardid <> ALL (staying), durable.has_copies(shardid)
    FROM pg_dist_shard JOIN pg_dist_placement USING (shardid) JOIN pg_dist_node USING (groupid)
    WHERE logicalrelid = 'durable.runs'::regclass AND noderole = 'primary' ORDER BY 2;
END $$;

-- When this node's server started, as the coordinator reaches it. Null if the node no longer has all of these shards.
CREATE OR REPLACE FUNCTION durable.probe_node(node integer, shards bigint[]) RETURNS bigint LANGUAGE plpgsql
SET citus.node_connection_timeout = '2s' AS $$
DECLARE
    on_id   text := durable.id_among(shards);
    started bigint;
BEGIN
    SELECT durable.micros(pg_postmaster_start_time()) INTO started
    FROM (SELECT count(*) FROM durable.wakes WHERE workflow_id = on_id AND id = -1) AS anchor, durable.require_here(shards);
    RETURN started;
EXCEPTION WHEN connection_failure THEN
    IF EXISTS (SELECT FROM unnest(shards) AS shard WHERE durable.node_of(shard) IS DISTINCT FROM node) THEN
        RETURN NULL;
    END IF;
    RAISE;
END $$;
