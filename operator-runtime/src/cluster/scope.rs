//! The namespaces that the operator works in now, and the lists that an object's handlers wait for.

use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::sync::watch;

use super::{Cluster, Resource};
use crate::{
    Permanent,
    config::Namespaces,
    ownership::HeldLease,
    store::{ResourceIndex, StoreEntry},
};

impl Cluster {
    /// A scope that depends on the cluster is empty until namespaces have been listed.
    pub(crate) fn namespaces(&self) -> Arc<Namespaces> {
        self.namespaces
            .borrow()
            .clone()
            .unwrap_or_else(|| Namespaces::Only(Default::default()).into())
    }

    /// `None` until namespaces have been listed.
    pub(crate) fn follow_namespaces(&self) -> watch::Receiver<Option<Arc<Namespaces>>> {
        self.namespaces.subscribe()
    }

    pub(crate) fn is_in_scope(&self, namespace: Option<&str>) -> bool {
        namespace.is_none()
            || self.namespaces.borrow().as_ref().is_some_and(|scope| scope.contains(namespace))
    }

    /// Fails, for good unless the namespace may yet enter the scope.
    pub(crate) fn require_in_scope(&self, namespace: Option<&str>) -> Result<()> {
        let Some(name) = namespace.filter(|_| !self.is_in_scope(namespace)) else { return Ok(()) };
        let filter = &self.config.namespaces;
        match filter.fixed() {
            Some(_) => {
                bail!(Permanent::new(format!(
                    "the namespace {name} is not watched; add it with --namespace"
                )))
            }
            None => bail!(
                "the namespace {name} is not watched, since it is outside the operator's scope \
                 ({filter})"
            ),
        }
    }

    /// Takes the scope from the store of the watch on namespaces.
    pub(crate) fn update_scope(&self, namespaces: &Resource) {
        let names = namespaces.store.entries(None).into_iter().map(|entry| entry.name().to_owned());
        let now = self.config.namespaces.among(names);
        self.namespaces.send_if_modified(|scope| {
            if scope.as_deref() == Some(&now) {
                return false;
            }
            let before = scope.as_deref().unwrap_or(&now);
            for (of, lacking, verb) in [(&now, before, "entered"), (before, &now, "left")] {
                for namespace in
                    of.to_list(true).into_iter().filter(|name| !lacking.contains(*name))
                {
                    tracing::info!(namespace, "a namespace has {verb} the scope");
                }
            }
            if now.len() == Some(0) {
                tracing::warn!("no namespace is in the scope ({})", self.config.namespaces);
            }
            *scope = Some(now.into());
            true
        });
    }

    /// Whether all that the object's handlers read has been listed. If not, the object is queued
    /// when it has. Children must have been listed under `lease`, to show all that its previous
    /// holder made.
    pub(crate) fn is_ready_for(&self, entry: &Arc<StoreEntry>, lease: &HeldLease) -> bool {
        let (own, namespace) = (&self.resources[entry.resource], entry.namespace());
        let are_listed = |all: &[ResourceIndex], namespace, since| {
            all.iter().all(|index| self.resources[*index].lists.is_listed(namespace, since, entry))
        };
        let beside_it = || {
            are_listed(&own.watched, namespace, None)
                && are_listed(&own.child_kinds, namespace, Some(lease.acquired))
        };
        are_listed(&own.read, None, None) && (!self.is_in_scope(namespace) || beside_it())
    }
}
