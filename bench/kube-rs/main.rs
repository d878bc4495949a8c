//! The race's controller on kube-rs. It copies each Thing's size to its status, with 16 workers,
//! and sends no write if the status is already right.
//!
//! With the variable `STRIP` set, it drops `managedFields` before it caches an object.

#[path = "../thing.rs"]
mod thing;

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{Controller, WatchStreamExt, controller, controller::Action, reflector, watcher},
};
use serde_json::json;
use thing::{Thing, ThingStatus};

async fn reconcile(thing: Arc<Thing>, client: Arc<Client>) -> Result<Action, kube::Error> {
    let wanted = ThingStatus { size: thing.spec.size };
    if thing.status.as_ref() != Some(&wanted) {
        let namespace = thing.namespace().expect("Things are namespaced");
        let things = Api::<Thing>::namespaced((*client).clone(), &namespace);
        let patch = Patch::Merge(json!({"status": wanted}));
        things.patch_status(&thing.name_any(), &PatchParams::default(), &patch).await?;
    }
    Ok(Action::await_change())
}

fn retry(_thing: Arc<Thing>, _error: &kube::Error, _client: Arc<Client>) -> Action {
    Action::requeue(Duration::from_secs(1))
}

#[tokio::main]
async fn main() -> Result<(), kube::Error> {
    let client = Client::try_default().await?;
    let things = Api::<Thing>::all(client.clone());
    let controller = if std::env::var_os("STRIP").is_some() {
        let (reader, writer) = reflector::store();
        let events = watcher(things, watcher::Config::default()).default_backoff();
        let stripped = events.modify(|thing| thing.metadata.managed_fields = None);
        Controller::for_stream(stripped.reflect(writer).applied_objects(), reader)
    } else {
        Controller::new(things, watcher::Config::default())
    };
    controller
        .with_config(controller::Config::default().concurrency(16))
        .shutdown_on_signal()
        .run(reconcile, retry, Arc::new(client))
        .for_each(async |_| ())
        .await;
    Ok(())
}
