//! Spans, and the trace context that goes from a run's starter to its workers. Spans never include payloads.

use tracing::Span;
use tracing::field::Empty;

use crate::model::{Claim, Release};
use crate::replay::split;

/// The span of one pass over a run.
pub(crate) fn pass_span(Claim { name, id, run_id, trace, .. }: &Claim) -> Span {
    let span = tracing::info_span!(
        parent: None, "run", workflow = name, id, %run_id, status = Empty, otel.name = Empty, otel.status_code = Empty
    );
    name_for_export(&span, name);
    trace.iter().for_each(|stored| context::make_parent(stored, &span));
    span
}

/// Records on the current span the status in which the pass released the run.
pub(crate) fn note_release(release: Option<&Release>) {
    let span = Span::current();
    span.record("status", release.map_or("lost", Release::status));
    mark_for_export(&span, matches!(release, Some(Release::Failed(_) | Release::Stalled(_))));
}

/// The span of one execution of a step's body. A replayed step does not execute, so it has no span.
pub(crate) fn step_span(key: &str, attempt: u32) -> Span {
    let span = tracing::info_span!("step", key, attempt, outcome = Empty, otel.name = Empty, otel.status_code = Empty);
    name_for_export(&span, split(key).1);
    span
}

/// The span of one batch of a step's calls. It belongs to no one run.
pub(crate) fn batch_span(step: &str, calls: usize) -> Span {
    let span = tracing::info_span!(parent: None, "batch", step, calls, otel.name = Empty);
    name_for_export(&span, step);
    span
}

pub(crate) fn note_outcome(span: &Span, outcome: &str) {
    span.record("outcome", outcome);
    mark_for_export(span, !matches!(outcome, "ok" | "not_yet" | "interrupted"));
}

fn name_for_export(span: &Span, name: &str) {
    if cfg!(feature = "opentelemetry") {
        span.record("otel.name", name);
    }
}

fn mark_for_export(span: &Span, has_failed: bool) {
    if cfg!(feature = "opentelemetry") && has_failed {
        span.record("otel.status_code", "error");
    }
}

pub(crate) use context::current;

#[cfg(feature = "opentelemetry")]
mod context {
    use std::collections::HashMap;

    use opentelemetry::Context;
    use opentelemetry::propagation::TextMapPropagator;
    use opentelemetry::trace::TraceContextExt;
    use opentelemetry_sdk::propagation::TraceContextPropagator;
    use tracing::Span;
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use crate::model::text::storable;

    /// The W3C asks that a tracestate of up to this length be passed on. A longer one is dropped.
    const LONGEST_STATE: usize = 512;

    /// The caller's W3C traceparent and, after a space, any tracestate. This is a stored format.
    pub(crate) fn current() -> Option<String> {
        let contexts = [Span::current().context(), Context::current()];
        let context = contexts.iter().find(|context| context.span().span_context().is_valid())?;
        let mut headers = HashMap::new();
        TraceContextPropagator::new().inject_context(context, &mut headers);
        let parent = headers.remove("traceparent")?;
        let state = headers.remove("tracestate").filter(|state| (1..=LONGEST_STATE).contains(&state.len()));
        Some(state.map_or(parent.clone(), |state| storable(&format!("{parent} {state}"))))
    }

    fn parse(stored: &str) -> Context {
        let names = ["traceparent", "tracestate"].map(str::to_owned);
        let headers: HashMap<_, _> = names.into_iter().zip(stored.splitn(2, ' ').map(str::to_owned)).collect();
        TraceContextPropagator::new().extract_with_context(&Context::new(), &headers)
    }

    pub(super) fn make_parent(stored: &str, span: &Span) {
        // Setting the parent fails only if nothing exports the span, and then no parent is needed.
        let _ = span.set_parent(parse(stored));
    }

    #[test]
    fn a_stored_context_is_read_and_written_again_as_it_was() {
        const IDS: &str = "00-0000000000000000000000000000000a-000000000000000b";
        // Of the flags, the W3C has only "sampled" passed on.
        for (stored, written) in [("01 k=v,l=w", "01 k=v,l=w"), ("00", "00"), ("03", "01")] {
            let _attached = parse(&format!("{IDS}-{stored}")).attach();
            assert_eq!(current(), Some(format!("{IDS}-{written}")));
        }
        let _attached = parse("not a traceparent").attach();
        assert_eq!(current(), None);
    }
}

#[cfg(not(feature = "opentelemetry"))]
mod context {
    pub(crate) fn current() -> Option<String> {
        None
    }

    pub(super) fn make_parent(_: &str, _: &tracing::Span) {}
}
