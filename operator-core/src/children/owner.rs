//! Whose child an object is, and the label, the mark and the owner reference that say so.
//!
//! The label lets a watch select children. The mark says which parent and which handler a child is
//! from, also where there can be no owner reference. The owner reference has the garbage collector
//! delete the child with its parent.

use serde_json::{Value, json};

use super::{Desired, FOREGROUND_FINALIZER, LiveChild};
use crate::{
    json::{outline::Outline, patch},
    name::{MARK_ANNOTATION, OperatorName},
    object::Object,
    stored::{child_record::ChildRecord, mark::Mark},
};

/// An object whose handlers make children.
#[derive(Clone, Copy)]
pub struct Parent<'a> {
    /// The object.
    pub object: &'a Object,
    /// Its resource, as a [`Mark`] names it.
    pub resource: &'a str,
    /// Its `namespace/name`.
    pub key: &'a str,
    /// What its record says about children.
    pub record: &'a ChildRecord,
    /// The operator that handles it.
    pub operator: &'a OperatorName,
}

/// What an object is to a parent.
#[derive(Debug, PartialEq)]
pub enum Claim {
    /// Its child.
    Ours,
    /// The child of an earlier parent of this name, as after a restore. It is taken back, with this
    /// mark, before any handler runs.
    Restored(Mark),
    /// Either that, or a copy of a child that some controller has made. It is taken back only when
    /// a handler asks for a child of this kind and name.
    RestoredOrCopied(Mark),
    /// Nobody's. It can be adopted.
    Unowned,
    /// Somebody else's. The text says whose, and what to do.
    Foreign(String),
}

/// The keys under which the store finds a child for its parent.
#[derive(Clone, Debug, PartialEq)]
pub struct ParentLink {
    /// The UID of the child's controller, or else the one in its mark. It is empty if the mark does
    /// not name this object as it is.
    pub uid: Box<str>,
    /// If the child has no controller: the [`name`](Self::name) of the parent that could take it
    /// back.
    pub name: Option<Box<str>>,
    /// Whether the child's label has that UID. Without the label, the watch may not see the child.
    pub is_labelled: bool,
}

impl ParentLink {
    /// `None` for an object with no controller and no mark.
    pub fn of(child: &Object, operator: &OperatorName) -> Option<Self> {
        let (uid, mark): (Box<str>, _) = if let Some(owner) = controller(child) {
            (owner["uid"].as_str()?.into(), None)
        } else if let Some(mark) = Mark::on(child, operator) {
            (mark.uid.as_str().into(), Some(mark))
        } else {
            (Box::default(), Some(Mark::after_restore(child, operator)?))
        };
        let name = mark.map(|mark| Self::name(&mark.resource, &mark.key).into());
        Some(Self { is_labelled: child.label(operator.parent_label()) == Some(&uid), uid, name })
    }

    /// Names a parent by its resource and its `namespace/name`. No UID looks like this.
    pub fn name(resource: &str, key: &str) -> String {
        format!("{resource}/{key}")
    }
}

/// The owner reference of the object that controls `child`.
pub fn controller(child: &Object) -> Option<&Value> {
    owner_references(child).find(|owner| owner["controller"] == true)
}

pub(super) fn owner_references(child: &Object) -> impl Iterator<Item = &Value> {
    child.meta("ownerReferences").as_array().into_iter().flatten()
}

/// Whether the garbage collector honours an owner reference from a child in `namespace` to
/// `parent`.
pub fn can_own(parent: &Object, namespace: Option<&str>) -> bool {
    parent.namespace().is_none() || parent.namespace() == namespace
}

/// Whether `--adopt-children` takes `child`, if its controller is a handled object.
pub fn is_adoptable(child: &Object) -> bool {
    controller(child).is_some() && any_mark(child).is_none() && !child.is_deleting()
}

/// The mark of any operator on this SDK, with that operator's name.
fn any_mark(child: &Object) -> Option<(&str, Mark)> {
    patch::members(child.meta("annotations")).find_map(|(key, value)| {
        let operator = key.strip_suffix(MARK_ANNOTATION)?.strip_suffix('/')?;
        let mark = Mark::parse(value.as_str()?)?;
        if mark.names(child) { Some((operator, mark)) } else { None }
    })
}

/// Takes `blockOwnerDeletion` out of the controller reference in a request. Returns whether it was
/// there.
pub fn unblock_owner_deletion(body: &mut Value) -> bool {
    let Some(Value::Array(owners)) = body.pointer_mut("/metadata/ownerReferences") else {
        return false;
    };
    let Some(Value::Object(owner)) = owners.iter_mut().find(|owner| owner["controller"] == true)
    else {
        return false;
    };
    owner.remove("blockOwnerDeletion").is_some()
}

impl Parent<'_> {
    /// Whose `child` is. A controller reference outranks a mark.
    pub fn claim(&self, child: &LiveChild) -> Claim {
        if let Some(owner) = controller(&child.object) {
            return self.claim_of_controlled(owner, child.mark.as_ref());
        }
        match &child.mark {
            Some(mark) if mark.uid == self.object.uid() => {
                if child.may_have_a_copied_mark(self.operator) {
                    Claim::RestoredOrCopied(mark.clone())
                } else {
                    Claim::Ours
                }
            }
            Some(mark) if self.is_named_by(mark) => self.claim_by_name(mark, &child.object),
            _ => self.claim_of_changed(&child.object).unwrap_or_else(|| claim_of_others(child)),
        }
    }

    fn is_named_by(&self, mark: &Mark) -> bool {
        mark.resource == self.resource && mark.key == self.key
    }

    /// Whether this parent was restored from a backup of the one that `mark` was written for.
    fn is_restored_from(&self, mark: &Mark) -> bool {
        self.record.copied_from.as_ref() == Some(&mark.uid)
    }

    fn claim_of_controlled(&self, owner: &Value, mark: Option<&Mark>) -> Claim {
        if owner["uid"] == self.object.uid() {
            return Claim::Ours;
        }
        if mark.is_some_and(|mark| self.is_named_by(mark)) {
            return Claim::Foreign(
                "it belongs to an earlier parent of this name; to keep it, remove its owner \
                 reference"
                    .into(),
            );
        }
        let kind = owner["kind"].as_str().unwrap_or_default();
        let name = owner["name"].as_str().unwrap_or_default();
        Claim::Foreign(format!(
            "it does not belong to this parent: {kind} {name} controls it; choose another name"
        ))
    }

    /// For a mark that has this parent's name and another UID. Anyone can write a mark, so the name
    /// alone counts only where the parent's own users can write: in its namespace, or, for what a
    /// cluster-scoped parent has kept, in cluster scope. Elsewhere the mark must have the UID that
    /// the parent had before a restore.
    fn claim_by_name(&self, mark: &Mark, child: &Object) -> Claim {
        let is_beside = child.namespace() == self.object.namespace();
        let name_counts = is_beside && (child.namespace().is_some() || mark.keep);
        if name_counts || self.is_restored_from(mark) {
            Claim::Restored(mark.clone())
        } else {
            Claim::Unowned
        }
    }

    /// For an object whose mark does not name it, perhaps because a restore has changed it.
    fn claim_of_changed(&self, child: &Object) -> Option<Claim> {
        let mark = Mark::after_restore(child, self.operator)?;
        if !self.is_named_by(&mark) || mark.uid == self.object.uid() {
            return None;
        }
        // Tools that mirror a Secret to other namespaces copy its annotations too, and there may be
        // a parent of the same name there. But no handler will ever ask for a generated name.
        let written = Mark::parse(child.annotation(self.operator.mark())?)?;
        let is_certain = self.is_restored_from(&mark) || written.child.ends_with('*');
        match self.claim_by_name(&mark, child) {
            Claim::Restored(mark) if !is_certain => Some(Claim::RestoredOrCopied(mark)),
            claim => Some(claim),
        }
    }

    /// Whether marks in this namespace are believed: it is the parent's own, or the record names
    /// it.
    pub fn trusts(&self, namespace: Option<&str>) -> bool {
        namespace == self.object.namespace() || self.record.names(namespace)
    }

    /// Whether `list` shows `child`, unless it is being deleted.
    pub fn has(&self, child: &LiveChild) -> bool {
        self.trusts(child.object.namespace()) && self.claim(child) == Claim::Ours
    }

    /// Whether a child in `namespace` with this mark is to have an owner reference.
    pub fn should_own(&self, mark: &Mark, namespace: Option<&str>) -> bool {
        !mark.keep && !mark.swept && can_own(self.object, namespace)
    }

    /// Whether a child that had an owner reference has lost it, as after `--cascade=orphan`.
    pub fn has_orphaned(&self, child: &LiveChild) -> bool {
        let namespace = child.object.namespace();
        let had_reference = match &child.mark {
            Some(mark) => self.should_own(mark, namespace),
            None => can_own(self.object, namespace),
        };
        had_reference && controller(&child.object).is_none()
    }

    /// Whether a new child must go without an owner reference, and be deleted by the operator.
    /// During a foreground deletion the garbage collector deletes whatever names the parent, also
    /// the Job that a delete handler has just made.
    pub fn must_sweep_new_children(&self) -> bool {
        let has_finalizer = |wanted| self.object.finalizers().any(|name| name == wanted);
        self.object.is_deleting()
            && has_finalizer(FOREGROUND_FINALIZER)
            && has_finalizer(self.operator.finalizer())
    }

    /// A mark for the child with this `namespace/name`.
    pub fn mark(&self, handler: &str, child: String) -> Mark {
        Mark {
            resource: self.resource.into(),
            key: self.key.into(),
            uid: self.object.uid().into(),
            handler: handler.into(),
            child,
            ..Mark::default()
        }
    }

    /// The part of `child`'s metadata that is not as `mark` and the desired owner references ask.
    /// These are judged by their values, since a patch may have put them back.
    pub(super) fn wrong_marking(
        &self,
        child: &LiveChild,
        mark: &Mark,
        desired: &Desired<'_>,
    ) -> Option<&'static str> {
        let object = &child.object;
        if object.label(self.operator.parent_label()) != Some(self.object.uid()) {
            return Some("metadata.labels");
        }
        if !child.mark.as_ref().is_some_and(|live| mark.is_met_by(live)) {
            return Some("metadata.annotations");
        }
        let has_right_controller = match controller(object) {
            Some(_) if mark.keep => false,
            Some(owner) => owner["blockOwnerDeletion"] == true,
            None => !self.should_own(mark, object.namespace()),
        };
        let desired_owners =
            desired.members().get("metadata").and_then(|m| m.get("ownerReferences"));
        let has_desired_owners =
            desired_owners.map_or(&[][..], Outline::items).iter().all(|owner| {
                let uid = owner.get("uid").and_then(Outline::as_str);
                owner_references(object).any(|live| live["uid"].as_str() == uid.as_deref())
            });
        if has_right_controller && has_desired_owners {
            None
        } else {
            Some("metadata.ownerReferences")
        }
    }

    /// Adds the label, the mark and, if `owned`, the owner reference to the body of a request.
    pub fn add_marking(&self, body: &mut Value, mark: &Mark, owned: bool) {
        let mut metadata = self.label_and_mark(Some(mark));
        if owned {
            metadata["ownerReferences"] = self.owners(&body["metadata"]["ownerReferences"], true);
        }
        patch::merge(body, &patch::under("metadata", metadata));
    }

    /// The `metadata` of a merge patch that gives `child` this mark and, if `owned`, the owner
    /// reference. With no mark, it releases the child. `None` if the child is so already.
    pub fn remark(&self, child: &Object, mark: Option<&Mark>, owned: bool) -> Option<Value> {
        let mut metadata = self.label_and_mark(mark);
        let has_right_reference = match controller(child) {
            Some(owner) if owner["uid"] == self.object.uid() => {
                owned && owner["blockOwnerDeletion"] == true
            }
            _ => !owned,
        };
        if !has_right_reference {
            metadata["ownerReferences"] = self.owners(child.meta("ownerReferences"), owned);
        }
        let mut change = child.effect_of(&patch::under("metadata", metadata))?;
        Some(change["metadata"].take())
    }

    fn label_and_mark(&self, mark: Option<&Mark>) -> Value {
        json!({
            "labels": {self.operator.parent_label(): mark.map(|mark| &mark.uid)},
            "annotations": {self.operator.mark(): mark.map(Mark::encode)},
        })
    }

    /// An owner reference to this parent that neither controls nor blocks.
    pub(super) fn reference(&self) -> Value {
        json!({
            "apiVersion": self.object.part("apiVersion"),
            "kind": self.object.kind(),
            "name": self.object.name(),
            "uid": self.object.uid(),
        })
    }

    /// The list `known`, with the controller reference to this parent if `owned`, and else without.
    fn owners(&self, known: &Value, owned: bool) -> Value {
        let mut owners = known.as_array().cloned().unwrap_or_default();
        owners.retain(|other| other["uid"] != self.object.uid());
        if owned {
            let mut ours = self.reference();
            ours["controller"] = true.into();
            ours["blockOwnerDeletion"] = true.into();
            owners.push(ours);
        }
        owners.into()
    }
}

/// For an object with no controller, and with no mark that names the parent.
fn claim_of_others(child: &LiveChild) -> Claim {
    match any_mark(&child.object) {
        Some((operator, Mark { resource, key, .. })) => Claim::Foreign(format!(
            "it does not belong to this parent: {operator} keeps it for {resource} {}; choose \
             another name",
            key.trim_start_matches('/')
        )),
        None => Claim::Unowned,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What an object in `namespace`, marked for the parent `home/p` with this UID and then changed
    /// in its metadata, is to the parent with the UID `u`; and whether `list` shows it.
    fn claim(
        namespace: &str,
        uid: &str,
        copied_from: Option<&str>,
        change: Value,
    ) -> (Claim, bool) {
        let operator = OperatorName::new("op.example.com").unwrap();
        let object = json!({"metadata": {"name": "p", "namespace": "home", "uid": "u"}}).into();
        let record = ChildRecord { copied_from: copied_from.map(Into::into), ..Default::default() };
        let parent = Parent {
            object: &object,
            resource: "as.b.c",
            key: "home/p",
            record: &record,
            operator: &operator,
        };
        let mut child = json!({"metadata": {"name": "c", "namespace": namespace}});
        let mark = Mark { uid: uid.into(), ..parent.mark("h", format!("{namespace}/c")) };
        parent.add_marking(&mut child, &mark, false);
        patch::merge(&mut child["metadata"], &change);
        let managed_fields = child["metadata"]["managedFields"].to_string();
        let child = LiveChild::fresh(child.into(), Some(&managed_fields), &operator);
        (parent.claim(&child), parent.has(&child))
    }

    #[test]
    fn a_copy_of_a_child_is_not_ours() {
        assert_eq!(claim("home", "u", None, json!({})), (Claim::Ours, true));
        assert_eq!(claim("home", "u", None, json!({"name": "copy"})), (Claim::Unowned, false));
    }

    #[test]
    fn a_mark_that_names_no_kind_counts_only_if_we_wrote_it() {
        let fields = json!({"f:metadata": {"f:annotations": {"f:op.example.com/parent": {}}}});
        for (manager, is_listed) in [("op.example.com-children", true), ("copier", false)] {
            let entry = json!({"manager": manager, "operation": "Update", "fieldsV1": fields});
            assert_eq!(claim("home", "u", None, json!({"managedFields": [entry]})).1, is_listed);
        }
    }

    #[test]
    fn a_mark_in_a_namespace_that_the_record_does_not_name_is_not_listed() {
        assert!(!claim("away", "u", None, json!({})).1);
    }

    #[test]
    fn a_name_alone_restores_only_in_the_parents_namespace() {
        let restores = |namespace, from| {
            matches!(claim(namespace, "old", from, json!({})).0, Claim::Restored(_))
        };
        assert!(restores("home", None) && restores("away", Some("old")));
        assert!(!restores("away", None) && !restores("away", Some("other")));
    }

    #[test]
    fn what_another_controller_or_parent_has_is_refused_by_name() {
        let owner = json!({"kind": "Job", "name": "backup", "uid": "x", "controller": true});
        let theirs = Mark {
            resource: "dbs.b.c".into(),
            key: "home/q".into(),
            child: "home/c".into(),
            ..Mark::default()
        };
        let of_another_operator =
            json!({"op.example.com/parent": null, "other.io/parent": theirs.encode()});
        for (change, named) in [
            (json!({"ownerReferences": [owner], "annotations": null}), "Job backup"),
            (json!({"annotations": {"op.example.com/parent": theirs.encode()}}), "dbs.b.c home/q"),
            (json!({"annotations": of_another_operator}), "other.io"),
        ] {
            let (claim, _) = claim("home", "u", None, change);
            assert!(matches!(&claim, Claim::Foreign(why) if why.contains(named)), "{claim:?}");
        }
    }
}
