//! Forking a run that has not finished.

use std::time::Duration;

use durable::admin::Action;
use durable::{Ctx, Failure, FailureKind, Signal, workflow};
use support::script::transact;
use support::{World, cancellation, soon};

use super::{act, listed, pay, payments, refusal};
use crate::assert_has;

const GO: Signal<()> = Signal::new("go");

#[workflow]
async fn helper(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    pay(cx, "child").await?;
    cx.receive(GO).await
}

#[workflow]
async fn busy(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    let [mut a, mut b, mut c, mut d, mut e] = ["a", "b", "c", "d", "e"].map(|key| cx.branch(key));
    let chosen = async { pay(&mut a, "chosen").await.and(pay(&mut a, "dependent").await) };
    let others =
        async { tokio::try_join!(pay(&mut b, "beside"), helper::child(&mut c).into_future(), transact(&mut d, "tx")) };
    tokio::select! {
        biased;
        done = async { tokio::try_join!(chosen, others) } => done.map(drop),
        slept = e.sleep("limit", Duration::from_secs(3600)) => slept,
    }
}

#[tokio::test]
async fn a_fork_stops_the_run_and_takes_over_its_child_its_timer_its_key_and_its_steps_under_way() {
    let world = World::new().await;
    let engine = world.engine().register::<busy>().register::<helper>().launch().await.unwrap();
    world.sql("INSERT INTO gates VALUES ('dependent'), ('beside'), ('tx')").await;
    let run = busy::start(&engine, "r").dedupe_key("key").await.unwrap();
    for effect in ["dependent", "beside", "child", "in tx"] {
        world.until_any(&format!("effects WHERE what ~ '^{effect}'")).await;
    }
    world.until_any("durable.steps WHERE key = 'e/@sleep:limit'").await;
    let child = world.texts("SELECT id FROM durable.workflows WHERE parent_id = 'r'").await.remove(0);
    world.until_any("durable.steps WHERE key = 'pay'").await;
    assert_has!(refusal(&engine, &child, Action::fork("pay")).await, "fork the parent from \"c/@child:helper\"");

    assert_eq!(listed(&act(&engine, "r", Action::fork("a/pay")).await), "a/pay!");
    assert_eq!(world.count("durable.workflows WHERE id = 'r' AND status = 'cancelled'").await, 1);
    assert_eq!(cancellation(&run).await.kind(), FailureKind::Terminated);
    assert_eq!(busy::start(&engine, "other").dedupe_key("key").await.unwrap().id(), "r-fork");
    world.sql("TRUNCATE gates").await;
    helper::handle(&engine, child).signal(GO, ()).await.unwrap();
    soon(busy::handle(&engine, "r-fork").result()).await.unwrap();
    assert_eq!(payments(&world).await, "beside child chosen chosen dependent dependent in tx tx");
    let deadlines = world.texts("SELECT output::text FROM durable.steps WHERE key = 'e/@sleep:limit'").await;
    assert_eq!(deadlines[0], deadlines[1]);
}

#[tokio::test]
async fn a_second_cancellation_is_refused_with_the_action_that_helps() {
    #[workflow]
    async fn stubborn(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let _ = cx.receive(GO).await;
        cx.receive(GO).await
    }
    let world = World::new().await;
    let engine = world.worker::<stubborn>().await;
    stubborn::start(&engine, "r").await.unwrap();
    world.until_suspended("r").await;
    act(&engine, "r", Action::cancel()).await;
    world.until_any("durable.steps WHERE error IS NOT NULL").await;
    assert_has!(refusal(&engine, "r", Action::cancel()).await, "terminate it");
}
