//! Stands in for the scheduler and the kubelet.
//!
//! Like a real kubelet, this one writes a pod's status only when the pod's state changes. So a
//! status that the test has written by hand stays.
//!
//! Only a scripted pod is bound to a node. The server deletes a pod without a node at once, and so
//! an unscripted pod goes even if nothing advances the workloads.

use std::{collections::HashMap, time::Duration};

use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use serde::Deserialize;

use super::{
    behavior::{PodBehavior, Script},
    kind::Kind,
    object::{Object, items},
    pod_state::PodState,
    snapshot::Snapshot,
    write::{Write, contains},
};

const CRASH_MESSAGE: &str = "the test's script makes the container crash";
const UNSCHEDULABLE_MESSAGE: &str = "the test's script gives the pod no node";

pub(super) struct Kubelet {
    script: Option<Script>,
    /// By the pod's UID.
    pods: HashMap<String, PodMemory>,
}

/// The times are those of the simulated clock. The server's own times do not follow `advance`.
#[derive(Default)]
struct PodMemory {
    started: Option<Timestamp>,
    terminating_since: Option<Timestamp>,
    /// The last state that the server has stored.
    reported: Option<PodState>,
}

impl Kubelet {
    pub(super) fn new(script: Option<Script>) -> Self {
        Self { script, pods: HashMap::new() }
    }

    pub(super) fn forget_gone_pods(&mut self, snapshot: &Snapshot) {
        let mut earlier = std::mem::take(&mut self.pods);
        for pod in snapshot.all(Kind::Pod) {
            self.pods.extend(earlier.remove_entry(pod.uid()));
        }
    }

    /// Notes that the server has stored this state. With `None`, the next [`sync`](Self::sync)
    /// overwrites a status that the test has written by hand.
    pub(super) fn set_reported(&mut self, pod: &Object, state: Option<PodState>) {
        self.memory(pod).reported = state;
    }

    /// Whether the scheduler would give the pod a node, once the pod has its volumes.
    pub(super) fn is_schedulable(&self, pod: &Object) -> bool {
        pod.is_active() && !is_gated(pod) && self.behavior(pod) != PodBehavior::Unschedulable
    }

    /// The next write for one pod. `failure` is the message that the test wants it to fail with.
    pub(super) fn sync<'a>(
        &mut self,
        snapshot: &Snapshot,
        pod: &'a Object,
        failure: Option<&str>,
    ) -> Option<Write<'a>> {
        if pod.is_deleting() {
            return self.terminate(snapshot, pod);
        }
        if pod.ending().is_some() || is_gated(pod) {
            return None;
        }
        let behavior = if failure.is_some() { PodBehavior::CrashLoop } else { self.behavior(pod) };
        if !is_scheduled(pod) {
            if let Some(why) = why_unschedulable(snapshot, pod, behavior) {
                return self.report(snapshot, pod, PodState::Unschedulable(why));
            }
            if !has_its_volumes(snapshot, pod) {
                return None;
            }
            if snapshot.settings.is_scripted {
                return Some(Write::Bind(pod));
            }
        }

        let started = *self.memory(pod).started.get_or_insert(snapshot.now.0);
        let policy = &pod["spec"]["restartPolicy"];
        let is_meant_to_end = policy != "Always";
        let message = failure.unwrap_or(CRASH_MESSAGE).to_owned();
        let state = match behavior {
            PodBehavior::Unschedulable => return None,
            PodBehavior::CrashLoop if policy == "Never" => PodState::Failed(message),
            PodBehavior::CrashLoop => PodState::Crashing(message),
            PodBehavior::ReadyAfter(delay) if !snapshot.now.is_past(started, delay) => {
                // A Job's pod has no readiness probe as a rule, so it is ready while it works.
                if is_meant_to_end { PodState::Ready } else { PodState::Starting }
            }
            PodBehavior::ReadyAfter(delay) if is_meant_to_end => {
                PodState::Succeeded(started.checked_add(delay).unwrap_or(snapshot.now.0))
            }
            _ if is_meant_to_end => PodState::Succeeded(snapshot.now.0),
            _ => PodState::Ready,
        };
        self.report(snapshot, pod, state)
    }

    /// A scripted pod whose containers run takes its whole grace period to go.
    fn terminate<'a>(&mut self, snapshot: &Snapshot, pod: &'a Object) -> Option<Write<'a>> {
        let seconds = pod["metadata"]["deletionGracePeriodSeconds"].as_u64().unwrap_or(0);
        if seconds == 0 {
            // The pod waits only for its finalizers.
            return None;
        }
        let since = *self.memory(pod).terminating_since.get_or_insert(snapshot.now.0);
        let runs = pod["status"]["phase"] == "Running" && !pod.is_crashing();
        let has_time_left = !snapshot.now.is_past(since, Duration::from_secs(seconds));
        if snapshot.settings.is_scripted && runs && has_time_left {
            return None;
        }
        Some(Write::FinishDeletion(pod))
    }

    fn report<'a>(
        &mut self,
        snapshot: &Snapshot,
        pod: &'a Object,
        state: PodState,
    ) -> Option<Write<'a>> {
        if self.memory(pod).reported.as_ref() == Some(&state) {
            return None;
        }
        let status = state.status(pod, snapshot.now);
        if contains(&pod["status"], &status) {
            self.set_reported(pod, Some(state));
            return None;
        }
        Some(Write::Report(pod, state, status))
    }

    fn behavior(&self, pod: &Object) -> PodBehavior {
        let Some(Script(script)) = &self.script else { return PodBehavior::Ready };
        match Pod::deserialize(&pod.json) {
            Ok(pod) => script(&pod),
            Err(error) => {
                tracing::warn!("cannot decode the pod {} for the script: {error}", pod.name());
                PodBehavior::Unschedulable
            }
        }
    }

    fn memory(&mut self, pod: &Object) -> &mut PodMemory {
        self.pods.entry(pod.uid().into()).or_default()
    }
}

pub(super) fn is_scheduled(pod: &Object) -> bool {
    pod["spec"]["nodeName"].is_string() || pod["status"]["phase"] != "Pending"
}

fn is_gated(pod: &Object) -> bool {
    items(&pod["spec"]["schedulingGates"]).next().is_some()
}

fn why_unschedulable(snapshot: &Snapshot, pod: &Object, behavior: PodBehavior) -> Option<String> {
    if behavior == PodBehavior::Unschedulable {
        return Some(UNSCHEDULABLE_MESSAGE.into());
    }
    for name in pod.claim_names() {
        let claim = snapshot.get(Kind::PersistentVolumeClaim, name);
        if claim.is_none_or(Object::is_deleting) {
            return Some(format!("the claim {name} is missing, or is being deleted"));
        }
    }
    None
}

fn has_its_volumes(snapshot: &Snapshot, pod: &Object) -> bool {
    pod.claim_names().all(|name| {
        let claim = snapshot.get(Kind::PersistentVolumeClaim, name);
        claim.is_some_and(Object::has_requested_capacity)
    })
}
