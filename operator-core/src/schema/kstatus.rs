//! What a CRD needs for `Operator::kstatus`.

use serde_json::{Value, json};

use crate::status::{CONDITIONS, OBSERVED_GENERATION};

/// Adds the status subresource and the missing status fields to one of a CRD's `versions`.
///
/// `observedGeneration` gets a default, since kstatus takes an object with no status for ready.
pub fn add_kstatus(version: &mut Value) -> Result<(), String> {
    version["subresources"]["status"] = json!({});
    let Some(root) = version.pointer_mut("/schema/openAPIV3Schema") else { return Ok(()) };
    let status = &mut root["properties"]["status"];
    let conditions = &status["properties"][CONDITIONS];
    let is_other =
        |schema: &Value, wanted: &str| schema["type"].as_str().is_some_and(|kind| kind != wanted);
    if is_other(status, "object")
        || status["additionalProperties"].is_object()
        || is_other(conditions, "array")
        || is_other(&conditions["items"], "object")
        || is_other(&status["properties"][OBSERVED_GENERATION], "integer")
    {
        return Err("`.kstatus()` needs a status that is a struct; where it has `conditions` and \
                    `observedGeneration`, make them a `Vec<Condition>` and an `i64`"
            .into());
    }
    let (text, number) = (json!({"type": "string"}), json!({"type": "integer", "format": "int64"}));
    let fields = json!({
        "type": text, "status": text, "reason": text, "message": text, OBSERVED_GENERATION: number,
        "lastTransitionTime": {"type": "string", "format": "date-time"},
    });
    let mut list = json!({"type": "array", "items": {"type": "object", "properties": fields}});
    // A list type does not ratchet, so only a list that never held anything gets one.
    if status["properties"].get(CONDITIONS).is_none() && status.get(super::PRESERVE).is_none() {
        list["x-kubernetes-list-type"] = "map".into();
        list["x-kubernetes-list-map-keys"] = json!(["type"]);
        list["items"]["required"] = json!(["type"]);
    }
    add_missing(
        status,
        &json!({"type": "object", "properties": {CONDITIONS: list, OBSERVED_GENERATION: number}}),
    );
    // Generations begin at 1, so 0 serves for an unsigned field.
    let observed = &mut status["properties"][OBSERVED_GENERATION];
    let never = if observed["minimum"].as_f64() >= Some(0.0) { 0 } else { -1 };
    observed["default"] = never.into();
    status["default"][OBSERVED_GENERATION] = never.into();
    Ok(())
}

/// Whether a new object of this version of a CRD has an `observedGeneration`.
pub fn has_kstatus_default(version: &Value) -> bool {
    version
        .pointer("/schema/openAPIV3Schema/properties/status/default/observedGeneration")
        .is_some()
}

fn add_missing(schema: &mut Value, wanted: &Value) {
    match (schema, wanted) {
        (Value::Object(present), Value::Object(wanted)) => {
            for (key, wanted) in wanted {
                add_missing(present.entry(key).or_insert(Value::Null), wanted);
            }
        }
        (absent @ Value::Null, wanted) => absent.clone_from(wanted),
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
