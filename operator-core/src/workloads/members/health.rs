//! How a member's pod is doing.

use std::time::Duration;

use serde_json::Value;

use crate::{json::patch::items, object::Object, time::Time};

/// A member that runs but is not ready may be replaying its log. It gets this long to recover.
pub(super) const RECOVERY_TIME: Duration = Duration::from_secs(600);

/// The reasons for which a container waits that no amount of waiting is likely to mend.
const CANNOT_START: [&str; 8] = [
    "CrashLoopBackOff",
    "CreateContainerConfigError",
    "CreateContainerError",
    "ErrImageNeverPull",
    "ErrImagePull",
    "ImagePullBackOff",
    "InvalidImageName",
    "RunContainerError",
];

#[derive(Debug, PartialEq)]
pub(super) enum Health {
    /// It has been ready for the set's `minReadySeconds`.
    Available,
    /// It is ready, but not yet for that long.
    JustReady,
    Unready(Unready),
    Terminating,
}

#[derive(Debug, PartialEq)]
pub(super) struct Unready {
    pub(super) duration: Duration,
    /// Why the pod, or one of its containers, cannot start. It completes "db-0 is not ready: ".
    pub(super) stuck: Option<String>,
    pub(super) has_running_container: bool,
}

impl Unready {
    /// Whether the pod cannot start, and has no process that its deletion would end.
    pub(super) fn is_dead(&self) -> bool {
        self.stuck.is_some() && !self.has_running_container
    }
}

impl Health {
    pub(super) fn of(pod: &Object, min_ready: Duration, now: Time) -> Self {
        if pod.is_deleting() {
            return Self::Terminating;
        }
        let status = pod.part("status").unwrap_or(&Value::Null);
        let ready = condition(status, "Ready");
        let since = Time::parse(&ready["lastTransitionTime"])
            .or(Time::parse(pod.meta("creationTimestamp")));
        let duration = since.map_or(Duration::ZERO, |since| now.since(since));
        if ready["status"] == "True" {
            return if duration >= min_ready { Self::Available } else { Self::JustReady };
        }
        let mut containers = items(&status["initContainerStatuses"])
            .iter()
            .chain(items(&status["containerStatuses"]));
        let has_running_container =
            containers.any(|container| container["state"]["running"].is_object());
        Self::Unready(Unready { duration, stuck: why_stuck(status), has_running_container })
    }

    /// Whether the pod cannot start, or has had its time to recover.
    pub(super) fn stays_down(&self) -> bool {
        matches!(self, Self::Unready(it) if it.stuck.is_some() || it.duration >= RECOVERY_TIME)
    }

    pub(super) fn is_ready(&self) -> bool {
        matches!(self, Self::Available | Self::JustReady)
    }
}

pub(super) fn condition<'a>(status: &'a Value, condition_type: &str) -> &'a Value {
    let mut conditions = items(&status["conditions"]).iter();
    conditions.find(|found| found["type"] == condition_type).unwrap_or(&Value::Null)
}

fn why_stuck(status: &Value) -> Option<String> {
    let scheduled = condition(status, "PodScheduled");
    if scheduled["status"] == "False" && scheduled["reason"] == "Unschedulable" {
        return Some(format!(
            "it is Unschedulable: {}",
            scheduled["message"].as_str().unwrap_or_default()
        ));
    }
    for list in ["initContainerStatuses", "containerStatuses"] {
        for container in items(&status[list]) {
            let state = &container["state"];
            // Between two crashes the kubelet shows a container as terminated for a while. An init
            // container that has succeeded is terminated too.
            let is_done = list == "initContainerStatuses" && state["terminated"]["exitCode"] == 0;
            let keeps_ending = state["terminated"].is_object()
                && !is_done
                && container["restartCount"].as_u64() > Some(0);
            let reason = if keeps_ending {
                Some("CrashLoopBackOff")
            } else {
                state["waiting"]["reason"].as_str()
            };
            if let Some(reason) = reason
                && CANNOT_START.contains(&reason)
            {
                let name = container["name"].as_str().unwrap_or_default();
                return Some(format!("its container {name} is in {reason}"));
            }
        }
    }
    None
}
