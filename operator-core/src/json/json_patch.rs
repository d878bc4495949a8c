//! Turns a merge patch into a JSON patch (RFC 6902) that succeeds even while other writers keep
//! changing other fields of the object.
//!
//! A write normally carries the `resourceVersion` that it was worked out from, and so fails if
//! anybody has written the object since. If another controller updates the object many times a
//! second, such a write fails every time. After a conflict, the operator therefore sends a JSON
//! patch, whose `test` operations check only what matters to this write:
//!
//! - the object has not been replaced, and its deletion has not begun meanwhile;
//! - each field that the write changes still has the value that the operator saw.

use serde_json::{Map, Value, json};

use crate::json::{escape, patch};

const CONDITIONS: &str = "/status/conditions";

/// The API server refuses a JSON patch that has more operations.
const MOST_OPERATIONS: usize = 10_000;

/// In a merge patch these fields are preconditions, and not changes.
const PRECONDITIONS: [&str; 2] = ["/metadata/uid", "/metadata/resourceVersion"];

/// The operations that apply the merge patch `change` to `object`. They fail if the object has been
/// replaced or marked for deletion, or if it now differs from `object` where `change` applies.
pub fn guarded(change: &Value, object: &Value) -> Value {
    let metadata = &object["metadata"];
    let mut operations = Vec::new();
    // A change of thousands of status keys would take too many operations. So try three ways, until
    // the patch is small enough: change each field by itself (`usize::MAX`), replace each member of
    // the status whole (1), or replace the whole status (0).
    for levels in [usize::MAX, 1, 0] {
        operations = vec![
            test("/metadata/uid", &metadata["uid"]),
            test("/metadata/deletionTimestamp", &metadata["deletionTimestamp"]),
        ];
        if let Value::Object(changes) = change {
            change_members(changes, object, "", levels, &mut operations);
        }
        if operations.len() <= MOST_OPERATIONS {
            break;
        }
    }
    Value::Array(operations)
}

/// The body to send for `operations`. In a `test`, the API server compares strings by their JSON
/// text, so they must be escaped as the server escapes them.
pub fn encode(operations: &Value) -> Vec<u8> {
    escape::to_go_spelling(operations)
}

/// Appends the operations that apply `changes` to the map `parent`, which is at `parent_path`.
/// Maps are entered for `levels` more levels, and replaced whole below that.
fn change_members(
    changes: &Map<String, Value>,
    parent: &Value,
    parent_path: &str,
    levels: usize,
    operations: &mut Vec<Value>,
) {
    for (key, change) in changes {
        // A JSON pointer writes `~` as `~0`, and `/` as `~1`.
        let path = format!("{parent_path}/{}", key.replace('~', "~0").replace('/', "~1"));
        if PRECONDITIONS.contains(&path.as_str()) {
            continue;
        }
        let stored = &parent[key];
        match (stored, change) {
            // `metadata` has the `resourceVersion`, so a test of all of it would always fail.
            (Value::Object(_), Value::Object(changes)) if levels > 0 || path == "/metadata" => {
                change_members(changes, stored, &path, levels.saturating_sub(1), operations);
            }
            (Value::Array(stored), Value::Array(wanted))
                if path == CONDITIONS && has_unique_types(stored) && has_unique_types(wanted) =>
            {
                change_conditions(stored, wanted, operations);
            }
            (_, Value::Null) => {
                operations.push(test(&path, stored));
                // Removing an absent member would fail the whole patch.
                if parent.get(key).is_some() {
                    operations.push(remove(&path));
                }
            }
            _ => {
                operations.push(test(&path, stored));
                let mut wanted = stored.clone();
                patch::merge(&mut wanted, change);
                operations.push(add(&path, &wanted));
            }
        }
    }
}

/// Appends the operations that turn the conditions `stored` into `wanted`. Each condition is tested
/// by itself, because the other writer may be busy with a condition of its own.
fn change_conditions(stored: &[Value], wanted: &[Value], operations: &mut Vec<Value>) {
    let added: Vec<_> = wanted.iter().filter(|new| find_same_type(stored, new).is_none()).collect();
    if !added.is_empty() {
        // If somebody has appended a condition meanwhile, it may be of a type that is added here.
        // So the list must still end as it did. The index -1 is the last item.
        operations.push(match stored.last() {
            Some(last) => test(&format!("{CONDITIONS}/-1/type"), &last["type"]),
            None => test(CONDITIONS, &json!([])),
        });
    }
    // Go backwards, so that a removal does not shift the indexes that are still to come.
    for (index, old) in stored.iter().enumerate().rev() {
        let path = format!("{CONDITIONS}/{index}");
        let operation = match find_same_type(wanted, old) {
            Some(new) if new == old => continue,
            Some(new) => replace(&path, new),
            None => remove(&path),
        };
        operations.push(test(&path, old));
        operations.push(operation);
    }
    for new in added {
        // The index `-` appends.
        operations.push(add(&format!("{CONDITIONS}/-"), new));
    }
}

/// The operation that fails the patch unless the member at `path` has `value`. A test for null also
/// passes if the member is absent.
fn test(path: &str, value: &Value) -> Value {
    json!({"op": "test", "path": path, "value": value})
}

/// The operation that puts `value` at `path`. In a map, it overwrites a member that exists.
fn add(path: &str, value: &Value) -> Value {
    json!({"op": "add", "path": path, "value": value})
}

fn replace(path: &str, value: &Value) -> Value {
    json!({"op": "replace", "path": path, "value": value})
}

fn remove(path: &str) -> Value {
    json!({"op": "remove", "path": path})
}

/// The merge patch `change`, with the values that the API server really stored for it: the server
/// may have pruned some fields and defaulted others.
///
/// `before` is the object that the JSON patch was made for, and `after` is the server's reply. The
/// reply may also contain what others wrote in between, which is left out here.
pub(crate) fn as_stored(change: &Value, before: &Value, after: &Value) -> Value {
    match (change, before, after) {
        (Value::Object(changes), Value::Object(_), _) => changes
            .iter()
            .map(|(key, change)| (key, as_stored(change, &before[key], &after[key])))
            .collect(),
        (Value::Array(wanted), Value::Array(before), Value::Array(after))
            if has_unique_types(wanted) =>
        {
            wanted.iter().map(|condition| condition_as_stored(condition, before, after)).collect()
        }
        _ => after.clone(),
    }
}

/// What the API server stored for the condition `wanted`, given the lists of conditions before and
/// after the write.
fn condition_as_stored(wanted: &Value, before: &[Value], after: &[Value]) -> Value {
    // An unchanged condition was not sent. If the reply has another value for it, that value is
    // from another writer, and is ignored.
    if before.contains(wanted) {
        return wanted.clone();
    }
    find_same_type(after, wanted).unwrap_or(wanted).clone()
}

/// The item of `conditions` that has the same `type` as `condition`.
fn find_same_type<'a>(conditions: &'a [Value], condition: &Value) -> Option<&'a Value> {
    conditions.iter().find(|other| other["type"] == condition["type"])
}

/// Whether each item has a `type` that no other item has, as conditions should.
fn has_unique_types(list: &[Value]) -> bool {
    list.iter().all(|item| {
        let of_same_type = list.iter().filter(|other| other["type"] == item["type"]);
        item["type"].is_string() && of_same_type.count() == 1
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_stored_is_told_from_what_others_wrote() {
        let change = json!({"spec": {"pruned": 1, "new": {"a": 1}}});
        let after = json!({"spec": {"theirs": 2, "new": {"a": 1, "defaulted": true}}});
        assert_eq!(
            as_stored(&change, &json!({"spec": {"theirs": 1}}), &after),
            json!({"spec": {"pruned": null, "new": {"a": 1, "defaulted": true}}})
        );
    }

    #[test]
    fn thousands_of_changed_keys_take_few_operations_and_have_the_same_effect() {
        let keys = |value: u32| -> Value { (0..5100).map(|n| (format!("k{n}"), value)).collect() };
        let nested = |value| json!({"status": {"map": keys(value)}});
        let flat = |value| json!({"status": keys(value)});
        for (object, change, path) in
            [(nested(1), nested(2), "/status/map"), (flat(1), flat(2), "/status")]
        {
            let operations = guarded(&change, &object);
            assert_eq!(
                operations.as_array().unwrap()[2..],
                [test(path, &keys(1)), add(path, &keys(2))]
            );
        }
    }

    #[test]
    fn only_the_identity_and_what_changes_are_tested() {
        let [other, old, new] = [("Other", 1), ("Ready", 1), ("Ready", 2)]
            .map(|(kind, n)| json!({"type": kind, "n": n}));
        let object = json!({
            "metadata": {"uid": "u"},
            "status": {"busy": 7, "a/b": 1, "conditions": [other, old]},
        });
        let status = json!({"a/b": null, "conditions": [other, new], "made": {"x": 1, "y": null}});
        let change = json!({"metadata": {"uid": "u", "resourceVersion": "3"}, "status": status});
        assert_eq!(
            guarded(&change, &object),
            json!([
                test("/metadata/uid", &json!("u")),
                test("/metadata/deletionTimestamp", &Value::Null),
                test("/status/a~1b", &json!(1)),
                {"op": "remove", "path": "/status/a~1b"},
                test("/status/conditions/1", &old),
                {"op": "replace", "path": "/status/conditions/1", "value": new},
                test("/status/made", &Value::Null),
                {"op": "add", "path": "/status/made", "value": {"x": 1}},
            ])
        );
    }
}
