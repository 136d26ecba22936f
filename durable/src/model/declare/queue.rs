//! A queue's limits.

use super::{Rate, check_count};
use crate::Error;
use crate::model::id;

/// The limits of a queue, across all workers. A queue that has none need not be declared.
///
/// Declaring it again replaces all its limits, at once, and leaves it paused if it is. Runs that are under way
/// count against a new limit, and are not stopped by it.
///
/// ```no_run
/// # use durable::{Ctx, Engine, Failure, Queue, Rate, workflow};
/// # #[workflow] async fn export(cx: &mut Ctx<'_>) -> Result<(), Failure> { Ok(()) }
/// # async fn example(engine: Engine) -> Result<(), durable::Error> {
/// engine.declare(Queue::new("exports").concurrency(20).concurrency_per_key(2).rate(Rate::per_minute(100))).await?;
/// export::start(&engine, "export-7").queue("exports").limit_key("acme").await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "a queue's limits do nothing until they are declared"]
pub struct Queue {
    pub(crate) name: String,
    pub(crate) concurrency: Option<u32>,
    pub(crate) concurrency_per_key: Option<u32>,
    pub(crate) rate: Option<Rate>,
    pub(crate) rate_per_key: Option<Rate>,
    pub(crate) keeps_slots: bool,
}

impl Queue {
    /// The queue of this name, with no limits.
    pub fn new(name: impl Into<String>) -> Self {
        let (concurrency, concurrency_per_key, rate, rate_per_key, keeps_slots) = Default::default();
        Self { name: name.into(), concurrency, concurrency_per_key, rate, rate_per_key, keeps_slots }
    }

    /// How many of its runs may be running at once.
    pub fn concurrency(mut self, runs: u32) -> Self {
        self.concurrency = Some(runs);
        self
    }

    /// The same for its runs that have one [`limit_key`](crate::Start::limit_key).
    pub fn concurrency_per_key(mut self, runs: u32) -> Self {
        self.concurrency_per_key = Some(runs);
        self
    }

    /// How often its runs may begin. A run that goes on after a wait or a crash does not count again.
    pub fn rate(mut self, rate: Rate) -> Self {
        self.rate = Some(rate);
        self
    }

    /// The same for its runs that have one [`limit_key`](crate::Start::limit_key).
    pub fn rate_per_key(mut self, rate: Rate) -> Self {
        self.rate_per_key = Some(rate);
        self
    }

    /// Makes a run count against the concurrency limits from when it begins until it finishes: while it waits or is
    /// stalled, and through crashes. With `concurrency_per_key(1)`, that is one run at a time for each account.
    ///
    /// Its attached descendants in the same queue and under the same key run under its slot, and need no token to
    /// begin. A run that had begun before this was declared keeps a slot from the next time that it is claimed.
    pub fn keep_slots(mut self) -> Self {
        self.keeps_slots = true;
        self
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        id::check_name("queue name", &self.name)?;
        check_count("queue's concurrency", self.concurrency)?;
        check_count("queue's concurrency per key", self.concurrency_per_key)?;
        if self.keeps_slots && self.concurrency.or(self.concurrency_per_key).is_none() {
            return Err(Error::invalid(
                "queue",
                "has no slots to keep: give it a `concurrency` or `concurrency_per_key`",
            ));
        }
        self.rate.iter().chain(&self.rate_per_key).try_for_each(Rate::check)
    }
}
