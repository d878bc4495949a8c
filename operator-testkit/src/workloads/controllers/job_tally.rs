//! Remembers how the pods of each Job have ended, so that a pod stays counted after its deletion.

use std::collections::HashMap;

use k8s_openapi::jiff::Timestamp;

use crate::workloads::{
    kind::Kind,
    object::{Ending, Object, time},
    snapshot::Snapshot,
};

/// The label and the annotation with the index of an `Indexed` Job's pod.
pub(super) const INDEX: &str = "batch.kubernetes.io/job-completion-index";

#[derive(Default)]
pub(in crate::workloads) struct JobTally {
    /// By the UID of the Job, and then of the pod.
    pods: HashMap<String, HashMap<String, EndedPod>>,
    /// How the last Job of each name has ended. With a TTL of zero it is gone a moment later.
    pub(in crate::workloads) endings: HashMap<String, Ending>,
}

pub(super) struct EndedPod {
    pub(super) ending: Ending,
    pub(super) index: Option<usize>,
    pub(super) time: Timestamp,
}

impl JobTally {
    pub(in crate::workloads) fn update(&mut self, snapshot: &Snapshot) {
        let mut earlier = std::mem::take(&mut self.pods);
        for job in snapshot.all(Kind::Job) {
            let mut ended = earlier.remove(job.uid()).unwrap_or_default();
            for pod in snapshot.controlled_by(job, Kind::Pod) {
                let Some(ending) = pod.ending() else { continue };
                let finished = &pod["status"]["containerStatuses"][0]["state"]["terminated"];
                let time = time(&finished["finishedAt"]).unwrap_or(snapshot.now.0);
                ended.entry(pod.uid().into()).or_insert(EndedPod {
                    ending,
                    index: index_of(pod),
                    time,
                });
            }
            self.pods.insert(job.uid().into(), ended);
            self.endings.extend(job.ending().map(|ending| (job.name().into(), ending)));
        }
    }

    pub(super) fn ended_pods(&self, job: &Object) -> Vec<&EndedPod> {
        self.pods.get(job.uid()).into_iter().flat_map(HashMap::values).collect()
    }
}

pub(super) fn index_of(pod: &Object) -> Option<usize> {
    pod.label(INDEX).parse().ok()
}
