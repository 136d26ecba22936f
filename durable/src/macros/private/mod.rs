//! What the macros' expansions call. Not part of the public API, and free to change in any release.

mod arguments;
mod declaration;
mod inline;
mod results;

pub use arguments::*;
pub use declaration::*;
pub use inline::*;
pub use results::*;
pub use {linkme, serde, sqlx};

pub use crate::model::{FindValue, Isolation, Late, StepSpec, TYPED_FAILURES, TypedValue};
pub use crate::round_trip::{Codec, private as round_trip};
pub use crate::worker::{INLINE_STEPS, STEP_NAMES, StepFunction, StepSite};
pub use crate::workflow::{
    BatchSupplier, CallSite, Step, StepCall, call, call_batched, call_batched_or_skip, call_or_skip,
};
use crate::{Ctx, Engine, Error, Handle, RoundTrip, Schedule, Start, StartChild, Workflow, WorkflowId};

pub fn start<W: Workflow>(engine: &Engine, id: WorkflowId, input: W::Input) -> Start<W> {
    Start::new(engine, id, input)
}

pub fn handle<W: Workflow>(engine: &Engine, id: WorkflowId) -> Handle<W> {
    Handle::new(engine.clone(), id.0, None)
}

pub fn schedule<W: Workflow>(name: String, input: W::Input) -> Schedule {
    Schedule::new(name, W::NAME, input, W::INPUT)
}

pub async fn resume<W: Workflow>(engine: &Engine, id: WorkflowId) -> Result<Handle<W>, Error> {
    handle(engine, id).resume().await
}

pub fn child<'a, 'run, W: Workflow>(cx: &'a mut Ctx<'run>, input: W::Input) -> StartChild<'a, 'run, W> {
    StartChild::new(cx, input)
}

pub async fn continue_as_new<W: Workflow, T>(cx: &mut Ctx<'_>, input: W::Input) -> T {
    crate::workflow::continue_as_new::<W, T>(cx, input).await
}

pub const fn codec<T: RoundTrip>() -> Codec<T> {
    Codec::new()
}
