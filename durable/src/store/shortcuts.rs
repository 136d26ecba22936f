//! Cheaper statements than [`batch`]'s for the writes that are the most common: a plain start by itself, and steps' outputs.
//!
//! Each of them writes all or nothing, and does not say why. If it has written nothing, the batch goes by the general statement.

use std::time::Duration;

use super::batch::{self, ResultCodes};
use super::columns::Columns;
use super::connections::ConnectionGroup;
use super::fault::is_unique_violation;
use super::starts::QUEUE_PLAIN_ALONE;
use super::{Schema, Statement, StepWrite, Write, WriteResult, interval};
use crate::model::Content;

const WRITE_OUTPUT: &str = "SELECT durable.write_checkpoint($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)";

/// It also finishes runs, so that it can carry a [`Write::Last`].
const WRITE_OUTPUTS: &str = "
    SELECT is_written, CASE WHEN is_written THEN durable.finish_runs($13, $14, $15, $16, $17, $18) END
    FROM durable.write_outputs($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12) AS is_written";

/// A checkpoint that holds a step's output, and neither receives a message nor starts a child.
pub(crate) struct StepOutput<'a> {
    pub step: &'a StepWrite,
    pub number: i64,
    pub json: &'a str,
    pub fingerprint: Option<i64>,
}

impl<'a> StepOutput<'a> {
    fn of(write: &'a Write) -> Option<Self> {
        match write {
            Write::Checkpoint {
                step,
                number,
                content: Content::Output(json),
                fingerprint,
                message: None,
                child: None,
            } => Some(Self { step, number: (*number)?, json, fingerprint: *fingerprint }),
            _ => None,
        }
    }
}

impl Columns {
    /// The arguments of `store_outputs`.
    pub(super) fn add_outputs(&mut self, rows: &[StepOutput<'_>]) -> sqlx::Result<()> {
        self.add(rows, |it| it.step.fence.id.as_str())?;
        self.add(rows, |it| it.step.fence.run_id)?;
        self.add(rows, |it| it.step.build())?;
        self.add(rows, |it| &*it.step.key)?;
        self.add(rows, |it| it.step.attempt())?;
        self.add(rows, |it| interval(it.step.took))?;
        self.add(rows, |it| it.number)?;
        self.add(rows, |it| it.json)?;
        self.add(rows, |it| it.fingerprint)?;
        self.add(rows, |it| it.step.seen)
    }
}

/// Commits the writes and returns their results, or returns `None` and has written nothing.
pub(super) async fn try_send(
    group: &ConnectionGroup,
    time_limit: Duration,
    schema: &Schema,
    writes: &[&Write],
) -> sqlx::Result<Option<Vec<WriteResult>>> {
    // On Citus they never write anything.
    if group.connections.are_to_coordinator() {
        return Ok(None);
    }
    if let [write] = writes
        && let Some(query) = single_statement(schema, write)
    {
        let is_written = group.column::<bool>(time_limit, query).await? == [true];
        return Ok(is_written.then(|| vec![WriteResult::Written]));
    }
    let Some(query) = outputs_statement(schema, writes)? else { return Ok(None) };
    match group.row::<(bool, ResultCodes)>(time_limit, query).await {
        Ok((true, finishes)) => {
            let checkpoints = vec!["written".to_owned(); writes.len()];
            batch::results(writes, (None, Some(checkpoints), None, None, finishes)).map(Some)
        }
        Err(error) if !is_unique_violation(&error) => Err(error),
        _ => Ok(None),
    }
}

/// A lightly loaded engine sends most of its writes one at a time.
fn single_statement(schema: &Schema, write: &Write) -> Option<Statement> {
    if let Write::Start { run, worker: None } = write {
        return run.plain_statement(schema, QUEUE_PLAIN_ALONE);
    }
    let StepOutput { step, number, json, fingerprint } = StepOutput::of(write)?;
    let StepWrite { fence, key, took, seen, .. } = step;
    let query = sqlx::query(schema.sql(WRITE_OUTPUT)).bind(&fence.id).bind(fence.token).bind(step.build());
    let query = query.bind(&**key).bind(step.attempt()).bind(interval(*took)).bind(number).bind(json);
    Some(query.bind(fingerprint).bind(seen))
}

fn outputs_statement(schema: &Schema, writes: &[&Write]) -> sqlx::Result<Option<Statement>> {
    let (mut outputs, mut finishes) = (Vec::new(), Vec::new());
    for (write, _) in writes.iter().flat_map(|write| write.rows()) {
        match (write, StepOutput::of(write)) {
            (_, Some(output)) => outputs.push(output),
            (Write::Release { fence, release }, _) if release.is_final() => finishes.push((&**fence, release)),
            _ => return Ok(None),
        }
    }
    if outputs.is_empty() {
        return Ok(None);
    }
    let mut columns = Columns::default();
    columns.add_workers(writes)?;
    columns.add(&outputs, |it| it.step.fence.token)?;
    columns.add_outputs(&outputs)?;
    columns.add_finishes(&finishes)?;
    Ok(Some(sqlx::query_with(schema.sql(WRITE_OUTPUTS), columns.into_arguments())))
}
