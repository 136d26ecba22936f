//! The crate `dbos`.

use std::time::Duration;

use anyhow::{Result, bail};
use dbos::{
    Client, ClientConfig, Config, DBOS, EngineOnly, EnqueueOptions, QueueConflict, QueueOptions, RunOptions,
    WorkflowRef,
};

use super::{Contender, SLOTS, last_body, step_body};
use crate::stage::POOL;

const APP: &str = "bench";

async fn plain(steps: u32) -> Result<(), dbos::Error> {
    for _ in 0..steps {
        let body = || async {
            step_body();
            Ok::<(), dbos::Error>(())
        };
        dbos::step("nothing", body).await?;
    }
    Ok(())
}

async fn watched(ticket: u32) -> Result<(), dbos::Error> {
    plain(2).await?;
    let body = move || async move {
        last_body(ticket);
        Ok::<(), dbos::Error>(())
    };
    dbos::step("last", body).await
}

pub struct Dbos {
    worker: DBOS,
    plain: WorkflowRef<u32, (), EngineOnly>,
    client: Client,
}

impl Contender for Dbos {
    const COMPLETED: &str = "SELECT count(*) FROM dbos.workflow_status WHERE status = 'SUCCESS'";
    const STEPS: &str = "SELECT count(*) FROM dbos.operation_outputs";
    const HAS_TX_STEPS: bool = false;

    async fn launch(url: &str, is_queueing: bool) -> Result<Self> {
        let worker =
            DBOS::new(Config { max_connections: POOL, app_version: Some("1".into()), ..Config::new(APP, url) });
        let plain = worker.register_workflow("plain", plain)?;
        worker.register_workflow("watched", watched)?;
        worker.launch().await?;
        if is_queueing {
            let (worker_concurrency, polling_interval) = (Some(SLOTS as i32), Duration::from_millis(1));
            let options = QueueOptions { worker_concurrency, polling_interval, ..QueueOptions::default() };
            worker.register_queue("work", options, QueueConflict::UpdateIfLatestVersion).await?;
            // Its poll begins at a second, and takes eleven to come down to the setting.
            tokio::time::sleep(Duration::from_secs(13)).await;
        }
        let config = ClientConfig { app_name: Some(APP.into()), max_connections: POOL, ..ClientConfig::new(url) };
        Ok(Self { worker, plain, client: Client::connect(config).await? })
    }

    async fn run(&self, id: String, steps: u32) -> Result<()> {
        Ok(self.plain.run_with(steps, RunOptions { workflow_id: Some(&id), ..RunOptions::default() }).await?)
    }

    async fn deposit(&self, _: String, _: super::Deposits) -> Result<()> {
        bail!("dbos has no tx steps")
    }

    async fn enqueue(&self, id: String) -> Result<()> {
        let options = EnqueueOptions { workflow_id: Some(&id), ..EnqueueOptions::new("work") };
        Ok(self.client.enqueue_with::<u32, (), EngineOnly>("plain", 3, options).await.map(drop)?)
    }

    async fn enqueue_watched(&self, id: String, ticket: u32) -> Result<()> {
        let options = EnqueueOptions { workflow_id: Some(&id), ..EnqueueOptions::new("work") };
        Ok(self.client.enqueue_with::<u32, (), EngineOnly>("watched", ticket, options).await.map(drop)?)
    }

    async fn stop(&self) -> Result<()> {
        tokio::join!(self.client.close(), self.worker.shutdown());
        Ok(())
    }
}
