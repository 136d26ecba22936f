-- Routines that had another name in an earlier release. Renaming one keeps its owner and its grants.
--
-- A name that a released worker uses cannot change, since that worker runs on this schema during a deploy. Nor can one that
-- an application's call reaches: a statement that is under way during the rename can fail, and only a worker sends it again.
DO $$
BEGIN
    -- From format 1. A new schema has no routines yet, and an object there with one of these names is the application's.
    IF to_regproc('durable.claim_runs') IS NOT NULL AND to_regproc('durable.queue_heads') IS NULL THEN
        ALTER FUNCTION durable.fronts RENAME TO queue_heads;
        ALTER FUNCTION durable.remember_lines RENAME TO remember_heads;
        ALTER FUNCTION durable.effort RENAME TO scan_cost;
        ALTER VIEW durable.letters RENAME TO messages_to_read;
    END IF;
END $$;

-- Format 1's enqueue_workflow has no `tags`. Beside a function that has, every call of it would be ambiguous. It is renamed and not
-- dropped, because a statement may be under way in it, and the application's objects may depend on it. The function that takes its
-- name in the same commit gets its grants here, and its definition in public_functions.sql.
DO $$
DECLARE
    old       aclitem[];
    made      aclitem[];
    statement text;
BEGIN
    SELECT coalesce(proacl, acldefault('f', proowner)) INTO old FROM pg_proc WHERE oid = to_regprocedure(
        'durable.enqueue_workflow(text, jsonb, text, text, interval, interval, integer, text, text, text, interval, text)');
    IF FOUND AND to_regproc('durable.claim_runs') IS NOT NULL THEN
        ALTER FUNCTION durable.enqueue_workflow(text, jsonb, text, text, interval, interval, integer, text, text, text, interval, text)
        RENAME TO enqueue_untagged;
        CREATE FUNCTION durable.enqueue_workflow(text, jsonb, text, text, interval, interval, integer, text, text, text, interval, text, jsonb)
        RETURNS text LANGUAGE sql RETURN NULL::text;
        SELECT coalesce(proacl, acldefault('f', proowner)) INTO made FROM pg_proc WHERE oid = to_regproc('durable.enqueue_workflow');
        FOR statement IN
            SELECT format(template, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END) FROM (
                SELECT 1, 'REVOKE EXECUTE ON FUNCTION durable.enqueue_workflow FROM %s', grantee FROM aclexplode(made) WHERE grantee <> grantor
                UNION ALL
                SELECT 2, 'GRANT EXECUTE ON FUNCTION durable.enqueue_workflow TO %s' || CASE WHEN is_grantable THEN ' WITH GRANT OPTION' ELSE '' END, grantee
                FROM aclexplode(old)
            ) AS change (place, template, grantee) WHERE made <> old ORDER BY place
        LOOP
            EXECUTE statement;
        END LOOP;
    END IF;
END $$;
