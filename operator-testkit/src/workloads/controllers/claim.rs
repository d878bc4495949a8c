//! Stands in for the controllers that provision, bind, grow and release volume claims.

use serde_json::json;

use crate::workloads::{
    kubelet::{Kubelet, is_scheduled},
    object::Object,
    snapshot::Snapshot,
    write::{DEFAULT_CLASS, Write},
};

/// The server puts this finalizer on each claim, so that no claim goes while a pod uses it.
const PROTECTION_FINALIZER: &str = "kubernetes.io/pvc-protection";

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
    let waits_for_pod = claim["status"]["phase"] != "Bound"
        && snapshot.waits_for_first_consumer(claim)
        && !snapshot.pods_using(claim).any(|pod| kubelet.is_schedulable(pod));
    if waits_for_pod {
        return Vec::new();
    }
    let status = json!({
        "phase": "Bound",
        "accessModes": claim["spec"]["accessModes"],
        "capacity": claim["spec"]["resources"]["requests"],
    });
    Write::status(claim, status)
}
