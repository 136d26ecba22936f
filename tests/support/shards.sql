-- Makes a schema on plain Postgres look to the engine's routing as one that Citus has distributed: four shards, on two nodes.
--
-- A shard's table is a view of the rows whose ids hash to it, and refuses any other. A node is a connection with the setting `test.node`.
-- Any other connection is to the coordinator, and reaches the shards of each node that is not down.
SET allow_system_table_mods = on;
CREATE TABLE pg_catalog.pg_dist_partition (logicalrelid regclass, partmethod "char");
CREATE TABLE pg_catalog.pg_dist_shard (logicalrelid regclass, shardid bigint, shardminvalue text, shardmaxvalue text);
CREATE TABLE pg_catalog.pg_dist_placement (shardid bigint, groupid integer);
CREATE TABLE pg_catalog.pg_dist_node (groupid integer, nodename text, nodeport integer, noderole text, is_down boolean);
CREATE VIEW pg_catalog.pg_dist_local_group AS
SELECT groupid FROM (SELECT 0 UNION SELECT groupid FROM pg_dist_node WHERE NOT is_down) AS live (groupid)
WHERE groupid = coalesce(current_setting('test.node', true)::integer, groupid);

CREATE FUNCTION pg_catalog.get_shard_id_for_distribution_column(of_table regclass, id text) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT shardid FROM pg_dist_shard WHERE logicalrelid = of_table AND hashtext(id) BETWEEN shardminvalue::integer AND shardmaxvalue::integer);
END $$;

-- A move holds this lock exclusively.
CREATE FUNCTION pg_catalog.lock_shard_metadata(mode integer, shards bigint[]) RETURNS void LANGUAGE sql
AS $$ SELECT pg_advisory_xact_lock_shared(0, shard::integer) FROM unnest(shards) AS shard $$;

-- The shard of runs is `number`, and those of the other tables have numbers of their own.
CREATE PROCEDURE public.add_shard(number integer, first_hash bigint, last_hash bigint, node integer) LANGUAGE plpgsql AS $$
DECLARE
    part record;
BEGIN
    FOR part IN SELECT logicalrelid, 100 * (row_number() OVER (ORDER BY logicalrelid <> 'durable.runs'::regclass) - 1) + number AS shard FROM pg_dist_partition LOOP
        INSERT INTO pg_dist_shard VALUES (part.logicalrelid, part.shard, first_hash, last_hash);
        INSERT INTO pg_dist_placement VALUES (part.shard, node);
        EXECUTE format('CREATE VIEW %s_%s AS SELECT *%s FROM %1$s WHERE hashtext(%4$s) BETWEEN %5$s AND %6$s WITH CHECK OPTION',
            part.logicalrelid, part.shard, CASE WHEN part.logicalrelid = 'durable.checkpoints'::regclass THEN ', xmin' END,
            CASE WHEN part.logicalrelid = 'durable.runs'::regclass THEN 'id' ELSE 'workflow_id' END, first_hash, last_hash);
    END LOOP;
END $$;

INSERT INTO pg_dist_partition SELECT ('durable.' || name)::regclass, 'h'
FROM unnest('{runs, inputs, results, checkpoints, failed_attempts, messages, wakes, updates, interventions, tag_values}'::text[]) AS name;
CALL add_shard(1, -2147483648, -1073741825, 1);
CALL add_shard(2, -1073741824, -1, 2);
CALL add_shard(3, 0, 1073741823, 1);
CALL add_shard(4, 1073741824, 2147483647, 2);
CREATE TABLE durable.distribution (never boolean);
RESET allow_system_table_mods;
