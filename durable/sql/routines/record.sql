-- The fenced writes that a worker sends in batches: write_checkpoints, write_attempts, finish_runs and release_runs.
-- Each takes parallel arrays, and returns a verdict for each write in order: 'written', 'duplicate', 'busy' (the run's
-- row is locked, so try again) or 'lost' (the token is stale). An empty array means that all were written.
--
-- A token belongs to only one run, so matching the ids and the tokens as two sets is the same as matching them in
-- pairs. `token + 0` keeps the planner from probing the index with every combination of the two.

-- Checks the fences of these runs, and blocks their takeover until the transaction ends. Returns the tokens of the runs
-- that it locked, which leaves out those that are busy or lost.
CREATE OR REPLACE FUNCTION durable.hold_runs(ids text[], tokens bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT token FROM durable.runs WHERE id = ANY (ids) AND token + 0 = ANY (tokens)
        FOR KEY SHARE SKIP LOCKED
    );
END $$;

-- The verdict for a write whose run could not be locked.
CREATE OR REPLACE FUNCTION durable.why_not_held(held_id text, held_token bigint) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM durable.runs WHERE id = held_id AND token = held_token;
    RETURN CASE WHEN FOUND THEN 'busy' ELSE 'lost' END;
END $$;

-- The verdict for each of these checkpoints. It must be called in the transaction that has just tried to insert them.
CREATE OR REPLACE FUNCTION durable.checkpoint_verdicts(ids text[], run_ids uuid[], tokens bigint[], keys text[], stamp timestamptz)
RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN why = 'lost' THEN why WHEN is_own THEN 'written' WHEN NOT is_own THEN 'duplicate' ELSE why END
        FROM (
            SELECT place, durable.why_not_held(w.id, w.token) AS why, (
                -- Transaction ids wrap around, so an old row can have this xmin too. The time tells them apart.
                SELECT c.xmin = pg_current_xact_id()::xid AND c.recorded_at = stamp
                FROM durable.checkpoints c WHERE (c.workflow_id, c.run_id, c.key) = (w.id, w.run_id, w.key)) AS is_own
            FROM unnest(ids, run_ids, tokens, keys) WITH ORDINALITY AS w (id, run_id, token, key, place) OFFSET 0
        ) AS judged ORDER BY place);
END $$;

-- Inserts checkpoints, and starts the children that they name. A key that has a checkpoint already keeps it.
CREATE OR REPLACE FUNCTION durable.write_checkpoints(
    ids text[], run_ids uuid[], tokens bigint[], builds text[], keys text[], attempts integer[], took interval[],
    numbers bigint[], outputs text[], errors text[], refusals text[], fingerprints bigint[], seens bigint[],
    messages bigint[], children text[], child_inputs text[]
) RETURNS text[] LANGUAGE plpgsql STRICT
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    stamp    timestamptz := durable.now();
    written  bigint;
    verdicts text[] := '{}';
    took_one record;
BEGIN
    INSERT INTO durable.checkpoints
        (workflow_id, run_id, key, number, output, error, refusal, fingerprint, seen, message,
         build, attempt, started_at, recorded_at)
    SELECT id, run_id, key, number, output::jsonb, error::jsonb, refusal, fingerprint, seen, message,
           build, attempt, stamp - duration, stamp
    FROM (
        SELECT unnest(ids), unnest(run_ids), unnest(tokens), unnest(builds), unnest(keys), unnest(attempts), unnest(took),
               unnest(numbers), unnest(outputs), unnest(errors), unnest(refusals), unnest(fingerprints), unnest(seens),
               unnest(messages)
    ) AS w (id, run_id, token, build, key, attempt, duration, number, output, error, refusal, fingerprint, seen, message)
    WHERE token = ANY (ARRAY(
        SELECT token FROM durable.runs WHERE id = ANY (ids) AND token + 0 = ANY (tokens) FOR KEY SHARE SKIP LOCKED))
    ON CONFLICT DO NOTHING;
    GET DIAGNOSTICS written = ROW_COUNT;
    IF written < cardinality(ids) THEN
        verdicts := durable.checkpoint_verdicts(ids, run_ids, tokens, keys, stamp);
    END IF;

    -- If a checkpoint receives a message or starts a child, that commits together with it.
    IF cardinality(array_remove(messages, NULL)) > 0 THEN
        FOR took_one IN
            SELECT id, message, count(*) AS times FROM unnest(ids, messages, verdicts) AS w (id, message, verdict)
            WHERE message IS NOT NULL AND coalesce(verdict, 'written') = 'written' GROUP BY id, message
        LOOP
            UPDATE durable.messages SET takers = takers + took_one.times
            WHERE workflow_id = took_one.id AND id = took_one.message;
        END LOOP;
    END IF;
    IF cardinality(array_remove(children, NULL)) > 0 THEN
        PERFORM durable.start_children(ids, outputs, children, child_inputs, verdicts);
    END IF;
    RETURN verdicts;
END $$;

-- A cheaper write_checkpoints for a single step's result, which is most of what a lightly loaded engine writes. Returns
-- false if it wrote nothing, in which case the caller uses write_checkpoints to learn why.
CREATE OR REPLACE FUNCTION durable.write_checkpoint(
    held_id text, held_token bigint, new_build text, new_key text, new_attempt integer, took interval,
    new_number bigint, new_output text, new_fingerprint bigint, new_seen bigint
) RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET lock_timeout = '50ms' AS $$
BEGIN
    INSERT INTO durable.checkpoints
        (workflow_id, run_id, key, number, output, fingerprint, seen, build, attempt, started_at, recorded_at)
    SELECT id, run_id, new_key, new_number, new_output::jsonb, new_fingerprint, new_seen,
           new_build, new_attempt, durable.now() - took, durable.now()
    FROM durable.runs
    WHERE id = held_id AND token = held_token
      -- The next two conditions do what begin_marked does.
      AND pg_catalog.pg_advisory_xact_lock_shared(worker) IS NOT NULL
      AND CASE WHEN pg_catalog.current_setting('synchronous_commit') = 'off'
               THEN pg_catalog.set_config('synchronous_commit', 'on', true) IS NOT NULL ELSE true END
    FOR KEY SHARE SKIP LOCKED
    ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;

-- Inserts a child run for each written checkpoint that starts one. The checkpoint's output is the child's id.
-- `children` has each child's options as JSON, and the queue, limit key and priority default to the parent's.
CREATE OR REPLACE FUNCTION durable.start_children(ids text[], outputs text[], children text[], payloads text[], verdicts text[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH wanted AS MATERIALIZED (
        SELECT w.output::jsonb #>> '{}' AS id, gen_random_uuid() AS run_id, w.input, w.parent_id, parent.origin,
               c.name, c.tie, c.trace, c.tags, placed.*, coalesce(c.priority, parent.priority) AS priority,
               CASE WHEN c.tie <> 'detached'
                         AND (parent.slot_of IS NOT NULL OR (SELECT keeps_slots FROM durable.queue_rules WHERE name = placed.queue))
                    THEN durable.slot_to_borrow(parent.id, parent.origin, placed.queue, placed.limit_key) END AS slot_of
        FROM unnest(ids, outputs, children, payloads, verdicts) AS w (parent_id, output, child, input, verdict),
             jsonb_to_record(w.child::jsonb) AS c (name text, tie text, queue text, limit_key text, priority smallint, trace text, tags jsonb),
             LATERAL (SELECT * FROM durable.runs WHERE id = w.parent_id LIMIT 1) AS parent,
             LATERAL (SELECT coalesce(c.queue, parent.queue) AS queue, coalesce(c.limit_key, parent.limit_key) AS limit_key) AS placed
        WHERE w.child IS NOT NULL AND coalesce(verdict, 'written') = 'written'
    ), inserted AS (
        INSERT INTO durable.runs
            (id, run_id, origin, name, queue, limit_key, priority, stage, slot_of, status, due_at, created_at,
             parent_id, parent_origin, tie, trace)
        SELECT id, run_id, run_id, name, queue, limit_key, priority, CASE WHEN slot_of IS NULL THEN 'new' ELSE 'borrowing' END,
               slot_of, 'queued', durable.now(), durable.now(), parent_id, origin, tie, trace
        FROM wanted
    ), noted AS (
        INSERT INTO durable.key_changes (queue, limit_key, rank)
        SELECT DISTINCT queue, limit_key, -priority FROM wanted WHERE limit_key IS NOT NULL AND slot_of IS NULL
    ), tagged AS (
        INSERT INTO durable.tag_values (workflow_id, origin, key, set_at, id, value, created_at)
        SELECT id, run_id, key, '-infinity', run_id, value, durable.now() FROM wanted, jsonb_each_text(tags)
    )
    INSERT INTO durable.inputs (workflow_id, run_id, input) SELECT id, run_id, input::jsonb FROM wanted;
END $$;

-- Records failed attempts at steps, each with the time of the next attempt. The attempt 0 is a look or a heartbeat (see polling.sql
-- and heartbeats.sql).
CREATE OR REPLACE FUNCTION durable.write_attempts(
    ids text[], run_ids uuid[], tokens bigint[], builds text[], keys text[], attempts integer[], took interval[],
    errors text[], delays interval[]
) RETURNS text[] LANGUAGE plpgsql STRICT
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    held bigint[] := durable.hold_runs(ids, tokens);
BEGIN
    INSERT INTO durable.failed_attempts (workflow_id, run_id, key, attempt, error, build, started_at, failed_at, retry_at)
    SELECT id, run_id, key, attempt, error::jsonb, build, durable.now() - duration, durable.now(), durable.now() + delay
    FROM unnest(ids, run_ids, tokens, builds, keys, attempts, took, errors, delays)
        AS w (id, run_id, token, build, key, attempt, duration, error, delay)
    WHERE token = ANY (held) AND attempt > 0
    ON CONFLICT DO NOTHING; -- the same write, sent again after its reply was lost
    IF 0 = ANY (attempts) THEN
        PERFORM CASE WHEN error::jsonb ? 'cursor' THEN durable.note_heartbeat(id, run_id, key, build, error::jsonb, duration)
                     ELSE durable.note_look(id, run_id, key, build, error::jsonb, duration, delay) END
        FROM unnest(ids, run_ids, tokens, builds, keys, attempts, took, errors, delays)
            AS w (id, run_id, token, build, key, attempt, duration, error, delay)
        WHERE token = ANY (held) AND attempt = 0;
    END IF;
    RETURN durable.verdicts(ids, tokens, held);
END $$;

-- Ends the passes of runs that have finished, and stores their results. Clearing the token makes the fence refuse any
-- write that such a pass still has on its way.
CREATE OR REPLACE FUNCTION durable.finish_runs(ids text[], run_ids uuid[], tokens bigint[], statuses text[], outputs text[], errors text[])
RETURNS text[] LANGUAGE plpgsql STRICT
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    held    bigint[];
    related text[];
BEGIN
    SELECT coalesce(array_agg(token), '{}'), array_agg(id) FILTER (WHERE is_related) INTO held, related
    FROM (
        SELECT id, token, limit_key IS NOT NULL OR tie IS NOT NULL OR slot_of IS NOT NULL
            OR (SELECT true FROM durable.runs
                WHERE parent_origin = r.origin AND tie IN ('attached', 'shielded') AND finished_at IS NULL LIMIT 1)
            OR (SELECT true FROM durable.rate_turns WHERE workflow_id = r.id LIMIT 1) AS is_related
        FROM durable.runs r WHERE id = ANY (ids) AND token + 0 = ANY (tokens)
        FOR UPDATE SKIP LOCKED
    ) AS locked;

    UPDATE durable.runs
    SET status = statuses[array_position(tokens, token)], finished_at = durable.now(), worker = NULL, token = NULL,
        refused_by = NULL, crashes = 0, on_trial = false
    WHERE id = ANY (ids) AND token + 0 = ANY (held);
    INSERT INTO durable.results (workflow_id, run_id, output, error)
    SELECT id, run_id, output::jsonb, error::jsonb
    FROM (SELECT unnest(ids), unnest(run_ids), unnest(tokens), unnest(outputs), unnest(errors)) AS w (id, run_id, token, output, error)
    WHERE token = ANY (held);
    IF related IS NOT NULL THEN
        PERFORM durable.note_key_changes(related), durable.tell_family(related, '@cancel');
    END IF;
    IF cardinality(held) = cardinality(ids) THEN
        RETURN '{}';
    END IF;
    RETURN durable.verdicts(ids, tokens, held);
END $$;

-- Ends the passes of runs that have not finished, and leaves each run queued, suspended, stalled or handed off.
CREATE OR REPLACE FUNCTION durable.release_runs(
    ids text[], tokens bigint[], statuses text[], delays interval[], wakes_seen bigint[], stalls text[], misfit_builds text[],
    waits text[]
) RETURNS text[] LANGUAGE plpgsql STRICT
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    held_ids text[];
    keyed    text[];
    held     bigint[];
BEGIN
    SELECT coalesce(array_agg(id), '{}'), coalesce(array_agg(token), '{}'), array_agg(id) FILTER (WHERE limit_key IS NOT NULL)
    INTO held_ids, held, keyed
    FROM (
        SELECT id, token, limit_key FROM durable.runs WHERE id = ANY (ids) AND token + 0 = ANY (tokens)
        FOR UPDATE SKIP LOCKED
    ) AS locked;

    UPDATE durable.runs r
    SET (status, stall, awaits, due_at, refused_by, crashes) = (
            SELECT CASE WHEN r.wakes <> wakes_seen[place] THEN 'queued' ELSE statuses[place] END, stalls[place],
                   -- The last waits stay when the run goes on. After an edit, they tell a replay where the run stood.
                   CASE WHEN statuses[place] = 'waiting' THEN waits[place] ELSE r.awaits END,
                   CASE
                       -- The run was woken after the pass last read its inbox, so it must not be suspended.
                       WHEN r.wakes <> wakes_seen[place] THEN durable.now()
                       -- A run that is released as queued goes before those that were started after it.
                       WHEN statuses[place] = 'queued' THEN r.created_at
                       ELSE durable.now() + delays[place]
                   END,
                   CASE WHEN misfit_builds[place] IS NOT NULL
                        THEN hashtextextended(misfit_builds[place], 0) || r.refused_by[:63] END,
                   CASE WHEN r.crashes = 0 THEN 0 WHEN durable.records_of(r.id, r.run_id) = r.progress THEN r.crashes ELSE 0 END
            FROM array_position(tokens, r.token) AS place
        ),
        worker = NULL, token = NULL, on_trial = false
    WHERE id = ANY (held_ids);
    IF cardinality(array_remove(misfit_builds, NULL)) > 0 THEN
        PERFORM durable.offer_runs(ARRAY(
            SELECT id FROM unnest(ids, tokens, misfit_builds) AS w (id, token, build) WHERE token = ANY (held) AND build IS NOT NULL));
    END IF;
    IF 'stalled' = ANY (statuses) THEN
        PERFORM durable.note_stall(id, name) FROM durable.runs WHERE id = ANY (held_ids) AND status || '' = 'stalled';
    END IF;
    IF keyed IS NOT NULL THEN
        PERFORM durable.note_key_changes(keyed);
    END IF;
    RETURN durable.verdicts(ids, tokens, held);
END $$;

-- The verdict for each write, given the tokens of the runs that were locked.
CREATE OR REPLACE FUNCTION durable.verdicts(ids text[], tokens bigint[], held bigint[]) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN token = ANY (held) THEN 'written' ELSE durable.why_not_held(id, token) END
        FROM unnest(ids, tokens) WITH ORDINALITY AS w (id, token, place) ORDER BY place
    );
END $$;
