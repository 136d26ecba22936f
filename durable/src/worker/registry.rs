//! The workflows and steps that this program knows.

use std::any::{TypeId, type_name};
use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use futures_util::future::BoxFuture;

use crate::model::{Release, Stall, context};
use crate::replay::Rules;
use crate::round_trip::private::{Shapes, StoredShape};
use crate::workflow::{CallSite, States};
use crate::{Ctx, Error, FailureKind, Workflow};

/// What is known of a step function without calling it.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct StepFunction {
    pub name: &'static str,
    /// Gives the stored shape of its result. `None` if that depends on a generic parameter.
    pub describe: Option<fn(&mut Shapes) -> StoredShape>,
    pub site: StepSite,
}

/// Where a step is written, and which states it takes.
#[derive(Debug)]
pub struct StepSite {
    /// As in a [`CallSite`].
    pub function: &'static str,
    /// The module that it is in.
    pub module: &'static str,
    /// The name of a type that is declared inside the step, which has the path of the function or method in it.
    pub path: fn() -> &'static str,
    /// Whether it is a method, whose `self` is a state too.
    pub is_method: bool,
    /// Gives the type of one of its other states that is missing. Those that depend on a generic parameter are not looked for.
    pub missing_state: fn(&States) -> Option<&'static str>,
}

/// Every inline step in the executable that takes a state.
#[durable_postgres_macros::versioned]
#[linkme::distributed_slice]
#[allow(unsafe_code, reason = "the slice is gathered by the linker, from a section of its own")]
pub static INLINE_STEPS: [StepSite];

/// Every step function in the executable.
///
/// linkme names the linker's section after the static alone, and panics if a program has two slices of one name. So the
/// static's real name has this crate's name and version in it.
#[durable_postgres_macros::versioned]
#[linkme::distributed_slice]
#[allow(unsafe_code, reason = "the slice is gathered by the linker, from a section of its own")]
pub static STEP_NAMES: [StepFunction];

#[derive(Default)]
pub(crate) struct Registry {
    workflows: HashMap<&'static str, Registered>,
    pub names: Vec<&'static str>,
}

pub(crate) struct Registered {
    pub name: &'static str,
    /// Its type, and the name of that, which is also the path of its function.
    pub identity: (TypeId, &'static str),
    pub module: &'static str,
    pub calls: &'static [CallSite],
    pub rules: Rules,
    pub keeps_history: bool,
    /// How many operations the latest run took that this worker completed in one pass.
    pub usual_operations: AtomicU64,
    /// Makes the workflow's future, from its context, its stored input and the size limit.
    pub run: fn(Ctx<'static>, String, usize) -> BoxFuture<'static, Release>,
}

impl Registry {
    pub fn add<W: Workflow>(&mut self) -> Result<(), Error> {
        let identity = (TypeId::of::<W>(), type_name::<W>());
        match self.workflows.get(W::NAME) {
            _ if W::IS_DECLARATION => {
                return Err(Error::config(format!(
                    "`{}` only declares a workflow: register the function that `implements` it",
                    identity.1
                )));
            }
            Some(other) if other.identity == identity => {}
            Some(other) => {
                return Err(Error::config(format!(
                    "two workflows are named {:?}: `{}` and `{}`. Give one of them `#[workflow(name = \"..\")]`",
                    W::NAME,
                    other.identity.1,
                    identity.1
                )));
            }
            None => {
                let rules =
                    Rules { is_strict: W::IS_STRICT, retired: W::RETIRED, inline_steps: W::INLINE_STEPS, is_function };
                let (name, module, calls, keeps_history) = (W::NAME, W::MODULE, W::CALLS, W::KEEPS_HISTORY);
                self.workflows.insert(
                    name,
                    Registered {
                        name,
                        identity,
                        module,
                        calls,
                        rules,
                        keeps_history,
                        usual_operations: 0.into(),
                        run: run::<W>,
                    },
                );
                self.names.push(W::NAME);
            }
        }
        Ok(())
    }

    /// The names of the program's step functions, and of the inline steps in these workflows.
    pub fn step_names(&self) -> Vec<&'static str> {
        let inline = self.workflows.values().flat_map(|workflow| workflow.rules.inline_steps.iter().copied());
        STEP_NAMES.iter().map(|step| step.name).chain(inline).collect()
    }

    pub fn get(&self, name: &str) -> Option<&Registered> {
        self.workflows.get(name)
    }
}

fn is_function(name: &str) -> bool {
    static FUNCTIONS: LazyLock<HashSet<&str>> = LazyLock::new(|| STEP_NAMES.iter().map(|step| step.name).collect());
    FUNCTIONS.contains(name)
}

fn run<W: Workflow>(mut cx: Ctx<'static>, input: String, size_limit: usize) -> BoxFuture<'static, Release> {
    Box::pin(async move {
        let (parameters, context) = context::split(input);
        context.into_iter().for_each(|context| cx.set_context(context));
        let input = match (W::INPUT.decode)(&{ parameters }) {
            Ok(input) => input,
            Err(why) => {
                return Release::Stalled(Stall::mismatch(&format!(
                    "the input does not fit the parameters of `{}`: {why}. Make them accept it, with \
                     `#[input(rename = \"..\")]` or `#[input(default)]` if they have changed",
                    W::NAME
                )));
            }
        };
        let returned = W::run(&mut cx, input).await.map(|output| (W::OUTPUT.encode)(&output, size_limit));
        cx.forget_dropped();
        match returned {
            Ok(Ok(json)) => {
                cx.outlast_children().await;
                Release::Completed(json.into())
            }
            Ok(Err(refusal)) => Release::Stalled(Stall::for_operator(&format!(
                "the workflow's result cannot be stored: {refusal}. Change the workflow, then resume"
            ))),
            Err(failure) => match cx.unwind(failure).await {
                failure if failure.kind() == FailureKind::Cancelled => Release::Cancelled(failure.to_json().into()),
                failure => Release::Failed(failure.to_json().into()),
            },
        }
    })
}
