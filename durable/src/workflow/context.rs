//! Reading the value that a run was given as its context.

use std::sync::Arc;

use super::{Attempt, Ctx};
use crate::model::context;
use crate::{Failure, RoundTrip};

impl Ctx<'_> {
    /// The run's [context](crate::Start::context), if it has one. One that does not decode as `C` stalls the run.
    pub fn context<C: RoundTrip>(&self) -> Option<C> {
        context::decode(self.run.context.get()?).map_err(|stall| self.run.replay.stall_as(stall)).ok()
    }

    /// The context as JSON, for a child or for the run's next history.
    pub(super) fn context_to_pass_on(&self) -> Option<String> {
        self.run.context.get().map(|json| self.run.environment.encoding.keys.renew(json).into_owned())
    }

    pub(crate) fn set_context(&self, context: Arc<str>) {
        self.run.context.get_or_init(|| context);
    }
}

impl Attempt {
    /// The run's [context](crate::Start::context), if it has one.
    ///
    /// # Errors
    ///
    /// If it does not decode as `C`. Return that failure, and the run stalls without the step having failed.
    pub fn context<C: RoundTrip>(&self) -> Result<Option<C>, Failure> {
        let Some((run, json)) = self.run.as_ref().and_then(|run| Some((run, run.context.get()?))) else {
            return Ok(None);
        };
        run.environment.encoding.keys.apply(|| context::decode(json)).map(Some).map_err(Failure::stalling)
    }
}
