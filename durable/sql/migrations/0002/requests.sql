-- What requests and callbacks store. routines/requests.sql and routines/callbacks.sql explain them.

-- A request is a message, and at most one of `answer` and `refusal` is set on it, once.
DO $$ BEGIN ALTER TABLE durable.messages ADD answer jsonb, ADD refusal jsonb, ADD answered_at timestamptz; END $$;

CREATE TABLE durable.callbacks (
    token       text COLLATE "C" PRIMARY KEY,
    workflow_id text COLLATE "C" NOT NULL,
    run_id      uuid NOT NULL,
    key         text COLLATE "C" NOT NULL, -- of the checkpoint that has the token
    deadline    text COLLATE "C", -- the key of the checkpoint that has the deadline of the wait for it
    message     text COLLATE "C" NOT NULL, -- the name of the message that completes it
    is_dropped  boolean NOT NULL DEFAULT false -- the workflow has let go of it without its result
);
CREATE INDEX callbacks_by_run ON durable.callbacks (workflow_id, run_id);
