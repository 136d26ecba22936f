//! Under load, a run's last checkpoint shares a commit with its result.

use durable::{Attempt, Builder, Ctx, Engine, Failure, Handle, step, workflow};
use sqlx::Executor;
use support::proxy::Proxy;
use support::script::plain;
use support::{Outside, World, soon, stall};

use crate::assert_has;

#[step]
async fn count_checkpoints(#[state] outside: &Outside, #[attempt] attempt: &Attempt) -> sqlx::Result<String> {
    let count = sqlx::query_scalar("SELECT count(*)::text FROM durable.steps WHERE workflow_id = $1");
    count.bind(attempt.workflow_id()).fetch_one(&outside.0).await
}

#[workflow]
async fn one_step(cx: &mut Ctx<'_>, then: String) -> Result<String, Failure> {
    let got = plain(cx, "a").await?;
    match then.as_str() {
        "go on" => count_checkpoints(cx).await,
        "panic" => std::panic::resume_unwind(Box::new("mischief")),
        _ => Ok(got),
    }
}

/// A worker that has seen the workflow end after its first step.
struct Worker {
    engine: Engine,
    link: Proxy,
}

impl Worker {
    async fn launch(world: &World, configure: fn(Builder) -> Builder) -> Self {
        let link = Proxy::to(world.url()).await;
        let engine = configure(world.engine_on(link.pool())).register::<one_step>().launch().await.unwrap();
        let worker = Self { engine, link };
        soon(worker.start("usual", "").await.result()).await.unwrap();
        worker
    }

    async fn start(&self, id: &str, then: &str) -> Handle<one_step> {
        one_step::start(&self.engine, id, then.into()).await.unwrap()
    }

    /// Keeps one of its batches under way.
    async fn under_load(self) -> Self {
        let trap = self.link.hold_request("held up");
        tokio::spawn(one_step::start(&self.engine, "held up", String::new()).limit_key("k").into_future());
        soon(trap.sprung()).await;
        self
    }
}

async fn loaded(world: &World) -> Worker {
    Worker::launch(world, |builder| builder).await.under_load().await
}

async fn shares_commit(world: &World, id: &str) -> bool {
    let both = "durable.checkpoints c JOIN durable.results r USING (workflow_id)";
    world.count(&format!("{both} WHERE workflow_id = '{id}' AND c.xmin = r.xmin")).await == 1
}

async fn before_insert_on(world: &World, table: &str, statement: &str) {
    let sql = format!(
        "CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {statement}; RETURN NEW; END $$;
         CREATE TRIGGER meddle BEFORE INSERT ON durable.{table} FOR EACH ROW EXECUTE FUNCTION meddle()"
    );
    world.sql(&sql).await;
}

#[tokio::test]
async fn they_share_a_commit_only_under_load() {
    let world = World::plain().await;
    let worker = Worker::launch(&world, |builder| builder).await;
    soon(worker.start("idle", "").await.result()).await.unwrap();
    let worker = worker.under_load().await;
    assert_eq!(soon(worker.start("loaded", "").await.result()).await.unwrap(), "a");
    assert_eq!((shares_commit(&world, "idle").await, shares_commit(&world, "loaded").await), (false, true));
}

#[tokio::test]
async fn a_step_that_follows_after_all_waits_for_the_checkpoint() {
    let world = World::plain().await;
    let worker = loaded(&world).await;
    before_insert_on(&world, "checkpoints", "PERFORM pg_sleep(0.2)").await;
    assert_eq!(soon(worker.start("r", "go on").await.result()).await.unwrap(), "1");
}

#[tokio::test]
async fn a_value_that_is_supplied_during_the_last_step_is_the_one_that_the_run_ends_with() {
    let world = World::new().await;
    let worker = loaded(&world).await;
    world.close("a").await;
    let run = worker.start("r", "").await;
    world.until_effect("r", "a").await;
    run.supply("plain", "supplied".to_owned()).await.unwrap();
    world.open("a").await;
    assert_eq!(soon(run.result()).await.unwrap(), "supplied");
    assert_eq!(world.effects("r").await, ["a"]);
}

#[tokio::test]
async fn a_lost_reply_repeats_nothing() {
    let world = World::new().await;
    let worker = loaded(&world).await;
    worker.link.lose_reply_to("completed");
    assert_eq!(soon(worker.start("r", "").await.result()).await.unwrap(), "a");
    assert_eq!((worker.link.replies_lost(), world.effects("r").await), (1, vec!["a".to_owned()]));
}

#[tokio::test]
async fn the_checkpoint_is_written_even_if_the_run_cannot_finish() {
    let world = World::plain().await;
    let worker = loaded(&world).await;
    assert_has!(stall(&worker.start("panics", "panic").await).await, "mischief");

    world.close("a").await;
    let (locked, mut holder) = (worker.start("locked", "").await, world.pool.begin().await.unwrap());
    world.until_effect("locked", "a").await;
    holder.execute("SELECT FROM durable.runs WHERE id = 'locked' FOR KEY SHARE").await.unwrap();
    world.open("a").await;
    world.until_any("durable.steps WHERE workflow_id = 'locked'").await;
    holder.commit().await.unwrap();
    assert_eq!(soon(locked.result()).await.unwrap(), "a");

    before_insert_on(&world, "results", "RAISE 'not this one' USING ERRCODE = 'data_exception'").await;
    assert_has!(stall(&worker.start("refused", "").await).await, "refused the workflow's result", "not this one");
    for id in ["panics", "locked", "refused"] {
        assert_eq!((world.keys(id).await.len(), world.effects(id).await.len()), (1, 1), "{id}");
    }
}

#[tokio::test]
async fn only_as_many_runs_as_there_are_slots_commit_their_results_without_one() {
    let world = World::new().await;
    let (worker, client) =
        (Worker::launch(&world, |it| it.concurrency(1)).await.under_load().await, world.client().await);
    let trap = worker.link.hold_request("completed");
    let runs =
        client.start_all(["r1", "r2", "r3"].map(|id| one_step::start(&client, id, String::new()))).await.unwrap();
    world.until_effect("r2", "a").await;
    // A claim for a third would come at once.
    tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    assert_eq!(
        world.texts("SELECT id FROM durable.workflows WHERE status = 'running' ORDER BY id").await,
        ["r1", "r2"]
    );
    trap.release();
    for run in runs {
        soon(run.result()).await.unwrap();
    }
}
