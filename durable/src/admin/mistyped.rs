//! Noticing that an operator has mistyped a step's key, and offering the keys that may be meant.

use super::{Action, Admin, Story};
use crate::Error;
use crate::replay::{is_later_round, split};

const MOST_OFFERED: usize = 5;
/// A key that the run is not stuck at is offered only if it is at least this like the one that was typed, from 0 to 1.
const LEAST_LIKENESS: f64 = 0.5;

impl Admin {
    /// Why not to supply a value to an unfinished run, where one under a wrong key would be accepted and never used.
    ///
    /// A value may be meant for a step that the run has yet to reach, and nothing says which those are. So a key is refused only if no
    /// step has its name, or if the run is stuck at a step of that name and the key is not a later round of it.
    pub(super) async fn refuse_mistyped(&self, id: &str, action: &Action) -> Result<Option<String>, Error> {
        let Some(key) = action.subject.as_deref().filter(|_| action.name() == "supply" && !action.is_ahead) else {
            return Ok(None);
        };
        let name = split(key).1;
        let story = if name.starts_with('@') { None } else { self.story_without(id, key).await? };
        let Some(story) = story.filter(|story| story.run.finished_at.is_none()) else { return Ok(None) };
        let names = self.store()?.step_names(&story.run.workflow).await?;
        let has_name = |other: &String| split(other).1 == name;
        let is_known = match names.is_empty() {
            true => story.stuck_at.iter().all(|other| likeness(key, other) < LEAST_LIKENESS),
            false => names.iter().chain(story.steps.iter().map(|step| &step.key)).any(has_name),
        };
        let comes_later = story.stuck_at.iter().any(|stuck| is_later_round(key, stuck));
        if comes_later || is_known && !story.stuck_at.iter().any(has_name) {
            return Ok(None);
        }
        let offer = offer(key, &story.stuck_at, names.iter());
        Ok(Some(format!(
            "it has no step with the key {key:?}{offer}. If it has yet to reach that step, supply the value `ahead`"
        )))
    }

    /// What to add to the refusal of an action, if the action names a step that the run does not have.
    pub(super) async fn offer_keys(&self, id: &str, action: &Action) -> Result<String, Error> {
        let Some(key) = action.subject.as_deref().filter(|_| matches!(action.name(), "fork" | "interrupt")) else {
            return Ok(String::new());
        };
        let story = self.story_without(id, key).await?;
        Ok(story.map_or_else(String::new, |story| {
            offer(
                key,
                if action.name() == "fork" { &[] } else { &story.stuck_at },
                story.steps.iter().map(|step| &step.key),
            )
        }))
    }

    /// The run's story, unless the run is gone or has a step with this key.
    async fn story_without(&self, id: &str, key: &str) -> Result<Option<Story>, Error> {
        if self.store()?.has_key(id, key).await? {
            return Ok(None);
        }
        match self.story(id).await {
            Err(Error::NotFound { .. }) => Ok(None),
            story => Ok(Some(story?).filter(|story| story.steps.iter().all(|step| step.key != key))),
        }
    }
}

fn likeness(a: &str, b: &str) -> f64 {
    strsim::normalized_damerau_levenshtein(&a.to_lowercase(), &b.to_lowercase())
}

/// A clause that names the keys most like this one. Those that the run is stuck at come first, however unlike they are.
fn offer<'k>(typed: &str, stuck_at: &'k [String], others: impl Iterator<Item = &'k String>) -> String {
    let is_like = |other: &&String| likeness(typed, other).max(likeness(typed, split(other).1)) >= LEAST_LIKENESS;
    let others = others.filter(|other| *other != typed && !stuck_at.contains(other)).filter(is_like);
    let mut keys: Vec<_> =
        stuck_at.iter().chain(others).map(|key| (stuck_at.contains(key), likeness(typed, key), key)).collect();
    keys.sort_by(|a, b| b.0.cmp(&a.0).then(b.1.total_cmp(&a.1)));
    let keys: Vec<String> = keys.iter().take(MOST_OFFERED).map(|(.., key)| format!("{key:?}")).collect();
    if keys.is_empty() { String::new() } else { format!(": you may mean {}", keys.join(" or ")) }
}
