//! The part of [`ReplayState`] that decides whether new operations may begin, and whether they are late.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Exposure, OpId, ReplayState, Request, State};
use crate::model::{Late, Stall, Timing};
use crate::replay::edits::LateCall;
use crate::replay::{Forecast, Task, Wait, split};

#[derive(Default)]
pub(super) struct Lateness {
    /// From the latest forecast. `None` until there has been one.
    timings: Option<HashMap<Arc<str>, Timing>>,
    /// No operation has been admitted since that forecast.
    is_fresh: bool,
    /// The new operations are waiting for a forecast.
    wants_forecast: bool,
    /// The operations that have checkpoints ahead of them, and may still be open. The replay can reach more of its history once
    /// they have their outcomes.
    open: Vec<OpId>,
    /// The replay has got to the end of the history, and what it has left behind has been checked.
    is_caught_up: bool,
}

impl Request {
    /// The operation's timing if it lies in the run's past.
    pub(super) fn timing_if_late(&self) -> Timing {
        if self.task.late() == Late::Skip { Timing::Skipped } else { Timing::Late }
    }

    /// Whether the operation may be late any number of times, because it has no effect or its annotation says so.
    pub(super) fn may_be_late(&self) -> bool {
        !self.task.has_effect() || self.task.late() != Late::Unsaid
    }

    /// What the rules for edits need to know of the operation if it is late. `None` if it can do no harm.
    pub(super) fn as_late_call(&self) -> Option<LateCall> {
        let (has_effect, is_receive) = (self.task.has_effect(), split(&self.key).1.starts_with("@receive:"));
        (has_effect || is_receive).then(|| LateCall { key: self.key.clone(), has_effect, late: self.task.late() })
    }

    fn make_late(&mut self, timing: Timing) {
        self.timing = timing;
        if split(&self.key).1.starts_with("@sleep:") {
            self.task = Task::Deadline(0);
        }
        // What takes no time and has no effect goes before a cancellation, which then finds the run where it stands.
        self.shielded |= timing == Timing::Skipped
            || !self.task.has_effect() && self.task.wait().is_none_or(|it| it.message.is_none());
    }
}

impl<G> State<G> {
    /// Takes the new operations, and stalls the run if one of them does not fit the history or the limits.
    pub(super) fn take_requests(&mut self) -> Vec<Request> {
        let mut requests = std::mem::take(&mut self.requests);
        requests.retain(|request| self.ops.contains_key(&request.op));
        let fits = requests.iter().try_for_each(|request| self.history.admit(Some(&request.key)));
        if let Err(stall) = fits.and_then(|()| self.limits.admit(requests.len(), self.ops.len())) {
            self.stall(stall);
        }
        requests
    }

    /// The operation's timing, or `None` if only a new forecast can tell.
    fn timing_of(&mut self, request: &Request) -> Option<Timing> {
        let Some(doubt) = self.history.doubt(&request.key).filter(|_| request.supplied.is_none()) else {
            return Some(Timing::OnTime);
        };
        if let Some(timing) = self.lateness.timings.as_ref()?.get(&request.key) {
            return Some(*timing);
        }
        // A forecast replays the whole history. One is not needed for each round of a catch-up that the code has asked for.
        if doubt.is_presumed && request.may_be_late() {
            return Some(request.timing_if_late());
        }
        self.lateness.is_fresh.then(|| if doubt.is_likely { request.timing_if_late() } else { Timing::OnTime })
    }

    /// Sets each operation's timing, and checks the edit. Returns false, and changes nothing, if that needs a forecast.
    fn place(&mut self, requests: &mut [Request]) -> Result<bool, Stall> {
        if self.history.len() == 0 {
            return Ok(true);
        }
        let Some(timings) = requests.iter().map(|request| self.timing_of(request)).collect::<Option<Vec<_>>>() else {
            return Ok(false);
        };
        self.lateness.is_fresh = false;
        while self.lateness.open.pop_if(|op| !self.ops.contains_key(op)).is_some() {}
        for (request, timing) in requests.iter_mut().zip(&timings).filter(|(_, timing)| **timing != Timing::OnTime) {
            request.as_late_call().map_or(Ok(()), |call| self.history.check_late(&[call], None))?;
            if *timing == Timing::Late && request.task.has_effect() {
                self.history.note_late(&request.key, true);
            }
            request.make_late(*timing);
            self.lateness.open.push(request.op);
        }
        let on_time = || requests.iter().filter(|request| request.timing == Timing::OnTime);
        let in_doubt = on_time().filter(|it| it.supplied.is_some() || self.history.doubt(&it.key).is_some());
        self.lateness.open.extend(in_doubt.map(|request| request.op));
        on_time().for_each(|request| self.history.note_on_time(&request.key));
        if self.lateness.open.is_empty() && !requests.is_empty() {
            self.catch_up()?;
        }
        Ok(true)
    }

    fn catch_up(&mut self) -> Result<(), Stall> {
        if std::mem::replace(&mut self.lateness.is_caught_up, true) {
            Ok(())
        } else {
            self.history.check_left_behind(true)
        }
    }
}

impl<G> ReplayState<G> {
    /// Admits the new operations, and returns those that need a supervisor. If one does not fit the history, the run stalls
    /// and none begins. If one may be late, none begins until there is a [forecast](Self::wants_forecast).
    pub fn admit(&self) -> Vec<Request> {
        let state = &mut *self.state.lock();
        // A step that was dropped while it was committing may still have its effect. Later operations must see that
        // effect, so none begins until the commit has succeeded or failed.
        let must_wait =
            state.waits.is_terminating() || !state.dropped_in_flight.is_empty() || state.lateness.wants_forecast;
        if state.requests.is_empty() || must_wait {
            return Vec::new();
        }
        let mut requests = state.take_requests();
        match state.place(&mut requests) {
            Ok(true) => {}
            Ok(false) => {
                (state.requests, state.lateness.wants_forecast) = (requests, true);
                return Vec::new();
            }
            Err(stall) => state.stall(stall),
        }
        let is_cancelling = state.waits.is_cancelling();
        let mut supervised = Vec::new();
        requests.retain(|_| state.stall.is_none());
        for request in requests {
            let is_cancelled = is_cancelling && !request.shielded || state.exposure_of(&request) == Exposure::Owed;
            match &request.task {
                _ if request.supplied.is_some() => supervised.push(request),
                Task::Wait(wait) => state.add_wait(wait.clone(), request),
                _ if is_cancelled && !request.may_have_begun => state.add_wait(Wait::default(), request),
                _ => supervised.push(request),
            }
        }
        supervised
    }

    /// Checks that the history allows the run to end now that the workflow has returned, and stalls the run if not. One that was
    /// cancelled with nothing to undo `may_stop_short` of the checkpoints that a retry or a fork has kept.
    pub fn admit_end(&self, may_stop_short: bool) {
        let state = &mut *self.state.lock();
        let fits = state.history.admit(None).and_then(|()| state.catch_up()).and_then(|()| state.history.check_end());
        if let Err(stall) = fits.and_then(|()| if may_stop_short { Ok(()) } else { state.history.check_kept() }) {
            state.stall(stall);
        }
    }

    /// Like [`admit_end`](Self::admit_end). Returns whether the run may end now, with nothing else to be written first.
    pub fn admit_end_at_once(&self) -> bool {
        self.admit_end(false);
        let State { stall, continuation, messages_to_return, dropped, .. } = &*self.state.lock();
        stall.is_none() && continuation.is_none() && messages_to_return.is_empty() && dropped.is_empty()
    }

    pub fn wants_forecast(&self) -> bool {
        self.state.lock().lateness.wants_forecast
    }

    pub fn take_forecast(&self, forecast: Forecast) {
        let state = &mut *self.state.lock();
        forecast.stall.into_iter().for_each(|stall| state.stall(stall));
        (state.lateness.timings, state.lateness.is_fresh, state.lateness.wants_forecast) =
            (Some(forecast.timings), true, false);
    }
}
