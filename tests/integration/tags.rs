//! Tags, from a start, from SQL and from the workflow, and finding runs by them.

use std::time::Duration;

use durable::admin::{Action, Filter, Operator, StepKind};
use durable::{Ctx, Engine, Error, Failure, Handle, Retention, Signal, Status, workflow};
use futures_util::future::join_all;
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};
use support::proxy::Proxy;
use support::script::plain;
use support::{World, cancellation, eventually, failure, soon, stall};

use crate::assert_has;
use crate::command::durable;
use crate::plans::{cost, quiet_world};

const GO: Signal<bool> = Signal::new("go");

/// Does what each word says. `key=value` sets a tag, and an unknown word is a step.
async fn follow(cx: &mut Ctx<'_>, plan: &str) -> Result<(), Failure> {
    for word in plan.split_whitespace() {
        match word {
            "wait" => drop(cx.receive(GO).await?),
            "briefly" => drop(cx.receive(GO).timeout(Duration::from_millis(1)).await?.ok_or("nothing came")?),
            "child" => order::child(cx, "own=1".to_owned()).tag("role", "child").await?,
            "bad-child" => order::child(cx, String::new()).tag("", "child").await?,
            "race" => {
                let branches: Vec<_> = (0..50).map(|n| (n, cx.branch(n))).collect();
                join_all(branches.into_iter().map(|(n, mut cx)| async move { cx.tag("last", n).await })).await;
            }
            _ if let Some(plan) = word.strip_prefix("then:") => {
                return order::continue_as_new(cx, plan.replace(',', " ")).await;
            }
            _ if let Some((key, value)) = word.split_once('=') => cx.tag(key, value).await,
            _ => drop(plain(cx, word).await?),
        }
    }
    Ok(())
}

#[workflow]
async fn order(cx: &mut Ctx<'_>, plan: String) -> Result<(), Failure> {
    follow(cx, &plan).await
}

fn start(engine: &Engine, id: &str, plan: &str) -> durable::Start<order> {
    order::start(engine, id, plan.to_owned())
}

/// The run's tags, on which both views must agree.
async fn tags(world: &World, id: &str) -> Value {
    let sql = format!(
        "SELECT jsonb_build_array(tags, (SELECT coalesce(jsonb_object_agg(key, value), '{{}}') FROM durable.tags WHERE workflow_id = '{id}'))::text
         FROM durable.workflows WHERE id = '{id}'"
    );
    let [column, rows]: [Value; 2] = serde_json::from_str(&world.texts(&sql).await[0]).unwrap();
    assert_eq!(column, rows);
    column
}

async fn tag_in_sql(world: &World, id: &str, tags: Value) {
    assert_eq!(world.all::<bool>(&format!("SELECT durable.tag_workflow('{id}', '{tags}')")).await, [true]);
}

async fn go(run: &Handle<order>) {
    run.signal(GO, true).await.unwrap();
    soon(run.result()).await.unwrap();
}

/// The ids in all the pages, which have two runs each.
async fn listed(engine: &Engine, filter: &Filter) -> Vec<String> {
    let (mut ids, mut after) = (Vec::new(), None);
    loop {
        let page = engine.admin().list(filter, 2, after.as_ref()).await.unwrap();
        ids.extend(page.runs.into_iter().map(|run| run.id));
        after = page.next;
        if after.is_none() {
            assert_eq!(engine.admin().count(filter).await.unwrap(), ids.len() as u64, "{filter:?}");
            return ids;
        }
    }
}

#[tokio::test]
async fn every_way_of_starting_tags_a_new_run_and_leaves_an_existing_one_alone() {
    let world = World::new().await;
    let (engine, by) = (world.client().await, Operator::new("test"));
    for customer in ["42", "43"] {
        let tagged = |id: &str| start(&engine, id, "").tag("customer", "none").tag("customer", customer).tag("é", "");
        tagged("alone").await.unwrap();
        tagged("debounced").debounce("key", Duration::from_secs(3600)).await.unwrap();
        tagged(&format!("key {customer}")).dedupe_key("key").await.unwrap();
        engine.start_all([start(&engine, "none", ""), tagged("all")]).await.unwrap();
        let mut tx = world.pool.begin().await.unwrap();
        tagged("tx").in_tx(&mut tx).await.unwrap();
        tx.commit().await.unwrap();
        engine.admin().start("order", "{}", &by).id("admin").tag("customer", customer).tag("é", "").await.unwrap();
        let given = json!({ "customer": customer, "é": "" });
        world.sql(&format!("SELECT durable.enqueue_workflow('order', '{{}}', 'sql', tags => '{given}')")).await;
    }
    for id in ["alone", "debounced", "key 42", "all", "tx", "admin", "sql"] {
        assert_eq!(tags(&world, id).await, json!({ "customer": "42", "é": "" }), "{id}");
    }
    assert_eq!(tags(&world, "none").await, json!({}));
    assert!(engine.admin().start("order", "{}", &by).await.unwrap().is_new);
}

#[tokio::test]
async fn a_child_has_its_own_tags_and_not_its_parents() {
    let world = World::new().await;
    let engine = world.worker::<order>().await;
    soon(start(&engine, "r", "child").tag("customer", 42).await.unwrap().result()).await.unwrap();
    let story = engine.admin().story("r").await.unwrap();
    assert_eq!(
        json!([story.run.tags, story.children[0].tags]),
        json!([{ "customer": "42" }, { "role": "child", "own": "1" }])
    );
    assert_eq!(listed(&engine, &Filter::new().tag("role", "child")).await, [&*story.children[0].id]);
    assert_has!(failure(&start(&engine, "bad", "bad-child").await.unwrap()).await, "tag's key", "empty");
}

#[tokio::test]
async fn a_workflows_tag_is_set_once_across_a_lost_reply_and_a_restart() {
    let world = World::new().await;
    let proxy = Proxy::to(world.url()).await;
    let first = world.engine_on(proxy.pool()).register::<order>().launch().await.unwrap();
    proxy.lose_reply_to("@tag:stage#2");
    start(&first, "r", "stage=picked stage=packed wait done=yes").tag("stage", "new").await.unwrap();
    world.until_any("durable.workflows WHERE status = 'waiting'").await;
    assert_eq!((tags(&world, "r").await, proxy.replies_lost()), (json!({ "stage": "packed" }), 1));
    assert_eq!(world.count("durable.tag_values").await, 1);
    first.shutdown().await;

    tag_in_sql(&world, "r", json!({ "stage": "held" })).await;
    let engine = world.worker::<order>().await;
    go(&order::handle(&engine, "r")).await;
    assert_eq!(tags(&world, "r").await, json!({ "stage": "held", "done": "yes" }));
    let steps = engine.admin().story("r").await.unwrap().steps;
    let values: Vec<_> = steps.iter().filter(|step| step.kind == StepKind::Value).map(|step| &step.name).collect();
    assert_eq!(values, ["tag:stage", "tag:stage#2", "tag:done"]);
}

#[tokio::test]
async fn tags_are_set_in_the_order_of_the_calls_whichever_branches_make_them() {
    let world = World::new().await;
    let engine = world.worker::<order>().await;
    soon(start(&engine, "r", "race").await.unwrap().result()).await.unwrap();
    let replaced =
        "SELECT output->>'was' FROM durable.steps WHERE output->>'was' IS NOT NULL ORDER BY (output->>'value')::int";
    assert_eq!(world.texts(replaced).await, (0..49).map(|n| n.to_string()).collect::<Vec<_>>());
    assert_eq!(tags(&world, "r").await, json!({ "last": "49" }));
}

#[tokio::test]
async fn a_cancellation_passes_a_tag_by_and_a_stale_worker_sets_none() {
    let world = World::new().await;
    let engine = world.worker::<order>().await;
    world.close("a").await;
    let run = start(&engine, "r", "a stage=closing wait").await.unwrap();
    world.until_effect("r", "a").await;
    let stale = "SELECT durable.tag_from('r', -1, '@tag:k', 'build', 9, 0, false, 'k', 'v')";
    assert_eq!(world.texts(stale).await, ["lost"]);
    run.cancel().await.unwrap();
    world.open("a").await;
    cancellation(&run).await;
    assert_eq!(tags(&world, "r").await, json!({ "stage": "closing" }));
}

#[workflow(name = "edited", strict)]
async fn before(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    follow(&mut cx.branch("one"), "a").await?;
    follow(cx, "b stage=packed c wait").await
}

#[workflow(name = "edited", strict)]
async fn after(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    follow(&mut cx.branch("one"), "stage=new owner=nobody size=1 size=2 source=edit a").await?;
    follow(cx, "b stage=packed c wait").await
}

#[tokio::test]
async fn a_late_tag_stalls_nothing_and_replaces_no_later_value() {
    let world = World::new().await;
    let old = world.engine().register::<before>().build_id("old").launch().await.unwrap();
    before::start(&old, "r").tag("source", "start").await.unwrap();
    world.until_any("durable.workflows WHERE status = 'waiting'").await;
    old.shutdown().await;
    tag_in_sql(&world, "r", json!({ "owner": "ada" })).await;

    let new = world.engine().register::<after>().build_id("new").launch().await.unwrap();
    let run = after::handle(&new, "r");
    run.signal(GO, true).await.unwrap();
    soon(run.result()).await.unwrap();
    assert_eq!(tags(&world, "r").await, json!({ "stage": "packed", "owner": "ada", "size": "2", "source": "edit" }));
    assert_eq!(world.effects("r").await, ["a", "b", "c"]);
}

#[tokio::test]
async fn tags_last_through_continuing_as_new_and_a_retry() {
    let world = World::new().await;
    let engine = world.worker::<order>().await;
    let run = start(&engine, "r", "round=1 first=yes then:round=2,briefly,end=yes").tag("customer", 42).await.unwrap();
    failure(&run).await;
    assert_eq!(tags(&world, "r").await, json!({ "customer": "42", "round": "2", "first": "yes" }));
    engine.shutdown().await;
    let run = order::handle(&world.client().await, "r");
    run.retry().await.unwrap();
    run.signal(GO, true).await.unwrap();
    let engine = world.worker::<order>().await;
    soon(run.result()).await.unwrap();
    assert_eq!(tags(&world, "r").await, json!({ "customer": "42", "round": "2", "first": "yes", "end": "yes" }));
    assert_eq!(listed(&engine, &Filter::new().tag("customer", 42).tag("end", "yes")).await, ["r"]);
}

#[tokio::test]
async fn a_fork_gets_the_tags_without_those_of_the_calls_that_it_repeats() {
    let world = World::new().await;
    let engine = world.worker::<order>().await;
    let plan = "stage=picked a stage=packed stage=sent size=big late=yes owner=bot b";
    soon(start(&engine, "r", plan).tag("size", "small").await.unwrap().result()).await.unwrap();
    engine.shutdown().await;
    tag_in_sql(&world, "r", json!({ "owner": "ada" })).await;
    let fork = Action::fork_as("plain", "fork");
    world.client().await.admin().act("r", &fork, &Operator::new("test")).await.unwrap();
    assert_eq!(tags(&world, "fork").await, json!({ "stage": "picked", "size": "small", "owner": "ada" }));
    assert_eq!(tags(&world, "r").await, json!({ "stage": "sent", "size": "big", "late": "yes", "owner": "ada" }));
}

#[tokio::test]
async fn tags_go_with_a_deleted_or_purged_run_even_if_they_commit_later() {
    let world = World::new().await;
    let client = world.client().await;
    let run = start(&client, "r", "wait").tag("k", "old").await.unwrap();
    let mut tx = world.pool.begin().await.unwrap();
    tx.execute("SELECT durable.tag_workflow('r', '{\"k\": \"late\"}')").await.unwrap();
    soon(run.delete()).await.unwrap();
    assert_eq!(world.count("durable.tag_values").await, 0);
    start(&client, "r", "wait").await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(tags(&world, "r").await, json!({}));
    assert_eq!(listed(&client, &Filter::new().tag("k", "late")).await, [""; 0]);

    start(&client, "purged", "a=1").tag("k", "v").await.unwrap();
    let retention = Retention::new().completed(Duration::from_millis(1));
    let _engine = world.engine().register::<order>().retention(retention).launch().await.unwrap();
    eventually(async || world.count("durable.workflows").await == 1 && world.count("durable.tag_values").await == 0)
        .await;
}

#[tokio::test]
async fn a_transaction_that_has_tagged_a_run_holds_up_neither_the_run_nor_another() {
    let world = World::new().await;
    let engine = world.worker::<order>().await;
    let run = start(&engine, "r", "wait stage=packed").tag("stage", "new").tag("gone", "soon").await.unwrap();
    let mut tx = world.pool.begin().await.unwrap();
    tx.execute("SELECT durable.tag_workflow('r', '{\"stage\": \"held\", \"by\": \"tx\", \"gone\": null}')")
        .await
        .unwrap();
    soon(tag_in_sql(&world, "r", json!({ "stage": "seen" }))).await;
    go(&run).await;
    assert_eq!(tags(&world, "r").await, json!({ "stage": "packed", "gone": "soon" }));
    tx.commit().await.unwrap();
    assert_eq!(tags(&world, "r").await, json!({ "stage": "packed", "by": "tx" }));
    eventually(async || world.count("durable.tag_values WHERE value IS NOT NULL").await == 2).await;
    assert_eq!(tags(&world, "r").await, json!({ "stage": "packed", "by": "tx" }));
    assert_eq!(world.all::<bool>("SELECT durable.tag_workflow('unknown', '{}')").await, [false]);
}

#[tokio::test]
async fn what_is_past_a_limit_is_refused_and_what_is_at_it_is_stored() {
    let world = World::new().await;
    let engine = world.worker::<order>().await;
    let noise = |bytes: usize| (0..bytes / 32).map(|_| uuid::Uuid::new_v4().simple().to_string()).collect::<String>();
    let many = |id: &str, plan: &str, tags: usize| {
        (0..tags).fold(start(&engine, id, plan), |start, n| start.tag(n.to_string(), n))
    };
    many(&noise(1024), "", 31).tag(noise(128), noise(256)).await.unwrap();
    assert_has!(many("r", "", 33).await.unwrap_err(), "33 tags", "limit is 32");
    let full = many("full", "0=changed one=more", 32).await.unwrap();
    assert_has!(stall(&full).await, "\"one\"", "33 tags", "limit is 32", "resume");

    let refusal = async |call: String| {
        let error = world.pool.execute(AssertSqlSafe(format!("SELECT durable.{call}"))).await.unwrap_err();
        assert_eq!(error.as_database_error().unwrap().code().unwrap(), "22023", "{error}");
        error.to_string()
    };
    let (long_key, long_value) = ("é".repeat(64) + "k", "é".repeat(128) + "v");
    for (key, value, why) in
        [("", "v", "key"), (&long_key, "v", "128"), ("a=b", "v", "\"=\""), ("k", &long_value, "256")]
    {
        let error = start(&engine, "r", "").tag(key, value).await.unwrap_err();
        assert!(matches!(error, Error::InvalidArgument { .. }));
        assert_has!(error, why);
        assert_has!(engine.admin().count(&Filter::new().tag(key, value)).await.unwrap_err(), why);
        let given = json!({ key: value });
        assert_has!(refusal(format!("enqueue_workflow('order', '{{}}', tags => '{given}')")).await, why);
        assert_has!(refusal(format!("tag_workflow('full', '{given}')")).await, why);
    }
    assert_has!(start(&engine, "r", "").tag("k", "\0").await.unwrap_err(), "NUL");
    for (given, why) in
        [("'[]'", "object"), ("NULL", "object"), ("'{\"0\": 1}'", "string"), ("'{\"k\": \"v\"}'", "33 tags")]
    {
        assert_has!(refusal(format!("tag_workflow('full', {given})")).await, why);
    }
    assert_has!(refusal("enqueue_workflow('order', '{}', tags => '{\"k\": null}')".to_owned()).await, "string");
    assert_has!(stall(&start(&engine, "long", &format!("k={long_value}")).await.unwrap()).await, "tag's value", "256");

    tag_in_sql(&world, "full", json!({ "1": null })).await;
    soon(order::resume(&engine, "full").await.unwrap().result()).await.unwrap();
    let tags = tags(&world, "full").await;
    assert_eq!(json!([tags["0"], tags["1"], tags["one"]]), json!(["changed", null, "more"]));
}

#[tokio::test]
async fn a_filter_by_tags_combines_with_the_others_in_pages_counts_and_bulk_actions() {
    let world = World::new().await;
    let engine = world.client().await;
    let id = |n: u32| format!("r{n:02}");
    let tagged = |n| start(&engine, &id(n), "").tag("half", n % 2).tag("third", n % 3).queue(format!("q{}", n % 5));
    // Runs that start together may have the same time.
    for numbers in [0..54, 54..60] {
        engine.start_all(numbers.map(tagged)).await.unwrap();
    }
    // No worker is there to delete the values that this supersedes.
    tag_in_sql(&world, "r00", json!({ "half": "moved" })).await;
    tag_in_sql(&world, "r58", json!({ "half": null })).await;
    let even = Filter::new().tag("half", 0);
    let newest = |step: u32| (1..58).rev().filter(|n| n % step == 0).map(id).collect::<Vec<_>>();
    assert_eq!(listed(&engine, &even).await, newest(2));
    assert_eq!(listed(&engine, &even.clone().tag("third", 0)).await, newest(6));
    assert_eq!(listed(&engine, &even.clone().tag("third", 0).queue("q0")).await, ["r30"]);
    assert_eq!(listed(&engine, &even.clone().id_prefix("r0")).await, ["r02", "r04", "r06", "r08"]);
    assert_eq!(listed(&engine, &even.clone().tag("third", 1).id_prefix("r1")).await, ["r10", "r16"]);
    assert_eq!(listed(&engine, &even.clone().tag("half", 1)).await, [""; 0]);
    assert_eq!(listed(&engine, &even.clone().status(Status::Failed)).await, [""; 0]);
    let since = engine.admin().run("r54").await.unwrap().created_at.as_microsecond();
    let since = std::time::UNIX_EPOCH + Duration::from_micros(since.unsigned_abs());
    assert_eq!(listed(&engine, &even.clone().created_since(since)).await, ["r56", "r54"]);

    // The second run loses its tag after it has been listed, while the action on the first waits for a lock.
    let mut tx = world.pool.begin().await.unwrap();
    tx.execute("SELECT FROM durable.runs WHERE id = 'r50' FOR UPDATE").await.unwrap();
    let bulk = engine.admin().act_on(&even.queue("q0"), &Action::terminate(), &Operator::new("test"));
    let meanwhile = async {
        world.until_any("durable.actions WHERE workflow_id = 'r50'").await;
        tag_in_sql(&world, "r40", json!({ "half": "spared" })).await;
        tx.rollback().await.unwrap();
    };
    let (tally, ()) = soon(async { tokio::join!(bulk.into_future(), meanwhile) }).await;
    assert_eq!(tally.map(|tally| (tally.done, tally.refused)).unwrap(), (4, 1));
    assert_eq!(listed(&engine, &Filter::new().status(Status::Cancelled)).await, ["r50", "r30", "r20", "r10"]);
}

#[tokio::test]
async fn the_command_and_the_dashboard_set_show_and_find_tags() {
    let world = World::new().await;
    let engine = world.client().await;
    start(&engine, "other", "").tag("customer", 43).await.unwrap();
    assert_eq!(durable(&world, "start order --id mine --tag customer=42 --tag note=a='\x1b[2J<b>").await.code, 0);
    let shown = durable(&world, "show mine").await.out;
    assert_has!(shown, "customer=42", "note=a='");
    assert!(!shown.contains('\x1b'), "{shown:?}");
    let page: Value = serde_json::from_str(&durable(&world, "list --json --tag customer=42").await.out).unwrap();
    assert_eq!(page["runs"][0]["tags"], json!({ "customer": "42", "note": "a='\x1b[2J<b>" }));
    assert_has!(durable(&world, "count --tag customer=42 --tag note=a='\x1b[2J<b>").await.out, "1 in all");
    assert_eq!(durable(&world, "list --tag customer").await.code, 2);

    let (client, url) = crate::dashboard::serve(durable::dashboard::Dashboard::new(&engine).router()).await;
    let get = async |path: &str| client.get(url.join(path).unwrap()).send().await.unwrap();
    let found: Value = serde_json::from_str(&get("api/runs?tag=customer%3D42").await.text().await.unwrap()).unwrap();
    assert_eq!(found, page);
    assert_has!(get("api/run?id=other").await.text().await.unwrap(), r#""tags":{"customer":"43"}"#);
    assert_has!(get("api/runs?tag=customer").await.text().await.unwrap(), "KEY=VALUE");

    assert_eq!(durable(&world, "delete --tag customer=42 --yes").await.code, 0);
    assert_eq!(listed(&engine, &Filter::new()).await, ["other"]);
}

#[tokio::test]
async fn a_page_by_tag_reads_few_rows_however_common_the_tag_is() {
    let world = quiet_world().await;
    let engine = world.client().await;
    world.sql("VACUUM ANALYZE").await;
    let mut lister = PgConnection::connect(world.url()).await.unwrap();
    let list = |statuses: &str, keys: &str, values: &str| {
        format!(
            "SELECT id FROM durable.newest_tagged_runs({statuses}, NULL, NULL, '-infinity', 'infinity', '', 10, '{{{keys}}}', '{{{values}}}')"
        )
    };
    let retag = |id: &str| format!("SELECT durable.tag_workflow('{id}', '{{\"env\": \"test\"}}')::text");
    // The connection makes its plans while the tables are nearly empty.
    start(&engine, "old", "").tag("env", "prod").tag("customer", 42).await.unwrap().terminate().await.unwrap();
    start(&engine, "first", "").await.unwrap();
    cost(&mut lister, &list("'{failed}'", "env", "prod")).await;
    cost(&mut lister, &retag("first")).await;
    let starts = (0..5_000).map(|n| start(&engine, &n.to_string(), "").tag("env", "prod").tag("customer", 100 + n));
    engine.start_all(starts).await.unwrap();

    let newest = "SELECT w.id FROM durable.tags t JOIN durable.workflows w ON w.id = t.workflow_id
                  WHERE t.key = 'env' AND t.value = 'prod' AND w.tags <> '{}' ORDER BY t.created_at DESC LIMIT 10";
    for is_analysed in [false, true] {
        let mut statements = vec![
            (list("NULL", "env", "prod"), 10),
            (list("NULL", "customer", "42"), 1),
            (list("NULL", "customer", "nobody"), 0),
            (list("NULL", "env, customer", "prod, 42"), 1),
            (list("'{cancelled}'", "env", "prod"), 1),
            (retag("7"), 1),
        ];
        if is_analysed {
            world.sql("ANALYZE").await;
            statements.push((newest.to_owned(), 10));
        }
        for (statement, rows) in statements {
            let (found, read) = cost(&mut lister, &statement).await;
            assert!(found.len() == rows && read < 150, "{statement}: {found:?} for {read} rows");
        }
    }
}

#[tokio::test]
async fn tags_are_set_and_found_across_shards() {
    let cluster = support::shards::Sharded::new().await;
    let engine = cluster.engine().register::<order>().launch().await.unwrap();
    let starts = ["a", "b"].map(|id| start(&engine, id, "wait child").tag("id", id).with_signal(GO, true));
    for run in engine.start_all(starts).await.unwrap() {
        assert!(run.is_new());
        soon(run.result()).await.unwrap();
    }
    assert_eq!(listed(&engine, &Filter::new().tag("id", "a").status(Status::Completed)).await, ["a"]);
    assert_eq!(listed(&engine, &Filter::new().tag("role", "child").tag("own", 1)).await.len(), 2);
}

#[tokio::test]
async fn an_upgrade_keeps_the_calls_the_grants_and_the_dependents_of_enqueue_workflow() {
    let db = durable::dev::Database::new().await.unwrap();
    let format_1 = include_str!("../fixtures/formats/1.sql");
    PgConnection::connect(db.url()).await.unwrap().execute(AssertSqlSafe(format_1)).await.unwrap();
    let world = World::as_it_is(db).await;
    world
        .sql(
            "REVOKE ALL ON FUNCTION durable.enqueue_workflow FROM PUBLIC;
             GRANT EXECUTE ON FUNCTION durable.enqueue_workflow TO pg_monitor WITH GRANT OPTION;
             CREATE FUNCTION public.theirs() RETURNS text RETURN durable.enqueue_workflow('w', '{}', 'bound')",
        )
        .await;
    let grants = "SELECT proacl::text FROM pg_proc WHERE proname = 'enqueue_workflow'";
    let before = world.texts(grants).await;
    let mut client = PgConnection::connect(world.url()).await.unwrap();
    let prepared = |id: &'static str| sqlx::query("SELECT durable.enqueue_workflow('w', '{}', $1)").bind(id);
    prepared("before").execute(&mut client).await.unwrap();

    world.engine().migrate().await.unwrap();
    assert_eq!(world.texts(grants).await, before);
    prepared("after").execute(&mut client).await.unwrap();
    let calls = "SELECT unnest(ARRAY[
        public.theirs(),
        durable.enqueue_workflow('w', '{}', 'all', 'q', NULL, NULL, 0, NULL, NULL, NULL, NULL, NULL),
        durable.enqueue_workflow(input => '{}', workflow => 'w', id => 'named'),
        durable.enqueue_workflow('w', '{}', 'tagged', tags => '{\"k\": \"v\"}')])";
    assert_eq!(world.texts(calls).await, ["bound", "all", "named", "tagged"]);
    assert_eq!(tags(&world, "tagged").await, json!({ "k": "v" }));
}
