//! Wakes a handler a second time, if it may have read a cache that lacked the change that woke it.
//!
//! A handler can be woken by one watch of a kind, and read a cache or an index that another watch
//! of that kind fills. If the second watch is behind, the handler reads the old state, so it is
//! woken again when the second watch catches up. The first wake is then called *early*, and is
//! noted in the second watch's [`EarlyWakes`](crate::store::EarlyWakes).
//!
//! `ingest.rs` calls this code for each change. It does nothing for a kind that has one watch.

use operator_core::{
    planner::{HandlerKind, Trigger},
    resource::Version,
};

use super::{
    Reflector,
    related::{self, Followers},
};
use crate::{
    cluster::{Resource, View},
    registry::Functions,
    store::{Delta, EarlyWake},
};

impl Reflector<'_> {
    fn functions(&self) -> &Functions {
        &self.registry.by_resource[self.resource.index]
    }

    /// Tells the other watches of the kind that handlers are about to be woken for this change.
    ///
    /// Call this before waking the handlers. Then there are two cases for each other watch. Either
    /// it stores the change later, finds the note and repeats the wake. Or it has stored the change
    /// already, and the handlers read the new state.
    pub(super) fn note_early_wake(&self, delta: &Delta, version: Version) {
        let other_watches = &self.functions().watches_that_may_lag;
        if other_watches.is_empty() || self.concerns_only_its_author(delta) {
            return;
        }
        for index in other_watches {
            let other = &self.cluster.resources[*index];
            let wake = EarlyWake { watch: self.resource.index, delta: delta.clone(), version };
            other.early_wakes.note(wake, &other.store);
        }
    }

    /// Whether the change is a reconciler's own write of a child, and could wake no other
    /// reconciler. Such a change needs no note. A reconciler is never woken by its own write.
    /// Otherwise a reconciler that writes a timestamp would run for ever.
    fn concerns_only_its_author(&self, delta: &Delta) -> bool {
        // The store knew this state from the reply to a write, so the watch brought no news.
        let is_own_write = !delta.needs_pass && delta.after.is_some();
        if !is_own_write || !self.functions().followers.is_empty() {
            return false;
        }
        let mut parent_kinds = self.resource.parents.iter().filter_map(|id| self.registry.find(id));
        parent_kinds.all(|parent_kind| {
            let sole_maker = parent_kind.sole_maker_of(&self.resource.id);
            let handlers = parent_kind.spec.rules.handlers.iter();
            let mut reconcilers =
                handlers.filter(|handler| matches!(handler.kind, HandlerKind::Reconcile));
            reconcilers.all(|reconciler| sole_maker == Some(&*reconciler.name))
        })
    }

    /// Wakes again the handlers that may have read an older state of the object at `key`. Call this
    /// once this watch's cache and indexes have that object as of `version`.
    pub(super) fn repeat_early_wakes(&self, key: &str, version: Version) {
        let Self { env, registry, cluster, resource, .. } = *self;
        let wakers = &self.functions().watches_that_may_lead;
        if wakers.is_empty() {
            return;
        }
        for wake in resource.early_wakes.take_due(key, version) {
            let waker = &cluster.resources[wake.watch];
            related::wake(env, registry, waker, &wake.delta, Followers::AllAgain);
        }
        if resource.early_wakes.may_have_lost(key) {
            self.wake_all_that_may_be_early();
        }
        for index in wakers {
            let waker = &cluster.resources[*index];
            if waker.view == View::References {
                self.wake_readers_again(waker, key);
            }
        }
    }

    /// Wakes each handler that has read the object at `key` through `Refs`, and also reads a cache
    /// or an index that this watch fills. `Refs` gets the object from the server, so that handler
    /// may have been ahead of every watch, and no watch has noted an early wake for it.
    fn wake_readers_again(&self, reference_watch: &Resource, key: &str) {
        let mut readers = reference_watch.references.readers(key);
        readers.retain(|(entry, handler)| {
            let function = self.registry.by_resource[entry.resource].function(*handler);
            self.registry.caches_and_indexes_of(function).contains(&self.resource.index)
        });
        if !readers.is_empty() {
            self.cluster.trigger(&readers, Trigger::Reference(reference_watch.related(key)));
        }
    }

    /// Wakes every reconciler that reads from this watch, if another watch can be ahead of it. This
    /// is the fallback when no early wakes were noted: there was no room for them, or a whole
    /// namespace has left the scope.
    pub(super) fn wake_all_that_may_be_early(&self) {
        if !self.functions().watches_that_may_lead.is_empty() {
            related::wake_reconcilers(self.cluster, self.registry, self.resource);
        }
    }

    /// Drops the notes of changes that this watch will never receive: it is at a later version
    /// already, or the namespace is no longer watched.
    pub(super) fn forget_early_wakes(&self) {
        if self.functions().watches_that_may_lead.is_empty() {
            return;
        }
        let scope = self.cluster.namespaces();
        let Resource { early_wakes, store, .. } = self.resource;
        early_wakes
            .forget_passed(store, |namespace| namespace.is_none() || scope.contains(namespace));
    }
}
