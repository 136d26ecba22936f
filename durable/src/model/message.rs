//! Messages to runs: signals, and the engine's own, whose names begin with `@`.

use super::Content;

pub(crate) const CANCEL: &str = "@cancel";

pub(crate) const TERMINATE: &str = "@terminate";

/// The message that carries a child's result is named by this prefix and the child's id.
pub(crate) const CHILD: &str = "@child:";

/// The key of a run's wait for the children that it has cancelled, which has no checkpoint.
pub(crate) const CHILDREN: &str = "@children";

/// A message that is about to be sent to the run with the id `to`.
#[derive(Clone)]
pub(crate) struct Outgoing {
    pub to: String,
    /// The workflow that the run must belong to.
    pub workflow: Option<&'static str>,
    pub name: &'static str,
    pub payload: Option<String>,
    pub dedupe_key: Option<String>,
}

/// An unread message.
#[derive(Clone)]
pub(crate) struct Message {
    pub id: i64,
    pub name: String,
    /// In microseconds since 1970.
    pub sent_at: i64,
    /// `None` if the message has no payload, or has a large one, which is fetched only when it is needed.
    pub content: Option<Content>,
}

impl Message {
    pub fn is_signal(&self) -> bool {
        !self.name.starts_with('@')
    }
}
