//! Looks up a field's path in an OpenAPI schema, to catch a `field` or `sensitive` that is
//! misspelt, or that misses an alias.

use operator_core::{
    schema::{aliases, main_name},
    syntax::{nearest::nearest, path::FieldPath},
};
use serde_json::Value;

/// Says why no object with this schema can have a field at `keys`, in words that follow "the
/// schema". Returns `None` if the schema has the field, or does not say which fields there are.
pub(crate) fn rules_out(schema: &Value, keys: &[String]) -> Option<String> {
    // A path has no key for a position in a list, so the next key is a field of the list's items.
    if schema["type"] == "array" {
        return rules_out(&schema["items"], keys);
    }
    let (key, rest) = keys.split_first()?;
    if let Some(field) = schema["properties"].get(key) {
        return rules_out(field, rest);
    }
    // A map can have any key.
    if let Some(values) = schema.get("additionalProperties") {
        return rules_out(values, rest);
    }
    if schema["x-kubernetes-preserve-unknown-fields"] == true {
        return None;
    }
    let known = schema["properties"].as_object()?;
    match nearest(key, known.keys().map(String::as_str)) {
        Some(near) => Some(format!("has no `{key}`; the nearest is `{near}`")),
        None => Some(format!("has no `{key}`")),
    }
}

/// The paths under which an object can also have the field at `keys`, because one of those keys has
/// an alias.
pub(super) fn other_names(mut schema: &Value, keys: &[String]) -> Vec<FieldPath> {
    let mut paths = Vec::new();
    for (depth, key) in keys.iter().enumerate() {
        while schema["type"] == "array" {
            schema = &schema["items"];
        }
        let main_name = main_name(schema, key);
        let its_aliases =
            aliases(schema).filter(|(_, main)| *main == main_name).map(|(alias, _)| alias);
        for name in its_aliases.chain([main_name]).filter(|name| name != key) {
            let mut renamed = keys.to_vec();
            renamed[depth] = name.into();
            paths.push(FieldPath::of(renamed));
        }
        schema = schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]);
    }
    paths
}
