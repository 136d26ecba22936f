//! How durable's costs grow with size, time and distance.

mod accumulation;
mod application;
mod batch_parts;
mod chain_parts;
mod compile;
mod fleet;
mod history;
mod pages;
mod requests;
mod shapes;
mod tables;
mod tx_parts;
mod wake_parts;

use anyhow::Result;
use clap::ValueEnum;

pub use fleet::serve;

use crate::stage::Stage;
use crate::{machine, name, or_all};

#[derive(Clone, Copy, ValueEnum)]
pub enum Case {
    /// `direct` beside a million sleeping and a million finished runs
    FullTables,
    /// The dashboard's requests beside a million runs
    Pages,
    /// A worker's memory as sleepers pile up
    Sleepers,
    /// `direct` for ten minutes
    Soak,
    /// `queued` while an old snapshot is held open
    OldSnapshot,
    /// Resuming long histories
    Replay,
    /// Results of 1 KB to 10 MB
    Sizes,
    /// Long runs of sleeps and signals, wide fan-outs, bulk starts and limits
    Shapes,
    /// What runs, queues and schedules accumulate, at the usual size and at ten times that
    Accumulation,
    /// 1, 2 and 4 worker processes
    Processes,
    /// What `in_tx` costs the application, and how soon the run begins
    InTx,
    /// A tx step's statements with no engine, added one at a time
    TxParts,
    /// The same for a wake
    WakeParts,
    /// The same for a step of a chain, and a lone call of a batched step
    ChainParts,
    /// The statements of `direct`, `queued` and `tx-batch` with no engine
    BatchParts,
    /// A request's round trip, and requests a second
    Requests,
    /// `cargo check` on 200 steps
    Compile,
}

pub async fn run(cases: Vec<Case>) -> Result<()> {
    // It keeps the server up between measurements.
    let first = Stage::new().await?;
    println!("Postgres {} on {}", first.text("SHOW server_version").await?, machine::describe()?);
    for case in or_all(cases) {
        println!("\n{}", name(&case));
        match case {
            Case::FullTables => tables::full().await,
            Case::Pages => pages::all().await,
            Case::Sleepers => history::sleepers().await,
            Case::Soak => tables::soak().await,
            Case::OldSnapshot => tables::old_snapshot().await,
            Case::Replay => history::replay().await,
            Case::Sizes => shapes::sizes().await,
            Case::Shapes => shapes::all().await,
            Case::Accumulation => accumulation::all().await,
            Case::Processes => fleet::processes().await,
            Case::InTx => application::in_tx().await,
            Case::TxParts => tx_parts::all().await,
            Case::WakeParts => wake_parts::all().await,
            Case::ChainParts => chain_parts::all().await,
            Case::BatchParts => batch_parts::all().await,
            Case::Requests => requests::all().await,
            Case::Compile => compile::check_time(),
        }?;
    }
    Ok(())
}
