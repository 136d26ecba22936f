//! Telling database errors apart, and logging them.

use std::borrow::Cow;
use std::time::Duration;

use parking_lot::Mutex;
use sqlx::postgres::{PgDatabaseError, PgSeverity};
use tokio::time::Instant;

use super::Store;
use crate::model::Interruption;

pub(crate) fn sqlstate(error: &sqlx::Error) -> Option<Cow<'_, str>> {
    error.as_database_error()?.code()
}

pub(super) fn is_unique_violation(error: &sqlx::Error) -> bool {
    error.as_database_error().is_some_and(|error| error.is_unique_violation())
}

pub(super) fn interruption(error: &sqlx::Error) -> Option<Interruption> {
    Interruption::of(error.as_database_error()?).copied()
}

/// Whether one of the engine's statements may succeed if it is sent again. Beside an [`Interruption`], that is so if a lock
/// was not free (55P03), a transaction has timed out (25P03, 25P04), a pooler has failed (08P01), or a hook of the pool has
/// discarded the prepared statements (26000).
pub(crate) fn is_transient(error: &sqlx::Error) -> bool {
    match sqlstate(error) {
        Some(code) => {
            interruption(error).is_some() || matches!(&*code, "55P03" | "25P03" | "25P04" | "08P01" | "26000")
        }
        None => matches!(
            error,
            sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::Protocol(_) | sqlx::Error::PoolTimedOut
        ),
    }
}

pub(super) fn is_lock_timeout(error: &sqlx::Error) -> bool {
    sqlstate(error).is_some_and(|code| code == "55P03")
}

/// Whether Citus's coordinator has answered that a node cannot do its part now.
pub(super) fn is_node_failure(error: &sqlx::Error) -> bool {
    interruption(error) == Some(Interruption::Unavailable)
        && !breaks_connection(error)
        && sqlstate(error).is_some_and(|code| matches!(&*code, "08006" | "XX000" | "57P01" | "57P02" | "57P03"))
}

/// Whether the connection that gave this error should be replaced. That includes a read-only connection (25006), which
/// is left over from a failover. `begin_write` gives that code too.
pub(crate) fn breaks_connection(error: &sqlx::Error) -> bool {
    let postgres = error.as_database_error().and_then(|error| error.try_downcast_ref::<PgDatabaseError>());
    postgres.is_none_or(|error| {
        matches!(error.severity(), PgSeverity::Fatal | PgSeverity::Panic) || error.code() == "25006"
    })
}

/// Whether Postgres refuses a value itself, with a data exception (class 22) or for exceeding a limit (class 54).
pub(crate) fn refuses_value(error: &sqlx::Error) -> bool {
    sqlstate(error).is_some_and(|code| code.starts_with("22") || code.starts_with("54"))
}

/// Why one try at a statement or a tx step has failed.
pub(crate) struct Fault {
    pub kind: FaultKind,
    pub text: String,
}

/// Decides how often the engine tries again while the database answers.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FaultKind {
    /// Another transaction was in the way. That is ordinary under load, and any try may succeed.
    Conflict,
    /// Another transaction has locked the run's row, so the run could not even be stalled.
    RunLocked,
    /// The workflow stopped polling a tx step, to do something else first.
    NotPolled,
    /// A connection from the pool was broken, or had stale prepared statements, and has been closed. After a failover or a
    /// migration that is so of every connection in the pool.
    BadConnection,
    /// On Citus, a node is down, or is yet to recover a two-phase commit.
    NodeAway,
    /// Postgres refuses a value.
    Refusal,
    Other,
}

impl Fault {
    pub fn new(kind: FaultKind, text: impl ToString) -> Self {
        Self { kind, text: text.to_string() }
    }

    /// Whether many such faults in a row are ordinary.
    pub(super) fn is_contention(&self) -> bool {
        matches!(
            self.kind,
            FaultKind::Conflict | FaultKind::RunLocked | FaultKind::NotPolled | FaultKind::BadConnection
        )
    }
}

impl From<&sqlx::Error> for Fault {
    fn from(error: &sqlx::Error) -> Self {
        let is_conflict = is_lock_timeout(error) || interruption(error) == Some(Interruption::Conflict);
        let kind = match (is_conflict, refuses_value(error)) {
            (true, _) => FaultKind::Conflict,
            (_, true) => FaultKind::Refusal,
            _ if is_node_failure(error) => FaultKind::NodeAway,
            _ => FaultKind::Other,
        };
        Self::new(kind, error)
    }
}

impl From<sqlx::Error> for Fault {
    fn from(error: sqlx::Error) -> Self {
        Self::from(&error)
    }
}

/// Limits how often a database error is logged as a warning, since an outage fails every statement of every run.
#[derive(Default)]
pub(super) struct FaultLog {
    last_warning: Mutex<Option<Instant>>,
}

impl Store {
    /// Logs a database error that the engine will retry.
    pub fn report(&self, doing: &str, error: &sqlx::Error) {
        self.log(doing, &error.into());
    }

    /// Contention is logged at debug level, and other faults as a warning at most once in ten seconds.
    pub(super) fn log(&self, doing: &str, fault: &Fault) {
        let (mut last_warning, error) = (self.fault_log.last_warning.lock(), &fault.text);
        if !fault.is_contention() {
            crate::telemetry::meters::database_fault();
        }
        if fault.is_contention() || last_warning.is_some_and(|at| at.elapsed() < Duration::from_secs(10)) {
            tracing::debug!(?error, "could not {doing}; trying again");
        } else {
            *last_warning = Some(Instant::now());
            tracing::warn!(?error, "could not {doing}; trying again");
        }
    }
}
