//! Finds the fields of a spec that do not survive the way to another version and back.
//!
//! Say v2 has `spec.color`, and v1 has no place for it. Comparing the schemas does not show the
//! loss, since a conversion function may have stored the color under another name. So the converted
//! object is converted back at once, as a trial. A field that is then missing or different is
//! *lost*. `round_trip.rs` keeps the lost fields in an annotation, and restores them when the API
//! server really converts the object back.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::patch;

/// A field of the spec that the conversion functions lose. It is stored in an annotation, so its
/// format must stay readable.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct LostField {
    /// The keys that lead from the spec to the field. With none, it is the whole spec.
    path: Vec<String>,
    /// The field's value before the conversion.
    value: Value,
    /// The field's value after the trial conversion there and back; null if the field was missing.
    /// If the real conversion back gives another value, somebody has edited the field in the other
    /// version, and that edit is not overwritten.
    returned: Value,
}

/// The fields of `spec` that are missing or different in `returned`, which is the same spec after a
/// round trip. `schema` is the schema of the spec.
pub(super) fn lost_fields(spec: &Value, returned: &Value, schema: &Value) -> Vec<LostField> {
    let mut search = Search::default();
    search.compare(&without_nulls(spec), &without_nulls(returned), schema);
    search.lost
}

/// The state of one search for lost fields.
#[derive(Default)]
struct Search {
    /// The keys that lead to the value that is being compared.
    path: Vec<String>,
    lost: Vec<LostField>,
}

impl Search {
    /// Adds to `lost` the parts of `value` that `returned` lacks. A map is compared key by key, and
    /// any other value is lost as a whole.
    fn compare(&mut self, value: &Value, returned: &Value, schema: &Value) {
        if contains(returned, value) {
            return;
        }
        // Say the enum `{Bucket: ..}` comes back as `{Disk: ..}`. Restoring only the key `Bucket`
        // would give a value with two variants. So an enum that has gained a key is lost as a
        // whole.
        let is_enum = ["oneOf", "anyOf", "not"].iter().any(|keyword| schema.get(keyword).is_some());
        let has_gained_a_key = patch::members(returned).any(|(key, _)| value.get(key).is_none());
        if !value.is_object() || !returned.is_object() || (is_enum && has_gained_a_key) {
            let (value, returned) = (value.clone(), returned.clone());
            return self.lost.push(LostField { path: self.path.clone(), value, returned });
        }
        for (key, field) in patch::members(value) {
            let schema = schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]);
            self.path.push(key.clone());
            self.compare(field, &returned[key], schema);
            self.path.pop();
        }
    }
}

/// Whether `whole` has all of `part`. `whole` may have more fields, such as the defaults that the
/// Rust type fills in.
fn contains(whole: &Value, part: &Value) -> bool {
    match (whole, part) {
        (_, Value::Null) => true,
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().all(|(key, field)| contains(&whole[key], field))
        }
        (Value::Array(all), Value::Array(items)) => {
            all.len() == items.len() && all.iter().zip(items).all(|(one, item)| contains(one, item))
        }
        _ => patch::same(whole, part),
    }
}

fn without_nulls(value: &Value) -> Value {
    let mut value = value.clone();
    patch::drop_nulls(&mut value);
    value
}

impl LostField {
    /// Puts the value back into `spec`, unless the field or its parent has been edited meanwhile.
    pub(super) fn restore(self, spec: &mut Value) {
        let mut field = spec;
        let mut keys = self.path.iter().peekable();
        while let Some(key) = keys.next() {
            let Value::Object(fields) = field else { return };
            // Only the lost field itself is added, and only if the trial had dropped it too. Any
            // other key that is missing was removed by an edit.
            let may_be_added = keys.peek().is_none() && self.returned.is_null();
            if !may_be_added && !fields.contains_key(key) {
                return;
            }
            field = fields.entry(key).or_insert(Value::Null);
        }
        if patch::same(&without_nulls(field), &self.returned) {
            *field = self.value;
        } else if let Value::Array(items) = field {
            restore_items(items, patch::items(&self.value), patch::items(&self.returned));
        }
    }
}

/// Restores the untouched items of a list that somebody has edited in the other version. `values`
/// are the original items, and `returned` the same items after the trial round trip. Each of
/// `items` that equals a returned item is replaced by the matching original.
fn restore_items(items: &mut [Value], values: &[Value], returned: &[Value]) {
    // If the conversion functions add or drop items, the two lists cannot be paired by position.
    if values.len() != returned.len() {
        return;
    }
    let mut unused: Vec<_> = values.iter().zip(returned).collect();
    for item in items {
        let present = without_nulls(item);
        let position = unused.iter().position(|(_, returned)| patch::same(returned, &present));
        if let Some(position) = position {
            *item = unused.remove(position).0.clone();
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// `spec` came back as `returned` when it was converted, and as `later` after an edit.
    fn restored(spec: Value, returned: Value, mut later: Value) -> Value {
        let schema = json!({"properties": {"in": {"oneOf": []}}});
        for field in lost_fields(&spec, &returned, &schema) {
            field.restore(&mut later);
        }
        later
    }

    #[test]
    fn a_field_comes_back_beside_an_edited_one() {
        let spec = json!({"paint": {"color": "red", "coats": 1}});
        let returned = json!({"paint": {"color": null, "coats": 1}});
        let restored = |later| restored(spec.clone(), returned.clone(), later);
        assert_eq!(
            restored(json!({"paint": {"coats": 2}})),
            json!({"paint": {"color": "red", "coats": 2}})
        );
        assert_eq!(restored(json!({})), json!({}));
    }

    #[test]
    fn a_field_comes_back_beside_one_that_the_functions_fill_in() {
        let (spec, returned) = (json!({"mm": 3, "color": "red"}), json!({"mm": 3, "coats": 1}));
        assert_eq!(
            restored(spec, returned, json!({"mm": 4, "coats": 1})),
            json!({"mm": 4, "color": "red", "coats": 1})
        );
    }

    #[test]
    fn the_untouched_items_of_an_edited_list_come_back() {
        let spec = json!({"ports": [{"n": 1, "tls": true}, {"n": 2, "tls": false}]});
        let returned = json!({"ports": [{"n": 1}, {"n": 2}]});
        assert_eq!(
            restored(spec, returned, json!({"ports": [{"n": 3}, {"n": 2}]})),
            json!({"ports": [{"n": 3}, {"n": 2, "tls": false}]})
        );
    }

    #[test]
    fn a_rounded_value_comes_back_unless_it_was_edited() {
        let restored = |later| restored(json!({"mm": 1234}), json!({"mm": 1000}), later);
        assert_eq!(restored(json!({"mm": 1000})), json!({"mm": 1234}));
        assert_eq!(restored(json!({"mm": 2000})), json!({"mm": 2000}));
    }

    #[test]
    fn a_variant_that_the_other_version_lacks_comes_back_whole() {
        let (spec, returned) = (json!({"in": {"Bucket": "b"}}), json!({"in": {"Disk": 0}}));
        assert_eq!(restored(spec.clone(), returned.clone(), returned), spec);
    }

    #[test]
    fn a_default_that_the_type_adds_is_no_loss() {
        let returned = json!({"ports": [{"n": 1, "tls": false}], "paused": false});
        assert_eq!(lost_fields(&json!({"ports": [{"n": 1}]}), &returned, &Value::Null), []);
    }
}
