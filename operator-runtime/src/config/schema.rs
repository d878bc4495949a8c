//! Looks up a field's path in an OpenAPI schema, to catch a misspelt `field` or `sensitive`.

use operator_core::syntax::nearest::nearest;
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
