//! The heartbeats by which a long step shows that it is alive, and says how far it has got.

use std::any::type_name;
use std::sync::Arc;

use super::blocked::Writing;
use super::{ActiveRun, Attempt};
use crate::model::Stall;
use crate::round_trip;
use crate::store::{GaveUp, Write};
use crate::{Failure, RoundTrip};

const LARGEST_CURSOR: usize = 64 << 10;

impl Attempt {
    /// Says that the step is alive, and saves a cursor from which a later attempt can go on. It returns when that has committed, so
    /// call it for each batch of work rather than for each row.
    ///
    /// ```
    /// # use durable::{Attempt, Failure, step};
    /// # async fn copy_page(_: u64) -> Result<bool, Failure> { Ok(false) }
    /// #[step(heartbeat = "30s", retries = 10)]
    /// async fn copy_all(#[attempt] attempt: &Attempt) -> Result<u64, Failure> {
    ///     let mut page: u64 = attempt.last_heartbeat()?.unwrap_or(0);
    ///     while copy_page(page).await? {
    ///         page += 1;
    ///         attempt.heartbeat(page).await?;
    ///     }
    ///     Ok(page)
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If the run has been [cancelled](Self::cancelled), though the cursor is still saved. If the cursor cannot be stored or exceeds
    /// 64 KiB. In a tx step, whose work a rollback would take back from under the cursor.
    pub fn heartbeat<C: RoundTrip>(&self, cursor: C) -> impl Future<Output = Result<(), Failure>> + Send + use<'_, C> {
        let cursor = self.encode(|_| round_trip::encode(&cursor, LARGEST_CURSOR));
        async move {
            let cursor =
                cursor.map_err(|why| Failure::permanent(format!("a heartbeat's cursor cannot be stored: {why}")))?;
            if self.execution.is_tx {
                return Err(Failure::permanent(
                    "a tx step cannot send a heartbeat, since a rollback would not take it back",
                ));
            }
            if let Some(run) = &self.run {
                self.write_heartbeat(run, cursor.into()).await;
            }
            if self.is_cancelled() { Err(Failure::cancelled()) } else { Ok(()) }
        }
    }

    async fn write_heartbeat(&self, run: &ActiveRun, cursor: Arc<str>) {
        let _writing = self.execution.blocked.as_ref().map(|blocked| Writing::begin(blocked, true));
        let write = Write::heartbeat(self.execution.step_write(run, &self.key, self.seen), &cursor);
        run.cursors.lock().insert(self.key.clone(), cursor);
        match run.environment.store.record(&run.fence, "record a heartbeat", write).await {
            Ok(_) => {}
            Err(GaveUp::Lost) => self.wait_to_be_dropped().await,
            // The step goes on, so that its result is still recorded.
            Err(GaveUp::Stalled { stall, .. }) => run.replay.stall_as(stall),
        }
    }

    /// The cursor that an earlier attempt at this step last gave to [`heartbeat`](Self::heartbeat), on any worker. An attempt that a
    /// crash cut short counts, and so does one from before the run was retried.
    ///
    /// # Errors
    ///
    /// If it does not decode as `C`. Return that failure, and the run stalls without the step having failed.
    pub fn last_heartbeat<C: RoundTrip>(&self) -> Result<Option<C>, Failure> {
        let Some((run, json)) = self.run.as_ref().zip(self.cursor.as_ref()) else { return Ok(None) };
        run.environment.encoding.keys.apply(|| round_trip::decode(json)).map(Some).map_err(|why| {
            Failure::stalling(Stall::mismatch(&format!(
                "the last heartbeat of step {:?} does not decode as `{}`: {why}. Make the type accept it",
                self.key,
                type_name::<C>()
            )))
        })
    }
}
