//! Passes listed and watched objects to the store, and the store's changes to the indexes and the
//! queue.
//!
//! An object is stored only if this replica needs it: for a handler, a cache or an index, or
//! because it is the child of an object that this replica handles.
//!
//! `list.rs` and `stream.rs` call this code. A *state* is an object's JSON at one
//! `resourceVersion`. To *compact* an object is to make the JSON that the store keeps, which has no
//! `managedFields`.

use std::sync::Arc;

use operator_core::{
    children::Cascade,
    children::ParentLink,
    client::garbled,
    failure::{Cause, Failure},
    json::raw::RawObject,
    object::Object,
    resource::Version,
};

use super::{
    Reflector,
    related::{self, Followers},
};
use crate::{
    clock::LocalSeq,
    cluster::View,
    config::Namespaces,
    ownership::HeldLease,
    store::{self, ChildMeta, Delta, Observation, Priority, Seen, StoreEntry, StoredObject, Via},
};

/// How a state of an object has reached the reflector.
pub(super) enum Arrival {
    /// In a watch event.
    Watched,
    /// In the reply to a list or a get.
    Read {
        /// When the request was sent.
        asked: LocalSeq,
        /// The result of [`Reflector::compact_ahead`].
        compacted: Option<Arc<[u8]>>,
    },
}

/// The object's key in the store.
pub(super) fn key_of(object: &RawObject<'_>) -> String {
    store::key(Some(&object.meta("namespace")), &object.meta("name"))
}

pub(super) fn version_of(object: &RawObject<'_>) -> Version {
    Version::parse(&object.meta("resourceVersion"))
}

impl Reflector<'_> {
    /// Compacts an object of the first list ahead of [`on_present`](Self::on_present), so that the
    /// JSON of a whole page is allocated together. Returns `None` for an object that may not be
    /// needed, and in later lists, whose objects are mostly stored already.
    pub(super) fn compact_ahead(&self, object: &RawObject<'_>) -> Option<Arc<[u8]>> {
        let will_be_stored = !self.has_listed()
            && self.resource.is_relevant(object)
            && self.cluster.ownership.covers(&object.meta("uid"));
        if will_be_stored { Some(self.resource.compact(object).into()) } else { None }
    }

    /// Records a state of an object that exists. Returns the object's key, or `None` if the store
    /// neither has nor needs the object.
    pub(super) async fn on_present(
        &self,
        object: &RawObject<'_>,
        arrival: Arrival,
    ) -> Option<String> {
        let resource = self.resource;
        let (asked, mut compacted) = match arrival {
            Arrival::Watched => (None, None),
            Arrival::Read { asked, compacted } => (Some(asked), compacted),
        };
        let key = key_of(object);
        let uid = object.meta("uid");
        let version = version_of(object);
        // Only a relevant object is compacted ahead, so its selectors need no second look.
        let is_relevant = compacted.is_some() || resource.is_relevant(object);

        let mut child = self.stored_child_meta(&key, &uid, version);
        if child.is_none() && self.may_be_child(object, &key, &uid) {
            let json = compacted.get_or_insert_with(|| resource.compact(object).into());
            child = resource.child_meta(&Object::shared(json), object);
        }
        let parent = child.as_ref().map(|child| &child.parent);
        let is_needed = is_relevant && resource.is_needed(&self.cluster.ownership, &uid, parent);
        if !is_needed && resource.store.get(&key).is_none() {
            return None;
        }

        let lease = self.lease_for(&uid, asked);
        let via = match asked {
            Some(asked) => Via::List { asked, first: self.is_first_list_under(lease.as_deref()) },
            None => Via::Watch,
        };
        let deleting = !object.meta("deletionTimestamp").is_empty();
        let cascade = Cascade::of(|finalizer| deleting && object.has_finalizer(finalizer));
        let observation =
            Observation { key: &key, uid: &uid, version, deleting, cascade, child, via, lease };
        let delta = resource
            .store
            .observe(&observation, || compacted.unwrap_or_else(|| resource.compact(object).into()));
        if let Some(delta) = delta {
            let is_backlog = matches!(via, Via::List { first: true, .. });
            let priority = if is_backlog { Priority::Backlog } else { Priority::Live };
            self.dispatch(delta, version, priority).await;
        }
        Some(key)
    }

    /// The child's parent and field managers, if the store already has them for exactly this
    /// version. The reply to our own write of a child mostly arrives before the watch event, and
    /// the event then need not be parsed again.
    fn stored_child_meta(&self, key: &str, uid: &str, version: Version) -> Option<ChildMeta> {
        // If the kind has handlers, the stored version may be the reply to a worker's write. A
        // worker does not update the stored `ChildMeta`, which may then be older than that version.
        if !self.resource.is_child_kind() || self.resource.is_handled() {
            return None;
        }
        self.resource.store.get(key)?.with_tracked(uid, |tracked| match &tracked.child {
            Some(child) if tracked.newest.version == version => Some(child.meta.clone()),
            _ => None,
        })?
    }

    /// Whether the object is worth parsing to find its parent.
    fn may_be_child(&self, object: &RawObject<'_>, key: &str, uid: &str) -> bool {
        if !self.resource.is_child_kind() {
            return false;
        }
        if self.resource.may_be_child(object) {
            return true;
        }
        // A stored child that has lost the operator's label and annotation may still have its owner
        // reference.
        let Some(entry) = self.resource.store.get(key) else { return false };
        entry.with_tracked(uid, |tracked| tracked.child.is_some()).unwrap_or(false)
    }

    /// The Lease under which this replica may handle the object, given a state that was requested
    /// at `asked`. A watch event counts as requested with the last list.
    ///
    /// A state that was requested before the Lease was acquired gets no Lease, since that state may
    /// lack what the Lease's previous holder wrote.
    fn lease_for(&self, uid: &str, asked: Option<LocalSeq>) -> Option<Arc<HeldLease>> {
        if !self.resource.is_handled() {
            return None;
        }
        let lease = self.cluster.ownership.lease_of(uid)?;
        let asked = asked.or(self.last_list.map(|list| list.asked))?;
        if lease.acquired < asked { Some(lease) } else { None }
    }

    /// Whether the list that is being read is the first of all, or the first since `lease` was
    /// acquired.
    fn is_first_list_under(&self, lease: Option<&HeldLease>) -> bool {
        match self.last_list {
            Some(list) => lease.is_some_and(|lease| lease.acquired > list.asked),
            None => true,
        }
    }

    /// Records a `DELETED` event.
    pub(super) async fn on_deleted(&self, object: &RawObject<'_>) -> Result<(), Failure> {
        let key = key_of(object);
        let Some(entry) = self.resource.store.get(&key) else { return Ok(()) };
        if self.recover_unlabelled_child(&entry).await? {
            return Ok(());
        }
        let json = self.resource.compact(object).into();
        let version = version_of(object);
        let last_state = StoredObject { json, version };
        if let Some(delta) = self.resource.store.on_deleted(&key, &object.meta("uid"), last_state) {
            self.dispatch(delta, version, Priority::Live).await;
        }
        Ok(())
    }

    /// Checks whether a child that seems deleted has only lost its label. If so, this stores the
    /// child's present state and returns `true`.
    ///
    /// A watch that selects by label sends `DELETED` in both cases, and only a get tells them
    /// apart.
    pub(super) async fn recover_unlabelled_child(
        &self,
        entry: &StoreEntry,
    ) -> Result<bool, Failure> {
        let Some(stored) = self.child_that_should_exist(entry) else { return Ok(false) };
        let path = self.resource.id.object_path(entry.namespace(), entry.name());
        let asked = LocalSeq::now();
        let reply = match self.cluster.api.get(&path).await {
            Ok(reply) => reply,
            // Roles that were written by hand may lack `get`, and that must not stop the watch.
            Err(failure) if matches!(failure.cause(), Cause::Gone | Cause::Rbac) => {
                return Ok(false);
            }
            Err(failure) => return Err(failure),
        };
        let raw = RawObject::parse(&reply).ok_or_else(garbled)?;
        let found = Object::parse(&self.resource.compact(&raw));
        let is_same_child = found.uid() == stored.uid()
            && !found.is_deleting()
            && self.have_same_parent(&found, &stored);
        if is_same_child {
            Box::pin(self.on_present(&raw, Arrival::Read { asked, compacted: None })).await;
        }
        Ok(is_same_child)
    }

    /// Returns the stored object if it may have left the watch only because it lost its label. That
    /// is so if the watch has a selector, the object is a child, its parent still exists, and no
    /// deletion of the child is known.
    fn child_that_should_exist(&self, entry: &StoreEntry) -> Option<Object> {
        let stored = entry.present()?;
        if !self.resource.is_filtered() {
            return None;
        }
        let was_deleted_by_us = entry.lock().current.as_ref()?.child.as_ref()?.deleted;
        if was_deleted_by_us {
            return None;
        }
        let child = Object::shared(&stored.json.text());
        let parent = self.cluster.parent_of(self.resource, &child)?;
        if child.is_deleting() || parent.present().is_none() {
            return None;
        }
        Some(child)
    }

    fn have_same_parent(&self, one: &Object, other: &Object) -> bool {
        let operator = &self.cluster.name;
        ParentLink::of(one, operator).map(|parent| parent.uid)
            == ParentLink::of(other, operator).map(|parent| parent.uid)
    }

    /// Forgets the objects outside `scope`, the namespaces that the operator now works in, and
    /// wakes the handlers that read those objects.
    pub(super) async fn evict_outside(&self, scope: &Namespaces) {
        for key in self.resource.references.keys(None) {
            if !scope.contains(store::namespace_in(&key)) {
                self.cluster.tell_readers(self.resource, &key, Seen::OutOfScope);
            }
        }
        let evicted = self.resource.store.evict(|namespace| scope.contains(namespace));
        if evicted.is_empty() {
            return;
        }
        for delta in evicted {
            // Nothing has changed on the server, so an eviction has no version.
            self.dispatch(delta, Version::default(), Priority::Backlog).await;
        }
        self.wake_all_that_may_be_early();
    }

    /// Passes a change of the store on to the indexes, to the objects that depend on the changed
    /// object, and to the queue. `version` is the `resourceVersion` of the event or the list that
    /// showed the change. If the object's own handlers must run, it is queued at `priority`.
    pub(super) async fn dispatch(&self, delta: Delta, version: Version, priority: Priority) {
        let has_changed = delta.before.is_some() || delta.after.is_some();
        if has_changed {
            // The indexes come first, so that the handlers that are woken find them up to date.
            if !self.resource.index_filters.is_empty() {
                Box::pin(self.update_indexes(&delta)).await;
            }
            self.tell_dependents(&delta, version);
            self.repeat_early_wakes(&delta.entry.key, version);
        }
        if delta.needs_pass && self.resource.is_handled() {
            self.cluster.queue.wake(&delta.entry, priority);
        }
        self.cluster.pacing.note_change(&delta.entry);
    }

    /// Passes a change on to the other objects that depend on the changed object.
    fn tell_dependents(&self, delta: &Delta, version: Version) {
        let Self { env, registry, resource, .. } = *self;
        if self.has_listed() {
            self.note_early_wake(delta, version);
            related::wake(env, registry, resource, delta, Followers::All);
            if resource.view == View::Scope {
                self.cluster.update_scope(resource);
            }
        } else if resource.lists.have_begun() {
            // This namespace has entered or left the scope while handlers already run for other
            // namespaces. (At start-up no handler has run yet, so there is nobody to wake.) A
            // `watches(..)` without a `map` is woken once for the whole namespace, in
            // `namespaces.rs`.
            related::wake(env, registry, resource, delta, Followers::WithMap);
            self.shared.namespace_changed.notify_one();
        }
    }
}
