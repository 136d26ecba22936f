//! Matching the operations that wait with the messages and deadlines that end their waits.
//!
//! Times are the database's, in microseconds. The time advances here only when the inbox is read, so a wait cannot time
//! out without a check for a message that was sent just before its deadline.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;

use crate::FailureKind;
use crate::model::{CANCEL, CHILD, Content, Message, TERMINATE};

/// The first name that sorts after all those that begin with [`CHILD`].
const AFTER_CHILD: &str = "@child;";

/// What an operation waits for. With neither a message nor a deadline, only a cancellation ends the wait.
#[derive(Clone, Default)]
pub(crate) struct Wait {
    /// The name of the message to take.
    pub message: Option<String>,
    pub deadline: Option<i64>,
}

/// A cancellation, and the waits that it ends.
pub(crate) struct Cancellation<W> {
    pub message: Message,
    pub waiters: Vec<W>,
    /// False if this cancellation has already ended other waits.
    pub is_first: bool,
}

/// The waits and the unread messages of one pass. Operations are identified by a `u64` that rises in the order of their
/// calls, and `W` is what the caller gets back when a wait ends.
pub(crate) struct Waits<W> {
    waiting: BTreeMap<u64, (Wait, W)>,
    by_name: BTreeMap<String, BTreeSet<u64>>,
    timers: BTreeSet<(i64, u64)>,
    /// The unread messages, by name and then in the order of sending. Of each name's signals, it has only the first.
    inbox: BTreeMap<String, BTreeMap<i64, Message>>,
    /// The names of which the database may have more signals than `inbox` has.
    partly_read: Vec<String>,
    /// The message names that have gained a waiter or a message since they were last matched.
    names_to_match: BTreeSet<String>,
    /// The engine's own messages that the database would return again, because the pass has not acknowledged them.
    unacknowledged: BTreeSet<i64>,
    /// The database's time when the inbox was last read.
    read_at: i64,
    /// The cancellation that the run has recorded.
    cancellation: Option<Message>,
    /// The operations that wait for the cancellation to be recorded as their failure too: steps that have stopped because they saw
    /// it, and the operations of branches that it had not reached.
    stopped: BTreeSet<u64>,
}

impl<W> Default for Waits<W> {
    fn default() -> Self {
        let (waiting, by_name, timers, inbox, partly_read, names_to_match, unacknowledged, cancellation, stopped) =
            Default::default();
        Self {
            waiting,
            by_name,
            timers,
            inbox,
            partly_read,
            names_to_match,
            unacknowledged,
            read_at: i64::MIN,
            cancellation,
            stopped,
        }
    }
}

impl<W> Waits<W> {
    pub fn add(&mut self, op: u64, wait: Wait, waiter: W) {
        if let Some(name) = &wait.message {
            self.by_name.entry(name.clone()).or_default().insert(op);
            self.names_to_match.insert(name.clone());
        }
        self.timers.extend(wait.deadline.map(|deadline| (deadline, op)));
        self.waiting.insert(op, (wait, waiter));
    }

    pub fn add_stopped(&mut self, op: u64, wait: Wait, waiter: W) {
        self.stopped.insert(op);
        self.add(op, wait, waiter);
    }

    /// Has this cancellation, which is recorded, end every wait that `may_end` accepts.
    pub fn stop_all(&mut self, cancellation: Message, may_end: impl Fn(&W) -> bool) {
        self.cancellation = Some(cancellation);
        self.stopped.extend(self.waiting.iter().filter(|(_, (_, waiter))| may_end(waiter)).map(|(op, _)| *op));
    }

    /// Whether [`cancel`](Self::cancel) will end this operation's wait.
    pub fn is_to_be_cancelled(&self, op: u64, may_end: impl Fn(&W) -> bool) -> bool {
        self.stopped.contains(&op) || self.is_cancelling() && self.waiting.get(&op).is_some_and(|(_, it)| may_end(it))
    }

    fn is_from_cancelled_child(&self, name: &str) -> bool {
        let first = self.inbox.get(name).filter(|_| name.starts_with(CHILD)).and_then(|all| all.values().next());
        first.and_then(|it| it.content.as_ref()).and_then(Content::failure_kind) == Some(FailureKind::ChildCancelled)
    }

    pub fn remove(&mut self, op: u64) -> Option<W> {
        self.stopped.remove(&op);
        let (wait, waiter) = self.waiting.remove(&op)?;
        if let Some(name) = &wait.message
            && self.by_name.get_mut(name).is_some_and(|ops| ops.remove(&op) && ops.is_empty())
        {
            self.by_name.remove(name);
        }
        wait.deadline.map(|deadline| self.timers.remove(&(deadline, op)));
        Some(waiter)
    }

    pub fn add_messages(&mut self, messages: Vec<Message>) {
        for message in messages {
            self.names_to_match.insert(message.name.clone());
            self.unacknowledged.extend((!message.is_signal()).then_some(message.id));
            self.inbox.entry(message.name.clone()).or_default().insert(message.id, message);
        }
    }

    /// What a read of the inbox can leave out: the ids of the engine's own messages that have come since the last, and the
    /// names of the signals that are still here.
    pub fn begin_read(&mut self) -> (Vec<i64>, Vec<String>) {
        let signals = outside(&self.inbox, "@", "A").map(|(name, _)| name.clone()).collect();
        (std::mem::take(&mut self.unacknowledged).into_iter().collect(), signals)
    }

    /// Adds the messages that were read at this time. The read took up to `of_a_name` signals of each name, and none of
    /// those in `left_out`.
    pub fn finish_read(&mut self, messages: Vec<Message>, read_at: i64, of_a_name: usize, left_out: Vec<String>) {
        let mut counts = HashMap::<&str, usize>::new();
        messages.iter().filter(|it| it.is_signal()).for_each(|signal| *counts.entry(&signal.name).or_default() += 1);
        (self.read_at, self.partly_read) = (read_at, left_out);
        self.partly_read
            .extend(counts.into_iter().filter(|(_, count)| *count >= of_a_name).map(|(name, _)| name.to_owned()));
        self.add_messages(messages);
    }

    /// Whether a wait may have its signal in the database. No wait may end until the inbox has been read again, since that
    /// signal may have come first.
    pub fn needs_more_signals(&self) -> bool {
        self.partly_read.iter().any(|name| self.by_name.contains_key(name) && !self.inbox.contains_key(name))
    }

    /// Ends the waits whose message has come or whose deadline has passed, in the order that those happened. `most` is
    /// a rough limit on how many.
    ///
    /// A run's cancellation can end its children before the run has recorded it. A wait that `may_cancel` accepts is then left
    /// to get the cancellation, and not the child's failure.
    pub fn end_ready(&mut self, most: usize, may_cancel: impl Fn(&W) -> bool) -> Vec<(W, Option<Message>)> {
        let mut ended = Vec::new();
        while ended.len() < most
            && let Some(name) = self.names_to_match.pop_first()
        {
            let mut after = Bound::Unbounded;
            while self.inbox.contains_key(&name)
                && let Some(&op) = self.by_name.get(&name).and_then(|ops| ops.range((after, Bound::Unbounded)).next())
            {
                after = Bound::Excluded(op);
                if self.is_to_be_cancelled(op, &may_cancel) && self.is_from_cancelled_child(&name) {
                    continue;
                }
                let deadline = self.waiting.get(&op).and_then(|(wait, _)| wait.deadline);
                if let Some(message) = self.take(&name, deadline.unwrap_or(i64::MAX)) {
                    ended.extend(self.remove(op).map(|waiter| (message.sent_at, waiter, Some(message))));
                }
            }
        }
        while self.names_to_match.is_empty()
            && ended.len() < most
            && !self.needs_more_signals()
            && let Some(&(deadline, op)) = self.timers.first().filter(|(deadline, _)| *deadline <= self.read_at)
        {
            ended.extend(self.remove(op).map(|waiter| (deadline, waiter, None)));
        }
        ended.sort_by_key(|(at, _, message)| (*at, message.as_ref().map_or(i64::MAX, |message| message.id)));
        ended.into_iter().map(|(_, waiter, message)| (waiter, message)).collect()
    }

    /// Takes the first message with this name that was sent no later than `sent_by`.
    fn take(&mut self, name: &str, sent_by: i64) -> Option<Message> {
        let messages = self.inbox.get_mut(name)?;
        let id = messages.values().find(|message| message.sent_at <= sent_by)?.id;
        let taken = messages.remove(&id);
        if messages.is_empty() {
            self.inbox.remove(name);
        }
        self.unacknowledged.remove(&id);
        taken
    }

    /// When the earliest cancellation takes effect. That can be in the future, because a run's deadline is stored as a
    /// cancellation that is sent at that time.
    fn cancellation_at(&self) -> Option<i64> {
        self.inbox.get(CANCEL)?.values().map(|message| message.sent_at).min()
    }

    pub fn is_cancelling(&self) -> bool {
        self.cancellation_at().is_some_and(|at| at <= self.read_at)
    }

    pub fn has_child_results(&self) -> bool {
        self.names_to_match.range(CHILD.to_owned()..).next().is_some_and(|name| name.starts_with(CHILD))
    }

    pub fn is_terminating(&self) -> bool {
        self.inbox.contains_key(TERMINATE)
    }

    /// If a cancellation is due, ends every wait that `may_end` accepts. A step that stops later is given the same
    /// cancellation, so the run is cancelled once, whichever of these failures the workflow sees.
    pub fn cancel(&mut self, may_end: impl Fn(&W) -> bool) -> Option<Cancellation<W>> {
        let ops: Vec<u64> = if self.is_cancelling() {
            self.waiting.iter().filter(|(_, (_, waiter))| may_end(waiter)).map(|(op, _)| *op).collect()
        } else {
            self.stopped.iter().copied().collect()
        };
        ops.first()?;
        let is_first = self.is_cancelling();
        if is_first {
            self.cancellation = self.take(CANCEL, self.read_at);
            self.inbox.remove(CANCEL);
        }
        let message = self.cancellation.clone()?;
        Some(Cancellation { message, waiters: ops.into_iter().filter_map(|op| self.remove(op)).collect(), is_first })
    }

    /// When the inbox must next be read, even if no message is sent.
    pub fn next_deadline(&self) -> Option<i64> {
        let cancellation = self.cancellation_at().filter(|at| *at > self.read_at);
        self.timers.first().map(|(deadline, _)| *deadline).into_iter().chain(cancellation).min()
    }

    /// Up to `most` of the waits, in the order of their calls, and whether they name every message that is awaited. Waits for
    /// signals and times are chosen before those for children, and a step's backoff only if there is no other.
    pub fn some(&self, most: usize) -> (Vec<&(Wait, W)>, bool) {
        let signals = outside(&self.by_name, CHILD, AFTER_CHILD).flat_map(|(_, ops)| ops.first());
        let children = self.by_name.range(CHILD.to_owned()..AFTER_CHILD.to_owned()).flat_map(|(_, ops)| ops);
        let mut ops = BTreeSet::new();
        for op in signals.chain(self.timers.iter().map(|(_, op)| op)).chain(children) {
            if ops.insert(op) && ops.len() == most {
                break;
            }
        }
        if ops.is_empty() {
            ops.extend(self.waiting.keys().next());
        }
        let waits: Vec<_> = ops.into_iter().filter_map(|op| self.waiting.get(op)).collect();
        let is_listed = |name: &String| waits.iter().any(|(wait, _)| wait.message.as_ref() == Some(name));
        let is_complete = self.by_name.keys().all(is_listed);
        (waits, is_complete)
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn expects_messages(&self) -> bool {
        !self.by_name.is_empty()
    }
}

/// The entries whose names sort before `from`, or from `until` on.
fn outside<'m, V>(
    map: &'m BTreeMap<String, V>,
    from: &str,
    until: &str,
) -> impl Iterator<Item = (&'m String, &'m V)> + use<'m, V> {
    map.range(..from.to_owned()).chain(map.range(until.to_owned()..))
}
