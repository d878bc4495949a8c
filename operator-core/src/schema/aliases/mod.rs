//! Adds the names of `#[serde(alias = "..")]` to a schema that was derived from a Rust type.
//!
//! An alias is how a field is renamed: stored objects keep the old name, and the type reads both.
//! But the derived schema has only the new name, so the API server would prune the stored value.
//! schemars does not pass aliases on, so the type itself is asked: see `probe.rs`.
//!
//! serde refuses an object that has one field under two of its names, so the schema is made to
//! refuse such an object too. A field with an alias also loses its `default`. Otherwise the server
//! would add the default under the new name to an object that has the old name.

mod names;
mod probe;

use serde_json::{Value, json};

pub use self::{
    names::{aliases, main_name, remove_repeated_aliases, use_aliases, use_main_names},
    probe::Probed,
};
use crate::json::patch;

/// In a probe's path, this key stands for each item of a list and each value of a map.
const ANY_ELEMENT: &str = "0";

/// Adds the aliases of the type `probed` to `root`, which is that type's schema.
pub fn add_aliases(root: &mut Value, probed: Probed) {
    add_below(root, &mut Vec::new(), probed);
}

/// Adds the aliases to `schema`, which is at `path` in the type, and to every schema inside it. The
/// inner schemas come first: an alias gets a copy of its field's schema, and that copy must already
/// have the aliases of the nested fields.
fn add_below(schema: &mut Value, path: &mut Vec<String>, probed: Probed) {
    if let Some(Value::Object(fields)) = schema.get_mut("properties") {
        for (name, field) in fields {
            path.push(name.clone());
            add_below(field, path, probed);
            path.pop();
        }
    }
    for keyword in ["items", "additionalProperties"] {
        if let Some(element) = schema.get_mut(keyword) {
            path.push(ANY_ELEMENT.into());
            add_below(element, path, probed);
            path.pop();
        }
    }
    add_here(schema, path, probed);
}

/// Adds the aliases of the fields or variants of the one struct or enum that `schema` describes.
///
/// A name that the type accepts and the schema lacks may be an alias. It is an alias of a name in
/// the schema if the type reads both names as the same field or variant.
fn add_here(schema: &mut Value, path: &[String], probed: Probed) {
    let fields = patch::members(&schema["properties"]).map(|(name, _)| name.as_str());
    let values = patch::items(&schema["enum"]).iter().filter_map(Value::as_str);
    let known: Vec<String> = fields.chain(values).map(String::from).collect();
    if known.is_empty() {
        return;
    }
    // Offer a name that no field has, to learn all the names that the type accepts.
    let of_unknown_name = probed.ask(path, "");
    let mut candidates = of_unknown_name.names.to_vec();
    candidates.retain(|name| !known.iter().any(|known| known == name));
    if candidates.is_empty() {
        return;
    }

    for name in &known {
        let member = probed.ask(path, name).member;
        // Skip a name that the type refuses, or reads as it reads an unknown name. A hand-written
        // `Deserialize` may read all names alike, and then every candidate would look like an
        // alias.
        if member.is_none() || member == of_unknown_name.member {
            continue;
        }
        let mut aliases = candidates.clone();
        aliases.retain(|other| probed.ask(path, other).member == member);
        if aliases.is_empty() {
            continue;
        }
        if of_unknown_name.is_enum {
            add_to_variant(schema, name, &aliases);
        } else {
            add_to_field(schema, name, &aliases);
        }
    }
}

/// Adds the `aliases` of the field `name` to a struct's schema. An object may have at most one of
/// the names, and must have one if the field is required.
fn add_to_field(schema: &mut Value, name: &str, aliases: &[&str]) {
    let Some(Value::Object(field)) = schema["properties"].get_mut(name) else { return };
    field.remove("default");
    copy_property(schema, name, aliases);

    let names = [&[name], aliases].concat();
    let mut rules = patch::items(&schema["allOf"]).to_vec();
    if let Some(Value::Array(required)) = schema.get_mut("required")
        && let Some(position) = required.iter().position(|required| required == name)
    {
        required.remove(position);
        let choices: Vec<_> = names.iter().map(|name| json!({"required": [name]})).collect();
        rules.push(json!({"anyOf": choices}));
    }
    for (position, one) in names.iter().enumerate() {
        for other in &names[position + 1..] {
            rules.push(json!({"not": {"required": [one, other]}}));
        }
    }
    schema["allOf"] = rules.into();
    // Drop `required` if it has become empty.
    if let Value::Object(keywords) = schema {
        keywords.retain(|keyword, value| keyword != "required" || *value != json!([]));
    }
}

/// Adds the `aliases` of the variant `name` to an enum's schema. A variant without fields is a
/// string in `enum`. Any other variant is a map with one key, and is listed in `oneOf`.
fn add_to_variant(schema: &mut Value, name: &str, aliases: &[&str]) {
    if let Some(Value::Array(values)) = schema.get_mut("enum")
        && let Some(position) = values.iter().position(|value| value == name)
    {
        // Insert the aliases beside their variant, and not at the end. `partial.rs` takes the first
        // and the last value as two different variants.
        values.splice(position..position, aliases.iter().map(|alias| json!(alias)));
    } else if let Some(Value::Array(variants)) = schema.get_mut("oneOf")
        && let Some(position) = variants.iter().position(|it| it["required"] == json!([name]))
    {
        variants.splice(position..position, aliases.iter().map(|it| json!({"required": [it]})));
        copy_property(schema, name, aliases);
    }
}

/// Gives each alias a copy of the schema of the field `name`, with a description that marks the
/// copy as an alias.
fn copy_property(schema: &mut Value, name: &str, aliases: &[&str]) {
    let Some(mut copy) = schema["properties"][name].as_object().cloned() else { return };
    copy.insert("description".into(), names::description(name).into());
    for alias in aliases {
        schema["properties"][alias] = copy.clone().into();
    }
}

#[cfg(test)]
#[allow(dead_code, reason = "the types are only probed")]
mod tests {
    use std::collections::BTreeMap;

    use serde::Deserialize;

    use super::*;
    use crate::schema::partial::completed;

    #[derive(Deserialize)]
    struct Pair {
        // serde lists these names as `a`, `m`, `n`, `z`, so their order does not show whose `m` is.
        a: Option<u8>,
        #[serde(alias = "m", alias = "z")]
        n: u8,
    }

    fn pair() -> Value {
        json!({"properties": {"a": {}, "n": {"type": "integer", "default": 1}}, "required": ["n"]})
    }

    fn with_aliases<T: serde::de::DeserializeOwned>(mut schema: Value) -> Value {
        add_aliases(&mut schema, Probed::of::<T>());
        schema
    }

    #[test]
    fn a_required_field_needs_exactly_one_of_its_names() {
        let schema = with_aliases::<Pair>(pair());
        let alias = json!({"type": "integer", "description": "Another name for `n`."});
        let properties = json!({"a": {}, "n": {"type": "integer"}, "m": alias, "z": alias});
        assert_eq!(schema["properties"], properties);
        assert_eq!(schema.get("required"), None);
        let pairs = [["n", "m"], ["n", "z"], ["m", "z"]];
        let refusals = pairs.map(|pair| json!({"not": {"required": pair}}));
        assert_eq!(patch::items(&schema["allOf"])[1..], refusals);
        assert_eq!(completed(&json!({}), &schema, 0), json!({"n": 0}));
        assert_eq!(completed(&json!({"m": 5}), &schema, 0), json!({"m": 5}));
    }

    #[test]
    fn aliases_are_found_in_lists_maps_and_variants() {
        #[derive(Deserialize)]
        enum Choice {
            #[serde(alias = "Old")]
            New { pairs: BTreeMap<String, Vec<Option<Pair>>> },
        }
        let pairs = json!({"additionalProperties": {"items": pair()}});
        let schema = with_aliases::<Choice>(json!({
            "properties": {"New": {"properties": {"pairs": pairs}}},
            "oneOf": [{"required": ["New"]}],
        }));
        assert_eq!(schema["oneOf"], json!([{"required": ["Old"]}, {"required": ["New"]}]));
        let inner = "/properties/Old/properties/pairs/additionalProperties/items";
        assert_eq!(schema.pointer(inner), Some(&with_aliases::<Pair>(pair())));
    }

    #[test]
    fn a_field_that_the_schema_skips_is_no_alias() {
        let schema = json!({"properties": {"a": {}}});
        assert_eq!(with_aliases::<Pair>(schema.clone()), schema);
    }
}
