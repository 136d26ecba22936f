//! What an administrator can set on a role or a database.

use std::time::Duration;

use durable::admin::{Action, Operator};
use durable::{Ctx, Error, Failure, Signal, tx_step, workflow};
use sqlx::{Executor, PgConnection};
use support::hostile::{self, ROLE};
use support::job::{GO, job};
use support::script::{plain, script};
use support::{World, soon, stall};

use super::troubles;
use crate::assert_has;
use crate::command::durable;
use crate::guest::tour;
use crate::log::Log;

/// These change every plan, and would make the whole suite slow.
const PLANNER_SETTINGS: &[(&str, &str)] = &[
    ("enable_indexscan", "off"),
    ("enable_indexonlyscan", "off"),
    ("enable_nestloop", "off"),
    ("enable_hashagg", "off"),
    ("parallel_setup_cost", "0"),
    ("min_parallel_table_scan_size", "0"),
    ("force_parallel_mode", "on"),
    ("debug_parallel_query", "on"),
    ("track_counts", "off"),
    ("session_replication_role", "replica"),
    ("client_min_messages", "debug1"),
];

#[tokio::test]
async fn every_part_works_under_hostile_settings_and_the_documented_grants() {
    let settings = [hostile::SETTINGS, PLANNER_SETTINGS, &[("search_path", "")]].concat();
    let world = World::plain().await.use_role(&settings).await;
    let seen = "SELECT current_user || ' ' || current_setting('standard_conforming_strings') || ' ' || current_setting('TimeZone')";
    let seen: String = sqlx::query_scalar(seen).fetch_one(&world.new_pool(1)).await.unwrap();
    assert_eq!(seen, format!("{ROLE} off Asia/Kolkata"));
    assert_eq!(troubles(&world.client().await).await, "");
    tour(&world, world.engine()).await;
}

#[tokio::test]
async fn a_migration_under_hostile_settings_makes_the_same_schema() {
    let (usual, mut hostile) = (World::plain().await, World::plain().await);
    usual.engine().migrate().await.unwrap();
    let owner = hostile.texts("SELECT quote_ident(current_user)").await.remove(0);
    hostile.set_for_role(&owner, &[hostile::SETTINGS, &[("search_path", "")]].concat()).await;
    hostile.engine_on(hostile::pool_options().connect_lazy(hostile.url()).unwrap()).migrate().await.unwrap();
    hostile.sql(&format!("ALTER ROLE {owner} IN DATABASE {} RESET ALL", hostile.name())).await;
    // A connection that was opened in the meantime keeps those settings.
    hostile.pool = hostile.db.pool().await.unwrap();
    assert_eq!(crate::stored::definitions(&hostile).await, crate::stored::definitions(&usual).await);
}

#[test]
fn no_sql_has_a_literal_whose_meaning_a_setting_decides() {
    let sql = durable::migration_sql("durable").unwrap();
    assert!(!sql.contains('\\'), "standard_conforming_strings decides what a backslash means");
    let mut arrays = sql.split("'{").skip(1).map(|rest| rest.split('\'').next().unwrap().to_uppercase());
    assert_eq!(arrays.find(|array| array.contains("NULL")), None, "array_nulls decides what this means");
}

#[tokio::test]
async fn a_fork_keeps_a_later_waits_deadline_without_standard_strings() {
    const NOBODY: Signal<()> = Signal::new("nobody");
    #[workflow]
    async fn reminding(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        cx.receive(NOBODY).await?;
        cx.receive(NOBODY).timeout(Duration::from_millis(1)).await?;
        plain(cx, "remind").await.map(drop)
    }
    let world = World::plain().await.use_role(&[("standard_conforming_strings", "off")]).await;
    let engine = world.worker::<reminding>().await;
    let run = reminding::start(&engine, "r").await.unwrap();
    run.signal(NOBODY, ()).await.unwrap();
    soon(run.result()).await.unwrap();
    let fork = engine.admin().act("r", &Action::fork("plain"), &Operator::new("test")).await.unwrap().fork_id.unwrap();
    soon(reminding::handle(&engine, &fork).result()).await.unwrap();
    assert_eq!(world.keys(&fork).await, [world.keys("r").await, vec!["@fork".to_owned()]].concat());
}

#[tokio::test]
async fn no_commit_of_the_engines_is_asynchronous() {
    let world = World::plain().await.use_role(&[("synchronous_commit", "off")]).await;
    let watch = "
        CREATE FUNCTION note_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO public.effects (run, what) VALUES (current_setting('synchronous_commit'), tg_op || ' ' || tg_table_name);
            RETURN NULL;
        END $$;
        DO $$ DECLARE name text; BEGIN
            FOR name IN SELECT tablename FROM pg_tables WHERE schemaname = 'durable' LOOP
                EXECUTE format('CREATE CONSTRAINT TRIGGER watch AFTER INSERT OR UPDATE OR DELETE ON durable.%I INITIALLY DEFERRED '
                               'FOR EACH ROW EXECUTE FUNCTION note_commit()', name);
            END LOOP;
        END $$";
    world.sql(watch).await;
    let client = world.client().await;
    let run = job::start(&client, "r", 0, String::new(), "slow wait nap wait".to_owned()).await.unwrap();
    run.signal(GO, ()).await.unwrap();
    // As a worker of the first release does.
    let drained: i32 = sqlx::query_scalar("SELECT durable.drain_wakes()").fetch_one(&world.new_pool(1)).await.unwrap();
    let worker = world.worker::<job>().await;
    run.signal(GO, ()).await.unwrap();
    soon(run.result()).await.unwrap();
    worker.shutdown().await;
    assert_eq!((drained, world.effects("off").await), (1, vec![]));
    assert_has!(
        world.effects("on").await.join(", "),
        "DELETE wakes",
        "INSERT workers",
        "INSERT checkpoints",
        "DELETE workers"
    );
}

#[tokio::test]
async fn the_heads_that_a_claim_remembers_are_read_back_the_same_in_any_date_style() {
    let world = World::plain().await.use_role(&[]).await;
    let sql = "
        SELECT (durable.remember_heads(ARRAY[('w', 'q', 0, 'new', '2020-03-04 05:06Z', NULL)::durable.key_fronts], NULL, NULL)
                ::durable.key_fronts[])[1].due_at = '2020-03-04 05:06Z'";
    assert!(sqlx::query_scalar::<_, bool>(sql).fetch_one(&world.new_pool(1)).await.unwrap());
}

#[tokio::test]
async fn a_read_only_default_is_named_by_launch_migrate_and_the_doctor_and_a_client_can_still_read() {
    let read_only = [("default_transaction_read_only", "on")];
    let remedy = "default_transaction_read_only is on, so this connection is read-only: set it to off";
    let world = World::plain().await.use_role(&read_only).await;
    let error = world.engine().register::<script>().launch().await.unwrap_err();
    assert_has!(error, remedy);
    let Error::Database(error) = error else { panic!("{error}") };
    assert_eq!(error.as_database_error().unwrap().downcast_ref::<sqlx::postgres::PgDatabaseError>().code(), "25006");
    assert_has!(world.engine().schema("other").migrate().await.unwrap_err(), "could not migrate", remedy);
    assert_has!(troubles(&world.client().await).await, "Problem durability", remedy);
    assert_has!(durable(&world, "doctor").await.out, remedy);
}

#[tokio::test]
async fn settings_that_can_stall_runs_are_named_by_launch_and_the_checkup() {
    let settings = [
        ("statement_timeout", "900ms"),
        ("transaction_timeout", "950ms"),
        ("idle_in_transaction_session_timeout", "300ms"),
        ("track_activities", "off"),
    ];
    let world = World::plain().await.use_role(&settings).await;
    world.sql(&format!("ALTER DATABASE {} CONNECTION LIMIT 15", world.name())).await;
    let has_transaction_timeout = world.count("pg_settings WHERE name = 'transaction_timeout'").await == 1;
    let log = Log::capture();
    let engine = world.worker::<script>().await;
    for said in [log.text(), troubles(&engine).await] {
        assert_has!(said, "statement_timeout is 900ms", "idle_in_transaction_session_timeout is 300ms", "raise it");
        assert_has!(said, "CONNECTION LIMIT of this role or database is 15", "track_activities is off");
        assert_eq!(said.contains(" transaction_timeout is 950ms"), has_transaction_timeout);
    }
    assert_eq!(soon(script::start(&engine, "r", "a".into()).await.unwrap().result()).await.unwrap(), "a");
}

#[tokio::test]
async fn a_tx_step_that_outlasts_a_timeout_of_the_role_stalls_with_its_name_and_commits_nothing() {
    #[tx_step]
    async fn linger(tx: &mut PgConnection) -> sqlx::Result<()> {
        tx.execute("INSERT INTO effects (run, what) VALUES ('r', 'written')").await?;
        tokio::time::sleep(Duration::from_millis(400)).await;
        Ok(())
    }
    #[workflow]
    async fn lingering(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        linger(cx).await
    }
    for (setting, named) in [
        ("idle_in_transaction_session_timeout", "idle-in-transaction timeout"),
        ("transaction_timeout", "transaction timeout"),
    ] {
        let world = World::plain().await.use_role(&[(setting, "200ms")]).await;
        if world.count(&format!("pg_settings WHERE name = '{setting}'")).await == 1 {
            let engine =
                world.engine().register::<lingering>().stall_after(Duration::from_millis(200)).launch().await.unwrap();
            assert_has!(stall(&lingering::start(&engine, "r").await.unwrap()).await, named);
            assert!(world.effects("r").await.is_empty());
        }
    }
}
