//! Living in the application's database.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use durable::admin::{Action, Filter, Operator};
use durable::dev::{Cluster, Database};
use durable::{
    Builder, Ctx, Engine, Error, Failure, Overlap, Queue, Rate, RateLimit, Retention, Topic, tx_step, workflow,
};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgSslMode};
use sqlx::{AssertSqlSafe, Executor, PgConnection, PgPool};
use support::desk::Desk;
use support::job::{GO, job};
use support::proxy::Proxy;
use support::script::{script, transact};
use support::{World, cancellation, failure, soon};

use crate::assert_has;

#[workflow]
async fn sundry(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    transact(cx, "tx").await?;
    cx.publish(Topic::new("topic"), 1).await;
    cx.signal("signalled", GO, ()).await.map(drop)
}

/// Uses every part of the engine that has SQL of its own.
pub async fn tour(world: &World, builder: Builder) {
    let desk = Desk::open().await;
    let builder = builder.register::<job>().register::<script>().register::<sundry>().lease(Duration::from_secs(5));
    let builder = builder.declare(Queue::new("q").concurrency(4).concurrency_per_key(1).rate(Rate::per_second(1_000)));
    let engine =
        builder.declare(RateLimit::new("desk").rate(Rate::new(1, Duration::from_millis(50)))).launch().await.unwrap();
    engine.declare(script::schedule("s", "a".to_owned()).cron("@yearly").overlap(Overlap::Wait)).await.unwrap();

    let starts = [
        desk.job(&engine, "a-1", "flaky sleep child again"),
        desk.job(&engine, "signalled", "wait").dedupe_key("k"),
        desk.job(&engine, "debounced", "call").debounce("k", Duration::from_millis(1)),
    ];
    let runs = engine.start_all(starts).await.unwrap();
    let sundry = sundry::start(&engine, "sundry").await.unwrap();
    soon(sundry.result()).await.unwrap();
    assert_eq!(sundry.latest(Topic::<i32>::new("topic")).await.unwrap().unwrap().value, 1);
    for run in &runs {
        soon(run.result()).await.unwrap();
    }
    soon(script::handle(&engine, engine.schedule("s").trigger().await.unwrap()).result()).await.unwrap();

    let failed = desk.job(&engine, "failed", "fail").await.unwrap();
    failure(&failed).await;
    assert!(matches!(failed.retry().await, Err(durable::Error::Refused { .. })));
    failed.delete().await.unwrap();
    let cancelled = desk.job(&engine, "cancelled", "wait").delay(Duration::from_secs(3600)).await.unwrap();
    job::resume(&engine, "cancelled").await.unwrap().cancel().await.unwrap();
    cancellation(&cancelled).await;

    world.close("tx-open").await;
    let open = script::start(&engine, "open", "tx-open".to_owned()).await.unwrap();
    world.until_effect("open", "in tx-open").await;
    assert!(soon(open.terminate()).await.unwrap());
    assert_eq!(open.export().await.unwrap().workflow(), "script");

    let admin = engine.admin();
    assert_eq!(admin.story("sundry").await.unwrap().run.workflow, "sundry");
    assert_eq!(admin.list(&Filter::new(), 2, None).await.unwrap().runs.len(), 2);
    assert_eq!(admin.count(&Filter::new().id_prefix("sund")).await.unwrap(), 1);
    assert_eq!(admin.workers().await.unwrap().len(), 1);
    assert_eq!(admin.schedules().await.unwrap().len(), 1);
    assert!(admin.queues().await.unwrap().iter().any(|queue| queue.name == "q"));
    assert_eq!(admin.activity(Duration::from_secs(60), 2).await.unwrap().len(), 2);
    assert!(!admin.checkup().await.unwrap().is_empty());
    admin.dry_run("sundry", &Action::delete(), &Operator::new("tourist")).await.unwrap();

    assert_eq!(engine.purge(&Retention::new().completed(Duration::from_micros(1))).await.unwrap(), 6);
    assert_eq!(world.count("effects WHERE what ~ '^tx'").await, 1);
    engine.shutdown().await;
}

fn pool_that_begins_with(sql: &'static str, world: &World) -> PgPool {
    let options =
        PgPoolOptions::new().after_connect(move |to, _| Box::pin(async move { to.execute(sql).await.map(drop) }));
    options.connect_lazy(world.url()).unwrap()
}

#[tokio::test]
async fn a_role_with_data_privileges_runs_on_what_the_owner_has_applied() {
    let cluster = Cluster::start().await.unwrap();
    let world = World::on(cluster.database().await.unwrap()).await;
    world.sql("CREATE ROLE app LOGIN PASSWORD 'secret'; GRANT ALL ON effects, effects_id_seq TO app").await;
    let options = world.url().parse::<PgConnectOptions>().unwrap().username("app").password("secret");
    let builder = || world.engine_on(PgPool::connect_lazy_with(options.clone()));
    assert!(matches!(builder().launch().await, Err(Error::SchemaTooOld { found: 0, .. })));

    for _ in 0..2 {
        world.sql(&durable::migration_sql("durable").unwrap()).await;
    }
    assert_has!(builder().launch().await.unwrap_err(), "permission denied for schema durable");
    let manual = include_str!("../../docs/database.md");
    world.sql(manual.split("```sql").nth(1).unwrap().split("```").next().unwrap()).await;
    tour(&world, builder()).await;
}

#[tokio::test]
async fn the_applications_own_migrations_go_before_after_or_around_ours() {
    let theirs = sqlx::migrate!("tests/fixtures/application");
    for order in ["ours theirs ours theirs", "theirs ours theirs ours", "inside ours theirs"] {
        let db = Database::new().await.unwrap();
        let pool = db.pool().await.unwrap();
        for whose in order.split(' ') {
            match whose {
                "ours" => Engine::builder(pool.clone()).migrate().await.unwrap(),
                "theirs" => theirs.run(&pool).await.unwrap(),
                _ => {
                    let sql = format!("{} CREATE TABLE unqualified ()", durable::migration_sql("durable").unwrap());
                    pool.execute(AssertSqlSafe(sql)).await.unwrap();
                    pool.execute("DROP TABLE public.unqualified").await.unwrap();
                }
            }
        }
        let world = World::as_it_is(db).await;
        assert_eq!(world.count("_sqlx_migrations").await, 1);
        assert_eq!(world.count("pg_tables WHERE schemaname = 'public'").await, 3);
        let engine = world.engine().register::<script>().auto_migrate(false).launch().await.unwrap();
        soon(script::start(&engine, "r", "tx".to_owned()).await.unwrap().result()).await.unwrap();
    }
}

fn text_under(path: &Path) -> String {
    match path.is_dir() {
        true => path.read_dir().unwrap().map(|entry| text_under(&entry.unwrap().path())).collect(),
        false => std::fs::read_to_string(path).unwrap(),
    }
}

#[tokio::test]
async fn a_custom_schema_is_untouched_by_what_the_search_path_puts_first() {
    let world = World::undistributed().await;
    world.sql(&durable::migration_sql("durable").unwrap()).await;
    // Every table and function of ours, and every function of Postgres's that we name, has a double that fails.
    let used = text_under(&Path::new(env!("CARGO_MANIFEST_DIR")).join("durable/src/store"))
        + &durable::migration_sql("durable").unwrap();
    let doubles = "
        SELECT format('CREATE FUNCTION traps.%I(%s) RETURNS int LANGUAGE plpgsql AS $$ BEGIN RAISE $t$trapped$t$; END $$',
                      proname, replace(oidvectortypes(proargtypes), '\"any\"', 'anyelement'))
        FROM pg_proc WHERE pronamespace = 'pg_catalog'::regnamespace AND $1 ~ ('\\m' || proname || '\\(')
          AND oidvectortypes(proargtypes) !~ 'internal|cstring' AND proname <> 'hashtext'
        UNION SELECT format('CREATE TABLE traps.%I ()', relname) FROM pg_class WHERE relnamespace = 'durable'::regnamespace";
    let doubles: Vec<String> = sqlx::query_scalar(doubles).bind(used).fetch_all(&world.pool).await.unwrap();
    world.sql(&format!("DROP SCHEMA durable CASCADE; CREATE SCHEMA traps; {}", doubles.join(";"))).await;
    let pool = pool_that_begins_with("SET search_path = traps, pg_catalog", &world);
    assert_has!(pool.execute("SELECT statement_timestamp()").await.unwrap_err(), "trapped");
    tour(&world, world.engine_on(pool).schema("Our-Workflows")).await;
}

#[tokio::test]
async fn a_tx_step_may_change_its_search_path_and_its_role() {
    #[tx_step]
    async fn as_tenant(tx: &mut PgConnection) -> sqlx::Result<()> {
        tx.execute("SET LOCAL search_path = ''; SET LOCAL ROLE tenant; INSERT INTO public.notes VALUES (1)")
            .await
            .map(drop)
    }
    #[workflow]
    async fn noting(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        as_tenant(cx).await?;
        as_tenant(cx).await
    }
    let cluster = Cluster::start().await.unwrap();
    let world = World::on(cluster.database().await.unwrap()).await;
    world
        .sql(
            "CREATE ROLE tenant; CREATE TABLE notes (n int); GRANT ALL ON notes, effects, effects_id_seq TO tenant;
             CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 INSERT INTO public.effects (run, what) VALUES ('at commit', current_user);
                 RETURN NULL;
             END $$;
             CREATE CONSTRAINT TRIGGER note AFTER INSERT ON notes INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()",
        )
        .await;
    let engine = world.worker::<noting>().await;
    soon(noting::start(&engine, "r").await.unwrap().result()).await.unwrap();
    assert_eq!(world.effects("at commit").await, ["tenant"; 2]);
}

#[tokio::test]
async fn nothing_is_left_on_a_session_between_transactions() {
    assert_eq!(left_on_sessions(100).await, ["inspected", "prepared statement"]);
}

#[tokio::test]
async fn with_no_statement_cache_not_even_a_prepared_statement_is() {
    assert_eq!(left_on_sessions(0).await, ["inspected"]);
}

/// What inspections between the transactions of a tour find.
async fn left_on_sessions(cached_statements: usize) -> Vec<String> {
    let world = World::new().await;
    let link = Proxy::to(world.url()).await;
    link.inspect_between_transactions(
        "INSERT INTO public.effects (run, what) SELECT 'session', what FROM (
             SELECT 'inspected' AS what
             UNION ALL SELECT DISTINCT 'prepared statement' FROM pg_prepared_statements
             UNION ALL SELECT 'cursor ' || name FROM pg_cursors
             UNION ALL SELECT 'setting ' || name FROM pg_settings WHERE source = 'session'
             UNION ALL SELECT 'listening' FROM pg_listening_channels()
             UNION ALL SELECT 'temporary table' WHERE pg_my_temp_schema() <> 0
             UNION ALL SELECT 'lock' FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'advisory') left_over",
    );
    let options = link.url().parse::<PgConnectOptions>().unwrap().statement_cache_capacity(cached_statements);
    tour(&world, world.engine_on(PgPool::connect_lazy_with(options)).poll_only(true)).await;
    world.texts("SELECT DISTINCT what FROM effects WHERE run = 'session' ORDER BY what").await
}

#[tokio::test]
async fn every_connection_uses_the_pools_tls() {
    let cluster = Cluster::start().await.unwrap();
    let mut world = World::on(cluster.database().await.unwrap()).await;
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let folder = std::path::PathBuf::from(world.texts("SHOW data_directory").await.remove(0));
    let hba = "hostssl all all 127.0.0.1/32 password".to_owned();
    for (file, text) in [
        ("server.crt", identity.cert.pem()),
        ("server.key", identity.signing_key.serialize_pem()),
        ("pg_hba.conf", hba),
    ] {
        std::fs::write(folder.join(file), text).unwrap();
        std::fs::set_permissions(folder.join(file), PermissionsExt::from_mode(0o600)).unwrap();
        std::os::unix::fs::chown(folder.join(file), Some(folder.metadata().unwrap().uid()), None).unwrap();
    }
    world.sql("ALTER SYSTEM SET ssl = on").await;
    cluster.crash(Duration::ZERO).await.unwrap();
    assert_has!(world.engine().launch().await.unwrap_err(), "no encryption");

    let options: PgConnectOptions = world.url().parse().unwrap();
    let options = options.ssl_mode(PgSslMode::VerifyFull).ssl_root_cert_from_pem(identity.cert.pem().into_bytes());
    world.pool = PgPool::connect_lazy_with(options.clone());
    tour(&world, world.engine_on(PgPool::connect_lazy_with(options))).await;
}
