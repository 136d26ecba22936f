//! One node: whether it is up, whether this engine can connect to it, and its connections.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Nodes;
use crate::store::connections::ConnectionGroup;
use crate::store::fault::{is_lock_timeout, is_node_failure, refuses_value};
use crate::store::writer::{WRITERS, Writer};
use crate::store::{Backoff, Connections};

/// A node that has answered a statement within this time needs no check.
const TRUSTED_FOR: Duration = Duration::from_secs(1);
/// This is longer than the coordinator waits for a connection in `probe_node`.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest wait before the engine tries again to connect to a node that only the coordinator has reached.
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    /// Its statements go through the coordinator.
    Indirect,
    /// This engine has connected to it. `started` is when its server started, which tells it from any other.
    Direct { started: i64 },
    /// The coordinator cannot reach it.
    Down,
}

pub(in crate::store) struct Node {
    group_id: i32,
    host: String,
    port: u16,
    pub(super) nodes: Weak<Nodes>,
    /// Carries claims and reads.
    pub(super) general: ConnectionGroup,
    /// One more of the same connections, so that a check does not wait behind those.
    checks: ConnectionGroup,
    pub writer: Writer,
    state: watch::Sender<State>,
    is_being_checked: AtomicBool,
    record: Mutex<Record>,
}

struct Record {
    answered_at: Option<Instant>,
    /// When it last stopped being down.
    returned_at: Option<Instant>,
    /// After a failure to connect to it, the earliest time for the next try.
    next_try: Option<Instant>,
    backoff: Backoff,
}

impl Node {
    pub(super) fn new(nodes: &Arc<Nodes>, group_id: i32, host: &str, port: u16) -> Arc<Self> {
        let connections =
            Connections::to_node(&nodes.coordinator.connections.application, 3 + WRITERS as u32, host, port);
        let record =
            Record { answered_at: None, returned_at: None, next_try: None, backoff: Backoff::up_to(LONGEST_BACKOFF) };
        Arc::new_cyclic(|this| Self {
            group_id,
            host: host.to_owned(),
            port,
            nodes: Arc::downgrade(nodes),
            general: ConnectionGroup::shared(&connections, 2).calling_begin_write(),
            checks: ConnectionGroup::shared(&connections, 1).calling_begin_write(),
            writer: Writer::spawn(&connections, &nodes.schema, Some(this)),
            state: watch::Sender::new(State::Indirect),
            is_being_checked: false.into(),
            record: Mutex::new(record),
        })
    }

    pub(super) fn is(&self, group_id: i32, host: &str, port: u16) -> bool {
        (self.group_id, &*self.host, self.port) == (group_id, host, port)
    }

    pub(super) fn address(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub(super) fn state(&self) -> State {
        *self.state.borrow()
    }

    #[cfg_attr(not(feature = "admin"), expect(dead_code))]
    pub(super) fn was_down_since(&self, since: Instant) -> bool {
        self.state() == State::Down || self.record.lock().returned_at.is_some_and(|at| at >= since)
    }

    pub(super) async fn close_idle(&self) {
        self.general.connections.close_idle().await;
    }

    /// Sends a statement to the node, which is to pass the number that it is given to `enter_shards`. If the node fails it, or is found
    /// to be down meanwhile, its statements go through the coordinator until it has been checked.
    pub(super) async fn send<T, F>(&self, statement: impl FnOnce(i64) -> F) -> sqlx::Result<T>
    where
        F: Future<Output = sqlx::Result<T>>,
    {
        let unreachable = || io::Error::other(format!("the node {} cannot be reached", self.address())).into();
        let (mut states, state) = (self.state.subscribe(), self.state());
        let State::Direct { started } = state else { return Err(unreachable()) };
        let sent = tokio::select! {
            biased;
            sent = statement(started) => sent,
            _ = states.wait_for(|state| *state == State::Down || self.record.lock().next_try.is_some()) => Err(unreachable()),
        };
        match &sent {
            Ok(_) => self.record.lock().answered_at = Some(Instant::now()),
            Err(error) if is_lock_timeout(error) || refuses_value(error) => {}
            Err(_) => {
                self.state.send_if_modified(|now| *now == state && std::mem::replace(now, State::Indirect) == state);
                self.nodes.upgrade().inspect(|nodes| nodes.outage.sound_alarm());
            }
        }
        sent
    }

    /// Whether the node needs a check and none is under way. If so, the caller must call [`check`](Self::check).
    pub(super) fn begin_check(&self, is_suspected: bool) -> bool {
        let has_answered = self.record.lock().answered_at.is_some_and(|at| at.elapsed() < TRUSTED_FOR);
        let is_trusted = has_answered && !is_suspected && matches!(self.state(), State::Direct { .. });
        !is_trusted && !self.is_being_checked.swap(true, SeqCst)
    }

    /// Asks the coordinator whether it reaches the node, and then tries to reach the same server itself.
    pub(super) async fn check(&self, nodes: &Nodes, shards: Vec<i64>) {
        let probe = sqlx::query(nodes.schema.sql("SELECT durable.probe_node($1, $2)")).bind(self.group_id).bind(shards);
        match nodes.probes.row(PROBE_TIMEOUT, probe).await {
            Ok((Some(started),)) if nodes.connects && self.connect(nodes, started).await => {
                self.set(nodes, State::Direct { started })
            }
            Ok(_) => self.set(nodes, State::Indirect),
            Err(error) if is_node_failure(&error) => self.set(nodes, State::Down),
            // The coordinator may be away itself. Or it has waited on an old connection to the node, and will not use that again.
            Err(error) => tracing::debug!(%error, node = self.address(), "could not check a node"),
        }
        self.is_being_checked.store(false, SeqCst);
    }

    async fn connect(&self, nodes: &Nodes, started: i64) -> bool {
        if self.record.lock().next_try.is_some_and(|at| Instant::now() < at) {
            return false;
        }
        let enter = sqlx::query(nodes.schema.sql("SELECT durable.enter_shards('{}', $1)")).bind(started);
        let entered = self.checks.any(CONNECT_TIMEOUT, enter).await;
        let record = &mut *self.record.lock();
        match (&entered, record.next_try.take()) {
            (Ok(_), _) => record.backoff.reset(),
            (Err(error), None) => {
                tracing::warn!(%error, node = self.address(), "cannot connect to a node; going through the coordinator")
            }
            (Err(_), Some(_)) => {}
        }
        record.next_try = entered.is_err().then(|| Instant::now() + record.backoff.next());
        entered.is_ok()
    }

    fn set(&self, nodes: &Nodes, state: State) {
        let was_down = self.state() == State::Down;
        if was_down {
            let record = &mut *self.record.lock();
            (record.returned_at, record.next_try) = (Some(Instant::now()), None);
            record.backoff.reset();
        }
        self.state.send_replace(state);
        if was_down != (state == State::Down) {
            nodes.publish_outage();
            match was_down {
                true => tracing::info!(node = self.address(), "a node is back"),
                false => tracing::warn!(node = self.address(), "a node is down, and its runs wait"),
            }
        }
        // The coordinator's backends keep their connections to a node, and would wait on those if it has gone silent.
        if !was_down && state == State::Down {
            nodes.coordinator.connections.note_break();
        }
    }
}
