//! What an operator can do to a run.

use serde_json::value::RawValue;

use crate::model::id;
use crate::round_trip;
use crate::{Error, WorkflowId};

/// Something to do to a run. Each is recorded on the run, with its [`Operator`](crate::admin::Operator), in the commit that does it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "an action does nothing until it is passed to `act` or `act_on`"]
pub struct Action {
    pub(crate) name: &'static str,
    /// The step's key or the signal's name.
    pub(crate) subject: Option<String>,
    pub(crate) json: Option<String>,
    pub(crate) fork_id: Option<String>,
    pub(crate) is_ahead: bool,
}

impl Action {
    fn named(name: &'static str) -> Self {
        Self { name, subject: None, json: None, fork_id: None, is_ahead: false }
    }

    /// Has a worker make a pass over the run now. A stalled run is tried again and a delayed one begins, but a sleep
    /// or a backoff still runs to its end. Refused if the run is held or has finished.
    pub fn resume() -> Self {
        Self::named("resume")
    }

    /// Runs again what has failed, as [`Handle::retry`](crate::Handle::retry) does. It repeats no effect that succeeded.
    pub fn retry() -> Self {
        Self::named("retry")
    }

    /// Records this JSON as the result of the step with this key, and resumes the run. A failed run is retried with the
    /// value in place of that step's failure, and the key may then also be that of a receive that timed out or of a child's
    /// result. A value that does not decode stalls the run, and can then be replaced.
    ///
    /// Refused if the key seems mistyped, unless it is given [`ahead`](Self::ahead). The refusal offers the keys that may be meant.
    pub fn supply(key: impl Into<String>, json: impl Into<String>) -> Self {
        Self { subject: Some(key.into()), json: Some(json.into()), ..Self::named("supply") }
    }

    /// Lets a value be supplied under any key that the run has yet to reach, however like a mistake it looks. Other actions ignore it.
    pub fn ahead(self) -> Self {
        Self { is_ahead: self.name == "supply", ..self }
    }

    /// Starts a new run that repeats the step with this key and the steps that depend on it, with new idempotency keys. It has
    /// this one's input, and keeps the other steps' results and progress. Its id is like `order-1-fork`. An unfinished run is
    /// terminated in the same commit. [`Admin::dry_run`](crate::admin::Admin::dry_run) lists the steps.
    ///
    /// The fork gets the signals that the steps it keeps did not take, except the one that `key` took, and takes over the
    /// children whose results it still needs. It has no parent and no deadline. Refused if the run has been forked already.
    /// Once it has, it can no longer be retried.
    ///
    /// If the run's compensations have run, a fork that would keep a step which they probably undid is refused, unless it is
    /// [`even_if_compensated`](Self::even_if_compensated).
    pub fn fork(key: impl Into<String>) -> Self {
        Self { subject: Some(key.into()), ..Self::named("fork") }
    }

    /// The same, with an id for the new run, and even if the run has been forked before.
    pub fn fork_as(key: impl Into<String>, id: impl Into<WorkflowId>) -> Self {
        Self { fork_id: Some(id.into().0), ..Self::fork(key) }
    }

    /// Lets a fork go ahead whatever compensations have undone, or have failed to undo. Other actions ignore it.
    pub fn even_if_compensated(mut self) -> Self {
        if self.name == "fork" {
            self.json = Some("true".to_owned());
        }
        self
    }

    /// Sends the signal with this name and this JSON payload.
    pub fn signal(name: impl Into<String>, json: impl Into<String>) -> Self {
        Self { subject: Some(name.into()), json: Some(json.into()), ..Self::named("signal") }
    }

    pub(crate) fn request(name: String, json: String) -> Self {
        Self { subject: Some(name), json: Some(json), ..Self::named("request") }
    }

    /// Stops the run before its next step, until it is [`unpause`](Self::unpause)d. Steps that are under way finish and are recorded.
    /// Its signals and its cancellation are kept for it, and its children go on.
    pub fn pause() -> Self {
        Self::named("pause")
    }

    /// Ends the run's pause.
    pub fn unpause() -> Self {
        Self::named("unpause")
    }

    /// Cuts short the run's attempts that have been [running](crate::admin::Admin::running) for over a second. Each is recorded as a
    /// failed attempt, and is followed by another even if its step has no retries left. A tx step is rolled back, and an `at_most_once`
    /// step fails.
    pub fn interrupt() -> Self {
        Self::named("interrupt")
    }

    /// The same for the step with this key alone.
    pub fn interrupt_step(key: impl Into<String>) -> Self {
        Self { subject: Some(key.into()), ..Self::interrupt() }
    }

    /// Gives the run a [tag](crate::Start::tag), or another value for one.
    pub fn tag(key: impl Into<String>, value: impl std::fmt::Display) -> Self {
        let json = Some(serde_json::Value::from(value.to_string()).to_string());
        Self { subject: Some(key.into()), json, ..Self::named("tag") }
    }

    /// Removes the run's tag with this key.
    pub fn untag(key: impl Into<String>) -> Self {
        Self { subject: Some(key.into()), json: Some("null".to_owned()), ..Self::named("untag") }
    }

    /// Asks the run to stop, as [`Handle::cancel`](crate::Handle::cancel) does.
    pub fn cancel() -> Self {
        Self::named("cancel")
    }

    /// Stops the run outright, as [`Handle::terminate`](crate::Handle::terminate) does.
    pub fn terminate() -> Self {
        Self::named("terminate")
    }

    /// Deletes the run and its data, as [`Handle::delete`](crate::Handle::delete) does.
    pub fn delete() -> Self {
        Self::named("delete")
    }

    /// What it is recorded as, such as `retry`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    pub(crate) fn check(&self, size_limit: usize) -> Result<(), Error> {
        match (self.name, self.subject.as_deref()) {
            ("signal", Some(name)) if name.starts_with('@') => Err(Error::invalid("signal's name", "begins with @")),
            ("signal", Some(name)) => id::check_name("signal's name", name),
            ("request", Some(name)) if name.starts_with('@') => Err(Error::invalid("request's name", "begins with @")),
            ("request", Some(name)) => id::check_name("request's name", name),
            ("tag" | "untag", Some(key)) => crate::model::tags::check(key, ""),
            ("supply", Some(key)) if !is_wait_with_a_value(key) => id::check_step_key(key),
            (_, Some(key)) => id::check("step key", key),
            (_, None) => Ok(()),
        }?;
        self.fork_id.iter().try_for_each(|id| id::check("fork's id", id))?;
        self.json.iter().try_for_each(|json| check_json(self.json_name(), json, size_limit))
    }

    /// The id under which this is recorded when this operator does it to this target.
    pub(crate) fn id_for(&self, target: &str, by: &super::Operator) -> uuid::Uuid {
        let [subject, json, fork_id] =
            [&self.subject, &self.json, &self.fork_id].map(|it| it.as_deref().unwrap_or_default());
        by.action_id(&[target, self.name, subject, json, fork_id])
    }

    pub(crate) fn json_name(&self) -> &'static str {
        if matches!(self.name, "signal" | "request") { "payload" } else { "value" }
    }
}

fn is_wait_with_a_value(key: &str) -> bool {
    key.rsplit('/').next().is_some_and(|name| name.starts_with("@receive:") || name.starts_with("@result:"))
}

/// Refuses text that is past a limit, is not JSON, or has an escaped NUL, which jsonb cannot store. For the last two, the
/// error gives the line and column.
pub(crate) fn check_json(what: &'static str, json: &str, size_limit: usize) -> Result<(), Error> {
    if json.len() > size_limit {
        return Err(Error::invalid(what, format!("has {} bytes, and the limit is {size_limit}", json.len())));
    }
    serde_json::from_str::<&RawValue>(json).map_err(|why| Error::invalid(what, format!("is not JSON: {why}")))?;
    round_trip::check_limits(json, size_limit)
        .map_err(|why| Error::invalid(what, format!("cannot be stored: {why}")))?;
    let Some(at) = json.replace("\\\\", "..").find("\\u0000") else { return Ok(()) };
    let (line, column) = (json[..at].matches('\n').count() + 1, at - json[..at].rfind('\n').map_or(0, |n| n + 1) + 1);
    Err(Error::invalid(what, format!("has a NUL at line {line} column {column}, which Postgres cannot store")))
}
