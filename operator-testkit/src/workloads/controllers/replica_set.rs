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

/// How many pods are made in one round, however many replicas a workload asks for.
pub(super) const MAX_NEW_PODS: usize = 100;

/// How many of a ReplicaSet's pods are active, ready and available.
#[derive(Clone, Copy, Default)]
pub(super) struct PodCounts {
    pub(super) active: usize,
    pub(super) ready: usize,
    pub(super) available: usize,
}

impl PodCounts {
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

fn scale<'a>(snapshot: &'a Snapshot, set: &Object) -> Vec<Write<'a>> {
    let mut pods = active_pods(snapshot, set);
    if pods.len() < set.replicas() {
        let missing = MAX_NEW_PODS.min(set.replicas() - pods.len());
        let pod = new_pod(set, &set["spec"]["template"], json!({}));
        return (0..missing).map(|_| Write::Create(Kind::Pod, pod.clone())).collect();
    }
    // The pods that are of the least use go first, and of equal pods the newest.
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
