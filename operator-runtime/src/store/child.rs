//! What the process keeps about children: for each child, for each kind, and for each parent.
//!
//! None of it decides whether a child is right. That is read off the child itself, so a restart
//! loses only the brakes and the memory of what has been warned of.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, atomic::AtomicBool},
};

use operator_core::{
    brake::Brake,
    children::{Managers, ParentLink},
    json::digest::Digest,
    planner::HandlerIndex,
    stored::child_record::ChildRecord,
    time::Time,
};
use parking_lot::Mutex;

use super::ResourceIndex;

/// Bounds each of the two lists of a [`ParentState`].
const MOST_FOR_A_PARENT: usize = 1024;

/// What one state of a child says about its parent and its writers.
#[derive(Clone)]
pub(crate) struct ChildMeta {
    pub(crate) parent: ParentLink,
    /// The stored JSON has no `managedFields`.
    pub(crate) managers: Managers,
}

/// What the store keeps about an object that is some parent's child.
pub(crate) struct ChildState {
    pub(crate) meta: ChildMeta,
    /// We have deleted it, and the watch may not have said so yet.
    pub(crate) deleted: bool,
}

impl ChildMeta {
    /// The keys under which `Store::children_of` finds the child.
    pub(super) fn keys(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&*self.parent.uid).chain(self.parent.name.as_deref())
    }
}

/// What all children of one kind share.
#[derive(Default)]
pub(crate) struct ChildKindState {
    /// The field sets of our applies, each once.
    field_sets: Mutex<HashSet<Arc<str>>>,
    /// For the children that were written lately, by a fingerprint of the parent's UID and the
    /// child's name. The digest is that of the desired object which was written.
    brakes: Mutex<HashMap<u64, (Option<Digest>, Brake)>>,
    /// The reply to an apply had no `managedFields`, so this is an API that keeps none.
    pub(crate) lacks_managed_fields: AtomicBool,
}

impl ChildKindState {
    /// A shared copy of a field set. The sets of different parents' children differ only in the
    /// parent's UID, in the key of the owner reference. That part is not read, so it is blanked.
    pub(crate) fn share_field_set(&self, fields: &str, parent_uid: &str) -> Arc<str> {
        let key = format!(r#"k:{{\"uid\":\"{parent_uid}\"}}"#);
        let fields = fields.replacen(&key, "k:{}", 1);
        let mut known = self.field_sets.lock();
        if let Some(shared) = known.get(&*fields) {
            return shared.clone();
        }
        if known.len() == known.capacity() {
            known.retain(|set| Arc::strong_count(set) > 1);
        }
        let shared: Arc<str> = fields.into();
        known.insert(shared.clone());
        shared
    }

    /// The brake on writing `desired` to a child, if that would redo the last write. `None` for
    /// `desired` stands for a write that does not depend on a desired object, such as a label.
    pub(crate) fn brake(&self, child: u64, desired: Option<Digest>) -> Option<Brake> {
        let (written, brake) = *self.brakes.lock().get(&child)?;
        if desired.is_none() || desired == written { Some(brake) } else { None }
    }

    /// Notes a write that has changed a child. Returns whether the brake has just engaged.
    pub(crate) fn count_write(&self, child: u64, desired: Option<Digest>, now: Time) -> bool {
        let mut brakes = self.brakes.lock();
        if let Some((written, brake)) = brakes.get_mut(&child)
            && (desired.is_none() || desired == *written)
        {
            return brake.count_redo(now, child);
        }
        if brakes.len() == brakes.capacity() {
            brakes.retain(|_, (_, brake)| !brake.is_at_rest(now));
        }
        brakes.insert(child, (desired, Brake::new(now)));
        false
    }

    /// The handler has removed the child itself, so making it again is no redo.
    pub(crate) fn release_brake(&self, child: u64) {
        self.brakes.lock().remove(&child);
    }
}

/// One handler, as it writes the children of one kind.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Writer {
    pub(crate) kind: ResourceIndex,
    pub(crate) handler: HandlerIndex,
}

/// What the handlers of one parent share about its children.
#[derive(Default)]
pub(crate) struct ParentState {
    /// As the parent's record has it. The worker keeps it up to date.
    pub(crate) record: ChildRecord,
    /// The children outside the parent's namespace that are being written, or whose last write has
    /// failed: each with its writer, its namespace and its name. Their namespaces must
    /// stay in the record, although the store may have no child there.
    unconfirmed: Vec<(Writer, String, String)>,
    /// The kinds whose children a delete handler has begun to delete with `delete_all`.
    torn_down: Vec<ResourceIndex>,
    /// The fingerprints of the warnings that have been given.
    warned: Vec<u64>,
    /// The server has refused the parent's witness, which is not tried again before this time.
    pub(crate) witness_retry: Option<Time>,
}

impl ParentState {
    pub(crate) fn tear_down(&mut self, kind: ResourceIndex) {
        if !self.is_torn_down(kind) {
            self.torn_down.push(kind);
        }
    }

    pub(crate) fn is_torn_down(&self, kind: ResourceIndex) -> bool {
        self.torn_down.contains(&kind)
    }

    /// A child in another namespace is about to be written.
    pub(crate) fn begin_write(&mut self, writer: Writer, namespace: &str, name: &str) {
        let write = (writer, namespace.to_owned(), name.to_owned());
        if self.unconfirmed.len() < MOST_FOR_A_PARENT && !self.unconfirmed.contains(&write) {
            self.unconfirmed.push(write);
        }
    }

    /// Forgets this writer's writes that `is_over` accepts by namespace and name.
    pub(crate) fn end_writes(&mut self, writer: Writer, is_over: impl Fn(&str, &str) -> bool) {
        self.unconfirmed.retain(|(of, namespace, name)| *of != writer || !is_over(namespace, name));
    }

    /// Whether a child may be on its way into this namespace.
    pub(crate) fn may_be_writing_in(&self, namespace: &str) -> bool {
        self.unconfirmed.len() >= MOST_FOR_A_PARENT
            || self.unconfirmed.iter().any(|(_, known, _)| known == namespace)
    }

    /// Notes a warning by its fingerprint. Returns whether it is new.
    pub(crate) fn note_warning(&mut self, warning: u64) -> bool {
        if self.warned.contains(&warning) {
            return false;
        }
        if self.warned.len() >= MOST_FOR_A_PARENT {
            self.warned.remove(0);
        }
        self.warned.push(warning);
        true
    }
}
