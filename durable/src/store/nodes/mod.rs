//! The nodes of a Citus cluster: which has each run, which are down, and the statements that go straight to them.
//!
//! Those statements are the frequent ones: batches of writes, claims, and reads of results. Every other goes through the coordinator,
//! and so does one that a node has refused. A node checks for itself that it has the shards that it is sent, so nothing
//! depends on this engine's [`ShardMap`] being right.
//!
//! One task keeps the map up to date and checks the nodes. It does so once a second while the engine is in use, and at once when a
//! statement has failed.

mod claim;
mod hash;
mod map;
mod node;
mod outage;
mod statements;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::future::join_all;
use map::{ShardMap, ShardRow};
pub(super) use node::Node;
use node::State;
pub(super) use outage::Outage;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::connections::{BULK_TIMEOUT, ConnectionGroup, TIMEOUT};
use super::{Connections, Schema, Store, sqlstate};

const ROUND_INTERVAL: Duration = Duration::from_secs(1);
/// The least time between two rounds, however many statements fail.
const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
/// How long a launch waits to learn which nodes it can reach.
const LONGEST_FIRST_CHECK: Duration = Duration::from_millis(500);

pub(super) struct Nodes {
    schema: Schema,
    connects: bool,
    /// The store's own connections to the coordinator, for what a statement on a node needs from there.
    coordinator: ConnectionGroup,
    /// Two groups on the coordinator, so that a probe of a node that has gone silent does not delay the map.
    maps: ConnectionGroup,
    probes: ConnectionGroup,
    map: Mutex<Arc<ShardMap>>,
    outage: Arc<Outage>,
    is_in_use: AtomicBool,
    task: OnceLock<AbortOnDropHandle<()>>,
}

/// Where a write for one run is to go.
pub(super) enum Route {
    Node(Arc<Node>),
    Coordinator,
    /// Its node is down, or its shard is being moved. It would make any batch fail.
    Alone,
}

impl Store {
    /// On a distributed schema, reads where the shards are, and from then on keeps track of the nodes. Unless it `connects`, every
    /// statement still goes through the coordinator. Fails on a version of Citus that has not been tested.
    pub async fn find_nodes(&self, connects: bool) -> sqlx::Result<()> {
        if !self.is_distributed() {
            return Ok(());
        }
        let own = Connections::new(&self.connections.application, 3, Duration::ZERO);
        let nodes = Arc::new(Nodes {
            schema: self.schema.clone(),
            connects,
            coordinator: self.general.clone(),
            maps: ConnectionGroup::shared(&own, 1),
            probes: ConnectionGroup::shared(&own, 2),
            map: Mutex::default(),
            outage: Arc::default(),
            is_in_use: false.into(),
            task: OnceLock::new(),
        });
        match self.retry_briefly(|| nodes.read_map()).await {
            // A role that may only start and read runs may lack the privilege, and needs no map.
            Err(error) if sqlstate(&error).is_some_and(|code| code == "42501") => return Ok(()),
            read => read?,
        }
        let _ = timeout(LONGEST_FIRST_CHECK, join_all(nodes.check_nodes())).await;
        self.connections.heed(&nodes.outage);
        #[cfg(feature = "admin")]
        self.admin.connections.heed(&nodes.outage);
        nodes.task.get_or_init(|| AbortOnDropHandle::new(tokio::spawn(Nodes::keep_track(Arc::downgrade(&nodes)))));
        self.nodes.get_or_init(|| nodes);
        Ok(())
    }

    /// Whether this run's node is known to be down.
    pub fn is_on_down_node(&self, id: &str) -> bool {
        let is_down = |nodes: &Arc<Nodes>| nodes.map().shard_of(id).is_some_and(|it| it.node.state() == State::Down);
        self.nodes.get().filter(|nodes| nodes.outage.settings().is_some()).is_some_and(is_down)
    }

    /// Returns when this run's shard takes writes or, if `does` is false, when it does not: its node is down, or it is being moved.
    pub(super) async fn until_shard_takes_writes(&self, id: &str, does: bool) {
        while self.nodes.get().is_some_and(|nodes| matches!(nodes.route(id), Route::Alone)) == does {
            sleep(ROUND_INTERVAL / 10).await;
        }
    }

    /// Spares a caller, and the connection that it would use, the wait for a node that is known to be down.
    pub(super) fn require_node_of(&self, id: &str) -> sqlx::Result<()> {
        match self.is_on_down_node(id) {
            true => Err(std::io::Error::other("the node that has the run is down").into()),
            false => Ok(()),
        }
    }

    /// For how long some node has been down, if one is.
    pub(super) fn outage_length(&self) -> Option<Duration> {
        Some(self.nodes.get()?.outage.began_at()?.elapsed())
    }

    /// The addresses of the nodes that are down, or have been at any time since this one.
    #[cfg(feature = "admin")]
    pub fn nodes_down_since(&self, since: Instant) -> Vec<String> {
        let Some(map) = self.nodes.get().map(|nodes| nodes.map()) else { return Vec::new() };
        map.nodes.iter().filter(|node| node.was_down_since(since)).map(|node| node.address()).collect()
    }
}

impl Nodes {
    fn map(&self) -> Arc<ShardMap> {
        if !self.is_in_use.swap(true, SeqCst) {
            self.outage.in_use.notify_one();
        }
        self.map.lock().clone()
    }

    pub fn route(&self, id: &str) -> Route {
        let map = self.map();
        let Some(shard) = map.shard_of(id) else { return Route::Coordinator };
        match shard.node.state() {
            State::Down => Route::Alone,
            _ if shard.is_moving => Route::Alone,
            State::Direct { .. } if map.is_fresh() => Route::Node(shard.node.clone()),
            _ => Route::Coordinator,
        }
    }

    pub fn is_under_load(&self) -> bool {
        self.map.lock().nodes.iter().any(|node| node.writer.is_under_load())
    }

    pub async fn close_idle(&self) {
        self.is_in_use.store(false, SeqCst);
        let map = self.map.lock().clone();
        self.maps.connections.close_idle().await;
        join_all(map.nodes.iter().map(|node| node.close_idle())).await;
    }

    async fn keep_track(this: Weak<Self>) {
        let Some(outage) = this.upgrade().map(|nodes| nodes.outage.clone()) else { return };
        loop {
            sleep(SHORTEST_PAUSE).await;
            let is_alarmed = timeout(ROUND_INTERVAL, outage.alarm.notified()).await.is_ok();
            let Some(is_in_use) = this.upgrade().map(|nodes| nodes.is_in_use.swap(false, SeqCst)) else { return };
            if !is_alarmed && !is_in_use && outage.settings().is_none() {
                outage.in_use.notified().await;
                // The notification may be left over from before the pause.
                if !this.upgrade().is_some_and(|nodes| nodes.is_in_use.load(SeqCst)) {
                    continue;
                }
            }
            let Some(nodes) = this.upgrade() else { return };
            match nodes.read_map().await {
                Ok(()) => drop(nodes.check_nodes()),
                Err(error) => tracing::debug!(%error, "could not read where the shards are"),
            }
        }
    }

    async fn read_map(self: &Arc<Self>) -> sqlx::Result<()> {
        let began = Instant::now();
        let query = sqlx::query(self.schema.sql("SELECT * FROM durable.shard_map()"));
        let rows: Vec<ShardRow> = self.maps.rows(TIMEOUT, query).await?;
        let old = self.map.lock().clone();
        let node = |row: &ShardRow| Node::new(self, row.node, &row.host, row.port);
        *self.map.lock() = Arc::new(old.updated(&rows, began, node));
        self.publish_outage();
        if rows.iter().any(|row| !row.has_routines) {
            let copy = sqlx::query(self.schema.sql("SELECT durable.copy_missing_routines()"));
            if let Err(error) = self.maps.any(BULK_TIMEOUT, copy).await {
                tracing::warn!(%error, "could not copy the routines for a new shard; trying again");
            }
        }
        Ok(())
    }

    /// Begins a check of each node that needs one.
    fn check_nodes(self: &Arc<Self>) -> Vec<tokio::task::JoinHandle<()>> {
        let (map, is_suspected) = (self.map.lock().clone(), self.outage.take_suspicion());
        let wanted = map.nodes.iter().filter(|node| node.begin_check(is_suspected));
        let check = |node: &Arc<Node>| {
            let (nodes, node, shards) = (self.clone(), node.clone(), map.shards_on(node).map(|it| it.id).collect());
            tokio::spawn(async move { node.check(&nodes, shards).await })
        };
        wanted.map(check).collect()
    }

    fn publish_outage(&self) {
        let map = self.map.lock();
        self.outage.set_down(map.shards.iter().filter(|it| it.node.state() == State::Down).map(|it| it.id));
    }
}
