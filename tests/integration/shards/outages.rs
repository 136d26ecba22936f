//! A node that is down.

use std::time::Duration;

use durable::admin::{Action, Filter, Operator, Verdict};
use durable::{Builder, Overlap, Queue, Status};
use support::shards::{Sharded, ids_on};
use support::{World, cancellation, eventually, failure, soon, until_status};

use crate::admin::{WORD, errand};
use crate::assert_has;

/// `set_down` takes the node 2 down, or brings it back. The same test runs on Citus.
pub async fn only_its_own_runs_wait(world: &World, builder: impl Fn() -> Builder, set_down: impl AsyncFn(bool)) {
    let [waiting, timed, direct, queued, keyed, limited, parent, abandoned, debounced] = ids_on(world, 1, "up").await;
    let [away, under_way, refused, away_keyed, away_debounced, away_parent] = ids_on(world, 2, "down").await;
    let worker = builder().register::<errand>().concurrency(1).stall_after(Duration::from_millis(100));
    let worker = worker.lease(Duration::from_secs(2)).declare(Queue::new("one").concurrency(1)).launch().await.unwrap();
    let client = builder().launch().await.unwrap();
    let start = |id: &str, plan: &str| errand::start(&client, id, plan.to_owned());
    let result = async |id: &str| soon(errand::handle(&client, id).result()).await.unwrap();
    for (id, plan) in [(&waiting, "receive"), (&away, "receive"), (&parent, "child:receive")] {
        until_status(&start(id, plan).await.unwrap(), Status::Waiting).await;
    }
    world.until_any("durable.workflows WHERE parent_id IS NOT NULL AND status = 'waiting'").await;
    // This run has the worker's only slot when its node goes down.
    world.close("gate").await;
    start(&under_way, "gate b").await.unwrap();
    world.until_effect(&under_way, "gate").await;
    start(&away_keyed, "a").limit_key("k").await.unwrap();
    start(&away_debounced, "a").debounce("first", Duration::from_secs(3600)).await.unwrap();
    // These children are on the node that stays up, and can neither begin nor end without their parent.
    let children = ids_on::<3>(world, 1, "child").await;
    start(&away_parent, "a").delay(Duration::from_secs(3600)).await.unwrap();
    let origin =
        world.texts(&format!("SELECT origin::text FROM durable.runs WHERE id = '{away_parent}'")).await.remove(0);
    for child in &children {
        start(child, "a").await.unwrap();
        let adopt = format!("parent_id = '{away_parent}', parent_origin = '{origin}', tie = 'attached'");
        world.sql(&format!("UPDATE durable.runs SET {adopt} WHERE id = '{child}'")).await;
    }
    let (away, under_way) = (errand::handle(&client, &away), errand::handle(&client, &under_way));

    set_down(true).await;
    eventually(async || [&worker, &client].iter().all(|engine| engine.admin().nodes_down().len() == 1)).await;
    world.open("gate").await;
    let meanwhile = async {
        assert_has!(soon(start(&refused, "a")).await.unwrap_err(), "is down");
        assert_has!(soon(away.signal(WORD, "word".to_owned())).await.unwrap_err(), "is down");
        world.sql("UPDATE durable.debounces SET due_at = created_at").await;
        start(&debounced, "a").debounce("second", Duration::from_millis(1)).await.unwrap();
        start(&limited, "a").queue("one").await.unwrap();
        start(&timed, "briefly").delay(Duration::from_millis(50)).await.unwrap();
        errand::start(&worker, &direct, "a tx".to_owned()).await.unwrap();
        start(&queued, "again:a").await.unwrap();
        start(&keyed, "a").limit_key("k").await.unwrap();
        errand::handle(&client, &waiting).signal(WORD, "word".to_owned()).await.unwrap();
        // A worker that has no lease holds this one.
        start(&abandoned, "a").delay(Duration::from_secs(3600)).await.unwrap();
        let hold = "status = 'running', stage = 'begun', due_at = NULL, started_at = created_at, worker = 1, token = 1";
        world.sql(&format!("UPDATE durable.runs SET {hold} WHERE id = '{abandoned}'")).await;
        for (id, output) in [
            (&timed, "nothing"),
            (&direct, "a tx"),
            (&queued, "a"),
            (&keyed, "a"),
            (&waiting, "word"),
            (&abandoned, "a"),
            (&debounced, "a"),
        ] {
            assert_eq!(result(id).await, output, "{id}");
        }
        errand::handle(&client, &parent).cancel().await.unwrap();
        eventually(async || worker.health().await.is_good()).await;

        // The slots of a queue with a limit cannot be counted.
        assert_eq!(errand::handle(&client, &limited).status().await.unwrap(), Status::Queued);
        let admin = builder().launch().await.unwrap().admin();
        for filter in [Filter::new(), Filter::new().id_prefix("up")] {
            let page = admin.list(&filter, 100, None).await.unwrap();
            let named = page.runs.iter().filter(|run| run.parent_id.is_none());
            assert_eq!((named.count(), page.nodes_down.len()), (9, 1));
            assert_has!(admin.count(&filter).await.unwrap_err(), "is down");
        }
        assert_eq!(admin.clone().allow_partial().count(&Filter::new().id_prefix("up")).await.unwrap(), 9);
        assert_has!(
            admin.act_on(&Filter::new(), &Action::cancel(), &Operator::new("test")).await.unwrap_err(),
            "is down"
        );
        assert_eq!(admin.problems(&Filter::new().status(Status::Completed)).await.unwrap().nodes_down.len(), 1);
        assert_eq!(admin.story(&limited).await.unwrap().run.status, Status::Queued);
        let listed = crate::command::durable(world, "list").await;
        assert_has!(listed.out, &direct);
        assert_has!(listed.err, "This list is partial", &admin.nodes_down()[0]);
        let checks = admin.checkup().await.unwrap();
        assert!(checks.iter().any(|check| (check.name, check.verdict) == ("nodes", Verdict::Problem)), "{checks:?}");
        set_down(false).await;
    };
    // A caller who waits for a run of that node holds up no other.
    let (output, ()) = tokio::join!(under_way.result(), meanwhile);
    assert_eq!((output.unwrap(), world.times(under_way.id(), "gate").await), ("gate b".to_owned(), 1));

    away.signal(WORD, "word".to_owned()).await.unwrap();
    assert_eq!([result(away.id()).await, result(&limited).await, result(&away_keyed).await], ["word", "a", "a"]);
    for id in children.iter().chain([&away_debounced]) {
        assert_eq!(result(id).await, "a");
    }
    assert_eq!(world.count(&format!("durable.messages WHERE workflow_id = '{away_parent}'")).await, 3);
    errand::handle(&client, &away_parent).cancel().await.unwrap();
    cancellation(&errand::handle(&client, &parent)).await;
    eventually(async || world.count("durable.workflows WHERE finished_at IS NULL").await == 0).await;
    assert_eq!(client.admin().list(&Filter::new(), 100, None).await.unwrap().nodes_down, [""; 0]);
}

#[tokio::test]
async fn a_node_that_is_down_stops_only_its_own_runs() {
    for connects in [true, false] {
        let cluster = Sharded::new().await;
        let builder = || cluster.engine().connect_to_nodes(connects);
        only_its_own_runs_wait(&cluster.world, builder, async |is_down| cluster.set_down(2, is_down).await).await;
    }
}

/// These runs are on the node that stays up, or belong to no node. The same test runs on Citus.
pub async fn what_needs_it_is_put_off(world: &World, builder: Builder, set_down: impl AsyncFn(bool)) {
    let [parent, failing, bystander] = ids_on(world, 1, "up").await;
    let worker = builder.register::<errand>().concurrency(1).stall_after(Duration::from_millis(100));
    let worker = worker.launch().await.unwrap();
    let start = async |id: &str, plan: &str| errand::start(&worker, id, plan.to_owned()).await.unwrap();
    // A child's id is random, so one of this many belongs on the node 2.
    let parent = start(&parent, &format!("receive{}", " child:a".repeat(30))).await;
    let failing = start(&failing, "undoable child:a ready receive fail:late").await;
    world.until_effect(failing.id(), "ready").await;

    set_down(true).await;
    eventually(async || worker.admin().nodes_down().len() == 1).await;
    let ticks = errand::schedule("s", "a".to_owned()).every(Duration::from_secs(1)).overlap(Overlap::Skip);
    worker.declare(ticks).await.unwrap();
    world.until_any("durable.schedules WHERE next_at < durable.now()").await;
    for run in [&parent, &failing] {
        run.signal(WORD, "word".to_owned()).await.unwrap();
    }
    world
        .until_any(&format!("durable.runs WHERE id = '{}' AND status = 'queued' AND due_at > now()", failing.id()))
        .await;
    assert_eq!(soon(start(&bystander, "a").await.result()).await.unwrap(), "a");
    assert_eq!(world.times(failing.id(), "undo").await, 0);
    let runs = worker.admin().list(&Filter::new(), 100, None).await.unwrap().runs;
    assert!(runs.iter().all(|run| run.status != Status::Stalled && !run.id.starts_with("s@")), "{runs:?}");

    set_down(false).await;
    assert_eq!(soon(parent.result()).await.unwrap(), format!("word{}", " a".repeat(30)));
    assert_has!(failure(&failing).await, "late");
    assert_eq!(world.times(failing.id(), "undo").await, 1);
    world.until_any("durable.workflows WHERE schedule = 's' AND status = 'completed'").await;
}

#[tokio::test]
async fn what_needs_a_node_that_is_down_keeps_no_slot_and_goes_on_by_itself() {
    let cluster = Sharded::new().await;
    what_needs_it_is_put_off(&cluster.world, cluster.engine(), async |is_down| cluster.set_down(2, is_down).await)
        .await;
}
