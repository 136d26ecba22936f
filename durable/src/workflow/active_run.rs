//! A run that is in this worker's memory, as its workflow and its pass both see it.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::controls::{Moment, TestControls};
use super::{AnyHooks, Grant, States};
use crate::model::current_workflow::CurrentWorkflow;
use crate::model::{Encoding, Fence, Stall};
use crate::replay::{History, Outcome, ReplayState, Request, Task};
use crate::store::{Publisher, Store};

/// What all passes of one engine share.
pub(crate) struct Environment {
    pub states: States,
    pub encoding: Encoding,
    pub history_limit: usize,
    pub store: Arc<Store>,
    /// The outermost comes first.
    pub hooks: Vec<Arc<dyn AnyHooks>>,
    pub controls: Option<Arc<dyn TestControls>>,
    /// The names of the tx steps whose bodies seem to switch to a Postgres role that cannot write their checkpoints.
    pub role_setters: Mutex<HashSet<String>>,
}

pub(crate) struct ActiveRun {
    pub fence: Arc<Fence>,
    pub environment: Arc<Environment>,
    pub workflow: &'static str,
    /// The schedule's tick that the run was started for, if a schedule started it.
    pub scheduled_for: Option<i64>,
    /// Whether the run has a parent, which may be waiting for it to end.
    pub is_child: bool,
    /// Whether this is a dry replay, in which nothing is done for real.
    pub is_dry: bool,
    /// The run's context as JSON, if it has one. It is set before the workflow is first polled.
    pub context: OnceLock<Arc<str>>,
    /// The cursor in the latest heartbeat of each step that is under way, by key.
    pub cursors: Mutex<HashMap<Arc<str>, Arc<str>>>,
    /// Whether the workflow has failed with compensations to run.
    pub has_compensations: AtomicBool,
    pub replay: ReplayState<Grant>,
    pub publisher: Publisher,
    /// Held while a tag is written, so that tags are set in the order of the calls.
    pub tagging: tokio::sync::Mutex<()>,
}

impl ActiveRun {
    pub fn new(
        fence: Arc<Fence>,
        environment: Arc<Environment>,
        workflow: &'static str,
        history: History,
        scheduled_for: Option<i64>,
    ) -> Self {
        let replay = ReplayState::new(history, environment.history_limit);
        let publisher = Publisher::new(environment.store.clone(), fence.clone());
        Self {
            fence,
            environment,
            workflow,
            scheduled_for,
            is_child: false,
            is_dry: false,
            context: OnceLock::new(),
            cursors: Mutex::default(),
            has_compensations: false.into(),
            replay,
            publisher,
            tagging: tokio::sync::Mutex::default(),
        }
    }

    /// Tells the replay that an operation's outcome has committed, unless the test kit crashes the worker here.
    pub fn resolve(&self, request: &Request, outcome: Outcome) {
        if !(matches!(request.task, Task::Step(..)) && self.crashes_at(&request.key, Moment::AfterCheckpoint)) {
            self.replay.resolve(request, outcome);
        }
    }

    /// Whether the test kit has just crashed the worker, at this moment of the step with this key.
    pub fn crashes_at(&self, key: &str, moment: Moment) -> bool {
        self.environment.controls.as_ref().is_some_and(|controls| controls.crashes_at(self.workflow, key, moment))
    }
}

impl CurrentWorkflow for ActiveRun {
    fn stall(&self, stall: Stall) {
        self.replay.stall_as(stall);
    }
}
