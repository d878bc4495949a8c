//! Stands in for the garbage collector, among the workloads and their pods and claims.
//!
//! A control plane may run the real collector too. The two then do the same, and one comes first.

use crate::workloads::{kind::Kind, object::Object, snapshot::Snapshot, write::Write};

/// The finalizers that the server adds for `--cascade=orphan` and `--cascade=foreground`.
const ORPHAN: &str = "orphan";
const FOREGROUND: &str = "foregroundDeletion";

pub(in crate::workloads) fn collect<'a>(
    snapshot: &'a Snapshot,
    object: &'a Object,
) -> Vec<Write<'a>> {
    if !object.is_deleting() {
        let is_garbage = has_lost_all_owners(snapshot, object);
        return if is_garbage { vec![Write::Delete(object)] } else { Vec::new() };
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
        // The operator may have made this owner and its dependent between the two lists. That
        // cannot happen to a ControllerRevision, which only a round makes.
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
