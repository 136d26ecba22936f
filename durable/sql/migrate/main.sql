-- Brings the schema up to date: first the numbered migrations that it lacks, then the routines that have changed.
DO $migrate$
DECLARE
    schema_name    constant text := '{schema}';
    is_breaking    constant boolean[] := ARRAY[{breaking}];
    migrations     constant text[] := ARRAY[{migrations}];
    routines       constant text[] := ARRAY[{routines}];
    citus_routines constant text[] := ARRAY[{citus_routines}];
    known          constant integer := pg_catalog.cardinality(migrations);
    -- The caller's transaction may go on, so these are put back at the end.
    old_path       constant text := pg_catalog.current_setting('search_path');
    old_timeout    constant text := pg_catalog.current_setting('lock_timeout');
    old_checking   constant text := pg_catalog.current_setting('check_function_bodies');
    propagation    constant text := pg_catalog.current_setting('citus.enable_ddl_propagation', true);

    is_distributed boolean;
    found_version  integer;
    set_digest     text;
    applied        record;
    file           text;
    file_digest    text;
    file_digests   text[];
    tries          integer := 0;
    namespace      oid;
    existing       oid[];
BEGIN
{narrow_search_path}    IF current_setting('server_encoding') <> 'UTF8' THEN
        RAISE EXCEPTION 'the database''s encoding must be UTF8';
    END IF;
    -- Waiting for another migration holds up nobody, so it has no limit.
    PERFORM set_config('lock_timeout', '0', true);
    PERFORM pg_advisory_xact_lock(hashtextextended('durable migrations in ' || schema_name, 0));

    -- IF NOT EXISTS would demand the privilege to create even what is there.
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = schema_name) THEN
        EXECUTE format('CREATE SCHEMA %I', schema_name);
    END IF;
    -- Citus would copy each object to its nodes, where none belongs until the schema is distributed.
    is_distributed := EXISTS (
        SELECT FROM pg_attribute WHERE attrelid = to_regclass('durable.distribution') AND attname = 'never');
    IF propagation = 'on' AND NOT is_distributed THEN
        PERFORM set_config('citus.enable_ddl_propagation', 'off', true);
    END IF;
    -- Citus refuses to copy a function in a transaction that has used several connections to a node.
    IF is_distributed THEN
        PERFORM set_config('citus.multi_shard_modify_mode', 'sequential', true);
    END IF;
    IF NOT EXISTS (SELECT FROM pg_tables WHERE schemaname = schema_name AND tablename = 'migrations') THEN
        CREATE TABLE durable.migrations (
            version    integer PRIMARY KEY,
            breaking   boolean NOT NULL,
            applied_at timestamptz NOT NULL DEFAULT now()
        );
    END IF;
    namespace := to_regnamespace(quote_ident(schema_name));
    existing := ARRAY(SELECT oid FROM pg_class WHERE relnamespace = namespace UNION ALL SELECT oid FROM pg_proc WHERE pronamespace = namespace);
    SELECT coalesce(max(version), 0) INTO found_version FROM durable.migrations;
    set_digest := CASE WHEN is_distributed THEN '{citus_digest}' ELSE '{digest}' END;

    -- Changing a table or a view waits for every transaction that has read it, and meanwhile holds up the workers that
    -- come later. So each try waits only briefly for a lock. If it gives up, it lets go of all those that it has. The
    -- wait grows to a second, because short transactions that overlap would otherwise keep the migration out for good.
    WHILE found_version <= known LOOP
        BEGIN
            PERFORM set_config('lock_timeout', least(100 * (tries + 1), 1000)::text, true);
            FOR next_version IN found_version + 1 .. known LOOP
                EXECUTE migrations[next_version];
                INSERT INTO durable.migrations (version, breaking) VALUES (next_version, is_breaking[next_version]);
            END LOOP;

            -- The newest migration's row has a digest of each set of routines that has been applied since, and of each
            -- file of the last set. A set is applied once only, so an older build does not put its own back.
            IF NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'durable.migrations'::regclass AND attname = 'routine_sets') THEN
                ALTER TABLE durable.migrations ADD routine_sets text[], ADD routine_files text[];
            END IF;
            SELECT routine_sets, routine_files INTO applied FROM durable.migrations WHERE version = known;
            EXIT WHEN set_digest = ANY (applied.routine_sets);

            -- On Citus, a second set of files then replaces some of the first, and copies some for each shard.
            IF is_distributed THEN
                PERFORM set_config('citus.enable_ddl_propagation', 'off', true), set_config('check_function_bodies', 'off', true);
            END IF;
            file_digests := ARRAY[]::text[];
            FOREACH file IN ARRAY routines || CASE WHEN is_distributed THEN citus_routines END LOOP
                file_digest := left(encode(sha256(convert_to(file, 'UTF8')), 'hex'), 16);
                file_digests := file_digests || file_digest;
                CONTINUE WHEN file_digest = ANY (applied.routine_files) AND NOT is_distributed;
                -- In a new schema, anything that has a routine's name is the application's, and must not be replaced.
                EXECUTE CASE WHEN found_version = 0 THEN replace(file, 'CREATE OR REPLACE', 'CREATE') ELSE file END;
            END LOOP;
            UPDATE durable.migrations SET routine_sets = routine_sets || set_digest, routine_files = file_digests
            WHERE version = known;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            tries := tries + 1;
            -- This transaction keeps vacuum from removing dead rows, in any table, so it must not go on for long.
            IF tries = 12 THEN
                RAISE lock_not_available USING MESSAGE = format(
                    'the schema %s cannot be migrated while other transactions keep using its tables or views', schema_name) || coalesce((
                        SELECT format('. The oldest belongs to the backend %s, and has used %s', pid, relation::regclass)
                        FROM pg_locks JOIN pg_class c ON c.oid = relation JOIN pg_stat_activity USING (pid)
                        WHERE relnamespace = namespace AND relkind IN ('r', 'v')
                          AND datname = current_database() AND pid <> pg_backend_pid()
                        ORDER BY xact_start, relkind DESC LIMIT 1), '');
            END IF;
        END;
        PERFORM pg_sleep((0.5 + random()) * tries * 0.1);
    END LOOP;

{check_names}
{extend_grants}
    PERFORM set_config('citus.enable_ddl_propagation', propagation, true) WHERE propagation IN ('on', 'off');
    PERFORM set_config('lock_timeout', old_timeout, true), set_config('check_function_bodies', old_checking, true);
    PERFORM set_config('search_path', old_path, true);
END $migrate$;
