-- Which operations of a history depend on which. Retrying, supplying and forking all go by this.
--
-- Each checkpoint has its `number` in the run's order, and in `seen` the highest number that its call can have used. A fan-out's item
-- sees only what came before the fan-out and its own outcomes. A compensation sees what came before its registration, and its own.
-- An operation depends on an earlier outcome if
--
--   1. it saw that outcome, which is in its own branch or in a branch inside that;
--   2. it is in a branch that began after the outcome, unless the outcome's branch is beside that one and begins with the same step,
--      as the items of a loop do; or
--   3. its branch had begun, and went on to it in answer to that outcome;
--
-- or if it depends on an operation that does. A compensation's operations depend only on each other.
--
-- These functions read no table. The planner cannot know how long an array is, so those that join arrays forbid nested loops.

-- Whether the operation with this key acts outside its run. One of a kind that is not listed does.
CREATE OR REPLACE FUNCTION durable.has_effect(key text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN strpos(key, '@') = 0 OR key !~ '(^|/)@(now|uuid|patch|patch_from|sleep|woke|deadline|receive|publish|tag|result|callback|fork|compensating)([:#][^/]*)?$';

-- The path of the compensation that the operation with this key belongs to, or null.
CREATE OR REPLACE FUNCTION durable.compensation_of(key text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN strpos(key, '@undo:') > 0 THEN substring(key FROM '^[^@]*@undo:[^/]*/') END;

-- The branches that a key is in, from the outermost, each with the next one. The innermost has no next one.
CREATE OR REPLACE FUNCTION durable.branches_of(key text, outermost text) RETURNS TABLE (path text, next_path text)
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    part text;
BEGIN
    path := outermost;
    FOREACH part IN ARRAY trim_array(regexp_split_to_array(substr(key, length(outermost) + 1), '/'), 1) LOOP
        next_path := path || part || '/';
        RETURN NEXT;
        path := next_path;
    END LOOP;
    next_path := NULL;
    RETURN NEXT;
END $$;

-- The three rules, in a form that is about as large as the history. An operation, given by its place in `history`, depends on another
-- if they have rows for the same link, the other's is for its outcome, and that has no higher `at`. `called` orders the operations so that
-- each comes after those that it depends on.
--
-- A sleep or a publication between two branches hands nothing from one to the other. So it counts for the second rule only if it is `chosen`.
CREATE OR REPLACE FUNCTION durable.links(history durable.checkpoints[], chosen text[])
RETURNS TABLE (place integer, called bigint, link bigint, is_outcome boolean, at bigint) LANGUAGE sql IMMUTABLE SET enable_nestloop = off AS $$
    WITH operation AS MATERIALIZED (
        SELECT ordinality::integer AS place, key, number, seen, is_late, coalesce(durable.compensation_of(key), '') AS outermost,
               durable.has_effect(key) AS has_effect,
               strpos(key, '@') > 0 AND key ~ '(^|/)@(sleep|woke|publish|tag):[^/]*$' AND key NOT IN (SELECT unnest(chosen)) AS is_mute,
               -- A late operation's number says when it was written. It stands right after what it saw, and before whatever else saw that.
               (seen << 31) + CASE WHEN is_late THEN number - 1 ELSE 2147483647 END AS called,
               CASE WHEN is_late THEN (seen << 31) + number ELSE number << 31 END AS ended
        FROM (SELECT key, number, seen, ordinality, (build LIKE ANY ('{"% (late)", "% (skipped)"}') AND number IS NOT NULL) IS TRUE AS is_late
              FROM unnest(history) WITH ORDINALITY) c
        WHERE seen IS NOT NULL
    ), level AS MATERIALIZED (
        SELECT *, min(called) OVER branch AS began,
               -- The name of the next branch's first step, or '' if it has none of its own.
               first_value(CASE WHEN strpos(name, '/') = 0 THEN name ELSE '' END)
                   OVER (branch ORDER BY strpos(name, '/') > 0, NOT has_effect, called, name) AS first_step
        FROM (SELECT *, coalesce(substr(key, length((b).next_path) + 1), '/') AS name, (b).path COLLATE "C", (b).next_path COLLATE "C"
              FROM (SELECT *, durable.branches_of(key, outermost) AS b FROM operation) o) l
        WINDOW branch AS (PARTITION BY next_path)
    ), link (place, called, path, kind, is_outcome, at) AS (
        SELECT place, called, path, '1', true, ended FROM level
        UNION ALL
        SELECT place, called, path, '1', false, called FROM level WHERE next_path IS NULL
        UNION ALL
        SELECT place, called, path, '2' || first_step, true, ended FROM level WHERE NOT is_mute
        UNION ALL
        SELECT place, called, path, '2' || earlier.first_step, false, began
        FROM level JOIN (SELECT path, first_step, min(ended) AS ended FROM level GROUP BY 1, 2) AS earlier USING (path)
        WHERE next_path IS NOT NULL AND earlier.ended <= began AND (earlier.first_step = '' OR earlier.first_step <> level.first_step)
        UNION ALL
        SELECT place, called, outermost, '3' || number, true, 0 FROM operation WHERE NOT is_late
        UNION ALL
        SELECT place, called, outermost, '3' || seen, false, 0 FROM level
        WHERE strpos(name, '/') = 0 AND called >> 31 > began >> 31 AND NOT is_late
    )
    SELECT place, called, dense_rank() OVER (ORDER BY path COLLATE "C", kind COLLATE "C"), is_outcome, at FROM link
    WHERE at IS NOT NULL AND kind IS NOT NULL
$$;

-- The keys of the operations that depend on any of `keys` or, unless `forwards`, that any of them depends on.
CREATE OR REPLACE FUNCTION durable.follow_links(history durable.checkpoints[], keys text[], forwards boolean) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE SET enable_nestloop = off AS $$
DECLARE
    direction  integer := CASE WHEN forwards THEN 1 ELSE -1 END;
    unreached  constant bigint := 9223372036854775807;
    is_given   boolean[];
    is_reached boolean[];
    -- For each link, the lowest `at` among the operations that have been given or reached so far.
    lowest     bigint[];
    l          record;
BEGIN
    IF cardinality(keys) = 0 THEN
        RETURN keys;
    END IF;
    SELECT array_agg(key IN (SELECT unnest(keys)) ORDER BY ordinality), array_agg(false) INTO is_given, is_reached
    FROM unnest(history) WITH ORDINALITY;
    -- One sweep is enough, because each operation is judged after all that can lead to it, and before it leads on.
    FOR l IN
        SELECT place, link::integer, is_outcome = forwards AS leads_on, at * direction AS at, max(link) OVER () AS links
        FROM durable.links(history, keys) ORDER BY called * direction, place, leads_on
    LOOP
        IF lowest IS NULL THEN
            lowest := array_fill(unreached, ARRAY[l.links::integer]);
        END IF;
        IF NOT l.leads_on AND l.at >= lowest[l.link] THEN
            is_reached[l.place] := true;
        ELSIF l.leads_on AND l.at < lowest[l.link] AND (is_given[l.place] OR is_reached[l.place]) THEN
            lowest[l.link] := l.at;
        END IF;
    END LOOP;
    RETURN ARRAY(SELECT key FROM unnest(history) WITH ORDINALITY WHERE is_reached[ordinality]);
END $$;

-- These keys, and those of the operations that depend on them.
CREATE OR REPLACE FUNCTION durable.with_dependents(history durable.checkpoints[], keys text[]) RETURNS text[] LANGUAGE sql IMMUTABLE
RETURN ARRAY(SELECT DISTINCT unnest(keys || durable.follow_links(history, keys, true)));

-- The keys of the failures that the workflow has not acted on, in their order: no effect depends on them, apart from those in
-- `left_out`, and nor does the operation `also`. A timeout and a cancellation are failures too.
CREATE OR REPLACE FUNCTION durable.open_failures(history durable.checkpoints[], left_out text[], also text) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE SET enable_nestloop = off AS $$
DECLARE
    settled text[];
BEGIN
    IF NOT EXISTS (SELECT key FROM unnest(history) WHERE error IS NOT NULL EXCEPT SELECT unnest(left_out)) THEN
        RETURN '{}';
    END IF;
    settled := left_out || durable.follow_links(history, also || ARRAY(
        SELECT key FROM unnest(history) WHERE durable.has_effect(key) AND error->>'kind' IS DISTINCT FROM 'cancelled'
        EXCEPT SELECT unnest(left_out)), false);
    RETURN ARRAY(
        SELECT key FROM unnest(history) c
        WHERE error IS NOT NULL AND NOT EXISTS (SELECT FROM unnest(settled) s WHERE s = c.key) ORDER BY number);
END $$;

-- The effects that the compensations which have run may have undone: those in the branch where one was registered or, if that has
-- none, in the nearest branch around it. A compensation is registered just before or just after what it undoes, so `is_likely` marks
-- the effects on either side of a registration.
CREATE OR REPLACE FUNCTION durable.undone_effects(history durable.checkpoints[]) RETURNS TABLE (key text, number bigint, is_likely boolean)
LANGUAGE sql IMMUTABLE SET enable_nestloop = off AS $$
    WITH operation AS MATERIALIZED (
        SELECT key, number, seen, split_part(build, ' (kept)', 1) AS build, durable.compensation_of(key) AS compensation,
               durable.has_effect(key) AND error IS NULL AS is_effect
        FROM unnest(history) WHERE number IS NOT NULL
    ), effect AS MATERIALIZED (
        SELECT key, number, (durable.branches_of(key, '')).path FROM operation WHERE is_effect AND compensation IS NULL
    ), registration AS MATERIALIZED (
        SELECT DISTINCT ON (compensation) path,
               -- Workers of format 1 record what the workflow had seen when it failed, which says nothing of the registration.
               CASE WHEN build = (SELECT build FROM operation WHERE key = '@compensating')
                      OR seen < (SELECT max(number) FROM operation WHERE compensation IS NULL AND key <> '@compensating')
                    THEN seen ELSE 0 END AS after
        FROM (SELECT compensation, min(seen) AS seen, min(build) AS build, (durable.branches_of(compensation, '')).path FROM operation
              WHERE compensation IS NOT NULL GROUP BY compensation HAVING bool_or(is_effect)) c
        WHERE path IN (SELECT path FROM effect) ORDER BY compensation, length(path) DESC
    )
    SELECT key, number, bool_or(is_likely) IS TRUE FROM (
        SELECT key, number, lag(key IS NULL) OVER branch OR lead(key IS NULL) OVER branch AS is_likely
        FROM (SELECT * FROM effect WHERE path IN (SELECT path FROM registration) UNION SELECT NULL, after, path FROM registration) AS line
        WINDOW branch AS (PARTITION BY path ORDER BY number, key IS NULL)
    ) AS marked WHERE key IS NOT NULL GROUP BY key, number
$$;

-- A wait with a deadline is two records. This returns the key of each first one, that of its second if the wait has ended, and the deadline.
CREATE OR REPLACE FUNCTION durable.deadlines(history durable.checkpoints[]) RETURNS TABLE (key text, end_key text, deadline bigint)
LANGUAGE sql IMMUTABLE AS $$
    SELECT key, CASE WHEN following ~ '@(woke|receive):[^/]*$' THEN following END, output::bigint FROM (
        SELECT key, output, lead(key) OVER (
            PARTITION BY replace(replace(regexp_replace(key, '#[0-9]+$', ''), '@woke:', '@sleep:'), '@receive:', '@deadline:')
            ORDER BY number) AS following
        FROM unnest(history) WHERE key ~ '@(sleep|woke|deadline|receive):[^/]*$'
    ) AS wait WHERE key ~ '@(sleep|deadline):[^/]*$' AND output IS NOT NULL
$$;
