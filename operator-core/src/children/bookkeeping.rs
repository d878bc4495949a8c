//! Keeps what operators and kubectl write for themselves out of children.
//!
//! A parent's record changes with each edit. In a pod template, it would restart the pods each
//! time.

use serde_json::{Value, json};

use crate::{
    json::patch,
    name::{MARK_ANNOTATION, PARENT_LABEL},
    object::Object,
    stored::mark::Mark,
};

/// Whether this label is some operator's. [`strip`] leaves these, since they never change and a
/// selector may need them.
pub fn is_label(key: &str) -> bool {
    key.split_once('/').is_some_and(|(_, name)| name == PARENT_LABEL)
}

/// Whether this annotation of `object` is some operator's bookkeeping, or kubectl's.
pub fn is_annotation(object: &Object, key: &str, value: &Value) -> bool {
    let value = value.as_str().unwrap_or_default();
    let is_mark = || {
        key.split_once('/').is_some_and(|(_, name)| name == MARK_ANNOTATION)
            && Mark::parse(value).is_some()
    };
    object.is_tool_annotation(key, value) || is_mark()
}

fn annotations_in(metadata: &Value) -> Vec<String> {
    let annotations = &metadata["annotations"];
    if !annotations.is_object() {
        return Vec::new();
    }
    let object = Object::from(json!({"metadata": {"annotations": annotations}}));
    let found =
        patch::members(annotations).filter(|(key, value)| is_annotation(&object, key, value));
    found.map(|(key, _)| key.clone()).collect()
}

/// Removes bookkeeping annotations from an object's metadata, and from that of the templates in it.
pub fn strip(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(strip),
        Value::Object(members) => {
            for (key, member) in members {
                let found = if key == "metadata" { annotations_in(member) } else { Vec::new() };
                if let Some(annotations) =
                    member.get_mut("annotations").and_then(Value::as_object_mut)
                {
                    annotations.retain(|key, _| !found.contains(key));
                }

                strip(member);
            }
        }
        _ => {}
    }
}

/// Copies the bookkeeping that is already in `live`'s templates to `wanted`, since taking it out
/// would restart pods. Annotations are copied only for templates, named by JSON pointer, that
/// `is_unchanged` accepts. Returns those templates.
pub fn carry(wanted: &mut Value, live: &Value, is_unchanged: &dyn Fn(&str) -> bool) -> Vec<String> {
    let mut carried = Vec::new();
    if let Some(spec) = wanted.get_mut("spec") {
        carry_below(spec, &live["spec"], "/spec", is_unchanged, &mut carried);
    }
    carried
}

fn carry_below(
    wanted: &mut Value,
    live: &Value,
    at: &str,
    is_unchanged: &dyn Fn(&str) -> bool,
    carried: &mut Vec<String>,
) {
    let found = annotations_in(&live["metadata"]);
    if !found.is_empty() && wanted.is_object() && is_unchanged(at) {
        let annotations: Value = found
            .into_iter()
            .map(|key| (key.clone(), live["metadata"]["annotations"][key].clone()))
            .collect();
        patch::merge(wanted, &json!({"metadata": {"annotations": annotations}}));
        carried.push(at.into());
    }
    match wanted {
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                carry_below(item, &live[index], &format!("{at}/{index}"), is_unchanged, carried);
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                let escaped = key.replace('~', "~0").replace('/', "~1");
                carry_below(member, &live[key], &format!("{at}/{escaped}"), is_unchanged, carried);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(record: Option<&str>) -> Value {
        let mut value = json!({"spec": {"template": {"metadata": {
            "labels": {"app": "db", "op.io/parent-uid": "u"},
            "annotations": {"team": "a", "dns.io/record": "A", "op.io/record": record},
        }}}});
        patch::drop_nulls(&mut value);
        value
    }

    #[test]
    fn bookkeeping_goes_at_any_depth_and_users_keys_and_labels_stay() {
        let mut wanted = template(Some("{\"v\":1}"));
        strip(&mut wanted);
        assert_eq!(wanted, template(None));
    }

    #[test]
    fn what_a_live_template_has_stays_until_that_template_changes() {
        let (live, mut wanted) = (template(Some("{\"v\":1}")), template(None));
        assert_eq!(carry(&mut wanted.clone(), &live, &|_| false), [""; 0]);
        assert_eq!(carry(&mut wanted, &live, &|_| true), ["/spec/template"]);
        assert_eq!(wanted, live);
    }
}
