//! The engine's own connections follow the options of the application's pool, and an idle worker is quiet.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use durable::{Engine, Retention};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{Executor, PgPool};
use support::proxy::Proxy;
use support::script::script;
use support::{World, eventually, soon};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const ENGINES: &str = "pg_stat_activity WHERE datname = current_database() AND application_name = 'engine'";
const HOUR: Duration = Duration::from_hours(1);

fn pool(world: &World, options: PgPoolOptions) -> PgPool {
    options.connect_lazy_with(world.url().parse::<PgConnectOptions>().unwrap().application_name("engine"))
}

async fn use_every_group(engine: &Engine) {
    let run = script::start(engine, uuid::Uuid::new_v4().to_string(), String::new()).await.unwrap();
    engine.admin().story(run.id()).await.unwrap();
    run.cancel().await.unwrap();
}

#[tokio::test]
async fn they_close_after_the_idle_timeout_at_the_end_of_their_lifetime_and_with_the_pool() {
    let (world, brief) = (World::new().await, Duration::from_millis(200));
    let kept = || PgPoolOptions::new().idle_timeout(None).max_lifetime(None);
    for (options, is_closed) in
        [(kept().idle_timeout(brief), false), (kept().max_lifetime(brief), false), (kept(), true)]
    {
        let pool = pool(&world, options);
        let client = world.engine_on(pool.clone()).launch().await.unwrap();
        use_every_group(&client).await;
        if is_closed {
            assert!(world.count(ENGINES).await > 0);
            pool.close().await;
        }
        eventually(async || world.count(ENGINES).await == 0).await;
    }
}

#[tokio::test]
async fn one_in_constant_use_is_replaced_at_the_end_of_its_lifetime() {
    let world = World::new().await;
    let pool = pool(&world, PgPoolOptions::new().max_lifetime(Duration::from_millis(200)));
    let builder = world.engine_on(pool).register::<script>().poll_only(true).poll_interval(Duration::from_millis(5));
    let _worker = builder.launch().await.unwrap();
    let now = world.texts("SELECT now()::text").await.remove(0);
    eventually(async || world.count(&format!("{ENGINES} AND backend_start < '{now}'")).await == 0).await;
}

#[tokio::test]
async fn they_go_through_the_pools_hooks_and_one_that_the_server_has_ended_is_not_used() {
    let world = World::undistributed().await;
    let (acquired, released) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let (on_acquire, on_release) = (acquired.clone(), released.clone());
    let options = PgPoolOptions::new()
        .before_acquire(move |_, _| {
            on_acquire.fetch_add(1, SeqCst);
            Box::pin(async { Ok(true) })
        })
        .after_release(move |connection, _| {
            on_release.fetch_add(1, SeqCst);
            Box::pin(async { connection.execute("DISCARD ALL").await.map(|_| true) })
        });
    let client = world.engine_on(pool(&world, options)).auto_migrate(true).launch().await.unwrap();
    let is_released =
        async || world.count(&format!("{ENGINES} AND state = 'idle' AND query = 'DISCARD ALL'")).await == 1;
    eventually(is_released).await;
    // A client's health is one statement, which is not sent again if it fails.
    eventually(async || client.health().await.is_good() && acquired.load(SeqCst) > 0).await;
    let releases = released.load(SeqCst);
    eventually(async || released.load(SeqCst) > releases && is_released().await).await;

    world.sql(&format!("SELECT pg_terminate_backend(pid, 10000) FROM {ENGINES}")).await;
    assert!(client.health().await.is_good());
    use_every_group(&client).await;
}

#[tokio::test]
async fn a_slow_hook_does_not_cost_the_last_connection_that_a_limit_allows() {
    let world = World::plain().await.use_role(&[]).await;
    world.pool.close().await;
    let owner = world.db.pool().await.unwrap();
    owner.execute(sqlx::AssertSqlSafe(format!("ALTER DATABASE {} CONNECTION LIMIT 1", world.name()))).await.unwrap();
    owner.close().await;
    let slow = PgPoolOptions::new()
        .after_connect(|to, _| Box::pin(async { to.execute("SELECT pg_sleep(0.5)").await.map(drop) }));
    let client = Engine::builder(pool(&world, slow)).launch().await.unwrap();
    assert!(client.health().await.is_good());
}

#[test]
fn an_engine_can_be_dropped_outside_its_runtime() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let world = runtime.block_on(World::new());
    let client =
        runtime.block_on(async { world.engine_on(pool(&world, PgPoolOptions::new())).launch().await.unwrap() });
    runtime.block_on(use_every_group(&client));
    drop(client);
    runtime.block_on(async move { eventually(async || world.count(ENGINES).await == 0).await });
}

#[tokio::test]
async fn with_long_intervals_only_the_two_polls_that_slow_down_are_left() {
    let world = World::undistributed().await;
    let link = Proxy::to(world.url()).await;
    let builder = world.engine_on(link.pool()).register::<script>().poll_interval(HOUR).lease(HOUR);
    let builder = builder.retention(Retention::new().completed(Duration::from_secs(1)));
    link.record();
    let worker = builder.declare(script::schedule("s", String::new()).cron("@yearly")).launch().await.unwrap();
    eventually(async || link.executions_of("LISTEN") == 1).await;
    world.let_pass("2 s").await;
    link.record();
    world.let_pass("3 s").await;
    // Their pauses double from 2 ms after the last sign of work, so by now each comes at most three times.
    let mut sent = link.statements();
    sent.retain(|sql| !sql.starts_with("SELECT pg_catalog.current_setting('default_transaction_isolation')"));
    assert!(
        sent.len() <= 6 && sent.iter().all(|sql| sql.contains("claim_runs") || sql.contains("drain_and_look")),
        "{sent:?}"
    );

    // It still hears of work.
    let schedule =
        script::schedule("soon", "a".to_owned()).every(Duration::from_secs(3)).overlap(durable::Overlap::Allow);
    world.client().await.declare(schedule).await.unwrap();
    eventually(async || world.count("effects WHERE what = 'a'").await >= 2).await;
    let debounced = script::start(&worker, "debounced", String::new()).debounce("key", Duration::from_millis(50));
    soon(debounced.await.unwrap().result()).await.unwrap();
    worker.shutdown().await;
}

#[tokio::test]
async fn a_listening_connection_that_has_gone_silent_is_closed() {
    let world = World::new().await;
    let direct: PgConnectOptions = world.url().parse().unwrap();
    let (listener, (closed, mut closes)) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), tokio::sync::mpsc::unbounded_channel());
    let options = direct.clone().host("127.0.0.1").port(listener.local_addr().unwrap().port());
    // This relays everything, except that it swallows what a connection sends after its LISTEN.
    let relay = async move |mut client: TcpStream| {
        let mut server = TcpStream::connect((direct.get_host(), direct.get_port())).await?;
        let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
        let requests = async {
            let (mut bytes, mut is_listening) = (vec![0; 1 << 16], false);
            while let Ok(length @ 1..) = from_client.read(&mut bytes).await {
                if !is_listening {
                    to_server.write_all(&bytes[..length]).await?;
                }
                is_listening |= bytes[..length].windows(8).any(|part| part == b"LISTEN \"");
            }
            closed.send(is_listening).map_err(std::io::Error::other)
        };
        tokio::select! {
            ended = requests => ended,
            ended = tokio::io::copy(&mut from_server, &mut to_client) => ended.map(drop),
        }
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let relay = relay.clone();
            tokio::spawn(async move { relay(client).await });
        }
    });
    let builder = world.engine_on(PgPool::connect_lazy_with(options)).register::<script>();
    let _worker = builder.lease(Duration::from_secs(1)).launch().await.unwrap();
    while !soon(closes.recv()).await.unwrap() {}
}
