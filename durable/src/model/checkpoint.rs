//! A run's history, as it is read from the database.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use crate::{Failure, FailureKind};

/// The record of one outcome.
pub(crate) struct Checkpoint {
    /// Its place in the order in which outcomes reach the workflow. `None` for a refusal, and for a supplied value that
    /// has not been used yet.
    pub number: Option<i64>,
    pub content: Content,
    /// A hash of the step's arguments.
    pub fingerprint: Option<i64>,
    /// The id of the message that it received.
    pub message: Option<i64>,
    /// The build that recorded it, with the mark of its [`Timing`]. `None` for a supplied value.
    pub build: Option<String>,
}

impl Checkpoint {
    /// The build that recorded it.
    pub fn writer(&self) -> Option<&str> {
        self.build.as_deref().map(|build| Timing::split(build).0)
    }

    pub fn timing(&self) -> Timing {
        self.build.as_deref().map_or(Timing::OnTime, |build| Timing::split(build).1)
    }
}

/// Where an operation stood in its run when it was first called. It is stored as a mark after the build's name, where
/// workers of format 1 take it for part of another build's name.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Timing {
    /// At the end of the run's history.
    #[default]
    OnTime,
    /// In the run's past: an edit added it, and the history went on beyond it.
    Late,
    /// The same for a step that was therefore not run.
    Skipped,
    /// It was on time, but a retry or a fork has since taken back an operation that came before it, and on which it does not seem
    /// to depend. A replay may have to run that operation before it gets here. Only the SQL sets this.
    Kept,
}

impl Timing {
    const MARKS: [(Self, &str); 3] = [(Self::Late, " (late)"), (Self::Skipped, " (skipped)"), (Self::Kept, " (kept)")];

    pub fn is_late(self) -> bool {
        matches!(self, Self::Late | Self::Skipped)
    }

    pub fn mark(self, build: &str) -> Cow<'_, str> {
        let mark = Self::MARKS.into_iter().find(|(timing, _)| *timing == self);
        mark.map_or(build.into(), |(_, mark)| format!("{build}{mark}").into())
    }

    pub fn split(stored: &str) -> (&str, Self) {
        let marked = Self::MARKS.into_iter().find_map(|(timing, mark)| Some((stored.strip_suffix(mark)?, timing)));
        marked.unwrap_or((stored, Self::OnTime))
    }
}

#[derive(Clone)]
pub(crate) enum Content {
    /// The step's value, as JSON.
    Output(Arc<str>),
    /// The step's failure, as JSON.
    Error(Arc<str>),
    /// Why the step's value could not be stored.
    Refusal(Arc<str>),
}

impl Content {
    pub fn text(&self) -> &str {
        let (Self::Output(text) | Self::Error(text) | Self::Refusal(text)) = self;
        text
    }

    pub fn output(&self) -> Option<&str> {
        matches!(self, Self::Output(_)).then(|| self.text())
    }

    pub fn error(&self) -> Option<&str> {
        matches!(self, Self::Error(_)).then(|| self.text())
    }

    pub fn failure_kind(&self) -> Option<FailureKind> {
        Failure::from_json(self.error()?).ok().map(|failure| failure.kind())
    }

    pub fn refusal(&self) -> Option<&str> {
        matches!(self, Self::Refusal(_)).then(|| self.text())
    }
}

/// Where a step's retries and its polling stand.
#[derive(Clone, Copy, Default)]
pub(crate) struct Retrying {
    pub failed_attempts: u32,
    /// How many of the failed attempts came before the failed run was retried, or before a look that answered. They do not
    /// count against the step's `retries`.
    pub forgiven_attempts: u32,
    /// How many looks of a step that polls have found nothing.
    pub empty_looks: u64,
    /// Whether an attempt has sent a heartbeat, and so has left a cursor.
    pub has_heartbeat: bool,
    /// How much of the backoff, or of the wait for the next look, was left when this was read.
    pub retry_in: Duration,
    pub timing: Timing,
}

/// Stands in [`Loaded::last_waits`] for a wait whose key is not known.
pub(crate) const SOME_WAIT: &str = "@some wait";

/// All that a pass reads in order to replay a run.
#[derive(Default)]
pub(crate) struct Loaded {
    /// `None` if the run has been deleted or has continued as new.
    pub input: Option<String>,
    /// Whether an earlier pass may have ended with a step under way, which could then have had its effect without a
    /// checkpoint.
    pub cut_short: bool,
    pub checkpoints: Vec<(String, Checkpoint)>,
    pub retrying: Vec<(String, Retrying)>,
    /// The steps whose outcome was saved because their checkpoint could not be written. These have no number, and their
    /// content is left empty.
    pub unrecorded: Vec<(String, Checkpoint)>,
    /// The keys of a few of the waits that the run was at when it last waited, apart from late ones.
    pub last_waits: Vec<String>,
}

impl Loaded {
    /// Whether there is no trace of any operation. A value that was supplied in advance is none.
    pub fn is_blank(&self) -> bool {
        let is_supplied =
            |(_, checkpoint): &(String, Checkpoint)| checkpoint.build.is_none() && checkpoint.number.is_none();
        self.checkpoints.iter().all(is_supplied) && self.retrying.is_empty() && self.unrecorded.is_empty()
    }
}
