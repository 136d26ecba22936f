//! Taking a rate limit's token for an attempt.

use std::time::Duration;

use super::{Done, Supervisor};
use crate::model::Stall;
use crate::replay::{Request, Task};
use crate::store::Token;

impl Supervisor<'_> {
    /// Takes a token if the attempt needs one. If there is none, returns how long to wait before asking again. Call
    /// this after acquiring everything else that the attempt needs, so that the body begins right after its token is
    /// taken.
    pub(super) async fn take_rate_token(&mut self) -> Result<Option<Duration>, Done> {
        let Task::Step(spec, key, ..) = &self.request.task else { return Ok(None) };
        let Some(limit) = spec.rate_limit.filter(|_| !self.has_token) else { return Ok(None) };
        self.until_allowed().await?;
        self.woken = Some(self.pass.woken.subscribe());
        let (store, fence, step) = (self.store(), &self.pass.run.fence, &self.request.key);
        match self
            .pass
            .retry("take a rate limit's token", || store.take_token(fence, step, limit, key.as_deref()))
            .await?
        {
            Token::Taken => {
                self.has_token = true;
                Ok(None)
            }
            Token::AskAgainIn(wait) => Ok(Some(wait)),
            Token::Lost => Err(self.pass.mark_lost()),
            Token::NoSuchLimit => Err(self.stall(Stall::mismatch(&format!(
                "step {step:?} has the rate limit {limit:?}, and there is none of that name. Declare it, then resume"
            )))),
        }
    }

    /// Waits before asking for a token again. The wait ends early if the run has been woken since it asked, because
    /// changing the limit wakes the run.
    pub(super) async fn wait_for_token(&mut self, wait: Duration) -> Result<(), Done> {
        let (mut woken, shielded) =
            (self.woken.take().ok_or(Done)?, self.request.shielded || self.request.may_have_begun);
        self.back_off(wait, Request { shielded, ..self.request_so_far() }, woken.changed()).await
    }
}
