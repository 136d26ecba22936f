//! Routing on a distributed schema. These run without Citus, on [`Sharded`].

pub mod outages;
mod rules;

use durable::admin::Filter;
use durable::{Engine, Status};
use futures_util::future::try_join_all;
use sqlx::Executor;
use support::script::script;
use support::shards::{Sharded, ids_on};
use support::{eventually, soon, stall, until_status};

use crate::admin::errand;
use crate::assert_has;

/// Starts runs of one step on `starter`, all at once, and waits for their results.
async fn run_all(starter: &Engine, ids: &[String]) {
    let run = async |id: &String| script::start(starter, id, "a".to_owned()).await?.result().await;
    assert_eq!(soon(try_join_all(ids.iter().map(run))).await.unwrap(), vec!["a"; ids.len()]);
}

fn some_ids(prefix: &str) -> Vec<String> {
    (0..24).map(|n| format!("{prefix}{n}")).collect()
}

/// Repeats `load` until one whole load has sent the coordinator nothing that belongs on the nodes.
async fn until_direct(cluster: &Sharded, mut load: impl AsyncFnMut(usize)) {
    let mut round = 0;
    eventually(async || {
        cluster.nodes.iter().chain([&cluster.coordinator]).for_each(|link| link.record());
        round += 1;
        load(round).await;
        ["insert_run", "write_checkpoint", "write_outputs", "claim_runs", "read_states"]
            .iter()
            .all(|it| cluster.coordinator.executions_of(it) == 0)
    })
    .await;
}

#[tokio::test]
async fn every_feature_works_on_the_nodes_and_through_the_coordinator() {
    for connects in [true, false] {
        let cluster = Sharded::new().await;
        let (world, builder) = (&cluster.world, || cluster.engine().connect_to_nodes(connects));
        crate::guest::tour(world, builder()).await;

        // What the tour does not reach: a takeover, and a hand-off to another build.
        let client = builder().launch().await.unwrap();
        let run = script::start(&client, "abandoned", "a".to_owned()).await.unwrap();
        world.sql("SELECT durable.claim_runs(1, '{script}', NULL, 1)").await;
        let stateless = Engine::builder(cluster.coordinator.pool()).connect_to_nodes(connects).register::<script>();
        let _stateless = stateless.build_id("stateless").launch().await.unwrap();
        assert_has!(stall(&run).await, "#[state]");
        let _worker = builder().register::<script>().launch().await.unwrap();
        until_status(&run, Status::Completed).await;
        assert_eq!(cluster.nodes.each_ref().map(|node| node.connections() > 0), [connects; 2]);
    }
}

#[tokio::test]
async fn starts_claims_checkpoints_and_results_go_straight_to_the_nodes_in_batches() {
    let cluster = Sharded::new().await;
    let worker = cluster.engine().register::<script>().launch().await.unwrap();
    let client = cluster.engine().launch().await.unwrap();
    for (starter, kind) in [(&worker, "direct"), (&client, "queued")] {
        until_direct(&cluster, async |round| run_all(starter, &some_ids(&format!("{kind} {round}."))).await).await;
        // Each run has three writes, and every batch is one statement that names this function.
        let batches = cluster.nodes.each_ref().map(|node| node.executions_of("store_runs_here"));
        assert!(batches.iter().all(|it| *it > 0) && batches.iter().sum::<usize>() < 3 * 24, "{kind}: {batches:?}");
    }
}

#[tokio::test]
async fn a_node_that_only_the_coordinator_reaches_is_used_through_it_until_it_answers() {
    let cluster = Sharded::new().await;
    cluster.nodes[1].set_down(true);
    let worker = cluster.engine().register::<script>().launch().await.unwrap();
    let client = cluster.engine().launch().await.unwrap();
    run_all(&worker, &some_ids("direct")).await;
    run_all(&client, &some_ids("queued")).await;
    assert_eq!(worker.admin().nodes_down(), [""; 0]);

    cluster.nodes[1].set_down(false);
    until_direct(&cluster, async |round| run_all(&worker, &some_ids(&format!("{round}."))).await).await;
}

#[tokio::test]
async fn runs_are_claimed_by_priority_and_age_across_shards_and_queues_and_past_a_locked_run() {
    let cluster = Sharded::new().await;
    let (world, client) = (&cluster.world, cluster.engine().launch().await.unwrap());
    client.declare(durable::Queue::new("limited").concurrency(5)).await.unwrap();
    let mut expected = Vec::new();
    for n in 0..24_i8 {
        let start = script::start(&client, format!("r{n}"), "a".to_owned()).priority(n % 3);
        let start = if n % 4 == 1 { start.queue("limited") } else { start };
        if n % 8 == 2 { start.limit_key("k") } else { start }.await.unwrap();
        expected.push((-(n % 3), n));
    }
    expected.sort();
    let mut expected: Vec<String> = expected.iter().map(|(_, n)| format!("r{n}")).collect();
    // It is the most urgent of those that no limit applies to.
    expected.retain(|id| id != "r8");
    let mut holder = world.pool.begin().await.unwrap();
    holder.execute("SELECT FROM durable.runs WHERE id = 'r8' FOR UPDATE").await.unwrap();

    let _worker = cluster.engine().register::<script>().concurrency(1).launch().await.unwrap();
    world.until_completed(23).await;
    // The runs of the locked run's ready queue go by its due time, and so may overtake others of their priority.
    let order = world.texts("SELECT run FROM effects ORDER BY id").await;
    let sorted = |ids: &[String]| ids.iter().cloned().collect::<std::collections::BTreeSet<_>>();
    assert_eq!((sorted(&order[..7]), &order[7..]), (sorted(&expected[..7]), &expected[7..]));
    holder.rollback().await.unwrap();
    world.until_completed(24).await;
}

#[tokio::test]
async fn one_claim_takes_the_runs_of_many_limit_keys_in_order_and_within_their_limits() {
    let cluster = Sharded::new().await;
    let (world, client, mut rng) =
        (&cluster.world, cluster.engine().launch().await.unwrap(), fastrand::Rng::with_seed(1));
    for limit in [1, 3] {
        let queue = format!("q{limit}");
        client.declare(durable::Queue::new(&queue).concurrency_per_key(limit)).await.unwrap();
        // Some keys have many runs, and there are more keys than a claim reads at once.
        let mut runs: Vec<_> = (0..150).map(|n| (-rng.i8(0..2), n, rng.u8(..50).min(rng.u8(..100)))).collect();
        let start = |&(rank, n, key): &(i8, u8, u8)| {
            script::start(&client, format!("{queue}.{n}"), "a".to_owned()).queue(&queue).priority(-rank).limit_key(key)
        };
        client.start_all(runs.iter().map(start)).await.unwrap();
        runs.sort();
        let mut taken = [0; 50];
        runs.retain(|&(.., key)| {
            taken[usize::from(key)] += 1;
            taken[usize::from(key)] <= limit
        });
        let claimed =
            world.texts("SELECT id FROM durable.claim_runs(1, '{script}', NULL, 150) WHERE id IS NOT NULL").await;
        assert_eq!(claimed, runs.iter().map(|(_, n, _)| format!("{queue}.{n}")).collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn a_limit_key_that_has_changed_since_it_was_read_ahead_is_read_again() {
    let cluster = Sharded::new().await;
    let (world, client) = (&cluster.world, cluster.engine().launch().await.unwrap());
    let start = async |id: &str| drop(script::start(&client, id, "a".to_owned()).limit_key("k").await.unwrap());
    start("early").await;
    world.sql("SELECT durable.line_up_keys()").await;
    let read = "SELECT durable.read_keys(durable.lock_queue('default'), '{k}', NULL)::text";
    let take = format!(
        "SELECT (unnest(runs)).id
         FROM durable.take_key(durable.lock_queue('default'), ('script', 'default', 0::smallint, 'new', now(), 'k'), 1, NULL, '{}') ORDER BY 1",
        world.texts(read).await[0]
    );
    start("late").await;
    assert_eq!(world.texts(&take).await, ["early", "late"]);
    // That has deleted the change, so now what was read ahead stands.
    assert_eq!(world.texts(&take).await, ["early"]);
}

#[tokio::test]
async fn a_node_refuses_a_shard_that_is_moving_or_has_moved_and_the_engine_follows_it() {
    let cluster = Sharded::new().await;
    let (world, node) = (&cluster.world, cluster.nodes[0].pool());
    let enter = async |started: &str| {
        let sql = format!("SELECT durable.enter_shards('{{1, 3}}', {started})");
        node.execute(sqlx::AssertSqlSafe(sql)).await.map(drop)
    };
    let now = "durable.micros(pg_postmaster_start_time())";
    enter(now).await.unwrap();
    assert_has!(enter("0").await.unwrap_err(), "not the node that the coordinator reaches");
    let worker = cluster.engine().register::<script>().launch().await.unwrap();

    worker.declare(durable::Queue::new("q").concurrency_per_key(1)).await.unwrap();
    worker.queue("q").pause().await.unwrap();
    let keyed = world.texts("SELECT min('k' || n) FROM generate_series(1, 99) n GROUP BY durable.shard_of('k' || n) ORDER BY durable.shard_of('k' || n)").await;
    for id in &keyed[..2] {
        script::start(&worker, id, "a".to_owned()).queue("q").limit_key(id).await.unwrap();
    }

    let mut mover = world.pool.begin().await.unwrap();
    mover.execute("SELECT pg_advisory_xact_lock(0, 1)").await.unwrap();
    assert_has!(enter(now).await.unwrap_err(), "is being moved");
    run_all(&worker, &ids_on::<8>(world, 2, "meanwhile").await).await;
    // The key whose run is in that shard holds up no other.
    worker.queue("q").unpause().await.unwrap();
    soon(script::handle(&worker, &keyed[1]).result()).await.unwrap();
    assert_eq!(world.times(&keyed[0], "a").await, 0);
    mover.execute("UPDATE pg_dist_placement SET groupid = 2 WHERE shardid % 100 IN (1, 3)").await.unwrap();
    mover.commit().await.unwrap();
    assert_has!(enter(now).await.unwrap_err(), "has been moved");
    soon(script::handle(&worker, &keyed[0]).result()).await.unwrap();

    until_direct(&cluster, async |round| run_all(&worker, &some_ids(&format!("{round}."))).await).await;
    assert_eq!(cluster.nodes[0].executions_of("store_runs_here"), 0);
    assert_eq!(world.count("(SELECT FROM effects GROUP BY run HAVING count(*) > 1) twice").await, 0);
}

#[tokio::test]
async fn the_halves_of_a_shard_that_is_split_get_their_routines() {
    let cluster = Sharded::new().await;
    let worker = cluster.engine().register::<script>().launch().await.unwrap();
    cluster
        .world
        .sql(
            "DELETE FROM pg_dist_shard WHERE shardid % 100 = 3;
             CALL add_shard(5, 0, 500000000, 1); CALL add_shard(6, 500000001, 1073741823, 2)",
        )
        .await;
    cluster.world.until_any("pg_proc WHERE proname = 'store_runs_6'").await;
    until_direct(&cluster, async |round| run_all(&worker, &some_ids(&format!("{round}."))).await).await;
    assert!(cluster.world.count("durable.runs_5").await > 0 && cluster.world.count("durable.runs_6").await > 0);
}

#[tokio::test]
async fn pages_and_counts_are_merged_from_the_shards_and_take_any_text() {
    let cluster = Sharded::new().await;
    let client = cluster.engine().launch().await.unwrap();
    let (prefix, admin) = (r"it's 100%s $1 \ durable.runs_shard0 ", client.admin());
    let ids: Vec<String> = (0..9).map(|n| format!("{prefix}{n}")).collect();
    for id in ids.iter().chain([&"other".to_owned()]) {
        errand::start(&client, id, String::new()).tag(&id[..2], prefix).await.unwrap();
    }
    let (by_id, by_tag) = (Filter::new().id_prefix(prefix), Filter::new().tag("it", prefix));
    let newest_first: Vec<String> = ids.iter().rev().cloned().collect();
    for (filter, expected) in [(by_id.clone().tag("it", prefix), &ids), (by_id, &ids), (by_tag, &newest_first)] {
        let (mut listed, mut after) = (Vec::new(), None);
        for _ in 0..5 {
            let page = admin.list(&filter, 2, after.as_ref()).await.unwrap();
            listed.extend(page.runs.into_iter().map(|run| run.id));
            after = page.next;
        }
        assert_eq!((&listed, after), (expected, None));
        assert_eq!(admin.counts(&filter).await.unwrap().iter().map(|it| it.runs).collect::<Vec<_>>(), [9]);
    }
}

#[tokio::test]
async fn a_version_of_citus_that_has_not_been_tested_is_refused() {
    let cluster = Sharded::new().await;
    let add = "INSERT INTO pg_extension SELECT 4000000000, 'citus', extowner, extnamespace, false, '13.2-1' FROM pg_extension LIMIT 1";
    cluster.world.sql(add).await;
    assert_has!(cluster.engine().launch().await.unwrap_err(), "only on Citus 14.0", "version 13.2");
    cluster.world.sql("UPDATE durable.migrations SET routine_sets = NULL").await;
    assert_has!(cluster.engine().migrate().await.unwrap_err(), "only on Citus 14.0");
}
