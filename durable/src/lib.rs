//! Durable workflows for async Rust, checkpointed in your application's own Postgres.
//!
//! Annotate ordinary async functions, call the generated `start`, and the work survives crashes and deploys.
//! Each step's result is recorded as it finishes. After a crash, any worker runs the workflow again from the
//! top, and steps that have a checkpoint return it without running.
//!
//! ```no_run
//! use durable::{Attempt, Ctx, Engine, Failure, step, tx_step, workflow};
//!
//! #[step(retries = 5, timeout = "20s")]
//! async fn charge(#[attempt] attempt: &Attempt, cents: i64) -> Result<String, Failure> {
//!     // Call the payment service here, with `attempt.idempotency_key()`.
//!     Ok(format!("receipt for {cents}"))
//! }
//!
//! #[tx_step]
//! async fn book(tx: &mut sqlx::PgTransaction<'_>, receipt: &str) -> sqlx::Result<()> {
//!     sqlx::query("INSERT INTO ledger VALUES ($1)").bind(receipt).execute(&mut **tx).await?;
//!     Ok(())
//! }
//!
//! #[workflow]
//! async fn pay(cx: &mut Ctx<'_>, cents: i64) -> Result<String, Failure> {
//!     let receipt = charge(cx, cents).await?;
//!     book(cx, &receipt).await?;
//!     Ok(receipt)
//! }
//!
//! # async fn main_(pool: sqlx::PgPool) -> Result<(), durable::Error> {
//! let engine = Engine::builder(pool).register::<pay>().launch().await?;
//! let receipt = pay::start(&engine, "invoice-17", 4_200).await?.result().await?;
//! engine.shutdown().await;
//! # Ok(()) }
//! ```
//!
//! # The one rule
//!
//! A workflow's body is run many times, so it must decide only from its input and its steps' results, and
//! await only steps and what its context offers. Clocks, random numbers, queries and network calls belong inside steps.
//!
//! # Where to look
//!
//! | To | See |
//! |---|---|
//! | write a workflow | [`#[workflow]`](macro@workflow), [`Ctx`] |
//! | call another service, at least once | [`#[step]`](macro@step), [`Attempt`] |
//! | write to the database, exactly once | [`#[tx_step]`](macro@tx_step) |
//! | wait | [`Ctx::sleep`], [`Ctx::receive`], [`Signal`] |
//! | answer a caller, or wait for a link or a webhook | [`Request`], [`Ctx::accept`], [`Ctx::callback`] |
//! | do many things at once | [`Ctx::branch`], [`Ctx::fan_out`], [`StartChild`] |
//! | undo | [`Ctx::compensate`], [`Handle::cancel`] |
//! | report progress | [`Topic`], [`Handle::follow`] |
//! | fail, and match on your own errors | [`Failure`], [`TypedFailure`](trait@TypedFailure) |
//! | pass and return your own types | [`RoundTrip`](trait@RoundTrip) |
//! | keep a value secret, or store bytes | `Secret`, behind the feature `secret`, and [`Blob`] |
//! | carry a tenant to every step, or run code around each | [`Start::context`], [`Hooks`] |
//! | run a worker | [`Engine`], [`Builder`] |
//! | start a run and wait for it | [`Start`], [`Handle`], [`Engine::start_all`] |
//! | limit how much runs at once, or how often | [`Queue`], [`RateLimit`] |
//! | run on a timetable | [`Schedule`] |
//! | delete old runs | [`Retention`], [`Handle::delete`] |
//! | find a run, see why it is not running, and mend it | `durable::admin` and `durable::dashboard`, behind features of those names |
//! | test a workflow, or check a deploy | `durable::testing`, behind the feature `testing` |
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Gives |
//! |---|---|
//! | `admin`, `dashboard`, `dev`, `testing` | the modules of those names |
//! | `cli` | the `durable` command |
//! | `metrics` | counters and histograms, through `metrics` 0.25 |
//! | `opentelemetry` | the starter's trace context on the workers, with `opentelemetry` 0.33 |
//! | `secret` | `Secret`, a value that is encrypted wherever it is stored |
//! | `anyhow` | a conversion from [`Failure`] to `anyhow::Error` |
//! | `bytes`, `chrono`, `indexmap`, `jiff`, `rust_decimal`, `sqlx-json`, `time`, `url` | [`RoundTrip`](trait@RoundTrip) for their types |

#[cfg(feature = "admin")]
pub mod admin;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "dashboard")]
pub mod dashboard;
#[cfg(feature = "dev")]
pub mod dev;
mod engine;
mod macros;
mod model;
mod replay;
mod round_trip;
mod store;
mod telemetry;
#[cfg(feature = "testing")]
pub mod testing;
mod worker;
mod workflow;

pub use durable_postgres_macros::{RoundTrip, TypedFailure};
pub use engine::{
    Builder, Complete, Engine, Handle, History, QueueHandle, ScheduleHandle, SendRequest, SendSignal, Start, StartAll,
    Stop, Update,
};
#[doc(hidden)]
pub use macros::private as __private;
pub use macros::{step, tx_step, workflow};
pub use model::declare::{Declaration, Missed, Overlap, Queue, Rate, RateLimit, Schedule};
pub use model::id::WorkflowId;
pub use model::{
    Error, Failure, FailureContext, FailureError, FailureKind, Health, Request, Retention, Signal, Status, StepOptions,
    Topic, TypedFailure,
};
#[cfg(feature = "secret")]
pub use round_trip::Secret;
pub use round_trip::{Blob, Refusal, RoundTrip, Unchecked, Verbatim, check_round_trip};
pub use store::migration_sql;
pub use workflow::{
    Accept, Attempt, Callback, CallbackResult, Child, Ctx, Hooks, Incident, IncidentCause, Receive, Reply, StartChild,
    StepBody, Workflow,
};
