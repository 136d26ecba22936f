//! Completing a callback by its token.

use std::fmt;

use futures_util::future::BoxFuture;
use sqlx::{Connection, PgConnection};

use super::Engine;
use crate::model::{Content, current_workflow};
use crate::round_trip::{Codec, RoundTrip};
use crate::store::was_first;
use crate::worker::Wakeup;
use crate::{Error, Failure};

/// A completion that is about to be sent, from [`Engine::complete`] or [`Engine::fail`]. Await it, or make it part of a transaction
/// with [`in_tx`](Self::in_tx).
///
/// It gives false if the callback had been completed already, and then changes nothing. It fails with [`Error::UnknownToken`] or
/// [`Error::LateToken`] if no workflow waits for the token.
#[must_use = "nothing is sent until this is awaited"]
pub struct Complete {
    engine: Engine,
    token: String,
    content: Result<Content, Error>,
}

impl Engine {
    /// Completes the [callback](crate::Ctx::callback) with this token. The token may be any text that came from outside.
    pub fn complete<T: RoundTrip>(&self, token: impl AsRef<str>, value: T) -> Complete {
        let content = self
            .encoding()
            .encode("payload of a callback", Codec::new(), &value)
            .map(|json| Content::Output(json.into()));
        Complete { engine: self.clone(), token: token.as_ref().to_owned(), content }
    }

    /// Completes the callback with a failure, which the workflow gets from [`result`](crate::Callback::result).
    pub fn fail(&self, token: impl AsRef<str>, failure: impl Into<Failure>) -> Complete {
        let content = Ok(Content::Error(failure.into().into_plain().to_json().into()));
        Complete { engine: self.clone(), token: token.as_ref().to_owned(), content }
    }
}

/// Refuses text that no token can be, before Postgres could refuse it and abort the caller's transaction.
pub(crate) fn check_token(token: &str) -> Result<(), Error> {
    (token.len() == 32 && token.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some(()).ok_or(Error::UnknownToken)
}

impl Complete {
    /// Sends it in the application's transaction: the callback is completed if and only if that commits.
    ///
    /// # Errors
    ///
    /// A token that is unknown or late, a bad payload and a connection with no transaction all leave the transaction usable.
    pub async fn in_tx(self, tx: &mut PgConnection) -> Result<bool, Error> {
        let (engine, token, content) = self.check()?;
        if !tx.is_in_transaction() {
            return Err(Error::NoTransaction);
        }
        let sent = engine.store().complete_in(tx, &token, &content).await?;
        was_first(&sent).inspect(|_| engine.client.wakeups.broadcast(Wakeup::WOKEN))
    }

    fn check(self) -> Result<(Engine, String, Content), Error> {
        current_workflow::forbid("complete")?;
        check_token(&self.token)?;
        Ok((self.engine, self.token, self.content?))
    }
}

impl IntoFuture for Complete {
    type Output = Result<bool, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (engine, token, content) = self.check()?;
            let sent = engine.store().retry_briefly(|| engine.store().complete(&token, &content)).await?;
            was_first(&sent).inspect(|_| engine.client.wakeups.broadcast(Wakeup::WOKEN))
        })
    }
}

impl fmt::Debug for Complete {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Complete").finish_non_exhaustive()
    }
}
