//! A desired object with the values that admission gives it.
//!
//! Say a webhook mirrors the image of each new Job. The Job's template is immutable, so every later
//! apply of the desired object is refused, even one that only adds a label. The way out is to apply
//! the refused fields with their admitted values. Those come from the live child if the desired
//! body is unchanged, and else from a dry run that creates the desired object under another name.

use serde_json::Value;

use super::{LiveChild, field_set::is_leaf};
use crate::{failure::Failure, json};

const PROBE_SUFFIX: &str = "-dry-run";

/// With the suffix, it fits the 52 bytes of a StatefulSet's name.
const LONGEST_PROBE_PREFIX: usize = 44;

/// The name for the dry run. Under the child's own name the server would only say that it is taken.
pub fn probe_name(name: &str) -> String {
    let prefix: String = name.chars().take(LONGEST_PROBE_PREFIX).collect();
    format!("{}{PROBE_SUFFIX}", prefix.trim_end_matches(['.', '-']))
}

/// Gives the fields of `body` that `refusal` names the values that they have in `source`, as far as
/// our apply owns them there. A field that another writer has taken keeps its desired value.
pub fn substitute(body: &mut Value, source: &LiveChild, refusal: &Failure) {
    let Some(ours) = source.our_fields() else { return };
    for field in refusal.invalid_fields() {
        // Past an index, as in `spec.ports[0].port`, the whole list is taken.
        let path = field.split('[').next().unwrap_or(field);
        if path.starts_with("metadata") {
            continue;
        }
        let pointer: String = path.split('.').flat_map(|key| ["/", key]).collect();
        let set_pointer: String = path.split('.').flat_map(|key| ["/f:", key]).collect();
        if let Some(desired) = body.pointer_mut(&pointer)
            && let Some(set) = ours.pointer(&set_pointer)
            && let Some(admitted) = source.object.value().pointer(&pointer)
        {
            take_values(desired, set, admitted);
        }
    }
}

/// `set` is the part of our field set, and `admitted` the part of the source, at `desired`.
fn take_values(desired: &mut Value, set: &Value, admitted: &Value) {
    if is_leaf(set) {
        // An empty map is a leaf too, and what the source has in it is others' or a default.
        if desired.as_object().is_none_or(|members| !members.is_empty()) {
            desired.clone_from(admitted);
        }
        return;
    }
    match desired {
        Value::Object(members) => members.retain(|key, member| {
            let Some(below) = set.get(format!("f:{key}")) else { return true };
            match admitted.get(key) {
                Some(admitted) => {
                    take_values(member, below, admitted);
                    true
                }
                // The server stores no `false` or `0`. Any other value was removed by admission.
                None => json::patch::is_zero(member),
            }
        }),
        Value::Array(items) => take_items(items, set, admitted),
        _ => {}
    }
}

fn take_items(items: &mut [Value], set: &Value, admitted: &Value) {
    let admitted_items = admitted.as_array().map_or(&[][..], Vec::as_slice);
    for (name, below) in json::patch::members(set) {
        let Some(keys) = name.strip_prefix("k:").and_then(json::parse) else { continue };
        // A desired item may leave a key to its default.
        let has_keys = |item: &Value| {
            json::patch::members(&keys).all(|(key, value)| item.get(key).is_none_or(|v| v == value))
        };
        if let Some(item) = items.iter_mut().find(|item| has_keys(item))
            && let Some(admitted) = admitted_items.iter().find(|item| has_keys(item))
        {
            take_values(item, below, admitted);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_is_still_ours_gets_its_admitted_value_and_what_was_taken_gets_the_desired_one() {
        let mut desired = json!({
            "nodeSelector": {"a": "1"},
            "hostNetwork": false,
            "containers": [{"name": "main", "image": "app", "args": ["x"], "resources": {}}],
        });
        let container = json!({"f:name": {}, "f:args": {}, "f:resources": {}});
        let set = json!({
            "f:nodeSelector": {},
            "f:hostNetwork": {},
            "f:containers": {r#"k:{"name":"main"}"#: container},
        });
        let main = json!({"name": "main", "image": "edited", "args": ["y"], "resources": {"a": 1}});
        let live = json!({
            "nodeSelector": {"a": "1", "zone": "z"},
            "nodeName": "n",
            "containers": [{"name": "sidecar"}, main],
        });
        take_values(&mut desired, &set, &live);
        let expected = json!({
            "nodeSelector": {"a": "1", "zone": "z"},
            "hostNetwork": false,
            "containers": [{"name": "main", "image": "app", "args": ["y"], "resources": {}}],
        });
        assert_eq!(desired, expected);
    }
}
