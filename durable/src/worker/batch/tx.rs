//! A batch of tx steps: one transaction that fences all its runs, and commits the body's writes with all their checkpoints.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join, join_all};
use parking_lot::Mutex;
use sqlx::{Connection, PgConnection, PgTransaction};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::turns::{LONG_LOCK_WAIT, USUAL_LOCK_WAIT};
use super::{Call, Queue, Turn, Verdict, unless_crashed, until};
use crate::model::{Interruption, Isolation};
use crate::store::{StepOutput, StepWrite, breaks_connection, tx_step};
use crate::workflow::controls::Moment;
use crate::workflow::{Phase, Report, TxGrant, TxProgress, run_batch};

/// A transaction that takes longer is ended, and its batch divided. That also ends one whose connection has gone silent.
const LONGEST_TRANSACTION: Duration = Duration::from_secs(10);
/// How long a batch waits for one of its runs to be ready for the commit.
const LONGEST_WAIT_FOR_RUN: Duration = Duration::from_millis(250);
/// A batch whose results have more bytes is divided, so that its statement stays small.
const MOST_BYTES: usize = 8 << 20;

/// Why a transaction did not commit, or may not have.
enum Setback {
    /// The body failed, because of this if it was interrupted.
    Failed(Option<Interruption>),
    /// It has run out of time, and has been left open.
    TimedOut,
    /// The runs with these tokens cannot take part. They may have been lost, or have dropped a call or stopped polling it.
    Without(Vec<i64>),
    /// A call is no longer wanted, or has been supplied a value.
    Changed,
    /// The body has sent `COMMIT` or `ROLLBACK`.
    EndedByBody,
    /// One of the engine's own statements failed.
    Fault,
}

impl From<sqlx::Error> for Setback {
    fn from(error: sqlx::Error) -> Self {
        tracing::debug!(%error, "a batch failed; its calls go one by one");
        match tx_step::not_held(&error) {
            Some(tokens) => Self::Without(tokens),
            None if tx_step::was_ended(&error) => Self::EndedByBody,
            None => Self::Fault,
        }
    }
}

/// Sends back the calls that could be dropped because of another call in the batch, as the loser of a `select!` is. The others are
/// returned with each run's calls side by side.
pub(super) fn independent(mut calls: Vec<Call>) -> Vec<Call> {
    calls.sort_by_key(|call| call.run.fence.token);
    let mut kept: Vec<Call> = Vec::with_capacity(calls.len());
    for call in calls {
        let mut of_its_run = kept.iter().rev().take_while(|earlier| is_same_run(earlier, &call));
        match of_its_run.all(|earlier| earlier.batched.is_independent_of(&call.batched)) {
            true => kept.push(call),
            false => call.answer(Verdict::Alone(None), None),
        }
    }
    kept
}

fn is_same_run(a: &Call, b: &Call) -> bool {
    a.run.fence.token == b.run.fence.token
}

impl Queue {
    /// Answers every call: with its committed result if it can be had in a batch, and otherwise by sending the call back.
    pub(super) async fn commit_all(
        &self,
        calls: Vec<Call>,
        isolation: Isolation,
        lock_wait: Duration,
        turn: Option<Turn>,
    ) {
        let Some(mut calls) = self.ready_to_begin(calls) else { return };
        let (progress, numbers) = (Arc::new(TxProgress::new(self.lease.next_tag())), Mutex::new(Vec::new()));
        let is_unwanted = |call: &Call| call.is_dropped() || call.run.replay.wait_summary().is_terminating;
        let overlaps = turn.as_ref().is_some_and(|turn| turn.overlaps);
        let tried = tokio::select! {
            biased;
            tried = self.transact(&calls, isolation, lock_wait, &progress, &numbers, turn) => tried,
            () = until(|| calls.iter().any(is_unwanted)) => Err(Setback::Changed),
        };
        progress.reusable.lock().take();
        let numbers = numbers.into_inner();
        for (call, number) in calls.iter_mut().zip(&numbers) {
            match number {
                // No COMMIT was sent, and no key has a checkpoint, so there is nothing for a supervisor to find out.
                Some(number) if matches!(tried, Err(Setback::Without(_))) => call.run.replay.abandon_number(*number),
                _ => call.number = *number,
            }
        }
        let open = Some(progress.tag).filter(|_| progress.may_be_open());
        let is_over = open.is_none() || self.end_transaction(progress.tag).await;
        let can_divide = is_over && numbers.is_empty();
        let setback = match tried {
            Ok(outputs) => {
                let answer = |(call, json): (Call, _)| call.answer(Verdict::Ended(Report::Committed(json)), None);
                return calls.into_iter().zip(outputs).for_each(answer);
            }
            // Only a supervisor can settle a number that is in doubt, or go on trying to end a transaction.
            Err(setback) if !can_divide => setback,
            // It may only have waited for the batch before it.
            Err(Setback::Failed(Some(Interruption::LockTimeout))) if overlaps && lock_wait < LONG_LOCK_WAIT => {
                self.turns.lengthen();
                return Box::pin(self.commit_all(calls, isolation, LONG_LOCK_WAIT, None)).await;
            }
            // It had to wait, so the halves must not wait for each other too.
            Err(
                Setback::Failed(Some(Interruption::LockTimeout | Interruption::StatementTimeout)) | Setback::TimedOut,
            ) => {
                let [first, second] = self.halves(calls, isolation, USUAL_LOCK_WAIT);
                return join(first, second).map(drop).await;
            }
            Err(Setback::Failed(_)) => {
                let [first, second] = self.halves(calls, isolation, lock_wait);
                return first.then(|()| second).await;
            }
            Err(setback) => setback,
        };
        for call in calls {
            let verdict = match &setback {
                Setback::EndedByBody => Verdict::Ended(Report::ended_by_body(&call.request.key)),
                Setback::Without(tokens) if !tokens.contains(&call.run.fence.token) => Verdict::Again,
                Setback::Changed if !is_unwanted(&call) => Verdict::Again,
                _ => Verdict::Alone(None),
            };
            call.answer(verdict, open.filter(|_| !is_over));
        }
    }

    fn halves(&self, mut calls: Vec<Call>, isolation: Isolation, lock_wait: Duration) -> [BoxFuture<'_, ()>; 2] {
        let second = calls.split_off(calls.len() / 2);
        [calls, second].map(|half| self.commit_all(half, isolation, lock_wait, None).boxed())
    }

    /// Returns whether the transaction with this tag is known to be over.
    async fn end_transaction(&self, tag: i64) -> bool {
        for pause in [1, 5, 25, 125] {
            match self.environment.store.end_transactions(&[tag]).await {
                Ok(0) => return true,
                Ok(_) => sleep(Duration::from_millis(pause)).await,
                Err(_) => break,
            }
        }
        false
    }

    /// Runs one transaction, and returns the calls' results if it has committed. It puts the calls' numbers in `numbers`, once it has any.
    async fn transact(
        &self,
        calls: &[Call],
        isolation: Isolation,
        lock_wait: Duration,
        progress: &Arc<TxProgress>,
        numbers: &Mutex<Vec<Option<i64>>>,
        turn: Option<Turn>,
    ) -> Result<Vec<Arc<str>>, Setback> {
        let (tx_connection, _permit) = self.tx_permits.take(None).await?;
        if !(self.may_begin)() {
            return Err(Setback::Changed);
        }
        // Dropping the grant closes a connection whose transaction may be open.
        let mut grant =
            TxGrant { tx_connection: Some(tx_connection), isolation, repeats: 0, progress: progress.clone() };
        let connection = grant.tx_connection.as_mut().ok_or(Setback::Fault)?.connection();
        progress.set_open(true);
        let transaction = async {
            let fences: Vec<_> = calls.chunk_by(is_same_run).map(|calls| &*calls[0].run.fence).collect();
            let schema = &self.environment.store.schema;
            let mut tx = tx_step::begin_batch(connection, schema, &fences, isolation, progress.tag, lock_wait).await?;
            let written = self.write(calls, &mut tx, numbers).await;
            drop(turn);
            let ended = match written {
                Ok(_) => tx.commit().await,
                // A rollback would wait for the body's statement.
                Err(Setback::TimedOut) => return written,
                Err(_) => tx.rollback().await,
            };
            progress.set_open(ended.as_ref().is_err_and(breaks_connection));
            written.and_then(|outputs| Ok(ended.map(|()| outputs)?))
        };
        let tried = timeout(LONGEST_TRANSACTION, transaction).await.unwrap_or(Err(Setback::TimedOut));
        // If the body leaked a nested transaction, sqlx has only released a savepoint.
        if connection.is_in_transaction() {
            progress.set_open(true);
            return tried.and(Err(Setback::Fault));
        }
        tried
    }

    /// Runs the body, and writes the checkpoints.
    async fn write(
        &self,
        calls: &[Call],
        tx: &mut PgTransaction<'_>,
        numbers: &Mutex<Vec<Option<i64>>>,
    ) -> Result<Vec<Arc<str>>, Setback> {
        let sets_role = self.environment.role_setters.lock().contains(self.spec.name);
        let engine_role = if sets_role { Some(tx_step::role(tx).await?) } else { None };
        let outputs = self.run_body(calls, tx).await?;

        let assigned = self.assign_numbers(calls);
        numbers.lock().clone_from(&assigned);
        let assigned: Vec<i64> = assigned.into_iter().collect::<Option<_>>().ok_or(Setback::Changed)?;
        let (recorded, not_ready) =
            join(self.record(calls, &assigned, &outputs, tx, engine_role), not_ready(calls, &assigned)).await;
        match recorded {
            Err(error) if tx_step::was_recorded(&error) => Err(Setback::Changed),
            Err(error) => Err(error.into()),
            Ok(()) if not_ready.is_empty() => Ok(outputs),
            Ok(()) => Err(Setback::Without(not_ready)),
        }
    }

    async fn run_body(&self, calls: &[Call], tx: &mut PgTransaction<'_>) -> Result<Vec<Arc<str>>, Setback> {
        let (attempts, batched): (Vec<_>, Vec<_>) = calls.iter().map(|call| (call.attempt(), &*call.batched)).unzip();
        unless_crashed(calls, Moment::BeforeEffect).await;
        let phase = watch::Sender::new(Phase::Body);
        let body = run_batch(&self.environment, &batched, &attempts, Some(tx), &phase);
        let ended = timeout(self.spec.timeout.unwrap_or(Duration::MAX), body).await.map_err(|_| Setback::TimedOut)?;
        unless_crashed(calls, Moment::AfterEffect).await;
        let interruption = match ended {
            Ok(reports) => {
                let output = |report| if let Report::Returned(json) = report { Some(json) } else { None };
                let outputs: Option<Vec<Arc<str>>> = reports.into_iter().map(output).collect();
                match outputs.filter(|all| all.iter().map(|json| json.len()).sum::<usize>() <= MOST_BYTES) {
                    Some(outputs) => return Ok(outputs),
                    None => None,
                }
            }
            Err(failed) => {
                tracing::debug!(failure = ?failed.failure.message(), "a batch failed, and is divided");
                failed.failure.interruption()
            }
        };
        match tx_step::check(tx).await {
            Err(error) if !tx_step::was_aborted(&error) => Err(error.into()),
            _ => Err(Setback::Failed(interruption)),
        }
    }

    /// A number for each call, apart from those of the runs that have dropped one.
    fn assign_numbers(&self, calls: &[Call]) -> Vec<Option<i64>> {
        let _numbering = self.batcher.numbering.lock();
        let of_one_run = |calls: &[Call]| {
            let first = calls[0].run.replay.assign_numbers(&ops(calls));
            (0..).take(calls.len()).map(move |place| Some(first? + place))
        };
        calls.chunk_by(is_same_run).flat_map(of_one_run).collect()
    }

    /// Writes the checkpoints, under `engine_role` if the body is known to switch to another.
    async fn record(
        &self,
        calls: &[Call],
        numbers: &[i64],
        outputs: &[Arc<str>],
        tx: &mut PgConnection,
        engine_role: Option<String>,
    ) -> sqlx::Result<()> {
        let steps: Vec<StepWrite> = calls.iter().map(Call::step_write).collect();
        let checkpoint = |at: usize| StepOutput {
            step: &steps[at],
            number: numbers[at],
            json: &outputs[at],
            fingerprint: calls[at].request.fingerprint,
        };
        let (checkpoints, schema): (Vec<_>, _) =
            ((0..calls.len()).map(checkpoint).collect(), &self.environment.store.schema);
        tx_step::under_role(tx, engine_role.as_deref(), async move |tx| {
            tx_step::record_batch(tx, schema, &checkpoints).await
        })
        .await
    }
}

fn ops(calls: &[Call]) -> Vec<u64> {
    calls.iter().map(|call| call.request.op).collect()
}

/// Waits until each run is sure to get its calls' outcomes, and returns the tokens of those that were not in time.
async fn not_ready(calls: &[Call], numbers: &[i64]) -> Vec<i64> {
    let (deadline, mut place, mut waits) = (Instant::now() + LONGEST_WAIT_FOR_RUN, 0, Vec::new());
    for calls in calls.chunk_by(is_same_run) {
        let (run, ops, first) = (&calls[0].run, ops(calls), numbers[place]);
        place += calls.len();
        let is_ready = async move {
            if !poll_fn(|cx| run.replay.poll_next_to_be_delivered(ops[0], first, cx.waker())).await {
                return false;
            }
            run.replay.probe_all(&ops);
            poll_fn(|cx| run.replay.poll_all_polled(&ops, cx.waker())).await
        };
        waits.push(async move { (timeout_at(deadline, is_ready).await != Ok(true)).then_some(run.fence.token) });
    }
    join_all(waits).await.into_iter().flatten().collect()
}
