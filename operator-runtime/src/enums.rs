//! A structural schema for the forms of enum that kube has none for.
//!
//! A structural schema describes all variants with one shape. Which fields and types belong
//! together can then be said only with plain validations, which must not name a `type`.

use kube::core::schema::{OptionalEnum, StructuralSchemaRewriter};
use operator_core::schema::PRESERVE;
use schemars::{
    Schema,
    transform::{AddNullable, ReplaceConstValue, Transform},
};
use serde_json::{Map, Value, json};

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
    let Some(Value::Array(variants)) = schema.remove("oneOf").or_else(|| schema.remove("anyOf"))
    else {
        return;
    };
    let variants: Vec<_> = variants.into_iter().map(as_kube_would).collect();
    let Some(shape) = variants.iter().cloned().reduce(|one, other| union(&one, &other)) else {
        return;
    };
    let refusal = |variant| {
        let mut rules = validations(variant, &shape);
        if let Some(content) = absent_content(variant, &shape) {
            rules["not"] = json!({"required": [content]});
        }
        json!({"not": rules})
    };
    let refusals: Vec<_> = variants.iter().map(refusal).collect();
    // This is an `anyOf`, in a form that kube leaves alone.
    schema.insert("not".into(), json!({"allOf": refusals}));
    for (keyword, value) in
        shape.as_object().into_iter().flatten().filter(|(keyword, _)| *keyword != "description")
    {
        schema.insert(keyword.clone(), value.clone());
    }
}

/// With `#[serde(content = "..")]`, a variant without fields does not decode if that member is
/// there.
fn absent_content<'a>(variant: &Value, shape: &'a Value) -> Option<&'a String> {
    let (own, all) = (variant["properties"].as_object()?, shape["properties"].as_object()?);
    let is_tag_alone = own.len() == 1 && own.values().all(|tag| tag["enum"].is_array());
    all.keys().find(|name| is_tag_alone && all.len() == 2 && !own.contains_key(*name))
}

fn as_kube_would(variant: Value) -> Value {
    let mut variant = Schema::try_from(variant).unwrap_or_default();
    ReplaceConstValue::default().transform(&mut variant);
    AddNullable::default().transform(&mut variant);
    StructuralSchemaRewriter.transform(&mut variant);
    OptionalEnum.transform(&mut variant);
    variant.to_value()
}

/// A schema that accepts and stores all that either does.
fn union(one: &Value, other: &Value) -> Value {
    if one.is_null() || other.is_null() || one == other {
        return if one.is_null() { other } else { one }.clone();
    }
    let shared =
        one.as_object().into_iter().flatten().filter(|(keyword, value)| other[keyword] == **value);
    let mut both: Map<_, _> =
        shared.map(|(keyword, value)| (keyword.clone(), value.clone())).collect();
    let either = |keyword: &str| one[keyword] == true || other[keyword] == true;
    if either(PRESERVE)
        || (!both.contains_key("type") && !both.contains_key("x-kubernetes-int-or-string"))
    {
        both.insert(PRESERVE.into(), true.into());
    }
    if either("nullable") {
        both.insert("nullable".into(), true.into());
    }
    if let (Value::Array(one), Value::Array(other)) = (&one["enum"], &other["enum"]) {
        both.insert(
            "enum".into(),
            one.iter().chain(other.iter().filter(|value| !one.contains(value))).cloned().collect(),
        );
    }
    let names = [one, other]
        .into_iter()
        .filter_map(|schema| schema["properties"].as_object())
        .flat_map(Map::keys);
    let fields: Map<_, _> = names
        .map(|name| (name.clone(), union(&one["properties"][name], &other["properties"][name])))
        .collect();
    if !fields.is_empty() {
        both.insert("properties".into(), fields.into());
    }
    let items = union(&one["items"], &other["items"]);
    if !items.is_null() {
        both.insert("items".into(), items);
    }
    if !both.contains_key("additionalProperties")
        && [one, other].iter().any(|schema| schema["additionalProperties"].is_object())
    {
        both.insert(PRESERVE.into(), true.into());
    }
    both.into()
}

/// What a value of `variant` must meet beyond `shape`.
fn validations(variant: &Value, shape: &Value) -> Value {
    let mut rules = json!({});
    for keyword in VALIDATIONS
        .into_iter()
        .filter(|keyword| !variant[keyword].is_null() && variant[keyword] != shape[keyword])
    {
        rules[keyword] = variant[keyword].clone();
    }
    for (name, field) in variant["properties"].as_object().into_iter().flatten() {
        if *field != shape["properties"][name] {
            rules["properties"][name] = validations(field, &shape["properties"][name]);
        }
    }
    if variant["items"].is_object() && variant["items"] != shape["items"] {
        rules["items"] = validations(&variant["items"], &shape["items"]);
    }
    if variant["format"] != shape["format"] {
        rules["allOf"] = match variant["format"].as_str() {
            Some("int32") => json!([{"minimum": i32::MIN, "maximum": i32::MAX}]),
            Some("uint32") => json!([{"maximum": u32::MAX}]),
            _ => json!([{}]),
        };
    }
    if variant["type"] != shape["type"] {
        // A limit applies only to values of its own type, so one that nothing meets tests the type.
        let (least, most) = match variant["type"].as_str() {
            Some("string") => ("minLength", "maxLength"),
            Some("integer" | "number") => ("minimum", "maximum"),
            Some("array") => ("minItems", "maxItems"),
            Some("object") => ("minProperties", "maxProperties"),
            Some("boolean") => return json!({"enum": [true, false]}),
            _ => return rules,
        };
        rules["not"] = json!({least: 1, most: 0});
        if variant["type"] == "integer" {
            rules["multipleOf"] = 1.into();
        }
    }
    rules
}
