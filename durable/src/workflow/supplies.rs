//! Finding the values of a step's `#[state]` and `#[context]` parameters. If there is none, the run stalls.

use std::any::type_name;

use super::{ActiveRun, Attempt, AttemptFailure, NoValue, missing_state};
use crate::model::{Stall, context};
use crate::{Failure, RoundTrip};

pub(super) fn state<'r, S: ?Sized + 'static>(run: &'r ActiveRun, key: &str) -> Result<&'r S, Stall> {
    run.environment
        .states
        .get()
        .ok_or_else(|| Stall::mismatch(&format!("step {key:?} {}", missing_state(type_name::<S>()))))
}

pub(super) fn optional_context<C: RoundTrip>(run: &ActiveRun) -> Result<Option<C>, Stall> {
    run.context.get().map(|json| context::decode(json)).transpose()
}

pub(super) fn context<C: RoundTrip>(run: &ActiveRun, key: &str) -> Result<C, Stall> {
    optional_context(run)?.ok_or_else(|| {
        Stall::mismatch(&format!(
            "step {key:?} needs a `#[context]` of type `{}`, and the run was started without one. Make the parameter an `Option`",
            type_name::<C>()
        ))
    })
}

/// Has the same methods for a batched step's body as a `BodyRunner` has for another's. The calls of one batch have the same context.
#[derive(Debug)]
pub struct BatchSupplier<'a> {
    attempts: &'a [Attempt],
    stall: Option<Stall>,
}

#[allow(missing_docs)]
impl<'a> BatchSupplier<'a> {
    pub fn new(attempts: &'a [Attempt]) -> Self {
        Self { attempts, stall: None }
    }

    pub fn attempt(&self) -> &'a [Attempt] {
        self.attempts
    }

    pub fn state<S: ?Sized + 'static>(&mut self) -> Option<&'a S> {
        self.find(state)
    }

    pub fn optional_context<C: RoundTrip>(&mut self) -> Option<Option<C>> {
        self.find(|run, _| optional_context(run))
    }

    pub fn context<C: RoundTrip>(&mut self) -> Option<C> {
        self.find(context)
    }

    fn find<V>(&mut self, find: impl FnOnce(&'a ActiveRun, &str) -> Result<V, Stall>) -> Option<V> {
        let first = self.attempts.first()?;
        find(first.run.as_ref()?, &first.key).map_err(|stall| self.stall = Some(stall)).ok()
    }

    /// What the body gives if one of its values is missing.
    pub fn missing(&mut self) -> NoValue {
        let failure = self.stall.take().map_or_else(|| "the batch is empty".into(), Failure::stalling);
        NoValue::Failed(AttemptFailure::retryable(failure))
    }
}
