//! The handlers that only read.

use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use serde::Deserialize;
use serde_json::json;
use uuid::Uuid;

use super::Dashboard;
use super::refusal::{Refusal, Reply};
use super::search::{self, Pairs};
use crate::admin::{
    Check, Filter, FleetAction, Gauge, Page, Payload, Problems, RunningStep, ScheduleInfo, StepFilter, StepPage, Story,
    WorkerInfo, WorkflowInfo,
};
use crate::{Error, History, Status};

const INTERVALS: u32 = 60;
const RUNS_PER_PAGE: usize = 50;

pub(super) async fn settings(State(Dashboard { admin, allows_actions }): State<Dashboard>) -> Reply {
    let (schema, size_limit) = (admin.engine().store().schema.name(), admin.engine().size_limit());
    let nodes_down = admin.engine().store().is_distributed().then(|| admin.nodes_down());
    Ok(Json(
        json!({ "allows_actions": allows_actions, "schema": schema, "size_limit": size_limit, "nodes_down": nodes_down }),
    ))
}

#[derive(Deserialize)]
pub(super) struct Window {
    minutes: u32,
}

pub(super) async fn overview(State(Dashboard { admin, .. }): State<Dashboard>, Query(window): Query<Window>) -> Reply {
    let activity = admin.activity(Duration::from_mins(window.minutes.into()) / INTERVALS, INTERVALS as usize).await?;
    let troubled = Filter::new().status(Status::Stalled).status(Status::Failed).stopped();
    let (troubled, unfinished) = (admin.list(&troubled, 8, None).await?.runs, admin.count_unfinished().await?);
    let (workers, unserved) = (admin.workers().await?, admin.unserved(&unfinished).await?);
    Ok(Json(
        json!({ "activity": activity, "unfinished": unfinished, "unserved": unserved, "troubled": troubled, "workers": workers }),
    ))
}

pub(super) async fn runs(State(Dashboard { admin, .. }): State<Dashboard>, Query(pairs): Query<Pairs>) -> Reply<Page> {
    let (filter, after) = search::parse(pairs)?;
    Ok(Json(admin.list(&filter, RUNS_PER_PAGE, after.as_ref()).await?))
}

pub(super) async fn problems(
    State(Dashboard { admin, .. }): State<Dashboard>,
    Query(pairs): Query<Pairs>,
) -> Reply<Problems> {
    Ok(Json(admin.problems(&search::parse(pairs)?.0).await?))
}

/// Names a run, or a part of one. An id may hold slashes and dots, which browsers and proxies would normalise in a
/// path, so it goes in the query string.
#[derive(Deserialize)]
pub(super) struct RunQuery {
    id: String,
    before: Option<u64>,
    step: Option<String>,
    message: Option<u64>,
    answer: Option<u64>,
    topic: Option<String>,
    result: Option<String>,
    failed: Option<String>,
    past: Option<Uuid>,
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
    let RunQuery { id, before, step, failed, past, .. } = query;
    Ok(Json(admin.steps(id, &StepFilter { text: step, is_failed: failed.is_some(), before, past_run: past }).await?))
}

pub(super) async fn export(
    State(Dashboard { admin, .. }): State<Dashboard>,
    Query(query): Query<RunQuery>,
) -> Reply<History> {
    Ok(Json(admin.export(query.id).await?))
}

pub(super) async fn payload(
    State(Dashboard { admin, .. }): State<Dashboard>,
    Query(query): Query<RunQuery>,
) -> Result<impl IntoResponse, Refusal> {
    let step = |key: String| {
        query.past.map_or_else(|| Payload::Step(key.clone()), |past| Payload::PastStep(past, key.clone()))
    };
    let which = query.step.map(step).or(query.message.map(Payload::Message));
    let which = which.or(query.answer.map(Payload::Answer)).or(query.topic.map(Payload::Progress));
    let which = which.or(query.result.map(|_| Payload::Result)).unwrap_or(Payload::Input);
    let json = admin.payload(&query.id, &which).await?;
    let json = json.ok_or_else(|| Refusal(StatusCode::NOT_FOUND, "there is no such value".to_owned()))?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json))
}

pub(super) async fn queues(State(Dashboard { admin, .. }): State<Dashboard>) -> Reply {
    let (queues, rates) = (admin.queues().await?, admin.rate_limits().await?);
    let queues: Vec<_> = queues.iter().map(|queue| json!({ "queue": queue, "limits": queue.limits() })).collect();
    let rates: Vec<_> = rates.iter().map(|rate| json!({ "name": rate.name, "limits": rate.limits() })).collect();
    Ok(Json(json!({ "queues": queues, "rate_limits": rates })))
}

pub(super) async fn workflows(State(Dashboard { admin, .. }): State<Dashboard>) -> Reply<Vec<WorkflowInfo>> {
    Ok(Json(admin.workflows().await?))
}

pub(super) async fn running(State(Dashboard { admin, .. }): State<Dashboard>) -> Reply<Vec<RunningStep>> {
    Ok(Json(admin.running().await?))
}

pub(super) async fn fleet_actions(State(Dashboard { admin, .. }): State<Dashboard>) -> Reply<Vec<FleetAction>> {
    Ok(Json(admin.fleet_actions().await?))
}

pub(super) async fn checkup(State(Dashboard { admin, .. }): State<Dashboard>) -> Reply<Vec<Check>> {
    Ok(Json(admin.checkup().await?))
}

pub(super) async fn metrics(State(Dashboard { admin, .. }): State<Dashboard>) -> Result<impl IntoResponse, Refusal> {
    Ok((
        [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        Gauge::exposition(&admin.engine().admin().gauges().await?),
    ))
}

pub(super) async fn schedules(State(Dashboard { admin, .. }): State<Dashboard>) -> Reply<Vec<ScheduleInfo>> {
    Ok(Json(admin.schedules().await?))
}

pub(super) async fn workers(State(Dashboard { admin, .. }): State<Dashboard>) -> Reply<Vec<WorkerInfo>> {
    Ok(Json(admin.workers().await?))
}
