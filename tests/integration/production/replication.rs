//! Publications and standbys.

use std::time::Duration;

use durable::testing::Kit;
use durable::{Ctx, Engine, Failure, Signal, workflow};
use support::desk::{ALL, Desk};
use support::job::job;
use support::script::script;
use support::{World, soon};

use super::{troubles, world_on_server_with};
use crate::assert_has;
use crate::guest::tour;

#[tokio::test]
async fn every_table_can_be_changed_and_decoded_under_a_publication_for_all_tables() {
    let world = world_on_server_with("wal_level = logical").await;
    world.sql("CREATE PUBLICATION everything FOR ALL TABLES").await;
    if world.count("pg_settings WHERE name = 'server_version_num' AND setting::int >= 180000").await == 1 {
        world.sql("CREATE PUBLICATION generated_too FOR ALL TABLES WITH (publish_generated_columns = stored)").await;
        world.sql("CREATE PUBLICATION not_generated FOR ALL TABLES WITH (publish_generated_columns = none)").await;
    }
    world.sql("SELECT pg_create_logical_replication_slot('slot', 'pgoutput', false)").await;
    tour(&world, world.engine()).await;
    drop(Kit::launch(world.engine().register::<script>().schema("kit")).await.unwrap());

    // Postgres checks a table's replica identity even if no row is changed.
    let changes = "
        SELECT format('DELETE FROM %1$s WHERE false; UPDATE %1$s SET %2$I = DEFAULT WHERE false', c.oid::regclass, attname)
        FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum = 1
        WHERE relkind = 'r' AND relnamespace = 'kit'::regnamespace";
    let changes = world.texts(changes).await;
    assert!(changes.iter().any(|sql| sql.contains("test_clock")));
    world.sql(&changes.join(";")).await;
    let decoded = "pg_logical_slot_get_binary_changes('slot', NULL, NULL, 'proto_version', '1', 'publication_names', 'everything')";
    assert!(world.count(decoded).await > 100);
    world.sql("SELECT pg_drop_replication_slot('slot')").await;
}

#[tokio::test]
async fn local_commits_are_warned_of_only_where_there_is_a_synchronous_standby() {
    let local = [("synchronous_commit", "local")];
    let world = World::plain().await.use_role(&local).await;
    assert_eq!(troubles(&world.client().await).await, "");

    let cluster = durable::dev::Cluster::start().await.unwrap();
    let world = World::on(cluster.database().await.unwrap()).await.use_role(&local).await;
    let client = world.client().await;
    world.sql("ALTER SYSTEM SET synchronous_commit = local").await;
    world.sql("ALTER SYSTEM SET synchronous_standby_names = 'standby'").await;
    world.sql("SELECT pg_reload_conf()").await;
    support::eventually(async || !troubles(&client).await.is_empty()).await;
    assert_has!(troubles(&client).await, "Warning durability: synchronous_commit is local", "a failover can lose");
}

const NUMBER: Signal<u32> = Signal::new("number");

#[workflow]
async fn collect(cx: &mut Ctx<'_>, count: usize) -> Result<Vec<u32>, Failure> {
    let mut numbers = Vec::new();
    while numbers.len() < count {
        numbers.push(cx.receive(NUMBER).await?);
    }
    Ok(numbers)
}

/// Logical replication copies rows, and leaves the subscriber's sequences where they were.
async fn rewind_sequences(world: &World, to: u32) {
    world
        .sql(&format!("SELECT setval(format('%I.%I', schemaname, sequencename), {to}, false) FROM pg_sequences"))
        .await;
}

#[tokio::test]
async fn a_launch_advances_the_sequences_that_a_move_has_left_behind() {
    let (world, desk) = (World::plain().await, Desk::open().await);
    let before = world.client().await;
    rewind_sequences(&world, 50).await;
    let run = collect::start(&before, "r", 2).limit_key("k").await.unwrap();
    run.signal(NUMBER, 1).await.unwrap();
    desk.job(&before, "old", "call").debounce("k", Duration::from_hours(1)).await.unwrap();
    before.declare(script::schedule("s", String::new()).cron("@yearly")).await.unwrap();
    world.sql("SELECT durable.defer('', gen_random_uuid(), 'slots', 'q')").await;
    rewind_sequences(&world, 10).await;

    let after = world.client().await;
    assert_eq!(world.count("pg_sequences WHERE schemaname = 'durable' AND coalesce(last_value, 0) <= 50").await, 0);
    run.signal(NUMBER, 2).await.unwrap();
    desk.job(&after, "new", "call").debounce("k", Duration::from_millis(1)).await.unwrap();
    let _worker = world.engine().register::<collect>().register::<job>().launch().await.unwrap();
    assert_eq!(soon(run.result()).await.unwrap(), [1, 2]);
    world.until_completed(2).await;
    assert_eq!(desk.callers(ALL), ["new"]);
}

#[tokio::test]
async fn a_signal_whose_id_is_taken_is_not_mistaken_for_a_duplicate() {
    let world = World::plain().await;
    let run = collect::start(&world.client().await, "r", 4).await.unwrap();
    run.signal(NUMBER, 1).await.unwrap();
    run.signal(NUMBER, 2).await.unwrap();
    for arguments in ["'3'", "'4', 'key'"] {
        world.sql("SELECT setval('durable.messages_id_seq', 1, false)").await;
        assert_eq!(world.texts(&format!("SELECT durable.signal_workflow('r', 'number', {arguments})")).await, ["sent"]);
    }
    let _worker = world.worker::<collect>().await;
    assert_eq!(soon(run.result()).await.unwrap(), [1, 2, 3, 4]);
}

#[tokio::test]
async fn a_role_that_may_not_advance_a_sequence_is_told_to_have_the_owner_do_it() {
    let world = World::plain().await.use_role(&[]).await;
    let run = collect::start(&world.client().await, "r", 3).await.unwrap();
    rewind_sequences(&world, 50).await;
    run.signal(NUMBER, 1).await.unwrap();
    run.signal(NUMBER, 2).await.unwrap();
    rewind_sequences(&world, 10).await;

    let remedy = "SELECT durable.advance_sequences()";
    let _reader = world.client().await;
    assert_has!(world.engine().register::<collect>().launch().await.unwrap_err(), "messages_id_seq", remedy);
    rewind_sequences(&world, 50).await;
    assert_has!(run.signal(NUMBER, 0).await.unwrap_err(), "messages_id_seq", remedy);
    Engine::builder(world.pool.clone()).migrate().await.unwrap();
    run.signal(NUMBER, 3).await.unwrap();
    let _worker = world.worker::<collect>().await;
    assert_eq!(soon(run.result()).await.unwrap(), [1, 2, 3]);
}
