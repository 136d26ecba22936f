//! The handlers that change one run, queue, schedule or workflow.

use std::time::{Duration, SystemTime};

use axum::Json;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::json;

use super::authorized::{Authorized, Change};
use super::refusal::{Refusal, Reply};
use crate::Error;
use crate::admin::{Action, Outcome, Started, Timestamp};

/// How long the page waits for the answer to a request.
const LONGEST_REQUEST: Duration = Duration::from_secs(20);

#[derive(Deserialize)]
pub(super) struct OnRun {
    id: String,
    #[serde(default)]
    dry_run: bool,
    #[serde(flatten)]
    action: RunAction,
}

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub(super) enum RunAction {
    Resume,
    Retry,
    Supply {
        key: String,
        json: String,
        #[serde(default)]
        ahead: bool,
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
    Pause,
    Unpause,
    Interrupt {
        key: Option<String>,
    },
    /// Without a value, it removes the tag.
    Tag {
        name: String,
        value: Option<String>,
    },
    Cancel,
    Terminate,
    Delete,
}

impl From<RunAction> for Action {
    fn from(action: RunAction) -> Self {
        match action {
            RunAction::Resume => Self::resume(),
            RunAction::Retry => Self::retry(),
            RunAction::Supply { key, json, ahead } => Self { is_ahead: ahead, ..Self::supply(key, json) },
            RunAction::Fork { key, new_id, even_if_compensated } => {
                let fork = new_id.map_or_else(|| Self::fork(&key), |id| Self::fork_as(&key, id));
                if even_if_compensated { fork.even_if_compensated() } else { fork }
            }
            RunAction::Signal { name, json } => Self::signal(name, json),
            RunAction::Pause => Self::pause(),
            RunAction::Unpause => Self::unpause(),
            RunAction::Interrupt { key } => key.map_or_else(Self::interrupt, Self::interrupt_step),
            RunAction::Tag { name, value } => value.map_or_else(|| Self::untag(&name), |value| Self::tag(&name, value)),
            RunAction::Cancel => Self::cancel(),
            RunAction::Terminate => Self::terminate(),
            RunAction::Delete => Self::delete(),
        }
    }
}

pub(super) async fn on_run(Authorized(admin, by): Authorized, Json(change): Json<Change<OnRun>>) -> Reply<Outcome> {
    let (OnRun { id, dry_run, action }, by) = change.by(by);
    let action = action.into();
    Ok(Json(if dry_run { admin.dry_run(&id, &action, &by).await } else { admin.act(&id, &action, &by).await }?))
}

#[derive(Deserialize)]
pub(super) struct Request {
    id: String,
    name: String,
    json: String,
}

/// Gives the answer as text, since a browser would round its numbers.
pub(super) async fn request(Authorized(admin, by): Authorized, Json(change): Json<Change<Request>>) -> Reply {
    let (Request { id, name, json }, by) = change.by(by);
    match tokio::time::timeout(LONGEST_REQUEST, admin.request(&id, name, json, &by)).await {
        Ok(Err(Error::Failed(failure))) => {
            Err(Refusal(StatusCode::UNPROCESSABLE_ENTITY, format!("the request was refused: {failure:#}")))
        }
        Ok(answer) => Ok(Json(json!({ "answer": answer? }))),
        Err(_) => Err(Refusal(StatusCode::GATEWAY_TIMEOUT, "the run has not answered yet".to_owned())),
    }
}

#[derive(Deserialize)]
pub(super) struct Completion {
    id: String,
    /// Of the wait for the callback.
    key: String,
    json: String,
    failure: Option<String>,
}

pub(super) async fn complete(Authorized(admin, by): Authorized, Json(change): Json<Change<Completion>>) -> Reply {
    let (Completion { id, key, json, failure }, by) = change.by(by);
    let token = admin.awaited_token(&id, &key).await?;
    let was_first = match failure {
        Some(message) => admin.fail(&token, &message, &by).await,
        None => admin.complete(&token, &json, &by).await,
    }?;
    Ok(Json(json!({ "is_repeat": !was_first })))
}

#[derive(Deserialize)]
pub(super) struct Start {
    name: String,
    json: String,
    new_id: Option<String>,
    queue: Option<String>,
}

pub(super) async fn start(Authorized(admin, by): Authorized, Json(change): Json<Change<Start>>) -> Reply {
    let (Start { name, json, new_id, queue }, by) = change.by(by);
    let start = new_id.into_iter().fold(admin.start(name, json, &by), |start, id| start.id(id));
    let Started { id, is_new } = queue.into_iter().fold(start, |start, queue| start.queue(queue)).await?;
    Ok(Json(json!({ "started": id, "is_repeat": !is_new })))
}

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub(super) enum Switch {
    Pause { name: String },
    Unpause { name: String },
}

pub(super) async fn on_queue(Authorized(admin, by): Authorized, Json(change): Json<Change<Switch>>) -> Reply {
    match change.by(by) {
        (Switch::Pause { name }, by) => admin.engine().queue(name).by(&by).pause().await?,
        (Switch::Unpause { name }, by) => admin.engine().queue(name).by(&by).unpause().await?,
    }
    Ok(Json(json!({})))
}

pub(super) async fn on_workflow(Authorized(admin, by): Authorized, Json(change): Json<Change<Switch>>) -> Reply {
    match change.by(by) {
        (Switch::Pause { name }, by) => admin.pause_workflow(&name, &by).await?,
        (Switch::Unpause { name }, by) => admin.unpause_workflow(&name, &by).await?,
    }
    Ok(Json(json!({})))
}

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub(super) enum OnSchedule {
    Pause { name: String },
    Unpause { name: String },
    Trigger { name: String },
    Backfill { name: String, since: Timestamp, before: Timestamp },
    Delete { name: String },
}

pub(super) async fn on_schedule(Authorized(admin, by): Authorized, Json(change): Json<Change<OnSchedule>>) -> Reply {
    let (action, by) = change.by(by);
    let schedule = |name: &str| admin.engine().schedule(name).by(&by);
    match action {
        OnSchedule::Pause { name } => schedule(&name).pause().await?,
        OnSchedule::Unpause { name } => schedule(&name).unpause().await?,
        OnSchedule::Trigger { name } => return Ok(Json(json!({ "id": schedule(&name).trigger().await? }))),
        OnSchedule::Backfill { name, since, before } => {
            let [since, before] = [since, before].map(|time| time.try_into().unwrap_or(SystemTime::UNIX_EPOCH));
            schedule(&name).backfill(since..before).await?;
        }
        OnSchedule::Delete { name } if !schedule(&name).delete().await? => {
            return Err(Error::UnknownSchedule { name }.into());
        }
        OnSchedule::Delete { .. } => {}
    }
    Ok(Json(json!({})))
}
