use std::time::{Duration, Instant};

use durable::admin::{Action, Filter, Operator};
use durable::{Error, FailureKind, Retention, Status};
use support::proxy::Proxy;
use support::{World, cancellation, failure, soon, stall, until_status};

use super::{HOUR, by, errand};
use crate::assert_has;

async fn log(world: &World, id: &str) -> Vec<String> {
    let sql = format!(
        "SELECT concat_ws(' ', action, subject, operator, reason) FROM durable.actions WHERE workflow_id = '{id}' ORDER BY acted_at"
    );
    world.texts(&sql).await
}

#[tokio::test]
async fn each_action_has_its_effect_and_is_recorded_with_who_and_why() {
    let world = World::new().await;
    let (_worker, client) = (world.worker::<errand>().await, world.client().await);
    let (admin, run) = (client.admin(), errand::handle(&client, "r"));
    let act = async |action| admin.act("r", &action, &by()).await.unwrap();
    world.close("broken").await;

    let start =
        || admin.start("errand", r#"{"plan": "a ship unstorable receive flaky sleep"}"#, &by()).id("r").delay(HOUR);
    assert_eq!([start().await.unwrap().is_new, start().await.unwrap().is_new], [true, false]);
    act(Action::resume()).await;
    failure(&run).await;
    world.open("broken").await;
    act(Action::retry()).await;
    stall(&run).await;
    act(Action::supply("unstorable", "7")).await;
    assert_has!(stall(&run).await, "does not decode");
    act(Action::supply("unstorable", "\"mended\"")).await;
    act(Action::signal("word", "\"hello\"")).await;
    world.until_any("durable.workflows WHERE due_at > now() + '50 min'").await;
    act(Action::supply("flaky", "\"skipped\"")).await;
    world.until_any("durable.steps WHERE key = '@sleep:long'").await;
    act(Action::cancel()).await;
    assert_eq!(cancellation(&run).await.kind(), FailureKind::Cancelled);
    assert_eq!(world.effects("r").await, ["a", "ship"]);
    let expected =
        ["start", "resume", "retry", "supply unstorable", "supply unstorable", "signal word", "supply flaky", "cancel"];
    assert_eq!(log(&world, "r").await, expected.map(|action| format!("{action} on-call testing")));

    // A deletion's record is all that stays, until the retention for cancelled runs is up.
    act(Action::delete()).await;
    assert_eq!(
        (world.count("durable.workflows").await, log(&world, "r").await),
        (0, vec!["delete on-call testing".to_owned()])
    );
    client.purge(&Retention::new().cancelled(HOUR)).await.unwrap();
    assert_eq!(admin.actions("r").await.unwrap().len(), 1);
    client.purge(&Retention::new().cancelled(Duration::from_micros(1))).await.unwrap();
    assert!(admin.actions("r").await.unwrap().is_empty());
}

#[tokio::test]
async fn terminating_and_deleting_roll_back_an_open_tx_step_and_their_dry_runs_do_not() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    world.close("tx").await;
    for (id, action) in [("terminated", Action::terminate()), ("deleted", Action::delete())] {
        for id in [id.to_owned(), format!("not {id}")] {
            errand::start(&engine, &id, "tx".to_owned()).await.unwrap();
            world.until_effect(&id, "in tx").await;
        }
        engine.admin().dry_run(&format!("not {id}"), &action, &by()).await.unwrap();
        soon(engine.admin().act(id, &action, &by())).await.unwrap();
    }
    assert_eq!(errand::handle(&engine, "terminated").status().await.unwrap(), Status::Cancelled);
    world.open("tx").await;
    world.until_completed(2).await;
    assert_eq!(
        world.texts("SELECT run FROM effects WHERE what = 'tx' ORDER BY 1").await,
        ["not deleted", "not terminated"]
    );
    assert_eq!((world.count("effects").await, world.count("durable.actions").await), (6, 2));
}

#[tokio::test]
async fn a_value_takes_the_place_of_a_failed_step() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    world.close("broken").await;
    let run = errand::start(&engine, "r", "a ship b".to_owned()).await.unwrap();
    failure(&run).await;
    let refusal = engine.admin().act("r", &Action::supply("shop", "\"x\""), &by()).await.unwrap_err();
    assert_has!(refusal, "\"shop\" is not a step that it failed at");
    assert_eq!(run.status().await.unwrap(), Status::Failed);
    engine.admin().act("r", &Action::supply("ship", "\"by hand\""), &by()).await.unwrap();
    assert_eq!(soon(errand::handle(&engine, "r").result()).await.unwrap(), "a by hand b");
}

#[tokio::test]
async fn a_refusal_or_a_dry_run_changes_and_records_nothing() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    let admin = engine.admin();
    world.close("broken").await;
    for (plan, status) in [
        ("a", Status::Completed),
        ("ship", Status::Failed),
        ("undoable ship", Status::Failed),
        ("a sleep", Status::Waiting),
    ] {
        until_status(&errand::start(&engine, plan, plan.to_owned()).await.unwrap(), status).await;
    }
    let state = "SELECT (id, status, due_at)::text FROM durable.workflows UNION ALL SELECT (workflow_id, key)::text FROM durable.steps ORDER BY 1";
    let before = world.texts(state).await;
    for (id, action, why) in [
        ("a", Action::retry(), "it is completed, and has not failed"),
        ("a", Action::cancel(), "it has finished as completed"),
        ("a", Action::fork("other"), "it has no step with the key \"other\""),
        ("a", Action::fork_as("plain", "ship"), "the id \"ship\" is taken"),
        ("ship", Action::resume(), "retry it"),
        ("undoable ship", Action::retry(), "its compensation"),
        ("a sleep", Action::supply("@receive:word", "1"), "send the signal"),
        ("a sleep", Action::supply("plain", "1"), "has an outcome already"),
        ("a sleep", Action::supply("@woke:long", "null"), "engine's own records"),
        ("a sleep", Action::signal("@cancel", "null"), "begins with @"),
        ("a sleep", Action::signal("word", "[".repeat(128) + &"]".repeat(128)), "more than 127 levels deep"),
        ("a sleep", Action::signal("word", "{\n\"a\" 1}"), "is not JSON: expected `:` at line 2 column 5"),
        ("a sleep", Action::signal("word", "[\"\\\\u0000\",\n \"\\u0000\"]"), "has a NUL at line 2 column 3"),
        ("nobody", Action::delete(), "there is no run"),
    ] {
        assert_has!(admin.dry_run(id, &action, &by()).await.unwrap_err(), why);
        assert_has!(admin.act(id, &action, &by()).await.unwrap_err(), why);
    }
    for (id, action) in [
        ("ship", Action::retry()),
        ("ship", Action::fork("ship")),
        ("a sleep", Action::cancel()),
        ("a", Action::delete()),
    ] {
        admin.dry_run(id, &action, &by()).await.unwrap();
    }
    assert!(matches!(admin.act("a", &Action::delete(), &Operator::new("")).await, Err(Error::InvalidArgument { .. })));
    assert_has!(admin.start("errand", "[]", &by()).await.unwrap_err(), "must be a JSON object");
    assert!(matches!(admin.start("other", "{}", &by()).id("a").await, Err(Error::Conflict { .. })));
    assert_eq!(world.texts(state).await, before);
    assert_eq!(world.count("durable.actions").await + world.count("durable.messages").await, 0);
}

#[tokio::test]
async fn an_action_whose_reply_is_lost_happens_once() {
    let world = World::new().await;
    let (engine, link) = (world.worker::<errand>().await, Proxy::to(world.url()).await);
    let admin = world.engine_on(link.pool()).launch().await.unwrap().admin();
    let run = errand::start(&engine, "r", "receive briefly".to_owned()).await.unwrap();
    link.lose_reply_to("on-call");
    admin.act("r", &Action::signal("word", "\"once\""), &by()).await.unwrap();
    assert_eq!(soon(run.result()).await.unwrap(), "once nothing");
    link.lose_reply_to("on-call");
    assert_eq!(admin.act("r", &Action::fork("@receive:word"), &by()).await.unwrap().fork_id.unwrap(), "r-fork");
    assert_eq!((link.replies_lost(), world.count("durable.workflows").await), (2, 2));
}

#[tokio::test]
async fn a_bulk_action_takes_each_run_once_at_its_rate_and_goes_past_refusals() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    let admin = engine.admin();
    world.close("broken").await;
    let plans = (0..210).map(|n| (n, if n % 70 == 0 { "undoable ship" } else { "ship" }));
    for run in
        engine.start_all(plans.map(|(n, plan)| errand::start(&engine, format!("r{n}"), plan.to_owned()))).await.unwrap()
    {
        failure(&run).await;
    }
    let retry = || admin.act_on(&Filter::new().status(Status::Failed), &Action::retry(), &by());
    let dry = retry().dry_run(true).await.unwrap();
    assert_eq!((dry.done, dry.refused, world.count("durable.actions").await), (207, 3, 0));

    // They fail again at once, and are not retried a second time.
    let (mut refused, began) = (Vec::new(), Instant::now());
    let real =
        retry().per_second(100).on_each(|it| refused.extend(it.refusal.as_ref().map(|_| it.id.clone()))).await.unwrap();
    assert!(began.elapsed() >= Duration::from_secs(2));
    refused.sort();
    assert_eq!((real, refused), (dry, ["r0", "r140", "r70"].map(String::from).to_vec()));
    assert_eq!(world.count("durable.actions").await, 207);

    // Nor are forks forked, though their ids have the prefix.
    support::eventually(async || world.count("durable.workflows WHERE status = 'failed'").await == 210).await;
    let forked = admin.act_on(&Filter::new().id_prefix("r"), &Action::fork("ship"), &by()).await.unwrap();
    assert_eq!((forked.done, forked.refused), (210, 0));
}

#[tokio::test]
async fn a_bulk_action_spares_a_run_whose_status_has_changed() {
    let world = World::new().await;
    let client = world.client().await;
    for id in ["spared", "first"] {
        errand::start(&client, id, "a".to_owned()).await.unwrap();
    }
    let (listed, was_listed) = tokio::sync::oneshot::channel();
    let mut listed = Some(listed);
    let bulk = client.admin().act_on(&Filter::new().status(Status::Queued), &Action::delete(), &by());
    let mut bulk = bulk
        .per_second(1)
        .on_each(move |_| listed.take().into_iter().for_each(|it| it.send(()).unwrap()))
        .into_future();
    tokio::select! {
        _ = &mut bulk => panic!("it ended early"),
        _ = was_listed => errand::handle(&client, "spared").terminate().await.unwrap(),
    };
    assert_eq!(bulk.await.unwrap().refused, 1);
    assert_eq!(world.texts("SELECT id FROM durable.workflows").await, ["spared"]);
}

#[tokio::test]
async fn a_value_ends_the_retries_of_a_step_that_a_worker_holds() {
    #[durable::step(retries = 100000, backoff = "20ms..20ms")]
    async fn hopeless(
        #[state] outside: &support::Outside,
        #[attempt] attempt: &durable::Attempt,
    ) -> Result<u8, durable::Failure> {
        outside.note(attempt, "try").await?;
        Err("no".into())
    }
    #[durable::workflow]
    async fn stubborn(cx: &mut durable::Ctx<'_>) -> Result<u8, durable::Failure> {
        hopeless(cx).await
    }
    let world = World::new().await;
    let engine = world.worker::<stubborn>().await;
    let run = stubborn::start(&engine, "r").await.unwrap();
    world.until_times("r", "try", 3).await;
    engine.admin().act("r", &Action::supply("hopeless", "7"), &by()).await.unwrap();
    let tries = world.times("r", "try").await;
    assert_eq!(soon(run.result()).await.unwrap(), 7);
    assert!(world.times("r", "try").await <= tries + 1);
}

#[tokio::test]
async fn a_bulk_retry_leaves_a_child_to_its_parent() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    world.close("broken").await;
    failure(&errand::start(&engine, "r", "a undoable child:ship".to_owned()).await.unwrap()).await;
    let tally = engine.admin().act_on(&Filter::new().status(Status::Failed), &Action::retry(), &by()).await.unwrap();
    assert_eq!((tally.done, tally.refused), (0, 2));
}

#[tokio::test]
async fn a_retry_takes_the_failed_children_with_it() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    world.close("broken").await;
    failure(&errand::start(&engine, "r", "a child:child:ship".to_owned()).await.unwrap()).await;
    world.open("broken").await;
    engine.admin().act("r", &Action::retry(), &by()).await.unwrap();
    assert_eq!(soon(errand::handle(&engine, "r").result()).await.unwrap(), "a shipped");
    assert_eq!(world.count("durable.workflows WHERE status = 'completed'").await, 3);
}
