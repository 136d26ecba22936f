//! Reading while a Citus node is down.

use tokio::time::Instant;

use super::Admin;
use crate::Error;

impl Admin {
    /// Lets counts leave out the runs of the Citus nodes that are down, where they would otherwise fail. That applies to
    /// [`count`](Self::count), [`counts`](Self::counts), [`activity`](Self::activity), and the numbers of runs in the lists of queues,
    /// workflows and workers. [`nodes_down`](Self::nodes_down) says whether they are partial.
    #[must_use]
    pub fn allow_partial(self) -> Self {
        Self { allows_partial: true, ..self }
    }

    /// The host and the port of each Citus node that this engine has found to be down. It makes no call to the database.
    pub fn nodes_down(&self) -> Vec<String> {
        self.engine.store().nodes_down_since(Instant::now())
    }

    /// Does `read`, and returns with its result the nodes that it may have left out.
    pub(super) async fn noting_nodes_down<T>(
        &self,
        read: impl Future<Output = Result<T, Error>>,
    ) -> Result<(T, Vec<String>), Error> {
        let began = Instant::now();
        Ok((read.await?, self.store()?.nodes_down_since(began)))
    }

    /// Does a `read` whose result cannot say that it is partial.
    pub(super) async fn counting<T>(&self, read: impl Future<Output = sqlx::Result<T>>) -> Result<T, Error> {
        let (found, nodes_down) = self.noting_nodes_down(async { Ok(read.await?) }).await?;
        require_none(if self.allows_partial { &[] } else { &nodes_down }).map(|()| found)
    }
}

pub(super) fn require_none(nodes_down: &[String]) -> Result<(), Error> {
    let Some(node) = nodes_down.first() else { return Ok(()) };
    Err(sqlx::Error::Io(std::io::Error::other(format!("this needs every run, and the node {node} is down"))).into())
}
