//! Ending a pass.

use std::sync::Arc;

use super::End;
use crate::model::{Fence, Release, Stall};
use crate::store::{FaultKind, GaveUp, Store, Write};

/// Leaves the run as the pass has decided or, if the database keeps refusing that, stalled. Returns the state in which it
/// left the run, or `None` if the run was lost. `cut_short` says that a step may have had its effect without a checkpoint.
pub(super) async fn release(store: &Arc<Store>, fence: &Arc<Fence>, end: End, cut_short: bool) -> Option<Release> {
    let stall = match end {
        End::Lost => return None,
        End::Finished(output) => return Some(Release::Completed(output)),
        End::Release(Release::Stalled(stall)) if !stall.is_mismatch => stall,
        End::Release(release) => match write_release(store, fence, &release, cut_short).await {
            Ok(()) => return Some(release),
            Err(GaveUp::Lost) => return Box::pin(if_failed_after_all(store, fence, release)).await,
            Err(GaveUp::Stalled { last, .. }) if last.kind == FaultKind::Refusal && release.is_final() => {
                let why = last.text;
                Stall::for_operator(&format!(
                    "Postgres refused the workflow's result: {why}. Change the workflow, then resume"
                ))
            }
            Err(GaveUp::Stalled { stall, .. }) => stall,
        },
        End::ContinueAsNew { input, keeps_history } => {
            match store
                .retry_for(fence, "continue the run as new", || store.continue_as_new(fence, &input, keeps_history))
                .await
            {
                Ok(true) => return Some(Release::Queued),
                Ok(false) | Err(GaveUp::Lost) => return None,
                Err(GaveUp::Stalled { stall, .. }) => stall,
            }
        }
    };
    if let Some(delay) = stall.postponement {
        tracing::debug!(reason = ?stall.reason, ?delay, "the run needs a node that is away");
        let is_held = store.retry_forever("postpone a run", || store.postpone(fence, delay, cut_short)).await;
        return is_held.then_some(Release::Queued);
    }
    let is_held = store.retry_forever("stall a run", || store.stall(fence, &stall.reason, cut_short)).await;
    is_held.then_some(Release::Stalled(stall))
}

/// A write that is sent again after its reply was lost finds the token gone. A failure must be reported all the same.
async fn if_failed_after_all(store: &Store, fence: &Fence, release: Release) -> Option<Release> {
    let (release, ids) = (Some(release).filter(|it| matches!(it, Release::Failed(_)))?, [fence.id.as_str()]);
    let (_, state) = store.retry_briefly(|| store.states(&ids, false)).await.ok()?.pop()?;
    (state.status == release.status()).then_some(release)
}

async fn write_release(
    store: &Arc<Store>,
    fence: &Arc<Fence>,
    release: &Release,
    cut_short: bool,
) -> Result<(), GaveUp> {
    if matches!(release, Release::Stalled(_)) && cut_short {
        store.retry_for(fence, "note an unfinished step", || store.note_cut_short(fence)).await?;
    }
    let doing = if release.is_final() { "record the run's result" } else { "release the run" };
    store.record(fence, doing, Write::Release { fence: fence.clone(), release: release.clone() }).await.map(drop)
}
