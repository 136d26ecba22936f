//! Polling a workflow's future, and knowing when it wants to be polled.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use futures_util::future::BoxFuture;
use tokio::task::coop::unconstrained;

use super::wake_flag::WakeFlag;
use crate::model::{Release, current_workflow, text};
use crate::workflow::ActiveRun;

/// A workflow's future, with a waker of its own so that the driver polls it only when it has been woken.
pub(super) struct Body {
    run: Arc<ActiveRun>,
    future: Option<BoxFuture<'static, Release>>,
    /// What the workflow returned.
    pub returned: Option<Release>,
    flag: WakeFlag,
}

impl Body {
    pub fn new(run: Arc<ActiveRun>, future: BoxFuture<'static, Release>) -> Self {
        Self { run, future: Some(future), returned: None, flag: WakeFlag::new() }
    }

    /// Drops the workflow's future, and with it the operations that it holds.
    pub fn abandon(&mut self) {
        self.future = None;
    }

    pub fn is_over(&self) -> bool {
        self.future.is_none()
    }

    /// Arranges for `task` to be woken whenever the workflow is. Returns whether the workflow has been woken already.
    pub fn register_and_check_woken(&self, task: &Waker) -> bool {
        self.flag.register_and_check(task)
    }

    /// Polls the workflow if it has been woken, and returns whether it had.
    ///
    /// During a delivery, tokio's cooperative budget is turned off. Running out of it would make a workflow that has
    /// more to do look as if it were waiting.
    pub fn poll_if_woken(&mut self, delivering: bool) -> bool {
        let woken = self.flag.take();
        let Some(future) = self.future.as_mut().filter(|_| woken) else { return false };
        let cx = &mut Context::from_waker(self.flag.waker());
        let poll = || match delivering {
            true => Pin::new(&mut unconstrained(future)).poll(cx),
            false => future.as_mut().poll(cx),
        };
        match catch_unwind(AssertUnwindSafe(|| current_workflow::enter(Some(self.run.clone()), poll))) {
            Ok(Poll::Pending) => return true,
            Ok(Poll::Ready(release)) => self.returned = Some(release),
            Err(panic) => {
                self.run.replay.mismatch(&format!("the workflow panicked: {}. Deploy a fix", text::of_panic(&*panic)));
            }
        }
        self.future = None;
        true
    }
}
