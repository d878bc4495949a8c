//! Lets the new variant of an enum in the status *displace* the old variant.
//!
//! Say that the stored status has `{"phase": {"Failed": {..}}}`, and a handler returns
//! `{"phase": {"Running": {..}}}`. A plain merge would store both variants, and the status would no
//! longer decode. So the old variant's fields are removed before the merge.
//!
//! JSON does not show where an enum is. For a tagged enum, serde shows it while the result is
//! serialized: see `finder.rs`. For an untagged or flattened enum, only the CRD's schema shows it.

mod finder;

use std::borrow::Cow;

use serde::Serialize;
use serde_json::{Map, Value};

use self::finder::Finder;
use crate::json::{leaves::value_at, patch};

/// The place of a tagged enum in a value, and how the enum names its variant.
#[derive(Clone, Debug, PartialEq)]
pub struct Variant {
    /// The keys that lead to the enum, outermost first.
    pub(super) path: Vec<Cow<'static, str>>,
    tag: Tag,
}

/// Where an enum's JSON has the name of the variant.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Tag {
    /// The name is the map's only key, as in `{"Running": {..}}`. This is serde's default.
    OnlyKey,
    /// The name is the value of this field, as with `#[serde(tag = "..")]`.
    Field(&'static str),
}

impl Variant {
    /// The same enum, after the value that contains it has been put under `key`.
    pub fn under(mut self, key: &'static str) -> Self {
        self.path.insert(0, key.into());
        self
    }

    /// If `change` has another variant of this enum than `stored` has, removes the stored variant.
    fn displace(&self, stored: &mut Value, change: &Value) {
        // The enum may be gone from `change`, if a newer patch has contradicted that part.
        let Some(new) = value_at(change, &self.path) else { return };
        let Some(old) = map_at(stored, &self.path) else { return };
        match self.tag {
            Tag::OnlyKey => old.retain(|key, _| new.get(key).is_some()),
            Tag::Field(tag) if old.get(tag) != new.get(tag) => old.clear(),
            // The variant is the same, so its fields are merged.
            Tag::Field(_) => {}
        }
    }
}

fn map_at<'a>(root: &'a mut Value, path: &[Cow<'_, str>]) -> Option<&'a mut Map<String, Value>> {
    let mut value = root;
    for key in path {
        value = value.get_mut(&**key)?;
    }
    value.as_object_mut()
}

/// The tagged enums in `value`. Those in lists are left out, since a merge replaces a list whole.
pub fn variants_in(value: &impl Serialize) -> Vec<Variant> {
    Finder::search(value)
}

/// Prepares the status `stored` for the merge patch `change`: where `change` has another variant of
/// an enum, the stored variant is removed. `variants` are the tagged enums in `change`.
pub(super) fn displace(
    stored: &mut Value,
    change: &Value,
    variants: &[Variant],
    schema: Option<&Value>,
) {
    for variant in variants {
        // An enum at the top level shares its map with the fields of other handlers. Only the
        // schema can tell which of the stored fields belong to the enum.
        if !variant.path.is_empty() {
            variant.displace(stored, change);
        }
    }
    if let Some(schema) = schema {
        displace_by_schema(stored, change, schema);
    }
}

/// If `change` sets all the required fields of one of the schema's variants, removes the required
/// fields of the other variants. Then does the same in each map below.
fn displace_by_schema(stored: &mut Value, change: &Value, schema: &Value) {
    let Value::Object(old) = stored else { return };
    let variants = required_fields_of_variants(schema);
    let sets_a_variant = variants.iter().any(|fields| fields.iter().all(|name| sets(change, name)));
    if sets_a_variant {
        old.retain(|key, _| {
            let belongs_to_enum = variants.iter().copied().flatten().any(|name| name == key);
            !belongs_to_enum || !change[key].is_null()
        });
    }
    for (key, field_change) in patch::members(change) {
        if let Some(stored_field) = old.get_mut(key) {
            let field_schema =
                schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]);
            displace_by_schema(stored_field, field_change, field_schema);
        }
    }
}

/// Whether `change` sets the field whose name is the string `name`.
fn sets(change: &Value, name: &Value) -> bool {
    name.as_str().is_some_and(|name| !change[name].is_null())
}

/// The `required` list of each variant, if `schema` describes an enum.
fn required_fields_of_variants(schema: &Value) -> Vec<&Vec<Value>> {
    let one_of = patch::items(&schema["oneOf"]).iter();
    let any_of = patch::items(&schema["anyOf"]);
    // This SDK's `structural_enum` writes "any of A and B" as "not (not A and not B)".
    let negated = patch::items(&schema["not"]["allOf"]).iter().map(|branch| &branch["not"]);
    let variants = one_of.chain(any_of).chain(negated);
    variants.filter_map(|variant| variant["required"].as_array()).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::json;

    use super::*;

    fn merged(stored: Value, result: impl Serialize, schema: Option<&Value>) -> Value {
        let mut status = stored;
        let change = json!(result);
        displace(&mut status, &change, &variants_in(&result), schema);
        patch::merge(&mut status, &change);
        status
    }

    #[test]
    fn each_tagged_form_displaces_another_variant_and_merges_with_its_own() {
        #[derive(Serialize)]
        enum External {
            New { b: u8 },
        }
        #[derive(Serialize)]
        #[serde(tag = "t")]
        enum Internal {
            New { b: u8 },
        }
        #[derive(Serialize)]
        #[serde(tag = "t", content = "c")]
        enum Adjacent {
            New { b: u8 },
        }
        #[derive(Serialize)]
        struct Plain {
            t: &'static str,
        }
        fn check(new: impl Serialize, stored: Value, expected: Value) {
            assert_eq!(
                merged(json!({"x": stored}), BTreeMap::from([("x", Some(new))]), None)["x"],
                expected
            );
        }
        check(External::New { b: 2 }, json!({"Old": {"a": 1}}), json!({"New": {"b": 2}}));
        check(External::New { b: 2 }, json!({"New": {"a": 1}}), json!({"New": {"a": 1, "b": 2}}));
        check(Internal::New { b: 2 }, json!({"t": "Old", "a": 1}), json!({"t": "New", "b": 2}));
        check(
            Internal::New { b: 2 },
            json!({"t": "New", "a": 1}),
            json!({"t": "New", "a": 1, "b": 2}),
        );
        check(
            Adjacent::New { b: 2 },
            json!({"t": "Old", "c": {"a": 1}}),
            json!({"t": "New", "c": {"b": 2}}),
        );
        check(Plain { t: "New" }, json!({"t": "Old", "a": 1}), json!({"t": "New", "a": 1}));
    }

    #[test]
    fn the_schema_finds_a_flattened_enum_and_leaves_its_neighbours() {
        let schema = json!({"oneOf": [{"required": ["Old"]}, {"required": ["New"]}]});
        let stored = json!({"Old": 1, "other": 1});
        assert_eq!(
            merged(stored.clone(), json!({"New": 2}), Some(&schema)),
            json!({"New": 2, "other": 1})
        );
        assert_eq!(
            merged(stored, json!({"other": 2}), Some(&schema)),
            json!({"Old": 1, "other": 2})
        );
    }
}
