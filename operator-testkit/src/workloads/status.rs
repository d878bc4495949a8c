//! The status that each kind's controller would write in the end. A test's control plane runs no
//! such controllers, so `Workloads` writes these statuses in their place.
//!
//! Each status is a merge patch, in which `null` removes a field. Where a function takes a
//! `failure`, that is the message which the test wants the workload to fail with. With `None`, the
//! workload succeeds.

use serde_json::{Value, json};

use super::{kind::Kind, object::items};

/// How a Job or a Pod has ended. Neither can change once it has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Succeeded,
    Failed,
}

/// `None` for a Job or a Pod that has not ended, and for the other kinds, which never end.
pub(super) fn ending(kind: Kind, workload: &Value) -> Option<Ending> {
    let phase = &workload["status"]["phase"];
    match kind {
        Kind::Job if has_true_condition(workload, "Failed") => Some(Ending::Failed),
        Kind::Job if has_true_condition(workload, "Complete") => Some(Ending::Succeeded),
        Kind::Pod if phase == "Failed" => Some(Ending::Failed),
        Kind::Pod if phase == "Succeeded" => Some(Ending::Succeeded),
        _ => None,
    }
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

/// The number of replicas that a workload asks for.
pub(super) fn replicas(workload: &Value) -> u64 {
    workload["spec"]["replicas"].as_u64().unwrap_or(1)
}

pub(super) fn is_pod_ready(pod: &Value) -> bool {
    has_true_condition(pod, "Ready")
}

fn has_true_condition(object: &Value, condition_type: &str) -> bool {
    items(&object["status"]["conditions"])
        .any(|condition| condition["type"] == condition_type && condition["status"] == "True")
}

fn condition(condition_type: &str, status: &str, reason: &str, message: Option<&str>) -> Value {
    json!({"type": condition_type, "status": status, "reason": reason, "message": message})
}

/// A Deployment that fails has no ready replica, and has exceeded its progress deadline.
pub(super) fn deployment(deployment: &Value, failure: Option<&str>) -> Value {
    let replicas = replicas(deployment);
    let ready = if failure.is_none() { replicas } else { 0 };
    let conditions = match failure {
        None => [
            condition("Available", "True", "MinimumReplicasAvailable", None),
            condition("Progressing", "True", "NewReplicaSetAvailable", None),
        ],
        Some(message) => [
            condition("Available", "False", "MinimumReplicasUnavailable", None),
            condition("Progressing", "False", "ProgressDeadlineExceeded", Some(message)),
        ],
    };
    json!({
        "observedGeneration": deployment["metadata"]["generation"],
        "replicas": replicas,
        "updatedReplicas": replicas,
        "readyReplicas": ready,
        "availableReplicas": ready,
        "conditions": conditions,
    })
}

/// `revision` is the hash of the set's pod template. The status reports every pod as having that
/// revision, so no rollout is under way.
pub(super) fn stateful_set(set: &Value, ready_pods: usize, revision: &str) -> Value {
    let replicas = replicas(set);
    json!({
        "observedGeneration": set["metadata"]["generation"],
        "replicas": replicas,
        "currentReplicas": replicas,
        "updatedReplicas": replicas,
        "readyReplicas": ready_pods,
        "availableReplicas": ready_pods,
        "currentRevision": revision,
        "updateRevision": revision,
    })
}

/// The status is that of a cluster with one node. The real controller writes no failure's message.
pub(super) fn daemon_set(set: &Value, failure: Option<&str>) -> Value {
    let ready = if failure.is_none() { 1 } else { 0 };
    json!({
        "observedGeneration": set["metadata"]["generation"],
        "desiredNumberScheduled": 1,
        "currentNumberScheduled": 1,
        "updatedNumberScheduled": 1,
        "numberReady": ready,
        "numberAvailable": ready,
    })
}

/// The server accepts `Failed` only together with `FailureTarget`, and `Complete` only together
/// with `SuccessCriteriaMet`.
pub(super) fn job(job: &Value, failure: Option<&str>) -> Value {
    let created = &job["metadata"]["creationTimestamp"];
    if failure.is_some() {
        return json!({
            "startTime": created,
            "failed": 1,
            "conditions": [
                condition("FailureTarget", "True", "BackoffLimitExceeded", failure),
                condition("Failed", "True", "BackoffLimitExceeded", failure),
            ],
        });
    }
    json!({
        "startTime": created,
        "completionTime": created,
        "succeeded": job["spec"]["completions"].as_u64().unwrap_or(1),
        "conditions": [
            condition("SuccessCriteriaMet", "True", "CompletionsReached", None),
            condition("Complete", "True", "CompletionsReached", None),
        ],
    })
}

/// What becomes of a pod depends on its `restartPolicy`:
///
/// | Policy      | With no failure | With a failure     |
/// |-------------|-----------------|--------------------|
/// | `Always`    | Runs, and ready | `CrashLoopBackOff` |
/// | `OnFailure` | `Succeeded`     | `CrashLoopBackOff` |
/// | `Never`     | `Succeeded`     | `Failed`           |
pub(super) fn pod(pod: &Value, failure: Option<&str>) -> Value {
    let policy = &pod["spec"]["restartPolicy"];
    match failure {
        None if policy != "Always" => json!({"phase": "Succeeded", "containerStatuses": null}),
        Some(message) if policy == "Never" => {
            json!({"phase": "Failed", "reason": "Error", "message": message})
        }
        _ => running_pod(pod, failure),
    }
}

/// A pod in the phase `Running`, whose containers either all run or all keep crashing.
fn running_pod(pod: &Value, failure: Option<&str>) -> Value {
    let is_ready = failure.is_none();
    let state = match failure {
        None => json!({"running": {}}),
        Some(message) => json!({"waiting": {"reason": "CrashLoopBackOff", "message": message}}),
    };
    let mut containers = Vec::new();
    for container in items(&pod["spec"]["containers"]) {
        containers.push(json!({
            "name": container["name"],
            "image": container["image"],
            "ready": is_ready,
            "state": state,
        }));
    }
    let ready = condition("Ready", if is_ready { "True" } else { "False" }, "", None);
    json!({"phase": "Running", "conditions": [ready], "containerStatuses": containers})
}
