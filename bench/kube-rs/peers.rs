//! Controllers on kube-rs for the benchmark's application, Pods and references. Each does the same
//! job as a module of sdk/main.rs, and the variable `JOB` has that module's name.

#[path = "../application.rs"]
mod children;
#[path = "../thing.rs"]
mod thing;

use std::{
    collections::{BTreeSet, HashMap},
    fmt::Debug,
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        apps::v1::Deployment,
        core::v1::{Pod, Secret, Service},
    },
};
use kube::{
    Api, Client, Resource, ResourceExt, Result,
    api::{PartialObjectMeta, Patch, PatchParams},
    runtime::{
        Controller, WatchStreamExt, controller,
        controller::Action,
        reflector::{self, ObjectRef, Store},
        watcher,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use thing::{Thing, ThingStatus};

fn namespace_of(thing: &Thing) -> String {
    thing.namespace().expect("Things are namespaced")
}

/// Writes the status, unless it is already right.
async fn set_status(thing: &Thing, wanted: ThingStatus, client: &Client) -> Result<Action> {
    if thing.status.as_ref() != Some(&wanted) {
        let things = Api::<Thing>::namespaced(client.clone(), &namespace_of(thing));
        let patch = Patch::Merge(json!({"status": wanted}));
        things.patch_status(&thing.name_any(), &PatchParams::default(), &patch).await?;
    }
    Ok(Action::await_change())
}

/// Applies `child` on the server side, with `thing` as its owner.
async fn apply<K>(thing: &Thing, mut child: K, client: &Client) -> Result<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned,
{
    child.owner_references_mut().extend(thing.controller_owner_ref(&()));
    let api = Api::<K>::namespaced(client.clone(), &namespace_of(thing));
    api.patch(&child.name_any(), &PatchParams::apply("bench").force(), &Patch::Apply(&child)).await
}

fn retry<Context>(_thing: Arc<Thing>, _error: &kube::Error, _context: Arc<Context>) -> Action {
    Action::requeue(Duration::from_secs(1))
}

fn controller(client: &Client) -> Controller<Thing> {
    Controller::new(Api::all(client.clone()), watcher::Config::default())
        .with_config(controller::Config::default().concurrency(16))
}

async fn apply_children(thing: Arc<Thing>, client: Arc<Client>) -> Result<Action> {
    apply(&thing, children::secret(&thing), &client).await?;
    apply(&thing, children::service(&thing), &client).await?;
    let deployment = apply(&thing, children::deployment(&thing), &client).await?;
    set_status(&thing, children::status(&thing, &deployment), &client).await
}

/// Watches the children that have its label, and applies all of a Thing's children in each
/// reconcile.
async fn application(client: Client) {
    let ours = watcher::Config::default().labels("app.kubernetes.io/managed-by=bench");
    controller(&client)
        .owns(Api::<Secret>::all(client.clone()), ours.clone())
        .owns(Api::<Service>::all(client.clone()), ours.clone())
        .owns(Api::<Deployment>::all(client.clone()), ours)
        .run(apply_children, retry, Arc::new(client))
        .for_each(async |_| ())
        .await;
}

struct SecretCache {
    client: Client,
    secrets: Store<Secret>,
}

/// A Thing gets its status once there is a Secret of the same name.
async fn follow_secret(thing: Arc<Thing>, cache: Arc<SecretCache>) -> Result<Action> {
    let secret = ObjectRef::new(&thing.name_any()).within(&namespace_of(&thing));
    match cache.secrets.get(&secret) {
        Some(_) => set_status(&thing, ThingStatus { size: thing.spec.size }, &cache.client).await,
        None => Ok(Action::requeue(Duration::from_secs(1))),
    }
}

/// Caches all Secrets. A change of a Secret reconciles the Thing of the same name.
async fn references(client: Client) {
    let (reader, writer) = reflector::store();
    let secrets =
        watcher(Api::<Secret>::all(client.clone()), watcher::Config::default()).default_backoff();
    let secrets = secrets
        .modify(|secret| secret.metadata.managed_fields = None)
        .reflect(writer)
        .touched_objects();
    controller(&client)
        .watches_stream(secrets, |secret| {
            Some(ObjectRef::new(&secret.name_any()).within(&secret.namespace()?))
        })
        .run(follow_secret, retry, Arc::new(SecretCache { client, secrets: reader }))
        .for_each(async |_| ())
        .await;
}

/// Caches all Pods without their `managedFields`, and indexes their names by `key`.
async fn cache<K>(client: Client, key: fn(&K) -> Option<String>)
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let (_reader, writer) = reflector::store();
    let mut index = HashMap::<_, BTreeSet<_>>::new();
    let pods = watcher(Api::<K>::all(client), watcher::Config::default()).default_backoff();
    let mut pods = pods
        .modify(|pod| pod.meta_mut().managed_fields = None)
        .reflect(writer)
        .applied_objects()
        .boxed();
    while let Some(pod) = pods.next().await {
        let Ok(pod) = pod else { continue };
        // This shows the benchmark how far the watch has come.
        if let Some(mark) = pod.labels().get("mark") {
            println!("mark {mark}");
        }
        index.entry(key(&pod)).or_default().insert(pod.name_any());
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let client = Client::try_default().await?;
    match std::env::var("JOB").as_deref() {
        Ok("application") => application(client).await,
        Ok("references") => references(client).await,
        Ok("pods") => cache::<Pod>(client, |pod| pod.spec.as_ref()?.node_name.clone()).await,
        Ok("pod_metadata") => {
            cache::<PartialObjectMeta<Pod>>(client, |pod| pod.labels().get("app").cloned()).await
        }
        _ => return Err("set JOB to application, references, pods or pod_metadata".into()),
    }
    Ok(())
}
