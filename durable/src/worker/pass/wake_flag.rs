//! A waker that notes a wake-up, and passes it on to the task only while that is waiting.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Wake, Waker};

use futures_util::task::AtomicWaker;

pub(super) struct WakeFlag {
    shared: Arc<Shared>,
    waker: Waker,
}

struct Shared {
    woken: AtomicBool,
    task: AtomicWaker,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.woken.store(true, SeqCst);
        self.task.wake();
    }
}

impl WakeFlag {
    /// It begins as woken.
    pub fn new() -> Self {
        let shared = Arc::new(Shared { woken: AtomicBool::new(true), task: AtomicWaker::new() });
        Self { waker: shared.clone().into(), shared }
    }

    pub fn waker(&self) -> &Waker {
        &self.waker
    }

    /// Clears the flag, and returns whether it was set. No task is woken until one is registered again.
    pub fn take(&self) -> bool {
        self.shared.task.take();
        self.shared.woken.swap(false, SeqCst)
    }

    /// Arranges for `task` to be woken when the flag is set. Returns whether it is set already.
    pub fn register_and_check(&self, task: &Waker) -> bool {
        self.shared.task.register(task);
        self.shared.woken.load(SeqCst)
    }
}
