-- What is done to queues, schedules and workflows, and the record of each bulk action on runs. An action commits together with the record
-- of who took it and why.

-- Records an action unless it is recorded already, and keeps only the last 1,000 for the same queue, schedule or workflow.
CREATE OR REPLACE FUNCTION durable.note_fleet_action(
    new_id uuid, of_kind text, of_name text, new_action text, new_subject text, by_whom text, why text
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO durable.fleet_interventions (id, kind, name, action, subject, operator, reason, acted_at)
    VALUES (new_id, of_kind, of_name, new_action, new_subject, by_whom, why, durable.now()) ON CONFLICT DO NOTHING;
    DELETE FROM durable.fleet_interventions WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM durable.fleet_interventions
        WHERE kind = of_kind AND name = of_name AND acted_at < (
            SELECT acted_at FROM durable.fleet_interventions WHERE kind = of_kind AND name = of_name ORDER BY acted_at DESC OFFSET 999 LIMIT 1)
        FOR UPDATE SKIP LOCKED));
END $$;

-- Carries out an action, and returns the ids of the runs that it has started. A repeat with the same id changes nothing.
--
-- The other arguments are for a schedule. `following` is the tick with which an unpause goes on, as worked out from the revision `seen`.
-- `ids` and `ticks` are the runs to start. It returns null if the schedule is gone, or has another revision.
CREATE OR REPLACE FUNCTION durable.act_on_fleet(
    action_id uuid, of_kind text, of_name text, act text, by_whom text, why text, seen bigint, following bigint, ids text[], ticks bigint[]
) RETURNS text[] LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    pauses  constant boolean := act = 'pause';
    s       durable.timetables;
    started text[] := '{}';
    about   text;
    was     boolean;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('durable.interventions'), hashtext(action_id::text));
    SELECT subject INTO about FROM durable.fleet_interventions WHERE id = action_id;
    IF FOUND THEN
        RETURN CASE WHEN act = 'trigger' THEN ARRAY[about] ELSE started END;
    ELSIF of_kind = 'queue' THEN
        was := EXISTS (SELECT FROM durable.queue_rules WHERE name = of_name AND paused);
        INSERT INTO durable.queue_rules (name, paused) VALUES (of_name, pauses) ON CONFLICT (name) DO UPDATE SET paused = pauses;
    ELSIF of_kind = 'workflow' THEN
        was := EXISTS (SELECT FROM durable.paused_workflows WHERE name = of_name);
        INSERT INTO durable.paused_workflows (name) SELECT of_name WHERE pauses ON CONFLICT DO NOTHING;
        DELETE FROM durable.paused_workflows WHERE name = of_name AND NOT pauses;
    ELSIF act = 'delete' THEN
        DELETE FROM durable.tick_cancellations WHERE schedule = of_name;
        DELETE FROM durable.timetables WHERE name = of_name RETURNING * INTO s;
    ELSIF act IN ('pause', 'unpause') THEN
        was := EXISTS (SELECT FROM durable.timetables WHERE name = of_name AND paused);
        UPDATE durable.timetables
        SET revision = nextval('durable.tokens'), paused = pauses, next_at = CASE WHEN paused = pauses THEN next_at ELSE durable.time_of(following) END
        WHERE name = of_name AND revision = seen RETURNING * INTO s;
    ELSE
        SELECT * INTO s FROM durable.timetables WHERE name = of_name;
        IF FOUND THEN
            started := durable.start_ticks(s, ids, ticks);
            about := CASE WHEN act = 'trigger' THEN ids[1] ELSE format('%s runs', cardinality(started)) END;
        END IF;
    END IF;
    IF of_kind = 'schedule' AND s.name IS NULL THEN
        RETURN NULL;
    END IF;
    -- A pause of what was paused already must not hide who did pause it.
    PERFORM durable.note_fleet_action(action_id, of_kind, of_name, act, about, by_whom, why) WHERE was IS DISTINCT FROM pauses;
    RETURN CASE WHEN act = 'trigger' THEN ids ELSE started END;
END $$;

-- Records that a bulk action begins, or begins again.
CREATE OR REPLACE FUNCTION durable.begin_bulk(action_id uuid, act text, runs text, by_whom text, why text, how_many bigint)
RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
BEGIN
    PERFORM durable.note_fleet_action(action_id, 'runs', '', act, runs, by_whom, why);
    UPDATE durable.fleet_interventions
    SET total = how_many, done = 0, refused = 0, progressed_at = durable.now(), stopped_by = NULL, ended_as = NULL, error = NULL
    WHERE id = action_id;
END $$;
