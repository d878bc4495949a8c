//! Lets a typed function convert an object that lacks required fields.
//!
//! The object is converted twice, with different placeholders in the gaps. What differs between the
//! two results came from a placeholder, and is left out.

use serde_json::{Map, Value, json};

use crate::json::patch;

/// The placeholders to try, in order. A function may insist on round numbers, or refuse zero.
pub const PLACEHOLDERS: [[u16; 2]; 3] = [[0, 1], [0, 1000], [1000, 1]];

/// `value` with a placeholder made from `seed` in each required field that it lacks.
pub fn completed(value: &Value, schema: &Value, seed: u16) -> Value {
    match value {
        Value::Array(items) => {
            items.iter().map(|item| completed(item, &schema["items"], seed)).collect()
        }
        Value::Object(present) => {
            let field = |key: &str| {
                schema["properties"].get(key).unwrap_or(&schema["additionalProperties"])
            };
            let mut all: Map<_, _> = present
                .iter()
                .map(|(key, value)| (key.clone(), completed(value, field(key), seed)))
                .collect();
            let variants: Vec<_> = ["oneOf", "anyOf"]
                .iter()
                .filter_map(|key| schema[key].as_array())
                .flatten()
                .collect();
            let begun = variants
                .iter()
                .filter(|variant| required(variant).any(|key| present.contains_key(key)));
            let variant = begun.min_by_key(|variant| {
                required(variant).filter(|key| !present.contains_key(*key)).count()
            });
            let variant = variant.or(pick(&variants, seed));
            for key in
                required(schema).chain(variant.into_iter().flat_map(|variant| required(variant)))
            {
                all.entry(key).or_insert_with(|| placeholder(field(key), seed));
            }
            all.into()
        }
        scalar => scalar.clone(),
    }
}

fn required(schema: &Value) -> impl Iterator<Item = &str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn pick<T>(choices: &[T], seed: u16) -> Option<&T> {
    if seed == 0 { choices.first() } else { choices.last() }
}

fn placeholder(schema: &Value, seed: u16) -> Value {
    if let Some(value) = schema["enum"].as_array().and_then(|values| pick(values, seed)) {
        return value.clone();
    }
    match (schema["type"].as_str(), schema["format"].as_str()) {
        (Some("object"), _) if schema["additionalProperties"].is_object() && seed > 0 => {
            json!({seed.to_string(): placeholder(&schema["additionalProperties"], seed)})
        }
        (Some("object"), _) => completed(&json!({}), schema, seed),
        (Some("array"), _) => {
            let count = schema["minItems"].as_u64().unwrap_or_default().max(seed.min(1).into());
            (0..count).map(|_| placeholder(&schema["items"], seed)).collect()
        }
        (Some("boolean"), _) => (seed > 0).into(),
        (Some("integer" | "number"), _) => {
            let least = schema["minimum"].as_f64().unwrap_or_default().max(0.0);
            ((least + f64::from(seed)).min(schema["maximum"].as_f64().unwrap_or(f64::MAX)) as i64)
                .into()
        }
        (_, Some("date-time")) => format!("{}-01-01T00:00:00Z", 2000 + seed).into(),
        (_, Some("byte")) => format!("{seed:04}").into(),
        (_, Some("ip" | "ipv4")) => format!("192.0.2.{}", seed % 256).into(),
        _ => seed.to_string().into(),
    }
}

/// What two results agree on; `None` if that is nothing.
pub fn common(one: &Value, other: &Value) -> Option<Value> {
    match (one, other) {
        _ if one == other => Some(one.clone()),
        (Value::Object(_), Value::Object(others)) => {
            let agreed = patch::members(one)
                .filter_map(|(key, value)| Some((key.clone(), common(value, others.get(key)?)?)));
            Some(agreed.collect::<Map<_, _>>())
                .filter(|members| !members.is_empty())
                .map(Value::from)
        }
        (Value::Array(items), Value::Array(others)) if items.len() == others.len() => {
            items.iter().zip(others).map(|(item, other)| common(item, other)).collect()
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_common_to_two_completions_is_the_object_itself() {
        let text = json!({"type": "string"});
        let schema = json!({
            "required": ["size", "names", "nested", "on", "mode", "map", "given"],
            "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
            "properties": {
                "size": {"type": "integer", "minimum": 1, "maximum": 5}, "on": {"type": "boolean"},
                "names": {"type": "array", "items": text}, "mode": {"enum": ["A", "B"]},
                "map": {"type": "object", "additionalProperties": text},
                "nested": {"type": "object", "required": ["x"], "properties": {"x": text}},
                "list": {"type": "array", "items": {"required": ["name", "port"]}},
            },
        });
        let partial = json!({"given": 1, "list": [{"name": "a"}]});
        let [one, other] = [0, 1000].map(|seed| completed(&partial, &schema, seed));
        assert_eq!(
            (&one["size"], &other["size"], &other["nested"]),
            (&json!(1), &json!(5), &json!({"x": "1000"}))
        );
        assert_eq!(common(&one, &other), Some(partial));
        assert_eq!(completed(&one, &schema, 1), one);
    }
}
