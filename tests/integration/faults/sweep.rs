//! Every statement that a worker sends, failed for good with every class of error.
//!
//! The statements are not listed here. They are recorded from a workflow that uses every operation, so a new one is swept too.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use durable::{
    Attempt, Ctx, Engine, Error, Failure, Handle, Queue, Rate, RateLimit, Request, Signal, Status, Topic, step,
    tx_step, workflow,
};
use futures_util::StreamExt;
use sqlx::PgConnection;
use support::proxy::{Failing, Proxy};
use support::{Outside, World, eventually, soon};

/// One code of each class that the engine could take for something else, and a connection that is closed.
const ERRORS: [Option<&str>; 12] = [
    None,
    Some("08006"),
    Some("22003"),
    Some("23505"),
    Some("25006"),
    Some("40001"),
    Some("42501"),
    Some("53400"),
    Some("54000"),
    Some("55P03"),
    Some("57014"),
    Some("XX000"),
];

/// The batch statement carries every kind of write, and these pick out the kinds that come after the first.
const BATCH: &str = "SELECT durable.insert_runs(";
const IN_BATCH: [&str; 7] = ["heartbeat", "polling", "@child:", "@receive:", "@woke:", "waiting", "completed"];

const WORD: Signal<String> = Signal::new("word");
const NUMBER: Signal<u8> = Signal::new("word");
const OTHER: Signal<()> = Signal::new("other");
const LAST: Signal<()> = Signal::new("last");
const QUESTION: Request<(), ()> = Request::new("question");
const QUESTION_AS_A_SIGNAL: Signal<()> = Signal::new("question (request)");
const NEWS: Topic<u8> = Topic::new("news");

/// How often each body has run, by run and step.
#[derive(Clone, Default)]
struct Bodies(Arc<Mutex<HashMap<(String, String), usize>>>);

impl Bodies {
    fn note(&self, attempt: &Attempt) {
        *self.0.lock().unwrap().entry((attempt.workflow_id().into(), attempt.key().into())).or_default() += 1;
    }

    fn of(&self, id: &str, key: &str) -> usize {
        self.0.lock().unwrap().get(&(id.into(), key.into())).copied().unwrap_or(0)
    }
}

#[step(retries = 1, backoff = "1ms", rate_limit = "calls")]
async fn call(#[state] bodies: &Bodies, #[attempt] attempt: &Attempt) -> Result<(), Failure> {
    bodies.note(attempt);
    attempt.publish(NEWS, 1).await?;
    if attempt.number() == 1 { Err("not yet".into()) } else { Ok(()) }
}

#[tx_step(retries = 1, backoff = "1ms")]
async fn book(tx: &mut PgConnection, #[state] bodies: &Bodies, #[attempt] attempt: &Attempt) -> Result<(), Failure> {
    bodies.note(attempt);
    Outside::note_in(tx, attempt, "booked").await?;
    if attempt.number() == 1 { Err("not yet".into()) } else { Ok(()) }
}

#[tx_step(batch = 4)]
async fn book_all(tx: &mut PgConnection, #[attempt] attempts: &[Attempt], calls: &[u8]) -> Result<Vec<()>, Failure> {
    for (attempt, call) in attempts.iter().zip(calls) {
        Outside::note_in(&mut *tx, attempt, &call.to_string()).await?;
    }
    Ok(vec![(); calls.len()])
}

#[step(poll = "1ms")]
async fn look(#[state] bodies: &Bodies, #[attempt] attempt: &Attempt) -> Result<Option<()>, Failure> {
    bodies.note(attempt);
    Ok((bodies.of(attempt.workflow_id(), "look") > 1).then_some(()))
}

#[step(at_most_once, retries = 1, backoff = "1ms")]
async fn once(#[state] bodies: &Bodies, #[attempt] attempt: &Attempt) -> Result<(), Failure> {
    bodies.note(attempt);
    attempt.heartbeat(()).await?;
    if attempt.number() == 1 { Err("not yet".into()) } else { Ok(()) }
}

#[workflow]
async fn leaf(_cx: &mut Ctx<'_>) -> Result<(), Failure> {
    Ok(())
}

#[workflow]
async fn tour(cx: &mut Ctx<'_>, has_continued: bool) -> Result<(), Failure> {
    if has_continued {
        // Only the test's cancellation ends this wait.
        return cx.receive(OTHER).await.or(Ok(()));
    }
    call(cx).await?;
    cx.try_fan_out("all", 4, 0..4, |n| *n, |mut cx, n| async move { book_all(&mut cx, n).await }).await?;
    book(cx).await?;
    look(cx).await?;
    if let Err(failure) = once(cx).await {
        assert_eq!(failure.kind(), durable::FailureKind::Interrupted);
    }
    cx.publish(NEWS, 2).await;
    cx.tag("stage", "toured").await;
    cx.sleep("nap", Duration::from_millis(1)).await?;
    leaf::child(cx).await?;

    let me = cx.workflow_id().to_owned();
    cx.signal(&*me, NUMBER, 7).await?;
    cx.signal(&*me, WORD, (1..300_u64).map(|n| format!("{:x}", n.wrapping_pow(31).wrapping_add(n))).collect()).await?;
    cx.receive(WORD).await?;
    // Once the last of these has been received, both waits below find a signal, and the loser gives its own back.
    cx.signal(&*me, WORD, String::new()).await?;
    cx.signal(&*me, OTHER, ()).await?;
    cx.signal(&*me, LAST, ()).await?;
    cx.receive(LAST).await?;
    let (mut a, mut b) = (cx.branch("a"), cx.branch("b"));
    tokio::select! {
        biased;
        word = a.receive(WORD).into_future() => drop(word?),
        other = b.receive(OTHER).into_future() => other?,
    }
    cx.try_receive(OTHER).await?;
    cx.callback::<()>("unused").await?.result(cx).timeout(Duration::ZERO).await?;
    cx.signal(&*me, QUESTION_AS_A_SIGNAL, ()).await?;
    cx.accept(QUESTION).await?.1.send(cx, ()).await?;
    tour::continue_as_new(cx, true).await
}

struct Rig {
    world: World,
    link: Proxy,
    bodies: Bodies,
    client: Engine,
    worker: Engine,
}

impl Rig {
    async fn new() -> Self {
        let (world, bodies) = (World::plain().await, Bodies::default());
        let (link, client) = (Proxy::to(world.url()).await, world.engine().poll_interval(Duration::from_millis(5)));
        let worker = (world.engine_on(link.pool()).register::<tour>().register::<leaf>().state(bodies.clone()))
            .declare(RateLimit::new("calls").rate(Rate::per_second(1_000)))
            .declare(Queue::new("default").concurrency(10))
            .stall_after(Duration::from_millis(100))
            .poll_interval(Duration::from_millis(20));
        Self { worker: worker.launch().await.unwrap(), client: client.launch().await.unwrap(), world, link, bodies }
    }

    /// Waits until the run has ended or stalled, and returns its status, or until the worker says that it is unavailable.
    /// Once the run has continued as new, it is cancelled.
    async fn settle(&self, run: &Handle<tour>, while_healthy: bool) -> Option<Status> {
        let state = "SELECT status, run_id <> origin FROM durable.runs WHERE id = $1";
        let mut is_cancelled = false;
        loop {
            let (status, has_continued): (String, bool) =
                sqlx::query_as(state).bind(run.id()).fetch_one(&self.world.pool).await.unwrap();
            if ["completed", "failed", "cancelled", "stalled"].contains(&&*status) {
                return Some(run.status().await.unwrap());
            } else if while_healthy && !self.worker.health().await.is_good() {
                return None;
            } else if has_continued && !std::mem::replace(&mut is_cancelled, true) {
                run.cancel().await.unwrap();
            }
            // A run that waits for a child which has stalled is at rest too.
            let stalled_children = "SELECT FROM durable.runs WHERE parent_id = $1 AND status = 'stalled'";
            if sqlx::query(stalled_children).bind(run.id()).fetch_optional(&self.world.pool).await.unwrap().is_some() {
                return Some(Status::Stalled);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Returns the status that the run came to, unless the worker became unavailable first, and whether the fault was met.
    async fn run_under(&self, id: &str, failing: &Failing) -> (Option<Status>, bool) {
        self.link.fail(Some(failing.clone()));
        let run = tour::start(&self.client, id, false).await.unwrap();
        let settled = tokio::time::timeout(Duration::from_secs(60), self.settle(&run, true)).await;
        let status =
            settled.unwrap_or_else(|_| panic!("{id} neither ends, stalls nor shows an outage under {failing:?}"));
        let was_met = self.link.fail(None) > 0;

        let is_contention = matches!(failing.sqlstate, Some("40001" | "55P03"));
        let (calls, bookings) = (self.bodies.of(id, "call"), self.bodies.of(id, "book"));
        assert!(
            calls.max(self.bodies.of(id, "once")) <= 2 && bookings <= if is_contention { 1_000 } else { 40 },
            "{calls} and {bookings} under {failing:?}"
        );

        // Without the fault, the run goes on. It stalls again only if it needs a value in place of one that was refused.
        eventually(async || self.worker.health().await.is_good()).await;
        let mut end = status.clone();
        for _ in 0..3 {
            for child in
                self.world.texts("SELECT id FROM durable.runs WHERE name = 'leaf' AND status = 'stalled'").await
            {
                leaf::resume(&self.client, child).await.unwrap();
            }
            tour::resume(&self.client, id).await.unwrap();
            end = soon(self.settle(&run, false)).await;
            if end != Some(Status::Stalled) {
                break;
            }
        }
        let (result, mut effects) = (soon(run.result()).await, self.world.effects(id).await);
        effects.sort();
        match result {
            Ok(()) => assert_eq!(effects, ["0", "1", "2", "3", "booked"], "{failing:?}"),
            Err(Error::Failed(failure)) if format!("{failure:#}").contains("injected") => {
                assert!(!effects.iter().any(|effect| effect == "booked"), "{failing:?}");
                assert!(effects.is_sorted_by(|a, b| a < b), "one of {effects:?} is doubled under {failing:?}");
            }
            other => panic!("{other:?} and {end:?} after {failing:?}"),
        }
        (status, was_met)
    }
}

/// How each statement begins that a worker sends during a tour.
async fn statements_of_a_tour() -> BTreeSet<String> {
    let rig = Rig::new().await;
    rig.link.record();
    let run = tour::start(&rig.client, "r", false).await.unwrap();
    assert_eq!(soon(rig.settle(&run, false)).await, Some(Status::Completed));
    // The text of a tx step's BEGIN goes on with values that differ each time.
    let beginning = |sql: &String| sql.trim_start().split(';').next().unwrap().to_owned();
    rig.link.statements().iter().map(beginning).filter(|sql| !sql.is_empty()).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn whatever_statement_keeps_failing_the_run_ends_or_stalls_or_the_worker_is_unavailable() {
    sweep(4).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes minutes, so `.ci/run` runs it apart"]
async fn so_it_is_with_every_class_of_error_for_every_statement() {
    sweep(1).await;
}

/// Fails each statement with one in this many of the classes.
async fn sweep(one_in: usize) {
    let statements = statements_of_a_tour().await;
    for part in [
        "claim_runs",
        "read_history_page",
        "read_inbox",
        "write_checkpoint(",
        BATCH,
        "take_token",
        "publish",
        "BEGIN ISOLATION",
        "INSERT INTO durable.checkpoints",
        "store_outputs",
        "COMMIT",
        "CLOSE",
        "read_checkpoint",
        "durable.send",
        "reject",
        "payload::text",
        "give_back",
        "tag_from",
        "note_beginning",
        "DELETE FROM durable.unrecorded",
        "add_callback",
        "time_callback",
        "note_dropped",
        "answer_request",
        "show_status",
        "continue_run",
        "end_children",
        "drain_and_look",
        "read_held_runs",
    ] {
        assert!(statements.iter().any(|sql| sql.contains(part)), "the tour has no {part}: {statements:#?}");
    }
    let kinds = statements.iter().map(|sql| (sql.clone(), "")).chain(IN_BATCH.map(|part| (BATCH.to_owned(), part)));
    let kinds: Arc<Vec<_>> = Arc::new(kinds.collect());

    let sweep = |(class, sqlstate): (usize, Option<&'static str>)| {
        let kinds = kinds.clone();
        async move {
            let (rig, mut stalled, mut unavailable) = (Rig::new().await, 0, 0);
            for (n, (statement, holding)) in kinds.iter().cloned().enumerate().skip(class % one_in).step_by(one_in) {
                let (status, was_met) =
                    rig.run_under(&format!("r{n}"), &Failing { statement, holding, sqlstate }).await;
                stalled += usize::from(was_met && status == Some(Status::Stalled));
                unavailable += usize::from(was_met && status.is_none());
            }
            // Most of the statements are for the run alone, and must stall it rather than pass for an outage.
            assert!(
                one_in > 1 || stalled >= 15 && unavailable >= 2,
                "{stalled} stalled and {unavailable} unavailable under {sqlstate:?}"
            );
            stalled
        }
    };
    let classes = futures_util::stream::iter(ERRORS).enumerate().map(sweep).buffer_unordered(4);
    let stalled: usize = classes.collect::<Vec<_>>().await.iter().sum();
    assert!(stalled >= 15 * ERRORS.len() / one_in, "{stalled} stalled");
}
