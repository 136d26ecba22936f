//! Every SQL statement, and the connections that carry them. The functions that they call are in `sql/routines`.
//!
//! This layer knows no workflow code. It may use `telemetry` and the layers below it.
//!
//! # Locks
//!
//! - A write for a run checks its fencing token in the run's row, and locks that row `FOR KEY SHARE`. Whatever changes
//!   the token (a claim, a release, a takeover) locks the row `FOR UPDATE`. So a write and a change of token exclude
//!   each other, while the steps of one run can write concurrently.
//! - Reading the inbox marks messages as noticed without that lock. That is safe, because a new pass does not rely on
//!   the marks that it finds.
//! - Statements for many runs take those locks with `SKIP LOCKED` and never wait for a run's row.
//! - A tx step locks the run's row, then the application's rows, then its checkpoint's key.
//! - Draining wakes and publishing progress lock the run's row `FOR NO KEY UPDATE`, which does not conflict with
//!   `FOR KEY SHARE`.
//! - On Citus, a run's shard is locked before its row, so that it cannot be moved away from the row's lock.
//! - A queue's row is locked before its runs' rows. A claim waits for neither lock.
//! - An application's transaction only inserts rows, or takes over a deduplication key. The only things that can wait
//!   for it are another start of the same id, and another start or signal with the same deduplication key.
//! - No statement on the engine's own connections waits long for a lock that the application or a step may hold. It fails
//!   with a lock timeout, and is sent again after a pause.
//!
//! Statements are written for the schema `durable`, and [`Schema`] rewrites them for any other.

#[cfg(feature = "admin")]
pub(crate) mod admin;
mod batch;
mod cancellation;
mod checkpoints;
mod citus;
mod columns;
mod connections;
mod declarations;
mod fault;
mod fleet_actions;
mod gather;
mod limits;
mod long_attempts;
mod messages;
mod migrate;
mod migration_sql;
mod nodes;
mod notify;
mod pool;
mod privileges;
mod progress;
mod requests;
mod retention;
mod retry;
mod runs;
mod schedules;
mod schema;
mod settings;
mod shortcuts;
mod starts;
mod table_locks;
mod tags;
#[cfg(feature = "testing")]
mod test_clock;
pub(crate) mod tx_step;
mod unrecorded;
mod wakes;
mod workers;
mod write_queue;
mod writer;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sqlx::PgPool;
use sqlx::postgres::types::PgInterval;

pub(crate) use batch::{StepWrite, Write, WriteResult};
use connections::{ConnectionGroup, Statement};
#[cfg(feature = "admin")]
pub(crate) use fault::refuses_value;
pub(crate) use fault::{Fault, FaultKind, breaks_connection, is_transient, sqlstate};
pub(crate) use fleet_actions::FleetChange;
pub(crate) use gather::yield_while_growing;
pub(crate) use limits::Token;
pub(crate) use long_attempts::LongAttempt;
pub(crate) use messages::{InboxRead, Sent};
pub use migration_sql::migration_sql;
pub(crate) use pool::Connections;
pub(crate) use privileges::Privileges;
pub(crate) use progress::{Publication, Published, Publisher, Unpublished};
pub(crate) use requests::{Requested, was_first};
pub(crate) use retry::{Backoff, GaveUp, Retries, Upkeep};
pub(crate) use runs::{ClaimState, Claimant, RunState};
pub(crate) use schedules::{SCHEDULES_PAGE, StoredSchedule};
pub(crate) use schema::Schema;
pub(crate) use settings::Settings;
pub(crate) use shortcuts::StepOutput;
pub(crate) use starts::{CompareInputs, Found, NewRun, StartOptions};
pub(crate) use tags::Tagged;
pub(crate) use unrecorded::{Beginning, Unrecorded};
pub(crate) use workers::{HeldState, MONITOR_AT, TxState};

use crate::model::micros;

/// The engine's access to the database. The other files of this folder add its methods, by subject.
pub(crate) struct Store {
    pub schema: Schema,
    pub connections: Arc<Connections>,
    /// Carries reads, claims, and the writes that cannot go in a batch.
    general: ConnectionGroup,
    /// The same connections, for callers' writes. However many callers there are, they wait here, and not in front of the
    /// worker's statements.
    callers: ConnectionGroup,
    /// One of the same connections, for large writes and for reading a whole history at once.
    large: ConnectionGroup,
    /// Carries only the statements that take, renew and end a lease, so that no other work can delay a heartbeat.
    liveness: ConnectionGroup,
    /// Carries the admin API's statements, which may be slow.
    #[cfg(feature = "admin")]
    admin: ConnectionGroup,
    writer: writer::Writer,
    /// Whether the schema was distributed over Citus's nodes when it was last checked.
    is_distributed: AtomicBool,
    nodes: OnceLock<Arc<nodes::Nodes>>,
    /// How long a run's statement may keep failing, while the database answers, before the run stalls.
    pub stall_after: Duration,
    retries: retry::Shared,
    fault_log: fault::FaultLog,
    /// When a table of this database was last seen to be locked against writes.
    table_lock_seen_at: Mutex<Option<Instant>>,
}

impl Store {
    pub fn new(pool: PgPool, schema: Schema, stall_after: Duration) -> Self {
        let longest_backoff = Duration::from_millis(500);
        let connections = Connections::new(&pool, 2 + writer::WRITERS as u32, longest_backoff);
        let general = ConnectionGroup::shared(&connections, 2);
        Self {
            callers: general.share(2),
            large: general.share(1),
            general,
            liveness: ConnectionGroup::dedicated(&Connections::new(&pool, 1, Duration::ZERO)),
            #[cfg(feature = "admin")]
            admin: ConnectionGroup::shared(&Connections::new(&pool, 2, longest_backoff), 2).watched(),
            writer: writer::Writer::spawn(&connections, &schema, None),
            is_distributed: false.into(),
            nodes: OnceLock::new(),
            stall_after,
            retries: retry::Shared::default(),
            fault_log: fault::FaultLog::default(),
            table_lock_seen_at: Mutex::default(),
            connections,
            schema,
        }
    }

    fn query(&self, sql: &'static str) -> Statement {
        sqlx::query(self.schema.sql(sql))
    }

    /// The database's time, in microseconds since 1970.
    pub async fn now(&self) -> sqlx::Result<i64> {
        let query = self.query("SELECT durable.micros(durable.now())");
        self.general.row(connections::TIMEOUT, query).await.map(|(now,)| now)
    }

    /// Closes the connections that are not in use. More are opened if they are needed again.
    pub async fn close_idle(&self) {
        self.connections.close_idle().await;
        self.liveness.connections.close_idle().await;
        if let Some(nodes) = self.nodes.get() {
            nodes.close_idle().await;
        }
        #[cfg(feature = "admin")]
        self.admin.connections.close_idle().await;
    }
}

/// A duration as Postgres takes it: whole microseconds, rounded up.
fn interval(duration: Duration) -> PgInterval {
    PgInterval { months: 0, days: 0, microseconds: micros(duration) }
}
