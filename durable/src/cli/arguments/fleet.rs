//! The arguments of the actions on queues, schedules and workflows.

use clap::{Args, Subcommand};

use super::Author;
use crate::admin::Timestamp;
use crate::cli::input;

#[derive(Args)]
pub struct Named {
    pub name: String,
    #[command(flatten)]
    pub author: Author,
}

#[derive(Subcommand)]
pub enum QueueAction {
    /// Stop all workers from taking its runs
    Pause(Named),
    /// End a pause
    Unpause(Named),
}

#[derive(Subcommand)]
pub enum WorkflowAction {
    /// Stop all its runs before their next step
    Pause(Named),
    /// End a pause
    Unpause(Named),
}

#[derive(Subcommand)]
pub enum ScheduleAction {
    /// Stop its ticks
    Pause(Named),
    /// Go on with the next tick from now
    Unpause(Named),
    /// Start an extra run now
    Trigger(Named),
    /// Start a run for each past tick that has none
    Backfill {
        #[command(flatten)]
        named: Named,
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
        #[command(flatten)]
        named: Named,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(Subcommand)]
pub enum BulkAction {
    /// Stop a bulk action, in whatever process it runs
    Stop {
        id: uuid::Uuid,
        #[command(flatten)]
        author: Author,
    },
}
