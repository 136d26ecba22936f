//! The payment gateway, behind a trait and with errors of its own.

use std::ops::Range;
use std::time::Duration;

use billing_api::Caller;
use durable::{Attempt, RoundTrip, Secret, TypedFailure, step};
use serde::{Deserialize, Serialize};

use crate::Config;

const BACKOFF: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(3_600);

#[async_trait::async_trait]
pub trait Gateway: Send + Sync {
    /// Pays into the merchant's account, once for each key, and returns a receipt.
    async fn charge(&self, merchant: &str, card: &str, cents: i64, key: &str) -> Result<String, GatewayError>;
}

#[derive(Clone, Debug, PartialEq, thiserror::Error, Serialize, Deserialize, RoundTrip, TypedFailure)]
pub enum GatewayError {
    #[error("the card was declined with code {code}")]
    Declined { code: u16 },
    #[error("the gateway is unavailable")]
    Unavailable,
}

#[step(
    retries = config.charge_retries,
    timeout = config.charge_timeout,
    backoff = BACKOFF,
    retry_if = |error| *error == GatewayError::Unavailable,
)]
pub(crate) async fn charge(
    #[state] gateway: &dyn Gateway,
    #[state] config: &Config,
    #[context] caller: &Caller,
    #[attempt] attempt: &Attempt,
    card: &Secret<String>,
    cents: i64,
) -> Result<String, GatewayError> {
    tracing::debug!(attempt = attempt.number(), retries = config.charge_retries, "charging");
    gateway.charge(&caller.tenant, card.expose(), cents, attempt.idempotency_key()).await
}
