//! Reads `metadata.managedFields`, and moves its entries from one API version to another.
//!
//! An entry lists the fields that one field manager has set, as paths in the API version that the
//! manager used. Before that version can be removed from a CRD, its entries must be moved to a
//! version that stays. The API server cannot do that, because it can convert objects but not paths,
//! so the command `migrate` does.
//!
//! To find the new paths, the object is compared in both versions. If `spec.color` is gone and
//! `spec.colour` has appeared with the same value, the manager of the old field gets the new field.
//! If the comparison leaves the manager in doubt, the field gets no manager. That is the safe
//! choice: such a field causes no conflict, and no apply removes it.
//!
//! An entry's `fieldsV1` is a *field set*: a tree in which the key `f:size` stands for the field
//! `size`. Its other keys, such as `.` and `k:{..}`, stand for the map itself and for list items.

use serde_json::{Map, Value, json};

use crate::{
    json::{
        leaves::{for_each_leaf, value_at},
        patch,
        raw::RawObject,
    },
    syntax::path::FieldPath,
};

/// The API version, such as `v1`, in which the annotation `key` was last written.
pub fn version_of_annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    let path = ["metadata", "annotations", key];
    entries(object).iter().find(|entry| manages(entry, &path)).map(version)
}

/// The API versions that the object's entries name, other than the object's own version.
pub fn other_versions(object: &Value) -> Vec<&str> {
    let mut versions: Vec<_> = entries(object)
        .iter()
        .filter(|entry| !is_same_version(entry, object))
        .map(version)
        .collect();
    versions.sort_unstable();
    versions.dedup();
    versions
}

/// The API versions, such as `v1`, that the entries of a listed object name.
pub fn versions_named_by(object: &RawObject<'_>) -> Vec<String> {
    let entries = object.meta_json("managedFields").and_then(crate::json::parse);
    entries.iter().flat_map(patch::items).map(|entry| version(entry).to_owned()).collect()
}

/// Whether this may be only part of an object. In the course of a server-side apply, the API server
/// takes one manager's fields out of an object and sends the rest to the conversion webhook.
///
/// The object is known to be whole only if it has entries, all of them are in its own version, and
/// it has every field that they list.
pub fn may_be_pruned(object: &Value) -> bool {
    let entries = entries(object);
    let has_all_fields = entries.iter().all(|entry| {
        let field_set = &entry["fieldsV1"];
        is_same_version(entry, object) && fields_present_in(object, field_set) == *field_set
    });
    entries.is_empty() || !has_all_fields
}

/// The entries of `object`, all moved to the object's own version. `others` is the same object in
/// each of the [`other_versions`] that is still served.
pub fn converted(object: &Value, others: &[Value]) -> Vec<Value> {
    let mut converted: Vec<Value> = Vec::new();
    for entry in entries(object) {
        let entry = if is_same_version(entry, object) {
            entry.clone()
        } else {
            move_entry(entry, object, others)
        };
        // A manager that has updated the object in two versions has two entries. Now that they are
        // in one version, the API server would drop one of them, so they are merged.
        match converted.iter_mut().find(|known| is_same_writer(known, &entry)) {
            Some(known) => patch::merge(&mut known["fieldsV1"], &entry["fieldsV1"]),
            None => converted.push(entry),
        }
    }
    converted
}

/// `entry`, with its paths translated to the API version of `object`.
fn move_entry(entry: &Value, object: &Value, others: &[Value]) -> Value {
    let mut field_set = fields_present_in(object, &entry["fieldsV1"]);
    if let Some(old_object) = others.iter().find(|other| is_same_version(entry, other)) {
        for path in successors(entry, old_object, object) {
            let in_field_set = FieldPath::of(path.iter().map(|key| format!("f:{key}")));
            patch::merge(&mut field_set, &in_field_set.nest(json!({})));
        }
    }
    let mut moved = entry.clone();
    moved["apiVersion"] = object["apiVersion"].clone();
    moved["fieldsV1"] = field_set;
    moved
}

/// The paths of the fields that the manager of `entry` should get in the new version. Those are the
/// fields that `object` has and `old_object` lacks, and whose every possible source in `old_object`
/// is managed by `entry`.
fn successors<'a>(entry: &Value, old_object: &Value, object: &'a Value) -> Vec<Vec<&'a str>> {
    let removed = fields_only_in(old_object, object);
    let added = fields_only_in(object, old_object);
    let mut successors = Vec::new();
    for field in &added {
        // A conversion renames nothing in `metadata`, and a field that has a manager keeps that
        // manager.
        if field.path.first() == Some(&"metadata") || has_manager(object, &field.path) {
            continue;
        }
        let sources = possible_sources(field, &removed, &added);
        if !sources.is_empty() && sources.iter().all(|source| manages(entry, &source.path)) {
            successors.push(field.path.clone());
        }
    }
    successors
}

/// A field that the object has in only one of two versions. A list counts as one field.
struct Field<'a> {
    path: Vec<&'a str>,
    value: &'a Value,
}

/// The fields that `object` has and `other` lacks.
fn fields_only_in<'a>(object: &'a Value, other: &Value) -> Vec<Field<'a>> {
    let mut fields = Vec::new();
    for_each_leaf(object, |path, value| {
        if value_at(other, path).is_none() {
            fields.push(Field { path: path.to_vec(), value });
        }
    });
    fields
}

/// The `removed` fields from which the conversion may have made `field`, which is one of `added`.
fn possible_sources<'a>(
    field: &Field<'_>,
    removed: &'a [Field<'a>],
    added: &[Field<'_>],
) -> Vec<&'a Field<'a>> {
    // A field of the spec is taken to come from the spec, and likewise for the status.
    let candidates = removed.iter().filter(|old| old.path.first() == field.path.first());
    let renamed: Vec<_> = candidates.clone().filter(|old| old.value == field.value).collect();
    if !renamed.is_empty() {
        return renamed;
    }
    // The value was computed, as in meters to millimeters. Any field may have gone into it, except
    // for those that were only renamed.
    candidates.filter(|old| added.iter().all(|new| new.value != old.value)).collect()
}

/// The part of `field_set` whose fields `value` has. Keys that stand for list items always stay.
fn fields_present_in(value: &Value, field_set: &Value) -> Value {
    let mut present = Map::new();
    for (key, subset) in patch::members(field_set) {
        let Some(field_name) = key.strip_prefix("f:") else {
            present.insert(key.clone(), subset.clone());
            continue;
        };
        let Some(field) = value.get(field_name) else { continue };
        let remaining = fields_present_in(field, subset);
        // `"f:backup": {}` says that the manager owns `backup` itself. If the manager only had
        // `backup.hour`, and `hour` is gone, then `f:backup` must go too and not be left empty.
        let has_become_empty = remaining == json!({}) && remaining != *subset;
        if !has_become_empty {
            present.insert(key.clone(), remaining);
        }
    }
    Value::Object(present)
}

fn entries(object: &Value) -> &[Value] {
    patch::items(&object["metadata"]["managedFields"])
}

/// The `v1` of an entry's `example.com/v1`; empty if the entry names no version.
fn version(entry: &Value) -> &str {
    let api_version = entry["apiVersion"].as_str().unwrap_or_default();
    match api_version.rsplit_once('/') {
        Some((_group, version)) => version,
        None => api_version,
    }
}

fn is_same_version(entry: &Value, object: &Value) -> bool {
    entry["apiVersion"] == object["apiVersion"]
}

fn is_same_writer(entry: &Value, other: &Value) -> bool {
    ["manager", "operation", "subresource"].iter().all(|key| entry[key] == other[key])
}

/// Whether `entry` lists the field at `path`.
fn manages(entry: &Value, path: &[&str]) -> bool {
    let in_field_set: Vec<_> = path.iter().map(|key| format!("f:{key}")).collect();
    value_at(&entry["fieldsV1"], &in_field_set).is_some()
}

/// Whether an entry in the object's own version lists the field at `path`.
fn has_manager(object: &Value, path: &[&str]) -> bool {
    entries(object).iter().any(|entry| is_same_version(entry, object) && manages(entry, path))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(manager: &str, version: &str, spec: Value) -> Value {
        json!({
            "manager": manager,
            "operation": "Update",
            "apiVersion": version,
            "fieldsV1": {"f:spec": spec},
        })
    }

    fn moved(old: Value, new: Value, entries: &[Value]) -> Vec<Value> {
        let object =
            json!({"apiVersion": "g/v2", "metadata": {"managedFields": entries}, "spec": new});
        assert_eq!(other_versions(&object), ["v1"]);
        converted(&object, &[json!({"apiVersion": "g/v1", "spec": old})])
    }

    #[test]
    fn a_renamed_or_recomputed_field_keeps_its_manager() {
        let entries = [
            entry("a", "g/v1", json!({"f:meters": {}, "f:same": {}})),
            entry("b", "g/v1", json!({"f:color": {}})),
            entry("b", "g/v2", json!({"f:added": {}})),
        ];
        let new = json!({"size": {"millimeters": 2000}, "colour": "red", "same": 1, "added": 7});
        assert_eq!(
            moved(json!({"meters": 2, "color": "red", "same": 1}), new, &entries),
            [
                entry("a", "g/v2", json!({"f:size": {"f:millimeters": {}}, "f:same": {}})),
                entry("b", "g/v2", json!({"f:colour": {}, "f:added": {}})),
            ]
        );
    }

    #[test]
    fn an_object_with_all_that_its_managers_set_was_not_pruned() {
        let object = |version: &str, spec: Value| {
            let entries = [entry("a", version, json!({".": {}, "f:x": {}}))];
            json!({"apiVersion": "g/v1", "metadata": {"managedFields": entries}, "spec": spec})
        };
        assert!(!may_be_pruned(&object("g/v1", json!({"x": 1}))));
        assert!(
            may_be_pruned(&object("g/v1", json!({})))
                && may_be_pruned(&object("g/v2", json!({"x": 1})))
        );
    }

    #[test]
    fn a_field_of_doubtful_origin_gets_no_manager() {
        let entries = [entry("a", "g/v1", json!({".": {}, "f:x": {}}))];
        assert_eq!(
            moved(json!({"x": 1, "y": 1}), json!({"u": 1, "v": 1}), &entries),
            [entry("a", "g/v2", json!({".": {}}))]
        );
    }
}
