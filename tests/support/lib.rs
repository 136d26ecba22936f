//! What the integration tests and their worker processes share.

// The tests need Unix. Cargo also builds this crate for the examples, which do not.
#![cfg(unix)]

pub mod bank;
pub mod citus;
pub mod desk;
pub mod dividends;
pub mod hostile;
pub mod job;
pub mod payroll;
pub mod process;
pub mod proxy;
pub mod script;
mod seed;
pub mod shards;
pub mod shop;
mod states;
pub mod worker;
mod world;

pub use seed::seed;
pub use states::illegal_runs;
pub use world::{Outside, World, cancellation, eventually, failure, soon, stall, until_status};

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
