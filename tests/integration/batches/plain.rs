//! Batched plain steps.

use durable::{Attempt, Ctx, Failure, FailureKind, RoundTrip, Topic, step, workflow};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use support::{Outside, World, eventually, failure, soon, stall};

use super::{Batches, Group, launch};
use crate::assert_has;

const MOST: usize = 4;

/// It cannot be cloned.
#[derive(Serialize, Deserialize, RoundTrip)]
struct Letter(String);

impl Batches {
    #[step(batch = MOST, retries = 1, backoff = "1ms", timeout = "1s")]
    async fn post(&self, #[attempt] attempts: &[Attempt], letters: &[Letter]) -> Result<Vec<(String, f64)>, Failure> {
        self.note(attempts);
        let mut receipts = Vec::new();
        for (attempt, Letter(word)) in attempts.iter().zip(letters) {
            match word.as_str() {
                "flaky" if attempt.number() == 1 => return Err("the service is down".into()),
                "hang" => std::future::pending().await,
                "none" => {}
                _ => receipts.push((attempt.idempotency_key().to_string(), word.parse().unwrap_or(0.0))),
            }
        }
        Ok(receipts)
    }
}

#[workflow]
async fn mailing(cx: &mut Ctx<'_>, group: Group, word: String) -> Result<(String, f64), Failure> {
    group.gather().await;
    Batches::post(cx, Letter(word)).await
}

async fn mail(words: &[&str]) -> (World, Vec<durable::Handle<mailing>>, Batches, durable::Engine) {
    let (world, group) = (World::new().await, Group::of(words.len()));
    let (engine, batches) = launch(world.engine().register::<mailing>()).await;
    let start = async |(n, word): (usize, &&str)| {
        mailing::start(&engine, format!("r{n}"), group.clone(), (*word).into()).await.unwrap()
    };
    (world, join_all(words.iter().enumerate().map(start)).await, batches, engine)
}

#[tokio::test]
async fn each_call_gets_its_own_result_and_idempotency_key() {
    let (_world, runs, batches, _engine) = mail(&["0", "1", "2", "NaN", "4", "5"]).await;
    assert_has!(stall(&runs[3]).await, "cannot be stored");
    let mut keys = std::collections::HashSet::new();
    for n in [0_u8, 1, 2, 4, 5] {
        let (key, number) = soon(runs[usize::from(n)].result()).await.unwrap();
        assert!(keys.insert(key) && number == f64::from(n));
    }
    assert_eq!(batches.sizes(), [4, 2]);
}

#[tokio::test]
async fn a_failure_is_a_failed_attempt_of_each_call() {
    let (world, runs, batches, _engine) = mail(&["1", "flaky", "2"]).await;
    for run in runs {
        soon(run.result()).await.unwrap();
    }
    assert_eq!((batches.sizes()[0], world.count("durable.attempts WHERE attempt = 1").await), (3, 3));
}

#[tokio::test]
async fn a_timeout_is_one_too() {
    let (_world, runs, batches, _engine) = mail(&["hang", "hang"]).await;
    for run in runs {
        assert_eq!(failure(&run).await.kind(), FailureKind::Timeout);
    }
    assert_eq!(batches.sizes().iter().sum::<usize>(), 4);
}

#[tokio::test]
async fn a_wrong_number_of_results_fails_every_call() {
    let (_world, runs, batches, _engine) = mail(&["1", "none", "2"]).await;
    for run in runs {
        assert_has!(failure(&run).await, "one result for each call", "returned 2 for 3");
    }
    assert_eq!(batches.sizes(), [3]);
}

#[tokio::test]
async fn one_runs_termination_or_cancellation_costs_the_others_nothing() {
    #[step(batch = 8)]
    async fn report(
        #[state] batches: &Batches,
        #[state] outside: &Outside,
        #[attempt] attempts: &[Attempt],
        calls: &[()],
    ) -> Result<Vec<()>, Failure> {
        batches.note(attempts);
        outside.pass("gate").await?;
        for attempt in attempts {
            attempt.publish(Topic::new("news"), ()).await?;
            attempt.heartbeat(()).await?;
        }
        Ok(calls.to_vec())
    }
    #[workflow]
    async fn reporting(cx: &mut Ctx<'_>, group: Group) -> Result<(), Failure> {
        group.gather().await;
        report(cx, ()).await
    }
    let (world, group) = (World::new().await, Group::of(3));
    world.close("gate").await;
    let (engine, batches) = launch(world.engine().register::<reporting>()).await;
    let runs =
        join_all((0..3).map(async |n| reporting::start(&engine, format!("r{n}"), group.clone()).await.unwrap())).await;
    eventually(async || batches.sizes() == [3]).await;
    soon(runs[0].terminate()).await.unwrap();
    runs[1].cancel().await.unwrap();
    eventually(async || world.count("durable.wakes").await == 0).await;
    world.open("gate").await;
    soon(runs[2].result()).await.unwrap();
}
