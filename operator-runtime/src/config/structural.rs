//! Checks offline that a derived schema is *structural*, as Kubernetes requires of a CRD's schema.
//!
//! Some ordinary Rust types, such as tuples, sets and recursive structs, derive a schema that the
//! API server refuses, with a message that speaks only of OpenAPI. The messages here name the
//! field, and say what to change in the Rust type. Only the rules that a derived schema can break
//! are checked.

use serde_json::Value;

/// The advice for an enum whose variants have different schemas.
const USE_STRUCTURAL_ENUM: &str =
    "put `#[schemars(transform = operator_runtime::structural_enum)]` on the enum";

/// The last advice of every message.
const OR_WRITE_A_SCHEMA: &str =
    "or give the field a schema with `#[schemars(schema_with = \"..\")]`";

/// Explains a panic of kube's derive, which cannot merge the variants of some enums into one
/// schema. Only the panic's text tells the two known causes apart.
pub(super) fn explain_panic(panic: &str) -> String {
    let cause = match disputed_property(panic) {
        Some(name) => format!(
            "the variants of an enum in it disagree about `{name}`, as with `#[serde(tag = \
             \"..\")]`"
        ),
        None => "an enum in it mixes variants of different JSON types, such as some with fields \
                 and some without"
            .to_owned(),
    };
    format!("{cause}; {USE_STRUCTURAL_ENUM}, {OR_WRITE_A_SCHEMA}")
}

/// The name in a panic that says `Property "name" ..`.
fn disputed_property(panic: &str) -> Option<&str> {
    let (_, from_name) = panic.split_once("Property \"")?;
    let (name, _) = from_name.split_once('"')?;
    Some(name)
}

/// Says where and why `root`, the schema of a whole object, is not structural.
pub(super) fn check(root: &Value) -> Result<(), String> {
    check_at(root, "")
}

/// Checks the schema of the field at `path`, and the schemas inside that schema.
fn check_at(schema: &Value, path: &str) -> Result<(), String> {
    // A keyword that is missing or is only `true` or `false` has no schema to check.
    if !schema.is_object() {
        return Ok(());
    }
    if let Some(problem) = type_problem(schema).or_else(|| collection_problem(schema)) {
        return Err(format!("at {path}, {problem}, {OR_WRITE_A_SCHEMA}"));
    }
    if let Some(properties) = schema["properties"].as_object() {
        for (name, property) in properties {
            check_at(property, format!("{path}.{name}").trim_start_matches('.'))?;
        }
    }
    check_at(&schema["items"], &format!("{path}[]"))?;
    check_at(&schema["additionalProperties"], &format!("{path}.*"))
}

/// Says what is wrong with the type of this field, if anything. A structural schema gives each
/// field exactly one JSON type, and has no `$ref`.
fn type_problem(schema: &Value) -> Option<String> {
    // kube inlines every type that it can, so a reference that remains is to a recursive type.
    if let Some(reference) = schema["$ref"].as_str() {
        let name = reference.rsplit('/').next().unwrap_or(reference);
        return Some(format!("`{name}` is recursive, and a CRD cannot be; limit its depth"));
    }
    if schema["x-kubernetes-int-or-string"] == true {
        return None;
    }
    if has_variant_with_own_type(schema) {
        return Some(format!(
            "the variants of an enum have different JSON types; {USE_STRUCTURAL_ENUM}"
        ));
    }
    let takes_any_type = schema["x-kubernetes-preserve-unknown-fields"] == true;
    if !schema["type"].is_string() && !takes_any_type {
        return Some(format!(
            "it has no single JSON type; use a concrete type, {USE_STRUCTURAL_ENUM} if it is one"
        ));
    }
    None
}

fn has_variant_with_own_type(schema: &Value) -> bool {
    for keyword in ["anyOf", "oneOf", "allOf"] {
        if let Some(variants) = schema[keyword].as_array()
            && variants.iter().any(|variant| variant.get("type").is_some())
        {
            return true;
        }
    }
    false
}

/// Says what is wrong if this field is a map or a list that JSON Schema can describe and a CRD
/// cannot.
fn collection_problem(schema: &Value) -> Option<String> {
    let items = &schema["items"];
    let is_tuple = items.is_array() || (schema["type"] == "array" && items.is_null());
    let other_keys = &schema["additionalProperties"];
    let limits_other_keys = !matches!(other_keys, Value::Null | Value::Bool(true));
    let problem = if schema.get("patternProperties").is_some() {
        "a map in a CRD has strings as its keys; use `String`"
    } else if schema["uniqueItems"] == true {
        "a CRD cannot ask for unique items; use a `Vec`"
    } else if is_tuple {
        "a CRD cannot describe a tuple; use a struct"
    } else if limits_other_keys && schema.get("properties").is_some() {
        "a struct cannot also be a map or deny unknown fields; remove `flatten` or \
         `deny_unknown_fields`"
    } else {
        return None;
    };
    Some(problem.to_owned())
}
