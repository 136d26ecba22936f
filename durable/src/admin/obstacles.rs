//! Why a run is not running.

use std::fmt;

use serde::Serialize;

use super::story::children_of;
use super::{Admin, Run, StepKind, StepRecord, StepState, Story, Timestamp};
use crate::model::{CALLBACK, CHILD, CHILDREN, REQUEST};
use crate::store::admin::{Awaited, Blockers, Clues, FaultRow, RunRow};
use crate::{Error, Status};

/// One reason why a run is not running. It displays as its explanation.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Obstacle {
    /// What sort of reason it is.
    pub kind: ObstacleKind,
    /// What it is about, as the kind says.
    pub subject: Option<String>,
    /// For a wait, its key.
    pub key: Option<String>,
    /// When it ends by itself, if that is known.
    pub until: Option<Timestamp>,
    /// The same for a person, with the remedy if it needs one. Its wording may change.
    pub explanation: String,
}

/// What sort of [`Obstacle`] it is, and what its subject is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ObstacleKind {
    /// It is in the sleep with this name.
    Asleep,
    /// It waits for the signal with this name.
    Signal,
    /// It waits for the child with this id.
    Child,
    /// The step with this key has failed, and is to be tried again.
    Backoff,
    /// A step waits for a token of the rate limit with this name.
    RateLimit,
    /// Its start is delayed or debounced.
    Delayed,
    /// It waits for another run of the schedule with this name to end.
    Overlap,
    /// It was retried with the parent that has this id, which goes first.
    Parent,
    /// The queue with this name is paused.
    QueuePaused,
    /// The queue with this name has no slot, in all or for the run's key.
    QueueFull,
    /// The queue with this name has begun as many runs as its rate allows.
    QueueRate,
    /// No live worker knows the workflow with this name and serves its queue.
    NoWorker,
    /// The lease of the worker with this id, which holds it, has lapsed.
    WorkerLost,
    /// It is due, and the next worker with a free slot will take it.
    InLine,
    /// It cannot go on until someone acts.
    Stalled,
    /// It has failed, at the step with this key if there is one, or it was cancelled and a compensation has failed.
    Failed,
    /// The engine keeps failing at something for it although the database answers, and is still trying.
    Fault,
    /// It waits for a request with this name.
    Request,
    /// It waits for the callback with this name to be completed.
    Callback,
    /// The step with this key polls, and waits for its next look.
    Polling,
    /// It has been paused.
    Paused,
    /// The workflow with this name is paused.
    WorkflowPaused,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.explanation)
    }
}

impl Obstacle {
    fn new(kind: ObstacleKind, subject: Option<&str>, explanation: String) -> Self {
        Self { kind, subject: subject.map(str::to_owned), key: None, until: None, explanation }
    }

    /// Sets `until`, and finishes the explanation's sentence with `lead` and that time, if there is one.
    fn until(mut self, lead: &str, until: Option<Timestamp>) -> Self {
        self.explanation += &until.map_or_else(|| ".".to_owned(), |until| format!("{lead} {until:.0}."));
        Self { until, ..self }
    }
}

impl Admin {
    /// `failed_at` is the key of the step that the run has failed at. The story has only the latest of the run's records, so what may lie
    /// further back is in `clues`.
    pub(super) async fn obstacles(
        &self,
        story: &Story,
        row: &RunRow,
        failed_at: Option<&str>,
        clues: &Clues,
    ) -> Result<Vec<Obstacle>, Error> {
        let run = &story.run;
        let faults = self.store()?.faults_of(run).await?.into_iter().map(fault);
        if run.finished_at.is_some() {
            return Ok(self.failure(story, failed_at, clues).await?.into_iter().chain(faults).collect());
        }
        let blockers = self.store()?.blockers_of(row).await?;
        let mut obstacles = self.pauses(story, &blockers).await?;
        let is_paused = !obstacles.is_empty();
        obstacles.extend(stall(story, row, clues).into_iter().chain(faults));
        if run.status == Status::Waiting {
            for awaited in row.awaits.iter().flatten().filter(|it| !clues.ended_waits.contains(&it.key)) {
                let wait = self.wait(awaited, clues).await?;
                obstacles.extend(wait.map(|wait| Obstacle { key: Some(awaited.key.clone()), ..wait }));
            }
        }
        obstacles.extend(story.steps.iter().filter_map(|step| backoff(step, story.read_at)));
        obstacles.extend(story.steps.iter().filter_map(|step| next_look(step, story)));
        obstacles.extend(blockers.rate_turns.iter().map(|(limit, turn)| {
            let explanation = format!("A step is at the rate limit {limit:?}");
            Obstacle::new(ObstacleKind::RateLimit, Some(limit), explanation).until(", and has its turn at", Some(*turn))
        }));
        obstacles.extend(not_begun(story, &blockers));
        let is_due = run.due_at.is_some_and(|due| due <= story.read_at);
        let before = obstacles.len();
        if is_due {
            obstacles.extend(limits(run, &row.stage, &blockers));
        }
        if blockers.paused && run.status != Status::Running {
            let explanation = format!(
                "The queue {:?} is paused{}. Unpause it.",
                run.queue,
                self.who_paused("queue", &run.queue).await?
            );
            obstacles.push(Obstacle::new(ObstacleKind::QueuePaused, Some(&run.queue), explanation));
        }
        obstacles.extend(workers(run, &blockers));
        if is_due && !is_paused && obstacles.len() == before {
            let explanation = "It is due, and waits for a worker with a free slot.".to_owned();
            obstacles.push(Obstacle::new(ObstacleKind::InLine, None, explanation));
        }
        Ok(obstacles)
    }

    async fn pauses(&self, Story { run, actions, .. }: &Story, blockers: &Blockers) -> Result<Vec<Obstacle>, Error> {
        let mut obstacles = Vec::new();
        let remedy = if run.worker.is_some() { "It stops when the steps under way have ended." } else { "Unpause it." };
        if run.paused {
            let pause = actions.iter().rev().find(|it| it.action == "pause");
            let by = pause.map(|it| attribution(&it.operator, it.reason.as_deref())).unwrap_or_default();
            obstacles.push(Obstacle::new(ObstacleKind::Paused, None, format!("It is paused{by}. {remedy}")));
        }
        if blockers.is_workflow_paused {
            let by = self.who_paused("workflow", &run.workflow).await?;
            let explanation = format!("The workflow {:?} is paused{by}. {remedy}", run.workflow);
            obstacles.push(Obstacle::new(ObstacleKind::WorkflowPaused, Some(&run.workflow), explanation));
        }
        Ok(obstacles)
    }

    async fn who_paused(&self, kind: &str, name: &str) -> Result<String, Error> {
        let pause = self.store()?.last_fleet_actions(kind, &[name]).await?.pop().filter(|it| it.action == "pause");
        Ok(pause.map(|it| attribution(&it.operator, it.reason.as_deref())).unwrap_or_default())
    }

    async fn failure(&self, story: &Story, key: Option<&str>, clues: &Clues) -> Result<Option<Obstacle>, Error> {
        let error = story.error.as_ref().filter(|_| story.run.status == Status::Failed || is_failed_undo(story));
        let Some(error) = error else { return Ok(None) };
        let cancelled = children_of(&story.run).status(Status::Cancelled);
        let remedy = match &clues.fork {
            Some(fork) => &format!("It has been forked as {fork:?}."),
            None if is_failed_undo(story) => {
                "Remove the cause, then retry the run, which runs only the compensations that failed."
            }
            None if clues.is_compensated => {
                "Its compensations have run, so it cannot be retried: fork it from the first step that they undid."
            }
            None if key.is_none()
                || clues.has_gone_on
                || !self.store()?.list_runs(&cancelled, 1, None).await?.is_empty() =>
            {
                "Remove the cause, then retry the run. If that cannot help, the refusal says what can."
            }
            None => "Remove the cause, then retry the run.",
        };
        let what = key.map_or_else(|| "The workflow".to_owned(), |key| format!("The step {key:?}"));
        let explanation = format!("{what} failed: {}. {remedy}", error.to_string().trim_end_matches('.'));
        Ok(Some(Obstacle::new(ObstacleKind::Failed, key, explanation)))
    }

    async fn wait(
        &self,
        Awaited { key, message, deadline }: &Awaited,
        clues: &Clues,
    ) -> Result<Option<Obstacle>, Error> {
        let until = deadline.and_then(|deadline| Timestamp::from_microsecond(deadline).ok());
        let (kind, _, name) = StepRecord::parse_key(key);
        Ok(match (kind, message.as_deref()) {
            (StepKind::Sleep, _) => Some(
                Obstacle::new(ObstacleKind::Asleep, Some(name), format!("It is asleep in {name:?}"))
                    .until(" until", until),
            ),
            (_, Some(message)) if let Some(id) = message.strip_prefix(CHILD) => {
                let child = self.store()?.find_run(id).await?;
                let status = child.as_ref().map_or("gone", |child| child.run.status.as_str());
                let mut explanation = format!("It waits for the child {id:?}, which is {status}.");
                if key == CHILDREN {
                    explanation += " It has cancelled its children, and goes on when all have ended.";
                }
                Some(Obstacle::new(ObstacleKind::Child, Some(id), explanation))
            }
            (StepKind::Receive, Some(message)) => {
                let (kind, what, subject) = match (name.strip_prefix(CALLBACK), message.strip_suffix(REQUEST)) {
                    (Some(callback), _) => (ObstacleKind::Callback, "callback", callback),
                    (_, Some(request)) => (ObstacleKind::Request, "request", request),
                    _ => (ObstacleKind::Signal, "signal", message),
                };
                let mut explanation = format!("It waits for the {what} {subject:?}");
                if clues.rejected.iter().any(|name| name == message) {
                    explanation += " (one came whose payload does not decode)";
                }
                Some(Obstacle::new(kind, Some(subject), explanation).until(", at most until", until))
            }
            _ => None,
        })
    }
}

fn attribution(operator: &str, reason: Option<&str>) -> String {
    format!(", by {operator}{}", reason.map(|reason| format!(" ({reason})")).unwrap_or_default())
}

/// Whether a compensation of a run that has ended has failed.
fn is_failed_undo(story: &Story) -> bool {
    story.error.iter().flat_map(|error| &error.causes).any(|cause| cause.starts_with("the compensation "))
}

fn stall(story: &Story, row: &RunRow, clues: &Clues) -> Option<Obstacle> {
    let reason = row.stall.as_deref().filter(|_| story.run.status == Status::Stalled)?;
    let mut explanation = format!("It is stalled: {reason}.");
    if clues.has_unread_cancellation {
        explanation += " Its cancellation waits for that too. To end it without running its code, terminate it.";
    }
    Some(Obstacle::new(ObstacleKind::Stalled, None, explanation))
}

fn fault(FaultRow { doing, tries, error }: FaultRow) -> Obstacle {
    let after = if tries > 1 { format!(" in {tries} tries") } else { String::new() };
    let explanation =
        format!("The engine could not {doing}{after}, and is still trying: {}.", error.trim_end_matches('.'));
    Obstacle::new(ObstacleKind::Fault, None, explanation)
}

fn backoff(step: &StepRecord, now: Timestamp) -> Option<Obstacle> {
    let last = step.failed_attempts.last().filter(|last| step.state == StepState::Retrying && last.retry_at > now)?;
    let explanation = format!("Attempt {} at the step {:?} failed: {}", last.attempt, step.key, last.error);
    Some(
        Obstacle::new(ObstacleKind::Backoff, Some(&step.key), explanation)
            .until(". The next is at", Some(last.retry_at)),
    )
}

fn next_look(step: &StepRecord, Story { run, read_at, .. }: &Story) -> Option<Obstacle> {
    let polling = step.polling.as_ref().filter(|it| step.state == StepState::Polling && it.next_look_at > *read_at)?;
    // A suspended run that is not due for the look has dropped the step, as it does the loser of a `select!`.
    let is_due_for_it = run.due_at.is_some_and(|due| due.duration_since(polling.next_look_at).as_secs() < 60);
    if run.worker.is_none() && !is_due_for_it {
        return None;
    }
    let explanation = format!("The step {:?} is polling: {polling}", step.key);
    Some(
        Obstacle::new(ObstacleKind::Polling, Some(&step.key), explanation)
            .until(". The next is at", Some(polling.next_look_at)),
    )
}

fn not_begun(story: &Story, blockers: &Blockers) -> Option<Obstacle> {
    let run = &story.run;
    let is_waiting = run.status == Status::Waiting && run.started_at.is_none();
    Some(match (run.due_at, blockers.debounced_until, &run.schedule, &run.parent_id) {
        (None, .., Some(parent)) if run.status == Status::Queued => {
            Obstacle::new(ObstacleKind::Parent, Some(parent), format!("It goes on once its parent {parent:?} has."))
        }
        _ if !is_waiting => return None,
        (Some(due), ..) if due > story.read_at => {
            Obstacle::new(ObstacleKind::Delayed, None, "Its start is delayed".to_owned()).until(" until", Some(due))
        }
        (None, until @ Some(_), ..) => {
            Obstacle::new(ObstacleKind::Delayed, None, "Its start is debounced".to_owned()).until(" until", until)
        }
        (None, _, Some(schedule), _) => {
            let explanation = format!("It waits for another run of the schedule {schedule:?} to end.");
            Obstacle::new(ObstacleKind::Overlap, Some(schedule), explanation)
        }
        _ => return None,
    })
}

/// The limits of its queue that hold back a due run. The stage says which apply: a run that keeps or borrows a slot
/// needs no new one, and only a `new` run needs a rate token.
fn limits(run: &Run, stage: &str, blockers: &Blockers) -> Vec<Obstacle> {
    let (queue, mut obstacles) = (&run.queue, Vec::new());
    let for_key = format!(" for the key {:?}", run.limit_key.as_deref().unwrap_or_default());
    for (whom, concurrency, token_at) in
        [("", blockers.concurrency, blockers.token_at), (&*for_key, blockers.key_concurrency, blockers.key_token_at)]
    {
        if let Some(most) = concurrency.filter(|_| matches!(stage, "new" | "begun")) {
            let explanation = format!("The queue {queue:?} is at its limit of {most} at once{whom}.");
            obstacles.push(Obstacle::new(ObstacleKind::QueueFull, Some(queue), explanation));
        }
        if token_at.is_some() && stage == "new" {
            let explanation = format!("The queue {queue:?} is at its rate limit{whom}");
            obstacles.push(Obstacle::new(ObstacleKind::QueueRate, Some(queue), explanation).until(" until", token_at));
        }
    }
    obstacles
}

fn workers(run: &Run, blockers: &Blockers) -> Vec<Obstacle> {
    let mut obstacles = Vec::new();
    let lost = run.worker.as_deref().filter(|_| !blockers.holder_is_live);
    if let Some(worker) = lost {
        let explanation = format!("Its worker {worker} has gone silent, and the run waits to be taken over.");
        obstacles.push(Obstacle::new(ObstacleKind::WorkerLost, Some(worker), explanation));
    }
    if !blockers.is_served {
        let Run { workflow, queue, .. } = run;
        let explanation = format!(
            "No live worker knows the workflow {workflow:?} and serves the queue {queue:?}. Start one, or check both names."
        );
        obstacles.push(Obstacle::new(ObstacleKind::NoWorker, Some(workflow), explanation));
    }
    obstacles
}
