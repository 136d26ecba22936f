//! `start`, and the actions on runs.

use std::io::IsTerminal;

use indicatif::{ProgressBar, ProgressStyle};

use super::arguments::{Act, ActionOptions, Database, OnRuns, Selection, Start, WithValue};
use super::input;
use super::preview::{self, Preview};
use super::problem::{Code, Problem, Result};
use super::screen::{GOOD, Screen, WARNING, cell, styled};
use crate::Error;
use crate::admin::{Action, Admin, Bulk, Filter, ObstacleKind, Outcome, Started, Tally};

pub async fn start(database: &Database, screen: Screen, start: Start) -> Result {
    let Start { workflow, input, id, queue, limit_key, tag, priority, delay, deadline, author } = start;
    let (input, admin) = (input::json(&input)?, database.admin().await?);
    let start = admin.start(workflow, input, &author.operator()).queue(queue).priority(priority);
    let start = id.into_iter().fold(start, |start, id| start.id(id));
    let start = limit_key.into_iter().fold(start, |start, key| start.limit_key(key));
    let start = tag.into_iter().fold(start, |start, (key, value)| start.tag(key, value));
    let start = delay.into_iter().fold(start, |start, delay| start.delay(delay));
    let started = deadline.into_iter().fold(start, |start, deadline| start.deadline(deadline)).await;
    let started = started.map_err(|error| author.in_doubt(error))?;
    if screen.json {
        return screen.json(&started);
    }
    let Started { id, is_new } = started;
    screen.line([cell(&id)])?;
    if !is_new {
        screen.note("That run had been started already.");
    }
    // The run has started, so a failure to read this hint must not fail the command.
    let obstacles = admin.story(&id).await.into_iter().flat_map(|story| story.obstacles);
    obstacles.filter(|it| it.kind == ObstacleKind::NoWorker).for_each(|it| screen.note(&it.explanation));
    Ok(())
}

impl WithValue {
    /// Splits the arguments into the name or key, the JSON, and the runs to act on.
    fn split(self, what: &str, default: Option<&str>) -> Result<(String, String, OnRuns)> {
        let (Self { mut words, options, filter }, mut ids) = (self, Vec::new());
        let wanted = if filter.given().is_none() { "the run's id, " } else { "with a filter, only " };
        if filter.given().is_none() {
            ids.push(words.remove(0));
        }
        let (name, json) = match (words.as_slice(), default) {
            ([name, json], _) => (name, json.as_str()),
            ([name], Some(default)) => (name, default),
            _ => return Err(Problem::usage(format!("give {wanted}{what} and the JSON"))),
        };
        Ok((name.clone(), input::json(json)?, OnRuns { options, selection: Selection { ids, filter } }))
    }
}

pub async fn act(database: &Database, screen: Screen, act: Act) -> Result {
    let (action, OnRuns { options, selection }) = match act {
        Act::Resume(on) => (Action::resume(), on),
        Act::Retry(on) => (Action::retry(), on),
        Act::Cancel(on) => (Action::cancel(), on),
        Act::Terminate(on) => (Action::terminate(), on),
        Act::Delete(on) => (Action::delete(), on),
        Act::Fork { from, new_id, even_if_compensated, on } => {
            let fork = match new_id {
                None => Action::fork(from),
                Some(id) if on.selection.ids.len() == 1 => Action::fork_as(from, id),
                Some(_) => return Err(Problem::usage("--new-id needs exactly one run's id")),
            };
            (if even_if_compensated { fork.even_if_compensated() } else { fork }, on)
        }
        Act::Pause(on) => (Action::pause(), on),
        Act::Unpause(on) => (Action::unpause(), on),
        Act::Interrupt { step, on } => (step.map_or_else(Action::interrupt, Action::interrupt_step), on),
        Act::Tag { pair: (key, value), on } => (Action::tag(key, value), on),
        Act::Untag { key, on } => (Action::untag(key), on),
        Act::Supply { ahead, given } => {
            let (key, json, on) = given.split("the step's key", None)?;
            (Action { is_ahead: ahead, ..Action::supply(key, json) }, on)
        }
        Act::Signal(given) => {
            given.split("the signal's name", Some("null")).map(|(name, json, on)| (Action::signal(name, json), on))?
        }
    };
    let filter = selection.check()?;
    let task = Task { admin: database.admin().await?, screen, action, options };
    let done = match (filter, selection.ids.as_slice()) {
        (Some(filter), _) => task.on_filter(filter).await,
        (None, [id]) => task.on_one(id).await,
        (None, ids) => task.on_each(ids).await,
    };
    if task.options.dry_run { done } else { done.map_err(|problem| task.options.author.in_doubt(problem)) }
}

struct Task {
    admin: Admin,
    screen: Screen,
    action: Action,
    options: ActionOptions,
}

impl Task {
    fn confirm(&self, what: &str, preview: &Preview) -> Result {
        let (first, rest) = self.action.name().split_at(1);
        let repeats = match preview.repeats {
            0 => String::new(),
            1 => ", and repeat 1 step that succeeded".to_owned(),
            steps => format!(", and repeat {steps} steps that succeeded"),
        };
        let question = format!("{}{rest} {what}{repeats}?", first.to_uppercase());
        self.screen.confirm(&question, self.options.yes || self.options.dry_run)
    }

    /// Whether to make a dry run first, and show what will run again.
    fn needs_preview(&self) -> bool {
        matches!(self.action.name(), "retry" | "fork" | "supply") && !self.options.dry_run
    }

    /// A run that would be refused is left out. The action itself says why.
    async fn preview_of(&self, ids: &[String]) -> Result<Preview> {
        let (mut preview, by) = (Preview::default(), self.options.author.operator());
        for id in ids.iter().filter(|_| self.needs_preview()) {
            match self.admin.dry_run(id, &self.action, &by).await {
                Err(Error::Refused { .. } | Error::NotFound { .. }) => {}
                outcome => preview.add(&outcome?),
            }
        }
        preview.show(self.screen);
        Ok(preview)
    }

    async fn apply(&self, id: &str) -> std::result::Result<Outcome, Error> {
        let by = self.options.author.operator();
        match self.options.dry_run {
            true => self.admin.dry_run(id, &self.action, &by).await,
            false => self.admin.act(id, &self.action, &by).await,
        }
    }

    async fn on_one(&self, id: &str) -> Result {
        let preview = self.preview_of(&[id.to_owned()]).await?;
        // A script that names one run has never had to confirm a fork.
        if matches!(self.action.name(), "terminate" | "delete") || preview.repeats > 0 && std::io::stdin().is_terminal()
        {
            let run = self.admin.run(id).await?;
            self.confirm(&format!("the {} run {id:?} of {:?}", run.status, run.workflow), &preview)?;
        }
        self.print_outcome(&self.apply(id).await?)
    }

    async fn on_each(&self, ids: &[String]) -> Result {
        self.confirm(&format!("{} runs", ids.len()), &self.preview_of(ids).await?)?;
        self.carry_out(
            self.admin.act_on_ids(ids.to_vec(), &self.action, &self.options.author.operator()),
            ids.len() as u64,
        )
        .await
    }

    async fn on_filter(&self, filter: Filter) -> Result {
        // The user confirms a count, so runs that come to match after it must be left out.
        let filter = filter.fixed_at(self.admin.engine().store().read_time().await.map_err(Error::from)?);
        let runs = self.admin.count(&filter).await?;
        if runs == 0 {
            return self.print_summary(Tally::default());
        }
        let (mut preview, by) = (Preview::default(), self.options.author.operator());
        if self.needs_preview() {
            self.admin.act_on(&filter, &self.action, &by).dry_run(true).on_each(|outcome| preview.add(outcome)).await?;
            preview.show(self.screen);
        }
        self.confirm(&format!("{runs} {}", if runs == 1 { "run" } else { "runs" }), &preview)?;
        self.carry_out(self.admin.act_on(&filter, &self.action, &by), runs).await
    }

    async fn carry_out(&self, bulk: Bulk<'static>, runs: u64) -> Result {
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len}, {eta} left");
        let progress = ProgressBar::new(runs).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        let bulk =
            self.options.rate.into_iter().fold(bulk.dry_run(self.options.dry_run), |bulk, rate| bulk.per_second(rate));
        // A failure to print, such as a closed pipe, must not stop the action half-way.
        let tally = bulk.on_each(|outcome| {
            let _ = progress.suspend(|| self.print_outcome(outcome));
            progress.inc(1);
        });
        let tally = tally.await;
        progress.finish_and_clear();
        self.print_summary(tally?)
    }

    fn print_outcome(&self, outcome: &Outcome) -> Result {
        if self.screen.json {
            return self.screen.json(outcome);
        }
        let done = match self.action.name() {
            "resume" => "resumed",
            "retry" => "retried",
            "supply" => "given the value",
            "fork" => "forked as",
            "signal" => "signalled",
            "pause" => "paused",
            "unpause" => "unpaused",
            "interrupt" => "interrupted",
            "tag" => "tagged",
            "untag" => "untagged",
            "cancel" => "asked to cancel",
            "terminate" => "terminated",
            _ => "deleted",
        };
        let lead = match outcome.is_repeat {
            true => "had been ",
            false if self.options.dry_run => "would be ",
            false => "",
        };
        let said = match (&outcome.refusal, &outcome.fork_id) {
            (Some(reason), _) => styled(format!("{lead}refused: {reason}"), WARNING),
            (None, Some(fork)) => styled(format!("{lead}{done} {fork}"), GOOD),
            (None, None) => styled(format!("{lead}{done}"), GOOD),
        };
        self.screen.line([cell(&outcome.id), said])?;
        let mut steps = preview::lines(outcome).filter(|_| self.options.dry_run);
        steps.try_for_each(|step| self.screen.line([cell(format!("  {step}"))]))
    }

    fn print_summary(&self, Tally { done, refused, was_stopped }: Tally) -> Result {
        let summary =
            format!("{done} done, {refused} refused{}", if self.options.dry_run { ", in a dry run" } else { "" });
        if was_stopped {
            return Err(Problem::new(Code::Failed, format!("it was stopped after {summary}")));
        } else if refused > 0 {
            return Err(Problem::new(Code::Failed, summary));
        }
        self.screen.note(&summary);
        Ok(())
    }
}
