//! What the operator remembers about children: for each child, for each kind, and for each parent.
//! A *child* is an object that a handler makes for its own object, the *parent*.
//!
//! The watch fills in [`ChildState`], and the module `children` uses the rest while it writes
//! children. Whether a child is up to date is read from the child itself. So a restart loses only
//! the [`Brake`]s, which slow a write that somebody keeps undoing, and the list of warnings given.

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

/// The most items that one parent may have in `ParentState::unconfirmed`, and also in
/// `ParentState::warned`.
const MOST_FOR_A_PARENT: usize = 1024;

/// What a child's metadata says about its parent and its field managers.
#[derive(Clone)]
pub(crate) struct ChildMeta {
    pub(crate) parent: ParentLink,
    /// A summary of the child's `managedFields`, which the stored JSON lacks.
    pub(crate) managers: Managers,
}

/// What the store keeps about an object that is some parent's child.
pub(crate) struct ChildState {
    pub(crate) meta: ChildMeta,
    /// The operator has deleted the child, and the watch may not have reported that yet.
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
    /// The distinct sets of fields that the operator's server-side applies own, as JSON from
    /// `managedFields`. Most children of a kind have the same set, so they share one copy.
    field_sets: Mutex<HashSet<Arc<str>>>,
    /// The last write of each child that was written lately. The key is a hash of the parent's UID
    /// and the child's name, and is the argument `child` of the methods below.
    last_writes: Mutex<HashMap<u64, LastWrite>>,
    /// The reply to an apply had no `managedFields`, so this is an API that keeps none.
    pub(crate) lacks_managed_fields: AtomicBool,
}

/// The last write of one child. The brake slows repeats of that write, which happen when another
/// controller keeps undoing it.
struct LastWrite {
    /// The digest of the object that the handler wanted, if the write depended on that object.
    desired: Option<Digest>,
    brake: Brake,
}

impl LastWrite {
    /// Whether writing `desired` would repeat this write. `desired` is `None` for a write that does
    /// not depend on what the handler wants, such as restoring a label. That is always a repeat.
    fn is_repeated_by(&self, desired: Option<Digest>) -> bool {
        desired.is_none() || desired == self.desired
    }
}

impl ChildKindState {
    /// A shared copy of a field set. The sets of different parents' children differ only in the
    /// parent's UID, in the key of the owner reference. Nobody reads that key, so the UID is
    /// removed from the copy.
    pub(crate) fn share_field_set(&self, fields: &str, parent_uid: &str) -> Arc<str> {
        let key = format!(r#"k:{{\"uid\":\"{parent_uid}\"}}"#);
        let fields = fields.replacen(&key, "k:{}", 1);
        let mut known = self.field_sets.lock();
        if let Some(shared) = known.get(&*fields) {
            return shared.clone();
        }
        // Before the table grows, drop the sets that no child uses any more.
        if known.len() == known.capacity() {
            known.retain(|set| Arc::strong_count(set) > 1);
        }
        let shared: Arc<str> = fields.into();
        known.insert(shared.clone());
        shared
    }

    /// The child's brake, if writing `desired` would repeat the last write of that child.
    pub(crate) fn brake(&self, child: u64, desired: Option<Digest>) -> Option<Brake> {
        let last_writes = self.last_writes.lock();
        let last = last_writes.get(&child)?;
        if last.is_repeated_by(desired) { Some(last.brake) } else { None }
    }

    /// Notes a write that has changed a child. Returns whether the write has now been repeated so
    /// often that the brake begins to slow it.
    pub(crate) fn count_write(&self, child: u64, desired: Option<Digest>, now: Time) -> bool {
        let mut last_writes = self.last_writes.lock();
        if let Some(last) = last_writes.get_mut(&child)
            && last.is_repeated_by(desired)
        {
            return last.brake.count_redo(now, child);
        }
        // Before the table grows, drop the writes that nobody has undone for a while.
        if last_writes.len() == last_writes.capacity() {
            last_writes.retain(|_, last| !last.brake.is_at_rest(now));
        }
        last_writes.insert(child, LastWrite { desired, brake: Brake::new(now) });
        false
    }

    /// Forgets the last write of a child that the handler itself has removed. Nobody has undone the
    /// handler's work, so creating the child again must not be slowed.
    pub(crate) fn release_brake(&self, child: u64) {
        self.last_writes.lock().remove(&child);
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
    /// What the parent's record (the operator's annotation on the parent) says about children. The
    /// worker keeps this copy up to date.
    pub(crate) record: ChildRecord,
    /// The writes to other namespaces that are under way or have failed. Such a child may exist
    /// although the store lacks it, so its namespace must stay in the record.
    unconfirmed: Vec<UnconfirmedWrite>,
    /// The kinds whose children a delete handler has begun to delete with `delete_all`.
    torn_down: Vec<ResourceIndex>,
    /// A hash of each warning that has been given, oldest first.
    warned: Vec<u64>,
    /// When to try again to create the parent's [witness](operator_core::children::witness), after
    /// the server has refused it. The witness is a PodTemplate that the parent owns. If it loses
    /// its owner reference, the parent was deleted with `--cascade=orphan`.
    pub(crate) witness_retry: Option<Time>,
}

/// A write of a child outside its parent's namespace, for which the store has no reply.
#[derive(PartialEq)]
struct UnconfirmedWrite {
    writer: Writer,
    namespace: String,
    name: String,
}

impl ParentState {
    /// Notes that a delete handler is deleting this kind, so that no reconciler creates it again.
    pub(crate) fn tear_down(&mut self, kind: ResourceIndex) {
        if !self.is_torn_down(kind) {
            self.torn_down.push(kind);
        }
    }

    pub(crate) fn is_torn_down(&self, kind: ResourceIndex) -> bool {
        self.torn_down.contains(&kind)
    }

    /// Notes that a child in another namespace is about to be written.
    pub(crate) fn begin_write(&mut self, writer: Writer, namespace: &str, name: &str) {
        let write =
            UnconfirmedWrite { writer, namespace: namespace.to_owned(), name: name.to_owned() };
        if self.unconfirmed.len() < MOST_FOR_A_PARENT && !self.unconfirmed.contains(&write) {
            self.unconfirmed.push(write);
        }
    }

    /// Forgets each write of `writer` for which `is_over(namespace, name)` is true.
    pub(crate) fn end_writes(&mut self, writer: Writer, is_over: impl Fn(&str, &str) -> bool) {
        self.unconfirmed
            .retain(|write| write.writer != writer || !is_over(&write.namespace, &write.name));
    }

    /// Whether an unconfirmed write may have created a child in this namespace. If `unconfirmed` is
    /// full, some writes were not noted, so the answer is then yes for every namespace.
    pub(crate) fn may_be_writing_in(&self, namespace: &str) -> bool {
        self.unconfirmed.len() >= MOST_FOR_A_PARENT
            || self.unconfirmed.iter().any(|write| write.namespace == namespace)
    }

    /// Notes a warning by its hash. Returns whether the warning is new.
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
