//! Databases on a Citus cluster, when `DATABASE_URL` names its coordinator.

use durable::Engine;
use durable::dev::Database;
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, PgPool};
use tokio::sync::{Mutex, OnceCell};

static NODES: OnceCell<Vec<(String, i32)>> = OnceCell::const_new();

/// The coordinator's address and then the nodes', or nothing if this is not Citus.
async fn nodes() -> &'static [(String, i32)] {
    let find = async || {
        let Some(url) = std::env::var("DATABASE_URL").ok().filter(|url| !url.is_empty()) else { return Vec::new() };
        let mut connection = PgConnection::connect(&url).await.unwrap();
        let nodes = sqlx::query_as("SELECT nodename, nodeport FROM pg_dist_node ORDER BY groupid");
        nodes.fetch_all(&mut connection).await.unwrap_or_default()
    };
    NODES.get_or_init(find).await
}

pub async fn is_citus() -> bool {
    !nodes().await.is_empty()
}

/// The same without asking. It is false until a test has made its database.
#[allow(dead_code, reason = "the benchmark includes this file too")]
pub fn is_known_citus() -> bool {
    NODES.get().is_some_and(|nodes| !nodes.is_empty())
}

/// Distributing takes seconds, so it is done once, to a database that the others are copies of.
const TEMPLATE: &str = "durable_test_template";

fn on_node(pool: &PgPool, (host, port): &(String, i32), database: &str) -> PgConnectOptions {
    (*pool.connect_options()).clone().host(host).port(*port as u16).database(database)
}

fn name_of(pool: &PgPool) -> String {
    pool.connect_options().get_database().unwrap().to_owned()
}

async fn run(options: &PgConnectOptions, statements: &[&str]) {
    let mut connection = PgConnection::connect_with(options).await.unwrap();
    for sql in statements {
        connection.execute(AssertSqlSafe(*sql)).await.unwrap();
    }
}

/// Makes a new database on the coordinator into a cluster with the same nodes.
pub async fn join_nodes(pool: &PgPool) {
    // Adding a node alters its roles, which all its databases share.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
    let (name, _turn) = (name_of(pool), ONE_AT_A_TIME.lock().await);
    for (place, node) in nodes().await.iter().enumerate() {
        if place > 0 {
            let create = format!("CREATE DATABASE {name} TEMPLATE template0 ENCODING 'UTF8' LOCALE 'C'");
            run(&on_node(pool, node, "postgres"), &[&create]).await;
        }
        run(&on_node(pool, node, &name), &["CREATE EXTENSION citus"]).await;
        let join =
            if place == 0 { "SELECT citus_set_coordinator_host($1, $2)" } else { "SELECT citus_add_node($1, $2)" };
        sqlx::query(join).bind(&node.0).bind(node.1).execute(pool).await.unwrap();
    }
}

async fn make_template() {
    let db = Database::new().await.unwrap();
    let pool = db.pool().await.unwrap();
    join_nodes(&pool).await;
    Engine::builder(pool.clone()).distribute().await.unwrap();
    let name = name_of(&pool);
    for node in nodes().await {
        let close = format!("ALTER DATABASE {name} ALLOW_CONNECTIONS false");
        let empty = format!("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'");
        let (drop, rename) =
            (format!("DROP DATABASE IF EXISTS {TEMPLATE}"), format!("ALTER DATABASE {name} RENAME TO {TEMPLATE}"));
        run(
            &on_node(&pool, node, "postgres"),
            &["SET citus.enable_ddl_propagation = off", &close, &empty, &drop, &rename],
        )
        .await;
    }
}

/// A database with a distributed schema. It also drops from the nodes the databases that the coordinator has dropped.
pub async fn distributed_database() -> Database {
    static MADE: OnceCell<()> = OnceCell::const_new();
    static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
    MADE.get_or_init(make_template).await;
    let _turn = ONE_AT_A_TIME.lock().await;
    let db = Database::new().await.unwrap();
    let pool = PgPool::connect_lazy(db.url()).unwrap();
    let (name, mut found) = (name_of(&pool), Vec::new());
    for node in nodes().await.iter().rev() {
        let mut connection = PgConnection::connect_with(&on_node(&pool, node, "postgres")).await.unwrap();
        for sql in [format!("DROP DATABASE IF EXISTS {name}"), format!("CREATE DATABASE {name} TEMPLATE {TEMPLATE}")] {
            connection.execute(AssertSqlSafe(sql)).await.unwrap();
        }
        let names =
            sqlx::query_scalar::<_, String>("SELECT datname::text FROM pg_database WHERE datname ~ '^durable_dev_'");
        found.push((names.fetch_all(&mut connection).await.unwrap(), connection, node));
    }
    let (live, ..) = found.pop().unwrap();
    for (names, mut connection, node) in found {
        for stale in names.iter().filter(|name| !live.contains(name)) {
            // A test can end between the two phases of a commit, which would then keep a shard of any database from being moved.
            let prepared =
                sqlx::query_scalar::<_, String>("SELECT gid FROM pg_prepared_xacts WHERE database = $1").bind(stale);
            for gid in prepared.fetch_all(&mut connection).await.unwrap() {
                run(&on_node(&pool, node, stale), &[&format!("ROLLBACK PREPARED '{gid}'")]).await;
            }
            let _ = connection.execute(AssertSqlSafe(format!("DROP DATABASE IF EXISTS {stale} WITH (FORCE)"))).await;
        }
    }
    db
}
