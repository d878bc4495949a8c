//! Watches the objects from outside, to see every state that any write makes.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, SystemTime},
};

use futures::{StreamExt, TryStreamExt};
use kube::{
    Api, Client,
    api::{WatchEvent, WatchParams},
};
use serde_json::{Value, json};

use super::{journal::Handler, subject::Volume};

/// A change that a handler runs for once: by UID, and for an update by generation.
pub type Change = (String, Handler, Option<i64>);

#[derive(Default)]
pub struct Witness {
    /// States that had another object's UID in their status.
    pub mislabelled: BTreeMap<String, Value>,
    /// For each record that called a change finished: when it was made, and when it was seen stored.
    pub recorded: HashMap<Change, Vec<(SystemTime, SystemTime)>>,
}

impl Witness {
    pub async fn watch(&mut self, client: Client) -> ! {
        let volumes = Api::<Volume>::default_namespaced(client);
        loop {
            if let Ok(events) = volumes.watch(&WatchParams::default(), "0").await {
                let mut events = events.boxed();
                while let Ok(Some(event)) = events.try_next().await {
                    if let WatchEvent::Added(volume) | WatchEvent::Modified(volume) = event {
                        self.see(json!(volume));
                    }
                }
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    fn see(&mut self, volume: Value) {
        let uid = volume["metadata"]["uid"].as_str().unwrap_or_default().to_owned();
        let record =
            volume["metadata"]["annotations"]["soak.example.com/record"].as_str().unwrap_or_default();
        let record: Value = serde_json::from_str(record).unwrap_or_default();
        let (handlers, written) = (
            &record["handlers"],
            SystemTime::UNIX_EPOCH + Duration::from_millis(record["seq"].as_u64().unwrap_or_default()),
        );
        let update = handlers["resize/update/spec.size"].as_object();
        for (handler, generation, is_finished) in [
            (Handler::Create, None, handlers["provision/create"]["done"] == true),
            (
                Handler::Update,
                volume["metadata"]["generation"].as_i64(),
                update.is_some_and(|entry| !entry.contains_key("open")),
            ),
            (Handler::Delete, None, handlers["deprovision/delete"]["done"] == true),
        ] {
            if is_finished {
                self.recorded
                    .entry((uid.clone(), handler, generation))
                    .or_default()
                    .push((written, SystemTime::now()));
            }
        }
        if volume["status"]["uid"].as_str().is_some_and(|written_for| written_for != uid) {
            self.mislabelled.insert(uid, volume);
        }
    }
}
