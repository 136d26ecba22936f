//! Requests and their answers.

use std::time::Duration;

use durable::admin::{Action, ObstacleKind, Operator};
use durable::testing::Kit;
use durable::{Ctx, Error, Failure, Handle, Request, Signal, workflow};
use futures_util::future::join_all;
use support::process::WorkerProcess;
use support::script::plain;
use support::worker::Settings;
use support::{World, eventually, failure, shop, soon};

use crate::{WORKER, assert_has};

const ADD: Request<u32, u32> = Request::new("add");
const DO: Request<String, u32> = Request::new("do");
const GO: Signal<u32> = Signal::new("add");

/// Adds up what it is asked to, and does what `DO` says.
#[workflow(keep_history)]
pub async fn counter(cx: &mut Ctx<'_>, start: u32) -> Result<u32, Failure> {
    let mut total = start;
    loop {
        let (mut adds, mut orders) = (cx.branch("adds"), cx.branch("orders"));
        let (order, reply) = tokio::select! {
            biased;
            order = orders.accept(DO).into_future() => order?,
            add = adds.accept(ADD).into_future() => {
                let (more, reply) = add?;
                total += more;
                reply.send(cx, total).await?;
                continue;
            }
        };
        match order.as_str() {
            "refuse" => reply.refuse(cx, Failure::permanent("not today")).await?,
            "drop" => drop(reply),
            "end" => return Ok(total),
            "panic" => std::panic::resume_unwind(Box::new("on request")),
            "continue" => return counter::continue_as_new(cx, total).await,
            "drop and fail" => {
                let worked = async { plain(cx, "work").await.and(Ok(reply)) }.await;
                cx.tag("tried", "yes").await;
                worked?.send(cx, total).await?;
            }
            // A build from which the `accept` has been removed has no reply to drop either.
            "forget" => std::mem::forget(reply),
            "wait" => {
                total += cx.receive(GO).await?;
                reply.send(cx, total).await?;
            }
            step => {
                plain(cx, step).await?;
                reply.send(cx, total).await?;
            }
        }
    }
}

async fn ask(run: &Handle<counter>, order: &str) -> Result<u32, Error> {
    soon(run.request(DO, order.to_owned()).dedupe_key(order)).await
}

#[tokio::test]
async fn each_of_many_callers_gets_its_own_answer_from_a_run_in_memory_or_parked() {
    for in_memory in [0, 10] {
        let world = World::new().await;
        let _worker = world.engine().register::<counter>().waiting_in_memory(in_memory).launch().await.unwrap();
        let client = world.engine_on(world.new_pool(1)).launch().await.unwrap();
        let run = counter::start(&client, "r", 0).await.unwrap();
        let asked = (0..200).map(|_| run.request(ADD, 1).into_future());
        let mut totals: Vec<u32> = soon(join_all(asked)).await.into_iter().map(Result::unwrap).collect();
        totals.sort_unstable();
        assert_eq!(totals, Vec::from_iter(1..=200));
    }
}

#[tokio::test]
async fn a_repeat_gets_the_first_answer_even_after_the_run_has_continued_as_new_and_finished() {
    let world = World::plain().await;
    let engine = world.worker::<counter>().await;
    let run = counter::start(&engine, "r", 0).await.unwrap();
    let add = |more| soon(run.request(ADD, more).dedupe_key("first"));
    let (one, other) = tokio::join!(add(5), add(5));
    assert_eq!((one.unwrap(), other.unwrap()), (5, 5));
    assert_has!(ask(&run, "continue").await.unwrap_err(), "without answering");
    eventually(async || world.count("durable.past_runs").await == 1).await;
    world.sql("SELECT durable.purge_histories('0')").await;
    world.until_any("durable.requests WHERE dedupe_key = 'first' AND payload IS NULL").await;
    assert_eq!((add(7).await.unwrap(), soon(run.request(ADD, 1)).await.unwrap()), (5, 6));
    assert!(matches!(ask(&run, "end").await, Err(Error::Finished { .. })));
    assert_eq!(add(9).await.unwrap(), 5);
    assert!(matches!(run.request(ADD, 1).await, Err(Error::Finished { .. })));
}

#[tokio::test]
async fn a_request_that_nothing_can_answer_any_more_is_refused_when_its_history_is_deleted() {
    let world = World::plain().await;
    let engine = world.worker::<counter>().await;
    let run = counter::start(&engine, "r", 0).await.unwrap();
    let (forgotten, ()) = tokio::join!(ask(&run, "forget"), async {
        world.until_any("durable.requests WHERE status = 'accepted'").await;
        ask(&run, "continue").await.unwrap_err();
        world.until_any("durable.past_runs").await;
        world.sql("SELECT durable.purge_histories('0')").await;
    });
    assert_has!(forgotten.unwrap_err(), "without answering");
}

#[tokio::test]
async fn a_caller_hears_of_a_refusal_a_dropped_reply_a_bad_payload_and_a_stall() {
    let world = World::new().await;
    let engine = world.worker::<counter>().await;
    let run = counter::start(&engine, "r", 0).await.unwrap();
    assert!(matches!(ask(&run, "refuse").await, Err(Error::Failed(failure)) if failure.message() == "not today"));
    assert!(matches!(ask(&run, "drop").await, Err(Error::Failed(failure)) if failure.message().contains("dropped")));
    let mistyped = soon(run.request(Request::<String, u32>::new("add"), "one".to_owned())).await;
    assert!(matches!(mistyped, Err(Error::Failed(failure)) if failure.message().contains("does not decode")));
    assert!(matches!(soon(run.request(Request::<u32, String>::new("add"), 1)).await, Err(Error::Decode { .. })));
    assert!(matches!(counter::handle(&engine, "x").request(ADD, 1).await, Err(Error::NotFound { .. })));
    assert_eq!(
        world.texts("SELECT status FROM durable.requests ORDER BY sent_at").await,
        ["refused", "refused", "rejected", "answered"]
    );

    assert!(matches!(ask(&run, "panic").await, Err(Error::Stalled { .. })));
    assert!(matches!(run.request(ADD, 1).await, Err(Error::Stalled { .. })));
    assert_eq!((world.count("durable.requests").await, world.count("durable.signals").await), (5, 0));
    assert_eq!(
        soon(run.request(DO, String::new()).dedupe_key("refuse")).await.unwrap_err().to_string(),
        "the workflow failed: not today"
    );
}

#[tokio::test]
async fn a_reply_outlasts_a_suspension_and_its_caller_hears_of_any_end() {
    let world = World::new().await;
    let engine = world.engine().register::<counter>().waiting_in_memory(0).launch().await.unwrap();
    for end in ["signal", "cancel", "terminate", "delete"] {
        let run = counter::start(&engine, end, 0).await.unwrap();
        let meanwhile = async {
            world
                .until_any(&format!("durable.runs WHERE id = '{end}' AND token IS NULL AND awaits ~ '@receive:add\"'"))
                .await;
            match end {
                "signal" => run.signal(GO, 3).await,
                "cancel" => run.cancel().await.map(drop),
                "terminate" => run.terminate().await.map(drop),
                _ => run.delete().await,
            }
        };
        let (answer, done) = tokio::join!(ask(&run, "wait"), meanwhile);
        done.unwrap();
        assert!(
            matches!(
                (end, &answer),
                ("signal", Ok(3)) | ("cancel" | "terminate" | "delete", Err(Error::Finished { .. }))
            ),
            "{end}: {answer:?}"
        );
    }
}

#[tokio::test]
async fn a_cancellation_does_not_keep_an_answer_from_its_caller() {
    let world = World::new().await;
    world.close("work").await;
    let engine = world.worker::<counter>().await;
    let run = counter::start(&engine, "r", 4).await.unwrap();
    let meanwhile = async {
        world.until_effect("r", "work").await;
        run.cancel().await.unwrap();
        world.open("work").await;
    };
    assert_eq!(tokio::join!(ask(&run, "work"), meanwhile).0.unwrap(), 4);
    support::cancellation(&run).await;
}

#[tokio::test]
async fn a_retry_answers_the_request_that_the_failure_left_open_and_a_fork_keeps_the_answers() {
    let world = World::plain().await;
    let kit = Kit::launch(world.engine().register::<counter>()).await.unwrap();
    let run = counter::start(kit.engine(), "r", 0).await.unwrap();
    assert_eq!(soon(run.request(ADD, 2).dedupe_key("a")).await.unwrap(), 2);
    kit.step("plain").fails_times(1, "not yet");
    assert!(matches!(ask(&run, "work").await, Err(Error::Finished { .. })));
    failure(&run).await;
    run.retry().await.unwrap();
    assert_eq!(ask(&run, "work").await.unwrap(), 2);

    kit.engine().admin().act("r", &Action::fork("plain"), &Operator::new("on-call")).await.unwrap();
    let fork = counter::handle(kit.engine(), "r-fork");
    assert_eq!(soon(fork.request(ADD, 9).dedupe_key("a")).await.unwrap(), 2);
    assert_eq!(soon(fork.request(ADD, 1)).await.unwrap(), 3);
}

#[tokio::test]
async fn a_retry_or_a_fork_answers_a_request_whose_reply_the_failure_dropped_and_remembers_earlier_histories() {
    let world = World::plain().await;
    let kit = Kit::launch(world.engine().register::<counter>()).await.unwrap();
    for (id, action) in [("retried", Action::retry()), ("forked", Action::fork("plain"))] {
        let run = counter::start(kit.engine(), id, 0).await.unwrap();
        assert_eq!(soon(run.request(ADD, 2).dedupe_key("a")).await.unwrap(), 2);
        assert_has!(ask(&run, "continue").await.unwrap_err(), "without answering");
        kit.step("plain").fails_times(1, "not yet");
        assert_has!(ask(&run, "drop and fail").await.unwrap_err(), "without answering");
        failure(&run).await;

        let fork = kit.engine().admin().act(id, &action, &Operator::new("on-call")).await.unwrap().fork_id;
        let run = counter::handle(kit.engine(), fork.as_deref().unwrap_or(id));
        assert_eq!(ask(&run, "drop and fail").await.unwrap(), 2);
        assert_eq!(soon(run.request(ADD, 9).dedupe_key("a")).await.unwrap(), 2);
        assert_has!(ask(&run, "continue").await.unwrap_err(), "without answering");
        assert_eq!(soon(run.request(ADD, 1)).await.unwrap(), 3);
    }
}

#[tokio::test]
async fn an_accept_can_time_out_and_the_story_says_what_the_run_waits_for() {
    #[workflow]
    async fn brief(cx: &mut Ctx<'_>) -> Result<bool, Failure> {
        Ok(cx.accept(ADD).timeout(Duration::from_secs(3600)).await?.is_some())
    }
    let world = World::plain().await;
    let kit = Kit::launch(world.engine().register::<brief>()).await.unwrap();
    let run = brief::start(kit.engine(), "r").await.unwrap();
    run.signal(GO, 1).await.unwrap();
    soon(kit.settle()).await.unwrap();
    let obstacle = kit.engine().admin().story("r").await.unwrap().obstacles.remove(0);
    assert_eq!((obstacle.kind, obstacle.subject.as_deref()), (ObstacleKind::Request, Some("add")));
    soon(kit.advance(Duration::from_secs(3600))).await.unwrap();
    assert!(!soon(run.result()).await.unwrap());
}

#[tokio::test]
async fn requests_are_kept_in_order_even_if_their_callers_have_gone() {
    let world = World::new().await;
    let client = world.client().await;
    let run = counter::start(&client, "r", 0).await.unwrap();
    for more in 1..=3 {
        let sent = format!("durable.requests WHERE payload = '{more}'");
        tokio::select! {
            answer = run.request(ADD, more).into_future() => panic!("{answer:?}"),
            () = world.until_any(&sent) => {}
        }
    }
    let _worker = world.worker::<counter>().await;
    assert_eq!(soon(run.request(ADD, 4)).await.unwrap(), 10);
    assert_eq!(world.texts("SELECT answer::text FROM durable.requests ORDER BY payload").await, ["1", "3", "6", "10"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_shops_cart_and_approval_survive_sigkill() {
    let world = World::new().await;
    world.sql(shop::TABLES).await;
    let client = world.client().await;
    let settings = Settings { lease: Duration::from_millis(700), ..Settings::default() };
    let mut worker = WorkerProcess::spawn(WORKER, world.url(), &settings);
    let (cart, order) = (
        shop::cart::start(&client, "cart").await.unwrap(),
        shop::approved_order::start(&client, "order").await.unwrap(),
    );
    world.until_any("mails").await;

    // Each worker dies in the middle of a request: it has accepted one, and its step waits for this lock.
    for line in 1..=3 {
        let mut lock = world.pool.begin().await.unwrap();
        sqlx::query("LOCK stock").execute(&mut *lock).await.unwrap();
        let kill = async {
            world.until_any("pg_locks WHERE relation = 'stock'::regclass AND NOT granted").await;
            std::mem::replace(&mut worker, WorkerProcess::spawn(WORKER, world.url(), &settings)).kill();
            lock.rollback().await.unwrap();
        };
        let add = || soon(cart.request(shop::ADD, shop::Line { sku: "teapot".to_owned(), units: 1 }).dedupe_key(line));
        assert_eq!((tokio::join!(add(), kill).0.unwrap(), add().await.unwrap()), (100 * line, 100 * line));
    }

    worker.kill();
    let links = world.texts("SELECT link FROM mails").await;
    assert!(client.complete(links[0].trim_start_matches("/approvals/"), true).await.unwrap());
    let _worker = WorkerProcess::spawn(WORKER, world.url(), &settings);
    soon(order.result()).await.unwrap();
    assert_eq!(world.count("mails").await, 1);
}
