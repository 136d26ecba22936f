//! The operations that the engine carries out itself, such as reading the time or starting a child. They have no body.

use std::sync::Arc;

use uuid::Uuid;

use super::{Done, Supervisor};
use crate::model::{Content, Outgoing};
use crate::replay::{Outcome, Task};
use crate::store::{Publication, Sent, Unpublished};
use crate::worker::Wakeup;

impl Supervisor<'_> {
    /// Does what the task asks, in a way that is safe to repeat, and records the answer.
    pub(super) async fn run_engine_task(&mut self, task: Task) -> Result<(), Done> {
        if let Task::Tag { key, value } = &task {
            return Box::pin(self.tag(key, value)).await;
        }
        // Supervisors are first polled in the order of the workflow's calls, so a value takes its place before any wait.
        let published =
            if let Task::Publish { topic, value } = &task { Some(self.publish(topic, value)) } else { None };
        self.begin_work().await?;
        let (pass, key) = (self.pass, self.request.key.clone());
        let (fence, wakeups) = (&pass.run.fence, &pass.worker.wakeups);
        let mut child = None;
        let json = match task {
            Task::Step(..) | Task::Wait(_) | Task::Tag { .. } => return Err(Done),
            Task::Now => pass.now().await?.to_string(),
            Task::Uuid => format!("\"{}\"", Uuid::new_v4()),
            Task::Patch(is_new) => is_new.to_string(),
            Task::Deadline(after) => pass.now().await?.saturating_add(after).to_string(),
            Task::FixedDeadline(at) => at.to_string(),
            Task::Child(new_child) => {
                let (id, controls) = (format!("{}/{key}", fence.run_id), pass.run.environment.controls.as_ref());
                let stand_in = controls.and_then(|controls| controls.substitute_child(&id, &new_child));
                child = Some(stand_in.map_or(new_child, Arc::new));
                serde_json::Value::from(id).to_string()
            }
            Task::Send(message) => return self.send(&message).await,
            Task::Answer(request, content) => return self.answer(request, &content).await,
            Task::Callback => {
                let token = Uuid::new_v4().simple().to_string();
                if !pass.retry("store a callback", || self.store().add_callback(fence, &key, &token)).await? {
                    return Err(pass.mark_lost());
                }
                format!("\"{token}\"")
            }
            Task::CallbackDeadline { token, after } => {
                pass.retry("store a callback's deadline", || self.store().time_callback(fence, &key, &token)).await?;
                pass.now().await?.saturating_add(after).to_string()
            }
            Task::Publish { .. } => match published.ok_or(Done)?.await {
                Ok(()) => "null".to_owned(),
                Err(Unpublished::Lost) => return Err(pass.mark_lost()),
                Err(Unpublished::Stalled(stall)) => return Err(self.stall(stall)),
            },
        };
        let starts_child = child.is_some();
        let recorded = self.record(Content::Output(json.into()), child).await;
        if starts_child {
            wakeups.broadcast(Wakeup::DUE);
        }
        recorded
    }

    fn publish(&self, topic: &'static str, value: &Arc<str>) -> impl Future<Output = Result<(), Unpublished>> + use<> {
        let (key, value) = (self.request.key.clone(), value.clone());
        self.pass.run.publisher.publish(Publication { topic, value, key, attempt: None, execution: 0, sequence: 0 })
    }

    /// An answer commits together with its checkpoint.
    async fn answer(&self, to: Option<i64>, content: &Content) -> Result<(), Done> {
        let (pass, request, step) = (self.pass, &self.request, self.step_write());
        let number = pass.run.replay.assign_number(request.op);
        let is_new = pass.retry("answer a request", || self.store().answer(&step, number, to, content)).await?;
        pass.worker.wakeups.ended.notify_one();
        if !is_new.ok_or_else(|| pass.mark_lost())? {
            return self.adopt_if_recorded(number).await;
        }
        pass.run.resolve(request, Outcome { number, content: Content::Output("null".into()), message: None });
        Ok(())
    }

    /// A signal commits together with its checkpoint, so its receiver need not remember it in order to get it only once.
    async fn send(&self, message: &Outgoing) -> Result<(), Done> {
        let (pass, request, step) = (self.pass, &self.request, self.step_write());
        let number = pass.run.replay.assign_number(request.op);
        let send = || self.store().send_from(&step, number, request.fingerprint, message);
        let sent = pass.retry("send a signal", send).await?;
        pass.worker.wakeups.broadcast(Wakeup::WOKEN);
        match sent {
            Some(Sent::Lost) => Err(pass.mark_lost()),
            Some(sent) => {
                let content = Content::Output(matches!(sent, Sent::Accepted).to_string().into());
                pass.run.resolve(request, Outcome { number, content, message: None });
                Ok(())
            }
            None => self.adopt_if_recorded(number).await,
        }
    }
}
