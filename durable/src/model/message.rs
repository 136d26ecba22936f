//! Messages to runs: signals, and the engine's own, whose names begin with `@`.

use super::Content;

pub(crate) const CANCEL: &str = "@cancel";

pub(crate) const TERMINATE: &str = "@terminate";

/// The message that carries a child's result is named by this prefix and the child's id.
pub(crate) const CHILD: &str = "@child:";

/// The message that completes a callback is named by this prefix and a hash of the token, so that its name can be shown.
pub(crate) const CALLBACK: &str = "@callback:";

/// A request travels as a signal whose name has this after the request's.
pub(crate) const REQUEST: &str = " (request)";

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

/// The deduplication key of a message whose sender has given it none. By the prefix, `retention.sql` knows that it need not be kept
/// for long.
pub(crate) fn automatic_key(unique: impl std::fmt::Display) -> String {
    format!("@auto:{unique}")
}

/// The name of the message that completes the callback with this token.
pub(crate) fn callback_message(token: &str) -> String {
    format!("{CALLBACK}{}", &blake3::hash(token.as_bytes()).to_hex()[..24])
}

/// What the caller of a request has been waiting for.
pub(crate) enum Answer {
    /// The workflow's answer or refusal.
    Given(Content),
    /// Why the payload did not decode.
    Rejected(String),
    Stalled(String),
    /// The run has finished without answering, or has been deleted.
    Finished,
}
