//! Mending sagas.

use durable::admin::Action;
use durable::{Ctx, Failure, Signal, Status, workflow};
use support::{World, cancellation, failure, soon, until_status};

use super::{act, listed, pay, payments, refusal};
use crate::assert_has;

const GO: Signal<()> = Signal::new("go");

fn undo_later(cx: &mut Ctx<'_>, label: &str) {
    let undo = format!("un-{label}");
    cx.compensate(label, move |mut cx| async move { pay(&mut cx, &undo).await });
}

/// In its plan, `+a` pays and then registers a compensation, `-a` does so the other way round, and `*a` is a fan-out of two `+`.
/// `!a` only registers, `&a,b` pays both at once, `?` waits, and `^` starts a child for each plan.
#[workflow]
async fn saga(cx: &mut Ctx<'_>, plan: String) -> Result<(), Failure> {
    for word in plan.split_whitespace() {
        match word.split_at(1) {
            ("+", label) => pay(cx, label).await.map(|_| undo_later(cx, label))?,
            ("-", label) => {
                undo_later(cx, label);
                pay(cx, label).await?;
            }
            ("*", label) => {
                let each = |mut cx, label: String| async move {
                    pay(&mut cx, &label).await.map(|_| undo_later(&mut cx, &label))
                };
                cx.try_fan_out("each", 1, [format!("{label}1"), format!("{label}2")], String::clone, each).await?;
            }
            ("&", labels) => {
                let ((one, other), mut a, mut b) = (labels.split_once(',').unwrap(), cx.branch("a"), cx.branch("b"));
                let fails_later = async { b.receive(GO).await.and(pay(&mut b, other).await) };
                tokio::try_join!(pay(&mut a, one), fails_later)?;
            }
            ("!", label) => undo_later(cx, label),
            ("?", _) => cx.receive(GO).await?,
            ("^", plans) => {
                let each = |mut cx, plan: &str| {
                    let plan = plan.replace(',', " ");
                    async move { saga::child(&mut cx, plan).await }
                };
                let ends = cx.fan_out("child", 3, plans.split('|'), |plan| plan.to_string(), each).await?;
                ends.into_iter().collect::<Result<(), _>>()?;
            }
            _ => drop(pay(cx, word).await?),
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_fork_is_refused_until_it_goes_back_to_what_the_compensations_undid() {
    let world = World::new().await;
    let engine = world.worker::<saga>().await;
    for (plan, too_late, first, paid) in [
        ("v +a b z", &["pay#4", "pay#3"][..], "pay#2", "a a b b un-a v z"),
        ("-a b z", &["pay#3", "pay#2"], "pay", "a a b b un-a z"),
        ("v *a z", &["pay#2"], "each/a1/pay", "a1 a1 a2 a2 un-a1 un-a2 v z"),
    ] {
        world.sql("TRUNCATE effects; INSERT INTO gates VALUES ('broken z')").await;
        failure(&saga::start(&engine, plan, plan.to_owned()).await.unwrap()).await;
        world.open("broken z").await;
        assert_has!(refusal(&engine, plan, Action::retry()).await, &format!("fork it from {first:?}"));
        for key in too_late {
            assert_has!(refusal(&engine, plan, Action::fork(*key)).await, &format!("probably from {first:?} on"));
        }
        let outcome = act(&engine, plan, Action::fork(first)).await;
        assert!(outcome.compensations.iter().all(|it| it.key.contains("@undo:")) && !outcome.compensations.is_empty());
        soon(saga::handle(&engine, outcome.fork_id.unwrap()).result()).await.unwrap();
        assert_eq!(payments(&world).await, paid);
    }
}

#[tokio::test]
async fn the_compensations_of_format_1_are_taken_to_have_undone_everything() {
    let world = World::plain().await;
    let engine = world.worker::<saga>().await;
    world.close("broken z").await;
    failure(&saga::start(&engine, "r", "v +a b z".to_owned()).await.unwrap()).await;
    world.sql("DELETE FROM durable.checkpoints WHERE key = '@compensating'; UPDATE durable.checkpoints SET seen = 4 WHERE key ~ '@undo'").await;
    assert_has!(refusal(&engine, "r", Action::fork("pay#3")).await, "probably from \"pay\" on");
}

#[tokio::test]
async fn a_retry_or_a_supplied_value_mends_the_compensation_that_failed_and_no_other() {
    let world = World::new().await;
    let engine = world.worker::<saga>().await;
    for (id, action, tried, paid) in [
        ("failed", Action::retry(), "@undo:b/pay", "a b c un-a un-b un-c"),
        ("cancelled", Action::retry(), "@undo:b/pay", "a b c un-a un-b un-c"),
        ("supplied", Action::supply("@undo:b/pay", "\"by hand\""), "", "a b c un-a un-c"),
    ] {
        world.sql("TRUNCATE effects, gates; INSERT INTO gates VALUES ('broken z'), ('broken un-b')").await;
        let run = saga::start(&engine, id, "+a +b +c ? z".to_owned()).await.unwrap();
        until_status(&run, Status::Waiting).await;
        if id == "cancelled" {
            run.cancel().await.unwrap();
        } else {
            run.signal(GO, ()).await.unwrap();
        }
        let end = async || if id == "cancelled" { cancellation(&run).await } else { failure(&run).await };
        assert_eq!(end().await.causes().count(), 1);
        world.sql("TRUNCATE gates").await;
        assert_has!(engine.admin().story(id).await.unwrap().obstacles[0], "only the compensations that failed");
        assert_has!(refusal(&engine, id, Action::fork("pay")).await, "retry the run first");
        assert_eq!(listed(&act(&engine, id, action).await), tried);
        assert_eq!(end().await.causes().count(), 0);
        assert_eq!(payments(&world).await, paid);
        assert_has!(refusal(&engine, id, Action::retry()).await, "fork it from \"pay\"");
    }
}

#[tokio::test]
async fn a_run_is_not_forked_while_its_first_compensation_is_under_way() {
    let world = World::new().await;
    let engine = world.worker::<saga>().await;
    world.sql("INSERT INTO gates VALUES ('broken z'), ('un-a')").await;
    let run = saga::start(&engine, "r", "+a z".to_owned()).await.unwrap();
    world.until_any("effects WHERE what ~ '^un-a'").await;
    assert_has!(refusal(&engine, "r", Action::fork("pay#2")).await, "compensations are under way");
    run.terminate().await.unwrap();
    assert_has!(refusal(&engine, "r", Action::fork("pay#2")).await, "been terminated during its compensations");
}

#[tokio::test]
async fn one_fork_starts_anew_the_children_that_undid_their_work_and_retries_the_others() {
    let world = World::new().await;
    let engine = world.worker::<saga>().await;
    world.close("broken z").await;
    failure(&saga::start(&engine, "r", "^+a,z|+b,z|c,z|d".to_owned()).await.unwrap()).await;
    world.open("broken z").await;
    let key = "child/+a,z/@result:saga";
    assert_has!(refusal(&engine, "r", Action::retry()).await, "cannot be retried", "@result:saga");
    let outcome = act(&engine, "r", Action::fork(key)).await;
    assert_eq!(listed(&outcome), format!("child/+a,z/@child:saga! {key} child/+b,z/@child:saga! pay! pay! pay#2"));
    soon(saga::handle(&engine, "r-fork").result()).await.unwrap();
    assert_eq!(payments(&world).await, "a a b b c d un-a un-b z z z");
}

#[tokio::test]
async fn a_step_that_was_dropped_and_then_undone_has_a_new_key_in_the_fork() {
    let world = World::new().await;
    let engine = world.worker::<saga>().await;
    world.sql("INSERT INTO gates VALUES ('broken z'), ('a')").await;
    let run = saga::start(&engine, "r", "!a &a,z".to_owned()).await.unwrap();
    world.until_any("effects WHERE what ~ '^a under'").await;
    run.signal(GO, ()).await.unwrap();
    failure(&run).await;
    world.sql("TRUNCATE gates").await;
    act(&engine, "r", Action::fork("b/pay")).await;
    soon(saga::handle(&engine, "r-fork").result()).await.unwrap();
    assert_eq!(payments(&world).await, "a a un-a z");
}

#[tokio::test]
async fn a_dry_run_lists_the_kept_steps_that_a_compensation_may_have_undone() {
    let world = World::new().await;
    let engine = world.worker::<saga>().await;
    world.close("broken z").await;
    failure(&saga::start(&engine, "r", "charge +fee z".to_owned()).await.unwrap()).await;
    let kept = act(&engine, "r", Action::fork("pay#2")).await.maybe_undone;
    assert_eq!(kept.iter().map(|it| &*it.key).collect::<Vec<_>>(), ["pay"]);
}

#[tokio::test]
async fn a_fork_that_is_cancelled_undoes_the_items_that_it_has_kept_and_repeats_nothing_if_it_has_not_begun() {
    let world = World::new().await;
    let (worker, client) = (world.worker::<saga>().await, world.client().await);
    for (id, plan) in [("r", "*a ?"), ("s", "v w ?")] {
        saga::start(&client, id, plan.to_owned()).await.unwrap();
        world.until_suspended(id).await;
    }
    world.close("a1").await;
    act(&client, "r", Action::fork("each/a1/pay")).await;
    world.until_any("effects WHERE run = 'r-fork'").await;
    saga::handle(&client, "r-fork").cancel().await.unwrap();
    world.until_any("durable.runs WHERE id = 'r-fork' AND wakes > 0").await;
    world.open("a1").await;
    let _ = soon(saga::handle(&client, "r-fork").result()).await;
    worker.shutdown().await;

    saga::handle(&client, "s").terminate().await.unwrap();
    act(&client, "s", Action::fork("pay#2")).await;
    saga::handle(&client, "s-fork").cancel().await.unwrap();
    let _worker = world.worker::<saga>().await;
    cancellation(&saga::handle(&client, "s-fork")).await;
    assert_eq!(payments(&world).await, "a1 a1 a2 un-a1 un-a2 v w");
}

#[tokio::test]
async fn a_child_that_has_undone_only_some_of_its_work_is_not_started_anew_unless_it_is_chosen() {
    let world = World::new().await;
    let engine = world.worker::<saga>().await;
    world.close("broken z").await;
    failure(&saga::start(&engine, "r", "^z|wage,x,+lock,z".to_owned()).await.unwrap()).await;
    world.open("broken z").await;
    assert_has!(refusal(&engine, "r", Action::retry()).await, "supply its result");
    act(&engine, "r", Action::fork("child/z/@result:saga")).await;
    failure(&saga::handle(&engine, "r-fork")).await;
    assert_eq!(payments(&world).await, "lock un-lock wage x z");
}

#[tokio::test]
async fn a_fork_that_would_fail_and_compensate_again_is_refused_with_one_that_completes() {
    #[workflow]
    async fn both(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let (mut a, mut b) = (cx.branch("a"), cx.branch("b"));
        let charge = async { pay(&mut a, "a").await.map(|_| undo_later(&mut a, "a")) };
        let (charged, shipped) = tokio::join!(charge, saga::child(&mut b, "v x +lock z".to_owned()).into_future());
        charged.and(shipped)
    }
    let world = World::new().await;
    let engine = world.engine().register::<both>().register::<saga>().launch().await.unwrap();
    world.close("broken z").await;
    failure(&both::start(&engine, "r").await.unwrap()).await;
    world.open("broken z").await;
    assert_has!(refusal(&engine, "r", Action::fork("a/pay")).await, "fork from \"b/@result:saga\"");
    assert_eq!(
        listed(&act(&engine, "r", Action::fork("b/@result:saga")).await),
        "a/pay! b/@child:saga! b/@result:saga pay! pay#2! pay#3!"
    );
    soon(both::handle(&engine, "r-fork").result()).await.unwrap();
}
