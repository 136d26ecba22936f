//! Acting on one run.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Action, Admin, Filter, Operator};
use crate::engine::complete_termination;
use crate::model::id;
use crate::store::admin::Acted;
use crate::store::refuses_value;
use crate::worker::Wakeup;
use crate::{Error, Status, WorkflowId};

/// Some valid JSON is refused only when Postgres converts it to jsonb. This reports that as an invalid argument named
/// `what`, and any other error as a database error.
pub(super) fn map_jsonb_error(what: &'static str, error: sqlx::Error) -> Error {
    match error.as_database_error().filter(|_| refuses_value(&error)) {
        Some(refusal) => Error::invalid(what, format!("is more than jsonb can hold: {}", refusal.message())),
        None => error.into(),
    }
}

/// The outcome of an action on one run or, in a dry run, the outcome that it would have had.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The run's id.
    pub id: String,
    /// Why nothing was done. Always `None` from [`Admin::act`], which gives an error instead.
    pub refusal: Option<String>,
    /// The id of the run that a fork started.
    pub fork_id: Option<String>,
    /// The steps that a retry, a fork or a supplied value makes run again, in their recorded order. Those of children come last.
    pub steps: Vec<Redone>,
    /// The steps of compensations that have run, and that run again if the fork fails.
    pub compensations: Vec<Redone>,
    /// The steps that a fork keeps and does not repeat, although a compensation that has run may have undone them.
    pub maybe_undone: Vec<Redone>,
    /// Whether it had been done already under the same [`dedupe_key`](Operator::dedupe_key). The lists are then empty.
    pub is_repeat: bool,
}

/// A step that runs again. It may also be a wait, or the start of a child.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Redone {
    /// The id of the run that recorded it: the one that is acted on, or a descendant.
    pub run: String,
    /// Its key in that run.
    pub key: String,
    /// Whether it succeeded before, so that its effect is repeated.
    pub had_succeeded: bool,
}

/// One entry of the list that the SQL returns.
#[derive(Deserialize)]
struct Listed {
    #[serde(flatten)]
    step: Redone,
    /// The name of the field of [`Outcome`] that it belongs in.
    list: String,
}

impl Outcome {
    pub(crate) fn refused(id: &str, reason: String) -> Self {
        Self {
            id: id.to_owned(),
            refusal: Some(reason),
            fork_id: None,
            steps: Vec::new(),
            compensations: Vec::new(),
            maybe_undone: Vec::new(),
            is_repeat: false,
        }
    }
}

impl Admin {
    /// Does this to the run with this id.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if there is no such run, [`Error::Refused`] if the action does not apply to it or is not
    /// safe, and [`Error::InvalidArgument`] for a bad name or bad JSON. In each case nothing has changed.
    pub async fn act(&self, id: impl Into<WorkflowId>, action: &Action, by: &Operator) -> Result<Outcome, Error> {
        let id = &*id.into().0;
        self.act_as(action.id_for(id, by), id, action, by, false).await
    }

    /// Gives what [`act`](Self::act) would, with the steps that would run again, and changes nothing.
    ///
    /// # Errors
    ///
    /// As for `act`.
    pub async fn dry_run(&self, id: impl Into<WorkflowId>, action: &Action, by: &Operator) -> Result<Outcome, Error> {
        let id = &*id.into().0;
        self.act_as(action.id_for(id, by), id, action, by, true).await
    }

    pub(super) async fn act_as(
        &self,
        action_id: Uuid,
        id: &str,
        action: &Action,
        by: &Operator,
        is_dry_run: bool,
    ) -> Result<Outcome, Error> {
        id::check("workflow id", id)?;
        action.check(self.engine.size_limit()).and_then(|()| by.check())?;
        match self.apply(action_id, id, &Filter::new(), action, by, is_dry_run).await? {
            None => Err(Error::NotFound { id: id.to_owned() }),
            Some(Outcome { id, refusal: Some(reason), .. }) => {
                Err(Error::Refused { action: action.name(), id, reason })
            }
            Some(outcome) => Ok(outcome),
        }
    }

    /// Applies the action to one run. Returns `None` if there is no such run, or the run is newer than the filter
    /// allows.
    pub(super) async fn apply(
        &self,
        action_id: Uuid,
        id: &str,
        filter: &Filter,
        action: &Action,
        by: &Operator,
        is_dry_run: bool,
    ) -> Result<Option<Outcome>, Error> {
        let store = self.store()?;
        if let Some(refusal) = self.refuse_mistyped(id, action).await? {
            return Ok(Some(Outcome::refused(id, refusal)));
        }
        let acted = store.retry_briefly(|| store.apply_action(id, action_id, filter, action, by, is_dry_run)).await;
        let acted = acted.map_err(|error| map_jsonb_error(action.json_name(), error))?;
        let Some(Acted { mut refusal, fork_id, redone, is_repeat }) = acted else { return Ok(None) };
        if let Some(refusal) = &mut refusal {
            *refusal += &self.offer_keys(id, action).await?;
        }
        let listed: Vec<Listed> = serde_json::from_str(&redone)
            .map_err(|error| Error::Decode { id: id.to_owned(), reason: error.to_string() })?;
        let [steps, compensations, maybe_undone] = ["steps", "compensations", "maybe_undone"]
            .map(|name| listed.iter().filter(|it| it.list == name).map(|it| it.step.clone()).collect());
        if refusal.is_none() && !is_dry_run {
            self.engine.wakeups().broadcast(Wakeup::ALL);
            if action.name() == "terminate" {
                complete_termination(&self.engine, id).await?;
                let ended =
                    store.find_run(id).await?.map(|found| found.run.status).filter(|it| *it != Status::Cancelled);
                refusal = ended.map(|status| format!("it finished as {status} before the request reached it"));
            }
        }
        let is_repeat = is_repeat && by.dedupe_key.is_some();
        Ok(Some(Outcome { id: id.to_owned(), refusal, fork_id, steps, compensations, maybe_undone, is_repeat }))
    }
}
