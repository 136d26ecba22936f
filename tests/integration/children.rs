//! Child workflows and fan-out.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use durable::{Ctx, Failure, FailureKind, Signal, Status, Unchecked, step, workflow};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use support::script::{plain, script};
use support::{World, cancellation, eventually, failure, soon, until_status};

use crate::assert_has;

const GO: Signal<()> = Signal::new("go");

#[workflow]
async fn tree(cx: &mut Ctx<'_>, depth: u32) -> Result<u32, Failure> {
    plain(cx, "node").await?;
    if depth == 0 {
        return Ok(1);
    }
    let left = tree::child(cx, depth - 1).start().await?;
    let right = tree::child(cx, depth - 1).await?;
    Ok(1 + right + left.result(cx).await?)
}

#[tokio::test]
async fn an_engine_with_one_slot_finishes_a_tree_whether_or_not_parents_stay_in_memory() {
    for in_memory in [0, 1024] {
        let world = World::new().await;
        let engine =
            world.engine().register::<tree>().concurrency(1).waiting_in_memory(in_memory).launch().await.unwrap();
        assert_eq!(soon(tree::start(&engine, "r", 4).await.unwrap().result()).await.unwrap(), 31);
        assert_eq!((world.count("durable.workflows").await, world.count("effects").await), (31, 31));
        let named = "durable.workflows c JOIN durable.workflows p ON c.parent_id = p.id
                     WHERE c.id IN (p.run_id || '/@child:tree', p.run_id || '/@child:tree#2')";
        assert_eq!(world.count(named).await, 30);
    }
}

#[workflow]
async fn waiter(cx: &mut Ctx<'_>, fail: bool) -> Result<(), Failure> {
    if fail {
        return Err(Failure::permanent("the child's own words"));
    }
    cx.receive(GO).await
}

#[workflow]
async fn parent(cx: &mut Ctx<'_>, how: String) -> Result<(), Failure> {
    match how.as_str() {
        "fail" => {
            let failed = waiter::child(cx, true).await.unwrap_err();
            plain(cx, &format!("{failed:?}")).await?;
            plain(cx, "wait").await.and(Err(failed))
        }
        "abandon" => waiter::child(cx, false).start().await.map(drop),
        "detach" => waiter::child(cx, false).detach().await.map(drop),
        _ => waiter::child(cx, false).await,
    }
}

async fn family(world: &World) -> durable::Engine {
    world.engine().register::<parent>().register::<waiter>().launch().await.unwrap()
}

async fn child_of(world: &World, engine: &durable::Engine, id: &str) -> durable::Handle<waiter> {
    let children = format!("durable.workflows WHERE parent_id = '{id}'");
    world.until_any(&children).await;
    waiter::handle(engine, &world.texts(&format!("SELECT id FROM {children}")).await[0])
}

#[tokio::test]
async fn a_childs_failure_replays_as_it_was() {
    let world = World::new().await;
    world.close("wait").await;
    let first = family(&world).await;
    let run = parent::start(&first, "r", "fail".into()).await.unwrap();
    world.until_effect("r", "wait").await;
    first.shutdown().await;
    world.open("wait").await;
    let _second = family(&world).await;
    let failed = failure(&run).await;
    assert_eq!((failed.message(), failed.is_permanent()), ("the child's own words", true));
    assert_eq!(world.count("durable.workflows").await, 2);
}

#[tokio::test]
async fn a_child_ends_with_its_parent_unless_it_is_detached() {
    let world = World::new().await;
    let engine = family(&world).await;
    for id in ["abandon", "detach", "cancel", "terminate"] {
        parent::start(&engine, id, id.into()).await.unwrap();
        child_of(&world, &engine, id).await;
    }
    parent::handle(&engine, "cancel").cancel().await.unwrap();
    parent::handle(&engine, "terminate").terminate().await.unwrap();
    for (id, kind) in [
        ("abandon", FailureKind::Cancelled),
        ("cancel", FailureKind::Cancelled),
        ("terminate", FailureKind::Terminated),
    ] {
        assert_eq!(cancellation(&child_of(&world, &engine, id).await).await.kind(), kind, "{id}");
    }
    cancellation(&parent::handle(&engine, "cancel")).await;

    soon(parent::handle(&engine, "detach").result()).await.unwrap();
    let detached = child_of(&world, &engine, "detach").await;
    until_status(&detached, Status::Waiting).await;
    detached.signal(GO, ()).await.unwrap();
    soon(detached.result()).await.unwrap();
}

#[tokio::test]
async fn a_parent_whose_child_is_stopped_fails_and_is_not_cancelled() {
    let world = World::new().await;
    let engine = family(&world).await;
    for id in ["cancel", "terminate"] {
        let run = parent::start(&engine, id, "await".into()).await.unwrap();
        let child = child_of(&world, &engine, id).await;
        if id == "cancel" { child.cancel() } else { child.terminate() }.await.unwrap();
        assert_eq!(failure(&run).await.kind(), FailureKind::ChildCancelled);
    }
}

#[tokio::test]
async fn a_fan_out_is_bounded_keyed_and_in_order_with_a_failure_per_item() {
    static NOW: AtomicUsize = AtomicUsize::new(0);
    static PEAK: AtomicUsize = AtomicUsize::new(0);
    #[step]
    async fn measure(word: &str) -> Result<usize, Failure> {
        PEAK.fetch_max(NOW.fetch_add(1, SeqCst) + 1, SeqCst);
        tokio::time::sleep(Duration::from_millis(50 / word.len() as u64)).await;
        NOW.fetch_sub(1, SeqCst);
        if word == "bad" { Err("no good".into()) } else { Ok(word.len()) }
    }
    #[workflow]
    async fn lengths(
        cx: &mut Ctx<'_>,
        words: Vec<String>,
        limit: usize,
    ) -> Result<Vec<Result<usize, String>>, Failure> {
        let each = cx.fan_out(
            "words",
            limit,
            words.iter(),
            |word| *word,
            |mut cx, word| async move { measure(&mut cx, word).await },
        );
        Ok(each.await?.into_iter().map(|length| length.map_err(|failure| failure.to_string())).collect())
    }

    let world = World::new().await;
    let engine = world.worker::<lengths>().await;
    let words = || ["a", "longest", "bad", "a", "four", "bb"].map(String::from).to_vec();
    let run = lengths::start(&engine, "r", words(), 3).await.unwrap();
    assert_eq!(soon(run.result()).await.unwrap(), [Ok(1), Ok(7), Err("no good".into()), Ok(1), Ok(4), Ok(2)]);
    assert_eq!(PEAK.load(SeqCst), 3);
    assert!(world.keys("r").await.contains(&"words/a#2/measure".to_owned()));
    assert_has!(failure(&lengths::start(&engine, "zero", words(), 0).await.unwrap()).await, "more than zero");
}

#[workflow]
async fn many(cx: &mut Ctx<'_>, children: u32, labels: String) -> Result<usize, Failure> {
    PASSES.fetch_add(usize::from(labels.is_empty()), SeqCst);
    let labels = &labels;
    let each = cx.fan_out(
        "each",
        50,
        0..children,
        |n| *n,
        |mut cx, _| async move { script::child(&mut cx, labels.clone()).await },
    );
    Ok(each.await?.into_iter().flatten().count())
}
static PASSES: AtomicUsize = AtomicUsize::new(0);

#[tokio::test(flavor = "multi_thread")]
async fn a_parent_is_not_replayed_for_each_of_many_children() {
    let world = World::new().await;
    let engine = world.engine().register::<many>().register::<script>().launch().await.unwrap();
    assert_eq!(soon(many::start(&engine, "r", 1000, String::new()).await.unwrap().result()).await.unwrap(), 1000);
    assert_eq!(world.count("durable.workflows").await, 1001);
    assert!((1..=5).contains(&PASSES.load(SeqCst)), "{} passes", PASSES.load(SeqCst));
}

#[tokio::test]
async fn cancelling_a_fan_out_begins_no_more_items() {
    let world = World::new().await;
    world.close("wait").await;
    let engine = world.engine().register::<many>().register::<script>().launch().await.unwrap();
    let run = many::start(&engine, "r", 500, "wait after".into()).await.unwrap();
    eventually(async || world.count("effects").await == 50).await;
    run.cancel().await.unwrap();
    cancellation(&run).await;
    assert_eq!(world.count("durable.workflows").await, 51);
}

#[tokio::test]
async fn a_parent_with_an_unpolled_step_leaves_the_slot_to_its_child() {
    async fn labelled(mut cx: Ctx<'_>, label: &str) -> Result<String, Failure> {
        plain(&mut cx, label).await
    }
    #[workflow]
    async fn parent(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let both = [labelled(cx.branch("slow"), "slow"), labelled(cx.branch("fast"), "fast")];
        let mut both = FuturesUnordered::from_iter(both);
        while let Some(done) = both.next().await {
            script::child(cx, format!("after-{}", done?)).await?;
        }
        Ok(())
    }
    let world = World::new().await;
    world.close("slow").await;
    let engine = world.engine().register::<parent>().register::<script>().concurrency(1).launch().await.unwrap();
    let run = parent::start(&engine, "r").await.unwrap();
    world.until_any("durable.workflows WHERE parent_id = 'r'").await;
    world.open("slow").await;
    soon(run.result()).await.unwrap();
}

#[tokio::test]
async fn a_childs_input_with_no_stable_order_does_not_stall_its_parent() {
    #[workflow]
    async fn count(_cx: &mut Ctx<'_>, map: Unchecked<HashMap<u32, u32>>) -> Result<usize, Failure> {
        Ok(map.0.len())
    }
    #[workflow]
    async fn counter(cx: &mut Ctx<'_>) -> Result<usize, Failure> {
        count::child(cx, Unchecked((0..50).zip(0..).collect())).await
    }
    let world = World::new().await;
    let engine = world.engine().register::<count>().register::<counter>().waiting_in_memory(0).launch().await.unwrap();
    let run = counter::start(&engine, "r").await.unwrap();
    assert_eq!(soon(run.result()).await.unwrap(), 50);
}

#[tokio::test]
async fn a_parent_can_cancel_one_child_and_learn_how_it_ended() {
    #[workflow]
    async fn chooser(cx: &mut Ctx<'_>) -> Result<Vec<String>, Failure> {
        let (unwanted, failed) = (waiter::child(cx, false).start().await?, waiter::child(cx, true).start().await?);
        let spared = script::child(cx, "spared".to_owned()).start().await?;
        cx.receive(GO).await?;
        for child in [&unwanted, &unwanted, &failed] {
            child.cancel(cx).await?;
        }
        let ends = [unwanted.result(cx).await, failed.result(cx).await, spared.result(cx).await.map(drop)];
        Ok(ends.map(|end| format!("{:?}", end.map_err(|failure| failure.kind()))).into())
    }
    let world = World::new().await;
    world.close("spared").await;
    let builder = world.engine().register::<chooser>().register::<waiter>().register::<script>();
    let engine = builder.waiting_in_memory(0).launch().await.unwrap();
    let run = chooser::start(&engine, "r").await.unwrap();
    world.until_any("durable.workflows WHERE status = 'failed'").await;
    run.signal(GO, ()).await.unwrap();
    world.until_any("durable.workflows WHERE status = 'cancelled'").await;
    world.open("spared").await;
    assert_eq!(soon(run.result()).await.unwrap(), ["Err(ChildCancelled)", "Err(Error)", "Ok(())"]);
}

#[tokio::test]
async fn a_shielded_child_outlives_its_parents_cancellation_and_end() {
    #[workflow]
    async fn guardian(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let _child = waiter::child(&mut cx.shielded("safe"), false).start().await?;
        cx.compensate("undo", |mut cx| async move { plain(&mut cx, "undo").await });
        cx.receive(GO).await
    }
    let world = World::new().await;
    let engine = world.engine().register::<guardian>().register::<waiter>().launch().await.unwrap();
    let run = guardian::start(&engine, "r").await.unwrap();
    let child = child_of(&world, &engine, "r").await;
    run.cancel().await.unwrap();
    cancellation(&run).await;
    child.signal(GO, ()).await.unwrap();
    soon(child.result()).await.unwrap();
}
