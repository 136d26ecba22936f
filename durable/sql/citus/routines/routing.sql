-- Sending the calls of the shard routines from the coordinator to the shards. copies.sql names the functions, and routes.sql has the routes.
--
-- Citus sends a whole query to a node if all the tables in it are read for one id. So a count of no rows takes a call there, within the
-- transaction, and on the connection that the transaction's other statements use.

DO $route$
DECLARE
    settings constant text := 'SET search_path = pg_catalog, pg_temp SET jit = off SET citus.max_adaptive_executor_pool_size = 1';
    s        record;
    is_set   boolean;
    writes   boolean;
    call     text;
    found    text;
BEGIN
    FOR s IN SELECT * FROM durable.shard_signatures('') LOOP
        is_set := (s.routine).proretset;
        writes := (s.routine).provolatile = 'v';
        EXECUTE format('CREATE OR REPLACE FUNCTION durable.%s_shard0(%s) RETURNS %s LANGUAGE %s %s %s AS %L',
            s.name, s.parameters, s.result, (SELECT lanname FROM pg_language WHERE oid = (s.routine).prolang),
            CASE WHEN NOT writes THEN 'STABLE' END, CASE WHEN (s.routine).proisstrict THEN 'STRICT' END, durable.for_any_shard((s.routine).prosrc));
        CONTINUE WHEN s.route = 'helper';

        EXECUTE format('CREATE OR REPLACE FUNCTION durable.%s_on(%s) RETURNS %s LANGUAGE plpgsql %s AS %L',
            s.name, concat_ws(', ', 'on_id text, on_shards bigint[]', nullif(s.parameters, '')), s.result, settings,
            format($$
                BEGIN
                    PERFORM durable.require_up(on_shards);
                    RETURN %s (
                        SELECT found.* FROM (SELECT count(*) FROM durable.wakes w WHERE w.workflow_id = on_id AND w.id = -1) AS anchor,
                                            durable.%s_here(%s) AS found);
                END $$,
                CASE WHEN is_set THEN 'QUERY' END, s.name,
                array_to_string('durable.require_here(on_shards)'::text || durable.passed_arguments(s.routine, 3, 0, ''), ', ')));
        CONTINUE WHEN s.route = 'by hand';

        call := format('durable.%s_on(%s)', s.name, array_to_string(ARRAY[
            CASE WHEN s.route = 'by id' AND writes THEN 'CASE WHEN durable.lock_shard(part.on_id) THEN part.on_id END' ELSE 'part.on_id' END,
            'part.on_shards'] || durable.passed_arguments(s.routine, 1, s.arrays, 'part.c%s'), ', '));
        -- Citus must know of each shard that is written to, so a write makes a call for each shard. A read makes one for each node.
        found := CASE WHEN s.route = 'by id' THEN (
            SELECT format($$(
                SELECT min(c1) AS on_id, array_agg(DISTINCT shard) AS on_shards, array_agg(place) AS places, %s
                FROM (SELECT *, durable.shard_of(c1) AS shard FROM (SELECT generate_series(1, cardinality($1)) AS place, %s) AS given
                      ORDER BY shard, place) AS sorted
                GROUP BY %s ORDER BY 2) AS part$$,
                string_agg(format('array_agg(c%s) AS c%1$s', n), ', '), string_agg(format('unnest($%s) AS c%1$s', n), ', '),
                CASE WHEN writes THEN 'shard' ELSE 'durable.node_of(shard)' END)
            FROM generate_series(1, s.arrays) AS n
        ) ELSE 'durable.live_nodes(false) AS part' END || ', ' || format(CASE
            WHEN is_set THEN '%s AS rows'
            WHEN s.route = 'by id' THEN 'unnest(%s, part.places) AS rows (item, place)'
            ELSE 'unnest(%s) AS rows (item)'
        END, call);
        EXECUTE format('CREATE OR REPLACE FUNCTION durable.%s(%s) RETURNS %s LANGUAGE plpgsql %s %s AS %L',
            s.name, s.parameters, s.result, CASE WHEN (s.routine).proisstrict THEN 'STRICT' END, settings,
            CASE WHEN s.route = 'any shards' THEN format($$
                DECLARE
                    part     record;
                    returned integer;
                BEGIN
                    FOR part IN SELECT * FROM durable.live_nodes(true) LOOP
                        RETURN QUERY SELECT * FROM %s;
                        GET DIAGNOSTICS returned = ROW_COUNT;
                        -- Citus is told of the write only if there was one, so that a look which finds nothing commits nothing.
                        PERFORM durable.lock_shard(part.on_id) WHERE returned > 0;
                        most := most - returned;
                        EXIT WHEN most <= 0;
                    END LOOP;
                END $$, call)
            ELSE format($$
                #variable_conflict use_column
                BEGIN
                    RETURN %s (WITH found AS MATERIALIZED (SELECT rows.* FROM %s) %s);
                END $$,
                CASE WHEN is_set THEN 'QUERY' ELSE 'ARRAY' END, found,
                coalesce(s.merge, CASE WHEN is_set THEN 'SELECT * FROM found' ELSE 'SELECT item FROM found ORDER BY place' END))
            END);
    END LOOP;
END $route$;

-- Takes the runs one by one, each from the shard whose next run has been due longest.
CREATE OR REPLACE FUNCTION durable.take_due(
    claimant bigint, of_name text, in_queue text, at_priority smallint, at_stage text, since timestamptz, most integer,
    keeps_plain boolean, keeps_keyed boolean, is_alone boolean
) RETURNS TABLE (claim durable.claim, holds_children boolean) LANGUAGE plpgsql AS $$
DECLARE
    on_id     text;
    on_shards bigint[];
    exhausted bigint[] := '{}';
BEGIN
    FOR on_id IN
        SELECT id FROM durable.due_runs(ARRAY[of_name], ARRAY[in_queue], most), unnest(dues) AS due
        WHERE priority = at_priority AND stage = at_stage ORDER BY due
    LOOP
        on_shards := ARRAY[durable.shard_of(on_id)];
        CONTINUE WHEN on_shards && exhausted;
        IF durable.try_lock_shards(on_shards) = on_shards THEN
            PERFORM durable.lock_shard(on_id);
            RETURN QUERY SELECT * FROM durable.take_due_on(
                on_id, on_shards, claimant, of_name, in_queue, at_priority, at_stage, since, 1, keeps_plain, keeps_keyed, is_alone);
            IF FOUND THEN
                most := most - 1;
                EXIT WHEN most = 0;
                CONTINUE;
            END IF;
        END IF;
        exhausted := exhausted || on_shards;
    END LOOP;
END $$;
