//! How a child is marked as ours, and whether it is up to date.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{backoff::fingerprint, digest::Digest, name::OperatorName, object::Object, patch};

/// The key suffix of the label that holds the parent's UID. Watches select on it.
pub const PARENT_LABEL: &str = "parent-uid";
/// The key suffix of the annotation that holds a [`Mark`].
pub const MARK_ANNOTATION: &str = "parent";

/// The finalizer that the API server adds for `kubectl delete --cascade=orphan`.
pub const ORPHAN_FINALIZER: &str = "orphan";

/// Who made a child, and for whom. It is stored on users' objects: see docs/record.md.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    /// The parent's resource, like `databases.example.com`.
    pub resource: String,
    /// The parent's `namespace/name`.
    pub key: String,
    /// The parent's UID.
    pub uid: String,
    /// The name of the handler that made the child.
    pub handler: String,
    /// The child's own `namespace/name`, so that a copy of it is not taken for ours. A generated
    /// name is not known in advance, so then this ends with the prefix and a `*`.
    pub child: String,
    /// The digest of what the handler asked for.
    pub applied: Digest,
}

impl Mark {
    /// The mark on `child`, unless it was copied there from another object.
    pub fn on(child: &Object, operator: &OperatorName) -> Option<Self> {
        let mark: Self = serde_json::from_str(child.annotation(&operator.key(MARK_ANNOTATION))?).ok()?;
        let namespace = child.namespace().unwrap_or_default();
        let prefix = || child.meta("generateName").as_str().unwrap_or_default();
        let is_named = mark.child == format!("{namespace}/{}", child.name());
        (is_named || mark.child == format!("{namespace}/{}*", prefix())).then_some(mark)
    }
}

/// The UID of the object that controls `child`, by its owner references.
pub fn controller_uid(child: &Object) -> Option<&str> {
    let owners = child.meta("ownerReferences").as_array()?;
    owners.iter().find(|owner| owner["controller"] == true)?["uid"].as_str()
}

/// Whether `child` belongs to the parent with this UID, by its controller reference or else by its mark.
pub fn belongs_to(child: &Object, parent_uid: &str, operator: &OperatorName) -> bool {
    match controller_uid(child) {
        Some(controller) => controller == parent_uid,
        None => Mark::on(child, operator).is_some_and(|mark| mark.uid == parent_uid),
    }
}

/// Whether the garbage collector honours an owner reference from a child in `namespace` to `parent`.
pub fn can_own(parent: &Object, namespace: Option<&str>) -> bool {
    parent.namespace().is_none() || parent.namespace() == namespace
}

/// Whether a child that we gave an owner reference has lost it, as it does when its parent is
/// deleted with `--cascade=orphan`.
pub fn is_orphaned(child: &Object, parent: &Object) -> bool {
    can_own(parent, child.namespace()) && controller_uid(child).is_none()
}

/// Takes the owner reference to `parent` out of `wanted`.
pub fn remove_owner(wanted: &mut Value, parent: &Object) {
    if let Some(Value::Array(owners)) = wanted["metadata"].get_mut("ownerReferences") {
        owners.retain(|owner| owner["uid"] != parent.uid());
    }
}

/// Removes the status and server-set metadata from `wanted`.
pub fn strip_server_fields(wanted: &mut Value, is_secret: bool) {
    patch::drop_nulls(wanted);
    let Some(members) = wanted.as_object_mut() else { return };
    members.remove("status");
    if let Some(Value::Object(metadata)) = members.get_mut("metadata") {
        let ours =
            ["name", "generateName", "namespace", "labels", "annotations", "finalizers", "ownerReferences"];
        metadata.retain(|key, _| ours.contains(&key.as_str()));
    }
    // The server folds stringData into data, where apply can neither compare nor remove it.
    if is_secret && let Some(Value::Object(texts)) = members.remove("stringData") {
        let encoded =
            texts.iter().map(|(key, text)| (key, BASE64_STANDARD.encode(text.as_str().unwrap_or_default())));
        patch::merge(wanted, &json!({"data": encoded.collect::<Value>()}));
    }
}

/// Adds the label, the mark and, where one is allowed, the owner reference.
pub fn set_owner(wanted: &mut Value, mark: &Mark, parent: &Object, operator: &OperatorName) {
    let mut metadata = json!({
        "labels": {operator.key(PARENT_LABEL): mark.uid},
        "annotations": {operator.key(MARK_ANNOTATION): serde_json::to_string(mark).unwrap_or_default()},
    });
    if can_own(parent, wanted["metadata"]["namespace"].as_str()) {
        let (api_version, kind) = (&parent.value()["apiVersion"], &parent.value()["kind"]);
        let owner = json!({"apiVersion": api_version, "kind": kind, "name": parent.name(), "uid": parent.uid(), "controller": true});
        let others = wanted["metadata"]["ownerReferences"].as_array().into_iter().flatten();
        metadata["ownerReferences"] =
            others.filter(|other| other["uid"] != parent.uid()).cloned().chain([owner]).collect();
    }
    patch::merge(wanted, &json!({"metadata": metadata}));
}

/// A hash of a child without its metadata and status.
pub fn body_fingerprint(child: &Object) -> u64 {
    let mut body = child.user_content();
    body.remove("metadata");
    fingerprint(body)
}

/// Whether applying `wanted` would change nothing. `applied` is the [`body_fingerprint`] after our last
/// apply of the same value. It is preferred, since defaults and webhooks alter what is stored.
pub fn is_right(wanted: &Value, child: &Object, applied: Option<u64>) -> bool {
    let metadata_holds = patch::members(&wanted["metadata"]).all(|(key, ours)| {
        let stored = child.meta(key);
        let is_listed =
            |entry| stored.as_array().into_iter().flatten().any(|held| covers(held, entry, false));
        match ours {
            // Others add their own entries to these lists.
            Value::Array(ours) => ours.iter().all(is_listed),
            Value::Object(ours) => ours.iter().all(|(key, value)| stored[key] == *value),
            _ => ours == stored,
        }
    });
    let mut body = patch::members(wanted).filter(|(key, _)| *key != "metadata");
    match applied {
        _ if !metadata_holds => false,
        Some(applied) => applied == body_fingerprint(child),
        None => body.all(|(key, ours)| covers(&child.value()[key], ours, false)),
    }
}

fn covers(stored: &Value, ours: &Value, is_quantity: bool) -> bool {
    match (stored, ours) {
        (Value::Null, _) => patch::is_zero(ours) && ours.as_object().is_none_or(|map| map.is_empty()),
        (Value::Object(_), Value::Object(members)) => members.iter().all(|(key, member)| {
            let holds_quantities = ["requests", "limits", "hard", "capacity"].contains(&key.as_str());
            covers(&stored[key], member, is_quantity || holds_quantities)
        }),
        (Value::Array(stored), Value::Array(ours)) => {
            stored.len() == ours.len()
                && stored.iter().zip(ours).all(|(stored, ours)| covers(stored, ours, false))
        }
        _ if patch::same(stored, ours) => true,
        _ => is_quantity && quantity(stored).is_some_and(|stored| Some(stored) == quantity(ours)),
    }
}

/// In thousandths. The server rewrites `0.5` as `500m`, and `1024Mi` as `1Gi`.
fn quantity(value: &Value) -> Option<i128> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let letters = ["m", "", "K", "M", "G", "T", "P"];
    let power = |letter: &str| letters.iter().position(|known| *known == letter).map(|at| at as i32 - 1);
    let scale = match suffix.strip_suffix('i') {
        Some(letter) => 1024_f64.powi(power(letter)?),
        None => 1000_f64.powi(power(if suffix == "k" { "K" } else { suffix })?),
    };
    Some((number.parse::<f64>().ok()? * scale * 1000.0).round() as i128)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_and_respellings_are_no_drift_but_edits_are() {
        let wanted = json!({"metadata": {"name": "a"}, "spec": {"paused": false, "list": [{"limits": {"cpu": "0.5", "memory": "1024Mi"}}]}});
        let item = json!({"defaulted": 1, "limits": {"cpu": "500m", "memory": "1Gi"}});
        let stored = |spec| Object::from(json!({"metadata": {"name": "a", "uid": "u"}, "spec": spec}));
        assert!(is_right(&wanted, &stored(json!({"list": [item], "other": 2})), None));
        assert!(!is_right(&wanted, &stored(json!({"list": [item], "paused": true})), None));
        assert!(!is_right(&wanted, &stored(json!({"list": [item, item]})), None));
        assert!(!is_right(
            &wanted,
            &stored(json!({"list": [{"limits": {"cpu": "1", "memory": "1Gi"}}]})),
            None
        ));

        let injected = stored(json!({"list": [item, "sidecar"]}));
        assert!(is_right(&wanted, &injected, Some(body_fingerprint(&injected))));
    }

    #[test]
    fn a_copy_of_a_child_is_not_ours() {
        let operator = OperatorName::new("op.example.com").unwrap();
        let parent = Object::from(json!({"metadata": {"name": "p", "namespace": "home", "uid": "u"}}));
        let stored = r#"{"resource":"as.b.c","key":"home/p","uid":"u","handler":"h","child":"away/c","applied":"AAECAwQFBgcICQoL"}"#;
        let mut child = json!({"metadata": {"name": "c", "namespace": "away"}});
        set_owner(&mut child, &serde_json::from_str(stored).unwrap(), &parent, &operator);
        assert_eq!(child["metadata"]["annotations"]["op.example.com/parent"], stored);
        assert_eq!(child["metadata"].get("ownerReferences"), None);
        assert!(belongs_to(&child.clone().into(), "u", &operator));
        child["metadata"]["name"] = "copy".into();
        assert!(!belongs_to(&child.into(), "u", &operator));
    }
}
