-- Pausing a run, or all the runs of a workflow.
--
-- A paused run has '@paused' in `offered_as`. It is woken and becomes due as any other does, but under a name that no worker claims.
-- Whatever else sets that column keeps the mark, until the run has finished. The runs of a paused workflow are left as they are, and
-- claims leave out its name. Workers of format 1 claim through the same functions, so they take no paused run either.
--
-- A worker that holds a run learns of its pause from read_held_runs, and releases it once the steps under way have ended.

CREATE OR REPLACE FUNCTION durable.set_paused(run durable.runs, is_paused boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    mark constant text := CASE WHEN is_paused THEN '@paused' END;
BEGIN
    UPDATE durable.runs SET offered_as = mark
    WHERE id = run.id AND origin = run.origin AND finished_at IS NULL AND (is_paused OR offered_as || '' = '@paused')
    RETURNING * INTO run;
    PERFORM durable.refuse('it has just finished, or been unpaused') WHERE NOT FOUND;
    -- The mark had taken the place of the build that the run was handed off to.
    IF NOT is_paused AND run.stall IS NOT NULL AND run.status = 'queued' THEN
        PERFORM durable.offer_runs(ARRAY[run.id]);
    END IF;
    PERFORM durable.note_key_changes(ARRAY[run.id]);
END $$;

-- Those of these workflows that are not paused.
CREATE OR REPLACE FUNCTION durable.unpaused(names text[]) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    paused text;
BEGIN
    FOR paused IN SELECT name FROM durable.paused_workflows ORDER BY name LOOP
        names := array_remove(names, paused);
    END LOOP;
    RETURN names;
END $$;
