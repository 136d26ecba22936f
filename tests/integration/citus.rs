//! What is particular to Citus. These need `DATABASE_URL` to name a coordinator with two nodes, as docs/scaling.md says.

use std::time::Duration;

use durable::{Attempt, Ctx, Engine, Error, Failure, Queue, Status, tx_step, workflow};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};
use support::citus::{is_citus, join_nodes};
use support::script::script;
use support::shards::ids_on;
use support::{World, failure, soon, until_status};

use crate::admin::{WORD, errand};
use crate::assert_has;
use crate::shards::outages::{only_its_own_runs_wait, what_needs_it_is_put_off};

#[tokio::test]
async fn a_database_without_citus_is_refused() {
    let refusal = World::plain().await.engine().distribute().await.unwrap_err();
    assert!(matches!(refusal, Error::CannotDistribute { .. }));
    assert_has!(refusal, "the extension `citus`");
}

/// Citus can take a function whose parsed body names a table's columns for a circular dependency, and then will not distribute
/// the table. A quoted body has no dependencies.
#[tokio::test]
async fn no_function_depends_on_a_table_of_runs() {
    let world = World::plain().await;
    drop(world.client().await);
    let dependents = "SELECT DISTINCT objid::regproc::text FROM pg_depend JOIN pg_attribute ON attrelid = refobjid
                      WHERE classid = 'pg_proc'::regclass AND refclassid = 'pg_class'::regclass AND attname IN ('run_id', 'origin')";
    assert_eq!(world.texts(dependents).await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs Citus"]
async fn a_filled_schema_is_distributed_and_its_runs_go_on() {
    assert!(is_citus().await);
    let world = World::plain().await;
    join_nodes(&world.pool).await;
    let builder = || world.engine().schema("Flows").register::<errand>();
    let engine = builder().declare(Queue::new("q").concurrency_per_key(1).keep_slots()).launch().await.unwrap();
    let client = world.engine().schema("Flows").launch().await.unwrap();
    world.close("held").await;
    let mut runs = Vec::new();
    for (id, plan, status) in [
        ("done", "a", Status::Completed),
        ("waiting", "a receive", Status::Waiting),
        ("behind", "a", Status::Queued),
        ("cut short", "tx held", Status::Running),
    ] {
        let key = if id == "cut short" { "other" } else { "k" };
        runs.push(errand::start(&client, id, plan.to_owned()).queue("q").limit_key(key).await.unwrap());
        until_status(runs.last().unwrap(), status).await;
    }
    world.until_effect("cut short", "held").await;
    assert_has!(builder().distribute().await.unwrap_err(), "live workers");
    engine.shutdown().await;

    for _ in 0..2 {
        builder().distribute().await.unwrap();
    }
    let groups = "SELECT count(*) FROM pg_dist_partition WHERE partmethod = 'h' GROUP BY colocationid";
    assert_eq!(world.all::<i64>(groups).await, [10]);
    let _engine = builder().launch().await.unwrap();
    world.open("held").await;
    runs[1].signal(WORD, "word".to_owned()).await.unwrap();
    for (run, output) in runs.iter().zip(["a", "a word", "a", "tx held"]) {
        assert_eq!(soon(run.result()).await.unwrap(), output);
    }
    assert_eq!(world.times("cut short", "tx").await, 1);
}

#[tokio::test]
#[ignore = "needs Citus"]
async fn a_node_can_be_drained_and_added_under_a_waiting_run_and_a_kit_is_refused() {
    let world = World::new().await;
    let kit = durable::testing::Kit::launch(world.engine().register::<errand>()).await;
    assert_has!(kit.unwrap_err(), "is distributed");
    let engine = world.worker::<errand>().await;
    let runs = engine
        .start_all((0..8).map(|n| errand::start(&engine, format!("r{n}"), "tx receive".to_owned())))
        .await
        .unwrap();
    until_status(&runs[7], Status::Waiting).await;

    let (host, port) = address_of(&world, 2).await;
    for call in ["citus_drain_node('{}', 'block_writes')", "citus_remove_node('{}')", "citus_add_node('{}')"] {
        world.sql(&format!("SELECT {}", call.replace("'{}'", &format!("'{host}', {port}")))).await;
    }
    world.sql("SELECT rebalance_table_shards(rebalance_strategy => 'by_shard_count', shard_transfer_mode => 'block_writes')").await;
    assert_eq!(world.count("(SELECT DISTINCT groupid FROM pg_dist_placement WHERE groupid > 0) nodes").await, 2);
    for call in ["cancel_workflow(id)", "signal_workflow(id, 'word', '1')", "enqueue_workflow(id, '{}')"] {
        let pushed_down =
            world.pool.execute(AssertSqlSafe(format!("SELECT durable.{call} FROM durable.workflows"))).await;
        assert_has!(pushed_down.unwrap_err(), "only on the coordinator");
    }
    for run in runs {
        run.signal(WORD, "word".to_owned()).await.unwrap();
        assert_eq!(soon(run.result()).await.unwrap(), "tx word");
    }
    assert_eq!(world.count("effects WHERE what = 'tx'").await, 8);
}

#[tx_step]
async fn insert(tx: &mut PgConnection, #[attempt] attempt: &Attempt, table: &str, times: u8) -> sqlx::Result<()> {
    for _ in 0..times {
        let insert = sqlx::query(AssertSqlSafe(format!("INSERT INTO {table} VALUES ($1)")));
        insert.bind(attempt.workflow_id()).execute(&mut *tx).await?;
    }
    Ok(())
}

/// It waits after its step, so that the step's commit can be told from the run's.
#[workflow]
async fn inserter(cx: &mut Ctx<'_>, table: String, times: u8) -> Result<(), Failure> {
    insert(cx, &table, times).await?;
    cx.receive(WORD).await.map(drop)
}

#[workflow]
async fn mover(cx: &mut Ctx<'_>, from: i32, to: i32) -> Result<(), Failure> {
    #[tx_step(tx)]
    let _moved: () = {
        sqlx::query("SELECT 1 FROM accounts").execute(&mut **tx).await?;
        for id in [from, to] {
            sqlx::query("INSERT INTO accounts VALUES ($1)").bind(id).execute(&mut **tx).await?;
        }
    };
    cx.receive(WORD).await.map(drop)
}

/// Each node that takes part counts as one.
async fn two_phase_commits(world: &World) -> i64 {
    world.count("pg_dist_transaction").await
}

/// Keeps Citus from clearing away the records of two-phase commits.
async fn hold_recovery(world: &World) -> PgConnection {
    let mut connection = PgConnection::connect(world.db.url()).await.unwrap();
    connection.execute("BEGIN; SELECT recover_prepared_transactions()").await.unwrap();
    connection
}

#[tokio::test]
#[ignore = "needs Citus"]
async fn a_tx_step_commits_in_one_phase_only_if_all_is_in_its_runs_shard() {
    let world = World::new().await;
    world
        .sql(
            "CREATE TABLE beside (id text COLLATE \"C\" UNIQUE DEFERRABLE INITIALLY DEFERRED);
             CREATE TABLE coordinators (id text);
             SELECT create_distributed_table('beside', 'id')",
        )
        .await;
    assert_eq!(
        world.count("(SELECT DISTINCT colocationid FROM pg_dist_partition WHERE partmethod = 'h') groups").await,
        1
    );
    let engine: Engine =
        world.engine().register::<inserter>().register::<mover>().concurrency(100).launch().await.unwrap();
    let _held = hold_recovery(&world).await;
    for (table, commits) in [("beside", 0), ("coordinators", 1)] {
        let before = two_phase_commits(&world).await;
        until_status(&inserter::start(&engine, table, table.to_owned(), 1).await.unwrap(), Status::Waiting).await;
        assert_eq!((world.count(table).await, two_phase_commits(&world).await - before), (1, commits), "{table}");
    }

    // Citus by itself misses the second node of a transaction that has read from that node, as the fence does.
    world.sql("CREATE TABLE accounts (id int); SELECT create_distributed_table('accounts', 'id')").await;
    let mut nodes = Vec::new();
    for id in 0..8 {
        let node = "SELECT groupid FROM pg_dist_placement WHERE shardid = get_shard_id_for_distribution_column";
        nodes.push(world.all::<i32>(&format!("{node}('accounts', {id})")).await[0]);
    }
    for (from, to) in
        (0..8).flat_map(|from| (0..8).map(move |to| (from, to))).filter(|(a, b)| nodes[*a] != nodes[*b]).step_by(3)
    {
        let before = two_phase_commits(&world).await;
        until_status(
            &mover::start(&engine, format!("{from}-{to}"), from as i32, to as i32).await.unwrap(),
            Status::Waiting,
        )
        .await;
        assert_eq!(two_phase_commits(&world).await - before, 2, "{from} to {to}");
    }

    // The application may write to the coordinator after the start, too.
    let (before, mut tx) = (two_phase_commits(&world).await, world.pool.begin().await.unwrap());
    errand::start(&engine, "in tx", String::new()).delay(Duration::from_secs(3600)).in_tx(&mut tx).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(two_phase_commits(&world).await - before, 1);

    // What a node refuses at its commit is the step's failure, and no outage.
    let twice = inserter::start(&engine, "twice", "beside".to_owned(), 2).await.unwrap();
    assert_has!(format!("{:#}", failure(&twice).await), "duplicate key");
}

/// An open transaction on the run's node stands in for a prepared one whose node has crashed.
#[tokio::test]
#[ignore = "needs Citus"]
async fn a_deduplication_key_is_kept_for_a_run_that_cannot_be_seen_yet() {
    let world = World::new().await;
    let (client, mut tx) = (world.client().await, world.pool.begin().await.unwrap());
    errand::start(&client, "first", String::new()).in_tx(&mut tx).await.unwrap();
    world.sql("INSERT INTO durable.dedupe_keys VALUES ('errand', 'k', 'first', gen_random_uuid())").await;
    assert_eq!(soon(errand::start(&client, "second", String::new()).dedupe_key("k")).await.unwrap().id(), "first");
    tx.rollback().await.unwrap();
    assert_eq!(errand::start(&client, "second", String::new()).dedupe_key("k").await.unwrap().id(), "second");
}

#[tokio::test]
#[ignore = "needs Citus"]
async fn runs_that_keep_changing_hands_are_listed_and_counted_once() {
    #[workflow]
    async fn restless(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        restless::continue_as_new(cx).await
    }
    assert!(is_citus().await);
    let world = World::new().await;
    let engine = world.worker::<restless>().await;
    for n in 0..10 {
        restless::start(&engine, format!("r{n}")).await.unwrap();
    }
    let (admin, filter) = (engine.admin(), durable::admin::Filter::new().id_prefix("r"));
    for _ in 0..100 {
        assert_eq!(admin.count(&filter).await.unwrap(), 10);
        assert_eq!(admin.list(&filter, 100, None).await.unwrap().runs.len(), 10);
    }
}

async fn address_of(world: &World, node: i32) -> (String, i32) {
    let address = sqlx::query_as("SELECT nodename, nodeport FROM pg_dist_node WHERE groupid = $1").bind(node);
    address.fetch_one(&world.pool).await.unwrap()
}

/// Has the node 2 refuse connections to this database, or take them again.
async fn set_down(world: &World, is_down: bool) {
    let ((host, port), name) = (address_of(world, 2).await, world.name());
    let node = (*world.pool.connect_options()).clone().host(&host).port(port as u16).database("postgres");
    let mut node = PgConnection::connect_with(&node).await.unwrap();
    let allow = format!("SET citus.enable_ddl_propagation = off; ALTER DATABASE {name} ALLOW_CONNECTIONS {}", !is_down);
    node.execute(AssertSqlSafe(allow)).await.unwrap();
    let end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = $1 AND $2";
    sqlx::query(end).bind(&name).bind(is_down).execute(&mut node).await.unwrap();
}

async fn go_through_outages(set_down: impl AsyncFn(&World, bool)) {
    for connects in [true, false] {
        let world = World::new().await;
        let builder = || world.engine().connect_to_nodes(connects);
        only_its_own_runs_wait(&world, builder, async |is_down| set_down(&world, is_down).await).await;
    }
    let world = World::new().await;
    what_needs_it_is_put_off(&world, world.engine(), async |is_down| set_down(&world, is_down).await).await;
}

#[tokio::test]
#[ignore = "needs Citus"]
async fn a_node_that_is_down_stops_only_its_own_runs() {
    go_through_outages(set_down).await;
}

/// The command is given `true` to have the packets of the node 2 dropped, and `false` to end that.
#[tokio::test]
#[ignore = "needs Citus to itself, and the command in DURABLE_TEST_SILENCE"]
async fn a_silent_node_stops_only_its_own_runs() {
    let command = std::env::var("DURABLE_TEST_SILENCE").expect("DURABLE_TEST_SILENCE");
    go_through_outages(async |_, is_silent| {
        let mut command = tokio::process::Command::new(&command);
        assert!(command.arg(is_silent.to_string()).status().await.unwrap().success());
    })
    .await;
}

/// Whatever has locked a run's row must keep its shard where that lock is, and must find the row where the shard has gone.
#[tokio::test]
#[ignore = "needs Citus"]
async fn a_fence_and_a_move_of_its_shard_wait_for_each_other() {
    let world = World::new().await;
    let [id] = ids_on(&world, 1, "r").await;
    let run = script::start(&world.client().await, &id, "a".to_owned()).await.unwrap();
    let token =
        world.all::<i64>("SELECT token FROM durable.claim_runs(1, '{script}', NULL, 1) WHERE id IS NOT NULL").await[0];
    let fences = [
        format!("SELECT durable.begin_tx_step_for('{id}', {token}, 1, 2)"),
        format!("CALL durable.begin_tx_step('{id}', {token}, 1, 2)"),
        format!("SELECT durable.begin_tx_batch(encode('{id}', 'hex'), '{{{token}}}', 1, 2, '100ms')"),
        format!("SELECT durable.hold('{id}', {token})"),
    ];
    let move_shard = format!(
        "SELECT citus_move_shard_placement(shard, source.nodeid, target.nodeid, 'block_writes')
         FROM durable.shard_of('{id}') AS shard, pg_dist_node source, pg_dist_node target
         WHERE source.groupid = durable.node_of(shard) AND target.groupid = 3 - source.groupid"
    );
    let is_locked = async || {
        world.count(&format!("(SELECT FROM durable.runs WHERE id = '{id}' FOR UPDATE SKIP LOCKED) AS free")).await == 0
    };
    for fence in &fences {
        let mut step = world.pool.begin().await.unwrap();
        step.execute(AssertSqlSafe(fence.as_str())).await.unwrap();
        let meanwhile = async {
            world.until_any("pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'").await;
            assert!(is_locked().await, "{fence}");
            step.rollback().await.unwrap();
        };
        soon(async { tokio::join!(world.sql(&move_shard), meanwhile) }).await;

        // The move has copied the shard, and has yet to commit.
        let mut mover = world.pool.begin().await.unwrap();
        mover.execute(AssertSqlSafe(move_shard.as_str())).await.unwrap();
        assert_has!(world.pool.execute(AssertSqlSafe(fence.as_str())).await.unwrap_err(), "lock timeout");
        mover.commit().await.unwrap();
        let mut step = world.pool.begin().await.unwrap();
        step.execute(AssertSqlSafe(fence.as_str())).await.unwrap();
        assert!(is_locked().await, "{fence}");
    }
    let _worker = world.worker::<script>().await;
    assert_eq!(soon(run.result()).await.unwrap(), "a");
}
