//! Finding, at launch, the steps of the registered workflows whose `#[state]` the engine lacks.
//!
//! A macro sees names, not what they refer to. So the calls that a workflow's body makes itself are matched with the executable's steps
//! by name. The steps that it calls through a helper are not found.

use super::registry::{INLINE_STEPS, Registered, Registry, STEP_NAMES, StepSite};
use crate::workflow::{CallSite, States, missing_state};

/// A sentence for each call of a step whose state is missing.
pub(crate) fn missing_states(registry: &Registry, states: &States) -> Vec<String> {
    let mut problems = Vec::new();
    for workflow in registry.names.iter().filter_map(|name| registry.get(name)) {
        for call in workflow.calls {
            let steps = steps_called(workflow, call);
            let missing: Option<Vec<&str>> = steps.iter().map(|step| missing_for(step, call, states)).collect();
            let Some(ty) = missing.and_then(|types| types.first().copied()) else { continue };
            let step = call.function.trim_start_matches("let ");
            let problem = format!("the step `{step}` of the workflow `{}` {}", workflow.name, missing_state(ty));
            if !problems.contains(&problem) {
                problems.push(problem);
            }
        }
    }
    problems
}

/// The steps that this may be a call of. A name that no step has in the module meant was imported, so it may be of any step with that name.
fn steps_called(workflow: &Registered, call: &CallSite) -> Vec<&'static StepSite> {
    let all = STEP_NAMES.iter().map(|step| &step.site).chain(INLINE_STEPS);
    let named = all.filter(|step| step.function == call.function);
    let is_inside = |path: &str, outer: &str| path.strip_prefix(outer).is_some_and(|rest| rest.starts_with("::"));
    if call.function.starts_with("let ") {
        return named.filter(|step| is_inside((step.path)(), workflow.identity.1)).collect();
    }
    let (methods, functions): (Vec<_>, Vec<_>) = named.partition(|step| step.is_method);
    let module = match call.qualifier {
        Some(ty) if ty.starts_with(char::is_uppercase) => {
            return methods.into_iter().filter(|step| mentions(scope_of(step), ty)).collect();
        }
        None | Some("self") => None,
        Some("crate") => workflow.module.split("::").next(),
        Some("super") => workflow.module.rsplit("::").nth(1),
        Some(module) => Some(module),
    };
    let is_meant = |step: &&StepSite| match module {
        Some(module) => scope_of(step).rsplit("::").next() == Some(module),
        None => step.module == workflow.module && is_inside(workflow.identity.1, scope_of(step)),
    };
    let meant: Vec<_> = functions.iter().copied().filter(is_meant).collect();
    if meant.is_empty() { functions } else { meant }
}

/// The path of the module, function or type that a step function is in.
fn scope_of(step: &StepSite) -> &'static str {
    let path = (step.path)();
    path.rfind(&format!("::{}", step.function)).map_or(path, |end| &path[..end])
}

/// A method's registration cannot name `Self`, so that state is looked for by the name that the call gives its type.
fn missing_for(step: &StepSite, call: &CallSite, states: &States) -> Option<&'static str> {
    let own = call.qualifier.filter(|ty| step.is_method && !states.type_names().any(|name| mentions(name, ty)));
    own.or_else(|| (step.missing_state)(states))
}

fn mentions(path: &str, name: &str) -> bool {
    path.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name)
}
