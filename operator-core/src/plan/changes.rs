//! The fields in which two states of an object differ, in a form that may be shown.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;

use crate::{
    json::patch,
    name::OperatorName,
    redact::{HIDDEN, Scrubber, Secrecy, one_line, truncated},
    resource::ResourceId,
};

const LONGEST_VALUE: usize = 2000;
const SET_BY_THE_SERVER: [&str; 5] =
    ["creationTimestamp", "generation", "managedFields", "resourceVersion", "uid"];

/// One field that differs. Its values are JSON text, or [`HIDDEN`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct FieldChange {
    /// Such as `spec.containers[0].image`.
    pub path: String,
    /// `None` if it is added.
    pub old: Option<String>,
    /// `None` if it is removed.
    pub new: Option<String>,
}

/// `object` without what the server and the operator write for themselves.
pub fn without_bookkeeping(mut object: Value, operator: &OperatorName) -> Value {
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|key, _| !SET_BY_THE_SERVER.contains(&&**key));
        for (map, ours) in [
            ("annotations", operator.record()),
            ("annotations", operator.mark()),
            ("labels", operator.parent_label()),
        ] {
            metadata.get_mut(map).and_then(Value::as_object_mut).map(|map| map.remove(ours));
        }
        metadata.retain(|_, value| !is_empty_map(value));
    }
    let conditions = object.pointer_mut("/status/conditions").and_then(Value::as_array_mut);
    for condition in conditions.into_iter().flatten().filter_map(Value::as_object_mut) {
        condition.remove("lastTransitionTime");
    }
    object
}

struct Walk<'a> {
    secrecy: &'a Secrecy,
    scrubber: &'a Scrubber,
    with_removals: bool,
    keys: Vec<String>,
    found: Vec<FieldChange>,
}

/// Leaf by leaf. A value that `secrecy` covers is hidden, and so is any that `scrubber` knows.
pub fn changes(
    old: &Value,
    new: &Value,
    secrecy: &Secrecy,
    scrubber: &Scrubber,
) -> Vec<FieldChange> {
    Walk { secrecy, scrubber, with_removals: true, keys: Vec::new(), found: Vec::new() }
        .all(old, new)
}

/// The same for a `new` that lacks the server's defaults: only the fields that it sets count.
pub fn set_changes(
    old: &Value,
    new: &Value,
    secrecy: &Secrecy,
    scrubber: &Scrubber,
) -> Vec<FieldChange> {
    Walk { secrecy, scrubber, with_removals: false, keys: Vec::new(), found: Vec::new() }
        .all(old, new)
}

fn is_empty_map(value: &Value) -> bool {
    value.as_object().is_some_and(|map| map.is_empty())
}

impl Walk<'_> {
    fn all(mut self, old: &Value, new: &Value) -> Vec<FieldChange> {
        self.compare("", old, new);
        self.found
    }

    fn compare(&mut self, path: &str, old: &Value, new: &Value) {
        if patch::same(old, new) || (new.is_null() && !self.with_removals) {
            return;
        }
        let both_are = |is_kind: fn(&Value) -> bool| {
            [old, new].into_iter().all(|it| it.is_null() || is_kind(it))
        };
        // An empty map can mean much: in a NetworkPolicy it selects everything.
        let is_one_value = [old, new].into_iter().all(|it| it.is_null() || is_empty_map(it));
        if both_are(Value::is_object) && !is_one_value {
            let keys: BTreeSet<_> =
                patch::members(old).chain(patch::members(new)).map(|(key, _)| key).collect();
            for key in keys {
                let is_plain =
                    key.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
                let below = match path {
                    _ if !is_plain => format!("{path}[{key:?}]"),
                    "" => key.clone(),
                    _ => format!("{path}.{key}"),
                };
                self.keys.push(key.clone());
                self.compare(&below, &old[key], &new[key]);
                self.keys.pop();
            }
        } else if both_are(Value::is_array) {
            let longest =
                [old, new].map(|list| list.as_array().map_or(0, Vec::len)).into_iter().max();
            for index in 0..longest.unwrap_or_default() {
                self.compare(&format!("{path}[{index}]"), &old[index], &new[index]);
            }
        } else {
            let [old, new] = [old, new].map(|value| (!value.is_null()).then(|| self.shown(value)));
            self.found.push(FieldChange { path: self.scrubber.scrub(path), old, new });
        }
    }

    fn shown(&self, value: &Value) -> String {
        if self.secrecy.touches(&self.keys) {
            return HIDDEN.into();
        }
        // A schema's bounds are floats, and the server prints a whole one without its fraction.
        let whole = value
            .as_f64()
            .filter(|_| value.is_f64())
            .and_then(|it| it.to_string().parse::<i64>().ok());
        let text = whole.map_or_else(|| value.to_string(), |whole| whole.to_string());
        truncated(&one_line(&self.scrubber.scrub(&text)), LONGEST_VALUE)
    }
}

/// Whether the controller of this resource replaces its pods after such a change.
pub fn has_pod_restart(id: &ResourceId, old: &Value, new: &Value) -> bool {
    let rolls =
        id.group == "apps" && ["daemonsets", "deployments", "statefulsets"].contains(&&*id.plural);
    let is_rollout_stopped =
        new["spec"]["paused"] == true || new["spec"]["updateStrategy"]["type"] == "OnDelete";
    rolls && !is_rollout_stopped && !patch::same(&old["spec"]["template"], &new["spec"]["template"])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn lines(id: &ResourceId, old: Value, new: Value) -> Vec<String> {
        let secrecy = Secrecy::new(id, []);
        let found = changes(&old, &new, &secrecy, &Scrubber::default());
        let side = |value: Option<String>| value.unwrap_or("-".into());
        found
            .into_iter()
            .map(|it| format!("{} {} {}", it.path, side(it.old), side(it.new)))
            .collect()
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
        let (old, new) = (json!({"a": 5, "b": 1}), json!({"a": 3.0, "b": 1.5}));
        let shown = lines(&ResourceId::new("", "v1", "pods"), old, new).concat();
        assert!(shown.contains('3') && !shown.contains("3.0") && shown.contains("1.5"), "{shown}");
    }

    #[test]
    fn of_a_secret_only_the_keys_show() {
        let (old, new) = (
            json!({"data": {"a": "MQ==", "b": "Mg=="}}),
            json!({"data": {"a": "Mw==", "b": "Mg=="}, "stringData": {"c": "4"}}),
        );
        let expected = ["data.a [hidden] [hidden]", "stringData.c - [hidden]"];
        assert_eq!(lines(&ResourceId::new("", "v1", "secrets"), old, new), expected);
    }
}
