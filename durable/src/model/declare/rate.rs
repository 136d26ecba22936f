//! Rates, and the limits that steps draw on.

use std::time::Duration;

use super::check_count;
use crate::Error;
use crate::model::id;

/// A limit on how many events may happen in any window of a given length. They may all come at once: to space them out,
/// give a smaller number and a shorter period.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub(crate) most: u32,
    pub(crate) period: Duration,
}

impl Rate {
    /// How many it admits in a period.
    pub const fn most(&self) -> u32 {
        self.most
    }

    /// The length of its window.
    pub const fn period(&self) -> Duration {
        self.period
    }

    /// At most `most` in any `period`.
    pub const fn new(most: u32, period: Duration) -> Self {
        Self { most, period }
    }

    /// At most this many in any second.
    pub const fn per_second(most: u32) -> Self {
        Self::new(most, Duration::from_secs(1))
    }

    /// At most this many in any minute.
    pub const fn per_minute(most: u32) -> Self {
        Self::new(most, Duration::from_mins(1))
    }

    /// At most this many in any hour.
    pub const fn per_hour(most: u32) -> Self {
        Self::new(most, Duration::from_hours(1))
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        check_count("rate", Some(self.most))?;
        Error::if_zero("rate's period", Some(self.period))
    }
}

/// A limit, across all workers, on the attempts of every step that names it.
///
/// Each attempt takes a token, a retry too, and a replay takes none. A step that finds none waits as it would for
/// a backoff. Declaring the limit again replaces its rates.
///
/// ```no_run
/// # use durable::{Engine, Failure, Rate, RateLimit, step};
/// #[step(retries = 5, rate_limit = "mail", limit_key = tenant)]
/// async fn send_mail(tenant: &str, text: &str) -> Result<(), Failure> {
///     # Ok(())
///     // ..
/// }
///
/// # async fn example(engine: Engine) -> Result<(), durable::Error> {
/// engine.declare(RateLimit::new("mail").rate(Rate::per_second(50)).rate_per_key(Rate::per_hour(1_000))).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "a rate limit does nothing until it is declared"]
pub struct RateLimit {
    pub(crate) name: String,
    pub(crate) rate: Option<Rate>,
    pub(crate) rate_per_key: Option<Rate>,
}

impl RateLimit {
    /// The limit of this name, which lets everything through until it is given a rate.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), rate: None, rate_per_key: None }
    }

    /// The rate of all attempts together.
    pub fn rate(mut self, rate: Rate) -> Self {
        self.rate = Some(rate);
        self
    }

    /// The rate of the attempts that have one key: the step's `limit_key`, or else its run's.
    pub fn rate_per_key(mut self, rate: Rate) -> Self {
        self.rate_per_key = Some(rate);
        self
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        id::check_name("rate limit's name", &self.name)?;
        if self.name.starts_with('@') {
            return Err(Error::invalid("rate limit's name", "must not begin with `@`"));
        }
        self.rate.iter().chain(&self.rate_per_key).try_for_each(Rate::check)
    }
}
