//! Deploys between a release and today's code. `.ci/release` builds the release's `test-worker` and runs these.
//!
//! Each worker has its own copy of the workflows in `support`, so today's must go on fitting the release's histories.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use durable::{Engine, Queue};
use serde_json::{Value, json};
use support::bank::{self, VERDICT, transfer};
use support::desk::{ALL, Desk};
use support::process::WorkerProcess;
use support::worker::Settings;
use support::{World, eventually, soon};

use crate::WORKER;

#[derive(Clone, Copy, Debug)]
enum Build {
    Release,
    Today,
}
use Build::{Release, Today};

impl Build {
    /// What its checkpoints are marked with. The first release's worker cannot be given another id.
    fn id(self) -> &'static str {
        match self {
            Release => "worker process",
            Today => "today",
        }
    }

    /// Launches a worker that suspends every run that waits.
    async fn launch(self, world: &World, concurrency: usize) -> WorkerProcess {
        let executable = match self {
            Release => std::env::var("DURABLE_TEST_RELEASED_WORKER").expect("DURABLE_TEST_RELEASED_WORKER is not set"),
            Today => WORKER.to_owned(),
        };
        let settings =
            Settings { lease: Duration::from_secs(5), concurrency, pool: 8, waiting_in_memory: 0, outside: None };
        WorkerProcess::launch_as(self.id(), &executable, world.url(), &settings).await
    }
}

/// A database in which the release has created the schema, and a worker of the release. On Citus, the release has distributed it too.
async fn created_by_the_release(concurrency: usize) -> (World, WorkerProcess) {
    let world = World::plain().await;
    world.sql(bank::TABLES).await;
    assert_eq!(world.count("pg_namespace WHERE nspname = 'durable'").await, 0);
    if support::citus::is_citus().await {
        support::citus::join_nodes(&world.pool).await;
        let command = std::env::var("DURABLE_TEST_RELEASED_COMMAND").expect("DURABLE_TEST_RELEASED_COMMAND is not set");
        let mut distribute = tokio::process::Command::new(command);
        assert!(
            distribute.args(["distribute", "--yes"]).env("DATABASE_URL", world.url()).status().await.unwrap().success()
        );
    }
    let worker = Release.launch(&world, concurrency).await;
    (world, worker)
}

async fn definitions(world: &World) -> Vec<String> {
    let functions = "SELECT pg_get_functiondef(oid) FROM pg_proc
                     WHERE pronamespace = 'durable'::regnamespace AND prokind <> 'a' ORDER BY 1";
    let views = "SELECT relname || pg_get_viewdef(oid) FROM pg_class
                 WHERE relnamespace = 'durable'::regnamespace AND relkind = 'v' ORDER BY 1";
    let (functions, views) = (world.texts(functions).await, world.texts(views).await);
    assert!(!functions.is_empty() && !views.is_empty());
    [functions, views].concat()
}

/// Launches a worker of the release on a schema that today's code has migrated, which it must not change back.
async fn launch_the_release_again(world: &World, concurrency: usize) -> WorkerProcess {
    let before = definitions(world).await;
    let worker = Release.launch(world, concurrency).await;
    let after = definitions(world).await;
    let changed = before.iter().filter(|it| !after.contains(it)).chain(after.iter().filter(|it| !before.contains(it)));
    assert_eq!(changed.collect::<Vec<_>>(), [""; 0], "the release's launch changed these definitions");
    worker
}

/// One run of each kind, each stopped half-way. Their ids, gates and queues begin with `name`.
struct Runs<'a> {
    world: &'a World,
    name: &'static str,
    desk: Desk,
}

impl<'a> Runs<'a> {
    /// Starts the runs through SQL, because an engine of today's code would migrate the schema.
    async fn begin(world: &'a World, name: &'static str) -> Self {
        let runs = Self { world, name, desk: Desk::open().await };
        runs.desk.hold(&["child", "limited", "timer"]);
        world.close(name).await;
        world.close(&format!("tx-{name}")).await;
        runs.start("step", "script", json!({ "labels": format!("a {name} b") })).await;
        runs.start("tx", "script", json!({ "labels": format!("tx1 tx-{name} tx2") })).await;
        runs.start("parent", "job", runs.job("child", "nap child call")).await;
        runs.start("timer", "job", runs.job("timer", "call sleep call")).await;
        for kind in ["signalled", "cancelled"] {
            let order = json!({ "id": runs.id(kind), "from": 0, "to": 1, "cents": 100, "mischief": null });
            runs.start(kind, "transfer", json!({ "order": order })).await;
        }

        world.until_effect(&runs.id("step"), name).await;
        world.until_effect(&runs.id("tx"), &format!("in tx-{name}")).await;
        runs.desk.until_open("child", 1).await;
        runs.desk.until_open("timer", 1).await;
        for kind in ["parent", "signalled", "cancelled"] {
            runs.until_suspended(kind).await;
        }
        runs
    }

    fn id(&self, kind: &str) -> String {
        format!("{} {kind}", self.name)
    }

    fn job(&self, key: &str, plan: &str) -> Value {
        json!({ "port": self.desk.port, "key": key, "plan": plan })
    }

    /// A run's queue is named after the first word of its kind.
    async fn start(&self, kind: &str, workflow: &str, input: Value) {
        let queue = self.id(kind.split(' ').next().unwrap());
        let start = sqlx::query("SELECT durable.enqueue_workflow($1, $2, $3, $4)").bind(workflow).bind(input);
        start.bind(self.id(kind)).bind(queue).execute(&self.world.pool).await.unwrap();
    }

    async fn until_suspended(&self, kind: &str) {
        self.world.until_suspended(&self.id(kind)).await;
    }

    /// Suspends one run on its timer, and fills a queue to its limit. Both need today's client.
    async fn sleep_and_fill(&self, client: &Engine) {
        // The timer is short, so only the pause keeps the worker that set it from also waking the run.
        client.queue(self.id("timer")).pause().await.unwrap();
        self.desk.hold(&["child", "limited"]);
        self.until_suspended("timer").await;

        client.declare(Queue::new(self.id("limited")).concurrency(2)).await.unwrap();
        for n in 1..=3 {
            self.start(&format!("limited {n}"), "job", self.job("limited", "call")).await;
        }
        self.desk.until_open("limited", 2).await;
    }

    /// Lets every run go on, and checks that `first` did the part before each stop and `second` the part after it.
    async fn finish(self, client: &Engine, first: Build, second: Build) {
        let Self { world, name, desk } = &self;
        world.open(name).await;
        world.open(&format!("tx-{name}")).await;
        desk.hold(&[]);
        client.queue(self.id("timer")).unpause().await.unwrap();
        transfer::handle(client, self.id("signalled")).signal(VERDICT, true).await.unwrap();
        assert!(transfer::handle(client, self.id("cancelled")).cancel().await.unwrap());
        let ours = format!("starts_with(queue, '{name} ')");
        let stalls = format!("SELECT stall_reason FROM durable.workflows WHERE {ours} AND status = 'stalled'");
        eventually(async || {
            assert_eq!(world.texts(&stalls).await, [""; 0]);
            world.count(&format!("durable.workflows WHERE {ours} AND finished_at IS NULL")).await == 0
        })
        .await;

        let stories = format!(
            "SELECT substr(coalesce(parent_id || '''s child', id), length('{name} ') + 1) COLLATE \"C\" || ' ' || status || ': '
                 || (SELECT string_agg(key || ' by ' || build, ', ' ORDER BY number) FROM durable.steps WHERE workflow_id = id)
             FROM durable.workflows WHERE {ours} ORDER BY 1"
        );
        let (a, b) = (first.id(), second.id());
        let compensating = if matches!(second, Today) { "@compensating by today, " } else { "" };
        let expected = [
            format!(
                "cancelled cancelled: post by {a}, screen by {a}, @receive:verdict by {b}, \
                 {compensating}@undo:refund/post by {b}"
            ),
            format!("limited 1 completed: call by {b}"),
            format!("limited 2 completed: call by {b}"),
            format!("limited 3 completed: call by {b}"),
            format!(
                "parent completed: @sleep:nap by {a}, @woke:nap by {a}, @child:job by {a}, @result:job by {b}, call by {b}"
            ),
            format!("parent's child completed: call by {b}"),
            format!(
                "signalled completed: post by {a}, screen by {a}, @receive:verdict by {b}, @child:credit by {b}, \
                 @result:credit by {b}, post#2 by {b}"
            ),
            format!("signalled's child completed: post by {b}"),
            format!("step completed: plain by {a}, plain#2 by {b}, plain#3 by {b}"),
            format!("timer completed: call by {a}, @sleep:sleep by {a}, @woke:sleep by {b}, call#2 by {b}"),
            format!("tx completed: transact by {a}, transact#2 by {b}, transact#3 by {b}"),
        ];
        assert_eq!(world.texts(&stories).await, expected, "from {first:?} to {second:?}");

        let mut committed = world.effects(&self.id("tx")).await;
        committed.retain(|effect| !effect.starts_with("in "));
        assert_eq!(committed, ["tx1", &format!("tx-{name}"), "tx2"]);
        let legs = format!("SELECT leg FROM ledger WHERE starts_with(transfer, '{name} ') ORDER BY transfer, at");
        assert_eq!(world.texts(&legs).await, ["debit", "refund", "debit", "credit", "close"]);
        assert_eq!([world.times(&self.id("step"), "a").await, world.times(&self.id("step"), "b").await], [1, 1]);
        assert_eq!(desk.peak("limited"), 2);
    }
}

/// Migrates the schema while the runs' tx steps are open, and returns today's client.
async fn migrate_beside(runs: &Runs<'_>) -> Engine {
    let (world, is_migrated) = (runs.world, AtomicBool::new(false));
    let migrate = async {
        soon(world.engine().migrate()).await.unwrap();
        is_migrated.store(true, Relaxed);
    };
    // A migration that alters a table waits for open tx steps, which in production would end by themselves.
    let end_the_tx_step = async {
        let waiting = "pg_stat_activity WHERE datname = current_database() AND wait_event = 'relation'";
        eventually(async || is_migrated.load(Relaxed) || world.count(waiting).await > 0).await;
        world.open(&format!("tx-{}", runs.name)).await;
    };
    tokio::join!(migrate, end_the_tx_step);
    world.client().await
}

#[tokio::test]
#[ignore = "needs a release's worker, which `.ci/release` builds"]
async fn a_release_works_through_the_migration_and_each_build_finishes_the_runs_of_the_other() {
    let (world, mut release) = created_by_the_release(32).await;
    let early = Runs::begin(&world, "early").await;
    let client = migrate_beside(&early).await;
    early.sleep_and_fill(&client).await;
    early.finish(&client, Release, Release).await;

    let upgraded = Runs::begin(&world, "upgraded").await;
    upgraded.sleep_and_fill(&client).await;
    let today = Today.launch(&world, 32).await;
    assert_eq!(release.exit_status(), None);
    release.kill();
    upgraded.finish(&client, Release, Today).await;

    let rolled_back = Runs::begin(&world, "rolled-back").await;
    rolled_back.sleep_and_fill(&client).await;
    let _release = launch_the_release_again(&world, 32).await;
    today.kill();
    rolled_back.finish(&client, Today, Release).await;
}

#[tokio::test]
#[ignore = "needs a release's worker, which `.ci/release` builds"]
async fn side_by_side_the_two_builds_keep_to_one_limit() {
    let ((world, release), desk) = (created_by_the_release(2).await, Desk::open().await);
    let _today = Today.launch(&world, 2).await;
    release.stop().await;
    let _release = launch_the_release_again(&world, 2).await;
    let client = world.client().await;
    client.declare(Queue::new("q").concurrency(3).concurrency_per_key(1)).await.unwrap();

    // Neither worker has slots for the queue's three runs, so each must take some.
    desk.hold(&[ALL]);
    let keys = ["a", "b", "c", "d"];
    let starts = (0..40).map(|n| desk.job(&client, &format!("{}-{n}", keys[n / 10]), "call nap call"));
    client.start_all(starts).await.unwrap();
    desk.until_open(ALL, 3).await;
    desk.hold(&[]);
    world.until_completed(40).await;

    assert_eq!((desk.peak(ALL), keys.map(|key| desk.peak(key)), desk.callers(ALL).len()), (3, [1; 4], 80));
    let builds = world.texts("SELECT DISTINCT build FROM durable.steps WHERE key = 'call' ORDER BY 1").await;
    assert_eq!(builds, [Today.id(), Release.id()]);
}

#[tokio::test]
#[ignore = "needs a release's worker, which `.ci/release` builds"]
async fn the_runs_that_the_release_has_queued_under_limit_keys_are_claimed_after_the_migration() {
    let (world, release) = created_by_the_release(2).await;
    release.stop().await;
    let start = r#"durable.enqueue_workflow('script', '{"labels": "a"}', 'r' || n, limit_key => 'k' || n % 3)"#;
    world.sql(&format!("SELECT {start} FROM generate_series(1, 9) n")).await;
    let _today = Today.launch(&world, 2).await;
    world.until_completed(9).await;
}
