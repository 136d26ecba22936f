//! Replaying a history with no effect and no write, to see what this build's code would do to the run.

use std::sync::Arc;
use std::time::SystemTime;

use super::body::Body;
use super::{Done, Pass};
use crate::Ctx;
use crate::model::{Fence, Loaded, Release, micros_of};
use crate::replay::{Forecast, History, LookAhead, Request, StandIn, Task, Wait};
use crate::worker::registry::Registered;
use crate::workflow::{ActiveRun, Environment};

pub(crate) fn dry_replay(
    workflow: &Registered,
    environment: &Arc<Environment>,
    fence: Arc<Fence>,
    mut loaded: Loaded,
    scheduled_for: Option<i64>,
) -> Forecast {
    let input = loaded.input.take().unwrap_or_default();
    let history = History::new(fence.build.clone(), workflow.rules, loaded);
    let run = ActiveRun::new(fence, environment.clone(), workflow.name, history, scheduled_for);
    let run = Arc::new(ActiveRun { is_dry: true, ..run });
    let mut body =
        Body::new(run.clone(), (workflow.run)(Ctx::new(run.clone()), input, environment.encoding.size_limit));

    let mut look_ahead = LookAhead::default();
    let has_ended =
        replay_with(&run, &mut body, || look_ahead.advance(&run.replay, |it| assumed_outcome(&run.fence, it)));
    if let Some(Release::Stalled(stall)) = body.returned.take() {
        run.replay.stall_as(stall);
    }
    // A made-up outcome may make the workflow panic, which must not end the process.
    let explores = look_ahead.sum_up(&run.replay, has_ended) && cfg!(panic = "unwind");
    let has_ended = explores
        && replay_with(&run, &mut body, || look_ahead.explore(&run.replay, |it| guessed_outcome(&run.fence, it)));
    look_ahead.judge(&run.replay, has_ended)
}

/// Delivers outcomes for as long as there are any, and calls `assume_more` whenever they run out. There are no supervisors, so
/// no step's body is executed. Returns whether the workflow has ended.
fn replay_with(run: &ActiveRun, body: &mut Body, mut assume_more: impl FnMut() -> bool) -> bool {
    run.replay.begin_empty_delivery();
    loop {
        while body.poll_if_woken(true) {}
        run.replay.end_delivery();
        run.replay.note_look_at_children(0, None);
        let has_ended = body.is_over() || run.replay.continuation().is_some();
        if !(run.replay.begin_delivery() || !has_ended && assume_more() && run.replay.begin_delivery()) {
            return has_ended;
        }
    }
}

/// Some outcome that the operation could have, if one can be made up.
fn guessed_outcome(fence: &Fence, request: &Request) -> Option<String> {
    let sample = if let Task::Step(.., StandIn::Sample(sample)) = request.task { sample() } else { None };
    let plain = ["null", "true", "1", "\"\"", "[]", "{}"].map(str::to_owned);
    assumed_outcome(fence, request)
        .or_else(|| sample.into_iter().chain(plain).find(|json| (request.accepts)(json).is_ok()))
}

/// The outcome that a late operation is assumed to have. `None` if it could have several.
fn assumed_outcome(fence: &Fence, request: &Request) -> Option<String> {
    /// What a late sleep's deadline is taken to be, by which its wait is told from that of a sleep which has begun.
    const OVER: i64 = 0;
    Some(match &request.task {
        Task::Step(.., StandIn::Known(result)) => result().ok()?,
        Task::Deadline(_) | Task::FixedDeadline(_) | Task::CallbackDeadline { .. } => OVER.to_string(),
        Task::Wait(Wait { message: None, deadline: Some(OVER) }) | Task::Publish { .. } => "null".to_owned(),
        Task::Tag { .. } => "null".to_owned(),
        Task::Step(..) | Task::Wait(_) => return None,
        Task::Now => micros_of(SystemTime::now()).to_string(),
        Task::Uuid => format!("\"{}\"", uuid::Uuid::new_v4()),
        Task::Answer(..) => "null".to_owned(),
        Task::Callback => format!("\"{}\"", uuid::Uuid::nil().simple()),
        Task::Patch(is_new) => is_new.to_string(),
        Task::Send(_) => true.to_string(),
        Task::Child(_) => serde_json::Value::from(format!("{}/{}", fence.run_id, request.key)).to_string(),
    })
}

impl Pass<'_> {
    /// Gives the replay a forecast for the operations that may be late. The history is read again, because a pass lets go of
    /// each checkpoint that it has replayed.
    pub(super) async fn look_ahead(&self, workflow: &Registered) -> Result<(), Done> {
        let run = &self.run;
        let loaded = self.worker.store.load_held(&run.fence).await.map_err(|gave_up| self.give_up(gave_up))?;
        if loaded.input.is_none() {
            return Err(self.mark_lost());
        }
        run.replay.take_forecast(dry_replay(workflow, &run.environment, run.fence.clone(), loaded, run.scheduled_for));
        Ok(())
    }
}
