//! Starts that also signal, and whether a start made its run.

use std::time::Duration;

use durable::{Ctx, Engine, Error, Failure, Handle, Signal, Start, workflow};
use futures_util::future::join_all;
use support::proxy::Proxy;
use support::{World, soon};

use crate::assert_has;

const ITEM: Signal<String> = Signal::new("item");

#[workflow]
async fn cart(cx: &mut Ctx<'_>, size: usize) -> Result<Vec<String>, Failure> {
    let mut items = Vec::new();
    while items.len() < size {
        items.push(cx.receive(ITEM).await?);
    }
    Ok(items)
}

fn add(engine: &Engine, id: &str, size: usize, item: &str) -> Start<cart> {
    cart::start(engine, id, size).with_signal(ITEM, item.to_owned())
}

async fn signals(world: &World) -> Vec<String> {
    world.texts("SELECT workflow_id || ' ' || (payload #>> '{}') FROM durable.signals ORDER BY 1").await
}

/// The ways to make one start.
const WAYS: [&str; 4] = ["alone", "in_tx", "start_all", "start_all in_tx"];

/// A transaction is committed even after an error, which shows that it is still usable.
async fn make(way: &str, world: &World, engine: &Engine, start: Start<cart>) -> Result<Handle<cart>, Error> {
    match way {
        "alone" => return start.await,
        "start_all" => return engine.start_all([start]).await.map(|mut runs| runs.remove(0)),
        _ => {}
    }
    let mut tx = world.pool.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await.unwrap();
    let run = match way {
        "in_tx" => start.in_tx(&mut tx).await,
        _ => engine.start_all([start]).in_tx(&mut tx).await.map(|mut runs| runs.remove(0)),
    };
    sqlx::query("SELECT 1").execute(&mut *tx).await.unwrap();
    tx.commit().await.unwrap();
    run
}

#[tokio::test]
async fn it_starts_a_run_then_wakes_it_and_is_refused_once_it_has_finished() {
    let world = World::new().await;
    let engine = world.worker::<cart>().await;
    for way in WAYS {
        let start = add(&engine, way, 3, "b").with_signal(ITEM, "a \"\\".to_owned());
        let run = make(way, &world, &engine, start).await.unwrap();
        assert!(run.is_new() && run.clone().is_new(), "{way}");
        world.until_any(&format!("durable.steps WHERE workflow_id = '{way}' AND key = '@receive:item#2'")).await;

        let other_input = make(way, &world, &engine, add(&engine, way, 4, "x")).await;
        assert!(matches!(other_input, Err(Error::Conflict { .. })), "{way}: {other_input:?}");
        assert!(!make(way, &world, &engine, add(&engine, way, 3, "c")).await.unwrap().is_new(), "{way}");
        assert_eq!(soon(run.result()).await.unwrap(), ["b", "a \"\\", "c"]);

        let late = make(way, &world, &engine, add(&engine, way, 3, "d")).await;
        assert!(matches!(&late, Err(Error::Finished { id, .. }) if id == way), "{way}: {late:?}");
        assert!(!make(way, &world, &engine, cart::start(&engine, way, 3)).await.unwrap().is_new(), "{way}");
    }
    assert_eq!(signals(&world).await.len(), 12);
}

#[tokio::test]
async fn of_racing_callers_one_makes_the_run_and_none_loses_its_signal() {
    let world = World::new().await;
    let (engine, client) = (world.worker::<cart>().await, world.client().await);
    for is_by_key in [false, true] {
        let items: Vec<String> = (10..34).map(|n| n.to_string()).collect();
        let starts = items.iter().zip(WAYS.iter().cycle()).map(|(item, way)| {
            let start = match is_by_key {
                true => add(&client, item, 24, item).dedupe_key("key"),
                false => add(&engine, "r", 24, item),
            };
            make(way, &world, &client, start)
        });
        let runs: Vec<_> = soon(join_all(starts)).await.into_iter().map(Result::unwrap).collect();
        assert_eq!(runs.iter().filter(|run| run.is_new()).count(), 1);
        let mut received = soon(runs[0].result()).await.unwrap();
        received.sort();
        assert_eq!(received, items);
    }
    assert_eq!(world.count("durable.workflows").await, 2);
}

#[tokio::test]
async fn a_deduplication_key_whose_run_has_finished_gets_a_new_run() {
    let world = World::new().await;
    let engine = world.worker::<cart>().await;
    for id in ["first", "second"] {
        let run = add(&engine, id, 1, id).dedupe_key("key").await.unwrap();
        assert_eq!((run.id(), run.is_new()), (id, true));
        assert_eq!(soon(run.result()).await.unwrap(), [id]);
    }
}

#[tokio::test]
async fn nothing_is_started_or_sent_unless_all_of_it_commits() {
    let world = World::new().await;
    let engine = world.worker::<cart>().await;
    soon(cart::start(&engine, "done", 0).await.unwrap().result()).await.unwrap();
    cart::start(&engine, "open", 9).await.unwrap();

    let mut tx = world.pool.begin().await.unwrap();
    add(&engine, "new", 9, "a").in_tx(&mut tx).await.unwrap();
    add(&engine, "open", 9, "a").in_tx(&mut tx).await.unwrap();
    tx.rollback().await.unwrap();
    let all = [add(&engine, "new", 9, "a"), add(&engine, "open", 9, "a"), add(&engine, "done", 0, "a")];
    assert!(matches!(engine.start_all(all).await, Err(Error::Finished { .. })));

    for way in WAYS {
        let debounced = add(&engine, "new", 9, "a").debounce("key", Duration::from_secs(1));
        assert_has!(make(way, &world, &engine, debounced).await.unwrap_err(), "both debounced and given a signal");
        let unstorable = add(&engine, "new", 9, "\0").with_signal(ITEM, "a".to_owned());
        assert_has!(make(way, &world, &engine, unstorable).await.unwrap_err(), "payload of signal \"item\"");
    }
    assert_eq!((world.count("durable.workflows").await, signals(&world).await), (2, vec![]));
}

#[tokio::test]
async fn each_handle_says_whether_its_start_made_the_run() {
    let world = World::new().await;
    let (worker, client) = (world.worker::<cart>().await, world.client().await);
    // These go in batches, where a worker's are claimed as they are inserted.
    for (engine, name) in [(&worker, "worker"), (&client, "client")] {
        let runs = join_all((0..40).map(|n| cart::start(engine, format!("{name} {}", n / 4), 1).into_future())).await;
        for same in runs.chunks(4) {
            assert_eq!(same.iter().filter(|run| run.as_ref().unwrap().is_new()).count(), 1, "{same:?}");
        }
    }
    let (start, hour) = (|id: &str| cart::start(&client, id, 1), Duration::from_secs(3600));
    let runs = client.start_all([
        start("a"),
        start("client 0"),
        start("a"),
        start("b").dedupe_key("key"),
        start("c").dedupe_key("key"),
        start("d").debounce("key", hour),
        start("e").debounce("key", hour),
        start("f").deadline(hour).tag("k", "v"),
    ]);
    let are_new: Vec<bool> = runs.await.unwrap().iter().map(Handle::is_new).collect();
    assert_eq!(are_new, [true, false, false, true, false, true, true, true]);
    assert!(!cart::handle(&client, "a").is_new() && !cart::resume(&worker, "a").await.unwrap().is_new());
}

#[tokio::test]
async fn a_start_whose_reply_is_lost_is_still_new_and_signals_once() {
    let world = World::new().await;
    let proxy = Proxy::to(world.url()).await;
    let client = world.engine_on(proxy.pool()).launch().await.unwrap();
    proxy.lose_reply_to("unheard");
    assert!(cart::start(&client, "unheard", 9).await.unwrap().is_new());
    for (item, is_new) in [("first item", true), ("second item", false)] {
        proxy.lose_reply_to(item);
        assert_eq!(add(&client, "r", 9, item).tag("k", "v").await.unwrap().is_new(), is_new);
    }
    proxy.lose_reply_to("COMMIT\0");
    let runs = client.start_all([add(&client, "s", 9, "a"), add(&client, "r", 9, "third item")]).await.unwrap();
    assert!(runs[0].is_new() && !runs[1].is_new());
    assert_eq!(proxy.replies_lost(), 4);
    assert_eq!(signals(&world).await, ["r first item", "r second item", "r third item", "s a"]);
    assert_eq!(world.count("durable.tags").await, 1);
}

#[tokio::test]
async fn a_resend_succeeds_and_starts_nothing_if_its_signal_has_finished_the_run() {
    // Under a stricter isolation, a start's commit is not in the request that has its signal.
    let world = World::plain().await;
    let engine = world.worker::<cart>().await;
    for (id, joins_as, commit) in [("by id", "by id", "last item"), ("by key", "another", "COMMIT\0")] {
        let proxy = Proxy::to(world.url()).await;
        let client = world.engine_on(proxy.pool()).launch().await.unwrap();
        let run = cart::start(&engine, id, 1).dedupe_key("key").await.unwrap();
        // A start that met the worker's write of the run could time out on its lock. The reply that is lost would then be an error.
        world.until_suspended(id).await;
        let start = add(&client, joins_as, 1, "last item");
        let start = if id == joins_as { start } else { start.dedupe_key("key") };
        proxy.lose_reply_to(commit);
        let resend = proxy.hold_request(if id == joins_as { commit } else { "has_signals" });
        let meanwhile = async {
            resend.sprung().await;
            assert_eq!(run.result().await.unwrap(), ["last item"]);
            resend.release();
        };
        let (joined, ()) = soon(async { tokio::join!(start.into_future(), meanwhile) }).await;
        let joined = joined.unwrap();
        assert_eq!((joined.id(), joined.is_new()), (id, false));
    }
    assert_eq!(signals(&world).await, ["by id last item", "by key last item"]);
}
