//! Functions and views are edited in place, and `migrate` applies them again when they have changed.

use std::collections::BTreeSet;
use std::path::Path;

use durable::Error;
use durable::testing::{Kit, ReplayCheck};
use futures_util::future::join_all;
use sqlx::{AssertSqlSafe, Executor};
use support::proxy::Proxy;
use support::script::script;
use support::{World, soon};

use crate::assert_has;

/// A line of the function `blame`, and one of the view `actions`.
const IN_FUNCTION: &str = "its worker died %s times in a row";
const IN_VIEW: &str = "reason, acted_at FROM durable.interventions";

/// The `migration_sql` of a build whose routines differ from this one's by one edit.
async fn another_builds_sql(from: &str, to: &str) -> String {
    let world = World::plain().await;
    world.engine().migrate().await.unwrap();
    let digest =
        world.texts("SELECT routine_sets[1] FROM durable.migrations ORDER BY version DESC LIMIT 1").await.remove(0);
    let sql = durable::migration_sql("durable").unwrap();
    assert_eq!((sql.matches(from).count(), sql.matches(&digest).count()), (1, 1));
    sql.replace(from, to).replace(&digest, "another build")
}

async fn blame(world: &World) -> String {
    world.texts("SELECT durable.blame(6)").await.remove(0)
}

/// The transaction that last wrote each function.
async fn writers(world: &World) -> BTreeSet<String> {
    let sql = "SELECT proname || ' ' || xmin FROM pg_proc WHERE pronamespace = 'durable'::regnamespace";
    world.texts(sql).await.into_iter().collect()
}

#[tokio::test]
async fn an_edited_routine_is_applied_at_launch_with_the_rest_of_its_file_alone() {
    let world = World::plain().await;
    world.sql(&another_builds_sql(IN_FUNCTION, "earlier %s").await).await;
    assert_has!(blame(&world).await, "earlier 6");
    let before = writers(&world).await;

    let error = world.engine().auto_migrate(false).launch().await.unwrap_err();
    assert!(matches!(error, Error::SchemaTooOld { .. }));
    assert_has!(error, "functions and views", "run `migrate`");
    let check = ReplayCheck::new(world.engine().register::<script>()).await.unwrap();
    assert_eq!(check.database().await.unwrap().fit, 0);

    join_all((0..4).map(|_| world.client())).await;
    assert_has!(blame(&world).await, "its worker died 6 times");
    let after = writers(&world).await;
    let replaced: Vec<_> = after.difference(&before).filter_map(|it| it.split(' ').next()).collect();
    assert_eq!(replaced, ["blame", "departed", "note_pass", "records_of", "requeue_held", "requeue_runs"]);
    let _engine = world.engine().auto_migrate(false).launch().await.unwrap();
}

#[tokio::test]
async fn an_older_build_runs_on_newer_routines_and_does_not_put_its_own_back() {
    let later = another_builds_sql(IN_FUNCTION, "later %s").await;
    let with_a_migration = "INSERT INTO durable.migrations (version, breaking) VALUES (1000, false)";
    // Either the schema has had this build's routines, or it was made by a later release.
    for history in [[&*durable::migration_sql("durable").unwrap(), &later], [&later, with_a_migration]] {
        let world = World::plain().await;
        for sql in history {
            world.sql(sql).await;
        }
        world.sql(&durable::migration_sql("durable").unwrap()).await;
        let _client = world.engine().auto_migrate(false).launch().await.unwrap();
        let engine = world.worker::<script>().await;
        assert_eq!(soon(script::start(&engine, "r", "a tx".into()).await.unwrap().result()).await.unwrap(), "a tx");
        assert_has!(blame(&world).await, "later 6");
    }
}

#[tokio::test]
async fn a_boot_on_a_current_schema_is_one_read() {
    let world = World::new().await;
    world.engine().migrate().await.unwrap();
    let link = Proxy::to(world.url()).await;
    link.record();
    let _client = world.engine_on(link.pool()).launch().await.unwrap();
    let digest =
        world.texts("SELECT routine_sets[1] FROM durable.migrations ORDER BY version DESC LIMIT 1").await.remove(0);
    assert_eq!((link.requests_with(&*digest), link.requests_with("BEGIN")), (1, 0));
}

#[tokio::test]
async fn a_transaction_that_has_read_a_view_delays_a_migration_and_no_run() {
    let world = World::plain().await;
    let engine = world.worker::<script>().await;
    let mut report = world.pool.begin().await.unwrap();
    report.execute("SELECT FROM durable.actions").await.unwrap();

    // This replaces the views that claims read, and then waits for the one that the report holds.
    let later = another_builds_sql(IN_VIEW, "reason, acted_at, 1 AS added FROM durable.interventions").await;
    let later = later.replace("VIEW durable.misfits AS", "VIEW durable.misfits AS -- edited");
    let meanwhile = async {
        let asleep = "pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'";
        world.until_any(asleep).await;
        world.sql("SELECT durable.enqueue_workflow('script', '{\"labels\": \"a tx\"}', 'r')").await;
        assert_eq!(soon(script::handle(&engine, "r").result()).await.unwrap(), "a tx");
        assert_eq!(world.count("durable.migrations WHERE 'another build' = ANY (routine_sets)").await, 0);
        report.commit().await.unwrap();
    };
    soon(async { tokio::join!(world.sql(&later), meanwhile) }).await;
    assert_eq!(world.count("durable.actions WHERE added = 1").await, 0);
}

#[tokio::test]
async fn a_migration_that_is_kept_out_names_the_transaction_in_its_way() {
    let world = World::plain().await;
    world.engine().migrate().await.unwrap();
    let mut report = world.pool.begin().await.unwrap();
    let backend: i32 = sqlx::query_scalar("SELECT pg_backend_pid() FROM (SELECT count(*) FROM durable.actions) a")
        .fetch_one(&mut *report)
        .await
        .unwrap();
    let later = another_builds_sql(IN_VIEW, "reason, acted_at, 1 AS added FROM durable.interventions").await;
    let later = later.replace("IF tries = 12 THEN", "IF tries = 2 THEN");
    let error = world.pool.execute(AssertSqlSafe(later)).await.unwrap_err();
    assert_has!(error, "cannot be migrated", &format!("backend {backend}, and has used durable.actions"));
}

#[tokio::test]
async fn a_migration_commits_without_another_word_from_its_process() {
    let world = World::plain().await;
    let link = Proxy::to(world.url()).await;
    link.record();
    world.engine_on(link.pool()).migrate().await.unwrap();
    assert_eq!((link.requests_with("DO $migrate$"), link.requests_with("COMMIT\0")), (1, 0));
}

#[tokio::test]
async fn a_migration_leaves_its_callers_settings_as_they_were() {
    let world = World::plain().await;
    let mut tx = world.pool.begin().await.unwrap();
    tx.execute("SET LOCAL lock_timeout = '7s'; SET LOCAL search_path = public").await.unwrap();
    tx.execute(AssertSqlSafe(durable::migration_sql("durable").unwrap())).await.unwrap();
    let settings =
        sqlx::query_scalar("SELECT current_setting('lock_timeout') || ' ' || current_setting('search_path')");
    assert_eq!(settings.fetch_one(&mut *tx).await.ok(), Some("7s public".to_owned()));
}

#[tokio::test]
async fn nothing_of_the_applications_is_replaced_in_a_schema_that_it_shares() {
    let world = World::plain().await;
    world
        .sql(
            "CREATE FUNCTION public.now() RETURNS timestamptz LANGUAGE sql RETURN 'epoch'::timestamptz;
             CREATE VIEW public.letters AS SELECT 'theirs' AS whose; CREATE TABLE public.distribution (region text)",
        )
        .await;
    assert_has!(world.engine().schema("public").migrate().await.unwrap_err(), "\"now\" already exists");
    world.sql("DROP FUNCTION public.now()").await;
    let engine = world.engine().schema("public").register::<script>().launch().await.unwrap();
    assert_eq!(soon(script::start(&engine, "r", "a tx".into()).await.unwrap().result()).await.unwrap(), "a tx");
    assert_eq!(world.texts("SELECT whose FROM letters").await, ["theirs"]);
}

#[tokio::test]
async fn the_test_kit_keeps_its_clock_through_an_upgrade() {
    let world = World::plain().await;
    let kit = Kit::launch(world.engine().register::<script>()).await.unwrap();
    kit.jump_to(std::time::UNIX_EPOCH).await.unwrap();
    kit.engine().shutdown().await;
    world.sql("UPDATE durable.migrations SET routine_sets = NULL, routine_files = NULL").await;
    let kit = Kit::launch(world.engine().register::<script>()).await.unwrap();
    assert!(kit.now().await.unwrap() < std::time::UNIX_EPOCH + std::time::Duration::from_hours(1));
}

pub fn texts_under(folder: &str) -> Vec<String> {
    fn under(path: &Path) -> Vec<String> {
        match path.is_dir() {
            true => path.read_dir().unwrap().flat_map(|entry| under(&entry.unwrap().path())).collect(),
            false => vec![std::fs::read_to_string(path).unwrap()],
        }
    }
    under(&Path::new(env!("CARGO_MANIFEST_DIR")).join("durable/sql").join(folder))
}

/// The kind and the name of each object that the files of this folder create.
pub fn created_in(folder: &str) -> Vec<(String, String)> {
    let text = texts_under(folder).concat();
    let objects = text.lines().filter_map(|line| {
        let definition = line.strip_prefix("CREATE ")?;
        let (kind, rest) =
            definition.trim_start_matches("OR REPLACE ").trim_start_matches("UNIQUE ").split_once(' ')?;
        Some((kind.to_owned(), rest.trim_start_matches("durable.").split(['(', ' ', ';']).next()?.to_owned()))
    });
    objects.collect()
}

#[test]
fn every_file_is_applied_and_every_routine_stands_once() {
    let statement = durable::migration_sql("durable").unwrap();
    for text in ["migrations", "routines", "citus/routines"].into_iter().flat_map(texts_under) {
        assert!(statement.contains(&text), "list this file in migration_sql.rs:\n{text}");
    }
    let is_routine = |(kind, _): &(String, String)| ["FUNCTION", "PROCEDURE", "VIEW"].contains(&kind.as_str());
    let (routines, tables) = (created_in("routines"), created_in("migrations"));
    assert!(routines.len() > 100 && routines.iter().all(is_routine), "{routines:?}");
    assert!(tables.len() > 30 && !tables.iter().any(is_routine), "{tables:?}");
    let mut names = BTreeSet::new();
    for (_, name) in routines {
        assert!(names.insert(name.clone()), "{name} is defined twice");
    }
}
