//! The parts of a run's story that come straight from the database.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// A signal or a cancellation that was sent to a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// For [`Payload::Message`].
    pub id: u64,
    /// The signal's name, a request's with ` (request)` after it, `@cancel`, `@terminate`, or one that begins with `@callback:`.
    pub name: String,
    /// In the future for the cancellation that is a run's deadline.
    pub sent_at: Timestamp,
    /// Whether the workflow has been given it.
    pub received: bool,
    /// Why its payload does not decode, if it was set aside for that.
    pub rejection: Option<String>,
    /// For a request, when it was answered or refused.
    #[serde(default)]
    pub answered_at: Option<Timestamp>,
}

/// The latest progress that a run has published on one topic.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Published {
    /// For [`Payload::Progress`].
    pub topic: String,
    /// The key of the step, or of the workflow's own record, that published it.
    pub key: String,
    /// When.
    pub published_at: Timestamp,
}

/// A history that a run kept when it continued as new.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PastRun {
    /// For [`StepFilter::past_run`](crate::admin::StepFilter::past_run).
    pub run_id: Uuid,
    /// When it ended.
    pub continued_at: Timestamp,
}

/// Something that an operator did to a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ActionRecord {
    /// The action's [`name`](crate::admin::Action::name), or `start`, `request` or `complete`.
    pub action: String,
    /// The key of the step or the name of the signal that the action was about.
    pub subject: Option<String>,
    /// For a `fork`, the id of the new run. For the `start` of a fork, the id of the run that it was forked from.
    pub related_id: Option<String>,
    /// Who did it.
    pub operator: String,
    /// Why.
    pub reason: Option<String>,
    /// When.
    pub acted_at: Timestamp,
}

impl ActionRecord {
    #[cfg(feature = "dashboard")]
    pub(crate) fn as_deletion(&self) -> String {
        let reason = self.reason.as_ref().map(|reason| format!(" ({reason})")).unwrap_or_default();
        format!("{} deleted it at {:.0}{reason}", self.operator, self.acted_at)
    }
}

/// One of a run's stored values.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Payload {
    /// Its input.
    Input,
    /// Its output, or its whole failure.
    Result,
    /// The output or the whole failure of the step with this key.
    Step(String),
    /// The payload of the [`Message`] with this id.
    Message(u64),
    /// The answer to the request with this [`Message::id`], or its refusal.
    Answer(u64),
    /// The latest progress on the topic with this name.
    Progress(String),
    /// As `Step`, in the [`PastRun`] with this id.
    PastStep(Uuid, String),
}

/// A recorded [`Failure`](crate::Failure), without any typed value.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FailureInfo {
    /// The [`FailureKind`](crate::FailureKind) as it is stored, such as `timeout`.
    pub kind: String,
    /// What the error said.
    pub message: String,
    /// What its sources said, the outermost first.
    #[serde(default)]
    pub causes: Vec<String>,
}

/// The message and the causes.
impl std::fmt::Display for FailureInfo {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)?;
        self.causes.iter().try_for_each(|cause| write!(f, ": {cause}"))
    }
}

/// A failed attempt at a step, after which another attempt was due.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are those of the view `durable.attempts`")]
pub struct FailedAttempt {
    pub attempt: u32,
    pub error: FailureInfo,
    pub build: String,
    pub started_at: Timestamp,
    pub failed_at: Timestamp,
    pub retry_at: Timestamp,
}

/// The looks of a step that polls, as far as they have found nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Polling {
    /// How many have found nothing.
    pub looks: u64,
    /// When the first of them began.
    pub first_look_at: Timestamp,
    /// When the last of them ended.
    pub last_look_at: Timestamp,
    /// When the look after that is due, or was.
    pub next_look_at: Timestamp,
}

/// How many looks have found nothing.
impl std::fmt::Display for Polling {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {} found nothing", self.looks, if self.looks == 1 { "look" } else { "looks" })
    }
}
