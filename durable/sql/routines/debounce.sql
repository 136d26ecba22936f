-- Debouncing. Each start is a run of its own, which is held back until a worker finds that no later start has
-- superseded it. So a start only inserts, and a start that commits late is never superseded by a run that has begun.
--
-- Which start supersedes which depends only on their rows in debounces. A row stays until it is dealt with here, so a start
-- still supersedes the one before it if its own run has been cancelled or deleted meanwhile.

-- Records a debounced start. It is due at `due`, or sooner if `debounce_at_most` runs out first.
CREATE OR REPLACE FUNCTION durable.debounce(run durable.new_run, due timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    closes timestamptz := 'infinity';
BEGIN
    IF run.debounce_at_most IS NOT NULL THEN
        SELECT closes_at INTO closes FROM durable.debounces WHERE name = run.name AND key = run.debounce_key
        ORDER BY id DESC LIMIT 1;
        closes := least(CASE WHEN closes > durable.now() THEN closes END, durable.now() + run.debounce_at_most);
    END IF;
    INSERT INTO durable.debounces (name, key, workflow_id, origin, created_at, due_at, closes_at)
    VALUES (run.name, run.debounce_key, run.id, run.run_id, durable.now(), least(due, closes), closes);
END $$;

-- Whether the run is in the view held_back.
CREATE OR REPLACE FUNCTION durable.is_held_back(run durable.runs) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    PERFORM FROM durable.held_back WHERE id = run.id;
    RETURN FOUND;
END $$;

-- Ends a start's run, which is held back and which the caller has locked, as superseded by the run `successor`.
CREATE OR REPLACE FUNCTION durable.supersede(entry durable.debounces, successor text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE durable.runs SET status = 'cancelled', finished_at = durable.now() WHERE id = entry.workflow_id;
    INSERT INTO durable.results (workflow_id, run_id, error)
    VALUES (entry.workflow_id, entry.origin, jsonb_build_object(
        'kind', 'superseded', 'message', format('the run was superseded by %s', to_json(successor)), 'permanent', true));
END $$;

-- Ends a start's debounce. With no `successor`, its run is queued. Otherwise the run is cancelled, as superseded by
-- `successor`. A run that is no longer held back is left as it is. Returns false if the run is locked.
CREATE OR REPLACE FUNCTION durable.end_debounce(entry durable.debounces, successor text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM durable.lock_shard(entry.workflow_id);
    PERFORM FROM durable.held_back WHERE id = entry.workflow_id AND origin = entry.origin FOR UPDATE SKIP LOCKED;
    IF FOUND AND successor IS NULL THEN
        UPDATE durable.runs SET status = 'queued', due_at = entry.due_at WHERE id = entry.workflow_id;
        PERFORM durable.note_key_changes(ARRAY[entry.workflow_id]);
    ELSIF FOUND THEN
        PERFORM durable.supersede(entry, successor);
    ELSIF EXISTS (SELECT 1 FROM durable.held_back WHERE id = entry.workflow_id AND origin = entry.origin) THEN
        RETURN false;
    END IF;
    DELETE FROM durable.debounces WHERE name = entry.name AND key = entry.key AND id = entry.id;
    RETURN true;
END $$;

-- The id of the later start's run, if that start came in time to supersede the earlier.
CREATE OR REPLACE FUNCTION durable.superseder(earlier durable.debounces, later durable.debounces) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN later.created_at < earlier.due_at THEN later.workflow_id END
$$;

-- Called when a held-back run is resumed, with its row locked. If a later start has superseded the run, this ends it and returns
-- false. Otherwise the run may begin, and supersedes the starts before it.
CREATE OR REPLACE FUNCTION durable.end_debounce_early(run durable.runs) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    own       durable.debounces;
    other     durable.debounces;
    successor text;
BEGIN
    SELECT * INTO own FROM durable.debounces WHERE workflow_id = run.id AND origin = run.origin;
    IF NOT FOUND THEN
        RETURN true;
    END IF;
    SELECT * INTO other FROM durable.debounces WHERE name = own.name AND key = own.key AND id > own.id ORDER BY id LIMIT 1;
    successor := durable.superseder(own, other);
    IF successor IS NOT NULL THEN
        -- Its row in debounces stays, to supersede the start before it.
        PERFORM durable.supersede(own, successor);
        RETURN false;
    END IF;
    FOR other IN SELECT * FROM durable.debounces WHERE name = own.name AND key = own.key AND id < own.id ORDER BY id LOOP
        -- If one of them cannot be ended now, the rest are left to settle_debounces.
        IF durable.is_arriving(other.workflow_id) OR NOT durable.end_debounce(other, run.id) THEN
            RETURN true;
        END IF;
    END LOOP;
    DELETE FROM durable.debounces WHERE name = own.name AND key = own.key AND id = own.id;
    RETURN true;
END $$;

-- For the keys that have a start due, queues or supersedes a batch of their starts. Returns how many.
CREATE OR REPLACE FUNCTION durable.settle_debounces() RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    due      record;
    entry    durable.debounces;
    previous durable.debounces;
    done     integer := 0;
BEGIN
    IF NOT EXISTS (SELECT 1 FROM durable.debounces WHERE due_at <= durable.now()) THEN
        RETURN 0;
    ELSIF NOT pg_try_advisory_xact_lock(hashtext('durable.debounces'), 0) THEN
        RETURN 0;
    END IF;
    <<keys>>
    FOR due IN
        SELECT name, key FROM (
            SELECT * FROM durable.debounces d
            WHERE due_at <= durable.now() AND (NOT durable.is_distributed() OR (
                SELECT bool_and(durable.is_shard_open(workflow_id)) FROM durable.debounces WHERE name = d.name AND key = d.key))
            ORDER BY due_at LIMIT 250) d
        GROUP BY name, key ORDER BY min(due_at)
    LOOP
        previous := NULL;
        -- Go from the oldest start to the newest, so that no earlier start is left to begin after a later one has.
        FOR entry IN SELECT * FROM durable.debounces WHERE name = due.name AND key = due.key ORDER BY id LIMIT 252 LOOP
            EXIT keys WHEN done >= 250;
            CONTINUE keys WHEN durable.is_arriving(entry.workflow_id);
            IF previous.id IS NOT NULL THEN
                CONTINUE keys WHEN NOT durable.end_debounce(previous, durable.superseder(previous, entry));
                done := done + 1;
            END IF;
            previous := entry;
        END LOOP;
        IF previous.due_at <= durable.now() THEN
            done := done + durable.end_debounce(previous, NULL)::integer;
        END IF;
    END LOOP;
    RETURN done;
END $$;
