//! Pausing a queue.

use super::Engine;
use crate::Error;
use crate::model::{Operator, current_workflow, id};
use crate::store::FleetChange;
use crate::worker::Wakeup;

/// A queue, from [`Engine::queue`]. Its limits are set by declaring a [`Queue`](crate::Queue).
#[derive(Clone, Debug)]
pub struct QueueHandle {
    engine: Engine,
    name: String,
    by: Operator,
}

impl Engine {
    /// A handle on the queue of this name, which need not have been declared.
    pub fn queue(&self, name: impl Into<String>) -> QueueHandle {
        QueueHandle { engine: self.clone(), name: name.into(), by: Operator::application() }
    }
}

impl QueueHandle {
    /// Says who is acting, for [the record](crate::admin::Admin::fleet_actions). The default is `application`. Needs the feature `admin`.
    #[cfg(feature = "admin")]
    #[must_use]
    pub fn by(self, operator: &Operator) -> Self {
        Self { by: operator.clone(), ..self }
    }

    /// Stops all workers from taking the queue's runs. Those that are running go on until they end or wait. Starts
    /// and signals are accepted meanwhile, and the pause lasts through deploys.
    ///
    /// # Errors
    ///
    /// If the name is not valid, or the database fails.
    pub async fn pause(&self) -> Result<(), Error> {
        self.act("pause").await
    }

    /// Ends a pause.
    ///
    /// # Errors
    ///
    /// As for [`pause`](Self::pause).
    pub async fn unpause(&self) -> Result<(), Error> {
        self.act("unpause").await
    }

    async fn act(&self, action: &'static str) -> Result<(), Error> {
        current_workflow::forbid(action)?;
        id::check_name("queue name", &self.name).and(self.by.check())?;
        self.engine.store().change_fleet(&FleetChange::new("queue", &self.name, action, &self.by)).await?;
        self.engine.client.wakeups.broadcast(Wakeup::ALL);
        Ok(())
    }
}
