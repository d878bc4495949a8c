//! How a CRD would change, and what a new schema would do to a stored object.
//!
//! The server cannot be asked: it checks objects only against the CRD that is installed.

use serde_json::Value;

use super::{FieldChange, changes};
use crate::{
    json::patch,
    redact::{Scrubber, Secrecy},
    schema::PRESERVE,
};

/// Only the server can apply these rules.
const UNCHECKED: [&str; 7] =
    ["allOf", "anyOf", "format", "not", "oneOf", "pattern", "x-kubernetes-validations"];

/// The difference between an installed CRD and this release's.
#[derive(Debug)]
pub struct CrdChange {
    /// The fields that differ, with each version under its name.
    pub fields: Vec<FieldChange>,
    /// Why the server would refuse it.
    pub refusals: Vec<String>,
}

/// What a schema has against one field of an object.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Misfit {
    /// The schema does not name it, so the server drops it.
    Lost(String),
    /// It breaks the rule with this keyword.
    Invalid(String, &'static str),
}

fn versions(crd: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let all = crd["spec"]["versions"].as_array().into_iter().flatten();
    all.filter_map(|version| Some((version["name"].as_str()?, version)))
}

impl CrdChange {
    /// What the server fills in, and the address of the conversion webhook, do not count.
    pub fn between(installed: &Value, wanted: &Value) -> Self {
        let essence = |crd: &Value| {
            let mut essence: Value =
                versions(crd).map(|(name, version)| (name, version.clone())).collect();
            for key in ["kind", "shortNames", "categories"] {
                essence["names"][key] = crd["spec"]["names"][key].clone();
            }
            essence["scope"] = crd["spec"]["scope"].clone();
            essence
        };
        let mut fields = changes(
            &essence(installed),
            &essence(wanted),
            &Secrecy::default(),
            &Scrubber::default(),
        );
        // The server leaves these out, except as a default or a bound.
        let is_empty = |field: &FieldChange| {
            let has_meaning =
                [".default", ".minimum", ".maximum"].iter().any(|key| field.path.ends_with(key));
            field.old.is_none()
                && !has_meaning
                && (matches!(field.new.as_deref(), Some("false" | "0" | "\"\""))
                    || (field.new.as_deref() == Some("{}") && field.path.ends_with(".properties")))
        };
        fields.retain(|field| !is_empty(field));
        let stored = installed["status"]["storedVersions"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str);
        let dropped = stored.filter(|name| versions(wanted).all(|(known, _)| known != *name));
        let mut refusals: Vec<_> = dropped
            .map(|name| {
                format!("it drops {name}, in which objects may be stored; run `migrate` first")
            })
            .collect();
        if installed["spec"]["scope"] != wanted["spec"]["scope"] {
            refusals.push("its scope cannot change".into());
        }
        Self { fields, refusals }
    }

    /// The schema of one version of a CRD.
    pub fn schema<'a>(crd: &'a Value, version: &str) -> Option<&'a Value> {
        versions(crd)
            .find(|(name, _)| *name == version)
            .map(|(_, version)| &version["schema"]["openAPIV3Schema"])
    }

    /// Whether a rule is added or changed that [`misfits`] does not apply.
    pub fn has_unchecked_rules(&self) -> bool {
        let has = |field: &FieldChange| {
            field.path.split(['.', '[', ']', '"']).any(|key| UNCHECKED.contains(&key))
        };
        self.fields.iter().any(|field| field.new.is_some() && has(field))
    }
}

/// The fields of a whole custom resource that `schema` would drop or refuse.
pub fn misfits(schema: &Value, object: &Value) -> Vec<Misfit> {
    let mut found = Vec::new();
    check(schema, object, "", &mut found);
    found.sort();
    found.dedup();
    found
}

fn check(schema: &Value, value: &Value, path: &str, found: &mut Vec<Misfit>) {
    // The server drops a null that is not allowed, and nothing is lost with it.
    if value.is_null() {
        return;
    }
    if let Some(keyword) = broken_rule(schema, value) {
        return found.push(Misfit::Invalid(path.into(), keyword));
    }
    for item in value.as_array().into_iter().flatten().filter(|_| schema["items"].is_object()) {
        check(&schema["items"], item, &format!("{path}[]"), found);
    }
    let below = |key: &str| if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
    let is_resource = path.is_empty() || schema["x-kubernetes-embedded-resource"] == true;
    for (key, member) in patch::members(value) {
        match (&schema["properties"][key], &schema["additionalProperties"]) {
            _ if is_resource && ["apiVersion", "kind", "metadata"].contains(&&**key) => {}
            (named @ Value::Object(_), _) => check(named, member, &below(key), found),
            (_, any @ Value::Object(_)) => check(any, member, &below("*"), found),
            (_, any) if *any == true || schema[PRESERVE] == true || member.is_null() => {}
            _ => found.push(Misfit::Lost(below(key))),
        }
    }
    for key in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        if value.is_object()
            && value[key].is_null()
            && schema["properties"][key].get("default").is_none()
        {
            found.push(Misfit::Invalid(below(key), "required"));
        }
    }
}

fn broken_rule(schema: &Value, value: &Value) -> Option<&'static str> {
    let has_type = match schema["type"].as_str() {
        Some("array") => value.is_array(),
        Some("boolean") => value.is_boolean(),
        Some("integer") => value.as_f64().is_some_and(|number| number.fract() == 0.0),
        Some("number") => value.is_number(),
        Some("object") => value.is_object(),
        Some("string") => value.is_string(),
        _ => true,
    };
    let is_listed =
        schema["enum"].as_array().is_none_or(|all| all.iter().any(|one| patch::same(one, value)));
    let (size, least, most) = match value {
        Value::Number(number) => (number.as_f64()?, "minimum", "maximum"),
        Value::String(text) => (text.chars().count() as f64, "minLength", "maxLength"),
        Value::Array(items) => (items.len() as f64, "minItems", "maxItems"),
        Value::Object(members) => (members.len() as f64, "minProperties", "maxProperties"),
        Value::Null | Value::Bool(_) => (0.0, "", ""),
    };
    let is_on = |bound: f64, exclusive: &str| size == bound && schema[exclusive] == true;
    let rules = [
        ("type", !has_type),
        ("enum", !is_listed),
        (
            least,
            schema[least]
                .as_f64()
                .is_some_and(|bound| size < bound || is_on(bound, "exclusiveMinimum")),
        ),
        (
            most,
            schema[most]
                .as_f64()
                .is_some_and(|bound| size > bound || is_on(bound, "exclusiveMaximum")),
        ),
    ];
    rules.into_iter().find_map(|(keyword, is_broken)| is_broken.then_some(keyword))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_field_is_lost_or_invalid() {
        let item =
            json!({"type": "object", "properties": {"port": {"type": "integer", "maximum": 9}}});
        let properties = json!({"ports": {"type": "array", "items": item}, "free": {PRESERVE: true}, "size": {"default": 1}, "mode": {"enum": ["a"]}});
        let spec =
            json!({"type": "object", "properties": properties, "required": ["size", "zone"]});
        let spec_of_object = json!({"ports": [{"port": 10, "name": "a"}, {"name": "b"}], "free": {"a": 1}, "mode": "b", "gone": null});
        let found = misfits(
            &json!({"properties": {"spec": spec}}),
            &json!({"metadata": {"name": "a"}, "spec": spec_of_object}),
        );
        let invalid = |path: &str, keyword| Misfit::Invalid(path.into(), keyword);
        let lost = Misfit::Lost("spec.ports[].name".into());
        assert_eq!(
            found,
            [
                lost,
                invalid("spec.mode", "enum"),
                invalid("spec.ports[].port", "maximum"),
                invalid("spec.zone", "required")
            ]
        );
    }
}
