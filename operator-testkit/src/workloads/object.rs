//! Reads the fields that all kinds of workload share, from an object that the server has sent.

use serde_json::Value;

pub(super) fn name(object: &Value) -> &str {
    // A stored object always has a name. A volume claim template may lack it.
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub(super) fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

pub(super) fn has_finalizer(object: &Value, finalizer: &str) -> bool {
    items(&object["metadata"]["finalizers"]).any(|found| found == finalizer)
}

/// The items of a list. The server leaves out a list that is empty.
pub(super) fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
