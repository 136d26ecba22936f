-- Claiming runs. The entry points are claim_runs and resume_run, and ready_queues.sql explains how the next run is
-- found.
--
-- A claim locks a run's row FOR UPDATE, because it changes the token, which is a key column. With a weaker lock, the
-- update would still have to wait for any holder of KEY SHARE.

-- Claims these runs, which the caller has locked, and gives each a new fencing token. `fresh` lists those that have
-- never been claimed. `q` is their queue's limits, and is all null if no limit applies to them.
CREATE OR REPLACE FUNCTION durable.take_runs(claimant bigint, ids text[], fresh text[], q durable.queue_rules)
RETURNS SETOF durable.claim LANGUAGE plpgsql AS $$
BEGIN
    IF q.name IS NOT NULL THEN
        PERFORM durable.change_keeping(r) FROM durable.runs r
        WHERE id = ANY (ids) AND (stage = 'keeping') <> (durable.stage_when_claimed(q, stage, limit_key) = 'keeping');
    END IF;
    RETURN QUERY
    UPDATE durable.runs r
    SET status = 'running', due_at = NULL, was_due_at = due_at, worker = claimant,
        token = nextval('durable.tokens'), shown = 0, stall = NULL, offered_as = NULL,
        started_at = coalesce(started_at, durable.now()),
        stage = durable.stage_when_claimed(q, stage, limit_key),
        slot_of = CASE durable.stage_when_claimed(q, stage, limit_key) WHEN 'borrowing' THEN slot_of WHEN 'keeping' THEN origin END
    WHERE id = ANY (ids)
    RETURNING id, run_id, name, token, (
        SELECT i.input::text FROM durable.inputs i
        WHERE i.workflow_id = r.id AND i.run_id = r.run_id
          AND r.id = ANY (fresh) AND pg_column_size(i.input) < 2000
          AND NOT EXISTS (SELECT 1 FROM durable.checkpoints c WHERE c.workflow_id = r.id AND c.run_id = r.run_id)
    -- With EXISTS, a plan that was made while there were few messages would read those of all runs into a hash table.
    ), CASE WHEN (
        SELECT true FROM durable.messages m
        WHERE m.workflow_id = r.id AND m.origin = r.origin AND takers = 0 AND rejection IS NULL ORDER BY noticed LIMIT 1
    -- The pass also reads the inbox if the parent has a cancellation, which may not have reached this child yet.
    ) IS NULL AND (r.tie IS NULL OR (
        SELECT true FROM durable.messages m WHERE m.workflow_id = r.parent_id AND m.origin = r.parent_origin AND m.name = '@cancel' LIMIT 1
    ) IS NULL) THEN wakes END, parent_id IS NOT NULL, durable.micros(scheduled_for),
    q.name IS NOT NULL, durable.is_gated(q, stage, limit_key), crashes, trace,
    -- How long the run waited. That is unknown if it was released as queued, taken over or handed off, since its due
    -- time is then set to its creation time.
    CASE WHEN was_due_at <> created_at OR started_at = durable.now() THEN date_part('epoch', durable.now() - was_due_at) END;
    IF cardinality(ids) > coalesce(cardinality(fresh), 0) THEN
        PERFORM durable.release_children(r) FROM durable.runs r WHERE id = ANY (ids) AND holds_children;
    END IF;
END $$;

-- Claims up to `most` due runs from one ready queue whose runs need no slot of a limit key. `line` is its head.
CREATE OR REPLACE FUNCTION durable.claim_from(claimant bigint, line durable.key_fronts, most integer, q durable.queue_rules)
RETURNS SETOF durable.claim LANGUAGE plpgsql AS $$
DECLARE
    due   text[];
    fresh text[];
BEGIN
    SELECT array_agg(id), array_agg(id) FILTER (WHERE started_at IS NULL) INTO due, fresh
    FROM (
        SELECT id, started_at FROM durable.plain_runs
        WHERE name = line.name AND queue = line.queue AND priority = line.priority AND stage = line.stage
          AND due_at BETWEEN line.due_at AND durable.now()
        ORDER BY due_at LIMIT most
        FOR UPDATE SKIP LOCKED
    ) AS locked;
    IF due IS NOT NULL THEN
        RETURN QUERY SELECT * FROM durable.take_runs(claimant, due, fresh, q);
    END IF;
END $$;

-- The stages of the runs that the queue's overall limits allow to be claimed now, given `room` free slots.
CREATE OR REPLACE FUNCTION durable.open_stages(q durable.queue_rules, room bigint) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN q.paused THEN '{}'
        WHEN room <= 0 THEN '{keeping, borrowing}'
        WHEN durable.next_token('@' || q.name, '', q.rate) > durable.now() THEN '{keeping, borrowing, begun}'
        ELSE '{keeping, borrowing, begun, new}'::text[]
    END;
END $$;

-- Claims a limit key's next run, if the key's limits allow it. `was` is the stage that the run had, or null if none was
-- claimed. If the next run is locked, this claims nothing, because skipping the run would change the key's order.
CREATE OR REPLACE FUNCTION durable.claim_for_key(
    claimant bigint, names text[], stages text[], q durable.queue_rules, in_key text, holders bigint[],
    OUT claim durable.claim, OUT was text
) LANGUAGE plpgsql AS $$
DECLARE
    head  record;
    fresh text[];
BEGIN
    IF NOT durable.key_is_full(q, in_key, holders) THEN
        IF durable.next_token('@' || q.name, '=' || in_key, q.key_rate) > durable.now() THEN
            stages := array_remove(stages, 'new');
        END IF;
        SELECT * INTO head FROM durable.heads_of_key(q.name, in_key, q.keeps_slots) f
        WHERE f.name = ANY (names) AND f.stage = ANY (stages) AND f.due_at <= durable.now()
        ORDER BY f.priority DESC, f.due_at LIMIT 1;
        SELECT stage, CASE WHEN started_at IS NULL THEN ARRAY[id] END INTO was, fresh FROM durable.runs
        WHERE id = head.id AND least(due_at, 'infinity') <= durable.now() AND offered_as IS DISTINCT FROM '@paused' FOR UPDATE SKIP LOCKED;
    END IF;
    IF was IS NOT NULL THEN
        SELECT * INTO claim FROM durable.take_runs(claimant, ARRAY[head.id], fresh, q);
    END IF;
    IF was = 'new' THEN
        PERFORM durable.spend_token('@' || q.name, '=' || in_key, q.key_rate);
    END IF;
    -- If nothing was claimed, the key's heads are made due a microsecond from now, so that this statement does not try
    -- the key again.
    PERFORM durable.refresh_heads_of_key(
        q, in_key, holders, CASE WHEN was IS NULL THEN durable.now() + interval '1 microsecond' END);
END $$;

-- Claims from a queue whose limits must be checked: one run at a time, under the queue's lock, and only runs with a
-- priority of at least `lowest`. It claims nothing if someone else has the lock.
CREATE OR REPLACE FUNCTION durable.claim_within_limits(
    claimant bigint, names text[], queue_name text, lowest smallint, most integer, known durable.key_fronts[]
) RETURNS SETOF durable.claim LANGUAGE plpgsql AS $$
DECLARE
    q       durable.queue_rules;
    holders bigint[];
    room    bigint;
    stages  text[];
    head    durable.key_fronts;
    taken   record;
    misses  integer := 0;
BEGIN
    q := durable.try_lock_queue(queue_name);
    IF q.name IS NULL THEN
        RETURN;
    END IF;
    holders := durable.holders() || claimant;
    room := durable.room(q, holders);

    <<claiming>>
    WHILE most > 0 AND misses < 128 LOOP
        stages := durable.open_stages(q, room);
        FOREACH head IN ARRAY durable.queue_heads(names, queue_name, known) LOOP
            CONTINUE WHEN head.stage <> ALL (stages) OR head.priority < lowest OR head.due_at > durable.now();
            IF head.limit_key IS NULL THEN
                SELECT c AS claim, head.stage AS was INTO taken FROM durable.claim_from(claimant, head, 1, q) c;
                CONTINUE WHEN NOT FOUND;
            ELSE
                taken := durable.claim_for_key(claimant, names, stages, q, head.limit_key, holders);
                misses := misses + (taken.was IS NULL)::integer;
                CONTINUE claiming WHEN taken.was IS NULL;
            END IF;
            IF taken.was = 'new' THEN
                PERFORM durable.spend_token('@' || q.name, '', q.rate);
            END IF;
            room := room - (taken.was IN ('new', 'begun'))::integer;
            most := most - 1;
            RETURN NEXT taken.claim;
            CONTINUE claiming;
        END LOOP;
        RETURN;
    END LOOP;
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
    heads       durable.key_fronts[];
    extra_row   durable.claim;
    tagged      boolean;
    refreshed   boolean;
    head        durable.key_fronts;
    limited     text[] := '{}';
    claimed     integer;
BEGIN
    tagged := durable.begin_write(ARRAY[claimant]) IS NOT NULL;
    refreshed := EXISTS (SELECT 1 FROM durable.key_changes);
    IF refreshed THEN
        PERFORM durable.line_up_keys();
    END IF;
    names := durable.unpaused(names);
    -- A run that is handed off to this worker's build is queued under another name, so look for those names too.
    PERFORM FROM durable.misfits WHERE addressee > '' ORDER BY addressee LIMIT 1;
    IF FOUND THEN
        names := names || ARRAY(SELECT durable.addressee(build, n) FROM durable.workers, unnest(names) n WHERE id = claimant);
    END IF;
    heads := durable.queue_heads(names, NULL, known);
    -- Runs may have committed since the check of key_changes above. Those with no limit key are in their ready queues
    -- at once, and would overtake those with a key unless the keys' heads are refreshed.
    IF NOT refreshed AND cardinality(heads) > 0 THEN
        IF EXISTS (SELECT 1 FROM durable.key_changes) THEN
            PERFORM durable.line_up_keys();
            heads := durable.queue_heads(names, NULL, known);
        END IF;
    END IF;
    IF NOT search OR durable.scan_cost() - cost_before > 300 + 10 * (cardinality(names) + cardinality(heads)) THEN
        extra_row.fresh_input := durable.remember_heads(heads, memory::durable.key_fronts[], queues);
    END IF;
    FOREACH head IN ARRAY heads LOOP
        CONTINUE WHEN head.queue <> ALL (queues);
        IF head.due_at > durable.now() THEN
            extra_row.token := least(
                extra_row.token, durable.micros(least(head.due_at, durable.now() + '1 day')) - durable.micros(durable.now()));
            CONTINUE;
        END IF;
        CONTINUE WHEN ARRAY[head.priority || ' ' || head.queue, head.stage || ' ' || head.queue] && limited;
        IF head.limit_key IS NULL AND head.stage <> 'keeping'
           AND NOT EXISTS (SELECT 1 FROM durable.queue_rules WHERE name = head.queue AND governs_all)
        THEN
            RETURN QUERY SELECT * FROM durable.claim_from(claimant, head, most, NULL);
        -- Check without the lock first, so that polling a queue which is at its limit writes nothing.
        ELSIF (SELECT head.stage <> ALL (durable.open_stages(q, durable.room(q, durable.holders()))) FROM durable.queue_rules q
               WHERE name = head.queue)
        THEN
            limited := limited || (head.stage || ' ' || head.queue);
            CONTINUE;
        ELSE
            limited := limited || (head.priority || ' ' || head.queue);
            RETURN QUERY SELECT * FROM durable.claim_within_limits(claimant, names, head.queue, head.priority, most, known);
        END IF;
        GET DIAGNOSTICS claimed = ROW_COUNT;
        most := most - claimed;
        EXIT WHEN most <= 0;
    END LOOP;
    IF NOT extra_row IS NULL THEN
        RETURN NEXT extra_row;
    END IF;
END $$;

-- Resumes a run, provided that it is of the workflow `expected` and is neither held nor finished. If there is a
-- claimant that serves the run's queue, and no limit or pause applies, the run is claimed at once. Otherwise it is made due.
CREATE OR REPLACE FUNCTION durable.resume_run(wanted text, expected text, claimant bigint, queues text[])
RETURNS SETOF durable.claim LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off AS $$
DECLARE
    run durable.runs;
BEGIN
    PERFORM durable.begin_write(ARRAY[claimant]);
    SELECT * INTO run FROM durable.runs
    WHERE id = wanted AND name = expected AND token IS NULL AND finished_at IS NULL FOR UPDATE;
    IF NOT FOUND THEN
        RETURN;
    ELSIF durable.is_held_back(run) THEN
        IF NOT durable.end_debounce_early(run) THEN
            RETURN;
        END IF;
    ELSIF run.stall IS NOT NULL THEN
        UPDATE durable.runs SET stall = NULL, refused_by = NULL, offered_as = CASE WHEN offered_as = '@paused' THEN offered_as END, crashes = 0
        WHERE id = wanted;
    END IF;
    IF claimant IS NOT NULL AND (queues IS NULL OR run.queue = ANY (queues)) AND run.limit_key IS NULL AND run.stage <> 'keeping'
          AND NOT EXISTS (SELECT 1 FROM durable.queue_rules WHERE name = run.queue AND governs_all)
          AND run.offered_as IS DISTINCT FROM '@paused' AND expected = ANY (durable.unpaused(ARRAY[expected]))
    THEN
        RETURN QUERY SELECT * FROM durable.take_runs(claimant, ARRAY[wanted], NULL, NULL);
    ELSE
        UPDATE durable.runs SET status = 'queued', due_at = least(due_at, durable.now()) WHERE id = wanted;
        PERFORM durable.note_key_changes(ARRAY[wanted]);
    END IF;
END $$;
