//! The engine's own statements, when they keep failing or are too large for one statement.

use std::time::Duration;

use durable::{Attempt, Ctx, Engine, Failure, Signal, Status, step, workflow};
use support::proxy::{Failing, Proxy};
use support::script::script;
use support::{Outside, World, cancellation, eventually, soon, stall, until_status};

use super::{STALL_SOON, faults_shown};
use crate::assert_has;

const GO: Signal<()> = Signal::new("go");

#[workflow]
async fn waiter(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    cx.receive(GO).await
}

/// Starts this many children, which no worker serves, and waits.
#[workflow]
async fn parent(cx: &mut Ctx<'_>, children: u32) -> Result<(), Failure> {
    let start = |mut cx, _| async move { waiter::child(&mut cx).queue("unserved").start().await.map(drop) };
    cx.fan_out("child", 100, 0..children, |n| *n, start).await?;
    cx.receive(GO).await
}

/// Makes these writes fail with this code, for the rows that meet the condition.
pub async fn refuse(world: &World, writes: &str, condition: &str, sqlstate: &str) {
    let sql = format!(
        "CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'not this row' USING ERRCODE = '{sqlstate}'; END $$;
         CREATE TRIGGER refuse BEFORE {writes} FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION refuse()"
    );
    world.sql(&sql).await;
}

pub async fn accept_again(world: &World) {
    world.sql("DROP FUNCTION refuse CASCADE").await;
}

#[tokio::test]
async fn a_checkpoint_that_cannot_be_written_stalls_its_run_alone_and_says_that_the_step_has_run() {
    let world = World::plain().await;
    let engine = world.engine().register::<script>().stall_after(STALL_SOON).launch().await.unwrap();
    refuse(&world, "INSERT ON durable.checkpoints", "NEW.workflow_id = 'bad'", "53100").await;
    let bad = script::start(&engine, "bad", "a b".into()).await.unwrap();
    assert_eq!(soon(script::start(&engine, "good", "a b".into()).await.unwrap().result()).await.unwrap(), "a b");
    assert_has!(stall(&bad).await, "record the outcome of \"plain\"", "not this row", "has had its effect", "`supply`");

    accept_again(&world).await;
    bad.supply("plain", "supplied".to_owned()).await.unwrap();
    assert_eq!(soon(script::resume(&engine, "bad").await.unwrap().result()).await.unwrap(), "supplied b");
    assert_eq!(world.effects("bad").await, ["a", "b"]);
}

#[tokio::test]
async fn an_outage_or_a_locked_table_stalls_nothing_however_long_it_lasts() {
    for is_outage in [true, false] {
        let world = World::plain().await;
        let link = Proxy::to(world.url()).await;
        let engine = world.engine_on(link.pool()).register::<script>().stall_after(STALL_SOON).launch().await.unwrap();
        world.close("a").await;
        let run = script::start(&engine, "r", "a tx".into()).await.unwrap();
        world.until_effect("r", "a").await;

        let mut maintenance = world.pool.begin().await.unwrap();
        link.set_down(is_outage);
        if !is_outage {
            sqlx::query("LOCK durable.checkpoints IN SHARE MODE").execute(&mut *maintenance).await.unwrap();
        }
        world.open("a").await;
        eventually(async || !engine.health().await.is_good()).await;
        world.let_pass("1.5 s").await;
        link.set_down(false);
        maintenance.commit().await.unwrap();
        assert_eq!(soon(run.result()).await.unwrap(), "a tx");
        assert_eq!(world.effects("r").await, ["a", "tx", "in tx"]);
        eventually(async || engine.health().await.is_good()).await;
    }
}

#[tokio::test]
async fn a_worker_that_cannot_even_stall_a_run_is_unavailable() {
    let world = World::plain().await;
    let link = Proxy::to(world.url()).await;
    let engine = world.engine_on(link.pool()).register::<script>().stall_after(STALL_SOON).launch().await.unwrap();
    refuse(&world, "INSERT ON durable.results", "true", "P0001").await;
    link.fail(Some(Failing {
        statement: "SELECT durable.stall_held_run".into(),
        holding: "",
        sqlstate: Some("XX000"),
    }));
    let run = script::start(&engine, "r", "a".into()).await.unwrap();
    eventually(async || engine.health().await.to_string().contains("could not stall a run")).await;
    link.fail(None);
    assert_has!(stall(&run).await, "record the run's result", "not this row");
}

#[tokio::test]
async fn a_run_whose_row_is_locked_says_so_and_goes_on_afterwards() {
    let world = World::plain().await;
    let engine = world.engine().register::<script>().stall_after(STALL_SOON).launch().await.unwrap();
    world.close("a").await;
    let run = script::start(&engine, "r", "a".into()).await.unwrap();
    world.until_effect("r", "a").await;
    let mut forgotten = world.pool.begin().await.unwrap();
    sqlx::query("SELECT FROM durable.runs FOR UPDATE").execute(&mut *forgotten).await.unwrap();
    world.open("a").await;
    world.until_any("durable.faults WHERE tries > 420").await;
    assert_has!(faults_shown(&engine, "r").await[0], "has locked the run's row");
    forgotten.commit().await.unwrap();
    assert_eq!(soon(run.result()).await.unwrap(), "a");
}

#[tokio::test]
async fn a_wake_that_cannot_be_applied_stalls_its_run_and_delays_no_other() {
    let world = World::plain().await;
    let builder = world.engine().register::<waiter>().waiting_in_memory(0).stall_after(STALL_SOON);
    let engine = builder.launch().await.unwrap();
    let ids = ["a", "bad", "c"];
    for id in ids {
        waiter::start(&engine, id).await.unwrap();
        world.until_suspended(id).await;
    }
    refuse(&world, "UPDATE ON durable.runs", "NEW.id = 'bad' AND NEW.wakes > OLD.wakes", "57014").await;
    world.sql("SELECT durable.signal_workflow(id, 'go', 'null') FROM unnest('{a, bad, c}'::text[]) AS id").await;

    world.until_completed(2).await;
    let bad = waiter::handle(&engine, "bad");
    assert_has!(stall(&bad).await, "could not wake the run", "not this row");
    assert_has!(faults_shown(&engine, "bad").await[0], "wake the run");
    assert!(engine.health().await.is_good());
    accept_again(&world).await;
    soon(waiter::resume(&engine, "bad").await.unwrap().result()).await.unwrap();
    eventually(async || world.count("durable.deferred").await == 0).await;
}

#[tokio::test]
async fn the_wakes_of_a_locked_run_do_not_keep_later_ones_waiting() {
    let world = World::plain().await;
    let engine = world.engine().register::<waiter>().waiting_in_memory(0).launch().await.unwrap();
    for id in ["a", "b"] {
        waiter::start(&engine, id).await.unwrap();
        world.until_suspended(id).await;
    }
    let mut forgotten = world.pool.begin().await.unwrap();
    sqlx::query("SELECT FROM durable.runs WHERE id = 'a' FOR UPDATE").execute(&mut *forgotten).await.unwrap();
    world.sql("SELECT durable.signal_workflow('a', 'go', 'null') FROM generate_series(1, 1200)").await;
    waiter::handle(&engine, "b").signal(GO, ()).await.unwrap();
    soon(waiter::handle(&engine, "b").result()).await.unwrap();
}

#[tokio::test]
async fn a_schedule_that_cannot_fire_holds_up_no_other_and_is_reported() {
    let world = World::plain().await;
    let client = world.client().await;
    for name in ["bad", "good"] {
        let schedule = script::schedule(name, String::new()).cron("@yearly").missed(durable::Missed::Latest);
        client.declare(schedule).await.unwrap();
    }
    world.sql("UPDATE durable.timetables SET next_at = date_trunc('year', now() - interval '1 day', 'UTC')").await;
    refuse(&world, "INSERT ON durable.runs", "NEW.schedule = 'bad'", "25006").await;
    let _worker = world.worker::<script>().await;
    world.until_completed(1).await;
    let checks = client.admin().checkup().await.unwrap();
    assert_has!(checks.iter().find(|check| check.name == "overdue schedules").unwrap().detail, "[\"bad\"]");
    accept_again(&world).await;
    world.until_completed(2).await;
}

#[tokio::test]
async fn a_long_run_whose_workers_die_is_stalled_only_if_it_records_nothing_in_between() {
    let world = World::plain().await;
    let client = world.client().await;
    reader::start(&client, "r", 1_200, 1, false).await.unwrap();
    let first = reader_on(&world, world.new_pool(4)).await;
    world.until_any("durable.runs WHERE awaits LIKE '%@receive%'").await;
    first.shutdown().await;
    let crash = async |is_monitored: bool| {
        let held = "status = 'running', worker = 1, token = nextval('durable.tokens'), due_at = NULL";
        world.sql(&format!("UPDATE durable.runs SET {held}, on_trial = {is_monitored}; SELECT durable.requeue_runs('{{1}}', true, 2, 6)")).await;
    };
    for is_monitored in [false, false, true, true, true] {
        crash(is_monitored).await;
    }
    assert_eq!(world.all::<i16>("SELECT crashes FROM durable.runs").await, [5]);

    // It receives the signal, and is then held up as it finishes.
    refuse(&world, "INSERT ON durable.results", "true", "P0001").await;
    reader::handle(&client, "r").signal(GO, ()).await.unwrap();
    let _second = reader_on(&world, world.new_pool(4)).await;
    world.until_any("durable.runs WHERE crashes = 0 AND status = 'running'").await;
}

/// The most rows of this table that any one transaction has inserted.
async fn largest_commit(world: &World, rows: &str) -> i64 {
    world.all(&format!("SELECT count(*) FROM {rows} GROUP BY xmin::text ORDER BY 1 DESC LIMIT 1")).await[0]
}

#[tokio::test]
async fn any_number_of_children_are_cancelled_or_terminated_a_batch_at_a_time() {
    let world = World::plain().await;
    let engine = world.engine().register::<parent>().launch().await.unwrap();
    for (id, name) in [("cancelled", "@cancel"), ("terminated", "@terminate")] {
        let run = parent::start(&engine, id, 900).await.unwrap();
        until_status(&run, Status::Waiting).await;
        if id == "cancelled" { run.cancel() } else { run.terminate() }.await.unwrap();
        cancellation(&run).await;
        let told = format!(
            "durable.runs r WHERE parent_id = '{id}' AND EXISTS (SELECT FROM durable.messages WHERE workflow_id = r.id)"
        );
        eventually(async || world.count(&told).await == 900).await;
        assert!(largest_commit(&world, &format!("durable.messages WHERE name = '{name}'")).await <= 256);
    }
    eventually(async || {
        world.count("durable.workflows WHERE parent_id = 'terminated' AND status = 'cancelled'").await == 900
    })
    .await;
}

#[tokio::test]
async fn a_cancellation_that_is_still_being_passed_on_spares_the_children_that_start_afterwards() {
    #[workflow]
    async fn recovering(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let start = |mut cx, _| async move { waiter::child(&mut cx).queue("unserved").start().await.map(drop) };
        cx.fan_out("child", 100, 0..150, |n| *n, start).await?;
        let _ = cx.receive(GO).await;
        waiter::child(&mut cx.branch("later")).queue("unserved").await
    }

    let world = World::plain().await;
    let engine = world.worker::<recovering>().await;
    refuse(&world, "DELETE ON durable.deferred", "true", "P0001").await;
    let run = recovering::start(&engine, "r").await.unwrap();
    until_status(&run, Status::Waiting).await;
    run.cancel().await.unwrap();
    world.until_any("durable.runs WHERE id LIKE '%/later/%'").await;
    accept_again(&world).await;
    eventually(async || world.count("durable.deferred").await == 0).await;
    let cancelled = "durable.messages WHERE name = '@cancel' AND workflow_id LIKE";
    assert_eq!(
        (
            world.count(&format!("{cancelled} '%/child/%'")).await,
            world.count(&format!("{cancelled} '%/later/%'")).await
        ),
        (150, 0)
    );
}

#[step(retries = 1, backoff = "1ms")]
async fn page(
    #[state] outside: &Outside,
    #[attempt] attempt: &Attempt,
    bytes: usize,
    fails_once: bool,
) -> Result<String, Failure> {
    if fails_once && attempt.number() == 1 {
        return Err("not yet".into());
    } else if bytes > 1 {
        outside.note(attempt, "page").await?;
    }
    Ok("x".repeat(bytes))
}

#[workflow]
async fn reader(cx: &mut Ctx<'_>, pages: u32, bytes: usize, continues: bool) -> Result<usize, Failure> {
    let read =
        cx.fan_out("page", 100, 0..pages, |n| *n, |mut cx, n| async move { page(&mut cx, bytes, n % 4 == 0).await });
    let total = read.await?.into_iter().flatten().map(|page| page.len()).sum();
    cx.receive(GO).await?;
    if continues { reader::continue_as_new(cx, 3, 1, false).await } else { Ok(total) }
}

async fn reader_on(world: &World, pool: sqlx::PgPool) -> Engine {
    world.engine_on(pool).register::<reader>().launch().await.unwrap()
}

#[tokio::test]
async fn a_history_is_loaded_in_pages_by_rows_and_by_bytes() {
    for (pages, bytes, fewest_statements) in [(2_500, 1, 3), (8, 600_000, 4)] {
        let world = World::plain().await;
        let first = reader_on(&world, world.new_pool(4)).await;
        let run = reader::start(&first, "r", pages, bytes, false).await.unwrap();
        world.until_any("durable.runs WHERE awaits LIKE '%@receive%'").await;
        first.shutdown().await;

        let link = Proxy::to(world.url()).await;
        link.record();
        run.signal(GO, ()).await.unwrap();
        let _second = reader_on(&world, link.pool()).await;
        assert_eq!(soon(run.result()).await.unwrap(), pages as usize * bytes);
        assert!(link.executions_of("read_history_page") >= fewest_statements);
        assert!(world.times("r", "page").await <= 8);
    }
}

#[tokio::test]
async fn a_long_history_is_deleted_after_its_run_has_continued_or_gone() {
    let world = World::plain().await;
    let engine = reader_on(&world, world.new_pool(4)).await;
    refuse(&world, "DELETE ON durable.checkpoints", "true", "57014").await;
    let continued = reader::start(&engine, "continued", 1_500, 1, true).await.unwrap();
    let deleted = reader::start(&engine, "deleted", 1_500, 1, false).await.unwrap();
    for run in [&continued, &continued, &deleted] {
        run.signal(GO, ()).await.unwrap();
    }
    assert_eq!((soon(continued.result()).await.unwrap(), soon(deleted.result()).await.unwrap()), (3, 1_500));
    deleted.delete().await.unwrap();

    // A new run with the id sees nothing of the rows that are still there.
    let again = reader::start(&engine, "deleted", 2, 1, false).await.unwrap();
    again.signal(GO, ()).await.unwrap();
    assert_eq!(soon(again.result()).await.unwrap(), 2);
    accept_again(&world).await;
    eventually(async || world.count("durable.deferred WHERE kind <> 'keys'").await == 0).await;
    let left = ["checkpoints", "failed_attempts", "messages"]
        .map(async |table| world.count(&format!("durable.{table}")).await);
    assert_eq!(futures_util::future::join_all(left).await, [4 + 3, 1 + 1, 2 + 1]);
}

#[tokio::test]
async fn a_cancellation_of_more_waits_than_fit_one_statement_is_one_commit() {
    #[workflow]
    async fn crowd(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        cx.fan_out("wait", 700, 0..700, |n| *n, |mut cx, _| async move { cx.receive(GO).await }).await.map(drop)
    }
    let world = World::plain().await;
    let link = Proxy::to(world.url()).await;
    let engine = world.engine_on(link.pool()).register::<crowd>().launch().await.unwrap();
    let run = crowd::start(&engine, "r").await.unwrap();
    until_status(&run, Status::Waiting).await;
    link.record();
    run.cancel().await.unwrap();
    cancellation(&run).await;
    assert!(link.executions_of("write_checkpoints") >= 4);
    assert_eq!(largest_commit(&world, "durable.checkpoints").await, 700);
}

#[tokio::test]
async fn a_cancellation_reaches_a_step_that_retries_without_a_pause() {
    #[step(retries = 1_000_000)]
    async fn hammer(#[state] outside: &Outside, #[attempt] attempt: &Attempt) -> Result<(), Failure> {
        outside.note(attempt, "call").await?;
        Err(Failure::retry_after(Duration::ZERO, "too many requests"))
    }
    #[workflow]
    async fn hammering(cx: &mut Ctx<'_>) -> Result<(), Failure> {
        hammer(cx).await
    }
    let world = World::new().await;
    let engine = world.worker::<hammering>().await;
    let run = hammering::start(&engine, "r").await.unwrap();
    world.until_times("r", "call", 3).await;
    run.cancel().await.unwrap();
    cancellation(&run).await;
}
