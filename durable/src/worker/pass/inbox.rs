//! Reading a run's inbox, and recording the ends of its waits.

use std::time::Duration;

use tokio::time::Instant;

use super::{Done, Pass};
use crate::model::text::storable;
use crate::model::{CHILD, Content, Message, Release};
use crate::replay::{Cancellation, Outcome, PendingRecord, Request};
use crate::round_trip::secret::lack_of_key;
use crate::store::{InboxRead, StepWrite, Write};
use crate::worker::Wakeup;
use crate::{Failure, FailureKind};

/// A wait, how it ended, and the message that ended it.
type Ended = (Request, Content, Option<i64>);

impl Pass<'_> {
    pub(super) async fn read_inbox(&self) -> Result<(), Done> {
        let (store, run) = (&self.worker.store, &self.run);
        let (is_first, (received, in_memory)) = (!self.activity.lock().has_read_inbox, run.replay.begin_read());
        let read = InboxRead { is_first, received, in_memory };
        let inbox = store.read_inbox(&run.fence, &read).await.map_err(|gave_up| self.give_up(gave_up))?;
        run.replay.finish_read(inbox.messages, inbox.read_at, read.signals_of_a_name(), read.in_memory);
        let activity = &mut *self.activity.lock();
        self.woken.send_if_modified(|()| inbox.wakes > activity.wakes_seen);
        (activity.clock, activity.wakes_seen, activity.has_read_inbox) =
            (Some((inbox.read_at, Instant::now())), inbox.wakes, true);
        Ok(())
    }

    pub(super) async fn write_pending_record(&self, record: PendingRecord) -> Result<(), Done> {
        let (store, run) = (&self.worker.store, &self.run);
        match record {
            PendingRecord::ReturnMessages(taken) => {
                let unread = self.retry("give back a message", || store.return_messages(&run.fence, &taken)).await?;
                run.replay.add_messages(unread);
                Ok(())
            }
            PendingRecord::NoteDropped(dropped) => {
                self.retry("refuse a dropped request", || store.note_dropped(&run.fence, &dropped)).await?;
                self.worker.wakeups.ended.notify_one();
                Ok(())
            }
            PendingRecord::Cancel(Cancellation { message, waiters: requests, is_first }) => {
                let failure = message.content.unwrap_or_else(|| Content::Error(Failure::cancelled().to_json().into()));
                // Assign the numbers before the first await. Otherwise a later outcome could be delivered first, and
                // let a branch begin a wait that this cancellation has missed.
                let outcomes =
                    self.assign_numbers(requests.into_iter().map(|it| (it, failure.clone(), Some(message.id))));
                // Cancel the children before recording the cancellation. After a crash in between, the next pass
                // cancels them again; in the other order, it would never cancel them.
                if is_first {
                    self.end_children(true).await?;
                }
                self.record(outcomes).await
            }
            PendingRecord::EndWaits(waits) => {
                let mut ended = Vec::new();
                for (request, message) in waits {
                    match message {
                        Some(message) => ended.extend(self.accept_message(request, message).await?),
                        None => ended.push(expired(request)),
                    }
                }
                self.record(self.assign_numbers(ended)).await
            }
        }
    }

    /// Returns one of the run's unfinished attached children, and first cancels them all if `cancels` is set.
    async fn end_children(&self, cancels: bool) -> Result<Option<String>, Done> {
        let end = || self.worker.store.end_children(&self.run.fence, cancels);
        let unfinished = self.retry("cancel the run's children", end).await?.ok_or_else(|| self.mark_lost())?;
        if cancels && unfinished.is_some() {
            self.worker.wakeups.broadcast(Wakeup::WOKEN);
        }
        Ok(unfinished)
    }

    /// Finds out whether the children that a failing workflow waits for have ended. `wakes` is the run's wake counter before this
    /// look, so a child that ends during it brings another.
    pub(super) async fn look_at_children(&self, wakes: i64, is_first: bool) -> Result<(), Done> {
        self.run.replay.note_look_at_children(wakes, self.end_children(is_first).await?);
        Ok(())
    }

    /// The end of a run that has recorded nothing, if it or its parent was cancelled before it began.
    pub(super) async fn end_before_start(&self) -> Option<Release> {
        if !self.run.is_child && !self.run.replay.wait_summary().is_cancelling {
            return None;
        }
        let read = || self.worker.store.cancellation_before_start(&self.run.fence);
        Some(Release::Cancelled(self.retry("look for a cancellation", read).await.ok()??.into()))
    }

    /// Fetches and checks the content of the message that ends a wait. Returns `None` if the content is missing or does
    /// not decode, in which case the wait goes on.
    async fn accept_message(&self, request: Request, message: Message) -> Result<Option<Ended>, Done> {
        let (store, run) = (&self.worker.store, &self.run);
        let content = match message.content {
            Some(content) => Some(content),
            None => self.retry("read a message", || store.payload(&run.fence, message.id)).await?,
        };
        // A child's result is not checked here. One that does not decode is recorded, and stalls the run as a
        // step's result would.
        let checked = content.as_ref().and_then(Content::output).filter(|_| !message.name.starts_with(CHILD));
        match (checked.map_or(Ok(()), request.accepts), content) {
            (Ok(()), Some(content)) => return Ok(Some((request, content, Some(message.id)))),
            (Ok(()), None) => {}
            // The message is not at fault, and a worker with the key can read it.
            (Err(why), _) if lack_of_key(&why).is_some() => {
                run.replay.mismatch(&format!("the message for {:?} cannot be read: {why}. Then resume", request.key));
                return Err(Done);
            }
            (Err(why), _) => {
                tracing::warn!(signal = ?message.name, ?why, "a signal's payload does not decode, and is set aside");
                let why = storable(&why);
                self.retry("set a message aside", || store.reject(&run.fence, message.id, &why)).await?;
                self.worker.wakeups.ended.notify_one();
            }
        }
        run.replay.wait(request.task.wait().cloned().unwrap_or_default(), request);
        Ok(None)
    }

    fn assign_numbers(&self, ended: impl IntoIterator<Item = Ended>) -> Vec<(Request, Outcome)> {
        let with_number = |(request, content, message): Ended| {
            let number = self.run.replay.assign_number(request.op);
            (request, Outcome { number, content, message })
        };
        ended.into_iter().map(with_number).collect()
    }

    /// Writes the outcomes' checkpoints and marks their messages as received, in one transaction.
    async fn record(&self, outcomes: Vec<(Request, Outcome)>) -> Result<(), Done> {
        let run = &self.run;
        let writes = outcomes.iter().map(|(request, outcome)| Write::Checkpoint {
            step: StepWrite {
                fence: run.fence.clone(),
                key: request.key.clone(),
                attempt: request.retrying.failed_attempts.saturating_add(1),
                took: Duration::ZERO,
                seen: request.seen,
                timing: request.timing,
            },
            number: Some(outcome.number),
            content: outcome.content.clone(),
            fingerprint: request.fingerprint,
            message: outcome.message,
            child: None,
        });
        let recorded =
            self.worker.store.record_together(&run.fence, "record the end of a wait", writes.collect()).await;
        let duplicates = recorded.map_err(|gave_up| self.give_up(gave_up))?;
        for ((request, outcome), duplicate) in outcomes.into_iter().zip(duplicates) {
            // A duplicate is either this same write, repeated after its reply was lost, or a value that was supplied for
            // a step.
            if duplicate { self.adopt(&request, outcome.number).await? } else { run.resolve(&request, outcome) }
        }
        Ok(())
    }

    /// Makes an existing checkpoint the operation's outcome, and gives it this number if it has none.
    pub async fn adopt(&self, request: &Request, number: i64) -> Result<(), Done> {
        let (store, run) = (&self.worker.store, &self.run);
        let found = self.retry("adopt a checkpoint", || store.adopt(&run.fence, &request.key, number, request.seen));
        let found = found.await?.ok_or_else(|| self.mark_lost())?;
        run.resolve(request, Outcome { number, content: found.content, message: found.message });
        Ok(())
    }
}

/// The outcome of a wait that has reached its deadline: a sleep succeeds, and a receive times out.
fn expired(request: Request) -> Ended {
    let content = match request.task.wait().and_then(|wait| wait.message.as_ref()) {
        Some(_) => Content::Error(Failure::new(FailureKind::Timeout, "no signal came in time").to_json().into()),
        None => Content::Output("null".into()),
    };
    (request, content, None)
}
