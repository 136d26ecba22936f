//! The order of a run's progress, and when it restarts.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use durable::{Attempt, Ctx, Failure, Handle, Topic, Workflow, step, workflow};
use futures_util::future::{join_all, try_join_all};
use futures_util::{FutureExt, TryStreamExt};
use support::proxy::Proxy;
use support::{Outside, World, soon};

const COUNT: Topic<u32> = Topic::new("so_far");

/// Each value that the run publishes, with whether it restarts.
async fn published<W: Workflow>(run: &Handle<W>) -> Vec<(u32, bool)> {
    soon(run.follow(COUNT, 0).map_ok(|update| (update.value, update.restarts)).try_collect()).await.unwrap()
}

fn counting_to(end: u32) -> Vec<(u32, bool)> {
    (0..end).map(|n| (n, false)).collect()
}

#[tokio::test]
async fn branches_publish_in_the_order_of_their_calls_through_a_lost_reply_and_a_crash() {
    #[workflow]
    async fn wide(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let next = &AtomicU32::new(0);
        let branches: Vec<_> = (0..50).map(|n| cx.branch(format!("b{n}x"))).collect();
        let mut publishing = Vec::new();
        for mut cx in branches {
            publishing.push(async move {
                for _ in 0..2 {
                    cx.publish(COUNT, next.fetch_add(1, SeqCst)).await;
                }
            });
        }
        join_all(publishing).await;
        Ok(())
    }
    let world = World::new().await;
    let (client, link) = (world.client().await, Proxy::to(world.url()).await);
    let first = world.engine_on(link.pool()).register::<wide>().launch().await.unwrap();
    link.lose_reply_to("b10x/@publish");
    let trap = link.hold_request("b30x/@publish");
    let run = wide::start(&client, "r").await.unwrap();
    soon(trap.sprung()).await;
    first.shutdown().await;
    let _second = world.worker::<wide>().await;
    assert_eq!(published(&run).await, counting_to(100));
    assert_eq!(link.replies_lost(), 1);
}

#[tokio::test]
async fn a_steps_futures_publish_in_order_and_only_its_next_attempt_restarts() {
    #[step(retries = 1, backoff = "1ms")]
    async fn burst(#[attempt] attempt: &Attempt) -> Result<(), Failure> {
        try_join_all((0..100).map(|n| attempt.publish(COUNT, n))).await?;
        if attempt.number() == 1 { Err("cut off".into()) } else { Ok(()) }
    }
    #[workflow]
    async fn bursts(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        burst(cx).await
    }
    let (world, mut expected) = (World::new().await, [counting_to(100), counting_to(100)].concat());
    let link = Proxy::to(world.url()).await;
    let engine = world.engine_on(link.pool()).register::<bursts>().launch().await.unwrap();
    link.lose_reply_to("so_far");
    expected[100].1 = true;
    assert_eq!(published(&bursts::start(&engine, "r").await.unwrap()).await, expected);
    assert_eq!(link.replies_lost(), 1);
}

#[tokio::test]
async fn a_future_that_is_dropped_or_no_longer_polled_keeps_its_place_and_holds_up_no_other() {
    #[step]
    async fn fickle(#[attempt] attempt: &Attempt) -> Result<(), Failure> {
        attempt.publish(COUNT, 0).now_or_never();
        let mut left = Box::pin(attempt.publish(COUNT, 1));
        left.as_mut().now_or_never();
        attempt.publish(COUNT, 2).await
    }
    #[workflow]
    async fn once(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        fickle(cx).await
    }
    let world = World::new().await;
    let engine = world.worker::<once>().await;
    assert_eq!(published(&once::start(&engine, "r").await.unwrap()).await, counting_to(3));
}

/// A worker of the first release sends a step's values at the same time, so they can arrive in any order.
#[tokio::test]
async fn only_the_first_value_to_arrive_from_a_steps_later_execution_restarts() {
    #[step]
    async fn hold(#[state] outside: &Outside) -> sqlx::Result<()> {
        outside.pass("hold").await
    }
    #[workflow]
    async fn held(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        hold(cx).await
    }
    let world = World::plain().await;
    world.close("hold").await;
    let engine = world.worker::<held>().await;
    let run = held::start(&engine, "r").await.unwrap();
    world.until_any("durable.runs WHERE token IS NOT NULL").await;
    let steps = ["'step', 1, 7, 1", "'step', 1, 7, 0", "'step', 1, 8, 1", "'step', 1, 8, 0"];
    // A retry of the run changes the `execution` of what the workflow has published itself.
    for write in steps.into_iter().chain(["'@publish:count', NULL, -5, 0", "'@publish:count', NULL, 0, 0"]) {
        world.sql(&format!("SELECT durable.publish('r', token, 'so_far', '0', {write}) FROM durable.runs")).await;
    }
    world.open("hold").await;
    let restarts: Vec<bool> = published(&run).await.into_iter().map(|(_, restarts)| restarts).collect();
    assert_eq!(restarts, [false, false, true, false, false, false]);
}
