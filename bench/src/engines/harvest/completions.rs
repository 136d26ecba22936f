//! One listener for the ends of all runs. Harvest's own wait for a result opens a connection each time.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use autumn_harvest::notify::{WorkflowEventListener, WorkflowEventWaitOutcome};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use uuid::Uuid;

type Watchers = Arc<Mutex<HashMap<Uuid, oneshot::Sender<()>>>>;

pub struct Completions {
    watchers: Watchers,
    listening: JoinHandle<()>,
}

impl Completions {
    pub async fn listen(url: &str) -> Result<Self> {
        let (mut listener, watchers) = (WorkflowEventListener::connect(url).await?, Watchers::default());
        let shared = watchers.clone();
        let listening = tokio::spawn(async move {
            while let Ok(WorkflowEventWaitOutcome::Notification(event)) = listener.wait_for_notification().await {
                if event.last_event_type == "WorkflowCompleted"
                    && let Some(watcher) = shared.lock().ok().and_then(|mut all| all.remove(&event.workflow_exec_id))
                {
                    let _ = watcher.send(());
                }
            }
        });
        Ok(Self { watchers, listening })
    }

    /// To be called before the run is started.
    pub fn watch(&self, run: Uuid) -> oneshot::Receiver<()> {
        let (watcher, completed) = oneshot::channel();
        if let Ok(mut watchers) = self.watchers.lock() {
            watchers.insert(run, watcher);
        }
        completed
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        self.listening.abort();
    }
}
