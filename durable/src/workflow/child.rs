//! Child workflows, and continuing as new.

use std::fmt;
use std::future::pending;
use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::{Ctx, Step};
use crate::model::placement::{Placement, placement_methods};
use crate::model::tags::{Tags, tag_method};
use crate::model::{CANCEL, CHILD, NewChild, Outgoing, ParentLink, context};
use crate::replay::{Task, Wait};
use crate::round_trip::Codec;
use crate::{Failure, Refusal, RoundTrip, Workflow};

/// A child that is about to be started, from a workflow's `child`. Await it for the child's result.
///
/// A child is a run of its own, on any worker that knows its workflow. There is exactly one for each call,
/// however often the parent is replayed. A parent that waits for it holds no slot.
///
/// Unless it is [`detach`](Self::detach)ed, a child is cancelled when its parent is cancelled or ends, and
/// terminated when its parent is. One that is started on a [`shielded`](Ctx::shielded) branch is only terminated. Its failure reaches the parent as it is, except that a child which was
/// cancelled or terminated gives [`FailureKind::ChildCancelled`](crate::FailureKind::ChildCancelled).
///
/// ```
/// # use durable::{Ctx, Failure, workflow};
/// #[workflow]
/// async fn factorial(cx: &mut Ctx<'_>, n: u64) -> Result<u64, Failure> {
///     Ok(if n == 0 { 1 } else { n * factorial::child(cx, n - 1).await? })
/// }
/// ```
#[must_use = "no child is started until this is awaited"]
pub struct StartChild<'a, 'run, W: Workflow> {
    cx: &'a mut Ctx<'run>,
    input: W::Input,
    placement: Placement,
    tags: Tags,
    /// `None` for the parent's.
    context: Option<Result<String, Refusal>>,
}

/// A child that has been started, from [`StartChild::start`].
#[must_use = "a child that is not awaited is cancelled when its parent ends; `detach` it to let it outlive the parent"]
pub struct Child<W> {
    id: String,
    workflow: PhantomData<fn() -> W>,
}

impl<'a, 'run, W: Workflow> StartChild<'a, 'run, W> {
    pub(crate) fn new(cx: &'a mut Ctx<'run>, input: W::Input) -> Self {
        Self { cx, input, placement: Placement::default(), tags: Tags::default(), context: None }
    }

    placement_methods!();
    tag_method!(tags);

    /// Gives the child this [context](crate::Start::context) in place of the parent's.
    pub fn context<C: RoundTrip>(mut self, context: C) -> Self {
        self.context = Some(context::encode(&context));
        self
    }

    /// Starts the child, and leaves waiting for it until later.
    ///
    /// # Errors
    ///
    /// If the parent is cancelled, or the queue's name, the limit key or a tag is not valid. An input or a context that cannot be stored
    /// stalls the parent.
    pub async fn start(self) -> Result<Child<W>, Failure> {
        let link = if self.cx.shielded { ParentLink::Shielded } else { ParentLink::Attached };
        Ok(Child { id: self.start_as(link).await?, workflow: PhantomData })
    }

    /// Starts a child that lives on its own, and returns its id.
    ///
    /// # Errors
    ///
    /// As for [`start`](Self::start).
    pub async fn detach(self) -> Result<String, Failure> {
        self.start_as(ParentLink::Detached).await
    }

    async fn start_as(self, link: ParentLink) -> Result<String, Failure> {
        let Self { cx, input, placement, tags, context } = self;
        placement.check().and(tags.check()).map_err(Failure::permanent)?;
        let parameters = cx.encode(W::INPUT, input, || format!("the input of child `{}`", W::NAME)).await;
        let context = cx.or_stall(context.transpose(), || format!("the context of child `{}`", W::NAME)).await;
        let fingerprint = super::fingerprint(W::NAME, &parameters);
        let input = context::join(parameters, context.or_else(|| cx.context_to_pass_on()).as_deref());
        let trace = crate::telemetry::trace::current();
        let task = Task::Child(Arc::new(NewChild { name: W::NAME, input, link, trace, placement, tags }));
        Step::new(cx, &format!("@child:{}", W::NAME), task, Codec::new(), fingerprint).outcome().await
    }
}

impl<'a, W: Workflow> IntoFuture for StartChild<'a, '_, W> {
    type Output = Result<W::Output, Failure>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let Self { cx, input, placement, tags, context } = self;
        Box::pin(async move { StartChild::<W> { cx, input, placement, tags, context }.start().await?.result(cx).await })
    }
}

impl<W: Workflow> Child<W> {
    /// The child's id: the parent's `run_id`, a slash, and the key of the call.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Waits for the child to finish.
    ///
    /// # Errors
    ///
    /// If the child fails, or the parent is cancelled.
    pub async fn result(self, cx: &mut Ctx<'_>) -> Result<W::Output, Failure> {
        // The key comes from the child's id and not from `cx`, so it does not matter where or in what order children
        // are awaited.
        let started_as = self.id.split_once('/').map_or(&*self.id, |(_, key)| key);
        let key = started_as.replacen("@child:", "@result:", 1);
        let wait = Task::Wait(Wait { message: Some(format!("{CHILD}{}", self.id)), deadline: None });
        Step::keyed(cx, key, wait, W::OUTPUT, None).outcome().await
    }

    /// Asks the child to stop, as [`Handle::cancel`](crate::Handle::cancel) does, and does not wait for it. Its
    /// [`result`](Self::result) then says how it ended, which may be that it had completed already.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use durable::{Ctx, Failure, FailureKind, workflow};
    /// # #[workflow] async fn remind(cx: &mut Ctx<'_>) -> Result<(), Failure> { Ok(()) }
    /// #[workflow]
    /// async fn trial(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    ///     let reminders = remind::child(cx).start().await?;
    ///     cx.sleep("trial", Duration::from_secs(14 * 86_400)).await?;
    ///     reminders.cancel(cx).await?;
    ///     match reminders.result(cx).await {
    ///         Err(failure) if failure.kind() != FailureKind::ChildCancelled => Err(failure),
    ///         _ => Ok(()),
    ///     }
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If the parent is cancelled.
    pub async fn cancel(&self, cx: &mut Ctx<'_>) -> Result<(), Failure> {
        let message = Outgoing { to: self.id.clone(), workflow: None, name: CANCEL, payload: None, dedupe_key: None };
        let (name, fingerprint) = (format!("@cancel:{}", W::NAME), super::fingerprint(&self.id, "null"));
        Step::<bool>::new(cx, &name, Task::Send(Arc::new(message)), Codec::new(), fingerprint).outcome().await.map(drop)
    }
}

/// Asks the pass to end and to queue the run again, with this input and an empty history. Never returns.
pub(crate) async fn continue_as_new<W: Workflow, T>(cx: &mut Ctx<'_>, input: W::Input) -> T {
    let input = cx.encode(W::INPUT, input, || format!("the input with which `{}` continues", W::NAME)).await;
    cx.run.replay.continue_as(W::NAME, context::join(input, cx.context_to_pass_on().as_deref()));
    pending().await
}

impl<W: Workflow> fmt::Debug for StartChild<'_, '_, W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("StartChild").field(&W::NAME).finish()
    }
}

impl<W> fmt::Debug for Child<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Child").field(&self.id).finish()
    }
}
