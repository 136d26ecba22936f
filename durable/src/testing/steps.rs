//! Replacing steps' results, and counting their executions.

use std::collections::VecDeque;
use std::fmt;

use super::Kit;
use crate::round_trip::{self, MAX_SIZE_LIMIT};
use crate::workflow::controls::Substitute;
use crate::{Failure, RoundTrip};

/// What a test has arranged for the steps of one name.
#[derive(Default)]
pub(super) struct Script {
    /// The results of the next attempts, one each.
    next: VecDeque<Substitute>,
    /// The result of every attempt after those. With `None`, the step's own body runs.
    then: Option<Substitute>,
    pub executions: usize,
}

impl Script {
    pub fn substitute(&mut self) -> Option<Substitute> {
        let result = self.next.pop_front().or_else(|| self.then.clone());
        self.executions += usize::from(result.is_some());
        result
    }
}

/// All steps of one name, in any run, from [`Kit::step`].
///
/// A step whose result is replaced needs no `#[state]`. It is recorded and retried as usual, except that its `retry_if`
/// is not called.
pub struct StepControl<'k> {
    kit: &'k Kit,
    name: String,
}

impl Kit {
    /// Controls the steps of this name: the function's or the variable's, or the `name` in the annotation.
    ///
    /// # Panics
    ///
    /// If the program has no such step, so that a misspelt name cannot pass a test.
    #[track_caller]
    pub fn step(&self, name: &str) -> StepControl<'_> {
        let registry = self.worker.registry();
        let is_known =
            registry.names.iter().filter_map(|workflow| registry.get(workflow)).any(|it| it.rules.knows_step(name));
        assert!(is_known, "this program has no step named {name:?}");
        StepControl { kit: self, name: name.to_owned() }
    }
}

impl StepControl<'_> {
    fn edit<T>(&self, edit: impl FnOnce(&mut Script) -> T) -> T {
        edit(self.kit.controls.steps.lock().entry(self.name.clone()).or_default())
    }

    /// Makes every attempt give this value. One of another type than the step's stalls the run. For a step that polls, give
    /// the value that its caller gets.
    ///
    /// # Panics
    ///
    /// If the value cannot be stored.
    #[track_caller]
    pub fn returns<T: RoundTrip>(&self, value: T) -> &Self {
        match self.kit.engine.encoding().keys.apply(|| round_trip::encode(&value, MAX_SIZE_LIMIT)) {
            Ok(json) => self.edit(|script| script.then = Some(Substitute::Value(json.into()))),
            Err(refusal) => panic!("the value for step {:?} cannot be stored: {refusal}", self.name),
        }
        self
    }

    /// Makes every attempt fail.
    pub fn fails(&self, failure: impl Into<Failure>) -> &Self {
        let failure = failure.into();
        self.edit(|script| script.then = Some(Substitute::Failure(failure)));
        self
    }

    /// Makes the next attempts fail, this many of them.
    pub fn fails_times(&self, times: usize, failure: impl Into<Failure>) -> &Self {
        let failures = std::iter::repeat_n(Substitute::Failure(failure.into()), times);
        self.edit(|script| script.next.extend(failures));
        self
    }

    /// Makes every look of a step that polls find nothing. A step that does not poll stalls its run.
    pub fn finds_nothing(&self) -> &Self {
        self.edit(|script| script.then = Some(Substitute::NotYet));
        self
    }

    /// Makes the next looks of a step that polls find nothing, this many of them.
    pub fn finds_nothing_times(&self, times: usize) -> &Self {
        self.edit(|script| script.next.extend(std::iter::repeat_n(Substitute::NotYet, times)));
        self
    }

    /// Lets its body run again.
    pub fn restore(&self) {
        self.edit(|script| *script = Script { executions: script.executions, ..Script::default() });
    }

    /// How often the step's body has begun, or its result has been replaced. A replay does not count. The count starts
    /// over each time that [`Kit::crash_everywhere`] runs its scenario.
    pub fn executions(&self) -> usize {
        self.edit(|script| script.executions)
    }
}

impl fmt::Debug for StepControl<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StepControl").field(&self.name).finish()
    }
}
