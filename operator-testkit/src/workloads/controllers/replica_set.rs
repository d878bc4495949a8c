//! Stands in for the ReplicaSet controller.

use std::cmp::Reverse;

use serde_json::json;

use super::ownership::adopt_and_release;
use crate::workloads::{
    kind::Kind,
    kubelet::is_scheduled,
    object::{Object, text},
    revision::new_pod,
    snapshot::Snapshot,
    write::Write,
};

/// The most pods that a controller makes for one workload from one snapshot. A workload with more
/// replicas gets the rest from later snapshots.
pub(super) const MAX_NEW_PODS: usize = 100;

/// How many of a ReplicaSet's pods are active, ready and available.
#[derive(Clone, Copy, Default)]
pub(super) struct PodCounts {
    pub(super) active: usize,
    pub(super) ready: usize,
    pub(super) available: usize,
}

impl PodCounts {
    /// Adds the pods of the ReplicaSet `set` to the counts.
    pub(super) fn add(&mut self, snapshot: &Snapshot, set: &Object) {
        for pod in active_pods(snapshot, set) {
            self.active += 1;
            self.ready += usize::from(pod.is_ready());
            self.available += usize::from(snapshot.is_available(pod, set));
        }
    }

    pub(super) fn of(snapshot: &Snapshot, set: &Object) -> Self {
        let mut counts = Self::default();
        counts.add(snapshot, set);
        counts
    }
}

/// The next writes for one ReplicaSet: adopt or release pods, scale, or else update the status.
pub(in crate::workloads) fn sync<'a>(snapshot: &'a Snapshot, set: &'a Object) -> Vec<Write<'a>> {
    let writes = adopt_and_release(snapshot, set, Kind::Pod);
    if !writes.is_empty() {
        return writes;
    }
    let counts = PodCounts::of(snapshot, set);
    let status = json!({
        "observedGeneration": set["metadata"]["generation"],
        "replicas": counts.active,
        "fullyLabeledReplicas": counts.active,
        "readyReplicas": counts.ready,
        "availableReplicas": counts.available,
    });
    Write::or_status(scale(snapshot, set), set, status)
}

/// Creates the missing pods, or deletes the surplus pods.
fn scale<'a>(snapshot: &'a Snapshot, set: &Object) -> Vec<Write<'a>> {
    let mut pods = active_pods(snapshot, set);
    if pods.len() < set.replicas() {
        let missing = MAX_NEW_PODS.min(set.replicas() - pods.len());
        let pod = new_pod(set, &set["spec"]["template"], json!({}));
        return (0..missing).map(|_| Write::Create(Kind::Pod, pod.clone())).collect();
    }
    // Delete unscheduled pods first, then pods that are not ready, and among equals the newest.
    pods.sort_by_key(|pod| {
        let created = text(&pod["metadata"]["creationTimestamp"]);
        (is_scheduled(pod), pod.is_ready(), Reverse(created))
    });
    pods.truncate(pods.len() - set.replicas());
    pods.into_iter().map(Write::Delete).collect()
}

fn active_pods<'a>(snapshot: &'a Snapshot, set: &Object) -> Vec<&'a Object> {
    let mut pods = snapshot.controlled_by(set, Kind::Pod);
    pods.retain(|pod| pod.is_active());
    pods
}
