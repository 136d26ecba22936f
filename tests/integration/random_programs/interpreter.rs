//! A workflow that draws a program from its seed, runs it, and logs what each pass sees.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use durable::{Attempt, Ctx, Failure, Request, Signal, step, tx_step, workflow};
use fastrand::Rng;
use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use sqlx::PgTransaction;
use support::Outside;

pub const QUESTION: Request<i64, u32> = Request::new("question");
const SIGNALS: [Signal<i64>; 2] = [Signal::new("left"), Signal::new("right")];

enum Node {
    Step,
    TxStep,
    BatchedStep,
    /// A tx step, and then a compensation for it.
    Saga,
    Sleep(Duration),
    Receive(Signal<i64>, Option<Duration>),
    /// Accepts a request and runs a step. It answers with that step's result, unless it drops the reply.
    Accept(Option<Duration>, bool),
    Callback(Option<Duration>),
    Poll,
    Tag,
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
            return match rng.u8(..22) {
                0..3 => Self::Step,
                3 => Self::TxStep,
                4 => Self::BatchedStep,
                5..7 => Self::Saga,
                7..9 => Self::Sleep(time),
                9..14 => Self::Receive(SIGNALS[rng.usize(..2)], rng.bool().then_some(time)),
                14 => Self::Child(rng.u32(..)),
                15..18 => Self::Accept(rng.bool().then_some(time), rng.u8(..4) > 0),
                18 => Self::Callback(rng.bool().then_some(time)),
                19 => Self::Poll,
                20 => Self::Tag,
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
pub enum Seen {
    /// A node, by its path, and how it ended.
    Ended(String, String),
    Signal(i64),
    Accepted(i64),
    /// The workflow is about to answer this request so. A race may yet drop the answer.
    Answering(i64, u32),
    Answered(i64),
    /// A token, and what it was completed with.
    Completed(String, i64),
    Tagged(String),
    Booked(String),
    Owed(String),
    Undone(String),
    Returned,
}

/// What one pass has seen, in the order that its own code saw it.
#[derive(Clone, Default)]
pub struct Log(pub Arc<Mutex<Vec<Seen>>>);

pub static PASSES: Mutex<BTreeMap<String, Vec<Log>>> = Mutex::new(BTreeMap::new());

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

#[step(poll = "5ms")]
async fn look() -> Result<Option<u32>, Failure> {
    Ok((fastrand::u8(..3) == 0).then(|| fastrand::u32(..)))
}

#[tx_step]
async fn enter(tx: &mut PgTransaction<'_>, #[attempt] attempt: &Attempt, entry: &str) -> sqlx::Result<()> {
    Outside::note_in(&mut **tx, attempt, entry).await
}

#[tx_step(batch = 16)]
async fn enter_batched(
    tx: &mut PgTransaction<'_>,
    #[attempt] attempts: &[Attempt],
    entries: &[String],
) -> sqlx::Result<Vec<()>> {
    for (attempt, entry) in attempts.iter().zip(entries) {
        Outside::note_in(&mut **tx, attempt, entry).await?;
    }
    Ok(vec![(); entries.len()])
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
        Node::TxStep | Node::BatchedStep | Node::Saga => {
            if matches!(node, Node::BatchedStep) {
                enter_batched(cx, path.to_owned()).await?
            } else {
                enter(cx, path).await?
            }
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
        Node::Accept(timeout, answers) => {
            let accepted = match timeout {
                Some(timeout) => cx.accept(QUESTION).timeout(*timeout).await?,
                None => Some(cx.accept(QUESTION).await?),
            };
            let Some((number, reply)) = accepted else { return Ok(String::new()) };
            log.see(Seen::Accepted(number));
            match gamble(cx).await {
                _ if !answers => drop(reply),
                Ok(answer) => {
                    log.see(Seen::Answering(number, answer));
                    reply.send(cx, answer).await?;
                    log.see(Seen::Answered(number));
                }
                Err(failure) => reply.refuse(cx, failure).await?,
            }
            number.to_string()
        }
        Node::Callback(timeout) => {
            let callback = cx.callback::<i64>("answer").await?;
            let token = callback.token().to_owned();
            let number = match timeout {
                Some(timeout) => callback.result(cx).timeout(*timeout).await?,
                None => Some(callback.result(cx).await?),
            };
            number.into_iter().for_each(|number| log.see(Seen::Completed(token.clone(), number)));
            format!("{token} {number:?}")
        }
        Node::Poll => look(cx).await?.to_string(),
        Node::Tag => {
            cx.tag(path, "set").await;
            log.see(Seen::Tagged(path.to_owned()));
            String::new()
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
pub async fn program(cx: &mut Ctx<'_>, seed: u32, depth: u32) -> Result<String, Failure> {
    let (node, log) = begin_pass(cx.workflow_id(), seed, depth);
    let ended = run(cx.branch("main"), &node, "main".to_owned(), &log).await;
    log.see(Seen::Returned);
    ended
}
