//! The command's arguments. clap prints their doc comments as the help.

use std::net::SocketAddr;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};

use super::input;
use crate::Status;
use crate::admin::{Cursor, Filter, Operator, Timestamp};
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
    Supply(WithValue),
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
    /// Ask a run to stop, and to compensate
    Cancel(OnRuns),
    /// Stop a run outright, with no compensation
    Terminate(OnRuns),
    /// Delete a run and its data, terminating it if need be
    Delete(OnRuns),
}

#[derive(Args)]
#[command(next_help_heading = "Filter")]
pub struct FilterArgs {
    /// Only runs with one of these statuses
    #[arg(short, long, value_delimiter = ',', value_parser = statuses())]
    status: Vec<Status>,
    /// Only runs of this workflow
    #[arg(short, long, value_name = "NAME")]
    workflow: Option<String>,
    /// Only runs in this queue
    #[arg(short, long, value_name = "NAME")]
    queue: Option<String>,
    /// Only runs with this tag. Give it again to require another too
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = tags::parse)]
    tag: Vec<(String, String)>,
    /// Only runs whose id begins with this, in the order of their ids
    #[arg(short, long, value_name = "TEXT")]
    prefix: Option<String>,
    /// Only runs created since then: 2h (ago), 2030-01-31 (UTC) or 2030-01-31T09:00+01:00
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    since: Option<Timestamp>,
    /// Only runs created before then
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    before: Option<Timestamp>,
}

fn statuses() -> impl TypedValueParser<Value = Status> {
    static KNOWN: [Status; 7] = Status::KNOWN;
    PossibleValuesParser::new(KNOWN.iter().map(Status::as_str)).map(|status| Status::parse(&status))
}

impl FilterArgs {
    pub fn build(&self) -> Filter {
        let [since, before] = [self.since, self.before].map(|time| time.map(|time| time.as_microsecond().max(0)));
        let (workflow, queue, id_prefix) = (self.workflow.clone(), self.queue.clone(), self.prefix.clone());
        Filter { statuses: self.status.clone(), workflow, queue, id_prefix, tags: self.tag.clone(), since, before }
    }

    /// Returns the filter, or `None` if no filter option was given.
    pub fn given(&self) -> Option<Filter> {
        Some(self.build()).filter(|filter| *filter != Filter::new())
    }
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
    /// Why, to be recorded on the run
    #[arg(short, long, value_name = "TEXT")]
    reason: Option<String>,
    /// Who, to be recorded on the run [default: user@host]
    #[arg(long, env = "DURABLE_OPERATOR", value_name = "NAME")]
    by: Option<String>,
}

impl Author {
    pub fn operator(&self) -> Operator {
        let reason = self.reason.clone().filter(|reason| !reason.is_empty());
        Operator { name: self.by.clone().unwrap_or_else(local_user), reason }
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

#[derive(Subcommand)]
pub enum QueueAction {
    /// Stop all workers from taking its runs
    Pause { name: String },
    /// End a pause
    Unpause { name: String },
}

#[derive(Subcommand)]
pub enum ScheduleAction {
    /// Stop its ticks
    Pause { name: String },
    /// Go on with the next tick from now
    Unpause { name: String },
    /// Start an extra run now
    Trigger { name: String },
    /// Start a run for each past tick that has none
    Backfill {
        name: String,
        /// The first time to cover
        #[arg(long, value_name = "TIME", value_parser = input::time)]
        since: Timestamp,
        /// The first time not to cover [default: now]
        #[arg(long, value_name = "TIME", value_parser = input::time)]
        before: Option<Timestamp>,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
    /// Delete it. Its runs go on
    Delete {
        name: String,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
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
