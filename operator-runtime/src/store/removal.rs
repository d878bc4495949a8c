//! The ways in which an object leaves the store: deleted, replaced, filtered out, out of scope, or
//! no longer served.

use std::sync::Arc;

use operator_core::{planner::EventKind, resource::Version, stored::mark::ParentLink};

use super::{
    Contents, Delta, EntryState, Presence, QueueState, Store, StoreEntry, StoredObject,
    entry::TrackedObject,
};
use crate::clock::LocalSeq;

const TOMBSTONES_PER_NAME: usize = 64;
const TOMBSTONES_IN_ALL: usize = 100_000;

impl Store {
    /// The watch says that the object with this UID is gone.
    pub(crate) fn on_deleted(&self, key: &str, uid: &str, last: StoredObject) -> Option<Delta> {
        self.remove_if(key, last.version, |tracked| {
            let same = *tracked.uid == *uid;
            if same && !self.options.filtered {
                tracked.offer(&last, None);
            }
            same
        })
    }

    /// A list that was requested at `asked`, with the `resourceVersion` `version`, lacks this name.
    pub(crate) fn on_missing_from_list(
        &self,
        key: &str,
        asked: LocalSeq,
        version: Version,
    ) -> Option<Delta> {
        self.remove_if(key, version, |tracked| {
            tracked.seq < asked || !tracked.newest.version.supersedes(version)
        })
    }

    fn remove_if(
        &self,
        key: &str,
        version: Version,
        is_gone: impl FnOnce(&mut TrackedObject) -> bool,
    ) -> Option<Delta> {
        let contents = &mut *self.contents.lock();
        let entry = contents.entries.get(key)?.clone();
        let mut state = entry.lock();
        let tracked = state.current.as_mut()?;
        if !is_gone(tracked) {
            return None;
        }
        let unfinished = !tracked.is_settled() || tracked.newest.version.supersedes(version);
        let may_exist = self.options.filtered && tracked.presence != Presence::NotFound;
        let before = if may_exist && tracked.is_ours() && unfinished {
            // It may only have stopped matching the selector, so its outcome must still be written.
            tracked.presence = Presence::FilteredOut;
            contents.filtered_out.insert(entry.key.clone());
            tracked.last_watched.take()
        } else {
            self.make_tombstone(contents, &entry, &mut state)
        };
        contents.remove_if_empty(&entry, &state);
        drop(state);
        Some(Delta { entry, before, after: None, needs_pass: true })
    }

    /// Moves the current object to the tombstones. Returns its state as last delivered by the
    /// watch.
    pub(super) fn make_tombstone(
        &self,
        contents: &mut Contents,
        entry: &StoreEntry,
        state: &mut EntryState,
    ) -> Option<StoredObject> {
        let mut tracked = state.current.take()?;
        contents.link(&entry.key, &mut tracked, None);
        tracked.presence = Presence::Gone;
        tracked.note_deletion();
        let last = tracked.newest.clone();
        self.note_event(&mut tracked, EventKind::Deleted, &last);
        let full = state.tombstones.len() >= TOMBSTONES_PER_NAME
            || contents.tombstones >= TOMBSTONES_IN_ALL;
        let last_watched = tracked.last_watched.take();
        // With a filtered watch, an object that has left needs no last pass unless a worker has it
        // now, and the same UID may come back.
        let needs_last_pass = tracked.is_ours()
            && (!self.options.filtered || (tracked.visited && tracked.worker_state.is_none()));
        if needs_last_pass && (tracked.visited || !full) {
            contents.tombstones += 1;
            state.tombstones.push(tracked);
        } else if needs_last_pass {
            let (namespace, name) = (entry.namespace(), entry.name());
            tracing::warn!(
                namespace,
                name,
                "too many deleted objects wait for a worker; dropping this one"
            );
        }
        last_watched.or(Some(last))
    }

    /// A read has found that the object with this UID no longer exists.
    pub(crate) fn on_not_found(&self, entry: &StoreEntry, uid: &str) {
        let contents = &mut *self.contents.lock();
        let mut state = entry.lock();
        match state.current.as_mut().filter(|tracked| *tracked.uid == *uid) {
            // The filtered watch has already dropped it, so no DELETED event will follow.
            Some(tracked) if tracked.presence == Presence::FilteredOut => {
                drop(self.make_tombstone(contents, entry, &mut state))
            }
            Some(tracked) if tracked.presence == Presence::OutOfScope => {}
            Some(tracked) => tracked.set_presence(Presence::NotFound),
            None => {}
        }
    }

    /// The resource is not served. Its objects get no pass until a list shows whether they still
    /// exist.
    pub(crate) fn suspend(&self, presence: Presence) {
        for entry in self.entries(None) {
            if let Some(tracked) =
                entry.lock().current.as_mut().filter(|it| it.presence != Presence::OutOfScope)
            {
                tracked.set_presence(presence);
            }
        }
    }

    /// Takes out the objects of the namespaces that are not `in_scope`. That is no deletion. One
    /// that this replica handles stays for a last pass.
    pub(crate) fn evict(&self, in_scope: impl Fn(Option<&str>) -> bool) -> Vec<Delta> {
        let mut deltas = Vec::new();
        self.contents
            .lock()
            .positions
            .retain(|namespace, _| namespace.is_empty() || in_scope(Some(namespace)));
        for entry in self.entries(None).into_iter().filter(|entry| !in_scope(entry.namespace())) {
            // Declared first and so dropped last: a `Memo`'s destructor must not run under our
            // locks.
            let _dropped;
            let mut contents = self.contents.lock();
            let mut state = entry.lock();
            let Some(tracked) =
                state.current.as_mut().filter(|it| it.presence != Presence::OutOfScope)
            else {
                continue;
            };
            contents.link(&entry.key, tracked, None);
            let (before, needs_pass) = (tracked.last_watched.take(), tracked.is_ours());
            if needs_pass {
                tracked.set_presence(Presence::OutOfScope);
                tracked.interrupt();
            } else {
                _dropped = state.current.take();
                contents.remove_if_empty(&entry, &state);
            }
            deltas.push(Delta { entry: entry.clone(), before, after: None, needs_pass });
        }
        deltas
    }

    /// Drops the object with this UID, which is gone or out of scope, after its last pass. Returns
    /// whether the entry has another object.
    pub(crate) fn forget(&self, entry: &Arc<StoreEntry>, uid: &str) -> bool {
        let contents = &mut *self.contents.lock();
        let mut state = entry.lock();
        contents.tombstones -=
            state.tombstones.extract_if(.., |tracked| *tracked.uid == *uid).count();
        state
            .current
            .take_if(|tracked| *tracked.uid == *uid && tracked.presence == Presence::OutOfScope);
        !contents.remove_if_empty(entry, &state)
    }

    /// After a Lease is released or lost, resets the objects of its shard, and drops them unless
    /// `is_needed` accepts their UID or their parent's. Returns the entries where another object
    /// was waiting behind a dropped tombstone.
    pub(crate) fn release(
        &self,
        is_needed: impl Fn(&str, Option<&ParentLink>) -> bool,
    ) -> Vec<Arc<StoreEntry>> {
        let mut unblocked = Vec::new();
        for entry in self.entries(None) {
            // Declared first and so dropped last: a `Memo`'s destructor must not run under our
            // locks.
            let (mut tombstones, mut worker_states) = (Vec::new(), Vec::new());
            let mut contents = self.contents.lock();
            let mut state = entry.lock();
            tombstones.extend(state.tombstones.extract_if(.., |tracked| !tracked.is_ours()));
            contents.tombstones -= tombstones.len();
            if let Some(tracked) = state.current.as_mut().filter(|tracked| !tracked.is_ours()) {
                worker_states.extend(tracked.worker_state.take());
                tracked.enter(None);
                let parent = tracked.child.as_ref().map(|child| &child.meta.parent);
                if tracked.presence == Presence::OutOfScope || !is_needed(&tracked.uid, parent) {
                    contents.link(&entry.key, tracked, None);
                    state.current = None;
                }
            }
            if !contents.remove_if_empty(&entry, &state) && !tombstones.is_empty() {
                unblocked.push(entry.clone());
            }
        }
        unblocked
    }

    /// Drops filtered-out objects, once no watch event about them can still arrive.
    pub(crate) fn drop_filtered_out(&self) {
        let contents = &mut *self.contents.lock();
        for key in std::mem::take(&mut contents.filtered_out) {
            let Some(entry) = contents.entries.get(&key).cloned() else { continue };
            let mut state = entry.lock();
            let idle = state.queue_state == QueueState::Idle;
            let current =
                state.current.as_ref().filter(|tracked| tracked.presence == Presence::FilteredOut);
            let Some(tracked) = current else { continue };
            if idle
                && tracked.is_settled()
                && contents.watch_has_passed(&key, tracked.newest.version)
            {
                state.current = None;
                contents.remove_if_empty(&entry, &state);
            } else {
                contents.filtered_out.insert(key);
            }
        }
    }
}
