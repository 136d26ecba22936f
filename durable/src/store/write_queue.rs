//! The writes that are waiting for a writer task, and which of them make the next batch.
//!
//! Each [`Kind`] of write takes statements of its own, and Postgres spends about as much on beginning a statement as on ten of its rows.
//! So under load a batch has only one kind. The runs of such a batch then tend to send their next writes together, and of one kind too.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{Mutex, mpsc, oneshot, watch};
use tokio::time::timeout;

use super::batch::Kind;
use super::{Write, WriteResult};

pub(super) const BATCH_ROWS: usize = 256;
/// Fewer queued writes than this go in one batch, whatever their kinds.
const FEW: usize = 8;
/// The fewest writes of one kind that are worth splitting between the two writer tasks.
const SPLIT_FROM: usize = 48;
/// The longest that a few starts or releases wait for the batch that is under way.
const LONGEST_WAIT: Duration = Duration::from_millis(4);

pub(super) type Request = (Arc<Write>, oneshot::Sender<WriteResult>);

pub(super) struct WriteQueue {
    waiting: Mutex<Waiting>,
    /// How many batches are under way.
    under_way: watch::Sender<usize>,
    /// Whether the latest batch had several writes, or overlapped with another.
    had_company: AtomicBool,
}

struct Waiting {
    incoming: mpsc::UnboundedReceiver<Request>,
    /// The oldest first.
    received: VecDeque<Request>,
}

impl WriteQueue {
    pub fn new(incoming: mpsc::UnboundedReceiver<Request>) -> Self {
        let waiting = Mutex::new(Waiting { incoming, received: VecDeque::new() });
        Self { waiting, under_way: watch::Sender::new(0), had_company: false.into() }
    }

    /// Takes the next batch, which the caller must [`end`](Self::end_batch). If `under_load`, or if more than one write is queued, it
    /// first yields to the other tasks that are ready to run for as long as they add writes. Returns `None` once the store has been dropped.
    pub async fn next_batch(&self, under_load: bool) -> Option<Vec<Request>> {
        let Waiting { incoming, received } = &mut *self.waiting.lock().await;
        if received.is_empty() {
            received.push_back(incoming.recv().await?);
        }
        // A statement that writes runs' rows costs the most to begin, because that table has many indexes.
        if received.len() + incoming.len() < FEW && received[0].0.kind() != Kind::Step {
            let _ = timeout(LONGEST_WAIT, self.under_way.subscribe().wait_for(|batches| *batches == 0)).await;
        }
        let mut seen = None;
        while (under_load || !incoming.is_empty()) && seen != Some(incoming.len()) && incoming.len() < BATCH_ROWS {
            seen = Some(incoming.len());
            tokio::task::yield_now().await;
        }
        let room = BATCH_ROWS - received.len();
        received.extend(std::iter::from_fn(|| incoming.try_recv().ok()).take(room));
        let is_other_idle = *self.under_way.borrow() == 0;
        self.under_way.send_modify(|batches| *batches += 1);
        Some(take_batch(received, |(write, _)| write.kind(), is_other_idle))
    }

    /// Notes that a batch of this many writes is over. Returns whether it had company.
    pub fn end_batch(&self, writes: usize) -> bool {
        let had_company = writes > 1 || *self.under_way.borrow() > 1;
        self.had_company.store(had_company, Relaxed);
        self.under_way.send_modify(|batches| *batches -= 1);
        had_company
    }

    pub fn is_under_load(&self) -> bool {
        self.had_company.load(Relaxed) || *self.under_way.borrow() > 0
    }
}

/// The batch always has the oldest write, so no kind can keep another waiting for long.
fn take_batch<R>(received: &mut VecDeque<R>, kind: impl Fn(&R) -> Kind, is_other_idle: bool) -> Vec<R> {
    let only = received.front().map(&kind).filter(|_| received.len() >= FEW);
    let (mut batch, left): (Vec<R>, Vec<R>) =
        received.drain(..).partition(|it| only.is_none_or(|only| kind(it) == only));
    // If one writer task took all the runs, the other would stay idle for good.
    if is_other_idle && left.is_empty() && batch.len() >= SPLIT_FROM {
        received.extend(batch.drain(batch.len() / 2..));
    }
    received.extend(left);
    batch
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The batches in which writes go, each of which is a letter for its kind.
    fn batches(writes: &str, is_other_idle: bool) -> Vec<String> {
        let kind = |letter: &char| match letter {
            'a' | 'A' => Kind::Start,
            's' => Kind::Step,
            _ => Kind::Release,
        };
        let mut received: VecDeque<char> = writes.chars().collect();
        let next = || (!received.is_empty()).then(|| String::from_iter(take_batch(&mut received, kind, is_other_idle)));
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn a_few_writes_share_a_batch_and_many_go_by_kind_with_the_oldest_first() {
        assert_eq!(batches("assrs", true), ["assrs"]);
        assert_eq!(batches("Assrsssrssa", true), ["Aa", "sssssss", "rr"]);
    }

    #[test]
    fn many_writes_of_one_kind_are_split_only_for_a_writer_that_would_have_none() {
        let (half, all) = ("s".repeat(32), "s".repeat(64));
        assert_eq!(batches(&all, true), [&*half, &*half]);
        assert_eq!(batches(&all, false), [&*all]);
        assert_eq!(batches(&format!("{all}r"), true), [&*all, "r"]);
    }
}
