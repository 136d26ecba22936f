//! A child run that is to be started.

use serde::Serialize;

use super::placement::Placement;
use super::tags::Tags;

/// A child that starts in the same commit as its parent's checkpoint. It is sent to the SQL function `start_children`
/// as JSON, so the serialized names are fixed.
#[derive(Serialize)]
pub(crate) struct NewChild {
    pub name: &'static str,
    #[serde(skip)]
    pub input: String,
    #[serde(rename = "tie")]
    pub link: ParentLink,
    pub trace: Option<String>,
    #[serde(flatten)]
    pub placement: Placement,
    #[serde(skip_serializing_if = "Tags::is_empty")]
    pub tags: Tags,
}

/// How a child is linked to its parent.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum ParentLink {
    /// The child reports its result to the parent, and is cancelled or terminated with it.
    Attached,
    /// The child reports its result, and is terminated with the parent, but is not cancelled with it.
    Shielded,
    /// The child is independent of its parent.
    Detached,
}
