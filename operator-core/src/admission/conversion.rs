//! Converting an object between the versions of a CRD: which of the user's `on::convert` functions
//! to call, and how to correct the object that a function returns. The runtime's conversion webhook
//! uses this file for each object that the API server asks it to convert.

use std::collections::{HashSet, VecDeque};

use serde_json::{Map, Value, json};

use crate::{
    json::patch,
    plan::{Misfit, misfits},
    schema::use_main_names,
};

/// Finds the shortest way from the version `from` to the version `to`.
///
/// Each of `steps` is a conversion function, given as the version that it takes and the version
/// that it returns. The result has the indexes of the steps to call in turn, and is `None` if there
/// is no way.
pub fn chain(steps: &[(&str, &str)], from: &str, to: &str) -> Option<Vec<usize>> {
    // A breadth-first search. The queue has each version with the steps that lead to it.
    let mut reached = HashSet::from([from]);
    let mut queue = VecDeque::from([(from, Vec::new())]);
    while let Some((version, path)) = queue.pop_front() {
        if version == to {
            return Some(path);
        }
        for (index, &(source, target)) in steps.iter().enumerate() {
            if source == version && !reached.contains(target) {
                reached.insert(target);
                let mut longer_path = path.clone();
                longer_path.push(index);
                queue.push_back((target, longer_path));
            }
        }
    }
    None
}

/// Corrects the object that a conversion function has returned for `original`.
///
/// It removes the nulls that only stand for a `None` in the Rust type. It also restores the
/// original's metadata, because the API server lets a conversion change only labels and
/// annotations.
pub fn finish_conversion(original: &Value, converted: &mut Value) {
    // A null that a user wrote can matter, as it does in Helm values. The function may have moved
    // such a null to another place, so a null stays if the original had a null under the same key
    // anywhere.
    let mut users_nulls = HashSet::new();
    collect_null_keys(original, &mut users_nulls);
    patch::drop_nulls_except(converted, &|key| users_nulls.contains(key));

    let metadata = merged_metadata(&original["metadata"], &converted["metadata"]);
    if let Value::Object(members) = converted {
        members.insert("metadata".into(), metadata);
    }
}

/// The fields of `original`'s status that fit `target_schema` too, and so can be copied to the
/// converted object. A field that is stored under a serde alias is returned under its main name.
/// Each field is returned whole: the server prunes any nested fields that the target version lacks.
pub fn shared_status(
    original: &Value,
    source_schema: &Value,
    target_schema: &Value,
) -> Map<String, Value> {
    let mut shared = Map::new();
    let Some(status_schema) = target_schema["properties"].get("status") else { return shared };
    let mut status = original["status"].clone();
    use_main_names(&mut status, &source_schema["properties"]["status"]);
    for (name, value) in patch::members(&status) {
        // A status whose schema has no `properties` takes any field.
        let is_allowed = status_schema.get("properties").is_none_or(|it| it.get(name).is_some());
        let found = misfits(target_schema, &json!({"status": {name: value}}));
        let would_not_decode =
            found.iter().any(|misfit| matches!(misfit, Misfit::Invalid(_, "type" | "enum")));
        if is_allowed && !would_not_decode && !value.is_null() {
            shared.insert(name.clone(), value.clone());
        }
    }
    shared
}

/// The `original` metadata, with the labels and annotations that the function has `returned`.
///
/// A function can always add or change a label or an annotation. Whether it can remove one depends
/// on how the function made its metadata. Metadata with the original's UID was cloned from the
/// original, so a missing key was removed on purpose. Any other metadata was built anew, so a
/// missing key was just not copied, and the original's value stays.
fn merged_metadata(original: &Value, returned: &Value) -> Value {
    let is_clone = original["uid"].is_string() && returned["uid"] == original["uid"];
    let mut metadata = original.clone();
    for field in ["labels", "annotations"] {
        if is_clone && let Some(Value::Object(entries)) = metadata.get_mut(field) {
            // Start from an empty map, so that only the returned entries remain. The exception is
            // an operator's record, the annotation that says which handlers have run. Without the
            // record, those handlers would run again.
            entries.retain(|key, _| key.ends_with("/record"));
        }
        let returned_entries = &returned[field];
        if returned_entries.as_object().is_some_and(|entries| !entries.is_empty()) {
            patch::merge(&mut metadata, &patch::under(field, returned_entries.clone()));
        }
    }
    metadata
}

/// Collects the keys, at any depth, whose value is null.
fn collect_null_keys<'a>(value: &'a Value, found: &mut HashSet<&'a str>) {
    match value {
        Value::Array(items) => {
            for item in items {
                collect_null_keys(item, found);
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                if member.is_null() {
                    found.insert(key);
                }
                collect_null_keys(member, found);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_of_the_status_is_shared_if_the_other_version_has_it_with_the_same_type() {
        let text = json!({"type": "string"});
        let members = json!({"id": text, "size": text, "disk": {"properties": {"size": text}}});
        let schema = json!({"properties": {"status": {"properties": members, "required": ["x"]}}});
        let original = json!({"status": {"id": "a", "size": 1, "disk": {"size": 1}, "gone": 1}});
        assert_eq!(json!(shared_status(&original, &json!({}), &schema)), json!({"id": "a"}));
        assert!(shared_status(&original, &schema, &json!({})).is_empty());

        let renamed = json!({"serial": {"description": "Another name for `id`."}});
        let renamed = json!({"properties": {"status": {"properties": renamed}}});
        let original = json!({"status": {"serial": "a"}});
        assert_eq!(json!(shared_status(&original, &renamed, &schema)), json!({"id": "a"}));
    }

    #[test]
    fn a_conversion_keeps_metadata_and_the_nulls_that_a_user_wrote() {
        let metadata = json!({
            "name": "a",
            "uid": "u",
            "annotations": {"stash": "1", "op.example.com/record": "{}"},
        });
        let original = json!({"metadata": metadata, "spec": {"values": {"limits": null}}});
        let mut fresh =
            json!({"metadata": {"name": "b"}, "spec": {"helm": {"limits": null}, "unset": null}});
        finish_conversion(&original, &mut fresh);
        assert_eq!(fresh, json!({"metadata": metadata, "spec": {"helm": {"limits": null}}}));

        let mut cloned = json!({"metadata": {"name": "a", "uid": "u"}});
        finish_conversion(&original, &mut cloned);
        assert_eq!(cloned["metadata"]["annotations"], json!({"op.example.com/record": "{}"}));
    }

    #[test]
    fn a_chain_is_the_shortest_one_and_survives_cycles() {
        let steps = [("a", "b"), ("b", "a"), ("b", "c"), ("c", "d"), ("b", "d")];
        assert_eq!(chain(&steps, "a", "d"), Some(vec![0, 4]));
        assert_eq!(chain(&steps, "a", "a"), Some(vec![]));
        assert_eq!(chain(&steps, "c", "a"), None);
    }
}
