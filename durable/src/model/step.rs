//! The options of a step's annotation.

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

/// A tx step's isolation level.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Isolation {
    ReadCommitted,
    RepeatableRead,
    Serializable,
}

/// What a step's annotation says about the runs that are already past it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Late {
    Unsaid,
    Skip,
    Run,
}

/// A step's annotation.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct StepSpec {
    pub name: &'static str,
    pub retries: u32,
    /// The shortest and the longest wait between attempts.
    pub backoff: (Duration, Duration),
    /// The shortest and the longest wait between looks, if the step polls.
    pub poll: Option<(Duration, Duration)>,
    pub timeout: Option<Duration>,
    /// How long an attempt may go without a heartbeat.
    pub heartbeat: Option<Duration>,
    pub at_most_once: bool,
    /// The most calls in one call of the body, if that takes a slice of them.
    pub batch: Option<usize>,
    pub rate_limit: Option<&'static str>,
    /// `None` for a plain step.
    pub isolation: Option<Isolation>,
    pub late: Late,
}

/// The options of one call of a step.
#[derive(Clone)]
pub(crate) enum Spec {
    Annotated(&'static StepSpec),
    /// Some were computed for this call. With them comes the reason why they cannot work, if there is one.
    Computed(Arc<(StepSpec, Option<String>)>),
}

impl Spec {
    pub fn problem(&self) -> Option<&str> {
        if let Self::Computed(computed) = self { computed.1.as_deref() } else { None }
    }
}

impl Deref for Spec {
    type Target = StepSpec;

    fn deref(&self) -> &StepSpec {
        match self {
            Self::Annotated(spec) => spec,
            Self::Computed(computed) => &computed.0,
        }
    }
}

impl StepSpec {
    /// The wait after this attempt fails.
    pub(crate) fn backoff_after(&self, attempt: u32) -> Duration {
        nth_wait(self.backoff, attempt)
    }

    /// The wait after this many looks have found nothing. `None` if the step does not poll.
    pub(crate) fn interval_after(&self, looks: u64) -> Option<Duration> {
        self.poll.map(|range| nth_wait(range, u32::try_from(looks).unwrap_or(u32::MAX)))
    }
}

/// A wait in this range, counting from 1. It doubles each time, and is spread over a third of its length so that runs which
/// began to wait together do not return together.
fn nth_wait((shortest, longest): (Duration, Duration), number: u32) -> Duration {
    let doubled = shortest.as_secs_f64() * f64::from(number.saturating_sub(1)).exp2();
    let most = (doubled * 1.5).min(longest.as_secs_f64());
    Duration::from_secs_f64(most * (1.0 - fastrand::f64() / 3.0)).clamp(shortest, longest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waits(backoff: (u64, u64), attempt: u32) -> (f64, f64) {
        let backoff = (Duration::from_secs(backoff.0), Duration::from_secs(backoff.1));
        fastrand::seed(1);
        let waits = (0..5000).map(|_| nth_wait(backoff, attempt).as_secs_f64());
        let (least, most) = waits.fold((f64::MAX, 0.0), |(least, most), wait| (wait.min(least), wait.max(most)));
        ((least * 10.0).round() / 10.0, (most * 10.0).round() / 10.0)
    }

    #[test]
    fn backoff_doubles_with_jitter_and_stays_in_its_range() {
        assert_eq!(waits((1, 60), 1), (1.0, 1.5));
        assert_eq!(waits((1, 60), 4), (8.0, 12.0));
        assert_eq!(waits((1, 60), u32::MAX), (40.0, 60.0));
        assert_eq!(waits((5, 5), 3), (5.0, 5.0));
    }
}
