//! Listing and counting runs.

use std::collections::BTreeMap;
use std::pin::pin;

use futures_util::{Stream, TryStreamExt, stream};
use serde::Serialize;

use super::partial::require_none;
use super::{Admin, Count, Cursor, Filter, Run};
use crate::model::id;
use crate::{Error, Status, WorkflowId};

const LARGEST_PAGE: usize = 1000;

/// Some runs, and where the next page begins.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Page {
    /// The newest first, unless the filter has an [`id_prefix`](Filter::id_prefix) or is for runs that have [`stopped`](Filter::stopped).
    pub runs: Vec<Run>,
    /// `None` on the last page.
    pub next: Option<Cursor>,
    /// The host and the port of each Citus node that is down. If there are any, the page is partial: it lacks their runs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes_down: Vec<String>,
}

pub(super) fn cursor_after(run: &Run, filter: &Filter) -> Cursor {
    let at = run.stopped_at.filter(|_| filter.stopped.is_some()).unwrap_or(run.created_at);
    Cursor { at: at.as_microsecond(), id: run.id.clone() }
}

impl Admin {
    /// Up to `limit` runs, from the start or from a page's [`next`](Page::next). It reads no payload, and its cost
    /// does not grow with the number of runs. If a tag or the time of stopping is combined with another condition, the cost grows with the number of runs
    /// that the narrower of them admits and the page passes over.
    ///
    /// # Errors
    ///
    /// If the limit is not from 1 to 1,000, or the filter has text that no run can have.
    pub async fn list(&self, filter: &Filter, limit: usize, after: Option<&Cursor>) -> Result<Page, Error> {
        filter.check()?;
        if !(1..=LARGEST_PAGE).contains(&limit) {
            return Err(Error::invalid("limit", format!("is {limit}, and must be from 1 to {LARGEST_PAGE}")));
        }
        let store = self.store()?;
        let read = async {
            match &filter.problem {
                Some(key) => self.runs_with_problem(key, filter, limit + 1, after).await,
                None => Ok(store.list_runs(filter, limit + 1, after).await?),
            }
        };
        let (mut runs, nodes_down) = self.noting_nodes_down(read).await?;
        let has_more = runs.len() > limit;
        runs.truncate(limit);
        store.add_tags(&mut runs).await?;
        let next = runs.last().filter(|_| has_more).map(|run| cursor_after(run, filter));
        Ok(Page { runs, next, nodes_down })
    }

    /// Every run that the filter admits, read a page at a time. It fails while a node is down.
    pub(crate) fn every<'a>(&'a self, filter: &'a Filter) -> impl Stream<Item = Result<Run, Error>> + Send + 'a {
        // The state is `None` after the last page, and otherwise holds the next page's cursor, if it has one.
        let pages = stream::try_unfold(Some(None), move |place: Option<Option<Cursor>>| async move {
            let Some(after) = place else { return Ok::<_, Error>(None) };
            let Page { runs, next, nodes_down } = self.list(filter, 500, after.as_ref()).await?;
            require_none(&nodes_down)?;
            Ok(Some((stream::iter(runs.into_iter().map(Ok)), next.map(Some))))
        });
        pages.try_flatten()
    }

    /// The run with this id.
    ///
    /// # Errors
    ///
    /// [`Error::NotFound`] if there is none.
    pub async fn run(&self, id: impl Into<WorkflowId>) -> Result<Run, Error> {
        let id = &*id.into().0;
        id::check("workflow id", id)?;
        self.store()?.find_run(id).await?.map(|found| found.run).ok_or_else(|| Error::NotFound { id: id.to_owned() })
    }

    /// How many runs the filter admits. It takes time in proportion to that number.
    ///
    /// # Errors
    ///
    /// If the filter has text that no run can have. On Citus also while a node is down, without [`allow_partial`](Self::allow_partial).
    pub async fn count(&self, filter: &Filter) -> Result<u64, Error> {
        Ok(self.counts(filter).await?.iter().map(|count| count.runs).sum())
    }

    /// The same for each workflow, queue and status that has any, in that order.
    ///
    /// # Errors
    ///
    /// As for [`count`](Self::count).
    pub async fn counts(&self, filter: &Filter) -> Result<Vec<Count>, Error> {
        filter.check()?;
        if filter.problem.is_none() {
            return self.counting(self.store()?.count_runs(filter)).await;
        }
        let (mut counts, mut runs) = (BTreeMap::new(), pin!(self.every(filter)));
        while let Some(Run { workflow, queue, status, .. }) = runs.try_next().await? {
            let kind = (workflow.clone(), queue.clone(), status.to_string());
            counts.entry(kind).or_insert(Count { status, workflow, queue, runs: 0 }).runs += 1;
        }
        Ok(counts.into_values().collect())
    }

    pub(crate) async fn count_unfinished(&self) -> Result<Vec<Count>, Error> {
        let statuses = vec![Status::Queued, Status::Running, Status::Waiting, Status::Stalled];
        self.counts(&Filter { statuses, ..Filter::default() }).await
    }

    /// Those of these counts whose workflow and queue no live worker serves.
    pub(crate) async fn unserved(&self, counts: &[Count]) -> Result<Vec<Count>, Error> {
        Ok(self.store()?.unserved(counts).await?)
    }
}
