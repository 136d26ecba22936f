//! Looking for what commonly goes wrong with an installation.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Admin, Count};
use crate::engine::requirements::{self, Finding};
use crate::store::admin::DatabaseInfo;
use crate::{Error, Status};

/// Dead rows in `runs` slow claims down once there are at least this many, and they outnumber the live rows.
const MANY_DEAD_ROWS: u64 = 100_000;
const LONG_TRANSACTION_SECONDS: u64 = 300;

/// One finding of [`Admin::checkup`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// What was looked at: `schema`, `privileges`, `durability`, `workers`, `unserved runs`, `stalled runs`,
    /// `dead rows` or `oldest transaction`, and `settings`, `overdue schedules` and `nodes` if any are amiss. Later releases may
    /// add more.
    pub name: &'static str,
    /// How it stands.
    pub verdict: Verdict,
    /// What was found, and what to do about it. Its wording may change.
    pub detail: String,
}

/// How a [`Check`] stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    /// Nothing to do.
    Ok,
    /// Runs get done, but it deserves a look.
    Warning,
    /// Some runs cannot get done, or a promise is not kept.
    Problem,
}

impl Check {
    pub(crate) fn new(name: &'static str, verdict: Verdict, detail: impl Into<String>) -> Self {
        Self { name, verdict, detail: detail.into() }
    }

    fn of(name: &'static str, finding: Option<Finding>, if_none: &str) -> Self {
        match finding {
            Some(Finding { is_problem: true, text }) => Self::new(name, Verdict::Problem, text),
            Some(Finding { text, .. }) => Self::new(name, Verdict::Warning, text),
            None => Self::new(name, Verdict::Ok, if_none),
        }
    }
}

impl Admin {
    /// Checks the schema, the role's privileges and settings, the workers, and the health of the tables. It changes nothing.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn checkup(&self) -> Result<Vec<Check>, Error> {
        let store = self.store()?;
        let (settings, privileges) = (store.settings().await?, store.privileges().await?);
        let has_all = format!("the role {:?} has all that a worker needs", privileges.role);
        let mut checks = vec![
            Check::of("privileges", requirements::missing_privileges(&privileges), &has_all),
            Check::of("durability", requirements::weak_durability(&settings), "commits reach the disk"),
        ];
        let pool_size = store.connections.application.options().get_max_connections();
        let tight = requirements::tight_settings(&settings, pool_size);
        checks.extend(tight.into_iter().map(|finding| Check::of("settings", Some(finding), "")));
        let database_info = match store.database_info().await {
            Err(_) if !privileges.can_read => return Ok(checks),
            database_info => database_info?,
        };
        checks.insert(0, self.check_schema(&database_info));
        if privileges.can_read {
            checks.extend(self.clone().allow_partial().check_runs().await?);
            checks.extend(nodes_down(&self.nodes_down()));
            checks.extend(overdue_schedules(&store.overdue_schedules().await?));
        }
        checks.extend([dead_rows(&database_info), oldest_transaction(&database_info)]);
        Ok(checks)
    }

    fn check_schema(&self, DatabaseInfo { version, server, .. }: &DatabaseInfo) -> Check {
        let detail = format!("{:?} is at version {version}, on Postgres {server}", self.engine.store().schema.name());
        Check::new("schema", Verdict::Ok, detail)
    }

    async fn check_runs(&self) -> Result<[Check; 3], Error> {
        let (mut workers, counts) = (self.workers().await?, self.count_unfinished().await?);
        workers.retain(|worker| worker.is_live);
        let mut unserved = BTreeMap::<String, u64>::new();
        for Count { workflow, queue, runs, .. } in self.unserved(&counts).await? {
            *unserved.entry(format!("{workflow:?} in the queue {queue:?}")).or_default() += runs;
        }
        let mut kinds: Vec<String> = unserved.iter().take(10).map(|(kind, runs)| format!("{runs} of {kind}")).collect();
        kinds.extend((unserved.len() > kinds.len()).then(|| "and more".to_owned()));
        let stalled: u64 = counts.iter().filter(|count| count.status == Status::Stalled).map(|count| count.runs).sum();
        Ok([
            match workers.len() {
                0 => Check::new("workers", Verdict::Warning, "none is live"),
                live => Check::new("workers", Verdict::Ok, format!("{live} live")),
            },
            match kinds.is_empty() {
                true => Check::new("unserved runs", Verdict::Ok, "none"),
                false => {
                    Check::new("unserved runs", Verdict::Problem, format!("no live worker serves {}", kinds.join(", ")))
                }
            },
            match stalled {
                0 => Check::new("stalled runs", Verdict::Ok, "none"),
                runs => {
                    Check::new("stalled runs", Verdict::Problem, format!("{runs}: each one's story has the remedy"))
                }
            },
        ])
    }
}

fn nodes_down(nodes: &[String]) -> Option<Check> {
    let detail =
        format!("the coordinator cannot reach {}. The runs there wait, and are not counted here", nodes.join(", "));
    (!nodes.is_empty()).then(|| Check::new("nodes", Verdict::Problem, detail))
}

fn overdue_schedules(names: &[String]) -> Option<Check> {
    let detail =
        format!("{names:?} should have started a run over a minute ago. If a worker is live, its log has the cause");
    (!names.is_empty()).then(|| Check::new("overdue schedules", Verdict::Warning, detail))
}

fn dead_rows(&DatabaseInfo { dead_rows: dead, live_rows: live, is_distributed, .. }: &DatabaseInfo) -> Check {
    if is_distributed {
        return Check::new("dead rows", Verdict::Ok, "not checked: on Citus, see pg_stat_user_tables on each node");
    }
    let found = format!("{dead} beside {live} runs");
    match dead >= MANY_DEAD_ROWS && dead > live {
        false => Check::new("dead rows", Verdict::Ok, found),
        true => Check::new("dead rows", Verdict::Warning, found + ": end any old transaction, and check autovacuum"),
    }
}

fn oldest_transaction(database_info: &DatabaseInfo) -> Check {
    let Some((seconds, whose)) = &database_info.oldest else {
        return Check::new("oldest transaction", Verdict::Ok, "none is open");
    };
    let found =
        format!("{whose} has been open for {}", humantime::format_duration(std::time::Duration::from_secs(*seconds)));
    match *seconds >= LONG_TRANSACTION_SECONDS {
        false => Check::new("oldest transaction", Verdict::Ok, found),
        true => {
            Check::new("oldest transaction", Verdict::Warning, found + ", and keeps vacuum from clearing dead rows")
        }
    }
}
