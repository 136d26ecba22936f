//! Sending a batch of writes to a node, and reading runs' states there.

use std::io;
use std::sync::Arc;

use futures_util::future::join_all;

use super::{Node, Nodes, Route};
use crate::store::connections::{BULK_TIMEOUT, ConnectionGroup, TIMEOUT};
use crate::store::runs::StateRow;
use crate::store::{Write, WriteResult, batch};

impl Node {
    /// Commits these writes together, and returns their results in the same order.
    pub async fn write(&self, group: &ConnectionGroup, writes: &[&Write]) -> sqlx::Result<Vec<WriteResult>> {
        let nodes = self.nodes.upgrade().ok_or(sqlx::Error::PoolClosed)?;
        let (shards, order) = nodes.by_shard(writes.iter().map(|write| write.id()))?;
        let writes: Vec<&Write> = order.iter().map(|place| writes[*place]).collect();
        // Only the coordinator has the queues' limits and pauses.
        let claimants = match batch::claimants_statement(&nodes.schema, &writes)? {
            Some(query) => Some(nodes.coordinator.row::<(Vec<Option<i64>>,)>(TIMEOUT, query).await?.0),
            None => None,
        };
        let statement = batch::node_statement(&nodes.schema, &writes, claimants.as_deref())?.bind(shards);
        let row = self.send(|started| group.row(TIMEOUT, statement.bind(started))).await?;
        let mut results: Vec<_> = order.into_iter().zip(batch::results(&writes, row)?).collect();
        results.sort_unstable_by_key(|(place, _)| *place);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }
}

impl Nodes {
    /// The shards that have these runs, and the runs' places in the order of those shards. A node makes one call for each stretch of
    /// runs that share a shard.
    fn by_shard<'i>(&self, ids: impl Iterator<Item = &'i str>) -> sqlx::Result<(Vec<i64>, Vec<usize>)> {
        let map = self.map();
        let placed: Option<Vec<_>> = ids.zip(0..).map(|(id, place)| Some((map.shard_of(id)?.id, place))).collect();
        let mut placed = placed.ok_or_else(|| io::Error::other("a run is in no shard"))?;
        placed.sort_unstable();
        let (mut shards, order): (Vec<i64>, _) = placed.into_iter().unzip();
        shards.dedup();
        Ok((shards, order))
    }

    /// Reads the states of those of these runs whose nodes answer this engine. Returns those states, and the ids of the other runs.
    pub async fn read_states<'i>(&self, ids: &[&'i str], with_results: bool) -> (Vec<StateRow>, Vec<&'i str>) {
        let (mut parts, mut unread) = (Vec::<(Arc<Node>, Vec<&str>)>::new(), Vec::new());
        for id in ids {
            let Route::Node(node) = self.route(id) else {
                unread.push(*id);
                continue;
            };
            match parts.iter_mut().find(|(other, _)| Arc::ptr_eq(other, &node)) {
                Some((_, ids)) => ids.push(id),
                None => parts.push((node, vec![id])),
            }
        }
        let reads = parts.iter().map(|(node, ids)| self.read_states_on(node, ids, with_results));
        let mut states = Vec::new();
        for (read, (_, ids)) in join_all(reads).await.into_iter().zip(&parts) {
            match read {
                Ok(rows) => states.extend(rows),
                Err(_) => unread.extend(ids),
            }
        }
        (states, unread)
    }

    async fn read_states_on(&self, node: &Node, ids: &[&str], with_results: bool) -> sqlx::Result<Vec<StateRow>> {
        let (shards, order) = self.by_shard(ids.iter().copied())?;
        let ids: Vec<&str> = order.into_iter().map(|place| ids[place]).collect();
        let sql = "SELECT * FROM durable.read_states_here(durable.enter_shards($3, $4), $1, $2)";
        let query = sqlx::query(self.schema.sql(sql)).bind(ids).bind(with_results).bind(shards);
        node.send(|started| node.general.rows(BULK_TIMEOUT, query.bind(started))).await
    }
}
