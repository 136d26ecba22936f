//! Compensation.

use std::time::Duration;

use durable::{Ctx, Failure, Signal, Status, step, workflow};
use support::script::{plain, script, transact};
use support::{Outside, World, cancellation, eventually, failure, soon, until_status};

use crate::assert_has;

const VERDICT: Signal<bool> = Signal::new("verdict");

#[workflow]
async fn saga(cx: &mut Ctx<'_>, final_after_all: bool) -> Result<(), Failure> {
    transact(cx, "tx reserve").await?;
    cx.compensate("restock", |mut cx| async move { transact(&mut cx, "tx restock").await });
    cx.compensate("apologise", |_| async { Err::<(), _>("the mail is down".into()) });
    cx.compensate("refund", |mut cx| async move {
        plain(&mut cx, "refund").await?;
        cx.sleep("clearing", Duration::from_millis(1)).await?;
        script::child(&mut cx, "notify".into()).await
    });
    plain(cx, "charge").await?;
    if final_after_all {
        cx.clear_compensations();
    }
    if cx.receive(VERDICT).await? { Ok(()) } else { Err(Failure::permanent("refused")) }
}

async fn worker(world: &World) -> durable::Engine {
    world.engine().register::<saga>().register::<script>().launch().await.unwrap()
}

async fn committed(world: &World, id: &str) -> Vec<String> {
    world.effects(id).await.into_iter().filter(|effect| !effect.starts_with("in ")).collect()
}

#[tokio::test]
async fn compensations_run_in_reverse_through_crashes_and_their_own_failures() {
    let world = World::new().await;
    world.close("tx restock").await;
    let first = worker(&world).await;
    let run = saga::start(&first, "r", false).await.unwrap();
    until_status(&run, Status::Waiting).await;
    first.shutdown().await;
    assert_eq!(committed(&world, "r").await, ["tx reserve", "charge"]);

    let second = worker(&world).await;
    run.signal(VERDICT, false).await.unwrap();
    world.until_effect("r", "in tx restock").await;
    second.shutdown().await;
    world.open("tx restock").await;
    let _third = worker(&world).await;
    assert_eq!(
        format!("{:#}", failure(&run).await),
        "refused: the compensation \"apologise\" failed too: the mail is down"
    );
    assert_eq!(committed(&world, "r").await, ["tx reserve", "charge", "refund", "tx restock"]);
    assert_eq!(world.count("effects WHERE what = 'notify'").await, 1);
    assert_eq!(world.keys("r").await.last().unwrap(), "@undo:restock/transact");
}

#[tokio::test]
async fn cancellation_compensates_and_cannot_interrupt_compensation() {
    let world = World::new().await;
    world.close("refund").await;
    let engine = worker(&world).await;
    let (cancelled, failed) =
        (saga::start(&engine, "cancelled", false).await.unwrap(), saga::start(&engine, "failed", false).await.unwrap());
    until_status(&cancelled, Status::Waiting).await;
    cancelled.cancel().await.unwrap();
    failed.signal(VERDICT, false).await.unwrap();
    for run in [&cancelled, &failed] {
        world.until_effect(run.id(), "refund").await;
        run.cancel().await.unwrap();
    }
    world.let_pass("300 ms").await;
    world.open("refund").await;

    assert_eq!((cancellation(&cancelled).await.causes().count(), failure(&failed).await.causes().count()), (1, 1));
    for id in ["cancelled", "failed"] {
        assert_eq!(committed(&world, id).await, ["tx reserve", "charge", "refund", "tx restock"]);
    }
    assert_eq!(world.count("effects WHERE what = 'notify'").await, 2);
}

#[tokio::test]
async fn success_termination_and_the_point_of_no_return_compensate_nothing() {
    let world = World::new().await;
    let engine = worker(&world).await;
    let mut runs = Vec::new();
    for id in ["succeeds", "terminated", "final"] {
        runs.push(saga::start(&engine, id, id == "final").await.unwrap());
        until_status(runs.last().unwrap(), Status::Waiting).await;
    }
    runs[0].signal(VERDICT, true).await.unwrap();
    runs[1].terminate().await.unwrap();
    runs[2].signal(VERDICT, false).await.unwrap();
    soon(runs[0].result()).await.unwrap();
    cancellation(&runs[1]).await;
    failure(&runs[2]).await;
    for run in runs {
        assert_eq!(committed(&world, run.id()).await, ["tx reserve", "charge"]);
    }
}

/// Makes the write of a checkpoint wait at the gate `write <key>`.
async fn gate_checkpoints(world: &World) {
    world
        .sql(
            "CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 WHILE EXISTS (SELECT FROM public.gates WHERE name = 'write ' || NEW.key) LOOP
                     PERFORM pg_sleep(0.01);
                 END LOOP;
                 RETURN NEW;
             END $$;
             CREATE TRIGGER hold BEFORE INSERT ON durable.checkpoints FOR EACH ROW EXECUTE FUNCTION hold()",
        )
        .await;
}

/// The failure is earlier in the run's order, so the workflow would never see the debit or register its compensation.
/// `slow_links` tests the other order.
#[tokio::test]
async fn a_tx_step_that_is_about_to_commit_as_its_sibling_fails_is_rolled_back() {
    #[step]
    async fn decline(#[state] outside: &Outside) -> Result<(), Failure> {
        outside.pass("decline").await?;
        Err(Failure::permanent("declined"))
    }
    #[workflow]
    async fn trip(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let (mut a, mut b) = (cx.branch("a"), cx.branch("b"));
        let debit = async {
            transact(&mut a, "debit").await?;
            a.compensate("credit", |mut cx| async move { transact(&mut cx, "credit").await });
            Ok(())
        };
        tokio::try_join!(debit, decline(&mut b)).map(drop)
    }
    let world = World::plain().await;
    let engine = world.worker::<trip>().await;
    gate_checkpoints(&world).await;
    for gate in ["debit", "decline", "write b/decline"] {
        world.close(gate).await;
    }
    let run = trip::start(&engine, "r").await.unwrap();
    world.until_effect("r", "in debit").await;
    world.open("decline").await;
    world.until_any("pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()").await;
    world.open("debit").await;
    world.until_any("pg_stat_activity WHERE query ~ 'allow_commi[t]' AND datname = current_database()").await;
    world.open("write b/decline").await;
    failure(&run).await;
    assert_eq!((world.times("r", "debit").await, world.times("r", "credit").await), (0, 0));
}

#[tokio::test]
async fn a_child_that_finished_before_the_cancellation_is_compensated() {
    #[workflow]
    async fn buyer(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        script::child(cx, "tx-debit".to_owned()).await?;
        cx.compensate("credit", |mut cx| async move { transact(&mut cx, "credit").await });
        cx.receive(VERDICT).await.map(drop)
    }
    let world = World::new().await;
    let (first, client) = (world.worker::<buyer>().await, world.client().await);
    let run = buyer::start(&client, "r").await.unwrap();
    world.until_any("durable.workflows WHERE parent_id = 'r'").await;
    first.shutdown().await;
    let _children = world.worker::<script>().await;
    world.until_any("durable.workflows WHERE parent_id = 'r' AND status = 'completed'").await;
    run.cancel().await.unwrap();
    let _second = world.worker::<buyer>().await;
    cancellation(&run).await;
    assert_eq!(world.times("r", "credit").await, 1);
}

#[tokio::test]
async fn terminating_a_run_terminates_a_child_of_its_compensation() {
    #[workflow]
    async fn idle(cx: &mut Ctx<'_>) -> Result<bool, Failure> {
        cx.receive(VERDICT).await
    }
    #[workflow]
    async fn undoing(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        cx.compensate("undo", |mut cx| async move { idle::child(&mut cx).await });
        Err(Failure::permanent("no"))
    }
    let world = World::new().await;
    let engine = world.engine().register::<undoing>().register::<idle>().launch().await.unwrap();
    let run = undoing::start(&engine, "r").await.unwrap();
    world.until_any("durable.workflows WHERE parent_id = 'r'").await;
    run.terminate().await.unwrap();
    world.until_any("durable.workflows WHERE parent_id = 'r' AND error->>'kind' = 'terminated'").await;
}

#[tokio::test]
async fn compensations_begin_only_when_every_attached_descendant_has_ended() {
    #[workflow]
    async fn middle(cx: &mut Ctx<'_>, tolerates: bool) -> Result<(), Failure> {
        script::child(cx, "ship".to_owned()).await.map(drop).or_else(|it| if tolerates { Ok(()) } else { Err(it) })
    }
    #[workflow]
    async fn order(cx: &mut Ctx<'_>, tolerates: bool) -> Result<(), Failure> {
        cx.compensate("recall", |mut cx| async move { plain(&mut cx, "recall").await });
        let _shipping = middle::child(cx, tolerates).start().await?;
        cx.receive(VERDICT).await.and(Err("refused".into()))
    }
    for (is_cancelled, in_memory) in [(true, 0), (false, 10)] {
        let world = World::new().await;
        world.close("ship").await;
        let builder = world.engine().register::<order>().register::<middle>().register::<script>();
        let engine = builder.waiting_in_memory(in_memory).launch().await.unwrap();
        let run = order::start(&engine, "r", is_cancelled).await.unwrap();
        world.until_any("effects WHERE what = 'ship'").await;
        if is_cancelled {
            run.cancel().await.unwrap();
        } else {
            run.signal(VERDICT, false).await.unwrap();
        }
        eventually(async || world.count("durable.runs WHERE status = 'waiting' AND awaits ~ '@children'").await == 2)
            .await;
        let story = engine.admin().story("r").await.unwrap();
        assert_has!(story.obstacles[0], "has cancelled its children");
        assert_eq!(world.times("r", "recall").await, 0);
        world.open("ship").await;
        until_status(&run, if is_cancelled { Status::Cancelled } else { Status::Failed }).await;
        assert_eq!(world.times("r", "recall").await, 1);
    }
}

#[tokio::test]
async fn a_try_fan_out_begins_nothing_after_a_failure_and_undoes_the_items_that_were_under_way() {
    #[workflow]
    async fn seats(cx: &mut Ctx<'_>, seats: Vec<String>) -> Result<Vec<String>, Failure> {
        let book = |mut cx, seat: String| async move {
            let ticket = plain(&mut cx, &seat).await?;
            if seat.starts_with("taken") {
                return Err(seat.into());
            }
            cx.compensate("release", move |mut cx| async move { plain(&mut cx, &format!("release {seat}")).await });
            Ok(ticket)
        };
        cx.try_fan_out("book", 3, seats, String::clone, book).await
    }
    let world = World::new().await;
    let engine = world.worker::<seats>().await;
    let start = |id, all: &[&str]| seats::start(&engine, id, all.iter().map(|it| it.to_string()).collect());
    assert_eq!(soon(start("free", &["d", "c", "b", "a"]).await.unwrap().result()).await.unwrap(), ["d", "c", "b", "a"]);

    world.close("slow").await;
    world.close("taken later").await;
    let run = start("r", &["slow", "taken later", "taken", "never"]).await.unwrap();
    world.until_any("durable.steps WHERE key = 'book/taken/plain'").await;
    world.open("slow").await;
    world.open("taken later").await;
    assert_eq!(failure(&run).await.message(), "taken");
    assert_eq!((world.times("r", "release slow").await, world.times("r", "never").await), (1, 0));
}
