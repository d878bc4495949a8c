//! One *round* of the workload simulation: each simulated controller and the kubelet look at the
//! same snapshot of the namespace (`plan`), and then their writes are sent (`send`). `Workloads`
//! repeats rounds until nothing is left to write.

use std::collections::HashSet;

use futures::{StreamExt, stream};
use kube::Client;

use super::{
    controllers::{
        claim, daemon_set, deployment, garbage, job, job_tally::JobTally, replica_set, stateful_set,
    },
    failures::Failures,
    kind::Kind,
    kubelet::Kubelet,
    object::Object,
    snapshot::Snapshot,
    write::{Sent, Write},
};
use crate::Error;

/// For how many objects the writes are sent at once.
const CONCURRENCY: usize = 8;

/// Which objects a round advances. Garbage is collected in the whole namespace either way.
#[derive(Clone, Copy)]
pub(super) enum Focus<'a> {
    All,
    /// This workload, with its pods and their claims.
    One(&'a Object),
}

impl Focus<'_> {
    fn includes(self, snapshot: &Snapshot, object: &Object) -> bool {
        let Self::One(workload) = self else { return true };
        if object.kind == Kind::PersistentVolumeClaim {
            // Include each claim that is being deleted. No pod may link it to the workload any
            // more, but a StatefulSet cannot make its next pod until the claim is gone.
            return object.is_deleting()
                || snapshot.pods_using(object).any(|pod| self.includes(snapshot, pod));
        }
        object.uid() == workload.uid() || snapshot.workload_of(object).uid() == workload.uid()
    }
}

/// What the simulated controllers and the kubelet remember from round to round.
pub(super) struct Memory {
    pub(super) kubelet: Kubelet,
    pub(super) jobs: JobTally,
    pub(super) failures: Failures,
}

/// The writes of a round, as one sequence for each object that needs any.
pub(super) fn plan<'a>(
    snapshot: &'a Snapshot,
    focus: Focus<'_>,
    memory: &mut Memory,
) -> Vec<Vec<Write<'a>>> {
    memory.kubelet.forget_gone_pods(snapshot);
    memory.jobs.update(snapshot);
    memory.failures.resolve(snapshot);
    let mut sequences = Vec::new();
    // The UIDs of the workloads that have a pod whose status changes in this round. Such a Job
    // waits for the next round, so that it is not judged by outdated pods. `Kind::ALL` has Pods
    // before Jobs, so the set is complete when the loop reaches the Jobs.
    let mut with_changing_pods = HashSet::new();
    for object in Kind::ALL.into_iter().flat_map(|kind| snapshot.all(kind)) {
        let mut writes = garbage::collect(snapshot, object);
        let has_to_wait = object.kind == Kind::Job && with_changing_pods.contains(object.uid());
        if writes.is_empty() && focus.includes(snapshot, object) && !has_to_wait {
            if object.kind == Kind::Pod && matches!(focus, Focus::One(_)) {
                // Only `succeed` and `fail` focus on one workload. They overrule a status that the
                // test has written by hand, so have the kubelet report the pod's state again.
                memory.kubelet.set_reported(object, None);
            }
            writes = sync(snapshot, object, memory);
        }
        if matches!(writes[..], [Write::Report(..)]) {
            with_changing_pods.insert(snapshot.workload_of(object).uid());
        }
        if !writes.is_empty() {
            sequences.push(writes);
        }
    }
    sequences
}

/// Asks the object's controller, or for a pod the kubelet, for the object's next writes.
fn sync<'a>(snapshot: &'a Snapshot, object: &'a Object, memory: &mut Memory) -> Vec<Write<'a>> {
    let Memory { kubelet, jobs, failures } = memory;
    match object.kind {
        Kind::Pod => {
            Vec::from_iter(kubelet.sync(snapshot, object, failures.of_pod(snapshot, object)))
        }
        Kind::PersistentVolumeClaim => claim::sync(snapshot, object, kubelet),
        _ if object.is_deleting() => Vec::new(),
        Kind::Deployment => deployment::sync(snapshot, object, failures.of_workload(object)),
        Kind::ReplicaSet => replica_set::sync(snapshot, object),
        Kind::StatefulSet => stateful_set::sync(snapshot, object),
        Kind::DaemonSet => daemon_set::sync(snapshot, object),
        Kind::Job => job::sync(snapshot, object, jobs, failures.of_workload(object)),
        Kind::ControllerRevision => Vec::new(),
    }
}

/// What a round has done.
#[derive(Default)]
pub(super) struct Outcome {
    /// Whether an object has changed: this round has written it, or a write has shown that someone
    /// else changed it after the snapshot.
    pub(super) has_changed: bool,
    /// One write that the server has refused. It holds up only the writes that follow it for the
    /// same object.
    pub(super) refusal: Option<Error>,
}

/// Sends the writes that `plan` returned, and tells `kubelet` which pod states were stored.
pub(super) async fn send(
    client: &Client,
    namespace: &str,
    sequences: Vec<Vec<Write<'_>>>,
    kubelet: &mut Kubelet,
) -> Outcome {
    let sending: Vec<_> =
        sequences.into_iter().map(|writes| send_sequence(client, namespace, writes)).collect();
    let mut sending = stream::iter(sending).buffer_unordered(CONCURRENCY);
    let mut outcome = Outcome::default();
    while let Some(results) = sending.next().await {
        for (write, result) in results {
            match (write, result) {
                (_, Err(refusal)) => outcome.refusal = Some(refusal),
                (_, Ok(Sent::NoEffect)) => {}
                (Write::Report(pod, state, _), Ok(Sent::Stored)) => {
                    kubelet.set_reported(pod, Some(state));
                    outcome.has_changed = true;
                }
                (_, Ok(Sent::Stored | Sent::Outdated)) => outcome.has_changed = true,
            }
        }
    }
    outcome
}

/// Sends one object's writes in order, and returns each sent write with its result. It stops at the
/// first write that is refused or outdated, since the later writes depend on that write. After a
/// refusal it still sends the `StatusAfterRefusal`, if there is one.
async fn send_sequence<'a>(
    client: &Client,
    namespace: &str,
    writes: Vec<Write<'a>>,
) -> Vec<(Write<'a>, Result<Sent, Error>)> {
    let mut results = Vec::new();
    let mut was_refused = false;
    for write in writes {
        // Before a refusal, skip the `StatusAfterRefusal`. After a refusal, skip all other writes.
        if matches!(write, Write::StatusAfterRefusal(..)) != was_refused {
            continue;
        }
        let result = write.send(client, namespace).await;
        was_refused |= result.is_err();
        let is_outdated = matches!(result, Ok(Sent::Outdated));
        results.push((write, result));
        if is_outdated {
            break;
        }
    }
    results
}
