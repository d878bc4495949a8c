//! How a controller adopts the objects that its selector matches, and releases those that it no
//! longer matches.

use crate::workloads::{
    kind::Kind,
    object::Object,
    snapshot::{Snapshot, selects},
    write::Write,
};

/// The writes that make `owner` the controller of exactly the objects of `kind` that it selects.
pub(super) fn adopt_and_release<'a>(
    snapshot: &'a Snapshot,
    owner: &Object,
    kind: Kind,
) -> Vec<Write<'a>> {
    let mut writes = Vec::new();
    for orphan in snapshot.adoptable_by(owner, kind) {
        // A StatefulSet `db` adopts only pods with names like `db-0`, whatever their labels are.
        let is_foreign_pod = owner.kind == Kind::StatefulSet
            && kind == Kind::Pod
            && ordinal(owner, orphan).is_none();
        if !is_foreign_pod {
            let mut owners = orphan.owners_besides(owner);
            owners.push(owner.controller_reference());
            writes.push(Write::set_owners(orphan, owners));
        }
    }
    for object in snapshot.controlled_by(owner, kind) {
        if !selects(owner, object) {
            writes.push(Write::set_owners(object, object.owners_besides(owner)));
        }
    }
    writes
}

/// The number in the name of a StatefulSet's pod: 2 for `db-2`. `None` if the pod's name is not the
/// set's name followed by a dash and a number.
pub(super) fn ordinal(set: &Object, pod: &Object) -> Option<usize> {
    pod.name().strip_prefix(set.name())?.strip_prefix('-')?.parse().ok()
}
