//! Mending fan-outs, branches, children and waits.

use std::time::Duration;

use durable::admin::Action;
use durable::{Ctx, Failure, Queue, Rate, Signal, Topic, step, workflow};
use futures_util::{StreamExt, stream};
use support::{World, cancellation, eventually, failure, soon, stall};

use super::{act, listed, pay, payments, refusal};
use crate::assert_has;

const ANSWER: Signal<String> = Signal::new("answer");
const PAID: Topic<String> = Topic::new("paid");

#[step]
async fn check() -> Result<(), Failure> {
    Ok(())
}

#[workflow]
async fn payee(cx: &mut Ctx<'_>, n: u32) -> Result<(), Failure> {
    item(cx, n).await
}

/// Two payments, of which the second depends on the first.
async fn item(cx: &mut Ctx<'_>, n: u32) -> Result<(), Failure> {
    pay(cx, &format!("{n}a")).await?;
    cx.publish(PAID, n.to_string()).await;
    pay(cx, &format!("{n}b")).await.map(drop)
}

/// Pays four items in the way that `how` says.
#[workflow]
async fn batch(cx: &mut Ctx<'_>, how: String, reports: bool) -> Result<(), Failure> {
    let how = how.as_str();
    let work = |mut cx, n: u32| async move {
        match how {
            "unlike items" if n.is_multiple_of(2) => check(&mut cx).await.and(item(&mut cx, n).await),
            "nested" => {
                Ctx::try_fan_out(&mut cx, "in", 1, [n], |n| *n, |mut cx, n| async move { item(&mut cx, n).await })
                    .await
                    .map(drop)
            }
            "children" => payee::child(&mut cx, n).await,
            _ => item(&mut cx, n).await,
        }
    };
    let results: Vec<Result<(), Failure>> = match how {
        "stops" => vec![cx.try_fan_out("each", 2, 0..4, |n| *n, work).await.map(drop)],
        "loop" | "stream" | "join" => {
            let each: Vec<_> = (0..4).map(|n| work(cx.branch(n), n)).collect();
            let limit = ["loop", "stream", "", "join"].iter().position(|it| *it == how).unwrap() + 1;
            stream::iter(each).buffer_unordered(limit).collect().await
        }
        "loop with progress" => {
            let mut results = Vec::new();
            for n in 0..4 {
                results.push(work(cx.branch(n), n).await);
                cx.publish(PAID, "more".to_owned()).await;
                cx.sleep("pause", Duration::ZERO).await?;
            }
            results
        }
        "started together" => {
            let (mut children, mut results) = (Vec::new(), Vec::new());
            for n in 0..4 {
                children.push(payee::child(cx, n).start().await?);
            }
            for child in children {
                results.push(child.result(cx).await);
            }
            results
        }
        _ => cx.fan_out("each", if how == "wide" { 3 } else { 1 }, 0..4, |n| *n, work).await?,
    };
    if reports {
        cx.fan_out("report", 1, ["report"], |it| *it, |mut cx, it| async move { pay(&mut cx, it).await }).await?;
    }
    results.into_iter().collect()
}

const WAYS: [&str; 11] = [
    "narrow",
    "wide",
    "unlike items",
    "nested",
    "stops",
    "loop",
    "loop with progress",
    "stream",
    "join",
    "children",
    "started together",
];
const ALL_ONCE: &str = "0a 0b 1a 1b 2a 2b 3a 3b";

/// Makes the first payment of item 0 and the second of item 1 fail, and removes the cause.
async fn failed_batch(world: &World, engine: &durable::Engine, how: &str, reports: bool) {
    world.sql("TRUNCATE effects; INSERT INTO gates VALUES ('broken 0a'), ('broken 1b')").await;
    failure(&batch::start(engine, how, how.to_owned(), reports).await.unwrap()).await;
    world.sql("TRUNCATE gates").await;
}

async fn worker(world: &World) -> durable::Engine {
    world.engine().register::<batch>().register::<payee>().launch().await.unwrap()
}

#[tokio::test]
async fn one_retry_makes_the_payments_of_the_items_that_failed_and_no_others() {
    let world = World::new().await;
    let engine = worker(&world).await;
    for how in WAYS {
        failed_batch(&world, &engine, how, false).await;
        let outcome = act(&engine, how, Action::retry()).await;
        assert_eq!(outcome.steps.iter().map(|it| it.had_succeeded).collect::<Vec<_>>(), [false; 2], "{how}");
        soon(batch::handle(&engine, how).result()).await.unwrap();
        assert_eq!(payments(&world).await, ALL_ONCE, "{how}");
    }
}

#[tokio::test]
async fn once_a_step_has_acted_on_the_failures_one_fork_mends_them_all_and_repeats_only_that_step() {
    let world = World::new().await;
    let engine = worker(&world).await;
    for how in WAYS {
        failed_batch(&world, &engine, how, true).await;
        let refusal = refusal(&engine, how, Action::retry()).await;
        assert_has!(refusal, "\"report/report/pay\" began after");
        let key = refusal.split("fork it from \"").nth(1).unwrap().split('"').next().unwrap();
        let outcome = act(&engine, how, Action::fork(key)).await;
        assert_has!(listed(&outcome), "report/report/pay!");
        soon(batch::handle(&engine, outcome.fork_id.unwrap()).result()).await.unwrap();
        assert_eq!(payments(&world).await, format!("{ALL_ONCE} report report"), "{how}");
    }
}

#[tokio::test]
async fn a_fork_repeats_the_rest_of_its_own_item_and_keeps_the_progress_of_what_it_keeps() {
    let world = World::new().await;
    let engine = worker(&world).await;
    soon(batch::start(&engine, "r", "narrow".to_owned(), false).await.unwrap().result()).await.unwrap();
    let outcome = act(&engine, "r", Action::fork("each/1/pay")).await;
    assert_eq!(listed(&outcome), "each/1/pay! each/1/pay#2!");
    let fork = batch::handle(&engine, "r-fork");
    soon(fork.result()).await.unwrap();
    assert_eq!(payments(&world).await, "0a 0b 1a 1a 1b 1b 2a 2b 3a 3b");
    let published: Vec<String> = fork.follow(PAID, 0).map(|update| update.unwrap().value).collect().await;
    assert_eq!(published, ["0", "2", "3", "1"]);

    // The numbers of this history are no longer in the order of the code.
    assert_eq!(listed(&act(&engine, "r-fork", Action::fork("each/2/pay#2")).await), "each/2/pay#2!");
    soon(batch::handle(&engine, "r-fork-fork").result()).await.unwrap();
    assert_eq!(payments(&world).await, "0a 0b 1a 1a 1b 1b 2a 2b 2b 3a 3b");
}

#[tokio::test]
async fn a_history_without_scopes_as_format_1_wrote_it_is_retried_by_its_items_too() {
    let world = World::plain().await;
    let engine = worker(&world).await;
    failed_batch(&world, &engine, "narrow", false).await;
    world.sql("UPDATE durable.checkpoints SET seen = number - 1").await;
    assert_eq!(listed(&act(&engine, "narrow", Action::retry()).await), "each/0/pay each/1/pay#2");
    soon(batch::handle(&engine, "narrow").result()).await.unwrap();
    assert_eq!(payments(&world).await, ALL_ONCE);
}

#[tokio::test]
async fn a_value_can_be_supplied_for_one_item_or_one_child() {
    let world = World::new().await;
    let engine = worker(&world).await;
    for (how, key, json, paid) in
        [("narrow", "each/0/pay", "\"by hand\"", "0b 1a 1b"), ("children", "each/0/@result:payee", "null", "1a 1b")]
    {
        failed_batch(&world, &engine, how, false).await;
        assert_has!(refusal(&engine, how, Action::supply("each/9/pay", json)).await, "is not a step that it failed at");
        assert_eq!(act(&engine, how, Action::supply(key, json)).await.steps.len(), 1);
        soon(batch::handle(&engine, how).result()).await.unwrap();
        assert_eq!(payments(&world).await, format!("{paid} 2a 2b 3a 3b"));
    }
}

#[tokio::test]
async fn a_fork_takes_up_a_cancelled_fan_out_where_it_stopped() {
    let world = World::new().await;
    let engine = worker(&world).await;
    for how in ["narrow", "started together"] {
        world.sql("TRUNCATE effects; INSERT INTO gates VALUES ('1a')").await;
        let run = batch::start(&engine, how, how.to_owned(), false).await.unwrap();
        world.until_any("effects WHERE what ~ '^1a'").await;
        run.cancel().await.unwrap();
        world.until_any("durable.runs WHERE wakes > 0 AND token IS NOT NULL").await;
        world.open("1a").await;
        let _ = soon(run.result()).await;
        eventually(async || world.count("durable.workflows WHERE finished_at IS NULL").await == 0).await;
        if run.status().await.unwrap() == durable::Status::Cancelled {
            let refusal = refusal(&engine, how, Action::retry()).await;
            let key = refusal.split("fork it from \"").nth(1).unwrap().trim_end_matches('"');
            let fork = act(&engine, how, Action::fork(key)).await.fork_id.unwrap();
            soon(batch::handle(&engine, fork).result()).await.unwrap();
        }
        assert_eq!(payments(&world).await, ALL_ONCE, "{how}");
    }
}

#[tokio::test]
async fn a_wait_that_timed_out_takes_the_answer_that_came_late_or_is_supplied() {
    #[workflow]
    async fn ask(cx: &mut Ctx<'_>, milliseconds: u64) -> Result<String, Failure> {
        pay(cx, "question").await?;
        let answer = cx.receive(ANSWER).timeout(Duration::from_millis(milliseconds)).await?;
        if answer.is_none() {
            cx.receive(Signal::<()>::new("give up")).await?;
        }
        answer.ok_or_else(|| "there was no answer".into())
    }
    let world = World::new().await;
    let engine = world.worker::<ask>().await;
    for (id, action) in [("late", Action::retry()), ("supplied", Action::supply("@receive:answer", "\"supplied\""))] {
        let run = ask::start(&engine, id, 50).await.unwrap();
        world.until_any(&format!("durable.steps WHERE workflow_id = '{id}' AND error IS NOT NULL")).await;
        run.signal(ANSWER, "late".to_owned()).await.unwrap();
        run.signal(Signal::new("give up"), ()).await.unwrap();
        failure(&run).await;
        act(&engine, id, action).await;
        assert_eq!(soon(run.result()).await.unwrap(), id);
    }
    assert_eq!(payments(&world).await, "question question");
}

#[tokio::test]
async fn a_run_that_failed_in_its_own_code_is_retried_only_once_another_build_serves_it() {
    #[workflow]
    async fn wrong(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        Err(pay(cx, "a").await?.into())
    }
    let world = World::new().await;
    let engine = world.engine().register::<wrong>().build_id("old").launch().await.unwrap();
    failure(&wrong::start(&engine, "r").await.unwrap()).await;
    assert_has!(refusal(&engine, "r", Action::retry()).await, "deploy a fix", "such as \"pay\"");
    let _new = world.engine().register::<wrong>().build_id("new").launch().await.unwrap();
    assert_eq!(listed(&act(&engine, "r", Action::retry()).await), "");
}

#[tokio::test]
async fn a_kept_step_that_turns_out_to_depend_on_the_retried_one_stalls_the_run() {
    #[workflow]
    async fn chained(cx: &mut Ctx<'_>, skips: bool) -> Result<(), Failure> {
        let first = pay(&mut cx.branch("first"), "first").await;
        if !(skips && first.is_ok()) {
            pay(&mut cx.branch("second"), if first.is_ok() { "after success" } else { "after failure" }).await?;
        }
        first.map(drop)
    }
    let world = World::new().await;
    let engine = world.worker::<chained>().await;
    for (id, skips, why) in
        [("a", false, "other arguments"), ("b", true, "without reaching"), ("forked", false, "other arguments")]
    {
        world.close("broken first").await;
        let run = chained::start(&engine, id, skips).await.unwrap();
        failure(&run).await;
        world.open("broken first").await;
        let action = if id == "forked" { Action::fork("first/pay") } else { Action::retry() };
        let id = &act(&engine, id, action).await.fork_id.unwrap_or_else(|| id.to_owned());
        let run = chained::handle(&engine, id);
        assert_has!(stall(&run).await, "\"second/pay\"", why);
        let fork = act(&engine, id, Action::fork("second/pay")).await.fork_id.unwrap();
        cancellation(&run).await;
        soon(chained::handle(&engine, fork).result()).await.unwrap();
    }
}

#[tokio::test]
async fn retried_runs_and_forks_wait_for_their_queues_rate() {
    let world = World::plain().await;
    let builder = world.engine().register::<payee>().declare(Queue::new("default").rate(Rate::per_hour(2)));
    let kit = durable::testing::Kit::launch(builder).await.unwrap();
    world.close("broken 0a").await;
    for id in ["retried", "forked"] {
        failure(&payee::start(kit.engine(), id, 0).await.unwrap()).await;
    }
    world.open("broken 0a").await;
    act(kit.engine(), "retried", Action::retry()).await;
    act(kit.engine(), "forked", Action::fork("pay")).await;
    soon(kit.settle()).await.unwrap();
    assert_eq!(payments(&world).await, "");
    soon(kit.advance(Duration::from_secs(3601))).await.unwrap();
    assert_eq!(payments(&world).await, "0a 0a 0b 0b");
}

#[tokio::test]
async fn a_fork_keeps_the_items_whose_arguments_have_the_runs_id_in_them() {
    #[workflow]
    async fn referenced(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let each = |mut cx, n| async move {
            let reference = format!("{}/{n}", Ctx::workflow_id(&cx));
            pay(&mut cx, &reference).await
        };
        cx.try_fan_out("each", 1, 0..2, |n| *n, each).await.map(drop)
    }
    let world = World::new().await;
    let engine = world.worker::<referenced>().await;
    soon(referenced::start(&engine, "r").await.unwrap().result()).await.unwrap();
    act(&engine, "r", Action::fork("each/0/pay")).await;
    soon(referenced::handle(&engine, "r-fork").result()).await.unwrap();
    assert_eq!(payments(&world).await, "r-fork/0 r/0 r/1");
}

#[tokio::test]
async fn a_child_that_is_started_anew_gets_its_parents_signal_again() {
    #[workflow]
    async fn listener(cx: &mut Ctx<'_>) -> Result<String, Failure> {
        cx.receive(ANSWER).await
    }
    #[workflow]
    async fn speaker(cx: &mut Ctx<'_>) -> Result<String, Failure> {
        let child = listener::child(cx).start().await?;
        cx.signal(child.id(), ANSWER, "heard".to_owned()).await?;
        child.result(cx).await
    }
    let world = World::new().await;
    let engine = world.engine().register::<speaker>().register::<listener>().launch().await.unwrap();
    soon(speaker::start(&engine, "r").await.unwrap().result()).await.unwrap();
    act(&engine, "r", Action::fork("@result:listener")).await;
    assert_eq!(soon(speaker::handle(&engine, "r-fork").result()).await.unwrap(), "heard");
}

#[tokio::test]
async fn an_item_of_a_loop_that_is_under_way_keeps_its_key_in_a_fork_from_an_earlier_item() {
    let world = World::new().await;
    let engine = worker(&world).await;
    for under_way in ["2a", "2b"] {
        world.sql(&format!("TRUNCATE effects; INSERT INTO gates VALUES ('broken 0a'), ('{under_way}')")).await;
        batch::start(&engine, under_way, "loop".to_owned(), false).await.unwrap();
        world.until_any(&format!("effects WHERE what ~ '^{under_way}'")).await;
        world.open("broken 0a").await;
        let fork = act(&engine, under_way, Action::fork("0/pay")).await.fork_id.unwrap();
        world.until_any(&format!("effects WHERE run = '{fork}' AND what ~ '^{under_way}'")).await;
        world.open(under_way).await;
        soon(batch::handle(&engine, fork).result()).await.unwrap();
        assert_eq!(payments(&world).await, ALL_ONCE);
    }
}

#[tokio::test]
async fn a_late_step_stands_where_the_code_has_it_and_not_where_it_was_recorded() {
    #[workflow(name = "edited")]
    async fn before(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        pay(cx, "first").await?;
        pay(cx, "second").await?;
        cx.receive(ANSWER).await.map(drop)
    }
    #[workflow(name = "edited")]
    async fn after(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        pay(cx, "first").await?;
        check(cx).await?;
        pay(cx, "second").await?;
        cx.receive(ANSWER).await.map(drop)
    }
    let world = World::new().await;
    let old = world.engine().register::<before>().build_id("old").launch().await.unwrap();
    let run = before::start(&old, "r").await.unwrap();
    world.until_suspended("r").await;
    old.shutdown().await;
    let new = world.engine().register::<after>().build_id("new").launch().await.unwrap();
    run.signal(ANSWER, String::new()).await.unwrap();
    soon(run.result()).await.unwrap();
    assert_eq!(world.texts("SELECT key FROM durable.steps WHERE late = 'ran'").await, ["check"]);
    for (key, repeated) in [("pay#2", "pay#2!"), ("check", "check! pay#2!"), ("pay", "check! pay! pay#2!")] {
        assert_eq!(listed(&act(&new, "r", Action::fork_as(key, key)).await), repeated);
        soon(after::handle(&new, key).result()).await.unwrap();
    }
}
