//! The figures for the whole fleet, on which to alert.

use serde::Serialize;

use super::{Admin, Filter};
use crate::{Error, Status};

/// One figure for the whole fleet, from [`Admin::gauges`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Gauge {
    /// Its name as a metric, such as `durable_backlog_runs`.
    pub name: &'static str,
    /// What it measures, for a person.
    #[serde(skip)]
    pub description: &'static str,
    /// The name of the workflow that it is for, if it is for one.
    pub workflow: Option<String>,
    /// Its value.
    pub value: f64,
}

/// The name and the description of each gauge that a workflow has.
const OF_A_WORKFLOW: [(&str, &str); 6] = [
    ("durable_backlog_runs", "Runs that are queued"),
    ("durable_oldest_due_seconds", "How long the first run in line has been due"),
    ("durable_stalled_runs", "Runs that cannot go on until someone acts"),
    ("durable_unserved_runs", "Unfinished runs whose workflow and queue no live worker serves"),
    ("durable_paused_runs", "Runs that have been paused one by one"),
    ("durable_workflow_paused", "1 if the whole workflow is paused"),
];
const LIVE_WORKERS: (&str, &str) = ("durable_live_workers", "Workers that have a lease");
const OLDEST_STEP: (&str, &str) =
    ("durable_oldest_step_seconds", "How long the oldest attempt at a step has been running");

impl Admin {
    /// The backlog, the age of the oldest due run, and the stalled, unserved and paused runs of each workflow, and two figures for the
    /// workers. They are in order of name.
    ///
    /// It reads no finished run, and no waiting run that a worker serves, so its cost does not grow with those.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn gauges(&self) -> Result<Vec<Gauge>, Error> {
        let store = self.store()?;
        let mut counts = self.counts(&Filter::new().status(Status::Queued).status(Status::Stalled)).await?;
        counts.extend(store.waiting_kinds().await?);
        let mut unserved = self.unserved(&counts).await?;
        for count in unserved.iter_mut().filter(|count| count.status == Status::Waiting) {
            let filter = Filter::new().status(Status::Waiting).workflow(&count.workflow).queue(&count.queue);
            count.runs = store.count_runs(&filter).await?.iter().map(|it| it.runs).sum();
        }
        let paused = self.counts(&Filter::new().paused()).await?;
        let gauge = |(name, description), workflow, value| Gauge { name, description, workflow, value };
        let mut gauges = vec![
            gauge(LIVE_WORKERS, None, store.list_workers().await?.iter().filter(|it| it.is_live).count() as f64),
            gauge(OLDEST_STEP, None, store.running_steps(None, 1).await?.pop().map_or(0.0, |step| step.seconds)),
        ];
        for it in self.sum_up(&counts, &unserved).await? {
            let paused: u64 = paused.iter().filter(|count| count.workflow == it.name).map(|count| count.runs).sum();
            let [queued, stalled, unserved, paused] =
                [it.queued, it.stalled, it.unserved, paused].map(|runs| runs as f64);
            let values = [queued, it.oldest_due_seconds, stalled, unserved, paused, it.paused.into()];
            gauges.extend(
                OF_A_WORKFLOW.into_iter().zip(values).map(|(kind, value)| gauge(kind, Some(it.name.clone()), value)),
            );
        }
        gauges.sort_by_key(|gauge| gauge.name);
        Ok(gauges)
    }

    /// Gives the [`gauges`](Self::gauges) to the `metrics` recorder this often. It never returns, so spawn it, in one process or a few.
    /// Needs the feature `metrics`.
    ///
    /// While the database fails, the gauges keep their values, and `durable_gauges_age_seconds` rises.
    #[cfg(feature = "metrics")]
    pub async fn report_gauges(self, every: std::time::Duration) {
        use metrics::{Label, Unit, describe_gauge, gauge};
        let set = |Gauge { name, workflow, .. }: &Gauge, value: f64| {
            gauge!(*name, Vec::from_iter(workflow.clone().map(|it| Label::new("workflow", it)))).set(value);
        };
        let unit = |name: &str| if name.ends_with("_seconds") { Unit::Seconds } else { Unit::Count };
        let age = ("durable_gauges_age_seconds", "How long ago the gauges for the fleet were last read");
        for (name, description) in OF_A_WORKFLOW.into_iter().chain([LIVE_WORKERS, OLDEST_STEP, age]) {
            describe_gauge!(name, unit(name), description);
        }
        let (mut last, mut read_at) = (Vec::<Gauge>::new(), std::time::Instant::now());
        loop {
            match self.gauges().await {
                Ok(gauges) => {
                    let now: std::collections::HashSet<_> = gauges.iter().map(|it| &it.workflow).collect();
                    last.iter().filter(|old| !now.contains(&old.workflow)).for_each(|old| set(old, 0.0));
                    gauges.iter().for_each(|gauge| set(gauge, gauge.value));
                    (last, read_at) = (gauges, std::time::Instant::now());
                }
                Err(error) => tracing::warn!(%error, "could not read the gauges for the fleet"),
            }
            gauge!(age.0).set(read_at.elapsed());
            tokio::time::sleep(every.min(crate::model::LONGEST_WAIT)).await;
        }
    }
}

impl Gauge {
    /// These gauges, which are in order of name, in the text format of Prometheus.
    #[cfg(feature = "dashboard")]
    pub(crate) fn exposition(gauges: &[Self]) -> String {
        let mut text = String::new();
        for series in gauges.chunk_by(|a, b| a.name == b.name) {
            let Self { name, description, .. } = series[0];
            text += &format!("# HELP {name} {description}\n# TYPE {name} gauge\n");
            for Self { workflow, value, .. } in series {
                // The format can escape no other control character.
                let escape = |name: &String| {
                    name.replace('\\', "\\\\")
                        .replace('"', "\\\"")
                        .replace('\n', "\\n")
                        .replace(char::is_control, "\u{fffd}")
                };
                let label = workflow.as_ref().map(|name| format!("{{workflow=\"{}\"}}", escape(name)));
                text += &format!("{name}{} {value}\n", label.unwrap_or_default());
            }
        }
        text
    }
}
