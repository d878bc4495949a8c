//! The states that a simulated pod can be in, and the status that reports each.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::{
    clock::Now,
    conditions::Conditions,
    object::{Object, items},
};

/// The state of a simulated pod. A variant's `String` is the message for the pod's status.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum PodState {
    Unschedulable(String),
    /// Its containers run, and are not ready.
    Starting,
    Ready,
    /// Its containers are in `CrashLoopBackOff`.
    Crashing(String),
    /// Its containers ended with exit code 0 at this time.
    Succeeded(Timestamp),
    Failed(String),
}

impl PodState {
    /// The merge patch for the status of `pod`.
    pub(super) fn status(&self, pod: &Object, now: Now) -> Value {
        let mut conditions = Conditions::of(pod, now);
        let (phase, container_state, unready_reason) = match self {
            Self::Unschedulable(message) => {
                conditions.set("PodScheduled", "False", "Unschedulable", message);
                return json!({"conditions": conditions.into_json()});
            }
            Self::Starting => ("Running", running(pod, now), "ContainersNotReady"),
            Self::Ready => ("Running", running(pod, now), ""),
            Self::Crashing(message) => {
                let waiting = json!({"reason": "CrashLoopBackOff", "message": message});
                ("Running", json!({"waiting": waiting}), "ContainersNotReady")
            }
            Self::Succeeded(end) => {
                let terminated = json!({"exitCode": 0, "reason": "Completed", "finishedAt": Now(*end).to_json()});
                ("Succeeded", json!({"terminated": terminated}), "PodCompleted")
            }
            Self::Failed(message) => {
                let terminated = json!({"exitCode": 1, "reason": "Error", "message": message});
                ("Failed", json!({"terminated": terminated}), "PodFailed")
            }
        };
        let ready = if *self == Self::Ready { "True" } else { "False" };
        conditions.set("PodScheduled", "True", "", "");
        conditions.set("Initialized", "True", "", "");
        conditions.set("ContainersReady", ready, unready_reason, "");
        conditions.set("Ready", ready, unready_reason, "");

        let mut status = json!({
            "phase": phase,
            "startTime": start_time(pod, now),
            "conditions": conditions.into_json(),
            "containerStatuses": self.container_statuses(pod, &container_state),
        });
        if let Self::Failed(message) = self {
            status["reason"] = "Error".into();
            status["message"] = message.as_str().into();
        }
        status
    }

    fn container_statuses(&self, pod: &Object, state: &Value) -> Vec<Value> {
        // `restartCount` is 1 for a crashing pod, and stays 1 after the pod has recovered.
        let has_restarted = matches!(self, Self::Crashing(_))
            || items(&pod["status"]["containerStatuses"]).any(|status| status["restartCount"] != 0);
        let mut statuses = Vec::new();
        for container in items(&pod["spec"]["containers"]) {
            statuses.push(json!({
                "name": container["name"],
                "image": container["image"],
                "imageID": "",
                "ready": *self == Self::Ready,
                "started": matches!(self, Self::Starting | Self::Ready),
                "restartCount": u8::from(has_restarted),
                "state": state,
            }));
        }
        statuses
    }
}

/// The `state` of a running container.
fn running(pod: &Object, now: Now) -> Value {
    json!({"running": {"startedAt": start_time(pod, now)}})
}

fn start_time(pod: &Object, now: Now) -> Value {
    match &pod["status"]["startTime"] {
        Value::Null => now.to_json(),
        earlier => earlier.clone(),
    }
}
