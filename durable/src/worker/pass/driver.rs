//! The loop that runs a workflow until it returns or is suspended.
//!
//! A workflow is suspended by dropping its future, so its code never sees a shutdown, an outage or a lost lease.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::task::coop::{has_budget_remaining, unconstrained};
use tokio::time::{Instant, Sleep, sleep_until};

use super::body::Body;
use super::wake_flag::WakeFlag;
use super::{Done, End, Pass, Shown};
use crate::model::{Release, Stall};
use crate::worker::crash_loop::MonitoredPass;
use crate::worker::supervise::supervise;

/// How many times the driver goes round its loop before it yields to other tasks.
const POLLS_BEFORE_YIELD: usize = 128;
/// How long a waiting run stays in memory, for each operation that a replay would repeat. A run with a longer history
/// stays longer, so replays take a bounded share of its time, and the cost of a step does not grow with the history.
const STAY_PER_OPERATION: Duration = Duration::from_millis(10);
const SHORTEST_STAY: Duration = Duration::from_millis(100);
const LONGEST_STAY: Duration = Duration::from_secs(300);
/// How long a run waits before its status is set to `waiting`. A shorter wait is not worth the two writes.
const SHOW_WAITING_AFTER: Duration = Duration::from_millis(200);

/// Polls the workflow and its supervisors until the pass ends.
pub(super) async fn drive(
    pass: &Pass<'_>,
    future: BoxFuture<'static, Release>,
    mut monitored: Option<MonitoredPass>,
) -> End {
    let mut driver = Driver {
        pass,
        body: Body::new(pass.run.clone(), future),
        supervisors: FuturesUnordered::new(),
        own_statement: None,
        delivering: true,
        idle_since: None,
        stalled_since: None,
        warned: false,
        timer: None,
    };
    pass.run.replay.begin_empty_delivery();
    let flag = WakeFlag::new();
    let mut draining = pin!(pass.worker.draining.cancelled());
    let end = poll_fn(|cx| {
        // Register to be woken by a shutdown or by the worker. The driver checks for both itself.
        let _ = draining.as_mut().poll(cx);
        pass.waker.register(cx.waker());
        let polled = driver.poll_until_quiet(&flag, cx);
        pass.reusable.lock().take();
        if monitored.take_if(|_| pass.run.replay.has_recorded()).is_some() {
            pass.worker.note_progress(pass.run.fence.clone());
        }
        // A monitored pass that has given up its slot must let other runs in. Otherwise the task that is taking all the
        // other slots could take this one too, and the pass would never get it back.
        monitored.iter_mut().filter(|_| !pass.residency.has_slot()).for_each(MonitoredPass::admit_others);
        polled
    })
    .await;
    // A paused step has begun, and is dropped with the workflow.
    let has_paused_step = pass.activity.lock().paused > 0;
    drop(driver);
    if has_paused_step && matches!(&end, End::Release(release) if !release.is_final()) {
        let note = || pass.worker.store.note_cut_short(&pass.run.fence);
        let _: Result<(), Done> = Box::pin(pass.retry("note an unfinished step", note)).await;
    }
    end
}

struct Driver<'p> {
    pass: &'p Pass<'p>,
    body: Body,
    /// One supervisor for each new operation that is not a wait, until it is recorded or abandoned.
    supervisors: FuturesUnordered<BoxFuture<'p, ()>>,
    /// The pass's own database work, one piece at a time: a pending record, a read of the inbox, or a change of status.
    own_statement: Option<BoxFuture<'p, Result<(), Done>>>,
    delivering: bool,
    idle_since: Option<Instant>,
    stalled_since: Option<Instant>,
    /// Whether the warning about awaiting something that is not durable has been logged.
    warned: bool,
    timer: Option<Pin<Box<Sleep>>>,
}

/// What a pass with nothing to do at this moment does next.
enum Next {
    End(End),
    /// Wait to be woken, at the latest at this time.
    Wait(Option<Instant>),
}

impl<'p> Driver<'p> {
    /// A step and its supervisor wake each other all the time. If that reached the task, tokio would queue it again, and wake
    /// another thread to take it.
    fn poll_until_quiet(&mut self, flag: &WakeFlag, cx: &mut Context<'_>) -> Poll<End> {
        for _ in 0..2 {
            flag.take();
            let polled = self.poll(&mut Context::from_waker(flag.waker()));
            if polled.is_ready() || !flag.register_and_check(cx.waker()) {
                return polled;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        for _ in 0..POLLS_BEFORE_YIELD {
            if self.advance(cx) {
                continue;
            }
            // Out of budget, the pass yields to other tasks. But a step may use up the budget every time, and must not keep a
            // halting pass from ending.
            if !has_budget_remaining() {
                match self.pass.is_halting().then(|| self.decide_next()) {
                    Some(Next::End(end)) => return Poll::Ready(end),
                    _ => break,
                }
            }
            let is_due = match self.decide_next() {
                Next::End(end) => return Poll::Ready(end),
                Next::Wait(until) => until.is_some_and(|until| self.set_timer(until, cx)),
            };
            if !is_due && !self.body.register_and_check_woken(cx.waker()) {
                return Poll::Pending;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Arranges to be woken at this time. Returns true if it has already come.
    fn set_timer(&mut self, at: Instant, cx: &mut Context<'_>) -> bool {
        if at <= Instant::now() {
            return true;
        }
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(at)));
        if timer.deadline() != at {
            timer.as_mut().reset(at);
        }
        timer.as_mut().poll(cx).is_ready()
    }

    /// Does the most urgent piece of work, and returns whether there was any. The order matters: nothing new begins
    /// while a recorded outcome can be delivered.
    fn advance(&mut self, cx: &mut Context<'_>) -> bool {
        let run = &self.pass.run;
        if self.delivering {
            if self.body.poll_if_woken(true) {
                return true;
            }
            run.replay.end_delivery();
        }
        if run.replay.continuation().is_some() {
            self.body.abandon();
        }
        if self.begin_delivery() {
            return true;
        }

        if !self.pass.is_ahead() {
            self.supervisors.extend(run.replay.admit().into_iter().map(|request| supervise(self.pass, request)));
        }
        let supervised = self.supervisors.len();
        // Supervisors are not charged to tokio's cooperative budget. In a wide fan-out their timers would use all of it,
        // and leave none for the steps.
        while let Poll::Ready(Some(())) = unconstrained(self.supervisors.next()).poll_unpin(cx) {}
        if self.begin_delivery() || self.supervisors.len() < supervised {
            return true;
        }

        if self.pass.end_early_delivery(self.body.returned.as_ref().filter(|_| self.own_statement.is_none())) {
            return true;
        }

        if self.own_statement.is_none() && !self.pass.is_ahead() {
            self.own_statement = self.next_own_statement();
        }
        if self.own_statement.take_if(|own_statement| own_statement.as_mut().poll(cx).is_ready()).is_some() {
            return true;
        }

        if !has_budget_remaining() {
            return false;
        }
        run.replay.wake_deferred();
        let ops_made = run.replay.ops_made();
        let polled = self.body.poll_if_woken(false);
        // The workflow has called an operation outside a delivery, so something that is not durable must have woken it.
        // Let its own code run as far as it can before anything begins.
        if run.replay.ops_made() != ops_made {
            run.replay.begin_empty_delivery();
            self.delivering = true;
        }
        polled || run.replay.has_deferred()
    }

    fn begin_delivery(&mut self) -> bool {
        self.delivering = self.pass.run.replay.begin_delivery();
        self.idle_since = self.idle_since.filter(|_| !self.delivering);
        self.delivering
    }

    fn next_own_statement(&mut self) -> Option<BoxFuture<'p, Result<(), Done>>> {
        let (pass, now) = (self.pass, Instant::now());
        let (no_engine_tasks, wakes_seen) = {
            let activity = pass.activity.lock();
            (activity.engine_tasks == 0, activity.wakes_seen)
        };
        // A halting pass leaves this work to the next replay. A workflow that has ended will have no replay, so the
        // pass must still return the messages that the workflow took and did not see.
        if pass.is_halting() && !self.body.is_over() {
            return None;
        }
        if pass.run.replay.wants_forecast() && !self.body.is_over() {
            return Some(pass.look_ahead(pass.workflow).boxed());
        }
        if let Some(record) = pass.run.replay.next_pending_record(no_engine_tasks) {
            return Some(pass.write_pending_record(record).boxed());
        }
        let waits = pass.run.replay.wait_summary();
        if self.body.is_over() || waits.is_terminating {
            return None;
        }
        let is_due = waits.next_deadline.is_some_and(|time| pass.instant_of(time) <= Instant::now());
        if is_due || waits.needs_more_signals || pass.waker.wakes() > wakes_seen {
            return Some(pass.read_inbox().boxed());
        }
        if no_engine_tasks && let Some(is_first) = pass.run.replay.needs_look_at_children(wakes_seen) {
            return Some(pass.look_at_children(wakes_seen, is_first).boxed());
        }
        pass.show_status(self.idle_since.is_some_and(|since| now >= since + SHOW_WAITING_AFTER))
    }

    /// Decides whether to end the pass or to wait, once [`advance`](Self::advance) has nothing to do.
    fn decide_next(&mut self) -> Next {
        let Pass { run, waker, .. } = self.pass;
        if let Some(end) = self.pass.early_end().filter(|_| self.own_statement.is_none()) {
            return Next::End(end);
        }
        if waker.is_lost() && !self.pass.may_be_finishing() || self.pass.lease.lost.is_cancelled() {
            return Next::End(End::Lost);
        }
        let is_busy = self.pass.activity.lock().has_steps_to_finish() || self.own_statement.is_some();
        if self.body.is_over() && !is_busy && !matches!(self.body.returned, Some(Release::Stalled(_))) {
            let is_cancelled = matches!(self.body.returned, Some(Release::Cancelled(_)));
            run.replay.admit_end(is_cancelled && !run.has_compensations.load(Relaxed));
        }
        if let Some(reason) = run.replay.stall_reason() {
            return if is_busy {
                self.wait_for_steps_after_stall()
            } else {
                Next::End(End::Release(Release::Stalled(reason)))
            };
        }
        if self.body.is_over() || self.pass.must_release() {
            return if is_busy { Next::Wait(None) } else { Next::End(self.end()) };
        }
        self.wait()
    }

    /// After a stall, waits for the steps under way to be recorded. A step that the workflow does not poll would never
    /// finish, so the workflow is dropped after the shutdown timeout.
    fn wait_for_steps_after_stall(&mut self) -> Next {
        let since = *self.stalled_since.get_or_insert_with(Instant::now);
        let until = since.checked_add(self.pass.worker.settings.shutdown_timeout).filter(|_| !self.body.is_over());
        if until.is_some_and(|until| until <= Instant::now()) {
            self.body.abandon();
        }
        Next::Wait(until)
    }

    fn end(&mut self) -> End {
        match self.pass.run.replay.continuation() {
            Some((name, input)) if name == self.pass.workflow.name => {
                End::ContinueAsNew { input, keeps_history: self.pass.workflow.keeps_history }
            }
            Some((other, _)) => End::Release(Release::Stalled(Stall::mismatch(&format!(
                "a run can continue only as its own workflow, not as `{other}`: start that as a detached child"
            )))),
            None => End::Release(self.body.returned.take().unwrap_or_else(|| match self.pass.status.shown() {
                // Release the run as waiting and due at once, which puts it behind the runs that are already due.
                Shown::NoQueueSlot => {
                    let wakes = self.pass.activity.lock().wakes_seen;
                    Release::Waiting { delay: Some(Duration::ZERO), wakes, awaits: None }
                }
                _ => Release::Queued,
            })),
        }
    }

    /// Decides how an unfinished run waits. One that has nothing to do but wait gives up its slot at once. It stays in
    /// memory if the wait may end soon and there is room, and is suspended otherwise.
    fn wait(&mut self) -> Next {
        let (pass, wait_summary, now) = (self.pass, self.pass.run.replay.wait_summary(), Instant::now());
        let (idle, paused, backoff, wakes) = {
            let activity = pass.activity.lock();
            (activity.idle, activity.paused, activity.backoff_ends.keys().next().copied(), activity.wakes_seen)
        };
        if wait_summary.is_terminating {
            // The worker that drains the termination's wake clears the fencing token, and that ends this pass.
            return Next::Wait(None);
        }
        let deadline = wait_summary.next_deadline.map(|time| pass.instant_of(time));
        let (shown_waiting, must_yield_slot) = (pass.status.shown() == Shown::Waiting, pass.waker.must_yield_slot());
        // No timer is needed while the pass's own statement runs: its end wakes the pass, and no other can begin before
        // then.
        let wake_at = |at: Option<Instant>| Next::Wait(at.filter(|_| self.own_statement.is_none()));
        if idle + paused < self.supervisors.len() || !(wait_summary.is_waiting || backoff.is_some()) {
            if self.supervisors.is_empty() && self.own_statement.is_none() && !std::mem::replace(&mut self.warned, true)
            {
                tracing::warn!(
                    "the workflow is awaiting something that is not a durable operation. Every replay will await it \
                     again, and the run holds its slot meanwhile. Move it into a step"
                );
            }
            let was_shown_waiting = self.idle_since.take().is_some() && shown_waiting;
            return wake_at(if was_shown_waiting { Some(now) } else { deadline });
        }

        let since = *self.idle_since.get_or_insert(now);
        let operations = u32::try_from(pass.run.replay.ops_made()).unwrap_or(u32::MAX);
        // A paused step is dropped with the workflow, and must run again. So its run stays for as long as any may.
        let shortest = if paused > 0 { LONGEST_STAY } else { SHORTEST_STAY };
        let suspend_at = since + STAY_PER_OPERATION.saturating_mul(operations).clamp(shortest, LONGEST_STAY);
        let due = deadline.into_iter().chain(backoff).min();
        let may_end_sooner = wait_summary.expects_messages || due.is_some_and(|due| due <= suspend_at);
        let stays = may_end_sooner && now < suspend_at && pass.residency.wait_in_memory(pass.worker);
        if !stays && self.own_statement.is_none() {
            let delay = due.map(|due| due.saturating_duration_since(now));
            return Next::End(End::Release(Release::Waiting { delay, wakes, awaits: pass.awaits() }));
        }
        let show_at = (!shown_waiting).then_some(if must_yield_slot { now } else { since + SHOW_WAITING_AFTER });
        wake_at([Some(suspend_at), deadline, show_at].into_iter().flatten().min())
    }
}
