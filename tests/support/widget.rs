//! Widget, the custom resource of most tests, and readers for the fields that the SDK writes.

use operator_runtime::prelude::*;
use serde_json::Value;

pub const OPERATOR: &str = "test.example.com";
pub const WIDGETS: &str = "/apis/test.example.com/v1/namespaces/NS/widgets";
pub const RECORD: &str = "test.example.com/record";
pub const FINALIZER: &str = "test.example.com/finalizer";

/// Its CRD takes any spec and any status, so that an object can fail to decode.
#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize)]
#[kube(
    group = "test.example.com",
    version = "v1",
    kind = "Widget",
    namespaced,
    status = "Value",
    schema = "disabled"
)]
#[serde(default)]
pub struct WidgetSpec {
    pub size: u32,
    pub mode: String,
    pub password: Option<String>,
}

/// A CRD in the group `test.example.com`. `changes` is merged into it, and `version` into its one
/// version.
pub fn crd(kind: &str, changes: Value, version: Value) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let free = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let schema = json!({"type": "object", "properties": {"spec": free, "status": free}});
    let mut v1 = json!({
        "name": "v1",
        "served": true,
        "storage": true,
        "subresources": {"status": {}},
        "schema": {"openAPIV3Schema": schema},
    });
    operator_core::json::patch::merge(&mut v1, &version);
    let mut spec = json!({
        "group": "test.example.com",
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [v1],
    });
    operator_core::json::patch::merge(&mut spec, &changes);
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{}", spec["group"].as_str().unwrap())},
        "spec": spec,
    })
}

/// The object's record; null if it has none.
pub fn record(object: &Value) -> Value {
    object["metadata"]["annotations"][RECORD]
        .as_str()
        .and_then(|record| serde_json::from_str(record).ok())
        .unwrap_or_default()
}

pub fn finalizers(object: &Value) -> Vec<&str> {
    object["metadata"]["finalizers"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(Value::as_str)
        .collect()
}

/// The object's condition of this type; null if it has none.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut all = object["status"]["conditions"].as_array().into_iter().flatten();
    all.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}
