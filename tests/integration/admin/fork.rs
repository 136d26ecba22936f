use durable::admin::{Action, ObstacleKind};
use durable::{Engine, Handle, Status};
use support::{World, failure, soon, until_status};

use super::{WORD, by, errand, until_obstacles};
use crate::assert_has;

async fn fork(engine: &Engine, id: &str, key: &str) -> Handle<errand> {
    let action = Action::fork_as(key, format!("{id} from {key}"));
    errand::handle(engine, engine.admin().act(id, &action, &by()).await.unwrap().fork_id.unwrap())
}

async fn refusal(engine: &Engine, id: &str, action: Action) -> durable::Error {
    engine.admin().act(id, &action, &by()).await.unwrap_err()
}

#[tokio::test]
async fn a_fork_repeats_its_step_and_the_later_ones_alone() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    world.close("right").await;
    let run = errand::start(&engine, "r", "own-id both tx z".to_owned()).queue("q").priority(3).await.unwrap();
    world.until_any("durable.steps WHERE key = 'a/plain'").await;
    world.open("right").await;
    soon(run.result()).await.unwrap();

    // The other branch finished after `a/plain`, and did not depend on it.
    for (key, effects) in [("plain#2", "z"), ("transact", "tx,in tx,z"), ("a/plain", "left,tx,in tx,z")] {
        let fork = fork(&engine, "r", key).await;
        assert_eq!(soon(fork.result()).await.unwrap(), "r leftright tx z");
        assert_eq!(world.effects(fork.id()).await.join(","), effects);
    }
    let story = engine.admin().story("r from a/plain").await.unwrap();
    assert_eq!((&*story.run.queue, story.run.priority, story.actions[0].related_id.as_deref()), ("q", 3, Some("r")));
    assert_eq!(engine.admin().actions("r").await.unwrap().len(), 3);
}

#[tokio::test]
async fn a_compensated_run_is_mended_by_a_fork() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    world.close("broken").await;
    failure(&errand::start(&engine, "r", "check both undoable ship".to_owned()).await.unwrap()).await;
    assert_has!(until_obstacles(&engine.admin(), "r", &[ObstacleKind::Failed]).await[0], "fork it");
    world.open("broken").await;
    assert_has!(refusal(&engine, "r", Action::fork("ship")).await, "compensations have undone");
    engine.admin().dry_run("r", &Action::fork("ship").even_if_compensated(), &by()).await.unwrap();
    for key in ["a/plain", "b/plain"] {
        let fork = fork(&engine, "r", key).await;
        assert_eq!(soon(fork.result()).await.unwrap(), "check leftright shipped");
        let mut effects = world.effects(fork.id()).await;
        effects.sort();
        assert_eq!(effects, ["left", "right", "ship"]);
    }
}

#[tokio::test]
async fn a_fork_gets_the_later_signals_and_waits_anew_at_its_own() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    let run = errand::start(&engine, "r", "receive a receive briefly sleep".to_owned()).await.unwrap();
    for word in ["one", "two"] {
        run.signal(WORD, word.to_owned()).await.unwrap();
    }
    until_obstacles(&engine.admin(), "r", &[ObstacleKind::Asleep]).await;
    run.cancel().await.unwrap();
    until_status(&run, Status::Cancelled).await;

    let received = async |fork: &Handle<errand>| {
        until_obstacles(&engine.admin(), fork.id(), &[ObstacleKind::Asleep]).await;
        let sql = format!(
            "SELECT output #>> '{{}}' FROM durable.steps WHERE workflow_id = '{}' AND key ~ '@receive' AND error IS NULL ORDER BY number",
            fork.id()
        );
        world.texts(&sql).await
    };
    assert_eq!(received(&fork(&engine, "r", "plain").await).await, ["one", "two"]);
    let anew = fork(&engine, "r", "@receive:word#2").await;
    anew.signal(WORD, "other".to_owned()).await.unwrap();
    assert_eq!(received(&anew).await, ["one", "other"]);
    for (key, opening) in [("@woke:long", "@sleep:long"), ("@receive:word#3", "@deadline:word")] {
        let fork = fork(&engine, "r", key).await;
        received(&fork).await;
        let deadlines = format!(
            "SELECT output::text FROM durable.steps WHERE workflow_id IN ('r', '{}') AND key = '{opening}'",
            fork.id()
        );
        let deadlines = world.texts(&deadlines).await;
        assert_ne!(deadlines[0], deadlines[1]);
    }
}

#[tokio::test]
async fn a_fork_keeps_a_finished_child_and_continues_a_cancelled_one() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    soon(errand::start(&engine, "r", "beside:c".to_owned()).await.unwrap().result()).await.unwrap();
    for (key, children) in [("ship", 1), ("@result:errand", 2)] {
        assert_eq!(soon(fork(&engine, "r", key).await.result()).await.unwrap(), "shippedc");
        assert_eq!(world.count("effects WHERE what = 'c'").await, children);
    }

    world.close("broken").await;
    failure(&errand::start(&engine, "s", "beside:receive".to_owned()).await.unwrap()).await;
    world.until_any("durable.workflows WHERE parent_id = 's' AND status = 'cancelled'").await;
    world.open("broken").await;
    let fork = fork(&engine, "s", "ship").await;
    let child = world.texts("SELECT id FROM durable.workflows WHERE parent_id = 's from ship'").await.remove(0);
    errand::handle(&engine, child).signal(WORD, " and heard".to_owned()).await.unwrap();
    assert_eq!(soon(fork.result()).await.unwrap(), "shipped and heard");
}

#[tokio::test]
async fn a_forked_run_is_not_done_again_by_accident() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    failure(&errand::start(&engine, "r", "beside:fail:no".to_owned()).await.unwrap()).await;
    let first = fork(&engine, "r", "ship").await;
    failure(&first).await;
    for action in [Action::retry(), Action::fork("ship")] {
        assert_has!(refusal(&engine, "r", action).await, "has been forked as \"r from ship\"");
    }
    assert_has!(
        refusal(&engine, first.id(), Action::retry()).await,
        "cannot be retried",
        "fork the run from \"@result:errand\""
    );
    assert_eq!(world.count("durable.workflows WHERE status = 'failed'").await, 3);
}

#[tokio::test]
async fn a_fork_of_a_fork_has_the_messages_and_no_fork_has_an_earlier_executions() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    let run = errand::start(&engine, "r", "receive again:a,receive,beside:c,z,briefly".to_owned()).await.unwrap();
    for word in ["old", "new"] {
        run.signal(WORD, word.to_owned()).await.unwrap();
    }
    let expected = "a new shippedc z nothing";
    assert_eq!(soon(run.result()).await.unwrap(), expected);
    let first = fork(&engine, "r", "plain#2").await;
    assert_eq!(soon(first.result()).await.unwrap(), expected);
    for key in ["plain", "ship"] {
        assert_eq!(soon(fork(&engine, first.id(), key).await.result()).await.unwrap(), expected);
    }
}
