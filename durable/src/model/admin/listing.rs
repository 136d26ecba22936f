//! The filter that a listing of runs takes, and the records that it returns.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};
use uuid::Uuid;

use crate::model::{id, micros_of, tags};
use crate::{Error, Status};

/// Which runs to list, count or act on. A new one admits all, and each condition narrows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Filter {
    pub(crate) statuses: Vec<Status>,
    pub(crate) workflow: Option<String>,
    pub(crate) queue: Option<String>,
    pub(crate) id_prefix: Option<String>,
    pub(crate) tags: Vec<(String, String)>,
    pub(crate) since: Option<i64>,
    pub(crate) before: Option<i64>,
}

impl Filter {
    /// A filter that admits every run.
    pub fn new() -> Self {
        Self::default()
    }

    /// Admits runs with this status. Call it again to admit another too.
    pub fn status(mut self, status: Status) -> Self {
        self.statuses.push(status);
        self
    }

    /// Admits only runs of the workflow with this name.
    pub fn workflow(mut self, name: impl Into<String>) -> Self {
        self.workflow = Some(name.into());
        self
    }

    /// Admits only runs in this queue.
    pub fn queue(mut self, name: impl Into<String>) -> Self {
        self.queue = Some(name.into());
        self
    }

    /// Admits only runs whose id begins with exactly this text, and lists them in the order of their ids.
    pub fn id_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.id_prefix = Some(prefix.into());
        self
    }

    /// Admits only runs that have this [tag](crate::Start::tag). Call it again to require another too.
    pub fn tag(mut self, key: impl Into<String>, value: impl fmt::Display) -> Self {
        self.tags.push((key.into(), value.to_string()));
        self
    }

    /// Admits only runs that were created at this time or later.
    pub fn created_since(mut self, time: impl Into<SystemTime>) -> Self {
        self.since = Some(micros_of(time.into()));
        self
    }

    /// Admits only runs that were created before this time.
    pub fn created_before(mut self, time: impl Into<SystemTime>) -> Self {
        self.before = Some(micros_of(time.into()));
        self
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.statuses.iter().try_for_each(|status| id::check_name("status", status.as_str()))?;
        self.workflow.iter().try_for_each(|name| id::check_name("workflow name", name))?;
        self.queue.iter().try_for_each(|name| id::check_name("queue name", name))?;
        self.tags.iter().try_for_each(|(key, value)| tags::check(key, value))?;
        self.id_prefix.iter().try_for_each(|prefix| id::check("id prefix", prefix))
    }
}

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
    /// Its tags, by key.
    #[serde(default)]
    pub tags: BTreeMap<String, String>,
}

/// A place in a listing, which stays valid as runs come and go. It converts to text and back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor {
    pub(crate) created_at: i64,
    pub(crate) id: String,
}

/// In hexadecimal, so that it is safe in a URL and on a command line.
impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-", self.created_at)?;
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
            let created_at = Timestamp::from_microsecond(i64::from_str_radix(time, 16).ok()?).ok()?.as_microsecond();
            Some(Self { created_at, id })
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
