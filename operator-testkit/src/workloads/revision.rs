//! The revisions of a pod template. A *revision* is a hash of the template, which the controllers
//! put into a label of each pod.

use operator_core::json::patch::merge;
use serde_json::{Value, json};

use super::{kind::Kind, object::Object};

/// The label that has the revision on a Deployment's ReplicaSets and pods.
pub(super) const TEMPLATE_HASH: &str = "pod-template-hash";
/// The label that has the revision on the pods and ControllerRevisions of a DaemonSet or a
/// StatefulSet.
pub(super) const REVISION_HASH: &str = "controller-revision-hash";

/// The revision of a workload's present template. It has ten characters, like the longest hashes of
/// the real controllers. So a workload's name that is too long for a real cluster, once the hash is
/// appended, is too long here too.
pub(super) fn latest(workload: &Object) -> String {
    let digest = hmac_sha512::Hash::hash(workload["spec"]["template"].to_string());
    digest[..5].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The revision that a pod, a ReplicaSet or a ControllerRevision was made from.
pub(super) fn of(object: &Object) -> &str {
    let label = match object.label(REVISION_HASH) {
        "" => object.label(TEMPLATE_HASH),
        label => label,
    };
    // A StatefulSet puts its own name and a dash before the hash.
    label.rsplit('-').next().unwrap_or(label)
}

/// The kind in which a workload keeps its earlier templates.
pub(super) fn history_kind(workload: &Object) -> Kind {
    if workload.kind == Kind::Deployment { Kind::ReplicaSet } else { Kind::ControllerRevision }
}

/// The name of the ReplicaSet or the ControllerRevision that holds a workload's present template.
pub(super) fn latest_name(workload: &Object) -> String {
    // A name has at most 253 characters, of which the dash and the revision take 11.
    format!("{:.242}-{}", workload.name(), latest(workload))
}

/// A pod from `template`, with `owner` as its controller, and `rest` merged into it.
pub(super) fn new_pod(owner: &Object, template: &Value, rest: Value) -> Value {
    let mut pod = json!({
        "metadata": {
            "generateName": format!("{}-", owner.name()),
            "labels": template["metadata"]["labels"],
            "annotations": template["metadata"]["annotations"],
            "finalizers": template["metadata"]["finalizers"],
            "ownerReferences": [owner.controller_reference()],
        },
        "spec": template["spec"],
    });
    merge(&mut pod, &rest);
    pod
}
