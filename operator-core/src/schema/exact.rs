//! Corrects a schema that was derived from a Rust type, so that the API server accepts and stores
//! the same values as the type does. It is applied to each CRD that the operator generates.
//!
//! With the derived schema, the server would accept some objects that the type cannot decode, such
//! as one with 2^40 in a `u32`. It would also refuse or prune some values that the type accepts,
//! such as the contents of a `serde_json::Value`. Each function below repairs one such case.
//!
//! Where the schema must become stricter, only bounds such as `maximum` are added. The server
//! *ratchets* bounds: it checks them only on values that change. So a stored object that breaks a
//! new bound can still be edited and deleted.

use serde_json::{Map, Value, json};

use super::PRESERVE;

const INT_OR_STRING: &str = "x-kubernetes-int-or-string";
/// The keywords that say what a value is. A schema with none of them stands for any JSON.
const TYPE_KEYWORDS: [&str; 8] =
    ["type", "enum", "oneOf", "anyOf", "allOf", "$ref", PRESERVE, INT_OR_STRING];
/// The keywords that describe the fields of a map.
const FIELD_KEYWORDS: [&str; 3] = ["properties", "additionalProperties", "patternProperties"];
/// The keywords by which a schema can insist that some field is present.
const REQUIRING_KEYWORDS: [&str; 4] = ["required", "oneOf", "anyOf", "not"];

/// The keywords of one schema, such as `type` and `properties`.
type Keywords = Map<String, Value>;

/// What a schema describes.
#[derive(Clone, Copy)]
enum Place<'a> {
    /// A field at the top of the object, such as `spec`.
    TopLevelField(&'a str),
    NestedField(&'a str),
    /// The items of a list, or the values of a map.
    Element,
}

/// Corrects the schema of a whole custom resource, which is a CRD's `openAPIV3Schema`.
pub fn make_exact(root: &mut Value) {
    let Some(Value::Object(fields)) = root.get_mut("properties") else { return };
    for (name, schema) in fields.iter_mut() {
        // The schema of `metadata` is the API server's own.
        if name != "metadata" {
            correct(schema, Place::TopLevelField(name));
        }
    }
    // No field of the status can be required. Each writer sends only its own part of the status,
    // and the first write may be a lone condition.
    if let Some(Value::Object(status)) = fields.get_mut("status") {
        status.retain(|keyword, _| !REQUIRING_KEYWORDS.contains(&keyword.as_str()));
        // `add_aliases` requires a field with aliases through an `anyOf` of its names, so those
        // rules must go too.
        if let Some(Value::Array(rules)) = status.get_mut("allOf") {
            rules.retain(|rule| rule.get("anyOf").is_none());
        }
    }
}

/// Corrects `schema`, and then the schemas inside it.
fn correct(schema: &mut Value, place: Place<'_>) {
    // JSON Schema writes "any value" as `true`, but a CRD needs a map.
    if *schema == true {
        *schema = json!({});
    }
    let Value::Object(keywords) = schema else { return };

    preserve_free_form_json(keywords, place);
    bound_integer(keywords, place);
    refuse_list_for_format(keywords);
    allow_null_for_enum(keywords);

    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("properties", Value::Object(fields)) => {
                for (name, field) in fields {
                    correct(field, Place::NestedField(name));
                }
            }
            ("items" | "additionalProperties", element) => correct(element, Place::Element),
            _ => {}
        }
    }
}

/// Stops the server from pruning the contents of a field that may contain any JSON.
fn preserve_free_form_json(keywords: &mut Keywords, place: Place<'_>) {
    if !has_any(keywords, &TYPE_KEYWORDS) {
        // Any value, such as a `serde_json::Value`.
        keywords.insert(PRESERVE.into(), true.into());
        keywords.insert("nullable".into(), true.into());
    } else if keywords.get("additionalProperties") == Some(&Value::Bool(true)) {
        // A map of any values. The server would store the keys, and prune all that is below them.
        keywords.remove("additionalProperties");
        keywords.insert(PRESERVE.into(), true.into());
    } else if has_type(keywords, "object")
        && !has_any(keywords, &FIELD_KEYWORDS)
        && !matches!(place, Place::TopLevelField(_))
    {
        // An object with no declared fields is how k8s-openapi describes `RawExtension` and
        // `FieldsV1`, which may contain any JSON. The top level is the exception: there, such a
        // schema is a spec or a status that really has no fields.
        keywords.insert(PRESERVE.into(), true.into());
    }
}

/// Gives a 32-bit integer the bounds of its type, because the server ignores an integer's `format`.
/// The server does refuse a number that does not fit an `i64`. The user's own bounds stay.
fn bound_integer(keywords: &mut Keywords, place: Place<'_>) {
    let format = keywords.get("format").and_then(Value::as_str);
    let range = if format == Some("uint32") {
        0..=i64::from(u32::MAX)
    } else if format == Some("int32") || is_int_or_string(keywords, place) {
        i64::from(i32::MIN)..=i64::from(i32::MAX)
    } else {
        return;
    };
    keywords.entry("minimum").or_insert(json!(range.start()));
    keywords.entry("maximum").or_insert(json!(range.end()));
}

/// Whether this is Kubernetes' `IntOrString`, whose number is an `i32`. A `Quantity` has the same
/// schema but no limit. Only the type's description, or a well-known field name, tells them apart.
fn is_int_or_string(keywords: &Keywords, place: Place<'_>) -> bool {
    if !keywords.contains_key(INT_OR_STRING) {
        return false;
    }
    let description = keywords.get("description").and_then(Value::as_str);
    if description.is_some_and(|text| text.starts_with("IntOrString ")) {
        return true;
    }
    match place {
        Place::TopLevelField(name) | Place::NestedField(name) => {
            name.ends_with("Port")
                || ["port", "maxSurge", "maxUnavailable", "minAvailable"].contains(&name)
        }
        Place::Element => false,
    }
}

/// Makes the server refuse a list in the place of a string that has a `format`, such as a date. The
/// server would otherwise accept any list there. `minItems` and `maxItems` apply only to lists, and
/// no list has both at least one item and at most none.
fn refuse_list_for_format(keywords: &mut Keywords) {
    if keywords.contains_key("format") && has_type(keywords, "string") {
        keywords.insert("minItems".into(), 1.into());
        keywords.insert("maxItems".into(), 0.into());
    }
}

/// Lets an `Option` of an enum be null. The server refuses a null if the schema has an `enum`, even
/// one that lists null. It does not check a null against `allOf`, so the `enum` is moved there.
fn allow_null_for_enum(keywords: &mut Keywords) {
    if keywords.get("nullable") != Some(&Value::Bool(true)) {
        return;
    }
    let Some(Value::Array(mut values)) = keywords.remove("enum") else { return };
    values.retain(|value| !value.is_null());
    if let Value::Array(rules) = keywords.entry("allOf").or_insert(json!([])) {
        rules.push(json!({"enum": values}));
    }
}

fn has_any(keywords: &Keywords, wanted: &[&str]) -> bool {
    wanted.iter().any(|keyword| keywords.contains_key(*keyword))
}

fn has_type(keywords: &Keywords, wanted: &str) -> bool {
    keywords.get("type").is_some_and(|actual| actual == wanted)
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
