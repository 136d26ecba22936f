//! Showing operators the attempts that are taking long, and passing their interruptions on.
//!
//! An execution is noted in memory as it begins, and a loop of the worker's finds those that have grown old. So a step is found even if
//! it blocks its thread.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Worker;
use crate::replay::{Request, Task};
use crate::store::LongAttempt;

/// How old an attempt must be before it is reported, and how often the worker reports.
const LONG: Duration = Duration::from_secs(1);
/// A worker reports only this many, the oldest first.
const MOST_REPORTED: usize = 1000;

/// The executions that are under way in one pass, by operation.
#[derive(Default)]
pub(super) struct Executions(Mutex<HashMap<u64, Entry>>);

struct Entry {
    key: Arc<str>,
    attempt: u32,
    is_tx: bool,
    began: Instant,
    /// Set when it is first reported.
    number: Option<i64>,
    interrupt: CancellationToken,
}

/// Counts an execution as under way until this is dropped.
pub(super) struct UnderWay<'e> {
    executions: &'e Executions,
    op: u64,
    /// Fires if an operator interrupts it.
    pub interrupt: CancellationToken,
}

impl Executions {
    pub fn begin(&self, request: &Request, attempt: u32) -> UnderWay<'_> {
        let (key, interrupt) = (request.key.clone(), CancellationToken::new());
        let is_tx = matches!(&request.task, Task::Step(spec, ..) if spec.isolation.is_some());
        let entry = Entry { key, attempt, is_tx, began: Instant::now(), number: None, interrupt: interrupt.clone() };
        self.0.lock().insert(request.op, entry);
        UnderWay { executions: self, op: request.op, interrupt }
    }

    /// Whether a step other than a tx step is running.
    pub fn has_plain_step(&self) -> bool {
        self.0.lock().values().any(|entry| !entry.is_tx)
    }
}

impl Drop for UnderWay<'_> {
    fn drop(&mut self) {
        self.executions.0.lock().remove(&self.op);
    }
}

impl Worker {
    /// Never returns.
    pub(super) async fn report_long_attempts(&self) {
        let (mut last_number, mut may_have_rows) = (0, false);
        loop {
            sleep(LONG).await;
            let (attempts, interrupts): (Vec<_>, Vec<_>) = self.long_attempts(&mut last_number).into_iter().unzip();
            may_have_rows |= !attempts.is_empty();
            if !may_have_rows {
                continue;
            }
            match self.store.report_attempts(self.lease().id, &attempts).await {
                Ok(interrupted) => {
                    may_have_rows = !attempts.is_empty();
                    let all = attempts.iter().zip(interrupts);
                    all.filter(|(it, _)| interrupted.contains(&it.number))
                        .for_each(|(_, interrupt)| interrupt.cancel());
                }
                Err(error) => self.store.report("report the steps that are running", &error),
            }
        }
    }

    fn long_attempts(&self, last_number: &mut i64) -> Vec<(LongAttempt, CancellationToken)> {
        let passes: Vec<_> = self.held.lock().values().cloned().collect();
        let mut found = Vec::new();
        for pass in passes {
            for entry in pass.executions.0.lock().values_mut().filter(|entry| entry.began.elapsed() >= LONG) {
                let number = *entry.number.get_or_insert_with(|| {
                    *last_number += 1;
                    *last_number
                });
                let (id, key, age) = (pass.id.clone(), entry.key.clone(), entry.began.elapsed());
                let attempt = LongAttempt { number, id, workflow: pass.workflow, key, attempt: entry.attempt, age };
                found.push((attempt, entry.interrupt.clone()));
            }
        }
        found.sort_by_key(|(attempt, _)| Reverse(attempt.age));
        found.truncate(MOST_REPORTED);
        found
    }
}
