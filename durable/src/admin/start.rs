//! Starting a run without its workflow's code.

use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::Serialize;
use uuid::Uuid;

use super::action::map_jsonb_error;
use super::{Admin, Operator};
use crate::model::admin::check_json;
use crate::model::id;
use crate::model::placement::{Placement, placement_methods};
use crate::model::tags::{Tags, tag_method};
use crate::store::{NewRun, StartOptions};
use crate::telemetry::trace;
use crate::worker::Wakeup;
use crate::{Error, WorkflowId};

/// A run that is about to be started, from [`Admin::start`]. Await it.
///
/// It is idempotent on the id, as a [`Start`](crate::Start) is. An input that does not fit the workflow stalls the run.
#[derive(Debug)]
#[must_use = "a run is not started until this is awaited"]
pub struct StartByName {
    admin: Admin,
    workflow: String,
    input: String,
    by: Operator,
    id: Option<WorkflowId>,
    placement: Placement,
    tags: Tags,
    delay: Option<Duration>,
    deadline: Option<Duration>,
}

/// The result of a [`StartByName`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Started {
    /// The run's id.
    pub id: String,
    /// False if that run had been started already.
    pub is_new: bool,
}

impl Admin {
    /// Starts a run of the workflow with this name. The input is a JSON object keyed by parameter name.
    pub fn start(&self, workflow: impl Into<String>, input: impl Into<String>, by: &Operator) -> StartByName {
        let (workflow, input, (id, placement, tags, delay, deadline)) =
            (workflow.into(), input.into(), Default::default());
        StartByName { admin: self.clone(), workflow, input, by: by.clone(), id, placement, tags, delay, deadline }
    }
}

impl StartByName {
    /// The run's id. The default is a UUID, which is the same for a repeat under a [`dedupe_key`](Operator::dedupe_key).
    pub fn id(mut self, id: impl Into<WorkflowId>) -> Self {
        self.id = Some(id.into());
        self
    }

    placement_methods!();
    tag_method!(tags);

    /// As [`Start::delay`](crate::Start::delay).
    pub fn delay(mut self, delay: Duration) -> Self {
        self.delay = Some(delay);
        self
    }

    /// As [`Start::deadline`](crate::Start::deadline).
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    async fn run(self) -> Result<Started, Error> {
        let Self { admin, workflow, input, by, id, placement, tags, delay, deadline } = self;
        let (store, run_id) = (admin.store()?, Uuid::now_v7());
        let id = id.map_or_else(|| by.action_id(&["start", &workflow, &input]).to_string(), |WorkflowId(id)| id);
        id::check("workflow id", &id).and(id::check_name("workflow name", &workflow))?;
        placement.check().and(tags.check()).and(by.check()).and(Error::if_zero("deadline", deadline))?;
        check_json("input", &input, admin.engine.size_limit())?;
        if !input.trim_start().starts_with('{') {
            return Err(Error::invalid("input", "must be a JSON object keyed by parameter name, or {} for none"));
        }
        let options = StartOptions { delay, deadline, tags, ..StartOptions::default() };
        let run = NewRun {
            id,
            run_id,
            name: workflow.into(),
            placement,
            input,
            is_same_input: None,
            trace: trace::current(),
            options,
        };
        match store
            .retry_briefly(|| store.start_as_operator(&run, &by))
            .await
            .map_err(|error| map_jsonb_error("input", error))?
        {
            (id, Some(reason), _) => Err(Error::Conflict { id, reason }),
            (id, None, is_new) => {
                admin.engine.wakeups().broadcast(Wakeup::DUE);
                Ok(Started { id, is_new })
            }
        }
    }
}

impl IntoFuture for StartByName {
    type Output = Result<Started, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}
