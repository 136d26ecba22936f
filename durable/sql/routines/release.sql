-- The fenced writes that end a pass: finish_runs and release_runs. record.sql explains their arguments and verdicts.

-- Clearing the token makes the fence refuse any write that such a pass still has on its way.
CREATE OR REPLACE FUNCTION durable.store_results(
    ids text[], run_ids uuid[], tokens bigint[], statuses text[], outputs text[], errors text[], is_alone boolean
) RETURNS text[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    held    bigint[];
    related bigint[];
BEGIN
    SELECT coalesce(array_agg(token) FILTER (WHERE (is_related AND is_alone) IS NOT TRUE), '{}'), array_agg(token) FILTER (WHERE is_related)
    INTO held, related
    FROM (
        SELECT token, limit_key IS NOT NULL OR tie IS NOT NULL OR slot_of IS NOT NULL OR CASE
            WHEN durable.is_distributed() THEN durable.has_started_children(id)
            ELSE (SELECT true FROM durable.runs
                  WHERE parent_origin = r.origin AND tie IN ('attached', 'shielded') AND finished_at IS NULL LIMIT 1)
        END AS is_related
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
    RETURN durable.verdicts(ids, tokens, held, related);
END $$;

-- Ends the passes of runs that have finished, and stores their results.
CREATE OR REPLACE FUNCTION durable.finish_runs(ids text[], run_ids uuid[], tokens bigint[], statuses text[], outputs text[], errors text[])
RETURNS text[] LANGUAGE plpgsql STRICT
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    verdicts text[] := durable.store_results(ids, run_ids, tokens, statuses, outputs, errors, false);
    related  text[];
BEGIN
    SELECT array_agg(id) INTO related FROM (SELECT unnest(ids), unnest(verdicts)) AS w (id, verdict)
    WHERE verdict = 'related' OR verdict = 'written' AND (SELECT true FROM durable.rate_turns WHERE workflow_id = w.id LIMIT 1);
    IF related IS NOT NULL THEN
        PERFORM durable.note_key_changes(related), durable.tell_family(related, '@cancel');
    END IF;
    RETURN array_replace(verdicts, 'related', 'written');
END $$;

CREATE OR REPLACE FUNCTION durable.store_releases(
    ids text[], tokens bigint[], statuses text[], delays interval[], wakes_seen bigint[], stalls text[], misfit_builds text[],
    waits text[], is_alone boolean
) RETURNS text[] LANGUAGE plpgsql STRICT AS $$
DECLARE
    held    bigint[];
    related bigint[];
BEGIN
    SELECT coalesce(array_agg(token) FILTER (WHERE NOT (is_related AND is_alone)), '{}'), array_agg(token) FILTER (WHERE is_related)
    INTO held, related
    FROM (
        SELECT token, limit_key IS NOT NULL OR stalls[array_position(tokens, token)] IS NOT NULL AS is_related
        FROM durable.runs WHERE id = ANY (ids) AND token + 0 = ANY (tokens)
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
    WHERE id = ANY (ids) AND token + 0 = ANY (held);
    RETURN durable.verdicts(ids, tokens, held, related);
END $$;

-- Ends the passes of runs that have not finished, and leaves each run queued, suspended, stalled or handed off.
CREATE OR REPLACE FUNCTION durable.release_runs(
    ids text[], tokens bigint[], statuses text[], delays interval[], wakes_seen bigint[], stalls text[], misfit_builds text[],
    waits text[]
) RETURNS text[] LANGUAGE plpgsql STRICT
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    verdicts   text[] := durable.store_releases(ids, tokens, statuses, delays, wakes_seen, stalls, misfit_builds, waits, false);
    mismatched text[];
    stalled    text[];
    related    text[];
BEGIN
    IF 'related' = ANY (verdicts) THEN
        SELECT array_agg(id) FILTER (WHERE build IS NOT NULL), array_agg(id) FILTER (WHERE build IS NULL AND stall IS NOT NULL), array_agg(id)
        INTO mismatched, stalled, related
        FROM unnest(ids, verdicts, misfit_builds, stalls) AS w (id, verdict, build, stall) WHERE verdict = 'related';
        PERFORM durable.offer_runs(mismatched), durable.note_stalls(stalled), durable.note_key_changes(related);
    END IF;
    RETURN array_replace(verdicts, 'related', 'written');
END $$;
