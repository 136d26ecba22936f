//! Reading the progress that a run publishes.

use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};

use super::Handle;
use crate::store::{Backoff, Published};
use crate::{Error, Topic, Workflow};

/// One value that a run has published.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Update<T> {
    /// What was published.
    pub value: T,
    /// Pass this to [`Handle::follow`] to go on after this update. Cursors rise, with gaps.
    pub cursor: u64,
    /// The key of the step that published it, or of the workflow's own record of doing so.
    pub key: String,
    /// The number of the step's attempt, or `None` if the workflow published it.
    pub attempt: Option<u32>,
    /// How many values this execution of the step had published on the topic before.
    pub sequence: u64,
    /// The step is running again, after a failure or a crash: discard what it published on this topic before.
    pub restarts: bool,
}

impl<W: Workflow> Handle<W> {
    /// The value that the run last published on this topic.
    ///
    /// # Errors
    ///
    /// If there is no such run, or the value does not decode.
    pub async fn latest<T>(&self, topic: Topic<T>) -> Result<Option<Update<T>>, Error> {
        self.check("latest")?;
        let (_, mut rows) = self.read(topic.name, None).await?;
        rows.pop().map(|row| self.update(topic, row)).transpose()
    }

    /// Everything that the run publishes on this topic after the cursor, which is 0 for the beginning, in order
    /// and with nothing missed. The stream holds no connection while it waits, lasts through an outage, and
    /// ends when the run has finished. A stalled run's stream waits for it to be resumed.
    pub fn follow<T: Send + 'static>(
        &self,
        topic: Topic<T>,
        cursor: u64,
    ) -> BoxStream<'static, Result<Update<T>, Error>> {
        let start = (self.clone(), i64::try_from(cursor).unwrap_or(i64::MAX));
        let pages = stream::try_unfold(start, move |(run, cursor)| async move {
            run.check("follow")?;
            let mut backoff = Backoff::up_to(run.engine.client.poll_interval);
            loop {
                let (finished, rows) = run.read(topic.name, Some(cursor)).await?;
                match rows.last() {
                    Some(&(last, ..)) => {
                        let updates: Vec<_> = rows.into_iter().map(|row| run.update(topic, row)).collect();
                        return Ok::<_, Error>(Some((stream::iter(updates), (run, last))));
                    }
                    None if finished => return Ok(None),
                    None => {}
                }
                backoff.wait().await;
            }
        });
        pages.try_flatten().boxed()
    }

    /// Reads the updates, and returns them with whether the run had finished before they were read. If it had, no more
    /// can follow. A stream, which has a cursor, lasts through an outage.
    async fn read(&self, topic: &'static str, after: Option<i64>) -> Result<(bool, Vec<Published>), Error> {
        let (store, id) = (self.engine.store(), self.id());
        let read = || async move {
            let state = store.states(&[id], false).await?.pop().map(|(_, state)| state);
            Ok((state, store.updates(id, topic, after).await?))
        };
        let (state, updates) = match after {
            Some(_) => store.retry_through_outages(id, read).await,
            None => store.retry_briefly(read).await,
        }?;
        Ok((self.of_this_workflow(state)?.finished, updates))
    }

    fn update<T>(&self, topic: Topic<T>, row: Published) -> Result<Update<T>, Error> {
        let (place, json, key, attempt, sequence, restarts) = row;
        let value = self.engine.encoding().decode(self.id(), topic.codec, &json)?;
        let (cursor, attempt, sequence) =
            (place.unsigned_abs(), attempt.map(i32::cast_unsigned), sequence.unsigned_abs());
        Ok(Update { value, cursor, key, attempt, sequence, restarts })
    }
}
