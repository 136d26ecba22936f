//! The options that choose runs.

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::Status;
use crate::admin::{Filter, Timestamp};
use crate::cli::input;
use crate::model::tags;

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
    /// Only runs that finished or stalled since then, the latest first
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    stopped_since: Option<Timestamp>,
    /// Only runs that finished or stalled before then, the latest first
    #[arg(long, value_name = "TIME", value_parser = input::time)]
    stopped_before: Option<Timestamp>,
    /// Only runs with this problem, as `problems` lists them
    #[arg(long, value_name = "KEY")]
    problem: Option<String>,
    /// Only runs that have been paused one by one
    #[arg(long)]
    paused: bool,
}

fn statuses() -> impl TypedValueParser<Value = Status> {
    static KNOWN: [Status; 7] = Status::KNOWN;
    PossibleValuesParser::new(KNOWN.iter().map(Status::as_str)).map(|status| Status::parse(&status))
}

impl FilterArgs {
    pub fn build(&self) -> Filter {
        let times = [self.since, self.before, self.stopped_since, self.stopped_before];
        let [since, before, stopped_since, stopped_before] =
            times.map(|time| time.map(|time| time.as_microsecond().max(0)));
        let has_stopped = stopped_since.or(stopped_before).is_some() || self.problem.is_some();
        Filter {
            statuses: self.status.clone(),
            workflow: self.workflow.clone(),
            queue: self.queue.clone(),
            id_prefix: self.prefix.clone(),
            tags: self.tag.clone(),
            since,
            before,
            is_paused: self.paused,
            stopped: has_stopped.then_some((stopped_since, stopped_before)),
            problem: self.problem.clone(),
        }
    }

    /// Returns the filter, or `None` if no filter option was given.
    pub fn given(&self) -> Option<Filter> {
        Some(self.build()).filter(|filter| *filter != Filter::new())
    }
}
