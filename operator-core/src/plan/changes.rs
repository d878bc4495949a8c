//! Lists the fields in which two states of an object differ, for the command `plan` to print.
//!
//! The list is for a person to read, and often ends up in a CI log. So it goes into lists item by
//! item, it leaves out what changes with every write, and it never contains a secret value.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::{
    json::patch,
    name::OperatorName,
    redact::{HIDDEN, Scrubber, Secrecy, one_line, truncated},
};

/// A longer value is cut to this many bytes.
const LONGEST_VALUE: usize = 2000;
/// The fields of `metadata` that the API server writes by itself.
const SET_BY_THE_SERVER: [&str; 5] =
    ["creationTimestamp", "generation", "managedFields", "resourceVersion", "uid"];

/// One field that differs. Its values are JSON text, or [`HIDDEN`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct FieldChange {
    /// Such as `spec.containers[0].image`.
    pub path: String,
    /// The value before the change. `None` if the field is added.
    pub old: Option<String>,
    /// The value after the change. `None` if the field is removed.
    pub new: Option<String>,
}

/// `object` without its *bookkeeping*: the fields that the API server and the operator write for
/// themselves. Those fields differ after nearly every write, and would bury the changes that
/// matter.
pub fn without_bookkeeping(mut object: Value, operator: &OperatorName) -> Value {
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|key, _| !SET_BY_THE_SERVER.contains(&key.as_str()));
        if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
            annotations.remove(operator.record());
            annotations.remove(operator.mark());
            annotations.remove(&operator.pod_template());
            annotations.remove(&operator.job_run());
        }
        if let Some(Value::Object(labels)) = metadata.get_mut("labels") {
            labels.remove(operator.parent_label());
        }
        metadata.retain(|_, value| !is_empty_map(value));
    }
    if let Some(Value::Array(conditions)) = object.pointer_mut("/status/conditions") {
        for condition in conditions.iter_mut().filter_map(Value::as_object_mut) {
            condition.remove("lastTransitionTime");
        }
    }
    object
}

/// Which parts of the bookkeeping differ, without their values. `plan` shows these for a write that
/// changes nothing else, since the write would otherwise have an empty diff.
pub fn bookkeeping_changes(old: &Value, new: &Value, operator: &OperatorName) -> Vec<FieldChange> {
    let old = &old["metadata"];
    let new = &new["metadata"];
    let mut found = Vec::new();
    let mut add = |path: String, what: &str| {
        found.push(FieldChange { path, old: None, new: Some(format!("({what})")) });
    };
    for (part, key, what) in [
        ("annotations", operator.mark(), "the operator's own mark"),
        ("annotations", operator.record(), "the operator's record of its handlers"),
        ("labels", operator.parent_label(), "the operator's own label"),
    ] {
        if old[part][key] != new[part][key] {
            add(path_below(&format!("metadata.{part}"), key), what);
        }
    }
    if field_owners(old) != field_owners(new) {
        add("metadata.managedFields".into(), "who owns which field");
    }
    found
}

/// The `managedFields` in `metadata`, without their times and their order.
fn field_owners(metadata: &Value) -> BTreeSet<String> {
    let entries = patch::items(&metadata["managedFields"]).iter();
    entries.map(|entry| format!("{} {}", entry["manager"], entry["fieldsV1"])).collect()
}

/// The fields that are added, changed or removed between `old` and `new`. The value of a field that
/// is secret under `secrecy` is hidden, and so is any value that `scrubber` knows.
pub fn changes(
    old: &Value,
    new: &Value,
    secrecy: &Secrecy,
    scrubber: &Scrubber,
) -> Vec<FieldChange> {
    Comparison::new(secrecy, scrubber, Removals::Listed).run(old, new)
}

/// Like [`changes()`], for a `new` that has not been through the API server, and so lacks the
/// server's defaults. Only the fields that `new` sets are compared.
pub fn set_changes(
    old: &Value,
    new: &Value,
    secrecy: &Secrecy,
    scrubber: &Scrubber,
) -> Vec<FieldChange> {
    Comparison::new(secrecy, scrubber, Removals::Ignored).run(old, new)
}

/// What becomes of a field that only the old state has.
#[derive(PartialEq)]
enum Removals {
    Listed,
    Ignored,
}

/// A comparison in progress. Throughout, null stands for an absent value.
struct Comparison<'a> {
    secrecy: &'a Secrecy,
    scrubber: &'a Scrubber,
    removals: Removals,
    /// The keys that lead to the current values. The indexes of lists are left out, as they are in
    /// the paths that `secrecy` knows.
    keys: Vec<&'a str>,
    found: Vec<FieldChange>,
}

impl<'a> Comparison<'a> {
    fn new(secrecy: &'a Secrecy, scrubber: &'a Scrubber, removals: Removals) -> Self {
        Self { secrecy, scrubber, removals, keys: Vec::new(), found: Vec::new() }
    }

    fn run(mut self, old: &'a Value, new: &'a Value) -> Vec<FieldChange> {
        self.compare("", old, new);
        self.found
    }

    /// Compares two values. `path` is how their place is printed.
    fn compare(&mut self, path: &str, old: &'a Value, new: &'a Value) {
        if patch::same(old, new) || (new.is_null() && self.removals == Removals::Ignored) {
            return;
        }
        match (old, new) {
            // An empty map that comes or goes is listed as a value, because it can mean much: in a
            // NetworkPolicy, it selects everything.
            (Value::Null, map) | (map, Value::Null) if is_empty_map(map) => {
                self.add_change(path, old, new);
            }
            (Value::Object(_) | Value::Null, Value::Object(_) | Value::Null) => {
                self.compare_maps(path, old, new);
            }
            (Value::Array(_) | Value::Null, Value::Array(_) | Value::Null) => {
                let length = patch::items(old).len().max(patch::items(new).len());
                for index in 0..length {
                    self.compare(&format!("{path}[{index}]"), &old[index], &new[index]);
                }
            }
            _ => self.add_change(path, old, new),
        }
    }

    fn compare_maps(&mut self, path: &str, old: &'a Value, new: &'a Value) {
        let keys: BTreeSet<_> =
            patch::members(old).chain(patch::members(new)).map(|(key, _)| key).collect();
        for key in keys {
            self.keys.push(key);
            self.compare(&path_below(path, key), &old[key], &new[key]);
            self.keys.pop();
        }
    }

    fn add_change(&mut self, path: &str, old: &Value, new: &Value) {
        self.found.push(FieldChange {
            path: self.scrubber.scrub(path),
            old: self.printable(old),
            new: self.printable(new),
        });
    }

    /// The value as one line without secrets; `None` if it is absent.
    fn printable(&self, value: &Value) -> Option<String> {
        if value.is_null() {
            return None;
        }
        if self.secrecy.touches(&self.keys) {
            return Some(HIDDEN.into());
        }
        let text = self.scrubber.scrub(&to_text(value));
        Some(truncated(&one_line(&text), LONGEST_VALUE))
    }
}

/// `spec.size`, or `labels["app.kubernetes.io/name"]` for a key with punctuation.
fn path_below(path: &str, key: &str) -> String {
    let is_plain = key.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    if !is_plain {
        format!("{path}[{key:?}]")
    } else if path.is_empty() {
        key.to_owned()
    } else {
        format!("{path}.{key}")
    }
}

/// `value` as JSON, but with `3.0` as `3`, which is how the API server prints it. This matters for
/// the bounds in a CRD's schema, which are floats.
fn to_text(value: &Value) -> String {
    if value.is_f64()
        && let Some(float) = value.as_f64()
        && let Ok(whole) = float.to_string().parse::<i64>()
    {
        return whole.to_string();
    }
    value.to_string()
}

fn is_empty_map(value: &Value) -> bool {
    value.as_object().is_some_and(Map::is_empty)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::resource::ResourceId;

    fn lines(id: &ResourceId, old: Value, new: Value) -> Vec<String> {
        let secrecy = Secrecy::new(id, []);
        let found = changes(&old, &new, &secrecy, &Scrubber::default());
        found.iter().map(line).collect()
    }

    fn line(change: &FieldChange) -> String {
        let old = change.old.as_deref().unwrap_or("-");
        let new = change.new.as_deref().unwrap_or("-");
        format!("{} {old} {new}", change.path)
    }

    #[test]
    fn leaves_are_compared() {
        let old = json!({"a": [{"b": 1}, 2], "c": {}, "d": 1.0, "e": "x"});
        let new = json!({"a": [{"b": 2}], "d": 1, "e": {"f": 1}, "g.h": true});
        let expected =
            ["a[0].b 1 2", "a[1] 2 -", "c {} -", r#"e "x" {"f":1}"#, r#"["g.h"] - true"#];
        assert_eq!(lines(&ResourceId::new("", "v1", "pods"), old, new), expected);
    }

    #[test]
    fn a_whole_number_has_no_fraction() {
        let old = json!({"a": 5, "b": 1});
        let new = json!({"a": 3.0, "b": 1.5});
        let shown = lines(&ResourceId::new("", "v1", "pods"), old, new).concat();
        assert!(shown.contains('3') && !shown.contains("3.0") && shown.contains("1.5"), "{shown}");
    }

    #[test]
    fn of_a_secret_only_the_keys_show() {
        let old = json!({"data": {"a": "MQ==", "b": "Mg=="}});
        let new = json!({"data": {"a": "Mw==", "b": "Mg=="}, "stringData": {"c": "4"}});
        let expected = ["data.a [hidden] [hidden]", "stringData.c - [hidden]"];
        assert_eq!(lines(&ResourceId::new("", "v1", "secrets"), old, new), expected);
    }
}
