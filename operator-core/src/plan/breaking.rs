//! Compares two schemas of one CRD version, with no objects at hand: what could an object have that
//! the old schema stores, and that the new schema would drop or refuse?
//!
//! Such a field is a *misfit*. When in doubt, a misfit is reported. For example, this code cannot
//! tell whether a new `pattern` accepts all that the old pattern does, so each changed pattern
//! counts.
//!
//! Below, `known` is a list of old schemas that a stored value is known to meet all at once, such
//! as a schema and the entries of its `allOf`. `rule` is a new schema that the value must meet from
//! now on.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::misfits::{Misfit, misfits};
use crate::{json::patch, schema::PRESERVE};

/// Each keyword that bounds a value, with the type of the values that it applies to.
const LOWER_BOUNDS: [(&str, &str); 4] = [
    ("minimum", "number"),
    ("minLength", "string"),
    ("minItems", "array"),
    ("minProperties", "object"),
];
const UPPER_BOUNDS: [(&str, &str); 4] = [
    ("maximum", "number"),
    ("maxLength", "string"),
    ("maxItems", "array"),
    ("maxProperties", "object"),
];
const LIST_TYPE: &str = "x-kubernetes-list-type";
const CEL_RULES: &str = "x-kubernetes-validations";

/// The misfits that some object of the schema `old` could have under the schema `new`. Both are
/// schemas of a whole custom resource.
pub fn possible_misfits(old: &Value, new: &Value) -> Vec<Misfit> {
    let mut found = Vec::new();
    compare(old, new, "", &mut found);
    found.sort();
    found.dedup();
    found
}

/// The paths of the fields that `object` would lose if the schema `new` replaced `old`. A field
/// with the default of `old` does not count, since the server puts that value into every object.
pub fn lost_values(old: &Value, new: &Value, mut object: Value) -> Vec<String> {
    remove_defaults(old, &mut object);
    let mut paths = Vec::new();
    for misfit in misfits(new, &object) {
        if let Misfit::Lost(path) = misfit {
            paths.push(path);
        }
    }
    paths
}

/// Removes from `value` each field that equals its default in `schema`.
fn remove_defaults(schema: &Value, value: &mut Value) {
    match value {
        Value::Array(items) => {
            for item in items {
                remove_defaults(&schema["items"], item);
            }
        }
        Value::Object(fields) => {
            fields
                .retain(|name, field| !patch::same(&field_schema(schema, name)["default"], field));
            for (name, field) in fields {
                remove_defaults(field_schema(schema, name), field);
            }
        }
        _ => {}
    }
}

/// The schema of the field `name`. The result is not a JSON object if `schema` does not describe
/// such a field.
fn field_schema<'a>(schema: &'a Value, name: &str) -> &'a Value {
    schema["properties"].get(name).unwrap_or(&schema["additionalProperties"])
}

/// Compares the old and the new schema of the value at `path`, and of all that is inside the value.
fn compare(old: &Value, new: &Value, path: &str, found: &mut Vec<Misfit>) {
    if has_narrower_type(old, new) {
        found.push(Misfit::Invalid(path.into(), "type"));
        return compare_pruning(old, new, path, found);
    }
    let known = with_all_of(&[old]);
    if let Some(keyword) = unmet_rule(&known, new) {
        found.push(Misfit::Invalid(path.into(), keyword));
    }
    for name in required(new) {
        // The server fills in a default before it checks what is required.
        if !is_required(&known, name) && new["properties"][name].get("default").is_none() {
            found.push(Misfit::Invalid(path_below(path, name), "required"));
        }
    }
    compare_fields(old, new, path, found);
    if old["items"].is_object() && new["items"].is_object() {
        compare(&old["items"], &new["items"], &format!("{path}[]"), found);
    }
}

/// Finds the fields that are lost inside a value whose type has changed. The API server prunes
/// unknown fields even from a value of the wrong type. So if an object becomes a string in the
/// schema, the stored object loses its fields. The same goes for each object in a list.
fn compare_pruning(old: &Value, new: &Value, path: &str, found: &mut Vec<Misfit>) {
    if can_have_type(old, "object") {
        compare_fields(old, new, path, found);
    }
    if old["items"].is_object() && new[PRESERVE] != true {
        compare_pruning(&old["items"], &new["items"], &format!("{path}[]"), found);
    }
}

/// Compares the schemas of each field that an old object can have. A field is lost if the new
/// schema neither describes it nor stores unknown fields.
fn compare_fields(old: &Value, new: &Value, path: &str, found: &mut Vec<Misfit>) {
    let mut compare_field = |name: &str, old_field: &Value, new_field: &Value| {
        if new_field.is_object() {
            compare(old_field, new_field, &path_below(path, name), found);
        } else if !stores_unknown_fields(new) {
            found.push(Misfit::Lost(path_below(path, name)));
        }
    };
    for (name, old_field) in patch::members(&old["properties"]) {
        // Every resource has these fields, whatever its schema says.
        if !(path.is_empty() && ["apiVersion", "kind", "metadata"].contains(&name.as_str())) {
            compare_field(name, old_field, field_schema(new, name));
        }
    }

    // An old object may also have fields that the old schema does not name.
    let any_value = json!({PRESERVE: true});
    let unnamed = match &old["additionalProperties"] {
        schema if schema.is_object() => schema,
        _ if stores_unknown_fields(old) => &any_value,
        _ => return,
    };
    compare_field("*", unnamed, &new["additionalProperties"]);
    for (name, new_field) in patch::members(&new["properties"]) {
        if old["properties"].get(name).is_none() {
            compare_field(name, unnamed, new_field);
        }
    }
}

fn stores_unknown_fields(schema: &Value) -> bool {
    schema[PRESERVE] == true || schema["additionalProperties"] == true
}

fn path_below(path: &str, key: &str) -> String {
    if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") }
}

/// The type that `schema` demands. `None` for a schema that takes any type.
fn type_of(schema: &Value) -> Option<&str> {
    if schema["x-kubernetes-int-or-string"] == true {
        return Some("int-or-string");
    }
    schema["type"].as_str()
}

/// Whether the type of `new` refuses some value that has the type of `old`.
fn has_narrower_type(old: &Value, new: &Value) -> bool {
    match (type_of(old), type_of(new)) {
        (_, None)
        | (Some("integer"), Some("number"))
        | (Some("integer" | "string"), Some("int-or-string")) => false,
        (old, new) => old != new,
    }
}

/// `schemas`, followed by the entries of their `allOf`.
fn with_all_of<'a>(schemas: &[&'a Value]) -> Vec<&'a Value> {
    let inner = schemas.iter().flat_map(|schema| patch::items(&schema["allOf"]));
    schemas.iter().copied().chain(inner).collect()
}

fn required(schema: &Value) -> impl Iterator<Item = &str> {
    patch::items(&schema["required"]).iter().filter_map(Value::as_str)
}

fn is_required(known: &[&Value], name: &str) -> bool {
    known.iter().any(|schema| required(schema).any(|required| required == name))
}

/// The keyword of the first rule that the value itself may break. `required`, and the schemas of
/// fields and items, are left to the caller.
fn unmet_rule(known: &[&Value], rule: &Value) -> Option<&'static str> {
    if let Some(keyword) = unmet_bound(known, rule) {
        return Some(keyword);
    }
    for keyword in ["enum", "format", "pattern", "multipleOf", LIST_TYPE, CEL_RULES] {
        let is_met = |old: &&Value| is_as_strict(old, rule, keyword);
        if rule.get(keyword).is_some() && !known.iter().any(is_met) {
            return Some(keyword);
        }
    }
    for inner in patch::items(&rule["allOf"]) {
        if let Some(keyword) = unmet_at_any_depth(known, inner) {
            return Some(keyword);
        }
    }
    let is_unmet =
        |keyword: &&str| rule.get(keyword).is_some() && !meets_choice(known, rule, keyword);
    ["oneOf", "anyOf", "not"].into_iter().find(is_unmet)
}

/// Like [`unmet_rule`], for a rule inside `allOf` or the like, which has no path of its own.
fn unmet_at_any_depth(known: &[&Value], rule: &Value) -> Option<&'static str> {
    let known = with_all_of(known);
    if let Some(keyword) = unmet_rule(&known, rule) {
        return Some(keyword);
    }
    if !required(rule).all(|name| is_required(&known, name)) {
        return Some("required");
    }
    for (name, field_rule) in patch::members(&rule["properties"]) {
        let fields: Vec<_> = known.iter().filter_map(|old| old["properties"].get(name)).collect();
        // No old object has a field that the old schema lacks.
        if !fields.is_empty()
            && let Some(keyword) = unmet_at_any_depth(&fields, field_rule)
        {
            return Some(keyword);
        }
    }
    let items: Vec<_> = known.iter().filter_map(|old| old.get("items")).collect();
    if items.is_empty() { None } else { unmet_at_any_depth(&items, rule.get("items")?) }
}

/// The keyword of the first bound of `rule`, such as `maxLength`, that an old value may be outside
/// of.
fn unmet_bound(known: &[&Value], rule: &Value) -> Option<&'static str> {
    // Upper bounds are negated, so that a higher number is always the stricter bound. Of two equal
    // bounds, the exclusive bound is stricter.
    for (bounds, sign, exclusive) in
        [(LOWER_BOUNDS, 1.0, "exclusiveMinimum"), (UPPER_BOUNDS, -1.0, "exclusiveMaximum")]
    {
        for (keyword, bounded_type) in bounds {
            let strictness = |schema: &Value| {
                Some((sign * schema[keyword].as_f64()?, schema[exclusive] == true))
            };
            let Some(new) = strictness(rule) else { continue };
            // A lower bound such as `minLength: 0` refuses nothing.
            let allows_any_size = sign > 0.0 && bounded_type != "number" && new.0 <= 0.0;
            let is_met = known.iter().any(|old| {
                !can_have_type(old, bounded_type) || strictness(old).is_some_and(|old| old >= new)
            });
            if !allows_any_size && !is_met {
                return Some(keyword);
            }
        }
    }
    None
}

/// Whether a value of `schema` can have the JSON type `wanted`. An integer counts as a `number`.
fn can_have_type(schema: &Value, wanted: &str) -> bool {
    match type_of(schema) {
        None => true,
        Some("integer") => wanted == "number",
        Some("int-or-string") => wanted == "number" || wanted == "string",
        Some(actual) => actual == wanted,
    }
}

/// Whether each value that the schema `old` accepts also meets this `keyword` of `rule`.
fn is_as_strict(old: &Value, rule: &Value, keyword: &str) -> bool {
    let old_items = patch::items(&old[keyword]);
    let new_items = patch::items(&rule[keyword]);
    match keyword {
        "enum" => {
            let is_allowed = |value: &Value| value.is_null() || new_items.contains(value);
            !old_items.is_empty() && old_items.iter().all(is_allowed)
        }
        // The server ignores the format of a number.
        "format" if !can_have_type(old, "string") => true,
        LIST_TYPE if rule[keyword] == "atomic" => true,
        LIST_TYPE => {
            let keys = "x-kubernetes-list-map-keys";
            old[keyword] == rule[keyword] && old[keys] == rule[keys]
        }
        CEL_RULES => {
            new_items.iter().all(|new| old_items.iter().any(|old| old["rule"] == new["rule"]))
        }
        _ => old[keyword] == rule[keyword],
    }
}

/// Whether each old value meets the `oneOf`, the `anyOf` or the `not` of `rule`. `keyword` says
/// which of the three.
fn meets_choice(known: &[&Value], rule: &Value, keyword: &str) -> bool {
    if known.iter().any(|old| old[keyword] == rule[keyword]) {
        return true;
    }
    let new_variants = variants(rule, keyword);
    // A plain `not` has no variants, and only forbids something.
    if new_variants.is_empty() {
        return never_meets(known, &rule[keyword]);
    }
    let has_variant_for = |known: &[&Value]| {
        new_variants.iter().any(|variant| unmet_at_any_depth(known, variant).is_none())
    };
    if has_variant_for(known) {
        return true;
    }
    // An enum may gain variants, as long as each of its old variants still fits a new variant.
    known.iter().any(|old| {
        let old_variants = variants(old, keyword);
        !old_variants.is_empty()
            && old_variants.iter().all(|variant| has_variant_for(&[known, &[*variant]].concat()))
    })
}

/// Whether no old value meets `forbidden`, which is the schema inside a `not`.
fn never_meets(known: &[&Value], forbidden: &Value) -> bool {
    // This SDK's `structural_enum` demands a type with a `not`. For example,
    // `{minLength: 1, maxLength: 0}` matches every value but a string, so forbidding it demands a
    // string. The old values pass if they have that type.
    for ((lower, bounded_type), (upper, _)) in LOWER_BOUNDS.into_iter().zip(UPPER_BOUNDS) {
        if *forbidden == json!({lower: 1, upper: 0}) {
            return known.iter().any(|old| match type_of(old) {
                Some("integer") => bounded_type == "number",
                other => other == Some(bounded_type),
            });
        }
    }
    // Any other `not` is taken to forbid having some fields together, such as both names of a
    // renamed field. No old value has them all if one of the fields is new, or if the old schema
    // forbade the same fields.
    let names: BTreeSet<_> = required(forbidden).collect();
    let is_new = |name: &&str| known.iter().all(|old| !field_schema(old, name).is_object());
    let was_forbidden = |old: &&Value| required(&old["not"]).collect::<BTreeSet<_>>() == names;
    !names.is_empty() && (names.iter().any(is_new) || known.iter().any(was_forbidden))
}

/// The schemas of which a value must meet one, under the `oneOf`, the `anyOf` or the `not` of
/// `schema`.
fn variants<'a>(schema: &'a Value, keyword: &str) -> Vec<&'a Value> {
    if keyword == "not" {
        // This SDK's `structural_enum` writes "any of A and B" as "not (not A and not B)".
        return patch::items(&schema["not"]["allOf"]).iter().map(|branch| &branch["not"]).collect();
    }
    patch::items(&schema[keyword]).iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spec(schema: &Value) -> Value {
        json!({"type": "object", "properties": {"spec": schema}})
    }

    fn object(properties: Value) -> Value {
        json!({"type": "object", "properties": properties})
    }

    fn with(mut schema: Value, keywords: Value) -> Value {
        patch::merge(&mut schema, &keywords);
        schema
    }

    #[test]
    fn each_narrowing_is_found_and_the_widening_back_is_not() {
        let invalid = |path: &str, keyword| Misfit::Invalid(path.into(), keyword);
        let text = json!({"type": "string"});
        let number = json!({"type": "integer"});
        let one_field = object(json!({"a": text}));
        let two_fields = object(json!({"a": text, "b": text}));
        let tagged = |tags: &[&str]| {
            let refusal = |tag| json!({"not": {"properties": {"a": {"enum": [tag]}}}});
            let refusals: Vec<_> = tags.iter().map(refusal).collect();
            with(one_field.clone(), json!({"not": {"allOf": refusals}}))
        };
        let mut cases = vec![
            (two_fields.clone(), one_field.clone(), Misfit::Lost("spec.b".into())),
            (
                json!({"items": two_fields}),
                json!({"items": one_field}),
                Misfit::Lost("spec[].b".into()),
            ),
            (
                with(one_field.clone(), json!({PRESERVE: true})),
                one_field.clone(),
                Misfit::Lost("spec.*".into()),
            ),
            (
                one_field.clone(),
                with(one_field.clone(), json!({"required": ["a"]})),
                invalid("spec.a", "required"),
            ),
            (json!({"type": "number"}), number.clone(), invalid("spec", "type")),
            (tagged(&["x", "y"]), tagged(&["x"]), invalid("spec", "not")),
            (
                json!({"allOf": [{"enum": ["x", "y"]}]}),
                json!({"enum": ["x"]}),
                invalid("spec", "enum"),
            ),
            (json!({"maximum": 9}), json!({"maximum": 8}), invalid("spec", "maximum")),
        ];
        for (keyword, value) in [
            ("minLength", json!(1)),
            ("pattern", json!("^a")),
            ("format", json!("date")),
            (CEL_RULES, json!([{"rule": "self != ''"}])),
        ] {
            let narrow = with(text.clone(), json!({keyword: value}));
            cases.push((text.clone(), narrow, invalid("spec", keyword)));
        }
        for (wide, narrow, misfit) in cases {
            assert_eq!(possible_misfits(&spec(&wide), &spec(&narrow)), [misfit]);
            assert_eq!(possible_misfits(&spec(&narrow), &spec(&wide)), [], "{wide}");
            assert_eq!(possible_misfits(&spec(&narrow), &spec(&narrow)), [], "{narrow}");
        }
    }

    #[test]
    fn a_new_field_may_be_required_if_it_has_a_default_or_its_parent_is_new() {
        let old = object(json!({}));
        let inner = with(object(json!({"c": {}})), json!({"required": ["c"]}));
        let new =
            with(object(json!({"a": {"default": 1}, "b": inner})), json!({"required": ["a"]}));
        assert_eq!(possible_misfits(&spec(&old), &spec(&new)), []);
    }

    #[test]
    fn a_second_rename_and_a_variant_with_fields_break_nothing() {
        let fields = object(json!({"a": {}, "b": {}}));
        let [old, new] = [["a", "b"], ["b", "a"]]
            .map(|names| with(fields.clone(), json!({"allOf": [{"not": {"required": names}}]})));
        assert_eq!(possible_misfits(&spec(&old), &spec(&new)), []);

        let only_strings = json!({"enum": ["x"], "not": {"minLength": 1, "maxLength": 0}});
        let variants = json!([{"not": only_strings}, {"not": {"required": ["a"]}}]);
        let old = json!({"type": "string", "enum": ["x"]});
        let new = json!({PRESERVE: true, "not": {"allOf": variants}});
        assert_eq!(possible_misfits(&spec(&old), &spec(&new)), []);
    }

    #[test]
    fn a_field_is_lost_also_inside_a_value_that_has_become_invalid() {
        let (old, new) = (spec(&object(json!({"a": {}}))), spec(&json!({"type": "string"})));
        assert!(possible_misfits(&old, &new).contains(&Misfit::Lost("spec.a".into())));
        assert_eq!(lost_values(&old, &new, json!({"spec": {"a": 1}})), ["spec.a"]);
    }

    #[test]
    fn a_list_of_structs_that_becomes_a_struct_loses_the_fields_of_its_items() {
        let item = object(json!({"a": {}}));
        let (old, new) = (spec(&json!({"type": "array", "items": item})), spec(&item));
        assert!(possible_misfits(&old, &new).contains(&Misfit::Lost("spec[].a".into())));
        assert_eq!(lost_values(&old, &new, json!({"spec": [{"a": 1}]})), ["spec[].a"]);
    }

    #[test]
    fn a_value_that_is_the_old_default_is_no_loss() {
        let old = spec(&object(json!({"a": {"default": 1}})));
        let new = spec(&object(json!({})));
        assert!(lost_values(&old, &new, json!({"spec": {"a": 1}})).is_empty());
        assert_eq!(lost_values(&old, &new, json!({"spec": {"a": 2}})), ["spec.a"]);
    }
}
