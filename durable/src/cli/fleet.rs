//! `workers`, `running`, `rate-limits`, `gauges` and `doctor`.

use super::arguments::Database;
use super::problem::{Code, Problem, Result};
use super::screen::{BAD, GOOD, Screen, WARNING, cell, seconds, styled, time};
use crate::Error;
use crate::admin::{Admin, Check, Gauge, Verdict};
use crate::store::sqlstate;

pub async fn running(admin: &Admin, screen: Screen) -> Result {
    let steps = admin.running().await?;
    if screen.json {
        return screen.json(&steps);
    }
    screen.table(["ID", "WORKFLOW", "STEP", "ATTEMPT", "FOR", "WORKER", ""], &steps, |it| {
        let state = styled(if it.interrupted { "interrupted" } else { "" }, WARNING);
        [
            cell(&it.workflow_id),
            cell(&it.workflow),
            cell(&it.key),
            cell(it.attempt),
            cell(seconds(it.seconds)),
            cell(&it.worker),
            state,
        ]
    })
}

pub async fn rate_limits(admin: &Admin, screen: Screen) -> Result {
    let limits = admin.rate_limits().await?;
    if screen.json {
        return screen.json(&limits);
    }
    screen.table(["RATE LIMIT", "LIMITS"], &limits, |it| [cell(&it.name), cell(it.limits())])
}

pub async fn gauges(admin: &Admin, screen: Screen) -> Result {
    let gauges = admin.gauges().await?;
    if screen.json { screen.json(&gauges) } else { screen.raw(&Gauge::exposition(&gauges)) }
}

pub async fn workers(admin: &Admin, screen: Screen) -> Result {
    let workers = admin.workers().await?;
    if screen.json {
        return screen.json(&workers);
    }
    screen.table(
        ["WORKER", "STATE", "HOST", "PID", "BUILD", "RUNNING", "SINCE", "QUEUES", "WORKFLOWS"],
        &workers,
        |it| {
            [
                cell(&it.id),
                if it.is_live { styled("live", GOOD) } else { styled("lapsed", BAD) },
                cell(&it.host),
                cell(it.pid),
                cell(&it.build),
                cell(format!("{}/{}", it.running, it.concurrency)),
                cell(time(it.started_at)),
                cell(it.queues.as_ref().map_or_else(|| "all".to_owned(), |queues| queues.join(","))),
                cell(it.workflows.join(",")),
            ]
        },
    )
}

pub async fn doctor(database: &Database, screen: Screen) -> Result {
    let checks = match database.builder()?.launch().await {
        Ok(engine) => engine.admin().checkup().await?,
        Err(error @ (Error::SchemaTooOld { .. } | Error::SchemaTooNew { .. })) => {
            vec![Check::new("schema", Verdict::Problem, error.to_string())]
        }
        Err(Error::Database(error)) if sqlstate(&error).is_some_and(|code| code == "42501") => {
            vec![Check::new("privileges", Verdict::Problem, Error::Database(error).to_string())]
        }
        Err(error) => return Err(database.explain(error)),
    };
    let row = |Check { name, verdict, detail }: &Check| {
        let verdict = match verdict {
            Verdict::Ok => styled("ok", GOOD),
            Verdict::Warning => styled("warning", WARNING),
            Verdict::Problem => styled("problem", BAD),
        };
        vec![verdict, cell(name), cell(detail)]
    };
    if screen.json { screen.json(&checks) } else { screen.rows("", checks.iter().map(row).collect()) }?;
    match checks.iter().filter(|check| check.verdict == Verdict::Problem).count() {
        0 => Ok(()),
        problems => Err(Problem::new(Code::Failed, format!("{problems} of {} checks found a problem", checks.len()))),
    }
}
