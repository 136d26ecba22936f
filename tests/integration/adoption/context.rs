//! The value that a run is given at its start.

use std::time::Duration;

use durable::admin::{Action, Operator};
use durable::{Attempt, Ctx, Error, Failure, RoundTrip, step, tx_step, workflow};
use serde::{Deserialize, Serialize};
use support::{World, stall};

use super::{GO, finished, forgetful, output};
use crate::assert_has;

#[derive(Serialize, Deserialize, RoundTrip)]
struct Caller {
    tenant: String,
}

fn caller(tenant: &str) -> Caller {
    Caller { tenant: tenant.to_owned() }
}

#[step]
async fn required(#[context] caller: &Caller) -> Result<String, Failure> {
    Ok(caller.tenant.clone())
}

#[tx_step]
async fn optional(_tx: &mut sqlx::PgConnection, #[context] caller: Option<&Caller>) -> Result<String, Failure> {
    Ok(caller.map_or("nobody", |caller| &caller.tenant).to_owned())
}

#[workflow]
async fn leaf(cx: &mut Ctx<'_>) -> Result<String, Failure> {
    optional(cx).await
}

#[workflow]
async fn family(cx: &mut Ctx<'_>, has_continued: bool) -> Result<Vec<String>, Failure> {
    if !has_continued {
        return family::continue_as_new(cx, true).await;
    }
    let children = [leaf::child(cx).await?, leaf::child(cx).context(caller("other")).await?];
    #[step(#[context] caller: &Caller, #[attempt] attempt)]
    let inline = [caller.tenant.clone(), attempt.context::<Caller>()?.unwrap().tenant];
    Ok([children, inline, [required(cx).await?, cx.context::<Caller>().unwrap().tenant]].concat())
}

#[tokio::test]
async fn the_context_reaches_steps_and_children_through_every_kind_of_start_and_a_fork() {
    let world = World::new().await;
    let engine = forgetful(world.engine()).register::<family>().register::<leaf>().launch().await.unwrap();
    let odd = "a \"quoted\" @run_context }";
    let (start, expected) =
        (|id| family::start(&engine, id, false).context(caller(odd)), [odd, "other", odd, odd, odd, odd]);
    assert_eq!(output(start("direct")).await, expected);
    assert_eq!(finished(&engine.start_all([start("bulk")]).await.unwrap()[0]).await, expected);
    let mut tx = world.pool.begin().await.unwrap();
    let run = start("in tx").in_tx(&mut tx).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(finished(&run).await, expected);

    engine.admin().act("direct", &Action::fork_as("inline", "fork"), &Operator::new("test")).await.unwrap();
    assert_eq!(finished(&family::handle(&engine, "fork")).await, expected);

    world.sql(r#"SELECT durable.enqueue_workflow('leaf', '{"@run_context": {"tenant": "sql"}}', 'sql')"#).await;
    assert_eq!(finished(&leaf::handle(&engine, "sql")).await, "sql");
    engine.declare(leaf::schedule("tick").every(Duration::from_secs(1)).context(caller("clock"))).await.unwrap();
    world.until_any("durable.workflows WHERE schedule = 'tick' AND output = '\"clock\"'").await;
    assert_eq!(output(leaf::start(&engine, "none")).await, "nobody");
}

#[tokio::test]
async fn a_repeated_start_conflicts_only_if_it_has_another_context() {
    #[derive(Serialize, Deserialize, RoundTrip)]
    struct Wider {
        tenant: String,
        #[serde(default)]
        is_admin: bool,
    }
    let world = World::new().await;
    let engine = world.client().await;
    let start = |id| leaf::start(&engine, id);
    assert!(start("r").context(caller("a")).await.unwrap().is_new());
    assert!(!start("r").context(caller("a")).await.unwrap().is_new());
    assert!(!start("r").context(Wider { tenant: "a".to_owned(), is_admin: false }).await.unwrap().is_new());
    assert!(matches!(start("r").context(caller("b")).await, Err(Error::Conflict { .. })));
    assert!(matches!(start("r").await, Err(Error::Conflict { .. })));
    start("older").await.unwrap();
    assert!(!start("older").context(caller("a")).await.unwrap().is_new());
    assert_has!(start("large").context(caller(&"x".repeat(20_000))).await.unwrap_err(), "context", "16384");
}

#[tokio::test]
async fn a_context_that_is_missing_or_does_not_decode_stalls_the_run_and_fails_no_step() {
    #[step(retries = 3)]
    async fn asks(#[attempt] attempt: &Attempt) -> anyhow::Result<String> {
        Ok(attempt.context::<Caller>()?.unwrap().tenant)
    }
    #[workflow]
    async fn reads(cx: &mut Ctx<'_>, way: u8) -> Result<String, Failure> {
        match way {
            0 => required(cx).await,
            1 => optional(cx).await,
            2 => asks(cx).await,
            _ if cx.context::<Caller>().is_none() => Ok("went on as if there were none".to_owned()),
            _ => cx.receive(GO).await.map(|()| String::new()),
        }
    }
    let world = World::new().await;
    let engine = world.worker::<reads>().await;
    assert_has!(
        stall(&reads::start(&engine, "none", 0).await.unwrap()).await,
        "step \"required\"",
        "Caller",
        "`Option`"
    );
    for way in 0..4 {
        let run = reads::start(&engine, way.to_string(), way).context(17).await.unwrap();
        assert_has!(stall(&run).await, "context does not decode", "Caller");
    }
    assert_eq!(world.count("durable.steps").await + world.count("durable.attempts").await, 0);
}
