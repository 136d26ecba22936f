//! The billing worker. `subscription.rs` has the workflow.

pub mod books;
pub mod gateway;
pub mod mail;
pub mod statement;
mod subscription;

use std::sync::Arc;
use std::time::Duration;

use billing_api::Caller;
use durable::{Attempt, Builder, Failure, Hooks, Incident, StepBody};
use sqlx::PgConnection;
use tracing::Instrument;

pub use subscription::MONTH;

/// What an operator can tune without a change of code.
pub struct Config {
    pub charge_retries: u32,
    pub charge_timeout: Duration,
}

/// Makes the engine a billing worker. It also needs a [`Mailer`](mail::Mailer) and an [`Archive`](statement::Archive) as states.
pub fn register(builder: Builder, config: Config, gateway: Arc<dyn gateway::Gateway>) -> Builder {
    let builder = builder.register::<subscription::subscription>().register::<statement::statement>();
    builder.state(config).state(gateway).require_states().hooks(Tenancy)
}

/// Keeps every step inside the tenant that its run was started for.
struct Tenancy;

fn caller(attempt: &Attempt) -> Result<Caller, Failure> {
    attempt.context()?.ok_or_else(|| Failure::permanent("the run was started without a caller"))
}

impl Hooks for Tenancy {
    async fn around_step(&self, attempt: &Attempt, body: StepBody<'_>) -> Result<(), Failure> {
        let Caller { tenant, user } = caller(attempt)?;
        body.instrument(tracing::info_span!("caller", ?tenant, ?user)).await
    }

    async fn begin_tx(&self, attempt: &Attempt, tx: &mut PgConnection) -> Result<(), Failure> {
        Ok(books::enter_tenant(tx, &caller(attempt)?.tenant).await?)
    }

    async fn on_incident(&self, incident: &Incident) {
        // A real service would page someone here.
        eprintln!("ALERT: {}", incident.to_string().escape_debug());
    }
}
