//! Finds the fields of a stored object that a new schema would drop or refuse. The command `plan`
//! shows them before the new CRD is installed.
//!
//! The API server cannot be asked, because it checks objects only against the CRD that is
//! installed. So its simple rules are repeated here: unknown fields, `required`, `type`, `enum` and
//! the bounds. Patterns, formats and CEL rules are not checked.

use serde_json::{Map, Value};

use crate::{json::patch, schema::PRESERVE};

/// A field of an object that does not fit a schema.
///
/// The first value of each variant is the field's path. The path has `[]` for any item of a list
/// and `*` for any key of a map, so that the same misfit in many objects reads the same.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Misfit {
    /// The schema does not name the field, so the API server prunes it.
    Lost(String),
    /// The field breaks the rule with this keyword, such as `maximum`.
    Invalid(String, &'static str),
}

/// The fields of a whole custom resource that `schema` would drop or refuse: sorted, and each once.
pub fn misfits(schema: &Value, object: &Value) -> Vec<Misfit> {
    let mut found = Vec::new();
    check(schema, object, "", &mut found);
    found.sort();
    found.dedup();
    found
}

/// The paths of the fields that the schema `wanted` names, and that the server would prune under
/// the schema `installed`. Both are schemas of a whole custom resource.
pub fn lost_fields(installed: &Value, wanted: &Value) -> Vec<String> {
    let mut paths = Vec::new();
    for misfit in misfits(installed, &with_every_field(wanted)) {
        if let Misfit::Lost(path) = misfit {
            paths.push(path);
        }
    }
    paths
}

/// A value that has each field that `schema` names. Its lists and maps are large enough for their
/// lower bounds, so that [`check`] looks inside them. The other values need not be valid.
fn with_every_field(schema: &Value) -> Value {
    if schema["items"].is_object() {
        let item = with_every_field(&schema["items"]);
        return vec![item; least_size(&schema["minItems"])].into();
    }
    if schema["additionalProperties"].is_object() {
        let value = with_every_field(&schema["additionalProperties"]);
        let keys = 0..least_size(&schema["minProperties"]);
        return keys.map(|key| (format!("<key {key}>"), value.clone())).collect();
    }
    match schema["properties"].as_object() {
        Some(fields) => {
            fields.iter().map(|(name, field)| (name, with_every_field(field))).collect()
        }
        None => true.into(),
    }
}

/// How many elements `with_every_field` puts into a list or a map: the schema's lower `bound`, but
/// from 1 to 16.
fn least_size(bound: &Value) -> usize {
    bound.as_u64().unwrap_or(1).clamp(1, 16) as usize
}

/// Checks `value`, which is at `path`, and all that is inside it.
fn check(schema: &Value, value: &Value, path: &str, found: &mut Vec<Misfit>) {
    // Where the schema allows no null, the server drops the null without an error, and no data is
    // lost. `check_required` reports a null in a required field.
    if value.is_null() {
        return;
    }
    if let Some(keyword) = broken_rule(schema, value) {
        found.push(Misfit::Invalid(path.into(), keyword));
    }
    // Look inside the value even if it is invalid. The server still prunes such a value: a map
    // where the schema wants a string loses all its fields.
    match value {
        Value::Array(items) if schema["items"].is_object() || schema[PRESERVE] != true => {
            for item in items {
                check(&schema["items"], item, &format!("{path}[]"), found);
            }
        }
        Value::Object(fields) => {
            check_fields(schema, fields, path, found);
            check_required(schema, value, path, found);
        }
        _ => {}
    }
}

fn check_fields(schema: &Value, fields: &Map<String, Value>, path: &str, found: &mut Vec<Misfit>) {
    let is_whole_resource = path.is_empty() || schema["x-kubernetes-embedded-resource"] == true;
    let schema_of_other_keys = &schema["additionalProperties"];
    let stores_unknown_fields = *schema_of_other_keys == true || schema[PRESERVE] == true;
    for (name, value) in fields {
        // Every resource has these fields, whatever its schema says.
        if is_whole_resource && ["apiVersion", "kind", "metadata"].contains(&name.as_str()) {
            continue;
        }
        let field_schema = &schema["properties"][name];
        if field_schema.is_object() {
            check(field_schema, value, &path_below(path, name), found);
        } else if schema_of_other_keys.is_object() {
            check(schema_of_other_keys, value, &path_below(path, "*"), found);
        } else if !stores_unknown_fields && !value.is_null() {
            found.push(Misfit::Lost(path_below(path, name)));
        }
    }
}

fn check_required(schema: &Value, map: &Value, path: &str, found: &mut Vec<Misfit>) {
    for name in patch::items(&schema["required"]).iter().filter_map(Value::as_str) {
        // The server fills in a default before it checks what is required.
        let has_default = schema["properties"][name].get("default").is_some();
        if map[name].is_null() && !has_default {
            found.push(Misfit::Invalid(path_below(path, name), "required"));
        }
    }
}

fn path_below(path: &str, key: &str) -> String {
    if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") }
}

/// The keyword of the first rule that `value` itself breaks. What is inside `value` is not checked.
fn broken_rule(schema: &Value, value: &Value) -> Option<&'static str> {
    if !has_right_type(schema, value) {
        return Some("type");
    }
    if let Value::Array(allowed) = &schema["enum"]
        && !allowed.iter().any(|choice| patch::same(choice, value))
    {
        return Some("enum");
    }
    broken_bound(schema, value)
}

fn has_right_type(schema: &Value, value: &Value) -> bool {
    match schema["type"].as_str() {
        Some("array") => value.is_array(),
        Some("boolean") => value.is_boolean(),
        Some("integer") => value.as_f64().is_some_and(|number| number.fract() == 0.0),
        Some("number") => value.is_number(),
        Some("object") => value.is_object(),
        Some("string") => value.is_string(),
        _ => true,
    }
}

/// The keyword of the bound that `value` is outside of. Each type has its own pair of keywords.
fn broken_bound(schema: &Value, value: &Value) -> Option<&'static str> {
    let (size, lower_keyword, upper_keyword) = match value {
        Value::Number(number) => (number.as_f64()?, "minimum", "maximum"),
        Value::String(text) => (text.chars().count() as f64, "minLength", "maxLength"),
        Value::Array(items) => (items.len() as f64, "minItems", "maxItems"),
        Value::Object(members) => (members.len() as f64, "minProperties", "maxProperties"),
        Value::Null | Value::Bool(_) => return None,
    };
    if let Some(lower) = schema[lower_keyword].as_f64()
        && (size < lower || (size == lower && schema["exclusiveMinimum"] == true))
    {
        return Some(lower_keyword);
    }
    if let Some(upper) = schema[upper_keyword].as_f64()
        && (size > upper || (size == upper && schema["exclusiveMaximum"] == true))
    {
        return Some(upper_keyword);
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_is_lost_unless_the_installed_schema_names_it_or_keeps_unknown_fields() {
        let lost = |installed: Value, wanted: Value| {
            let [installed, wanted] =
                [installed, wanted].map(|it| json!({"properties": {"spec": it}}));
            lost_fields(&installed, &wanted)
        };
        let old = json!({"type": "object", "properties": {"a": {"type": "string"}}});
        let new = json!({"type": "object", "properties": {"a": {}, "b": {"type": "integer"}}});
        assert_eq!(lost(old.clone(), new.clone()), ["spec.b"]);
        assert!(lost(new.clone(), old.clone()).is_empty());
        assert!(lost(json!({PRESERVE: true}), new.clone()).is_empty());
        let [old_list, new_list] = [&old, &new].map(|item| json!({"items": item, "minItems": 2}));
        assert_eq!(lost(old_list, new_list), ["spec[].b"]);
        let [old_map, new_map] = [&old, &new].map(|value| json!({"additionalProperties": value}));
        assert_eq!(lost(old_map, new_map), ["spec.*.b"]);
    }

    fn invalid(path: &str, keyword: &'static str) -> Misfit {
        Misfit::Invalid(path.into(), keyword)
    }

    #[test]
    fn a_field_is_lost_or_invalid() {
        let item =
            json!({"type": "object", "properties": {"port": {"type": "integer", "maximum": 9}}});
        let properties = json!({
            "ports": {"type": "array", "items": item},
            "free": {PRESERVE: true},
            "size": {"default": 1},
            "mode": {"enum": ["a"]},
        });
        let spec =
            json!({"type": "object", "properties": properties, "required": ["size", "zone"]});
        let spec_of_object = json!({
            "ports": [{"port": 10, "name": "a"}, {"name": "b"}],
            "free": {"a": 1},
            "mode": "b",
            "gone": null,
        });
        let found = misfits(
            &json!({"properties": {"spec": spec}}),
            &json!({"metadata": {"name": "a"}, "spec": spec_of_object}),
        );
        let lost = Misfit::Lost("spec.ports[].name".into());
        assert_eq!(
            found,
            [
                lost,
                invalid("spec.mode", "enum"),
                invalid("spec.ports[].port", "maximum"),
                invalid("spec.zone", "required")
            ]
        );
    }
}
