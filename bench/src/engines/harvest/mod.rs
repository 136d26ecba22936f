//! The crate `autumn-harvest`.

mod completions;
mod workflows;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use autumn_harvest::execution::StartWorkflowParams;
use autumn_harvest::pool::{DbRole, EngineDbTimeouts, engine_pool};
use autumn_harvest::serde_json::Value;
use autumn_harvest::types::ShardId;
use autumn_harvest::worker::{DbPool, HandlerRegistry, Worker, WorkerRuntimeConfig};
use autumn_harvest::{ExecutionId, WorkerConfig, WorkflowHandle, WorkflowHandleClient, migrate};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;

use self::completions::Completions;
use super::{Contender, Deposits, SLOTS};
use crate::stage::POOL;

/// What starts runs.
struct Starter {
    pool: DbPool,
    handles: WorkflowHandleClient,
}

impl Starter {
    fn new(url: &str) -> Result<Self> {
        let pool = engine_pool(url, POOL as usize, DbRole::Hot, &EngineDbTimeouts::default())?;
        Ok(Self { handles: WorkflowHandleClient::single(pool.clone(), url), pool })
    }

    async fn start(&self, workflow: &str, id: &str, run: ExecutionId, input: i64) -> Result<WorkflowHandle> {
        let params = StartWorkflowParams::new(workflow, id, run, Value::from(input), "default");
        let mut connection = self.pool.get().await?;
        Ok(self.handles.start_or_load(&mut connection, params).await?.handle)
    }
}

pub struct Harvest {
    worker: Arc<Worker>,
    working: Mutex<JoinSet<()>>,
    /// With the worker's pool.
    local: Starter,
    client: Starter,
    completions: Completions,
}

impl Harvest {
    async fn finish(&self, workflow: &str, id: &str, input: i64) -> Result<()> {
        let run = new_run();
        let completed = self.completions.watch(run.as_uuid());
        let handle = self.local.start(workflow, id, run, input).await?;
        // If the run fails or the notification is lost, harvest's own wait takes over.
        let _ = timeout(Duration::from_secs(10), completed).await;
        Ok(handle.result_raw().await.map(drop)?)
    }
}

fn new_run() -> ExecutionId {
    ExecutionId::new_for_shard(ShardId::new(0))
}

fn config(url: &str) -> WorkerRuntimeConfig {
    let config = WorkerConfig {
        notification_database_url: Some(url.to_owned()),
        max_concurrent_workflows: SLOTS,
        max_concurrent_activities: SLOTS,
        max_concurrent_claims: 8,
        // No limit, since all the local activities of `chain` are one task.
        workflow_task_timeout: Duration::ZERO,
        ..WorkerConfig::default()
    };
    let mut config = WorkerRuntimeConfig { poll_interval: Duration::from_millis(5), ..config.into() };
    // By default it would scan for timeouts as often as it polls.
    config.scanner.timeout_interval = Some(Duration::from_secs(1));
    config
}

impl Contender for Harvest {
    const COMPLETED: &str = "SELECT count(*) FROM harvest_workflow_executions WHERE state = 'COMPLETED'";
    const STEPS: &str =
        "SELECT count(*) FROM harvest_events WHERE event_type IN ('LocalActivityCompleted', 'ActivityCompleted')";
    const BACKLOG: u64 = 600;

    async fn launch(url: &str, _: bool) -> Result<Self> {
        migrate::apply(url, &migrate::embedded()).await?;
        let registry = HandlerRegistry::new(workflows::workflows(), workflows::activities());
        let (worker, local) = (Arc::new(Worker::new(config(url), Arc::new(registry))?), Starter::new(url)?);
        let (mut working, running, pool) = (JoinSet::new(), worker.clone(), local.pool.clone());
        working.spawn(async move { running.run(&pool).await });
        let (client, completions) = (Starter::new(url)?, Completions::listen(url).await?);
        Ok(Self { worker, working: Mutex::new(working), local, client, completions })
    }

    async fn run(&self, id: String, steps: u32) -> Result<()> {
        self.finish("plain", &id, steps.into()).await
    }

    async fn deposit(&self, id: String, how: Deposits) -> Result<()> {
        self.finish("deposits", &id, how.accounts.into()).await
    }

    async fn enqueue(&self, id: String) -> Result<()> {
        self.client.start("plain", &id, new_run(), 3).await.map(drop)
    }

    async fn enqueue_watched(&self, id: String, ticket: u32) -> Result<()> {
        self.client.start("watched", &id, new_run(), ticket.into()).await.map(drop)
    }

    async fn stop(&self) -> Result<()> {
        self.worker.shutdown();
        self.working.lock().await.join_next().await.transpose()?;
        Ok(())
    }
}
