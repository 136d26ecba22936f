//! Launching an engine, and migrating its schema.

use std::time::Duration;

use durable::{Builder, Ctx, Declaration, Engine, Error, Failure, Overlap, Queue, Rate, RateLimit, workflow};
use futures_util::future::join_all;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{Executor, PgPool};
use support::process::WorkerProcess;
use support::script::script;
use support::{World, eventually, soon};

use crate::{WORKER, assert_has};

#[tokio::test]
async fn a_setting_that_cannot_work_is_named_and_nothing_is_written() {
    #[workflow(name = "script")]
    async fn namesake(_cx: &mut Ctx<'_>) -> Result<(), Failure> {
        Ok(())
    }

    let world = World::plain().await;
    let engine = || world.engine().register::<script>();
    let cases: [(Builder, &str); 9] = [
        (engine().lease(Duration::ZERO), "`lease` is 0ns"),
        (engine().lease(Duration::MAX), "`lease` is"),
        (engine().concurrency(0), "`concurrency` is 0"),
        (engine().poll_interval(Duration::ZERO), "`poll_interval` is 0ns"),
        (engine().size_limit(0), "`size_limit` is 0"),
        (engine().build_id(""), "`build_id`"),
        (engine().schema("a\"; DROP TABLE effects; --"), "the schema name"),
        (engine().schema(""), "the schema name"),
        (engine().register::<namesake>(), "two workflows are named \"script\""),
    ];
    for (builder, cause) in cases {
        let error = builder.launch().await.unwrap_err();
        assert!(matches!(error, Error::Config { .. }));
        assert_has!(error, cause);
    }
    assert_eq!(world.count("pg_namespace WHERE nspname = 'durable'").await, 0);
    engine().register::<script>().shutdown_timeout(Duration::MAX).launch().await.unwrap().shutdown().await;
}

#[tokio::test]
async fn two_declarations_under_one_name_are_refused_unless_they_are_the_same() {
    let world = World::plain().await;
    let limit = |most| RateLimit::new("x").rate(Rate::per_second(most));
    let daily = |input: &str| script::schedule("x", input.to_owned()).cron("0 2 * * mon");
    let pairs: [(Declaration, Declaration, &str); 7] = [
        (Queue::new("x").concurrency(1).into(), Queue::new("x").concurrency_per_key(1).into(), "queues"),
        (limit(1).into(), limit(2).into(), "rate limits"),
        (daily("a").into(), daily("b").into(), "schedules"),
        (daily("a").into(), daily("a").cron("0 3 * * mon").into(), "schedules"),
        (daily("a").into(), daily("a").zone("Europe/Berlin").into(), "schedules"),
        (daily("a").into(), daily("a").priority(1).into(), "schedules"),
        (daily("a").into(), daily("a").overlap(Overlap::Skip).into(), "schedules"),
    ];
    for (first, second, kinds) in pairs {
        let error = world.engine().declare(first).declare(Queue::new("y")).declare(second).launch().await.unwrap_err();
        assert!(matches!(error, Error::Config { .. }));
        assert_has!(error, &format!("two different {kinds} are named \"x\""));
    }
    assert_eq!(world.count("pg_namespace WHERE nspname = 'durable'").await, 0);

    let each_kind = |builder: Builder| builder.declare(Queue::new("x")).declare(limit(1)).declare(daily("a"));
    let spelled_out = daily("a").cron("0 2 * *  MON").zone("UTC").queue("default").priority(0);
    let _engine = each_kind(each_kind(world.engine())).declare(spelled_out).launch().await.unwrap();
}

#[tokio::test]
async fn an_unreachable_database_is_reported_with_its_cause() {
    // Bound and not listening, so the port is this test's and refuses connections.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let pool = PgPool::connect_lazy(&format!("postgres://app:secret@{}/app", socket.local_addr().unwrap())).unwrap();
    let error = soon(Engine::builder(pool).launch()).await.unwrap_err();
    assert!(matches!(error, Error::Database(_)));
    assert_has!(error, "refused");
}

#[tokio::test]
async fn a_database_that_is_not_utf8_is_refused() {
    let cluster = durable::dev::Cluster::start().await.unwrap();
    let options: PgConnectOptions = cluster.url().parse().unwrap();
    let admin = PgPool::connect_with(options.clone()).await.unwrap();
    admin.execute("CREATE DATABASE latin ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0").await.unwrap();
    let pool = PgPool::connect_with(options.database("latin")).await.unwrap();
    let error = Engine::builder(pool.clone()).launch().await.unwrap_err();
    assert!(matches!(&error, Error::Encoding { found, .. } if found == "LATIN1"), "{error}");
    assert!(pool.fetch_all("SELECT FROM pg_namespace WHERE nspname = 'durable'").await.unwrap().is_empty());
}

#[tokio::test]
async fn a_newer_schema_is_refused_only_if_it_is_breaking() {
    let world = World::plain().await;
    assert!(matches!(world.engine().auto_migrate(false).launch().await, Err(Error::SchemaTooOld { found: 0, .. })));
    world.engine().migrate().await.unwrap();

    world.sql("INSERT INTO durable.migrations (version, breaking) VALUES (1000, false)").await;
    let engine = world.engine().register::<script>().auto_migrate(false).launch().await.unwrap();
    assert_eq!(soon(script::start(&engine, "r", "a".into()).await.unwrap().result()).await.unwrap(), "a");

    world.sql("INSERT INTO durable.migrations (version, breaking) VALUES (1001, true)").await;
    let error = world.engine().launch().await.unwrap_err();
    assert!(matches!(error, Error::SchemaTooNew { found: 1001, .. }));
    assert_has!(error, "breaking", "upgrade");
}

#[tokio::test]
async fn twenty_processes_boot_at_once() {
    // A server of its own, since twenty workers would take most of a default one's connections.
    let db = durable::dev::Cluster::start().await.unwrap().database().await.unwrap();
    let world = World::as_it_is(db).await;
    let (db, pool) = (&world.db, world.pool.clone());
    pool.execute("ALTER ROLE CURRENT_USER SET default_transaction_isolation = 'repeatable read'").await.unwrap();
    let mut processes: Vec<_> = (0..20).map(|_| WorkerProcess::prepare(WORKER, db.url())).collect();
    processes.iter_mut().for_each(WorkerProcess::go);
    join_all(processes.iter_mut().map(WorkerProcess::launched)).await;

    let versions: Vec<i32> =
        sqlx::query_scalar("SELECT version FROM durable.migrations").fetch_all(&pool).await.unwrap();
    assert_eq!(versions, [1, 2]);
    let client = Engine::builder(pool).launch().await.unwrap();
    assert_eq!(soon(script::start(&client, "r", String::new()).await.unwrap().result()).await.unwrap(), "");
}

#[tokio::test]
async fn launching_on_a_current_schema_waits_for_no_writer() {
    let world = World::new().await;
    let first = world.client().await;
    let mut tx = world.pool.begin().await.unwrap();
    let run = script::start(&first, "r", "a".into()).in_tx(&mut tx).await.unwrap();
    let _second = soon(world.worker::<script>()).await;
    tx.commit().await.unwrap();
    assert_eq!(soon(run.result()).await.unwrap(), "a");
}

#[tokio::test]
async fn engines_in_two_schemas_do_not_meet() {
    let world = World::plain().await;
    let odd = world.engine().schema("Odd-one").register::<script>().launch().await.unwrap();
    assert_eq!(soon(script::start(&odd, "r", "a tx1".into()).await.unwrap().result()).await.unwrap(), "a tx1");
    assert_eq!(world.count("pg_namespace WHERE nspname = 'durable'").await, 0);

    let usual = world.worker::<script>().await;
    assert_eq!(soon(script::start(&usual, "r", "b".into()).await.unwrap().result()).await.unwrap(), "b");
    world.sql(r#"SELECT "Odd-one".enqueue_workflow('script', '{"labels": "c"}', 'queued')"#).await;
    assert_eq!(soon(script::handle(&odd, "queued").result()).await.unwrap(), "c");
    assert_eq!((world.count("\"Odd-one\".steps").await, world.count("durable.steps").await), (3, 1));
}

#[tokio::test]
async fn checkpoints_reach_the_disk_even_if_the_application_commits_asynchronously() {
    let world = World::plain().await;
    let hasty = PgPoolOptions::new().after_connect(|connection, _| {
        Box::pin(
            async move { connection.execute("SET synchronous_commit = off; SET app.hook = 'ran'").await.map(drop) },
        )
    });
    let hasty = hasty.connect_lazy(world.url()).unwrap();
    let _worker = world.engine_on(hasty.clone()).register::<script>().launch().await.unwrap();
    let client = world.engine_on(hasty).launch().await.unwrap();
    world
        .sql(
            "CREATE FUNCTION at_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                  INSERT INTO public.effects (run, what)
                  VALUES ('commits', current_setting('synchronous_commit') || ' ' || current_setting('app.hook'));
                  RETURN NULL;
              END $$;
              CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON durable.checkpoints
              INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION at_commit();
              CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON durable.inputs
              INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION at_commit()",
        )
        .await;
    soon(script::start(&client, "r", "a tx1".into()).await.unwrap().result()).await.unwrap();
    assert_eq!(world.effects("commits").await, ["on ran"; 3]);
}

#[tokio::test]
async fn an_engine_lets_go_of_the_database_when_it_is_dropped_or_its_pool_closed() {
    let world = World::new().await;
    let named = |name: &str| {
        let options: PgConnectOptions = world.url().parse().unwrap();
        PgPool::connect_lazy_with(options.application_name(name))
    };
    let connections = async |name: &str| {
        world
            .count(&format!("pg_stat_activity WHERE datname = current_database() AND application_name = '{name}'"))
            .await
    };

    let dropped = world.engine_on(named("dropped")).register::<script>().launch().await.unwrap();
    soon(script::start(&dropped, "r", "a tx1".into()).await.unwrap().result()).await.unwrap();
    let most = if support::citus::is_citus().await { 9 } else { 6 };
    assert!((2..=most).contains(&connections("dropped").await));
    drop(dropped);
    eventually(async || connections("dropped").await == 0).await;

    let pool = named("closed");
    let engine = world.engine_on(pool.clone()).register::<script>().launch().await.unwrap();
    soon(pool.close()).await;
    eventually(async || connections("closed").await == 0).await;
    assert!(matches!(script::start(&engine, "late", "a".into()).await, Err(Error::Database(sqlx::Error::PoolClosed))));
    assert!(matches!(soon(script::handle(&engine, "r").result()).await, Err(Error::Database(sqlx::Error::PoolClosed))));
}

#[tokio::test]
async fn the_engines_statements_run_at_read_committed_whatever_the_default() {
    let world = World::plain().await;
    world.engine().migrate().await.unwrap();
    world
        .sql(
            "CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 INSERT INTO public.effects (run, what) VALUES ('level', current_setting('transaction_isolation'));
                 RETURN NULL;
             END $$;
             CREATE TRIGGER note AFTER INSERT OR UPDATE ON durable.runs EXECUTE FUNCTION note()",
        )
        .await;
    let options: sqlx::postgres::PgConnectOptions = world.url().parse().unwrap();
    let pool = sqlx::PgPool::connect_lazy_with(options.options([("default_transaction_isolation", "serializable")]));
    let engine = world.engine_on(pool).register::<script>().launch().await.unwrap();
    let runs = engine.start_all([script::start(&engine, "r", "a".to_owned()).limit_key("k")]).await.unwrap();
    soon(runs[0].result()).await.unwrap();
    assert_eq!(world.texts("SELECT DISTINCT what FROM effects WHERE run = 'level'").await, ["read committed"]);
}
