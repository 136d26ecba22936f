-- Copying the shard routines for each shard. Citus keeps the copies on every node, so a shard finds its own wherever it is moved.
--
-- For a shard routine f there are these functions. routing.sql makes the two that are not made here.
--
--   f_shard0   f as its file has it, for the tables of no shard yet
--   f_102008   the same for the tables of the shard 102008
--   f_here     on a node, calls the copies for some of its shards
--   f_on       on the coordinator, calls f_here on the node that has an id
--   f          on the coordinator, calls f_on for each shard or node, and merges the results

-- The text of a shard routine or a query, for the tables and routines of a shard that is yet to be named: `_shard0` stands for its suffix.
-- A view is replaced by its definition, so the text must give it an alias.
CREATE OR REPLACE FUNCTION durable.for_any_shard(source text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    namespace constant oid := (SELECT relnamespace FROM pg_class WHERE oid = 'durable.runs'::regclass);
    -- These are the schema's name and a dot: as the source has them, and as patterns for that and for a view's definition.
    prefix    constant text := 'durable.';
    pattern   constant text := replace(prefix, '.', '[.]');
    printed   constant text := '(?<=[ (])' || namespace::regnamespace || '[.]';
    view      record;
BEGIN
    FOR view IN SELECT oid, relname FROM pg_class WHERE relnamespace = namespace AND relkind = 'v' AND strpos(source, prefix || relname || ' ') > 0 LOOP
        source := replace(source, prefix || view.relname || ' ', '(' || rtrim(regexp_replace(
            regexp_replace(pg_get_viewdef(view.oid), printed, prefix, 'g'), pattern || 'runs$', prefix || 'runs runs', 'n'), ';') || ') ');
    END LOOP;
    RETURN regexp_replace(source, pattern || '(' || (
        SELECT string_agg(name, '|') FROM (
            SELECT name FROM durable.shard_routines()
            UNION ALL
            SELECT relname FROM pg_class WHERE relnamespace = namespace AND oid IN (SELECT logicalrelid FROM pg_dist_partition WHERE partmethod = 'h')
        ) AS sharded) || ')(?![a-z_])', prefix || chr(92) || '1_shard0', 'g');
END $$;

-- What for_any_shard has returned, for this shard of runs. Citus numbers the shards of each table apart.
CREATE OR REPLACE FUNCTION durable.for_shard(source text, shard bigint) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    namespace constant oid := (SELECT relnamespace FROM pg_class WHERE oid = 'durable.runs'::regclass);
    part      record;
BEGIN
    FOR part IN
        SELECT relname, shardid FROM pg_class c JOIN pg_dist_shard ON logicalrelid = c.oid
        WHERE relnamespace = namespace AND shardminvalue = (SELECT shardminvalue FROM pg_dist_shard WHERE shardid = shard)
    LOOP
        source := replace(source, '.' || part.relname || '_shard0', '.' || part.relname || '_' || part.shardid);
    END LOOP;
    RETURN replace(source, '_shard0', '_' || shard);
END $$;

-- Each shard routine's entry in shard_routines, with what its generated functions repeat of its definition.
CREATE OR REPLACE FUNCTION durable.shard_signatures(suffix text) RETURNS TABLE (
    name text, route text, arrays integer, is_settled boolean, merge text,
    routine pg_proc, parameters text, result text
) LANGUAGE sql STABLE AS $$
    SELECT s.*, p, pg_get_function_arguments(p.oid), pg_get_function_result(p.oid)
    FROM durable.shard_routines() s JOIN pg_proc p ON p.oid = ('durable.' || s.name || suffix)::regproc
$$;

-- The arguments with which a generated function passes on its parameters from the number `first` on. `sliced` is the format of
-- each of the first `arrays`.
CREATE OR REPLACE FUNCTION durable.passed_arguments(routine pg_proc, first integer, arrays integer, sliced text) RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(SELECT format(CASE WHEN n <= arrays THEN sliced ELSE '$%s' END, first + n - 1) FROM generate_series(1, routine.pronargs) AS n)
$$;

CREATE OR REPLACE FUNCTION durable.has_copies(shard bigint) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT pg_catalog.to_regproc('durable.store_runs_' || shard) IS NOT NULL
$$;

-- Makes the copies for these shards, and each f_here for all the shards that there are.
CREATE OR REPLACE FUNCTION durable.copy_routines(shards bigint[]) RETURNS void LANGUAGE plpgsql
SET citus.enable_ddl_propagation = on SET citus.multi_shard_modify_mode = 'sequential' SET check_function_bodies = off AS $copy$
DECLARE
    s     record;
    shard bigint;
    calls text;
BEGIN
    FOR s IN SELECT * FROM durable.shard_signatures('_shard0') LOOP
        FOREACH shard IN ARRAY shards LOOP
            EXECUTE durable.for_shard(pg_get_functiondef((s.routine).oid), shard);
        END LOOP;
        CONTINUE WHEN s.route = 'helper';

        -- Each call is written out, so that it is planned only once for a connection.
        SELECT format($$CASE at_shard %s ELSE RAISE connection_failure USING MESSAGE = 'a new shard has no routines yet'; END CASE;$$,
            string_agg(format(
                CASE WHEN (s.routine).proretset THEN 'WHEN %s THEN RETURN QUERY SELECT * FROM durable.%s_%1$s(%3$s);'
                     ELSE 'WHEN %s THEN gathered := gathered || durable.%s_%1$s(%3$s);' END,
                id, s.name, array_to_string(durable.passed_arguments(s.routine, 2, s.arrays, '$%s[slice_from:slice_to]'), ', ')), chr(10)))
        INTO calls FROM unnest(durable.all_shards()) AS id;
        EXECUTE format(
            $$CREATE OR REPLACE FUNCTION durable.%s_here(%s) RETURNS %s LANGUAGE plpgsql %s
              SET search_path = pg_catalog, pg_temp SET jit = off
              SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS %L$$,
            s.name, concat_ws(', ', 'on_shards bigint[]', nullif(s.parameters, '')), s.result, CASE WHEN (s.routine).proisstrict THEN 'STRICT' END,
            concat(
                'DECLARE at_shard bigint; next_shard bigint; slice_from integer; slice_to integer := 0; returned integer; ',
                CASE WHEN NOT (s.routine).proretset THEN format($$gathered %s := '{}'; $$, s.result) END,
                'BEGIN ', CASE WHEN s.is_settled THEN 'PERFORM durable.await_commits(); ' END,
                format(CASE s.route
                    -- Each stretch of ids that are in one shard makes one call.
                    WHEN 'by id' THEN $$
                        next_shard := durable.shard_of(ids[1]);
                        WHILE next_shard IS NOT NULL LOOP
                            at_shard := next_shard;
                            slice_from := slice_to + 1;
                            WHILE next_shard = at_shard LOOP
                                slice_to := slice_to + 1;
                                next_shard := durable.shard_of(ids[slice_to + 1]);
                            END LOOP;
                            IF at_shard <> ALL (on_shards) THEN
                                RAISE connection_failure USING MESSAGE = 'a run is in another shard than it was sent to';
                            END IF;
                            %s
                        END LOOP; $$
                    WHEN 'any shards' THEN $$
                        FOREACH at_shard IN ARRAY on_shards LOOP
                            %s
                            GET DIAGNOSTICS returned = ROW_COUNT;
                            most := most - returned;
                            EXIT WHEN most <= 0;
                        END LOOP; $$
                    ELSE 'FOREACH at_shard IN ARRAY on_shards LOOP %s END LOOP; '
                END, calls),
                CASE WHEN NOT (s.routine).proretset THEN 'RETURN gathered; ' END, 'END'));
    END LOOP;
END $copy$;

-- A shard lacks copies if it has come from a split. An engine that finds one calls this, whatever its role.
CREATE OR REPLACE FUNCTION durable.copy_missing_routines() RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    schema_name constant text := (SELECT nspname FROM pg_namespace n JOIN pg_class c ON n.oid = relnamespace WHERE c.oid = 'durable.runs'::regclass);
    missing     constant bigint[] := ARRAY(SELECT shard FROM unnest(durable.all_shards()) AS shard WHERE NOT durable.has_copies(shard));
BEGIN
    IF cardinality(missing) > 0 AND pg_try_advisory_xact_lock(hashtextextended('durable migrations in ' || schema_name, 0)) THEN
        PERFORM durable.copy_routines(missing);
    END IF;
END $$;
