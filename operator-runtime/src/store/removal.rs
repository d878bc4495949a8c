//! The ways in which an object leaves the store: it is deleted, replaced, filtered out, out of
//! scope, no longer served, or in a shard that this replica has given up.
//!
//! An object that this replica handles does not leave at once, since its handlers may have work
//! left. It stays in one of the states of [`Presence`]. A deleted object stays as a *tombstone*,
//! beside any new object of the same name, until a worker has made a last *pass* (one turn with the
//! object) and calls [`Store::forget`].

use std::sync::Arc;

use operator_core::{children::ParentLink, planner::EventKind, resource::Version};

use super::{
    Delta, EntryState, Presence, QueueState, Store, StoreEntry, StoredObject, TrackedObject,
    objects::{ALL_NAMESPACES, Contents},
};
use crate::clock::LocalSeq;

/// Bounds on the tombstones, for objects that are created and deleted faster than the workers
/// handle them. Past either bound, a deleted object that has had no pass yet is dropped.
const TOMBSTONES_PER_NAME: usize = 64;
const TOMBSTONES_IN_ALL: usize = 100_000;

impl Store {
    /// Records a DELETED event for the object with this UID. `last` is the object in that event.
    pub(crate) fn on_deleted(&self, key: &str, uid: &str, last: StoredObject) -> Option<Delta> {
        let contents = &mut *self.contents.lock();
        let entry = contents.entries.get(key)?.clone();
        let mut state = entry.lock();
        let tracked = state.current.as_mut()?;
        if *tracked.uid != *uid {
            return None;
        }
        // When an object stops matching a selector, its DELETED event has the new `resourceVersion`
        // but the old content. The object never looked like that, so `last` is not stored.
        if !self.options.filtered {
            tracked.offer(&last, None);
        }
        Some(self.remove_current(contents, &entry, &mut state, last.version))
    }

    /// Records that a list lacks the object at `key`. The list was requested at `asked`, and has
    /// the `resourceVersion` `version`.
    pub(crate) fn on_missing_from_list(
        &self,
        key: &str,
        asked: LocalSeq,
        version: Version,
    ) -> Option<Delta> {
        let contents = &mut *self.contents.lock();
        let entry = contents.entries.get(key)?.clone();
        let mut state = entry.lock();
        let tracked = state.current.as_ref()?;
        // We may have created the object while the list was on its way.
        let is_newer_than_list =
            tracked.learned_at >= asked && tracked.newest.version.supersedes(version);
        if is_newer_than_list {
            return None;
        }
        Some(self.remove_current(contents, &entry, &mut state, version))
    }

    /// Takes out the entry's current object, which the watch no longer shows as of `version`.
    fn remove_current(
        &self,
        contents: &mut Contents,
        entry: &Arc<StoreEntry>,
        state: &mut EntryState,
        version: Version,
    ) -> Delta {
        let before = match &mut state.current {
            Some(tracked) if self.stays_as_filtered_out(tracked, version) => {
                tracked.presence = Presence::FilteredOut;
                contents.filtered_out.insert(entry.key.clone());
                tracked.last_watched.take()
            }
            _ => self.make_tombstone(contents, entry, state),
        };
        contents.remove_if_empty(entry, state);
        Delta { entry: entry.clone(), before, after: None, needs_pass: true }
    }

    /// Whether to keep an object that left the watch at `version`. It is kept if it may merely have
    /// stopped matching the selector, and still needs work: a handler's outcome is unwritten, or
    /// the store has a state after `version`.
    fn stays_as_filtered_out(&self, tracked: &TrackedObject, version: Version) -> bool {
        let may_exist = self.options.filtered && tracked.presence != Presence::NotFound;
        let is_unfinished = !tracked.is_settled() || tracked.newest.version.supersedes(version);
        may_exist && tracked.is_ours() && is_unfinished
    }

    /// Takes the current object out as deleted, and makes it a tombstone if it needs a last pass.
    /// Returns the last state that the watch showed, or else the newest state.
    pub(super) fn make_tombstone(
        &self,
        contents: &mut Contents,
        entry: &StoreEntry,
        state: &mut EntryState,
    ) -> Option<StoredObject> {
        let mut tracked = state.current.take()?;
        contents.clear_parent(&entry.key, &mut tracked);
        tracked.presence = Presence::Gone;
        tracked.note_deletion();
        let newest = tracked.newest.clone();
        self.note_event(&mut tracked, EventKind::Deleted, &newest);
        let last_state = tracked.last_watched.take().unwrap_or(newest);

        // If the watch has a selector, the object may merely have stopped matching, and the same
        // UID may come back. Such an object becomes a tombstone only if a worker is handling it
        // now.
        let needs_last_pass = tracked.is_ours() && (!self.options.filtered || tracked.is_in_pass());
        if !needs_last_pass {
            return Some(last_state);
        }
        let has_room =
            state.tombstones.len() < TOMBSTONES_PER_NAME && contents.tombstones < TOMBSTONES_IN_ALL;
        if has_room || tracked.visited {
            contents.tombstones += 1;
            state.tombstones.push(tracked);
        } else {
            tracing::warn!(
                namespace = entry.namespace(),
                name = entry.name(),
                "too many deleted objects wait for a worker; dropping this one"
            );
        }
        Some(last_state)
    }

    /// Records that a get has found that the object with this UID no longer exists.
    pub(crate) fn on_not_found(&self, entry: &StoreEntry, uid: &str) {
        let contents = &mut *self.contents.lock();
        let mut state = entry.lock();
        let Some(tracked) = &mut state.current else { return };
        if *tracked.uid != *uid {
            return;
        }
        match tracked.presence {
            // The watch has already dropped the object, so no DELETED event will follow.
            Presence::FilteredOut => {
                self.make_tombstone(contents, entry, &mut state);
            }
            // The object is in its last pass already.
            Presence::OutOfScope | Presence::Gone => {}
            Presence::Present | Presence::NotFound | Presence::Suspended => {
                tracked.set_presence(Presence::NotFound);
            }
        }
    }

    /// Records that the API server has stopped serving the resource. Every object in the scope
    /// takes `presence`, which is `Suspended` or `NotFound`, until a list shows whether the object
    /// still exists.
    pub(crate) fn suspend(&self, presence: Presence) {
        for entry in self.entries(None) {
            if let Some(tracked) = &mut entry.lock().current
                && tracked.presence != Presence::OutOfScope
            {
                tracked.set_presence(presence);
            }
        }
    }

    /// Takes out the objects of the namespaces that are not `in_scope`. Those objects do not count
    /// as deleted. An object that this replica handles stays as `OutOfScope` for a last pass.
    pub(crate) fn evict(&self, in_scope: impl Fn(Option<&str>) -> bool) -> Vec<Delta> {
        self.contents
            .lock()
            .positions
            .retain(|namespace, _| namespace == ALL_NAMESPACES || in_scope(Some(namespace)));
        let mut deltas = Vec::new();
        for entry in self.entries(None) {
            if !in_scope(entry.namespace())
                && let Some(delta) = self.evict_entry(&entry)
            {
                deltas.push(delta);
            }
        }
        deltas
    }

    fn evict_entry(&self, entry: &Arc<StoreEntry>) -> Option<Delta> {
        let mut contents = self.contents.lock();
        let mut state = entry.lock();
        let tracked = state.current.as_mut()?;
        if tracked.presence == Presence::OutOfScope {
            return None;
        }
        contents.clear_parent(&entry.key, tracked);
        let before = tracked.last_watched.take();
        let needs_pass = tracked.is_ours();
        if needs_pass {
            tracked.set_presence(Presence::OutOfScope);
            tracked.interrupt();
        } else {
            state.current = None;
            contents.remove_if_empty(entry, &state);
        }
        Some(Delta { entry: entry.clone(), before, after: None, needs_pass })
    }

    /// Drops the object with this UID, which is gone or out of scope, after its last pass. Returns
    /// whether the entry has another object.
    pub(crate) fn forget(&self, entry: &Arc<StoreEntry>, uid: &str) -> bool {
        let contents = &mut *self.contents.lock();
        let mut state = entry.lock();
        let tombstones_before = state.tombstones.len();
        state.tombstones.retain(|tracked| *tracked.uid != *uid);
        contents.tombstones -= tombstones_before - state.tombstones.len();
        // If the namespace has come back into the scope meanwhile, the object stays.
        if let Some(tracked) = &state.current
            && *tracked.uid == *uid
            && tracked.presence == Presence::OutOfScope
        {
            state.current = None;
        }
        contents.remove_if_empty(entry, &state);
        !state.is_empty()
    }

    /// Cleans up after a Lease is released or lost. Each object that this replica no longer handles
    /// loses its worker state, and is dropped unless `is_needed(uid, parent)` is true, as for an
    /// object in a cache.
    ///
    /// Returns the entries to queue: those where an object was waiting behind a dropped tombstone.
    pub(crate) fn release(
        &self,
        is_needed: impl Fn(&str, Option<&ParentLink>) -> bool,
    ) -> Vec<Arc<StoreEntry>> {
        let mut unblocked = Vec::new();
        for entry in self.entries(None) {
            let mut contents = self.contents.lock();
            let mut state = entry.lock();

            let removed_tombstones =
                state.tombstones.extract_if(.., |tracked| !tracked.is_ours()).count();
            contents.tombstones -= removed_tombstones;
            if let Some(tracked) = &mut state.current
                && !tracked.is_ours()
            {
                tracked.reset(None);
                let parent = tracked.child.as_ref().map(|child| &child.meta.parent);
                if tracked.presence == Presence::OutOfScope || !is_needed(&tracked.uid, parent) {
                    contents.clear_parent(&entry.key, tracked);
                    state.current = None;
                }
            }
            contents.remove_if_empty(&entry, &state);
            if !state.is_empty() && removed_tombstones > 0 {
                unblocked.push(entry.clone());
            }
        }
        unblocked
    }

    /// Drops each `FilteredOut` object whose work is finished. The watch must also have passed the
    /// object's newest state. Otherwise an older event could bring the object back as if it were
    /// new.
    pub(crate) fn drop_filtered_out(&self) {
        let contents = &mut *self.contents.lock();
        for key in std::mem::take(&mut contents.filtered_out) {
            let Some(entry) = contents.entries.get(&key).cloned() else { continue };
            let mut state = entry.lock();
            let Some(tracked) = &state.current else { continue };
            if tracked.presence != Presence::FilteredOut {
                continue;
            }
            let is_finished = state.queue_state == QueueState::Idle && tracked.is_settled();
            if is_finished && contents.watch_has_passed(&key, tracked.newest.version) {
                state.current = None;
                contents.remove_if_empty(&entry, &state);
            } else {
                contents.filtered_out.insert(key);
            }
        }
    }
}
