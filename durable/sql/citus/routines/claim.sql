-- Claiming. There are no lines here: a claim asks every shard for its most urgent runs, leaving out the queues and keys
-- that are at a limit, and then locks them one by one.

CREATE OR REPLACE FUNCTION durable.discard() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NULL; END $$;
CREATE OR REPLACE TRIGGER discard BEFORE INSERT ON durable.key_changes FOR EACH ROW EXECUTE FUNCTION durable.discard();
DELETE FROM durable.key_changes;
DELETE FROM durable.key_fronts;
CREATE OR REPLACE FUNCTION durable.note_key_changes(ids text[]) RETURNS void LANGUAGE plpgsql AS $$ BEGIN END $$;

-- An advisory lock lasts until the nodes have committed, and a row's lock only until the coordinator has.
CREATE OR REPLACE FUNCTION durable.lock_queue(wanted text) RETURNS durable.queue_rules LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('durable.queue_rules'), hashtext(wanted));
    RETURN (SELECT q FROM durable.queue_rules q WHERE name = wanted);
END $$;

CREATE OR REPLACE FUNCTION durable.holders() RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT DISTINCT worker FROM durable.runs WHERE worker IS NOT NULL);
END $$;

-- How many slots are in use in these queues, under each key.
CREATE OR REPLACE FUNCTION durable.slots_in_use(queues text[]) RETURNS TABLE (in_queue text, in_key text, slots bigint) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    SELECT queue, limit_key, count(DISTINCT coalesce(slot_of, origin)) FROM durable.runs
    WHERE queue = ANY (queues)
      AND (worker IS NOT NULL AND stage = 'begun' AND status = 'running' OR slot_of IS NOT NULL AND finished_at IS NULL)
    GROUP BY queue, limit_key;
END $$;

CREATE OR REPLACE FUNCTION durable.room(q durable.queue_rules, holders bigint[]) RETURNS bigint LANGUAGE sql
RETURN CASE WHEN q.concurrency IS NOT NULL
    THEN q.concurrency - (SELECT coalesce(sum(slots), 0) FROM durable.slots_in_use(ARRAY[q.name])) END;

CREATE OR REPLACE FUNCTION durable.key_is_full(q durable.queue_rules, in_key text, holders bigint[]) RETURNS boolean LANGUAGE sql
RETURN q.key_concurrency IS NOT NULL AND EXISTS (
    SELECT 1 FROM durable.slots_in_use(ARRAY[q.name]) used WHERE used.in_key = key_is_full.in_key AND slots >= q.key_concurrency);

-- A gate is a queue's name, or that and a key, after the queue name's length.
CREATE OR REPLACE FUNCTION durable.gate(queue text, limit_key text) RETURNS text
LANGUAGE sql IMMUTABLE RETURN length(queue) || ' ' || queue || coalesce(limit_key, '');

-- Of this queue's gate and its keys', those that are shut to runs of each stage. `used` has the slots in use by gate.
CREATE OR REPLACE FUNCTION durable.shut_gates(q durable.queue_rules, used jsonb, keys text[]) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT stage || durable.gate(q.name, NULL) FROM unnest('{keeping, borrowing, begun, new}'::text[]) AS stage
        WHERE stage <> ALL (durable.open_stages(q, q.concurrency - coalesce((used->>durable.gate(q.name, NULL))::bigint, 0)))
        UNION ALL
        SELECT stage || durable.gate(q.name, key) FROM unnest(keys) AS key, unnest('{begun, new}'::text[]) AS stage
        WHERE (used->>durable.gate(q.name, key))::bigint >= q.key_concurrency
           OR stage = 'new' AND durable.next_token('@' || q.name, '=' || key, q.key_rate) > durable.now());
END $$;

CREATE OR REPLACE FUNCTION durable.take_runs(claimant bigint, ids text[], fresh text[], q durable.queue_rules)
RETURNS SETOF durable.claim LANGUAGE plpgsql AS $$
DECLARE
    moment  timestamptz := durable.now();
    one     text;
    r       durable.runs;
    claim   durable.claim;
BEGIN
    FOREACH one IN ARRAY ids LOOP
        SELECT * INTO r FROM durable.runs WHERE id = one;
        IF (r.stage = 'keeping') <> (durable.stage_when_claimed(q, r.stage, r.limit_key) = 'keeping') THEN
            PERFORM durable.change_keeping(r);
        END IF;
        r.stage := durable.stage_when_claimed(q, r.stage, r.limit_key);
        r.slot_of := CASE r.stage WHEN 'borrowing' THEN r.slot_of WHEN 'keeping' THEN r.origin END;
        claim := (
            r.id, r.run_id, r.name, nextval('durable.tokens'), NULL, NULL, r.parent_id IS NOT NULL, durable.micros(r.scheduled_for),
            q.name IS NOT NULL, durable.is_gated(q, r.stage, r.limit_key), r.crashes, r.trace,
            CASE WHEN r.due_at <> r.created_at OR r.started_at IS NULL THEN date_part('epoch', moment - r.due_at) END);
        UPDATE durable.runs
        SET status = 'running', due_at = NULL, was_due_at = due_at, worker = claimant, token = claim.token, shown = 0,
            stall = NULL, offered_as = NULL, started_at = coalesce(started_at, moment), stage = r.stage, slot_of = r.slot_of
        WHERE id = one;
        IF r.holds_children THEN
            PERFORM durable.release_children(r);
        END IF;
        RETURN NEXT claim;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION durable.claim_runs(
    claimant bigint, names text[], queues text[], most integer, memory text DEFAULT NULL, search boolean DEFAULT true
) RETURNS SETOF durable.claim LANGUAGE plpgsql AS $$
DECLARE
    moment  timestamptz := durable.now();
    rules   durable.queue_rules[] := '{}';
    q       durable.queue_rules;
    used    jsonb := '{}';
    keys    jsonb;
    shut    text[] := '{}';
    passed  text[] := '{}';
    wanted  integer;
    seen    integer;
    run     record;
    gate    text;
BEGIN
    PERFORM durable.begin_write(ARRAY[claimant]);
    names := durable.unpaused(names);
    names := names || ARRAY(SELECT durable.addressee(build, n) FROM durable.workers, unnest(names) n WHERE id = claimant);
    FOR q IN
        SELECT * FROM durable.queue_rules
        WHERE (governs_all OR key_concurrency IS NOT NULL OR (key_rate).most IS NOT NULL) AND (queues IS NULL OR name = ANY (queues))
    LOOP
        -- Whoever has the lock is claiming, and may leave the rest until the next poll.
        q.paused := q.paused OR NOT pg_try_advisory_xact_lock(hashtext('durable.queue_rules'), hashtext(q.name));
        rules := rules || q;
    END LOOP;
    IF cardinality(rules) > 0 THEN
        SELECT coalesce(jsonb_object_agg(durable.gate(in_queue, in_key), slots) FILTER (WHERE is_total OR in_key IS NOT NULL), '{}'),
               jsonb_agg(jsonb_build_array(in_queue, in_key))
        INTO used, keys
        FROM (SELECT in_queue, in_key, sum(slots) AS slots, grouping(in_key) = 1 AS is_total
              FROM durable.slots_in_use(ARRAY(SELECT name FROM unnest(rules))) GROUP BY in_queue, ROLLUP (in_key)) AS counted;
    END IF;
    FOREACH q IN ARRAY rules LOOP
        shut := shut || durable.shut_gates(q, used, ARRAY(
            SELECT pair->>1 FROM jsonb_array_elements(keys) AS pair WHERE pair->>0 = q.name AND pair->>1 IS NOT NULL
            UNION
            SELECT substr(key, 2) FROM durable.rate_uses WHERE scope = '@' || q.name AND key <> '' AND expires_at > moment));
    END LOOP;

    FOR round IN 1..16 LOOP
        wanted := most + 8;
        seen := 0;
        FOR run IN
            SELECT id, queue, limit_key, priority, stage, due_at FROM durable.runs
            WHERE due_at <= moment AND coalesce(offered_as, name) = ANY (names) AND (queues IS NULL OR queue = ANY (queues))
              AND id <> ALL (passed) AND stage || length(queue) || ' ' || queue <> ALL (shut)
              AND stage || length(queue) || ' ' || queue || coalesce(limit_key, '') <> ALL (shut)
            ORDER BY priority DESC, due_at LIMIT wanted
        LOOP
            seen := seen + 1;
            gate := durable.gate(run.queue, run.limit_key);
            CONTINUE WHEN ARRAY[run.stage || gate, run.stage || durable.gate(run.queue, NULL)] && shut;
            SELECT * INTO q FROM unnest(rules) WHERE name = run.queue;
            PERFORM FROM durable.runs WHERE id = run.id AND due_at = run.due_at AND stage = run.stage AND offered_as IS DISTINCT FROM '@paused'
            FOR UPDATE SKIP LOCKED;
            -- A key's runs keep their order. If they keep their slots, they do so across workflows too.
            IF NOT FOUND OR q.keeps_slots AND run.stage IN ('new', 'begun') AND NOT durable.is_first_of_key(
                run.queue, run.limit_key, run.priority, run.stage, run.due_at)
            THEN
                passed := passed || run.id;
                shut := shut || CASE WHEN q.name IS NOT NULL AND run.limit_key IS NOT NULL THEN ARRAY[run.stage || gate] END;
                CONTINUE;
            END IF;
            RETURN QUERY SELECT * FROM durable.take_runs(claimant, ARRAY[run.id], NULL, q);
            IF q.name IS NOT NULL AND run.stage IN ('new', 'begun') THEN
                used := used || (SELECT jsonb_object_agg(it, coalesce((used->>it)::bigint, 0) + 1)
                                 FROM unnest(ARRAY[gate, durable.gate(q.name, NULL)]) AS it);
                PERFORM durable.spend_token('@' || q.name, '', q.rate) WHERE run.stage = 'new';
                PERFORM durable.spend_token('@' || q.name, '=' || run.limit_key, q.key_rate) WHERE run.stage = 'new' AND run.limit_key > '';
                shut := shut || durable.shut_gates(q, used, array_remove(ARRAY[run.limit_key], NULL));
            END IF;
            most := most - 1;
            IF most = 0 THEN
                RETURN;
            END IF;
        END LOOP;
        EXIT WHEN seen < wanted;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION durable.is_first_of_key(in_queue text, in_key text, at_priority smallint, at_stage text, due timestamptz)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM id FROM durable.keyed_runs
    WHERE queue = in_queue AND limit_key = in_key AND priority = at_priority AND stage = at_stage AND due_at < due LIMIT 1;
    RETURN NOT FOUND;
END $$;
