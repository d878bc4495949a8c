//! Turns the objects of a user's unit test into JSON.
//!
//! A test can build a `Cache`, `Refs`, `Live` or `Diff` from typed objects. Those extractors hold
//! JSON, as they do in a running operator.

use kube::Resource;
use serde::Serialize;
use serde_json::Value;

use super::ObjectName;

/// The object's name and its JSON. An object that does not serialize is left out, with a warning.
pub(super) fn encode_for_test<K: Resource + Serialize>(object: K) -> Option<(ObjectName, Vec<u8>)> {
    let name = ObjectName::of(&object);
    match serde_json::to_vec(&object) {
        Ok(json) => Some((name, json)),
        Err(error) => {
            tracing::warn!("the object {:?} is not JSON, and is left out: {error}", name.name());
            None
        }
    }
}

/// The object as JSON. An object that does not serialize becomes null, with a warning.
pub(super) fn value_for_test(object: &impl Serialize) -> Value {
    serde_json::to_value(object).unwrap_or_else(|error| {
        tracing::warn!("an object is not JSON, and counts as empty: {error}");
        Value::Null
    })
}
