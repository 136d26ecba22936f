//! Moving the database's clock.

use std::time::{Duration, SystemTime};

use super::Kit;
use crate::Error;
use crate::model::{micros, micros_of};
use crate::store::Backoff;
use crate::worker::Wakeup;

impl Kit {
    /// Lets this much time pass for sleeps, signals' timeouts, backoffs, polls, deadlines, rate limits and schedules.
    ///
    /// It stops at each moment when something is due, and lets the engine [`settle`](Self::settle) there, so three
    /// sleeps of a day in a row end within three days. Between stops the clock runs on at its usual pace, which a
    /// step's own `timeout` always goes by.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn advance(&self, time: Duration) -> Result<(), Error> {
        let (store, mut left) = (self.engine.store(), micros(time));
        loop {
            let next = self.settled().await?;
            if left == 0 {
                return Ok(());
            }
            let by = next.map_or(left, |next| next.clamp(0, left));
            store.move_test_clock(by).await?;
            left -= by;
        }
    }

    /// Sets the clock, without waiting for anything. Use it to begin at a known time, or to pass a deadline while a
    /// step is still running. Going forward is as if all workers had been down.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn jump_to(&self, time: impl Into<SystemTime>) -> Result<(), Error> {
        let store = self.engine.store();
        store.move_test_clock(micros_of(time.into()) - store.now().await?).await?;
        self.engine.wakeups().wake_local(Wakeup::ALL);
        Ok(())
    }

    /// The time by that clock.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn now(&self) -> Result<SystemTime, Error> {
        Ok(SystemTime::UNIX_EPOCH + Duration::from_micros(self.engine.store().now().await?.unsigned_abs()))
    }

    /// Waits until every run has finished, stalled, or has to wait. That includes waiting for steps under way.
    ///
    /// # Errors
    ///
    /// If the database fails.
    pub async fn settle(&self) -> Result<(), Error> {
        self.settled().await.map(drop)
    }

    /// Waits until the worker has nothing to do, and returns the microseconds until something is next due.
    async fn settled(&self) -> Result<Option<i64>, Error> {
        let (store, mut backoff) = (self.engine.store(), Backoff::up_to(Duration::from_millis(10)));
        loop {
            match store
                .retry_briefly(|| store.test_idleness(&self.worker.registry().names, self.worker.queues()))
                .await?
            {
                (true, next) => return Ok(next),
                (false, _) => self.engine.wakeups().wake_local(Wakeup::ALL),
            }
            backoff.wait().await;
        }
    }
}
