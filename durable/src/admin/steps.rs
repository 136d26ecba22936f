//! The records of a run's steps.

use serde::Serialize;

use super::{FailedAttempt, FailureInfo, Polling, RunningStep, Timestamp};
use crate::model::Timing;
use crate::replay::split;
use crate::store::admin::StepRow;

/// A step, or one of the engine's own records.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepRecord {
    /// The key by which actions name it, such as `flight/book#2`.
    pub key: String,
    /// What it records.
    pub kind: StepKind,
    /// The path of its branch, such as `flight`, or nothing.
    pub branch: String,
    /// The name of the step, sleep, signal or child workflow. From the name's second use on, it ends with a count, such
    /// as `#2`.
    pub name: String,
    /// Its place in the run's order, once the workflow has been given it.
    pub number: Option<u64>,
    /// How it ended.
    pub state: StepState,
    /// Its failure, or why its result could not be stored.
    pub error: Option<FailureInfo>,
    /// The number of the attempt that gave the outcome, or that is running.
    pub attempt: Option<u32>,
    /// The build that recorded it.
    pub build: Option<String>,
    /// When that attempt, or the wait, began.
    pub started_at: Option<Timestamp>,
    /// When the outcome was committed.
    pub recorded_at: Option<Timestamp>,
    /// The id of the child that it started.
    pub child_id: Option<String>,
    /// The last 20 attempts before the one that gave the outcome.
    pub failed_attempts: Vec<FailedAttempt>,
    /// Its looks, if it polls and one has found nothing.
    pub polling: Option<Polling>,
    /// When it last sent a heartbeat.
    pub last_heartbeat_at: Option<Timestamp>,
    /// `ran` or `skipped`, if an edit added it to the run's past.
    pub late: Option<&'static str>,
}

/// What is known of a step beside its checkpoint.
#[derive(Default)]
pub(super) struct Attempts {
    pub failed: Vec<FailedAttempt>,
    pub polling: Option<Polling>,
    pub last_heartbeat_at: Option<Timestamp>,
    pub running: Option<RunningStep>,
}

/// What a [`StepRecord`] records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StepKind {
    /// A step or a tx step.
    Step,
    /// The end of a sleep.
    Sleep,
    /// The end of a wait for a signal, a request or a callback.
    Receive,
    /// A signal to another run, or the cancellation of a child.
    Send,
    /// The start of a child.
    StartChild,
    /// The end of a wait for a child.
    AwaitChild,
    /// The time at which a wait is to end.
    Deadline,
    /// A time, a UUID, a patch, a tag, a callback's token, or published progress.
    Value,
    /// The answer to a request.
    Reply,
}

/// How a [`StepRecord`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StepState {
    /// It has a result.
    Completed,
    /// It has a failure, which for a receive may be its timeout.
    Failed,
    /// Its result was supplied from outside.
    Supplied,
    /// It had its effect, and its result could not be stored.
    Refused,
    /// It has no outcome, and its last attempt has failed.
    Retrying,
    /// It has no outcome, and its last look has found nothing.
    Polling,
    /// It has no outcome, and its worker has reported it as running, or the last that was heard of it is a heartbeat.
    Running,
}

impl StepRecord {
    /// Splits a key into the kind of record, the branch's path and the name.
    pub(super) fn parse_key(key: &str) -> (StepKind, &str, &str) {
        let path = split(key).0;
        let last = &key[path.len()..];
        let (kind, name) = match last.split_once(':').filter(|_| last.starts_with('@')) {
            Some(("@woke", name)) => (StepKind::Sleep, name),
            Some(("@receive", name)) => (StepKind::Receive, name),
            Some(("@signal" | "@cancel", name)) => (StepKind::Send, name),
            Some(("@reply", name)) => (StepKind::Reply, name),
            Some(("@child", name)) => (StepKind::StartChild, name),
            Some(("@result", name)) => (StepKind::AwaitChild, name),
            Some(("@sleep" | "@deadline", name)) => (StepKind::Deadline, name),
            _ => last.strip_prefix('@').map_or((StepKind::Step, last), |name| (StepKind::Value, name)),
        };
        (kind, path.strip_suffix('/').unwrap_or(path), name)
    }

    pub(super) fn new(row: StepRow, attempts: Attempts) -> Self {
        let Attempts { failed: failed_attempts, polling, last_heartbeat_at, running } = attempts;
        let StepRow { key, number, error, refusal, attempt, build, started_at, recorded_at, child_id, .. } = row;
        let looked_at = polling.as_ref().map(|it| it.last_look_at);
        let failed_at = failed_attempts.last().map(|it| it.failed_at);
        // A worker's report can be a second out of date.
        let running = running.filter(|it| recorded_at.is_none() && Some(it.started_at) > looked_at.max(failed_at));
        let (attempt, started_at) =
            running.as_ref().map_or((attempt, started_at), |it| (Some(it.attempt), Some(it.started_at)));
        let state = match (&error, &refusal, &build, recorded_at) {
            (.., None) if running.is_some() || last_heartbeat_at > looked_at.max(failed_at) => StepState::Running,
            (.., None) if looked_at > failed_at => StepState::Polling,
            (.., None) => StepState::Retrying,
            (Some(_), ..) => StepState::Failed,
            (_, Some(_), ..) => StepState::Refused,
            (_, _, None, _) => StepState::Supplied,
            _ => StepState::Completed,
        };
        let refusal = refusal.map(|message| FailureInfo { kind: "refused".to_owned(), message, causes: Vec::new() });
        let late = build.as_deref().and_then(|build| match Timing::split(build).1 {
            Timing::Late => Some("ran"),
            Timing::Skipped => Some("skipped"),
            _ => None,
        });
        let build = build.map(|build| Timing::split(&build).0.to_owned());
        let (kind, branch, name) = Self::parse_key(&key);
        let (branch, name, error) = (branch.to_owned(), name.to_owned(), error.or(refusal));
        Self {
            key,
            kind,
            branch,
            name,
            number,
            state,
            error,
            attempt,
            build,
            started_at,
            recorded_at,
            child_id,
            failed_attempts,
            polling,
            last_heartbeat_at,
            late,
        }
    }
}
