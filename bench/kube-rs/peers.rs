//! The application, the Pods and the references, by hand on kube-rs. `JOB` names one.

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

async fn set_status(thing: &Thing, wanted: ThingStatus, client: &Client) -> Result<Action> {
    if thing.status.as_ref() != Some(&wanted) {
        let things =
            Api::<Thing>::namespaced(client.clone(), &thing.namespace().unwrap_or_default());
        things
            .patch_status(
                &thing.name_any(),
                &PatchParams::default(),
                &Patch::Merge(json!({"status": wanted})),
            )
            .await?;
    }
    Ok(Action::await_change())
}

async fn apply<K>(thing: &Thing, mut child: K, client: &Client) -> Result<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + Serialize
        + DeserializeOwned,
{
    child.owner_references_mut().extend(thing.controller_owner_ref(&()));
    let api = Api::<K>::namespaced(client.clone(), &thing.namespace().unwrap_or_default());
    api.patch(&child.name_any(), &PatchParams::apply("bench").force(), &Patch::Apply(&child)).await
}

fn retry<Context>(_thing: Arc<Thing>, _error: &kube::Error, _context: Arc<Context>) -> Action {
    Action::requeue(Duration::from_secs(1))
}

fn controller(client: &Client) -> Controller<Thing> {
    Controller::new(Api::all(client.clone()), watcher::Config::default())
        .with_config(controller::Config::default().concurrency(16))
}

/// `owns` filtered by label, and server-side apply on each pass.
async fn application(client: Client) {
    let reconcile = async |thing: Arc<Thing>, client: Arc<Client>| {
        apply(&thing, children::secret(&thing), &client).await?;
        apply(&thing, children::service(&thing), &client).await?;
        let deployment = apply(&thing, children::deployment(&thing), &client).await?;
        set_status(&thing, children::status(&thing, &deployment), &client).await
    };
    let ours = watcher::Config::default().labels("app.kubernetes.io/managed-by=bench");
    controller(&client)
        .owns(Api::<Secret>::all(client.clone()), ours.clone())
        .owns(Api::<Service>::all(client.clone()), ours.clone())
        .owns(Api::<Deployment>::all(client.clone()), ours)
        .run(reconcile, retry, Arc::new(client))
        .for_each(async |_| ())
        .await;
}

/// A reflector of Secrets, each of which wakes the Thing of its name.
async fn references(client: Client) {
    let reconcile = async |thing: Arc<Thing>, context: Arc<(Client, Store<Secret>)>| {
        let name = ObjectRef::new(&thing.name_any()).within(&thing.namespace().unwrap_or_default());
        match context.1.get(&name) {
            Some(_) => set_status(&thing, ThingStatus { size: thing.spec.size }, &context.0).await,
            None => Ok(Action::requeue(Duration::from_secs(1))),
        }
    };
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
        .run(reconcile, retry, Arc::new((client, reader)))
        .for_each(async |_| ())
        .await;
}

/// A reflector that strips `managedFields`, and an index of names by `key`.
async fn cache<K>(client: Client, key: fn(&K) -> Option<String>)
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
{
    let ((_reader, writer), mut index) = (reflector::store(), HashMap::<_, BTreeSet<_>>::new());
    let pods = watcher(Api::<K>::all(client), watcher::Config::default()).default_backoff();
    let mut pods = pods
        .modify(|pod| pod.meta_mut().managed_fields = None)
        .reflect(writer)
        .applied_objects()
        .boxed();
    while let Some(pod) = pods.next().await {
        let Ok(pod) = pod else { continue };
        if let Some(mark) = pod.labels().get("mark") {
            println!("mark {mark}");
        }
        index.entry(key(&pod)).or_default().insert(pod.name_any());
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let client = Client::try_default().await?;
    match &*std::env::var("JOB").unwrap_or_default() {
        "application" => application(client).await,
        "references" => references(client).await,
        "pods" => cache::<Pod>(client, |pod| pod.spec.as_ref()?.node_name.clone()).await,
        _ => cache::<PartialObjectMeta<Pod>>(client, |pod| pod.labels().get("app").cloned()).await,
    }
    Ok(())
}
