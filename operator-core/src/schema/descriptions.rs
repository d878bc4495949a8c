//! Takes the descriptions out of a CRD. They are most of a large CRD's size, and only
//! `kubectl explain` and editors read them.

use serde_json::Value;

/// The keywords whose value is a schema, or a list of schemas.
const SUBSCHEMAS: [&str; 6] = ["additionalProperties", "allOf", "anyOf", "items", "not", "oneOf"];

/// Removes the `description` keywords from the schema of each version. A user's field that is named
/// `description` stays, and so does a key of that name inside a `default`.
pub fn remove_descriptions(crd: &mut Value) {
    let Some(Value::Array(versions)) = crd.pointer_mut("/spec/versions") else { return };
    for version in versions {
        if let Some(schema) = version.pointer_mut("/schema/openAPIV3Schema") {
            remove_from(schema);
        }
    }
}

/// Whether the schema of any version has a description.
pub fn has_descriptions(crd: &Value) -> bool {
    let mut without = crd.clone();
    remove_descriptions(&mut without);
    without != *crd
}

fn remove_from(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    keywords.remove("description");
    if let Some(Value::Object(properties)) = keywords.get_mut("properties") {
        properties.values_mut().for_each(remove_from);
    }
    for keyword in SUBSCHEMAS {
        match keywords.get_mut(keyword) {
            Some(Value::Array(schemas)) => schemas.iter_mut().for_each(remove_from),
            Some(schema) => remove_from(schema),
            None => {}
        }
    }
}
