//! The ControllerRevisions in which a StatefulSet or a DaemonSet keeps its pod templates.

use serde_json::{Value, json};

use super::ownership::adopt_and_release;
use crate::workloads::{
    kind::Kind,
    object::{Object, count},
    revision::{self, REVISION_HASH},
    snapshot::Snapshot,
    write::Write,
};

/// The writes that must come before the controller's own work: adopt or release pods and
/// ControllerRevisions, and store the present template as the newest ControllerRevision. The
/// controller goes on only when this function returns no writes.
pub(super) fn prepare<'a>(snapshot: &'a Snapshot, workload: &Object) -> Vec<Write<'a>> {
    let mut writes = adopt_and_release(snapshot, workload, Kind::ControllerRevision);
    writes.extend(adopt_and_release(snapshot, workload, Kind::Pod));
    if !writes.is_empty() {
        return writes;
    }
    let history = snapshot.controlled_by(workload, Kind::ControllerRevision);
    let newest = history.iter().map(|stored| count(&stored["revision"])).max().unwrap_or(0);
    match snapshot.get(Kind::ControllerRevision, &revision::latest_name(workload)) {
        None => vec![Write::Create(Kind::ControllerRevision, new_revision(workload, newest + 1))],
        // The workload has been rolled back to this template.
        Some(stored) if count(&stored["revision"]) < newest => {
            vec![Write::Patch(stored, json!({"revision": newest + 1}))]
        }
        Some(_) => Vec::new(),
    }
}

/// The template in the ControllerRevision of this name.
pub(super) fn template<'a>(snapshot: &'a Snapshot, name: &str) -> Option<&'a Value> {
    Some(&snapshot.get(Kind::ControllerRevision, name)?["data"]["spec"]["template"])
}

fn new_revision(workload: &Object, number: usize) -> Value {
    let mut template = workload["spec"]["template"].clone();
    let mut labels = template["metadata"]["labels"].clone();
    labels[REVISION_HASH] = revision::latest(workload).into();
    // `kubectl rollout undo` sends the data as a strategic merge patch.
    template["$patch"] = "replace".into();
    json!({
        "metadata": {
            "name": revision::latest_name(workload),
            "labels": labels,
            "ownerReferences": [workload.controller_reference()],
        },
        "revision": number,
        "data": {"spec": {"template": template}},
    })
}
