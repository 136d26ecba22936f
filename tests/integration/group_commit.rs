//! The checkpoints and the claims of many runs share statements, and what is wrong with one run costs the others nothing.

use durable::{Ctx, Engine, Failure, Handle, step, workflow};
use sqlx::Executor;
use support::proxy::{Failing, Proxy};
use support::{World, eventually, soon};
use tokio::sync::watch;

/// How far the steps may go. It is in memory, so that those which wait for it return at the same moment.
#[derive(Clone, Default)]
struct Stage(watch::Sender<u8>);

#[step]
async fn reach(#[state] stage: &Stage, wanted: u8) -> Result<u8, Failure> {
    stage.0.subscribe().wait_for(|stage| *stage >= wanted).await?;
    Ok(wanted)
}

#[workflow]
async fn staged(cx: &mut Ctx<'_>, first: u8, second: u8) -> Result<u8, Failure> {
    Ok(reach(cx, first).await? + reach(cx, second).await?)
}

/// A worker whose runs `r0`, `r1` and so on are all in their first step.
struct Worker {
    _engine: Engine,
    link: Proxy,
    stage: Stage,
    runs: Vec<Handle<staged>>,
}

impl Worker {
    async fn with_runs(world: &World, count: usize) -> Self {
        let (link, stage, mut runs) = (Proxy::to(world.url()).await, Stage::default(), Vec::new());
        let builder = world.engine_on(link.pool()).concurrency(8).state(stage.clone());
        let engine = builder.register::<staged>().launch().await.unwrap();
        for n in 0..count {
            runs.push(staged::start(&engine, format!("r{n}"), 1, 2).await.unwrap());
        }
        eventually(async || stage.0.receiver_count() == count).await;
        link.record();
        Self { _engine: engine, link, stage, runs }
    }

    /// Lets the first steps return, and waits until these runs have checkpoints from one transaction.
    async fn end_first_steps(&self, world: &World, together: &[&str]) {
        self.stage.0.send_replace(1);
        let of_those = format!("durable.checkpoints WHERE workflow_id IN ('{}')", together.join("', '"));
        eventually(async || world.count(&of_those).await == together.len() as i64).await;
        assert_eq!(world.texts(&format!("SELECT DISTINCT xmin::text FROM {of_those}")).await.len(), 1);
    }

    async fn results(&self) -> Vec<u8> {
        self.stage.0.send_replace(2);
        futures_util::future::join_all(self.runs.iter().map(async |run| soon(run.result()).await.unwrap())).await
    }
}

#[tokio::test]
async fn results_that_are_ready_together_take_one_cheap_statement() {
    let world = World::plain().await;
    let worker = Worker::with_runs(&world, 3).await;
    worker.end_first_steps(&world, &["r0", "r1", "r2"]).await;
    assert_eq!(["write_outputs", "write_checkpoint"].map(|it| worker.link.executions_of(it)), [1, 0]);
    assert_eq!(worker.results().await, [3, 3, 3]);
}

#[tokio::test]
async fn a_value_that_was_supplied_meanwhile_is_kept_and_the_others_still_share_a_commit() {
    let world = World::plain().await;
    let worker = Worker::with_runs(&world, 3).await;
    worker.runs[1].supply("reach", 40_u8).await.unwrap();
    worker.end_first_steps(&world, &["r0", "r2"]).await;
    assert_eq!(worker.results().await, [3, 42, 3]);
}

#[tokio::test]
async fn a_run_that_is_locked_or_lost_gets_no_checkpoint_and_the_others_still_share_a_commit() {
    let world = World::plain().await;
    let worker = Worker::with_runs(&world, 4).await;
    let mut holder = world.pool.begin().await.unwrap();
    holder.execute("SELECT FROM durable.runs WHERE id = 'r1' FOR UPDATE").await.unwrap();
    world.sql("UPDATE durable.runs SET token = durable.new_token(), worker = worker + 1 WHERE id = 'r2'").await;
    worker.end_first_steps(&world, &["r0", "r3"]).await;
    assert_eq!(world.count("durable.checkpoints").await, 2);
    holder.commit().await.unwrap();
    world.until_any("durable.checkpoints WHERE workflow_id = 'r1'").await;
}

#[tokio::test]
async fn the_results_are_written_even_if_the_cheap_statement_always_fails() {
    for sqlstate in [None, Some("23505"), Some("55P03"), Some("XX000")] {
        let world = World::plain().await;
        let worker = Worker::with_runs(&world, 3).await;
        worker.link.fail(Some(Failing { statement: "SELECT is_written".into(), holding: "", sqlstate }));
        assert_eq!(worker.results().await, [3, 3, 3]);
        assert!(worker.link.fail(None) > 0, "{sqlstate:?}");
    }
}

#[tokio::test]
async fn after_a_large_claim_a_backlog_is_worked_off_through_the_only_slot_that_is_free() {
    let world = World::plain().await;
    let client = world.client().await;
    let backlog = (0..12).map(|n| staged::start(&client, format!("r{n}"), u8::from(n < 7), 0));
    let runs = client.start_all(backlog).await.unwrap();
    let _worker = world.engine().concurrency(8).state(Stage::default()).register::<staged>().launch().await.unwrap();
    for run in &runs[7..] {
        assert_eq!(soon(run.result()).await.unwrap(), 0);
    }
}
