//! The controls through which the test kit replaces steps and children, and crashes workers. An engine that is not under test has none.

use std::sync::Arc;

use crate::Failure;
use crate::model::NewChild;

pub(crate) trait TestControls: Send + Sync {
    /// The result to use for an attempt at the step with this name, instead of running its body.
    fn substitute(&self, step: &str) -> Option<Substitute>;

    /// The child to start in place of this one, whose id is given.
    fn substitute_child(&self, id: &str, child: &NewChild) -> Option<NewChild>;

    /// Crashes the worker if the test asked for a crash at this moment, and returns whether it did. If so, the pass is
    /// about to be dropped.
    fn crashes_at(&self, workflow: &'static str, key: &str, moment: Moment) -> bool;
}

/// What a test puts in place of one execution of a step's body.
#[derive(Clone)]
#[cfg_attr(not(feature = "testing"), allow(dead_code))]
pub(crate) enum Substitute {
    /// The step's result, as JSON.
    Value(Arc<str>),
    Failure(Failure),
    /// A look that finds nothing.
    NotYet,
}

/// A point in a step's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Moment {
    /// Its body is about to run.
    BeforeEffect,
    /// Its body has ended, and nothing is recorded. A tx step has not committed.
    AfterEffect,
    /// Its checkpoint has committed, and the workflow has not been told.
    AfterCheckpoint,
}
