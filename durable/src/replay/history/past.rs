//! The part of [`History`] that says whether an operation lies in the run's past, and what a replay leaves behind.

use super::History;
use crate::model::{Checkpoint, SOME_WAIT, Stall, Timing};
use crate::replay::edits::{LateCall, ends_in_its_past, has_effect};
use crate::replay::keys::split;

/// What speaks for an operation being late, when checkpoints lie ahead of it. Those may instead be of steps and waits that an
/// edit has removed from the end of the history. Only a dry replay that reaches one of them can tell for certain.
#[derive(Clone, Copy)]
pub(crate) struct Doubt {
    /// Whether to take it as late even if a dry replay reaches none of them.
    pub is_presumed: bool,
    /// Whether to take it as late if a dry replay cannot get far enough to tell.
    pub is_likely: bool,
}

impl History {
    pub(super) fn note_call(&mut self, key: &str, checkpoint: Option<&Checkpoint>) {
        if let Some(is_called) = self.stood_at.get_mut(key) {
            *is_called = true;
        }
        if self.unreached.is_empty() {
            return;
        }
        let (timing, name) = (checkpoint.map_or(Timing::OnTime, Checkpoint::timing), split(key).1);
        let number = checkpoint.and_then(|checkpoint| checkpoint.number);
        self.positions.note_call(key, number.filter(|_| timing == Timing::OnTime));
        if let Some(number) = number.filter(|_| self.arguments.is_some() && has_effect(name)) {
            match timing {
                Timing::OnTime if self.uses.get(name).is_some_and(|uses| uses.first.is_some_and(|it| it < number)) => {}
                Timing::OnTime => self.uses.entry(name.to_owned()).or_default().first = Some(number),
                Timing::Late => self.note_late(key, checkpoint.and_then(Checkpoint::writer) == Some(&self.build)),
                Timing::Skipped | Timing::Kept => {}
            }
        }
    }

    /// Notes that this effect has run late, or is about to.
    pub fn note_late(&mut self, key: &str, is_by_this_build: bool) {
        self.uses.entry(split(key).1.to_owned()).or_default().late.get_or_insert_with(|| key.to_owned());
        if is_by_this_build {
            self.own_late_step.get_or_insert_with(|| key.to_owned());
        }
    }

    /// Notes that the history ends at this new operation. Whatever seemed to lie ahead of it has been left behind.
    pub fn note_on_time(&mut self, key: &str) {
        if !self.unreached.is_empty() {
            self.positions.note_call(key, Some(i64::MAX));
        }
    }

    pub(super) fn goes_on_beyond(&mut self, key: &str) -> bool {
        !self.positions.ahead_of(key, &self.unreached).is_empty()
    }

    /// Returns `None` if the new operation with this key is certainly on time.
    pub fn doubt(&mut self, key: &str) -> Option<Doubt> {
        let ahead = self.positions.ahead_of(key, &self.unreached);
        let is_wait = || ["@receive:", "@result:"].iter().any(|kind| split(key).1.starts_with(kind));
        if ahead.is_empty() || self.stood_at.contains_key(key) || self.stood_at.contains_key(SOME_WAIT) && is_wait() {
            return None;
        }
        let (name, is_strict) = (split(key).1, self.rules.is_strict);
        let ahead: Vec<&str> =
            ahead.into_iter().filter(|key| !self.rules.is_retired(key)).map(|key| split(key).1).collect();
        let effects: Vec<&str> = ahead.iter().copied().filter(|name| has_effect(name)).collect();
        let mut later_places = self.stood_at.iter().filter(|(_, is_called)| !**is_called).map(|(key, _)| split(key).1);
        // To take a sleep as late ends it, so that needs more. It may even be the one that the run was in, under another name.
        let is_sleep = name.starts_with("@sleep:");
        // The run has gone on to a wait or a step beyond those effects, or one of them is the next round of a loop.
        let has_gone_on = !effects.is_empty() && later_places.any(|place| !(is_sleep && place.starts_with("@woke:")))
            || effects.iter().any(|name| self.uses.contains_key(*name));
        let is_presumed = has_gone_on || is_strict && !is_sleep && !effects.is_empty();
        let is_likely = !is_sleep && effects.len() > 1 || is_strict && has_effect(name) && !ahead.is_empty();
        Some(Doubt { is_presumed, is_likely: is_presumed || is_likely })
    }

    /// The unreached effects that are not retired, with their numbers and in that order.
    fn unreached_effects(&self) -> Vec<(i64, &str, &Checkpoint)> {
        let mut effects: Vec<_> = (self.unreached.iter())
            .filter(|(_, checkpoint)| {
                checkpoint.build.is_some() && matches!(checkpoint.timing(), Timing::OnTime | Timing::Late)
            })
            .filter(|(key, _)| has_effect(split(key).1) && !self.rules.is_retired(key))
            .map(|(key, checkpoint)| (checkpoint.number.unwrap_or(i64::MAX), key.as_str(), checkpoint))
            .collect();
        effects.sort_by_key(|(number, key, _)| (*number, *key));
        effects
    }

    fn is_ahead(&self, key: &str, checkpoint: &Checkpoint) -> bool {
        checkpoint.timing() != Timing::OnTime || checkpoint.number.is_none_or(|it| self.positions.is_ahead(key, it))
    }

    /// The keys of the effects that the replay leaves behind, with their numbers. Unless it `is_complete`, it may still reach
    /// those that lie ahead.
    pub fn left_behind(&self, is_complete: bool) -> Vec<(i64, &str)> {
        let effects = self.unreached_effects().into_iter();
        effects
            .filter(|(_, key, it)| is_complete || !self.is_ahead(key, it))
            .map(|(number, key, _)| (number, key))
            .collect()
    }

    /// The keys of the checkpoints that lie ahead, and whose values or arguments an edit can break.
    pub fn typed_steps_ahead(&self) -> Vec<String> {
        let is_typed = |name: &str| has_effect(name) || name.starts_with("@receive:") || name.starts_with("@result:");
        let ahead = self.unreached.iter().filter(|(key, it)| is_typed(split(key).1) && self.is_ahead(key, it));
        let mut keys: Vec<_> = ahead.map(|(key, checkpoint)| (checkpoint.number, key.clone())).collect();
        keys.sort();
        keys.into_iter().map(|(_, key)| key).collect()
    }

    /// Checks the checkpoints that the replay leaves behind.
    pub fn check_left_behind(&self, is_complete: bool) -> Result<(), Stall> {
        self.rules.check_left_behind(&self.left_behind(is_complete), &self.uses)
    }

    /// Checks these late calls. `passed_over` is the key of an effect that the same replay would leave behind.
    pub fn check_late(&self, late: &[LateCall], passed_over: Option<&str>) -> Result<(), Stall> {
        self.rules.check_late(late, passed_over, &self.uses)
    }

    pub fn is_unreached(&self, key: &str) -> bool {
        self.unreached.contains_key(key)
    }

    /// Checks that the workflow has reached every effect that a retry or a fork has kept for it.
    pub fn check_kept(&self) -> Result<(), Stall> {
        let kept = (self.unreached.iter())
            .filter(|(_, it)| it.timing() == Timing::Kept && it.content.output().is_some())
            .filter(|(key, _)| has_effect(split(key).1) && !self.rules.is_retired(key));
        let Some((key, _)) = kept.min_by_key(|(_, checkpoint)| checkpoint.number) else { return Ok(()) };
        Err(Stall::for_operator(&format!(
            "step {key:?} had its effect before the run was retried or forked, and the workflow has now ended without reaching \
             it, or any compensation for it. Undo that effect if it should not stand. Then terminate the run, or fork it \
             from that step"
        )))
    }

    /// Checks that a late step has not made the workflow end before it has got back to where the run stood.
    pub fn check_end(&self) -> Result<(), Stall> {
        let Some(late) = &self.own_late_step else { return Ok(()) };
        let ahead = self.unreached_effects().into_iter().find(|(_, key, it)| self.is_ahead(key, it));
        ahead.map_or(Ok(()), |(_, left, _)| Err(ends_in_its_past(late, left)))
    }
}
