//! Steps whose body takes many calls at once.

mod faults;
mod plain;
mod tx;

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex};

use durable::{Attempt, Builder, Ctx, Engine, Failure, Handle, RoundTrip, tx_step, workflow};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use sqlx::{Executor, PgConnection};
use support::{Outside, World, soon};
use tokio::sync::watch;

/// The runs of each call of a body, in order.
#[derive(Clone, Default)]
struct Batches(Arc<Mutex<Vec<Vec<String>>>>);

impl Batches {
    fn note(&self, attempts: &[Attempt]) {
        self.0.lock().unwrap().push(attempts.iter().map(|attempt| attempt.workflow_id().to_owned()).collect());
    }

    fn all(&self) -> Vec<Vec<String>> {
        self.0.lock().unwrap().clone()
    }

    /// The largest first. A batch that is slow to get a connection is overtaken by the next, so their order says little.
    fn sizes(&self) -> Vec<usize> {
        let mut sizes: Vec<usize> = self.all().iter().map(Vec::len).collect();
        sizes.sort_by(|a, b| b.cmp(a));
        sizes
    }
}

/// Runs that wait for each other in memory, so that they make their calls at the same moment. A replay does not wait again.
#[derive(Clone, Serialize, Deserialize, RoundTrip)]
struct Group {
    id: u64,
    size: usize,
}

impl Group {
    fn of(size: usize) -> Self {
        Self { id: fastrand::u64(..1 << 50), size }
    }

    async fn gather(&self) {
        static ARRIVED: LazyLock<Mutex<HashMap<u64, watch::Sender<usize>>>> = LazyLock::new(Mutex::default);
        let arrived = ARRIVED.lock().unwrap().entry(self.id).or_default().clone();
        arrived.send_modify(|arrived| *arrived += 1);
        arrived.subscribe().wait_for(|arrived| *arrived >= self.size).await.unwrap();
    }
}

/// Writes each word, and then does what the words say.
#[tx_step(batch = 8, retries = 1, backoff = "1ms")]
async fn book(
    tx: &mut PgConnection,
    #[state] batches: &Batches,
    #[state] outside: &Outside,
    #[attempt] attempts: &[Attempt],
    words: &[String],
) -> Result<Vec<String>, Failure> {
    batches.note(attempts);
    let mut results = Vec::new();
    for (attempt, word) in attempts.iter().zip(words) {
        Outside::note_in(&mut *tx, attempt, word).await?;
        match word.as_str() {
            "refused" => return Err(Failure::permanent("refused")),
            "flaky" if attempt.number() == 1 => return Err("not yet".into()),
            "division" => tx.execute("SELECT 1 / 0").await.map(drop)?,
            "swallowed" => drop(tx.execute("SELECT 1 / 0").await),
            "panic" => std::panic::resume_unwind(Box::new("mischief")),
            "commit" => drop(tx.execute("COMMIT").await),
            "gate" => outside.pass("gate").await?,
            "none" => continue,
            "two" => results.push(String::new()),
            _ => {}
        }
        results.push(format!("{} {word}", attempt.workflow_id()));
    }
    Ok(results)
}

#[workflow]
async fn booking(cx: &mut Ctx<'_>, group: Group, word: String) -> Result<String, Failure> {
    group.gather().await;
    book(cx, word).await
}

async fn launch(builder: Builder) -> (Engine, Batches) {
    let batches = Batches::default();
    (builder.state(batches.clone()).launch().await.unwrap(), batches)
}

/// Starts `r0`, `r1` and so on, with one word each.
async fn start_all(engine: &Engine, words: &str) -> Vec<Handle<booking>> {
    let (group, words) = (Group::of(words.split(' ').count()), words.split(' ').enumerate());
    join_all(
        words.map(async |(n, word)| booking::start(engine, format!("r{n}"), group.clone(), word.into()).await.unwrap()),
    )
    .await
}

/// Checks that each of these runs gives its own result, has written once, and has used no attempt up.
async fn assert_booked_once(world: &World, runs: &[Handle<booking>]) {
    for run in runs {
        let result = soon(run.result()).await.unwrap();
        let effects = world.effects(run.id()).await;
        assert_eq!(effects.iter().map(|word| format!("{} {word}", run.id())).collect::<Vec<_>>(), [result]);
        assert_eq!(world.count(&format!("durable.attempts WHERE workflow_id = '{}'", run.id())).await, 0);
    }
}
