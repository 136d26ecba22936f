-- The runs that have stalled since a worker's hooks last heard of them. See routines/stall_notices.sql.
CREATE TABLE durable.stall_notices (
    workflow_id text COLLATE "C" PRIMARY KEY,
    name        text COLLATE "C" NOT NULL
);
CREATE INDEX stall_notices_by_name ON durable.stall_notices (name);
