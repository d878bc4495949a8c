//! A workload's pod template: its digest, and how the live template stays while a restart waits.
//!
//! A server-side apply removes each field that the operator had set and now leaves out. So the
//! template cannot just be left out of the apply. The operator applies its own part of the live
//! template again instead, together with the rest of the desired object.
//!
//! The selector counts as a part of the template here. It must match the template's labels, and a
//! new selector replaces the workload, which restarts its pods too.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::{
    children::{LiveChild, field_set},
    json::{
        digest::{Digest, DigestKey},
        patch,
    },
    workloads::restart_on,
};

/// The annotation that `kubectl rollout restart` puts on a pod template.
const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";
/// The JSON pointer to the annotations of a workload's pod template.
const ANNOTATIONS: &str = "/spec/template/metadata/annotations";
/// The members of a workload's `spec` whose change restarts its pods.
const HELD_MEMBERS: [&str; 2] = ["selector", "template"];

/// Identifies a desired pod template. It is a stored format.
///
/// The digests have no key and no salt, so that they outlast a restore from a backup. They hide
/// nothing: whoever can read them can read the workload's template too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TemplateDigest {
    /// The digest of the selector and the template, without the annotations from `restart_on`.
    pub pod: Digest,
    /// The digest of those annotations, which stand for the data of Secrets and ConfigMaps.
    pub data: Digest,
}

impl TemplateDigest {
    /// The digests of a desired workload.
    pub fn of(workload: &Value) -> Self {
        let spec = &workload["spec"];
        let mut held =
            json!({"spec": {"selector": spec["selector"], "template": spec["template"]}});
        let data = take_data_annotations(&mut held);
        // A template that gains its first annotation from `restart_on` is otherwise unchanged.
        if held.pointer(ANNOTATIONS) == Some(&json!({})) {
            patch::merge(&mut held["spec"], &with_annotations(Value::Null));
        }
        let key = DigestKey::default();
        Self { pod: key.salted("").of(Some(&held)), data: key.salted("").of(Some(&data)) }
    }
}

/// A merge patch for a workload's `spec`.
fn with_annotations(annotations: Value) -> Value {
    json!({"template": {"metadata": {"annotations": annotations}}})
}

/// Removes the annotations from `restart_on`, and returns them as a map.
fn take_data_annotations(workload: &mut Value) -> Value {
    let mut taken = Map::new();
    if let Some(Value::Object(annotations)) = workload.pointer_mut(ANNOTATIONS) {
        annotations.retain(|key, value| {
            let is_for_data = key.starts_with(restart_on::KEY_PREFIX);
            if is_for_data {
                taken.insert(key.clone(), value.take());
            }
            !is_for_data
        });
    }
    taken.into()
}

/// When `kubectl rollout restart` was last run on the workload, as its template says.
pub fn restarted_at(workload: &Value) -> Option<&str> {
    workload.pointer(ANNOTATIONS)?[RESTARTED_AT].as_str()
}

/// The part of the live workload's `spec` that the operator has applied, and the selector.
pub fn own_spec(live: &LiveChild) -> Value {
    let spec = &live.object.value()["spec"];
    let mut own = json!({"selector": spec["selector"]});
    if let Some(fields) = live.our_fields().unwrap_or_default().get("f:spec") {
        patch::merge(&mut own, &field_set::extract(spec, fields));
    }
    own
}

/// The `spec` with the template that a StatefulSet's ControllerRevision has, and with `selector`.
pub fn spec_in_revision(revision: &Value, selector: &Value) -> Option<Value> {
    let mut template = revision["data"]["spec"]["template"].as_object()?.clone();
    // The controller stores the template as a strategic merge patch.
    template.remove("$patch");
    let mut spec = json!({"selector": selector, "template": template});
    patch::drop_nulls(&mut spec);
    Some(spec)
}

/// A whole live `spec`, as the operator may apply it. If the operator applied kubectl's annotation,
/// it would remove the annotation again with its next desired template, and so restart the pods.
pub fn without_restarted_at(mut spec: Value) -> Value {
    if let Some(Value::Object(annotations)) = spec.pointer_mut("/template/metadata/annotations") {
        annotations.remove(RESTARTED_AT);
    }
    spec
}

/// Gives `workload` the selector and the template of `spec`.
pub fn replace(workload: &mut Value, spec: &Value) {
    let Some(Value::Object(members)) = workload.get_mut("spec") else { return };
    for member in HELD_MEMBERS {
        members.insert(member.into(), spec[member].clone());
    }
}

/// Gives `workload` the annotations from `restart_on` that `desired` has, in place of its own.
pub fn copy_restart_on(workload: &mut Value, desired: &Value) {
    take_data_annotations(workload);
    let data = take_data_annotations(&mut desired.clone());
    if data != json!({}) {
        patch::merge(workload, &patch::under("spec", with_annotations(data)));
    }
}

/// Whether two states of a workload, both as the server stores them, give the same pods.
pub fn is_same(one: &Value, other: &Value) -> bool {
    HELD_MEMBERS.iter().all(|member| patch::same(&one["spec"][member], &other["spec"][member]))
}
