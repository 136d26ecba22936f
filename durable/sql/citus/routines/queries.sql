-- Running one of the admin API's queries on each shard that is not down. Citus itself would fail the whole query for one such shard.

CREATE OR REPLACE FUNCTION durable.literal(value anyelement) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT pg_catalog.format('(%L::%s)', value, pg_catalog.pg_typeof(value))
$$;

CREATE OR REPLACE FUNCTION durable.query_node(on_shards bigint[], template text, literals text[]) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    shard bigint;
BEGIN
    FOREACH shard IN ARRAY on_shards LOOP
        RETURN QUERY EXECUTE format(durable.for_shard(template, shard), VARIADIC literals);
    END LOOP;
END $$;

-- The query gives one column of text, and `literals` has what `literal` gives for each of its arguments. With `ids`, only the shards that
-- have those runs are asked.
CREATE OR REPLACE FUNCTION durable.query_shards(query text, literals text[], ids text[]) RETURNS SETOF text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    template text := regexp_replace(replace(durable.for_any_shard(query), '%', '%%'), '[$]([0-9]+)', '%' || chr(92) || '1$s', 'g');
    wanted   bigint[] := ARRAY(SELECT DISTINCT durable.shard_of(id) FROM unnest(ids) AS id);
    part     record;
BEGIN
    FOR part IN SELECT * FROM durable.live_nodes(false) LOOP
        part.on_shards := ARRAY(SELECT shard FROM unnest(part.on_shards) AS shard WHERE ids IS NULL OR shard = ANY (wanted));
        CONTINUE WHEN cardinality(part.on_shards) = 0;
        RETURN QUERY SELECT found.* FROM (SELECT count(*) FROM durable.wakes WHERE workflow_id = part.on_id AND id = -1) AS anchor,
                                         durable.query_node(durable.require_here(part.on_shards), template, literals) AS found;
    END LOOP;
END $$;
