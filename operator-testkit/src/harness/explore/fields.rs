//! Turns an object into a flat map of fields, so that a crash test can compare how its runs end.
//! Each *run* plays the test's scenario once, in a namespace of its own.
//!
//! Two correct runs differ in their namespace, their UIDs, the bookkeeping of the server and the
//! SDK, and the order in which conditions and finalizers were added. All of that is removed or
//! replaced here, so that a difference which remains is the operator's own doing.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{ByteString, jiff::Timestamp};
use operator_core::{name::OperatorName, plan::without_bookkeeping, redact::truncated};
use serde_json::Value;

use super::{
    ignored::Ignored,
    write::{NAMESPACE, ObjectKey},
};

/// A report cuts a longer value short.
const MAX_SHOWN_LENGTH: usize = 200;

/// Each string, number and bool of an object, by a path such as `status.conditions[0].type`.
pub(super) type Fields = BTreeMap<String, Value>;

/// Reads the fields of the objects of one run.
pub(super) struct Reader<'a> {
    /// The operator's name, from which the keys of its own annotations and labels are made.
    pub(super) operator: &'a OperatorName,
    /// The fields that the test allows to differ. They are left out, with all that is below them.
    pub(super) ignored: &'a [Ignored],
    /// The addresses of the run's proxies from `Harness::outside`.
    pub(super) proxies: Vec<String>,
    /// The run's own namespace.
    pub(super) namespace: &'a str,
    /// The UIDs of the run's objects.
    pub(super) uids: BTreeSet<&'a str>,
}

impl Reader<'_> {
    /// The fields of `object`, without all that depends on the run.
    pub(super) fn fields(&self, key: &ObjectKey, object: &Value) -> Fields {
        let generation = &object["metadata"]["generation"];
        let mut object = without_bookkeeping(object.clone(), self.operator);
        // The reply to a write has these two members, but the items of a list may lack them.
        if let Some(members) = object.as_object_mut() {
            members.retain(|name, _| name != "apiVersion" && name != "kind");
        }
        sort_conditions_and_finalizers(&mut object);
        if key.is_secret() {
            decode_secret_data(&mut object);
        }
        let mut walk =
            Walk { reader: self, object: key, generation, keys: Vec::new(), fields: Fields::new() };
        walk.visit(&object, "");
        walk.fields
    }

    /// Replaces the run's namespace and UIDs in `text` by words that are the same in each run.
    pub(super) fn with_placeholders(&self, text: &str) -> String {
        let mut text = text.replace(self.namespace, NAMESPACE);
        for proxy in &self.proxies {
            text = text.replace(proxy, "OUTSIDE");
        }
        for uid in &self.uids {
            if text.contains(uid) {
                text = text.replace(uid, "UID");
            }
        }
        text
    }
}

/// Sorts the object's conditions and finalizers. Their stored order depends on which was added
/// first, and a fault may change that order without doing harm.
fn sort_conditions_and_finalizers(object: &mut Value) {
    for pointer in ["/status/conditions", "/metadata/finalizers"] {
        if let Some(Value::Array(items)) = object.pointer_mut(pointer) {
            // A condition is sorted by its type, and a finalizer by its own text.
            items.sort_by_key(|item| item["type"].as_str().or(item.as_str()).map(str::to_owned));
        }
    }
}

/// Decodes the base64 of a Secret, so that a namespace, a UID or a password in it can be found.
fn decode_secret_data(secret: &mut Value) {
    let Some(Value::Object(data)) = secret.get_mut("data") else { return };
    for value in data.values_mut() {
        match serde_json::from_value::<Option<ByteString>>(value.clone()) {
            Ok(Some(ByteString(bytes))) => *value = bytes.escape_ascii().to_string().into(),
            // The server may send an empty value as `null`.
            Ok(None) => *value = "".into(),
            // A value that is not base64 is compared as it is.
            Err(_) => {}
        }
    }
}

/// A walk through one object, which collects its fields.
struct Walk<'a> {
    reader: &'a Reader<'a>,
    object: &'a ObjectKey,
    /// The object's `metadata.generation`.
    generation: &'a Value,
    /// The keys that lead to the value being visited. List indexes are left out, as they are in the
    /// ignored paths that these keys are compared with.
    keys: Vec<String>,
    fields: Fields,
}

impl Walk<'_> {
    /// Collects the fields of `value`, which is at `path`.
    fn visit(&mut self, value: &Value, path: &str) {
        if self.reader.ignored.iter().any(|ignored| ignored.matches(self.object, &self.keys)) {
            return;
        }
        match value {
            Value::Null => {}
            Value::Object(members) => {
                for (key, member) in members {
                    let member_path = member_path(path, &self.reader.with_placeholders(key));
                    self.keys.push(key.clone());
                    self.visit(member, &member_path);
                    self.keys.pop();
                }
            }
            Value::Array(items) => {
                for (index, item) in items.iter().enumerate() {
                    self.visit(item, &format!("{path}[{index}]"));
                }
            }
            leaf => {
                let comparable = self.comparable(leaf);
                self.fields.insert(path.into(), comparable);
            }
        }
    }

    /// A string, number or bool, in a form that is the same in each run.
    fn comparable(&self, leaf: &Value) -> Value {
        // An operator that was down sees several edits as one, so a child may go through fewer
        // generations. All that matters is whether the status is of the newest generation.
        let is_observed_generation =
            self.keys.last().is_some_and(|key| key == "observedGeneration");
        if is_observed_generation && leaf == self.generation {
            return "current".into();
        }
        match leaf {
            Value::String(text) => self.reader.with_placeholders(text).into(),
            other => other.clone(),
        }
    }
}

/// The path of the member `key` of the object at `parent`. A key that could be mistaken for a path
/// is quoted, as in `metadata.labels["example.com/tier"]`.
fn member_path(parent: &str, key: &str) -> String {
    if key.contains(['.', '[']) {
        format!("{parent}[{key:?}]")
    } else if parent.is_empty() {
        key.to_owned()
    } else {
        format!("{parent}.{key}")
    }
}

/// The paths at which two states of an object differ, in alphabetical order.
pub(super) fn differing_paths<'a>(
    one: &'a Fields,
    other: &'a Fields,
) -> impl Iterator<Item = &'a String> {
    let paths: BTreeSet<_> = one.keys().chain(other.keys()).collect();
    paths.into_iter().filter(|path| one.get(*path) != other.get(*path))
}

pub(super) fn is_time(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.parse::<Timestamp>().is_ok())
}

/// A field's value as a report shows it. A report never shows a value of a Secret.
pub(super) fn shown(object: &ObjectKey, path: &str, value: Option<&Value>) -> String {
    match value {
        None => "absent".into(),
        Some(_) if object.has_secret_value_at(path) => "(hidden)".into(),
        // `kubectl apply` copies a Secret's values into an annotation.
        Some(_) if object.is_secret() && path.starts_with("metadata.annotations") => {
            "(hidden)".into()
        }
        Some(value) => truncated(&value.to_string(), MAX_SHOWN_LENGTH),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_depends_on_the_run_is_gone() {
        let operator = OperatorName::new("a.example.com").unwrap();
        let ignored = ["status.list.at", "secrets b: data"].map(|it| Ignored::parse(it).unwrap());
        let reader = Reader {
            operator: &operator,
            ignored: &ignored,
            proxies: Vec::new(),
            namespace: "test-1",
            uids: ["u-1"].into(),
        };
        let key =
            ObjectKey { resource: "secrets".into(), namespace: NAMESPACE.into(), name: "a".into() };
        let object = json!({
            "kind": "Secret",
            "metadata": {"generation": 3},
            "data": {"url": "ZGIudGVzdC0x"},
            "status": {
                "observedGeneration": 3,
                "list": [{"at": 1, "a.b": "u-1"}],
                "conditions": [{"type": "B"}, {"type": "A"}],
            },
        });
        let expected = json!({
            "data.url": "db.NAMESPACE",
            "status.conditions[0].type": "A",
            "status.conditions[1].type": "B",
            "status.list[0][\"a.b\"]": "UID",
            "status.observedGeneration": "current",
        });
        assert_eq!(json!(reader.fields(&key, &object)), expected);
    }
}
