//! `direct` and `queued` on a Citus cluster, beside one Postgres, with the CPU that each server spends.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use sqlx::{Connection, PgConnection};

use crate::compare::{direct, queued};
use crate::engines::{Contender, Durable};
use crate::load::{Done, Until, median};
use crate::stage::Stage;
use crate::{citus, machine};

/// Each connection plans the statements for every shard that it meets, so this is longer than elsewhere.
const WARM_UP: Duration = Duration::from_secs(2);

struct Measured {
    per_second: f64,
    /// The microseconds of CPU for a workflow: of this process, the coordinator, and then each node.
    cpu: Vec<f64>,
}

#[derive(Args)]
pub struct Options {
    /// Each figure is the median of this many
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// How long each measurement lasts
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: u64,
    /// Keeps the engines from connecting to the nodes
    #[arg(long)]
    through_coordinator: bool,
}

pub async fn run(options: Options) -> Result<()> {
    ensure!(citus::is_citus().await, "DATABASE_URL must name the coordinator of a Citus cluster on this machine");
    let first = Stage::new().await?;
    let servers = servers(&first).await?;
    let shards = first.number("cardinality(durable.all_shards())").await?;
    println!("{} nodes and {shards} shards on {}\n", servers.len() - 1, machine::describe()?);
    println!(
        "| | Workflows/s | Of one Postgres | CPU for a workflow, µs: engine | all servers | coordinator | each node |"
    );
    println!("|---|--:|--:|--:|--:|--:|---|");
    for (workload, is_queued) in [("direct", false), ("queued", true)] {
        let (mut alone, mut spread) = (Vec::new(), Vec::new());
        for _ in 0..options.rounds {
            // A database without the extension, on the coordinator's server.
            alone.push(measure(Stage::undistributed().await?, is_queued, &options, &servers).await?);
            spread.push(measure(Stage::new().await?, is_queued, &options, &servers).await?);
        }
        for (place, all) in [("one Postgres", &alone), ("Citus", &spread)] {
            let of = |figure: &dyn Fn(&Measured) -> f64| median(all.iter().map(figure).collect());
            let ratio = median(all.iter().zip(&alone).map(|(it, alone)| it.per_second / alone.per_second).collect());
            let nodes: Vec<String> = (2..=servers.len()).map(|at| format!("{:.0}", of(&|it| it.cpu[at]))).collect();
            println!(
                "| `{workload}`, {place} | {:.0} | {ratio:.2} | {:.0} | {:.0} | {:.0} | {} |",
                of(&|it| it.per_second),
                of(&|it| it.cpu[0]),
                of(&|it| it.cpu[1..].iter().sum()),
                of(&|it| it.cpu[1]),
                nodes.join(", ")
            );
        }
    }
    Ok(())
}

/// The postmaster of the coordinator, and then of each node.
async fn servers(stage: &Stage) -> Result<Vec<i32>> {
    let addresses = sqlx::query_as::<_, (String, i32)>("SELECT nodename, nodeport FROM pg_dist_node ORDER BY groupid");
    let mut postmasters = Vec::new();
    for (host, port) in addresses.fetch_all(&stage.pool).await? {
        let options = (*stage.pool.connect_options()).clone().host(&host).port(port.try_into()?);
        let mut connection = PgConnection::connect_with(&options).await?;
        postmasters
            .push(machine::parent_of(sqlx::query_scalar("SELECT pg_backend_pid()").fetch_one(&mut connection).await?)?);
    }
    Ok(postmasters)
}

async fn measure(stage: Stage, is_queued: bool, options: &Options, servers: &[i32]) -> Result<Measured> {
    let engine = Arc::new(Durable::connecting_to_nodes(stage.url(), !options.through_coordinator).await?);
    let load = async |time: Duration| {
        if !is_queued {
            return direct(&engine, Until::Elapsed(time)).await;
        }
        let (mut all, began) = (Done { calls: 0, took: Duration::ZERO }, Instant::now());
        while began.elapsed() < time {
            let Done { calls, took } = queued(&engine, &stage, Durable::BACKLOG).await?;
            all = Done { calls: all.calls + calls, took: all.took + took };
        }
        Ok(all)
    };
    let own = std::process::id().cast_signed();
    let spent = || [own].iter().chain(servers).map(|it| machine::cpu_time_with_children(*it)).collect::<Vec<_>>();
    let (warm, before) = (load(WARM_UP).await?, spent());
    let (done, after) = (load(Duration::from_secs(options.seconds)).await?, spent());
    engine.stop().await?;
    stage.expect(Durable::COMPLETED, warm.calls + done.calls).await?;
    stage.expect(Durable::STEPS, 3 * (warm.calls + done.calls)).await?;
    let each =
        |(after, before): (&Duration, Duration)| after.saturating_sub(before).as_secs_f64() * 1e6 / done.calls as f64;
    Ok(Measured { per_second: done.per_second(), cpu: after.iter().zip(before).map(each).collect() })
}
