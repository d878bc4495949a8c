//! Stands in for the kubelet and the workload controllers, which a control plane without nodes
//! lacks.

mod stateful_set;
mod status;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, Pod},
};
use kube::{Client, Resource};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::{Error, Objects, until};

const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const KINDS: [&str; 5] = ["Deployment", "StatefulSet", "DaemonSet", "Job", "Pod"];
const STORAGE_CLASS: &str = "operator-testkit";

/// Plays the kubelet and the workload controllers in one namespace: Deployments, StatefulSets,
/// DaemonSets and Pods become ready, Jobs complete, and volume claims are bound. No container runs.
///
/// Only a StatefulSet gets pods, and volume claims that can grow. For the other kinds, only the
/// status is written.
///
/// ```no_run
/// # use k8s_openapi::api::{apps::v1::StatefulSet, batch::v1::Job};
/// # async fn test(harness: operator_testkit::Harness) -> Result<(), operator_testkit::Error> {
/// harness.workloads().succeed::<StatefulSet>("orders").await?;
/// harness.workloads().fail::<Job>("orders-migration", "the schema is locked").await?;
/// harness.settle().await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Workloads(Arc<Shared>);

struct Shared {
    client: Client,
    namespace: String,
    /// The message of each workload that is to fail, by kind and name.
    failures: Mutex<HashMap<(String, String), String>>,
    /// Held during a step, so that two do not undo each other.
    turn: tokio::sync::Mutex<()>,
    writes: AtomicUsize,
}

/// Workloads advance by themselves until this is dropped.
#[must_use = "workloads stop advancing when this is dropped"]
pub struct RunningWorkloads(JoinHandle<()>);

impl Drop for RunningWorkloads {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Workloads {
    /// For the workloads in `namespace`. Nothing happens to them until a method says so.
    pub fn new(client: Client, namespace: impl Into<String>) -> Self {
        let namespace = namespace.into();
        Self(Arc::new(Shared {
            client,
            namespace,
            failures: Mutex::default(),
            turn: Default::default(),
            writes: 0.into(),
        }))
    }

    /// Takes a [`step`](Self::step) two to ten times a second, in a task. A step that fails is
    /// logged and tried again.
    pub fn run(&self) -> RunningWorkloads {
        let workloads = self.clone();
        RunningWorkloads(tokio::spawn(async move {
            let mut pause = SHORTEST_PAUSE;
            loop {
                let stepped = workloads.step().await;
                let has_changed = stepped
                    .inspect_err(|error| tracing::warn!("cannot advance the workloads: {error}"))
                    .unwrap_or(true);
                // Each step lists six kinds, which adds up when tests run side by side.
                pause = if has_changed { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
                tokio::time::sleep(pause).await;
            }
        }))
    }

    /// Advances every workload that exists now. Returns whether anything changed.
    ///
    /// # Errors
    /// The first refusal from the server. The other workloads advance all the same.
    pub async fn step(&self) -> Result<bool, Error> {
        let _turn = self.0.turn.lock().await;
        let before = self.writes();
        let mut result = self.collect_pods().await;
        for kind in KINDS {
            let objects = self.of_kind(kind).list().await?;
            let pods = if objects.is_empty() { Vec::new() } else { self.pods_for(kind).await? };
            for object in objects {
                result = result.and(self.advance(kind, &object, &pods).await);
            }
        }
        for claim in self.objects::<PersistentVolumeClaim>().list().await? {
            result = result.and(self.bind(&claim).await);
        }
        result.map(|()| self.writes() != before)
    }

    /// Makes one workload ready, or a Job complete, as soon as it exists. It ends the effect of
    /// [`fail`](Self::fail).
    ///
    /// # Errors
    /// If `K` is no workload, the object does not appear within a minute, or it has ended the other
    /// way already.
    pub async fn succeed<K: Resource<DynamicType = ()>>(&self, name: &str) -> Result<(), Error> {
        self.0.failures.lock().remove(&(K::kind(&()).into(), name.into()));
        self.finish(&K::kind(&()), name).await
    }

    /// Makes one workload fail with `message` as soon as it exists, and at each step until
    /// [`succeed`](Self::succeed). A Deployment exceeds its progress deadline, a Job its back-off
    /// limit, and a Pod crashes. StatefulSets and DaemonSets have no failed state, so their pods
    /// stay unready.
    ///
    /// # Errors
    /// As `succeed`.
    pub async fn fail<K: Resource<DynamicType = ()>>(
        &self,
        name: &str,
        message: &str,
    ) -> Result<(), Error> {
        self.0.failures.lock().insert((K::kind(&()).into(), name.into()), message.into());
        let failed = self.finish(&K::kind(&()), name).await;
        // A Job stays failed by itself, and its replacement should get a new chance.
        if K::kind(&()) == "Job" {
            self.0.failures.lock().remove(&("Job".into(), name.into()));
        }
        failed
    }

    async fn finish(&self, kind: &str, name: &str) -> Result<(), Error> {
        if !KINDS.contains(&kind) {
            return Err(Error::Other(format!(
                "a {kind} is no workload; use one of {}",
                KINDS.join(", ")
            )));
        }
        let is_done = async || {
            let (_turn, before) = (self.0.turn.lock().await, self.writes());
            let Some(object) = self.of_kind(kind).get(name).await? else { return Ok(false) };
            let is_to_fail = self.failure(kind, name).is_some();
            if status::has_failed(kind, &object).is_some_and(|has_failed| has_failed != is_to_fail)
            {
                return Err(Error::Other(format!(
                    "the {kind} {name} has ended the other way already; only a new one can differ"
                )));
            }
            self.advance(kind, &object, &self.pods_for(kind).await?)
                .await
                .map(|()| self.writes() == before)
        };
        until(&format!("the {kind} {name}"), async || {
            is_done().await.map(|done| done.then_some(())).transpose()
        })
        .await?
    }

    pub(crate) fn writes(&self) -> usize {
        self.0.writes.load(Ordering::SeqCst)
    }

    fn objects<K: Resource<DynamicType = ()>>(&self) -> Objects {
        Objects::new(self.0.client.clone(), K::url_path(&(), Some(&self.0.namespace)))
    }

    fn of_kind(&self, kind: &str) -> Objects {
        match kind {
            "Deployment" => self.objects::<Deployment>(),
            "StatefulSet" => self.objects::<StatefulSet>(),
            "DaemonSet" => self.objects::<DaemonSet>(),
            "Job" => self.objects::<Job>(),
            _ => self.objects::<Pod>(),
        }
    }

    fn failure(&self, kind: &str, name: &str) -> Option<String> {
        self.0.failures.lock().get(&(kind.into(), name.into())).cloned()
    }

    /// Only StatefulSets have pods here.
    async fn pods_for(&self, kind: &str) -> Result<Vec<Value>, Error> {
        if kind == "StatefulSet" { self.objects::<Pod>().list().await } else { Ok(Vec::new()) }
    }

    async fn advance(&self, kind: &str, object: &Value, pods: &[Value]) -> Result<(), Error> {
        let failure = self.failure(kind, name(object));
        let status = match kind {
            "StatefulSet" => return self.advance_set(object, pods).await,
            _ if is_deleting(object)
                || object["spec"]["suspend"] == true
                || status::has_failed(kind, object).is_some() =>
            {
                return Ok(());
            }
            "Deployment" => status::deployment(object, failure),
            "DaemonSet" => status::daemon_set(object, failure.is_none()),
            "Job" => status::job(object, failure),
            _ => status::pod(
                object,
                failure.or_else(|| {
                    self.failure("StatefulSet", stateful_set::owner(object)?["name"].as_str()?)
                }),
            ),
        };
        self.set_status(&self.of_kind(kind), object, status).await
    }

    /// Binds a claim and gives it the capacity that it asks for. One that is deleted goes at once.
    async fn bind(&self, claim: &Value) -> Result<(), Error> {
        let claims = self.objects::<PersistentVolumeClaim>();
        if is_deleting(claim) {
            return self.remove_finalizer(&claims, claim, "kubernetes.io/pvc-protection").await;
        }
        if claim["spec"]["storageClassName"].is_null() {
            let class = json!({
                "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": STORAGE_CLASS},
                "provisioner": "example.com/none", "allowVolumeExpansion": true,
            });
            Objects::new(self.0.client.clone(), "/apis/storage.k8s.io/v1/storageclasses")
                .apply(class)
                .await?;
            return self
                .update(&claims, claim, "", json!({"spec": {"storageClassName": STORAGE_CLASS}}))
                .await;
        }
        self.set_status(
            &claims,
            claim,
            json!({"phase": "Bound", "capacity": claim["spec"]["resources"]["requests"]}),
        )
        .await
    }

    async fn set_status(
        &self,
        objects: &Objects,
        object: &Value,
        status: Value,
    ) -> Result<(), Error> {
        if status::contains(&object["status"], &status) {
            return Ok(());
        }
        self.update(objects, object, "/status", json!({"status": status})).await
    }

    async fn remove_finalizer(
        &self,
        objects: &Objects,
        object: &Value,
        finalizer: &str,
    ) -> Result<(), Error> {
        let (ours, rest): (Vec<_>, Vec<_>) =
            items(&object["metadata"]["finalizers"]).partition(|found| *found == finalizer);
        if ours.is_empty() {
            return Ok(());
        }
        self.update(objects, object, "", json!({"metadata": {"finalizers": rest}})).await
    }

    /// Patches exactly this state of `object`.
    async fn update(
        &self,
        objects: &Objects,
        object: &Value,
        subresource: &str,
        mut patch: Value,
    ) -> Result<(), Error> {
        patch["metadata"]["resourceVersion"] = object["metadata"]["resourceVersion"].clone();
        self.count(objects.patch(&format!("{}{subresource}", name(object)), patch).await)
    }

    /// A write that came too late counts too, so that the caller looks again.
    fn count(&self, reply: Result<Value, Error>) -> Result<(), Error> {
        match reply {
            Err(Error::Api(kube::Error::Api(status))) if matches!(status.code, 404 | 409) => {}
            reply => drop(reply?),
        }
        self.0.writes.fetch_add(1, Ordering::SeqCst);
        Ok(())
    }
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
