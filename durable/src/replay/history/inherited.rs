//! The idempotency keys that a fork shares with the run that it was forked from.
//!
//! A step of the original may have had its effect without getting a checkpoint. If that step does not depend on what the fork
//! does again, the fork's execution of it is a repeat like one after a crash, and must have the same key.

use std::collections::HashSet;

use serde::Deserialize;
use uuid::Uuid;

/// The key of the record that `inherit_keys` in the SQL writes. It lists the original, the original's own original, and so on.
pub(super) const FORK: &str = "@fork";

#[derive(Deserialize)]
pub(super) struct Original {
    run_id: Uuid,
    /// The highest number among the checkpoints that were copied from it. A call that has seen a higher one is the fork's own.
    through: i64,
    /// The keys of the steps that are to have their effect again.
    renewed: HashSet<String>,
}

/// The `run_id` of the earliest original in which this call may have begun.
pub(super) fn first_caller(originals: &[Original], key: &str, seen: i64) -> Option<Uuid> {
    originals.iter().take_while(|it| seen <= it.through && !it.renewed.contains(key)).last().map(|it| it.run_id)
}
