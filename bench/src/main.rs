//! The benchmarks behind `docs/performance.md`.

#[path = "../../tests/support/citus.rs"]
mod citus;
mod cluster;
mod compare;
mod engines;
mod growth;
mod latency;
mod load;
mod machine;
mod proxy;
mod report;
mod stage;

use clap::{Parser, Subcommand};

/// Runs on a Postgres of its own, or on the one that DATABASE_URL names. If that is Citus, the schema is distributed.
#[derive(Parser)]
#[command(args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(flatten)]
    compare: compare::Options,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// How durable's costs grow with size, time and distance
    Growth {
        /// By default, all
        cases: Vec<growth::Case>,
    },
    /// `direct` and `queued` on the Citus cluster that DATABASE_URL names, beside one Postgres, with each server's CPU
    Cluster(cluster::Options),
    /// Serves a database until its input closes
    #[command(hide = true)]
    Worker { url: String },
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { compare, command } = Arguments::parse();
    match command {
        None => compare::run(compare).await,
        Some(Command::Growth { cases }) => growth::run(cases).await,
        Some(Command::Cluster(options)) => cluster::run(options).await,
        Some(Command::Worker { url }) => growth::serve(&url).await,
    }
}

/// The variants that were asked for, or else all.
fn or_all<T: clap::ValueEnum>(chosen: Vec<T>) -> Vec<T> {
    if chosen.is_empty() { T::value_variants().to_vec() } else { chosen }
}

/// A variant as the command line spells it.
fn name(variant: &impl clap::ValueEnum) -> String {
    variant.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
