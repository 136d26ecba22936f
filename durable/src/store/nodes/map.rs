//! Which shard has a run, and which node has that shard.

use std::sync::Arc;
use std::time::Duration;

use sqlx::postgres::PgRow;
use sqlx::{FromRow, Row};
use tokio::time::Instant;

use super::Node;
use super::hash::hashtext;

/// A map that is older than this sends nothing to a node. After a node's failover, the old primary may still answer.
const LIFETIME: Duration = Duration::from_secs(5);

/// A row of `shard_map`.
pub(super) struct ShardRow {
    shard: i64,
    last_hash: i32,
    pub node: i32,
    pub host: String,
    pub port: u16,
    is_moving: bool,
    pub has_routines: bool,
}

impl FromRow<'_, PgRow> for ShardRow {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        Ok(Self {
            shard: row.try_get("shard")?,
            last_hash: row.try_get("last_hash")?,
            node: row.try_get("node")?,
            host: row.try_get("host")?,
            port: row.try_get::<i32, _>("port")?.try_into().unwrap_or_default(),
            is_moving: row.try_get("is_moving")?,
            has_routines: row.try_get("has_routines")?,
        })
    }
}

pub(super) struct Shard {
    pub id: i64,
    /// It has the runs whose ids hash to at most this, and to more than the shard before it.
    last_hash: i32,
    pub node: Arc<Node>,
    /// Whether it takes no writes just now.
    pub is_moving: bool,
}

#[derive(Default)]
pub(super) struct ShardMap {
    /// In the order of their hashes.
    pub shards: Vec<Shard>,
    pub nodes: Vec<Arc<Node>>,
    read_at: Option<Instant>,
}

impl ShardMap {
    /// The map with these rows. A node that it has already is kept, with its connections and its state.
    pub fn updated(&self, rows: &[ShardRow], read_at: Instant, new_node: impl Fn(&ShardRow) -> Arc<Node>) -> Self {
        let mut nodes = Vec::<Arc<Node>>::new();
        let shard = |row: &ShardRow| {
            let is_it = |node: &&Arc<Node>| node.is(row.node, &row.host, row.port);
            let node = nodes.iter().find(is_it).cloned().unwrap_or_else(|| {
                let node = self.nodes.iter().find(is_it).cloned().unwrap_or_else(|| new_node(row));
                nodes.push(node.clone());
                node
            });
            Shard { id: row.shard, last_hash: row.last_hash, node, is_moving: row.is_moving || !row.has_routines }
        };
        let shards = rows.iter().map(shard).collect();
        Self { shards, nodes, read_at: Some(read_at) }
    }

    pub fn is_fresh(&self) -> bool {
        self.read_at.is_some_and(|at| at.elapsed() < LIFETIME)
    }

    pub fn shard_of(&self, id: &str) -> Option<&Shard> {
        let hash = hashtext(id);
        self.shards.get(self.shards.partition_point(|shard| shard.last_hash < hash))
    }

    pub fn shards_on<'m>(&'m self, node: &'m Arc<Node>) -> impl Iterator<Item = &'m Shard> {
        self.shards.iter().filter(|shard| Arc::ptr_eq(&shard.node, node))
    }
}
