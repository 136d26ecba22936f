//! One call of a step, as the workflow holds it.

use std::any::Any;
use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::task::coop::has_budget_remaining;

use super::execution::{Execution, Grant, Report};
use super::fan_out::Item;
use super::scope::Scope;
use super::{ActiveRun, Ctx};
use crate::model::id::LONGEST_KEY;
use crate::model::{Content, Spec, Stall, StepSpec, current_workflow};
use crate::replay::{Call, Event, OpId, Outcome, StandIn, Task};
use crate::round_trip::{self, Codec, DEFAULT_SIZE_LIMIT, RoundTrip, sample};
use crate::{Failure, FailureKind, StepOptions};

/// The id of a call that was never registered, because its fan-out had already been cancelled.
const UNREGISTERED: OpId = OpId::MAX;

/// One call of a step. The code that `#[step]` generates runs the body once for each execution that
/// [`next_execution`](Self::next_execution) returns, and then awaits the [`outcome`](Self::outcome). A step that is
/// already recorded gets no execution.
pub struct Step<T> {
    pub(super) run: Arc<ActiveRun>,
    pub(super) op: OpId,
    pub(super) key: Arc<str>,
    pub(super) fingerprint: Option<i64>,
    pub(super) seen: i64,
    pub(super) shielded: bool,
    item: Option<Arc<Item>>,
    scope: Option<Arc<Scope>>,
    outcome: Option<Content>,
    /// The id of the message that gave the outcome.
    message: Option<i64>,
    pub(super) codec: Codec<T>,
    /// Whether its result may hold a secret, which the engine has no key to encrypt.
    pub(super) lacks_key: bool,
    /// Whether its options allow a second attempt.
    has_retries: bool,
}

/// What the code that `#[step]` generates knows of a call.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct StepCall {
    pub spec: &'static StepSpec,
    pub fingerprint: Option<i64>,
    pub limit_key: Option<String>,
    /// The options that the annotation gives as expressions.
    pub computed: Option<StepOptions>,
    /// Whether the arguments can be passed to the body more than once.
    pub can_repeat: bool,
}

/// Calls a step on `cx`. This is a free function so that a result type without `RoundTrip` gets that trait's own error
/// message.
pub fn call<T: RoundTrip>(cx: &mut Ctx<'_>, call: StepCall) -> Step<T> {
    call_with(cx, call, None, stand_in::<T>())
}

pub(super) fn stand_in<T: RoundTrip>() -> StandIn {
    let is_unit = typeid::of::<T>() == typeid::of::<()>();
    if is_unit { StandIn::Known(|| Ok("null".to_owned())) } else { StandIn::Sample(sample::<T>) }
}

/// The same for a step with `late = "skip"`.
pub fn call_or_skip<T: RoundTrip + Skippable>(cx: &mut Ctx<'_>, call: StepCall) -> Step<T> {
    call_with(cx, call, None, skipped::<T>())
}

pub(super) fn skipped<T: RoundTrip + Skippable>() -> StandIn {
    StandIn::Known(|| round_trip::encode(&T::skipped(), DEFAULT_SIZE_LIMIT).map_err(|refusal| refusal.to_string()))
}

#[diagnostic::on_unimplemented(
    message = "a step with `late = \"skip\"` gives `Default::default()` when it is skipped, and `{Self}` has none",
    label = "this needs `{Self}: Default`",
    note = "derive `Default`, return an `Option`, or put the call behind `cx.patched_from_here`"
)]
pub trait Skippable {
    fn skipped() -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Default> Skippable for T {
    fn skipped() -> Self {
        Self::default()
    }
}

pub(super) fn call_with<T: RoundTrip>(
    cx: &mut Ctx<'_>,
    call: StepCall,
    batched: Option<Arc<dyn Any + Send + Sync>>,
    stand_in: StandIn,
) -> Step<T> {
    let StepCall { spec, fingerprint, limit_key, computed, can_repeat } = call;
    let overrides =
        cx.options.take().map(|options| if spec.at_most_once { options.without_more_retries() } else { *options });
    let options = overrides.into_iter().chain(computed).reduce(|first, second| first.or(&second));
    let spec = options.map_or(Spec::Annotated(spec), |options| options.applied_to(spec, can_repeat));
    // A limit key comes from the step's arguments, so any text must work. One that cannot be stored is hashed.
    let storable = |key: String| match key.len() > LONGEST_KEY || key.contains('\0') {
        true => blake3::hash(key.as_bytes()).to_hex().as_str().into(),
        false => key.into(),
    };
    let (name, has_retries) = (spec.name, spec.retries > 0);
    let lacks_key = cx.run.environment.encoding.keys.cannot_store::<T>();
    let task = Task::Step(spec, limit_key.map(storable), batched.filter(|_| !lacks_key), stand_in);
    let mut step = Step::new(cx, name, task, Codec::new(), fingerprint);
    (step.has_retries, step.lacks_key) = (has_retries, lacks_key);
    step
}

/// Decodes a checkpoint into the step's result. If that is not possible, returns the reason for a stall.
fn decode<T>(codec: Codec<T>, key: &str, content: &Content) -> Result<Result<T, Failure>, Stall> {
    let decoded = match content {
        Content::Output(json) => (codec.decode)(json).map(Ok),
        Content::Error(json) => Failure::from_json(json).and_then(|failure| match failure.kind() {
            FailureKind::Unknown => Err("its failure is of a kind that only a newer release knows".to_owned()),
            _ => Ok(Err(failure)),
        }),
        Content::Refusal(reason) => return Err(Stall::for_operator(reason)),
    };
    decoded.map_err(|why| undecodable(key, &why))
}

pub(crate) fn undecodable(key: &str, why: &str) -> Stall {
    Stall::mismatch(&format!(
        "the value recorded for step {key:?} does not decode: {why}. Make the step's type accept it or, if it was \
         supplied, supply another and resume"
    ))
}

impl<T> Step<T> {
    pub(super) fn new(cx: &mut Ctx<'_>, name: &str, task: Task, codec: Codec<T>, fingerprint: Option<i64>) -> Self {
        let key = cx.keys.step(name);
        Self::keyed(cx, key, task, codec, fingerprint)
    }

    pub(super) fn keyed(cx: &Ctx<'_>, key: String, task: Task, codec: Codec<T>, fingerprint: Option<i64>) -> Self {
        let (run, key) = (cx.run.clone(), Arc::<str>::from(key));
        if !current_workflow::is(&*run) {
            run.replay.stall(&format!(
                "step {key:?} was called from inside another step, which a replay skips. Call it from the workflow's \
                 body, then resume"
            ));
        }
        let shielded = cx.shielded || !task.can_fail();
        let item = cx.item.clone().filter(|_| !shielded);
        let cancellation = item.as_ref().and_then(|item| item.pending_cancellation());
        let outcome = cancellation.filter(|_| !run.replay.is_kept(&key)).map(|it| Content::Error(it.to_json().into()));
        let (path, scope) = (cx.keys.path().clone(), cx.scope.clone());
        let (seen, accepts) = (scope.as_deref().map(Scope::seen), codec.accepts);
        let (op, seen) = match outcome {
            Some(_) => {
                run.replay.note_cancelled(&path);
                (UNREGISTERED, 0)
            }
            None => run.replay.register(Call { key: key.clone(), path, task, fingerprint, shielded, seen, accepts }),
        };
        let (message, lacks_key, has_retries) = Default::default();
        Self { run, op, key, fingerprint, seen, shielded, item, scope, outcome, message, codec, lacks_key, has_retries }
    }

    /// Whether the body may need its arguments again after a failure.
    pub fn has_retries(&self) -> bool {
        self.has_retries
    }

    /// Waits until the body is to be executed. Returns `None` once the step has its outcome.
    pub async fn next_execution(&mut self) -> Option<Execution<'_, T>> {
        if self.outcome.is_some() {
            return None;
        }
        match poll_fn(|cx| self.poll_event(cx)).await {
            Event::Grant(grant) => Some(Execution::new(self, grant)),
            Event::Outcome(Outcome { number, content, message }, is_late) => {
                self.scope.iter().filter(|_| !is_late).for_each(|scope| scope.note_outcome(number));
                (self.outcome, self.message) = (Some(content), message);
                None
            }
        }
    }

    /// A grant can be picked up long after it was given. If the run has stalled meanwhile, or the worker may no longer
    /// begin an effect, the grant is refused and the step goes on waiting.
    fn poll_event(&self, cx: &Context<'_>) -> Poll<Event<Grant>> {
        match ready!(self.run.replay.poll_event(self.op, cx.waker(), has_budget_remaining())) {
            Event::Grant(grant) if self.run.replay.stall_reason().is_some() || !(grant.may_begin)() => {
                let _ = grant.reply.send(Report::NotPolled);
                Poll::Pending
            }
            event => Poll::Ready(event),
        }
    }

    /// The outcome of a wait, with the id of the message that ended it.
    pub(super) async fn outcome_and_message(mut self) -> Result<(T, Option<i64>), Failure> {
        while self.next_execution().await.is_some() {}
        let message = self.message;
        Ok((self.outcome().await?, message))
    }

    /// The recorded outcome, decoded, on the first pass as on every replay.
    pub async fn outcome(mut self) -> Result<T, Failure> {
        let content = loop {
            match self.outcome.take() {
                Some(content) => break content,
                None => drop(self.next_execution().await),
            }
        };
        match decode(self.codec, &self.key, &content) {
            Ok(outcome) => {
                return outcome.inspect_err(|failure| self.item.iter().for_each(|item| item.note_failure(failure)));
            }
            Err(stall) => self.run.replay.stall_as(stall),
        }
        pending().await
    }
}

impl<T> Drop for Step<T> {
    fn drop(&mut self) {
        self.run.replay.unregister(self.op, &self.key);
    }
}
