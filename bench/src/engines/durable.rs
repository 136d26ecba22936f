//! This library, with its defaults.

use anyhow::Result;
use durable::{Ctx, Engine, Failure, step, tx_step, workflow};

use super::{BATCH_OF_DEPOSITS, Contender, DEPOSIT, Deposits, any_account, last_body, step_body};
use crate::stage::pool;

#[step]
pub async fn nothing() -> Result<(), Failure> {
    step_body();
    Ok(())
}

#[workflow]
pub async fn plain(cx: &mut Ctx<'_>, steps: u32) -> Result<(), Failure> {
    for _ in 0..steps {
        nothing(cx).await?;
    }
    Ok(())
}

#[step]
async fn last(ticket: u32) -> Result<(), Failure> {
    last_body(ticket);
    Ok(())
}

#[workflow]
async fn watched(cx: &mut Ctx<'_>, ticket: u32) -> Result<(), Failure> {
    for _ in 0..2 {
        nothing(cx).await?;
    }
    last(cx, ticket).await
}

#[tx_step]
async fn deposit(tx: &mut sqlx::PgConnection, accounts: i32) -> sqlx::Result<()> {
    sqlx::query(DEPOSIT).bind(any_account(accounts)).execute(tx).await.map(drop)
}

/// Each call says among how many accounts to pick its own.
#[tx_step(batch = 256)]
async fn deposit_batched(tx: &mut sqlx::PgConnection, calls: &[i32]) -> sqlx::Result<Vec<()>> {
    let accounts: Vec<i32> = calls.iter().copied().map(any_account).collect();
    sqlx::query(BATCH_OF_DEPOSITS).bind(accounts).execute(tx).await.map(|_| vec![(); calls.len()])
}

#[workflow]
async fn deposits(cx: &mut Ctx<'_>, is_batched: bool, accounts: i32) -> Result<(), Failure> {
    for _ in 0..3 {
        if is_batched { deposit_batched(cx, accounts).await? } else { deposit(cx, accounts).await? }
    }
    Ok(())
}

pub struct Durable {
    pub worker: Engine,
    pub client: Engine,
}

impl Durable {
    pub async fn connecting_to_nodes(url: &str, connects: bool) -> Result<Self> {
        let builder = async || anyhow::Ok(Engine::builder(pool(url).await?).connect_to_nodes(connects));
        let worker = builder().await?.register::<plain>().register::<watched>().register::<deposits>().launch().await?;
        Ok(Self { worker, client: builder().await?.launch().await? })
    }
}

impl Contender for Durable {
    const COMPLETED: &str = "SELECT count(*) FROM durable.workflows WHERE status = 'completed'";
    const STEPS: &str = "SELECT count(*) FROM durable.steps";

    async fn launch(url: &str, _: bool) -> Result<Self> {
        Self::connecting_to_nodes(url, true).await
    }

    async fn run(&self, id: String, steps: u32) -> Result<()> {
        Ok(plain::start(&self.worker, id, steps).await?.result().await?)
    }

    async fn deposit(&self, id: String, how: Deposits) -> Result<()> {
        Ok(deposits::start(&self.worker, id, how.is_batched, how.accounts).await?.result().await?)
    }

    async fn enqueue(&self, id: String) -> Result<()> {
        Ok(plain::start(&self.client, id, 3).await.map(drop)?)
    }

    async fn enqueue_watched(&self, id: String, ticket: u32) -> Result<()> {
        Ok(watched::start(&self.client, id, ticket).await.map(drop)?)
    }

    async fn stop(&self) -> Result<()> {
        tokio::join!(self.worker.shutdown(), self.client.shutdown());
        Ok(())
    }
}
