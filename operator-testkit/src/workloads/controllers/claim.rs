//! Stands in for the controllers that provision, bind, grow and release volume claims.
//!
//! No PersistentVolume is made: a claim only gets the status of a bound claim. A claim grows at
//! once, unless its StorageClass has the parameter `resize: offline`.

use serde_json::json;

use crate::workloads::{
    conditions::Conditions,
    kubelet::{Kubelet, is_scheduled},
    object::Object,
    snapshot::Snapshot,
    write::{DEFAULT_CLASS, Write},
};

/// The server puts this finalizer on each claim, so that no claim goes while a pod uses it.
const PROTECTION_FINALIZER: &str = "kubernetes.io/pvc-protection";
const RESIZE_PENDING: &str = "FileSystemResizePending";

/// The next writes for one PersistentVolumeClaim.
pub(in crate::workloads) fn sync<'a>(
    snapshot: &Snapshot,
    claim: &'a Object,
    kubelet: &Kubelet,
) -> Vec<Write<'a>> {
    if claim.is_deleting() {
        // The finalizer stays while a scheduled pod uses the claim.
        if snapshot.pods_using(claim).any(is_scheduled) {
            return Vec::new();
        }
        return Write::remove_finalizer(claim, PROTECTION_FINALIZER);
    }
    if claim["spec"]["storageClassName"].is_null() {
        let patch = json!({"spec": {"storageClassName": DEFAULT_CLASS}});
        return vec![Write::ApplyDefaultClass, Write::Patch(claim, patch)];
    }
    let class = snapshot.class_of(claim);
    // A pod that is about to be scheduled will mount the volume anew.
    let has_new_pod =
        snapshot.pods_using(claim).any(|pod| !is_scheduled(pod) && kubelet.is_schedulable(pod));
    if claim["status"]["phase"] != "Bound" {
        let has_consumer = snapshot.pods_using(claim).any(|pod| kubelet.is_schedulable(pod));
        if class["volumeBindingMode"] == "WaitForFirstConsumer" && !has_consumer {
            return Vec::new();
        }
    } else if class["parameters"]["resize"] == "offline"
        && !claim.has_requested_capacity()
        && !has_new_pod
    {
        // With offline resizing, the file system grows only when a new pod mounts the volume. Until
        // then the claim keeps its old capacity, and says that the resize is pending.
        let mut conditions = Conditions::of(claim, snapshot.now);
        conditions.set(RESIZE_PENDING, "True", "", "");
        return Write::status(claim, json!({"conditions": conditions.into_json()}));
    }
    // Bind the claim, or finish its growth: either way it gets the capacity that it requests.
    let mut status = json!({
        "phase": "Bound",
        "accessModes": claim["spec"]["accessModes"],
        "capacity": claim["spec"]["resources"]["requests"],
    });
    if claim.has_true_condition(RESIZE_PENDING) {
        status["conditions"] = json!([]);
    }
    Write::status(claim, status)
}
