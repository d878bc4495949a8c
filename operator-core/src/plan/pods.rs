//! Counts the pods that a change of a workload restarts, for the command `plan`.

use serde_json::Value;

use crate::{json::patch, resource::ResourceId};

/// The pods that a change affects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AffectedPods {
    /// How many pods are deleted, or replaced by their controller.
    pub restarted: u64,
    /// How many pods no longer match their template, but are left running by their controller: the
    /// strategy is `OnDelete`, the Deployment is paused, or they are below the `partition`. Such a
    /// pod restarts only when a handler or a person deletes it, or lets the rollout go on.
    pub outdated: u64,
}

/// What `plan` learns about a paced workload, beside the dry runs of its writes.
#[derive(Clone, Copy, Debug, Default)]
pub struct PacedRestart {
    /// The reason that the condition `RestartPending` would have. `None` if nothing would wait.
    pub waits: Option<&'static str>,
    /// For `Members`: how many pods would have another template than their set. That includes the
    /// pods that are outdated already, and leaves out those that a rollback makes current again.
    pub outdated: Option<u64>,
}

impl AffectedPods {
    /// Counts the pods that an update from `old` to `new` affects. Only an update of a DaemonSet, a
    /// Deployment or a StatefulSet affects any pod.
    pub fn by_update(id: &ResourceId, old: &Value, new: &Value) -> Self {
        if !id.is_workload() {
            return Self::default();
        }
        // Pods that are added or removed by the same change do not restart.
        let staying = pods_of(id, old).min(pods_of(id, new));
        let held = held_back(new).min(staying);
        if !patch::same(&old["spec"]["template"], &new["spec"]["template"]) {
            return Self { restarted: staying - held, outdated: held };
        }
        // The template is unchanged. But the update may let an earlier rollout go on, for example
        // by unpausing a Deployment or lowering the `partition`. Outdated pods then restart.
        let released = held_back(old).min(staying).min(already_outdated(old));
        Self { restarted: released.saturating_sub(held), outdated: 0 }
    }

    /// Counts the pods that restart when a Pod, or a workload with its pods, is deleted and perhaps
    /// created again.
    pub fn by_removal(id: &ResourceId, object: &Value) -> Self {
        Self { restarted: pods_of(id, object), outdated: 0 }
    }
}

/// How many pods the object has: one for a Pod, and none for a kind that is no workload.
fn pods_of(id: &ResourceId, object: &Value) -> u64 {
    match (id.group.as_str(), id.plural.as_str()) {
        ("", "pods") => 1,
        ("apps", "daemonsets") => count(&object["status"]["currentNumberScheduled"]),
        ("apps", "deployments" | "replicasets" | "statefulsets") => {
            object["spec"]["replicas"].as_u64().unwrap_or(1)
        }
        _ => 0,
    }
}

/// The most pods that a rollout of this workload leaves unchanged. `u64::MAX` stands for all pods.
fn held_back(workload: &Value) -> u64 {
    let spec = &workload["spec"];
    if spec["paused"] == true || spec["updateStrategy"]["type"] == "OnDelete" {
        u64::MAX
    } else {
        count(&spec["updateStrategy"]["rollingUpdate"]["partition"])
    }
}

/// How many of the workload's pods do not match its template, by its status. A DaemonSet's status
/// has other field names than that of the other workloads, so both names are read.
fn already_outdated(workload: &Value) -> u64 {
    let status = &workload["status"];
    let all = count(&status["replicas"]).max(count(&status["currentNumberScheduled"]));
    let updated = count(&status["updatedReplicas"]).max(count(&status["updatedNumberScheduled"]));
    all.saturating_sub(updated)
}

/// Reads a number of pods. A missing field is zero, since the API server leaves out a zero.
fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn pods_restart_or_become_outdated_as_the_strategy_says() {
        let on_delete = json!({"updateStrategy": {"type": "OnDelete"}});
        let partition = json!({"updateStrategy": {"rollingUpdate": {"partition": 2}}});
        let paused = json!({"paused": true});
        let new_image = json!({"template": "new"});
        for (plural, spec, change, (restarted, outdated)) in [
            ("statefulsets", &json!({}), &new_image, (3, 0)),
            ("statefulsets", &on_delete, &new_image, (0, 3)),
            ("statefulsets", &partition, &new_image, (1, 2)),
            ("statefulsets", &on_delete, &json!({"replicas": 5}), (0, 0)),
            ("statefulsets", &on_delete, &json!({"updateStrategy": null}), (2, 0)),
            ("deployments", &json!({}), &json!({"template": "new", "replicas": 1}), (1, 0)),
            ("deployments", &json!({"replicas": 0}), &new_image, (0, 0)),
            ("deployments", &paused, &new_image, (0, 3)),
            ("daemonsets", &on_delete, &new_image, (0, 3)),
            ("replicasets", &json!({}), &new_image, (0, 0)),
        ] {
            let status = json!({"replicas": 3, "currentNumberScheduled": 3, "updatedReplicas": 1});
            let mut old = json!({"spec": {"replicas": 3, "template": "old"}, "status": status});
            patch::merge(&mut old["spec"], spec);
            let mut new = old.clone();
            patch::merge(&mut new["spec"], change);
            let found = AffectedPods::by_update(&ResourceId::new("apps", "v1", plural), &old, &new);
            assert_eq!(found, AffectedPods { restarted, outdated }, "{plural} {spec} {change}");
        }
    }
}
