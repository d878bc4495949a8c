//! Stands in for the StatefulSet controller.
//!
//! It works in three stages: make the missing pods, delete the surplus pods, and replace the
//! outdated pods. Under `OrderedReady`, a pod that is not available holds up the higher ordinals
//! and the later stages. So, as in Kubernetes, going back to the old template does not heal a set
//! whose new pod crashes: the stage that would replace the pod is never reached.

use std::ops::{ControlFlow, Range};

use serde_json::{Value, json};

use super::{
    history,
    ownership::ordinal,
    replica_set::MAX_NEW_PODS,
    stateful_pod::{create_missing_claims, has_leaving_claim, new_pod, pod_name, set_claim_owners},
};
use crate::workloads::{
    kind::Kind,
    object::{Object, count, text},
    revision::{self, REVISION_HASH},
    snapshot::Snapshot,
    write::Write,
};

/// The result of a stage: `Continue` with the next stage, or `Break` if the later stages must wait.
type Stage = ControlFlow<()>;

/// One StatefulSet with its pods, and the writes that the stages have decided on so far.
struct SetWithPods<'a> {
    snapshot: &'a Snapshot,
    set: &'a Object,
    pods: Vec<&'a Object>,
    /// The ordinals that the set is to have.
    ordinals: Range<usize>,
    /// Whether the `podManagementPolicy` is `OrderedReady`, and not `Parallel`.
    is_ordered: bool,
    /// The ControllerRevision that all pods had before the rollout.
    current_revision: String,
    /// The ControllerRevision of the present template.
    update_revision: String,
    writes: Vec<Write<'a>>,
}

/// The next writes for one StatefulSet.
pub(in crate::workloads) fn sync<'a>(snapshot: &'a Snapshot, set: &'a Object) -> Vec<Write<'a>> {
    let writes = history::prepare(snapshot, set);
    if !writes.is_empty() {
        return writes;
    }
    let update_revision = revision::latest_name(set);
    let stored_revision = text(&set["status"]["currentRevision"]);
    // A new set has no `currentRevision` in its status yet, and starts on the present template.
    let is_known = history::template(snapshot, stored_revision).is_some();
    let start = count(&set["spec"]["ordinals"]["start"]);
    let mut with_pods = SetWithPods {
        snapshot,
        set,
        pods: snapshot.controlled_by(set, Kind::Pod),
        ordinals: start..start + set.replicas(),
        is_ordered: set["spec"]["podManagementPolicy"] != "Parallel",
        current_revision: if is_known { stored_revision.into() } else { update_revision.clone() },
        update_revision,
        writes: Vec::new(),
    };
    if with_pods.make_missing_pods().is_continue() && with_pods.delete_surplus_pods().is_continue()
    {
        with_pods.replace_outdated_pod();
    }
    let status = with_pods.status();
    Write::or_status(with_pods.writes, set, status)
}

impl<'a> SetWithPods<'a> {
    fn pod(&self, ordinal: usize) -> Option<&'a Object> {
        let name = pod_name(self.set, ordinal);
        self.pods.iter().copied().find(|pod| pod.name() == name)
    }

    fn is_healthy(&self, pod: &Object) -> bool {
        !pod.is_deleting() && self.snapshot.is_available(pod, self.set)
    }

    fn strategy(&self) -> &'a Value {
        &self.set["spec"]["updateStrategy"]
    }

    /// The lowest ordinal that a rolling update replaces. The `partition` keeps the lower ordinals
    /// on the current revision.
    fn first_to_update(&self) -> usize {
        self.ordinals.start + count(&self.strategy()["rollingUpdate"]["partition"])
    }

    /// The first stage: makes each missing pod, and deletes each pod that has ended so that it is
    /// made again. It also keeps the claims of the existing pods up to date.
    fn make_missing_pods(&mut self) -> Stage {
        for ordinal in self.ordinals.clone() {
            let pod = self.pod(ordinal);
            match pod {
                None => self.make_pod(ordinal),
                Some(pod) if pod.ending().is_some() && !pod.is_deleting() => {
                    self.writes.push(Write::Delete(pod));
                }
                // Under `OrderedReady`, wait for a terminating pod, and leave its claims alone.
                Some(pod) if pod.is_deleting() && self.is_ordered => {}
                Some(pod) => {
                    if pod["status"]["phase"] == "Pending" {
                        self.writes.extend(create_missing_claims(
                            self.snapshot,
                            self.set,
                            pod.name(),
                        ));
                    }
                    let is_scaled_away = false;
                    self.writes.extend(set_claim_owners(
                        self.snapshot,
                        self.set,
                        pod,
                        is_scaled_away,
                    ));
                }
            }
            let is_healthy = pod.is_some_and(|pod| self.is_healthy(pod));
            if (self.is_ordered && !is_healthy) || self.writes.len() >= MAX_NEW_PODS {
                return Stage::Break(());
            }
        }
        Stage::Continue(())
    }

    fn make_pod(&mut self, ordinal: usize) {
        let name = pod_name(self.set, ordinal);
        let is_name_taken = self.snapshot.get(Kind::Pod, &name).is_some();
        if is_name_taken || has_leaving_claim(self.snapshot, self.set, &name) {
            return;
        }
        let revision = if self.stays_on_current_revision(ordinal) {
            &self.current_revision
        } else {
            &self.update_revision
        };
        if let Some(template) = history::template(self.snapshot, revision) {
            let pod = new_pod(self.set, ordinal, revision, template);
            self.writes.extend(create_missing_claims(self.snapshot, self.set, &name));
            self.writes.push(Write::Create(Kind::Pod, pod));
        }
    }

    /// Whether a new pod for `ordinal` gets the template from before the rollout.
    fn stays_on_current_revision(&self, ordinal: usize) -> bool {
        // A set that says only `type: RollingUpdate` has no `partition`, since the server defaults
        // that field only if the set names no strategy at all. A rollout goes from the highest
        // ordinal down, so if N pods are on the current revision, the lowest N ordinals stay on it.
        if self.strategy()["type"] == "RollingUpdate" && self.strategy()["rollingUpdate"].is_null()
        {
            return ordinal < self.ordinals.start + self.count_on_revision(&self.current_revision);
        }
        ordinal < self.first_to_update()
    }

    /// The second stage: deletes the pods that a scale-down has left over, highest ordinal first.
    /// Under `OrderedReady` it deletes one pod at a time.
    fn delete_surplus_pods(&mut self) -> Stage {
        let mut surplus = Vec::new();
        for pod in &self.pods {
            if let Some(ordinal) = ordinal(self.set, pod)
                && !self.ordinals.contains(&ordinal)
            {
                surplus.push((ordinal, *pod));
            }
        }
        surplus.sort_by_key(|(ordinal, _)| *ordinal);
        let first_unhealthy = surplus.iter().find(|(_, pod)| !self.is_healthy(pod));
        let first_unhealthy = first_unhealthy.map(|(ordinal, _)| *ordinal);

        for (_, pod) in &surplus {
            let is_scaled_away = true;
            self.writes.extend(set_claim_owners(self.snapshot, self.set, pod, is_scaled_away));
        }
        for (ordinal, pod) in surplus.into_iter().rev() {
            // Under `OrderedReady`, an unhealthy pod is deleted only if no lower surplus pod is
            // unhealthy too.
            let may_go =
                !self.is_ordered || self.is_healthy(pod) || first_unhealthy == Some(ordinal);
            if may_go && !pod.is_deleting() {
                self.writes.push(Write::Delete(pod));
            }
            if self.is_ordered {
                return Stage::Break(());
            }
        }
        Stage::Continue(())
    }

    /// The third stage: deletes the highest outdated pod, once all the pods above it are healthy.
    /// The first stage then makes the pod again from the new template.
    fn replace_outdated_pod(&mut self) {
        if self.strategy()["type"] == "OnDelete" {
            return;
        }
        for ordinal in (self.first_to_update()..self.ordinals.end).rev() {
            let Some(pod) = self.pod(ordinal) else { return };
            if pod.label(REVISION_HASH) != self.update_revision && pod.is_active() {
                self.writes.push(Write::Delete(pod));
                return;
            }
            if !self.is_healthy(pod) {
                return;
            }
        }
    }

    fn status(&self) -> Value {
        let ready = self.pods.iter().filter(|pod| pod.is_ready()).count();
        let available = self.pods.iter().filter(|pod| self.snapshot.is_available(pod, self.set));
        let updated = self.count_on_revision(&self.update_revision);
        // Under `OnDelete` the current revision never moves, even when every pod is updated.
        let is_rolled_out = self.strategy()["type"] == "RollingUpdate"
            && [self.pods.len(), ready, updated] == [self.set.replicas(); 3];
        let current = if is_rolled_out { &self.update_revision } else { &self.current_revision };
        json!({
            "observedGeneration": self.set["metadata"]["generation"],
            "replicas": self.pods.len(),
            "readyReplicas": ready,
            "availableReplicas": available.count(),
            "currentReplicas": self.count_on_revision(current),
            "updatedReplicas": updated,
            "currentRevision": current,
            "updateRevision": self.update_revision,
        })
    }

    fn count_on_revision(&self, revision: &str) -> usize {
        let on_revision = self.pods.iter().filter(|pod| pod.label(REVISION_HASH) == revision);
        on_revision.filter(|pod| !pod.is_deleting()).count()
    }
}
