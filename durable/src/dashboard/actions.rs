//! The handlers that change runs, queues and schedules, and the check that a request may do so.

use std::time::Duration;

use axum::Json;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use serde::Deserialize;
use serde_json::json;

use super::Dashboard;
use super::refusal::{Refusal, Reply};
use crate::Error;
use crate::admin::{Action, Admin, Operator, Outcome};

/// How long the page waits for the answer to a request.
const LONGEST_REQUEST: Duration = Duration::from_secs(20);

/// Proof that the request may make changes. The handlers reach the engine only through this extractor, so none of
/// them can skip the check.
pub(super) struct Authorized(Admin, Operator);

impl FromRequestParts<Dashboard> for Authorized {
    type Rejection = Refusal;

    async fn from_request_parts(request: &mut Parts, dashboard: &Dashboard) -> Result<Self, Refusal> {
        let refuse = |why: &str| Err(Refusal(StatusCode::FORBIDDEN, why.to_owned()));
        if !dashboard.allows_actions {
            return refuse("this dashboard is read-only");
        } else if !is_same_origin(&request.headers) {
            return refuse("the request did not come from the dashboard's own page");
        }
        let operator = request.extensions.get::<Operator>().cloned();
        Ok(Self(dashboard.admin.clone(), operator.unwrap_or_else(|| Operator::new("dashboard"))))
    }
}

/// Guards against cross-site request forgery. A form cannot send our custom header, but another site's script can if
/// the application's CORS policy allows it, so the origin that the browser reports is checked too.
fn is_same_origin(headers: &HeaderMap) -> bool {
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    headers.contains_key("x-durable-action")
        && match (text("sec-fetch-site"), text(header::ORIGIN.as_str())) {
            (Some(site), _) => site == "same-origin",
            (None, Some(origin)) => origin.split_once("://").is_some_and(|(_, host)| Some(host) == text("host")),
            (None, None) => true,
        }
}

#[derive(Deserialize)]
pub(super) struct OnRun {
    id: String,
    reason: Option<String>,
    #[serde(default)]
    dry_run: bool,
    #[serde(flatten)]
    action: RunAction,
}

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
enum RunAction {
    Resume,
    Retry,
    Supply {
        key: String,
        json: String,
    },
    Fork {
        key: String,
        new_id: Option<String>,
        #[serde(default)]
        even_if_compensated: bool,
    },
    Signal {
        name: String,
        json: String,
    },
    Cancel,
    Terminate,
    Delete,
}

pub(super) async fn on_run(
    Authorized(admin, by): Authorized,
    Json(OnRun { id, reason, dry_run, action }): Json<OnRun>,
) -> Reply<Outcome> {
    let action = match action {
        RunAction::Resume => Action::resume(),
        RunAction::Retry => Action::retry(),
        RunAction::Supply { key, json } => Action::supply(key, json),
        RunAction::Fork { key, new_id, even_if_compensated } => {
            let fork = new_id.map_or_else(|| Action::fork(&key), |id| Action::fork_as(&key, id));
            if even_if_compensated { fork.even_if_compensated() } else { fork }
        }
        RunAction::Signal { name, json } => Action::signal(name, json),
        RunAction::Cancel => Action::cancel(),
        RunAction::Terminate => Action::terminate(),
        RunAction::Delete => Action::delete(),
    };
    let by = reason.into_iter().fold(by, Operator::because);
    Ok(Json(if dry_run { admin.dry_run(&id, &action, &by).await } else { admin.act(&id, &action, &by).await }?))
}

#[derive(Deserialize)]
pub(super) struct Request {
    id: String,
    name: String,
    json: String,
    reason: Option<String>,
}

/// Gives the answer as text, since a browser would round its numbers.
pub(super) async fn request(Authorized(admin, by): Authorized, Json(request): Json<Request>) -> Reply {
    let Request { id, name, json, reason } = request;
    let by = reason.into_iter().fold(by, Operator::because);
    match tokio::time::timeout(LONGEST_REQUEST, admin.request(&id, name, json, &by)).await {
        Ok(Err(Error::Failed(failure))) => {
            Err(Refusal(StatusCode::CONFLICT, format!("the request was refused: {failure:#}")))
        }
        Ok(answer) => Ok(Json(json!({ "answer": answer? }))),
        Err(_) => Ok(Json(json!({ "answer": null }))),
    }
}

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub(super) enum OnQueue {
    Pause { name: String },
    Unpause { name: String },
}

pub(super) async fn on_queue(Authorized(admin, _): Authorized, Json(action): Json<OnQueue>) -> Reply {
    match action {
        OnQueue::Pause { name } => admin.engine().queue(name).pause().await?,
        OnQueue::Unpause { name } => admin.engine().queue(name).unpause().await?,
    }
    Ok(Json(json!({})))
}

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub(super) enum OnSchedule {
    Pause { name: String },
    Unpause { name: String },
    Trigger { name: String },
}

pub(super) async fn on_schedule(Authorized(admin, _): Authorized, Json(action): Json<OnSchedule>) -> Reply {
    match action {
        OnSchedule::Pause { name } => admin.engine().schedule(name).pause().await?,
        OnSchedule::Unpause { name } => admin.engine().schedule(name).unpause().await?,
        OnSchedule::Trigger { name } => {
            return Ok(Json(json!({ "id": admin.engine().schedule(name).trigger().await? })));
        }
    }
    Ok(Json(json!({})))
}
