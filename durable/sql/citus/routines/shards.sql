-- Where the shards are.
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
