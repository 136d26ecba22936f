//! Starting many runs at once.

use std::fmt;

use futures_util::future::BoxFuture;
use sqlx::{Connection, PgConnection};

use super::{Engine, Handle, Start};
use crate::model::current_workflow;
use crate::store::{Found, NewRun};
use crate::worker::Wakeup;
use crate::{Error, Workflow};

/// Runs that are about to be started together, from [`Engine::start_all`]. Await it, or make it part of a
/// transaction with [`in_tx`](Self::in_tx). It gives a handle for each, in order.
///
/// Either all are started or none is. Each is idempotent as a single [`Start`] is, so the whole is safe to repeat.
#[must_use = "no run is started until this is awaited"]
pub struct StartAll<W: Workflow> {
    engine: Engine,
    starts: Vec<Start<W>>,
}

impl Engine {
    /// Starts many runs in one commit, with a statement for each 25,000 runs or 8 MiB of input. They are queued in
    /// the order given.
    ///
    /// ```no_run
    /// # use durable::{Ctx, Engine, Failure, workflow};
    /// # #[workflow] async fn remind(cx: &mut Ctx<'_>, user: u64) -> Result<(), Failure> { Ok(()) }
    /// # async fn example(engine: Engine) -> Result<(), durable::Error> {
    /// let starts = (0..100_000).map(|user| remind::start(&engine, format!("remind-{user}"), user).queue("mail"));
    /// let runs = engine.start_all(starts).await?;
    /// # Ok(()) }
    /// ```
    pub fn start_all<W: Workflow>(&self, starts: impl IntoIterator<Item = Start<W>>) -> StartAll<W> {
        StartAll { engine: self.clone(), starts: starts.into_iter().collect() }
    }
}

impl<W: Workflow> StartAll<W> {
    /// Starts the runs in the application's transaction: they exist if and only if that commits.
    ///
    /// # Errors
    ///
    /// As for [`Start::in_tx`]. After a conflict, or a signal for a run that has finished, none of them has been started
    /// or signalled.
    pub async fn in_tx(self, tx: &mut PgConnection) -> Result<Vec<Handle<W>>, Error> {
        let (engine, runs) = self.check().await?;
        if !tx.is_in_transaction() {
            return Err(Error::NoTransaction);
        }
        Ok(handles(&engine, engine.store().queue_all_in(tx, &runs).await??))
    }

    async fn check(self) -> Result<(Engine, Vec<NewRun>), Error> {
        current_workflow::forbid("start_all")?;
        let mut runs = Vec::with_capacity(self.starts.len());
        for (index, start) in self.starts.into_iter().enumerate() {
            runs.push(start.check().map_err(|error| error.at(index))?.1);
            tokio::task::coop::consume_budget().await;
        }
        Ok((self.engine, runs))
    }
}

impl<W: Workflow> IntoFuture for StartAll<W> {
    type Output = Result<Vec<Handle<W>>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let (engine, runs) = self.check().await?;
            Ok(handles(&engine, engine.store().queue_all(&runs).await??))
        })
    }
}

fn handles<W: Workflow>(engine: &Engine, runs: Vec<Found>) -> Vec<Handle<W>> {
    engine.client.wakeups.broadcast(Wakeup::WOKEN);
    runs.into_iter().map(|found| Handle::started(engine.clone(), found, None)).collect()
}

impl<W: Workflow> fmt::Debug for StartAll<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StartAll").field("workflow", &W::NAME).field("runs", &self.starts.len()).finish()
    }
}
