//! What a workflow costs in round trips and commits.

use durable::{Ctx, Failure, step, tx_step, workflow};
use sqlx::PgConnection;
use support::job::{GO, job};
use support::proxy::Proxy;
use support::{World, soon};

/// What a run has no need to read while it stays in the process that started it.
const READS: [&str; 3] = ["read_history_page(", "read_inbox(", "read_states("];
const PING: &[u8] = b"S\0\0\0\x04";

#[step]
async fn nothing() -> Result<(), Failure> {
    Ok(())
}

#[tx_step]
async fn nothing_in(_tx: &mut PgConnection) -> Result<(), Failure> {
    Ok(())
}

#[workflow]
async fn counted(cx: &mut Ctx<'_>, steps: u32, tx_steps: u32) -> Result<(), Failure> {
    for _ in 0..steps {
        nothing(cx).await?;
    }
    for _ in 0..tx_steps {
        nothing_in(cx).await?;
    }
    Ok(())
}

/// The transactions whose rows the run is left with.
async fn commits(world: &World) -> i64 {
    let rows =
        ["runs", "inputs", "checkpoints", "results"].map(|table| format!("SELECT xmin::text FROM durable.{table}"));
    world.count(&format!("({}) commits", rows.join(" UNION "))).await
}

#[tokio::test]
async fn a_workflow_takes_one_statement_to_start_one_for_each_step_and_one_to_finish() {
    let world = World::plain().await;
    let link = Proxy::to(world.url()).await;
    // It has slots beyond those that a claim can have reserved.
    let engine = world
        .engine_on(link.pool())
        .register::<counted>()
        .concurrency(100)
        .build_id("the build")
        .launch()
        .await
        .unwrap();
    link.record();
    soon(counted::start(&engine, "r", 3, 0).await.unwrap().result()).await.unwrap();
    let run_id: uuid::Uuid = world.all("SELECT run_id FROM durable.workflows").await[0];
    assert_eq!((link.requests_with(run_id), link.requests_with("the build"), commits(&world).await), (2, 3, 5));
    assert_eq!(READS.map(|read| link.executions_of(read)), [0; 3]);
}

/// Without this, the test above would go on passing if one of the functions were renamed.
#[tokio::test]
async fn a_run_that_is_suspended_and_awaited_from_afar_takes_each_of_the_reads() {
    let world = World::plain().await;
    let link = Proxy::to(world.url()).await;
    let engine = world.engine_on(link.pool()).register::<job>().waiting_in_memory(0).launch().await.unwrap();
    link.record();
    job::start(&engine, "r", 0, String::new(), "wait".to_owned()).await.unwrap();
    world.until_any("durable.runs WHERE status = 'waiting' AND worker IS NULL").await;
    let run = job::handle(&engine, "r");
    run.signal(GO, ()).await.unwrap();
    soon(run.result()).await.unwrap();
    for read in READS {
        assert!(link.executions_of(read) > 0, "{read}");
    }
}

#[tokio::test]
async fn the_proxy_counts_a_statement_that_was_prepared_before_it_began_to_record() {
    let world = World::plain().await;
    let link = Proxy::to(world.url()).await;
    let mut connection = link.pool().acquire().await.unwrap();
    // The argument is longer than the proxy reads at once.
    let measure = || sqlx::query("SELECT octet_length($1)").bind("a".repeat(200_000));
    measure().execute(&mut *connection).await.unwrap();
    link.record();
    for _ in 0..2 {
        measure().execute(&mut *connection).await.unwrap();
    }
    assert_eq!((link.executions_of("octet_length"), link.requests_with("octet_length")), (2, 0));
}

#[tokio::test]
async fn a_tx_step_takes_three_round_trips_beside_its_own_and_keeps_its_connection_for_the_next() {
    let world = World::new().await;
    let link = Proxy::to(world.url()).await;
    let pool = link.pool();
    let engine = world.engine_on(pool.clone()).register::<counted>().launch().await.unwrap();
    link.record();
    soon(counted::start(&engine, "r", 0, 200).await.unwrap().result()).await.unwrap();
    assert_eq!(["BEGIN", "nothing_in", "COMMIT\0"].map(|part| link.requests_with(part)), [200; 3]);
    assert_eq!(commits(&world).await, 202);
    let pings = link.requests_of(PING);
    assert!(pings < 300, "{pings} pings, where two for each step would be 400");
    support::eventually(async || pool.num_idle() == pool.size() as usize).await;
    assert!(link.requests_of(PING) > 0, "the pool's pings were not recognised");
}

#[tokio::test]
async fn so_does_a_lone_call_of_a_batched_step() {
    #[tx_step(batch = 8)]
    async fn nothing_for(_tx: &mut PgConnection, calls: &[u32]) -> Result<Vec<()>, Failure> {
        Ok(vec![(); calls.len()])
    }
    #[workflow]
    async fn lone(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        for n in 0..200 {
            nothing_for(cx, n).await?;
        }
        Ok(())
    }
    let world = World::new().await;
    let link = Proxy::to(world.url()).await;
    let engine = world.engine_on(link.pool()).register::<lone>().launch().await.unwrap();
    link.record();
    soon(lone::start(&engine, "r").await.unwrap().result()).await.unwrap();
    assert_eq!(["BEGIN", "nothing_for", "COMMIT\0"].map(|part| link.requests_with(part)), [200; 3]);
    assert!(link.requests_of(PING) < 300, "{} pings", link.requests_of(PING));
}

#[tokio::test]
async fn the_pools_hooks_run_between_the_tx_steps_of_different_runs() {
    #[tx_step]
    async fn claim_session(tx: &mut PgConnection) -> sqlx::Result<String> {
        let sql = "SELECT current_setting('application_name'), set_config('application_name', 'a tenant', false)";
        sqlx::query_scalar(sql).fetch_one(tx).await
    }
    #[workflow]
    async fn tenant(cx: &mut Ctx<'_>) -> Result<String, Failure> {
        claim_session(cx).await
    }
    let world = World::new().await;
    let options = sqlx::postgres::PgPoolOptions::new().max_connections(2).after_release(|connection, _| {
        Box::pin(async move { sqlx::Executor::execute(connection, "RESET ALL").await.map(|_| true) })
    });
    let engine =
        world.engine_on(options.connect_lazy(world.url()).unwrap()).register::<tenant>().launch().await.unwrap();
    for run in engine.start_all((0..50).map(|n| tenant::start(&engine, format!("r{n}")))).await.unwrap() {
        assert_ne!(soon(run.result()).await.unwrap(), "a tenant");
    }
}
