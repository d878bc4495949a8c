//! Whether and how a parent lets go of a child.
//!
//! Each function judges one state of one object. The runtime makes the write conditional on that
//! state, and asks again if the object has changed.

use super::{LiveChild, Parent, Propagation, can_own};
use crate::stored::mark::Mark;

/// What to do with a child that is no longer wanted.
#[derive(Debug, PartialEq)]
pub enum Removal {
    /// Nothing: it is not ours to remove.
    Leave,
    /// Delete it.
    Delete(Propagation),
    /// Take off our label, mark and owner reference, and leave the object.
    Release,
    /// Give it this mark, which names the other handlers that still apply it.
    HandOver(Box<Mark>),
}

/// The `sync` that no longer wants a child.
pub struct Pruner<'a> {
    /// The name of its handler.
    pub handler: &'a str,
    /// It was called through `keeping()`.
    pub keeps: bool,
    /// Whether the parent has a reconciler of this name.
    pub is_reconciler: &'a (dyn Fn(&str) -> bool + Sync),
}

/// For `sync`, which removes only what its own handler has applied for this parent.
pub fn prune(parent: &Parent<'_>, child: &LiveChild, pruner: &Pruner<'_>) -> Removal {
    let Some(mark) = &child.mark else { return Removal::Leave };
    if !is_listed(parent, child)
        || !mark.is_prunable_by(pruner.handler)
        || child.may_have_a_copied_mark(parent.operator)
    {
        return Removal::Leave;
    }
    match mark.left_by(pruner.handler, pruner.is_reconciler) {
        Some(theirs) => Removal::HandOver(theirs.into()),
        None if mark.keep || pruner.keeps => Removal::Release,
        None => Removal::Delete(Propagation::Background),
    }
}

/// For the deletion of the parent, which leaves to the operator what has no owner reference and is
/// not kept.
pub fn sweep(parent: &Parent<'_>, child: &LiveChild, propagation: Propagation) -> Removal {
    if is_listed(parent, child) && is_swept(parent, child) {
        Removal::Delete(propagation)
    } else {
        Removal::Leave
    }
}

/// Whether the operator, and not the garbage collector, deletes this child with its parent.
pub fn is_swept(parent: &Parent<'_>, child: &LiveChild) -> bool {
    let Some(mark) = &child.mark else { return false };
    !mark.keep && (mark.swept || !can_own(parent.object, child.object.namespace()))
}

/// For `delete_all`, which spares what is to outlive the parent.
pub fn delete_unless_kept(parent: &Parent<'_>, child: &LiveChild) -> Removal {
    if is_listed(parent, child) && !is_kept(child) {
        Removal::Delete(Propagation::Background)
    } else {
        Removal::Leave
    }
}

/// Whether the child came from `keeping()`.
pub fn is_kept(child: &LiveChild) -> bool {
    child.mark.as_ref().is_some_and(|mark| mark.keep)
}

fn is_listed(parent: &Parent<'_>, child: &LiveChild) -> bool {
    parent.has(child) && !child.object.is_deleting()
}
