//! The handlers that act on many runs.
//!
//! The page makes a dry run piece by piece, so that it can show progress and give up at any time. The action itself runs in a task of this
//! process, and goes on if the page is closed. Its progress is in the database, where any process can read it and ask it to stop.

use axum::Json;
use serde::Deserialize;
use serde_json::json;
use uuid::Uuid;

use super::actions::RunAction;
use super::authorized::{Authorized, Change};
use super::refusal::Reply;
use super::search::{self, Pairs};
use crate::Error;
use crate::admin::{Action, Admin, Bulk, Cursor, Filter, Operator};

const RUNS_PER_DRY_RUN: usize = 100;

#[derive(Deserialize)]
pub(super) struct OnRuns {
    #[serde(flatten)]
    runs: Runs,
    /// The database's time at the first piece of the dry run. Runs that come to match the filter later are left out.
    as_of: Option<i64>,
    after: Option<String>,
    per_second: Option<u32>,
    #[serde(flatten)]
    action: RunAction,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Runs {
    Named { ids: Vec<String> },
    Matching { filter: Pairs },
}

impl Runs {
    /// The bulk action, and its filter if it has one.
    fn bulk(
        &self,
        admin: &Admin,
        as_of: i64,
        action: &Action,
        by: &Operator,
    ) -> Result<(Bulk<'static>, Option<Filter>), Error> {
        Ok(match self {
            Self::Named { ids } => (admin.act_on_ids(ids.clone(), action, by), None),
            Self::Matching { filter } => {
                let filter = search::parse(filter.clone())?.0.fixed_at(as_of);
                (admin.act_on(&filter, action, by), Some(filter))
            }
        })
    }
}

async fn time(admin: &Admin, given: Option<i64>) -> Result<i64, Error> {
    Ok(if let Some(time) = given { time } else { admin.engine().store().read_time().await? })
}

/// One piece of a dry run. The first also gives the number of runs.
pub(super) async fn dry_run(Authorized(admin, by): Authorized, Json(change): Json<Change<OnRuns>>) -> Reply {
    let (OnRuns { runs, as_of, after, action, .. }, by) = change.by(by);
    let (as_of, after) = (time(&admin, as_of).await?, after.map(|after| after.parse::<Cursor>()).transpose()?);
    let (bulk, filter) = runs.bulk(&admin, as_of, &action.into(), &by)?;
    let plan = bulk.dry_run(true).plan;
    plan.check()?;
    let (total, ids, next) = match (runs, filter) {
        (Runs::Named { ids }, _) => (Some(ids.len() as u64), ids, None),
        (_, filter) => {
            let filter = filter.unwrap_or_default();
            let total = if after.is_none() { Some(admin.count(&filter).await?) } else { None };
            let page = admin.list(&filter, RUNS_PER_DRY_RUN, after.as_ref()).await?;
            (total, page.runs.into_iter().map(|run| run.id).collect(), page.next)
        }
    };
    let mut outcomes = Vec::new();
    for id in ids {
        let outcome = plan.act_on_one(&id).await?;
        let repeats = outcome.steps.iter().filter(|step| step.had_succeeded).count();
        outcomes.push(json!({ "id": id, "refusal": outcome.refusal, "repeats": repeats }));
    }
    Ok(Json(json!({ "as_of": as_of, "total": total, "outcomes": outcomes, "next": next })))
}

pub(super) async fn begin(Authorized(admin, by): Authorized, Json(change): Json<Change<OnRuns>>) -> Reply {
    let (OnRuns { runs, as_of, per_second, action, .. }, by) = change.by(by);
    let (bulk, _) = runs.bulk(&admin, time(&admin, as_of).await?, &action.into(), &by)?;
    let mut bulk = per_second.into_iter().fold(bulk, Bulk::per_second);
    let id = bulk.plan.id();
    let is_repeat = admin.engine().store().find_fleet_action(id).await.map_err(Error::from)?.is_some();
    if !is_repeat {
        // It must not be recorded and then never carried out because the browser has gone.
        let (begun, has_begun) = tokio::sync::oneshot::channel();
        tokio::spawn(async move {
            let result = bulk.begin(id).await;
            let is_recorded = result.is_ok();
            let _ = begun.send(result);
            if is_recorded && let Err(error) = bulk.carry_out(id).await {
                tracing::warn!(%id, %error, "a bulk action has failed");
            }
        });
        has_begun.await.unwrap_or_else(|_| Err(sqlx::Error::WorkerCrashed.into()))?;
    }
    Ok(Json(json!({ "bulk_id": id, "is_repeat": is_repeat })))
}

#[derive(Deserialize)]
pub(super) struct Stop {
    id: Uuid,
}

pub(super) async fn stop(Authorized(admin, by): Authorized, Json(Stop { id }): Json<Stop>) -> Reply {
    admin.stop_bulk(id, &by).await?;
    Ok(Json(json!({})))
}
