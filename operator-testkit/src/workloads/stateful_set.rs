//! Stands in for the StatefulSet controller, and for what the garbage collector does to its pods.
//!
//! A StatefulSet gets real Pod and PersistentVolumeClaim objects, since operators of databases read
//! and delete those. Unlike the real controller, the stand-in works on all pods at once, and not in
//! the order of their ordinals.
//!
//! To *advance* an object is to make the next writes that its controller would make. [`Workloads`]
//! advances each set again and again, until the set needs no more writes.

use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{PersistentVolumeClaim, Pod},
};
use serde_json::{Value, json};

use super::{
    Workloads,
    kind::Kind,
    object::{has_finalizer, is_deleting, items, name},
    status,
};
use crate::Error;

/// The label that says which revision of the pod template a pod was made from.
const REVISION_LABEL: &str = "controller-revision-hash";
/// The server adds this finalizer to an object that is deleted with `--cascade=orphan`.
const ORPHAN_FINALIZER: &str = "orphan";

impl Workloads {
    /// Deletes the pods whose StatefulSet is gone, as the garbage collector would.
    pub(super) async fn delete_pods_of_deleted_sets(&self) -> Result<(), Error> {
        // The pods are listed first. Otherwise a set that is made between the two lists would seem
        // to be gone.
        let pods = self.objects::<Pod>().list().await?;
        let sets = self.objects::<StatefulSet>().list().await?;
        for pod in &pods {
            if owning_set(pod).is_some() && !sets.iter().any(|set| is_owned_by(pod, set)) {
                self.delete_pod(pod).await?;
            }
        }
        Ok(())
    }

    /// Makes the next writes for a StatefulSet. `pods` are all the pods in the namespace.
    pub(super) async fn advance_set(&self, set: &Value, pods: &[Value]) -> Result<(), Error> {
        if is_deleting(set) {
            return self.orphan_pods(set, pods).await;
        }
        let writes_before = self.writes();
        let pod_names: Vec<_> =
            (0..status::replicas(set)).map(|ordinal| format!("{}-{ordinal}", name(set))).collect();

        // Scale down.
        for pod in pods {
            let is_wanted = pod_names.iter().any(|wanted| wanted == name(pod));
            if is_owned_by(pod, set) && !is_wanted {
                self.delete_pod(pod).await?;
            }
        }

        let mut ready_pods = 0;
        for pod_name in &pod_names {
            self.advance_claims(set, pod_name).await?;
            let Some(pod) = pods.iter().find(|pod| name(pod) == pod_name) else {
                self.count_write(self.objects::<Pod>().create(new_pod(set, pod_name)).await)?;
                continue;
            };
            self.advance_pod(set, pod).await?;
            if status::is_pod_ready(pod) {
                ready_pods += 1;
            }
        }

        // The status is written only once the pods and claims need no more writes. So whoever sees
        // a ready set finds its pods and claims too.
        if self.writes() != writes_before {
            return Ok(());
        }
        let status = status::stateful_set(set, ready_pods, &revision(set));
        self.set_status(&self.objects::<StatefulSet>(), set, status).await
    }

    /// Creates or advances the claim that one pod has for each of the set's claim templates.
    async fn advance_claims(&self, set: &Value, pod_name: &str) -> Result<(), Error> {
        let claims = self.objects::<PersistentVolumeClaim>();
        for template in items(&set["spec"]["volumeClaimTemplates"]) {
            let claim_name = claim_name(template, pod_name);
            match claims.get(&claim_name).await? {
                Some(claim) => self.advance_claim(&claim).await?,
                None => {
                    let labels = &set["spec"]["selector"]["matchLabels"];
                    let claim = json!({
                        "metadata": {"name": claim_name, "labels": labels},
                        "spec": template["spec"],
                    });
                    self.count_write(claims.create(claim).await)?;
                }
            }
        }
        Ok(())
    }

    /// Makes the next write for an existing pod that has the name of one of the set's pods.
    async fn advance_pod(&self, set: &Value, pod: &Value) -> Result<(), Error> {
        let pods = self.objects::<Pod>();
        if owning_set(pod).is_none() {
            // An earlier set of this name has orphaned the pod, so this set adopts it.
            let patch = json!({"metadata": {"ownerReferences": owner_references(set)}});
            return self.patch(&pods, pod, patch).await;
        }
        let has_old_template = pod["metadata"]["labels"][REVISION_LABEL] != revision(set);
        let replaces_old_pods = set["spec"]["updateStrategy"]["type"] != "OnDelete";
        if (has_old_template && replaces_old_pods) || !is_owned_by(pod, set) {
            // The pod is outdated, or belongs to another set, such as a deleted set of this name.
            // The next time that the set is advanced, it gets a new pod.
            return self.delete_pod(pod).await;
        }
        // The test can make one pod fail, or the whole set.
        let failure = self
            .planned_failure(Kind::Pod, name(pod))
            .or(self.planned_failure(Kind::StatefulSet, name(set)));
        self.set_status(&pods, pod, status::pod(pod, failure.as_deref())).await
    }

    /// Carries out a deletion with `--cascade=orphan`. Each call releases one pod, and the last
    /// call lets the set go.
    async fn orphan_pods(&self, set: &Value, pods: &[Value]) -> Result<(), Error> {
        if !has_finalizer(set, ORPHAN_FINALIZER) {
            return Ok(());
        }
        if let Some(pod) = pods.iter().find(|pod| is_owned_by(pod, set)) {
            let patch = json!({"metadata": {"ownerReferences": null}});
            return self.patch(&self.objects::<Pod>(), pod, patch).await;
        }
        self.remove_finalizer(&self.objects::<StatefulSet>(), set, ORPHAN_FINALIZER).await
    }

    async fn delete_pod(&self, pod: &Value) -> Result<(), Error> {
        if is_deleting(pod) {
            return Ok(());
        }
        self.count_write(self.objects::<Pod>().delete_unchanged(pod).await)
    }

    /// The message that the pod's StatefulSet is to fail with, if there is such a set.
    pub(super) fn failure_of_owning_set(&self, pod: &Value) -> Option<String> {
        let set_name = owning_set(pod)?["name"].as_str()?;
        self.planned_failure(Kind::StatefulSet, set_name)
    }
}

/// The pod's owner reference to a StatefulSet.
fn owning_set(pod: &Value) -> Option<&Value> {
    items(&pod["metadata"]["ownerReferences"]).find(|owner| owner["kind"] == "StatefulSet")
}

fn is_owned_by(pod: &Value, set: &Value) -> bool {
    owning_set(pod).is_some_and(|owner| owner["uid"] == set["metadata"]["uid"])
}

/// The `ownerReferences` of the set's pods.
fn owner_references(set: &Value) -> Value {
    json!([{
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "name": name(set),
        "uid": set["metadata"]["uid"],
        "controller": true,
    }])
}

/// A hash of the set's pod template.
fn revision(set: &Value) -> String {
    let mut hasher = DefaultHasher::new();
    set["spec"]["template"].hash(&mut hasher);
    format!("{:x}", hasher.finish())
}

/// The name that Kubernetes gives a pod's claim, such as `data-orders-0`.
fn claim_name(template: &Value, pod_name: &str) -> String {
    format!("{}-{pod_name}", name(template))
}

/// A pod from the set's template, with a volume for each of the set's claim templates.
fn new_pod(set: &Value, pod_name: &str) -> Value {
    let mut pod = set["spec"]["template"].clone();
    let mut volumes = Vec::new();
    for template in items(&set["spec"]["volumeClaimTemplates"]) {
        volumes.push(json!({
            "name": name(template),
            "persistentVolumeClaim": {"claimName": claim_name(template, pod_name)},
        }));
    }
    volumes.extend(items(&pod["spec"]["volumes"]).cloned());
    pod["spec"]["volumes"] = volumes.into();
    pod["metadata"]["name"] = pod_name.into();
    pod["metadata"]["labels"][REVISION_LABEL] = revision(set).into();
    pod["metadata"]["ownerReferences"] = owner_references(set);
    pod
}
