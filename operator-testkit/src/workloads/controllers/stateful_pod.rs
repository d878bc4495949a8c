//! Builds the pod and the volume claims that a StatefulSet has for one ordinal, such as the pod
//! `orders-0` and its claim `data-orders-0`. `stateful_set.rs` decides when they are needed.

use operator_core::json::patch::merge;
use serde_json::{Value, json};

use crate::workloads::{
    kind::Kind,
    object::{Object, items, text},
    revision::{self, REVISION_HASH},
    snapshot::Snapshot,
    write::Write,
};

pub(super) fn pod_name(set: &Object, ordinal: usize) -> String {
    format!("{}-{ordinal}", set.name())
}

/// The name that Kubernetes gives a pod's claim, such as `data-orders-0`.
fn claim_name(template: &Value, pod_name: &str) -> String {
    format!("{}-{pod_name}", text(&template["metadata"]["name"]))
}

fn claim_templates(set: &Object) -> impl Iterator<Item = &Value> {
    items(&set["spec"]["volumeClaimTemplates"])
}

/// The set's pod for `ordinal`, with a volume for each claim template. `template` is the pod
/// template of the ControllerRevision `revision_name`.
pub(super) fn new_pod(
    set: &Object,
    ordinal: usize,
    revision_name: &str,
    template: &Value,
) -> Value {
    let name = pod_name(set, ordinal);
    let mut volumes = Vec::new();
    for claim in claim_templates(set) {
        let source = json!({"claimName": claim_name(claim, &name)});
        volumes.push(json!({"name": claim["metadata"]["name"], "persistentVolumeClaim": source}));
    }
    // A claim template replaces the pod template's volume of the same name.
    for volume in items(&template["spec"]["volumes"]) {
        if volumes.iter().all(|claimed| claimed["name"] != volume["name"]) {
            volumes.push(volume.clone());
        }
    }
    let labels = json!({
        REVISION_HASH: revision_name,
        "statefulset.kubernetes.io/pod-name": name,
        "apps.kubernetes.io/pod-index": ordinal.to_string(),
    });
    let identity = json!({
        "metadata": {"name": name, "labels": labels},
        "spec": {"hostname": name, "subdomain": set["spec"]["serviceName"], "volumes": volumes},
    });
    revision::new_pod(set, template, identity)
}

/// Whether one of the pod's claims is being deleted. A new pod could not use such a claim, so the
/// controller waits until the claim is gone and then makes both anew.
pub(super) fn has_leaving_claim(snapshot: &Snapshot, set: &Object, pod_name: &str) -> bool {
    claim_templates(set).any(|template| {
        let claim = snapshot.get(Kind::PersistentVolumeClaim, &claim_name(template, pod_name));
        claim.is_some_and(Object::is_deleting)
    })
}

pub(super) fn create_missing_claims<'a>(
    snapshot: &Snapshot,
    set: &Object,
    pod_name: &str,
) -> Vec<Write<'a>> {
    let mut writes = Vec::new();
    for template in claim_templates(set) {
        let name = claim_name(template, pod_name);
        if snapshot.get(Kind::PersistentVolumeClaim, &name).is_none() {
            let mut claim = json!({"metadata": template["metadata"], "spec": template["spec"]});
            claim["metadata"]["name"] = name.into();
            if let Some(labels) = set["spec"]["selector"].get("matchLabels") {
                merge(&mut claim["metadata"]["labels"], labels);
            }
            writes.push(Write::Create(Kind::PersistentVolumeClaim, claim));
        }
    }
    writes
}

/// Carries out `persistentVolumeClaimRetentionPolicy` for the claims of `pod`. A claim that is to
/// be deleted with the set, or with the pod, gets the set or the pod as its owner, and the garbage
/// collector does the rest. `is_scaled_away` says that a scale-down is removing the pod.
pub(super) fn set_claim_owners<'a>(
    snapshot: &'a Snapshot,
    set: &Object,
    pod: &Object,
    is_scaled_away: bool,
) -> Vec<Write<'a>> {
    let policy = &set["spec"]["persistentVolumeClaimRetentionPolicy"];
    let owner = if is_scaled_away && policy["whenScaled"] == "Delete" {
        Some(pod)
    } else if policy["whenDeleted"] == "Delete" {
        Some(set)
    } else {
        None
    };
    let mut writes = Vec::new();
    for template in claim_templates(set) {
        let name = claim_name(template, pod.name());
        let Some(claim) = snapshot.get(Kind::PersistentVolumeClaim, &name) else { continue };
        let mut owners = claim.owners_besides(set);
        owners.retain(|reference| reference["uid"] != pod.uid());
        // A claim that another controller has taken is left to that controller.
        if owners.iter().all(|reference| reference["controller"] != true) {
            owners.extend(owner.map(Object::controller_reference));
        }
        if !claim.owners().eq(&owners) {
            writes.push(Write::set_owners(claim, owners));
        }
    }
    writes
}
