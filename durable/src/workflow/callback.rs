//! Callbacks: waits that whoever has a token can end.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::wait::unless_timed_out;
use super::{ActiveRun, Ctx, Step};
use crate::model::{callback_message, micros};
use crate::replay::{Dropped, Task, Wait, record_name};
use crate::round_trip::Codec;
use crate::{Failure, RoundTrip};

impl Ctx<'_> {
    /// Makes a token to put in a link or give to a webhook. Whoever has it can [`complete`](crate::Engine::complete) the callback,
    /// once, with a `T` or a failure.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use durable::{Ctx, Failure, step, workflow};
    /// # #[step] async fn ask_reviewer(token: &str) -> Result<(), Failure> { Ok(()) }
    /// #[workflow]
    /// async fn review(cx: &mut Ctx<'_>) -> Result<bool, Failure> {
    ///     let callback = cx.callback::<bool>("review").await?;
    ///     ask_reviewer(cx, callback.token()).await?;
    ///     Ok(callback.result(cx).timeout(Duration::from_secs(86_400)).await?.unwrap_or(false))
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If the run is cancelled.
    pub async fn callback<T: RoundTrip>(&mut self, name: &str) -> Result<Callback<T>, Failure> {
        let name = record_name("callback", name);
        let token = self.perform(&name, Task::Callback).await?;
        Ok(Callback { token, run: self.run.clone(), name, codec: Codec::new(), has_result: false })
    }
}

/// A callback whose token can be handed out, from [`Ctx::callback`]. If the workflow drops it, the token is late from then on.
#[must_use = "its token is of no use unless its result is awaited"]
pub struct Callback<T> {
    run: Arc<ActiveRun>,
    /// The name of the record that has the token.
    name: String,
    token: String,
    codec: Codec<T>,
    has_result: bool,
}

/// A callback that is about to be waited for, from [`Callback::result`].
#[must_use = "nothing is waited for until this is awaited"]
pub struct CallbackResult<'a, 'run, T> {
    cx: &'a mut Ctx<'run>,
    callback: Callback<T>,
}

impl<T> Callback<T> {
    /// The token: 32 random hexadecimal digits, the same on every replay. It tells nothing of the run.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Waits until the callback is completed, which it may be already, holding no slot or connection. Await it, or give it a
    /// [`timeout`](CallbackResult::timeout). It fails if the callback is completed with a failure, or the run is cancelled.
    ///
    /// A payload that does not decode is set aside, and the token can then be used again.
    pub fn result<'a, 'run>(self, cx: &'a mut Ctx<'run>) -> CallbackResult<'a, 'run, T> {
        CallbackResult { cx, callback: self }
    }
}

impl<T> CallbackResult<'_, '_, T> {
    /// Waits for at most this long, and then gives `None`. From the deadline on, the token is late.
    ///
    /// # Errors
    ///
    /// If the callback is completed with a failure, or the run is cancelled.
    pub async fn timeout(self, timeout: Duration) -> Result<Option<T>, Failure> {
        let task = Task::CallbackDeadline { token: self.callback.token.as_str().into(), after: micros(timeout) };
        let deadline = self.cx.perform(&format!("@deadline:{}", self.callback.name), task).await?;
        unless_timed_out(self.until(Some(deadline)).await)
    }

    async fn until(mut self, deadline: Option<i64>) -> Result<T, Failure> {
        let wait = Task::Wait(Wait { message: Some(callback_message(&self.callback.token)), deadline });
        let name = format!("@receive:{}", self.callback.name);
        let outcome = Step::new(self.cx, &name, wait, self.callback.codec, None).outcome().await;
        self.callback.has_result = outcome.is_ok();
        outcome
    }
}

impl<'a, T: 'static> IntoFuture for CallbackResult<'a, '_, T> {
    type Output = Result<T, Failure>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.until(None))
    }
}

impl<T> Drop for Callback<T> {
    fn drop(&mut self) {
        if !self.has_result {
            self.run.replay.note_dropped(Dropped::Callback(std::mem::take(&mut self.token)));
        }
    }
}

/// It leaves the token out, which is a secret.
impl<T> fmt::Debug for Callback<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Callback").field(&self.name).finish()
    }
}

impl<T> fmt::Debug for CallbackResult<'_, '_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CallbackResult").field(&self.callback).finish()
    }
}
