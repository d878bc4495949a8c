//! The status that each kind's controller would write in the end.

use serde_json::{Value, json};

use super::items;

/// Whether `live` says all that `wanted` does. The server leaves out zeros.
pub(super) fn contains(live: &Value, wanted: &Value) -> bool {
    match wanted {
        Value::Object(members) => members.iter().all(|(key, wanted)| contains(&live[key], wanted)),
        Value::Array(wanted) => {
            items(live).count() == wanted.len()
                && items(live).zip(wanted).all(|(live, wanted)| contains(live, wanted))
        }
        _ => live == wanted || (live.is_null() && (wanted == 0 || wanted == "")),
    }
}

pub(super) fn replicas(workload: &Value) -> u64 {
    workload["spec"]["replicas"].as_u64().unwrap_or(1)
}

/// How a Job or a Pod has ended; `None` if it has not.
pub(super) fn has_failed(kind: &str, object: &Value) -> Option<bool> {
    match (kind, object["status"]["phase"].as_str()) {
        ("Job", _) if is_true(object, "Failed") => Some(true),
        ("Job", _) if is_true(object, "Complete") => Some(false),
        ("Pod", Some(phase @ ("Succeeded" | "Failed"))) => Some(phase == "Failed"),
        _ => None,
    }
}

pub(super) fn is_pod_ready(pod: &Value) -> bool {
    is_true(pod, "Ready")
}

fn is_true(object: &Value, kind: &str) -> bool {
    items(&object["status"]["conditions"])
        .any(|found| found["type"] == kind && found["status"] == "True")
}

fn condition(kind: &str, holds: bool, reason: &str, message: Option<&str>) -> Value {
    json!({"type": kind, "status": if holds { "True" } else { "False" }, "reason": reason, "message": message})
}

pub(super) fn deployment(deployment: &Value, failure: Option<String>) -> Value {
    let (count, is_up) = (replicas(deployment), failure.is_none());
    let (ready, available, progressing) = match is_up {
        true => (count, "MinimumReplicasAvailable", "NewReplicaSetAvailable"),
        false => (0, "MinimumReplicasUnavailable", "ProgressDeadlineExceeded"),
    };
    json!({
        "observedGeneration": deployment["metadata"]["generation"],
        "replicas": count, "updatedReplicas": count, "readyReplicas": ready, "availableReplicas": ready,
        "conditions": [condition("Available", is_up, available, None), condition("Progressing", is_up, progressing, failure.as_deref())],
    })
}

pub(super) fn stateful_set(set: &Value, ready: usize, revision: &str) -> Value {
    let count = replicas(set);
    json!({
        "observedGeneration": set["metadata"]["generation"],
        "replicas": count, "currentReplicas": count, "updatedReplicas": count, "readyReplicas": ready, "availableReplicas": ready,
        "currentRevision": revision, "updateRevision": revision,
    })
}

/// As in a cluster of one node.
pub(super) fn daemon_set(set: &Value, is_up: bool) -> Value {
    json!({
        "observedGeneration": set["metadata"]["generation"],
        "desiredNumberScheduled": 1, "currentNumberScheduled": 1, "updatedNumberScheduled": 1,
        "numberReady": u8::from(is_up), "numberAvailable": u8::from(is_up),
    })
}

/// The server takes a final condition only together with the one that announces it.
pub(super) fn job(job: &Value, failure: Option<String>) -> Value {
    let time = &job["metadata"]["creationTimestamp"];
    if failure.is_some() {
        let conditions = ["FailureTarget", "Failed"]
            .map(|kind| condition(kind, true, "BackoffLimitExceeded", failure.as_deref()));
        return json!({"startTime": time, "failed": 1, "conditions": conditions});
    }
    let conditions = ["SuccessCriteriaMet", "Complete"]
        .map(|kind| condition(kind, true, "CompletionsReached", None));
    json!({"startTime": time, "completionTime": time, "succeeded": job["spec"]["completions"].as_u64().unwrap_or(1), "conditions": conditions})
}

/// A pod that is not always restarted runs to its end.
pub(super) fn pod(pod: &Value, failure: Option<String>) -> Value {
    let (policy, is_up) = (&pod["spec"]["restartPolicy"], failure.is_none());
    if is_up && policy != "Always" {
        return json!({"phase": "Succeeded", "containerStatuses": null});
    }
    if policy == "Never" {
        return json!({"phase": "Failed", "reason": "Error", "message": failure});
    }
    let state = if is_up {
        json!({"running": {}})
    } else {
        json!({"waiting": {"reason": "CrashLoopBackOff", "message": failure}})
    };
    let container = |spec: &Value| json!({"name": spec["name"], "image": spec["image"], "ready": is_up, "state": state});
    let containers: Vec<_> = items(&pod["spec"]["containers"]).map(container).collect();
    json!({"phase": "Running", "conditions": [condition("Ready", is_up, "", None)], "containerStatuses": containers})
}
