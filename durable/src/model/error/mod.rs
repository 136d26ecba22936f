//! What calls on an engine or a handle fail with.

mod display;
mod explained;

use std::time::Duration;

pub(crate) use explained::explained;

use super::Interruption;
use crate::{Failure, Refusal};

/// What a call on an [`Engine`](crate::Engine) or a [`Handle`](crate::Handle) fails with.
///
/// The message includes the cause, and [`source`](std::error::Error::source) does not repeat it. To inspect a database's
/// error, match on [`Error::Database`].
#[derive(Debug)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows what its fields are")]
pub enum Error {
    /// The workflow returned this failure, or refused a request with it.
    Failed(Failure),

    /// The run was cancelled, terminated or superseded. The failure says which, and whether a compensation failed.
    Cancelled(Failure),

    /// A signal came too late, and nothing was sent. Or the run has ended without answering a request.
    #[non_exhaustive]
    Finished { id: String },

    /// The run cannot go on until someone acts. The reason includes the remedy.
    #[non_exhaustive]
    Stalled { id: String, reason: String },

    /// No run has this id, or the transaction that starts it has not committed.
    #[non_exhaustive]
    NotFound { id: String },

    /// No callback has this token. It has been altered, or its run has been deleted or has continued as new. Nothing was sent.
    UnknownToken,

    /// The workflow no longer waits for this token: its wait has timed out or been given up, or the run has finished. Nothing was sent.
    LateToken,

    /// No schedule has this name.
    #[non_exhaustive]
    UnknownSchedule { name: String },

    /// The id belongs to a run of another workflow, or with another input.
    #[non_exhaustive]
    Conflict { id: String, reason: String },

    /// A value was supplied for a step that has an outcome, or to a run that has finished.
    #[non_exhaustive]
    AlreadyRecorded { id: String, key: String },

    /// A retry, or an action of the admin API, does not apply to the run, or is not safe. Nothing was changed.
    #[non_exhaustive]
    Refused { action: &'static str, id: String, reason: String },

    /// An id, a key, a limit, a duration or a schedule's timing is not valid. Nothing was sent.
    #[non_exhaustive]
    InvalidArgument { what: String, problem: String },

    /// An input, a payload or a supplied value would not survive jsonb, or is too large. Nothing was sent.
    #[non_exhaustive]
    InvalidValue { what: String, refusal: Refusal },

    /// The run's recorded result or progress does not fit the type that this program expects.
    #[non_exhaustive]
    Decode { id: String, reason: String },

    /// `in_tx` was given a connection with no open transaction. Nothing was sent.
    NoTransaction,

    /// The call came straight from a workflow's body, and the run stalls. Nothing was sent.
    #[non_exhaustive]
    InsideWorkflow { call: &'static str },

    /// The builder, or [`migration_sql`](crate::migration_sql), was given something that cannot work.
    #[non_exhaustive]
    Config { reason: String },

    /// The database's encoding is not UTF-8.
    #[non_exhaustive]
    Encoding { found: String },

    /// The schema is missing or behind, and the engine was told not to migrate, or its role may not.
    ///
    /// If the two versions are equal, the tables are current, and the functions and views are an earlier build's.
    #[non_exhaustive]
    SchemaTooOld { schema: String, found: i32, needed: i32 },

    /// A newer release has migrated the schema in a way that this one cannot work with.
    #[non_exhaustive]
    SchemaTooNew { schema: String, found: i32, known: i32 },

    /// [`Builder::distribute`](crate::Builder::distribute) found the cluster or the schema not ready. Nothing was
    /// moved.
    #[non_exhaustive]
    CannotDistribute { schema: String, reason: String },

    /// The database could not be reached, or refused a statement. If the connection was lost, a write may
    /// have committed. A call that names its run or its deduplication key is safe to repeat.
    Database(sqlx::Error),
}

impl std::error::Error for Error {
    /// A tx step's error may have been boxed, which hides its type. This source still tells the engine to repeat the step.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let Self::Database(error) = self else { return None };
        Some(Interruption::of(error.as_database_error()?)?)
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Database(error)
    }
}

impl Error {
    pub(crate) fn other_workflow(id: String, name: &str) -> Self {
        Self::Conflict { id, reason: format!("it is a run of the workflow {name:?}") }
    }

    pub(crate) fn invalid(what: &'static str, problem: impl Into<String>) -> Self {
        Self::InvalidArgument { what: what.to_owned(), problem: problem.into() }
    }

    /// Refuses a duration of zero.
    pub(crate) fn if_zero(what: &'static str, duration: Option<Duration>) -> Result<(), Self> {
        duration.filter(Duration::is_zero).map_or(Ok(()), |_| Err(Self::invalid(what, "must be more than zero")))
    }

    /// Adds to the error the index of the start that is at fault, for a bulk start.
    pub(crate) fn at(self, index: usize) -> Self {
        match self {
            Self::InvalidArgument { what, problem } => {
                Self::InvalidArgument { what: format!("{what} at index {index}"), problem }
            }
            Self::InvalidValue { what, refusal } => {
                Self::InvalidValue { what: format!("{what} at index {index}"), refusal }
            }
            other => other,
        }
    }

    pub(crate) fn config(reason: impl Into<String>) -> Self {
        Self::Config { reason: reason.into() }
    }
}
