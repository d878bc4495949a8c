//! What a refused write of a child says: whose fault it is, and whether it will pass.

use serde_json::{Value, json};

use crate::{
    failure::{Failure, Policy},
    object::Object,
    syntax::path::FieldPath,
};

/// A merge patch for a refusal that comes from what is already in the child.
///
/// Apply merges list items by key and keeps defaults. So an edited port stays beside the desired
/// one, and `rollingUpdate` stays beside `Recreate`, and either is invalid. A merge patch replaces
/// lists, and can clear the fields that the server named. It also keeps keys that the apply would
/// drop, so see first that the desired object is not [`at_fault`].
pub fn merge_patch(body: &Value, child: &Object, failure: &Failure) -> Value {
    let mut patch = body.clone();
    patch["metadata"] = json!({"uid": child.uid(), "resourceVersion": child.resource_version()});
    for field in failure.invalid_fields() {
        let Ok(field) = field.parse::<FieldPath>() else { continue };
        let is_left_over = field.get(body).is_none() && field.get(child.value()).is_some();
        let is_in_body = matches!(field.keys(), [root, _, ..] if root != "metadata");
        if is_left_over && is_in_body {
            set_null(&mut patch, field.keys());
        }
    }
    patch
}

fn set_null(patch: &mut Value, keys: &[String]) {
    let Some((first, rest)) = keys.split_first() else {
        *patch = Value::Null;
        return;
    };
    if let Value::Object(members) = patch {
        set_null(members.entry(first).or_insert(json!({})), rest);
    }
}

/// Whether the desired object is invalid in itself: a field for which the apply was refused is
/// refused in a new object too.
pub fn at_fault(apply: &Failure, create: &Failure) -> bool {
    apply.invalid_fields().iter().any(|field| create.invalid_fields().contains(field))
}

/// Whether a refusal will last for as long as the desired object stays the same. The server has no
/// reason codes for the exceptions, so they go by its words.
pub fn is_lasting(failure: &Failure, is_custom_resource: bool) -> bool {
    let message = failure.message();
    // A port or an address may come free.
    let is_taken = message.contains("already allocated");
    // The child's CRD, or the cluster, may not have been upgraded yet.
    let is_unknown_field = message.contains("field not declared in schema");
    let is_unknown_value = is_custom_resource && message.contains("Unsupported value");
    failure.policy() == Policy::GiveUp && !is_taken && !is_unknown_field && !is_unknown_value
}
