//! `show`: prints a run's story.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::value::RawValue;
use uuid::Uuid;

use super::arguments::Show;
use super::problem::{Code, Problem, Result};
use super::screen::{
    BAD, BOLD, Cell, DIM, GOOD, Screen, WARNING, cell, elapsed, optional, status, status_of, styled, time,
};
use crate::Error;
use crate::admin::{
    ActionRecord, Admin, FailedAttempt, Payload, StepFilter, StepKind, StepPage, StepRecord, StepState, Story,
    Timestamp,
};

#[derive(Default, Serialize)]
struct Payloads {
    input: Option<Box<RawValue>>,
    result: Option<Box<RawValue>>,
    steps: BTreeMap<String, Box<RawValue>>,
    messages: BTreeMap<u64, Box<RawValue>>,
}

#[derive(Serialize)]
struct Shown<'a> {
    #[serde(flatten)]
    story: &'a Story,
    #[serde(skip_serializing_if = "Option::is_none")]
    payloads: Option<&'a Payloads>,
}

/// Reads the run's story. If the run has been deleted, the error says by whom.
pub async fn story(admin: &Admin, id: &str) -> Result<Story> {
    match admin.story(id).await {
        Err(error @ Error::NotFound { .. }) => Err(match admin.actions(id).await?.pop() {
            Some(deletion) => Problem::new(Code::NotFound, format!("{error}: {}", deletion.as_deletion())),
            None => error.into(),
        }),
        story => Ok(story?),
    }
}

pub async fn show(admin: &Admin, screen: Screen, Show { id, payloads, all, step, failed, past }: &Show) -> Result {
    let mut story = story(admin, id).await?;
    let filter = StepFilter { text: step.clone(), is_failed: *failed, before: None, past_run: *past };
    if filter != StepFilter::new() {
        StepPage { steps: story.steps, earlier: story.earlier } = admin.steps(id, &filter).await?;
    }
    while let Some(number) = story.earlier.filter(|_| *all) {
        let page = admin.steps(id, &filter.clone().before(number)).await?;
        story.earlier = page.earlier;
        story.steps.splice(..0, page.steps);
    }
    let payloads = if *payloads { Some(read_payloads(admin, &story, *past).await?) } else { None };
    if screen.json {
        return screen.json(&Shown { story: &story, payloads: payloads.as_ref() });
    }
    let payloads = payloads.unwrap_or_default();
    summary(screen, &story, &payloads)?;
    let section = |heading: &str, rows: Vec<Vec<Cell>>| match rows.is_empty() {
        true => Ok(()),
        false => screen.heading(heading).and_then(|()| screen.rows("  ", rows)),
    };
    section("Why it is not running", story.obstacles.iter().map(|obstacle| vec![cell(obstacle)]).collect())?;

    let mut steps = Vec::from_iter(story.earlier.map(|_| vec![styled("(--all shows the earlier ones)", DIM)]));
    for step in story.steps.iter().filter(|step| step.kind != StepKind::Deadline || step.error.is_some()) {
        steps.extend(looks_row(step));
        steps.extend(step.failed_attempts.iter().map(|attempt| attempt_row(step, attempt)));
        steps.extend(step_row(step, payloads.steps.get(&step.key).map(|json| json.get())));
        steps.extend(running_row(step, story.read_at));
    }
    section("Steps", steps)?;

    let messages = story.messages.iter().map(|message| {
        let state = match &message.rejection {
            Some(why) => styled(format!("rejected: {why}"), BAD),
            None if message.sent_at > story.read_at => cell("its deadline"),
            None if message.answered_at.is_some() => cell("answered"),
            None => cell(if message.received { "received" } else { "unread" }),
        };
        let payload = cell(payloads.messages.get(&message.id).map_or("", |json| json.get()));
        vec![cell(time(message.sent_at)), cell(&message.name), styled(format!("#{}", message.id), DIM), state, payload]
    });
    section("Messages", messages.collect())?;
    let progress =
        story.progress.iter().map(|it| vec![cell(time(it.published_at)), cell(&it.topic), styled(&it.key, DIM)]);
    section("Latest progress", progress.collect())?;
    section(
        "Past runs",
        story.past_runs.iter().map(|it| vec![cell(time(it.continued_at)), cell(it.run_id)]).collect(),
    )?;
    let children =
        story.children.iter().map(|child| vec![cell(&child.id), cell(&child.workflow), status(&child.status)]);
    section("Children", children.collect())?;
    section("Actions", story.actions.iter().map(action_row).collect())
}

async fn read_payloads(admin: &Admin, story: &Story, past: Option<Uuid>) -> Result<Payloads> {
    let read = async |which: Payload| -> Result<Option<Box<RawValue>>> {
        Ok(admin.payload(&story.run.id, &which).await?.and_then(|json| RawValue::from_string(json).ok()))
    };
    let mut payloads =
        Payloads { input: read(Payload::Input).await?, result: read(Payload::Result).await?, ..Payloads::default() };
    for StepRecord { key, .. } in &story.steps {
        let step = past.map_or_else(|| Payload::Step(key.clone()), |past| Payload::PastStep(past, key.clone()));
        payloads.steps.extend(read(step).await?.map(|json| (key.clone(), json)));
    }
    for message in &story.messages {
        payloads.messages.extend(read(Payload::Message(message.id)).await?.map(|json| (message.id, json)));
    }
    Ok(payloads)
}

fn summary(screen: Screen, story: &Story, payloads: &Payloads) -> Result {
    let run = &story.run;
    screen.line([styled(&run.id, BOLD), cell(&run.workflow), status_of(run)])?;
    let when = |at| format!("{} ({} ago)", time(at), elapsed(at, story.read_at));
    let identity = [
        ("run id", Some(run.run_id.to_string())),
        ("queue", Some(run.queue.clone())),
        ("limit key", run.limit_key.clone()),
        ("priority", (run.priority != 0).then(|| run.priority.to_string())),
        ("parent", run.parent_id.clone()),
        ("schedule", run.schedule.clone()),
        ("worker", run.worker.clone()),
    ];
    let course = [
        ("created", Some(when(run.created_at))),
        ("last progress", story.progressed_at.filter(|_| run.finished_at.is_none()).map(when)),
        (if run.finished_at.is_some() { "finished" } else { "stalled" }, run.stopped_at.map(when)),
        ("error", story.error.as_ref().map(ToString::to_string)),
        ("input", payloads.input.as_ref().map(ToString::to_string)),
        ("result", payloads.result.as_ref().map(ToString::to_string)),
    ];
    let tags = run.tags.iter().map(|(key, value)| ("tag", Some(format!("{key}={value}"))));
    let facts = identity.into_iter().chain(tags).chain(course);
    screen.rows("  ", facts.filter_map(|(name, value)| Some(vec![styled(name, DIM), cell(value?)])).collect())
}

pub fn attempt_row(step: &StepRecord, failed: &FailedAttempt) -> Vec<Cell> {
    let FailedAttempt { attempt, error, build, started_at, failed_at, .. } = failed;
    let (took, state) = (cell(elapsed(*started_at, *failed_at)), styled(format!("attempt {attempt} failed"), WARNING));
    vec![cell(time(*started_at)), cell(&step.key), state, took, styled(build, DIM), cell(error)]
}

fn looks_row(step: &StepRecord) -> Option<Vec<Cell>> {
    let polling = step.polling.as_ref()?;
    let (first, last) = (polling.first_look_at, polling.last_look_at);
    let detail = cell(format!("{polling}, the last at {}", time(last)));
    Some(vec![cell(time(first)), cell(&step.key), cell("polled"), cell(elapsed(first, last)), styled("-", DIM), detail])
}

fn running_row(step: &StepRecord, now: Timestamp) -> Option<Vec<Cell>> {
    let (began, attempt) = step.started_at.zip(step.attempt).filter(|_| step.state == StepState::Running)?;
    let detail = step.last_heartbeat_at.map(|at| format!("its last heartbeat was {} ago", elapsed(at, now)));
    let (state, took) = (styled(format!("attempt {attempt} running"), WARNING), cell(elapsed(began, now)));
    Some(vec![cell(time(began)), cell(&step.key), state, took, styled("-", DIM), cell(detail.unwrap_or_default())])
}

/// Returns the step's row, or `None` if the step has no outcome yet.
pub fn step_row(step: &StepRecord, payload: Option<&str>) -> Option<Vec<Cell>> {
    let recorded_at = step.recorded_at?;
    let timed_out = step.kind == StepKind::Receive && step.error.as_ref().is_some_and(|error| error.kind == "timeout");
    let (state, style) = match step.state {
        _ if timed_out => ("timed out", WARNING),
        StepState::Failed => ("failed", BAD),
        StepState::Refused => ("not stored", BAD),
        StepState::Supplied => ("supplied", WARNING),
        _ if step.late == Some("skipped") => ("skipped", WARNING),
        _ if step.late.is_some() => ("completed late", GOOD),
        _ => ("completed", GOOD),
    };
    let attempt =
        step.attempt.filter(|attempt| *attempt > 1).map(|attempt| format!("attempt {attempt} ")).unwrap_or_default();
    let detail = step.error.as_ref().map(ToString::to_string).or(payload.map(str::to_owned)).or(step.child_id.clone());
    Some(vec![
        cell(time(step.started_at.unwrap_or(recorded_at))),
        cell(&step.key),
        styled(attempt + state, style),
        optional(step.started_at.map(|began| elapsed(began, recorded_at))),
        styled(step.build.as_deref().unwrap_or("-"), DIM),
        cell(detail.unwrap_or_default()),
    ])
}

fn action_row(ActionRecord { action, subject, related_id, operator, reason, acted_at }: &ActionRecord) -> Vec<Cell> {
    let what = match (action.as_str(), subject, related_id) {
        ("start", Some(key), Some(origin)) => format!("fork of {origin} from {key}"),
        (_, Some(key), Some(fork)) => format!("{action} from {key} as {fork}"),
        (_, Some(subject), None) => format!("{action} {subject}"),
        _ => action.clone(),
    };
    vec![cell(time(*acted_at)), cell(what), cell(format!("by {operator}")), cell(reason.as_deref().unwrap_or_default())]
}
