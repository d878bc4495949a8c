//! Finds the aliases in a schema, and moves an object's fields between their names.
//!
//! A field's *main name* is the name that its Rust type writes. A path here has the main name of
//! each field that it passes, and `*` for any item of a list or value of a map.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use crate::json::patch;

/// A schema has no keyword for an alias, so an alias is recognised by its description: this text,
/// the main name, and then `DESCRIPTION_END`.
const DESCRIPTION_START: &str = "Another name for `";
const DESCRIPTION_END: &str = "`.";

/// The description that marks a field as an alias of `main_name`.
pub(super) fn description(main_name: &str) -> String {
    [DESCRIPTION_START, main_name, DESCRIPTION_END].concat()
}

/// The aliases among the fields of `schema`, each as `(alias, main name)`.
pub fn aliases(schema: &Value) -> impl Iterator<Item = (&str, &str)> {
    patch::members(&schema["properties"]).filter_map(|(alias, field)| {
        let description = field["description"].as_str()?;
        let main_name =
            description.strip_prefix(DESCRIPTION_START)?.strip_suffix(DESCRIPTION_END)?;
        Some((alias.as_str(), main_name))
    })
}

/// Gives each field in `value` its main name. Returns the paths of the aliases that were used.
pub fn use_main_names(value: &mut Value, schema: &Value) -> BTreeSet<String> {
    let mut used = BTreeSet::new();
    for_each_struct(value, schema, "", &mut |fields, schema, path| {
        for (alias, main_name) in aliases(schema) {
            if rename(fields, alias, main_name) {
                used.insert(format!("{path}.{alias}"));
            }
        }
    });
    used
}

/// Undoes [`use_main_names`], which has returned `used`: renames those fields back to their
/// aliases. If one item of a list had an alias, all items of that list get the alias.
pub fn use_aliases(value: &mut Value, schema: &Value, used: &BTreeSet<String>) {
    for_each_struct(value, schema, "", &mut |fields, schema, path| {
        for (alias, main_name) in aliases(schema) {
            if used.contains(&format!("{path}.{alias}")) {
                rename(fields, main_name, alias);
            }
        }
    });
}

/// Where `value` has a field under both its main name and an alias, removes the alias.
pub fn remove_repeated_aliases(value: &mut Value, schema: &Value) {
    for_each_struct(value, schema, "", &mut |fields, schema, _path| {
        for (alias, main_name) in aliases(schema) {
            if fields.contains_key(main_name) {
                fields.remove(alias);
            }
        }
    });
}

/// Moves the field `from` to the key `to`. Returns whether there was such a field.
fn rename(fields: &mut Map<String, Value>, from: &str, to: &str) -> bool {
    let Some(value) = fields.remove(from) else { return false };
    fields.insert(to.into(), value);
    true
}

/// Calls `visit` with each map in `value`, with that map's schema and its path.
fn for_each_struct(
    value: &mut Value,
    schema: &Value,
    path: &str,
    visit: &mut impl FnMut(&mut Map<String, Value>, &Value, &str),
) {
    match value {
        Value::Array(items) if schema["items"].is_object() => {
            for item in items {
                for_each_struct(item, &schema["items"], &format!("{path}.*"), visit);
            }
        }
        Value::Object(fields) if schema.is_object() => {
            visit(fields, schema, path);
            for (name, field) in fields {
                let (step, field_schema) = match schema["properties"].get(name) {
                    Some(field_schema) => (main_name(schema, name), field_schema),
                    None => ("*", &schema["additionalProperties"]),
                };
                for_each_struct(field, field_schema, &format!("{path}.{step}"), visit);
            }
        }
        _ => {}
    }
}

/// The main name of the field that `schema` has as `name`.
pub fn main_name<'a>(schema: &'a Value, name: &'a str) -> &'a str {
    aliases(schema).find(|(alias, _)| *alias == name).map_or(name, |(_, main_name)| main_name)
}
