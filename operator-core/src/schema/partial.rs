//! Lets a typed conversion function convert an object that lacks required fields.
//!
//! During a server-side apply, the API server sends the conversion webhook objects from which it
//! has removed some fields. A status may be incomplete too. Such an object does not decode as the
//! Rust type that the function takes.
//!
//! So the gaps are filled with placeholders by [`completed`], twice and with different
//! placeholders, and both objects are converted. Whatever differs between the two results came from
//! a placeholder, and [`common`] leaves that out. A placeholder that is the same both times is not
//! noticed, as for an enum with one variant.
//!
//! A *seed* is the number from which one set of placeholders is made. The seed 0 gives the smallest
//! values: `0`, `false`, an empty list, an enum's first variant. Other seeds give other values.

use serde_json::{Map, Value, json};

use crate::json::patch;

/// The pairs of seeds to try, in order, until the conversion function accepts both objects. A
/// function may insist on round numbers, or may refuse zero. In each pair, one seed takes the first
/// of several choices, such as an enum's variants, and the other seed takes the last. Otherwise
/// both objects would get the same placeholder.
pub const PLACEHOLDERS: [[u16; 2]; 3] = [[0, 1], [0, 1000], [LIKE_ZERO, 1]];

/// A seed for conversion functions that refuse zero. Like the seed 0 it takes the first of several
/// choices, such as `false`, but it gives no zero and no empty list or map.
const LIKE_ZERO: u16 = 2;

/// `value` with a placeholder made from `seed` in each required field that it lacks, at any depth.
pub fn completed(value: &Value, schema: &Value, seed: u16) -> Value {
    match value {
        Value::Array(items) => {
            items.iter().map(|item| completed(item, &schema["items"], seed)).collect()
        }
        Value::Object(present) => Value::Object(completed_map(present, schema, seed)),
        scalar => scalar.clone(),
    }
}

fn completed_map(present: &Map<String, Value>, schema: &Value, seed: u16) -> Map<String, Value> {
    let mut fields = Map::new();
    for (name, value) in present {
        fields.insert(name.clone(), completed(value, field_schema(schema, name), seed));
    }
    // Look for choices in the schema itself, which has them if it is an enum, and in its `allOf`.
    // There, a required field with aliases is a choice between the field's names.
    let choices = std::iter::once(schema).chain(patch::items(&schema["allOf"]));
    let variants = choices.filter_map(|choice| choose_variant(present, choice, seed));
    for name in required_fields(schema).chain(variants.flat_map(required_fields)) {
        fields.entry(name).or_insert_with(|| placeholder(field_schema(schema, name), seed));
    }
    fields
}

/// If `schema` describes an enum, chooses the variant whose required fields are filled in. A
/// variant is a candidate if one of its required fields is `present`, and the candidate that lacks
/// the fewest fields wins. If there is no candidate, the seed chooses.
fn choose_variant<'a>(
    present: &Map<String, Value>,
    schema: &'a Value,
    seed: u16,
) -> Option<&'a Value> {
    let variants: Vec<_> =
        patch::items(&schema["oneOf"]).iter().chain(patch::items(&schema["anyOf"])).collect();
    let partly_present = variants
        .iter()
        .filter(|variant| required_fields(variant).any(|name| present.contains_key(name)));
    let most_complete = partly_present.min_by_key(|variant| {
        required_fields(variant).filter(|name| !present.contains_key(*name)).count()
    });
    most_complete.or(pick(&variants, seed)).copied()
}

fn field_schema<'a>(schema: &'a Value, name: &str) -> &'a Value {
    schema["properties"].get(name).unwrap_or(&schema["additionalProperties"])
}

fn required_fields(schema: &Value) -> impl Iterator<Item = &str> {
    patch::items(&schema["required"]).iter().filter_map(Value::as_str)
}

/// The first choice for the seeds 0 and [`LIKE_ZERO`], and the last for any other seed.
fn pick<T>(choices: &[T], seed: u16) -> Option<&T> {
    if seed == 0 || seed == LIKE_ZERO { choices.first() } else { choices.last() }
}

/// A made-up value that fits `schema`.
fn placeholder(schema: &Value, seed: u16) -> Value {
    if let Some(value) = pick(patch::items(&schema["enum"]), seed) {
        return value.clone();
    }
    match schema["type"].as_str() {
        Some("object") if schema["additionalProperties"].is_object() && seed > 0 => {
            // A map with arbitrary keys gets one entry, so that it differs from the empty map of
            // the seed 0.
            patch::under(&seed.to_string(), placeholder(&schema["additionalProperties"], seed))
        }
        Some("object") => completed(&json!({}), schema, seed),
        Some("array") => {
            let wanted_length = if seed == 0 { 0 } else { 1 };
            let length = schema["minItems"].as_u64().unwrap_or(0).max(wanted_length);
            (0..length).map(|_| placeholder(&schema["items"], seed)).collect()
        }
        Some("boolean") => json!(pick(&[false, true], seed)),
        Some("integer" | "number") => {
            let lowest = schema["minimum"].as_f64().unwrap_or(0.0).max(0.0);
            let highest = schema["maximum"].as_f64().unwrap_or(f64::MAX);
            Value::from((lowest + f64::from(seed)).min(highest) as i64)
        }
        _ => Value::String(placeholder_text(schema["format"].as_str(), seed)),
    }
}

fn placeholder_text(format: Option<&str>, seed: u16) -> String {
    match format {
        Some("date-time") => format!("{}-01-01T00:00:00Z", 2000 + seed),
        // Any four digits are valid base64.
        Some("byte") => format!("{seed:04}"),
        // This range of addresses is reserved for examples.
        Some("ip" | "ipv4") => format!("192.0.2.{}", seed % 256),
        _ => seed.to_string(),
    }
}

/// The parts in which two results of a conversion are equal; `None` if there are none. A list stays
/// only if each of its items has such a part.
pub fn common(first: &Value, second: &Value) -> Option<Value> {
    if first == second {
        return Some(first.clone());
    }
    match (first, second) {
        (Value::Object(first), Value::Object(second)) => {
            let mut shared = Map::new();
            for (key, value) in first {
                if let Some(other) = second.get(key)
                    && let Some(part) = common(value, other)
                {
                    shared.insert(key.clone(), part);
                }
            }
            patch::non_empty(shared)
        }
        (Value::Array(first), Value::Array(second)) if first.len() == second.len() => {
            first.iter().zip(second).map(|(item, other)| common(item, other)).collect()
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
        let one = completed(&partial, &schema, 0);
        let other = completed(&partial, &schema, 1000);
        assert_eq!(
            (&one["size"], &other["size"], &other["nested"]),
            (&json!(1), &json!(5), &json!({"x": "1000"}))
        );
        for seeds in PLACEHOLDERS {
            let [first, second] = seeds.map(|seed| completed(&partial, &schema, seed));
            assert_eq!(common(&first, &second).as_ref(), Some(&partial), "{seeds:?}");
        }
        assert_eq!(completed(&one, &schema, 1), one);
    }
}
