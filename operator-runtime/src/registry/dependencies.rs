//! Which watches each function depends on, besides the watch of its own object.
//!
//! A function reads other resources through `Cache`, `Index`, `Children` and `watches(..)`. It must
//! not run before those resources have been listed, or it would conclude that an object does not
//! exist when the object is only not listed yet. In the other direction, a change of a child or of
//! a watched object must wake the objects that depend on it.
//!
//! `Registry::new` makes these links once, after all watches have been added. A [`ResourceIndex`]
//! is the position of a watch in `Registry::by_resource`.

use std::collections::BTreeSet;

use super::{Follower, Function, Functions, Registry};
use crate::{
    cluster::View,
    config::{CacheKey, is_same_in_any_version},
    store::ResourceIndex,
};

impl Registry {
    /// Every watch that `function` reads from, besides the watch of its own object.
    pub(crate) fn sources_of(&self, function: &Function) -> Vec<ResourceIndex> {
        let mut sources = self.child_kinds_of(function);
        for watch in &function.registration.watches {
            sources.extend(self.watch_behind(&watch.cache));
        }
        sources.extend(self.member_kinds_of(function));
        sources.extend(self.caches_and_indexes_of(function));
        sources
    }

    /// Fills in the fields of each watch that refer to other watches.
    pub(super) fn link_dependencies(&mut self) {
        for position in 0..self.by_resource.len() {
            let own = ResourceIndex(position);
            self.link_reads(own);
            self.link_children(own);
            self.link_followers(own);
            self.link_watches_of_one_kind(own);
        }
    }

    /// Links `own` to each watch that its handlers read through `Cache` and `Index`.
    fn link_reads(&mut self, own: ResourceIndex) {
        let mut read = BTreeSet::new();
        for function in &self.by_resource[own.0].handlers {
            read.extend(self.caches_and_indexes_of(function));
        }
        self.by_resource[own.0].spec.read = read.into_iter().collect();
    }

    /// Links `parent` to each kind of children that its handlers make, and each such kind back to
    /// `parent`.
    fn link_children(&mut self, parent: ResourceIndex) {
        let mut child_kinds = BTreeSet::new();
        for function in &self.by_resource[parent.0].handlers {
            child_kinds.extend(self.child_kinds_of(function));
        }
        let parent_id = self.by_resource[parent.0].spec.id.clone();
        for child_kind in &child_kinds {
            self.by_resource[child_kind.0].spec.parents.push(parent_id.clone());
        }
        self.by_resource[parent.0].spec.child_kinds = child_kinds.into_iter().collect();
    }

    /// Links `own` to each resource on which its reconcilers have a `watches(..)`, and lists each
    /// such reconciler as a [`Follower`] of that resource. It also links `own` to the watches that
    /// its handlers' `Members` read.
    fn link_followers(&mut self, own: ResourceIndex) {
        let functions = &self.by_resource[own.0];
        let mut links = Vec::new();
        for (handler, _) in functions.spec.rules.indexed() {
            let watches = &functions.function(handler).registration.watches;
            for (position, watch) in watches.iter().enumerate() {
                if let Some(watched) = self.watch_behind(&watch.cache) {
                    links.push((watched, Follower { resource: own, handler, watch: position }));
                }
            }
        }
        let member_kinds =
            functions.handlers.iter().flat_map(|function| self.member_kinds_of(function));
        let mut all_watched: BTreeSet<_> = member_kinds.collect();
        for (watched, follower) in links {
            all_watched.insert(watched);
            self.by_resource[watched.0].followers.push(follower);
        }
        self.by_resource[own.0].spec.watched = all_watched.into_iter().collect();
    }

    /// Finds each pair of watches of one kind where the first wakes the handlers of `own`, and the
    /// second fills a cache or an index that those handlers read. The second may lag behind the
    /// first, and `watch/catch_up.rs` then wakes the handlers again.
    ///
    /// Call this after the other `link_` methods, whose results it reads.
    fn link_watches_of_one_kind(&mut self, own: ResourceIndex) {
        let Functions { spec, handlers, .. } = &self.by_resource[own.0];
        let mut links = Vec::new();
        for waker in self.specs() {
            let is_referenced = waker.view == View::References
                && handlers
                    .iter()
                    .any(|function| function.registration.needs.references.contains(&waker.id));
            let wakes_own = is_referenced
                || spec.watched.contains(&waker.index)
                || spec.child_kinds.contains(&waker.index);
            for read in &spec.read {
                let is_same_kind =
                    is_same_in_any_version(&waker.id, &self.by_resource[*read].spec.id);
                if wakes_own && is_same_kind && *read != waker.index {
                    links.push((waker.index, *read));
                }
            }
        }
        for (waker, read) in links {
            if !self.by_resource[waker].watches_that_may_lag.contains(&read) {
                self.by_resource[waker.0].watches_that_may_lag.push(read);
                self.by_resource[read.0].watches_that_may_lead.push(waker);
            }
        }
    }

    /// The watches behind the `Cache`s and `Index`es of `function`. Through those, the function can
    /// read objects of every namespace.
    pub(crate) fn caches_and_indexes_of(&self, function: &Function) -> Vec<ResourceIndex> {
        let caches = &function.registration.needs.caches;
        let mut watches: Vec<_> = caches.iter().filter_map(|key| self.watch_behind(key)).collect();
        for functions in &self.by_resource {
            if functions.indexers.iter().any(|indexer| function.reads_index_of(indexer)) {
                watches.push(functions.spec.index);
            }
        }
        watches
    }

    /// The watches behind the `Children` of `function`.
    fn child_kinds_of(&self, function: &Function) -> Vec<ResourceIndex> {
        let kinds = &function.registration.needs.children;
        kinds.iter().filter_map(|id| self.find(id)).map(|functions| functions.spec.index).collect()
    }

    /// The watches behind the `Members` of `function`.
    fn member_kinds_of(&self, function: &Function) -> Vec<ResourceIndex> {
        let kinds = &function.registration.needs.member_kinds;
        let watches =
            self.specs().filter(|spec| spec.view == View::Members && kinds.contains(&spec.id));
        watches.map(|spec| spec.index).collect()
    }

    /// The watch that fills a `Cache` or a `watches(..)`.
    fn watch_behind(&self, cache: &CacheKey) -> Option<ResourceIndex> {
        self.specs().find(|spec| spec.caches.contains(cache)).map(|spec| spec.index)
    }
}
