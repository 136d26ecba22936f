//! Callbacks: waits that whoever has a token can end.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::wait::unless_timed_out;
use super::{ActiveRun, Ctx, Step};
use crate::model::{CALLBACK, callback_message, micros};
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
        let step = Step::new(self, &record_name("callback", name), Task::Callback, Codec::new(), None);
        let key = step.key.clone();
        Ok(Callback { token: step.outcome().await?, run: self.run.clone(), key, codec: Codec::new(), has_ended: false })
    }
}

/// A callback whose token can be handed out, from [`Ctx::callback`]. If the workflow drops it, the token is late from then on.
#[must_use = "its token is of no use unless its result is awaited"]
pub struct Callback<T> {
    run: Arc<ActiveRun>,
    key: Arc<str>,
    token: String,
    codec: Codec<T>,
    /// Whether the wait for it has its outcome.
    has_ended: bool,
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

    /// The key of one of the wait's records. `sql/routines/callbacks.sql` finds them from the callback's own key.
    fn key_of(&self, kind: &str) -> String {
        self.key.replacen(CALLBACK, &format!("@{kind}:{CALLBACK}"), 1)
    }
}

impl<T> CallbackResult<'_, '_, T> {
    /// Waits for at most this long, and then gives `None`. From the deadline on, the token is late.
    ///
    /// # Errors
    ///
    /// If the callback is completed with a failure, or the run is cancelled.
    pub async fn timeout(self, timeout: Duration) -> Result<Option<T>, Failure> {
        let (key, task) = (self.callback.key_of("deadline"), Task::Deadline(micros(timeout)));
        let deadline = Step::keyed(self.cx, key, task, Codec::new(), None).outcome().await?;
        unless_timed_out(self.until(Some(deadline)).await)
    }

    async fn until(mut self, deadline: Option<i64>) -> Result<T, Failure> {
        let wait = Task::Wait(Wait { message: Some(callback_message(&self.callback.token)), deadline });
        let outcome =
            Step::keyed(self.cx, self.callback.key_of("receive"), wait, self.callback.codec, None).outcome().await;
        self.callback.has_ended = true;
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
        if !self.has_ended {
            self.run.replay.note_dropped(Dropped::Callback(std::mem::take(&mut self.token)));
        }
    }
}

/// It leaves the token out, which is a secret.
impl<T> fmt::Debug for Callback<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Callback").field(&self.key).finish()
    }
}

impl<T> fmt::Debug for CallbackResult<'_, '_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CallbackResult").field(&self.callback).finish()
    }
}
