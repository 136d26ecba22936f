//! The crate `durare`.

use std::sync::Arc;
use std::time::Duration;

use durare::{
    Client, DurableContext, DurableEngine, PostgresProvider, Result, Tx, WorkflowOptions, WorkflowQueue, params,
};

use super::{Contender, DEPOSIT, SLOTS, any_account, last_body, step_body};
use crate::stage::POOL;

#[durare::step]
async fn nothing(ctx: &DurableContext) -> Result<()> {
    step_body();
    Ok(())
}

#[durare::workflow]
async fn plain(ctx: DurableContext, steps: u32) -> Result<()> {
    for _ in 0..steps {
        nothing(&ctx).await?;
    }
    Ok(())
}

#[durare::step]
async fn last(ctx: &DurableContext, ticket: u32) -> Result<()> {
    last_body(ticket);
    Ok(())
}

#[durare::workflow]
async fn watched(ctx: DurableContext, ticket: u32) -> Result<()> {
    for _ in 0..2 {
        nothing(&ctx).await?;
    }
    last(&ctx, ticket).await
}

#[durare::transaction]
async fn deposit(ctx: &DurableContext, tx: &mut Tx<'_>, accounts: i32) -> Result<()> {
    tx.execute(DEPOSIT, &params![i64::from(any_account(accounts))]).await.map(drop)
}

#[durare::workflow]
async fn deposits(ctx: DurableContext, accounts: i32) -> Result<()> {
    for _ in 0..3 {
        deposit(&ctx, accounts).await?;
    }
    Ok(())
}

pub struct Durare {
    worker: DurableEngine,
    client: Client,
}

/// With no ping on acquire, which is the faster.
async fn provider(url: &str) -> anyhow::Result<Arc<PostgresProvider>> {
    let options = durare_sqlx::postgres::PgPoolOptions::new().max_connections(POOL).test_before_acquire(false);
    Ok(Arc::new(PostgresProvider::from_pool(options.connect(url).await?)))
}

impl Contender for Durare {
    const COMPLETED: &str = "SELECT count(*) FROM workflow_status WHERE status = 'SUCCESS'";
    const STEPS: &str = "SELECT count(*) FROM operation_outputs";

    async fn launch(url: &str, is_queueing: bool) -> anyhow::Result<Self> {
        let mut worker = DurableEngine::new(provider(url).await?).await?;
        if is_queueing {
            let poll = Duration::from_millis(1);
            let queue = WorkflowQueue::new("work").worker_concurrency(SLOTS);
            worker.register_queue(queue.base_polling_interval(poll).max_polling_interval(poll));
        }
        worker.launch().await?;
        Ok(Self { worker, client: Client::new(provider(url).await?) })
    }

    async fn run(&self, id: String, steps: u32) -> anyhow::Result<()> {
        Ok(self.worker.start_with(Plain, steps, WorkflowOptions::with_id(id)).await?.await?)
    }

    async fn deposit(&self, id: String, how: super::Deposits) -> anyhow::Result<()> {
        Ok(self.worker.start_with(Deposits, how.accounts, WorkflowOptions::with_id(id)).await?.await?)
    }

    async fn enqueue(&self, id: String) -> anyhow::Result<()> {
        Ok(self.client.enqueue::<u32, ()>("work", "plain", 3, WorkflowOptions::with_id(id)).await.map(drop)?)
    }

    async fn enqueue_watched(&self, id: String, ticket: u32) -> anyhow::Result<()> {
        Ok(self.client.enqueue::<u32, ()>("work", "watched", ticket, WorkflowOptions::with_id(id)).await.map(drop)?)
    }

    async fn stop(&self) -> anyhow::Result<()> {
        Ok(self.worker.shutdown(Duration::from_secs(5)).await?)
    }
}
