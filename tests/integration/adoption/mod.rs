//! What a real codebase needs: its own errors and structure, a context, hooks, long and unrepeatable steps, and secrets.

mod at_most_once;
mod context;
mod declarations;
mod errors;
mod heartbeats;
mod hooks;
mod kit;
mod logging;
mod options;
mod secrets;
mod states;

use durable::{Builder, Handle, Signal, Start, Workflow};
use support::soon;

const GO: Signal<()> = Signal::new("go");

/// A worker that replays a run after every wait.
fn forgetful(builder: Builder) -> Builder {
    builder.waiting_in_memory(0)
}

async fn output<W: Workflow>(start: Start<W>) -> W::Output {
    finished(&start.await.unwrap()).await
}

async fn finished<W: Workflow>(run: &Handle<W>) -> W::Output {
    soon(run.result()).await.unwrap()
}
