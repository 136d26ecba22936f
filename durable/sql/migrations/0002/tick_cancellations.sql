-- For each schedule whose ticks cancel the run that they meet, the last tick that has done so.
CREATE TABLE durable.tick_cancellations (
    schedule text COLLATE "C" PRIMARY KEY,
    tick     timestamptz NOT NULL
);
