//! On Citus, shards are moved, and a node is drained, removed and added again, all the while that the other faults go on.

use std::time::Duration;

use fastrand::Rng;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};
use support::World;
use tokio::time::{Instant, sleep};

/// How many of each change have succeeded. A node's crash makes one fail, and it is then tried again.
#[derive(Debug, Default)]
pub struct Changes {
    pub moves_by_replication: usize,
    pub moves_blocking_writes: usize,
    pub nodes_replaced: usize,
}

/// Repeats a statement until it succeeds. A move takes longer than a test otherwise waits.
async fn insist(world: &World, sql: &str) {
    let began = Instant::now();
    loop {
        let run = async {
            let mut connection = PgConnection::connect(world.db.url()).await?;
            // A move waits for the transactions that a crash has left prepared.
            connection.execute("SET statement_timeout = '60s'; SELECT recover_prepared_transactions()").await?;
            connection.execute("CALL citus_cleanup_orphaned_resources()").await?;
            connection.execute(AssertSqlSafe(sql)).await
        };
        match run.await {
            Ok(_) => return,
            Err(error) if began.elapsed() > Duration::from_secs(120) => panic!("{sql}: {error}"),
            Err(_) => sleep(Duration::from_millis(200)).await,
        }
    }
}

/// Goes on until it has made each change, and `is_over` says so.
pub async fn move_shards(world: &World, is_over: impl Fn() -> bool, random: &mut Rng) -> Changes {
    let mut changes = Changes::default();
    let last = "SELECT quote_literal(nodename) || ', ' || nodeport FROM pg_dist_node ORDER BY groupid DESC LIMIT 1";
    let node = world.texts(last).await.remove(0);
    while changes.nodes_replaced == 0 || !is_over() {
        for (mode, moves) in
            [("force_logical", &mut changes.moves_by_replication), ("block_writes", &mut changes.moves_blocking_writes)]
        {
            for _ in 0..2 {
                let sql = format!(
                    "SELECT citus_move_shard_placement(shard, source.nodeid, target.nodeid, '{mode}')
                     FROM durable.shard_of('{}') AS shard, pg_dist_node source, pg_dist_node target
                     WHERE source.groupid = durable.node_of(shard) AND target.groupid NOT IN (0, source.groupid) LIMIT 1",
                    random.u32(..)
                );
                insist(world, &sql).await;
                *moves += 1;
                sleep(Duration::from_millis(random.u64(0..1000))).await;
            }
        }
        let if_there = format!("FROM pg_dist_node WHERE (nodename, nodeport) = ({node})");
        for sql in [
            format!("SELECT citus_drain_node({node}, 'block_writes')"),
            // Citus cannot drop a moved shard's old tables from a node that has been removed, and would then never move that shard again.
            "DO $$ BEGIN ASSERT NOT EXISTS (SELECT FROM pg_dist_cleanup); END $$".to_owned(),
            format!("SELECT citus_remove_node(nodename, nodeport) {if_there}"),
            format!("SELECT citus_add_node({node})"),
            "SELECT rebalance_table_shards(rebalance_strategy => 'by_shard_count', shard_transfer_mode => 'block_writes')".to_owned(),
        ] {
            insist(world, &sql).await;
        }
        changes.nodes_replaced += 1;
    }
    changes
}
