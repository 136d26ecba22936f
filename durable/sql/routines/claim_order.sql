-- Claiming the most urgent runs. The entry point is claim_runs, and ready_queues.sql explains how the next run is found.

-- The names under which this worker finds the runs that it may claim. A run that is handed off to its build is queued under another name.
CREATE OR REPLACE FUNCTION durable.names_to_claim(claimant bigint, names text[]) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    names := durable.unpaused(names);
    -- Each name costs a search, so the others are left out if no run has one. On Citus it would cost more to find that out.
    IF NOT durable.is_distributed() THEN
        PERFORM FROM durable.misfits WHERE addressee > '' ORDER BY addressee LIMIT 1;
        IF NOT FOUND THEN
            RETURN names;
        END IF;
    END IF;
    RETURN names || ARRAY(SELECT durable.addressee(build, n) FROM durable.workers, unnest(names) n WHERE id = claimant);
END $$;

-- The heads that a claim goes by, once the limit keys that have changed are refreshed.
CREATE OR REPLACE FUNCTION durable.fresh_heads(names text[], known durable.key_fronts[]) RETURNS durable.key_fronts[] LANGUAGE plpgsql AS $$
DECLARE
    heads durable.key_fronts[];
BEGIN
    IF NOT EXISTS (SELECT 1 FROM durable.key_changes) THEN
        heads := durable.queue_heads(names, NULL, known);
        -- Runs may have committed since the check above. Those with no limit key are in their ready queues at once, and would
        -- overtake those with a key unless the keys' heads are refreshed.
        IF cardinality(heads) = 0 THEN
            RETURN heads;
        ELSIF NOT EXISTS (SELECT 1 FROM durable.key_changes) THEN
            RETURN heads;
        END IF;
    END IF;
    PERFORM durable.line_up_keys();
    RETURN durable.queue_heads(names, NULL, known);
END $$;

-- Claims up to `most` runs from the ready queues with these heads, in their order. The last row may have a claim with no id, as
-- claim_runs describes.
--
-- On Citus, a worker claims on the nodes the runs that no limit applies to. `counts` has, for each head in `known`, how many runs it has
-- seen to be due there. A row with no claim then tells it to take a `share` of those at this `place`. With `skips_limits`, only
-- such runs are claimed.
CREATE OR REPLACE FUNCTION durable.claim_in_order(
    claimant bigint, names text[], queues text[], most integer, heads durable.key_fronts[], known durable.key_fronts[], memory text,
    counts integer[], skips_limits boolean
) RETURNS TABLE (claim durable.claim, place integer, share integer) LANGUAGE plpgsql AS $$
DECLARE
    due_in  bigint;
    head    durable.key_fronts;
    limited text[] := '{}';
    claimed integer;
BEGIN
    FOREACH head IN ARRAY heads LOOP
        CONTINUE WHEN head.queue <> ALL (queues);
        IF head.due_at > durable.now() THEN
            due_in := least(due_in, durable.micros(least(head.due_at, durable.now() + '1 day')) - durable.micros(durable.now()));
            CONTINUE;
        END IF;
        CONTINUE WHEN ARRAY[head.priority || ' ' || head.queue, head.stage || ' ' || head.queue] && limited;
        IF head.limit_key IS NULL AND head.stage <> 'keeping'
           AND NOT EXISTS (SELECT 1 FROM durable.queue_rules WHERE name = head.queue AND governs_all)
        THEN
            IF counts[array_position(known, head)] IS NULL THEN
                RETURN QUERY SELECT c, NULL::integer, NULL::integer FROM durable.claim_from(claimant, head, most, NULL) c;
                GET DIAGNOSTICS claimed = ROW_COUNT;
            ELSE
                claimed := least(most, counts[array_position(known, head)]);
                RETURN QUERY SELECT NULL::durable.claim, array_position(known, head), claimed;
            END IF;
        -- Check without the lock first, so that polling a queue which is at its limit writes nothing.
        ELSIF skips_limits OR (
            SELECT head.stage <> ALL (durable.open_stages(q, durable.room(q, durable.holders_with(NULL)))) FROM durable.queue_rules q
            WHERE name = head.queue)
        THEN
            limited := limited || (head.stage || ' ' || head.queue);
            CONTINUE;
        ELSE
            limited := limited || (head.priority || ' ' || head.queue);
            RETURN QUERY SELECT c, NULL::integer, NULL::integer
            FROM durable.claim_within_limits(claimant, names, head.queue, head.priority, most, known) c;
            GET DIAGNOSTICS claimed = ROW_COUNT;
        END IF;
        most := most - claimed;
        EXIT WHEN most <= 0;
    END LOOP;
    IF due_in IS NOT NULL OR memory IS NOT NULL THEN
        claim.token := due_in;
        claim.fresh_input := memory;
        RETURN NEXT;
    END IF;
END $$;

-- Claims the most urgent runs of these workflows, in these queues or, with null, in any.
--
-- The result may end with an extra row that has no id, and that reuses two columns. `token` is the microseconds until a
-- run is next due. `fresh_input` is the `memory` to pass to the next call, and is set if dead index entries make the
-- search for heads slow (see scan_cost). A call with `search` false looks only where `memory` says.
CREATE OR REPLACE FUNCTION durable.claim_runs(
    claimant bigint, names text[], queues text[], most integer, memory text DEFAULT NULL, search boolean DEFAULT true
) RETURNS SETOF durable.claim LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    known       durable.key_fronts[] := CASE WHEN NOT search THEN memory::durable.key_fronts[] END;
    cost_before bigint := durable.scan_cost();
    tagged      boolean := durable.begin_write(ARRAY[claimant]) IS NOT NULL;
    heads       durable.key_fronts[];
BEGIN
    names := durable.names_to_claim(claimant, names);
    heads := durable.fresh_heads(names, known);
    IF NOT search OR durable.scan_cost() - cost_before > 300 + 10 * (cardinality(names) + cardinality(heads)) THEN
        memory := durable.remember_heads(heads, memory::durable.key_fronts[], queues);
    ELSE
        memory := NULL;
    END IF;
    IF cardinality(heads) > 0 OR memory IS NOT NULL THEN
        RETURN QUERY SELECT (claim).* FROM durable.claim_in_order(claimant, names, queues, most, heads, known, memory, NULL, false);
    END IF;
END $$;
