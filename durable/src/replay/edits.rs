//! Judging an edit by what it would do to a run's past.
//!
//! An operation is *late* if it is new to a run whose history goes on beyond it. A checkpoint is *left behind* if the replay
//! will not reach it. Either is harmless alone, and these rules find where they are not.

use std::collections::HashMap;
use std::sync::Arc;

use super::keys::split;
use crate::model::{Late, Stall, Timing};

/// What a workflow's annotation and its build say about edits.
#[derive(Clone, Copy)]
pub(crate) struct Rules {
    pub is_strict: bool,
    pub retired: &'static [&'static str],
    pub inline_steps: &'static [&'static str],
    /// Whether the build has a step function with this name.
    pub is_function: fn(&str) -> bool,
}

/// A late operation that acts outside the run, or waits for a message.
pub(crate) struct LateCall {
    pub key: Arc<str>,
    pub has_effect: bool,
    pub late: Late,
}

/// What a dry replay has found about the operations that a run is about to begin.
#[derive(Default)]
pub(crate) struct Forecast {
    /// The timing of each operation that may lie in the run's past.
    pub timings: HashMap<Arc<str>, Timing>,
    pub late: Vec<LateCall>,
    /// The keys of the effects that would be left behind, in their recorded order, apart from retired ones.
    pub left_behind: Vec<String>,
    /// The keys of the checkpoints that an edit can break, and that lie beyond a late operation whose outcome is unknown.
    pub unchecked: Vec<String>,
    pub stall: Option<Stall>,
}

/// How the replay has used one step so far.
#[derive(Default)]
pub(super) struct Uses {
    /// The lowest number among the checkpoints that it has reached.
    pub first: Option<i64>,
    /// The key of a call that has run late.
    pub late: Option<String>,
}

/// Whether the operation with this name acts outside its run.
pub(super) fn has_effect(name: &str) -> bool {
    !name.starts_with('@') || ["@child:", "@signal:", "@cancel:"].iter().any(|kind| name.starts_with(kind))
}

/// The name by which `retired` lists an operation: a step's, a child's workflow's or a signal's.
fn plain_name(key: &str) -> &str {
    let (_, name) = split(key);
    name.strip_prefix('@').and_then(|name| name.split_once(':')).map_or(name, |(_, name)| name)
}

/// The remedy for an operation that would be late.
fn what_to_write(key: &str) -> String {
    let name = plain_name(key);
    let patch = format!("put it behind `if cx.patched_from_here(\"{name}\").await`");
    match split(key).1.starts_with('@') {
        true => format!("To leave it out of the run's past, {patch}"),
        false => format!(
            "To leave it out of the run's past, write `#[step(late = \"skip\")]` or {patch}. To catch up, write \
             `#[step(late = \"run\")]`"
        ),
    }
}

/// The remedy for a checkpoint that would be left behind.
fn how_to_keep(key: &str) -> String {
    format!(
        "Keep the old code for such runs in the `else` of `if cx.patched_from_here(\"..\").await` or, if this is meant, \
         write `#[workflow(retired = [\"{}\"])]`",
        plain_name(key)
    )
}

impl Rules {
    pub fn is_retired(&self, key: &str) -> bool {
        self.retired.contains(&plain_name(key))
    }

    /// Whether this build has a step with this name, or the workflow has retired one.
    pub fn knows_step(&self, name: &str) -> bool {
        self.inline_steps.contains(&name) || self.retired.contains(&name) || (self.is_function)(name)
    }

    /// Checks the checkpoints that would be left behind, which are given with their numbers.
    pub(super) fn check_left_behind(&self, left: &[(i64, &str)], uses: &HashMap<String, Uses>) -> Result<(), Stall> {
        let is_later_use = |(number, key): &&(i64, &str)| {
            uses.get(split(key).1).and_then(|uses| uses.first).is_some_and(|first| first < *number)
        };
        let (key, why) = match (left.iter().find(is_later_use), left.first()) {
            (Some((_, key)), _) => {
                (key, "although it still makes an earlier call of that step, as when a loop's bound is lowered")
            }
            (None, Some((_, key))) if self.is_strict => (key, "and the workflow is strict"),
            _ => return Ok(()),
        };
        Err(Stall::mismatch(&format!(
            "step {key:?} is recorded, and this build passes over it, {why}. The run would go on as if it had never \
             happened. {}",
            how_to_keep(key)
        )))
    }

    /// Checks the operations that would be late. `left_behind` is a checkpoint that the same replay would leave behind.
    pub(super) fn check_late(
        &self,
        late: &[LateCall],
        left_behind: Option<&str>,
        uses: &HashMap<String, Uses>,
    ) -> Result<(), Stall> {
        if let Some((left, LateCall { key, .. })) =
            left_behind.zip(late.iter().find(|it| it.has_effect && it.late != Late::Skip))
        {
            return Err(Stall::mismatch(&format!(
                "step {key:?} would run in this run's past, while the recorded step {left:?} would be passed over. So the run \
                 would take another path than it did, as when a condition has changed, and have the effects of both. {}",
                how_to_keep(left)
            )));
        }
        let mut earlier = HashMap::<&str, &str>::new();
        for LateCall { key, has_effect, .. } in late.iter().filter(|it| it.late == Late::Unsaid) {
            let (_, name) = split(key);
            let has_run = uses.get(name).and_then(|uses| uses.late.as_deref());
            let why = match earlier.insert(name, key).or(has_run) {
                _ if self.is_strict => "and the workflow is strict".to_owned(),
                Some(other) if *has_effect => format!(
                    "and so is {other:?}, as when a step is added to a loop. It would run once for each round that is over"
                ),
                _ => continue,
            };
            return Err(Stall::mismatch(&format!(
                "step {key:?} is new, and lies in this run's past, {why}. {}",
                what_to_write(key)
            )));
        }
        Ok(())
    }
}

/// The stall for a run that a late step would end before it has got back to where it stood.
pub(super) fn ends_in_its_past(late: &str, left: &str) -> Stall {
    Stall::mismatch(&format!(
        "step {late:?} has run in this run's past, and the workflow would now end without reaching the recorded step {left:?}, \
         or any compensation for it. {}",
        how_to_keep(left)
    ))
}
