//! The *scope*: the namespaces that the operator works in now.
//!
//! A scope that is given as plain names, or as all namespaces, is fixed. A scope that is given as a
//! pattern or a selector follows a watch on Namespaces, so namespaces enter and leave it while the
//! operator runs. Cluster-scoped objects are always in the scope.
//!
//! [`Cluster::is_ready_for`] is here too, since which lists an object must wait for depends on the
//! scope.

use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::sync::watch;

use super::{Cluster, Resource};
use crate::{
    Permanent,
    clock::LocalSeq,
    config::Namespaces,
    ownership::HeldLease,
    store::{ResourceIndex, StoreEntry},
};

impl Cluster {
    /// The scope. A scope that is not fixed is empty until Namespaces have been listed.
    pub(crate) fn namespaces(&self) -> Arc<Namespaces> {
        match &*self.namespaces.borrow() {
            Some(scope) => scope.clone(),
            None => Arc::new(Namespaces::Only(Default::default())),
        }
    }

    /// Follows the scope as it changes. The value is `None` until the scope is known.
    pub(crate) fn follow_namespaces(&self) -> watch::Receiver<Option<Arc<Namespaces>>> {
        self.namespaces.subscribe()
    }

    /// Whether the operator works in `namespace`, which is `None` for a cluster-scoped object.
    pub(crate) fn is_in_scope(&self, namespace: Option<&str>) -> bool {
        namespace.is_none()
            || self.namespaces.borrow().as_ref().is_some_and(|scope| scope.contains(namespace))
    }

    /// Fails if a handler reads or writes in a namespace outside the scope. With a fixed scope the
    /// error is permanent. Otherwise the namespace may enter the scope later, so the handler is
    /// retried.
    pub(crate) fn require_in_scope(&self, namespace: Option<&str>) -> Result<()> {
        let Some(name) = namespace else { return Ok(()) };
        if self.is_in_scope(namespace) {
            return Ok(());
        }
        let filter = &self.config.namespaces;
        if filter.fixed().is_some() {
            bail!(Permanent::new(format!(
                "the namespace {name} is not watched; add it with --namespace"
            )));
        }
        bail!(
            "the namespace {name} is not watched, since it is outside the operator's scope \
             ({filter})"
        )
    }

    /// Works the scope out again from `namespaces`, which is the watch on Namespaces.
    pub(crate) fn update_scope(&self, namespaces: &Resource) {
        let entries = namespaces.store.entries(None);
        let names = entries.into_iter().map(|entry| entry.name().to_owned());
        let new_scope = self.config.namespaces.among(names);
        self.namespaces.send_if_modified(|scope| {
            if let Some(old_scope) = scope.as_deref() {
                if *old_scope == new_scope {
                    return false;
                }
                for namespace in difference(&new_scope, old_scope) {
                    tracing::info!(namespace, "a namespace has entered the scope");
                }
                for namespace in difference(old_scope, &new_scope) {
                    tracing::info!(namespace, "a namespace has left the scope");
                }
            }
            if new_scope.len() == Some(0) {
                tracing::warn!("no namespace is in the scope ({})", self.config.namespaces);
            }
            *scope = Some(Arc::new(new_scope));
            true
        });
    }

    /// Whether every resource that the object's handlers read has been listed. If not, the object
    /// is queued again when the missing list is complete.
    pub(crate) fn is_ready_for(&self, entry: &Arc<StoreEntry>, lease: &HeldLease) -> bool {
        let resource = &self.resources[entry.resource];
        let namespace = entry.namespace();
        // A handler can read its caches and indexes in any namespace, so it needs all their lists.
        let all_namespaces = None;
        let at_any_time = None;
        if !self.are_listed(&resource.read, all_namespaces, at_any_time, entry) {
            return false;
        }
        // A namespace outside the scope will never be listed.
        if !self.is_in_scope(namespace) {
            return true;
        }
        // The list of children must be newer than `lease`. An older list could lack children that
        // the Lease's previous holder made.
        self.are_listed(&resource.watched, namespace, at_any_time, entry)
            && self.are_listed(&resource.child_kinds, namespace, Some(lease.acquired), entry)
    }

    /// Whether `Lists::is_listed` is true for each of `resources`.
    fn are_listed(
        &self,
        resources: &[ResourceIndex],
        namespace: Option<&str>,
        since: Option<LocalSeq>,
        waiter: &Arc<StoreEntry>,
    ) -> bool {
        let mut lists = resources.iter().map(|index| &self.resources[*index].lists);
        lists.all(|lists| lists.is_listed(namespace, since, waiter))
    }
}

/// The namespaces that are in `scope` and not in `other`.
fn difference<'a>(scope: &'a Namespaces, other: &Namespaces) -> Vec<Option<&'a str>> {
    let namespaced = true;
    let mut names = scope.to_list(namespaced);
    names.retain(|name| !other.contains(*name));
    names
}
