//! Claiming on the nodes. `sql/citus/routines/claim.sql` has the three statements, which are sent in turn.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use sqlx::postgres::PgRow;
use sqlx::{FromRow, Row};

use super::map::{Shard, ShardMap};
use super::{Node, Nodes, State};
use crate::model::Claim;
use crate::store::columns::Columns;
use crate::store::connections::TIMEOUT;
use crate::store::fault::{is_lock_timeout, is_node_failure};
use crate::store::{ClaimState, Claimant, Store};

/// A ready queue, over all the shards.
struct ReadyQueue<'m> {
    key: QueueKey,
    /// When its head is due. Times are in microseconds since 1970.
    due_at: i64,
    /// Whether one of its due runs can be claimed only through the coordinator.
    holds_children: bool,
    parts: Vec<Part<'m>>,
}

/// A workflow's name, a queue, a priority and a stage.
type QueueKey = (String, String, i16, String);

/// What one shard has of a ready queue.
struct Part<'m> {
    shard: &'m Shard,
    /// When each of its first runs became due, the earliest first.
    dues: VecDeque<i64>,
}

/// A row of `due_runs`.
type DueRow = (String, String, i16, String, i64, Vec<i64>, Option<String>, bool);

/// Some runs to take from one [`Part`].
struct Take<'m> {
    queue: usize,
    part: usize,
    shard: &'m Shard,
    since: i64,
    most: i32,
}

/// A row of `plan_claim`.
enum Planned {
    Claimed(Claim),
    /// The place of a ready queue, counted from 1, and how many of its runs to take.
    Share(i32, i32),
    NextDueIn(Option<i64>),
}

impl FromRow<'_, PgRow> for Planned {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        Ok(match (row.try_get::<Option<&str>, _>("id")?, row.try_get("place")?) {
            (Some(_), _) => Self::Claimed(Claim::from_row(row)?),
            (None, Some(place)) => Self::Share(place, row.try_get("share")?),
            (None, None) => Self::NextDueIn(row.try_get("token")?),
        })
    }
}

/// A claim, and the place of the [`Take`] that has made it, counted from 1.
struct Taken(Claim, i64);

impl FromRow<'_, PgRow> for Taken {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        Ok(Self(Claim::from_row(row)?, row.try_get("place")?))
    }
}

impl Store {
    /// Does what [`claim`](Self::claim) does. Returns `None` if that is left to the coordinator, because a node that is up does not
    /// answer this engine.
    pub(in crate::store) async fn claim_on_nodes(
        &self,
        nodes: &Nodes,
        claimant: &Claimant<'_>,
        most: i32,
        state: &mut ClaimState,
    ) -> Option<sqlx::Result<Vec<Claim>>> {
        let map = nodes.map();
        let mut queues = self.read_due(&map, claimant, most).await?;
        let mut claims = Vec::new();
        // A shard may give fewer runs than it had, since they may be locked or taken. The others then have their turn.
        loop {
            let planned = match self.plan(claimant, most - claims.len() as i32, &queues, state).await {
                Ok(planned) => planned,
                Err(error) => return Some(if claims.is_empty() { Err(error) } else { Ok(claims) }),
            };
            let mut takes = Vec::new();
            for row in planned {
                match row {
                    Planned::Claimed(claim) => claims.push(claim),
                    Planned::Share(place, share) => takes.extend(choose(&mut queues, place as usize - 1, share)),
                    Planned::NextDueIn(micros) => {
                        state.next_due_in = micros.map(|it| Duration::from_micros(it.unsigned_abs()))
                    }
                }
            }
            let on_node = |node| takes.iter().filter(|it| Arc::ptr_eq(&it.shard.node, node)).collect::<Vec<_>>();
            let by_node: Vec<_> = map.nodes.iter().map(on_node).filter(|takes| !takes.is_empty()).collect();
            let results = join_all(by_node.iter().map(|takes| self.take(claimant.worker, &queues, takes))).await;
            let mut is_short = false;
            for (takes, result) in by_node.into_iter().zip(results) {
                let taken = result.inspect_err(|error| self.note_doubt(state, error)).unwrap_or_default();
                for (take, place) in takes.into_iter().zip(1..) {
                    if taken.iter().filter(|it| it.1 == place).count() < take.most as usize {
                        queues[take.queue].parts[take.part].dues.clear();
                        is_short = true;
                    }
                }
                claims.extend(taken.into_iter().map(|it| it.0));
            }
            if !is_short {
                return Some(Ok(claims));
            }
        }
    }

    fn note_doubt(&self, state: &mut ClaimState, error: &sqlx::Error) {
        self.report("claim runs", error);
        state.is_in_doubt = true;
    }

    async fn read_due<'m>(&self, map: &'m ShardMap, claimant: &Claimant<'_>, most: i32) -> Option<Vec<ReadyQueue<'m>>> {
        if !map.is_fresh() || map.nodes.iter().any(|node| node.state() == State::Indirect) {
            return None;
        }
        let sql = "
            SELECT * FROM durable.due_runs_here(
                durable.enter_shards($5, $6), $1 || ARRAY(SELECT durable.addressee($2, pg_catalog.unnest($1))), $3, $4)";
        let read = |node: &'m Arc<Node>| {
            let shards: Vec<i64> = map.shards_on(node).filter(|it| !it.is_moving).map(|it| it.id).collect();
            let query =
                self.query(sql).bind(claimant.names).bind(claimant.build).bind(claimant.queues).bind(most).bind(shards);
            node.send(|started| node.general.rows::<DueRow>(TIMEOUT, query.bind(started)))
        };
        let reads: Vec<_> = map.nodes.iter().filter(|node| node.state() != State::Down).map(read).collect();
        let mut rows: Vec<DueRow> = try_join_all(reads).await.ok()?.into_iter().flatten().collect();
        rows.sort_unstable();
        let mut queues = Vec::<ReadyQueue>::new();
        for (name, queue, priority, stage, due_at, dues, id, holds_children) in rows {
            let key = (name, queue, priority, stage);
            if queues.last().is_none_or(|last| last.key != key) {
                queues.push(ReadyQueue { key, due_at, holds_children: false, parts: Vec::new() });
            }
            let queue = queues.last_mut()?;
            queue.holds_children |= holds_children;
            queue.parts.extend(id.and_then(|id| map.shard_of(&id)).map(|shard| Part { shard, dues: dues.into() }));
        }
        Some(queues)
    }

    /// A queue's limits can need every shard. So if a shard cannot answer just now, the runs that need none are planned alone.
    async fn plan(
        &self,
        claimant: &Claimant<'_>,
        most: i32,
        queues: &[ReadyQueue<'_>],
        state: &mut ClaimState,
    ) -> sqlx::Result<Vec<Planned>> {
        let plan = async |skips_limits: bool| {
            let sql =
                "SELECT (claim).*, place, share FROM durable.plan_claim($7, $8, $9, $10, $11, $1, $2, $3, $4, $5, $6)";
            let mut columns = Columns::default();
            columns.add(queues, |it| it.key.0.as_str())?;
            columns.add(queues, |it| it.key.1.as_str())?;
            columns.add(queues, |it| it.key.2)?;
            columns.add(queues, |it| it.key.3.as_str())?;
            columns.add(queues, |it| it.due_at)?;
            columns.add(queues, |it| {
                (!it.holds_children).then(|| it.parts.iter().map(|it| it.dues.len() as i32).sum::<i32>())
            })?;
            let query = sqlx::query_with(self.schema.sql(sql), columns.into_arguments()).bind(claimant.worker);
            self.general
                .rows(TIMEOUT, query.bind(claimant.names).bind(claimant.queues).bind(most).bind(skips_limits))
                .await
        };
        match plan(false).await.inspect_err(|error| self.note_doubt(state, error)) {
            Err(error) if is_node_failure(&error) || is_lock_timeout(&error) => plan(true).await,
            planned => planned,
        }
    }

    /// Takes runs from the shards of one node.
    async fn take(&self, worker: i64, queues: &[ReadyQueue<'_>], takes: &[&Take<'_>]) -> sqlx::Result<Vec<Taken>> {
        let sql = "
            SELECT (claim).*, place
            FROM unnest(durable.enter_shards($1, $9), $2, $3, $4, $5, $6, $7) WITH ORDINALITY AS w (shard, name, queue, priority, stage, since, most, place),
                 durable.take_due_here(ARRAY[shard], $8, w.name, queue, priority, stage, durable.time_of(since), most, false, false, true)";
        let mut columns = Columns::default();
        columns.add(takes, |it| it.shard.id)?;
        columns.add(takes, |it| queues[it.queue].key.0.as_str())?;
        columns.add(takes, |it| queues[it.queue].key.1.as_str())?;
        columns.add(takes, |it| queues[it.queue].key.2)?;
        columns.add(takes, |it| queues[it.queue].key.3.as_str())?;
        columns.add(takes, |it| it.since)?;
        columns.add(takes, |it| it.most)?;
        let query = sqlx::query_with(self.schema.sql(sql), columns.into_arguments()).bind(worker);
        let node = &takes[0].shard.node;
        node.send(|started| node.general.rows(TIMEOUT, query.bind(started))).await
    }
}

/// Chooses the `share` runs of one ready queue that have been due longest, and takes them out of it.
fn choose<'m>(queues: &mut [ReadyQueue<'m>], queue: usize, share: i32) -> Vec<Take<'m>> {
    let Some(ReadyQueue { parts, .. }) = queues.get_mut(queue) else { return Vec::new() };
    let mut takes = Vec::<Take>::new();
    for _ in 0..share {
        let Some((since, part)) = parts.iter().zip(0..).filter_map(|(it, at)| Some((*it.dues.front()?, at))).min()
        else {
            break;
        };
        parts[part].dues.pop_front();
        match takes.iter_mut().find(|take| take.part == part) {
            Some(take) => take.most += 1,
            None => takes.push(Take { queue, part, shard: parts[part].shard, since, most: 1 }),
        }
    }
    takes
}
