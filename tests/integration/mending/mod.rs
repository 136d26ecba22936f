//! The rule for retrying, forking and supplying: an effect that succeeded is repeated only if the operator chose it, or it depends
//! on what they chose.

mod branches;
mod compensations;
pub mod operator;
mod random;
mod unfinished;

use durable::admin::{Action, Operator, Outcome};
use durable::{Attempt, Engine, Error, Failure, step};
use support::{Outside, World};

/// Fails for as long as the gate `broken <label>` is closed. Otherwise its effect is its label and its idempotency key, and it then
/// waits at the gate of its label.
#[step]
async fn pay(#[state] outside: &Outside, #[attempt] attempt: &Attempt, label: &str) -> Result<String, Failure> {
    let is_broken = sqlx::query_scalar("SELECT EXISTS (SELECT FROM gates WHERE name = 'broken ' || $1)").bind(label);
    if is_broken.fetch_one(&outside.0).await? {
        return Err(format!("{label} is broken").into());
    }
    outside.note(attempt, &format!("{label} under {}", attempt.idempotency_key())).await?;
    outside.pass(label).await?;
    Ok(label.to_owned())
}

/// The labels of the payments that the service has made, in any run, sorted. It makes one for each idempotency key.
async fn payments(world: &World) -> String {
    let sql =
        "SELECT split_part(what, ' under ', 1) COLLATE \"C\" FROM (SELECT DISTINCT what FROM effects) made ORDER BY 1";
    world.texts(sql).await.join(" ")
}

/// Carries out an action, after checking that its dry run lists the same.
async fn act(engine: &Engine, id: &str, action: Action) -> Outcome {
    let by = Operator::new("on-call");
    let foreseen = engine.admin().dry_run(id, &action, &by).await.unwrap();
    let outcome = engine.admin().act(id, &action, &by).await.unwrap();
    assert_eq!((&foreseen.steps, &foreseen.compensations), (&outcome.steps, &outcome.compensations));
    outcome
}

async fn refusal(engine: &Engine, id: &str, action: Action) -> String {
    match engine.admin().act(id, &action, &Operator::new("on-call")).await {
        Err(Error::Refused { reason, .. }) => reason,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

/// The keys of the steps that run again, sorted, with a `!` after each that had succeeded.
fn listed(outcome: &Outcome) -> String {
    let mut keys: Vec<_> =
        outcome.steps.iter().map(|it| it.key.clone() + if it.had_succeeded { "!" } else { "" }).collect();
    keys.sort();
    keys.join(" ")
}
