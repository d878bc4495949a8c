//! Passes listed and watched objects to the store, the indexes and the queue.

use std::{sync::Arc, time::Duration};

use operator_core::{
    children::Cascade,
    client::garbled,
    failure::{Cause, Failure},
    json::raw::RawObject,
    object::Object,
    redact::one_line,
    resource::Version,
    stored::mark::ParentLink,
};
use tracing::Instrument;

use super::{Reflector, related};
use crate::{
    clock::LocalSeq,
    cluster::View,
    config::Namespaces,
    handler::{invoke, span},
    panic,
    registry::{Function, ObjectMatcher},
    store::{self, Delta, Observation, Priority, Seen, StoreEntry, StoredObject, Via},
};

/// The watch waits for an index function, so it must be quick.
const INDEX_TIMEOUT: Duration = Duration::from_secs(5);

impl Reflector<'_> {
    /// Compacts an object of the first list ahead of time, if it will be stored.
    pub(super) fn prepare(&self, object: &RawObject<'_>) -> Option<Arc<[u8]>> {
        let is_wanted = self.asked.is_none()
            && self.resource.is_relevant(object)
            && self.cluster.ownership.covers(&object.meta("uid"));
        is_wanted.then(|| self.resource.compact(object).into())
    }

    /// Records an object from the watch, or from a list requested at `asked`. Returns its key, if
    /// it is kept.
    pub(super) async fn on_applied(
        &self,
        object: &RawObject<'_>,
        asked: Option<LocalSeq>,
        mut prepared: Option<Arc<[u8]>>,
    ) -> Option<String> {
        let resource = self.resource;
        let key = store::key(Some(&object.meta("namespace")), &object.meta("name"));
        let (uid, ownership) = (object.meta("uid"), &self.cluster.ownership);
        let is_relevant = prepared.is_some() || resource.is_relevant(object);
        // A child that has lost its label and its mark is still known by its owner reference.
        let was_child = || {
            resource.store.get(&key).is_some_and(|entry| {
                entry.with_tracked(&uid, |tracked| tracked.child.is_some()) == Some(true)
            })
        };
        let version = Version::parse(&object.meta("resourceVersion"));
        // The reply to our own write has mostly brought this state already. A worker's does not
        // link a child.
        let known = || {
            resource.store.get(&key)?.with_tracked(&uid, |tracked| {
                tracked
                    .child
                    .as_ref()
                    .filter(|_| tracked.newest.version == version)
                    .map(|it| it.meta.clone())
            })?
        };
        let mut child = (resource.is_child_kind() && !resource.is_handled()).then(known).flatten();
        if child.is_none()
            && resource.is_child_kind()
            && (resource.may_be_child(object) || was_child())
        {
            let json = prepared.get_or_insert_with(|| resource.compact(object).into());
            child = resource.child_meta(&Object::shared(json), object);
        }
        let is_wanted = is_relevant
            && resource.is_needed(ownership, &uid, child.as_ref().map(|child| &child.parent));
        if !is_wanted && resource.store.get(&key).is_none() {
            return None;
        }
        let fresh_since = asked.or(self.asked);
        let lease = if resource.is_handled() { ownership.lease_of(&uid) } else { None };
        let lease = lease.filter(|lease| Some(lease.acquired) < fresh_since);
        let first = self.asked.is_none()
            || lease.as_ref().is_some_and(|lease| Some(lease.acquired) > self.asked);
        let via = asked.map_or(Via::Watch, |asked| Via::List { asked, first });
        let deleting = !object.meta("deletionTimestamp").is_empty();
        let cascade = Cascade::of(|name| deleting && object.has_finalizer(name));
        let observation =
            Observation { key: &key, uid: &uid, version, deleting, cascade, child, via, lease };
        let json = || prepared.unwrap_or_else(|| resource.compact(object).into());
        let delta = resource.store.observe(&observation, json);
        self.dispatch(delta, matches!(via, Via::List { first: true, .. })).await;
        Some(key)
    }

    pub(super) async fn on_deleted(&self, object: &RawObject<'_>) -> Result<(), Failure> {
        let key = store::key(Some(&object.meta("namespace")), &object.meta("name"));
        if let Some(entry) = self.resource.store.get(&key)
            && !self.is_still_a_child(&entry).await?
        {
            let version = Version::parse(&object.meta("resourceVersion"));
            let last = StoredObject { json: self.resource.compact(object).into(), version };
            self.dispatch(self.resource.store.on_deleted(&key, &object.meta("uid"), last), false)
                .await;
        }
        Ok(())
    }

    /// A watch that selects by label reports a child that has lost the label as deleted. Only a
    /// read can tell the two apart. If the child is still there, this stores what was read.
    pub(super) async fn is_still_a_child(&self, entry: &StoreEntry) -> Result<bool, Failure> {
        let resource = self.resource;
        let is_live = || {
            entry
                .lock()
                .current
                .as_ref()
                .and_then(|tracked| tracked.child.as_ref())
                .is_some_and(|child| !child.deleted)
        };
        let Some(stored) = entry.present().filter(|_| resource.is_filtered() && is_live()) else {
            return Ok(false);
        };
        let known = Object::shared(&stored.json.text());
        let parent = self.cluster.parent_of(resource, &known).and_then(|parent| parent.present());
        if known.is_deleting() || parent.is_none() {
            return Ok(false);
        }
        let asked = LocalSeq::now();
        let reply = match self
            .cluster
            .api
            .get(&resource.id.object_path(entry.namespace(), entry.name()))
            .await
        {
            // Roles that were written by hand may lack `get`, and that must not stop the watch.
            Err(failure) if matches!(failure.cause(), Cause::Gone | Cause::Rbac) => {
                return Ok(false);
            }
            reply => reply?,
        };
        let raw = RawObject::parse(&reply).ok_or_else(garbled)?;
        let parent_uid =
            |child: &Object| ParentLink::of(child, &self.cluster.name).map(|parent| parent.uid);
        let live = Object::parse(&resource.compact(&raw));
        let is_still = live.uid() == known.uid()
            && !live.is_deleting()
            && parent_uid(&live) == parent_uid(&known);
        if is_still {
            Box::pin(self.on_applied(&raw, Some(asked), None)).await;
        }
        Ok(is_still)
    }

    /// Takes out of the store all that is outside `scope`.
    pub(super) async fn evict(&self, scope: &Namespaces) {
        for key in self
            .resource
            .references
            .keys(None)
            .iter()
            .filter(|key| !scope.contains(store::namespace_in(key)))
        {
            self.cluster.tell_readers(self.resource, key, Seen::OutOfScope);
        }
        for delta in self.resource.store.evict(|namespace| scope.contains(namespace)) {
            self.dispatch(Some(delta), true).await;
        }
    }

    /// Updates the indexes first, so that the handlers that are triggered find them up to date.
    pub(super) async fn dispatch(&self, delta: Option<Delta>, backlog: bool) {
        let Some(delta) = delta else { return };
        let (cluster, resource) = (self.cluster, self.resource);
        if delta.before.is_some() || delta.after.is_some() {
            if !resource.index_filters.is_empty() {
                Box::pin(self.index(&delta)).await;
            }
            let is_first_list = self.asked.is_none();
            if !is_first_list || resource.lists.have_begun() {
                related::wake(self.env, self.registry, resource, &delta, !is_first_list);
                if is_first_list {
                    self.shared.late_list.notify_one();
                }
            }
            if resource.view == View::Scope && !is_first_list {
                cluster.update_scope(resource);
            }
        }
        if delta.needs_pass && resource.is_handled() {
            cluster
                .queue
                .wake(&delta.entry, if backlog { Priority::Backlog } else { Priority::Live });
        }
    }

    async fn index(&self, delta: &Delta) {
        let state = delta.after.as_ref().map(|after| Object::shared(&after.json.text()));
        for indexer in &self.registry.by_resource[self.resource.index].indexers {
            let Some((id, _)) = indexer.registration.index else { continue };
            let Some(table) = self.cluster.indexes.get(&id) else { continue };
            // `replace` runs the user's `Hash`, `Eq`, `Clone` and `Drop`.
            let replace = |pairs| panic::catch(|| table.replace(&delta.entry.key, pairs));
            let Some(object) = &state else {
                if replace(None).is_err() {
                    let (handler, key) = (&*indexer.handler.key, &delta.entry.key);
                    tracing::warn!(
                        handler,
                        "cannot take {key} out of the index: its key or value panicked"
                    );
                }
                continue;
            };
            let span = span(object, &indexer.handler.key);
            let pairs = self.pairs(indexer, object).instrument(span.clone()).await;
            if let Err(why) = pairs.and_then(replace) {
                let why = self.resource.rules.secrecy.values_of(object).scrub(&why);
                span.in_scope(|| tracing::warn!("left out of the index: {}", one_line(&why)));
                // If this panics too, it is for the reason that was just logged.
                let _ = replace(None);
            }
        }
    }

    async fn pairs(
        &self,
        indexer: &Function,
        object: &Object,
    ) -> Result<Option<Box<dyn std::any::Any + Send + Sync>>, String> {
        let mut matcher =
            ObjectMatcher::new(std::slice::from_ref(indexer), object.json(), None, object);
        if !self.resource.rules.matches(&indexer.handler, object, &mut matcher)? {
            return Ok(None);
        }
        let mut call = indexer.call_in(self.env, Some(matcher.decoded(&indexer.handler)?));
        call.run.time_limit.get_or_insert(INDEX_TIMEOUT);
        Ok(invoke(&indexer.registration.call, &call.into())
            .await
            .map_err(|fault| fault.message)?
            .value)
    }
}
