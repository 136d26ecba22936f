//! Reading the value that a run was given as its context.

use std::sync::Arc;

use super::supplies::optional_context;
use super::{Attempt, Ctx};
use crate::{Failure, RoundTrip};

impl Ctx<'_> {
    /// The run's [context](crate::Start::context), if it has one. One that does not decode as `C` stalls the run.
    pub fn context<C: RoundTrip>(&self) -> Option<C> {
        optional_context(&self.run).map_err(|stall| self.run.replay.stall_as(stall)).ok().flatten()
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
        let Some(run) = &self.run else { return Ok(None) };
        run.environment.encoding.keys.apply(|| optional_context(run)).map_err(Failure::stalling)
    }
}
