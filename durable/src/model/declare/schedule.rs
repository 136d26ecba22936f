//! A schedule, as it is declared.

use std::fmt;
use std::time::Duration;

use super::Timing;
use crate::model::placement::{Placement, placement_methods};
use crate::model::{Encoding, context, id};
use crate::round_trip::Codec;
use crate::{Error, Refusal, RoundTrip};

/// Encodes a value as JSON, given the engine's size limit. That and the engine's keys are not known until the schedule is declared.
type Encode = Box<dyn Fn(usize) -> Result<String, Refusal> + Send + Sync>;

/// Runs of a workflow at set times, from the workflow's `schedule`. Give it a [`cron`](Self::cron) expression or an
/// interval, and declare it.
///
/// It is stored under its name, so every process may declare it. Declaring it again replaces everything but a
/// pause, and loses no tick if the timing and the zone are the same. Each tick gets one run, however many workers
/// there are, with the id `<name>@<the tick in RFC 3339>`.
///
/// ```no_run
/// # use durable::{Ctx, Engine, Failure, Overlap, workflow};
/// #[workflow]
/// async fn report(cx: &mut Ctx<'_>, region: String) -> Result<(), Failure> {
///     let tick = cx.scheduled_for();
///     # Ok(())
///     // ..
/// }
///
/// # async fn example(engine: Engine) -> Result<(), durable::Error> {
/// let nightly = report::schedule("nightly-report", "emea".to_owned());
/// engine.declare(nightly.cron("30 2 * * mon-fri").zone("Europe/Berlin").overlap(Overlap::Skip)).await?;
/// # Ok(()) }
/// ```
#[must_use = "a schedule does nothing until it is declared"]
pub struct Schedule {
    pub(crate) name: String,
    pub(crate) workflow: &'static str,
    input: Encode,
    context: Option<Encode>,
    timing: Option<String>,
    zone: Option<String>,
    pub(crate) missed: Missed,
    pub(crate) grace: Duration,
    pub(crate) overlap: Overlap,
    pub(crate) placement: Placement,
    pub(crate) deadline: Option<Duration>,
}

/// What becomes of ticks that could not begin on time, because no worker was up or an earlier run was in the way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Missed {
    /// They get no run, except the last if it is within the schedule's [`grace`](Schedule::grace).
    Skip,
    /// The last of them gets a run.
    #[default]
    Latest,
    /// Each gets a run, oldest first.
    All,
}

/// What becomes of a tick when a run of its schedule has not finished. With any but `Allow`, a schedule's runs
/// are under way one at a time, including those of a trigger or a backfill.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Overlap {
    /// It gets a run all the same.
    #[default]
    Allow,
    /// It gets no run.
    Skip,
    /// It waits for that run to finish. [`Missed`] says what becomes of ticks that pile up meanwhile.
    Wait,
    /// It cancels that run, and then waits in the same way. It does not cancel the runs that begin while it waits, such as
    /// the rest of a backfill.
    Cancel,
}

/// The names under which policies are stored.
macro_rules! stored_as {
    ($policy:ident { $($variant:ident = $name:literal),* }) => {
        impl $policy {
            pub(crate) fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            pub(crate) fn parse(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }
        }
    };
}
stored_as!(Missed { Skip = "skip", Latest = "latest", All = "all" });
stored_as!(Overlap { Allow = "allow", Skip = "skip", Wait = "wait", Cancel = "cancel" });

impl Schedule {
    pub(crate) fn new<I: Send + 'static>(name: String, workflow: &'static str, input: I, codec: Codec<I>) -> Self {
        let input = parking_lot::Mutex::new(input);
        Self {
            name,
            workflow,
            input: Box::new(move |size_limit| (codec.encode)(&input.lock(), size_limit)),
            context: None,
            timing: None,
            zone: None,
            missed: Missed::default(),
            grace: Duration::from_mins(1),
            overlap: Overlap::default(),
            placement: Placement::default(),
            deadline: None,
        }
    }

    /// Ticks at the times of a cron expression: five fields, or six with the seconds first, or a word such as
    /// `@daily`. `@every 90s` is the same as [`every`](Self::every).
    pub fn cron(mut self, expression: impl Into<String>) -> Self {
        self.timing = Some(expression.into());
        self
    }

    /// Ticks at each multiple of this interval since the start of 1970 in UTC. It must be a second or more.
    pub fn every(self, interval: Duration) -> Self {
        self.cron(format!("@every {}", humantime::format_duration(interval)))
    }

    /// The IANA time zone of the cron expression, such as `America/New_York`. The default is UTC.
    pub fn zone(mut self, name: impl Into<String>) -> Self {
        self.zone = Some(name.into());
        self
    }

    /// The default is [`Missed::Latest`].
    pub fn missed(mut self, policy: Missed) -> Self {
        self.missed = policy;
        self
    }

    /// How late a tick may be and still get a run under [`Missed::Skip`]. The default is a minute, and the least
    /// is a second.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }

    /// The default is [`Overlap::Allow`].
    pub fn overlap(mut self, policy: Overlap) -> Self {
        self.overlap = policy;
        self
    }

    /// Cancels each run if it has not finished this long after it was queued.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = Some(deadline);
        self
    }

    placement_methods!();

    /// Gives each run a [context](crate::Start::context).
    pub fn context<C: RoundTrip + Send + Sync + 'static>(mut self, context: C) -> Self {
        self.context = Some(Box::new(move |_| context::encode(&context)));
        self
    }

    /// Validates the schedule, and returns its parsed timing and its input as JSON.
    pub(crate) fn check(&self, encoding: &Encoding) -> Result<(Timing, String), Error> {
        id::check_name("schedule's name", &self.name)?;
        let invalid = |problem: &str| Error::invalid("schedule", format!("{:?} {problem}", self.name));
        self.placement.check()?;
        Error::if_zero("deadline", self.deadline)?;
        if self.grace < Duration::from_secs(1) {
            return Err(invalid("has a grace of under a second"));
        }
        let timing = self.timing.as_deref().ok_or_else(|| invalid("has no timing: give it `cron` or `every`"))?;
        let timing = Timing::parse(timing, self.zone.as_deref().unwrap_or("UTC")).map_err(|why| invalid(&why))?;
        let input = encoding.with(format_args!("input of schedule {:?}", self.name), &self.input)?;
        let context = self.context.as_ref();
        let context = context.map(|encode| encoding.with(format_args!("context of schedule {:?}", self.name), encode));
        Ok((timing, context::join(input, context.transpose()?.as_deref())))
    }

    /// What is stored under the schedule's name, with the defaults filled in, for comparing two schedules.
    pub(super) fn settings(&self, encoding: &Encoding) -> Result<impl PartialEq, Error> {
        let Self {
            name: _,
            input: _,
            context: _,
            timing: _,
            zone: _,
            workflow,
            missed,
            grace,
            overlap,
            placement,
            deadline,
        } = self;
        let (timing, input) = self.check(encoding)?;
        let input = encoding.keys.comparable(&input).into_owned();
        // Two equal maps may list their entries in different orders.
        let input = serde_json::from_str::<serde_json::Value>(&input).map_err(|_| input);
        let placement = (placement.queue(), &placement.limit_key, placement.priority());
        Ok((timing.zone().to_owned(), timing.text, workflow, input, missed, grace, overlap, placement, deadline))
    }
}

impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut schedule = f.debug_struct("Schedule");
        schedule.field("name", &self.name).field("workflow", &self.workflow).field("timing", &self.timing);
        schedule.finish_non_exhaustive()
    }
}
