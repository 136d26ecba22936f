//! A payment gateway in memory, and a worker that uses it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

use billing_worker::gateway::{Gateway, GatewayError};
use billing_worker::mail::Mailer;
use billing_worker::statement::Archive;
use billing_worker::{Config, books};
use durable::{Builder, Engine};
use sqlx::{Executor, PgPool};

/// A real service reads its key from a secret store.
pub const KEY: [u8; 32] = *b"an example key, known to anyone.";
pub const GOOD_CARD: &str = "4242 4242 4242 4242";
pub const DECLINED_CARD: &str = "4000 0000 0000 0002";

#[derive(Default)]
pub struct Sandbox {
    /// The merchant and the cents of each charge, by its key.
    pub charges: Mutex<BTreeMap<String, (String, i64)>>,
    /// What the next calls fail with.
    pub faults: Mutex<VecDeque<GatewayError>>,
}

#[async_trait::async_trait]
impl Gateway for Sandbox {
    async fn charge(&self, merchant: &str, card: &str, cents: i64, key: &str) -> Result<String, GatewayError> {
        if let Some(fault) = self.faults.lock().unwrap_or_else(PoisonError::into_inner).pop_front() {
            return Err(fault);
        } else if card == DECLINED_CARD {
            return Err(GatewayError::Declined { code: 51 });
        }
        self.charges
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(key.to_owned(), (merchant.to_owned(), cents));
        Ok(format!("receipt {key}"))
    }
}

/// What a worker's steps act on.
pub struct Services {
    pub gateway: Arc<Sandbox>,
    pub archive: Arc<Archive>,
    pub mails: mpsc::Receiver<String>,
}

/// Creates the tables, and configures a worker.
pub async fn worker(pool: PgPool) -> sqlx::Result<(Builder, Services)> {
    pool.execute(books::TABLES).await?;
    let (outbox, mails) = mpsc::channel();
    let services = Services { gateway: Arc::default(), archive: Arc::default(), mails };
    let config = Config { charge_retries: 8, charge_timeout: Duration::from_secs(20) };
    let builder = Engine::builder(pool).secret_key("2026", KEY).state(Mailer(outbox)).state(services.archive.clone());
    Ok((billing_worker::register(builder, config, services.gateway.clone()), services))
}
