//! Accepting requests, and answering them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use super::wait::unless_timed_out;
use super::{ActiveRun, Ctx};
use crate::model::Content;
use crate::replay::{Dropped, Task, record_name};
use crate::round_trip::Codec;
use crate::{Failure, Request};

impl<'run> Ctx<'run> {
    /// Waits for the next request of this kind, holding no slot or connection, and gives its payload and the [`Reply`] to it. Await
    /// it, or give it a [`timeout`](Accept::timeout). It fails only if the run is cancelled.
    ///
    /// A request whose payload does not decode is refused to its caller, and the wait goes on. An accept that loses a `select!`
    /// leaves its request for the next.
    ///
    /// ```
    /// # use durable::{Ctx, Failure, Request, workflow};
    /// const ADD: Request<u32, u32> = Request::new("add");
    ///
    /// #[workflow]
    /// async fn cart(cx: &mut Ctx<'_>) -> Result<(), Failure> {
    ///     let mut total = 0;
    ///     loop {
    ///         let (cents, reply) = cx.accept(ADD).await?;
    ///         if cents > 100_000 - total {
    ///             reply.refuse(cx, Failure::permanent("the cart is full")).await?;
    ///         } else {
    ///             total += cents;
    ///             reply.send(cx, total).await?;
    ///         }
    ///     }
    /// }
    /// ```
    pub fn accept<In, Out>(&mut self, request: Request<In, Out>) -> Accept<'_, 'run, In, Out> {
        Accept { cx: self, request }
    }

    /// See [`ReplayState::forget_dropped`](crate::replay::ReplayState::forget_dropped).
    pub(crate) fn forget_dropped(&self) {
        self.run.replay.forget_dropped();
    }
}

/// A request that is about to be waited for, from [`Ctx::accept`].
#[must_use = "nothing is accepted until this is awaited"]
pub struct Accept<'a, 'run, In, Out> {
    cx: &'a mut Ctx<'run>,
    request: Request<In, Out>,
}

/// The means to answer one request, from [`Ctx::accept`]. It may be kept across other steps and waits.
///
/// If the workflow drops it, or continues as new, the caller gets [`Error::Failed`](crate::Error::Failed). If the run ends first, the
/// caller gets [`Error::Finished`](crate::Error::Finished).
#[must_use = "the caller gets an error unless this is sent or refused"]
pub struct Reply<Out> {
    run: Arc<ActiveRun>,
    name: &'static str,
    codec: Codec<Out>,
    /// The request's id, until it has been answered.
    request: Option<i64>,
}

impl<In, Out> Accept<'_, '_, In, Out> {
    /// Waits for at most this long, and then gives `None`. A request that was sent before the deadline wins, and a later one is kept
    /// for the next accept.
    ///
    /// # Errors
    ///
    /// If the run is cancelled.
    pub async fn timeout(self, timeout: Duration) -> Result<Option<(In, Reply<Out>)>, Failure> {
        unless_timed_out(self.within(Some(timeout)).await)
    }

    async fn within(self, timeout: Option<Duration>) -> Result<(In, Reply<Out>), Failure> {
        let Self { cx, request: kind } = self;
        let (payload, request) = cx.receive_named(&kind.message_name(), kind.payload, timeout).await?;
        Ok((payload, Reply { run: cx.run.clone(), name: kind.name, codec: kind.answer, request }))
    }
}

impl<'a, In: 'static, Out: 'static> IntoFuture for Accept<'a, '_, In, Out> {
    type Output = Result<(In, Reply<Out>), Failure>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.within(None))
    }
}

impl<Out> Reply<Out> {
    /// Answers the request. A cancellation does not keep the answer from the caller, and goes to the next operation. An answer that
    /// cannot be stored stalls the run.
    ///
    /// # Errors
    ///
    /// It has none today.
    pub async fn send(self, cx: &mut Ctx<'_>, answer: Out) -> Result<(), Failure> {
        let answer = cx.encode(self.codec, answer, || format!("the answer to request {:?}", self.name)).await;
        self.give(cx, Content::Output(answer.into())).await
    }

    /// Gives the caller this failure, as [`Error::Failed`](crate::Error::Failed). The run goes on.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send).
    pub async fn refuse(self, cx: &mut Ctx<'_>, failure: impl Into<Failure>) -> Result<(), Failure> {
        let failure = failure.into().to_json();
        self.give(cx, Content::Error(failure.into())).await
    }

    async fn give(mut self, cx: &mut Ctx<'_>, content: Content) -> Result<(), Failure> {
        cx.perform::<()>(&record_name("reply", self.name), Task::Answer(self.request, content)).await?;
        self.request = None;
        Ok(())
    }
}

impl<Out> Drop for Reply<Out> {
    fn drop(&mut self) {
        self.request.into_iter().for_each(|request| self.run.replay.note_dropped(Dropped::Reply(request)));
    }
}

impl<In, Out> fmt::Debug for Accept<'_, '_, In, Out> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Accept").field(&self.request).finish()
    }
}

impl<Out> fmt::Debug for Reply<Out> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reply").field(&self.name).finish()
    }
}
