//! Set operations on the field sets (`fieldsV1`) of `managedFields`.
//!
//! In a field set `{}` is a field, and the key `.` stands for a field that also has fields below
//! it.

use serde_json::{Map, Value, json};

use crate::json::{self, patch};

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

/// The part of `value` that the fields in `set` stand for. An apply of that part changes no value.
pub(crate) fn extract(value: &Value, set: &Value) -> Value {
    if is_leaf(set) {
        return value.clone();
    }
    match value {
        Value::Object(members) => {
            let mut part = Map::new();
            for (key, member) in members {
                if let Some(below) = set.get(format!("f:{key}")) {
                    part.insert(key.clone(), extract(member, below));
                }
            }
            part.into()
        }
        Value::Array(items) => items.iter().filter_map(|item| extract_item(item, set)).collect(),
        scalar => scalar.clone(),
    }
}

/// The part of a list's item that the list's field set has. `None` if the set lacks the item.
fn extract_item(item: &Value, set: &Value) -> Option<Value> {
    for (name, below) in patch::members(set) {
        // `v:` is followed by an item of a list of scalars, and `k:` by the keys of an item.
        if name.strip_prefix("v:").and_then(json::parse).is_some_and(|value| value == *item) {
            return Some(item.clone());
        }
        if let Some(keys) = name.strip_prefix("k:").and_then(json::parse)
            && patch::members(&keys).all(|(key, value)| item[key] == *value)
        {
            let mut part = if is_leaf(below) { json!({}) } else { extract(item, below) };
            patch::merge(&mut part, &keys);
            return Some(part);
        }
    }
    None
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
