//! What the store keeps about an object that is some parent's child.

use operator_core::{
    children::Drift, json::digest::Digest, resource::Version, stored::mark::ParentLink, time::Time,
};

/// What one state of a child says about its parent and its other writers.
#[derive(Clone)]
pub(crate) struct ChildMeta {
    pub(crate) parent: ParentLink,
    /// The `managedFields` entries of others, as a JSON list. The stored JSON has none.
    pub(crate) other_managers: Option<Box<str>>,
}

pub(crate) struct ChildState {
    pub(crate) meta: ChildMeta,
    /// The digest of what was last applied, and the fingerprint of the body that it led to.
    pub(crate) applied: Option<(Digest, u64)>,
    pub(crate) no_op: Option<NoOpApply>,
    /// We have deleted it, and the watch may not have said so yet.
    pub(crate) deleted: bool,
    pub(crate) reverts: Option<Box<Reverts>>,
}

/// A call of `apply`, and a state of the child for which it had nothing to do. `call` and `state`
/// are fingerprints.
#[derive(Clone, Copy)]
pub(crate) struct NoOpApply {
    pub(crate) call: u64,
    pub(crate) version: Version,
    pub(crate) state: u64,
}

/// How often in a row we have had to restore one field.
#[derive(Clone)]
pub(crate) struct Reverts {
    pub(crate) drift: Drift,
    pub(crate) count: u32,
    /// The field is not restored again before this time.
    pub(crate) next: Time,
}

impl ChildMeta {
    /// The keys under which `Store::children_of` finds it.
    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&*self.parent.uid).chain(self.parent.name.as_deref())
    }
}
