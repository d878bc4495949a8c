//! Compares the CRD that is installed with the CRD that this release of the operator would install,
//! for the command `plan` to print. `crds --dir` compares with the committed CRD in the same way.
//!
//! All that the release sets is compared: the versions with their schemas, the names, the scope, the
//! strategy of conversion, and the release's own labels and annotations.

use serde_json::Value;

use super::{
    breaking::possible_misfits,
    changes::{FieldChange, changes},
    misfits::Misfit,
};
use crate::{
    json::patch,
    redact::{Scrubber, Secrecy},
};

/// The keywords that `misfits.rs` skips when it checks stored objects against the new schema. Only
/// the API server can apply them.
const UNCHECKED_KEYWORDS: [&str; 7] =
    ["allOf", "anyOf", "format", "not", "oneOf", "pattern", "x-kubernetes-validations"];

/// The difference between an installed CRD and this release's.
#[derive(Debug)]
pub struct CrdChange {
    /// The fields that differ. The path of a field in a version begins with the version's name.
    pub fields: Vec<FieldChange>,
    /// Why the API server would refuse the new CRD; empty if no reason is known.
    pub refusals: Vec<String>,
}

impl CrdChange {
    /// Compares two CRDs. What the API server fills in does not count, and neither does the address
    /// of the conversion webhook.
    pub fn between(installed: &Value, wanted: &Value) -> Self {
        let mut fields = changes(
            &compared_parts(installed, wanted),
            &compared_parts(wanted, wanted),
            &Secrecy::default(),
            &Scrubber::default(),
        );
        fields.retain(|field| !is_dropped_by_the_server(field));
        Self { fields, refusals: refusals(installed, wanted) }
    }

    /// The changes from `earlier` to `wanted` that could lose or invalidate stored data, whatever
    /// objects there are. Each names its version and its field.
    pub fn breaking(earlier: &Value, wanted: &Value) -> Vec<String> {
        let mut found = refusals(earlier, wanted);
        if earlier["spec"]["names"]["kind"] != wanted["spec"]["names"]["kind"] {
            found.push("its kind cannot change".into());
        }
        for (name, version) in versions(earlier) {
            let Some(schema) = Self::schema(wanted, name) else {
                if version["storage"] == true {
                    found.push(format!(
                        "{name} is dropped, and objects are stored in it; first release both \
                         versions, and run `migrate`"
                    ));
                }
                continue;
            };
            for misfit in possible_misfits(&version["schema"]["openAPIV3Schema"], schema) {
                found.push(format!("{name}: {}", describe(&misfit)));
            }
        }
        found
    }

    /// The schema of one version of a CRD; `None` if the CRD has no such version.
    pub fn schema<'a>(crd: &'a Value, version: &str) -> Option<&'a Value> {
        let (_, version) = versions(crd).find(|(name, _)| *name == version)?;
        Some(&version["schema"]["openAPIV3Schema"])
    }

    /// Whether the new CRD adds or changes a rule that [`misfits`](super::misfits()) does not
    /// check, such as a `pattern`. Stored objects may then be invalid although no misfit was found.
    pub fn has_unchecked_rules(&self) -> bool {
        self.fields.iter().any(|field| {
            let mut keys = field.path.split(['.', '[', ']', '"']);
            field.new.is_some() && keys.any(|key| UNCHECKED_KEYWORDS.contains(&key))
        })
    }
}

fn describe(misfit: &Misfit) -> String {
    match misfit {
        Misfit::Lost(path) => {
            format!("{path} is dropped; if it was renamed, keep the old name as a serde `alias`")
        }
        Misfit::Invalid(path, "required") => {
            format!("{path} is newly required; make it an `Option`, or give it a default")
        }
        Misfit::Invalid(path, keyword) => {
            let place = if path.is_empty() { "the object" } else { path };
            format!("{place} accepts less than before, by its `{keyword}`")
        }
    }
}

/// Each entry of a CRD's `spec.versions`, with its name.
fn versions(crd: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let versions = patch::items(&crd["spec"]["versions"]);
    versions.iter().filter_map(|version| Some((version["name"].as_str()?, version)))
}

/// The parts of a CRD that are compared. Each version is put under its name, so that the order of
/// the versions does not matter. A label or an annotation counts only if `wanted` has its key, since
/// tools such as Helm add their own.
fn compared_parts(crd: &Value, wanted: &Value) -> Value {
    let mut parts: Value = versions(crd).map(|(name, version)| (name, version.clone())).collect();
    for key in ["kind", "shortNames", "categories"] {
        parts["names"][key] = crd["spec"]["names"][key].clone();
    }
    let names = &crd["spec"]["names"];
    let kind = names["kind"].as_str().unwrap_or_default();
    parts["names"]["singular"] = text_or(&names["singular"], &kind.to_lowercase());
    parts["names"]["listKind"] = text_or(&names["listKind"], &format!("{kind}List"));
    parts["scope"] = crd["spec"]["scope"].clone();
    parts["conversion"]["strategy"] = text_or(&crd["spec"]["conversion"]["strategy"], "None");
    for part in ["labels", "annotations"] {
        for (key, _) in patch::members(&wanted["metadata"][part]) {
            if let Some(value) = crd["metadata"][part].get(key) {
                parts["metadata"][part][key] = value.clone();
            }
        }
    }
    parts
}

/// The string in `value`, or else `default`, which is what the API server would fill in.
fn text_or(value: &Value, default: &str) -> Value {
    value.as_str().unwrap_or(default).into()
}

/// Whether `field` only seems to be added: it has an empty value, which the API server leaves out
/// when it stores a CRD.
fn is_dropped_by_the_server(field: &FieldChange) -> bool {
    // As a default or a bound, an empty value has a meaning, and the server stores it.
    let is_default_or_bound =
        [".default", ".minimum", ".maximum"].iter().any(|key| field.path.ends_with(key));
    if field.old.is_some() || is_default_or_bound || field.path.starts_with("metadata.") {
        return false;
    }
    match field.new.as_deref() {
        Some("false" | "0" | "\"\"") => true,
        Some("{}") => field.path.ends_with(".properties"),
        _ => false,
    }
}

/// Why the API server would refuse to replace `installed` with `wanted`.
fn refusals(installed: &Value, wanted: &Value) -> Vec<String> {
    let mut refusals = Vec::new();
    let stored_versions = patch::items(&installed["status"]["storedVersions"]);
    for stored in stored_versions.iter().filter_map(Value::as_str) {
        if !versions(wanted).any(|(name, _)| name == stored) {
            refusals.push(format!(
                "it drops {stored}, in which objects may be stored; run `migrate` first"
            ));
        }
    }
    if installed["spec"]["scope"] != wanted["spec"]["scope"] {
        refusals.push("its scope cannot change".into());
    }
    refusals
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_conversion_and_our_labels_count_but_defaults_and_other_labels_do_not() {
        let names = json!({"kind": "Beam", "singular": "beam", "listKind": "BeamList"});
        let installed = json!({
            "metadata": {"labels": {"theirs": "a"}},
            "spec": {"names": names, "conversion": {"strategy": "None"}},
        });
        let mut wanted = json!({"spec": {"names": {"kind": "Beam"}}});
        assert!(CrdChange::between(&installed, &wanted).fields.is_empty());

        wanted["metadata"]["labels"]["ours"] = json!("");
        wanted["spec"]["conversion"]["strategy"] = json!("Webhook");
        let fields = CrdChange::between(&installed, &wanted).fields;
        let paths: Vec<_> = fields.iter().map(|field| field.path.as_str()).collect();
        assert_eq!(paths, ["conversion.strategy", "metadata.labels.ours"]);
    }
}
