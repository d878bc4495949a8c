//! Rewrites a child's `managedFields`, so that a field goes when its handler stops setting it.
//!
//! Server-side apply removes only what no other manager holds. Whoever created an object without
//! it, or restored it from a backup, holds every field.

use serde_json::{Value, json};

use super::bookkeeping;
use crate::{json::patch, name::OperatorName, object::Object, stored::mark::controller};

/// They fill in fields after creation, such as a claim's volume or a pod's node.
const KUBERNETES_MANAGERS: [&str; 3] = ["kube-controller-manager", "kube-scheduler", "kubelet"];

/// Whether an entry is that of our own server-side apply.
pub fn is_our_apply(entry: &Value, operator: &OperatorName) -> bool {
    entry["manager"] == operator.as_str() && entry["operation"] == "Apply"
}

/// The entries with the fields that we apply taken from every manager that did not apply them too.
/// A child that we made with a plain create gives up all of that create's fields. `None` if nothing
/// changes.
pub fn exclusive(child: &Object, entries: &[Value], operator: &OperatorName) -> Option<Value> {
    let label = format!("f:{}", operator.parent_label());
    let is_our_create = |entry: &Value| {
        entry["manager"] == operator.as_str()
            && entry["fieldsV1"]["f:metadata"]["f:labels"].get(&label).is_some()
    };
    take(child, entries, operator, is_our_create)
}

/// Like [`exclusive`], and also takes all the fields of those who made an object that we now adopt.
pub fn adopted(child: &Object, entries: &[Value], operator: &OperatorName) -> Option<Value> {
    let sets_controller =
        |entry: &Value| entry["fieldsV1"]["f:metadata"].get("f:ownerReferences").is_some();
    let is_known = controller(child).is_some() && entries.iter().any(sets_controller);
    // What a claim's creator chose cannot be changed, so it must not be removed either.
    let is_claim = child.kind() == Some("PersistentVolumeClaim");
    take(child, entries, operator, |entry| {
        let is_kubernetes = KUBERNETES_MANAGERS.iter().any(|name| entry["manager"] == *name);
        !is_claim && !is_kubernetes && (!is_known || sets_controller(entry))
    })
}

fn take(
    child: &Object,
    entries: &[Value],
    operator: &OperatorName,
    gives_all: impl Fn(&Value) -> bool,
) -> Option<Value> {
    let api_version = child.part("apiVersion")?;
    let (ours, mut others): (Vec<_>, Vec<_>) =
        entries.iter().cloned().partition(|entry| is_our_apply(entry, operator));
    let mut ours = ours.into_iter().next().unwrap_or_else(|| {
        json!({"manager": operator.as_str(), "operation": "Apply", "apiVersion": api_version, "fieldsType": "FieldsV1", "fieldsV1": {}})
    });
    // A field's path depends on the version.
    let is_comparable =
        |entry: &Value| entry["apiVersion"] == *api_version && entry["subresource"].is_null();
    if !is_comparable(&ours) {
        return None;
    }
    let mut changed = false;
    for entry in others.iter_mut().filter(|entry| is_comparable(entry)) {
        if gives_all(entry) {
            union(&mut ours["fieldsV1"], &movable(child, &entry["fieldsV1"]));
        } else if entry["operation"] == "Apply" {
            continue;
        }
        changed |= subtract(&mut entry["fieldsV1"], &ours["fieldsV1"]);
    }
    changed.then(|| {
        others.into_iter().chain([ours]).filter(|entry| !is_leaf(&entry["fieldsV1"])).collect()
    })
}

/// `owned` without what an apply must not remove on a guess: others' finalizers, owners and
/// bookkeeping, the status, and a replica count that an autoscaler may be in charge of.
fn movable(child: &Object, owned: &Value) -> Value {
    let mut movable = owned.clone();
    let mut stays = json!({"f:status": null, "f:metadata": {"f:finalizers": null, "f:ownerReferences": null}, "f:spec": {"f:replicas": null}});
    for (key, value) in patch::members(child.meta("annotations")) {
        if bookkeeping::is_annotation(child, key, value) {
            stays["f:metadata"]["f:annotations"][format!("f:{key}")] = Value::Null;
        }
    }
    remove(&mut movable, &stays);
    movable
}

/// Removes the paths that end in a null in `paths`.
fn remove(set: &mut Value, paths: &Value) {
    let Some(members) = set.as_object_mut() else { return };
    members.retain(|key, below| match paths.get(key) {
        None => true,
        Some(Value::Null) => false,
        Some(deeper) => {
            remove(below, deeper);
            !is_leaf(below)
        }
    });
}

/// In a field set, `{}` is a field, and the key `.` stands for a field that also has fields below
/// it.
fn is_leaf(set: &Value) -> bool {
    set.as_object().is_none_or(|members| members.is_empty())
}

fn union(set: &mut Value, more: &Value) {
    let Some(members) = set.as_object_mut() else { return };
    for (key, theirs) in patch::members(more) {
        let Some(own) = members.get_mut(key) else {
            members.insert(key.clone(), theirs.clone());
            continue;
        };
        if is_leaf(own) != is_leaf(theirs) && own.is_object() {
            own["."] = json!({});
        }
        union(own, theirs);
    }
}

/// Returns whether it removed anything.
fn subtract(set: &mut Value, less: &Value) -> bool {
    let mut changed = false;
    let Some(members) = set.as_object_mut() else { return false };
    members.retain(|key, own| {
        let Some(theirs) = less.get(key) else { return true };
        if is_leaf(own) {
            let goes = is_leaf(theirs) || theirs.get(".").is_some();
            changed |= goes;
            return !goes;
        }
        changed |=
            if is_leaf(theirs) { subtract(own, &json!({".": {}})) } else { subtract(own, theirs) };
        !is_leaf(own)
    });
    changed
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(manager: &str, operation: &str, fields: Value) -> Value {
        json!({"manager": manager, "operation": operation, "apiVersion": "v1", "fieldsType": "FieldsV1", "fieldsV1": fields})
    }

    fn setting() -> (Object, OperatorName) {
        (json!({"apiVersion": "v1"}).into(), OperatorName::new("op.io").unwrap())
    }

    #[test]
    fn only_the_fields_that_we_apply_are_taken_from_a_restore() {
        let (child, operator) = setting();
        let ours = entry("op.io", "Apply", json!({"f:data": {"f:a": {}}}));
        let rival = entry("rival", "Apply", json!({"f:data": {"f:a": {}}}));
        let restore = |fields| entry("restore", "Update", json!({"f:data": fields}));
        let after = [restore(json!({".": {}, "f:b": {}})), rival.clone(), ours.clone()];
        let before = [ours, restore(json!({".": {}, "f:a": {}, "f:b": {}})), rival];
        assert_eq!(exclusive(&child, &before, &operator), Some(json!(after)));
        assert_eq!(exclusive(&child, &after, &operator), None);
    }

    #[test]
    fn adoption_leaves_finalizers_replicas_and_what_kubernetes_filled_in() {
        let (child, operator) = setting();
        let stays =
            json!({"f:metadata": {"f:finalizers": {"v:\"x\"": {}}}, "f:spec": {"f:replicas": {}}});
        let mut made = stays.clone();
        made["f:spec"]["f:a"] = json!({});
        let scheduler = entry("kube-scheduler", "Update", json!({"f:spec": {"f:nodeName": {}}}));
        assert_eq!(
            adopted(&child, &[entry("helm", "Update", made), scheduler.clone()], &operator),
            Some(json!([
                entry("helm", "Update", stays),
                scheduler,
                entry("op.io", "Apply", json!({"f:spec": {"f:a": {}}}))
            ]))
        );
    }
}
