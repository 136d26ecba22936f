//! The message of each [`Error`].

use std::fmt;

use super::Error;

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failed(failure) => write!(f, "the workflow failed: {failure:#}"),
            Self::Cancelled(failure) => write!(f, "{failure:#}"),
            Self::Finished { id } => write!(f, "run {id:?} has finished"),
            Self::Stalled { id, reason } => write!(f, "run {id:?} is stalled: {reason}"),
            Self::NotFound { id } => write!(f, "there is no run with the id {id:?}"),
            Self::UnknownToken => f.write_str("there is no callback with this token"),
            Self::LateToken => f.write_str("the token is too late: its workflow no longer waits for it"),
            Self::UnknownSchedule { name } => write!(f, "there is no schedule named {name:?}"),
            Self::Conflict { id, reason } => write!(f, "the id {id:?} is taken: {reason}"),
            Self::AlreadyRecorded { id, key } => {
                write!(
                    f,
                    "cannot supply {key:?} to run {id:?}: the step has an outcome already, or the run has finished"
                )
            }
            Self::Refused { action: "request", id, reason } => write!(f, "cannot send run {id:?} a request: {reason}"),
            Self::Refused { action, id, reason } => write!(f, "cannot {action} run {id:?}: {reason}"),
            Self::InvalidArgument { what, problem } => write!(f, "the {what} {problem}"),
            Self::InvalidValue { what, refusal } => write!(f, "the {what} cannot be stored: {refusal}"),
            Self::Decode { id, reason } => write!(f, "a value of run {id:?} does not decode: {reason}"),
            Self::NoTransaction => f.write_str(
                "`in_tx` needs an open transaction: call `begin()` on the connection first, or leave `in_tx` out",
            ),
            Self::InsideWorkflow { call } => write!(
                f,
                "`{call}` was called from a workflow's body, where every replay would repeat it. Move it into a step"
            ),
            Self::Config { reason } => f.write_str(reason),
            Self::Encoding { found } => write!(
                f,
                "the database's encoding is {found}, and it must be UTF8 to hold any string: create it with ENCODING 'UTF8'"
            ),
            Self::SchemaTooOld { schema, found, needed } => {
                let state = match found == needed {
                    true => "lacks this build's functions and views".to_owned(),
                    false => format!("is at version {found}, and this build needs {needed}"),
                };
                write!(f, "the schema {schema:?} {state}: run `migrate` first, as a role that may change it")
            }
            Self::SchemaTooNew { schema, found, known } => write!(
                f,
                "the schema {schema:?} is at version {found}, with a breaking change after version {known}, \
                 the newest that this build knows: upgrade durable"
            ),
            Self::CannotDistribute { schema, reason } => write!(f, "cannot distribute the schema {schema:?}: {reason}"),
            // sqlx would add a prefix of its own, and a line number in Postgres's source code.
            Self::Database(sqlx::Error::Database(error)) => write!(f, "the database call failed: {}", error.message()),
            Self::Database(error) => write!(f, "the database call failed: {error}"),
        }
    }
}
