//! Doing the same for many items at once.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;

use super::Ctx;
use super::scope::Scope;
use crate::{Failure, FailureKind};

/// One item of a fan-out, which shares a cancellation with the other items: once one of them has received it, each of
/// the others receives it once too. Otherwise an item that was running a step at the time would miss it, and could go
/// on to wait for ever.
///
/// Only the workflow's own code changes this state, so every pass computes the same, and it need not be stored.
pub(super) struct Item {
    cancellation: Arc<OnceLock<Failure>>,
    has_received: AtomicBool,
    /// The enclosing item, if this fan-out is nested in another.
    outer: Option<Arc<Item>>,
}

impl Item {
    /// Whether the two are different items of one fan-out. The fan-out drops neither for the other's outcome.
    pub fn is_sibling_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.cancellation, &other.cancellation) && !std::ptr::eq(self, other)
    }

    fn self_and_outer(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |item| item.outer.as_deref())
    }

    /// The cancellation that this item has not received yet, and that its next operation must fail with.
    pub fn pending_cancellation(&self) -> Option<Failure> {
        self.self_and_outer()
            .filter(|item| !item.has_received.load(Relaxed))
            .find_map(|item| item.cancellation.get())
            .cloned()
    }

    /// Notes that one of this item's operations has failed. If the failure is a cancellation, shares it with the
    /// others.
    pub fn note_failure(&self, failure: &Failure) {
        for item in self.self_and_outer().filter(|_| failure.kind() == FailureKind::Cancelled) {
            item.has_received.store(true, Relaxed);
            item.cancellation.get_or_init(|| failure.clone());
        }
    }
}

impl<'run> Ctx<'run> {
    /// Runs `work` for each item, on a branch of its own, at most `limit` at a time. Gives each item's result,
    /// in the order of the items.
    ///
    /// An item's branch is `name/key`, so key it by what it is and not by its position. `work` may call steps
    /// and children, and borrow from the workflow.
    ///
    /// ```
    /// # use durable::{Ctx, Failure, step, workflow};
    /// # #[step]
    /// # async fn send(address: &str) -> Result<(), Failure> { Ok(()) }
    /// #[workflow]
    /// async fn newsletter(cx: &mut Ctx<'_>, addresses: Vec<String>) -> Result<usize, Failure> {
    ///     let sent = cx.fan_out("send", 8, &addresses, |address| *address, |mut cx, address| async move {
    ///         send(&mut cx, address).await
    ///     });
    ///     Ok(sent.await?.iter().filter(|result| result.is_ok()).count())
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If `limit` is zero, or an item fails because the run is cancelled. Then no more items are begun. Each
    /// of those under way gets the cancellation once, at its current wait or next operation, and is waited for.
    pub fn fan_out<'a, I, K, T, F>(
        &mut self,
        name: &str,
        limit: usize,
        items: impl IntoIterator<Item = I>,
        key: impl FnMut(&I) -> K,
        work: impl FnMut(Ctx<'run>, I) -> F + Send + 'a,
    ) -> BoxFuture<'a, Result<Vec<Result<T, Failure>>, Failure>>
    where
        'run: 'a,
        I: Send + 'a,
        K: Display,
        T: Send + 'a,
        F: Future<Output = Result<T, Failure>> + Send + 'a,
    {
        self.fan_out_until(name, limit, items, key, work, false)
    }

    /// Like [`fan_out`](Self::fan_out), for items that must all succeed. When one fails, no more begin, and those under way
    /// finish. So none is dropped between having its effect and registering its compensation.
    ///
    /// ```
    /// # use durable::{Ctx, Failure, step, workflow};
    /// # #[step] async fn book(seat: u32) -> Result<String, Failure> { Ok(String::new()) }
    /// # #[step] async fn release(seat: u32) -> Result<(), Failure> { Ok(()) }
    /// #[workflow]
    /// async fn group(cx: &mut Ctx<'_>, seats: Vec<u32>) -> Result<Vec<String>, Failure> {
    ///     cx.try_fan_out("book", 8, seats, |seat| *seat, |mut cx, seat| async move {
    ///         let ticket = book(&mut cx, seat).await?;
    ///         cx.compensate("release", move |mut cx| async move { release(&mut cx, seat).await });
    ///         Ok(ticket)
    ///     }).await
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// The failure of the item that failed first, or as for `fan_out`. A cancellation goes before an item's failure, because
    /// the workflow would not get it again.
    pub fn try_fan_out<'a, I, K, T, F>(
        &mut self,
        name: &str,
        limit: usize,
        items: impl IntoIterator<Item = I>,
        key: impl FnMut(&I) -> K,
        work: impl FnMut(Ctx<'run>, I) -> F + Send + 'a,
    ) -> BoxFuture<'a, Result<Vec<T>, Failure>>
    where
        'run: 'a,
        I: Send + 'a,
        K: Display,
        T: Send + 'a,
        F: Future<Output = Result<T, Failure>> + Send + 'a,
    {
        let results = self.fan_out_until(name, limit, items, key, work, true);
        Box::pin(async move { results.await?.into_iter().collect() })
    }

    fn fan_out_until<'a, I, K, T, F>(
        &mut self,
        name: &str,
        limit: usize,
        items: impl IntoIterator<Item = I>,
        mut key: impl FnMut(&I) -> K,
        mut work: impl FnMut(Ctx<'run>, I) -> F + Send + 'a,
        stops_at_failure: bool,
    ) -> BoxFuture<'a, Result<Vec<Result<T, Failure>>, Failure>>
    where
        'run: 'a,
        I: Send + 'a,
        K: Display,
        T: Send + 'a,
        F: Future<Output = Result<T, Failure>> + Send + 'a,
    {
        let (mut all, seen) = (self.branch(name), self.seen());
        let items: Vec<(String, I)> = items.into_iter().map(|item| (key(&item).to_string(), item)).collect();
        // The future is boxed so that the compiler proves it `Send` here, where the items' lifetimes are still known.
        Box::pin(async move {
            if limit == 0 {
                return Err(Failure::permanent("the limit of a fan-out must be more than zero"));
            }
            let mut results: Vec<Option<Result<T, Failure>>> = items.iter().map(|_| None).collect();
            let (mut items, mut running) = (items.into_iter().enumerate(), FuturesUnordered::new());
            let (cancellation, mut first_failure) = (Arc::new(OnceLock::new()), None);
            loop {
                while running.len() < limit
                    && let Some((index, (key, item))) = items.next()
                {
                    let mut cx = all.branch(key);
                    // An item that had begun before a retry or a fork is still under way, and may have compensations to register.
                    if (cancellation.get().is_some() || first_failure.is_some())
                        && !cx.run.replay.is_kept(cx.keys.path())
                    {
                        continue;
                    }
                    cx.scope = Some(Scope::new(seen, cx.scope.take()));
                    let (cancellation, outer) = (cancellation.clone(), cx.item.take());
                    cx.item = Some(Arc::new(Item { cancellation, has_received: AtomicBool::new(false), outer }));
                    let work = work(cx, item);
                    running.push(async move { (index, work.await) });
                }
                match running.next().await {
                    Some((_, Err(failure))) if failure.kind() == FailureKind::Cancelled => {
                        drop(cancellation.set(failure))
                    }
                    Some((_, Err(failure))) if stops_at_failure => drop(first_failure.get_or_insert(failure)),
                    Some((index, result)) => results[index] = Some(result),
                    None => {
                        let failure = cancellation.get().cloned().or(first_failure);
                        return failure.map_or_else(|| Ok(results.into_iter().flatten().collect()), Err);
                    }
                }
            }
        })
    }
}
