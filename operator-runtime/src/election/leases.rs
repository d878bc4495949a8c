//! The election's requests for the Leases in the operator's own namespace.
//!
//! A renewal that comes late loses the Lease. So these requests never wait behind the writes to
//! objects. Each request also gives up early enough to be tried again before the *renew deadline*,
//! at which this replica must stop its handlers.

use std::{sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{DeleteOptions, Preconditions};
use operator_core::{
    client::{Verb, garbled},
    failure::{Cause, Failure, Policy},
    stored::lease::{self, Lease, LeaseWrite, Timing},
};
use serde_json::{Value, json};

use crate::cluster::Cluster;

/// Which of the namespace's Leases a list asks for.
#[derive(Clone, Copy)]
pub(super) enum ListScope {
    /// The Leases with the operator's label.
    Labelled,
    /// Every Lease. This is needed if one of the operator's Leases lacks the label, because another
    /// program has created that Lease.
    All,
}

pub(super) struct LeaseClient {
    cluster: Arc<Cluster>,
    /// The path of the namespace's Leases.
    collection: String,
    /// How long one request may take. It is a third of the renew deadline, so one request that
    /// hangs does not lose the Lease.
    time_limit: Duration,
}

impl LeaseClient {
    pub(super) fn new(cluster: Arc<Cluster>, timing: Timing) -> Self {
        let collection = lease::collection_path(Some(cluster.own_namespace()));
        Self { cluster, collection, time_limit: timing.renew_deadline() / 3 }
    }

    pub(super) async fn list(&self, scope: ListScope) -> Result<Vec<Lease>, Failure> {
        let Cluster { api, name: operator, .. } = &*self.cluster;
        let selector = match scope {
            ListScope::Labelled => lease::selector(operator),
            ListScope::All => String::new(),
        };
        let path = format!("{}?labelSelector={selector}", self.collection);
        // The items are decoded one by one, so that a malformed Lease does not fail the list.
        let list: Value = api.with_timeout("list", self.time_limit, api.list_as(&path)).await?;
        let items = list["items"].as_array().ok_or_else(garbled)?;
        Ok(items.iter().map(|item| Lease::read(item, operator)).collect())
    }

    /// Creates or patches a Lease, and returns the Lease as the server has stored it.
    pub(super) async fn write(&self, write: &LeaseWrite) -> Result<Lease, Failure> {
        let (verb, path) = if write.creates {
            (Verb::CREATE, self.collection.clone())
        } else {
            (Verb::MERGE, self.path_of(&write.name))
        };
        let api = &self.cluster.api;
        let request = api.write_unqueued(verb, &path, &write.body);
        let reply = api.with_timeout(verb.word(), self.time_limit, request).await?;
        let stored: Value = serde_json::from_slice(&reply).map_err(|_| garbled())?;
        Ok(Lease::read(&stored, &self.cluster.name))
    }

    /// Tests the permissions: sends the requests that it takes to hold the Lease `name`, with the
    /// writes as dry runs.
    pub(super) async fn try_out(&self, name: &str) -> Result<(), Failure> {
        self.list(ListScope::Labelled).await?;
        let api = &self.cluster.api;
        let body = json!({"metadata": {"name": name}});
        let path = self.path_of(name);
        let patch = api.write_unqueued(Verb::MERGE.dry_run(), &path, &body);
        match api.with_timeout("patch", self.time_limit, patch).await {
            Err(failure) if *failure.cause() == Cause::Gone => {
                let create = api.write_unqueued(Verb::CREATE.dry_run(), &self.collection, &body);
                api.with_timeout("create", self.time_limit, create).await?
            }
            patched => patched?,
        };
        Ok(())
    }

    pub(super) async fn delete(&self, name: &str) -> Result<(), Failure> {
        self.delete_with(name, DeleteOptions::default()).await
    }

    /// Deletes an expired Lease, unless its holder has come back and renewed it since the list.
    pub(super) async fn delete_if_unchanged(&self, lease: &Lease) -> Result<(), Failure> {
        let unchanged = Preconditions { resource_version: Some(lease.version.clone()), uid: None };
        let options = DeleteOptions { preconditions: Some(unchanged), ..DeleteOptions::default() };
        self.delete_with(&lease.name, options).await
    }

    async fn delete_with(&self, name: &str, options: DeleteOptions) -> Result<(), Failure> {
        let api = &self.cluster.api;
        let path = self.path_of(name);
        let body = json!(options);
        let request = api.write_unqueued(Verb::DELETE, &path, &body);
        match api.with_timeout("delete", self.time_limit, request).await {
            Ok(_) => Ok(()),
            // The Lease has been renewed, or another replica has deleted it first.
            Err(failure) if matches!(failure.policy(), Policy::Reread | Policy::Forget) => Ok(()),
            Err(failure) => Err(failure),
        }
    }

    fn path_of(&self, name: &str) -> String {
        format!("{}/{name}", self.collection)
    }
}
