//! Adds to a CRD what `Operator::kstatus` needs.
//!
//! kstatus is the convention by which tools such as Flux and Helm tell whether an object is ready.
//! They read `status.conditions` and `status.observedGeneration`. The SDK writes both, and the API
//! server would prune them unless the CRD names them. What the user's own schema has is left alone,
//! except for the default of `observedGeneration`.

use serde_json::{Value, json};

use super::PRESERVE;
use crate::syntax::condition::{CONDITIONS, OBSERVED_GENERATION};

/// Adds the status subresource and the missing status fields to one of a CRD's `versions`. It fails
/// if the user's status type has no room for those fields.
pub fn add_kstatus(version: &mut Value) -> Result<(), String> {
    version["subresources"]["status"] = json!({});
    // A version without a schema has no place for the fields.
    let Some(root) = version.pointer_mut("/schema/openAPIV3Schema") else { return Ok(()) };
    let status = &mut root["properties"]["status"];
    if !has_room_for_kstatus(status) {
        return Err("`.kstatus()` needs a status that is a struct; where it has `conditions` and \
                    `observedGeneration`, make them a `Vec<Condition>` and an `i64`"
            .into());
    }
    let needed = json!({
        "type": "object",
        "properties": {CONDITIONS: conditions_schema(status), OBSERVED_GENERATION: int64_schema()},
    });
    add_missing(status, &needed);
    add_default_generation(status);
    Ok(())
}

/// Whether, in this version of a CRD, a new object starts with an `observedGeneration`.
pub fn has_kstatus_default(version: &Value) -> bool {
    version
        .pointer("/schema/openAPIV3Schema/properties/status/default/observedGeneration")
        .is_some()
}

/// Whether `status` is a struct and not a map, and any kstatus fields in it have the right types.
fn has_room_for_kstatus(status: &Value) -> bool {
    let conditions = &status["properties"][CONDITIONS];
    allows_type(status, "object")
        && !status["additionalProperties"].is_object()
        && allows_type(conditions, "array")
        && allows_type(&conditions["items"], "object")
        && allows_type(&status["properties"][OBSERVED_GENERATION], "integer")
}

/// Whether `schema` has the type `wanted`, or has no type yet.
fn allows_type(schema: &Value, wanted: &str) -> bool {
    schema["type"].as_str().is_none_or(|actual| actual == wanted)
}

fn int64_schema() -> Value {
    json!({"type": "integer", "format": "int64"})
}

/// The schema of the list of conditions, for a status whose schema is `status` so far.
fn conditions_schema(status: &Value) -> Value {
    let mut list = json!({
        "type": "array",
        "items": {
            "type": "object",
            "properties": {
                "type": {"type": "string"},
                "status": {"type": "string"},
                "reason": {"type": "string"},
                "message": {"type": "string"},
                OBSERVED_GENERATION: int64_schema(),
                "lastTransitionTime": {"type": "string", "format": "date-time"},
            },
        },
    });
    // With `x-kubernetes-list-type: map`, the server allows only one condition of each type. The
    // server checks that even on a list that has not changed, so a stored list with a duplicate
    // would block every write. The rule is therefore added only if no object can have stored
    // conditions yet.
    let may_have_stored_conditions =
        status["properties"].get(CONDITIONS).is_some() || status.get(PRESERVE).is_some();
    if !may_have_stored_conditions {
        list["x-kubernetes-list-type"] = "map".into();
        list["x-kubernetes-list-map-keys"] = json!(["type"]);
        list["items"]["required"] = json!(["type"]);
    }
    list
}

/// Gives `observedGeneration` a default that is below any real generation, so that a new object is
/// not ready until it has been handled. Otherwise the object would have no status, which kstatus
/// takes to mean ready.
fn add_default_generation(status: &mut Value) {
    let field = &mut status["properties"][OBSERVED_GENERATION];
    let is_unsigned = field["minimum"].as_f64().is_some_and(|minimum| minimum >= 0.0);
    // The convention is -1. Generations begin at 1, so 0 does as well where -1 is not allowed.
    let never_observed = if is_unsigned { 0 } else { -1 };
    field["default"] = never_observed.into();
    status["default"][OBSERVED_GENERATION] = never_observed.into();
}

/// Copies into `schema` whatever `needed` has and `schema` lacks, at every depth.
fn add_missing(schema: &mut Value, needed: &Value) {
    match (schema, needed) {
        (Value::Object(present), Value::Object(needed)) => {
            for (key, needed) in needed {
                add_missing(present.entry(key).or_insert(Value::Null), needed);
            }
        }
        (absent @ Value::Null, needed) => absent.clone_from(needed),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_status(status: Value) -> Result<Value, String> {
        let mut version =
            json!({"schema": {"openAPIV3Schema": {"properties": {"status": status}}}});
        add_kstatus(&mut version)?;
        assert!(has_kstatus_default(&version));
        Ok(version["schema"]["openAPIV3Schema"]["properties"]["status"].take())
    }

    #[test]
    fn the_default_fits_an_unsigned_field_and_a_map_is_refused() {
        let unsigned =
            json!({"properties": {"observedGeneration": {"type": "integer", "minimum": 0.0}}});
        assert_eq!(with_status(unsigned).unwrap()["default"], json!({"observedGeneration": 0}));
        assert_eq!(with_status(Value::Null).unwrap()["default"], json!({"observedGeneration": -1}));
        assert!(
            with_status(json!({"type": "object", "additionalProperties": {"type": "string"}}))
                .is_err()
        );
    }
}
