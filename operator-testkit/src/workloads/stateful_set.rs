//! A StatefulSet's pods and volume claims, and what the garbage collector does to those pods.

use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{PersistentVolumeClaim, Pod},
};
use serde_json::{Value, json};

use super::{Workloads, is_deleting, items, name, status};
use crate::Error;

const REVISION: &str = "controller-revision-hash";

/// The reference to the StatefulSet that controls `pod`.
pub(super) fn owner(pod: &Value) -> Option<&Value> {
    items(&pod["metadata"]["ownerReferences"]).find(|owner| owner["kind"] == "StatefulSet")
}

fn is_owned_by(pod: &Value, set: &Value) -> bool {
    owner(pod).is_some_and(|owner| owner["uid"] == set["metadata"]["uid"])
}

fn revision(set: &Value) -> String {
    let mut hasher = DefaultHasher::new();
    set["spec"]["template"].hash(&mut hasher);
    format!("{:x}", hasher.finish())
}

impl Workloads {
    /// Deletes the pods whose StatefulSet is gone.
    pub(super) async fn collect_pods(&self) -> Result<(), Error> {
        let (pods, sets) =
            (self.objects::<Pod>().list().await?, self.objects::<StatefulSet>().list().await?);
        for pod in pods
            .iter()
            .filter(|pod| owner(pod).is_some() && !sets.iter().any(|set| is_owned_by(pod, set)))
        {
            self.delete_pod(pod).await?;
        }
        Ok(())
    }

    pub(super) async fn advance_set(&self, set: &Value, pods: &[Value]) -> Result<(), Error> {
        let before = self.writes();
        if is_deleting(set) {
            return self.orphan_pods(set, pods).await;
        }
        let wanted: Vec<_> =
            (0..status::replicas(set)).map(|ordinal| format!("{}-{ordinal}", name(set))).collect();
        for pod in pods
            .iter()
            .filter(|pod| is_owned_by(pod, set) && !wanted.iter().any(|wanted| wanted == name(pod)))
        {
            self.delete_pod(pod).await?;
        }
        let mut ready = 0;
        for pod_name in &wanted {
            let pod = pods.iter().find(|pod| name(pod) == pod_name);
            self.advance_pod(set, pod_name, pod).await?;
            ready += usize::from(pod.is_some_and(status::is_pod_ready));
        }
        // The status comes last, so that a ready set has its pods and claims.
        if self.writes() != before {
            return Ok(());
        }
        self.set_status(
            &self.objects::<StatefulSet>(),
            set,
            status::stateful_set(set, ready, &revision(set)),
        )
        .await
    }

    async fn advance_pod(
        &self,
        set: &Value,
        pod_name: &str,
        pod: Option<&Value>,
    ) -> Result<(), Error> {
        let mut volumes = Vec::new();
        for template in items(&set["spec"]["volumeClaimTemplates"]) {
            let (claims, claim_name) =
                (self.objects::<PersistentVolumeClaim>(), format!("{}-{pod_name}", name(template)));
            let metadata =
                json!({"name": claim_name, "labels": set["spec"]["selector"]["matchLabels"]});
            match claims.get(&claim_name).await? {
                Some(claim) => self.bind(&claim).await?,
                None => self.count(
                    claims.create(json!({"metadata": metadata, "spec": template["spec"]})).await,
                )?,
            }
            volumes.push(
                json!({"name": name(template), "persistentVolumeClaim": {"claimName": claim_name}}),
            );
        }
        let owners = json!([{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": name(set), "uid": set["metadata"]["uid"], "controller": true}]);
        let pods = self.objects::<Pod>();
        let Some(pod) = pod else {
            let mut pod = set["spec"]["template"].clone();
            volumes.extend(items(&pod["spec"]["volumes"]).cloned());
            pod["spec"]["volumes"] = volumes.into();
            pod["metadata"]["name"] = pod_name.into();
            pod["metadata"]["labels"][REVISION] = revision(set).into();
            pod["metadata"]["ownerReferences"] = owners;
            return self.count(pods.create(pod).await);
        };
        let is_outdated = pod["metadata"]["labels"][REVISION] != revision(set)
            && set["spec"]["updateStrategy"]["type"] != "OnDelete";
        if owner(pod).is_none() {
            self.update(&pods, pod, "", json!({"metadata": {"ownerReferences": owners}})).await
        } else if is_outdated || !is_owned_by(pod, set) {
            self.delete_pod(pod).await
        } else {
            let failure = self.failure("Pod", pod_name).or(self.failure("StatefulSet", name(set)));
            self.set_status(&pods, pod, status::pod(pod, failure)).await
        }
    }

    async fn orphan_pods(&self, set: &Value, pods: &[Value]) -> Result<(), Error> {
        if !items(&set["metadata"]["finalizers"]).any(|finalizer| finalizer == "orphan") {
            return Ok(());
        }
        match pods.iter().find(|pod| is_owned_by(pod, set)) {
            Some(pod) => {
                self.update(
                    &self.objects::<Pod>(),
                    pod,
                    "",
                    json!({"metadata": {"ownerReferences": null}}),
                )
                .await
            }
            None => self.remove_finalizer(&self.objects::<StatefulSet>(), set, "orphan").await,
        }
    }

    async fn delete_pod(&self, pod: &Value) -> Result<(), Error> {
        if is_deleting(pod) {
            return Ok(());
        }
        self.count(self.objects::<Pod>().delete_unchanged(pod).await)
    }
}
