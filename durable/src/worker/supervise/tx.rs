//! One attempt at a tx step. A transaction that is interrupted, by a conflict or a lost connection for example, is
//! repeated within the same attempt. If that keeps happening while the database answers, the run stalls.

use std::sync::Arc;

use super::{Attempted, Done, Supervisor};
use crate::model::{Content, Isolation, StepSpec};
use crate::replay::Outcome;
use crate::store::{Fault, FaultKind, Retries};
use crate::workflow::{Report, TxGrant, TxProgress};

impl<'p> Supervisor<'p> {
    pub(super) async fn attempt_tx(&mut self, spec: &StepSpec, isolation: Isolation) -> Result<Attempted, Done> {
        let mut retries: Option<Box<Retries<'_>>> = None;
        loop {
            let repeats = retries.as_ref().map_or(0, |retries| retries.tries());
            let fault = match self.transact(spec, isolation, repeats).await? {
                Report::Interrupted(fault) => fault,
                Report::NotPolled => {
                    Fault::new(FaultKind::NotPolled, "the workflow stopped polling it, so it was rolled back")
                }
                report => return self.interpret_report(report),
            };
            self.set_working(false);
            let (kind, retries) = (fault.kind, retries.get_or_insert_with(|| Box::new(self.tx_retries())));
            let pause = self.unless_dropped(Box::pin(retries.count(fault))).await?;
            let pause = pause.map_err(|gave_up| self.pass.give_up(gave_up))?;
            if kind == FaultKind::NotPolled { self.until_polled().await } else { self.pause(pause).await }?;
        }
    }

    pub(super) fn tx_retries(&self) -> Retries<'p> {
        Retries::new(self.store(), &self.pass.run.fence, format!("commit the tx step {:?}", self.request.key))
    }

    /// Runs one transaction. Returns `Err(Done)` if it committed, or if the supervisor has nothing more to do for another
    /// reason. Returns the report only if the transaction is over on the server and did not commit.
    async fn transact(&mut self, spec: &StepSpec, isolation: Isolation, repeats: u32) -> Result<Report, Done> {
        let pass = self.pass;
        let _run_permit = self.unless_dropped(pass.open_transactions.acquire()).await?;
        // A paused run may stay in memory for long, and must not keep a connection from other runs.
        let (tx_connection, worker_permit) = loop {
            self.until_allowed().await?;
            let reusable = pass.reusable.lock().take();
            match self.unless_dropped(pass.worker.tx_permits.take(reusable)).await? {
                Ok(_) if pass.is_paused() => {}
                Ok(taken) => break taken,
                Err(error) => {
                    let fault =
                        Fault::new(FaultKind::Other, format_args!("it got no connection from the pool: {error}"));
                    return Ok(Report::Interrupted(fault));
                }
            }
        };
        if let Some(wait) = self.take_rate_token().await? {
            return Ok(Report::Throttled(wait));
        }
        self.begin_work().await?;

        let progress = Arc::new(TxProgress::new(pass.lease.next_tag()));
        let grant = TxGrant { tx_connection: Some(tx_connection), isolation, repeats, progress: progress.clone() };
        let report = self.execute(spec, Some(grant)).await;

        if !matches!(report, Some(Report::Committed(_))) {
            progress.reusable.lock().take();
        }
        // Dropping a query does not stop it, and a COMMIT that got no answer may still arrive. End the backend, and
        // wait until it has gone, before checking whether the transaction committed.
        if progress.may_be_open() {
            self.end_transaction(progress.tag).await?;
        }
        match (progress.number.get(), report) {
            (Some(&number), Some(Report::Committed(json))) => {
                *pass.reusable.lock() = progress.reusable.lock().take().map(|pooled| (pooled, worker_permit));
                if repeats > 0 {
                    self.store().note_conflict_won();
                }
                pass.run.resolve(&self.request, Outcome { number, content: Content::Output(json), message: None });
                Err(Done)
            }
            (Some(&number), report) => self.adopt_if_recorded(number).await.and(report.ok_or(Done)),
            (None, report) => report.ok_or(Done),
        }
    }

    pub(super) async fn end_transaction(&self, tag: i64) -> Result<(), Done> {
        let store = self.store();
        let end = || async move {
            match store.end_transactions(&[tag]).await? {
                0 => Ok(()),
                _ => Err(Fault::new(FaultKind::Conflict, "its backend has been told to exit, and has not")),
            }
        };
        self.pass.retry("end a tx step's transaction", end).await
    }
}
