//! Stands in for the garbage collector, among the workloads and their pods and claims.
//!
//! A control plane may run the real collector too. It sees dependents of every kind, such as a
//! Job's Secret, so the finalizers of a deletion are then left to it.

use crate::workloads::{kind::Kind, object::Object, snapshot::Snapshot, write::Write};

/// The finalizers that the server adds for `--cascade=orphan` and `--cascade=foreground`.
const ORPHAN: &str = "orphan";
const FOREGROUND: &str = "foregroundDeletion";

pub(in crate::workloads) fn collect<'a>(
    snapshot: &'a Snapshot,
    object: &'a Object,
) -> Vec<Write<'a>> {
    if !object.is_deleting() {
        if !has_lost_all_owners(snapshot, object) {
            return Vec::new();
        }
        // An owner that is still here is being deleted in the foreground, and waits for the
        // object's own dependents too.
        let has_waiting_owner = object.owners().any(|owner| snapshot.owner(owner).is_some());
        if has_waiting_owner && snapshot.dependents(object).next().is_some() {
            return vec![Write::DeleteInForeground(object)];
        }
        return vec![Write::Delete(object)];
    }
    if snapshot.settings.has_real_collector {
        return Vec::new();
    }
    if object.has_finalizer(ORPHAN) {
        let mut writes = Vec::new();
        for dependent in snapshot.dependents(object) {
            writes.push(Write::set_owners(dependent, dependent.owners_besides(object)));
        }
        writes.extend(Write::remove_finalizer(object, ORPHAN));
        return writes;
    }
    let is_blocked = snapshot.dependents(object).any(|it| has_lost_all_owners(snapshot, it));
    if is_blocked { Vec::new() } else { Write::remove_finalizer(object, FOREGROUND) }
}

/// Whether each of the object's owners is gone, or waits for its dependents to go. An owner of
/// another kind, such as a custom resource, is left to the real collector.
fn has_lost_all_owners(snapshot: &Snapshot, object: &Object) -> bool {
    let mut has_owner = false;
    for reference in object.owners() {
        let Some(kind) = Kind::of_reference(reference) else { return false };
        // If the owner's kind was listed before this object's kind, an owner that was created in
        // between would look deleted. That cannot happen to a ControllerRevision, which only a
        // round makes.
        if !object.kind.is_listed_before(kind) && object.kind != Kind::ControllerRevision {
            return false;
        }
        if let Some(owner) = snapshot.owner(reference)
            && !(owner.is_deleting() && owner.has_finalizer(FOREGROUND))
        {
            return false;
        }
        has_owner = true;
    }
    has_owner
}
