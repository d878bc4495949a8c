//! The error that a test gets when a wait fails or the operator ends badly.
//!
//! The error shows the objects concerned, their records and the end of the operator's log. A
//! *record* is the annotation in which an operator stores its handlers' progress on an object.

use std::fmt::Display;

use serde_json::Value;

use super::Harness;
use crate::Error;

impl Harness {
    /// Adds to `error` a description of each of `objects`, and the end of the operator's log.
    pub(super) fn failure(&self, error: impl Display, objects: &[Value]) -> Error {
        let mut text = error.to_string();
        for object in objects {
            text += &describe(object.clone());
        }
        Error::Other(format!("{text}\n{}", self.log.excerpt()))
    }
}

/// The object as YAML, and then its records, which are unreadable inside their annotations.
fn describe(mut object: Value) -> String {
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.remove("managedFields");
    }
    hide_secret_data(&mut object);
    let mut records: String = take_records(&mut object).iter().map(to_yaml).collect();
    if records.is_empty() {
        records = "none\n".into();
    }
    format!("\n\n--- the object\n{}\n--- its record\n{records}", to_yaml(&object))
}

fn hide_secret_data(object: &mut Value) {
    if object["kind"] != "Secret" {
        return;
    }
    if let Some(Value::Object(data)) = object.get_mut("data") {
        for value in data.values_mut() {
            *value = "(hidden)".into();
        }
    }
}

/// Removes the annotations that hold an operator's record, and returns the records. An annotation
/// that is not JSON stays in the object, where the reader can see what is wrong with it.
fn take_records(object: &mut Value) -> Vec<Value> {
    let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") else {
        return Vec::new();
    };
    let keys: Vec<_> = annotations.keys().filter(|key| key.ends_with("/record")).cloned().collect();
    let mut records = Vec::new();
    for key in keys {
        if let Some(text) = annotations[&key].as_str()
            && let Ok(record) = serde_json::from_str(text)
        {
            annotations.remove(&key);
            records.push(record);
        }
    }
    records
}

fn to_yaml(value: &Value) -> String {
    serde_saphyr::to_string(value).unwrap_or_else(|error| format!("cannot show it: {error}"))
}
