//! The handlers that only read.

use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::json;

use super::Dashboard;
use super::refusal::{Refusal, Reply};
use crate::admin::{Cursor, Filter, Page, Payload, ScheduleInfo, StepPage, Story, Timestamp, WorkerInfo};
use crate::model::tags;
use crate::{Error, Status};

const INTERVALS: u32 = 60;
const RUNS_PER_PAGE: usize = 50;

pub(super) async fn settings(State(Dashboard { admin, allows_actions }): State<Dashboard>) -> Reply {
    Ok(Json(json!({ "allows_actions": allows_actions, "schema": admin.engine().store().schema.name() })))
}

#[derive(Deserialize)]
pub(super) struct Window {
    minutes: u32,
}

pub(super) async fn overview(State(Dashboard { admin, .. }): State<Dashboard>, Query(window): Query<Window>) -> Reply {
    let activity = admin.activity(Duration::from_mins(window.minutes.into()) / INTERVALS, INTERVALS as usize).await?;
    let troubled = Filter::new().status(Status::Stalled).status(Status::Failed);
    let (troubled, unfinished) = (admin.list(&troubled, 8, None).await?.runs, admin.count_unfinished().await?);
    let (workers, unserved) = (admin.workers().await?, admin.unserved(&unfinished).await?);
    Ok(Json(
        json!({ "activity": activity, "unfinished": unfinished, "unserved": unserved, "troubled": troubled, "workers": workers }),
    ))
}

#[derive(Deserialize)]
pub(super) struct Search {
    status: Option<Status>,
    workflow: Option<String>,
    queue: Option<String>,
    prefix: Option<String>,
    tag: Option<String>,
    since: Option<Timestamp>,
    after: Option<String>,
}

pub(super) async fn runs(
    State(Dashboard { admin, .. }): State<Dashboard>,
    Query(search): Query<Search>,
) -> Reply<Page> {
    let Search { status, workflow, queue, prefix, tag, since, after } = search;
    let since = since.map(|since| since.as_microsecond().max(0));
    let tags = Vec::from_iter(tag.as_deref().map(tags::parse).transpose()?);
    let filter =
        Filter { statuses: Vec::from_iter(status), workflow, queue, id_prefix: prefix, tags, since, before: None };
    let after = after.map(|after| after.parse::<Cursor>()).transpose()?;
    Ok(Json(admin.list(&filter, RUNS_PER_PAGE, after.as_ref()).await?))
}

/// Names a run, or a part of one. An id may hold slashes and dots, which browsers and proxies would normalise in a
/// path, so it goes in the query string.
#[derive(Deserialize)]
pub(super) struct RunQuery {
    id: String,
    before: Option<u64>,
    step: Option<String>,
    message: Option<u64>,
    result: Option<String>,
}

pub(super) async fn run(
    State(Dashboard { admin, .. }): State<Dashboard>,
    Query(query): Query<RunQuery>,
) -> Reply<Story> {
    match admin.story(&query.id).await {
        Err(error @ Error::NotFound { .. }) => Err(match admin.actions(&query.id).await?.pop() {
            Some(deletion) => Refusal(StatusCode::NOT_FOUND, format!("{error}: {}", deletion.as_deletion())),
            None => error.into(),
        }),
        story => Ok(Json(story?)),
    }
}

pub(super) async fn steps(
    State(Dashboard { admin, .. }): State<Dashboard>,
    Query(query): Query<RunQuery>,
) -> Reply<StepPage> {
    Ok(Json(admin.steps_before(&query.id, query.before.unwrap_or(u64::MAX)).await?))
}

pub(super) async fn payload(
    State(Dashboard { admin, .. }): State<Dashboard>,
    Query(query): Query<RunQuery>,
) -> Result<impl IntoResponse, Refusal> {
    let which = query.step.map(Payload::Step).or(query.message.map(Payload::Message));
    let which = which.or(query.result.map(|_| Payload::Result)).unwrap_or(Payload::Input);
    let json = admin.payload(&query.id, &which).await?;
    let json = json.ok_or_else(|| Refusal(StatusCode::NOT_FOUND, "there is no such value".to_owned()))?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json))
}

pub(super) async fn queues(State(Dashboard { admin, .. }): State<Dashboard>) -> Reply {
    let queues = admin.queues().await?;
    Ok(Json(queues.iter().map(|queue| json!({ "queue": queue, "limits": queue.limits() })).collect()))
}

pub(super) async fn schedules(State(Dashboard { admin, .. }): State<Dashboard>) -> Reply<Vec<ScheduleInfo>> {
    Ok(Json(admin.schedules().await?))
}

pub(super) async fn workers(State(Dashboard { admin, .. }): State<Dashboard>) -> Reply<Vec<WorkerInfo>> {
    Ok(Json(admin.workers().await?))
}
