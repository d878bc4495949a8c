//! Set operations on the field sets (`fieldsV1`) of `managedFields`.
//!
//! In a field set `{}` is a field, and the key `.` stands for a field that also has fields below
//! it.

use serde_json::{Value, json};

use crate::json::patch;

/// Whether the set has nothing below this field.
pub(super) fn is_leaf(set: &Value) -> bool {
    set.as_object().is_none_or(|members| members.is_empty())
}

/// Removes the paths that end in a null in `paths`, with all that is below them.
pub(super) fn remove(set: &mut Value, paths: &Value) {
    let Some(members) = set.as_object_mut() else { return };
    members.retain(|key, below| match paths.get(key) {
        None => true,
        Some(Value::Null) => false,
        Some(deeper) => {
            remove(below, deeper);
            !is_leaf(below)
        }
    });
}

/// Adds the fields of `more` to `set`.
pub(super) fn union(set: &mut Value, more: &Value) {
    let Some(members) = set.as_object_mut() else { return };
    for (key, theirs) in patch::members(more) {
        let Some(own) = members.get_mut(key) else {
            members.insert(key.clone(), theirs.clone());
            continue;
        };
        // One has the field itself and the other has fields below it, so the union has both.
        if is_leaf(own) != is_leaf(theirs) && own.is_object() {
            own["."] = json!({});
        }
        union(own, theirs);
    }
}

/// Removes the fields of `less` from `set`.
pub(super) fn subtract(set: &mut Value, less: &Value) {
    let Some(members) = set.as_object_mut() else { return };
    members.retain(|key, own| {
        let Some(theirs) = less.get(key) else { return true };
        if is_leaf(own) {
            let less_has_the_field = is_leaf(theirs) || theirs.get(".").is_some();
            return !less_has_the_field;
        }
        if is_leaf(theirs) {
            subtract(own, &json!({".": {}}));
        } else {
            subtract(own, theirs);
        }
        !is_leaf(own)
    });
}
