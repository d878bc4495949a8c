//! The objects of one resource. Whatever order states arrive in, the newest one is kept.
//!
//! Locks are taken in one order: the store's, then an entry's, then the queue's.

mod between_passes;
mod child;
mod entry;
mod fair;
mod index;
mod json;
mod limiter;
mod queue;
mod references;
mod removal;
mod state;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use operator_core::{children::Cascade, planner::EventKind, resource::Version};
use parking_lot::Mutex;

use self::entry::{EVENT_BYTES, TrackedObject};
use crate::ownership::HeldLease;

pub(crate) use self::entry::{
    EntryState, INBOX_LIMIT, Inbox, Presence, Priority, QueueState, ResourceIndex, StoreEntry,
    StoredObject, Via,
};
pub(crate) use self::{
    child::{ChildMeta, ChildState, NoOpApply, Reverts},
    index::{AnyIndex, Table},
    json::Json,
    limiter::{Limiter, Ticket},
    queue::Queue,
    references::{Dependencies, Dependency, Found, References, Seen},
    state::{ChildChange, ChildrenRequest, Memos, NewChildren, OwnWrites, WorkerState},
};

/// One state of an object, and what the store needs to know about it.
pub(crate) struct Observation<'a> {
    pub(crate) key: &'a str,
    pub(crate) uid: &'a str,
    pub(crate) version: Version,
    pub(crate) deleting: bool,
    pub(crate) cascade: Option<Cascade>,
    pub(crate) child: Option<ChildMeta>,
    pub(crate) via: Via,
    /// The Lease of the object's shard, if this state is known to be no older than its acquisition.
    pub(crate) lease: Option<Arc<HeldLease>>,
}

/// A change to one store entry.
pub(crate) struct Delta {
    pub(crate) entry: Arc<StoreEntry>,
    pub(crate) before: Option<StoredObject>,
    pub(crate) after: Option<StoredObject>,
    /// Whether a worker must run a pass. The watch event for our own write needs none.
    pub(crate) needs_pass: bool,
}

/// What the store does for its resource.
#[derive(Clone, Copy, Default)]
pub(crate) struct StoreOptions {
    /// Watch events are kept for `on::event`.
    pub(crate) events: bool,
    /// The server filters the watch, so DELETED may only mean that an object stopped matching.
    pub(crate) filtered: bool,
    /// A change is compared with the state before it, to find whom it wakes.
    pub(crate) keeps_previous: bool,
    /// No worker reads these objects in each pass, so they are worth compressing.
    pub(crate) compresses: bool,
}

#[derive(Default)]
struct Contents {
    entries: HashMap<Arc<str>, Arc<StoreEntry>>,
    by_parent: HashMap<Arc<str>, HashSet<Arc<str>>>,
    filtered_out: HashSet<Arc<str>>,
    tombstones: usize,
    dictionary: Option<Arc<[u8]>>,
    /// The `resourceVersion` that each namespace's watch has reached; "" is for all namespaces.
    positions: HashMap<String, Version>,
}

pub(crate) struct Store {
    resource: ResourceIndex,
    options: StoreOptions,
    contents: Mutex<Contents>,
}

pub(crate) fn key(namespace: Option<&str>, name: &str) -> String {
    [namespace.unwrap_or_default(), "/", name].concat()
}

pub(crate) fn namespace_in(key: &str) -> Option<&str> {
    key.split_once('/').map(|(namespace, _)| namespace).filter(|namespace| !namespace.is_empty())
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

    /// Every entry, or those of one namespace.
    pub(crate) fn entries(&self, namespace: Option<&str>) -> Vec<Arc<StoreEntry>> {
        let in_scope =
            |entry: &&Arc<StoreEntry>| namespace.is_none() || entry.namespace() == namespace;
        self.contents.lock().entries.values().filter(in_scope).cloned().collect()
    }

    /// Calls `look` on each entry, until it returns `true`.
    pub(crate) fn any(&self, mut look: impl FnMut(&EntryState) -> bool) -> bool {
        // Not under the store's lock, which the watch needs.
        self.entries(None).iter().any(|entry| look(&entry.lock()))
    }

    /// `parent` is a UID, or a [`ParentLink::name`](operator_core::stored::mark::ParentLink::name).
    pub(crate) fn children_of(&self, parent: &str) -> Vec<Arc<StoreEntry>> {
        let contents = self.contents.lock();
        let keys = contents.by_parent.get(parent).into_iter().flatten();
        keys.filter_map(|key| contents.entries.get(key).cloned()).collect()
    }

    /// Records a state. `json` is called only if that version is not stored already.
    pub(crate) fn observe(
        &self,
        observation: &Observation<'_>,
        json: impl FnOnce() -> Arc<[u8]>,
    ) -> Option<Delta> {
        let Observation { key, uid, version, via, .. } = *observation;
        let contents = &mut *self.contents.lock();
        if matches!(via, Via::Reply { .. }) && contents.watch_has_passed(key, version) {
            return None;
        }
        let asked = via.asked();
        let entry = contents.entry(self.resource, key);
        let mut state = entry.lock();
        let mut before = None;
        if let Some(other) = state.current.as_ref().filter(|tracked| *tracked.uid != *uid) {
            if !other.yields_to(version, asked) {
                return None;
            }
            before = self.make_tombstone(contents, &entry, &mut state);
        }
        let known = state
            .current
            .as_ref()
            .map(|tracked| &tracked.newest)
            .filter(|newest| newest.version == version);
        let stored = known.cloned().unwrap_or_else(|| match self.options.compresses {
            true => {
                StoredObject { json: Json::compress(json(), &mut contents.dictionary), version }
            }
            false => StoredObject { json: Json::Plain(json()), version },
        });
        let is_new = state.current.is_none();
        let tracked = state.current.get_or_insert_with(|| TrackedObject::new(uid, stored.clone()));
        let joined = tracked.join(observation.lease.as_ref(), via);
        tracked.keep_first_state(version, asked);
        let is_back = tracked.reappear(via);
        let is_newer = tracked.offer(&stored, asked);
        let mut needs_pass = is_new || joined || is_back || is_newer;
        if needs_pass && tracked.newest.version == version {
            contents.link(&entry.key, tracked, observation.child.clone());
        }
        if observation.deleting {
            tracked.note_deletion();
        }
        tracked.cascade = tracked.cascade.max(observation.cascade);
        let is_unwatched = tracked.is_unwatched(version, via);
        if is_unwatched || joined {
            let is_known = tracked.last_watched.is_some() && !joined;
            let kind = if is_known { EventKind::Modified } else { EventKind::Added };
            needs_pass |= self.note_event(tracked, kind, &stored);
        }
        if is_unwatched {
            // While the watch lags behind our writes, its JSON is not that of `newest`, and would
            // double the memory.
            let json =
                if self.options.keeps_previous { stored.json.clone() } else { Json::default() };
            before = tracked.last_watched.replace(StoredObject { json, version }).or(before);
        }
        drop(state);
        let after = is_unwatched.then_some(stored);
        (needs_pass || is_unwatched).then_some(Delta { entry, before, after, needs_pass })
    }

    fn note_event(
        &self,
        tracked: &mut TrackedObject,
        kind: EventKind,
        state: &StoredObject,
    ) -> bool {
        if self.options.events && tracked.lease.is_some() {
            let inbox = tracked.inbox();
            let mut bytes: usize = inbox.events.iter().map(|(_, state)| state.json.len()).sum();
            while inbox.events.len() >= INBOX_LIMIT || bytes > EVENT_BYTES {
                bytes -= inbox.events.pop_front().map_or(0, |(_, state)| state.json.len());
                inbox.events_dropped += 1;
            }
            inbox.events.push_back((kind, state.clone()));
        }
        self.options.events
    }

    /// The watch of `namespace` has come as far as `version`.
    pub(crate) fn advance(&self, namespace: Option<&str>, version: Version) {
        let contents = &mut *self.contents.lock();
        match contents.positions.get_mut(namespace.unwrap_or_default()) {
            Some(position) => *position = version,
            None => drop(contents.positions.insert(namespace.unwrap_or_default().into(), version)),
        }
    }

    /// Drops everything, and with it what handlers kept in a `Memo`.
    pub(crate) fn clear(&self) {
        for entry in std::mem::take(&mut *self.contents.lock()).entries.into_values() {
            let objects = std::mem::take(&mut *entry.lock());
            drop(objects);
        }
    }
}

impl Contents {
    fn entry(&mut self, resource: ResourceIndex, key: &str) -> Arc<StoreEntry> {
        self.entries.get(key).cloned().unwrap_or_else(|| {
            let entry = Arc::new(StoreEntry::new(resource, key.into()));
            self.entries.insert(entry.key.clone(), entry.clone());
            entry
        })
    }

    fn watch_has_passed(&self, key: &str, version: Version) -> bool {
        let namespace = key.split('/').next().unwrap_or_default();
        let position = self.positions.get(namespace).or_else(|| self.positions.get(""));
        position.is_some_and(|position| !version.supersedes(*position))
    }

    fn remove_if_empty(&mut self, entry: &Arc<StoreEntry>, state: &EntryState) -> bool {
        let empty = state.current.is_none() && state.tombstones.is_empty();
        if empty && self.entries.get(&entry.key).is_some_and(|known| Arc::ptr_eq(known, entry)) {
            self.entries.remove(&entry.key);
        }
        empty
    }

    fn link(&mut self, key: &Arc<str>, tracked: &mut TrackedObject, meta: Option<ChildMeta>) {
        if let Some((child, meta)) = tracked.child.as_mut().zip(meta.as_ref())
            && child.meta.keys().eq(meta.keys())
        {
            child.meta = meta.clone();
            return;
        }
        let known = tracked.child.take();
        for parent in known.iter().flat_map(|child| child.meta.keys()) {
            if self
                .by_parent
                .get_mut(parent)
                .is_some_and(|siblings| siblings.remove(key) && siblings.is_empty())
            {
                self.by_parent.remove(parent);
            }
        }
        let Some(meta) = meta else { return };
        for parent in meta.keys() {
            self.by_parent.entry(parent.into()).or_default().insert(key.clone());
        }
        tracked.child = Some(Box::new(match known {
            Some(known) => ChildState { meta, ..*known },
            None => ChildState { meta, applied: None, no_op: None, deleted: false, reverts: None },
        }));
    }
}

#[cfg(test)]
mod tests;
