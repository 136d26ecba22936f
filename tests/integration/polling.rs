//! Steps that poll.

use std::time::Duration;

use durable::admin::{Action, ObstacleKind, Operator, StepState};
use durable::testing::{Kit, Manifest, ReplayCheck};
use durable::{Attempt, Ctx, Failure, FailureKind, Rate, RateLimit, Status, step, tx_step, workflow};
use sqlx::PgConnection;
use support::script::{plain, script};
use support::{Outside, World, cancellation, eventually, failure, soon, stall};

use crate::assert_has;
use crate::command::durable;
use crate::log::Log;

const HOUR: Duration = Duration::from_secs(3600);
const MINUTE: Duration = Duration::from_secs(60);

/// Notes a look, and returns the plan's word for it. A look beyond the plan finds the parcel.
async fn next_word<'p>(outside: &Outside, attempt: &Attempt, plan: &'p str) -> sqlx::Result<&'p str> {
    let looks = sqlx::query_scalar("SELECT count(*) FROM effects WHERE run = $1 AND what LIKE 'look %'");
    let looks: i64 = looks.bind(attempt.workflow_id()).fetch_one(&outside.0).await?;
    outside.note(attempt, &format!("look {} {}", attempt.number(), attempt.idempotency_key())).await?;
    Ok(plan.split_whitespace().nth(looks as usize).unwrap_or("parcel"))
}

#[step(poll = "1ms..2ms", retries = 1, backoff = "1ms", timeout = "3s")]
async fn eager(
    #[state] outside: &Outside,
    #[attempt] attempt: &Attempt,
    plan: String,
) -> anyhow::Result<Option<String>> {
    match next_word(outside, attempt, &plan).await? {
        "-" => Ok(None),
        "error" => anyhow::bail!("the carrier is down"),
        "hang" => std::future::pending().await,
        found => Ok(Some(found.to_owned())),
    }
}

#[workflow]
async fn follow(cx: &mut Ctx<'_>, plan: String) -> Result<String, Failure> {
    eager(cx, plan).await
}

#[step(poll = "1h..8h", retries = 1, backoff = "10m")]
async fn delivered(
    #[state] outside: &Outside,
    #[attempt] attempt: &Attempt,
    plan: &str,
) -> Result<Option<String>, Failure> {
    match next_word(outside, attempt, plan).await? {
        "-" => Ok(None),
        "error" => Err("the carrier is down".into()),
        found => Ok(Some(found.to_owned())),
    }
}

#[workflow]
async fn track(cx: &mut Ctx<'_>, plan: String) -> Result<String, Failure> {
    plain(cx, "ship").await?;
    delivered(cx, &plan).await
}

/// The attempt's number at each look.
async fn looks(world: &World, id: &str) -> Vec<u32> {
    world.effects(id).await.iter().filter_map(|it| it.strip_prefix("look ")?.split(' ').next()?.parse().ok()).collect()
}

async fn kit(world: &World) -> Kit {
    Kit::launch(world.engine().register::<track>()).await.unwrap()
}

fn by() -> Operator {
    Operator::new("on-call")
}

#[tokio::test]
async fn many_looks_leave_no_more_than_one_does_and_are_no_failures() {
    let (world, log) = (World::new().await, Log::capture());
    let engine = world.worker::<follow>().await;
    for (id, empty_looks) in [("once", 1), ("often", 100)] {
        assert_eq!(
            soon(follow::start(&engine, id, "- ".repeat(empty_looks)).await.unwrap().result()).await.unwrap(),
            "parcel"
        );
        let run_id: uuid::Uuid = world.all(&format!("SELECT run_id FROM durable.workflows WHERE id = '{id}'")).await[0];
        let look = format!("look 1 {}", uuid::Uuid::new_v5(&run_id, b"eager"));
        assert_eq!(world.effects(id).await, vec![look; empty_looks + 1]);
        for table in ["checkpoints", "failed_attempts"] {
            assert_eq!(world.count(&format!("durable.{table} WHERE workflow_id = '{id}'")).await, 1);
        }
        let step = engine.admin().story(id).await.unwrap().steps.remove(0);
        assert_eq!((step.state, step.failed_attempts.len()), (StepState::Completed, 0));
        assert_eq!(step.polling.unwrap().looks, empty_looks as u64);
    }
    assert_eq!(world.count("durable.attempts").await, 0);
    assert!(!log.text().contains("eager"), "{}", log.text());
}

#[tokio::test]
async fn a_look_that_answers_renews_the_retries_and_old_failures_are_deleted() {
    let world = World::new().await;
    let engine = world.worker::<follow>().await;
    let start = async |id, plan: &str| follow::start(&engine, id, plan.to_owned()).await.unwrap();
    let (lasting, doomed) =
        (start("lasting", &"error - ".repeat(30)).await, start("doomed", "error - error hang").await);

    assert_eq!(soon(lasting.result()).await.unwrap(), "parcel");
    let kept = world.all::<i32>("SELECT attempt FROM durable.attempts WHERE workflow_id = 'lasting' ORDER BY 1").await;
    assert_eq!(kept, Vec::from_iter(11..=30));

    assert_eq!(failure(&doomed).await.kind(), FailureKind::Timeout);
    assert_eq!(looks(&world, "doomed").await, [1, 2, 2, 3]);
    doomed.retry().await.unwrap();
    assert_eq!(soon(doomed.result()).await.unwrap(), "parcel");
}

#[tokio::test]
async fn the_interval_grows_and_the_retries_are_renewed_across_suspensions() {
    let world = World::plain().await;
    let kit = kit(&world).await;
    let run = track::start(kit.engine(), "r", "- - error - error - - -".into()).await.unwrap();
    // Each is the range of the wait after a look, in minutes.
    let waits = [(60, 90), (120, 180), (10, 10), (240, 360), (10, 10), (320, 480), (320, 480), (320, 480)];
    kit.settle().await.unwrap();
    for (look, (least, most)) in waits.into_iter().enumerate() {
        let story = kit.engine().admin().story("r").await.unwrap();
        let [obstacle] = &story.obstacles[..] else { panic!("{:?}", story.obstacles) };
        assert_eq!(obstacle.kind, if least == 10 { ObstacleKind::Backoff } else { ObstacleKind::Polling });
        let wait = obstacle.until.unwrap().duration_since(story.progressed_at.unwrap()).unsigned_abs();
        assert!((least * MINUTE..=most * MINUTE).contains(&wait), "{wait:?} after look {look}");

        // A replay before the time does not look.
        soon(kit.advance(wait - 5 * MINUTE)).await.unwrap();
        track::resume(kit.engine(), "r").await.unwrap();
        kit.settle().await.unwrap();
        assert_eq!(looks(&world, "r").await.len(), look + 1);
        soon(kit.advance(5 * MINUTE)).await.unwrap();
    }
    assert_eq!(soon(run.result()).await.unwrap(), "parcel");
    assert_eq!(looks(&world, "r").await, [1, 1, 1, 2, 2, 3, 3, 3, 3]);
}

#[tokio::test]
async fn between_looks_a_run_holds_nothing_says_why_and_can_be_cancelled() {
    let world = World::new().await;
    let engine = world.engine().register::<track>().register::<script>().concurrency(1).launch().await.unwrap();
    let run = track::start(&engine, "r", "-".into()).await.unwrap();
    world.until_suspended("r").await;
    soon(script::start(&engine, "next", "a".into()).await.unwrap().result()).await.unwrap();

    let story = engine.admin().story("r").await.unwrap();
    let (step, obstacle) = (&story.steps[1], &story.obstacles[0]);
    assert_eq!((step.state, obstacle.subject.as_deref()), (StepState::Polling, Some("delivered")));
    assert_eq!(obstacle.until, Some(step.polling.as_ref().unwrap().next_look_at));
    assert_has!(durable(&world, "show r").await.out, "is polling: 1 look found nothing. The next is at", "polled");

    // The same look, sent again after its reply was lost, does not move the next.
    let (run_id, tally) = (story.run.run_id, r#"{"looks": 1}"#);
    world.sql(&format!("SELECT durable.note_look('r', '{run_id}', 'delivered', 'b', '{tally}', '0', '0')")).await;

    // This is what a worker of format 1 reads: a backoff that has used up no attempt.
    let run_id = world.texts("SELECT run_id::text FROM durable.workflows WHERE id = 'r'").await.remove(0);
    let backoff = format!(
        "durable.read_history('r', '{run_id}')
         WHERE kind = 'a' AND attempt = 0 AND forgiven IS NULL AND retry_in BETWEEN 3000 AND 5400"
    );
    assert_eq!(world.count(&backoff).await, 1);

    run.cancel().await.unwrap();
    cancellation(&run).await;
    assert_eq!(looks(&world, "r").await, [1]);
}

#[tokio::test]
async fn a_deadline_ends_a_poll_however_short_its_interval() {
    #[step(poll = "1ms")]
    async fn never() -> Result<Option<()>, Failure> {
        Ok(None)
    }
    #[workflow]
    async fn hopeless(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        never(cx).await
    }
    let world = World::new().await;
    let engine = world.worker::<hopeless>().await;
    let (run, other) =
        (hopeless::start(&engine, "r").deadline(Duration::from_millis(500)), hopeless::start(&engine, "other"));
    let (run, other) = (run.await.unwrap(), other.await.unwrap());
    world.until_any("durable.failed_attempts WHERE workflow_id = 'other'").await;
    other.cancel().await.unwrap();
    cancellation(&run).await;
    cancellation(&other).await;
}

#[tokio::test]
async fn a_poll_can_lose_a_race_with_a_sleep() {
    #[workflow]
    async fn impatient(cx: &mut Ctx<'_>) -> Result<Option<String>, Failure> {
        let (mut polling, mut timer) = (cx.branch("polling"), cx.branch("timer"));
        let parcel = tokio::select! {
            biased;
            parcel = delivered(&mut polling, "- - -") => Some(parcel?),
            over = timer.sleep("give_up", 2 * HOUR) => over.map(|()| None)?,
        };
        cx.sleep("afterwards", 24 * HOUR).await.map(|()| parcel)
    }
    let world = World::plain().await;
    let kit = Kit::launch(world.engine().register::<impatient>()).await.unwrap();
    let run = impatient::start(kit.engine(), "r").await.unwrap();
    soon(kit.advance(2 * HOUR + 10 * MINUTE)).await.unwrap();
    let obstacles = kit.engine().admin().story("r").await.unwrap().obstacles;
    assert_eq!(Vec::from_iter(obstacles.iter().map(|it| it.kind)), [ObstacleKind::Asleep]);
    soon(kit.advance(24 * HOUR)).await.unwrap();
    assert_eq!((soon(run.result()).await.unwrap(), looks(&world, "r").await.len()), (None, 2));
}

#[tokio::test]
async fn each_look_takes_a_token_of_its_rate_limit() {
    #[step(poll = "1ms", rate_limit = "carrier")]
    async fn metered() -> Result<Option<u8>, Failure> {
        Ok(None)
    }
    #[workflow]
    async fn limited(cx: &mut Ctx<'_>) -> Result<u8, Failure> {
        metered(cx).await
    }
    let world = World::new().await;
    let builder = world.engine().register::<limited>().declare(RateLimit::new("carrier").rate(Rate::per_hour(3)));
    let engine = builder.launch().await.unwrap();
    limited::start(&engine, "r").await.unwrap();
    world.until_any("durable.rate_turns").await;
    assert_eq!(engine.admin().story("r").await.unwrap().steps[0].polling.as_ref().unwrap().looks, 3);
}

#[tokio::test]
async fn a_tx_step_commits_only_the_look_that_finds_something() {
    #[tx_step(poll = "1ms", retries = 1, backoff = "1ms")]
    async fn claim(
        tx: &mut PgConnection,
        #[state] outside: &Outside,
        #[attempt] attempt: &Attempt,
    ) -> sqlx::Result<Option<()>> {
        let word = next_word(outside, attempt, "- swallow -").await?;
        Outside::note_in(&mut *tx, attempt, &format!("wrote {word}")).await?;
        if word == "swallow" {
            let _ = sqlx::query("SELECT 1 / 0").execute(tx).await;
        }
        Ok((word == "parcel").then_some(()))
    }
    #[workflow]
    async fn claims(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        claim(cx).await
    }
    let world = World::new().await;
    let engine = world.worker::<claims>().await;
    soon(claims::start(&engine, "r").await.unwrap().result()).await.unwrap();
    assert_eq!(world.texts("SELECT what FROM effects WHERE what LIKE 'wrote %'").await, ["wrote parcel"]);
    assert_eq!(looks(&world, "r").await, [1, 1, 2, 2]);
    assert_has!(world.texts("SELECT error->>'message' FROM durable.attempts").await[0], "one of its statements failed");
}

#[tokio::test]
async fn inline_steps_poll_and_a_found_value_can_be_none() {
    #[step(poll = "1ms")]
    async fn verdict(#[state] outside: &Outside, #[attempt] attempt: &Attempt) -> sqlx::Result<Option<Option<u8>>> {
        Ok((next_word(outside, attempt, "- -").await? != "-").then_some(None))
    }
    #[workflow]
    async fn inline(cx: &mut Ctx<'_>) -> Result<(Option<u8>, String, i64), Failure> {
        let verdict = verdict(cx).await?;
        #[step(poll = "1ms", #[state] outside: &Outside, #[attempt] attempt)]
        let word = Some(next_word(outside, attempt, "- - - - here").await?.to_owned()).filter(|word| word != "-");
        #[tx_step(tx, poll = "1ms")]
        let id: i64 =
            sqlx::query_scalar("SELECT id FROM public.effects WHERE what = 'late'").fetch_optional(&mut **tx).await?;
        Ok((verdict, word, id))
    }
    let world = World::new().await;
    let engine = world.worker::<inline>().await;
    let run = inline::start(&engine, "r").await.unwrap();
    world.until_any("durable.failed_attempts WHERE key = 'id'").await;
    world.sql("INSERT INTO effects VALUES (77, 'other', 'late')").await;
    assert_eq!(soon(run.result()).await.unwrap(), (None, "here".to_owned(), 77));
    assert_eq!(looks(&world, "r").await.len(), 5);
    assert_eq!(verdict::body(&Outside(world.pool.clone()), &Attempt::for_test(1)).await.unwrap(), None);
}

#[tokio::test]
async fn an_operator_can_supply_a_value_for_a_poll_fork_from_it_and_delete_it() {
    let world = World::new().await;
    let engine = world.worker::<track>().await;
    let supplied = track::start(&engine, "supplied", "-".into()).await.unwrap();
    let forked = track::start(&engine, "forked", "-".into()).await.unwrap();
    world.until_suspended("supplied").await;
    world.until_suspended("forked").await;

    engine.admin().act("supplied", &Action::supply("delivered", r#""by hand""#), &by()).await.unwrap();
    assert_eq!(soon(supplied.result()).await.unwrap(), "by hand");

    // The fork looks at once, and does not ship again.
    engine.admin().act("forked", &Action::fork_as("delivered", "fork"), &by()).await.unwrap();
    world.until_suspended("fork").await;
    assert_eq!((looks(&world, "fork").await, world.times("fork", "ship").await), (vec![1], 0));

    for run in [supplied, forked, track::handle(&engine, "fork")] {
        run.delete().await.unwrap();
    }
    eventually(async || world.count("durable.failed_attempts").await == 0).await;
}

#[tokio::test]
async fn continuing_as_new_forgets_the_looks() {
    #[workflow]
    async fn rounds(cx: &mut Ctx<'_>, is_last: bool) -> Result<String, Failure> {
        let parcel = eager(cx, "- - first -".to_owned()).await?;
        if is_last { Ok(parcel) } else { rounds::continue_as_new(cx, true).await }
    }
    let world = World::new().await;
    let engine = world.worker::<rounds>().await;
    assert_eq!(soon(rounds::start(&engine, "r", false).await.unwrap().result()).await.unwrap(), "parcel");
    assert_eq!(world.texts("SELECT error->>'looks' FROM durable.failed_attempts").await, ["1"]);
}

#[tokio::test]
async fn each_look_is_progress_to_crash_loop_detection_even_if_it_deletes_a_failure() {
    let world = World::plain().await;
    let kit = kit(&world).await;
    track::start(kit.engine(), "r", "- - -".into()).await.unwrap();
    kit.settle().await.unwrap();
    world
        .sql(
            "INSERT INTO durable.failed_attempts
              SELECT workflow_id, run_id, key, n, '{}', build, started_at, started_at, started_at
              FROM durable.failed_attempts, generate_series(1, 21) n",
        )
        .await;
    let records = async || world.all::<i64>("SELECT durable.records_of(id, run_id) FROM durable.runs").await[0];
    let before = records().await;
    soon(kit.advance(2 * HOUR)).await.unwrap();
    assert_eq!(world.count("durable.attempts").await, 20);
    assert!(records().await > before);
}

#[tokio::test]
async fn poll_can_be_removed_and_added_under_a_run() {
    #[step(name = "delivered", retries = 1, backoff = "1h")]
    async fn ask_once() -> Result<String, Failure> {
        Err("not there".into())
    }
    #[workflow(name = "track")]
    async fn without_poll(cx: &mut Ctx<'_>, plan: String) -> Result<String, Failure> {
        plain(cx, "ship").await?;
        ask_once(cx).await.map(|parcel| parcel + &plan)
    }
    let world = World::new().await;
    let deploy = async |builder: durable::Builder, build: &str| {
        builder.build_id(build).lease(Duration::from_hours(24)).launch().await.unwrap()
    };
    drop(world.client().await);
    world.go_to("00:00").await;
    let first = deploy(world.engine().register::<track>(), "1").await;
    track::start(&first, "r", "-".into()).await.unwrap();
    world.until_suspended("r").await;
    first.shutdown().await;

    // The step waits out its interval, and then has all its retries.
    let second = deploy(world.engine().register::<without_poll>(), "2").await;
    without_poll::resume(&second, "r").await.unwrap();
    world.until_suspended("r").await;
    assert_eq!(world.count("durable.attempts").await, 0);
    world.go_to("02:00").await;
    world.until_any("durable.attempts WHERE attempt = 1").await;
    world.until_suspended("r").await;
    second.shutdown().await;

    let third = deploy(world.engine().register::<track>(), "3").await;
    world.go_to("04:00").await;
    assert_eq!(soon(track::handle(&third, "r").result()).await.unwrap(), "parcel");
    assert_eq!(looks(&world, "r").await, [1, 2]);
}

#[tokio::test]
async fn a_replay_knows_that_the_run_stands_at_its_poll() {
    #[step(poll = "1h", late = "skip")]
    async fn cleared() -> Result<Option<u8>, Failure> {
        Ok(None)
    }
    #[workflow(name = "track")]
    async fn edited(cx: &mut Ctx<'_>, plan: String) -> Result<String, Failure> {
        let customs = cleared(cx).await?;
        plain(cx, "ship").await?;
        let is_patched = cx.patched("insure").await;
        Ok(format!("{customs} {is_patched} {}", delivered(cx, &plan).await?))
    }
    let world = World::new().await;
    drop(world.client().await);
    world.go_to("00:00").await;
    let first = world.engine().register::<track>().build_id("1").launch().await.unwrap();
    track::start(&first, "r", "-".into()).await.unwrap();
    world.until_suspended("r").await;
    first.shutdown().await;

    let builder = || world.engine().register::<edited>().build_id("2");
    let report = ReplayCheck::new(builder()).await.unwrap().database().await.unwrap();
    assert!(report.is_safe() && report.groups().any(|group| group.skipped.contains("cleared")), "{report}");
    world.go_to("12:00").await;
    let second = builder().launch().await.unwrap();
    assert_eq!(soon(edited::handle(&second, "r").result()).await.unwrap(), "0 false parcel");
}

#[test]
fn the_manifest_has_the_type_that_the_caller_gets() {
    #[step(poll = "1s")]
    async fn weighed_later() -> Result<Option<u8>, Failure> {
        Ok(None)
    }
    #[step]
    async fn weighed_now() -> Result<u8, Failure> {
        Ok(1)
    }
    #[workflow]
    async fn weighs(cx: &mut Ctx<'_>) -> Result<u8, Failure> {
        Ok(weighed_later(cx).await? + weighed_now(cx).await?)
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    Manifest::new().workflow::<weighs>().write(&file).unwrap();
    let manifest: serde_json::Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    let steps = &manifest["steps"];
    assert!(!steps["weighed_now"].is_null() && steps["weighed_later"] == steps["weighed_now"], "{manifest}");
}

#[tokio::test]
async fn the_kit_stands_in_for_looks() {
    let world = World::plain().await;
    let kit = kit(&world).await;
    let start = async |id| track::start(kit.engine(), id, String::new()).await.unwrap();
    kit.step("delivered").finds_nothing_times(2).fails_times(1, "busy").returns("stand-in".to_owned());
    let run = start("scripted").await;
    soon(kit.advance(5 * HOUR)).await.unwrap();
    assert_eq!((soon(run.result()).await.unwrap(), kit.step("delivered").executions()), ("stand-in".to_owned(), 4));

    kit.step("delivered").returns(None::<String>);
    let run = start("none").await;
    kit.settle().await.unwrap();
    kit.step("delivered").finds_nothing();
    soon(kit.advance(2 * HOUR)).await.unwrap();
    assert_eq!((run.status().await.unwrap(), kit.step("delivered").executions()), (Status::Waiting, 6));

    kit.step("plain").finds_nothing();
    assert_has!(stall(&start("not a poll").await).await, "has no `poll`");
}

#[tokio::test]
async fn a_crash_at_any_look_loses_nothing() {
    let world = World::plain().await;
    let kit = kit(&world).await;
    let scenario = async |id: &str| {
        let run = track::start(kit.engine(), id, "- -".into()).await?;
        kit.advance(5 * HOUR).await?;
        assert_eq!((run.result().await?.as_str(), world.count("durable.attempts").await), ("parcel", 0));
        Ok(())
    };
    let crashes = soon(kit.crash_everywhere(scenario)).await.unwrap();
    assert_eq!(crashes.iter().filter(|boundary| boundary.key == "delivered").count(), 7);
}
