//! A run's checkpoints, and whether the code fits them.
//!
//! If the build that wrote a checkpoint replays it differently, the workflow is not deterministic, and the run stalls.
//! If another build does, the code has probably been edited, and the run stalls only where going on could repeat an
//! effect, give one call another's result, or act on the run's past by [the rules for edits](super::edits).

mod inherited;
mod past;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use uuid::Uuid;

use inherited::Originals;
pub(super) use past::Doubt;

use super::edits::{Rules, Uses, has_effect};
use super::keys::{paths, split};
use super::positions::Positions;
use crate::model::{Checkpoint, Content, Loaded, Retrying, Stall, Timing};

/// A committed outcome.
pub(crate) struct Outcome {
    pub number: i64,
    pub content: Content,
    /// The id of the message that ended the wait, if one did.
    pub message: Option<i64>,
}

/// What the history holds for a key.
pub(crate) enum Found {
    Outcome(Outcome, Timing),
    /// A value that was supplied from outside the run, and has no number yet.
    Supplied(Content),
    /// There is no checkpoint, though there may be failed attempts.
    Nothing(Retrying),
    /// The step has had its effect, and its outcome was saved in place of a checkpoint.
    Unrecorded(Retrying),
}

/// What earlier passes recorded. Each checkpoint is taken out when the replay reaches its key.
pub(crate) struct History {
    build: Arc<str>,
    rules: Rules,
    /// The checkpoints that the workflow has not asked for yet, by key.
    unreached: HashMap<String, Checkpoint>,
    /// The steps that have failed attempts and no checkpoint, by key.
    retrying: HashMap<String, Retrying>,
    /// The keys in `unreached` that stand for saved outcomes.
    unrecorded: HashSet<String>,
    /// The operations without a checkpoint at which the run is known to have stood, and whether the replay has called them.
    /// They are its last waits, and the steps that it was retrying or has saved the outcome of.
    stood_at: HashMap<String, bool>,
    positions: Positions,
    /// By step name. It is kept only if another build has written to the run.
    uses: HashMap<String, Uses>,
    /// The key of a step that this build has run late.
    own_late_step: Option<String>,
    /// The keys that were unreached when the first new effect was due, by step name.
    skipped: Option<HashMap<String, Vec<String>>>,
    /// Used to detect reordered calls. `None` unless another build has written to the run.
    arguments: Option<Arguments>,
    cut_short: bool,
    last_number: i64,
    /// The highest number that another build has recorded.
    last_foreign_number: i64,
    /// The highest number that the workflow has been given, or has dropped.
    last_delivered: i64,
    /// Whether an earlier pass has run the code that the workflow is running now.
    is_replaying: bool,
    /// For each patch, by record name, whether the run takes the new code.
    patches: HashMap<String, bool>,
    /// `None` unless the run is a fork.
    originals: Option<Originals>,
    /// Whether the workflow has read the id of a fork, so that the arguments which were recorded for the original may differ.
    has_read_fork_id: bool,
    /// The paths of the branches that have [kept](Timing::Kept) checkpoints.
    kept_paths: HashSet<String>,
}

/// Maps a step's name and the fingerprint of its arguments to a key. If the same arguments turn up in both maps, an
/// edit has moved a call from one key to another.
#[derive(Default)]
struct Arguments {
    /// The arguments that the workflow has passed in this pass.
    passed: HashMap<(String, i64), String>,
    /// The arguments that were recorded at a key to which the workflow now passes others.
    displaced: HashMap<(String, i64), String>,
}

impl History {
    pub fn new(build: Arc<str>, rules: Rules, loaded: Loaded) -> Self {
        let is_replaying = !loaded.is_blank() || !loaded.last_waits.is_empty() || loaded.cut_short;
        let Loaded { checkpoints, mut retrying, mut unrecorded, last_waits, cut_short, .. } = loaded;
        let mut unreached: HashMap<String, Checkpoint> = checkpoints.into_iter().collect();
        let originals = Originals::take(&mut unreached);
        let kept = unreached.iter().filter(|(_, checkpoint)| checkpoint.timing() == Timing::Kept);
        let kept_paths = kept.flat_map(|(key, _)| paths(key)).map(str::to_owned).collect();
        retrying.retain(|(key, _)| !unreached.contains_key(key));
        unrecorded.retain(|(key, _)| !unreached.contains_key(key));
        let on_time = retrying.iter().filter(|(_, it)| it.timing == Timing::OnTime).map(|(key, _)| key);
        let on_time =
            on_time.chain(unrecorded.iter().filter(|(_, it)| it.timing() == Timing::OnTime).map(|(key, _)| key));
        let stood_at = on_time
            .cloned()
            .chain(last_waits)
            .filter(|key| !unreached.contains_key(key))
            .map(|key| (key, false))
            .collect();
        let unrecorded_keys = unrecorded.iter().map(|(key, _)| key.clone()).collect();
        unreached.extend(unrecorded);

        let foreign = unreached.values().filter(|checkpoint| checkpoint.writer().is_some_and(|other| other != &*build));
        let last_foreign_number = foreign.map(|checkpoint| checkpoint.number.unwrap_or(0)).max();
        let patches = unreached.keys().map(|key| split(key).1).filter(|name| name.starts_with("@patch:"));
        Self {
            build,
            rules,
            retrying: retrying.into_iter().collect(),
            unrecorded: unrecorded_keys,
            stood_at,
            positions: Positions::default(),
            uses: HashMap::new(),
            own_late_step: None,
            last_number: unreached.values().filter_map(|checkpoint| checkpoint.number).max().unwrap_or(0),
            last_foreign_number: last_foreign_number.unwrap_or(0),
            last_delivered: 0,
            is_replaying,
            cut_short,
            patches: patches.map(|name| (name.to_owned(), true)).collect(),
            unreached,
            originals,
            has_read_fork_id: false,
            kept_paths,
            skipped: None,
            arguments: last_foreign_number.map(|_| Arguments::default()),
        }
    }

    /// How many checkpoints the replay has yet to reach.
    pub fn len(&self) -> usize {
        self.unreached.len()
    }

    pub fn last_number(&self) -> i64 {
        self.last_number
    }

    /// The `run_id` of the run that this one was forked from, if the call with this key is to have the idempotency key that it
    /// had there.
    pub fn first_caller(&self, key: &str, seen: i64) -> Option<Uuid> {
        self.originals.as_ref()?.first_caller(key, seen)
    }

    pub fn note_id_read(&mut self) {
        self.has_read_fork_id = self.originals.is_some();
    }

    /// Whether a retry or a fork has kept this key's checkpoint out of order or, given a path, any in that branch.
    pub fn is_kept(&self, key: &str) -> bool {
        self.kept_paths.contains(key) || self.unreached.get(key).is_some_and(|it| it.timing() == Timing::Kept)
    }

    pub fn note_delivered(&mut self, number: i64) {
        self.last_delivered = self.last_delivered.max(number);
    }

    /// Notes that the workflow goes on with this outcome. If an earlier pass has recorded it, that pass went on with it too.
    pub fn note_resumed_by(&mut self, number: i64) {
        self.is_replaying = number <= self.last_number;
    }

    pub fn is_replaying(&self) -> bool {
        self.is_replaying
    }

    /// Whether a step that is called now may have begun in an earlier pass. That is possible if a pass ended with a
    /// step under way, until the workflow gets an outcome that is new in this pass.
    pub fn may_have_begun(&self, key: &str, seen: i64) -> bool {
        let was_cut_short = self.cut_short || self.originals.as_ref().is_some_and(|it| it.may_have_begun(key, seen));
        was_cut_short && self.last_delivered <= self.last_number
    }

    /// Whether the run takes the new side of a patch, which is called in the branch with this path. One that is not recorded
    /// applies only if the replay is past all that other builds have recorded, and has reached every step that has begun. A
    /// `false` needs no record: the history only grows, so later replays give the same answer.
    pub fn is_patched(&mut self, path: &str, name: &str) -> bool {
        if let Some(&known) = self.patches.get(name) {
            return known;
        }
        let at_the_end =
            self.last_delivered >= self.last_foreign_number && !self.has_begun_steps() && !self.goes_on_beyond(path);
        *self.patches.entry(name.to_owned()).or_insert(at_the_end)
    }

    /// Whether the run has got further than the replay has in the branch with this path. That is so if the history goes on, or
    /// if a step has begun that the replay has not reached and the workflow has not retired.
    pub fn is_in_the_past(&mut self, path: &str) -> bool {
        self.goes_on_beyond(path) || self.retrying.keys().chain(&self.unrecorded).any(|key| !self.rules.is_retired(key))
    }

    fn has_begun_steps(&self) -> bool {
        !self.retrying.is_empty() || !self.unrecorded.is_empty()
    }

    /// Looks up the operation that the workflow has just called, and checks its arguments against the recorded ones.
    pub fn reach(&mut self, key: &str, fingerprint: Option<i64>) -> Result<Found, Stall> {
        let checkpoint = self.unreached.remove(key);
        self.note_call(key, checkpoint.as_ref());
        if let Some(passed) = fingerprint {
            self.compare_arguments(key, passed, checkpoint.as_ref())?;
        }
        let timing = checkpoint.as_ref().map_or(Timing::OnTime, Checkpoint::timing);
        match checkpoint {
            Some(_) if self.unrecorded.remove(key) => {
                Ok(Found::Unrecorded(self.retrying.remove(key).unwrap_or_default()))
            }
            None => Ok(Found::Nothing(self.retrying.remove(key).unwrap_or_default())),
            Some(Checkpoint { content: Content::Refusal(reason), .. }) => Err(Stall::for_operator(&reason)),
            Some(Checkpoint { number: Some(number), content, message, .. }) => {
                Ok(Found::Outcome(Outcome { number, content, message }, timing))
            }
            Some(Checkpoint { number: None, content, .. }) => Ok(Found::Supplied(content)),
        }
    }

    fn compare_arguments(&mut self, key: &str, passed: i64, checkpoint: Option<&Checkpoint>) -> Result<(), Stall> {
        let checkpoint = checkpoint.filter(|it| !(self.has_read_fork_id && it.timing() == Timing::Kept));
        let other = checkpoint.and_then(|c| c.fingerprint).filter(|recorded| *recorded != passed);
        if other.is_some() && checkpoint.is_some_and(|c| c.writer() == Some(&self.build)) {
            if checkpoint.is_some_and(|c| c.timing() == Timing::Kept) {
                return Err(Stall::for_operator(&format!(
                    "step {key:?} kept its outcome when the run was retried or forked, and is now called with other arguments, so it \
                     depends on what was done again. Fork the run from that step, which repeats it"
                )));
            }
            return Err(Stall::for_operator(&format!(
                "step {key:?} was recorded with other arguments than the same build passes now, so the workflow \
                 is not deterministic. Compute what varies inside a step, or mark the parameter `#[unchecked]`, \
                 then resume"
            )));
        }
        let Some(arguments) = &mut self.arguments else { return Ok(()) };
        let (_, name) = split(key);
        let of = |fingerprint| (name.to_owned(), fingerprint);
        let moved = |from: &str, to: &str| {
            Err(Stall::mismatch(&format!(
                "the arguments recorded for step {from:?} are now passed to {to:?}, so one call would get another's \
                 result. Restore the order of the calls to `{name}`, or give the new call a name of its own"
            )))
        };
        if let Some(from) = arguments.displaced.get(&of(passed)) {
            return moved(from, key);
        }
        if let Some(recorded) = other {
            if let Some(to) = arguments.passed.get(&of(recorded)) {
                return moved(key, to);
            }
            tracing::warn!(key, "another build recorded this step with other arguments; its outcome stands");
            arguments.displaced.insert(of(recorded), key.to_owned());
        }
        arguments.passed.insert(of(passed), key.to_owned());
        Ok(())
    }

    /// Checks that a new effect is safe, once the replay has no outcome left to deliver. `effect` is the key of the new
    /// operation, or `None` for the run's end.
    pub fn admit(&mut self, effect: Option<&str>) -> Result<(), Stall> {
        let skipped = match &mut self.skipped {
            Some(skipped) => skipped,
            None => self.skipped.insert(skipped_effects(&self.unreached, &self.build, &self.rules)?),
        };
        let Some(effect) = effect else { return Ok(()) };
        let (path, name) = split(effect);
        let Some(same_name) = skipped.get_mut(name) else { return Ok(()) };
        same_name.retain(|key| self.unreached.contains_key(key));
        match same_name.iter().find(|key| split(key).0 != path) {
            None => Ok(()),
            Some(key) => Err(Stall::mismatch(&format!(
                "step {key:?} is recorded and was not reached, and {effect:?} would run it again in another branch. \
                 Restore the branch's key, or roll the deploy back"
            ))),
        }
    }
}

/// Groups by name the recorded effects that the replay did not reach. Stalls if this build recorded anything that was
/// not reached, or does not know a skipped step's name.
fn skipped_effects(
    unreached: &HashMap<String, Checkpoint>,
    build: &str,
    rules: &Rules,
) -> Result<HashMap<String, Vec<String>>, Stall> {
    let mut recorded: Vec<_> = unreached.iter().filter(|(_, checkpoint)| checkpoint.build.is_some()).collect();
    recorded.sort_by_key(|(key, checkpoint)| (checkpoint.number, *key));
    let mut by_name = HashMap::<String, Vec<String>>::new();
    for (key, checkpoint) in recorded {
        let (_, name) = split(key);
        // A late checkpoint may lie beyond a late operation that was under way beside it.
        if checkpoint.writer() == Some(build) && checkpoint.timing() == Timing::OnTime {
            return Err(Stall::for_operator(&format!(
                "step {key:?} is recorded, and a replay by the same build did not reach it, so the workflow is not \
                 deterministic. Make its decisions from its input and its steps' results alone, then resume"
            )));
        }
        if !has_effect(name) || checkpoint.timing() == Timing::Skipped {
            continue;
        }
        if !name.starts_with('@') && !rules.knows_step(name) {
            return Err(Stall::mismatch(&format!(
                "step {key:?} is recorded, and this build has no step named `{name}`. If it was renamed, keep \
                 `name = \"{name}\"`; if it was removed, add `retired = [\"{name}\"]` to the workflow"
            )));
        }
        if checkpoint.timing() != Timing::Kept {
            by_name.entry(name.to_owned()).or_default().push(key.clone());
        }
    }
    Ok(by_name)
}
