//! Stands in for the garbage collector, among the workloads and their pods and claims.
//!
//! A control plane may run the real collector too. The real collector sees dependents of every
//! kind, such as a Job's Secret, so it is then left to remove the finalizers `orphan` and
//! `foregroundDeletion`.

use crate::workloads::{kind::Kind, object::Object, snapshot::Snapshot, write::Write};

/// The finalizers that the server adds for `--cascade=orphan` and `--cascade=foreground`.
const ORPHAN: &str = "orphan";
const FOREGROUND: &str = "foregroundDeletion";

/// The collector's next writes for one object. An object that has lost all its owners is deleted.
/// An object that is being deleted loses the collector's finalizer, once its dependents have been
/// orphaned or are gone.
pub(in crate::workloads) fn collect<'a>(
    snapshot: &'a Snapshot,
    object: &'a Object,
) -> Vec<Write<'a>> {
    if !object.is_deleting() {
        if !has_lost_all_owners(snapshot, object) {
            return Vec::new();
        }
        // If an owner still exists, it is being deleted in the foreground. That owner must also
        // wait for this object's dependents, so this object is deleted in the foreground too.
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
    // A foreground deletion waits for each dependent that no other owner keeps alive.
    let is_blocked =
        snapshot.dependents(object).any(|dependent| has_lost_all_owners(snapshot, dependent));
    if is_blocked { Vec::new() } else { Write::remove_finalizer(object, FOREGROUND) }
}

/// Whether the object has owners, and each is gone or is being deleted in the foreground. It is
/// false if an owner is of a kind that is not simulated, such as a custom resource: that case is
/// left to the real collector.
fn has_lost_all_owners(snapshot: &Snapshot, object: &Object) -> bool {
    let mut has_owner = false;
    for reference in object.owners() {
        let Some(kind) = Kind::of_reference(reference) else { return false };
        // A snapshot lists one kind after another. If the owner's kind is listed first, an owner
        // that is created between the two lists is missing from the snapshot, and would look
        // deleted. So keep such an object. A ControllerRevision is safe to judge, since only the
        // simulated controllers make one, and they never do so while a snapshot is being listed.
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
