//! Crashing a scenario at every boundary.

use std::collections::HashMap;
use std::fmt;
use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use uuid::Uuid;

use super::{Kit, Moment};
use crate::Failure;
use crate::model::text;

/// A point at which a worker can crash.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Boundary {
    /// The workflow's name.
    pub workflow: &'static str,
    /// The step's key, such as `charge#2`.
    pub key: String,
    /// Where in the step.
    pub moment: Moment,
    /// Which time the scenario passed this point, counting from 1. A retry or another run of the workflow passes it
    /// again.
    pub occurrence: usize,
}

/// A scenario that has failed.
#[derive(Clone)]
#[non_exhaustive]
pub struct Breach {
    /// Where the worker crashed. `None` if the scenario failed with no crash.
    pub boundary: Option<Boundary>,
    /// The scenario's error, or the message of its panic.
    pub cause: String,
}

/// One run of a scenario: the boundary at which to crash, if any, and the boundaries passed so far.
#[derive(Default)]
pub(super) struct ScenarioRun {
    target: Option<Boundary>,
    passed: Vec<Boundary>,
    occurrences: HashMap<(&'static str, String, Moment), usize>,
}

impl ScenarioRun {
    /// Records that the scenario is passing this boundary, and returns whether the worker is to crash there.
    pub fn crashes_at(&mut self, workflow: &'static str, key: &str, moment: Moment) -> bool {
        let occurrence = self.occurrences.entry((workflow, key.to_owned(), moment)).or_default();
        *occurrence += 1;
        self.passed.push(Boundary { workflow, key: key.to_owned(), moment, occurrence: *occurrence });
        self.passed.last() == self.target.as_ref()
    }
}

impl Kit {
    /// Runs a scenario once undisturbed, and then once for each boundary that it passed, crashing the worker there:
    /// before each step's effect, after it, and after its checkpoint. Returns the boundaries at which it crashed.
    ///
    /// The scenario gets a new id each time. It starts a run under that id, drives it to its end, and checks what must
    /// hold, by returning an error or by panicking. A crash drops every run where it stands and ends its transactions,
    /// and a worker then takes over. The database and `#[state]` values stay as they are, as the outside world would.
    ///
    /// ```no_run
    /// # use durable::{Ctx, Failure, workflow};
    /// # #[workflow] async fn checkout(cx: &mut Ctx<'_>, cents: i64) -> Result<(), Failure> { Ok(()) }
    /// # fn charged(id: &str) -> i64 { 0 }
    /// # async fn test(kit: durable::testing::Kit) -> Result<(), durable::testing::Breach> {
    /// kit.crash_everywhere(async |id| {
    ///     checkout::start(kit.engine(), id, 4_200).await?.result().await?;
    ///     assert_eq!(charged(id), 4_200);
    ///     Ok(())
    /// })
    /// .await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// At the first failure, with the boundary that caused it. A scenario that runs no step is an error too.
    pub async fn crash_everywhere(
        &self,
        mut scenario: impl AsyncFnMut(&str) -> Result<(), Failure>,
    ) -> Result<Vec<Boundary>, Breach> {
        let boundaries = self.run_scenario(None, &mut scenario).await?;
        if boundaries.is_empty() {
            return Err(Breach { boundary: None, cause: "it ran no step, so there is nowhere to crash".to_owned() });
        }
        let mut crashed = Vec::new();
        for boundary in boundaries {
            // If the scenario has a race, this run of it may not reach the boundary, and then nothing crashes.
            if self.run_scenario(Some(boundary.clone()), &mut scenario).await?.contains(&boundary) {
                crashed.push(boundary);
            }
        }
        Ok(crashed)
    }

    /// Runs the scenario once, crashing the worker at `target` if there is one. Returns the boundaries that it passed.
    async fn run_scenario(
        &self,
        target: Option<Boundary>,
        scenario: &mut impl AsyncFnMut(&str) -> Result<(), Failure>,
    ) -> Result<Vec<Boundary>, Breach> {
        self.settle().await.map_err(|error| Breach { boundary: None, cause: error.to_string() })?;
        self.controls.steps.lock().values_mut().for_each(|script| script.executions = 0);
        self.controls.children.lock().values_mut().for_each(super::children::Script::forget_starts);
        *self.controls.scenario_run.lock() = Some(ScenarioRun { target, ..ScenarioRun::default() });
        let result = AssertUnwindSafe(scenario(&format!("trial-{}", Uuid::new_v4().simple()))).catch_unwind().await;
        let ScenarioRun { target, passed, .. } = self.controls.scenario_run.lock().take().unwrap_or_default();
        let cause = match result {
            Ok(Ok(())) => return Ok(passed),
            Ok(Err(failure)) => format!("{failure:#}"),
            Err(panic) => text::of_panic(&*panic).to_string(),
        };
        Err(Breach { boundary: target.filter(|target| passed.contains(target)), cause })
    }
}

impl fmt::Display for Boundary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let moment = match self.moment {
            Moment::BeforeEffect => "before the effect",
            Moment::AfterEffect => "after the effect and before the checkpoint",
            Moment::AfterCheckpoint => "after the checkpoint",
        };
        write!(f, "{moment} of step {:?} in `{}`", self.key, self.workflow)?;
        if self.occurrence > 1 { write!(f, " (occurrence {})", self.occurrence) } else { Ok(()) }
    }
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.boundary {
            Some(boundary) => write!(f, "a crash {boundary} broke the scenario: {}", self.cause),
            None => write!(f, "the scenario failed with no crash: {}", self.cause),
        }
    }
}

/// The same as `Display`, since that is what a failed test shows.
impl fmt::Debug for Breach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Breach {}
