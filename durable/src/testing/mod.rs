//! Testing workflows on the production engine and a real Postgres.
//!
//! | To | Use |
//! |---|---|
//! | skip a wait | [`Kit::advance`] |
//! | replace a step, make it fail, or count it | [`Kit::step`] |
//! | stand in for a child workflow | [`Kit::child`] |
//! | crash at every boundary | [`Kit::crash_everywhere`] |
//! | check a build against runs in flight | [`ReplayCheck`] |
//! | check names and types against the last release's, with no database | [`Manifest`] |
//!
//! ```no_run
//! # use std::time::Duration;
//! # use durable::{Ctx, Engine, Failure, step, workflow};
//! # #[step] async fn charge(cents: i64) -> Result<String, Failure> { Ok(String::new()) }
//! #[workflow]
//! async fn trial(cx: &mut Ctx<'_>) -> Result<String, Failure> {
//!     cx.sleep("free", Duration::from_secs(3 * 86_400)).await?;
//!     charge(cx, 900).await
//! }
//!
//! # async fn test(pool: sqlx::PgPool) -> Result<(), durable::Error> {
//! let kit = durable::testing::Kit::launch(Engine::builder(pool).register::<trial>()).await?;
//! kit.step("charge").returns("receipt".to_owned());
//! let run = trial::start(kit.engine(), "t").await?;
//! kit.advance(Duration::from_secs(3 * 86_400)).await?;
//! assert_eq!(run.result().await?, "receipt");
//! assert_eq!(kit.step("charge").executions(), 1);
//! # Ok(()) }
//! ```

// This folder is a top layer. It may use `engine` and every layer below it.

mod children;
mod clock;
mod crashes;
mod manifest;
mod replay;
mod replay_report;
mod steps;

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

pub use children::ChildControl;
pub use crashes::{Boundary, Breach};
pub use manifest::{Change, Manifest, ManifestReport};
use parking_lot::Mutex;
pub use replay::ReplayCheck;
pub use replay_report::{Finding, Group, Prospect, ReplayReport};
pub use steps::StepControl;

use crate::model::NewChild;
use crate::worker::Worker;
pub use crate::workflow::controls::Moment;
use crate::workflow::controls::{Substitute, TestControls};
use crate::{Builder, Engine, Error};

/// An engine under a test's control. It is the only worker on its database, which must be the test's own.
pub struct Kit {
    engine: Engine,
    worker: Arc<Worker>,
    controls: Arc<Controls>,
}

/// What the test has asked for, which the worker consults through [`TestControls`].
#[derive(Default)]
struct Controls {
    worker: OnceLock<Weak<Worker>>,
    /// The script for each step, by the step's name.
    steps: Mutex<HashMap<String, steps::Script>>,
    /// The script for each child, by the name of its workflow.
    children: Mutex<HashMap<&'static str, children::Script>>,
    scenario_run: Mutex<Option<crashes::ScenarioRun>>,
}

impl Kit {
    /// Migrates the database, gives it a clock that can be moved, and launches the engine.
    ///
    /// The builder's lease, poll interval and `poll_only` are overruled, and no `#[state]` is looked for until a step needs it. No run waits in memory, so every wait is followed by a
    /// replay, which shows up nondeterminism.
    ///
    /// # Errors
    ///
    /// As for [`Builder::launch`], and if no workflow is registered. A database that already has runs or workers
    /// and has never had a kit is refused, since it may be a real one.
    pub async fn launch(builder: Builder) -> Result<Self, Error> {
        let no_workflow = || Error::config("a test kit needs a workflow registered");
        if !builder.has_workflows() {
            return Err(no_workflow());
        }
        let store = builder.store()?;
        let installed = async {
            if store.retry_briefly(|| store.test_clock_status()).await? == (false, true) {
                return Err(Error::config("the database has runs or workers, and a test kit would move their clock"));
            }
            store.migrate().await?;
            if store.is_distributed() {
                return Err(Error::config("the schema is distributed, and a test kit cannot move its nodes' clocks"));
            }
            Ok(store.install_test_clock().await?)
        };
        let installed = installed.await;
        store.close_idle().await;
        installed?;

        let controls = Arc::new(Controls::default());
        // The kit is the only worker, so it needs no connections for NOTIFY and LISTEN.
        let builder = builder.register::<children::stand_in>().poll_only(true);
        let mut builder =
            builder.lease(Duration::from_hours(24)).poll_interval(Duration::from_millis(20)).waiting_in_memory(0);
        builder.controls = Some(controls.clone());
        let engine = builder.launch().await?;
        let worker = engine.worker().cloned().ok_or_else(no_workflow)?;
        controls.worker.get_or_init(|| Arc::downgrade(&worker));
        Ok(Self { engine, worker, controls })
    }

    /// The engine, for starting runs and all else.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }
}

impl TestControls for Controls {
    fn substitute(&self, step: &str) -> Option<Substitute> {
        self.steps.lock().get_mut(step)?.substitute()
    }

    fn substitute_child(&self, id: &str, child: &NewChild) -> Option<NewChild> {
        self.children.lock().entry(child.name).or_default().substitute(id, child)
    }

    fn crashes_at(&self, workflow: &'static str, key: &str, moment: Moment) -> bool {
        let crashes = self
            .scenario_run
            .lock()
            .as_mut()
            .is_some_and(|scenario_run| scenario_run.crashes_at(workflow, key, moment));
        if crashes {
            self.worker.get().and_then(Weak::upgrade).iter().for_each(|worker| worker.crash());
        } else if moment == Moment::BeforeEffect {
            self.steps.lock().entry(crate::replay::split(key).1.to_owned()).or_default().executions += 1;
        }
        crashes
    }
}

impl fmt::Debug for Kit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Kit").field("engine", &self.engine).finish_non_exhaustive()
    }
}
