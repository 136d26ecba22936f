use durable::History;
use support::proxy::Proxy;
use support::{World, failure, soon};
use tokio::io::{AsyncBufReadExt, BufReader};

use super::{command, durable, finish};
use crate::admin::errand;
use crate::assert_has;

#[tokio::test]
async fn an_order_that_was_charged_and_not_shipped_takes_one_look_and_one_command() {
    let world = World::plain().await;
    assert_has!(durable(&world, "list").await.fails(4), "run `migrate` first");
    assert_has!(durable(&world, "doctor").await.out, "problem  schema");
    durable(&world, "migrate").await.ok();
    let engine = world.worker::<errand>().await;
    world.close("broken").await;
    failure(&errand::start(&engine, "order-123", "charge ship".to_owned()).await.unwrap()).await;

    let shown = durable(&world, "show order-123").await.ok();
    assert_has!(
        shown,
        "order-123  errand  failed",
        "The step \"ship\" failed: the carrier is down",
        "attempt 2 failed"
    );
    assert!(!shown.contains("charge"));
    assert_has!(durable(&world, "show order-123 --payloads").await.ok(), "\"charge\"", "{\"plan\": \"charge ship\"}");
    assert_has!(durable(&world, "watch order-123").await.fails(1), "its status is failed");
    world.open("broken").await;
    assert_eq!(durable(&world, "retry order-123 --reason mended").await.ok(), "order-123  retried\n");
    assert_has!(durable(&world, "watch order-123").await.ok(), "attempt 3 completed");

    let story = durable(&world, "show order-123 --json").await.json();
    assert_eq!(
        [&story["status"], &story["actions"][0]["operator"], &story["actions"][0]["reason"]],
        ["completed", "on-call", "mended"]
    );
    assert_eq!(durable(&world, "payload order-123 --result").await.json(), "charge shipped");
    assert_eq!(
        serde_json::from_str::<History>(&durable(&world, "export -w errand").await.ok()).unwrap().id(),
        "order-123"
    );
    assert_has!(durable(&world, "retry order-123").await.fails(1), "has not failed");
    assert_eq!(durable(&world, "fork order-123 --from ship --new-id again").await.ok(), "order-123  forked as again\n");
    assert_has!(durable(&world, "delete order-123").await.fails(2), "Delete the completed run", "--yes");
    durable(&world, "delete order-123 --yes -r duplicate").await.ok();
    assert_has!(durable(&world, "show order-123").await.fails(3), "on-call deleted it at", "(duplicate)");
    assert_has!(durable(&world, "doctor").await.ok(), "ok  unserved runs");
}

#[tokio::test]
async fn work_on_many_runs_asks_first_and_reports_each() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    for n in 0..5 {
        durable(&world, &format!("start errand {{\"plan\":\"receive\"}} --id r{n} --priority -1")).await.ok();
    }
    let page = durable(&world, "list -n 3 --json").await.json();
    let rest = durable(&world, &format!("list --since 1h --after {}", page["next"].as_str().unwrap())).await.ok();
    assert_eq!(rest.lines().map(|line| &line[..2]).collect::<Vec<_>>(), ["ID", "r1", "r0"]);
    assert_eq!(durable(&world, "count --before 2000-01-01 --json").await.json()["total"], 0);

    assert_has!(durable(&world, "cancel").await.fails(2), "give a run's id, or a filter");
    assert_has!(durable(&world, "cancel r0 -p r").await.fails(2), "not both");
    assert_has!(durable(&world, "cancel -p r").await.fails(2), "Cancel 5 runs?");
    assert_has!(durable(&world, "cancel -p r --dry-run").await.ok(), "r4  would be asked to cancel");
    durable(&world, "terminate r0 r1 --yes").await.ok();
    let signalled = durable(&world, "signal -w errand word \"go\" --yes --rate 100").await;
    assert_has!(signalled.out, "r2  signalled", "r1  refused: it has finished as cancelled");
    assert_has!(signalled.fails(1), "3 done, 2 refused");
    world.until_completed(3).await;
    assert_has!(durable(&world, "count").await.ok(), "completed  3", "5 in all");

    engine.declare(errand::schedule("s", "a".to_owned()).cron("@yearly")).await.unwrap();
    for change in ["queues pause q", "schedules pause s", "schedules trigger s"] {
        durable(&world, change).await.ok();
    }
    assert_has!(durable(&world, "queues").await.ok(), "paused");
    assert_eq!(durable(&world, "schedules --json").await.json()[0]["paused"], true);
    let backfilled = durable(&world, "schedules backfill s --since 2020-01-01 --before 2022-01-01 -y").await.ok();
    assert_eq!(backfilled.lines().count(), 2);
    durable(&world, "schedules delete s -y").await.ok();
    assert_has!(durable(&world, "schedules trigger s --json").await.fails(3), "{\"error\":\"there is no schedule");
    assert_has!(durable(&world, "workers").await.ok(), "live", "errand");
    assert_has!(durable(&world, "start errnad").await.err, "No live worker knows the workflow \"errnad\"");
    assert_has!(durable(&world, "doctor").await.fails(1), "1 of 8 checks");
}

#[cfg(unix)]
#[tokio::test]
async fn on_a_terminal_only_a_yes_lets_it_act() {
    let world = World::new().await;
    world.worker::<errand>().await.shutdown().await;
    durable(&world, "start errand --id r0").await.ok();
    let answering = async |answer: &str| {
        let terminal = nix::pty::openpty(None, None).unwrap();
        nix::unistd::write(&terminal.master, answer.as_bytes()).unwrap();
        let ran = soon(command(world.url(), &["terminate", "-p", "r"]).stdin(terminal.slave).output()).await.unwrap();
        assert_has!(String::from_utf8(ran.stderr).unwrap(), "Terminate 1 run? [y/N]");
        (ran.status.code().unwrap(), world.count("durable.workflows WHERE status = 'cancelled'").await)
    };
    for answer in ["\n", "n\n", "yes please\n", "\x04"] {
        assert_eq!(answering(answer).await, (1, 0), "{answer:?}");
    }
    assert_eq!(answering("Y\n").await, (0, 1));
}

#[tokio::test]
async fn watching_a_filter_prints_its_counts_as_they_change() {
    let world = World::new().await;
    world.worker::<errand>().await.shutdown().await;
    durable(&world, "start errand --id a0").await.ok();
    let mut watcher = command(world.url(), &["watch", "-p", "a", "--every", "10ms", "--json"]).spawn().unwrap();
    let mut lines = BufReader::new(watcher.stdout.take().unwrap()).lines();
    let mut counts = async || {
        let line = soon(lines.next_line()).await.unwrap().unwrap();
        serde_json::from_str::<serde_json::Value>(&line).unwrap()["runs"].to_string()
    };
    assert_eq!(counts().await, r#"{"queued":1}"#);
    durable(&world, "start errand --id b0").await.ok();
    durable(&world, "terminate a0 --yes").await.ok();
    assert_eq!(counts().await, r#"{"cancelled":1}"#);
}

#[tokio::test]
async fn printed_sql_migrates_and_needs_no_database() {
    let world = World::new().await;
    world.sql(&finish(&mut command("", &["migrate", "--print", "--schema", "flows"]), b"").await.ok()).await;
    assert_eq!(durable(&world, "--schema flows count").await.ok(), "0 in all\n");
    assert_has!(finish(&mut command("", &["completions", "bash"]), b"").await.ok(), "terminate");
    assert_has!(finish(&mut command("", &["list"]), b"").await.fails(2), "DATABASE_URL");
}

#[tokio::test]
async fn it_sends_requests_and_completes_callbacks() {
    use crate::callbacks::{review, start};
    use crate::requests::counter;

    let world = World::new().await;
    let engine = world.engine().register::<counter>().register::<review>().launch().await.unwrap();
    counter::start(&engine, "c", 40).await.unwrap();
    assert_eq!(durable(&world, "request c add 2 --reason checking").await.json(), 42);
    assert_has!(durable(&world, "request c do \"refuse\"").await.fails(1), "the request was refused: not today");
    assert_has!(durable(&world, "request c other --wait 100ms").await.fails(1), "stays with the run");
    assert_has!(durable(&world, "show c").await.ok(), "checking", "add (request)");

    let ((approved, token), (failed, other)) =
        (start(&world, &engine, "a", "now").await, start(&world, &engine, "b", "now").await);
    assert_has!(durable(&world, &format!("complete {token} 7")).await.ok(), "is completed");
    assert_has!(durable(&world, &format!("complete {token} 8")).await.ok(), "already");
    assert_has!(durable(&world, "complete nonsense").await.fails(3), "no callback");
    durable(&world, &format!("complete {other} --fail away")).await.ok();
    assert_eq!((support::soon(approved.result()).await.unwrap(), failure(&failed).await.message()), (Some(7), "away"));
    assert_eq!(world.count("durable.actions WHERE action = 'complete' AND subject = '@callback:review'").await, 2);
}

#[tokio::test]
async fn a_fork_lists_its_steps_in_a_dry_run_and_before_it_acts() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    world.close("broken").await;
    failure(&errand::start(&engine, "r", "charge undoable ship".to_owned()).await.unwrap()).await;
    let listed = ["repeats plain", "tries again ship", "may compensate again with @undo:undo/plain"];
    assert_eq!(
        durable(&world, "fork r --from plain --dry-run").await.ok(),
        format!("r  would be forked as r-fork\n  {}\n", listed.join("\n  "))
    );
    let said = durable(&world, "fork --status failed --from plain").await.fails(2);
    assert_has!(said, listed[0], listed[1], listed[2], "and repeat 1 step that succeeded?");
}

#[tokio::test]
async fn the_reference_names_every_command_and_option() {
    let help = async |words: &[&str]| finish(&mut command("", &[words, &["--help"]].concat()), b"").await.ok();
    let (page, top) = (include_str!("../../../docs/command.md"), help(&[]).await);
    let commands =
        top.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    let commands: Vec<&str> = commands.filter(|name| *name != "help").collect();
    assert!(commands.len() > 20);
    let words: Vec<&str> = page.split(|c: char| !c.is_alphanumeric() && c != '-').collect();
    for name in commands {
        assert!(page.contains(&format!("`{name} ")) || page.contains(&format!("`{name}`")), "{name}");
        for option in help(&[name]).await.split_whitespace().filter(|word| word.starts_with("--") && *word != "--help")
        {
            assert!(words.contains(&option.trim_end_matches([',', '.'])), "{name} {option}");
        }
    }
}

#[tokio::test]
async fn it_logs_in_without_the_parameter_that_poolers_refuse() {
    let world = World::plain().await;
    let link = Proxy::to(world.url()).await;
    link.record();
    finish(&mut command(&link.url(), &["migrate"]), b"").await.ok();
    assert!(link.requests_with("client_encoding") > 0);
    assert_eq!(link.requests_with("extra_float_digits"), 0);
}

#[tokio::test]
async fn an_incident_is_grouped_paused_and_mended() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    world.close("broken").await;
    for id in ["r1", "r2"] {
        failure(&errand::start(&engine, id, "a ship".to_owned()).await.unwrap()).await;
    }
    assert_has!(durable(&world, "problems").await.ok(), "2     errand    failed  ship", "the carrier is down");
    let problem = durable(&world, "problems --json").await.json()["problems"][0]["key"].as_str().unwrap().to_owned();
    assert_eq!(durable(&world, "list --stopped-since 1h --json").await.json()["runs"][0]["id"], "r2");
    let failed_steps = durable(&world, "show r1 --failed --json").await.json()["steps"].clone();
    assert_eq!((failed_steps[0]["key"].as_str(), failed_steps.get(1)), (Some("ship"), None));

    durable(&world, "workflows pause errand --reason outage").await.ok();
    world.open("broken").await;
    durable(&world, &format!("retry --problem {problem} --yes --reason mended")).await.ok();
    assert_has!(durable(&world, "workflows").await.ok(), "errand    paused", "pause by on-call", "(outage)");
    assert_has!(
        durable(&world, "actions").await.ok(),
        "finished: 2 done and 0 refused of 2",
        "mended",
        "workflow errand"
    );
    assert_has!(
        durable(&world, "gauges").await.ok(),
        "# TYPE durable_backlog_runs gauge",
        "durable_backlog_runs{workflow=\"errand\"} 2\n"
    );
    assert_has!(durable(&world, "supply r1 shpi 1").await.fails(1), "you may mean \"ship\"");
    for said in ["r1  signalled\n", "r1  had been signalled\n"] {
        assert_eq!(durable(&world, "signal r1 word --dedupe-key once").await.ok(), said);
    }
    durable(&world, "tag stage=held r2").await.ok();
    durable(&world, "pause --tag stage=held --yes").await.ok();
    durable(&world, "workflows unpause errand").await.ok();
    world.until_completed(1).await;
    assert_has!(durable(&world, "list --paused").await.ok(), "r2  errand    queued, paused");

    world.close("hung").await;
    errand::start(&engine, "r3", "hung".to_owned()).await.unwrap();
    world.until_any("durable.running_steps").await;
    assert_has!(durable(&world, "running").await.ok(), "r3  errand    plain  1");
    assert_has!(durable(&world, "show r3").await.ok(), "attempt 1 running");
    assert_eq!(durable(&world, "interrupt r3").await.ok(), "r3  interrupted\n");
    world.until_times("r3", "hung", 2).await;
}

#[tokio::test]
async fn a_pause_of_a_name_that_nothing_uses_is_made_and_warned_of() {
    let world = World::new().await;
    support::script::script::start(&world.client().await, "r", String::new()).await.unwrap();
    for (subjects, used) in [("workflows", "script"), ("queues", "default")] {
        assert_eq!(durable(&world, &format!("{subjects} pause {used}")).await.err, "");
        let mistyped = durable(&world, &format!("{subjects} pause mistyped")).await;
        assert_has!(mistyped.err, "Check its name");
        assert_has!(mistyped.ok(), "is paused");
    }
}
