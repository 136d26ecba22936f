//! Batched tx steps when the database or the worker fails.

use std::time::Duration;

use support::proxy::Proxy;
use support::{World, eventually, soon};

use super::{assert_booked_once, booking, launch, start_all};

#[tokio::test]
async fn a_reply_that_is_lost_at_any_statement_of_a_batch_costs_no_attempt_and_doubles_nothing() {
    for statement in ["begin_tx_batch", "INSERT INTO public.effects", "allow_commit", "COMMIT\0"] {
        let world = World::new().await;
        let proxy = Proxy::to(world.url()).await;
        let (engine, batches) = launch(world.engine_on(proxy.pool()).register::<booking>()).await;
        proxy.lose_reply_to(statement);
        assert_booked_once(&world, &start_all(&engine, "a b c d").await).await;
        assert_eq!(proxy.replies_lost(), 1, "{statement}");
        if statement.starts_with("COMMIT") {
            assert_eq!(batches.sizes(), [4], "a commit that was in doubt is adopted");
        }
    }
}

#[tokio::test]
async fn a_batch_whose_worker_is_superseded_commits_nothing() {
    let world = World::new().await;
    world.close("gate").await;
    let proxy = Proxy::to(world.url()).await;
    let (first, begun) =
        launch(world.engine_on(proxy.pool()).register::<booking>().lease(Duration::from_secs(1))).await;
    start_all(&first, "a gate b").await;
    eventually(async || !begun.sizes().is_empty()).await;
    proxy.set_silent(true);

    let (second, repeated) = launch(world.engine().register::<booking>()).await;
    eventually(async || !repeated.sizes().is_empty()).await;
    proxy.set_silent(false);
    world.open("gate").await;
    assert_booked_once(&world, &["r0", "r1", "r2"].map(|id| booking::handle(&second, id))).await;
}

#[tokio::test]
async fn a_shutdown_lets_a_batch_under_way_commit() {
    let world = World::new().await;
    world.close("gate").await;
    let (first, batches) = launch(world.engine().register::<booking>().shutdown_timeout(Duration::from_secs(60))).await;
    start_all(&first, "a gate b").await;
    eventually(async || !batches.sizes().is_empty()).await;
    soon(async { tokio::join!(biased; first.shutdown(), world.open("gate")) }).await;
    assert_eq!((world.count("durable.steps").await, world.count("effects").await), (3, 3));
}

#[tokio::test]
async fn a_constraint_that_fails_at_the_commit_fails_only_its_call() {
    let world = World::plain().await;
    world.sql("ALTER TABLE effects ADD UNIQUE (what) DEFERRABLE INITIALLY DEFERRED; INSERT INTO effects (run, what) VALUES ('', 'taken')").await;
    let (engine, _) = launch(world.engine().register::<booking>()).await;
    let runs = start_all(&engine, "taken a b c").await;
    crate::assert_has!(format!("{:#}", support::failure(&runs[0]).await), "duplicate key");
    assert_booked_once(&world, &runs[1..]).await;
}
