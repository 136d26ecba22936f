//! The command's arguments. clap prints their doc comments as the help.

mod filter;
mod fleet;

use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use uuid::Uuid;

pub use filter::FilterArgs;
pub use fleet::{BulkAction, Named, QueueAction, ScheduleAction, WorkflowAction};

use super::problem::Problem;
use crate::admin::{Cursor, Operator};
use crate::model::duration::parse_duration;
use crate::model::tags;

const EXIT_CODES: &str =
    "Exit codes: 0 done, 1 refused or failed, 2 bad arguments or input, 3 not found, 4 database error.";

/// Operates durable workflows, with nothing but their database.
#[derive(Parser)]
#[command(name = "durable", bin_name = "durable", version, after_help = EXIT_CODES, max_term_width = 120)]
pub struct Arguments {
    #[command(flatten)]
    pub database: Database,
    /// Print JSON, for scripts
    #[arg(long, global = true, help_heading = "Everywhere")]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
pub struct Database {
    /// The database, as postgres://user@host/name
    #[arg(long, global = true, env, hide_env_values = true, value_name = "URL", help_heading = "Everywhere")]
    pub database_url: Option<String>,
    /// The engine's schema
    #[arg(long, global = true, env = "DURABLE_SCHEMA", default_value = "durable", help_heading = "Everywhere")]
    pub schema: String,
}

#[derive(Subcommand)]
pub enum Command {
    /// List runs, the newest first
    List(List),
    /// Count runs by workflow, queue and status
    Count(FilterArgs),
    /// Group the failed and the stalled runs by step and cause
    Problems(FilterArgs),
    /// List the steps that have been running for over a second, the oldest first
    Running,
    /// Show a run's story, and why it is not running
    Show(Show),
    /// Print a run's input, or another of its values
    Payload(Payload),
    /// Follow a run to its end or, with no id, the number of runs in each status
    Watch(Watch),
    /// Print histories for a replay check, one a line
    Export(Selection),
    /// Start a run
    Start(Start),
    #[command(flatten)]
    Act(Act),
    /// Send a request, and print its answer
    Request(Request),
    /// Complete a callback by its token
    Complete(Complete),
    /// List the workflows, or pause all the runs of one
    Workflows {
        #[command(subcommand)]
        action: Option<WorkflowAction>,
    },
    /// List the queues, or pause one
    Queues {
        #[command(subcommand)]
        action: Option<QueueAction>,
    },
    /// List the schedules, or operate one
    Schedules {
        #[command(subcommand)]
        action: Option<ScheduleAction>,
    },
    /// List the rate limits for steps
    RateLimits,
    /// List what was done in bulk or to the fleet, or stop a bulk action
    Actions {
        #[command(subcommand)]
        action: Option<BulkAction>,
    },
    /// Print the gauges for the fleet, in the format of Prometheus
    Gauges,
    /// List the workers
    Workers,
    /// Check the schema, privileges, unserved runs, dead rows and the oldest transaction
    Doctor,
    /// Serve the dashboard
    Dashboard(Serve),
    /// Create or update the schema
    Migrate {
        /// Print the SQL instead, without connecting
        #[arg(long)]
        print: bool,
    },
    /// Spread the runs over the nodes of a Citus cluster
    Distribute {
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum Act {
    /// Try a stalled run again, or begin a delayed one now
    Resume(OnRuns),
    /// Run again what has failed, and repeat nothing that succeeded
    Retry(OnRuns),
    /// Record a step's result by hand, and go on from there
    #[command(
        override_usage = "durable supply [OPTIONS] <ID> <KEY> <JSON>\n       durable supply [OPTIONS] <FILTER> <KEY> <JSON>"
    )]
    Supply {
        /// Accept a key that seems mistyped, for a step that the run has yet to reach
        #[arg(long)]
        ahead: bool,
        #[command(flatten)]
        given: WithValue,
    },
    /// Replace a run with a new one that repeats a step and those that depend on it
    Fork {
        /// The key of the first step to run again
        #[arg(long, value_name = "KEY")]
        from: String,
        /// The new run's id, by default the old one and -fork. With it, a run can be forked more than once
        #[arg(long, value_name = "ID")]
        new_id: Option<String>,
        /// Go ahead whatever compensations have undone, or have failed to undo
        #[arg(long)]
        even_if_compensated: bool,
        #[command(flatten)]
        on: OnRuns,
    },
    /// Send a signal, whose payload is null unless one is given
    #[command(
        override_usage = "durable signal [OPTIONS] <ID> <NAME> [JSON]\n       durable signal [OPTIONS] <FILTER> <NAME> [JSON]"
    )]
    Signal(WithValue),
    /// Stop a run before its next step
    Pause(OnRuns),
    /// End a run's pause
    Unpause(OnRuns),
    /// Cut short the attempts that a run is stuck in, so that they are made again
    Interrupt {
        /// Only the attempt at the step with this key
        #[arg(long, value_name = "KEY")]
        step: Option<String>,
        #[command(flatten)]
        on: OnRuns,
    },
    /// Give a run a tag
    Tag {
        /// The tag to set
        #[arg(value_name = "KEY=VALUE", value_parser = tags::parse)]
        pair: (String, String),
        #[command(flatten)]
        on: OnRuns,
    },
    /// Remove a run's tag
    Untag {
        /// The tag's key
        key: String,
        #[command(flatten)]
        on: OnRuns,
    },
    /// Ask a run to stop, and to compensate
    Cancel(OnRuns),
    /// Stop a run outright, with no compensation
    Terminate(OnRuns),
    /// Delete a run and its data, terminating it if need be
    Delete(OnRuns),
}

#[derive(Args)]
pub struct Request {
    /// The run's id
    pub id: String,
    /// The request's name
    pub name: String,
    /// The payload: JSON, @FILE, or - for standard input
    #[arg(value_name = "JSON", default_value = "null", allow_negative_numbers = true)]
    pub payload: String,
    /// How long to wait for the answer
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_duration)]
    pub wait: Duration,
    #[command(flatten)]
    pub author: Author,
}

#[derive(Args)]
pub struct Complete {
    /// The callback's token
    pub token: String,
    /// The payload: JSON, @FILE, or - for standard input
    #[arg(value_name = "JSON", default_value = "null", allow_negative_numbers = true)]
    pub payload: String,
    /// Complete it with a failure that has this message
    #[arg(long, value_name = "MESSAGE", conflicts_with = "payload")]
    pub fail: Option<String>,
    #[command(flatten)]
    pub author: Author,
}

#[derive(Args)]
pub struct List {
    /// How many to list
    #[arg(short = 'n', long, default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..=1000))]
    pub limit: u16,
    /// Go on from where another listing ended
    #[arg(long, value_name = "CURSOR")]
    pub after: Option<Cursor>,
    /// List only runs that have finished or stalled, in order of when they did
    #[arg(long)]
    pub stopped: bool,
    #[command(flatten)]
    pub filter: FilterArgs,
}

#[derive(Args)]
pub struct Show {
    /// The run's id
    pub id: String,
    /// Also print the input, the result, and each step's and signal's value
    #[arg(long)]
    pub payloads: bool,
    /// Show every step, not only the last 500
    #[arg(long)]
    pub all: bool,
    /// Show only the steps whose key has this text in it
    #[arg(long, value_name = "TEXT")]
    pub step: Option<String>,
    /// Show only the steps that have failed, or are failing
    #[arg(long)]
    pub failed: bool,
    /// Show the steps of a history that the run kept when it continued as new
    #[arg(long, value_name = "RUN_ID")]
    pub past: Option<Uuid>,
}

#[derive(Args)]
pub struct Payload {
    /// The run's id
    pub id: String,
    /// Its output, or its failure
    #[arg(long, group = "which")]
    pub result: bool,
    /// This step's output, or its failure
    #[arg(long, group = "which", value_name = "KEY")]
    pub step: Option<String>,
    /// The payload of the message with this number
    #[arg(long, group = "which", value_name = "NUMBER")]
    pub message: Option<u64>,
    /// The answer to the request with this number
    #[arg(long, group = "which", value_name = "NUMBER")]
    pub answer: Option<u64>,
    /// The latest progress on this topic
    #[arg(long, group = "which", value_name = "TOPIC")]
    pub progress: Option<String>,
}

#[derive(Args)]
pub struct Watch {
    /// The run's id. The exit code is 0 if it completes, and 1 if it ends otherwise or stalls
    #[arg(conflicts_with = "FilterArgs")]
    pub id: Option<String>,
    /// How often to poll
    #[arg(long, default_value = "500ms", value_name = "DURATION", value_parser = parse_duration)]
    pub every: Duration,
    #[command(flatten)]
    pub filter: FilterArgs,
}

#[derive(Args)]
pub struct Selection {
    /// The runs' ids, unless a filter is given
    #[arg(value_name = "ID")]
    pub ids: Vec<String>,
    #[command(flatten)]
    pub filter: FilterArgs,
}

#[derive(Args)]
pub struct OnRuns {
    #[command(flatten)]
    pub options: ActionOptions,
    #[command(flatten)]
    pub selection: Selection,
}

#[derive(Args)]
pub struct WithValue {
    /// The run's id unless a filter is given, then the name, then JSON, @FILE or - for standard input
    #[arg(value_name = "ARGUMENT", required = true, allow_negative_numbers = true)]
    pub words: Vec<String>,
    #[command(flatten)]
    pub options: ActionOptions,
    #[command(flatten)]
    pub filter: FilterArgs,
}

#[derive(Args)]
pub struct ActionOptions {
    #[command(flatten)]
    pub author: Author,
    /// Print what would be done or refused, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Act on at most this many runs a second
    #[arg(long, value_name = "RUNS", value_parser = clap::value_parser!(u32).range(1..))]
    pub rate: Option<u32>,
    /// Do not ask before acting on many runs, or terminating or deleting one
    #[arg(short, long)]
    pub yes: bool,
}

#[derive(Args)]
pub struct Author {
    /// Why, for the record
    #[arg(short, long, value_name = "TEXT")]
    reason: Option<String>,
    /// Who, for the record [default: user@host]
    #[arg(long, env = "DURABLE_OPERATOR", value_name = "NAME")]
    by: Option<String>,
    /// Makes the command safe to repeat: under one key, the same action is done once
    #[arg(long, value_name = "KEY")]
    dedupe_key: Option<String>,
}

impl Author {
    pub fn operator(&self) -> Operator {
        let reason = self.reason.clone().filter(|reason| !reason.is_empty());
        Operator { name: self.by.clone().unwrap_or_else(local_user), reason, dedupe_key: Some(self.key().to_owned()) }
    }

    /// An action has a key even if the user gave none, since only afterwards does it turn out that its answer is lost.
    pub fn key(&self) -> &str {
        static OF_THIS_PROCESS: LazyLock<String> = LazyLock::new(|| Uuid::new_v4().simple().to_string());
        self.dedupe_key.as_deref().unwrap_or_else(|| &OF_THIS_PROCESS)
    }

    /// Says how to repeat an action, if the database failed after it may have been done.
    pub fn in_doubt(&self, problem: impl Into<Problem>) -> Problem {
        problem.into().if_database(&format!(
            ". It may have been done. To repeat the command safely, add --dedupe-key {}",
            self.key()
        ))
    }
}

pub fn local_user() -> String {
    format!("{}@{}", whoami::username().unwrap_or_default(), whoami::hostname().unwrap_or_default())
}

#[derive(Args)]
pub struct Start {
    /// The workflow's name
    pub workflow: String,
    /// An object keyed by parameter name: JSON, @FILE or - for standard input
    #[arg(default_value = "{}")]
    pub input: String,
    /// The run's id, which makes the command safe to repeat [default: a new UUID]
    #[arg(long)]
    pub id: Option<String>,
    /// Its queue
    #[arg(short, long, default_value = "default", value_name = "NAME")]
    pub queue: String,
    /// The key that per-key limits count it under, such as a tenant
    #[arg(long, value_name = "KEY")]
    pub limit_key: Option<String>,
    /// A tag by which the run can be found. Give it again for another
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = tags::parse)]
    pub tag: Vec<(String, String)>,
    /// From -128 to 127. The highest is taken first
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    pub priority: i8,
    /// Wait this long before it begins
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub delay: Option<Duration>,
    /// Cancel it if it has not finished this long after it was due
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub deadline: Option<Duration>,
    #[command(flatten)]
    pub author: Author,
}

#[derive(Args)]
pub struct Serve {
    /// Where to listen. Any interface but loopback needs a token
    #[arg(long, default_value = "127.0.0.1:7807", value_name = "ADDRESS:PORT")]
    pub listen: SocketAddr,
    /// Let it change runs, queues and schedules
    #[arg(long)]
    pub allow_actions: bool,
    /// A password that browsers must give, with any user name. It has at least 16 characters
    #[arg(long, env = "DURABLE_DASHBOARD_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// A name by which it may be reached, beside localhost and IP addresses
    #[arg(long, value_name = "NAME")]
    pub allow_host: Vec<String>,
}
