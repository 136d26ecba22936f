//! The writes that are waiting for a writer task, and which of them make the next batch.
//!
//! Each [`Kind`] of write takes statements of its own, and Postgres spends about as much on beginning a statement as on ten of its rows.
//! So under load a batch has only one kind. The runs of such a batch then tend to send their next writes together, and of one kind too.
//! The few that fall out of step with the others are held back briefly, so that they join a larger batch again.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::batch::Kind;
use super::yield_while_growing;

pub(super) const BATCH_ROWS: usize = 256;
/// Fewer queued writes than this go in one batch, whatever their kinds.
const FEW: usize = 8;
/// The fewest writes of one kind that are worth splitting between the two writer tasks.
const SPLIT_FROM: usize = 48;
/// The longest that a write is held back while a writer task is free.
const LONGEST_WAIT: Duration = Duration::from_millis(4);

pub(super) struct WriteQueue<W> {
    state: Mutex<State<W>>,
    /// Wakes the writer task that has `gathering`.
    changed: Notify,
    gathering: tokio::sync::Mutex<()>,
}

struct State<W> {
    /// The writes of each kind, the oldest first, each with the time at which it is overdue.
    waiting: [VecDeque<(Instant, W)>; Kind::ALL.len()],
    /// How many writes are in the batches that are under way.
    under_way: usize,
    /// Whether the latest batch had several writes, or overlapped with another.
    had_company: bool,
    is_closed: bool,
}

impl<W> WriteQueue<W> {
    pub fn new() -> Self {
        Self { state: Mutex::new(State::new()), changed: Notify::new(), gathering: tokio::sync::Mutex::new(()) }
    }

    /// Drops the write if the queue is closed.
    pub fn push(&self, kind: Kind, write: W) {
        let mut state = self.state.lock();
        if state.is_closed {
            return;
        }
        state.waiting[kind as usize].push_back((Instant::now() + LONGEST_WAIT, write));
        if state.len() == 1 || state.is_worth_sending(kind) {
            drop(state);
            self.changed.notify_one();
        }
    }

    /// Waits for the next batch, which the caller must [`end`](Self::end_batch). Returns `None` once the queue is closed.
    pub async fn next_batch(&self) -> Option<Vec<W>> {
        let _gathering = self.gathering.lock().await;
        loop {
            if self.state.lock().has_company() {
                yield_while_growing(|| self.state.lock().len(), BATCH_ROWS).await;
            }
            let overdue_at = {
                let mut state = self.state.lock();
                match state.take_batch(Instant::now()) {
                    None if state.is_closed => return None,
                    None => state.oldest().map(|(at, _)| at),
                    batch => return batch,
                }
            };
            match overdue_at {
                Some(at) => drop(timeout_at(at, self.changed.notified()).await),
                None => self.changed.notified().await,
            }
        }
    }

    /// Notes that a batch of this many writes is over.
    pub fn end_batch(&self, writes: usize) {
        let mut state = self.state.lock();
        state.had_company = state.under_way > 1;
        state.under_way -= writes;
        if state.len() > 0 {
            self.changed.notify_one();
        }
    }

    /// Drops the writes that are waiting.
    pub fn close(&self) {
        let mut state = self.state.lock();
        (state.is_closed, state.waiting) = (true, Default::default());
        self.changed.notify_one();
    }

    pub fn is_under_load(&self) -> bool {
        let state = self.state.lock();
        state.had_company || state.under_way > 0
    }
}

impl<W> State<W> {
    fn new() -> Self {
        Self { waiting: Default::default(), under_way: 0, had_company: false, is_closed: false }
    }

    fn len(&self) -> usize {
        self.waiting.iter().map(VecDeque::len).sum()
    }

    /// A write that is alone on an idle engine must not wait even for other tasks.
    fn has_company(&self) -> bool {
        self.had_company || self.len() > 1
    }

    fn count(&self, kind: Kind) -> usize {
        self.waiting[kind as usize].len()
    }

    fn oldest(&self) -> Option<(Instant, Kind)> {
        let front = |kind: Kind| self.waiting[kind as usize].front().map(|(at, _)| (*at, kind));
        Kind::ALL.into_iter().filter_map(front).min_by_key(|(at, _)| *at)
    }

    /// Beside a batch that is under way, another must have half as many writes. A statement that writes runs' rows costs the most to
    /// begin, because that table has many indexes, so it also needs more than a few.
    fn is_worth_sending(&self, kind: Kind) -> bool {
        let least = if self.under_way == 0 || kind == Kind::Step { 1 } else { FEW };
        self.count(kind) >= least.max(self.under_way / 2)
    }

    /// The kind that has an overdue write goes first, so none can keep another waiting for long. Otherwise it is the most numerous.
    fn take_batch(&mut self, now: Instant) -> Option<Vec<W>> {
        let overdue = self.oldest().filter(|(at, _)| *at <= now).map(|(_, kind)| kind);
        let worthy = Kind::ALL.into_iter().filter(|kind| self.is_worth_sending(*kind));
        let kind = overdue.or(worthy.max_by_key(|kind| self.count(*kind)))?;
        let batch: Vec<W> = if self.len() < FEW {
            self.waiting.iter_mut().flat_map(|writes| writes.drain(..)).map(|(_, write)| write).collect()
        } else {
            let count = self.count(kind);
            // If one writer task took nearly all the runs, the other would stay idle for good.
            let is_split = self.under_way == 0 && count >= SPLIT_FROM && self.len() - count < count / 4;
            let size = if is_split { count / 2 } else { count };
            self.waiting[kind as usize].drain(..size.min(BATCH_ROWS)).map(|(_, write)| write).collect()
        };
        self.under_way += batch.len();
        Some(batch)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    /// Each letter is a write of a start, a step or a release. The first is overdue after the shortest time.
    fn waiting(writes: &str, under_way: usize, now: Instant) -> State<char> {
        let mut state = State { under_way, ..State::new() };
        for (letter, place) in writes.chars().zip(1..) {
            let kind = match letter {
                'a' => Kind::Start,
                's' => Kind::Step,
                _ => Kind::Release,
            };
            state.waiting[kind as usize].push_back((now + LONGEST_WAIT * place, letter));
        }
        state
    }

    /// The batches that go after this time, while one with this many writes is under way.
    fn batches(writes: &str, under_way: usize, after: Duration) -> Vec<String> {
        let now = Instant::now();
        let mut state = waiting(writes, under_way, now);
        std::iter::from_fn(|| state.take_batch(now + after)).map(String::from_iter).collect()
    }

    const AT_ONCE: Duration = Duration::ZERO;

    #[test]
    fn a_few_writes_share_a_batch_and_many_go_by_kind_with_the_most_numerous_first() {
        assert_eq!(batches("assrs", 0, AT_ONCE), ["asssr"]);
        let (starts, steps) = ("a".repeat(8), "s".repeat(12));
        assert_eq!(batches(&format!("{starts}{steps}"), 0, AT_ONCE), [steps, starts]);
    }

    #[test]
    fn a_small_batch_waits_for_a_large_one_until_it_is_overdue() {
        let steps = "s".repeat(10);
        assert_eq!(batches(&steps, 20, AT_ONCE), [&*steps]);
        assert_eq!(batches(&steps, 22, AT_ONCE), [""; 0]);
        assert_eq!(batches(&steps, 22, LONGEST_WAIT), [&*steps]);
    }

    #[test]
    fn beside_a_lone_write_a_step_goes_at_once_and_a_start_or_a_release_waits() {
        assert_eq!(["s", "a", "r"].map(|write| batches(write, 1, AT_ONCE).len()), [1, 0, 0]);
    }

    #[test]
    fn an_overdue_write_goes_before_any_number_of_another_kind() {
        assert_eq!(batches(&format!("r{}", "s".repeat(1000)), 0, LONGEST_WAIT)[0], "r");
    }

    #[test]
    fn many_writes_of_one_kind_are_split_only_for_a_writer_that_would_have_none() {
        let sizes =
            |writes: &str, under_way| Vec::from_iter(batches(writes, under_way, AT_ONCE).iter().map(String::len));
        let steps = "s".repeat(64);
        assert_eq!(sizes(&steps, 0), [32, 32]);
        assert_eq!(sizes(&steps, 1), [64]);
        assert_eq!(sizes(&format!("{steps}r"), 0), [32, 32]);
        assert_eq!(sizes(&format!("{steps}{}", "r".repeat(32)), 0), [64, 32]);
        assert_eq!(sizes(&"s".repeat(600), 0)[0], BATCH_ROWS);
    }

    #[tokio::test]
    async fn a_write_that_is_held_back_goes_although_the_batch_under_way_never_ends() {
        let queue = WriteQueue::new();
        queue.push(Kind::Start, 1);
        assert_eq!(queue.next_batch().await, Some(vec![1]));
        let (second, ()) = tokio::join!(queue.next_batch(), async { queue.push(Kind::Start, 2) });
        assert_eq!(second, Some(vec![2]));
    }

    #[tokio::test]
    async fn closing_ends_both_writers_and_drops_the_writes() {
        let queue = WriteQueue::new();
        let close = async {
            queue.push(Kind::Step, 1);
            queue.close();
            queue.push(Kind::Step, 2);
        };
        assert_eq!(tokio::join!(biased; queue.next_batch(), queue.next_batch(), close), (None, None, ()));
        assert_eq!(queue.next_batch().now_or_never(), Some(None));
    }
}
