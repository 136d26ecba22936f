//! The records of actions on queues and schedules, the gauges, and a database that goes silent.

use std::time::Duration;

use durable::admin::{Action, Admin, Filter, ObstacleKind};
use durable::{Error, Status};
use metrics_util::debugging::DebuggingRecorder;
use support::proxy::Proxy;
use support::script::script;
use support::{World, eventually, soon, stall};

use super::{HOUR, by, errand, until_obstacles};
use crate::assert_has;

#[tokio::test]
async fn who_operated_a_queue_or_a_schedule_is_recorded_and_shown() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    let admin = engine.admin();
    engine.declare(errand::schedule("nightly", String::new()).cron("@yearly")).await.unwrap();
    engine.queue("other").pause().await.unwrap();
    engine.queue("mail").by(&by()).pause().await.unwrap();
    engine.queue("mail").pause().await.unwrap();
    let schedule = engine.schedule("nightly").by(&by());
    schedule.pause().await.unwrap();
    let id = schedule.trigger().await.unwrap();
    assert!(engine.schedule("missing").by(&by()).pause().await.is_err());

    let log = "SELECT concat_ws(' ', action, kind, name, subject, operator, reason) FROM durable.fleet_actions ORDER BY acted_at";
    let triggered = format!("trigger schedule nightly {id} on-call testing");
    let expected = [
        "pause queue other application",
        "pause queue mail on-call testing",
        "pause schedule nightly on-call testing",
        &triggered,
    ];
    assert_eq!(world.texts(log).await, expected);
    let mail = admin.queues().await.unwrap().into_iter().find(|queue| queue.name == "mail").unwrap();
    assert_has!(mail.last_action.unwrap(), "pause by on-call", "(testing)");
    assert_has!(admin.schedules().await.unwrap().remove(0).last_action.unwrap(), "trigger by on-call");
    errand::start(&engine, "r", String::new()).queue("mail").await.unwrap();
    assert_has!(until_obstacles(&admin, "r", &[ObstacleKind::QueuePaused]).await[0], "by on-call (testing)");
}

#[tokio::test]
async fn only_the_last_thousand_actions_on_one_queue_are_kept() {
    let world = World::new().await;
    let engine = world.client().await;
    engine.queue("other").pause().await.unwrap();
    world
        .sql(
            "INSERT INTO durable.fleet_interventions (id, kind, name, action, operator, acted_at)
             SELECT gen_random_uuid(), 'queue', 'mail', 'pause', n, now() - n * interval '1 day' FROM generate_series(1, 1000) n",
        )
        .await;
    engine.queue("mail").pause().await.unwrap();
    assert_eq!(
        (
            world.count("durable.fleet_actions").await,
            world.count("durable.fleet_actions WHERE operator = '1000'").await
        ),
        (1001, 0)
    );
}

async fn gauge(admin: &Admin, name: &str, workflow: &str) -> f64 {
    let mut gauges = admin.gauges().await.unwrap().into_iter();
    gauges.find(|it| it.name == name && it.workflow.as_deref().unwrap_or_default() == workflow).unwrap().value
}

#[tokio::test]
async fn the_gauges_give_the_backlog_and_what_is_stalled_unserved_or_paused() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    let admin = engine.admin();
    assert_eq!(gauge(&admin, "durable_backlog_runs", "errand").await, 0.0);
    stall(&errand::start(&engine, "stalled", "unstorable".to_owned()).await.unwrap()).await;
    errand::start(&engine, "asleep", "sleep".to_owned()).await.unwrap();
    world.until_suspended("asleep").await;
    admin.act("asleep", &Action::pause(), &by()).await.unwrap();
    script::start(&engine, "due", String::new()).await.unwrap();
    script::start(&engine, "delayed", String::new()).delay(HOUR).await.unwrap();
    world.sql("UPDATE durable.runs SET due_at = now() - interval '10 min' WHERE id = 'due'").await;

    for (name, of_errand, of_script) in
        [("backlog", 0.0, 1.0), ("stalled", 1.0, 0.0), ("unserved", 0.0, 2.0), ("paused", 1.0, 0.0)]
    {
        let name = format!("durable_{name}_runs");
        assert_eq!(
            (gauge(&admin, &name, "errand").await, gauge(&admin, &name, "script").await),
            (of_errand, of_script),
            "{name}"
        );
    }
    assert_eq!(gauge(&admin, "durable_oldest_due_seconds", "errand").await, 0.0);
    assert!((600.0..3600.0).contains(&gauge(&admin, "durable_oldest_due_seconds", "script").await));
    assert_eq!(gauge(&admin, "durable_live_workers", "").await, 1.0);
}

#[tokio::test]
async fn every_metric_has_a_unit_and_a_description_and_the_alert_rules_name_only_real_ones() {
    let recorder = DebuggingRecorder::new();
    let (snapshots, _recording) = (recorder.snapshotter(), metrics::set_default_local_recorder(&recorder));
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    soon(errand::start(&engine, "r", "a".to_owned()).await.unwrap().result()).await.unwrap();
    let reporting = tokio::spawn(engine.admin().report_gauges(Duration::from_millis(10)));
    let mut names = Vec::new();
    eventually(async || {
        for (key, unit, description, _) in snapshots.snapshot().into_vec() {
            assert!(unit.is_some() && description.is_some(), "{key:?}");
            names.push(key.key().name().to_owned());
        }
        names.iter().any(|name| name == "durable_gauges_age_seconds")
    })
    .await;
    reporting.abort();

    // These two are reported only once they have happened.
    names.extend(["durable_database_faults_total", "durable_leases_lost_total"].map(str::to_owned));
    let words = include_str!("../../../docs/alerts.yml").split(|c: char| !c.is_alphanumeric() && c != '_');
    let used: Vec<&str> = words.filter(|word| word.starts_with("durable_")).collect();
    assert!(used.len() > 5 && used.iter().all(|name| names.iter().any(|it| it == name)), "{used:?}");
}

#[tokio::test]
async fn a_database_that_goes_silent_is_an_error_and_a_slow_statement_is_not() {
    let world = World::plain().await;
    let link = Proxy::to(world.url()).await;
    let admin = world.engine_on(link.pool()).launch().await.unwrap().admin();
    let (filter, is_silent) = (Filter::new().status(Status::Failed), std::cell::Cell::new(false));

    // The first count is under way when the network goes silent, and the second begins afterwards.
    let mut lock = world.pool.begin().await.unwrap();
    sqlx::query("LOCK durable.runs").execute(&mut *lock).await.unwrap();
    let silence = async {
        world.until_any("pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'").await;
        world.let_pass("6 s").await;
        link.set_silent(true);
        is_silent.set(true);
        admin.count(&filter).await
    };
    let under_way = async {
        let counted = admin.count(&filter).await;
        assert!(is_silent.get(), "a statement that was only slow has failed");
        counted
    };
    let counts = soon(async { tokio::join!(under_way, silence) }).await;
    assert!(matches!(counts, (Err(Error::Database(_)), Err(Error::Database(_)))), "{counts:?}");
    lock.rollback().await.unwrap();
    link.set_silent(false);
    assert_eq!(soon(admin.count(&filter)).await.unwrap(), 0);
}
