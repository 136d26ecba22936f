//! Sending requests and completing callbacks, without the workflow's types.

use super::action::map_jsonb_error;
use super::{Action, Admin, Operator};
use crate::engine::check_token;
use crate::model::admin::check_json;
use crate::model::{Content, REQUEST};
use crate::store::was_first;
use crate::worker::Wakeup;
use crate::{Error, Failure, WorkflowId};

impl Admin {
    /// Sends the request with this name and this JSON payload, records who did, and waits for the answer, which it returns as JSON.
    ///
    /// # Errors
    ///
    /// As for [`act`](Self::act) if nothing is sent, and as for a [`SendRequest`](crate::SendRequest) afterwards.
    pub async fn request(
        &self,
        id: impl Into<WorkflowId>,
        name: impl Into<String>,
        json: impl Into<String>,
        by: &Operator,
    ) -> Result<String, Error> {
        let (WorkflowId(id), name) = (id.into(), name.into());
        let action = Action::request(name.clone(), json.into());
        let action_id = action.id_for(&id, by);
        self.act_as(action_id, &id, &action, by, false).await?;
        let (store, name) = (self.store()?, format!("{name}{REQUEST}"));
        match store.retry_through_outages(&id, || store.request_of(&id, &name, action_id)).await? {
            Some(request) => self.engine.answer_to(&id, request).await,
            None => Err(Error::Finished { id }),
        }
    }

    /// Completes the callback with this token with this JSON payload, and records on its run who did. Returns false if it had been
    /// completed already.
    ///
    /// # Errors
    ///
    /// As for a [`Complete`](crate::Complete), and [`Error::InvalidArgument`] for bad JSON.
    pub async fn complete(&self, token: &str, json: &str, by: &Operator) -> Result<bool, Error> {
        check_json("payload", json, self.engine.size_limit())?;
        self.complete_with(token, &Content::Output(json.into()), by).await
    }

    /// The same with a failure that has this message.
    ///
    /// # Errors
    ///
    /// As for a [`Complete`](crate::Complete).
    pub async fn fail(&self, token: &str, message: &str, by: &Operator) -> Result<bool, Error> {
        self.complete_with(token, &Content::Error(Failure::permanent(message).to_json().into()), by).await
    }

    /// The token of the callback that the run is waiting for under this key.
    #[cfg(feature = "dashboard")]
    pub(crate) async fn awaited_token(&self, id: &str, key: &str) -> Result<String, Error> {
        crate::model::id::check("workflow id", id)?;
        let store = self.store()?;
        let row = store.find_run(id).await?.ok_or_else(|| Error::NotFound { id: id.to_owned() })?;
        let message = row.awaits.into_iter().flatten().find(|it| it.key == key).and_then(|it| it.message);
        store.token_for(id, &message.unwrap_or_default()).await?.ok_or_else(|| {
            let reason = "it no longer waits for that callback".to_owned();
            Error::Refused { action: "complete", id: id.to_owned(), reason }
        })
    }

    async fn complete_with(&self, token: &str, content: &Content, by: &Operator) -> Result<bool, Error> {
        check_token(token).and_then(|()| by.check())?;
        let store = self.store()?;
        let sent = store.retry_briefly(|| store.complete_as_operator(token, content, by)).await;
        was_first(&sent.map_err(|error| map_jsonb_error("payload", error))?)
            .inspect(|_| self.engine.wakeups().broadcast(Wakeup::WOKEN))
    }
}
