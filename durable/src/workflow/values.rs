//! Small recorded facts: the time, new ids, patches, progress and tags.

use std::fmt::Display;
use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use uuid::Uuid;

use super::{Ctx, Step};
use crate::model::tags;
use crate::replay::{Task, record_name};
use crate::round_trip::Codec;
use crate::{Failure, Refusal, RoundTrip, Topic};

impl Ctx<'_> {
    /// The database's time when a pass first got here, to the microsecond. It costs a checkpoint.
    pub async fn now(&mut self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_micros(self.value("@now", Task::Now).await)
    }

    /// The tick that a [`Schedule`](crate::Schedule) started this run for, however late the run began. `None` if no
    /// schedule started it.
    pub fn scheduled_for(&self) -> Option<SystemTime> {
        self.run.scheduled_for.map(|tick| SystemTime::UNIX_EPOCH + Duration::from_micros(tick.unsigned_abs()))
    }

    /// A random UUID, the same on every replay. It costs a checkpoint.
    pub async fn uuid(&mut self) -> Uuid {
        self.value("@uuid", Task::Uuid).await
    }

    /// Whether this run takes the new side of a change to the workflow's code.
    ///
    /// It is false for a run whose history already goes past the first call with this name, and true for all
    /// others, on every replay and at every call. When no run of the first kind is left, remove the old side and
    /// then the call.
    ///
    /// ```
    /// # use durable::{Ctx, Failure, step, workflow};
    /// # #[step] async fn screen() -> Result<(), Failure> { Ok(()) }
    /// # #[step] async fn charge() -> Result<(), Failure> { Ok(()) }
    /// #[workflow]
    /// async fn order(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    ///     if cx.patched("screen-first").await {
    ///         screen(cx).await?; // too late for the runs that have been charged
    ///     }
    ///     charge(cx).await
    /// }
    /// ```
    pub async fn patched(&mut self, name: &str) -> bool {
        let name = record_name("patch", name);
        // Each branch records the patch before acting on it, since another branch's record may never commit.
        self.run.replay.is_patched(self.keys.path(), &name)
            && (self.keys.has_used(&name) || self.value(&name, Task::Patch(true)).await)
    }

    /// Like [`patched`](Self::patched), for a change inside a loop: each call has its own answer. It is false in the run's
    /// past, where its history already goes on beyond the call, and true from where the run stands. Each call costs a
    /// checkpoint.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use durable::{Ctx, Failure, step, workflow};
    /// # #[step] async fn bill(month: u32) -> Result<(), Failure> { Ok(()) }
    /// # #[step] async fn charge_fee(month: u32) -> Result<(), Failure> { Ok(()) }
    /// #[workflow]
    /// async fn subscription(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    ///     for month in 1..=12 {
    ///         bill(cx, month).await?;
    ///         if cx.patched_from_here("fee").await {
    ///             charge_fee(cx, month).await?; // not for the months that are over
    ///         }
    ///         cx.sleep("month", Duration::from_secs(30 * 86_400)).await?;
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub async fn patched_from_here(&mut self, name: &str) -> bool {
        let is_new = !self.run.replay.is_in_the_past(self.keys.path());
        self.value(&record_name("patch_from", name), Task::Patch(is_new)).await
    }

    /// Publishes progress, once however often the run is replayed. Readers get the values in the order of the calls,
    /// whichever branches make them. A step can publish through its [`Attempt`](crate::Attempt::publish). A value that
    /// cannot be stored stalls the run.
    pub async fn publish<T>(&mut self, topic: Topic<T>, value: T) {
        let value = self.encode(topic.codec, value, || format!("a value for topic {:?}", topic.name)).await;
        self.value(&record_name("publish", topic.name), Task::Publish { topic: topic.name, value: value.into() }).await
    }

    /// Sets a tag, by which the run can be found, in place of any value that it had. It is set once however often the run is
    /// replayed, and in the order of the calls, whichever branches make them. Each call costs a checkpoint.
    ///
    /// ```
    /// # use durable::{Ctx, Failure, step, workflow};
    /// # #[step] async fn pack() -> Result<(), Failure> { Ok(()) }
    /// #[workflow]
    /// async fn order(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    ///     pack(cx).await?;
    ///     cx.tag("stage", "packed").await;
    ///     Ok(())
    /// }
    /// ```
    ///
    /// A tag that is past [the limits](crate::Start::tag) stalls the run.
    pub fn tag(&mut self, key: &str, value: impl Display) -> impl Future<Output = ()> + Send {
        let (key, value) = (Arc::<str>::from(key), Arc::<str>::from(value.to_string()));
        async move {
            if let Err(why) = tags::check(&key, &value) {
                self.run.replay.stall(&format!("a tag cannot be set: {why}. Change the workflow, then resume"));
                return pending().await;
            }
            self.value::<serde_json::Value>(&record_name("tag", &key), Task::Tag { key, value }).await;
        }
    }

    pub(super) async fn perform<T: RoundTrip>(&mut self, name: &str, task: Task) -> Result<T, Failure> {
        Step::new(self, name, task, Codec::new(), None).outcome().await
    }

    /// Performs a task that cannot fail, because a cancellation leaves it alone.
    async fn value<T: RoundTrip>(&mut self, name: &str, task: Task) -> T {
        match self.perform(name, task).await {
            Ok(value) => return value,
            Err(failure) => self.run.replay.stall(&format!("`{name}` is recorded with a failure, {failure:?}")),
        }
        pending().await
    }

    /// Encodes a value that the workflow is about to send somewhere. If the value cannot be stored, the run stalls and
    /// the future never resolves.
    pub(super) fn encode<T, D: FnOnce() -> String>(
        &self,
        codec: Codec<T>,
        value: T,
        what: D,
    ) -> impl Future<Output = String> + use<T, D> {
        self.or_stall((codec.encode)(&value, self.run.environment.encoding.size_limit), what)
    }

    /// The same for a value that has been encoded already.
    pub(super) fn or_stall<J, D: FnOnce() -> String>(
        &self,
        encoded: Result<J, Refusal>,
        what: D,
    ) -> impl Future<Output = J> + use<J, D> {
        let encoded = encoded.map_err(|refusal| {
            self.run.replay.stall(&format!("{} cannot be stored: {refusal}. Change the workflow, then resume", what()));
        });
        async move {
            match encoded {
                Ok(json) => json,
                Err(()) => pending().await,
            }
        }
    }
}
