//! Leaves the `caBundle` of a CRD's conversion webhook without a field manager.
//!
//! Helm 4 or `kubectl apply --server-side` applies the CRD's `spec.conversion`, and the operator or
//! cert-manager then writes the `caBundle` into it. Say a later release has only one version, and
//! so no conversion. Its apply removes `spec.conversion`, except for the `caBundle`, which another
//! manager owns. The server refuses a conversion that has nothing but a bundle, so the upgrade
//! fails.
//!
//! Making Helm the bundle's manager would not help: Helm's manifest has no bundle, so each apply
//! would remove the bundle. A field with no manager stays while the conversion is applied, and is
//! removed together with the conversion.

use serde_json::{Value, json};

use crate::json::patch;

/// The merge patch that takes `spec.conversion` out of each `managedFields` entry, except the
/// entries that own the conversion's `strategy`. `None` if there is nothing to take out. `metadata`
/// is the CRD's.
pub fn disown_ca_bundle(metadata: &Value) -> Option<Value> {
    let stored = patch::items(&metadata["managedFields"]);
    let entries: Vec<_> = stored.iter().cloned().filter_map(without_conversion).collect();
    // The server ignores a patch that sets `managedFields` to an empty list. Such a patch would
    // change nothing, and so be sent again and again.
    if entries == stored || entries.is_empty() {
        return None;
    }
    Some(json!({
        "metadata": {"resourceVersion": metadata["resourceVersion"], "managedFields": entries},
    }))
}

/// A `managedFields` entry without its fields of `spec.conversion`; `None` if it then owns nothing.
/// An entry that owns the conversion's `strategy` is returned unchanged.
fn without_conversion(mut entry: Value) -> Option<Value> {
    let conversion = &entry["fieldsV1"]["f:spec"]["f:conversion"];
    if conversion.is_null() || conversion.get("f:strategy").is_some() {
        return Some(entry);
    }
    let fields = entry["fieldsV1"].as_object_mut()?;
    let spec = fields.get_mut("f:spec")?.as_object_mut()?;
    spec.remove("f:conversion");
    if spec.is_empty() {
        fields.remove("f:spec");
    }
    if fields.is_empty() { None } else { Some(entry) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_manager_of_the_strategy_keeps_its_part_of_the_conversion() {
        let entry = |spec: Value| json!({"fieldsV1": {"f:spec": spec}});
        let bundle = json!({"f:webhook": {"f:clientConfig": {"f:caBundle": {}}}});
        let helm = entry(json!({"f:conversion": {"f:strategy": {}, "f:webhook": {}}}));
        let injector = entry(json!({"f:conversion": bundle}));
        let editor = entry(json!({"f:conversion": bundle, "f:versions": {}}));
        let patch = disown_ca_bundle(&json!({"managedFields": [helm, injector, editor]})).unwrap();
        let kept = json!([helm, entry(json!({"f:versions": {}}))]);
        assert_eq!(patch["metadata"]["managedFields"], kept);
        assert_eq!(disown_ca_bundle(&patch["metadata"]), None);
    }
}
