//! Records every state of some objects, for a test that must know what happened on the way.

use std::sync::Arc;

use futures::StreamExt;
use kube::api::WatchEvent;
use operator_testkit::{Harness, until};
use parking_lot::Mutex;
use serde_json::Value;

/// Every state of a collection's objects, as a watch shows them.
pub struct History(Arc<Mutex<Vec<Value>>>);

impl History {
    /// Starts to watch `path`, where `NS` stands for the harness's namespace.
    pub async fn of(harness: &Harness, path: &str) -> Self {
        let uri =
            format!("{}?watch=true&resourceVersion=0", path.replace("NS", harness.namespace()));
        let client = harness.client();
        let states = Arc::<Mutex<Vec<_>>>::default();
        // The server refuses a watch of a new CRD's objects until its own cache of them is ready.
        let opened = until("the watch to open", async || {
            let request = http::Request::get(&uri).body(Vec::new()).unwrap();
            client.request_events(request).await.ok()
        });
        let mut events = opened.await.unwrap().boxed();
        let history = Self(states.clone());
        tokio::spawn(async move {
            while let Some(Ok(
                WatchEvent::Added(state) | WatchEvent::Modified(state) | WatchEvent::Deleted(state),
            )) = events.next().await
            {
                states.lock().push(state);
            }
        });
        history
    }

    /// The states of all the objects so far, in the server's order. A deletion repeats the last state.
    pub fn all(&self) -> Vec<Value> {
        self.0.lock().clone()
    }

    /// The states of one object so far, once the watch has shown `last`.
    pub async fn up_to(&self, last: &Value) -> Vec<Value> {
        let uid = &last["metadata"]["uid"];
        let version = &last["metadata"]["resourceVersion"];
        until("the watch to catch up", async || {
            let mut states = self.0.lock().clone();
            states.retain(|state| state["metadata"]["uid"] == *uid);
            let has_last =
                states.iter().any(|state| state["metadata"]["resourceVersion"] == *version);
            has_last.then_some(states)
        })
        .await
        .unwrap()
    }
}
