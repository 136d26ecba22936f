//! Random programs, signalled, asked, cancelled and crashed at random, replay only what they first saw, and finish.
//!
//! Set `DURABLE_TEST_SEED` for other programs. A seed fixes the programs, but not how they interleave.

mod interpreter;

use std::collections::HashMap;
use std::time::Duration;

use durable::{Engine, Error};
use fastrand::Rng;
use interpreter::{PASSES, QUESTION, Seen, program};
use support::{World, eventually, seed, soon};
use tokio::task::JoinSet;

const PROGRAMS: usize = 60;
const DEPTH: u32 = 3;
const LIVE: &str = "durable.workflows WHERE status IN ('queued', 'running', 'waiting')";

/// Signals the live runs, children too, until there are none. A number is used once in a run, and they rise.
async fn pester(world: &World, mut rng: Rng) {
    for number in 0_i64.. {
        let live = world.texts(&format!("SELECT id FROM {LIVE} ORDER BY id")).await;
        if live.is_empty() {
            return;
        }
        let ids: Vec<&String> = live.iter().filter(|_| rng.u8(..3) == 0).collect();
        let signal = sqlx::query("SELECT durable.signal_workflow(id, $2, to_jsonb($3)) FROM unnest($1) AS id");
        let name = if rng.bool() { "left" } else { "right" };
        signal.bind(ids).bind(name).bind(number).execute(&world.pool).await.unwrap();
        tokio::time::sleep(Duration::from_millis(rng.u64(..60))).await;
    }
}

/// What the outside has been told by the runs.
struct Heard {
    /// The outcome of each request, by run and number.
    answers: HashMap<(String, i64), Result<u32, Error>>,
    /// The number that completed each token.
    completions: HashMap<String, i64>,
}

/// Sends requests to the live runs until there are none, and waits for every caller.
async fn ask(world: &World, client: &Engine, mut rng: Rng) -> HashMap<(String, i64), Result<u32, Error>> {
    let mut callers = JoinSet::new();
    for number in 0_i64.. {
        let live = world.texts(&format!("SELECT id FROM {LIVE} ORDER BY id")).await;
        if live.is_empty() {
            break;
        }
        for id in live.into_iter().filter(|_| rng.u8(..8) == 0) {
            let run = program::handle(client, &id);
            callers.spawn(async move { ((id, number), run.request(QUESTION, number).await) });
        }
        tokio::time::sleep(Duration::from_millis(rng.u64(..60))).await;
    }
    callers.join_all().await.into_iter().collect()
}

/// Completes the tokens of the live runs, again and again, until there are none.
async fn complete(world: &World, client: &Engine, mut rng: Rng) -> HashMap<String, i64> {
    let mut completions = HashMap::new();
    while world.count(LIVE).await > 0 {
        let tokens =
            world.texts("SELECT output #>> '{}' FROM durable.steps WHERE key ~ '/@callback:' AND error IS NULL");
        for token in tokens.await {
            let number = rng.i64(..);
            match client.complete(&token, number).await {
                Ok(true) => assert_eq!(completions.insert(token, number), None),
                Ok(false) => assert!(completions.contains_key(&token)),
                Err(error) => assert!(matches!(error, Error::LateToken), "{error}"),
            }
        }
        tokio::time::sleep(Duration::from_millis(rng.u64(..200))).await;
    }
    completions
}

/// Cancels some runs, each when its history reaches a random length. Some are cancelled twice.
async fn cancel_some(world: &World, mut rng: Rng) {
    let doomed = (0..PROGRAMS / 2).map(|_| (format!("p{}", rng.usize(..PROGRAMS)), rng.i64(0..12)));
    let mut left: Vec<(String, i64)> = doomed.collect();
    while world.count(LIVE).await > 0 {
        let lengths =
            sqlx::query_as("SELECT workflow_id, count(*) FROM durable.steps GROUP BY 1").fetch_all(&world.pool);
        let lengths: HashMap<String, i64> = lengths.await.unwrap().into_iter().collect();
        let due = left.extract_if(.., |(id, length)| *length <= lengths.get(id).copied().unwrap_or(0));
        let cancel = sqlx::query("SELECT durable.cancel_workflow(id) FROM unnest($1) AS id");
        cancel.bind(due.map(|(id, _)| id).collect::<Vec<_>>()).execute(&world.pool).await.unwrap();
        tokio::time::sleep(Duration::from_millis(rng.u64(..40))).await;
    }
}

/// Runs one engine after another. Each lasts until something more is recorded, so the runs do get on.
async fn keep_crashing(world: &World, mut rng: Rng) {
    while world.count(LIVE).await > 0 {
        let goal = world.count("durable.steps").await + rng.i64(1..80);
        let engine = world.engine().register::<program>().concurrency(rng.usize(2..12));
        let engine = engine.waiting_in_memory(if rng.bool() { 0 } else { 100 });
        let engine = engine.poll_interval(Duration::from_millis(20)).launch().await.unwrap();
        eventually(async || world.count("durable.steps").await >= goal || world.count(LIVE).await == 0).await;
        engine.shutdown().await;
    }
}

/// The run and the outside agree on every request and every completion.
fn check_talk(heard: &Heard, id: &str, whole: &[Seen]) {
    for ((_, number), outcome) in heard.answers.iter().filter(|((run, _), _)| run == id) {
        let accepts = whole.iter().filter(|seen| **seen == Seen::Accepted(*number)).count();
        let is_answered = whole.contains(&Seen::Answered(*number));
        let agrees = match outcome {
            Ok(answer) => accepts == 1 && whole.contains(&Seen::Answering(*number, *answer)),
            Err(Error::Failed(_)) => accepts == 1 && !is_answered,
            Err(Error::Finished { .. }) => accepts <= 1 && !is_answered,
            Err(_) => false,
        };
        assert!(agrees, "request {number} to {id} was accepted {accepts} times, and gave {outcome:?}");
    }
    for seen in whole {
        if let Seen::Completed(token, number) = seen {
            assert_eq!(heard.completions.get(token), Some(number), "{id}");
        }
    }
}

async fn check(world: &World, heard: &Heard, id: &str, status: &str, passes: &[Vec<Seen>]) {
    // The longest is the last, unless a crashed engine's pass was slow to begin.
    let whole = passes.iter().max_by_key(|pass| pass.len()).unwrap();
    assert!(whole.contains(&Seen::Returned), "{id}");
    passes.iter().for_each(|pass| assert_eq!(pass[..], whole[..pass.len()], "{id}"));
    check_talk(heard, id, whole);

    let tags = world.texts(&format!("SELECT key FROM durable.tags WHERE workflow_id = '{id}'")).await;
    let (mut signals, mut booked, mut owed, mut undone) = (vec![], vec![], vec![], vec![]);
    for seen in whole {
        match seen {
            Seen::Signal(number) => signals.push(*number),
            Seen::Tagged(key) => assert!(tags.contains(key), "{id} lacks {key}"),
            Seen::Booked(entry) => booked.push(entry),
            Seen::Owed(entry) if status != "completed" => owed.insert(0, entry),
            Seen::Undone(entry) => undone.push(entry),
            _ => {}
        }
    }

    // A receive that lost a race must have given its signal back.
    let received =
        "SELECT payload::bigint FROM durable.signals WHERE workflow_id = $1 AND status = 'received' ORDER BY 1";
    let received: Vec<i64> = sqlx::query_scalar(received).bind(id).fetch_all(&world.pool).await.unwrap();
    signals.sort_unstable();
    assert_eq!(signals, received, "{id}");

    // A tx step commits if and only if the workflow sees that it has, whatever it races with.
    let effects = world.effects(id).await;
    let mut committed = Vec::from_iter(effects.iter().filter(|effect| !effect.starts_with("undo")));
    committed.sort();
    booked.sort();
    assert_eq!(committed, booked, "{id}");
    assert_eq!(undone, owed, "{id}");
    assert_eq!(Vec::from_iter(effects.iter().filter(|effect| effect.starts_with("undo"))), owed, "{id}");
}

#[tokio::test(flavor = "multi_thread")]
async fn random_programs_replay_what_they_first_saw_and_finish() {
    let mut rng = Rng::with_seed(seed());
    let world = World::new().await;
    let client = world.client().await;
    for n in 0..PROGRAMS {
        program::start(&client, format!("p{n}"), rng.u32(..), DEPTH).await.unwrap();
    }
    let (answers, completions, ..) = soon(async {
        tokio::join!(
            ask(&world, &client, rng.fork()),
            complete(&world, &client, rng.fork()),
            pester(&world, rng.fork()),
            cancel_some(&world, rng.fork()),
            keep_crashing(&world, rng.fork()),
            keep_crashing(&world, rng.fork()),
        )
    })
    .await;
    let heard = Heard { answers, completions };

    let stalls = world.texts("SELECT concat(id, ': ', stall_reason) FROM durable.workflows WHERE status = 'stalled'");
    assert_eq!(stalls.await, [""; 0]);
    let children = world.count("durable.workflows WHERE parent_id IS NOT NULL").await;
    assert_eq!(children, world.count("durable.steps WHERE key LIKE '%@child:%' AND error IS NULL").await);
    // The checks below hold trivially for whatever the programs never did.
    for rows in [
        "durable.workflows WHERE parent_id IS NOT NULL",
        "durable.workflows WHERE status = 'cancelled'",
        "durable.workflows WHERE status = 'completed'",
        "durable.signals WHERE status = 'received'",
        "durable.requests WHERE status = 'answered'",
        "durable.requests WHERE status = 'refused'",
        "durable.steps WHERE key LIKE '%@receive:@callback:%' AND error IS NULL",
        "durable.steps WHERE key LIKE '%/look' AND error IS NULL",
        "durable.tags",
        "effects WHERE what LIKE 'undo%'",
    ] {
        assert!(world.count(rows).await > 0, "there are no {rows}");
    }

    let logs = std::mem::take(&mut *PASSES.lock().unwrap());
    assert!(logs.values().any(|passes| passes.len() > 1));
    let runs = sqlx::query_as::<_, (String, String)>("SELECT id, status FROM durable.workflows");
    for (id, status) in runs.fetch_all(&world.pool).await.unwrap() {
        let Some(passes) = logs.get(&id) else {
            assert_eq!((&*status, world.keys(&id).await.len()), ("cancelled", 0), "{id} never began");
            continue;
        };
        let passes: Vec<Vec<Seen>> = passes.iter().map(|log| log.0.lock().unwrap().clone()).collect();
        check(&world, &heard, &id, &status, &passes).await;
    }
}
