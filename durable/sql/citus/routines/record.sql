-- The writes of a batch, one run at a time. They still share a commit.

-- Returns 'written' if it has locked the run's row, and otherwise why not.
CREATE OR REPLACE FUNCTION durable.try_hold(held_id text, held_token bigint) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM durable.runs WHERE id = held_id AND token = held_token FOR KEY SHARE SKIP LOCKED;
    RETURN CASE WHEN FOUND THEN 'written' ELSE durable.why_not_held(held_id, held_token) END;
END $$;

CREATE OR REPLACE FUNCTION durable.insert_runs(
    ids text[], run_ids uuid[], names text[], queues text[], limit_keys text[], priorities smallint[],
    payloads text[], workers bigint[], traces text[]
) RETURNS bigint[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    moment   timestamptz := durable.now();
    governed text[] := ARRAY(SELECT name FROM durable.queue_rules WHERE name = ANY (queues) AND governs_all);
    unpaused text[] := durable.unpaused(names);
    w        record;
    tokens   bigint[];
BEGIN
    FOR w IN
        SELECT *, CASE WHEN worker IS NOT NULL AND limit_key IS NULL AND queue <> ALL (governed) AND name = ANY (unpaused)
                       THEN nextval('durable.tokens') END AS token
        FROM unnest(ids, run_ids, names, queues, limit_keys, priorities, payloads, workers, traces)
            AS given (id, run_id, name, queue, limit_key, priority, input, worker, trace)
    LOOP
        IF w.token IS NULL THEN
            INSERT INTO durable.runs (id, run_id, origin, name, queue, limit_key, priority, status, due_at, created_at, trace)
            VALUES (w.id, w.run_id, w.run_id, w.name, w.queue, w.limit_key, w.priority, 'queued', moment, moment, w.trace)
            ON CONFLICT (id) DO NOTHING;
        ELSE
            INSERT INTO durable.runs
                (id, run_id, origin, name, queue, priority, stage, status, worker, token, created_at, started_at, trace)
            VALUES (w.id, w.run_id, w.run_id, w.name, w.queue, w.priority, 'begun', 'running', w.worker, w.token, moment, moment, w.trace)
            ON CONFLICT (id) DO NOTHING;
        END IF;
        tokens := tokens || CASE WHEN FOUND THEN coalesce(w.token, 0) END;
        IF FOUND THEN
            INSERT INTO durable.inputs (workflow_id, run_id, input) VALUES (w.id, w.run_id, w.input::jsonb);
        END IF;
    END LOOP;
    RETURN tokens;
END $$;

CREATE OR REPLACE FUNCTION durable.write_checkpoints(
    ids text[], run_ids uuid[], tokens bigint[], builds text[], keys text[], attempts integer[], took interval[],
    numbers bigint[], outputs text[], errors text[], refusals text[], fingerprints bigint[], seens bigint[],
    messages bigint[], children text[], child_inputs text[]
) RETURNS text[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    moment   timestamptz := durable.now();
    w        record;
    verdict  text;
    verdicts text[];
    judged   jsonb := '{}';
BEGIN
    FOR w IN
        SELECT * FROM unnest(ids, run_ids, tokens, builds, keys, attempts, took, numbers, outputs, errors, refusals,
                             fingerprints, seens, messages, children, child_inputs)
            AS given (id, run_id, token, build, key, attempt, duration, number, output, error, refusal,
                      fingerprint, seen, message, child, child_input)
    LOOP
        -- Once for each run, whose writes go together or not at all.
        verdict := coalesce(judged->>w.token::text, durable.try_hold(w.id, w.token));
        judged := judged || jsonb_build_object(w.token, verdict);
        IF verdict = 'written' THEN
            INSERT INTO durable.checkpoints
                (workflow_id, run_id, key, number, output, error, refusal, fingerprint, seen, message,
                 build, attempt, started_at, recorded_at)
            VALUES (w.id, w.run_id, w.key, w.number, w.output::jsonb, w.error::jsonb, w.refusal, w.fingerprint, w.seen, w.message,
                    w.build, w.attempt, moment - w.duration, moment)
            ON CONFLICT DO NOTHING;
            IF NOT FOUND THEN
                verdict := 'duplicate';
            ELSIF w.message IS NOT NULL THEN
                UPDATE durable.messages SET takers = takers + 1 WHERE workflow_id = w.id AND id = w.message;
            ELSIF w.child IS NOT NULL THEN
                PERFORM durable.start_child(w.id, w.output::jsonb #>> '{}', w.child::jsonb, w.child_input::jsonb);
            END IF;
        END IF;
        verdicts := verdicts || verdict;
    END LOOP;
    RETURN verdicts;
END $$;

CREATE OR REPLACE FUNCTION durable.write_checkpoint(
    held_id text, held_token bigint, new_build text, new_key text, new_attempt integer, took interval,
    new_number bigint, new_output text, new_fingerprint bigint, new_seen bigint
) RETURNS boolean LANGUAGE sql RETURN false;

CREATE OR REPLACE FUNCTION durable.start_child(of_id text, child_id text, child jsonb, child_input jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    parent durable.runs;
    run    durable.runs := jsonb_populate_record(NULL::durable.runs, child);
BEGIN
    SELECT * INTO parent FROM durable.runs WHERE id = of_id;
    run.run_id := gen_random_uuid();
    run.queue := coalesce(run.queue, parent.queue);
    run.limit_key := coalesce(run.limit_key, parent.limit_key);
    run.priority := coalesce(run.priority, parent.priority);
    IF run.tie <> 'detached' AND (parent.slot_of IS NOT NULL OR (SELECT keeps_slots FROM durable.queue_rules WHERE name = run.queue)) THEN
        run.slot_of := durable.slot_to_borrow(of_id, parent.origin, run.queue, run.limit_key);
    END IF;
    run.stage := CASE WHEN run.slot_of IS NULL THEN 'new' ELSE 'borrowing' END;
    INSERT INTO durable.runs
        (id, run_id, origin, name, queue, limit_key, priority, stage, slot_of, status, due_at, created_at,
         parent_id, parent_origin, tie, trace)
    VALUES (child_id, run.run_id, run.run_id, run.name, run.queue, run.limit_key, run.priority, run.stage, run.slot_of, 'queued',
            durable.now(), durable.now(), of_id, parent.origin, run.tie, run.trace);
    INSERT INTO durable.inputs (workflow_id, run_id, input) VALUES (child_id, run.run_id, child_input);
    PERFORM durable.tag_new_run(child_id, run.run_id, child->'tags');
    PERFORM durable.commit_as_one();
END $$;

CREATE OR REPLACE FUNCTION durable.hold_runs(ids text[], tokens bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT token FROM unnest(ids, tokens) AS given (id, token) WHERE durable.try_hold(id, token) = 'written');
END $$;

CREATE OR REPLACE FUNCTION durable.finish_runs(
    ids text[], run_ids uuid[], tokens bigint[], statuses text[], outputs text[], errors text[]
) RETURNS text[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    w    record;
    run  durable.runs;
    held bigint[] := '{}';
BEGIN
    FOR w IN SELECT * FROM unnest(ids, tokens, statuses, outputs, errors) AS given (id, token, status, output, error) LOOP
        SELECT * INTO run FROM durable.runs WHERE id = w.id AND token = w.token FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        UPDATE durable.runs
        SET status = w.status, finished_at = durable.now(), worker = NULL, token = NULL, refused_by = NULL, crashes = 0, on_trial = false
        WHERE id = w.id;
        INSERT INTO durable.results (workflow_id, run_id, output, error) VALUES (w.id, run.run_id, w.output::jsonb, w.error::jsonb);
        PERFORM durable.tell_family(ARRAY[w.id], '@cancel');
        held := held || w.token;
    END LOOP;
    RETURN durable.verdicts(ids, tokens, held);
END $$;

CREATE OR REPLACE FUNCTION durable.release_runs(
    ids text[], tokens bigint[], statuses text[], delays interval[], wakes_seen bigint[], stalls text[], misfit_builds text[],
    waits text[]
) RETURNS text[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    w    record;
    run  durable.runs;
    held bigint[] := '{}';
BEGIN
    FOR w IN
        SELECT * FROM unnest(ids, tokens, statuses, delays, wakes_seen, stalls, misfit_builds, waits)
            AS given (id, token, status, delay, wakes, stall, misfit_build, awaits)
    LOOP
        SELECT * INTO run FROM durable.runs WHERE id = w.id AND token = w.token FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        run.status := CASE WHEN run.wakes <> w.wakes THEN 'queued' ELSE w.status END;
        run.due_at := CASE WHEN run.wakes <> w.wakes THEN durable.now() WHEN w.status = 'queued' THEN run.created_at
                           ELSE durable.now() + w.delay END;
        run.refused_by := CASE WHEN w.misfit_build IS NOT NULL THEN hashtextextended(w.misfit_build, 0) || run.refused_by[:63] END;
        run.crashes := CASE WHEN run.crashes = 0 THEN 0 WHEN durable.records_of(run.id, run.run_id) = run.progress THEN run.crashes ELSE 0 END;
        UPDATE durable.runs
        SET status = run.status, stall = w.stall, awaits = CASE WHEN w.status = 'waiting' THEN w.awaits ELSE run.awaits END,
            due_at = run.due_at, refused_by = run.refused_by,
            crashes = run.crashes, worker = NULL, token = NULL, on_trial = false
        WHERE id = w.id;
        IF w.misfit_build IS NOT NULL THEN
            PERFORM durable.offer_runs(ARRAY[w.id]);
        ELSIF run.status = 'stalled' THEN
            PERFORM durable.note_stall(w.id, run.name);
        END IF;
        held := held || w.token;
    END LOOP;
    RETURN durable.verdicts(ids, tokens, held);
END $$;
