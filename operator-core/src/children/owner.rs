//! Whose child an object is, and the label, mark and owner reference that say so.

use serde_json::{Value, json};

use crate::{
    json::patch,
    name::{MARK_ANNOTATION, OperatorName},
    object::Object,
    stored::{
        mark::{Mark, controller},
        record::ChildRecord,
    },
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
    /// The child of an earlier parent of this name, as after a restore. It is to be taken back.
    Restored(Mark),
    /// Nobody's. It can be adopted.
    Unowned,
    /// Somebody else's. The text says whose.
    Foreign(String),
}

/// Whether the garbage collector honours an owner reference from a child in `namespace` to
/// `parent`.
pub fn can_own(parent: &Object, namespace: Option<&str>) -> bool {
    parent.namespace().is_none() || parent.namespace() == namespace
}

/// Whether a child that we gave an owner reference has lost it, as after `--cascade=orphan`.
pub fn is_orphaned(child: &Object, parent: &Object, operator: &OperatorName) -> bool {
    can_own(parent, child.namespace())
        && controller(child).is_none()
        && Mark::on(child, operator).is_none_or(|mark| !mark.keep)
}

/// Whether `--adopt-children` takes `child`, if its controller is a handled object.
pub fn is_adoptable(child: &Object) -> bool {
    controller(child).is_some() && any_mark(child).is_none() && !child.is_deleting()
}

/// The mark of any operator on this SDK, with that operator's name.
fn any_mark(child: &Object) -> Option<(&str, Mark)> {
    patch::members(child.meta("annotations")).find_map(|(key, value)| {
        let operator = key.strip_suffix(MARK_ANNOTATION)?.strip_suffix('/')?;
        Some((operator, Mark::parse(value.as_str()?).filter(|mark| mark.names(child))?))
    })
}

/// Takes `blockOwnerDeletion` out of the controller reference in a request. Returns whether it was
/// there.
pub fn unblock_owner_deletion(body: &mut Value) -> bool {
    let owners = body.pointer_mut("/metadata/ownerReferences").and_then(Value::as_array_mut);
    let owner = owners.into_iter().flatten().find(|owner| owner["controller"] == true);
    owner
        .and_then(Value::as_object_mut)
        .and_then(|owner| owner.remove("blockOwnerDeletion"))
        .is_some()
}

impl Parent<'_> {
    /// Whose `child` is. A controller reference outranks a mark.
    pub fn claim(&self, child: &Object) -> Claim {
        let uid = self.object.uid();
        let mark = Mark::on(child, self.operator);
        let has_our_name = |mark: &Mark| mark.resource == self.resource && mark.key == self.key;
        match (controller(child), mark) {
            (Some(owner), _) if owner["uid"] == uid => Claim::Ours,
            (Some(_), Some(mark)) if has_our_name(&mark) => Claim::Foreign(
                "it belongs to an earlier parent of this name; to keep it, remove its owner \
                 reference"
                    .into(),
            ),
            (Some(owner), _) => {
                let [kind, name] =
                    ["kind", "name"].map(|key| owner[key].as_str().unwrap_or_default());
                Claim::Foreign(format!(
                    "it does not belong to this parent: {kind} {name} controls it; choose another \
                     name"
                ))
            }
            (None, Some(mark)) if mark.uid == uid => Claim::Ours,
            // Anyone can write a mark, so a name counts only where the parent's own users can
            // write.
            (None, Some(mark))
                if has_our_name(&mark)
                    && (self.is_beside(child)
                        || self.record.copied_from.as_ref() == Some(&mark.uid)) =>
            {
                Claim::Restored(mark)
            }
            (None, _) => match any_mark(child) {
                Some((operator, mark))
                    if operator == self.operator.as_str() && has_our_name(&mark) =>
                {
                    Claim::Unowned
                }
                Some((operator, Mark { resource, key, .. })) => Claim::Foreign(format!(
                    "it does not belong to this parent: {operator} keeps it for {resource} {}; \
                     choose another name",
                    key.trim_start_matches('/')
                )),
                None => Claim::Unowned,
            },
        }
    }

    fn is_beside(&self, child: &Object) -> bool {
        self.object.namespace().is_some() && self.object.namespace() == child.namespace()
    }

    /// Whether marks in this namespace are believed: it is the parent's own, or the record names
    /// it.
    pub fn trusts(&self, namespace: Option<&str>) -> bool {
        namespace == self.object.namespace() || self.record.names(namespace)
    }

    /// Whether `list` shows `child`.
    pub fn has(&self, child: &Object) -> bool {
        self.trusts(child.namespace()) && self.claim(child) == Claim::Ours
    }

    /// A mark for the child with this `namespace/name`.
    pub fn mark(&self, handler: &str, child: String) -> Mark {
        let (resource, key, uid) =
            (self.resource.into(), self.key.into(), self.object.uid().into());
        Mark { resource, key, uid, handler: handler.into(), child, ..Mark::default() }
    }

    /// Adds the label, the mark and, if `owned`, the owner reference.
    pub fn set_owner(&self, wanted: &mut Value, mark: &Mark, owned: bool) {
        let mut metadata = self.marks(Some(mark));
        if owned {
            metadata["ownerReferences"] = self.owners(&wanted["metadata"]["ownerReferences"], true);
        }
        patch::merge(wanted, &patch::under("metadata", metadata));
    }

    /// The `metadata` of a merge patch that gives `child` this mark and, if `owned`, the owner
    /// reference. With no mark, it releases the child. `None` if the child is so already.
    pub fn remark(&self, child: &Object, mark: Option<&Mark>, owned: bool) -> Option<Value> {
        let mut metadata = self.marks(mark);
        let ours = controller(child).filter(|owner| owner["uid"] == self.object.uid());
        let is_owned_enough = ours.is_some_and(|owner| owner["blockOwnerDeletion"] == true);
        if (owned && !is_owned_enough) || (!owned && ours.is_some()) {
            metadata["ownerReferences"] = self.owners(child.meta("ownerReferences"), owned);
        }
        let change = child.effect_of(&patch::under("metadata", metadata));
        change.map(|mut change| change["metadata"].take())
    }

    fn marks(&self, mark: Option<&Mark>) -> Value {
        json!({
            "labels": {self.operator.parent_label(): mark.map(|mark| &mark.uid)},
            "annotations": {self.operator.mark(): mark.map(Mark::encode)},
        })
    }

    /// `known` with or without the reference to this parent.
    fn owners(&self, known: &Value, owned: bool) -> Value {
        let parent = self.object;
        let ours = json!({
            "apiVersion": parent.part("apiVersion"), "kind": parent.kind(), "name": parent.name(), "uid": parent.uid(),
            "controller": true, "blockOwnerDeletion": true,
        });
        let others =
            known.as_array().into_iter().flatten().filter(|other| other["uid"] != parent.uid());
        others.cloned().chain(owned.then_some(ours)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What an object in `namespace`, marked for the parent `home/p` with this UID, is to the
    /// parent `u`.
    fn claim(
        namespace: &str,
        uid: &str,
        copied_from: Option<&str>,
        change: Value,
    ) -> (Claim, bool) {
        let operator = OperatorName::new("op.example.com").unwrap();
        let object =
            Object::from(json!({"metadata": {"name": "p", "namespace": "home", "uid": "u"}}));
        let record = ChildRecord { copied_from: copied_from.map(Into::into), namespaces: None };
        let parent = Parent {
            object: &object,
            resource: "as.b.c",
            key: "home/p",
            record: &record,
            operator: &operator,
        };
        let mut child = json!({"metadata": {"name": "c", "namespace": namespace}});
        parent.set_owner(
            &mut child,
            &Mark { uid: uid.into(), ..parent.mark("h", format!("{namespace}/c")) },
            false,
        );
        patch::merge(&mut child["metadata"], &change);
        let child = child.into();
        (parent.claim(&child), parent.has(&child))
    }

    #[test]
    fn a_copy_of_a_child_is_not_ours() {
        assert_eq!(claim("home", "u", None, json!({})), (Claim::Ours, true));
        assert_eq!(claim("home", "u", None, json!({"name": "copy"})), (Claim::Unowned, false));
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
        for (change, named) in [
            (json!({"ownerReferences": [owner], "annotations": null}), "Job backup"),
            (json!({"annotations": {"op.example.com/parent": theirs.encode()}}), "dbs.b.c home/q"),
            (
                json!({"annotations": {"op.example.com/parent": null, "other.io/parent": theirs.encode()}}),
                "other.io",
            ),
        ] {
            let (claim, _) = claim("home", "u", None, change);
            assert!(matches!(&claim, Claim::Foreign(why) if why.contains(named)), "{claim:?}");
        }
    }
}
