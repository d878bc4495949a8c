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
    /// The pods that have ended, by the UID of their Job and then by their own UID.
    pods: HashMap<String, HashMap<String, EndedPod>>,
    /// How the last Job of each name has ended. A Job with a TTL of zero is deleted as soon as it
    /// ends, and `Workloads::succeed` and `fail` then look up its result here.
    pub(in crate::workloads) endings: HashMap<String, Ending>,
}

pub(super) struct EndedPod {
    pub(super) ending: Ending,
    /// The pod's completion index, if its Job is `Indexed`.
    pub(super) index: Option<usize>,
    /// When the pod ended, on the simulated clock.
    pub(super) time: Timestamp,
}

impl JobTally {
    /// Notes the pods and Jobs that have ended, and forgets the pods of the Jobs that are gone.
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
