-- The fenced writes that a worker sends in batches: write_checkpoints and write_attempts, and the two in release.sql.
-- Each takes parallel arrays, and returns a verdict for each write in order: 'written', 'duplicate', 'busy' (the run's
-- row is locked, so try again) or 'lost' (the token is stale).
--
-- The functions that begin with store_ are shard routines, which write only the runs' own rows. One of them may also say 'related':
-- the write concerns a parent, a child, a queue's limits or a stall too. With `is_alone` the caller cannot see to that, and nothing
-- has been written for the run.
--
-- A token belongs to only one run, so matching the ids and the tokens as two sets is the same as matching them in
-- pairs. `token + 0` keeps the planner from probing the index with every combination of the two.

-- Checks the fences of these runs, and blocks their takeover until the transaction ends. Returns the tokens of the runs
-- that it locked, which leaves out those that are busy or lost. A shard routine.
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

-- Inserts checkpoints. A key that has a checkpoint already keeps it.
CREATE OR REPLACE FUNCTION durable.store_checkpoints(
    ids text[], run_ids uuid[], tokens bigint[], builds text[], keys text[], attempts integer[], took interval[],
    numbers bigint[], outputs text[], errors text[], refusals text[], fingerprints bigint[], seens bigint[], messages bigint[]
) RETURNS text[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    stamp    timestamptz := durable.now();
    written  bigint;
    verdicts text[] := array_fill('written'::text, ARRAY[cardinality(ids)]);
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

    -- If a checkpoint receives a message, that commits together with it.
    IF cardinality(array_remove(messages, NULL)) > 0 THEN
        FOR took_one IN
            SELECT id, message, count(*) AS times FROM unnest(ids, messages, verdicts) AS w (id, message, verdict)
            WHERE message IS NOT NULL AND verdict = 'written' GROUP BY id, message
        LOOP
            UPDATE durable.messages SET takers = takers + took_one.times
            WHERE workflow_id = took_one.id AND id = took_one.message;
        END LOOP;
    END IF;
    RETURN verdicts;
END $$;

-- Inserts checkpoints, and starts the children that they name.
CREATE OR REPLACE FUNCTION durable.write_checkpoints(
    ids text[], run_ids uuid[], tokens bigint[], builds text[], keys text[], attempts integer[], took interval[],
    numbers bigint[], outputs text[], errors text[], refusals text[], fingerprints bigint[], seens bigint[],
    messages bigint[], children text[], child_inputs text[]
) RETURNS text[] LANGUAGE plpgsql STRICT
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    verdicts text[] := durable.store_checkpoints(
        ids, run_ids, tokens, builds, keys, attempts, took, numbers, outputs, errors, refusals, fingerprints, seens, messages);
BEGIN
    IF cardinality(array_remove(children, NULL)) > 0 THEN
        PERFORM durable.start_children(ids, outputs, children, child_inputs, verdicts);
    END IF;
    RETURN verdicts;
END $$;

-- Inserts the checkpoints of steps that have returned, in runs that the transaction has fenced. It fails with a unique violation if a key
-- has one already. That is rare, and ON CONFLICT would search the index twice for every row. A shard routine, which returns no rows.
CREATE OR REPLACE FUNCTION durable.store_outputs(
    ids text[], run_ids uuid[], builds text[], keys text[], attempts integer[], took interval[], numbers bigint[], outputs text[],
    fingerprints bigint[], seens bigint[]
) RETURNS SETOF boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    stamp timestamptz := durable.now();
BEGIN
    INSERT INTO durable.checkpoints (workflow_id, run_id, build, key, attempt, started_at, recorded_at, number, output, fingerprint, seen)
    SELECT unnest(ids), unnest(run_ids), unnest(builds), unnest(keys), unnest(attempts), stamp - unnest(took), stamp, unnest(numbers),
           unnest(outputs)::jsonb, unnest(fingerprints), unnest(seens);
END $$;

-- A cheaper begin_write and write_checkpoints for steps' results, which are most of what an engine writes. If it returns false or fails
-- with a unique violation, it has written nothing, and the caller uses write_checkpoints to learn why.
CREATE OR REPLACE FUNCTION durable.write_outputs(
    workers bigint[], tokens bigint[], ids text[], run_ids uuid[], builds text[], keys text[], attempts integer[], took interval[],
    numbers bigint[], outputs text[], fingerprints bigint[], seens bigint[]
) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
SET lock_timeout = '50ms' AS $$
DECLARE
    is_marked boolean := durable.begin_write(workers) IS NOT NULL;
BEGIN
    -- On Citus it would be dearer, because it visits each shard twice.
    IF durable.is_distributed() THEN
        RETURN false;
    ELSIF NOT tokens <@ durable.hold_runs(ids, tokens) THEN
        RETURN false;
    END IF;
    PERFORM FROM durable.store_outputs(ids, run_ids, builds, keys, attempts, took, numbers, outputs, fingerprints, seens);
    RETURN true;
END $$;

-- Cheaper still for a single step's result, as a lightly loaded engine writes them. It never fails for a key that has a checkpoint.
CREATE OR REPLACE FUNCTION durable.write_checkpoint(
    held_id text, held_token bigint, new_build text, new_key text, new_attempt integer, took interval,
    new_number bigint, new_output text, new_fingerprint bigint, new_seen bigint
) RETURNS boolean LANGUAGE plpgsql
SET enable_seqscan = off SET lock_timeout = '50ms' AS $$
BEGIN
    IF durable.is_distributed() THEN
        RETURN false;
    END IF;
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

-- Records failed attempts at steps, each with the time of the next attempt. The attempt 0 is a look or a heartbeat (see polling.sql
-- and heartbeats.sql). A shard routine.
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
    RETURN durable.verdicts(ids, tokens, held, NULL);
END $$;

-- The verdict for each write, given the tokens of the runs that were locked, and of those among them that are related.
CREATE OR REPLACE FUNCTION durable.verdicts(ids text[], tokens bigint[], held bigint[], related bigint[]) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    IF cardinality(held) = cardinality(ids) AND related IS NULL THEN
        RETURN array_fill('written'::text, ARRAY[cardinality(ids)]);
    END IF;
    RETURN ARRAY(
        SELECT CASE WHEN token = ANY (related) THEN 'related' WHEN token = ANY (held) THEN 'written' ELSE durable.why_not_held(id, token) END
        FROM unnest(ids, tokens) WITH ORDINALITY AS w (id, token, place) ORDER BY place
    );
END $$;
