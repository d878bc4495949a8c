//! Rewrites a child's `managedFields`, so that the next apply removes the right fields.
//!
//! An apply removes a field that it no longer has if our entry had that field and no other manager
//! holds it. That is too little where somebody else holds what is really ours, as after a restore
//! from a backup. And it is too much for `spec.replicas`, which an autoscaler is to take over.
//!
//! Each function returns the new entries, or `None` if they stay as they are. The child must be
//! fresh from the server.

use serde_json::{Value, json};

use super::{
    Desired, LiveChild, bookkeeping, controller,
    field_set::{is_leaf, remove, subtract, union},
};
use crate::{json::patch, name::OperatorName, object::Object, stored::mark::Mark};

/// They fill in fields after creation, such as a claim's volume or a pod's node.
const KUBERNETES_MANAGERS: [&str; 3] = ["kube-controller-manager", "kube-scheduler", "kubelet"];

/// `kubectl rollout undo` is the one command that writes under this name. The others have their
/// own, such as `kubectl-edit`.
const ROLLOUT_UNDO_MANAGER: &str = "kubectl";

/// A child's entries while they are being rewritten.
struct Entries {
    api_version: Value,
    /// That of our own apply. It may have no fields yet.
    ours: Value,
    others: Vec<Value>,
    is_changed: bool,
}

impl Entries {
    fn of(child: &LiveChild, operator: &OperatorName) -> Self {
        let api_version = child.object.part("apiVersion").cloned().unwrap_or_default();
        let (mut ours, others): (Vec<_>, Vec<_>) = child.entries().into_iter().partition(|entry| {
            entry["manager"] == operator.as_str()
                && entry["operation"] == "Apply"
                && entry["subresource"].is_null()
        });
        let ours = ours.pop().unwrap_or_else(|| {
            json!({
                "manager": operator.as_str(),
                "operation": "Apply",
                "apiVersion": api_version,
                "fieldsType": "FieldsV1",
                "fieldsV1": {},
            })
        });
        Self { api_version, ours, others, is_changed: false }
    }

    /// Does two things for each other entry. It moves the fields that `given_up` returns, if any,
    /// to our entry. And it takes out those that the entry shares with ours, unless the entry is of
    /// a server-side apply that gives up nothing: that manager wants those fields too.
    fn take(&mut self, given_up: impl Fn(&Value) -> Option<Value>) {
        // A field's path depends on the API version.
        if self.ours["apiVersion"] != self.api_version {
            return;
        }
        for entry in &mut self.others {
            if entry["apiVersion"] != self.api_version || !entry["subresource"].is_null() {
                continue;
            }
            match given_up(entry) {
                Some(fields) => union(&mut self.ours["fieldsV1"], &fields),
                None if entry["operation"] == "Apply" => continue,
                None => {}
            }
            let before = entry["fieldsV1"].clone();
            subtract(&mut entry["fieldsV1"], &self.ours["fieldsV1"]);
            self.is_changed |= entry["fieldsV1"] != before;
        }
    }

    /// Takes the paths that end in a null out of our entry. Their values stay, with no manager.
    fn let_go_of(&mut self, paths: &Value) {
        let before = self.ours["fieldsV1"].clone();
        remove(&mut self.ours["fieldsV1"], paths);
        self.is_changed |= self.ours["fieldsV1"] != before;
    }

    fn finish(mut self) -> Option<Value> {
        if !self.is_changed {
            return None;
        }
        self.others.push(self.ours);
        self.others.retain(|entry| !is_leaf(&entry["fieldsV1"]));
        Some(self.others.into())
    }
}

/// Whether [`before_apply`] may change anything. A child from the store is enough to tell, so the
/// usual apply costs no read.
pub fn may_change_before_apply(child: &LiveChild, desired: &Desired<'_>, mark: &Mark) -> bool {
    let is_changed = child.mark.as_ref().is_none_or(|known| known.applied != mark.applied);
    let has_others = child.managers.others.is_some();
    (is_changed && has_others) || is_rolled_back(child) || drops_replicas(child, desired)
}

/// Whether `kubectl rollout undo` holds fields of the child's pod template.
pub(super) fn is_rolled_back(child: &LiveChild) -> bool {
    let quoted_name = format!("\"{ROLLOUT_UNDO_MANAGER}\"");
    child.managers.others.as_ref().is_some_and(|others| others.contains(&quoted_name))
        && child.managers.other_entries().iter().any(|entry| {
            entry["manager"] == ROLLOUT_UNDO_MANAGER && template_of_update(entry).is_some()
        })
}

/// Whether the next apply takes over the fields that another manager has in the child's pod
/// template, as after a rollback or a restore. It then removes those of them that it leaves out.
pub fn takes_over_template(child: &LiveChild, operator: &OperatorName) -> bool {
    is_rolled_back(child) || child.managers.foreign_writer_of_mark(operator).is_some()
}

/// The fields of a workload's pod template that an entry holds by an update.
fn template_of_update(entry: &Value) -> Option<&Value> {
    if entry["apiVersion"] != "apps/v1" || entry["operation"] != "Update" {
        return None;
    }
    entry["fieldsV1"]["f:spec"].get("f:template")
}

fn drops_replicas(child: &LiveChild, desired: &Desired<'_>) -> bool {
    let may_own = child.managers.our_fields.as_ref().is_some_and(|set| set.contains("f:replicas"));
    may_own
        && !desired.has_replicas()
        && child.our_fields().is_some_and(|set| set["f:spec"]["f:replicas"].is_object())
}

/// For an apply of `desired`, with `mark`, over a child of ours.
pub fn before_apply(
    child: &LiveChild,
    desired: &Desired<'_>,
    mark: &Mark,
    operator: &OperatorName,
) -> Option<Value> {
    let label = format!("f:{}", operator.parent_label());
    let writer_of_old_mark = writer_of_old_mark(child, mark, operator);
    let mut entries = Entries::of(child, operator);
    entries.take(|entry| {
        let fields = &entry["fieldsV1"];
        // A child with a generated name is made by a plain create, which holds all of its fields.
        let is_our_create = entry["manager"] == operator.as_str()
            && fields["f:metadata"]["f:labels"].get(&label).is_some();
        if is_our_create {
            return Some(movable(&child.object, fields));
        }
        // What a rollback puts into the pod template is no addition of its own, which would stay,
        // but an earlier desired object of ours.
        let has_rolled_back = entry["manager"] == ROLLOUT_UNDO_MANAGER
            || writer_of_old_mark.as_ref() == Some(&entry["manager"]);
        if !has_rolled_back {
            return None;
        }
        let template = template_of_update(entry)?;
        Some(json!({"f:spec": {"f:template": template}}))
    });
    if !desired.has_replicas() {
        entries.let_go_of(&json!({"f:spec": {"f:replicas": null}}));
    }
    entries.finish()
}

/// The manager that has put back the mark of an earlier desired object. A Deployment's rollback
/// does that, whichever tool asks for it.
fn writer_of_old_mark(child: &LiveChild, mark: &Mark, operator: &OperatorName) -> Option<Value> {
    if child.mark.as_ref()?.applied == mark.applied {
        return None;
    }
    Some(child.managers.foreign_writer_of_mark(operator)?["manager"].take())
}

/// For an object that is being adopted: takes over the fields of those who made it.
pub fn adopted(child: &LiveChild, operator: &OperatorName) -> Option<Value> {
    let object = &child.object;
    let mut entries = Entries::of(child, operator);
    // If an earlier operator controls it, only that operator made it, and others added to it.
    let has_known_maker = controller(object).is_some() && entries.others.iter().any(sets_owners);
    // What cannot be changed must not be removed either.
    let is_immutable = object.kind() == Some("PersistentVolumeClaim")
        || object.part("immutable") == Some(&Value::Bool(true));
    entries.take(|entry| {
        let is_kubernetes = KUBERNETES_MANAGERS.iter().any(|name| entry["manager"] == *name);
        let is_maker = !is_kubernetes && (!has_known_maker || sets_owners(entry));
        if is_maker && !is_immutable { Some(movable(object, &entry["fieldsV1"])) } else { None }
    });
    entries.finish()
}

fn sets_owners(entry: &Value) -> bool {
    entry["fieldsV1"]["f:metadata"].get("f:ownerReferences").is_some()
}

/// For a child that was created with what it [`carried`](super::replacement::carried) over from its
/// predecessor. Those fields are not ours, so the next apply of `desired` must not remove them. A
/// tool's marks stay ours, and go when the template next changes.
pub fn after_carrying(
    child: &LiveChild,
    carried: &Value,
    desired: &Value,
    operator: &OperatorName,
) -> Option<Value> {
    let mut paths = json!({});
    if desired["spec"]["replicas"].is_null() {
        paths["f:spec"]["f:replicas"] = Value::Null;
    }
    for part in ["labels", "annotations"] {
        let desired = &desired["spec"]["template"]["metadata"][part];
        for (key, value) in patch::members(&carried["spec"]["template"]["metadata"][part]) {
            if desired.get(key).is_none() && !bookkeeping::is_any_tools(part, key, value) {
                let metadata = &mut paths["f:spec"]["f:template"]["f:metadata"];
                metadata[format!("f:{part}")][format!("f:{key}")] = Value::Null;
            }
        }
    }
    let mut entries = Entries::of(child, operator);
    entries.let_go_of(&paths);
    entries.finish()
}

/// For a child that was applied [as admitted](super::admitted), without the fields that admission
/// had removed. `source` has those in our entry, and so must the child, or they would look removed
/// by another writer.
pub fn after_substituting(
    child: &LiveChild,
    source: &LiveChild,
    operator: &OperatorName,
) -> Option<Value> {
    let mut body_fields = source.our_fields()?;
    remove(&mut body_fields, &json!({"f:metadata": null}));
    let mut entries = Entries::of(child, operator);
    let before = entries.ours["fieldsV1"].clone();
    union(&mut entries.ours["fieldsV1"], &body_fields);
    entries.is_changed = entries.ours["fieldsV1"] != before;
    entries.finish()
}

/// The entries as they are, to put them back later.
pub fn unchanged(child: &LiveChild) -> Value {
    child.entries().into()
}

/// `fields` without what an apply must not remove on a guess: others' finalizers, owners and
/// bookkeeping, the status, and a count of replicas that an autoscaler may be in charge of.
fn movable(child: &Object, fields: &Value) -> Value {
    let mut stays = json!({
        "f:status": null,
        "f:metadata": {"f:finalizers": null, "f:ownerReferences": null},
        "f:spec": {"f:replicas": null},
    });
    for key in bookkeeping::among(child.meta("annotations")) {
        stays["f:metadata"]["f:annotations"][format!("f:{key}")] = Value::Null;
    }
    let mut movable = fields.clone();
    remove(&mut movable, &stays);
    movable
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(manager: &str, operation: &str, fields: Value) -> Value {
        json!({
            "manager": manager, "operation": operation, "apiVersion": "apps/v1",
            "fieldsType": "FieldsV1", "fieldsV1": fields,
        })
    }

    fn operator() -> OperatorName {
        OperatorName::new("op.io").unwrap()
    }

    fn child(entries: &[Value]) -> LiveChild {
        let object = json!({"apiVersion": "apps/v1"}).into();
        LiveChild::fresh(object, Some(&json!(entries).to_string()), &operator())
    }

    fn rewritten(entries: &[Value], body: Value) -> Option<Value> {
        let json = body.to_string();
        let resource = crate::resource::ResourceId::new("apps", "v1", "deployments");
        let desired = Desired::parse(json.as_bytes(), &resource).unwrap();
        before_apply(&child(entries), &desired, &Mark::default(), &operator())
    }

    #[test]
    fn only_the_fields_that_we_apply_are_taken_from_a_restore() {
        let ours = entry("op.io", "Apply", json!({"f:data": {"f:a": {}}}));
        let rival = entry("rival", "Apply", json!({"f:data": {"f:a": {}}}));
        let restore = |fields| entry("restore", "Update", json!({"f:data": fields}));
        let after = [restore(json!({".": {}, "f:b": {}})), rival.clone(), ours.clone()];
        let before = [ours, restore(json!({".": {}, "f:a": {}, "f:b": {}})), rival];
        assert_eq!(rewritten(&before, json!({})), Some(json!(after)));
        assert_eq!(rewritten(&after, json!({})), None);
    }

    #[test]
    fn replicas_are_let_go_of_when_the_desired_object_drops_them() {
        let ours = |spec| [entry("op.io", "Apply", json!({"f:spec": spec}))];
        let before = ours(json!({"f:replicas": {}, "f:a": {}}));
        assert_eq!(rewritten(&before, json!({"spec": {"replicas": 2}})), None);
        assert_eq!(rewritten(&before, json!({})), Some(json!(ours(json!({"f:a": {}})))));
    }

    #[test]
    fn a_rollbacks_template_is_taken_and_an_edits_is_not() {
        let template = |field: &str| json!({"f:spec": {"f:template": {field: {}}}});
        let edit = entry("kubectl-edit", "Update", template("f:added"));
        let before = [entry("kubectl", "Update", template("f:old")), edit.clone()];
        let after = [edit, entry("op.io", "Apply", template("f:old"))];
        assert_eq!(rewritten(&before, json!({})), Some(json!(after)));
    }

    #[test]
    fn adoption_leaves_finalizers_replicas_and_what_kubernetes_filled_in() {
        let stays =
            json!({"f:metadata": {"f:finalizers": {"v:\"x\"": {}}}, "f:spec": {"f:replicas": {}}});
        let mut made = stays.clone();
        made["f:spec"]["f:a"] = json!({});
        let scheduler = entry("kube-scheduler", "Update", json!({"f:spec": {"f:nodeName": {}}}));
        assert_eq!(
            adopted(&child(&[entry("helm", "Update", made), scheduler.clone()]), &operator()),
            Some(json!([
                entry("helm", "Update", stays),
                scheduler,
                entry("op.io", "Apply", json!({"f:spec": {"f:a": {}}}))
            ]))
        );
    }
}
