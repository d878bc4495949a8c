//! Makes a derived schema accept what its Rust type decodes, and store all of it.
//!
//! It tightens only with bounds. Those ratchet: a stored object that breaks one can still be edited
//! and deleted.

use serde_json::{Map, Value, json};

use super::PRESERVE;

/// The keywords that say what a value is. A schema with none of them stands for any JSON.
const DESCRIBING: [&str; 8] =
    ["type", "enum", "oneOf", "anyOf", "allOf", "$ref", PRESERVE, INT_OR_STRING];
const INT_OR_STRING: &str = "x-kubernetes-int-or-string";

/// Where a schema lies.
#[derive(Clone, Copy)]
struct Place<'a> {
    /// The field's name; `None` for a list's item or a map's value.
    field: Option<&'a str>,

    is_top_level: bool,
}

/// Corrects the schema of a whole custom resource.
pub fn make_exact(root: &mut Value) {
    let Some(Value::Object(members)) = root.get_mut("properties") else { return };
    for (name, schema) in members.iter_mut().filter(|(name, _)| *name != "metadata") {
        correct(schema, Place { field: Some(name), is_top_level: true });
    }
    // Each writer sends only its own part of a status, and the first may be a lone condition.
    if let Some(Value::Object(status)) = members.get_mut("status") {
        status.retain(|keyword, _| {
            !["required", "oneOf", "anyOf", "not"].contains(&keyword.as_str())
        });
    }
}

fn correct(schema: &mut Value, place: Place<'_>) {
    if *schema == true {
        *schema = json!({});
    }
    let Value::Object(keywords) = schema else { return };

    keep_free_form(keywords, place);
    bound_integer(keywords, place);
    refuse_list_for_format(keywords);
    allow_null_for_enum(keywords);
    let inner = Place { field: None, is_top_level: false };
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(fields)) => {
                for (name, field) in fields {
                    correct(field, Place { field: Some(name), ..inner });
                }
            }
            ("items" | "additionalProperties", value) => correct(value, inner),
            _ => {}
        }
    }
}

fn keep_free_form(keywords: &mut Map<String, Value>, place: Place<'_>) {
    let has = |keyword| keywords.contains_key(keyword);
    if !DESCRIBING.into_iter().any(has) {
        keywords.extend([(PRESERVE.into(), true.into()), ("nullable".into(), true.into())]);
    } else if keywords.get("additionalProperties").is_some_and(|values| *values == true) {
        // The server would keep the keys, and prune all below them.
        keywords.remove("additionalProperties");
        keywords.insert(PRESERVE.into(), true.into());
    } else if keywords.get("type").is_some_and(|kind| kind == "object")
        && !["properties", "additionalProperties", "patternProperties"].into_iter().any(has)
        && !place.is_top_level
    {
        // This is how k8s-openapi describes `RawExtension` and `FieldsV1`.
        keywords.insert(PRESERVE.into(), true.into());
    }
}

/// The server ignores an integer's `format`. It refuses what does not fit an `i64` by itself.
fn bound_integer(keywords: &mut Map<String, Value>, place: Place<'_>) {
    let (least, most): (i64, i64) = match keywords.get("format").and_then(Value::as_str) {
        Some("uint32") => (0, u32::MAX.into()),
        Some("int32") => (i32::MIN.into(), i32::MAX.into()),
        _ if is_int_or_string(keywords, place) => (i32::MIN.into(), i32::MAX.into()),
        _ => return,
    };
    keywords.entry("minimum").or_insert(least.into());
    keywords.entry("maximum").or_insert(most.into());
}

/// A `Quantity` has the same schema but no limit. Only the type's description or Kubernetes' own
/// field names tell the two apart.
fn is_int_or_string(keywords: &Map<String, Value>, place: Place<'_>) -> bool {
    let description = keywords.get("description").and_then(Value::as_str).unwrap_or_default();
    let is_known = |field: &str| {
        field.ends_with("Port")
            || ["port", "maxSurge", "maxUnavailable", "minAvailable"].contains(&field)
    };
    keywords.contains_key(INT_OR_STRING)
        && (description.starts_with("IntOrString ") || place.field.is_some_and(is_known))
}

/// The server takes any list for a string that has a `format`. No list meets these bounds.
fn refuse_list_for_format(keywords: &mut Map<String, Value>) {
    if keywords.contains_key("format") && keywords.get("type").is_some_and(|kind| kind == "string")
    {
        keywords.extend([("minItems".into(), 1.into()), ("maxItems".into(), 0.into())]);
    }
}

/// The server refuses a null beside an `enum`, even one that lists it, but does not try `allOf` on
/// a null.
fn allow_null_for_enum(keywords: &mut Map<String, Value>) {
    if keywords.get("nullable").is_some_and(|nullable| *nullable == true)
        && let Some(Value::Array(mut values)) = keywords.remove("enum")
    {
        values.retain(|value| !value.is_null());
        if let Value::Array(rules) = keywords.entry("allOf").or_insert(json!([])) {
            rules.push(json!({"enum": values}));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn corrected(field: Value) -> Value {
        let mut root =
            json!({"properties": {"spec": {"type": "object", "properties": {"x": field}}}});
        make_exact(&mut root);
        root["properties"]["spec"]["properties"]["x"].take()
    }

    #[test]
    fn a_range_of_the_users_is_left_as_it_is() {
        let bounded = corrected(json!({"type": "integer", "format": "int32", "maximum": 5}));
        assert_eq!((&bounded["minimum"], &bounded["maximum"]), (&json!(i32::MIN), &json!(5)));
    }

    #[test]
    fn an_optional_enum_keeps_its_values_where_a_null_passes_them() {
        assert_eq!(
            corrected(json!({"type": "string", "enum": ["a", null], "nullable": true})),
            json!({"type": "string", "allOf": [{"enum": ["a"]}], "nullable": true})
        );
    }
}
