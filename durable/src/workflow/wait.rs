//! Sleeping, and receiving and sending signals.
//!
//! A wait with a deadline is two records. The first fixes the deadline, so that no later pass can move it,
//! and the second says how the wait ended.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;

use super::{Ctx, Step};
use crate::model::{Outgoing, id, micros, micros_of};
use crate::replay::{Task, Wait, record_name};
use crate::round_trip::Codec;
use crate::{Failure, FailureKind, Signal, WorkflowId};

impl<'run> Ctx<'run> {
    /// Waits for this long, by the database's clock, holding no slot or connection.
    ///
    /// The deadline is recorded under `name` when a pass first gets here, and never moves.
    ///
    /// # Errors
    ///
    /// If the run is cancelled.
    pub async fn sleep(&mut self, name: &str, duration: Duration) -> Result<(), Failure> {
        self.sleep_as(name, Task::Deadline(micros(duration))).await
    }

    /// Like [`sleep`](Self::sleep), until this time. If the time has passed, it does not wait.
    ///
    /// # Errors
    ///
    /// If the run is cancelled.
    pub async fn sleep_until(&mut self, name: &str, time: impl Into<SystemTime>) -> Result<(), Failure> {
        self.sleep_as(name, Task::FixedDeadline(micros_of(time.into()))).await
    }

    async fn sleep_as(&mut self, name: &str, deadline: Task) -> Result<(), Failure> {
        let deadline = Some(self.perform(&record_name("sleep", name), deadline).await?);
        self.perform(&record_name("woke", name), Task::Wait(Wait { message: None, deadline })).await
    }

    /// Waits for the next signal of this kind, holding no slot or connection. Await it, or give it a
    /// [`timeout`](Receive::timeout). It fails only if the run is cancelled.
    ///
    /// A signal that came early has been kept. One whose payload does not decode is set aside, as `rejected`
    /// in the view `durable.signals`. A receive that loses a `select!` leaves its signal for the next.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use durable::{Ctx, Failure, Signal, workflow};
    /// const APPROVAL: Signal<bool> = Signal::new("approval");
    ///
    /// #[workflow]
    /// async fn review(cx: &mut Ctx<'_>) -> Result<bool, Failure> {
    ///     Ok(cx.receive(APPROVAL).timeout(Duration::from_secs(86_400)).await?.unwrap_or(false))
    /// }
    /// ```
    pub fn receive<T>(&mut self, signal: Signal<T>) -> Receive<'_, 'run, T> {
        Receive { cx: self, signal }
    }

    /// Waits for the next message with this name, and returns its payload and its id.
    pub(super) async fn receive_named<T>(
        &mut self,
        name: &str,
        codec: Codec<T>,
        timeout: Option<Duration>,
    ) -> Result<(T, Option<i64>), Failure> {
        let deadline = match timeout {
            Some(timeout) => Some(self.perform(&record_name("deadline", name), Task::Deadline(micros(timeout))).await?),
            None => None,
        };
        let wait = Task::Wait(Wait { message: Some(name.to_owned()), deadline });
        Step::new(self, &record_name("receive", name), wait, codec, None).outcome_and_message().await
    }

    /// The next signal of this kind if one has been sent, without waiting. The answer is recorded.
    ///
    /// # Errors
    ///
    /// If the run is cancelled.
    pub async fn try_receive<T>(&mut self, signal: Signal<T>) -> Result<Option<T>, Failure> {
        self.receive(signal).timeout(Duration::ZERO).await
    }

    /// Sends a signal to another run, once however often this one is replayed. Returns false if there is no
    /// such run, or it has finished.
    ///
    /// # Errors
    ///
    /// If the id is not valid, or this run is cancelled. A payload that cannot be stored stalls this run.
    pub async fn signal<T>(
        &mut self,
        to: impl Into<WorkflowId>,
        signal: Signal<T>,
        payload: T,
    ) -> Result<bool, Failure> {
        let WorkflowId(to) = to.into();
        id::check("workflow id", &to).map_err(Failure::permanent)?;
        let payload = self.encode(signal.codec, payload, || format!("the payload of signal {:?}", signal.name)).await;
        let fingerprint = super::fingerprint(&to, &payload);
        let message = Outgoing { to, workflow: None, name: signal.name, payload: Some(payload), dedupe_key: None };
        let name = record_name("signal", signal.name);
        Step::new(self, &name, Task::Send(Arc::new(message)), Codec::new(), fingerprint).outcome().await
    }
}

/// A signal that is about to be waited for, from [`Ctx::receive`].
#[must_use = "nothing is received until this is awaited"]
pub struct Receive<'a, 'run, T> {
    cx: &'a mut Ctx<'run>,
    signal: Signal<T>,
}

impl<T> Receive<'_, '_, T> {
    /// Waits for at most this long, and then gives `None`. A signal that was sent before the deadline wins, even
    /// if no worker was there to see it; a later one is kept for the next receive.
    ///
    /// # Errors
    ///
    /// If the run is cancelled.
    pub async fn timeout(self, timeout: Duration) -> Result<Option<T>, Failure> {
        unless_timed_out(self.within(Some(timeout)).await)
    }

    async fn within(self, timeout: Option<Duration>) -> Result<T, Failure> {
        Ok(self.cx.receive_named(self.signal.name, self.signal.codec, timeout).await?.0)
    }
}

pub(super) fn unless_timed_out<T>(waited: Result<T, Failure>) -> Result<Option<T>, Failure> {
    match waited {
        Err(failure) if failure.kind() == FailureKind::Timeout => Ok(None),
        waited => waited.map(Some),
    }
}

impl<'a, T: 'static> IntoFuture for Receive<'a, '_, T> {
    type Output = Result<T, Failure>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.within(None))
    }
}

impl<T> fmt::Debug for Receive<'_, '_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Receive").field(&self.signal).finish()
    }
}
