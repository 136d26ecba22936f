-- What operators need in an incident. routines/pauses.sql, long_attempts.sql and fleet_actions.sql explain the tables.

CREATE TABLE durable.paused_workflows (name text COLLATE "C" PRIMARY KEY);

CREATE TABLE durable.long_attempts (
    worker         bigint NOT NULL,
    number         bigint NOT NULL, -- tells apart the executions of one worker
    workflow_id    text COLLATE "C" NOT NULL,
    workflow       text COLLATE "C" NOT NULL,
    key            text COLLATE "C" NOT NULL,
    attempt        integer NOT NULL,
    started_at     timestamptz NOT NULL,
    is_interrupted boolean NOT NULL DEFAULT false,
    PRIMARY KEY (worker, number)
);
CREATE INDEX long_attempts_by_run ON durable.long_attempts (workflow_id);

-- The names of the steps in every build that has run a worker here. They show that an operator has mistyped a key.
-- Each workflow whose steps are among them is here too, with '@' before its name.
CREATE TABLE durable.step_names (name text COLLATE "C" PRIMARY KEY);

CREATE TABLE durable.fleet_interventions (
    id            uuid PRIMARY KEY, -- chosen by the caller, so that a repeat after a lost reply does nothing
    kind          text NOT NULL,    -- 'queue', 'schedule', 'workflow' or, for a bulk action, 'runs'
    name          text COLLATE "C" NOT NULL, -- empty for a bulk action
    action        text NOT NULL,
    subject       text,             -- the runs that it has started, or those that a bulk action is for
    operator      text NOT NULL,
    reason        text,
    acted_at      timestamptz NOT NULL,
    -- Only a bulk action has the rest.
    total         bigint,
    done          bigint,
    refused       bigint,
    progressed_at timestamptz,
    stopped_by    text,
    ended_as      text,             -- 'finished', 'stopped' or 'failed'
    error         text
);
CREATE INDEX fleet_interventions_by_name ON durable.fleet_interventions (kind, name, acted_at);
CREATE INDEX fleet_interventions_by_age ON durable.fleet_interventions (acted_at);

DO $$
BEGIN
    CREATE INDEX runs_paused ON durable.runs (created_at, id) WHERE offered_as = '@paused';
    -- While a run is stalled, was_due_at says since when. For one that stalled under format 1, its last pass stands in.
    CREATE INDEX runs_stalled ON durable.runs (coalesce(was_due_at, started_at), id) WHERE status = 'stalled';
END $$;
