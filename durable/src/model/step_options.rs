//! The options of a step that are known only when it is called.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use super::duration::parse_duration;
use super::{Spec, StepSpec};

const CENTURY: Duration = Duration::from_secs(100 * 366 * 86_400);

/// Options that take the place of those in a step's annotation, for [`Ctx::with_options`](crate::Ctx::with_options).
///
/// They are not recorded, so they may come from configuration and differ between workers. One that cannot work, such as a timeout of
/// zero, stalls the run before the step begins.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct StepOptions {
    retries: Option<u32>,
    backoff: Option<(Duration, Duration)>,
    poll: Option<(Duration, Duration)>,
    timeout: Option<Duration>,
    heartbeat: Option<Duration>,
    problem: Option<String>,
}

impl StepOptions {
    /// Options that change nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many more attempts may follow a failed one. The step's owned arguments must be `Clone`, unless this is zero. A step
    /// that is `at_most_once` ignores any other number.
    pub fn retries(mut self, retries: u32) -> Self {
        // Attempts are numbered with a Postgres `integer`.
        self.retries = Some(retries.min(i32::MAX.unsigned_abs()));
        self
    }

    /// The wait between attempts: a range of `Duration`s to double through, one `Duration`, or text such as `"1s..1m"`.
    pub fn backoff(mut self, waits: impl Waits) -> Self {
        self.backoff = self.checked("backoff", waits.waits().and_then(check_range));
        self
    }

    /// How long one attempt may take: a `Duration`, or text such as `"20s"`.
    pub fn timeout(mut self, timeout: impl Length) -> Self {
        self.timeout = self.checked("timeout", timeout.length().and_then(check));
        self
    }

    #[doc(hidden)]
    pub fn __poll(mut self, waits: impl Waits) -> Self {
        self.poll = self.checked("poll", waits.waits().and_then(check_range));
        self
    }

    #[doc(hidden)]
    pub fn __heartbeat(mut self, silence: impl Length) -> Self {
        self.heartbeat = self.checked("heartbeat", silence.length().and_then(check));
        self
    }

    fn checked<T>(&mut self, option: &str, value: Result<T, String>) -> Option<T> {
        value.map_err(|why| self.problem = Some(format!("its `{option}` {why}"))).ok()
    }

    /// Only its own annotation knows whether an at-most-once step may be retried.
    pub(crate) fn without_more_retries(self) -> Self {
        Self { retries: self.retries.filter(|retries| *retries == 0), ..self }
    }

    /// These options, and those of `others` that these leave unset.
    pub(crate) fn or(self, others: &Self) -> Self {
        Self {
            retries: self.retries.or(others.retries),
            backoff: self.backoff.or(others.backoff),
            poll: self.poll.or(others.poll),
            timeout: self.timeout.or(others.timeout),
            heartbeat: self.heartbeat.or(others.heartbeat),
            problem: self.problem.or_else(|| others.problem.clone()),
        }
    }

    /// The options of a call of the step with this annotation. `can_repeat` says whether its arguments allow a second attempt.
    pub(crate) fn applied_to(self, annotated: &StepSpec, can_repeat: bool) -> Spec {
        let spec = StepSpec {
            retries: self.retries.unwrap_or(annotated.retries),
            backoff: self.backoff.unwrap_or(annotated.backoff),
            poll: self.poll.or(annotated.poll),
            timeout: self.timeout.or(annotated.timeout),
            heartbeat: self.heartbeat.or(annotated.heartbeat),
            ..*annotated
        };
        let not_clone = || "it is given `retries`, and one of its owned arguments is not `Clone`".to_owned();
        let problem = self.problem.or_else(|| (spec.retries > 0 && !can_repeat).then(not_clone));
        Spec::Computed(Arc::new((spec, problem)))
    }
}

fn check(length: Duration) -> Result<Duration, String> {
    let is_valid = !length.is_zero() && length <= CENTURY;
    if is_valid { Ok(length) } else { Err(format!("is {length:?}, and must be more than zero and at most 100 years")) }
}

fn check_range((shortest, longest): (Duration, Duration)) -> Result<(Duration, Duration), String> {
    if shortest > longest {
        return Err(format!("is {shortest:?}..{longest:?}, and the shorter wait must come first"));
    }
    Ok((check(shortest)?, check(longest)?))
}

/// A length of time, as an option may give it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a length of time",
    label = "expected a `std::time::Duration`, or text such as \"20s\""
)]
pub trait Length {
    /// The error is fit to follow the option's name.
    fn length(&self) -> Result<Duration, String>;
}

/// The shortest and the longest of a series of waits, as an option may give them.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a wait or a range of waits",
    label = "expected a `std::time::Duration`, a range of them, or text such as \"1s..1m\""
)]
pub trait Waits {
    /// The error is fit to follow the option's name.
    fn waits(&self) -> Result<(Duration, Duration), String>;
}

impl Length for Duration {
    fn length(&self) -> Result<Duration, String> {
        Ok(*self)
    }
}

impl Length for str {
    fn length(&self) -> Result<Duration, String> {
        parse_duration(self.trim()).map_err(|_| format!("has {self:?}, which is not a duration such as \"20s\""))
    }
}

impl Length for String {
    fn length(&self) -> Result<Duration, String> {
        self.as_str().length()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Length + ?Sized> Length for &T {
    fn length(&self) -> Result<Duration, String> {
        T::length(self)
    }
}

impl Waits for Duration {
    fn waits(&self) -> Result<(Duration, Duration), String> {
        Ok((*self, *self))
    }
}

impl Waits for Range<Duration> {
    fn waits(&self) -> Result<(Duration, Duration), String> {
        Ok((self.start, self.end))
    }
}

impl Waits for RangeInclusive<Duration> {
    fn waits(&self) -> Result<(Duration, Duration), String> {
        Ok((*self.start(), *self.end()))
    }
}

impl Waits for str {
    fn waits(&self) -> Result<(Duration, Duration), String> {
        let (shortest, longest) = self.split_once("..").unwrap_or((self, self));
        Ok((shortest.length()?, longest.length()?))
    }
}

impl Waits for String {
    fn waits(&self) -> Result<(Duration, Duration), String> {
        self.as_str().waits()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Waits + ?Sized> Waits for &T {
    fn waits(&self) -> Result<(Duration, Duration), String> {
        T::waits(self)
    }
}
