//! Stands in for the Deployment controller, which has one ReplicaSet for each revision.
//!
//! A *revision* is one version of the pod template. In this folder, a `set` is a ReplicaSet.

mod limits;
mod status;

use serde_json::{Value, json};

use self::limits::Limits;
use super::{ownership::adopt_and_release, replica_set::PodCounts};
use crate::workloads::{
    kind::Kind,
    object::{Object, text},
    revision::{self, TEMPLATE_HASH},
    snapshot::Snapshot,
    write::Write,
};

/// The annotation that numbers a Deployment's ReplicaSets.
const REVISION_NUMBER: &str = "deployment.kubernetes.io/revision";

/// A Deployment with its ReplicaSets.
struct Rollout<'a> {
    snapshot: &'a Snapshot,
    deployment: &'a Object,
    /// The ReplicaSet of the present template.
    new: Option<&'a Object>,
    /// The other ReplicaSets, oldest first.
    old: Vec<&'a Object>,
}

/// The next writes for one Deployment. `failure` is the message of `Workloads::fail`, if the test
/// has asked for the present template to fail.
pub(in crate::workloads) fn sync<'a>(
    snapshot: &'a Snapshot,
    deployment: &'a Object,
    failure: Option<&str>,
) -> Vec<Write<'a>> {
    let writes = adopt_and_release(snapshot, deployment, Kind::ReplicaSet);
    if !writes.is_empty() {
        return writes;
    }
    let mut old = snapshot.controlled_by(deployment, Kind::ReplicaSet);
    old.sort_by_key(|set| number(set));
    let latest = revision::latest(deployment);
    let new = old.iter().position(|set| revision::of(set) == latest).map(|index| old.remove(index));
    let rollout = Rollout { snapshot, deployment, new, old };

    // Wait until each ReplicaSet has deleted its surplus pods. Otherwise those pods would count as
    // available, and the rollout would take away too many others. A pod that has yet to be made
    // needs no wait, since it counts as unavailable.
    if rollout.sets().any(|set| PodCounts::of(snapshot, set).active > set.replicas()) {
        return Vec::new();
    }
    if let Some(status) = rollout.status_at_its_start() {
        return Write::status(deployment, status);
    }
    let writes = if deployment["spec"]["paused"] == true {
        rollout.scale_while_paused()
    } else if deployment["spec"]["strategy"]["type"] == "Recreate" {
        rollout.recreate()
    } else {
        rollout.roll()
    };
    Write::or_status(writes, deployment, rollout.status(failure))
}

impl<'a> Rollout<'a> {
    /// All the Deployment's ReplicaSets: the old ones from the oldest on, and then the new one.
    fn sets(&self) -> impl Iterator<Item = &'a Object> {
        self.old.iter().copied().chain(self.new)
    }

    fn total_replicas(&self) -> usize {
        self.sets().map(Object::replicas).sum()
    }

    /// Scales a paused Deployment, which makes no new ReplicaSet. The ReplicaSet that has replicas
    /// is scaled, or the last ReplicaSet if none has any. If several have replicas, as in the
    /// middle of a rollout, nothing is scaled.
    fn scale_while_paused(&self) -> Vec<Write<'a>> {
        let with_pods: Vec<_> = self.sets().filter(|set| set.replicas() > 0).collect();
        let set = match with_pods[..] {
            [] => self.sets().last(),
            [only] => Some(only),
            _ => None,
        };
        Vec::from_iter(set.and_then(|set| scale(set, self.deployment.replicas())))
    }

    /// The strategy `Recreate`: scales the old ReplicaSets to zero, and scales the new ReplicaSet
    /// up once no old pod runs.
    fn recreate(&self) -> Vec<Write<'a>> {
        let writes: Vec<_> = self.old.iter().filter_map(|set| scale(set, 0)).collect();
        let has_old_pods = self.old.iter().any(|set| {
            self.snapshot.controlled_by(set, Kind::Pod).iter().any(|pod| pod.ending().is_none())
        });
        if !writes.is_empty() || has_old_pods {
            return writes;
        }
        Vec::from_iter(self.scale_new(self.deployment.replicas()))
    }

    /// The strategy `RollingUpdate`: adds new pods as far as `maxSurge` allows, or else takes old
    /// pods away as far as `maxUnavailable` allows.
    fn roll(&self) -> Vec<Write<'a>> {
        let wanted = self.deployment.replicas();
        let limits = Limits::of(self.deployment);
        let new_replicas = self.new.map_or(0, Object::replicas);
        let room = (wanted + limits.surge).saturating_sub(self.total_replicas());
        if let Some(write) = self.scale_new(wanted.min(new_replicas + room)) {
            return vec![write];
        }

        // Work out how many old pods may go while `min_available` pods remain. A new pod counts as
        // remaining only once it is available.
        let new_available = self.new.map_or(0, |new| PodCounts::of(self.snapshot, new).available);
        let old_replicas = self.total_replicas() - new_replicas;
        let mut removable = (old_replicas + new_available).saturating_sub(limits.min_available);
        // Old pods that are not available go first, since their removal costs no availability.
        let unavailable = self.old.iter().find_map(|set| {
            let available = PodCounts::of(self.snapshot, set).available;
            (available < set.replicas()).then(|| (*set, set.replicas() - available))
        });
        if let Some((set, pods)) = unavailable {
            return Vec::from_iter(scale(set, set.replicas() - pods.min(removable)));
        }
        let mut writes = Vec::new();
        for set in &self.old {
            let going = removable.min(set.replicas());
            removable -= going;
            writes.extend(scale(set, set.replicas() - going));
        }
        writes
    }

    /// The next write that brings the new ReplicaSet to `replicas`. It creates the ReplicaSet if it
    /// is missing. An existing ReplicaSet first gets the Deployment's `minReadySeconds` and the
    /// highest revision number, which it lacks after a rollback.
    fn scale_new(&self, replicas: usize) -> Option<Write<'a>> {
        let next_number = self.old.last().map_or(0, |set| number(set)) + 1;
        let Some(new) = self.new else {
            // The ReplicaSet of an earlier Deployment of this name may still be on its way out.
            let name = revision::latest_name(self.deployment);
            if self.snapshot.get(Kind::ReplicaSet, &name).is_some() {
                return None;
            }
            let set = new_replica_set(self.deployment, replicas, next_number);
            return Some(Write::Create(Kind::ReplicaSet, set));
        };
        let min_ready_seconds = &self.deployment["spec"]["minReadySeconds"];
        if number(new) < next_number || new["spec"]["minReadySeconds"] != *min_ready_seconds {
            let number = next_number.max(number(new)).to_string();
            let patch = json!({
                "metadata": {"annotations": {REVISION_NUMBER: number}},
                "spec": {"minReadySeconds": min_ready_seconds},
            });
            return Some(Write::Patch(new, patch));
        }
        scale(new, replicas)
    }
}

/// The ReplicaSet's revision number, as `kubectl rollout history` shows it, or 0 if it has none.
fn number(set: &Object) -> usize {
    text(&set["metadata"]["annotations"][REVISION_NUMBER]).parse().unwrap_or(0)
}

/// The write that gives the ReplicaSet this many replicas, unless it has them already.
fn scale(set: &Object, replicas: usize) -> Option<Write<'_>> {
    if set.replicas() == replicas {
        return None;
    }
    Some(Write::Patch(set, json!({"spec": {"replicas": replicas}})))
}

fn new_replica_set(deployment: &Object, replicas: usize, number: usize) -> Value {
    let hash = Value::from(revision::latest(deployment));
    let mut template = deployment["spec"]["template"].clone();
    template["metadata"]["labels"][TEMPLATE_HASH] = hash.clone();
    let mut selector = deployment["spec"]["selector"].clone();
    selector["matchLabels"][TEMPLATE_HASH] = hash;
    json!({
        "metadata": {
            "name": revision::latest_name(deployment),
            "labels": template["metadata"]["labels"],
            "annotations": {REVISION_NUMBER: number.to_string()},
            "ownerReferences": [deployment.controller_reference()],
        },
        "spec": {
            "replicas": replicas,
            "minReadySeconds": deployment["spec"]["minReadySeconds"],
            "selector": selector,
            "template": template,
        },
    })
}
