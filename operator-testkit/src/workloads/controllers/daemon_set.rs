//! Stands in for the DaemonSet controller, in a cluster with one node that suits every DaemonSet.

use serde_json::json;

use super::history;
use crate::workloads::{
    kind::Kind,
    object::{Object, text},
    revision::{self, REVISION_HASH, new_pod},
    snapshot::Snapshot,
    write::Write,
};

/// The server counts the changes of a DaemonSet's template in this annotation.
const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";

/// The next writes for one DaemonSet: make its one pod, delete that pod if it is outdated or has
/// ended, or else update the status.
pub(in crate::workloads) fn sync<'a>(snapshot: &'a Snapshot, set: &'a Object) -> Vec<Write<'a>> {
    let writes = history::prepare(snapshot, set);
    if !writes.is_empty() {
        return writes;
    }
    let latest = revision::latest(set);
    let pods = snapshot.controlled_by(set, Kind::Pod);
    let Some(pod) = pods.first() else {
        let generation = text(&set["metadata"]["annotations"][TEMPLATE_GENERATION]);
        let labels = json!({REVISION_HASH: latest, "pod-template-generation": generation});
        let pod = new_pod(set, &set["spec"]["template"], json!({"metadata": {"labels": labels}}));
        return vec![Write::Create(Kind::Pod, pod)];
    };

    let is_updated = revision::of(pod) == latest;
    let needs_replacing = !is_updated && set["spec"]["updateStrategy"]["type"] != "OnDelete";
    if !pod.is_deleting() && (needs_replacing || pod.ending().is_some()) {
        return vec![Write::Delete(pod)];
    }
    let is_available = snapshot.is_available(pod, set);
    let status = json!({
        "observedGeneration": set["metadata"]["generation"],
        "desiredNumberScheduled": 1,
        "currentNumberScheduled": 1,
        "updatedNumberScheduled": u8::from(is_updated),
        "numberReady": u8::from(pod.is_ready()),
        "numberAvailable": u8::from(is_available),
        "numberUnavailable": u8::from(!is_available),
    });
    Write::status(set, status)
}
