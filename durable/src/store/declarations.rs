//! Storing what applications declare.

use super::Store;
use crate::model::Encoding;
use crate::model::declare::Kind;
use crate::{Declaration, Error};

impl Store {
    /// Stores a declaration that has been validated, replacing any of the same kind and name.
    pub async fn declare(&self, Declaration(kind): &Declaration, encoding: &Encoding) -> Result<(), Error> {
        Ok(match kind {
            Kind::Queue(queue) => self.retry_briefly(|| self.declare_queue(queue)).await,
            Kind::RateLimit(limit) => self.retry_briefly(|| self.declare_rate_limit(limit)).await,
            Kind::Schedule(schedule) => {
                let (timing, input) = schedule.check(encoding)?;
                let next = timing.after(self.retry_briefly(|| self.now()).await?);
                self.retry_briefly(|| self.declare_schedule(schedule, &timing, &input, next)).await
            }
        }?)
    }
}
