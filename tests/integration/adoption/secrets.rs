//! Values that are encrypted, and bytes.

use std::time::Duration;

use durable::testing::ReplayCheck;
use durable::{
    Attempt, Blob, Builder, Ctx, Error, Failure, Request, RoundTrip, Secret, Signal, Topic, TypedFailure, Verbatim,
    check_round_trip, step, workflow,
};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use support::{Outside, World, stall};

use super::{GO, finished, forgetful, output};
use crate::assert_has;
use crate::log::Log;

const NUMBER: &str = "4242424242424242";
const CARD: Signal<Secret<String>> = Signal::new("card");
const ECHO: Request<Secret<String>, Secret<String>> = Request::new("echo");
const NEWS: Topic<Secret<String>> = Topic::new("news");

fn secret(text: &str) -> Secret<String> {
    Secret::new(text.to_owned())
}

fn with_keys(builder: Builder, years: &[u8]) -> Builder {
    years.iter().fold(forgetful(builder), |builder, year| builder.secret_key(year.to_string(), [*year; 32]))
}

#[derive(Debug, thiserror::Error, Serialize, Deserialize, RoundTrip, TypedFailure)]
#[error("declined: {0:?}")]
struct Declined(Secret<String>);

#[step(retries = 1, backoff = "1ms")]
async fn tokenize(#[attempt] attempt: &Attempt, card: &Secret<String>) -> Result<Secret<String>, Failure> {
    attempt.publish(NEWS, card.clone()).await?;
    attempt.heartbeat(card.clone()).await?;
    attempt.last_heartbeat()?.ok_or_else(|| Declined(card.clone()).into())
}

#[workflow]
async fn keeps(_cx: &mut Ctx<'_>, card: Verbatim<Secret<Secret<String>>>) -> Result<Secret<String>, Declined> {
    Err(Declined(card.expose().clone()))
}

#[workflow]
async fn everywhere(cx: &mut Ctx<'_>, card: Secret<String>) -> Result<Vec<Secret<String>>, Failure> {
    let mut all = vec![tokenize(cx, &card).await?, cx.context().unwrap()];
    let declined = keeps::child(cx, Verbatim(Secret::new(card.clone()))).await.unwrap_err();
    all.push(declined.downcast::<Declined>().unwrap().0);
    let me = cx.workflow_id().to_owned();
    cx.signal(me, CARD, card).await?;
    all.push(cx.receive(CARD).await?);
    let (asked, reply) = cx.accept(ECHO).await?;
    reply.send(cx, asked).await?;
    cx.receive(GO).await.map(|()| all)
}

/// Every row of every table of the engine's.
async fn everything_stored(world: &World) -> String {
    let mut text = String::new();
    for table in world.texts("SELECT tablename::text FROM pg_tables WHERE schemaname = 'durable'").await {
        text += &world.texts(&format!("SELECT t::text FROM durable.{table} t")).await.concat();
    }
    text
}

#[tokio::test]
async fn a_secret_goes_everywhere_and_shows_nowhere() {
    let (world, log) = (World::new().await, Log::capture());
    let builder = || with_keys(world.engine(), &[1]).register::<everywhere>().register::<keeps>();
    let engine = builder().launch().await.unwrap();
    for (id, number) in [("r", NUMBER), ("other", "5")] {
        let run = everywhere::start(&engine, id, secret(number)).context(secret(number)).await.unwrap();
        assert_eq!(run.request(ECHO, secret(number)).await.unwrap().expose(), number);
        world.until_suspended(id).await;
        let report = ReplayCheck::new(builder()).await.unwrap().database().await.unwrap();
        assert!(report.is_safe(), "{report}");
        run.signal(GO, ()).await.unwrap();
        assert_eq!(finished(&run).await, vec![secret(number); 4]);
        assert_eq!(std::pin::pin!(run.follow(NEWS, 0)).next().await.unwrap().unwrap().value, secret(number));
    }
    let declined =
        support::failure(&keeps::start(&engine, "k", Verbatim(Secret::new(secret(NUMBER)))).await.unwrap()).await;
    assert_eq!(declined.downcast::<Declined>().unwrap().0.expose(), NUMBER);
    let export = serde_json::to_string(&everywhere::handle(&engine, "r").export().await.unwrap()).unwrap();
    for text in [everything_stored(&world).await, export, log.text()] {
        assert!(text.contains("declined: Secret(..)") && !text.contains(NUMBER), "{text}");
    }
    // Neither a hash, nor a ciphertext's length or its repetition, tells the two numbers apart.
    let fingerprints =
        "(SELECT key FROM durable.checkpoints WHERE key IN ('tokenize', '@child:keeps') GROUP BY key, fingerprint) f";
    assert_eq!(world.count(fingerprints).await, 2);
    let stored = "SELECT s->>'secret' FROM durable.workflows, jsonb_array_elements(output) s";
    let stored = std::collections::BTreeSet::from_iter(world.texts(stored).await);
    assert!(stored.len() == 8 && stored.iter().all(|text| text.len() == stored.first().unwrap().len()), "{stored:?}");
}

#[workflow]
async fn waits(cx: &mut Ctx<'_>, card: Option<Secret<String>>) -> Result<Secret<String>, Failure> {
    let sent = cx.receive(CARD).await?;
    Ok(card.unwrap_or(sent))
}

#[tokio::test]
async fn keys_rotate_and_a_start_with_the_same_secret_is_no_conflict() {
    let world = World::new().await;
    let old = with_keys(world.engine(), &[1]).launch().await.unwrap();
    let run = waits::start(&old, "r", Some(secret(NUMBER))).await.unwrap();
    let new = with_keys(world.engine(), &[1, 2]).register::<waits>().launch().await.unwrap();
    for engine in [&old, &new] {
        let start = |number| waits::start(engine, "r", Some(secret(number)));
        assert!(!start(NUMBER).await.unwrap().is_new());
        assert!(!engine.start_all([start(NUMBER)]).await.unwrap()[0].is_new());
        assert!(matches!(start("5").await, Err(Error::Conflict { .. })));
    }
    run.signal(CARD, secret("")).await.unwrap();
    assert_eq!(finished(&waits::handle(&new, "r")).await.expose(), NUMBER);
    assert_has!(run.result().await.unwrap_err(), "needs the key \"2\"");

    let schedule = || waits::schedule("s", Some(secret(NUMBER))).every(Duration::from_secs(86_400));
    let _declared_twice =
        with_keys(world.engine(), &[1]).declare(schedule()).declare(schedule()).launch().await.unwrap();
    assert_has!(with_keys(world.engine(), &[1, 1]).launch().await.unwrap_err(), "\"1\" twice");
    assert_has!(world.engine().secret_key("a:b", [0; 32]).launch().await.unwrap_err(), "`secret_key`", "ASCII");
    assert_has!(waits::start(&world.client().await, "x", Some(secret(NUMBER))).await.unwrap_err(), "no `secret_key`");
}

#[tokio::test]
async fn a_worker_without_the_key_stalls_the_run_and_loses_nothing() {
    #[step]
    async fn issue(#[state] outside: &Outside, #[attempt] attempt: &Attempt) -> sqlx::Result<Secret<String>> {
        outside.note(attempt, "issued").await.map(|()| secret(NUMBER))
    }
    #[workflow]
    async fn issues(cx: &mut Ctx<'_>) -> Result<Secret<String>, Failure> {
        issue(cx).await
    }
    let world = World::new().await;
    let client = with_keys(world.engine(), &[1]).launch().await.unwrap();
    let serve = |builder: Builder| builder.register::<waits>().register::<issues>().launch();
    let keyless = serve(world.engine()).await.unwrap();
    let input = waits::start(&client, "input", Some(secret(NUMBER))).with_signal(CARD, secret("")).await.unwrap();
    let signal = waits::start(&client, "signal", None).with_signal(CARD, secret(NUMBER)).await.unwrap();
    let result = issues::start(&client, "result").await.unwrap();
    assert_has!(stall(&input).await, "needs the key \"1\"", "`secret_key`");
    assert_has!(stall(&signal).await, "needs the key \"1\"");
    assert_has!(stall(&result).await, "step \"issue\"", "`secret_key`");
    assert!(world.effects("result").await.is_empty());
    keyless.shutdown().await;

    let mistaken = serve(world.engine().secret_key("1", [9; 32])).await.unwrap();
    assert_has!(stall(&waits::resume(&mistaken, "signal").await.unwrap()).await, "not the one that encrypted it");
    mistaken.shutdown().await;

    let engine = serve(with_keys(world.engine(), &[1])).await.unwrap();
    for id in ["input", "signal"] {
        assert_eq!(finished(&waits::resume(&engine, id).await.unwrap()).await.expose(), NUMBER);
    }
    assert_eq!(finished(&issues::resume(&engine, "result").await.unwrap()).await.expose(), NUMBER);
}

#[tokio::test]
async fn a_context_is_encrypted_anew_when_it_is_passed_on() {
    #[workflow]
    async fn perpetual(cx: &mut Ctx<'_>, has_continued: bool) -> Result<bool, Failure> {
        cx.receive(GO).await?;
        if has_continued {
            Ok(cx.context() == Some(secret(NUMBER)))
        } else {
            perpetual::continue_as_new(cx, true).await
        }
    }
    let world = World::new().await;
    let old = with_keys(world.engine(), &[1]).launch().await.unwrap();
    let run = perpetual::start(&old, "r", false).context(secret(NUMBER)).with_signal(GO, ()).await.unwrap();
    let both = with_keys(world.engine(), &[1, 2]).register::<perpetual>().launch().await.unwrap();
    world.until_any("durable.workflows WHERE input->'has_continued' = 'true'").await;
    both.shutdown().await;
    let _new = with_keys(world.engine(), &[2]).register::<perpetual>().launch().await.unwrap();
    run.signal(GO, ()).await.unwrap();
    assert!(finished(&run).await);
}

#[tokio::test]
async fn a_message_that_only_looks_like_a_secret_is_set_aside() {
    let world = World::new().await;
    let engine = with_keys(world.engine(), &[1]).register::<waits>().launch().await.unwrap();
    let run = waits::start(&engine, "r", None).await.unwrap();
    for payload in
        [r#""$durable.secret:9:AAAA""#, r#"{"secret": "$durable.secret:"}"#, r#""a secret cannot be decrypted""#]
    {
        world.sql(&format!("SELECT durable.signal_workflow('r', 'card', '{payload}')")).await;
    }
    run.signal(CARD, secret(NUMBER)).await.unwrap();
    assert_eq!(finished(&run).await.expose(), NUMBER);
}

#[tokio::test]
async fn no_error_about_a_secret_quotes_it() {
    #[workflow(name = "waits")]
    async fn retyped(_cx: &mut Ctx<'_>, card: Option<Secret<u8>>) -> Result<bool, Failure> {
        Ok(card.is_some())
    }
    let world = World::new().await;
    let engine = with_keys(world.engine(), &[1]).register::<retyped>().launch().await.unwrap();
    world.sql(&format!(r#"SELECT durable.enqueue_workflow('waits', '{{"card": "{NUMBER}"}}', 'plain')"#)).await;
    let texts = [
        (stall(&waits::start(&engine, "r", Some(secret(NUMBER))).await.unwrap()).await, "not of the type"),
        (stall(&waits::handle(&engine, "plain")).await, "not encrypted"),
        (check_round_trip(&secret(&format!("{NUMBER}\0"))).unwrap_err().to_string(), "content of a secret"),
        (check_round_trip(&(secret(NUMBER), f64::NAN)).unwrap_err().to_string(), "NaN"),
        (serde_json::to_string(&secret(NUMBER)).unwrap_err().to_string(), "only a durable engine"),
    ];
    for (text, part) in texts {
        assert!(text.contains(part) && !text.contains("4242"), "{text}");
    }
}

#[tokio::test]
async fn the_stored_form_of_a_secret_does_not_change() {
    let world = World::new().await;
    let engine = with_keys(world.engine(), &[1]).register::<waits>().launch().await.unwrap();
    // libsodium made this from the format's description.
    let stored = r#"{"card": {"secret": "$durable.secret:1:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXWuTpsa-l5bzRclh8JgZEhMeUvO7Ya6DyACzbkc9cM0OR826p4J4A2lIOieCaskjj70eGsnmNwxV3HcLBUDpZ_J5iv6Yz1eY1UwquKgc0uNU"}}"#;
    world.sql(&format!("SELECT durable.enqueue_workflow('waits', '{stored}', 'r')")).await;
    let run = waits::handle(&engine, "r");
    run.signal(CARD, secret("")).await.unwrap();
    assert_eq!(finished(&run).await.expose(), NUMBER);
}

#[tokio::test]
async fn bytes_are_stored_compactly_and_sql_can_read_and_write_them() {
    #[workflow]
    async fn reverses(_cx: &mut Ctx<'_>, mut file: Blob) -> Result<Blob, Failure> {
        file.reverse();
        Ok(file)
    }
    let world = World::new().await;
    let engine = world.worker::<reverses>().await;
    let mut random = fastrand::Rng::with_seed(1);
    let bytes: Vec<u8> = (0..30_000).map(|_| random.u8(..)).collect();
    let reversed = output(reverses::start(&engine, "r", bytes.clone().into())).await;
    assert_eq!(check_round_trip(&reversed).unwrap().len(), 40_002);
    let again = "SELECT jsonb_build_object('file', encode(decode(output #>> '{}', 'base64'), 'base64'))::text FROM durable.workflows";
    let enqueue = sqlx::query("SELECT durable.enqueue_workflow('reverses', $1::jsonb, 'sql')");
    enqueue.bind(&world.texts(again).await[0]).execute(&world.pool).await.unwrap();
    assert_eq!(finished(&reverses::handle(&engine, "sql")).await.0, bytes);
}
