//! The transaction around a tx step's body.

use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sqlx::pool::PoolConnection;
use sqlx::{Connection, PgConnection, PgTransaction, Postgres};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::execution::{BodyRunner, Execution};
use super::{AttemptFailure, Phase, Report, Step, hooks};
use crate::model::{Interruption, Isolation, Stall};
use crate::replay::split;
use crate::store::tx_step;
use crate::store::{Fault, FaultKind, breaks_connection, is_transient};

/// A connection for one transaction.
pub(crate) enum TxConnection {
    Pooled(Pooled),
    /// A connection from outside the pool. Tx steps may hold only part of the pool, and a step that the workflow has
    /// stopped polling keeps its connection. When such steps have used up that part, the next step opens one of these.
    Own(PgConnection),
}

pub(crate) struct Pooled {
    pub connection: PoolConnection<Postgres>,
    /// When the connection was taken from the pool.
    pub since: Instant,
    pub _permit: OwnedSemaphorePermit,
}

impl TxConnection {
    pub fn connection(&mut self) -> &mut PgConnection {
        match self {
            Self::Pooled(pooled) => &mut pooled.connection,
            Self::Own(connection) => connection,
        }
    }
}

/// How far a transaction got. If the execution is interrupted, the supervisor uses this to end the transaction and to
/// find out whether it committed.
pub(crate) struct TxProgress {
    /// The backend tag, by which the transaction can be found on the server.
    pub tag: i64,
    /// True from before BEGIN until COMMIT or ROLLBACK has been answered.
    open: AtomicBool,
    /// The outcome's number, which is set just before the checkpoint is written. While it is unset, the transaction
    /// cannot have committed.
    pub number: OnceLock<i64>,
    /// The bytes of the step's result, once it is being sent.
    result_size: AtomicUsize,
    /// The pooled connection, once the transaction has ended cleanly.
    pub reusable: Mutex<Option<Pooled>>,
}

impl TxProgress {
    pub fn new(tag: i64) -> Self {
        let (open, number, result_size, reusable) = Default::default();
        Self { tag, open, number, result_size, reusable }
    }

    pub fn result_size(&self) -> usize {
        self.result_size.load(Ordering::Relaxed)
    }

    pub fn set_open(&self, may_be_open: bool) {
        self.open.store(may_be_open, Ordering::Relaxed);
    }

    pub fn may_be_open(&self) -> bool {
        self.open.load(Ordering::Relaxed)
    }
}

/// The part of a grant that only a tx step has.
pub(crate) struct TxGrant {
    pub tx_connection: Option<TxConnection>,
    pub isolation: Isolation,
    /// How many earlier transactions of this attempt were interrupted.
    pub repeats: u32,
    pub progress: Arc<TxProgress>,
}

impl Drop for TxGrant {
    /// Closes a connection whose transaction may still be open. If it went back to the pool, the pool would wait for
    /// its statement to finish.
    fn drop(&mut self) {
        let Some(TxConnection::Pooled(pooled)) = self.tx_connection.take() else { return };
        if self.progress.may_be_open() {
            drop(pooled.connection.detach());
        } else {
            *self.progress.reusable.lock() = Some(pooled);
        }
    }
}

impl<T> Drop for Execution<'_, T> {
    /// Stalls the run if the body leaked a nested transaction. In that case sqlx's `commit` has only released a
    /// savepoint, and has reported success although the real transaction is still open.
    fn drop(&mut self) {
        let Some(TxGrant { tx_connection: Some(tx_connection), progress, .. }) = &mut self.tx else { return };
        if !progress.may_be_open() && tx_connection.connection().is_in_transaction() {
            progress.set_open(true);
            self.runner.report = Some(stall(&format!(
                "tx step {:?} leaked a nested transaction, and was rolled back. Commit or drop it, then resume",
                self.runner.step.key
            )));
        }
    }
}

fn stall(reason: &str) -> Report {
    Report::Stall(Stall::for_operator(reason))
}

fn interrupted(kind: FaultKind, cause: impl ToString) -> Report {
    Report::Interrupted(Fault::new(kind, cause))
}

fn swallowed_error() -> Report {
    Report::Failed(AttemptFailure::retryable(
        "the step returned Ok after one of its statements failed, which aborts a transaction. Return the error, or run \
         the statement in a nested `begin()`",
    ))
}

fn is_interruption(error: &sqlx::Error) -> bool {
    is_transient(error) || breaks_connection(error)
}

/// Commits or rolls back the transaction that [`Execution::begin`] opened.
pub struct Committer<'t, 's, T> {
    runner: &'t mut BodyRunner<'s, T>,
    progress: &'t TxProgress,
    is_repeat: bool,
    /// The Postgres role that the transaction began with, if the step is known to switch to another.
    role: Option<String>,
}

impl<'s, T> Execution<'s, T> {
    /// Opens the transaction and checks the fence, and then runs the hooks. Returns `None` if it cannot be opened, or the grant is withdrawn.
    pub async fn begin(&mut self) -> Option<(PgTransaction<'_>, Committer<'_, 's, T>)> {
        let Self { tx, runner } = self;
        let TxGrant { tx_connection, isolation, repeats, progress } = tx.as_mut()?;
        let run = &runner.step.run;
        progress.set_open(true);
        let connection = tx_connection.as_mut()?.connection();
        let sets_role = run.environment.role_setters.lock().contains(split(&runner.step.key).1);
        let begin = async {
            let schema = &run.environment.store.schema;
            let mut tx = tx_step::begin(connection, schema, &run.fence, *isolation, progress.tag).await?;
            let role = if sets_role { Some(tx_step::role(&mut tx).await?) } else { None };
            Ok((tx, role))
        };
        match runner.poll_as_step(begin).await? {
            Ok((mut tx, role)) => {
                if !run.environment.hooks.is_empty() {
                    runner.phase.send_replace(Phase::Body);
                    let hooks =
                        Box::pin(async { hooks::begin_tx(&run.environment.hooks, &runner.attempt(), &mut tx).await });
                    if let Err(failure) = runner.poll_as_step(hooks).await? {
                        runner.phase.send_replace(Phase::Closing);
                        runner.report = Some(Report::of_failure(AttemptFailure::retryable(failure)));
                    }
                }
                return Some((tx, Committer { runner, progress, is_repeat: *repeats > 0, role }));
            }
            Err(error) if tx_step::is_lost(&error) => runner.report = Some(Report::Lost),
            Err(error) if breaks_connection(&error) => {
                runner.report = Some(interrupted(FaultKind::BadConnection, error))
            }
            Err(error) => runner.report = Some(Report::Interrupted(error.into())),
        }
        None
    }
}

impl<'s, T> Committer<'_, 's, T> {
    /// What runs the body.
    pub fn runner(&mut self) -> &mut BodyRunner<'s, T> {
        self.runner
    }

    /// Commits the body's writes with its checkpoint, or rolls them back.
    pub async fn finish(self, tx: PgTransaction<'_>) {
        let report = match self.runner.report.take() {
            None => None,
            Some(Report::Returned(json)) => self.runner.poll_as_step(self.commit(tx, json)).await,
            Some(report) => self.runner.poll_as_step(self.roll_back(tx, report)).await,
        };
        self.runner.report = report;
    }

    async fn commit(&self, mut tx: PgTransaction<'_>, json: Arc<str>) -> Report {
        let Step { run, op, key, .. } = self.runner.step;
        let number = *self.progress.number.get_or_init(|| run.replay.assign_number(*op));
        self.progress.result_size.store(json.len(), Ordering::Relaxed);
        let report = match self.record(&mut tx, number, &json).await {
            Ok(true) if !self.is_first_in_order(number).await => {
                interrupted(FaultKind::Conflict, "an earlier outcome of its run is slow to commit")
            }
            Ok(true) => {
                return match self.note_end(tx.commit().await) {
                    Ok(()) => Report::Committed(json),
                    Err(error) if is_interruption(&error) => Report::Interrupted(error.into()),
                    // A deferred constraint has failed. That is the step's error, just as an immediate constraint's
                    // would be.
                    Err(error) => Report::Failed(AttemptFailure::retryable(error)),
                };
            }
            Ok(false) => interrupted(FaultKind::Other, "a value was supplied for the step"),
            Err(error) if tx_step::was_ended(&error) => self.ended_by_body(),
            Err(error) if tx_step::was_forbidden(&error) && self.role.is_none() => {
                run.environment.role_setters.lock().insert(split(key).1.to_owned());
                interrupted(FaultKind::Other, "it may have left a role set that cannot write its checkpoint")
            }
            Err(error) if tx_step::was_aborted(&error) => swallowed_error(),
            Err(error) if is_interruption(&error) => Report::Interrupted(error.into()),
            Err(error) => stall(&format!(
                "the checkpoint of tx step {key:?} was refused, and its writes rolled back: {error}. Remove the \
                 cause, then resume"
            )),
        };
        let _ = self.note_end(tx.rollback().await);
        report
    }

    /// Writes the checkpoint, and returns false if the key already has one. If the step is known to switch roles, the
    /// checkpoint is written under the original role. That costs four round trips, so other steps skip it.
    async fn record(&self, tx: &mut PgConnection, number: i64, json: &str) -> sqlx::Result<bool> {
        let Step { run, key, fingerprint, seen, .. } = self.runner.step;
        let (step, schema) = (self.runner.facts.step_write(run, key, *seen), &run.environment.store.schema);
        let (fingerprint, is_repeat) = (*fingerprint, self.is_repeat);
        tx_step::under_role(tx, self.role.as_deref(), async move |tx| {
            tx_step::record(tx, schema, &step, number, json, fingerprint, is_repeat).await
        })
        .await
    }

    /// Waits until this step's outcome will be the next to reach the workflow. No other outcome can then make the
    /// workflow drop the step after it has committed, so a compensation that is registered after the step is never
    /// missed.
    ///
    /// Returns false after a second, because an earlier step's commit may be waiting for this transaction's locks.
    async fn is_first_in_order(&self, number: i64) -> bool {
        let Step { run, op, .. } = self.runner.step;
        timeout(Duration::from_secs(1), poll_fn(|_| run.replay.poll_first_in_order(*op, number))).await.is_ok()
    }

    /// Rolls back after a body that gave no value to record. An error that is not the step's own is reported as an
    /// interruption, which does not use up an attempt.
    async fn roll_back(&self, mut tx: PgTransaction<'_>, report: Report) -> Report {
        let report = match (tx_step::check(&mut tx).await, report) {
            (Err(error), _) if tx_step::was_ended(&error) => self.ended_by_body(),
            (Err(error), _) if is_interruption(&error) => Report::Interrupted(error.into()),
            (checked, Report::Failed(failed)) => {
                let text = format!("{:#}", failed.failure);
                let was_aborted = checked.is_err_and(|error| tx_step::was_aborted(&error));
                match failed.failure.interruption().or(Interruption::mentioned_in(&text).filter(|_| was_aborted)) {
                    Some(Interruption::Conflict) => interrupted(FaultKind::Conflict, text),
                    Some(Interruption::Unavailable) => interrupted(FaultKind::Other, text),
                    // The transaction is left open, so that its connection is closed with all its prepared statements. A
                    // pooler then closes its own connection to the server, where it would keep them otherwise.
                    Some(Interruption::StaleStatement) => return interrupted(FaultKind::BadConnection, text),
                    Some(Interruption::LockTimeout) => self.timed_out("lock_timeout", failed, text).await,
                    Some(Interruption::StatementTimeout) => self.timed_out("statement_timeout", failed, text).await,
                    None => Report::Failed(failed),
                }
            }
            (Err(error), Report::NotYet) if tx_step::was_aborted(&error) => swallowed_error(),
            (_, Report::Unstorable(why)) => {
                stall(&format!("{why}. Its writes were rolled back. Change the step, then resume"))
            }
            (_, report) => report,
        };
        let _ = self.note_end(tx.rollback().await);
        report
    }

    /// A timeout is the step's own error, unless every session has that timeout and a migration has locked a table.
    async fn timed_out(&self, setting: &'static str, failed: AttemptFailure, text: String) -> Report {
        let store = &self.runner.step.run.environment.store;
        match store.has_met_table_lock(setting, self.progress.tag, self.runner.facts.began).await {
            Ok(false) => Report::Failed(failed),
            Ok(true) => interrupted(FaultKind::Conflict, format_args!("{text}, while a table was locked")),
            Err(_) => interrupted(FaultKind::Other, text),
        }
    }

    /// Notes the answer to COMMIT or ROLLBACK. Even an error ends the transaction, unless the connection broke, in
    /// which case it may still be open.
    fn note_end(&self, answer: sqlx::Result<()>) -> sqlx::Result<()> {
        self.progress.set_open(answer.as_ref().is_err_and(breaks_connection));
        answer
    }

    fn ended_by_body(&self) -> Report {
        Report::ended_by_body(&self.runner.step.key)
    }
}

impl Report {
    pub fn ended_by_body(key: &str) -> Self {
        stall(&format!(
            "tx step {key:?} ended the transaction that it was given, with COMMIT or ROLLBACK. What it wrote before that \
             was rolled back, but what it wrote after may have been committed. Check the data and change the step, \
             then resume"
        ))
    }
}
