-- What operators do to runs. An action commits together with the record of who took it and why.

-- Records an action in the audit log. Returns false if it is there already.
CREATE OR REPLACE FUNCTION durable.note_intervention(act durable.interventions) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO durable.interventions (workflow_id, id, action, subject, related_id, operator, reason, acted_at)
    VALUES (act.workflow_id, act.id, act.action, act.subject, act.related_id, act.operator, act.reason, durable.now())
    ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;

-- Records an operator's value as a step's result. The caller does not hold the run, so the write is not fenced. Returns
-- whether the step's key now has that value.
--
-- The first writer of a key wins, except that this may overwrite two things that no workflow has seen. One is a
-- refusal. The other is an unused supplied value of a stalled run, since that value may be what stalled it.
CREATE OR REPLACE FUNCTION durable.supply_value(to_id text, to_key text, value jsonb) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    run durable.runs;
BEGIN
    SELECT * INTO run FROM durable.runs WHERE id = to_id AND finished_at IS NULL;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    INSERT INTO durable.checkpoints AS c (workflow_id, run_id, key, output, recorded_at)
    VALUES (to_id, run.run_id, to_key, value, durable.now())
    ON CONFLICT (workflow_id, run_id, key) DO UPDATE
    SET output = excluded.output, refusal = NULL, build = NULL, fingerprint = NULL
    WHERE c.refusal IS NOT NULL OR (c.build IS NULL AND c.output = excluded.output) OR (c.number IS NULL AND run.status = 'stalled');
    RETURN FOUND;
END $$;

-- Supplies a value for a step of an unfinished run, and resumes the run.
CREATE OR REPLACE FUNCTION durable.supply_to_unfinished(run durable.runs, to_key text, value jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    -- A wait can have a value only in place of its failure, or of an earlier value that did not decode.
    PERFORM FROM durable.checkpoints WHERE workflow_id = run.id AND run_id = run.run_id AND key = to_key;
    PERFORM durable.refuse(format('%s is a wait that has not failed: send the signal, or act on the child', to_json(to_key)))
    WHERE NOT FOUND AND NOT durable.has_effect(to_key);
    IF NOT durable.supply_value(run.id, to_key, value) THEN
        PERFORM durable.refuse(format('the step %s has an outcome already: fork the run from there to have another', to_json(to_key)));
    END IF;
    IF run.started_at IS NOT NULL THEN
        PERFORM durable.resume_run(run.id, run.name, NULL, NULL);
        -- A pass that holds the run may be about to suspend it. The wake makes sure that the run is due again.
        INSERT INTO durable.wakes (workflow_id, origin, cause) VALUES (run.id, run.origin, '@supply');
    END IF;
END $$;

-- Why the run's state does not allow this action, or null if it does.
CREATE OR REPLACE FUNCTION durable.why_not(action text, run durable.runs) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN action IN ('delete', 'fork', 'tag', 'untag') OR (action IN ('retry', 'supply') AND run.status IN ('failed', 'cancelled')) THEN NULL
        WHEN action = 'retry' AND run.status = 'stalled' THEN 'it is stalled, and has not failed: resume it'
        WHEN action = 'retry' THEN 'it is ' || run.status || ', and has not failed'
        WHEN action = 'resume' AND run.status = 'failed' THEN 'it has failed: retry it'
        WHEN run.finished_at IS NOT NULL THEN 'it has finished as ' || run.status
        WHEN action = 'request' AND run.status = 'stalled' THEN 'it is stalled, and could not answer: resume it first'
        WHEN action = 'resume' AND run.token IS NOT NULL THEN 'a worker holds it'
        WHEN action = 'resume' AND run.offered_as = '@paused' AND run.status <> 'stalled' THEN 'it is paused: unpause it'
        WHEN action = 'pause' AND run.offered_as = '@paused' THEN 'it is paused already'
        WHEN action = 'unpause' AND run.offered_as IS DISTINCT FROM '@paused' THEN 'this run has not been paused'
    END
$$;

-- The same, with the reasons that take a look at the run's other rows.
CREATE OR REPLACE FUNCTION durable.refusal_of(action text, run durable.runs) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    refusal constant text := durable.why_not(action, run);
BEGIN
    IF refusal IS NULL AND action = 'cancel' THEN
        PERFORM FROM durable.messages WHERE workflow_id = run.id AND origin = run.origin AND name = '@cancel' AND takers > 0;
        RETURN CASE WHEN FOUND THEN 'it has had a cancellation, and gets no second one: let it end, or terminate it' END;
    ELSIF refusal IS NULL AND action = 'interrupt' THEN
        PERFORM FROM durable.long_attempts WHERE workflow_id = run.id AND worker = run.worker;
        RETURN CASE WHEN NOT FOUND THEN 'no step of it has been running for over a second' END;
    END IF;
    RETURN refusal;
END $$;

-- The actions that the run would refuse whatever their arguments, each with the reason.
CREATE OR REPLACE FUNCTION durable.refusals(wanted text) RETURNS jsonb LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    run     durable.runs;
    action  text;
    refused jsonb := '{}';
BEGIN
    SELECT * INTO run FROM durable.runs WHERE id = wanted;
    FOREACH action IN ARRAY '{resume, retry, supply, signal, request, pause, unpause, interrupt, cancel, terminate}'::text[] LOOP
        refused := refused || jsonb_build_object(action, durable.refusal_of(action, run));
    END LOOP;
    RETURN jsonb_strip_nulls(refused);
END $$;

-- Carries out an action and records it, or raises DR003 with the reason why it cannot. Returns the id of the fork, if it makes one, and
-- what runs again. For a fork, any `value` but null means to go ahead even though compensations have run.
--
-- A dry run is rolled back afterwards. It ends no run, because that may end the run's transactions, which a rollback would not undo.
CREATE OR REPLACE FUNCTION durable.carry_out(
    act durable.interventions, run durable.runs, value jsonb, is_dry_run boolean, OUT fork_id text, OUT listed jsonb[]
) LANGUAGE plpgsql AS $$
BEGIN
    CASE act.action
    WHEN 'resume' THEN
        PERFORM durable.resume_run(run.id, run.name, NULL, NULL);
        PERFORM FROM durable.results WHERE workflow_id = run.id AND run_id = run.run_id AND error->>'kind' = 'superseded';
        PERFORM durable.refuse('a later start has superseded it: resume that one') WHERE FOUND;
    WHEN 'retry' THEN
        listed := durable.retry_with(run, NULL, NULL);
    WHEN 'supply' THEN
        IF run.finished_at IS NOT NULL THEN
            listed := durable.retry_with(run, act.subject, value);
        ELSE
            PERFORM durable.supply_to_unfinished(run, act.subject, value);
        END IF;
    WHEN 'fork' THEN
        IF act.related_id IS NULL THEN
            PERFORM durable.refuse(reason) FROM durable.forked_as(run.id) AS reason WHERE reason IS NOT NULL;
            act.related_id := run.id || '-fork';
        END IF;
        PERFORM durable.refuse('its id is too long to make another from: give the fork one') WHERE octet_length(act.related_id) > 1024;
        PERFORM durable.check_takeover(run) WHERE run.finished_at IS NULL;
        listed := durable.make_fork(run, act.subject, act.related_id, value IS NOT NULL);
        PERFORM durable.terminate(run.id, run.origin) WHERE run.finished_at IS NULL AND NOT is_dry_run;
        PERFORM durable.note_intervention((act.related_id, act.id, 'start', act.subject, run.id, act.operator, act.reason, NULL));
    WHEN 'signal' THEN
        PERFORM durable.post(run.id, run.origin, act.subject, value, NULL, NULL);
    WHEN 'request' THEN
        PERFORM durable.post(run.id, run.origin, act.subject || ' (request)', value, NULL, '@auto:' || act.id);
    WHEN 'cancel' THEN
        PERFORM durable.post(run.id, run.origin, '@cancel', NULL, NULL, NULL);
    WHEN 'pause', 'unpause' THEN
        PERFORM durable.set_paused(run, act.action = 'pause');
    WHEN 'interrupt' THEN
        PERFORM durable.interrupt(run, act.subject);
    WHEN 'tag', 'untag' THEN
        BEGIN
            PERFORM durable.tag_workflow(run.id, jsonb_build_object(act.subject, value));
        EXCEPTION WHEN invalid_parameter_value THEN
            PERFORM durable.refuse(replace(SQLERRM, 'cannot tag the run: ', ''));
        END;
    WHEN 'terminate' THEN
        IF NOT is_dry_run AND NOT durable.terminate(run.id, run.origin) THEN
            PERFORM durable.post(run.id, run.origin, '@terminate', NULL, NULL, NULL);
        END IF;
    WHEN 'delete' THEN
        IF NOT is_dry_run AND NOT durable.delete_run(run.id, run.origin) THEN
            RAISE EXCEPTION 'the run is locked' USING ERRCODE = 'lock_not_available';
        END IF;
    END CASE;
    IF NOT durable.note_intervention(act) THEN
        RAISE EXCEPTION 'an earlier try has just committed' USING ERRCODE = 'serialization_failure';
    END IF;
    fork_id := act.related_id;
END $$;

-- The entry point for an action on one run. Returns why the action was refused, if it was, or no row if there is no such run. A bulk
-- action also gives `statuses` and `created_before`, which the run must still match. `redone` lists what runs again, as JSON.
-- An action whose id is recorded already is a repeat, and changes nothing.
--
-- A dry run takes the action too and then rolls it back, so that it is refused for the same reasons and lists the same.
CREATE OR REPLACE FUNCTION durable.act_on_run(
    act durable.interventions, value jsonb, statuses text[], created_before timestamptz, is_dry_run boolean
) RETURNS TABLE (refusal text, fork_id text, redone jsonb, is_repeat boolean) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    run durable.runs;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('durable.interventions'), hashtext(act.id::text));
    SELECT related_id INTO fork_id FROM durable.interventions WHERE workflow_id = act.workflow_id AND id = act.id;
    is_repeat := FOUND;
    IF is_repeat THEN
        RETURN NEXT;
        RETURN;
    END IF;
    PERFORM durable.lock_shard(act.workflow_id);
    SELECT * INTO run FROM durable.runs WHERE id = act.workflow_id;
    IF run.finished_at IS NOT NULL THEN
        -- A finished run is locked, so that it is neither retried nor deleted meanwhile.
        SELECT * INTO run FROM durable.runs WHERE id = act.workflow_id FOR UPDATE;
    ELSIF act.action = 'fork' AND NOT is_dry_run AND run.id IS NOT NULL THEN
        -- An unfinished one must record nothing that its fork would lack. If its tx steps hold the lock, they are ended, and so run again.
        PERFORM FROM durable.runs WHERE id = act.workflow_id FOR UPDATE SKIP LOCKED;
        IF NOT FOUND THEN
            BEGIN
                PERFORM durable.end_transactions(ARRAY[durable.mark_of(run.id)]);
            EXCEPTION WHEN insufficient_privilege THEN
                -- This role must wait for them.
            END;
        END IF;
        SELECT * INTO run FROM durable.runs WHERE id = act.workflow_id FOR UPDATE;
    END IF;
    IF run.id IS NULL OR run.created_at >= created_before THEN
        RETURN;
    END IF;
    refusal := CASE
        WHEN run.status <> ALL (statuses) THEN 'it is ' || run.status || ' by now'
        WHEN created_before IS NOT NULL AND act.action IN ('retry', 'supply', 'fork') AND run.finished_at IS NOT NULL AND run.tie <> 'detached'
            THEN format('its parent %s has been told of its end: act on the parent, or on this run by its id', to_json(run.parent_id))
        WHEN created_before IS NOT NULL AND act.action = 'fork' AND run.finished_at IS NULL AND statuses IS NULL
            THEN format('it is %s, and a fork would stop it: give that status in the filter, or the run''s id', run.status)
        ELSE durable.refusal_of(act.action, run)
    END;
    IF refusal IS NULL THEN
        BEGIN
            SELECT done.fork_id, to_jsonb(done.listed) INTO fork_id, redone FROM durable.carry_out(act, run, value, is_dry_run) AS done;
            IF is_dry_run THEN
                RAISE EXCEPTION 'a dry run' USING ERRCODE = 'DR004';
            END IF;
        EXCEPTION
            WHEN SQLSTATE 'DR003' THEN refusal := SQLERRM;
            WHEN SQLSTATE 'DR004' THEN NULL;
        END;
    END IF;
    RETURN NEXT;
END $$;

-- What clients of format 1 call.
CREATE OR REPLACE FUNCTION durable.intervene(
    act durable.interventions, value jsonb, statuses text[], created_before timestamptz, is_dry_run boolean
) RETURNS TABLE (refusal text, fork_id text) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT a.refusal, a.fork_id FROM durable.act_on_run(act, value, statuses, created_before, is_dry_run) a;
END $$;

-- Starts a run, and records which operator did. `found_id` and `difference` are as for queue_run, and `is_new` says
-- whether this start created the run.
CREATE OR REPLACE FUNCTION durable.start_by_hand(
    run durable.new_run, by_whom text, why text, OUT found_id text, OUT difference text, OUT is_new boolean
) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
BEGIN
    SELECT * INTO found_id, difference FROM durable.queue_run(run);
    PERFORM FROM durable.runs WHERE id = run.id AND origin = run.run_id;
    is_new := FOUND;
    IF is_new THEN
        PERFORM durable.note_intervention((run.id, run.run_id, 'start', NULL, NULL, by_whom, why, NULL));
    END IF;
END $$;

-- Completes a callback, and records on its run which operator did. Returns what send_completion does.
CREATE OR REPLACE FUNCTION durable.complete_by_hand(given text, payload jsonb, failure jsonb, by_whom text, why text) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    done record;
BEGIN
    SELECT * INTO done FROM durable.send_completion(given, payload, failure);
    IF done.sent = 'sent' THEN
        PERFORM durable.note_intervention((done.to_id, gen_random_uuid(), 'complete', key, NULL, by_whom, why, NULL))
        FROM durable.callbacks WHERE token = given;
    END IF;
    RETURN done.sent;
END $$;
