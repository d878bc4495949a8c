//! Applies the patch that the author of a spec gives for a pod template.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde_json::{Map, Value, json};

use super::strategic_merge::{self, below};
use crate::json::patch;

/// How many items the lists of a patch may have together. Merging two lists takes time by the product
/// of their lengths.
const MAX_ITEMS: usize = 1000;

/// The patched template, or what is wrong with the patch.
pub fn apply(
    template: &PodTemplateSpec,
    patch: &Map<String, Value>,
) -> Result<PodTemplateSpec, String> {
    if patch.values().map(count_items).sum::<usize>() > MAX_ITEMS {
        return Err(format!("its lists have more than {MAX_ITEMS} items"));
    }
    let before = serde_json::to_value(template).map_err(|error| error.to_string())?;
    let mut merged = before.as_object().cloned().unwrap_or_default();
    strategic_merge::merge(&mut merged, patch)?;
    let merged = Value::Object(merged);

    // The template does not say which of its labels a StatefulSet or a Service selects by.
    for (key, value) in patch::members(&before["metadata"]["labels"]) {
        if merged["metadata"]["labels"][key] != *value {
            return Err(format!(
                "the label {key} is the operator's, and a selector may need it; add labels of \
                 your own instead"
            ));
        }
    }
    // The decoder's own message would quote the value, which may be a password in `env`.
    let patched: PodTemplateSpec = serde_path_to_error::deserialize(&merged).map_err(|error| {
        format!("{} has the wrong type, or lacks a required field", error.path())
    })?;
    let known = serde_json::to_value(&patched).map_err(|error| error.to_string())?;
    if let Some(path) = unknown_field(&merged, &known, "") {
        return Err(format!(
            "{path} is not a field of a pod template, in the Kubernetes version that this operator \
             is built for"
        ));
    }
    // A misspelt name adds a container. A StatefulSet takes that, and then can make no pod.
    let names: Vec<_> = containers(&before).map(|container| &container["name"]).collect();
    let mut added = containers(&merged).filter(|container| !names.contains(&&container["name"]));
    if let Some(container) = added.find(|container| container["image"].is_null()) {
        return Err(format!(
            "it adds the container {} with no image; to change a container, name one of {}",
            container["name"],
            json!(names)
        ));
    }
    Ok(patched)
}

fn containers(template: &Value) -> impl Iterator<Item = &Value> {
    ["containers", "initContainers"]
        .into_iter()
        .flat_map(|list| patch::items(&template["spec"][list]))
}

fn count_items(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.len() + items.iter().map(count_items).sum::<usize>(),
        Value::Object(members) => members.values().map(count_items).sum(),
        _ => 0,
    }
}

/// The path of a field that `given` has, and that decoding has dropped from `known`.
fn unknown_field(given: &Value, known: &Value, path: &str) -> Option<String> {
    match given {
        Value::Object(members) => members.iter().find_map(|(key, member)| match known.get(key) {
            Some(known) => unknown_field(member, known, &below(path, key)),
            None if member.is_null() => None,
            None => Some(below(path, key)),
        }),
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            unknown_field(item, &known[index], &format!("{path}[{index}]"))
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_patch_is_refused_with_its_field_and_without_its_values() {
        let template = json!({
            "metadata": {"labels": {"app": "db"}},
            "spec": {"containers": [{"name": "db", "env": [{"name": "A"}]}]},
        });
        let template = serde_json::from_value(template).unwrap();
        let container = |fields: Value| json!({"spec": {"containers": [fields]}});
        for (patch, says) in [
            (json!({"spec": {"nodeSelectr": {"a": "b"}}}), "spec.nodeSelectr is not a field"),
            (json!({"containers": []}), "containers is not a field"),
            (
                container(json!({"name": "new", "imag": "hunter2"})),
                "spec.containers[0].imag is not",
            ),
            (
                container(json!({"name": "db", "args": "hunter2"})),
                "containers[0].args has the wrong",
            ),
            (container(json!({"image": "hunter2"})), "an item of spec.containers has no `name`"),
            (
                container(json!({"name": "bd"})),
                r#""bd" with no image; to change a container, name"#,
            ),
            (container(json!("hunter2")), "has no `name`"),
            (container(json!({"name": "db", "$patch": "merge"})), "must be `replace` or `delete`"),
            (json!({"spec": {"$retainKeys": [], "hostname": "a"}}), "spec.hostname is set, but"),
            (json!({"metadata": {"labels": {"app": "other"}}}), "the label app"),
            (json!({"metadata": {"labels": {"app": null}}}), "the label app"),
            (json!({"metadata": null}), "the label app"),
            (json!({"metadata": 1}), "the label app"),
            (json!({"spec": {"containers": vec![vec![1; 40]; 40]}}), "more than 1000 items"),
        ] {
            let error = apply(&template, patch.as_object().unwrap()).unwrap_err();
            assert!(error.contains(says) && !error.contains("hunter2"), "{patch}: {error}");
        }
    }
}
