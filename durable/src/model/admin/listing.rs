//! The records that a listing of runs returns.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};
use uuid::Uuid;

use crate::{Error, Status};

/// A run, without its payloads.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Run {
    /// The id that it was started with.
    pub id: String,
    /// Tells this run from any other that has had the same id. It changes when the run continues as new.
    pub run_id: Uuid,
    /// The name of its workflow.
    pub workflow: String,
    /// Where it stands.
    pub status: Status,
    /// The name of its queue.
    pub queue: String,
    /// The key, such as a tenant, under which limits per key count it.
    pub limit_key: Option<String>,
    /// The highest is taken first.
    pub priority: i8,
    /// The run that started it as a child.
    pub parent_id: Option<String>,
    /// The schedule that started it.
    pub schedule: Option<String>,
    /// The [worker](crate::admin::WorkerInfo::id) that holds it.
    pub worker: Option<String>,
    /// When it was accepted.
    pub created_at: Timestamp,
    /// When a worker first took it.
    pub started_at: Option<Timestamp>,
    /// From when a worker may next take it.
    pub due_at: Option<Timestamp>,
    /// When it ended.
    pub finished_at: Option<Timestamp>,
    /// When it ended or, if it is stalled, when it stalled.
    #[serde(default)]
    pub stopped_at: Option<Timestamp>,
    /// Whether it has been [paused](crate::admin::Action::pause). A pause of its whole workflow or queue does not show here.
    #[serde(default)]
    pub paused: bool,
    /// Its tags, by key.
    #[serde(default)]
    pub tags: BTreeMap<String, String>,
}

/// A place in a listing, which stays valid as runs come and go. It converts to text and back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor {
    /// When the last run was created or, in that order, stopped.
    pub(crate) at: i64,
    pub(crate) id: String,
}

/// In hexadecimal, so that it is safe in a URL and on a command line.
impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-", self.at)?;
        self.id.bytes().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (time, id) = text.split_once('-')?;
            let bytes = (0..id.len()).step_by(2).map(|at| u8::from_str_radix(id.get(at..at + 2)?, 16).ok());
            let id = String::from_utf8(bytes.collect::<Option<_>>()?).ok().filter(|id| !id.contains('\0'))?;
            let at = Timestamp::from_microsecond(i64::from_str_radix(time, 16).ok()?).ok()?.as_microsecond();
            Some(Self { at, id })
        };
        parse().ok_or_else(|| Error::invalid("cursor", "is not one that a listing gave"))
    }
}

impl Serialize for Cursor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// How many runs have one status, workflow and queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields are what the type's line says")]
pub struct Count {
    pub status: Status,
    pub workflow: String,
    pub queue: String,
    pub runs: u64,
}
