//! The engines, behind one interface.

mod dbos;
pub mod durable;
mod durare;
#[cfg(feature = "harvest")]
mod harvest;

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use anyhow::Result;
use tokio::sync::oneshot;

pub use self::dbos::Dbos;
pub use self::durable::Durable;
pub use self::durare::Durare;
#[cfg(feature = "harvest")]
pub use self::harvest::Harvest;
use crate::stage::ACCOUNTS;

pub const SLOTS: usize = 64;
pub const DEPOSIT: &str = "UPDATE public.accounts SET cents = cents + 1 WHERE id = $1";
pub const BATCH_OF_DEPOSITS: &str = "
    UPDATE public.accounts SET cents = cents + deposits.amount
    FROM (SELECT id, count(*) AS amount FROM unnest($1::integer[]) AS id GROUP BY id) AS deposits WHERE accounts.id = deposits.id";

/// How a workflow's tx steps deposit.
#[derive(Clone, Copy)]
pub struct Deposits {
    /// Whether they are batched, by an engine that can do that.
    pub is_batched: bool,
    /// Among how many accounts each picks one.
    pub accounts: i32,
}

impl Deposits {
    pub const ORDINARY: Self = Self { is_batched: false, accounts: ACCOUNTS };
}

/// A worker, and a client with a pool of its own.
pub trait Contender: Sized + Send + Sync + 'static {
    /// Counts the runs that have completed.
    const COMPLETED: &str;
    /// Counts the steps that are recorded.
    const STEPS: &str;
    const HAS_TX_STEPS: bool = true;
    /// How many runs `queued` enqueues. It is lower for an engine that would take minutes.
    const BACKLOG: u64 = 3_000;

    /// `is_queueing` says whether the worker is to poll for a queue.
    async fn launch(url: &str, is_queueing: bool) -> Result<Self>;

    /// Runs a workflow of this many steps on the worker, each of which calls [`step_body`].
    fn run(&self, id: String, steps: u32) -> impl Future<Output = Result<()>> + Send;

    /// Runs a workflow of three tx steps, each a [`DEPOSIT`] to a random account.
    fn deposit(&self, id: String, how: Deposits) -> impl Future<Output = Result<()>> + Send;

    /// Queues a workflow of three steps through the client.
    fn enqueue(&self, id: String) -> impl Future<Output = Result<()>> + Send;

    /// The same, with a last step that calls [`last_body`] with this ticket.
    fn enqueue_watched(&self, id: String, ticket: u32) -> impl Future<Output = Result<()>> + Send;

    async fn stop(&self) -> Result<()>;
}

static BODIES: AtomicU64 = AtomicU64::new(0);
static WATCHER: Mutex<Option<oneshot::Sender<Instant>>> = Mutex::new(None);
static TICKETS: AtomicU32 = AtomicU32::new(0);
static TICKET_HOLDERS: Mutex<BTreeMap<u32, oneshot::Sender<Instant>>> = Mutex::new(BTreeMap::new());

pub fn step_body() {
    BODIES.fetch_add(1, Relaxed);
    if let Some(watcher) = WATCHER.lock().ok().and_then(|mut watcher| watcher.take()) {
        let _ = watcher.send(Instant::now());
    }
}

/// How many bodies have run in this process.
pub fn bodies() -> u64 {
    BODIES.load(Relaxed)
}

/// When the next body runs.
pub fn next_body() -> oneshot::Receiver<Instant> {
    let (watcher, time) = oneshot::channel();
    WATCHER.lock().into_iter().next().map(|mut slot| slot.replace(watcher));
    time
}

pub fn last_body(ticket: u32) {
    step_body();
    if let Some(holder) = TICKET_HOLDERS.lock().ok().and_then(|mut holders| holders.remove(&ticket)) {
        let _ = holder.send(Instant::now());
    }
}

/// A ticket, and when [`last_body`] runs with it.
pub fn new_ticket() -> (u32, oneshot::Receiver<Instant>) {
    let (ticket, (holder, time)) = (TICKETS.fetch_add(1, Relaxed), oneshot::channel());
    if let Ok(mut holders) = TICKET_HOLDERS.lock() {
        holders.insert(ticket, holder);
    }
    (ticket, time)
}

pub fn any_account(accounts: i32) -> i32 {
    fastrand::i32(1..=accounts)
}
