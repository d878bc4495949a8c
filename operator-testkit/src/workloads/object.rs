//! An object that the server has listed, and the fields that several kinds share.
//!
//! The simulated controllers keep objects as JSON. With the types of `k8s-openapi`, a pod would
//! lose each field of its template that is newer than the Kubernetes version of those types.

use std::ops::Deref;

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::kind::Kind;

/// A listed object. It derefs to its JSON, so `object["spec"]` reads a field.
#[derive(Debug)]
pub(super) struct Object {
    pub(super) kind: Kind,
    pub(super) json: Value,
}

impl Deref for Object {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.json
    }
}

impl Object {
    pub(super) fn name(&self) -> &str {
        text(&self["metadata"]["name"])
    }

    pub(super) fn uid(&self) -> &str {
        text(&self["metadata"]["uid"])
    }

    /// The value of a label, or `""` if the object lacks the label.
    pub(super) fn label(&self, key: &str) -> &str {
        text(&self["metadata"]["labels"][key])
    }

    pub(super) fn is_deleting(&self) -> bool {
        !self["metadata"]["deletionTimestamp"].is_null()
    }

    pub(super) fn has_finalizer(&self, finalizer: &str) -> bool {
        items(&self["metadata"]["finalizers"]).any(|found| found == finalizer)
    }

    pub(super) fn owners(&self) -> impl Iterator<Item = &Value> {
        items(&self["metadata"]["ownerReferences"])
    }

    /// The owner references other than the one to `owner`.
    pub(super) fn owners_besides(&self, owner: &Object) -> Vec<Value> {
        self.owners().filter(|reference| reference["uid"] != owner.uid()).cloned().collect()
    }

    /// The owner reference to the object's controller.
    pub(super) fn controller(&self) -> Option<&Value> {
        self.owners().find(|reference| reference["controller"] == true)
    }

    /// The owner reference that makes this object another object's controller.
    pub(super) fn controller_reference(&self) -> Value {
        json!({
            "apiVersion": self.kind.api_version(),
            "kind": self.kind.to_string(),
            "name": self.name(),
            "uid": self.uid(),
            "controller": true,
            "blockOwnerDeletion": true,
        })
    }

    /// `spec.replicas`, which the server has defaulted.
    pub(super) fn replicas(&self) -> usize {
        count(&self["spec"]["replicas"])
    }

    /// The status condition of this type, or null if the object has none.
    pub(super) fn condition(&self, condition_type: &str) -> &Value {
        let mut conditions = items(&self["status"]["conditions"]);
        conditions.find(|found| found["type"] == condition_type).unwrap_or(&Value::Null)
    }

    pub(super) fn has_true_condition(&self, condition_type: &str) -> bool {
        self.condition(condition_type)["status"] == "True"
    }

    /// How a Job or a Pod has ended. `None` if it has not, and for the other kinds, which never end.
    pub(super) fn ending(&self) -> Option<Ending> {
        let phase = &self["status"]["phase"];
        match self.kind {
            Kind::Job if self.has_true_condition("Failed") => Some(Ending::Failed),
            Kind::Job if self.has_true_condition("Complete") => Some(Ending::Succeeded),
            Kind::Pod if phase == "Failed" => Some(Ending::Failed),
            Kind::Pod if phase == "Succeeded" => Some(Ending::Succeeded),
            _ => None,
        }
    }

    /// Whether a pod has neither ended nor begun to terminate.
    pub(super) fn is_active(&self) -> bool {
        !self.is_deleting() && self.ending().is_none()
    }

    pub(super) fn is_ready(&self) -> bool {
        self.has_true_condition("Ready")
    }

    /// Whether a pod has a container in `CrashLoopBackOff`.
    pub(super) fn is_crashing(&self) -> bool {
        items(&self["status"]["containerStatuses"])
            .any(|container| container["state"]["waiting"]["reason"] == "CrashLoopBackOff")
    }

    /// Whether a claim is bound, and is not growing.
    pub(super) fn has_requested_capacity(&self) -> bool {
        self["status"]["capacity"] == self["spec"]["resources"]["requests"]
    }

    /// The names of the volume claims that a pod uses.
    pub(super) fn claim_names(&self) -> impl Iterator<Item = &str> {
        items(&self["spec"]["volumes"])
            .filter_map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str())
    }
}

/// How a Job or a Pod has ended. Neither can change once it has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Succeeded,
    Failed,
}

// The server leaves out an empty list, an empty string and a count of zero. So `items`, `text` and
// `count` read an absent field as empty or zero.

pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn count(value: &Value) -> usize {
    value.as_u64().and_then(|number| number.try_into().ok()).unwrap_or(0)
}

pub(super) fn time(value: &Value) -> Option<Timestamp> {
    value.as_str()?.parse().ok()
}
