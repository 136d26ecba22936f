-- Reading a run's inbox, and putting messages back into it.

-- Notes that a pass has these messages in memory. Like the other functions here, it finds each message by its whole key.
-- Given a list of ids, the planner may read all of the run's messages to find them.
CREATE OR REPLACE FUNCTION durable.acknowledge(of_id text, received bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    message bigint;
BEGIN
    FOREACH message IN ARRAY received LOOP
        UPDATE durable.messages SET noticed = true WHERE workflow_id = of_id AND id = message;
    END LOOP;
END $$;

-- Reads a part of a run's inbox. The first row has the wake counter and the time. Returns no row if the token is stale.
--
-- A run may have any number of unread signals, so this returns only the first `of_a_name` of each name, and none of the
-- names in `in_memory`.
--
-- The pass needs all of the engine's own messages, and gets them in pages of `most`, after the id `after_id`. Unless
-- `everything` is set, those that it has acknowledged in `received` are left out, in this call and later ones. Ids are not
-- in commit order, so a cursor that outlasted one read would miss some. Reading a message does not acknowledge it either:
-- a read that ran late, after the pass had given up on it, would hide the messages that it found.
CREATE OR REPLACE FUNCTION durable.read_inbox(
    held_id text, held_token bigint, of_a_name integer, in_memory text[], most integer, after_id bigint, everything boolean,
    received bigint[]
) RETURNS SETOF durable.delivery LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    run    record;
    signal text := '';
BEGIN
    -- Read the counter first. If the queries below miss a message, that message's wake has yet to raise the counter.
    SELECT origin, wakes INTO run FROM durable.runs WHERE id = held_id AND token = held_token;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    RETURN NEXT (run.wakes, NULL, durable.micros(durable.now()), NULL, NULL)::durable.delivery;
    PERFORM durable.acknowledge(held_id, received) WHERE cardinality(received) > 0;

    WHILE of_a_name > 0 LOOP
        SELECT name INTO signal FROM durable.messages
        WHERE workflow_id = held_id AND origin = run.origin AND takers + 0 = 0 AND rejection IS NULL
          AND NOT starts_with(name, '@') AND name > signal
        ORDER BY name LIMIT 1;
        EXIT WHEN NOT FOUND;
        CONTINUE WHEN signal = ANY (in_memory);
        RETURN QUERY
        SELECT id, name, sent_at, payload, error FROM durable.messages_to_read
        WHERE workflow_id = held_id AND origin = run.origin AND takers + 0 = 0 AND rejection IS NULL
          AND NOT starts_with(name, '@') AND name = signal
        ORDER BY id + 0 LIMIT of_a_name;
    END LOOP;

    RETURN QUERY
    SELECT page.* FROM (VALUES (false), (true)) AS half (is_noticed), LATERAL (
        SELECT id, name, sent_at, payload, error FROM durable.messages_to_read m
        WHERE workflow_id = held_id AND origin = run.origin AND takers + 0 = 0 AND rejection IS NULL
          AND starts_with(name, '@') AND noticed = is_noticed AND id + 0 > after_id
          -- A run is cancelled only once, so other cancellations are left out after one has been received.
          AND (m.name <> '@cancel' OR NOT EXISTS (
              SELECT 1 FROM durable.messages c
              WHERE c.workflow_id = held_id AND c.origin = run.origin AND c.name = '@cancel' AND c.takers > 0))
        ORDER BY id + 0 LIMIT most
    ) AS page
    WHERE everything OR NOT is_noticed ORDER BY page.id LIMIT most;
END $$;

-- What workers of format 1 call in place of read_inbox. It returns all the unread messages at once, signals too, and any of
-- them can be acknowledged.
CREATE OR REPLACE FUNCTION durable.read_mail(held_id text, held_token bigint, everything boolean, received bigint[])
RETURNS SETOF durable.delivery LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    run record;
BEGIN
    -- Read the counter first. If the query below misses a message, that message's wake has yet to raise the counter.
    SELECT origin, wakes INTO run FROM durable.runs WHERE id = held_id AND token = held_token;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    RETURN NEXT (run.wakes, NULL, durable.micros(durable.now()), NULL, NULL)::durable.delivery;
    PERFORM durable.acknowledge(held_id, received) WHERE cardinality(received) > 0;
    RETURN QUERY
    SELECT id, name, sent_at, payload, error FROM durable.messages_to_read m
    WHERE workflow_id = held_id AND origin = run.origin AND takers = 0 AND rejection IS NULL
      AND noticed = ANY (ARRAY[false, everything])
      -- A run is cancelled only once, so other cancellations are left out after one has been received.
      AND (m.name <> '@cancel' OR NOT EXISTS (
          SELECT 1 FROM durable.messages c
          WHERE c.workflow_id = held_id AND c.origin = run.origin AND c.name = '@cancel' AND c.takers > 0));
END $$;

-- A workflow may drop a wait that has a checkpoint without seeing its outcome. This deletes such checkpoints, and
-- returns those of their messages that are unread again.
CREATE OR REPLACE FUNCTION durable.give_back(held_id text, held_token bigint, keys text[], message_ids bigint[])
RETURNS SETOF durable.delivery LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    held_run_id uuid;
    undone      text;
    message_id  bigint;
BEGIN
    PERFORM durable.lock_shard(held_id);
    SELECT run_id INTO held_run_id FROM durable.runs WHERE id = held_id AND token = held_token FOR KEY SHARE;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    FOREACH undone IN ARRAY keys LOOP
        DELETE FROM durable.checkpoints WHERE workflow_id = held_id AND run_id = held_run_id AND key = undone RETURNING message INTO message_id;
        UPDATE durable.messages SET takers = takers - 1 WHERE workflow_id = held_id AND id = message_id;
    END LOOP;
    FOR message_id IN SELECT DISTINCT unnest(message_ids) LOOP
        RETURN QUERY
        SELECT id, name, sent_at, payload, error FROM durable.messages_to_read WHERE workflow_id = held_id AND id = message_id AND takers = 0;
    END LOOP;
END $$;
