-- The tables behind the work that fails, or that is too large for one statement.

-- What a pass keeps failing at although the database answers. A row counts only while its run has this token. See
-- routines/faults.sql.
CREATE TABLE durable.faults (
    workflow_id text COLLATE "C" PRIMARY KEY,
    token       bigint NOT NULL,
    doing       text NOT NULL,
    tries       integer NOT NULL,
    error       text NOT NULL
);

-- The outcomes of plain steps whose checkpoint could not be written, as text in parts. See src/store/unrecorded.rs.
CREATE TABLE durable.unrecorded (
    workflow_id text COLLATE "C" NOT NULL,
    run_id      uuid NOT NULL,
    key         text COLLATE "C" NOT NULL,
    token       bigint NOT NULL,  -- of the pass that saved it; negative for the beginning of an at-most-once step
    first_byte  bigint NOT NULL,
    is_last     boolean NOT NULL, -- the parts are saved in order, so the outcome is whole once this one is there
    kind        text NOT NULL,    -- 'output', 'error' or 'refusal'
    part        text NOT NULL,
    fingerprint bigint,           -- this and the build are as in the checkpoint
    build       text NOT NULL,
    PRIMARY KEY (workflow_id, run_id, key, token, first_byte)
);

-- The work for a run that workers are to do later, a batch at a time. routines/deferred.sql lists the kinds.
CREATE TABLE durable.deferred (
    id            bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    workflow_id   text COLLATE "C" NOT NULL,
    origin        uuid NOT NULL,
    kind          text NOT NULL,
    subject       text NOT NULL,
    after_id      text COLLATE "C", -- for work on children, the last child that is done
    created_by    timestamptz,      -- for work on children, leaves out those that were started later
    due_at        timestamptz NOT NULL,
    tries         integer NOT NULL DEFAULT 0, -- how often this batch has failed
    failing_since timestamptz,
    error         text
);
CREATE INDEX deferred_due ON durable.deferred (due_at);
CREATE INDEX deferred_by_run ON durable.deferred (workflow_id);
