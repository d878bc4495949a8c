//! Stands in for the scheduler and the kubelet.
//!
//! Like a real kubelet, the stand-in writes a pod's status only when the pod's state changes. So a
//! status that the test has written by hand stays.
//!
//! Pods are *scripted* if the test has given `HarnessBuilder::pods` a function that says what each
//! pod does. Only scripted pods are bound to a node. The server deletes a pod without a node at
//! once, so the deletion of any other pod ends even if nothing advances the workloads.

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
    /// What the kubelet remembers of each pod, by the pod's UID.
    pods: HashMap<String, PodMemory>,
}

/// What the kubelet remembers of one pod. The times are on the simulated clock, because the
/// server's own timestamps do not follow `Harness::advance`.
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

    /// The next write for one pod. `failure` is the message of `Workloads::fail`, if the test has
    /// asked for the pod or its workload to fail.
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
            // The pod has been scheduled already, so it goes on as it is.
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

    /// The write that finishes the deletion of a terminating pod, once that is due. A scripted pod
    /// whose containers run takes its whole grace period. Any other pod goes at once.
    fn terminate<'a>(&mut self, snapshot: &Snapshot, pod: &'a Object) -> Option<Write<'a>> {
        let seconds = pod["metadata"]["deletionGracePeriodSeconds"].as_u64().unwrap_or(0);
        if seconds == 0 {
            // The pod waits only for its finalizers.
            return None;
        }
        let since = *self.memory(pod).terminating_since.get_or_insert(snapshot.now.0);
        let is_running = pod["status"]["phase"] == "Running" && !pod.is_crashing();
        let has_time_left = !snapshot.now.is_past(since, Duration::from_secs(seconds));
        if snapshot.settings.is_scripted && is_running && has_time_left {
            return None;
        }
        Some(Write::FinishDeletion(pod))
    }

    /// The write that puts `state` into the pod's status, unless it has been reported already.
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

    /// What the test's script says that the pod does. Without a script, each pod becomes ready.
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

/// Whether the pod is past scheduling. A pod that is not scripted never gets a `nodeName`, and
/// counts as scheduled once it has left the phase `Pending`.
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

/// Whether each of the pod's claims is bound, and has the capacity that it requests.
fn has_its_volumes(snapshot: &Snapshot, pod: &Object) -> bool {
    pod.claim_names().all(|name| {
        let claim = snapshot.get(Kind::PersistentVolumeClaim, name);
        claim.is_some_and(Object::has_requested_capacity)
    })
}
