//! Stands in for the kubelet and the workload controllers, which a test's control plane lacks.
//!
//! An operator often waits for its Deployment to become ready, or for its Job to complete. With no
//! controllers and no nodes, that would never happen. To *advance* a workload is to make the next
//! writes that its controller would make, and a *step* advances each workload in the namespace
//! once. A workload that is in its final state gets no write, so a test can wait for quiet.
//!
//! `status.rs` has the final status of each kind. `stateful_set.rs` makes a StatefulSet's pods, and
//! `claims.rs` binds volume claims.

mod claims;
mod kind;
mod object;
mod stateful_set;
mod status;
mod writes;

use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1::Job,
    core::v1::{PersistentVolumeClaim, Pod},
};
use kube::{Client, Resource};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::task::JoinHandle;

use self::{
    kind::Kind,
    object::{is_deleting, name},
    status::Ending,
};
use crate::{Error, Objects, until};

/// The bounds of the pause between two steps of [`Workloads::run`].
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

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

/// What the clones of a [`Workloads`] share.
struct Shared {
    client: Client,
    namespace: String,
    /// The message of each workload that is to fail, by kind and name.
    failures: Mutex<HashMap<(Kind, String), String>>,
    /// Locked while workloads are advanced. Without this lock, a step that began before a call of
    /// `fail` could make the workload ready again afterwards.
    advancing: tokio::sync::Mutex<()>,
    /// How many writes have been made.
    writes: AtomicUsize,
}

/// Workloads advance by themselves until this value is dropped.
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
        Self(Arc::new(Shared {
            client,
            namespace: namespace.into(),
            failures: Mutex::default(),
            advancing: tokio::sync::Mutex::default(),
            writes: AtomicUsize::new(0),
        }))
    }

    /// Takes a [`step`](Self::step) two to ten times a second, in a task. A step that fails is
    /// logged and tried again.
    pub fn run(&self) -> RunningWorkloads {
        RunningWorkloads(tokio::spawn(self.clone().keep_stepping()))
    }

    async fn keep_stepping(self) {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let is_busy = match self.step().await {
                Ok(has_changed) => has_changed,
                Err(error) => {
                    tracing::warn!("cannot advance the workloads: {error}");
                    true
                }
            };
            // Each step lists six kinds, which adds up when tests run side by side. So slow down
            // while there is nothing to do.
            pause = if is_busy { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
            tokio::time::sleep(pause).await;
        }
    }

    /// Advances every workload that exists now. Returns whether anything changed.
    ///
    /// # Errors
    /// The first refusal from the server. The other workloads advance all the same.
    pub async fn step(&self) -> Result<bool, Error> {
        let _advancing = self.0.advancing.lock().await;
        let writes_before = self.writes();
        // One workload that the server refuses must not stop the others, so errors wait until the
        // end.
        let mut results = vec![self.delete_pods_of_deleted_sets().await];
        for kind in Kind::ALL {
            let workloads = self.of_kind(kind).list().await?;
            if workloads.is_empty() {
                continue;
            }
            let pods = self.pods_for(kind).await?;
            for workload in &workloads {
                results.push(self.advance(kind, workload, &pods).await);
            }
        }
        for claim in self.objects::<PersistentVolumeClaim>().list().await? {
            results.push(self.advance_claim(&claim).await);
        }
        for result in results {
            result?;
        }
        Ok(self.writes() != writes_before)
    }

    /// Makes one workload ready, or a Job complete, as soon as it exists. It ends the effect of
    /// [`fail`](Self::fail).
    ///
    /// # Errors
    /// If `K` is no workload, the object does not appear within a minute, or it is a Job or
    /// a Pod that has failed already.
    pub async fn succeed<K: Resource<DynamicType = ()>>(&self, name: &str) -> Result<(), Error> {
        let kind = Kind::of::<K>()?;
        self.0.failures.lock().remove(&(kind, name.into()));
        self.finish(kind, name).await
    }

    /// Makes one workload fail with `message` as soon as it exists, and at each step until
    /// [`succeed`](Self::succeed). A Deployment exceeds its progress deadline, a Job its back-off
    /// limit, and a Pod crashes. StatefulSets and DaemonSets have no failed state, so their pods
    /// stay unready.
    ///
    /// # Errors
    /// If `K` is no workload, the object does not appear within a minute, or it is a Job or
    /// a Pod that has succeeded already.
    pub async fn fail<K: Resource<DynamicType = ()>>(
        &self,
        name: &str,
        message: &str,
    ) -> Result<(), Error> {
        let kind = Kind::of::<K>()?;
        self.0.failures.lock().insert((kind, name.into()), message.into());
        let result = self.finish(kind, name).await;
        // A Job stays failed by itself, and a new Job of the same name should get a new chance.
        if kind == Kind::Job {
            self.0.failures.lock().remove(&(kind, name.into()));
        }
        result
    }

    /// Waits for one workload to exist, and advances it until it is in its final state.
    async fn finish(&self, kind: Kind, name: &str) -> Result<(), Error> {
        let check = async || match self.advance_once(kind, name).await {
            Ok(true) => Some(Ok(())),
            Ok(false) => None,
            Err(error) => Some(Err(error)),
        };
        until(&format!("the {kind} {name}"), check).await?
    }

    /// Advances one workload once. Returns whether the workload exists and needed no write, which
    /// means that it was in its final state already.
    async fn advance_once(&self, kind: Kind, name: &str) -> Result<bool, Error> {
        let _advancing = self.0.advancing.lock().await;
        let writes_before = self.writes();
        let Some(workload) = self.of_kind(kind).get(name).await? else { return Ok(false) };
        let wanted = match self.planned_failure(kind, name) {
            Some(_) => Ending::Failed,
            None => Ending::Succeeded,
        };
        if status::ending(kind, &workload).is_some_and(|ending| ending != wanted) {
            return Err(Error::Other(format!(
                "the {kind} {name} has ended the other way already; only a new one can differ"
            )));
        }
        let pods = self.pods_for(kind).await?;
        self.advance(kind, &workload, &pods).await?;
        Ok(self.writes() == writes_before)
    }

    /// Makes the next writes for one workload. `pods` is the result of [`Self::pods_for`].
    async fn advance(&self, kind: Kind, workload: &Value, pods: &[Value]) -> Result<(), Error> {
        let failure = self.planned_failure(kind, name(workload));
        let status = match kind {
            Kind::StatefulSet => return self.advance_set(workload, pods).await,
            _ if is_left_alone(kind, workload) => return Ok(()),
            Kind::Deployment => status::deployment(workload, failure.as_deref()),
            Kind::DaemonSet => status::daemon_set(workload, failure.as_deref()),
            Kind::Job => status::job(workload, failure.as_deref()),
            Kind::Pod => {
                // A StatefulSet that is to fail keeps its pods unready.
                let failure = failure.or_else(|| self.failure_of_owning_set(workload));
                status::pod(workload, failure.as_deref())
            }
        };
        self.set_status(&self.of_kind(kind), workload, status).await
    }

    /// The pods that are needed to advance workloads of this kind. Only StatefulSets have pods.
    async fn pods_for(&self, kind: Kind) -> Result<Vec<Value>, Error> {
        if kind == Kind::StatefulSet { self.objects::<Pod>().list().await } else { Ok(Vec::new()) }
    }

    /// The message that a workload is to fail with, or `None` if it is to succeed.
    fn planned_failure(&self, kind: Kind, name: &str) -> Option<String> {
        self.0.failures.lock().get(&(kind, name.into())).cloned()
    }

    /// The objects of type `K` in the namespace.
    fn objects<K: Resource<DynamicType = ()>>(&self) -> Objects {
        Objects::new(self.0.client.clone(), K::url_path(&(), Some(&self.0.namespace)))
    }

    fn of_kind(&self, kind: Kind) -> Objects {
        match kind {
            Kind::Deployment => self.objects::<Deployment>(),
            Kind::StatefulSet => self.objects::<StatefulSet>(),
            Kind::DaemonSet => self.objects::<DaemonSet>(),
            Kind::Job => self.objects::<Job>(),
            Kind::Pod => self.objects::<Pod>(),
        }
    }
}

/// Whether the workload's status is to stay as it is: it is being deleted, is suspended, or has
/// ended.
fn is_left_alone(kind: Kind, workload: &Value) -> bool {
    let is_suspended = workload["spec"]["suspend"] == true;
    is_deleting(workload) || is_suspended || status::ending(kind, workload).is_some()
}
