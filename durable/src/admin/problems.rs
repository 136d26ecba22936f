//! Grouping the runs that have failed or stalled by their step and cause.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde::Serialize;

use super::listing::cursor_after;
use super::{Admin, Cursor, Filter, Run, Timestamp};
use crate::replay::split;
use crate::store::admin::Cause;
use crate::{Error, Status};

/// How many runs are grouped at the most, and how many are read at a time.
const MOST_RUNS: usize = 10_000;
const RUNS_PER_READ: usize = 500;
/// How many characters of a cause decide its group.
const LONGEST_PATTERN: usize = 300;

/// Runs of one workflow that have failed or stalled at the same step, for much the same cause.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Problem {
    /// For [`Filter::problem`]. A later release may group runs differently, so do not store it.
    pub key: String,
    /// The name of their workflow.
    pub workflow: String,
    /// Their status.
    pub status: Status,
    /// The name of the step that failed, if one did, without its branch or count.
    pub step: Option<String>,
    /// Their error or their reason for stalling, with `…` in place of the numbers, ids and addresses in it.
    pub cause: String,
    /// How many they are.
    pub runs: u64,
    /// When the first of them stopped.
    pub first_at: Timestamp,
    /// When the last of them did.
    pub last_at: Timestamp,
    /// The id of that last one.
    pub example: String,
}

/// What [`Admin::problems`] has found.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Problems {
    /// The one with the most runs first.
    pub problems: Vec<Problem>,
    /// Whether there were over 10,000 runs, so that only those which stopped last are counted.
    pub is_partial: bool,
    /// As in a [`Page`](super::Page::nodes_down).
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes_down: Vec<String>,
}

impl Admin {
    /// Groups the failed and the stalled runs that the filter admits. If the filter names statuses, it groups the runs with those.
    ///
    /// # Errors
    ///
    /// If the filter has text that no run can have.
    pub async fn problems(&self, filter: &Filter) -> Result<Problems, Error> {
        filter.check()?;
        let (mut found, mut after, began) = (HashMap::<String, Problem>::new(), None, tokio::time::Instant::now());
        for _ in 0..MOST_RUNS / RUNS_PER_READ {
            let page;
            (page, after) = self.page_of_problems(filter, after.as_ref()).await?;
            for (_, problem) in
                page.into_iter().filter(|(_, it)| filter.problem.as_ref().is_none_or(|key| *key == it.key))
            {
                let first_at = problem.first_at;
                let group = found.entry(problem.key.clone()).or_insert(problem);
                (group.runs, group.first_at) = (group.runs + 1, first_at);
            }
            if after.is_none() {
                break;
            }
        }
        let mut problems: Vec<Problem> = found.into_values().collect();
        problems.sort_by_key(|it| Reverse((it.runs, it.last_at, it.key.clone())));
        Ok(Problems { problems, is_partial: after.is_some(), nodes_down: self.store()?.nodes_down_since(began) })
    }

    pub(super) async fn runs_with_problem(
        &self,
        key: &str,
        filter: &Filter,
        most: usize,
        after: Option<&Cursor>,
    ) -> Result<Vec<Run>, Error> {
        let (mut runs, mut after) = (Vec::new(), after.cloned());
        loop {
            let page;
            (page, after) = self.page_of_problems(filter, after.as_ref()).await?;
            runs.extend(page.into_iter().filter(|(_, problem)| problem.key == key).map(|(run, _)| run));
            if after.is_none() || runs.len() >= most {
                return Ok(runs);
            }
        }
    }

    /// Some runs, each with its problem, and where the next page begins.
    async fn page_of_problems(
        &self,
        filter: &Filter,
        after: Option<&Cursor>,
    ) -> Result<(Vec<(Run, Problem)>, Option<Cursor>), Error> {
        let (store, mut filter) = (self.store()?, filter.clone().stopped());
        if filter.statuses.is_empty() {
            filter.statuses = Filter::TROUBLED.into();
        }
        let mut runs = store.list_runs(&filter, RUNS_PER_READ + 1, after).await?;
        let next = runs.get(RUNS_PER_READ).map(|_| cursor_after(&runs[RUNS_PER_READ - 1], &filter));
        runs.truncate(RUNS_PER_READ);
        let causes = store.causes_of(&runs.iter().map(|run| &*run.id).collect::<Vec<_>>()).await?;
        let causes: HashMap<&str, &Cause> = causes.iter().map(|cause| (&*cause.id, cause)).collect();
        let with_problem = |run: Run| problem_of(&run, causes.get(&*run.id)?).map(|problem| (run, problem));
        Ok((runs.into_iter().filter_map(with_problem).collect(), next))
    }
}

/// A group that has no runs counted yet. `None` if the run has been mended since it was listed.
fn problem_of(run: &Run, Cause { stall, error, key, .. }: &Cause) -> Option<Problem> {
    let cause = match (&run.status, stall, error) {
        // What a stall's reason quotes is the name of a step, which tells one problem from another.
        (Status::Stalled, Some(reason), _) => pattern(reason),
        (_, _, Some(error)) => pattern(&without_quotations(&error.to_string())),
        _ => return None,
    };
    let (step, at) = (key.as_deref().map(|key| split(key).1.to_owned()), run.stopped_at?);
    let key = blake3::hash(format!("{:?}", (&run.workflow, run.status.as_str(), &step, &cause)).as_bytes());
    let (key, workflow, status) = (key.to_hex()[..12].to_owned(), run.workflow.clone(), run.status.clone());
    Some(Problem { key, workflow, status, step, cause, runs: 0, first_at: at, last_at: at, example: run.id.clone() })
}

fn without_quotations(text: &str) -> String {
    let parts = text.split('"').enumerate().map(|(place, part)| if place % 2 == 1 { "…" } else { part });
    parts.collect::<Vec<_>>().join("\"")
}

/// The text with `…` for each word that is likely to differ from run to run. An HTTP status stays, since it tells causes apart.
fn pattern(text: &str) -> String {
    let (mut pattern, mut previous) = (String::new(), String::new());
    for word in text.split_whitespace() {
        let bare = word.trim_matches(|c: char| !c.is_alphanumeric());
        let is_status = matches!(bare.parse(), Ok(400..600_u16))
            && ["answered", "code", "error", "http", "returned", "status"].contains(&&*previous);
        pattern += &match bare.contains(|c: char| c.is_ascii_digit() || c == '@') && !is_status {
            true => word.replacen(bare, "…", 1),
            false => word.to_owned(),
        };
        pattern.push(' ');
        previous = bare.to_lowercase();
    }
    pattern.trim_end().chars().take(LONGEST_PATTERN).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_differs_from_run_to_run_is_left_out() {
        for (text, expected) in [
            ("order 404 (id ch_3Mq) failed after 1.5s", "order … (id …) failed after …"),
            ("the carrier answered 503 for parcel 503", "the carrier answered 503 for parcel …"),
            ("no mailbox <a@example.com>:\n  user \"Some Name\" is unknown", "no mailbox <…>: user \"…\" is unknown"),
        ] {
            assert_eq!(pattern(&without_quotations(text)), expected);
        }
    }
}
