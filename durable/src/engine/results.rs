//! Waiting for runs' results and for answers to requests. One task polls the database for all waiters, and runs only while there are any.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use crate::model::Answer;
use crate::store::{Backoff, RunState, Store, is_transient};
use crate::worker::Wakeups;

const WAITERS_PER_READ: usize = 1_000;

pub(super) struct Results {
    store: Arc<Store>,
    wakeups: Arc<Wakeups>,
    runtime: tokio::runtime::Handle,
    poll_interval: Duration,
    /// The waiters that the polling task has yet to pick up. `None` while that task is not running.
    new_waiters: Mutex<Option<Vec<Waiter>>>,
}

struct Waiter {
    id: String,
    wanted: Wanted,
    /// The polling task drops this without a reply if its read fails while the database answers.
    reply: oneshot::Sender<Found>,
}

#[derive(Clone, Copy)]
enum Wanted {
    /// The end of the run, if it is one of this workflow.
    End(&'static str),
    /// The answer to the request with this id.
    Answer(i64),
}

enum Found {
    End(Option<RunState>),
    Answer(Answer),
}

/// Reads what these waiters want, and gives it for each whose wait is over.
async fn read(store: &Store, waiters: &[(&str, Wanted)]) -> sqlx::Result<Vec<Option<Found>>> {
    let (mut ids, mut requests) = (Vec::new(), Vec::new());
    for (id, wanted) in waiters {
        match wanted {
            Wanted::End(_) => ids.push(*id),
            Wanted::Answer(request) => requests.push((*id, *request)),
        }
    }
    let (mut states, mut answers) = (HashMap::new(), HashMap::new());
    if !ids.is_empty() {
        states.extend(store.states(&ids, true).await?);
    }
    if !requests.is_empty() {
        answers.extend(store.answers(&requests).await?);
    }
    let mut places = 0..;
    let found = waiters.iter().map(|(id, wanted)| match wanted {
        Wanted::End(workflow) => {
            let state = states.get(*id);
            let is_over = state.is_none_or(|state| state.finished || state.stall.is_some() || state.name != *workflow);
            is_over.then(|| Found::End(state.cloned()))
        }
        Wanted::Answer(_) => answers.remove(&places.next()?).map(Found::Answer),
    });
    Ok(found.collect())
}

impl Results {
    pub fn new(store: Arc<Store>, wakeups: Arc<Wakeups>, poll_interval: Duration) -> Self {
        Self {
            store,
            wakeups,
            runtime: tokio::runtime::Handle::current(),
            poll_interval,
            new_waiters: Mutex::new(None),
        }
    }

    /// The run's state once it has finished or stalled, or at once if it is not a run of `workflow`.
    pub async fn wait(self: &Arc<Self>, id: &str, workflow: &'static str) -> sqlx::Result<Option<RunState>> {
        Ok(if let Found::End(state) = self.wait_for(id, Wanted::End(workflow)).await? { state } else { None })
    }

    /// What becomes of the run's request with this id.
    pub async fn answer_to(self: &Arc<Self>, id: &str, request: i64) -> sqlx::Result<Answer> {
        Ok(if let Found::Answer(it) = self.wait_for(id, Wanted::Answer(request)).await? {
            it
        } else {
            Answer::Finished
        })
    }

    async fn wait_for(self: &Arc<Self>, id: &str, wanted: Wanted) -> sqlx::Result<Found> {
        loop {
            let (reply, state) = oneshot::channel();
            let start_task = || {
                self.runtime.spawn(self.clone().poll());
                Vec::new()
            };
            self.new_waiters.lock().get_or_insert_with(start_task).push(Waiter { id: id.to_owned(), wanted, reply });
            self.wakeups.ended.notify_one();
            if let Ok(state) = state.await {
                return Ok(state);
            }
            // The shared read failed. A `sqlx::Error` cannot be cloned, so each waiter reads alone to get its own.
            let alone = [(id, wanted)];
            if let Some(Some(found)) = self.store.retry_through_outages(id, || read(&self.store, &alone)).await?.pop() {
                return Ok(found);
            }
            tokio::time::sleep(self.poll_interval).await;
        }
    }

    async fn poll(self: Arc<Self>) {
        let mut waiters: Vec<Waiter> = Vec::new();
        let mut idle = Backoff::up_to(self.poll_interval);
        let mut outage = Backoff::default();
        loop {
            // A waiter is answered only from a read that began after it arrived.
            waiters.retain(|waiter| !waiter.reply.is_closed());
            {
                let mut new_waiters = self.new_waiters.lock();
                waiters.extend(new_waiters.iter_mut().flat_map(std::mem::take));
                if waiters.is_empty() {
                    *new_waiters = None;
                    return;
                }
            }
            let began = Instant::now();
            let mut unread: Vec<Waiter> =
                waiters.extract_if(.., |waiter| !self.store.is_on_down_node(&waiter.id)).collect();
            while !unread.is_empty() {
                let mut page = unread.split_off(unread.len().saturating_sub(WAITERS_PER_READ));
                let is_away = self.answer(&mut page).await.is_err();
                waiters.append(&mut page);
                if is_away {
                    waiters.append(&mut unread);
                    outage.wait().await;
                } else {
                    outage.reset();
                }
            }
            // With many waiters, the task pauses for as long as the read took, up to the poll interval. So frequent
            // wake-ups keep a connection busy only about half the time.
            let earliest_next_read = Instant::now() + began.elapsed().min(self.poll_interval);
            tokio::select! {
                () = idle.wait() => {}
                () = self.wakeups.ended.notified() => idle.reset(),
            }
            if waiters.len() > 100 {
                sleep_until(earliest_next_read).await;
            }
        }
    }

    /// Reads these waiters' runs, and takes out the waiters that it answers. Fails if the database is away.
    async fn answer(&self, waiters: &mut Vec<Waiter>) -> sqlx::Result<()> {
        let wanted: Vec<_> = waiters.iter().map(|waiter| (waiter.id.as_str(), waiter.wanted)).collect();
        let found = match read(&self.store, &wanted).await {
            Ok(found) => found,
            Err(error) => {
                let ids: Vec<&str> = wanted.iter().map(|(id, _)| *id).collect();
                self.store.report("read the results that are awaited", &error);
                if is_transient(&error) && self.store.states(&ids, false).await.is_err() {
                    return Err(error);
                }
                // One result may be at fault, or all together too large.
                waiters.clear();
                return Ok(());
            }
        };
        for (waiter, found) in std::mem::take(waiters).into_iter().zip(found) {
            match found {
                Some(found) => drop(waiter.reply.send(found)),
                None => waiters.push(waiter),
            }
        }
        Ok(())
    }
}
