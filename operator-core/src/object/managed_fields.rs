//! Moves `managedFields` entries from one API version to another.
//!
//! An entry lists paths in its own version, and the server cannot convert those. So the object is
//! compared in both versions. Where that leaves a field's manager in doubt, the field gets none: it
//! then causes no conflict, and no apply removes it.

use serde_json::{Map, Value, json};

use crate::{json::patch, syntax::path::FieldPath};

fn entries(object: &Value) -> impl Iterator<Item = &Value> {
    object["metadata"]["managedFields"].as_array().into_iter().flatten()
}

fn version(entry: &Value) -> &str {
    entry["apiVersion"].as_str().unwrap_or_default().rsplit('/').next().unwrap_or_default()
}

/// The version in which an annotation was last written.
pub fn version_of_annotation<'a>(object: &'a Value, key: &str) -> Option<&'a str> {
    entries(object).find(|entry| owns(entry, &["metadata", "annotations", key])).map(version)
}

/// The versions, other than the object's own, that its entries name.
pub fn other_versions(object: &Value) -> Vec<&str> {
    let mut versions: Vec<_> = entries(object)
        .filter(|entry| entry["apiVersion"] != object["apiVersion"])
        .map(version)
        .collect();
    versions.sort_unstable();
    versions.dedup();
    versions
}

/// Whether server-side apply may have taken fields out. It has not if every entry can be checked,
/// and holds.
pub fn may_be_pruned(object: &Value) -> bool {
    let holds = |entry: &Value| {
        entry["apiVersion"] == object["apiVersion"]
            && still_there(&entry["fieldsV1"], object) == entry["fieldsV1"]
    };
    entries(object).next().is_none() || !entries(object).all(holds)
}

/// The entries of `object`, all in its own version. `others` is the object in those of the
/// [`other_versions`] that are still served.
pub fn converted(object: &Value, others: &[Value]) -> Vec<Value> {
    let mut all: Vec<Value> = Vec::new();
    for entry in entries(object) {
        let mut moved = entry.clone();
        if entry["apiVersion"] != object["apiVersion"] {
            let earlier = others.iter().find(|other| other["apiVersion"] == entry["apiVersion"]);
            moved["apiVersion"] = object["apiVersion"].clone();
            moved["fieldsV1"] = still_there(&entry["fieldsV1"], object);
            for keys in
                earlier.map(|earlier| successors(entry, earlier, object)).unwrap_or_default()
            {
                let path = FieldPath::of(keys.iter().map(|key| format!("f:{key}")));
                patch::merge(&mut moved["fieldsV1"], &path.nest(json!({})));
            }
        }
        // The server keeps an updater's versions apart, and would drop one of two equal entries.
        let is_twin = |known: &&mut Value| {
            ["manager", "operation", "subresource"].iter().all(|key| known[key] == moved[key])
        };
        match all.iter_mut().find(is_twin) {
            Some(twin) => patch::merge(&mut twin["fieldsV1"], &moved["fieldsV1"]),
            None => all.push(moved),
        }
    }
    all
}

fn owns(entry: &Value, keys: &[&str]) -> bool {
    keys.iter().try_fold(&entry["fieldsV1"], |set, key| set.get(format!("f:{key}"))).is_some()
}

/// The part of a field set whose fields `value` has.
fn still_there(set: &Value, value: &Value) -> Value {
    let kept = patch::members(set).filter_map(|(step, below)| {
        let Some(key) = step.strip_prefix("f:") else { return Some((step.clone(), below.clone())) };
        let rest = still_there(below, value.get(key)?);
        // An empty set would claim the field itself.
        (rest != json!({}) || *below == rest).then(|| (step.clone(), rest))
    });
    kept.collect::<Map<_, _>>().into()
}

type Leaf<'a> = (Vec<&'a str>, &'a Value);

/// The fields of `object`, lists taken whole, that `other` lacks.
fn only_in<'a>(object: &'a Value, other: &Value) -> Vec<Leaf<'a>> {
    let mut leaves = Vec::new();
    for (key, value) in patch::members(object) {
        if value.as_object().is_some_and(|members| !members.is_empty()) {
            leaves.extend(
                only_in(value, &other[key])
                    .into_iter()
                    .map(|(keys, leaf)| ([&[&**key], &keys[..]].concat(), leaf)),
            );
        } else if other.get(key).is_none() {
            leaves.push((vec![&**key], value));
        }
    }
    leaves
}

/// The fields that only `object` has, and that can only have come from fields of `entry` in
/// `earlier`.
fn successors<'a>(entry: &Value, earlier: &Value, object: &'a Value) -> Vec<Vec<&'a str>> {
    let (gone, new) = (only_in(earlier, object), only_in(object, earlier));
    let is_taken = |keys: &[&str]| {
        entries(object)
            .any(|other| other["apiVersion"] == object["apiVersion"] && owns(other, keys))
    };
    let is_its = |(keys, value): &&Leaf<'a>| {
        let nearby = || gone.iter().filter(|(old, _)| old.first() == keys.first());
        let mut sources: Vec<_> = nearby().filter(|(_, old)| old == value).collect();
        if sources.is_empty() {
            sources =
                nearby().filter(|(_, old)| new.iter().all(|(_, value)| value != old)).collect();
        }
        keys.first() != Some(&"metadata")
            && !is_taken(keys)
            && !sources.is_empty()
            && sources.iter().all(|(old, _)| owns(entry, old))
    };
    new.iter().filter(is_its).map(|(keys, _)| keys.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(manager: &str, version: &str, spec: Value) -> Value {
        json!({"manager": manager, "operation": "Update", "apiVersion": version, "fieldsV1": {"f:spec": spec}})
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
