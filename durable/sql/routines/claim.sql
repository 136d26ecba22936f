-- Claiming runs from one ready queue, or within one queue's limits. claim_order.sql chooses among those, and resume_run
-- claims a run by its id.
--
-- A claim locks a run's row FOR UPDATE, because it changes the token, which is a key column. With a weaker lock, the
-- update would still have to wait for any holder of KEY SHARE.

-- Claims these runs, which the caller has locked, and gives each a new fencing token. `fresh` lists those that have never been
-- claimed. The last two say whether a run without a limit key, and one with, keeps its slot. A shard routine.
CREATE OR REPLACE FUNCTION durable.store_claims(ids text[], claimant bigint, fresh text[], keeps_plain boolean, keeps_keyed boolean)
RETURNS TABLE (claim durable.claim, holds_children boolean) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    UPDATE durable.runs r
    SET status = 'running', due_at = NULL, was_due_at = due_at, worker = claimant,
        token = durable.new_token(), shown = 0, stall = NULL, offered_as = NULL,
        started_at = coalesce(started_at, durable.now()),
        stage = CASE WHEN stage = 'borrowing' THEN stage
                     WHEN keeps_plain OR keeps_keyed AND limit_key IS NOT NULL THEN 'keeping' ELSE 'begun' END,
        slot_of = CASE WHEN stage = 'borrowing' THEN slot_of WHEN keeps_plain OR keeps_keyed AND limit_key IS NOT NULL THEN origin END
    WHERE id = ANY (ids)
    RETURNING (id, run_id, name, token, (
        SELECT i.input::text FROM durable.inputs i
        WHERE i.workflow_id = r.id AND i.run_id = r.run_id
          AND r.id = ANY (fresh) AND pg_column_size(i.input) < 2000
          AND NOT EXISTS (SELECT 1 FROM durable.checkpoints c WHERE c.workflow_id = r.id AND c.run_id = r.run_id)
    -- With EXISTS, a plan that was made while there were few messages would read those of all runs into a hash table.
    ), CASE WHEN (
        SELECT true FROM durable.messages m
        WHERE m.workflow_id = r.id AND m.origin = r.origin AND takers = 0 AND rejection IS NULL ORDER BY noticed LIMIT 1
    -- The pass also reads the inbox if the parent has a cancellation, which may not have reached this child yet. On Citus, the parent
    -- may be in another shard.
    ) IS NULL AND (r.tie IS NULL OR NOT durable.is_distributed() AND (
        SELECT true FROM durable.messages m WHERE m.workflow_id = r.parent_id AND m.origin = r.parent_origin AND m.name = '@cancel' LIMIT 1
    ) IS NULL) THEN wakes END, parent_id IS NOT NULL, durable.micros(scheduled_for), false, false, crashes, trace,
    -- How long the run waited. That is unknown if it was released as queued, taken over or handed off, since its due
    -- time is then set to its creation time.
    CASE WHEN was_due_at <> created_at OR started_at = durable.now() THEN date_part('epoch', durable.now() - was_due_at) END
    )::durable.claim, r.holds_children;
END $$;

-- Does store_claims for the first `most` due runs of one ready queue in plain_runs, from `since` on. With `is_alone`, the caller cannot
-- call complete_claim, and the runs that need it are left. A shard routine.
CREATE OR REPLACE FUNCTION durable.take_due(
    claimant bigint, of_name text, in_queue text, at_priority smallint, at_stage text, since timestamptz, most integer,
    keeps_plain boolean, keeps_keyed boolean, is_alone boolean
) RETURNS TABLE (claim durable.claim, holds_children boolean) LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    due   text[];
    fresh text[];
BEGIN
    SELECT array_agg(id), array_agg(id) FILTER (WHERE started_at IS NULL) INTO due, fresh
    FROM (
        SELECT id, started_at FROM durable.plain_runs r
        WHERE name = of_name AND queue = in_queue AND priority = at_priority AND stage = at_stage
          AND due_at BETWEEN since AND durable.now() AND NOT (is_alone AND r.holds_children)
        ORDER BY due_at LIMIT most
        FOR UPDATE SKIP LOCKED
    ) AS locked;
    IF due IS NOT NULL THEN
        RETURN QUERY SELECT * FROM durable.store_claims(due, claimant, fresh, keeps_plain, keeps_keyed);
    END IF;
END $$;

-- Does the rest of a claim that store_claims has made, of a run whose stage `was` this. `q` is its queue's limits, and is all null if
-- no limit applies to the run. There is then nothing to do, unless the run holds children.
CREATE OR REPLACE FUNCTION durable.complete_claim(claim durable.claim, was text, q durable.queue_rules) RETURNS durable.claim
LANGUAGE plpgsql AS $$
DECLARE
    run durable.runs;
BEGIN
    SELECT * INTO run FROM durable.runs WHERE id = claim.id;
    IF (was = 'keeping') <> (run.stage = 'keeping') THEN
        PERFORM durable.change_keeping(run, claim.fresh_input IS NULL);
    END IF;
    IF run.holds_children THEN
        PERFORM durable.release_children(run);
    END IF;
    claim.is_limited := q.name IS NOT NULL;
    claim.is_gated := durable.is_gated(q, run.stage, run.limit_key);
    RETURN claim;
END $$;

-- Claims one run, which the caller has locked.
CREATE OR REPLACE FUNCTION durable.claim_locked(claimant bigint, wanted text, is_fresh boolean, was text, q durable.queue_rules)
RETURNS durable.claim LANGUAGE plpgsql AS $$
BEGIN
    RETURN durable.complete_claim((
        SELECT claim FROM durable.store_claims(
            ARRAY[wanted], claimant, CASE WHEN is_fresh THEN ARRAY[wanted] END, durable.keeps_slot(q, NULL), durable.keeps_slot(q, ''))
    ), was, q);
END $$;

-- Claims up to `most` due runs from one ready queue whose runs need no slot of a limit key. `line` is its head.
CREATE OR REPLACE FUNCTION durable.claim_from(claimant bigint, line durable.key_fronts, most integer, q durable.queue_rules)
RETURNS SETOF durable.claim LANGUAGE plpgsql AS $$
DECLARE
    taken record;
BEGIN
    FOR taken IN
        SELECT * FROM durable.take_due(
            claimant, line.name, line.queue, line.priority, line.stage, line.due_at, most,
            durable.keeps_slot(q, NULL), durable.keeps_slot(q, ''), false)
    LOOP
        RETURN NEXT CASE WHEN q.name IS NULL AND NOT taken.holds_children THEN taken.claim ELSE durable.complete_claim(taken.claim, line.stage, q) END;
    END LOOP;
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

-- Takes the first runs of the limit key of this `head` out of those that have been read `ahead`. If they are not there, or the key has changed
-- since, it reads them, together with those of the keys that follow: up to `most` keys in all. On Citus, each read asks every shard.
CREATE OR REPLACE FUNCTION durable.take_key(
    q durable.queue_rules, head durable.key_fronts, most integer, holders bigint[], INOUT ahead durable.key_run[], OUT runs durable.key_run[]
) LANGUAGE plpgsql AS $$
BEGIN
    IF durable.forget_key_heads(q, head.limit_key) THEN
        ahead := ARRAY(SELECT r FROM unnest(ahead) r WHERE limit_key <> head.limit_key);
    END IF;
    IF NOT EXISTS (SELECT FROM unnest(ahead) WHERE limit_key = head.limit_key) THEN
        ahead := ahead || durable.read_keys(q, head.limit_key || ARRAY(
            (SELECT limit_key FROM durable.key_fronts
             WHERE (name, queue, priority, stage) = (head.name, head.queue, head.priority, head.stage) AND due_at BETWEEN head.due_at AND durable.now()
             ORDER BY due_at LIMIT most - 1)
            EXCEPT SELECT limit_key FROM unnest(ahead)), holders);
    END IF;
    SELECT array_agg(r) FILTER (WHERE limit_key = head.limit_key), array_agg(r) FILTER (WHERE limit_key <> head.limit_key) INTO runs, ahead
    FROM unnest(ahead) r;
END $$;

-- Claims the next of these runs, which take_key has given for one limit key, if the key's rate allows it. `was` is the stage that the run
-- had, or null if none was claimed. If the next run is locked, this claims nothing, because skipping the run would change the key's order.
CREATE OR REPLACE FUNCTION durable.claim_for_key(
    claimant bigint, names text[], stages text[], q durable.queue_rules, in_key text, runs durable.key_run[],
    OUT claim durable.claim, OUT was text
) LANGUAGE plpgsql AS $$
DECLARE
    head     durable.key_run;
    is_fresh boolean;
BEGIN
    IF durable.next_token('@' || q.name, '=' || in_key, q.key_rate) > durable.now() THEN
        stages := array_remove(stages, 'new');
    END IF;
    SELECT * INTO head FROM durable.heads_among(runs, q.keeps_slots) f
    WHERE f.name = ANY (names) AND f.stage = ANY (stages) AND f.due_at <= durable.now()
    ORDER BY f.priority DESC, f.due_at LIMIT 1;
    IF FOUND AND durable.is_shard_open(head.id) AND durable.lock_shard(head.id) THEN
        SELECT stage, started_at IS NULL INTO was, is_fresh FROM durable.runs
        WHERE id = head.id AND least(due_at, 'infinity') <= durable.now() AND offered_as IS DISTINCT FROM '@paused' FOR UPDATE SKIP LOCKED;
    END IF;
    IF was IS NULL THEN
        -- The key's heads are made due a microsecond from now, so that this statement does not try the key again.
        PERFORM durable.store_key_heads(q, runs, durable.now() + interval '1 microsecond');
        RETURN;
    END IF;
    claim := durable.claim_locked(claimant, head.id, is_fresh, was, q);
    IF was = 'new' THEN
        PERFORM durable.spend_token('@' || q.name, '=' || in_key, q.key_rate);
    END IF;
    IF head.room IS DISTINCT FROM 1 THEN
        PERFORM durable.store_key_heads(q, array_remove(runs, head), NULL);
    END IF;
END $$;

-- Claims from a queue whose limits must be checked: under the queue's lock, in the order of their due times, and only runs with a
-- priority of at least `lowest`. It claims nothing if someone else has the lock.
CREATE OR REPLACE FUNCTION durable.claim_within_limits(
    claimant bigint, names text[], queue_name text, lowest smallint, most integer, known durable.key_fronts[]
) RETURNS SETOF durable.claim LANGUAGE plpgsql AS $$
DECLARE
    q       durable.queue_rules;
    holders bigint[];
    room    bigint;
    stages  text[];
    heads   durable.key_fronts[];
    head    durable.key_fronts;
    ahead   durable.key_run[];
    of_key  durable.key_run[];
    taken   record;
    claimed integer;
    misses  integer := 0;
BEGIN
    q := durable.try_lock_queue(queue_name);
    IF q.name IS NULL THEN
        RETURN;
    END IF;
    holders := durable.holders_with(claimant);
    room := durable.room(q, holders);

    <<claiming>>
    WHILE most > 0 AND misses < 128 LOOP
        stages := durable.open_stages(q, room);
        -- On Citus, reading the heads takes every shard. Claiming a key's run changes only those in key_fronts, so the others are kept.
        heads := durable.queue_heads(names, queue_name, CASE WHEN durable.is_distributed() THEN heads ELSE known END);
        FOREACH head IN ARRAY heads LOOP
            CONTINUE WHEN head.stage <> ALL (stages) OR head.priority < lowest OR head.due_at > durable.now();
            IF head.limit_key IS NULL THEN
                -- With no other ready queue to take turns with, and no rate to keep, the runs are claimed together.
                claimed := CASE WHEN head.stage IN ('new', 'begun') AND (q.rate).most IS NULL AND NOT EXISTS (
                    SELECT FROM unnest(heads) h WHERE h IS DISTINCT FROM head AND h.priority = head.priority AND h.due_at <= durable.now()
                ) THEN least(most, room) ELSE 1 END;
                RETURN QUERY SELECT * FROM durable.claim_from(claimant, head, claimed, q);
                GET DIAGNOSTICS claimed = ROW_COUNT;
                CONTINUE WHEN claimed = 0;
                heads := NULL;
                -- A run that stops keeping its slot takes another of its key's, while its descendants still borrow the first.
                ahead := CASE WHEN head.stage <> 'keeping' OR q.keeps_slots THEN ahead END;
            ELSE
                SELECT * INTO ahead, of_key FROM durable.take_key(q, head, least(most, room, 32)::integer, holders, ahead);
                taken := durable.claim_for_key(claimant, names, stages, q, head.limit_key, of_key);
                misses := misses + (taken.was IS NULL)::integer;
                CONTINUE claiming WHEN taken.was IS NULL;
                RETURN NEXT taken.claim;
                claimed := 1;
                head.stage := taken.was;
            END IF;
            IF head.stage = 'new' THEN
                PERFORM durable.spend_token('@' || q.name, '', q.rate);
            END IF;
            room := room - CASE WHEN head.stage IN ('new', 'begun') THEN claimed ELSE 0 END;
            most := most - claimed;
            CONTINUE claiming;
        END LOOP;
        RETURN;
    END LOOP;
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
    PERFORM durable.begin_write(ARRAY[claimant]), durable.lock_shard(wanted);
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
        RETURN NEXT durable.claim_locked(claimant, wanted, false, run.stage, NULL);
    ELSE
        UPDATE durable.runs SET status = 'queued', due_at = least(due_at, durable.now()) WHERE id = wanted;
        PERFORM durable.note_key_changes(ARRAY[wanted]);
    END IF;
END $$;
