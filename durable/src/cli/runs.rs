//! `list`, `count`, `problems`, `payload` and `export`.

use std::pin::pin;

use futures_util::TryStreamExt;

use super::arguments::{self, List, Selection};
use super::problem::{Code, Problem, Result};
use super::screen::{Screen, cell, elapsed, optional, status, status_of, time};
use crate::Error;
use crate::admin::{Admin, Filter, Payload};

pub async fn list(admin: &Admin, screen: Screen, List { limit, after, stopped, filter }: List) -> Result {
    let filter = if stopped { filter.build().stopped() } else { filter.build() };
    let page = admin.list(&filter, limit.into(), after.as_ref()).await?;
    note_partial(screen, &page.nodes_down);
    if screen.json {
        return screen.json(&page);
    }
    screen.table(["ID", "WORKFLOW", "STATUS", "QUEUE", "CREATED", "STOPPED", "TOOK"], &page.runs, |run| {
        let (created, stopped) = (cell(time(run.created_at)), optional(run.stopped_at.map(time)));
        let took = optional(run.finished_at.map(|end| elapsed(run.created_at, end)));
        [cell(&run.id), cell(&run.workflow), status_of(run), cell(&run.queue), created, stopped, took]
    })?;
    page.next.iter().for_each(|next| screen.note(&format!("For more, add --after {next}")));
    Ok(())
}

fn note_partial(screen: Screen, nodes_down: &[String]) {
    for node in nodes_down {
        screen.note(&format!("This list is partial: it lacks the runs of the node {node}, which is down."));
    }
}

pub async fn count(admin: &Admin, screen: Screen, filter: &Filter) -> Result {
    let counts = admin.counts(filter).await?;
    let total: u64 = counts.iter().map(|count| count.runs).sum();
    if screen.json {
        return screen.json(&serde_json::json!({ "total": total, "counts": counts }));
    }
    screen.table(["WORKFLOW", "QUEUE", "STATUS", "RUNS"], &counts, |count| {
        [cell(&count.workflow), cell(&count.queue), status(&count.status), cell(count.runs)]
    })?;
    screen.line([cell(format!("{total} in all"))])
}

pub async fn problems(admin: &Admin, screen: Screen, filter: &Filter) -> Result {
    let found = admin.problems(filter).await?;
    note_partial(screen, &found.nodes_down);
    if screen.json {
        return screen.json(&found);
    }
    screen.table(
        ["PROBLEM", "RUNS", "WORKFLOW", "STATUS", "STEP", "LAST", "EXAMPLE", "CAUSE"],
        &found.problems,
        |it| {
            let (step, last) = (optional(it.step.as_ref()), cell(time(it.last_at)));
            [
                cell(&it.key),
                cell(it.runs),
                cell(&it.workflow),
                status(&it.status),
                step,
                last,
                cell(&it.example),
                cell(&it.cause),
            ]
        },
    )?;
    if found.is_partial {
        screen.note("Only the 10,000 runs that stopped last are counted. Narrow the filter to see others.");
    }
    Ok(())
}

pub async fn payload(admin: &Admin, screen: Screen, wanted: arguments::Payload) -> Result {
    let arguments::Payload { id, result, step, message, answer, progress } = wanted;
    let (which, what) = match (step, message, answer, progress) {
        (Some(key), ..) => (Payload::Step(key.clone()), format!("value for the step {key:?}")),
        (_, Some(number), ..) => (Payload::Message(number), format!("payload for the message {number}")),
        (.., Some(number), _) => (Payload::Answer(number), format!("answer to the request {number}")),
        (.., Some(topic)) => (Payload::Progress(topic.clone()), format!("progress on the topic {topic:?}")),
        _ if result => (Payload::Result, "result yet".to_owned()),
        _ => (Payload::Input, "input".to_owned()),
    };
    let json = admin.payload(&id, &which).await?;
    screen.json_text(&json.ok_or_else(|| Problem::new(Code::NotFound, format!("run {id:?} has no {what}")))?)
}

impl Selection {
    /// Returns the filter, or `None` if the runs are named by id. It is an error to give both, or neither.
    pub fn check(&self) -> Result<Option<Filter>> {
        match (self.filter.given(), self.ids.is_empty()) {
            (None, true) => Err(Problem::usage("give a run's id, or a filter such as --status failed")),
            (Some(_), false) => Err(Problem::usage("give ids or a filter, not both")),
            (filter, _) => Ok(filter),
        }
    }
}

pub async fn export(admin: &Admin, screen: Screen, selection: &Selection) -> Result {
    let Some(filter) = selection.check()? else {
        for id in &selection.ids {
            screen.json(&admin.export(id).await?)?;
        }
        return Ok(());
    };
    let mut runs = pin!(admin.every(&filter));
    while let Some(run) = runs.try_next().await? {
        match admin.export(&run.id).await {
            Err(Error::NotFound { .. }) => {}
            history => screen.json(&history?)?,
        }
    }
    Ok(())
}
