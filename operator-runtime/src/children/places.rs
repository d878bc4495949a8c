//! Keeps the parent's record true to where its children are.
//!
//! A child outside its parent's namespace has no owner reference, so only the record leads to it.
//! A namespace is therefore recorded before a child is made there, and forgotten only once the
//! server has no child there.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context as _, Result};
use operator_core::{
    children::{self, witness},
    client::Verb,
    object::Object,
    stored::{child_record::ChildRecordChange, mark::Mark},
};

use super::{
    client::{ChildClient, is_outage},
    request::Request,
};
use crate::{
    clock,
    cluster::{Cluster, Resource},
    handler::Checkpoint,
    object_name::ObjectName,
    store::Writer,
};

/// How long a parent goes without its witness after the server has refused it.
const WITNESS_RETRY: Duration = Duration::from_secs(300);

/// The namespaces other than its own in which the store has children of `parent`, whatever its
/// record says. `""` stands for cluster scope.
pub(crate) fn in_store(cluster: &Cluster, parents: &Resource, parent: &Object) -> BTreeSet<String> {
    let mut namespaces = BTreeSet::new();
    for kind in &parents.child_kinds {
        for entry in cluster.resources[*kind].store.children_of(parent.uid()) {
            if entry.namespace() != parent.namespace() && entry.undeleted_child().is_some() {
                namespaces.insert(entry.namespace().unwrap_or_default().to_owned());
            }
        }
    }
    namespaces
}

impl ChildClient {
    /// Returns once the change is stored.
    pub(super) async fn change_record(&self, change: ChildRecordChange) -> Result<()> {
        let stored = self.context.checkpoint(Checkpoint::Children(change)).await;
        stored.context("the parent's record must be written first")
    }

    /// Without our finalizer, a parent that is being deleted may be gone already.
    pub(super) fn can_change_record(&self) -> bool {
        let parent = &self.scope.object;
        !parent.is_deleting() || parent.has_finalizer_of(&self.cluster.name)
    }

    /// Tells this handler's writes of this kind from the other writes for the parent.
    pub(super) fn writer(&self) -> Writer {
        Writer { kind: self.kind().index, handler: self.context.call.run.handler }
    }

    /// A child as the record's notes name it. The parent's own namespace is left out, so that the
    /// notes still hold after a restore into another namespace.
    pub(super) fn name_in_record(&self, name: &ObjectName) -> String {
        let resource = &self.kind().id;
        if name.namespace() == self.scope.object.namespace() {
            format!("{resource}/{}", name.name())
        } else {
            format!("{resource}/{}", name.key())
        }
    }

    /// Whether the record needs no change for a child that is right.
    pub(super) fn is_recorded(&self, request: &Request<'_>) -> bool {
        self.parent(|parent| parent.trusts(request.name.namespace()))
            && !self.lacks_witness(&request.name, &request.mark)
            && self.carried_for(&request.name).is_none()
    }

    /// Before a child with this mark is written. Call [`confirm_place`](Self::confirm_place) once
    /// it is.
    pub(super) async fn record_place(&self, name: &ObjectName, mark: &Mark) -> Result<()> {
        if name.namespace() != self.scope.object.namespace() {
            let namespace = name.namespace().unwrap_or_default();
            self.parent_state.lock().begin_write(self.writer(), namespace, name.name());
            self.record_namespaces(&[name.namespace()], mark.keep).await?;
        }
        if mark.swept {
            let namespaces = BTreeSet::new();
            let change = ChildRecordChange::AddNamespaces { namespaces, needs_sweep: true };
            self.change_record(change).await?;
        }
        self.ensure_witness(name, mark).await
    }

    /// The store has the child now, and so shows that its namespace is in use.
    pub(super) fn confirm_place(&self, name: &ObjectName) {
        let child = (name.namespace().unwrap_or_default(), name.name());
        let is_it = |namespace: &str, name: &str| (namespace, name) == child;
        self.parent_state.lock().end_writes(self.writer(), is_it);
    }

    /// Stores that the parent has children in these namespaces, which are not its own.
    pub(super) async fn record_namespaces(
        &self,
        namespaces: &[Option<&str>],
        keep: bool,
    ) -> Result<()> {
        let parent = &self.scope.object;
        let all_get_owners = namespaces.iter().all(|name| children::can_own(parent, *name));
        let change = ChildRecordChange::AddNamespaces {
            namespaces: namespaces.iter().map(|name| name.unwrap_or_default().into()).collect(),
            needs_sweep: !keep && !all_get_owners,
        };
        self.change_record(change).await
    }

    fn lacks_witness(&self, name: &ObjectName, mark: &Mark) -> bool {
        let parent = &self.scope.object;
        if mark.keep || children::can_own(parent, name.namespace()) || parent.is_deleting() {
            return false;
        }
        let state = self.parent_state.lock();
        !state.record.notes().witness && state.witness_retry.is_none_or(|time| time <= clock::now())
    }

    /// Gives the parent its [`witness`], if a child of this name and mark calls for one.
    pub(super) async fn ensure_witness(&self, name: &ObjectName, mark: &Mark) -> Result<()> {
        if !self.lacks_witness(name, mark) {
            return Ok(());
        }
        let body = self.parent(|parent| witness::body(&parent));
        match self.send(Verb::APPLY, &self.witness_path(), &body).await {
            Ok(_) => self.change_record(ChildRecordChange::Witness).await,
            Err(failure) if is_outage(&failure) => Err(failure).context("cannot make the witness"),
            // The children matter more than a way of deleting that may never be asked for.
            Err(failure) => {
                self.parent_state.lock().witness_retry = Some(clock::now() + WITNESS_RETRY);
                let message = format!(
                    "cannot make the PodTemplate that shows `--cascade=orphan` after downtime, so \
                     children in other namespaces would then be deleted: {failure}"
                );
                self.warn_once("WitnessRefused", &message);
                Ok(())
            }
        }
    }

    pub(super) fn witness_path(&self) -> String {
        let name = self.parent(|parent| witness::name(&parent));
        witness::resource().object_path(self.scope.object.namespace(), &name)
    }

    /// After children were removed. The parent's handlers wait until each recorded namespace has
    /// been listed, so a namespace that stayed in the record would stop them for good once the
    /// operator loses its permissions there.
    pub(super) async fn forget_empty_namespaces(&self) {
        let candidates = self.namespaces_that_look_empty();
        if candidates.is_empty() {
            return;
        }
        // The handler's own work is done, and its next run tries again.
        if let Err(error) = Box::pin(self.forget_if_empty(candidates)).await {
            tracing::debug!("cannot take empty namespaces out of the record: {error:#}");
        }
    }

    fn namespaces_that_look_empty(&self) -> Vec<String> {
        let record = self.parent_state.lock().record.clone();
        let Some(recorded) = record.namespaces.as_deref() else { return Vec::new() };
        if recorded.is_empty() || record.names_any_namespace() || self.scope.object.is_deleting() {
            return Vec::new();
        }
        let in_use = in_store(&self.cluster, self.parents(), &self.scope.object);
        let mut candidates: Vec<_> = recorded.difference(&in_use).cloned().collect();
        candidates.retain(|name| {
            let is_watched = name.is_empty() || self.cluster.is_in_scope(Some(name));
            is_watched && !self.parent_state.lock().may_be_writing_in(name)
        });
        candidates
    }

    async fn forget_if_empty(&self, candidates: Vec<String>) -> Result<()> {
        let mut empty: BTreeSet<_> = candidates.into_iter().collect();
        for client in Self::for_each_kind(&self.context)? {
            for child in client.list_on_server_in(&empty).await? {
                if !child.object.is_deleting() {
                    empty.remove(child.object.namespace().unwrap_or_default());
                }
            }
        }
        if !empty.is_empty() {
            self.change_record(ChildRecordChange::RemoveNamespaces(empty)).await?;
        }
        Ok(())
    }
}
