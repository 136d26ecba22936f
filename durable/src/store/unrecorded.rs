//! Keeping a plain step's outcome while its checkpoint cannot be written.
//!
//! The step has had its effect, so its outcome must outlast a stall. It is saved as text, in small parts, in a table of its
//! own. That needs nothing of the table of checkpoints, and no statement that is large or that parses JSON.
//!
//! An at-most-once step uses the same table. Before it begins, the failure `Interrupted` is saved as its outcome, under a
//! [`Beginning`] in place of a token. So that is what a later pass records, unless the step's real outcome has been recorded or saved.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::connections::TIMEOUT;
use super::{StepWrite, Store, Write};
use crate::model::{Content, Fence};
use crate::{Failure, FailureKind};

const PART_BYTES: usize = 256 << 10;

/// A step's outcome that has no checkpoint yet, and how much of it has been saved.
pub(crate) struct Unrecorded<'a> {
    key: &'a str,
    pub content: Content,
    saved_bytes: AtomicUsize,
    is_saved: AtomicBool,
}

impl<'a> Unrecorded<'a> {
    pub fn new(key: &'a str, content: Content) -> Self {
        Self { key, content, saved_bytes: 0.into(), is_saved: false.into() }
    }

    /// Whether a later pass will find all of it.
    pub fn is_saved(&self) -> bool {
        self.is_saved.load(Relaxed)
    }
}

/// Names one beginning of an at-most-once step. It is random, so that taking one back can never take back another.
#[derive(Clone, Copy)]
pub(crate) struct Beginning(i64);

impl Beginning {
    pub fn new() -> Self {
        Self(uuid::Uuid::new_v4().as_u64_pair().1.cast_signed() | i64::MIN)
    }
}

impl Store {
    /// Records that an at-most-once step is about to begin. Returns false if the fence is stale.
    pub async fn note_beginning(
        &self,
        step: &StepWrite,
        fingerprint: Option<i64>,
        it: Beginning,
    ) -> sqlx::Result<bool> {
        let message = "the step began and was cut off, and is not run again because it is `at_most_once`";
        let (fence, failure) = (&step.fence, Failure::permanent(Failure::new(FailureKind::Interrupted, message)));
        let query = self.query("SELECT durable.note_beginning($1, $2, $3, $4, $5, $6, $7, $8)");
        let query = query.bind(&fence.id).bind(fence.token).bind(fence.run_id).bind(&*step.key).bind(it.0);
        let query = query.bind(failure.to_json()).bind(fingerprint).bind(step.build());
        self.general.row(TIMEOUT, query).await.map(|(is_held,)| is_held)
    }

    /// Takes a beginning back, once the step may run again or has its checkpoint.
    pub async fn forget_beginning(&self, fence: &Fence, key: &str, it: Beginning) -> sqlx::Result<()> {
        let sql = "
            DELETE FROM durable.unrecorded USING durable.begin_call()
            WHERE workflow_id = $1 AND run_id = $2 AND key = $3 AND token = $4";
        let query = self.query(sql).bind(&fence.id).bind(fence.run_id).bind(key).bind(it.0);
        self.general.any(TIMEOUT, query).await.map(drop)
    }

    /// Saves the parts of the outcome that have not been saved yet.
    pub(super) async fn save_unrecorded(&self, write: &Write, outcome: &Unrecorded<'_>) -> sqlx::Result<()> {
        let Write::Checkpoint { step: step @ StepWrite { fence, .. }, fingerprint, .. } = write else { return Ok(()) };
        let (kind, text) = match &outcome.content {
            Content::Output(text) => ("output", text),
            Content::Error(text) => ("error", text),
            Content::Refusal(text) => ("refusal", text),
        };
        while !outcome.is_saved() {
            let start = outcome.saved_bytes.load(Relaxed);
            let end = text.floor_char_boundary(start + PART_BYTES);
            let query = self.query("SELECT durable.save_unrecorded($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)");
            let query = query.bind(&fence.id).bind(fence.token).bind(fence.run_id).bind(outcome.key).bind(kind);
            let query = query.bind(start as i64).bind(end == text.len()).bind(&text[start..end]);
            let query = query.bind(fingerprint).bind(step.build());
            let (is_held,): (bool,) = self.general.row(TIMEOUT, query).await?;
            if !is_held {
                break;
            }
            outcome.saved_bytes.store(end, Relaxed);
            outcome.is_saved.store(end == text.len(), Relaxed);
        }
        Ok(())
    }

    /// Reads an outcome that an earlier pass has saved, if it is there.
    pub async fn read_unrecorded<'k>(&self, fence: &Fence, key: &'k str) -> sqlx::Result<Option<Unrecorded<'k>>> {
        let sql = "
            SELECT kind, part, is_last FROM durable.unrecorded
            WHERE workflow_id = $1 AND run_id = $2 AND key = $3 AND first_byte = $4 AND token = (
                SELECT token FROM durable.unrecorded
                WHERE workflow_id = $1 AND run_id = $2 AND key = $3 AND is_last ORDER BY token < 0, token LIMIT 1)";
        let mut text = String::new();
        loop {
            let query = self.query(sql).bind(&fence.id).bind(fence.run_id).bind(key).bind(text.len() as i64);
            let Some((kind, part, is_last)) = self.general.rows::<(String, String, bool)>(TIMEOUT, query).await?.pop()
            else {
                return Ok(None);
            };
            text += &part;
            if is_last {
                let content = match kind.as_str() {
                    "output" => Content::Output(text.into()),
                    "error" => Content::Error(text.into()),
                    _ => Content::Refusal(text.into()),
                };
                return Ok(Some(Unrecorded { is_saved: true.into(), ..Unrecorded::new(key, content) }));
            }
        }
    }

    /// Deletes what was saved of an outcome that now has its checkpoint. If that fails, the rows are never read, and are
    /// deleted with their run.
    pub(super) async fn forget_unrecorded(&self, fence: &Fence, outcome: &Unrecorded<'_>) {
        if outcome.is_saved() || outcome.saved_bytes.load(Relaxed) > 0 {
            // It is fenced, because after a retry of the run the rows may be another pass's.
            let sql = "
                DELETE FROM durable.unrecorded USING durable.hold($1, $4) AS held
                WHERE workflow_id = $1 AND run_id = $2 AND key = $3 AND held IS NOT NULL";
            let query = self.query(sql).bind(&fence.id).bind(fence.run_id).bind(outcome.key).bind(fence.token);
            let _ = self.general.any(TIMEOUT, query).await;
        }
    }
}
