//! Batched tx steps on a sound database.

use std::time::Duration;

use durable::testing::Kit;
use durable::{Attempt, Ctx, Failure, FailureKind, Signal, tx_step, workflow};
use futures_util::future::join_all;
use sqlx::{Connection, Executor, PgConnection};
use support::{Outside, World, cancellation, eventually, failure, soon, stall};

use super::{Batches, Group, assert_booked_once, book, booking, launch, start_all};
use crate::assert_has;

#[tokio::test]
async fn calls_of_many_runs_share_a_transaction_up_to_the_size_and_a_lone_one_goes_by_itself() {
    let world = World::plain().await;
    let (engine, batches) = launch(world.engine().register::<booking>()).await;
    assert_booked_once(&world, &start_all(&engine, &["a"; 20].join(" ")).await).await;
    assert_eq!(batches.sizes(), [8, 8, 4]);
    let transactions = "(SELECT xmin::text FROM effects UNION SELECT xmin::text FROM durable.checkpoints) AS ids";
    assert_eq!(world.count(transactions).await, 3);

    assert_booked_once(&world, &[booking::start(&engine, "lone", Group::of(1), "a".into()).await.unwrap()]).await;
    assert_eq!(batches.sizes(), [8, 8, 4, 1]);
}

#[tokio::test]
async fn a_failure_is_narrowed_to_its_call_and_costs_the_others_nothing() {
    let causes = [
        ("refused", "refused"),
        ("division", "division by zero"),
        ("panic", "mischief"),
        ("none", "returned 0 for 1"),
        ("two", "returned 2 for 1"),
    ];
    for (word, cause) in causes {
        let world = World::new().await;
        let (engine, batches) = launch(world.engine().register::<booking>()).await;
        let mut runs = start_all(&engine, &format!("a b c d e {word} f g")).await;
        assert_has!(format!("{:#}", failure(&runs.remove(5)).await), cause);
        assert_booked_once(&world, &runs).await;
        assert!(world.effects("r5").await.is_empty());
        assert_eq!(batches.sizes()[..2], [8, 4], "{word}");
    }
}

#[tokio::test]
async fn each_call_has_its_own_retries() {
    let world = World::new().await;
    let (engine, _) = launch(world.engine().register::<booking>()).await;
    let runs = start_all(&engine, "flaky a b flaky swallowed").await;
    assert_booked_once(&world, &runs[1..3]).await;
    for run in [&runs[0], &runs[3]] {
        soon(run.result()).await.unwrap();
        assert_eq!(world.effects(run.id()).await, ["flaky"]);
    }
    failure(&runs[4]).await;
    assert_eq!(
        world.texts("SELECT workflow_id FROM durable.attempts WHERE attempt = 1 ORDER BY 1").await[..2],
        ["r0", "r3"]
    );
}

#[tokio::test]
async fn a_body_that_commits_by_itself_commits_nothing() {
    let world = World::new().await;
    let (engine, _) = launch(world.engine().register::<booking>()).await;
    for run in start_all(&engine, "commit commit").await {
        assert_has!(stall(&run).await, "ended the transaction");
    }
    assert_eq!(world.count("durable.checkpoints").await, 0);
}

#[tokio::test]
async fn batches_that_lock_rows_in_opposite_orders_settle_without_an_attempt() {
    /// The first batch of each worker takes its second row only once the other has its first.
    #[tx_step(batch = 2)]
    async fn add(
        tx: &mut PgConnection,
        #[state] both: &Group,
        #[state] rows: &[i32; 2],
        calls: &[()],
    ) -> sqlx::Result<Vec<()>> {
        for row in rows {
            let update = sqlx::query("UPDATE counters SET n = n + $2 WHERE id = $1");
            update.bind(row).bind(i32::try_from(calls.len()).unwrap()).execute(&mut *tx).await?;
            both.gather().await;
        }
        Ok(calls.to_vec())
    }
    #[workflow]
    async fn adding(cx: &mut Ctx<'_>, group: Group) -> Result<(), Failure> {
        group.gather().await;
        add(cx, ()).await
    }
    let (world, both) = (World::plain().await, Group::of(2));
    world.sql("CREATE TABLE counters AS SELECT id, 0 AS n FROM generate_series(1, 2) AS id").await;
    let work = async |rows: [i32; 2]| {
        let (queue, group) = (format!("q{}", rows[0]), Group::of(2));
        let builder = world.engine().register::<adding>().queues([&queue]).state(both.clone()).state(rows);
        let engine = builder.launch().await.unwrap();
        let one =
            async |n| adding::start(&engine, format!("{queue}{n}"), group.clone()).queue(&queue).await?.result().await;
        join_all([0, 1].map(one)).await.into_iter().for_each(Result::unwrap);
    };
    soon(join_all([[1, 2], [2, 1]].map(work))).await;
    assert_eq!(world.all::<i32>("SELECT n FROM counters").await, [4, 4]);
    assert_eq!(world.count("durable.attempts").await, 0);
}

#[tx_step(batch = 8, timeout = "2s")]
async fn touch(tx: &mut PgConnection, rows: &[i32]) -> sqlx::Result<Vec<()>> {
    sqlx::query("UPDATE counters SET n = n + 1 WHERE id = ANY ($1)")
        .bind(rows)
        .execute(tx)
        .await
        .map(|_| vec![(); rows.len()])
}

/// Each batch has the lock for longer than the next would wait for it at first.
#[tokio::test]
async fn slow_batches_that_need_the_same_lock_stay_batches() {
    #[tx_step(batch = 64)]
    async fn slow(
        tx: &mut PgConnection,
        #[state] batches: &Batches,
        #[attempt] attempts: &[Attempt],
        calls: &[u8],
    ) -> sqlx::Result<Vec<()>> {
        tx.execute("SELECT pg_advisory_xact_lock(1); SELECT pg_sleep(0.14)").await?;
        batches.note(attempts);
        Ok(vec![(); calls.len()])
    }
    #[workflow]
    async fn repeater(cx: &mut Ctx<'_>, group: Group) -> Result<(), Failure> {
        group.gather().await;
        for round in 0..12 {
            slow(cx, round).await?;
        }
        Ok(())
    }
    let world = World::new().await;
    let (engine, batches) = launch(world.engine().register::<repeater>()).await;
    // The second group makes its first calls while the first has the lock.
    for (prefix, group) in [("a", Group::of(4)), ("b", Group::of(4))] {
        let starts = (0..4).map(|n| repeater::start(&engine, format!("{prefix}{n}"), group.clone()));
        engine.start_all(starts).await.unwrap();
        world.until_any("pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'").await;
    }
    world.until_completed(8).await;
    assert!(batches.all().len() < 8 * 12 / 2, "{:?}", batches.sizes());
}

#[tokio::test]
async fn a_call_that_waits_for_a_lock_times_out_alone() {
    #[workflow]
    async fn touching(cx: &mut Ctx<'_>, group: Group, row: i32) -> Result<(), Failure> {
        group.gather().await;
        touch(cx, row).await
    }
    let (world, group) = (World::plain().await, Group::of(4));
    world.sql("CREATE TABLE counters AS SELECT id, 0 AS n FROM generate_series(0, 3) AS id").await;
    let mut connection = PgConnection::connect(world.url()).await.unwrap();
    let mut holder = connection.begin().await.unwrap();
    holder.execute("SELECT FROM counters WHERE id = 0 FOR UPDATE").await.unwrap();

    let engine = world.worker::<touching>().await;
    let runs = join_all(
        (0..4).map(async |row| touching::start(&engine, format!("r{row}"), group.clone(), row).await.unwrap()),
    )
    .await;
    assert_eq!(failure(&runs[0]).await.kind(), FailureKind::Timeout);
    for run in &runs[1..] {
        soon(run.result()).await.unwrap();
    }
    holder.rollback().await.unwrap();
    assert_eq!(world.all::<i32>("SELECT n FROM counters ORDER BY id").await, [0, 1, 1, 1]);
}

#[tokio::test]
async fn a_call_that_is_dropped_while_the_body_runs_commits_nothing() {
    const STOP: Signal<()> = Signal::new("stop");
    #[workflow]
    async fn racing(cx: &mut Ctx<'_>, group: Group) -> Result<bool, Failure> {
        group.gather().await;
        let (mut a, mut b) = (cx.branch("a"), cx.branch("b"));
        tokio::select! {
            biased;
            booked = book(&mut a, "gate".into()) => booked.map(|_| true),
            stopped = b.receive(STOP) => stopped.map(|()| false),
        }
    }
    let (world, group) = (World::new().await, Group::of(3));
    world.close("gate").await;
    let (engine, batches) = launch(world.engine().register::<racing>()).await;
    let runs =
        join_all((0..3).map(async |n| racing::start(&engine, format!("r{n}"), group.clone()).await.unwrap())).await;
    eventually(async || batches.sizes().first() == Some(&3)).await;
    runs[1].signal(STOP, ()).await.unwrap();
    assert!(!soon(runs[1].result()).await.unwrap());
    world.open("gate").await;
    assert!(soon(runs[0].result()).await.unwrap() && soon(runs[2].result()).await.unwrap());
    assert_eq!(world.texts("SELECT run FROM effects ORDER BY run").await, ["r0", "r2"]);
}

#[tokio::test]
async fn a_call_that_is_supplied_a_value_while_the_body_runs_commits_nothing() {
    let world = World::new().await;
    world.close("gate").await;
    let (engine, batches) = launch(world.engine().register::<booking>()).await;
    let mut runs = start_all(&engine, "gate a b").await;
    eventually(async || batches.sizes().first() == Some(&3)).await;
    let supplied = runs.remove(1);
    supplied.supply("book", "supplied".to_owned()).await.unwrap();
    world.open("gate").await;
    assert_eq!(soon(supplied.result()).await.unwrap(), "supplied");
    assert_booked_once(&world, &runs).await;
    assert!(world.effects("r1").await.is_empty());
}

#[tokio::test]
async fn a_terminated_run_leaves_its_batch() {
    let world = World::new().await;
    world.close("gate").await;
    let (engine, batches) = launch(world.engine().register::<booking>()).await;
    let mut runs = start_all(&engine, "gate a b").await;
    eventually(async || !batches.sizes().is_empty()).await;
    let stuck = runs.remove(0);
    soon(stuck.terminate()).await.unwrap();
    cancellation(&stuck).await;
    assert_booked_once(&world, &runs).await;
    assert!(world.effects("r0").await.is_empty());
}

#[tokio::test]
async fn of_two_racing_calls_of_one_run_only_the_winner_commits() {
    #[workflow]
    async fn either(cx: &mut Ctx<'_>, group: Group) -> Result<String, Failure> {
        group.gather().await;
        let (mut a, mut b) = (cx.branch("a"), cx.branch("b"));
        tokio::select! {
            biased;
            booked = book(&mut a, "a".into()) => booked,
            booked = book(&mut b, "b".into()) => booked,
        }
    }
    let (world, group) = (World::new().await, Group::of(4));
    let (engine, _) = launch(world.engine().register::<either>()).await;
    for run in
        join_all((0..4).map(async |n| either::start(&engine, format!("r{n}"), group.clone()).await.unwrap())).await
    {
        let result = soon(run.result()).await.unwrap();
        assert_eq!(world.effects(run.id()).await, [result.split_once(' ').unwrap().1]);
    }
}

#[tokio::test]
async fn a_fan_out_that_one_item_cuts_short_stalls_if_the_others_committed_with_it() {
    #[workflow]
    async fn first_wins(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let done = &tokio::sync::Notify::new();
        let all = cx.fan_out(
            "word",
            2,
            ["a", "b"],
            |word| *word,
            |mut cx, word| async move { book(&mut cx, word.into()).await.map(|_| done.notify_one()) },
        );
        tokio::select! {
            biased;
            () = done.notified() => Ok(()),
            results = all => results.map(drop),
        }
    }
    let world = World::new().await;
    let (engine, _) = launch(world.engine().register::<first_wins>()).await;
    let run = first_wins::start(&engine, "r").await.unwrap();
    assert_has!(stall(&run).await, "word/b/book", "committed in one batch");
    soon(first_wins::resume(&engine, "r").await.unwrap().result()).await.unwrap();
    assert_eq!(world.effects("r").await, ["a", "b"]);
}

#[workflow]
async fn each(cx: &mut Ctx<'_>, words: Vec<String>) -> Result<Vec<bool>, Failure> {
    let one = async |mut cx: Ctx<'_>, word: &String| book(&mut cx, word.clone()).await;
    let results = cx.fan_out("word", 8, &words, |word| word.to_string(), one).await?;
    cx.sleep("to be replayed", Duration::from_millis(1)).await?;
    Ok(results.iter().map(Result::is_ok).collect())
}

#[tokio::test]
async fn the_items_of_a_fan_out_share_a_batch_and_replay() {
    let world = World::new().await;
    let (engine, batches) = launch(world.engine().register::<each>().waiting_in_memory(0)).await;
    let words: Vec<String> = (0..20).map(|n| if n == 13 { "refused".into() } else { n.to_string() }).collect();
    let booked = soon(each::start(&engine, "r", words).await.unwrap().result()).await.unwrap();
    assert_eq!(booked, (0..20).map(|n| n != 13).collect::<Vec<_>>());
    assert_eq!((batches.sizes()[0], world.count("effects").await), (8, 19));
}

#[tokio::test]
async fn a_crash_at_any_boundary_of_a_batch_books_each_call_once() {
    let (world, batches) = (World::plain().await, Batches::default());
    let kit = Kit::launch(world.engine().register::<each>().state(batches.clone())).await.unwrap();
    let scenario = async |id: &str| {
        let run = each::start(kit.engine(), id, vec!["a".into(), "b".into()]).await?;
        kit.advance(Duration::from_secs(1)).await?;
        run.result().await?;
        assert_eq!((world.times(id, "a").await, world.times(id, "b").await), (1, 1));
        Ok(())
    };
    assert_eq!(soon(kit.crash_everywhere(scenario)).await.unwrap().len(), 6);
    assert_eq!(batches.sizes()[0], 2);
}

#[tokio::test]
async fn runs_with_different_contexts_never_share_a_batch() {
    #[tx_step(batch = 8)]
    async fn whose(
        _: &mut PgConnection,
        #[context] tenant: &String,
        calls: &[()],
    ) -> sqlx::Result<Vec<(String, usize)>> {
        Ok(vec![(tenant.clone(), calls.len()); calls.len()])
    }
    #[workflow]
    async fn asking(cx: &mut Ctx<'_>, group: Group) -> Result<(String, usize), Failure> {
        group.gather().await;
        whose(cx, ()).await
    }
    let (world, group) = (World::new().await, Group::of(5));
    let engine = world.worker::<asking>().await;
    let ask = async |(n, tenant): (usize, &str)| {
        let run = asking::start(&engine, format!("r{n}"), group.clone()).context(tenant.to_owned()).await.unwrap();
        let (seen, company) = soon(run.result()).await.unwrap();
        format!("{seen}{company}")
    };
    assert_eq!(
        join_all(["a", "b", "a", "b", "a"].into_iter().enumerate().map(ask)).await,
        ["a3", "b2", "a3", "b2", "a3"]
    );
}

#[tokio::test]
async fn batch_can_be_added_and_removed_under_a_run() {
    const NEXT: Signal<()> = Signal::new("next");
    #[tx_step(name = "book")]
    async fn book_one(tx: &mut PgConnection, #[attempt] attempt: &Attempt, word: String) -> sqlx::Result<String> {
        Outside::note_in(tx, attempt, &word).await.map(|()| word)
    }
    #[workflow(name = "three")]
    async fn unbatched(cx: &mut Ctx<'_>, group: Group) -> Result<(), Failure> {
        assert_eq!(group.size, 2);
        for word in ["a", "b", "c"] {
            book_one(cx, word.into()).await?;
            cx.receive(NEXT).await?;
        }
        Ok(())
    }
    #[workflow(name = "three")]
    async fn batched(cx: &mut Ctx<'_>, group: Group) -> Result<(), Failure> {
        for word in ["a", "b", "c"] {
            if word == "b" {
                group.gather().await;
            }
            book(cx, word.into()).await?;
            cx.receive(NEXT).await?;
        }
        Ok(())
    }
    let (world, group) = (World::new().await, Group::of(2));
    let client = world.client().await;
    let runs = join_all(["r0", "r1"].map(async |id| unbatched::start(&client, id, group.clone()).await.unwrap())).await;
    for (build, word) in ["a", "b", "c"].into_iter().enumerate() {
        let builder =
            if build == 1 { world.engine().register::<batched>() } else { world.engine().register::<unbatched>() };
        let (engine, batches) = launch(builder.build_id(word)).await;
        eventually(async || world.count(&format!("effects WHERE what = '{word}'")).await == 2).await;
        assert_eq!(batches.sizes().iter().sum::<usize>(), if build == 1 { 2 } else { 0 });
        engine.shutdown().await;
        for run in &runs {
            run.signal(NEXT, ()).await.unwrap();
        }
    }
    let _last = launch(world.engine().register::<batched>().build_id("d")).await;
    for run in &runs {
        soon(run.result()).await.unwrap();
        assert_eq!(world.effects(run.id()).await, ["a", "b", "c"]);
    }
}

#[tokio::test]
async fn a_missing_state_stalls_each_run_of_the_batch() {
    let world = World::new().await;
    let engine = world.worker::<booking>().await;
    for run in start_all(&engine, "a b").await {
        assert_has!(stall(&run).await, "Batches", "`state`");
    }
}
