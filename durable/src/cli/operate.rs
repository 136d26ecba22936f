//! `workflows`, `queues`, `schedules` and `actions`: each lists its subjects, or acts on one.

use std::time::SystemTime;

use super::arguments::{BulkAction, Named, QueueAction, ScheduleAction, WorkflowAction};
use super::problem::Result;
use super::screen::{Cell, Screen, WARNING, cell, optional, seconds, styled, time};
use crate::Error;
use crate::admin::{Admin, FleetAction, QueueInfo, Timestamp, WorkflowInfo};

fn state(paused: bool) -> Cell {
    if paused { styled("paused", WARNING) } else { cell("active") }
}

fn last(action: Option<&FleetAction>) -> Cell {
    cell(action.map(ToString::to_string).unwrap_or_default())
}

fn system_time(time: Timestamp) -> SystemTime {
    time.try_into().unwrap_or(SystemTime::UNIX_EPOCH)
}

pub async fn workflows(admin: &Admin, screen: Screen, action: Option<WorkflowAction>) -> Result {
    let Some(action) = action else {
        let workflows = admin.workflows().await?;
        if screen.json {
            return screen.json(&workflows);
        }
        let headings =
            ["WORKFLOW", "STATE", "WORKERS", "QUEUED", "RUNNING", "WAITING", "STALLED", "DUE FOR", "LAST ACTION"];
        return screen.table(headings, &workflows, |it| {
            let [workers, queued, running, waiting, stalled] =
                [it.workers, it.queued, it.running, it.waiting, it.stalled].map(cell);
            let due = optional((it.oldest_due_seconds > 0.0).then(|| seconds(it.oldest_due_seconds)));
            [
                cell(&it.name),
                state(it.paused),
                workers,
                queued,
                running,
                waiting,
                stalled,
                due,
                last(it.last_action.as_ref()),
            ]
        });
    };
    let (name, done, state) = match &action {
        WorkflowAction::Pause(Named { name, author }) => {
            (name, admin.pause_workflow(name, &author.operator()).await, "paused")
        }
        WorkflowAction::Unpause(Named { name, author }) => {
            (name, admin.unpause_workflow(name, &author.operator()).await, "active")
        }
    };
    done?;
    screen.done(&format!("The workflow {name:?} is {state}."))?;
    // Counting can be slow, and must not hold up a pause.
    let is_used = |it: &WorkflowInfo| it.workers > 0 || it.queued + it.running + it.waiting + it.stalled > 0;
    if admin.workflows().await.is_ok_and(|all| !all.iter().any(|it| it.name == *name && is_used(it))) {
        screen.note("No live worker knows that workflow, and it has no unfinished runs. Check its name.");
    }
    Ok(())
}

pub async fn queues(admin: &Admin, screen: Screen, action: Option<QueueAction>) -> Result {
    let Some(action) = action else {
        let queues = admin.queues().await?;
        if screen.json {
            return screen.json(&queues);
        }
        let headings = ["QUEUE", "STATE", "QUEUED", "RUNNING", "WAITING", "STALLED", "LIMITS", "LAST ACTION"];
        return screen.table(headings, &queues, |it| {
            let [queued, running, waiting, stalled] = [it.queued, it.running, it.waiting, it.stalled].map(cell);
            [
                cell(&it.name),
                state(it.paused),
                queued,
                running,
                waiting,
                stalled,
                cell(it.limits()),
                last(it.last_action.as_ref()),
            ]
        });
    };
    let queue = |Named { name, author }: &Named| admin.engine().queue(name).by(&author.operator());
    let (name, done, state) = match &action {
        QueueAction::Pause(named) => (&named.name, queue(named).pause().await, "paused"),
        QueueAction::Unpause(named) => (&named.name, queue(named).unpause().await, "active"),
    };
    done?;
    screen.done(&format!("The queue {name:?} is {state}."))?;
    let is_used = |it: &QueueInfo| !it.limits().is_empty() || it.queued + it.running + it.waiting + it.stalled > 0;
    if admin.queues().await.is_ok_and(|all| !all.iter().any(|it| it.name == *name && is_used(it))) {
        screen.note("That queue has no limits and no unfinished runs. Check its name.");
    }
    Ok(())
}

pub async fn schedules(admin: &Admin, screen: Screen, action: Option<ScheduleAction>) -> Result {
    let schedule = |Named { name, author }: &Named| admin.engine().schedule(name).by(&author.operator());
    let started = |ids: Vec<String>| match screen.json {
        true => screen.json(&serde_json::json!({ "started": ids })),
        false => screen.rows("", ids.iter().map(|id| vec![cell(id)]).collect()),
    };
    let done = |named: &Named, state: &str| screen.done(&format!("The schedule {:?} is {state}.", named.name));
    match action {
        None if screen.json => screen.json(&admin.schedules().await?),
        None => {
            let headings = ["SCHEDULE", "STATE", "TIMING", "ZONE", "WORKFLOW", "QUEUE", "NEXT", "LAST ACTION"];
            screen.table(headings, &admin.schedules().await?, |it| {
                let [timing, zone, workflow, queue] = [&it.timing, &it.zone, &it.workflow, &it.queue].map(cell);
                let next = optional(it.next_at.map(time));
                [cell(&it.name), state(it.paused), timing, zone, workflow, queue, next, last(it.last_action.as_ref())]
            })
        }
        Some(ScheduleAction::Pause(named)) => {
            schedule(&named).pause().await?;
            done(&named, "paused")
        }
        Some(ScheduleAction::Unpause(named)) => {
            schedule(&named).unpause().await?;
            done(&named, "active")
        }
        Some(ScheduleAction::Trigger(named)) => {
            started(vec![schedule(&named).trigger().await.map_err(|error| named.author.in_doubt(error))?])
        }
        Some(ScheduleAction::Backfill { named, since, before, yes }) => {
            let (name, before) = (&named.name, before.unwrap_or_else(Timestamp::now));
            screen.confirm(
                &format!("Start a run for each tick of {name:?} from {} to {}?", time(since), time(before)),
                yes,
            )?;
            started(schedule(&named).backfill(system_time(since)..system_time(before)).await?)
        }
        Some(ScheduleAction::Delete { named, yes }) => {
            screen.confirm(&format!("Delete the schedule {:?}?", named.name), yes)?;
            if !schedule(&named).delete().await? {
                return Err(Error::UnknownSchedule { name: named.name }.into());
            }
            done(&named, "deleted")
        }
    }
}

pub async fn actions(admin: &Admin, screen: Screen, action: Option<BulkAction>) -> Result {
    if let Some(BulkAction::Stop { id, author }) = action {
        admin.stop_bulk(id, &author.operator()).await?;
        return screen.done("The bulk action stops within a second, unless it has ended.");
    }
    let actions = admin.fleet_actions().await?;
    if screen.json {
        return screen.json(&actions);
    }
    screen.table(["WHEN", "ACTION", "BY", "WHY", "PROGRESS", "ID", "ON"], &actions, |it| {
        let [total, done, refused] = [it.total, it.done, it.refused].map(Option::unwrap_or_default);
        let progress =
            it.state.map(|state| format!("{}: {done} done and {refused} refused of {total}", state.as_str()));
        let on = [&it.kind, &it.name].into_iter().chain(&it.subject).filter(|it| !it.is_empty());
        let on = on.map(String::as_str).collect::<Vec<_>>().join(" ");
        let (why, id) = (optional(it.reason.as_ref()), optional(it.state.map(|_| it.id)));
        [cell(time(it.acted_at)), cell(&it.action), cell(&it.operator), why, optional(progress), id, cell(on)]
    })
}
