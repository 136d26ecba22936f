//! Setting a tag for the workflow.

use futures_util::future::join;
use tokio::task::coop::unconstrained;

use super::{Done, Supervisor};
use crate::model::{Content, Stall};
use crate::replay::Outcome;
use crate::store::Tagged;

impl Supervisor<'_> {
    /// A tag commits together with its checkpoint, so a replay never sets it again.
    pub(super) async fn tag(&mut self, key: &str, value: &str) -> Result<(), Done> {
        let pass = self.pass;
        // Supervisors are first polled in the order of the workflow's calls, and the lock is given out in the order of asking.
        let (_turn, began) = join(unconstrained(pass.run.tagging.lock()), self.begin_work()).await;
        began?;
        let (step, number) = (self.step_write(), pass.run.replay.assign_number(self.request.op));
        match pass.retry("set a tag", || self.store().tag_from(&step, number, key, value)).await? {
            Tagged::Written => {
                // The workflow ignores the checkpoint's output, which only a fork reads.
                let content = Content::Output("null".into());
                pass.run.resolve(&self.request, Outcome { number, content, message: None });
                Ok(())
            }
            Tagged::Recorded => self.adopt_if_recorded(number).await,
            Tagged::Lost => Err(pass.mark_lost()),
            Tagged::Refused(why) => {
                pass.run.replay.abandon_number(number);
                let remedy = "Remove another with `tag_workflow` or change the workflow, then resume";
                Err(self.stall(Stall::for_operator(&format!("the tag {key:?} cannot be set: {why}. {remedy}"))))
            }
        }
    }
}
