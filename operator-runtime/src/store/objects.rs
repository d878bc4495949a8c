//! [`Store`]: the operator's copy of the objects of one watched resource, by name and by parent.
//!
//! This file has the tables and the look-ups. `observe.rs` puts states into the store, and
//! `removal.rs` takes objects out. A *state* is an object's JSON at one `resourceVersion`, and a
//! *pass* is one worker's turn with an object.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use operator_core::{planner::EventKind, resource::Version};
use parking_lot::Mutex;

use super::{
    ChildMeta, ChildState, EntryState, ResourceIndex, StoreEntry, StoredObject, TrackedObject,
    namespace_in,
};

/// The key in `Contents::positions` of a watch that covers every namespace.
pub(super) const ALL_NAMESPACES: &str = "";

/// The objects of one watched resource.
pub(crate) struct Store {
    pub(super) resource: ResourceIndex,
    pub(super) options: StoreOptions,
    pub(super) contents: Mutex<Contents>,
}

/// What the store does for its resource.
#[derive(Clone, Copy, Default)]
pub(crate) struct StoreOptions {
    /// The resource has an `on::event` handler, so each watch event goes into the object's inbox.
    pub(crate) events: bool,
    /// The watch has a selector, so DELETED may only mean that an object stopped matching.
    pub(crate) filtered: bool,
    /// The store keeps the JSON that the watch showed last. A change is compared with that JSON, to
    /// find the parents and the other objects to wake.
    pub(crate) keeps_previous: bool,
    /// The resource has no handler, so its objects are read rarely and are worth compressing.
    pub(crate) compresses: bool,
}

/// A change to one entry, which the watch passes on to indexes, related objects and the queue.
#[derive(Clone)]
pub(crate) struct Delta {
    pub(crate) entry: Arc<StoreEntry>,
    /// The state that the watch showed before. `None` if the watch has not shown the object before,
    /// or has nothing new to show.
    pub(crate) before: Option<StoredObject>,
    /// The state that the watch shows now. `None` if the object has left, or if the watch has
    /// nothing new to show.
    pub(crate) after: Option<StoredObject>,
    /// Whether a worker must run a pass. The watch event for our own write needs no pass.
    pub(crate) needs_pass: bool,
}

/// The tables behind the store's lock.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) entries: HashMap<Arc<str>, Arc<StoreEntry>>,
    /// The keys of each parent's children. See [`Store::children_of`].
    by_parent: HashMap<Arc<str>, HashSet<Arc<str>>>,
    /// The keys of the objects that became `Presence::FilteredOut`, and may be dropped later.
    pub(super) filtered_out: HashSet<Arc<str>>,
    /// How many deleted objects, in all entries together, wait for their last pass.
    pub(super) tombstones: usize,
    /// What objects are compressed against. See `json.rs`.
    pub(super) dictionary: Option<Arc<[u8]>>,
    /// The `resourceVersion` that each namespace's watch has reached.
    pub(super) positions: HashMap<String, Version>,
}

impl Store {
    pub(crate) fn new(resource: ResourceIndex, options: StoreOptions) -> Self {
        Self { resource, options, contents: Mutex::default() }
    }

    pub(crate) fn get(&self, key: &str) -> Option<Arc<StoreEntry>> {
        self.contents.lock().entries.get(key).cloned()
    }

    pub(crate) fn len(&self) -> usize {
        self.contents.lock().entries.len()
    }

    /// The entries of one namespace, or with `None` every entry.
    pub(crate) fn entries(&self, namespace: Option<&str>) -> Vec<Arc<StoreEntry>> {
        let contents = self.contents.lock();
        let entries = contents.entries.values();
        entries
            .filter(|entry| namespace.is_none() || entry.namespace() == namespace)
            .cloned()
            .collect()
    }

    /// Whether `test` is true of any entry. `test` runs under the entry's lock. The store's lock is
    /// not held meanwhile, so the watch can go on.
    pub(crate) fn any(&self, mut test: impl FnMut(&EntryState) -> bool) -> bool {
        self.entries(None).iter().any(|entry| test(&entry.lock()))
    }

    /// The entries of one parent's children. `parent` is the parent's UID, or a
    /// [`ParentLink::name`](operator_core::children::ParentLink::name).
    pub(crate) fn children_of(&self, parent: &str) -> Vec<Arc<StoreEntry>> {
        let contents = self.contents.lock();
        let Some(keys) = contents.by_parent.get(parent) else { return Vec::new() };
        keys.iter().filter_map(|key| contents.entries.get(key).cloned()).collect()
    }

    /// Notes that the watch of `namespace`, or of all namespaces, has come as far as `version`.
    pub(crate) fn advance(&self, namespace: Option<&str>, version: Version) {
        let namespace = namespace.unwrap_or(ALL_NAMESPACES);
        let positions = &mut self.contents.lock().positions;
        // This runs for each event, and `HashMap::entry` would allocate the key each time.
        if let Some(position) = positions.get_mut(namespace) {
            *position = version;
        } else {
            positions.insert(namespace.into(), version);
        }
    }

    /// Whether the watch has delivered every change up to `version` in the namespace of `key`.
    pub(crate) fn watch_has_passed(&self, key: &str, version: Version) -> bool {
        self.contents.lock().watch_has_passed(key, version)
    }

    /// Drops every object, and with it the values in handlers' `Memo`s.
    pub(crate) fn clear(&self) {
        let contents = std::mem::take(&mut *self.contents.lock());
        for entry in contents.entries.into_values() {
            // The queue or a task may still hold an `Arc` of the entry, so empty the entry too.
            *entry.lock() = EntryState::default();
        }
    }

    /// Puts a watch event into the inbox, if this replica has `on::event` handlers to run for it.
    pub(super) fn note_event(
        &self,
        tracked: &mut TrackedObject,
        kind: EventKind,
        state: &StoredObject,
    ) {
        if self.options.events && tracked.lease.is_some() {
            tracked.inbox().push_event(kind, state.clone());
        }
    }
}

impl Contents {
    /// The entry for `key`, which is added if there is none.
    pub(super) fn entry(&mut self, resource: ResourceIndex, key: &str) -> Arc<StoreEntry> {
        if let Some(entry) = self.entries.get(key) {
            return entry.clone();
        }
        let entry = Arc::new(StoreEntry::new(resource, key.into()));
        self.entries.insert(entry.key.clone(), entry.clone());
        entry
    }

    /// Whether the watch that covers `key` has delivered every event up to `version`.
    pub(super) fn watch_has_passed(&self, key: &str, version: Version) -> bool {
        let namespace = namespace_in(key).unwrap_or(ALL_NAMESPACES);
        let position = self.positions.get(namespace).or_else(|| self.positions.get(ALL_NAMESPACES));
        position.is_some_and(|position| !version.supersedes(*position))
    }

    /// Removes `entry` if it has no object left. `state` is that entry's locked state.
    pub(super) fn remove_if_empty(&mut self, entry: &Arc<StoreEntry>, state: &EntryState) {
        // The caller's entry may have been removed already, and a new entry may have its key now.
        // That new entry must stay.
        if state.is_empty()
            && self.entries.get(&entry.key).is_some_and(|known| Arc::ptr_eq(known, entry))
        {
            self.entries.remove(&entry.key);
        }
    }

    /// Files the object under the parent that `meta` names. With `None`, the object is nobody's
    /// child.
    pub(super) fn set_parent(
        &mut self,
        key: &Arc<str>,
        tracked: &mut TrackedObject,
        meta: Option<ChildMeta>,
    ) {
        let Some(meta) = meta else {
            self.clear_parent(key, tracked);
            return;
        };
        if let Some(child) = &mut tracked.child
            && child.meta.keys().eq(meta.keys())
        {
            child.meta = meta;
            return;
        }
        let previous = self.clear_parent(key, tracked);
        for parent in meta.keys() {
            self.by_parent.entry(parent.into()).or_default().insert(key.clone());
        }
        let child = match previous {
            Some(previous) => ChildState { meta, ..*previous },
            None => ChildState { meta, deleted: false },
        };
        tracked.child = Some(Box::new(child));
    }

    /// Makes the object nobody's child. Returns what was known about it as a child.
    pub(super) fn clear_parent(
        &mut self,
        key: &str,
        tracked: &mut TrackedObject,
    ) -> Option<Box<ChildState>> {
        let child = tracked.child.take()?;
        for parent in child.meta.keys() {
            let Some(siblings) = self.by_parent.get_mut(parent) else { continue };
            siblings.remove(key);
            if siblings.is_empty() {
                self.by_parent.remove(parent);
            }
        }
        Some(child)
    }
}
