//! A distributed schema without Citus, on which the engine's routing runs unchanged. `shards.sql` says how.
//!
//! It cannot show what only Citus does: commits in two phases, moving rows, and refusing the statements that it cannot plan.

use durable::dev::Cluster;
use durable::{Builder, Engine};

use crate::World;
use crate::proxy::Proxy;

pub struct Sharded {
    pub world: World,
    pub coordinator: Proxy,
    /// The nodes 1 and 2.
    pub nodes: [Proxy; 2],
}

impl Sharded {
    /// It has a server of its own, since only a superuser may add to `pg_catalog`.
    pub async fn new() -> Self {
        let world = World::on(Cluster::start().await.unwrap().database().await.unwrap()).await;
        Engine::builder(world.pool.clone()).migrate().await.unwrap();
        world.sql(include_str!("shards.sql")).await;
        let nodes = [Proxy::to(world.url()).await, Proxy::to(world.url()).await];
        for (node, number) in nodes.iter().zip(1..) {
            node.log_in_with("test.node", number);
            let port = node.port();
            world
                .sql(&format!("INSERT INTO pg_dist_node VALUES ({number}, '127.0.0.1', {port}, 'primary', false)"))
                .await;
        }
        Engine::builder(world.pool.clone()).migrate().await.unwrap();
        Self { coordinator: Proxy::to(world.url()).await, nodes, world }
    }

    pub fn engine(&self) -> Builder {
        self.world.engine_on(self.coordinator.pool()).connect_to_nodes(true)
    }

    pub async fn set_down(&self, node: usize, is_down: bool) {
        self.nodes[node - 1].set_down(is_down);
        self.world.sql(&format!("UPDATE pg_dist_node SET is_down = {is_down} WHERE groupid = {node}")).await;
    }
}

/// This many ids of runs that would be on this node, each of which begins with `prefix`. It works on Citus too.
pub async fn ids_on<const N: usize>(world: &World, node: i32, prefix: &str) -> [String; N] {
    let sql = format!(
        "SELECT '{prefix}' || n FROM generate_series(1, {N} * 10 + 100) n WHERE durable.node_of(durable.shard_of('{prefix}' || n)) = {node} LIMIT {N}"
    );
    world.texts(&sql).await.try_into().unwrap()
}
