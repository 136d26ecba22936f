//! Random programs, signalled, cancelled and crashed at random, replay only what they first saw, and finish.
//!
//! Set `DURABLE_TEST_SEED` for other programs. A seed fixes the programs, but not how they interleave.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use durable::{Attempt, Ctx, Failure, Signal, step, tx_step, workflow};
use fastrand::Rng;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use sqlx::PgTransaction;
use support::{Outside, World, eventually, seed, soon};

const PROGRAMS: usize = 60;
const DEPTH: u32 = 3;
const SIGNALS: [Signal<i64>; 2] = [Signal::new("left"), Signal::new("right")];

enum Node {
    Step,
    TxStep,
    /// A tx step, and then a compensation for it.
    Saga,
    Sleep(Duration),
    Receive(Signal<i64>, Option<Duration>),
    Child(u32),
    Fail,
    Catch(Box<Node>),
    Sequence(Vec<Node>),
    Race(Box<[Node; 3]>),
    Join(Box<[Node; 2]>),
    TryJoin(Box<[Node; 2]>),
    /// Runs a step as each branch ends, and meanwhile does not poll the others.
    Unordered(Vec<Node>),
    FanOut(Vec<Node>),
}

impl Node {
    fn random(rng: &mut Rng, depth: u32) -> Self {
        let time = Duration::from_millis(rng.u64(..40));
        if depth == 0 || rng.u8(..5) == 0 {
            return match rng.u8(..16) {
                0..3 => Self::Step,
                3..5 => Self::TxStep,
                5..7 => Self::Saga,
                7..9 => Self::Sleep(time),
                9..14 => Self::Receive(SIGNALS[rng.usize(..2)], rng.bool().then_some(time)),
                14 => Self::Child(rng.u32(..)),
                _ => Self::Fail,
            };
        }
        let kind = rng.u8(..10);
        let mut part = || Self::random(rng, depth - 1);
        match kind {
            0 => Self::Catch(Box::new(part())),
            1..3 => Self::Sequence(vec![part(), part(), part()]),
            3..6 => Self::Race(Box::new([part(), part(), part()])),
            6 => Self::Join(Box::new([part(), part()])),
            7 => Self::TryJoin(Box::new([part(), part()])),
            8 => Self::Unordered(vec![part(), part(), part()]),
            _ => Self::FanOut(vec![part(), part(), part()]),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Seen {
    /// A node, by its path, and how it ended.
    Ended(String, String),
    Signal(i64),
    Booked(String),
    Owed(String),
    Undone(String),
    Returned,
}

/// What one pass has seen, in the order that its own code saw it.
#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<Seen>>>);

static PASSES: Mutex<BTreeMap<String, Vec<Log>>> = Mutex::new(BTreeMap::new());

impl Log {
    fn see(&self, seen: Seen) {
        self.0.lock().unwrap().push(seen);
    }
}

/// Unseeded, so that a step which ran again would show.
#[step(retries = 1, backoff = "5ms..20ms")]
async fn gamble(#[attempt] attempt: &Attempt) -> Result<u32, Failure> {
    tokio::select! {
        () = tokio::time::sleep(Duration::from_millis(fastrand::u64(..10))) => {}
        cancelled = attempt.cancelled() => return Err(cancelled),
    }
    if fastrand::u8(..4) == 0 { Err(fastrand::u32(..).to_string().into()) } else { Ok(fastrand::u32(..)) }
}

#[tx_step]
async fn enter(tx: &mut PgTransaction<'_>, #[attempt] attempt: &Attempt, entry: &str) -> sqlx::Result<()> {
    Outside::note_in(&mut **tx, attempt, entry).await
}

fn run<'a>(mut cx: Ctx<'a>, node: &'a Node, path: String, log: &'a Log) -> BoxFuture<'a, Result<String, Failure>> {
    Box::pin(async move {
        let ended = evaluate(&mut cx, node, &path, log).await;
        log.see(Seen::Ended(path, format!("{ended:?}")));
        ended
    })
}

async fn evaluate<'a>(cx: &mut Ctx<'a>, node: &'a Node, path: &str, log: &'a Log) -> Result<String, Failure> {
    let mut part = |n: usize, node: &'a Node| run(cx.branch(n), node, format!("{path}.{n}"), log);
    Ok(match node {
        Node::Step => gamble(cx).await?.to_string(),
        Node::TxStep | Node::Saga => {
            enter(cx, path).await?;
            log.see(Seen::Booked(path.to_owned()));
            if matches!(node, Node::Saga) {
                let (undo, log) = (format!("undo {path}"), log.clone());
                log.see(Seen::Owed(undo.clone()));
                cx.compensate("undo", move |mut cx| async move {
                    enter(&mut cx, &undo).await.map(|()| log.see(Seen::Undone(undo)))
                });
            }
            String::new()
        }
        Node::Sleep(time) => cx.sleep("nap", *time).await.map(|()| String::new())?,
        Node::Receive(signal, timeout) => {
            let number = match timeout {
                Some(timeout) => cx.receive(*signal).timeout(*timeout).await?,
                None => Some(cx.receive(*signal).await?),
            };
            number.into_iter().for_each(|number| log.see(Seen::Signal(number)));
            format!("{number:?}")
        }
        Node::Child(seed) => program::child(cx, *seed, 1).await?,
        Node::Fail => return Err(Failure::permanent(path.to_owned())),
        Node::Catch(node) => part(0, node).await.unwrap_or_else(|failure| failure.to_string()),
        Node::Sequence(nodes) => {
            let mut last = String::new();
            for (n, node) in nodes.iter().enumerate() {
                last = part(n, node).await?;
            }
            last
        }
        Node::Race(nodes) => tokio::select! {
            biased;
            ended = part(0, &nodes[0]) => ended?,
            ended = part(1, &nodes[1]) => ended?,
            ended = part(2, &nodes[2]) => ended?,
        },
        Node::Join(nodes) => {
            let (first, second) = tokio::join!(part(0, &nodes[0]), part(1, &nodes[1]));
            first? + &second?
        }
        Node::TryJoin(nodes) => {
            let (first, second) = tokio::try_join!(part(0, &nodes[0]), part(1, &nodes[1]))?;
            first + &second
        }
        Node::Unordered(nodes) => {
            let mut parts: FuturesUnordered<_> = nodes.iter().enumerate().map(|(n, node)| part(n, node)).collect();
            let mut all = String::new();
            while let Some(ended) = parts.next().await {
                all += &format!("{} {}", ended?, gamble(cx).await?);
            }
            all
        }
        Node::FanOut(nodes) => {
            let each = |cx, (n, node)| run(cx, node, format!("{path}.{n}"), log);
            format!("{:?}", cx.fan_out("each", 2, nodes.iter().enumerate(), |(n, _)| *n, each).await?)
        }
    })
}

fn begin_pass(id: &str, seed: u32, depth: u32) -> (Node, Log) {
    let (mut rng, log) = (Rng::with_seed(seed.into()), Log::default());
    PASSES.lock().unwrap().entry(id.to_owned()).or_default().push(log.clone());
    // The first part cannot end the run, so that most programs get some way.
    let (first, second) = (Node::random(&mut rng, depth), Node::random(&mut rng, depth));
    (Node::Sequence(vec![Node::Catch(Box::new(first)), second]), log)
}

#[workflow]
async fn program(cx: &mut Ctx<'_>, seed: u32, depth: u32) -> Result<String, Failure> {
    let (node, log) = begin_pass(cx.workflow_id(), seed, depth);
    let ended = run(cx.branch("main"), &node, "main".to_owned(), &log).await;
    log.see(Seen::Returned);
    ended
}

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

/// Cancels some runs, each when its history reaches a random length. Some are cancelled twice.
async fn cancel_some(world: &World, mut rng: Rng) {
    let doomed = (0..PROGRAMS / 2).map(|_| (format!("p{}", rng.usize(..PROGRAMS)), rng.i64(0..12)));
    let mut left: Vec<(String, i64)> = doomed.collect();
    while world.count(LIVE).await > 0 {
        let lengths =
            sqlx::query_as("SELECT workflow_id, count(*) FROM durable.steps GROUP BY 1").fetch_all(&world.pool);
        let lengths: std::collections::HashMap<String, i64> = lengths.await.unwrap().into_iter().collect();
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

async fn check(world: &World, id: &str, status: &str, passes: &[Vec<Seen>]) {
    // The longest is the last, unless a crashed engine's pass was slow to begin.
    let whole = passes.iter().max_by_key(|pass| pass.len()).unwrap();
    assert!(whole.contains(&Seen::Returned), "{id}");
    passes.iter().for_each(|pass| assert_eq!(pass[..], whole[..pass.len()], "{id}"));

    let (mut signals, mut booked, mut owed, mut undone) = (vec![], vec![], vec![], vec![]);
    for seen in whole {
        match seen {
            Seen::Signal(number) => signals.push(*number),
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
    soon(async {
        tokio::join!(
            pester(&world, rng.fork()),
            cancel_some(&world, rng.fork()),
            keep_crashing(&world, rng.fork()),
            keep_crashing(&world, rng.fork()),
        )
    })
    .await;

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
        check(&world, &id, &status, &passes).await;
    }
}
