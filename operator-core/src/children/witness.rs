//! The witness: a small object beside a parent that shows how the parent was deleted.
//!
//! With `--cascade=orphan` the children must stay. Kubernetes shows that choice by a finalizer, and
//! only until the garbage collector has taken the owner references off the children. An operator
//! that was down sees it in a child that has lost its reference. But a child in another namespace
//! never had one, so a parent with such children gets a witness, which has.
//!
//! The witness is a PodTemplate, because nothing in Kubernetes acts on those. Permission to write
//! them gives the operator no power, as permission on ConfigMaps or Leases would.

use serde_json::{Value, json};

use super::{Parent, owner::owner_references};
use crate::{json::digest::DigestKey, object::Object, resource::ResourceId};

/// The resource of witnesses.
pub fn resource() -> ResourceId {
    ResourceId::new("", "v1", "podtemplates")
}

/// The name of a parent's witness. A parent's own name may be too long or too odd for one.
pub fn name(parent: &Parent<'_>) -> String {
    let identity = json!([parent.operator.as_str(), parent.resource, parent.object.name()]);
    format!("parent-{}", DigestKey::default().salted("").of(Some(&identity)).to_hex())
}

/// The body of the apply that makes a parent's witness.
pub fn body(parent: &Parent<'_>) -> Value {
    let description = format!(
        "Nothing runs from this. It tells {} whether {} {} was deleted with --cascade=orphan.",
        parent.operator.as_str(),
        parent.resource,
        parent.object.name()
    );
    // It meets the `restricted` Pod Security Standard, so that no policy warns of it.
    let security = json!({
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": true,
        "seccompProfile": {"type": "RuntimeDefault"},
    });
    let container = json!({"name": "none", "image": "none", "securityContext": security});
    json!({
        "apiVersion": "v1",
        "kind": "PodTemplate",
        "metadata": {
            "name": name(parent),
            "annotations": {"kubernetes.io/description": description},
            "ownerReferences": [parent.reference()],
        },
        "template": {"spec": {"containers": [container]}},
    })
}

/// Whether the witness of a parent that is being deleted shows `--cascade=orphan`.
pub fn shows_orphaning(witness: &Object, parent: &Object) -> bool {
    !owner_references(witness).any(|owner| owner["uid"] == parent.uid())
}
