//! One attempt at a call of a batched step.

use std::sync::Arc;

use tokio::time::Instant;

use super::execution::interruption;
use super::{Attempted, Done, Supervisor};
use crate::model::{Content, Spec};
use crate::replay::{Outcome, Task};
use crate::worker::batch::{self, Answer, Verdict};
use crate::workflow::{BatchedCall, Report};

/// A call whose batches have come to nothing this often, through no fault of its own, goes on alone.
const MOST_BATCHES: usize = 4;

impl Supervisor<'_> {
    pub(super) async fn attempt_batched(&mut self, spec: &Spec) -> Result<Attempted, Done> {
        let call =
            if let Task::Step(_, _, Some(call), _) = &self.request.task { call.clone().downcast().ok() } else { None };
        let is_suspect = self.pass.is_suspect && !self.pass.run.replay.has_recorded();
        let call = call.filter(|call: &Arc<BatchedCall>| call.can_join() && !is_suspect);
        let Some(call) = call else { return self.attempt_alone(spec).await };
        if let Some(wait) = self.take_rate_token().await? {
            return Ok(Attempted::Throttled(wait));
        }
        let mut _turn = None;
        for _ in 0..MOST_BATCHES {
            self.begin_work().await?;
            self.began = Instant::now();
            let under_way = self.pass.begin_execution(&self.request, self.attempt);
            let interrupt = &under_way.interrupt;
            let answered = batch::submit(self.pass, spec, &self.request, &call, self.attempt, interrupt.clone());
            // A tx step waits even if it is dropped, since its batch may have given it a number.
            let answer =
                if spec.isolation.is_some() { Ok(answered.await) } else { self.unless_dropped(answered).await };
            let answer = answer.ok().and_then(Result::ok);
            self.pass.activity.lock().cut_short |=
                answer.as_ref().map_or(spec.isolation.is_none(), |it| it.is_cut_short);
            let Answer { verdict, number, open, reusable, .. } = answer.ok_or(Done)?;
            if let (Verdict::Ended(report @ Report::Committed(json)), Some(number)) = (&verdict, number) {
                self.measure(spec, report);
                self.pass
                    .run
                    .resolve(&self.request, Outcome { number, content: Content::Output(json.clone()), message: None });
                return Err(Done);
            }
            if let Some(tag) = open {
                self.end_transaction(tag).await?;
            }
            if let Some(number) = number {
                self.adopt_if_recorded(number).await?;
            }
            match verdict {
                Verdict::Ended(report) => {
                    self.measure(spec, &report);
                    return self.interpret_report(report);
                }
                _ if interrupt.is_cancelled() => return self.interrupted(spec),
                Verdict::Again => self.set_working(false),
                Verdict::Alone(turn) => {
                    (_turn, *self.pass.reusable.lock()) = (turn, reusable);
                    break;
                }
            }
        }
        self.set_working(false);
        self.attempt_alone(spec).await
    }

    fn interrupted(&mut self, spec: &Spec) -> Result<Attempted, Done> {
        let report = interruption();
        self.was_interrupted = true;
        self.measure(spec, &report);
        self.interpret_report(report)
    }
}
