//! Sending a request to a run, and waiting for its answer.

use std::fmt;

use futures_util::future::BoxFuture;
use uuid::Uuid;

use super::{Engine, Handle};
use crate::model::{Answer, Content, automatic_key, id};
use crate::round_trip::Codec;
use crate::store::{Requested, Sent};
use crate::worker::Wakeup;
use crate::{Error, Failure, Request, Workflow};

/// A request that is about to be sent, from [`Handle::request`]. Await it for the answer. Waiting holds no connection, and lasts
/// through an outage.
///
/// | It fails with | If |
/// |---|---|
/// | [`Error::Failed`] | the workflow refuses the request or drops its reply, or the payload does not decode there |
/// | [`Error::Finished`] | the run has finished, or ends without answering |
/// | [`Error::Stalled`] | the run is stalled, or stalls before it answers |
///
/// Once it has been sent, the request stays with the run, even if the run stalls or the caller stops waiting. Give it a
/// [`dedupe_key`](Self::dedupe_key) to be able to ask again.
#[must_use = "nothing is sent until this is awaited"]
pub struct SendRequest<W, Out> {
    run: Handle<W>,
    name: String,
    payload: Result<String, Error>,
    answer: Codec<Out>,
    dedupe_key: Option<String>,
}

impl<W: Workflow> Handle<W> {
    /// Sends the run a request, which is kept until the workflow [`accept`](crate::Ctx::accept)s it, and waits for the answer.
    pub fn request<In, Out>(&self, request: Request<In, Out>, payload: In) -> SendRequest<W, Out> {
        let payload = self.engine.encoding().encode(
            format_args!("payload of request {:?}", request.name),
            request.payload,
            &payload,
        );
        SendRequest {
            run: self.clone(),
            name: request.message_name(),
            payload,
            answer: request.answer,
            dedupe_key: None,
        }
    }
}

impl<W: Workflow, Out> SendRequest<W, Out> {
    /// Sends it only if no request of its kind has been sent to this run under `key`, which has up to 256 bytes. A repeat gets the first
    /// one's answer, whatever its own payload, even after the run has continued as new or finished.
    pub fn dedupe_key(mut self, key: impl fmt::Display) -> Self {
        self.dedupe_key = Some(key.to_string());
        self
    }

    async fn send(self) -> Result<Out, Error> {
        let Self { run, name, payload, answer, dedupe_key } = self;
        run.check("request")?;
        dedupe_key.iter().try_for_each(|key| id::check_key("deduplication key", key))?;
        let (payload, key) = (payload?, dedupe_key.unwrap_or_else(|| automatic_key(Uuid::new_v4())));
        let (store, id) = (run.engine.store(), run.id().to_owned());
        let request = match store.retry_briefly(|| store.send_request(&id, W::NAME, &name, &payload, &key)).await? {
            Requested::Stored(request) => request,
            Requested::Stalled(reason) => return Err(Error::Stalled { id, reason }),
            Requested::NotSent(Sent::Finished) => return Err(Error::Finished { id }),
            Requested::NotSent(Sent::OtherWorkflow(name)) => return Err(Error::other_workflow(id, &name)),
            Requested::NotSent(_) => return Err(Error::NotFound { id }),
        };
        run.engine.client.wakeups.broadcast(Wakeup::WOKEN);
        let json = run.engine.answer_to(&id, request).await?;
        run.engine.encoding().decode(&id, answer, &json)
    }
}

impl Engine {
    /// Waits for the answer to the run's request with this id, and returns it as JSON.
    pub(crate) async fn answer_to(&self, id: &str, request: i64) -> Result<String, Error> {
        let id = id.to_owned();
        match self.client.results.answer_to(&id, request).await? {
            Answer::Given(Content::Output(json)) => Ok(json.to_string()),
            Answer::Given(refusal) => Err(self
                .encoding()
                .failure(refusal.text())
                .map_or_else(|reason| Error::Decode { id, reason }, Error::Failed)),
            Answer::Rejected(why) => {
                Err(Error::Failed(Failure::permanent(format!("the request's payload does not decode: {why}"))))
            }
            Answer::Stalled(reason) => Err(Error::Stalled { id, reason }),
            Answer::Finished => Err(Error::Finished { id }),
        }
    }
}

impl<W: Workflow, Out: 'static> IntoFuture for SendRequest<W, Out> {
    type Output = Result<Out, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.send())
    }
}

impl<W, Out> fmt::Debug for SendRequest<W, Out> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendRequest").field("name", &self.name).finish_non_exhaustive()
    }
}
