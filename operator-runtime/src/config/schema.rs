//! Checks offline that a derived schema is valid for a CRD, and says what to change if it is not.

use operator_core::syntax::nearest::nearest;
use serde_json::Value;

const ESCAPE: &str = "or give the field a schema with `#[schemars(schema_with = \"..\")]`";

const FOLD: &str = "put `#[schemars(transform = operator_runtime::structural_enum)]` on the enum";

/// kube panics on enums whose variants it cannot fold into one schema.
pub(crate) fn explain_panic(panic: &str) -> String {
    match panic.split_once("Property \"").and_then(|(_, rest)| rest.split_once('"')) {
        Some((name, _)) => format!(
            "the variants of an enum in it disagree about `{name}`, as with `#[serde(tag = \
             \"..\")]`; {FOLD}, {ESCAPE}"
        ),
        None => format!(
            "an enum in it mixes variants of different JSON types, such as some with fields and \
             some without; {FOLD}, {ESCAPE}"
        ),
    }
}

/// Checks the rules for a structural schema that derived types can break.
pub(crate) fn check(schema: &Value, at: &str) -> Result<(), String> {
    if !schema.is_object() {
        return Ok(());
    }
    let is_set = |key: &str| schema[key] == true;
    let free_form =
        is_set("x-kubernetes-preserve-unknown-fields") || is_set("x-kubernetes-int-or-string");
    let mut variants =
        ["anyOf", "oneOf", "allOf"].into_iter().flat_map(|key| schema[key].as_array()).flatten();
    let limits_other_keys =
        !schema["additionalProperties"].is_null() && !is_set("additionalProperties");
    let problem = if let Some(reference) = schema["$ref"].as_str() {
        let name = reference.rsplit('/').next().unwrap_or(reference);
        &format!("`{name}` is recursive, and a CRD cannot be; limit its depth")
    } else if !is_set("x-kubernetes-int-or-string")
        && variants.any(|variant| variant.get("type").is_some())
    {
        &format!("the variants of an enum have different JSON types; {FOLD}")
    } else if !schema["type"].is_string() && !free_form {
        &format!("it has no single JSON type; use a concrete type, {FOLD} if it is one")
    } else if schema.get("patternProperties").is_some() {
        "a map in a CRD has strings as its keys; use `String`"
    } else if is_set("uniqueItems") {
        "a CRD cannot ask for unique items; use a `Vec`"
    } else if schema["items"].is_array() || (schema["type"] == "array" && schema["items"].is_null())
    {
        "a CRD cannot describe a tuple; use a struct"
    } else if limits_other_keys && schema.get("properties").is_some() {
        "a struct cannot also be a map or deny unknown fields; remove `flatten` or \
         `deny_unknown_fields`"
    } else {
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            check(property, format!("{at}.{name}").trim_start_matches('.'))?;
        }
        check(&schema["items"], &format!("{at}[]"))?;
        return check(&schema["additionalProperties"], &format!("{at}.*"));
    };
    Err(format!("at {at}, {problem}, {ESCAPE}"))
}

/// Says why no object with this schema can have a field at `keys`.
pub(crate) fn rules_out(schema: &Value, keys: &[String]) -> Option<String> {
    if schema["type"] == "array" {
        return rules_out(&schema["items"], keys);
    }
    let (key, rest) = keys.split_first()?;
    if let Some(inner) = schema["properties"].get(key).or(schema.get("additionalProperties")) {
        return rules_out(inner, rest);
    }
    let keeps_unknown = schema["x-kubernetes-preserve-unknown-fields"] == true;
    let known = schema["properties"].as_object().filter(|_| !keeps_unknown)?;
    let hint = nearest(key, known.keys().map(String::as_str))
        .map(|near| format!("; the nearest is `{near}`"));
    Some(format!("has no `{key}`{}", hint.unwrap_or_default()))
}
