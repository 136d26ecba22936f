-- The shard routines, and how a call of each finds its shards. ../../README.md says what a shard routine is.
--
--   by id        The first `arrays` arguments are parallel, and the first of them has the runs' ids. Each shard gets its own part of them.
--   every shard  Each shard that is not down is asked, and nothing is written.
--   any shards   The shards are asked in a random order until they have returned `most` rows. Those that are being moved are left out.
--   by hand      routing.sql has a function that chooses the shards.
--   helper       Only other shard routines call it.
--
-- `merge` makes one result of the rows that were `found`. Without it, they are returned as they come, and the items of an array in the
-- order of the ids. A routine that `is_settled` decides from what it does not find, so it first waits for await_commits.
CREATE OR REPLACE FUNCTION durable.shard_routines()
RETURNS TABLE (name text, route text, arrays integer, is_settled boolean, merge text) LANGUAGE sql IMMUTABLE AS $list$ VALUES
    ('store_runs',           'by id',        9, false, NULL),
    ('store_queued',         'by id',        3, false, NULL),
    ('store_children',       'by id',        2, false, NULL),
    ('store_ticks',          'by id',        3, false, NULL),
    ('store_checkpoints',    'by id',       14, false, NULL),
    ('store_outputs',        'by id',       10, false, NULL),
    ('write_attempts',       'by id',        9, false, NULL),
    ('store_releases',       'by id',        8, false, NULL),
    ('store_results',        'by id',        6, false, NULL),
    ('store_claims',         'by id',        1, false, NULL),
    ('hold_runs',            'by id',        2, false, 'SELECT item FROM found WHERE item IS NOT NULL'),
    ('count_wakes',          'by id',        2, false, NULL),
    ('make_due',             'by id',        1, false, NULL),
    ('lock_finished',        'by id',        1, false, NULL),
    ('erase_rows',           'by id',        2, false, NULL),
    ('read_runs',            'by id',        1, false, NULL),
    ('read_states',          'by id',        1, false, NULL),

    ('due_runs',             'every shard',  0, false, NULL),
    ('plain_heads',          'every shard',  0, false, 'SELECT name, queue, priority, stage, min(due_at) FROM found GROUP BY 1, 2, 3, 4'),
    ('first_of_keys',        'every shard',  0, true,  NULL),
    ('keys_of_queue',        'every shard',  0, true,  'SELECT DISTINCT * FROM found'),
    ('slots_taken',          'every shard',  0, true,  NULL),
    ('children_after',       'every shard',  0, true,  'SELECT * FROM found ORDER BY id COLLATE "C" LIMIT most'),
    ('attached_child',       'every shard',  0, true,  'SELECT * FROM found LIMIT 1'),
    ('holders',              'every shard',  0, false, 'SELECT DISTINCT item FROM found'),
    ('runs_held_by',         'every shard',  0, false, NULL),
    ('next_misfit',          'every shard',  0, false, $$
        SELECT * FROM found ORDER BY addressee COLLATE "C", name COLLATE "C", queue COLLATE "C", refused_by LIMIT 1 $$),
    ('finished_runs',        'every shard',  0, false, 'SELECT * FROM found ORDER BY finished_at, id COLLATE "C" LIMIT most'),
    ('kinds',                'every shard',  0, false, 'SELECT DISTINCT * FROM found'),
    ('newest_runs',          'every shard',  0, false, 'SELECT * FROM found ORDER BY created_at DESC, id COLLATE "C" DESC LIMIT most'),
    ('newest_tagged_runs',   'every shard',  0, false, 'SELECT * FROM found ORDER BY created_at DESC, id COLLATE "C" DESC LIMIT most'),
    ('count_runs',           'every shard',  0, false, 'SELECT workflow, queue, status, sum(runs)::bigint FROM found GROUP BY 1, 2, 3'),
    ('count_activity',       'every shard',  0, false, 'SELECT number, what, sum(runs)::bigint FROM found GROUP BY 1, 2'),

    ('lock_wakes',           'any shards',   0, false, NULL),
    ('lock_misfits',         'any shards',   0, false, NULL),
    ('requeue_held',         'any shards',   0, false, NULL),

    ('take_due',             'by hand',      0, false, NULL),

    ('checkpoint_verdicts',  'helper',       0, false, NULL),
    ('verdicts',             'helper',       0, false, NULL),
    ('why_not_held',         'helper',       0, false, NULL),
    ('note_heartbeat',       'helper',       0, false, NULL),
    ('note_look',            'helper',       0, false, NULL),
    ('records_of',           'helper',       0, false, NULL),
    ('has_started_children', 'helper',       0, false, NULL)
$list$;
