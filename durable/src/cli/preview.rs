//! Showing what an action will make run again.

use super::screen::Screen;
use crate::admin::{Outcome, Redone};

/// How many steps are shown before an action. A dry run shows all.
const SHOWN: usize = 20;

/// What the outcomes of a dry run add up to.
#[derive(Default)]
pub struct Preview {
    first_lines: Vec<String>,
    lines: usize,
    /// How many of the steps succeeded before.
    pub repeats: usize,
}

/// A line for each step that runs again, and for each compensation that may.
pub fn lines(outcome: &Outcome) -> impl Iterator<Item = String> {
    let steps = outcome.steps.iter().map(|it| (if it.had_succeeded { "repeats" } else { "tries again" }, it));
    let compensations = outcome.compensations.iter().map(|it| ("may compensate again with", it));
    let undone = outcome.maybe_undone.iter().map(|it| ("keeps, although a compensation may have undone it,", it));
    undone.chain(steps).chain(compensations).map(|(verb, Redone { run, key, .. })| match *run == outcome.id {
        true => format!("{verb} {key}"),
        false => format!("{verb} {key} in {run}"),
    })
}

impl Preview {
    pub fn add(&mut self, outcome: &Outcome) {
        let room = SHOWN - self.first_lines.len();
        self.first_lines.extend(lines(outcome).take(room).map(|line| format!("{}  {line}", outcome.id)));
        self.lines += outcome.steps.len() + outcome.compensations.len() + outcome.maybe_undone.len();
        self.repeats += outcome.steps.iter().filter(|step| step.had_succeeded).count();
    }

    pub fn show(&self, screen: Screen) {
        self.first_lines.iter().for_each(|line| screen.note(line));
        if self.lines > SHOWN {
            screen.note(&format!("and {} more, which --dry-run lists", self.lines - SHOWN));
        }
    }
}
