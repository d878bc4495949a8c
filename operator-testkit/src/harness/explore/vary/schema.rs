//! Finds the fields of a spec in its schema, and makes up values for them.
//!
//! A made-up value has the right type, bounds and format. Whether it also meets a pattern or a rule is
//! for the API server to say: a value that it refuses does not count as tried.

use operator_core::{json::patch, syntax::path::FieldPath};
use serde_json::{Map, Value, json};

use crate::{Error, error::Doing, harness::checks::GivenValues};

/// How many values are made up for a field, unless it is an enum.
const VALUES_MADE_UP: usize = 2;

/// One field of the spec. A list or a map counts as one field.
pub(super) struct SpecField {
    /// Its path, which begins with `spec`.
    pub(super) path: FieldPath,
    /// The spec from which its edits start: the test's, with the objects that the field is in.
    pub(super) start: Value,
    /// The values to give it. None is the one that it has at the start, or has by default.
    pub(super) values: Vec<Value>,
    pub(super) is_required: bool,
    /// It is an object whose members are fields of their own.
    pub(super) has_fields: bool,
}

impl SpecField {
    /// Its value at the start, which is null if it is unset.
    pub(super) fn start_value(&self) -> Value {
        self.path.get(&json!({"spec": self.start})).cloned().unwrap_or_default()
    }

    /// The spec in which it has `value`, or with null is unset.
    pub(super) fn spec_with(&self, value: &Value) -> Value {
        let mut object = json!({"spec": self.start});
        // Unset it first, since a merge would keep the keys of a map.
        patch::merge(&mut object, &self.path.nest(Value::Null));
        patch::merge(&mut object, &self.path.nest(value.clone()));
        object["spec"].take()
    }
}

/// All fields of `spec`, whose schema is `schema`.
pub(super) fn fields(
    schema: &Value,
    spec: &Value,
    given: &GivenValues,
) -> Result<Vec<SpecField>, Error> {
    let mut walk = Walk { given: Vec::new(), fields: Vec::new() };
    for (path, values) in given {
        let values = values.clone().doing(format_args!("use the values for {path}"))?;
        walk.given.push((path.parse().doing("use `values`")?, values));
    }
    let spec = if spec.is_null() { json!({}) } else { spec.clone() };
    walk.visit_members(schema, &FieldPath::of(["spec"]), &spec);
    for (path, _) in &walk.given {
        if !walk.fields.iter().any(|field| field.path == *path) {
            let known: Vec<_> = walk.fields.iter().map(|field| field.path.to_string()).collect();
            let known = known.join(", ");
            return Err(Error::Other(format!("`values` names {path}, but the fields are {known}")));
        }
    }
    Ok(walk.fields)
}

struct Walk {
    given: Vec<(FieldPath, Vec<Value>)>,
    fields: Vec<SpecField>,
}

impl Walk {
    /// Adds the members of the object at `path`, which `start` has.
    fn visit_members(&mut self, schema: &Value, path: &FieldPath, start: &Value) {
        for (key, member) in schema["properties"].as_object().into_iter().flatten() {
            let mut field = SpecField {
                path: member_path(path, key),
                start: start.clone(),
                values: Vec::new(),
                is_required: is_required(schema, key),
                has_fields: member["properties"].as_object().is_some_and(|it| !it.is_empty()),
            };
            let current = field.start_value();
            let effective = if current.is_null() { &member["default"] } else { &current };
            let is_given = self.given.iter().any(|(given, _)| *given == field.path);
            if is_given || !field.has_fields || current.is_null() {
                field.values = self.values(member, &field.path, effective);
                field.values.retain(|value| value != effective);
                field.values.dedup();
            }
            let inner_start = match field.values.first() {
                Some(value) if current.is_null() => field.spec_with(value),
                _ => start.clone(),
            };
            let path = field.path.clone();
            // A required object that is there has no edit of its own.
            if !(field.has_fields && field.is_required && field.values.is_empty()) {
                self.fields.push(field);
            }
            self.visit_members(member, &path, &inner_start);
        }
    }

    /// The values for a field, which may include `current`. Empty if none can be made up.
    fn values(&self, schema: &Value, path: &FieldPath, current: &Value) -> Vec<Value> {
        if let Some((_, values)) = self.given.iter().rfind(|(given, _)| given == path) {
            return values.clone();
        }
        if let Some(variants) = schema["enum"].as_array() {
            return variants.iter().filter(|variant| !variant.is_null()).cloned().collect();
        }
        let inner =
            |schema| self.values(schema, path, &Value::Null).into_iter().take(VALUES_MADE_UP);
        match schema["type"].as_str() {
            Some("boolean") => vec![true.into(), false.into()],
            Some("integer" | "number") => numbers(schema, current),
            Some("string") => strings(schema),
            Some("array") => inner(&schema["items"]).map(|item| json!([item])).collect(),
            Some("object") if schema["properties"].is_object() => {
                self.smallest_object(schema, path).into_iter().collect()
            }
            Some("object") => {
                inner(&schema["additionalProperties"]).map(|value| json!({"vary": value})).collect()
            }
            None if schema["x-kubernetes-int-or-string"] == true => numbers(schema, current),
            _ => Vec::new(),
        }
    }

    /// An object with only its required members.
    fn smallest_object(&self, schema: &Value, path: &FieldPath) -> Option<Value> {
        let mut object = Map::new();
        for (key, member) in schema["properties"].as_object()? {
            if is_required(schema, key) {
                let values = self.values(member, &member_path(path, key), &Value::Null);
                object.insert(key.clone(), values.into_iter().next()?);
            }
        }
        Some(object.into())
    }
}

fn member_path(parent: &FieldPath, key: &str) -> FieldPath {
    FieldPath::of(parent.keys().iter().map(String::as_str).chain([key]))
}

fn is_required(object_schema: &Value, key: &str) -> bool {
    object_schema["required"].as_array().is_some_and(|keys| keys.iter().any(|it| it == key))
}

/// The nearest numbers within the bounds. Going down matters as much as going up, as for `replicas`.
fn numbers(schema: &Value, current: &Value) -> Vec<Value> {
    let bound = |key: &str| schema[key].as_f64();
    let (lowest, highest) =
        (bound("minimum").unwrap_or(f64::MIN), bound("maximum").unwrap_or(f64::MAX));
    let step = bound("multipleOf").unwrap_or(1.0);
    let (middle, steps) = match current.as_f64() {
        Some(current) => (current, [1.0, -1.0, 2.0, -2.0]),
        None => (step.max(lowest).min(highest), [0.0, 1.0, -1.0, 2.0]),
    };
    let numbers = steps.into_iter().map(|steps| middle + steps * step);
    let numbers = numbers.filter(|number| (lowest..=highest).contains(number));
    let as_json =
        |number: f64| if number.fract() == 0.0 { json!(number as i64) } else { json!(number) };
    numbers.take(VALUES_MADE_UP).map(as_json).collect()
}

fn strings(schema: &Value) -> Vec<Value> {
    let texts = match schema["format"].as_str() {
        Some("date-time") => ["2031-01-01T00:00:00Z", "2032-01-01T00:00:00Z"],
        Some("date") => ["2031-01-01", "2032-01-01"],
        Some("duration") => ["1h", "2h"],
        Some("byte") => ["YQ==", "Yg=="],
        // Nothing answers at these, should the operator call them.
        Some("uri") => ["https://a.invalid", "https://b.invalid"],
        Some("email") => ["a@a.invalid", "b@b.invalid"],
        Some("ipv4") => ["127.0.0.2", "127.0.0.3"],
        _ => ["a-vary", "b-vary"],
    };
    let length = |key: &str| schema[key].as_u64().map(|length| length.min(1024) as usize);
    let fit = |text: &str| {
        let mut text = format!("{text:x<0$}", length("minLength").unwrap_or(0));
        text.truncate(length("maxLength").unwrap_or(usize::MAX));
        Value::from(text)
    };
    texts.map(fit).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_field_gets_values_within_its_schema_or_none() {
        let backup = json!({"keep": {"type": "integer", "default": 3, "maximum": 3}, "when": {"type": "string"}});
        let schema = json!({"required": ["size"], "properties": {
            "backup": {"type": "object", "required": ["when"], "properties": backup},
            "code": {"type": "string", "maxLength": 1},
            "free": {"type": "object", "x-kubernetes-preserve-unknown-fields": true},
            "mode": {"type": "string", "enum": ["a", "b", null], "default": "a"},
            "size": {"type": "integer", "minimum": 1},
            "tags": {"type": "object", "additionalProperties": {"type": "boolean"}},
        }});
        let given = vec![("spec.backup.when".into(), Ok(vec![json!("daily"), json!("weekly")]))];
        let fields = fields(&schema, &json!({"size": 1}), &given).unwrap();
        let values: Value =
            fields.iter().map(|it| (it.path.to_string(), json!(it.values))).collect();
        let expected = json!({
            "spec.backup": [{"when": "daily"}],
            "spec.backup.keep": [2, 1],
            "spec.backup.when": ["weekly"],
            "spec.code": ["a", "b"],
            "spec.free": [],
            "spec.mode": ["b"],
            "spec.size": [2, 3],
            "spec.tags": [{"vary": true}, {"vary": false}],
        });
        assert_eq!(values, expected);
        assert_eq!(
            fields[1].spec_with(&json!(2)),
            json!({"size": 1, "backup": {"when": "daily", "keep": 2}})
        );
    }
}
