-- Indexes for the upkeep of messages. indexes.sql says why they are on expressions, and in a block.
DO $$
BEGIN
    -- Gives the highest id, which routines/sequences.sql compares with the sequence.
    CREATE INDEX messages_by_id ON durable.messages ((id * 1));
    -- A rejected signal's `error` is the run_id of the history that rejected it, or null if format 1 did.
    CREATE INDEX messages_rejected ON durable.messages (workflow_id, origin, coalesce(error #>> '{}', ''), (id + 0))
    WHERE rejection IS NOT NULL AND payload IS NOT NULL;
    -- The signals of which only an automatic deduplication key is left. See routines/retention.sql.
    CREATE INDEX messages_forgotten ON durable.messages (workflow_id, origin, sent_at)
    WHERE payload IS NULL AND starts_with(dedupe_key, '@auto:') AND NOT starts_with(name, '@');
END $$;
