//! The admin API.

mod actions;
mod bulk;
mod fleet;
mod fork;
mod listing;
mod long_runs;
mod pauses;
mod problems;
mod running;
mod story;

use std::time::Duration;

use durable::admin::{Admin, Obstacle, ObstacleKind, Operator};
use durable::{Attempt, Ctx, Failure, Signal, step, workflow};
use support::script::{plain, transact};
use support::{Outside, eventually};

pub const WORD: Signal<String> = Signal::new("word");
const HOUR: Duration = Duration::from_secs(3600);

/// Fails for as long as the gate `broken` is closed.
#[step(retries = 1, backoff = "1ms")]
async fn ship(#[state] outside: &Outside, #[attempt] attempt: &Attempt) -> Result<String, Failure> {
    if sqlx::query_scalar("SELECT EXISTS (SELECT FROM gates WHERE name = 'broken')").fetch_one(&outside.0).await? {
        return Err("the carrier is down".into());
    }
    outside.note(attempt, "ship").await?;
    Ok("shipped".to_owned())
}

#[step(retries = 1, backoff = "1h")]
async fn flaky() -> Result<String, Failure> {
    Err("not yet".into())
}

#[step(rate_limit = "limit")]
async fn metered() -> Result<String, Failure> {
    Ok("metered".to_owned())
}

#[step]
async fn unstorable() -> Result<String, Failure> {
    Ok("\0".to_owned())
}

/// Does what each word says, and gives the results.
#[workflow]
pub async fn errand(cx: &mut Ctx<'_>, plan: String) -> Result<String, Failure> {
    let mut done = Vec::new();
    for word in plan.split_whitespace() {
        done.push(match word {
            "ship" => ship(cx).await?,
            "flaky" => flaky(cx).await?,
            "metered" => metered(cx).await?,
            "unstorable" => unstorable(cx).await?,
            "tx" => transact(cx, word).await?,
            "own-id" => {
                let id = cx.workflow_id().to_owned();
                plain(cx, &id).await?
            }
            "sleep" => cx.sleep("long", HOUR).await.map(|()| "slept".to_owned())?,
            "receive" => cx.receive(WORD).await?,
            "briefly" => cx.receive(WORD).timeout(Duration::from_millis(50)).await?.unwrap_or("nothing".to_owned()),
            "undoable" => {
                cx.compensate("undo", |mut cx| async move { plain(&mut cx, "undo").await });
                continue;
            }
            "both" => {
                let (mut a, mut b) = (cx.branch("a"), cx.branch("b"));
                tokio::try_join!(plain(&mut a, "left"), plain(&mut b, "right")).map(|(a, b)| a + &b)?
            }
            _ if let Some(plan) = word.strip_prefix("child:") => errand::child(cx, plan.to_owned()).await?,
            _ if let Some(plan) = word.strip_prefix("beside:") => {
                let child = errand::child(cx, plan.to_owned()).start().await?;
                ship(cx).await? + &child.result(cx).await?
            }
            _ if let Some(plan) = word.strip_prefix("again:") => {
                return errand::continue_as_new(cx, plan.replace(',', " ")).await;
            }
            _ if let Some(message) = word.strip_prefix("fail:") => return Err(message.into()),
            _ => plain(cx, word).await?,
        });
    }
    Ok(done.join(" "))
}

fn by() -> Operator {
    Operator::new("on-call").because("testing")
}

/// Waits until these are all the reasons why the run is not running.
async fn until_obstacles(admin: &Admin, id: &str, kinds: &[ObstacleKind]) -> Vec<Obstacle> {
    let mut found = Vec::new();
    eventually(async || {
        let now = admin.story(id).await.unwrap().obstacles;
        if format!("{now:?}") != format!("{found:?}") {
            println!("{id}: {now:?}");
        }
        found = now;
        found.iter().map(|obstacle| obstacle.kind).eq(kinds.iter().copied())
    })
    .await;
    found
}
