//! The writes that the simulated controllers and the kubelet ask for, and the requests that carry
//! them out.
//!
//! A write to an existing object carries the `resourceVersion` that it was worked out from. So it
//! never overwrites what the operator or the test has written since.

use kube::Client;
use serde_json::{Value, json};

use super::{
    kind::Kind,
    object::{Object, items},
    pod_state::PodState,
    snapshot::STORAGE_CLASSES,
};
use crate::{Error, Objects};

/// The node that pods are bound to if the test uses `HarnessBuilder::pods`. No Node object exists.
pub(super) const NODE_NAME: &str = "operator-testkit";
/// The StorageClass that is given to a claim without a class. The server lets a claim grow only if
/// it has a class that allows expansion, as this class does.
pub(super) const DEFAULT_CLASS: &str = "operator-testkit";

#[derive(Debug)]
pub(super) enum Write<'a> {
    Create(Kind, Value),
    /// A merge patch for the metadata or the spec.
    Patch(&'a Object, Value),
    /// A merge patch for the status, in which `null` removes a field.
    Status(&'a Object, Value),
    /// Like `Status`, but sent only if the server has refused an earlier write for the object.
    StatusAfterRefusal(&'a Object, Value),
    /// The status with which the kubelet reports a pod's new state.
    Report(&'a Object, PodState, Value),
    Delete(&'a Object),
    DeleteInForeground(&'a Object),
    /// The kubelet's deletion of a pod whose containers have stopped.
    FinishDeletion(&'a Object),
    /// The scheduler's binding of a pod to the node.
    Bind(&'a Object),
    /// Creates the StorageClass `DEFAULT_CLASS`, if it does not exist.
    ApplyDefaultClass,
}

/// What has become of a write that the server did not refuse.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sent {
    Stored,
    /// The write has changed nothing, as when the server drops a field that it does not know.
    NoEffect,
    /// Someone else has created, changed or deleted the object since it was listed.
    Outdated,
}

impl<'a> Write<'a> {
    /// The write that gives the object this status, or no write if it has the status already.
    pub(super) fn status(object: &'a Object, status: Value) -> Vec<Self> {
        if contains(&object["status"], &status) {
            return Vec::new();
        }
        vec![Self::Status(object, status)]
    }

    /// Returns `writes` if there are any, and otherwise the write of the workload's `status`. The
    /// status comes last so that whoever sees a ready workload finds its pods and claims too. But
    /// if the server refuses one of `writes`, as it may refuse a pod, the status is written anyway:
    /// the workload would otherwise never get a status.
    pub(super) fn or_status(mut writes: Vec<Self>, object: &'a Object, status: Value) -> Vec<Self> {
        if writes.is_empty() {
            return Self::status(object, status);
        }
        if !contains(&object["status"], &status) {
            writes.push(Self::StatusAfterRefusal(object, status));
        }
        writes
    }

    pub(super) fn set_owners(object: &'a Object, owners: Vec<Value>) -> Self {
        Self::Patch(object, json!({"metadata": {"ownerReferences": owners}}))
    }

    /// The write that removes the finalizer, or no write if the object lacks the finalizer.
    pub(super) fn remove_finalizer(object: &'a Object, finalizer: &str) -> Vec<Self> {
        if !object.has_finalizer(finalizer) {
            return Vec::new();
        }
        let others: Vec<_> =
            items(&object["metadata"]["finalizers"]).filter(|found| *found != finalizer).collect();
        vec![Self::Patch(object, json!({"metadata": {"finalizers": others}}))]
    }

    pub(super) async fn send(&self, client: &Client, namespace: &str) -> Result<Sent, Error> {
        match self.request(client, namespace).await {
            Ok(reply) if self.is_unchanged(&reply) => Ok(Sent::NoEffect),
            Ok(_) => Ok(Sent::Stored),
            Err(Error::Api(kube::Error::Api(status))) if matches!(status.code, 404 | 409) => {
                Ok(Sent::Outdated)
            }
            Err(error) => Err(error),
        }
    }

    async fn request(&self, client: &Client, namespace: &str) -> Result<Value, Error> {
        let objects = |kind: Kind| Objects::new(client.clone(), kind.path(namespace));
        match self {
            Self::Create(kind, object) => objects(*kind).create(object.clone()).await,
            Self::Patch(object, patch) => {
                let patch = only_if_unchanged(object, patch.clone());
                objects(object.kind).patch(object.name(), patch).await
            }
            Self::Status(object, status)
            | Self::StatusAfterRefusal(object, status)
            | Self::Report(object, _, status) => {
                let patch = only_if_unchanged(object, json!({"status": status}));
                objects(object.kind).patch(&format!("{}/status", object.name()), patch).await
            }
            Self::Delete(object) => {
                // Name the policy, since by default the deletion of a Job orphans its pods.
                let options = json!({"propagationPolicy": "Background"});
                objects(object.kind).delete_unchanged(object, options).await
            }
            Self::DeleteInForeground(object) => {
                let options = json!({"propagationPolicy": "Foreground"});
                objects(object.kind).delete_unchanged(object, options).await
            }
            Self::FinishDeletion(pod) => {
                objects(Kind::Pod).delete_unchanged(pod, json!({"gracePeriodSeconds": 0})).await
            }
            Self::Bind(pod) => {
                let path = format!("{}/{}/binding", Kind::Pod.path(namespace), pod.name());
                let binding = json!({
                    "metadata": {"name": pod.name(), "uid": pod.uid()},
                    "target": {"name": NODE_NAME},
                });
                Objects::new(client.clone(), path).create(binding).await
            }
            Self::ApplyDefaultClass => {
                let class = json!({
                    "apiVersion": "storage.k8s.io/v1",
                    "kind": "StorageClass",
                    "metadata": {"name": DEFAULT_CLASS},
                    "provisioner": "example.com/none",
                    "allowVolumeExpansion": true,
                });
                Objects::new(client.clone(), STORAGE_CLASSES).apply(class).await
            }
        }
    }

    /// Whether the server's `reply` shows that this write has changed nothing.
    fn is_unchanged(&self, reply: &Value) -> bool {
        match self {
            // A patch that removes the last finalizer deletes the object, but the reply still has
            // the old `resourceVersion`. So count each patch of a terminating object as a change.
            Self::Patch(object, _) if object.is_deleting() => false,
            Self::Patch(object, _)
            | Self::Status(object, _)
            | Self::StatusAfterRefusal(object, _)
            | Self::Report(object, ..) => {
                reply["metadata"]["resourceVersion"] == object["metadata"]["resourceVersion"]
            }
            _ => false,
        }
    }
}

/// Makes `patch` fail with a conflict if `object` has changed since it was listed.
fn only_if_unchanged(object: &Object, mut patch: Value) -> Value {
    patch["metadata"]["resourceVersion"] = object["metadata"]["resourceVersion"].clone();
    patch
}

/// Whether the status `live` has all that `wanted` has, so that no write is needed.
pub(super) fn contains(live: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Object(members) => members.iter().all(|(key, wanted)| contains(&live[key], wanted)),
        Value::Array(wanted) => {
            items(live).count() == wanted.len()
                && items(live).zip(wanted).all(|(live, wanted)| contains(live, wanted))
        }
        // The server leaves out a field that is zero or empty.
        _ if wanted == 0 || wanted == "" => live == wanted || live.is_null(),
        _ => live == wanted,
    }
}
