//! Stands in for the controllers that provision, bind, grow and release volume claims.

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

pub(in crate::workloads) fn sync<'a>(
    snapshot: &Snapshot,
    claim: &'a Object,
    kubelet: &Kubelet,
) -> Vec<Write<'a>> {
    if claim.is_deleting() {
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
    let has_new_pod =
        snapshot.pods_using(claim).any(|pod| !is_scheduled(pod) && kubelet.is_schedulable(pod));
    if claim["status"]["phase"] != "Bound" {
        let has_pod = snapshot.pods_using(claim).any(|pod| kubelet.is_schedulable(pod));
        if class["volumeBindingMode"] == "WaitForFirstConsumer" && !has_pod {
            return Vec::new();
        }
    } else if class["parameters"]["resize"] == "offline"
        && !claim.has_requested_capacity()
        && !has_new_pod
    {
        // The volume has grown, and its file system grows when it is next mounted.
        let mut conditions = Conditions::of(claim, snapshot.now);
        conditions.set(RESIZE_PENDING, "True", "", "");
        return Write::status(claim, json!({"conditions": conditions.into_json()}));
    }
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
