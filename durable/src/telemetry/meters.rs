//! Counters and histograms. Every label is a `&'static str` from the program's code, so the number of series is
//! bounded.
#![cfg_attr(not(feature = "metrics"), allow(unused_variables, dead_code))]

use std::time::Instant;

#[cfg(feature = "metrics")]
use metrics::{Unit, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram};

use crate::model::Release;

/// Runs the code only if the `metrics` feature is on.
macro_rules! measure {
    ($($code:tt)*) => {
        #[cfg(feature = "metrics")]
        { $($code)* }
    };
}

/// Gives the recorder each metric's unit and meaning.
pub(crate) fn describe() {
    measure! {
        describe_counter!("durable_passes_total", Unit::Count, "Passes over runs, by the status in which they left the run");
        describe_histogram!("durable_pass_duration_seconds", Unit::Seconds, "How long each pass took");
        describe_histogram!("durable_claim_delay_seconds", Unit::Seconds, "How long a run had been due when it was claimed");
        describe_gauge!("durable_runs_held", Unit::Count, "Passes that are under way in this process");
        describe_counter!("durable_step_attempts_total", Unit::Count, "Executions of steps, by their outcome");
        describe_histogram!("durable_step_duration_seconds", Unit::Seconds, "How long each execution of a step took");
        describe_histogram!("durable_batch_rows", Unit::Count, "How many writes shared each commit");
        describe_histogram!("durable_batch_duration_seconds", Unit::Seconds, "How long each batch of writes took");
        describe_counter!("durable_runs_taken_over_total", Unit::Count, "Runs of dead workers that this worker queued again");
        describe_counter!("durable_leases_lost_total", Unit::Count, "Times that this worker's runs were taken over");
        describe_counter!("durable_database_faults_total", Unit::Count, "Statements that failed, and will be retried");
    }
}

/// Measures one pass. The run counts as held until this is dropped.
pub(crate) struct Pass {
    workflow: &'static str,
    began: Instant,
}

impl Pass {
    pub fn begin(workflow: &'static str, waited: Option<f64>) -> Self {
        measure! {
            gauge!("durable_runs_held", "workflow" => workflow).increment(1);
            if let Some(waited) = waited {
                histogram!("durable_claim_delay_seconds", "workflow" => workflow).record(waited.max(0.0));
            }
        }
        Self { workflow, began: Instant::now() }
    }

    pub fn end(self, release: Option<&Release>) {
        measure! {
            let status = release.map_or("lost", Release::status);
            counter!("durable_passes_total", "workflow" => self.workflow, "status" => status).increment(1);
            histogram!("durable_pass_duration_seconds", "workflow" => self.workflow).record(self.began.elapsed());
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        measure!(gauge!("durable_runs_held", "workflow" => self.workflow).decrement(1););
    }
}

pub(crate) fn attempt_ended(workflow: &'static str, step: &'static str, outcome: &'static str, began: Instant) {
    measure! {
        counter!("durable_step_attempts_total", "workflow" => workflow, "step" => step, "outcome" => outcome).increment(1);
        histogram!("durable_step_duration_seconds", "workflow" => workflow, "step" => step).record(began.elapsed());
    }
}

pub(crate) fn batch_written(rows: usize, began: Instant) {
    measure! {
        histogram!("durable_batch_rows").record(rows as f64);
        histogram!("durable_batch_duration_seconds").record(began.elapsed());
    }
}

pub(crate) fn runs_taken_over(runs: i32) {
    measure!(counter!("durable_runs_taken_over_total").increment(runs.unsigned_abs().into()););
}

pub(crate) fn lease_lost() {
    measure!(counter!("durable_leases_lost_total").increment(1););
}

pub(crate) fn database_fault() {
    measure!(counter!("durable_database_faults_total").increment(1););
}
