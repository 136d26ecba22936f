//! Wake-ups: hints that there may be work. They only shorten the wait for the next poll, so any of them may be lost.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::store::{Backoff, Store};

/// The bounds of the pause after a `NOTIFY`, which lasts a millisecond for each wake-up that it combined. The pause
/// delays little: a worker that is notified polls quickly for longer than that, and under heavy load it keeps polling
/// because it keeps finding work.
const PAUSE_MILLIS: (u64, u64) = (10, 40);
/// How often at most an engine announces a start, and a worker [expects](Expectation) one.
const ANNOUNCE_EVERY: Duration = Duration::from_millis(100);
/// How long a worker expects an announced start. A timer could not end a pause this short.
const EXPECT_FOR: Duration = Duration::from_millis(2);
/// The longest wait before listening again. The wait starts anew after a connection that has lasted longer.
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);

/// The wake-ups that this engine's loops wait for. They reach other engines only through
/// [`broadcast`](Self::broadcast).
pub(crate) struct Wakeups {
    /// A run may be due now, or soon.
    pub due: Notify,
    /// A message may have been sent, or is about to be.
    pub woken: Notify,
    /// A run may have finished or stalled, or have answered a request.
    pub ended: Notify,
    /// A schedule may have changed, or one of its runs ended.
    pub schedules: Notify,
    /// Another engine is committing a start at this moment.
    pub starting: Notify,
    /// `None` if the engine only polls.
    notifier: Option<Arc<Notifier>>,
}

/// A set of wake-ups, with one bit for each `Notify` in [`Wakeups`]. Different releases exchange these bits, and ignore
/// those that they do not know.
#[derive(Clone, Copy)]
pub(crate) struct Wakeup(u8);

impl Wakeup {
    pub const DUE: Self = Self(1);
    /// Includes `DUE`, because the worker that turns the wake into a due run may not be one that can claim the run.
    pub const WOKEN: Self = Self(1 | 2);
    /// For a change that is rare, and may matter to anything.
    pub const ALL: Self = Self(1 | 2 | 4 | 8);
    const STARTING: Self = Self(16);
}

/// Sends wake-ups to the other engines. Each `NOTIFY` is a statement of its own, because Postgres serializes the
/// commits of transactions that notify.
struct Notifier {
    store: Arc<Store>,
    runtime: tokio::runtime::Handle,
    /// A random id in each notification, by which this engine ignores its own.
    sender: String,
    /// The bits of the wake-ups that are still to be sent, and [`Self::SENDING`].
    pending: AtomicU8,
    /// How many broadcasts have been combined in `pending`.
    combined: AtomicU64,
    announced_at: Mutex<Option<Instant>>,
}

/// Whether a worker expects a start that another engine has announced. If so, it claims without a pause.
#[derive(Default)]
pub(super) struct Expectation {
    since: Option<Instant>,
    is_met: bool,
}

impl Expectation {
    pub fn begin(&mut self) {
        if renew(&mut self.since) {
            self.is_met = false;
        }
    }

    pub fn meet(&mut self) {
        self.is_met = true;
    }

    pub fn is_open(&self) -> bool {
        !self.is_met && self.since.is_some_and(|since| since.elapsed() < EXPECT_FOR)
    }
}

/// Sets the time to now, unless it is more recent than [`ANNOUNCE_EVERY`]. Returns whether it has.
fn renew(last: &mut Option<Instant>) -> bool {
    let is_due = last.is_none_or(|last| last.elapsed() >= ANNOUNCE_EVERY);
    if is_due {
        *last = Some(Instant::now());
    }
    is_due
}

impl Wakeups {
    pub fn new(store: &Arc<Store>, poll_only: bool) -> Self {
        let (runtime, sender) = (tokio::runtime::Handle::current(), uuid::Uuid::new_v4().simple().to_string());
        let notifier = (!poll_only).then(|| {
            let (pending, combined, announced_at) = Default::default();
            Arc::new(Notifier { store: store.clone(), runtime, sender, pending, combined, announced_at })
        });
        let [due, woken, ended, schedules, starting] = Default::default();
        Self { due, woken, ended, schedules, starting, notifier }
    }

    pub fn wake_local(&self, Wakeup(bits): Wakeup) {
        let wakeups = [&self.due, &self.woken, &self.ended, &self.schedules, &self.starting].into_iter().enumerate();
        wakeups.filter(|(bit, _)| bits >> bit & 1 == 1).for_each(|(_, notify)| notify.notify_one());
    }

    /// Wakes this engine and every other worker.
    pub fn broadcast(&self, wakeup: Wakeup) {
        self.wake_local(wakeup);
        let Some(notifier) = &self.notifier else { return };
        notifier.combined.fetch_add(1, SeqCst);
        if notifier.pending.fetch_or(wakeup.0 | Notifier::SENDING, SeqCst) & Notifier::SENDING == 0 {
            notifier.runtime.spawn(notifier.clone().send());
        }
    }

    /// Tells the other workers of a start before it is sent, so that their claims travel while it commits. An engine that is writing or
    /// notifying already does not, since it keeps the workers polling anyway.
    pub fn announce_start(&self) {
        let Some(notifier) = self.notifier.as_ref().filter(|it| !it.store.is_under_load()) else { return };
        if renew(&mut notifier.announced_at.lock())
            && notifier.pending.compare_exchange(0, Wakeup::STARTING.0 | Notifier::SENDING, SeqCst, SeqCst).is_ok()
        {
            notifier.runtime.spawn(notifier.clone().send());
        }
    }

    /// Listens for other engines' wake-ups, and probes the connection whenever it has been quiet for this long. Never
    /// returns.
    pub async fn listen(&self, quiet: Duration) {
        let Some(Notifier { store, sender, .. }) = self.notifier.as_deref() else {
            return std::future::pending().await;
        };
        let mut backoff = Backoff::up_to(LONGEST_BACKOFF);
        loop {
            let on_notification = |payload: Option<&str>| match payload.map(|payload| payload.split_once(' ')) {
                // Whatever was sent while this engine was not listening has been lost.
                None => self.wake_local(Wakeup::ALL),
                Some(Some((bits, from))) if from != sender => self.wake_local(Wakeup(bits.parse().unwrap_or_default())),
                Some(_) => {}
            };
            let began = Instant::now();
            let Err(error) = store.listen(quiet, on_notification).await;
            if began.elapsed() > LONGEST_BACKOFF {
                backoff.reset();
            }
            store.report("listen for other engines", &error);
            backoff.wait().await;
        }
    }
}

impl Notifier {
    /// Set in `pending` while a task is running [`send`](Self::send).
    const SENDING: u8 = 1 << 7;

    async fn send(self: Arc<Self>) {
        while self.pending.compare_exchange(Self::SENDING, 0, SeqCst, SeqCst).is_err() {
            let bits = self.pending.swap(Self::SENDING, SeqCst) & !Self::SENDING;
            let pause = Duration::from_millis(self.combined.swap(0, SeqCst).clamp(PAUSE_MILLIS.0, PAUSE_MILLIS.1));
            if let Err(error) = self.store.notify(&format!("{bits} {}", self.sender)).await {
                tracing::debug!(%error, "could not notify the workers, which will poll");
            }
            // The wake-up that follows an announced start must not wait.
            if bits != Wakeup::STARTING.0 {
                tokio::time::sleep(pause).await;
            }
        }
    }
}
