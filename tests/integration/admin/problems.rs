//! Finding what has failed lately, and grouping it.

use std::time::SystemTime;

use durable::admin::{Action, Admin, Filter};
use durable::{Ctx, Engine, Failure, Status, step, workflow};
use support::{World, eventually, soon, stall};

use super::{WORD, by, errand};

async fn ids(admin: &Admin, filter: &Filter) -> Vec<String> {
    let (mut ids, mut after) = (Vec::new(), None);
    loop {
        let page = admin.list(filter, 2, after.as_ref()).await.unwrap();
        ids.extend(page.runs.into_iter().map(|run| run.id));
        after = page.next;
        if after.is_none() {
            assert_eq!(admin.count(filter).await.unwrap(), ids.len() as u64);
            return ids;
        }
    }
}

async fn stopped_at(engine: &Engine, id: &str) -> SystemTime {
    engine.admin().run(id).await.unwrap().stopped_at.unwrap().try_into().unwrap()
}

#[tokio::test]
async fn runs_are_found_and_ordered_by_when_they_finished_or_stalled() {
    let world = World::new().await;
    let engine = world.worker::<errand>().await;
    let plans = [
        ("r0", "fail:no"),
        ("r1", "unstorable"),
        ("r2", "a"),
        ("r3", "fail:no"),
        ("r4", "unstorable"),
        ("r5", "sleep"),
    ];
    for (id, plan) in plans {
        errand::start(&engine, id, format!("receive {plan}")).tag("odd", id.ends_with(['1', '3'])).await.unwrap();
    }
    // They stop in the opposite order to that in which they began.
    for (id, _) in plans[..5].iter().rev() {
        let run = errand::handle(&engine, *id);
        run.signal(WORD, String::new()).await.unwrap();
        let _ = soon(run.result()).await;
    }
    let (admin, troubled) = (engine.admin(), Filter::new().status(Status::Failed).status(Status::Stalled));
    assert_eq!(ids(&admin, &troubled).await, ["r4", "r3", "r1", "r0"]);
    assert_eq!(ids(&admin, &Filter::new().stopped()).await, ["r0", "r1", "r2", "r3", "r4"]);
    assert_eq!(ids(&admin, &troubled.clone().stopped().id_prefix("r")).await, ["r0", "r1", "r3", "r4"]);
    assert_eq!(ids(&admin, &troubled.clone().stopped().tag("odd", true)).await, ["r1", "r3"]);
    assert_eq!(ids(&admin, &troubled.clone().stopped_since(stopped_at(&engine, "r1").await)).await, ["r0", "r1"]);
    assert_eq!(ids(&admin, &troubled.clone().stopped_before(stopped_at(&engine, "r1").await)).await, ["r3", "r4"]);

    let before = stopped_at(&engine, "r4").await;
    admin.act("r4", &Action::resume(), &by()).await.unwrap();
    stall(&errand::handle(&engine, "r4")).await;
    assert!(stopped_at(&engine, "r4").await > before);
    assert_eq!(ids(&admin, &troubled.stopped()).await[0], "r4");
}

#[step(retries = 0)]
async fn charge(n: u32) -> Result<(), Failure> {
    match n % 10 {
        0..6 => Err(format!("the gateway answered 503 for ch_{n}x").into()),
        6 => Err(format!("the gateway answered 402 for ch_{n}x").into()),
        _ => Ok(()),
    }
}

#[step(retries = 0)]
async fn mail(n: u32) -> Result<String, Failure> {
    if n % 10 == 9 {
        Ok("\0".to_owned())
    } else {
        Err(format!("no mailbox \"user {}\"", char::from(b'a' + (n % 26) as u8)).into())
    }
}

#[workflow]
async fn sale(cx: &mut Ctx<'_>, n: u32) -> Result<String, Failure> {
    charge(&mut cx.branch(n.to_string()), n).await.map_err(|failure| failure.context(format!("order {n}")))?;
    mail(cx, n).await
}

#[tokio::test]
async fn many_failed_runs_read_as_a_few_problems_each_of_which_can_be_listed() {
    let world = World::new().await;
    let engine = world.worker::<sale>().await;
    let admin = engine.admin();
    engine.start_all((0..600).map(|n| sale::start(&engine, format!("s{n}"), n))).await.unwrap();
    eventually(async || world.count("durable.workflows WHERE stopped_at IS NOT NULL").await == 600).await;

    let found = admin.problems(&Filter::new()).await.unwrap();
    let mut problems: Vec<_> =
        found.problems.iter().map(|it| (it.runs, it.status.as_str(), it.step.as_deref(), &*it.cause)).collect();
    problems.sort();
    assert_eq!((problems[1].0, problems[1].1, found.is_partial), (60, "stalled", false), "{problems:?}");
    problems.remove(1);
    let expected = [
        (60, "failed", Some("charge"), "order …: the gateway answered 402 for …"),
        (120, "failed", Some("mail"), "no mailbox \"…\""),
        (360, "failed", Some("charge"), "order …: the gateway answered 503 for …"),
    ];
    assert_eq!(problems, expected);

    let of_mail = Filter::new().problem(&found.problems[1].key);
    let listed = admin.list(&of_mail, 1000, None).await.unwrap().runs;
    assert!(listed.len() == 120 && listed.iter().all(|run| run.id.ends_with(['7', '8'])), "{listed:?}");
    assert_eq!(admin.act_on(&of_mail, &Action::supply("mail", "\"sent\""), &by()).await.unwrap().done, 120);
    world.until_completed(120).await;
    assert_eq!(admin.problems(&Filter::new()).await.unwrap().problems.len(), 3);
}
