//! A merge patch as a JSON patch that tests only the UID and what it changes.
//!
//! A `resourceVersion` fails on any other write. On a busy object, it fails every time.

use serde_json::{Map, Value, json};

use crate::json::patch;

const CONDITIONS: &str = "/status/conditions";

/// The operations that apply `change` to `object`, and fail if it has been replaced or deleted, or
/// differs where `change` applies.
pub fn guarded(change: &Value, object: &Value) -> Value {
    let identity = ["uid", "deletionTimestamp"]
        .map(|key| test(&format!("/metadata/{key}"), &object["metadata"][key]));
    let mut operations = Vec::from(identity);
    if let Value::Object(changes) = change {
        add_members(changes, object, "", &mut operations);
    }
    operations.into()
}

/// `change` with the values that the server stored for it, which may have pruned or defaulted some.
pub(crate) fn as_stored(change: &Value, before: &Value, after: &Value) -> Value {
    match (change, before) {
        (Value::Object(changes), Value::Object(_)) => changes
            .iter()
            .map(|(key, change)| (key, as_stored(change, &before[key], &after[key])))
            .collect(),
        // The other conditions may have changed meanwhile.
        (Value::Array(list), Value::Array(_)) if are_typed(list) && after.is_array() => {
            let was_sent =
                |sent: &Value| before.as_array().is_some_and(|stored| !stored.contains(sent));
            let stored = |sent| after.as_array().and_then(|after| of_type(after, sent).next());
            list.iter()
                .map(|sent| stored(sent).filter(|_| was_sent(sent)).unwrap_or(sent).clone())
                .collect()
        }
        _ => after.clone(),
    }
}

/// The body to send. The server compares strings by their JSON text, so they are escaped as Go
/// does.
pub fn encode(operations: &Value) -> Vec<u8> {
    let escape = |text: String, c: char| text.replace(c, &format!("\\u{:04x}", u32::from(c)));
    ['<', '>', '&', '\u{2028}', '\u{2029}'].into_iter().fold(operations.to_string(), escape).into()
}

/// The server takes a missing member for null.
fn test(path: &str, value: &Value) -> Value {
    json!({"op": "test", "path": path, "value": value})
}

fn add_members(
    changes: &Map<String, Value>,
    parent: &Value,
    path: &str,
    operations: &mut Vec<Value>,
) {
    for (key, change) in changes {
        let path = format!("{path}/{}", key.replace('~', "~0").replace('/', "~1"));
        match (&parent[key], change) {
            _ if ["/metadata/uid", "/metadata/resourceVersion"].contains(&&*path) => {}
            (stored @ Value::Object(_), Value::Object(changes)) => {
                add_members(changes, stored, &path, operations)
            }
            (Value::Array(stored), Value::Array(wanted))
                if path == CONDITIONS && are_typed(stored) && are_typed(wanted) =>
            {
                add_conditions(stored, wanted, operations)
            }
            (stored, Value::Null) => {
                operations.push(test(&path, stored));
                operations.extend(parent.get(key).map(|_| json!({"op": "remove", "path": path})));
            }
            (stored, _) => {
                let mut value = Value::Null;
                patch::merge(&mut value, change);
                operations.extend([
                    test(&path, stored),
                    json!({"op": "add", "path": path, "value": value}),
                ]);
            }
        }
    }
}

fn of_type<'a>(list: &'a [Value], like: &Value) -> impl Iterator<Item = &'a Value> {
    list.iter().filter(|other| other["type"] == like["type"])
}

fn are_typed(list: &[Value]) -> bool {
    list.iter()
        .all(|condition| condition["type"].is_string() && of_type(list, condition).count() == 1)
}

/// One at a time, since the other writer may be busy with a condition of its own.
fn add_conditions(stored: &[Value], wanted: &[Value], operations: &mut Vec<Value>) {
    let added: Vec<_> = wanted.iter().filter(|new| of_type(stored, new).next().is_none()).collect();
    // Nobody may have appended one meanwhile, since it could be the same.
    operations.extend(added.first().map(|_| match stored.last() {
        Some(last) => test(&format!("{CONDITIONS}/-1/type"), &last["type"]),
        None => test(CONDITIONS, &json!([])),
    }));
    for (index, old) in stored.iter().enumerate().rev() {
        let path = format!("{CONDITIONS}/{index}");
        let operation = match of_type(wanted, old).next() {
            Some(new) if new == old => continue,
            Some(new) => json!({"op": "replace", "path": path, "value": new}),
            None => json!({"op": "remove", "path": path}),
        };
        operations.extend([test(&path, old), operation]);
    }
    operations.extend(
        added
            .into_iter()
            .map(|new| json!({"op": "add", "path": format!("{CONDITIONS}/-"), "value": new})),
    );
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
    fn only_the_identity_and_what_changes_are_tested() {
        let [other, old, new] = [("Other", 1), ("Ready", 1), ("Ready", 2)]
            .map(|(kind, n)| json!({"type": kind, "n": n}));
        let object = json!({"metadata": {"uid": "u"}, "status": {"busy": 7, "a/b": 1, "conditions": [other, old]}});
        let status = json!({"a/b": null, "conditions": [other, new], "made": {"x": 1, "y": null}});
        let change = json!({"metadata": {"uid": "u", "resourceVersion": "3"}, "status": status});
        assert_eq!(
            guarded(&change, &object),
            json!([
                test("/metadata/uid", &json!("u")), test("/metadata/deletionTimestamp", &Value::Null),
                test("/status/a~1b", &json!(1)), {"op": "remove", "path": "/status/a~1b"},
                test("/status/conditions/1", &old), {"op": "replace", "path": "/status/conditions/1", "value": new},
                test("/status/made", &Value::Null), {"op": "add", "path": "/status/made", "value": {"x": 1}},
            ])
        );
    }
}
