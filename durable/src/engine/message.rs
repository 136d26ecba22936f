//! Signalling, cancelling and terminating a run from outside.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::{Connection, PgConnection};
use uuid::Uuid;

use super::{Engine, Handle, detach};
use crate::model::{CANCEL, Outgoing, TERMINATE, automatic_key, current_workflow, id};
use crate::store::{Backoff, Sent};
use crate::worker::Wakeup;
use crate::{Error, Signal, Workflow};

/// A signal that is about to be sent, from [`Handle::signal`]. Await it, or make it part of a transaction with
/// [`in_tx`](Self::in_tx).
///
/// It fails with [`Error::NotFound`] or [`Error::Finished`] if there is no run to receive it. A run that is
/// just about to finish accepts it and never reads it.
#[must_use = "nothing is sent until this is awaited"]
pub struct SendSignal<W>(PendingMessage<W>);

/// A request to stop a run, from [`Handle::cancel`] or [`Handle::terminate`]. Await it, or make it part of a
/// transaction with [`in_tx`](Self::in_tx). It gives false if the run has finished already.
#[must_use = "nothing is sent until this is awaited"]
pub struct Stop<W>(PendingMessage<W>);

/// A message that has not been sent yet. If its payload did not encode, sending it returns that error.
struct PendingMessage<W> {
    engine: Engine,
    message: Result<Outgoing, Error>,
    workflow: PhantomData<fn() -> W>,
}

impl<W: Workflow> Handle<W> {
    /// Sends the run a signal, which is kept until the workflow [`receive`](crate::Ctx::receive)s it.
    pub fn signal<T>(&self, signal: Signal<T>, payload: T) -> SendSignal<W> {
        let payload =
            self.engine.encoding().encode(format_args!("payload of signal {:?}", signal.name), signal.codec, &payload);
        SendSignal(self.pending_message(signal.name, payload.map(Some)))
    }

    /// Asks the run to stop. In each branch that is open, the current wait or else the next operation fails with
    /// [`FailureKind::Cancelled`](crate::FailureKind::Cancelled), once. Steps under way finish, later ones run
    /// as usual, and its attached children are cancelled too. A run that has not begun ends without running.
    pub fn cancel(&self) -> Stop<W> {
        Stop(self.pending_message(CANCEL, Ok(None)))
    }

    /// Stops the run and its children outright, even if stalled. No more of its code runs, so nothing is
    /// compensated, and its open tx steps roll back.
    ///
    /// When awaited, the run has ended by the time this returns. In a transaction, a worker ends it soon after
    /// the commit.
    pub fn terminate(&self) -> Stop<W> {
        Stop(self.pending_message(TERMINATE, Ok(None)))
    }

    fn pending_message(&self, name: &'static str, payload: Result<Option<String>, Error>) -> PendingMessage<W> {
        let message = payload.map(|payload| Outgoing {
            to: self.id().to_owned(),
            workflow: Some(W::NAME),
            name,
            payload,
            dedupe_key: None,
        });
        PendingMessage { engine: self.engine.clone(), message, workflow: PhantomData }
    }
}

impl<W> PendingMessage<W> {
    fn check(self) -> Result<(Engine, Outgoing), Error> {
        let message = self.message?;
        current_workflow::forbid(message.name.strip_prefix('@').unwrap_or("signal"))?;
        id::check("workflow id", &message.to)?;
        message.dedupe_key.iter().try_for_each(|key| id::check_key("deduplication key", key))?;
        Ok((self.engine, message))
    }

    async fn send_in(self, tx: &mut PgConnection) -> Result<(), Error> {
        let (engine, message) = self.check()?;
        if !tx.is_in_transaction() {
            return Err(Error::NoTransaction);
        }
        let sent = engine.store().send_in(tx, &message).await?;
        finish_send(&engine, &message, sent)
    }

    async fn send(self) -> Result<(), Error> {
        let (engine, mut message) = self.check()?;
        // Every message gets a deduplication key, so that a retry after a lost reply cannot send it twice.
        message.dedupe_key.get_or_insert_with(|| automatic_key(Uuid::new_v4()));
        detach(async move {
            let store = engine.store();
            finish_send(&engine, &message, store.retry_briefly(|| store.send(&message)).await?)?;
            if message.name == TERMINATE { complete_termination(&engine, &message.to).await } else { Ok(()) }
        })
        .await
    }
}

/// Carries out the termination that this run has been sent. Workers normally do this, but there may be none.
pub(crate) async fn complete_termination(engine: &Engine, id: &str) -> Result<(), Error> {
    let (store, mut backoff) = (engine.store(), Backoff::up_to(Duration::from_millis(100)));
    while !store.retry_briefly(|| store.complete_termination(id)).await? {
        backoff.wait().await;
    }
    engine.client.wakeups.broadcast(Wakeup::ALL);
    Ok(())
}

/// Wakes the workers if the message was accepted, and otherwise returns the error for the caller.
fn finish_send(engine: &Engine, message: &Outgoing, sent: Sent) -> Result<(), Error> {
    let id = message.to.clone();
    match sent {
        Sent::Accepted => engine.client.wakeups.broadcast(Wakeup::WOKEN),
        Sent::Finished => return Err(Error::Finished { id }),
        Sent::Unknown | Sent::Lost => return Err(Error::NotFound { id }),
        Sent::OtherWorkflow(name) => return Err(Error::other_workflow(id, &name)),
    }
    Ok(())
}

impl<W> SendSignal<W> {
    /// Sends it only if no signal of its kind has been sent to this run under `key`, which has up to 256 bytes.
    /// A repeat succeeds and does nothing, even after the run has finished. Keys that begin with `@auto:` are the
    /// engine's own.
    pub fn dedupe_key(mut self, key: impl fmt::Display) -> Self {
        if let Ok(message) = &mut self.0.message {
            message.dedupe_key = Some(key.to_string());
        }
        self
    }

    /// Sends it in the application's transaction: it is delivered if and only if that commits.
    ///
    /// # Errors
    ///
    /// An unknown or finished run, a bad payload and a connection with no transaction all leave the transaction
    /// usable.
    pub async fn in_tx(self, tx: &mut PgConnection) -> Result<(), Error> {
        self.0.send_in(tx).await
    }
}

impl<W> Stop<W> {
    /// Makes the request in the application's transaction: it takes effect if and only if that commits.
    ///
    /// # Errors
    ///
    /// An unknown run and a connection with no transaction both leave the transaction usable.
    pub async fn in_tx(self, tx: &mut PgConnection) -> Result<bool, Error> {
        was_unfinished(self.0.send_in(tx).await)
    }
}

fn was_unfinished(sent: Result<(), Error>) -> Result<bool, Error> {
    match sent {
        Err(Error::Finished { .. }) => Ok(false),
        sent => sent.map(|()| true),
    }
}

impl<W: Workflow> IntoFuture for SendSignal<W> {
    type Output = Result<(), Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.0.send())
    }
}

impl<W: Workflow> IntoFuture for Stop<W> {
    type Output = Result<bool, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move { was_unfinished(self.0.send().await) })
    }
}

impl<W> fmt::Debug for SendSignal<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SendSignal").finish_non_exhaustive()
    }
}

impl<W> fmt::Debug for Stop<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stop").finish_non_exhaustive()
    }
}
