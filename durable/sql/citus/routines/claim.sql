-- Claiming across shards. A worker asks each node what is due with due_runs, asks the coordinator with plan_claim which of that it may
-- take, and takes it on the nodes with take_due. The coordinator itself claims only the runs that a limit applies to.

-- For each ready queue in plain_runs: when its head is due, when each of its first `most` runs that are due now became so, the id of
-- one of those, and whether any of them holds children. A shard routine.
CREATE OR REPLACE FUNCTION durable.due_runs(names text[], queues text[], most integer)
RETURNS TABLE (name text, queue text, priority smallint, stage text, due_at bigint, dues bigint[], id text, holds_children boolean)
LANGUAGE sql STABLE AS $$
    SELECT h.name, h.queue, h.priority, h.stage, durable.micros(least(h.due_at, durable.now() + '1 day')), due.*
    FROM durable.plain_heads(names, NULL) h, LATERAL (
        SELECT coalesce(array_agg(durable.micros(due_at)), '{}'), min(id), bool_or(holds_children) IS TRUE FROM (
            SELECT id, due_at, holds_children FROM durable.plain_runs r
            WHERE name = h.name AND queue = h.queue AND priority = h.priority AND stage = h.stage AND due_at BETWEEN h.due_at AND durable.now()
            ORDER BY due_at LIMIT most
        ) AS first
    ) AS due
    WHERE queues IS NULL OR h.queue = ANY (queues)
$$;

-- Does what claim_runs does, given the heads that the worker has read from the nodes. claim_in_order explains the rest.
CREATE OR REPLACE FUNCTION durable.plan_claim(
    claimant bigint, names text[], queues text[], most integer, skips_limits boolean,
    head_names text[], head_queues text[], priorities smallint[], stages text[], dues bigint[], counts integer[]
) RETURNS TABLE (claim durable.claim, place integer, share integer) LANGUAGE plpgsql AS $$
DECLARE
    known durable.key_fronts[] := ARRAY(
        SELECT (name, queue, priority, stage, durable.time_of(due), NULL)::durable.key_fronts
        FROM unnest(head_names, head_queues, priorities, stages, dues) AS h (name, queue, priority, stage, due));
BEGIN
    PERFORM durable.begin_write(ARRAY[claimant]);
    names := durable.names_to_claim(claimant, names);
    RETURN QUERY SELECT * FROM durable.claim_in_order(
        claimant, names, queues, most, CASE WHEN skips_limits THEN durable.queue_heads(names, NULL, known) ELSE durable.fresh_heads(names, known) END,
        known, NULL, coalesce(counts, '{}'), skips_limits);
END $$;
