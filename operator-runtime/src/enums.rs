//! A structural schema for the forms of enum that kube cannot put into a CRD.
//!
//! schemars describes an enum as a `oneOf` with one schema for each variant. A CRD's schema must be
//! *structural*: the type of each field is stated once, outside any `oneOf`. So an enum is
//! described in two parts:
//!
//! - Its *shape* is one schema that accepts and stores the values of all variants ([`union`]).
//! - Each variant has *validations*, which say what its values must meet beyond the shape
//!   ([`validations`]). A value must meet the validations of at least one variant. Kubernetes does
//!   not allow the keyword `type` in validations.
//!
//! For `Disk { size }` and `Bucket { name }` with the tag `type`, the shape is an object with the
//! fields `type`, `size` and `name`. The validations of `Disk` say that `type` is `Disk` and that
//! `size` is required.
//!
//! schemars calls [`structural_enum`] for each enum that has it as its `transform`, while a CRD is
//! generated.

use kube::core::schema::{OptionalEnum, StructuralSchemaRewriter};
use operator_core::schema::PRESERVE;
use schemars::{
    Schema,
    transform::{AddNullable, ReplaceConstValue, Transform},
};
use serde_json::{Map, Value, json};

/// The keywords that are copied from a variant into its validations.
const VALIDATIONS: [&str; 9] = [
    "enum",
    "required",
    "minimum",
    "maximum",
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "pattern",
];

/// Lets an enum be part of a CRD if it has `#[serde(tag = "..")]`, or variants of different JSON
/// types, such as some with fields and some without.
///
/// ```
/// # use operator_runtime::prelude::*;
/// #[derive(Serialize, Deserialize, JsonSchema)]
/// #[serde(tag = "type")]
/// #[schemars(transform = operator_runtime::structural_enum)]
/// enum Storage {
///     Disk { size: u32 },
///     Bucket { name: String },
/// }
/// ```
pub fn structural_enum(schema: &mut Schema) {
    // A schema with no list of variants, such as that of a plain string enum, needs no change.
    // schemars lists the variants of an untagged enum under `anyOf`.
    let Some(Value::Array(variants)) = schema.remove("oneOf").or_else(|| schema.remove("anyOf"))
    else {
        return;
    };
    let variants: Vec<_> = variants.into_iter().map(with_kubes_rewrites).collect();
    let Some(shape) = variants.iter().cloned().reduce(|one, other| union(&one, &other)) else {
        return;
    };
    // "Not all variants refuse the value" means the same as an `anyOf`. kube would rewrite an
    // `anyOf`, but leaves this form alone.
    let refusals: Vec<_> = variants.iter().map(|variant| refusal(variant, &shape)).collect();
    schema.insert("not".into(), json!({"allOf": refusals}));
    for (keyword, value) in members(&shape) {
        // The enum keeps its own description.
        if keyword != "description" {
            schema.insert(keyword.clone(), value.clone());
        }
    }
}

/// The members of a JSON object. Any other value has none.
fn members(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// Applies to one variant the rewrites that kube applies to a whole CRD, such as turning `const`
/// into `enum`. The functions below then meet only the keywords that a CRD may have.
fn with_kubes_rewrites(variant: Value) -> Value {
    // schemars puts only schemas into a `oneOf`, so the default is never needed.
    let mut variant = Schema::try_from(variant).unwrap_or_default();
    ReplaceConstValue::default().transform(&mut variant);
    AddNullable::default().transform(&mut variant);
    StructuralSchemaRewriter.transform(&mut variant);
    OptionalEnum.transform(&mut variant);
    variant.to_value()
}

/// A schema that matches exactly the values that `variant` refuses.
fn refusal(variant: &Value, shape: &Value) -> Value {
    let mut rules = validations(variant, shape);
    if let Some(content) = forbidden_content(variant, shape) {
        rules["not"] = json!({"required": [content]});
    }
    json!({"not": rules})
}

/// The name of the content member, if `variant` must not have that member.
///
/// With `#[serde(tag = "..", content = "..")]`, the shape has exactly two members. A variant
/// without fields has only the tag, and does not decode if the content is there.
fn forbidden_content<'a>(variant: &Value, shape: &'a Value) -> Option<&'a String> {
    let variant_fields = variant["properties"].as_object()?;
    let shape_fields = shape["properties"].as_object()?;
    let has_only_tag =
        variant_fields.len() == 1 && variant_fields.values().all(|tag| tag["enum"].is_array());
    if !has_only_tag || shape_fields.len() != 2 {
        return None;
    }
    shape_fields.keys().find(|name| !variant_fields.contains_key(*name))
}

/// A schema that accepts and stores every value that `one` or `other` does. Null stands for no
/// schema, as for a field that only one variant has.
fn union(one: &Value, other: &Value) -> Value {
    if one.is_null() {
        return other.clone();
    }
    if other.is_null() || one == other {
        return one.clone();
    }
    // A keyword on which the two disagree is left out, unless it is merged below.
    let mut both = Map::new();
    for (keyword, value) in members(one) {
        if other[keyword] == *value {
            both.insert(keyword.clone(), value.clone());
        }
    }
    // A schema with no type is structural only if it preserves unknown fields.
    let has_type = both.contains_key("type") || both.contains_key("x-kubernetes-int-or-string");
    if !has_type || one[PRESERVE] == true || other[PRESERVE] == true {
        both.insert(PRESERVE.into(), true.into());
    }
    if one["nullable"] == true || other["nullable"] == true {
        both.insert("nullable".into(), true.into());
    }
    if let Value::Array(one) = &one["enum"]
        && let Value::Array(other) = &other["enum"]
    {
        let only_in_other = other.iter().filter(|value| !one.contains(value));
        both.insert("enum".into(), one.iter().chain(only_in_other).cloned().collect());
    }
    let fields = union_of_fields(&one["properties"], &other["properties"]);
    if !fields.is_empty() {
        both.insert("properties".into(), fields.into());
    }
    let items = union(&one["items"], &other["items"]);
    if !items.is_null() {
        both.insert("items".into(), items);
    }
    // If a variant is a map and the union is not, the server would prune the map's entries.
    let either_is_map =
        one["additionalProperties"].is_object() || other["additionalProperties"].is_object();
    if either_is_map && !both.contains_key("additionalProperties") {
        both.insert(PRESERVE.into(), true.into());
    }
    both.into()
}

/// The [`union`] of each field of two `properties`.
fn union_of_fields(one: &Value, other: &Value) -> Map<String, Value> {
    let mut fields = Map::new();
    for (name, _) in members(one).chain(members(other)) {
        fields.insert(name.clone(), union(&one[name], &other[name]));
    }
    fields
}

/// What a value of `variant` must meet beyond `shape`.
fn validations(variant: &Value, shape: &Value) -> Value {
    let mut rules = json!({});
    for keyword in VALIDATIONS {
        if !variant[keyword].is_null() && variant[keyword] != shape[keyword] {
            rules[keyword] = variant[keyword].clone();
        }
    }
    for (name, field) in members(&variant["properties"]) {
        let field_shape = &shape["properties"][name];
        if field != field_shape {
            rules["properties"][name] = validations(field, field_shape);
        }
    }
    if variant["items"].is_object() && variant["items"] != shape["items"] {
        rules["items"] = validations(&variant["items"], &shape["items"]);
    }
    // The variants disagree on `format`, so the shape has none. The range that a 32-bit format
    // stood for is spelt out instead. For any other format, the empty schema allows every value.
    if variant["format"] != shape["format"] {
        rules["allOf"] = match variant["format"].as_str() {
            Some("int32") => json!([{"minimum": i32::MIN, "maximum": i32::MAX}]),
            Some("uint32") => json!([{"maximum": u32::MAX}]),
            _ => json!([{}]),
        };
    }
    // The variants have different JSON types, such as a string and an object, so the shape has no
    // type, and each variant must ask for its own.
    if variant["type"] != shape["type"]
        && let Some(json_type) = variant["type"].as_str()
    {
        require_type(&mut rules, json_type);
    }
    rules
}

/// Makes `rules` refuse the values of any other JSON type, without the keyword `type`.
///
/// A limit applies only to values of its own type. So `{minLength: 1, maxLength: 0}` matches no
/// string and every other value, and its negation matches exactly the strings.
fn require_type(rules: &mut Value, json_type: &str) {
    let (least, most) = match json_type {
        "string" => ("minLength", "maxLength"),
        "integer" | "number" => ("minimum", "maximum"),
        "array" => ("minItems", "maxItems"),
        "object" => ("minProperties", "maxProperties"),
        // No limit applies to a boolean, so its two values are listed instead.
        "boolean" => {
            *rules = json!({"enum": [true, false]});
            return;
        }
        _ => return,
    };
    rules["not"] = json!({least: 1, most: 0});
    // The limits above let any number through, so fractions must still be refused.
    if json_type == "integer" {
        rules["multipleOf"] = 1.into();
    }
}
