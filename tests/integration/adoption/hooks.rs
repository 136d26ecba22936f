//! Code around every step, first in every transaction, and after an incident.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use durable::{
    Attempt, Ctx, Failure, FailureKind, Hooks, Incident, IncidentCause, RoundTrip, StepBody, step, tx_step, workflow,
};
use sqlx::PgConnection;
use support::script::{plain, script, transact};
use support::{Outside, World, eventually, failure, stall};

use super::{GO, finished, forgetful, output};
use crate::assert_has;

#[derive(Clone, Default)]
struct Heard(Arc<Mutex<Vec<String>>>);

impl Heard {
    fn note(&self, what: impl ToString) {
        self.0.lock().unwrap().push(what.to_string());
    }

    fn all(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }
}

tokio::task_local! {
    static INNERMOST: &'static str;
}

struct Named(&'static str, Heard);

impl Hooks for Named {
    async fn around_step(&self, attempt: &Attempt, body: StepBody<'_>) -> Result<(), Failure> {
        self.1.note(format!("{} before {} {}", self.0, attempt.key(), attempt.number()));
        let result = INNERMOST.scope(self.0, body).await;
        self.1.note(format!("{} after {:?}", self.0, result.as_ref().map_err(Failure::kind)));
        result
    }

    async fn begin_tx(&self, attempt: &Attempt, tx: &mut PgConnection) -> Result<(), Failure> {
        Ok(Outside::note_in(tx, attempt, self.0).await?)
    }
}

#[tokio::test]
async fn hooks_wrap_each_attempt_in_their_order_and_never_a_replay() {
    #[step(retries = 1, backoff = "1ms")]
    async fn generic<T: RoundTrip + Clone>(#[attempt] attempt: &Attempt, value: T) -> Result<(T, String), Failure> {
        if attempt.number() == 1 {
            std::panic::resume_unwind(Box::new("first"));
        }
        tokio::task::yield_now().await;
        Ok((value, INNERMOST.get().to_owned()))
    }
    #[workflow]
    async fn wrapped(cx: &mut Ctx<'_>) -> Result<(u8, String), Failure> {
        let value = generic(cx, 7).await?;
        cx.sleep("to be replayed", Duration::from_millis(50)).await?;
        transact(cx, "tx").await.map(|_| value)
    }
    let (world, heard) = (World::new().await, Heard::default());
    let builder = forgetful(world.engine()).hooks(Named("a", heard.clone())).hooks(Named("b", heard.clone()));
    let engine = builder.register::<wrapped>().launch().await.unwrap();
    assert_eq!(output(wrapped::start(&engine, "r")).await, (7, "b".to_owned()));
    let rounds = [("generic 1", "Err(Panic)"), ("generic 2", "Ok(())"), ("transact 1", "Ok(())")];
    let expected = rounds.map(|(step, end)| format!("a before {step}, b before {step}, b after {end}, a after {end}"));
    assert_eq!(heard.all().join(", "), expected.join(", "));
    assert_eq!(world.effects("r").await, ["a", "b", "tx", "in tx"]);
}

/// Misbehaves as its run's id says.
struct Meddler;

impl Hooks for Meddler {
    async fn around_step(&self, attempt: &Attempt, body: StepBody<'_>) -> Result<(), Failure> {
        match attempt.workflow_id() {
            "refuses" => Err("not allowed".into()),
            "skips" => Ok(()),
            "panics" => std::panic::resume_unwind(Box::new("broken")),
            "fails afterwards" => body.await.and(Err("too late".into())),
            "lingers" => {
                body.await?;
                std::future::pending().await
            }
            "hides" => body.await.or(Ok(())),
            "rewords" => body.await.map_err(|failure| failure.context("reworded")),
            "cuts off" => tokio::time::timeout(Duration::from_millis(20), body).await.map_err(Failure::from)?,
            _ => body.await,
        }
    }

    async fn begin_tx(&self, attempt: &Attempt, tx: &mut PgConnection) -> Result<(), Failure> {
        Outside::note_in(&mut *tx, attempt, "hook").await?;
        match attempt.workflow_id() {
            "tx refuses" => Err("no tenant".into()),
            "tx hangs" => std::future::pending().await,
            _ => Ok(()),
        }
    }
}

#[tokio::test]
async fn a_hook_can_fail_a_step_but_neither_lose_its_value_nor_hide_its_failure() {
    #[tx_step(timeout = "200ms")]
    async fn timed(_tx: &mut PgConnection) -> Result<String, Failure> {
        Ok("the body ran".to_owned())
    }
    #[workflow]
    async fn meddled(cx: &mut Ctx<'_>) -> Result<String, Failure> {
        match cx.workflow_id() {
            "hides" | "rewords" => {
                #[step]
                let fails: String = Err("declined")?;
                Ok(fails)
            }
            "cuts off" => plain(cx, "closed").await,
            id if id.starts_with("tx") || id == "lingers" => timed(cx).await,
            _ => plain(cx, "effect").await,
        }
    }
    let world = World::new().await;
    world.close("closed").await;
    let engine = world.engine().hooks(Meddler).register::<meddled>().launch().await.unwrap();
    let lingers = meddled::start(&engine, "lingers").await.unwrap();
    assert_eq!(output(meddled::start(&engine, "fails afterwards")).await, "effect");
    for (id, kind, text) in [
        ("refuses", FailureKind::Error, "not allowed"),
        ("skips", FailureKind::Error, "without running the step"),
        ("panics", FailureKind::Panic, "a hook panicked: broken"),
        ("hides", FailureKind::Error, "declined"),
        ("rewords", FailureKind::Error, "reworded: declined"),
        ("cuts off", FailureKind::Interrupted, "deadline has elapsed"),
        ("tx refuses", FailureKind::Error, "no tenant"),
        ("tx hangs", FailureKind::Timeout, "timed out"),
    ] {
        let failed = failure(&meddled::start(&engine, id).await.unwrap()).await;
        assert_eq!(failed.kind(), kind, "{id}");
        assert_has!(format!("{failed:#}"), text);
        assert!(id == "cuts off" || world.effects(id).await.is_empty(), "{id}");
    }
    assert_eq!(finished(&lingers).await, "the body ran");
}

impl Hooks for Heard {
    async fn on_incident(&self, incident: &Incident) {
        self.note(incident);
        if matches!(&incident.cause, IncidentCause::Failed(_)) {
            std::panic::resume_unwind(Box::new("this harms nothing"));
        }
    }
}

#[tokio::test]
async fn hooks_hear_once_of_each_run_that_fails_or_stalls() {
    #[workflow]
    async fn ends(cx: &mut Ctx<'_>) -> Result<f64, Failure> {
        match cx.workflow_id() {
            "failed" => Err(Failure::permanent("declined").context("paying")),
            "unstorable" => Ok(f64::NAN),
            "mismatched" => std::panic::resume_unwind(Box::new("a bug")),
            "cancelled" => cx.receive(GO).await.map(|()| 0.0),
            _ => Ok(0.0),
        }
    }
    let (world, heard) = (World::new().await, Heard::default());
    let launch = || world.engine().hooks(heard.clone()).register::<ends>().launch();
    let (engine, other) = (launch().await.unwrap(), launch().await.unwrap());
    let start = async |id| ends::start(&engine, id).await.unwrap();
    finished(&start("completed").await).await;
    let cancelled = start("cancelled").await;
    cancelled.cancel().await.unwrap();
    support::cancellation(&cancelled).await;
    failure(&start("failed").await).await;
    stall(&start("unstorable").await).await;
    stall(&start("mismatched").await).await;
    eventually(async || heard.all().len() >= 3).await;
    tokio::join!(engine.shutdown(), other.shutdown());

    let mut all = heard.all();
    all.sort();
    assert_eq!((all.len(), &*all[0]), (3, "the run \"failed\" of `ends` has failed: paying: declined"));
    assert_has!(all[1], "\"mismatched\" of `ends` has stalled", "a bug");
    assert_has!(all[2], "\"unstorable\" of `ends` has stalled", "NaN");
}

#[tokio::test]
async fn hooks_hear_of_a_run_whose_workers_keep_dying_but_not_of_a_stall_that_is_over() {
    let (world, heard) = (World::new().await, Heard::default());
    let bare = durable::Engine::builder(world.new_pool(2)).register::<script>().launch().await.unwrap();
    stall(&script::start(&bare, "over", "a".to_owned()).await.unwrap()).await;
    bare.shutdown().await;
    script::resume(&bare, "over").await.unwrap();
    script::start(&bare, "poison", "a".to_owned()).await.unwrap();
    // As a worker leaves it that has died with it for the last of many times.
    world
        .sql(
            "UPDATE durable.runs SET status = 'running', stage = 'begun', worker = 1, token = -1, due_at = NULL, started_at = created_at,
                 crashes = 100, progress = 0, on_trial = true WHERE id = 'poison'",
        )
        .await;
    let builder = world.engine().hooks(heard.clone()).lease(Duration::from_secs(2));
    let _engine = builder.register::<script>().launch().await.unwrap();
    eventually(async || !heard.all().is_empty() && world.count("durable.stall_notices").await == 0).await;
    assert_eq!(heard.all().len(), 1);
    assert_has!(heard.all()[0], "\"poison\"", "its worker died");
}
