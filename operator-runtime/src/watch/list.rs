//! Lists a resource a page at a time, straight into the store, so that a relist needs no second
//! copy of the objects. A stored object that the list lacks was deleted while we did not watch.
//!
//! This is the *Listing* state of a [`Reflector`]. The reflector's *position* is the
//! `resourceVersion` from which its watch resumes.

use std::collections::HashSet;

use bytes::Bytes;
use operator_core::{
    backoff::fingerprint,
    client::{PAGE_LIMIT, Pages, garbled},
    failure::{Cause, Failure},
    json::raw::Page,
    resource::Version,
};

use super::{Reflector, ingest::Arrival, reflector::CompleteList};
use crate::{
    clock::{self, LocalSeq},
    cluster::View,
    store::Priority,
};

impl Reflector<'_> {
    /// Lists the resource, and moves the position to the list's `resourceVersion`. Returns the
    /// moment at which the list was requested.
    pub(super) async fn list(&mut self) -> Result<LocalSeq, Failure> {
        let asked = LocalSeq::now();
        let version = if self.resource.view == View::References {
            self.list_references().await?
        } else {
            self.list_objects(asked).await?
        };
        self.advance(&version);
        self.resource.store.drop_filtered_out();
        self.forget_early_wakes();
        self.last_list = Some(CompleteList { asked, ended: clock::now() });
        Ok(asked)
    }

    /// Makes the store match the server. Returns the list's `resourceVersion`.
    async fn list_objects(&self, asked: LocalSeq) -> Result<String, Failure> {
        // The set holds hashes, which take less memory than the keys.
        let mut listed_keys = HashSet::new();
        let mut pages = Pages::new(self.collection(), self.resource.selection.clone());
        while !pages.is_done() {
            // Each page takes a new permit, so that a long list lets other namespaces in between.
            let _permit = self.page_permit().await;
            let Some(body) = pages.fetch(&self.cluster.api).await? else { break };
            let objects = pages.read(&body)?;
            // Allocate a page's objects together, so that replacing them later does not fragment
            // the heap.
            let compacted: Vec<_> =
                objects.iter().map(|object| self.compact_ahead(object)).collect();
            for (object, compacted) in objects.iter().zip(compacted) {
                let arrival = Arrival::Read { asked, compacted };
                if let Some(key) = self.on_present(object, arrival).await {
                    listed_keys.insert(fingerprint(key));
                }
            }
        }
        self.remove_unlisted(&listed_keys, asked, Version::parse(&pages.version)).await?;
        Ok(pages.version)
    }

    /// Treats the stored objects that are not among `listed_keys` as deleted.
    async fn remove_unlisted(
        &self,
        listed_keys: &HashSet<u64>,
        asked: LocalSeq,
        list_version: Version,
    ) -> Result<(), Failure> {
        let store = &self.resource.store;
        for entry in store.entries(self.namespace.as_deref()) {
            if listed_keys.contains(&fingerprint(&*entry.key)) {
                continue;
            }
            if self.recover_unlabelled_child(&entry).await? {
                continue;
            }
            if let Some(delta) = store.on_missing_from_list(&entry.key, asked, list_version) {
                self.dispatch(delta, list_version, Priority::Live).await;
            }
        }
        Ok(())
    }

    /// Lists the metadata of one object, which is the cheapest way to learn the server's present
    /// `resourceVersion`.
    pub(super) async fn shortest_list(&self) -> Result<Bytes, Failure> {
        let url = format!("{}?limit=1", self.collection());
        let metadata_only = true;
        let _permit = self.page_permit().await;
        self.cluster.api.page_over(&url, metadata_only, Bytes::new(), PAGE_LIMIT).await
    }

    /// Fails if the server's `resourceVersion` is behind our position, as after an etcd restore.
    /// The server accepts a watch from such a position and sends nothing, so only a list reveals
    /// the problem.
    pub(super) async fn check_position(&mut self) -> Result<(), Failure> {
        let body = self.shortest_list().await?;
        let page = Page::parse(&body).ok_or_else(garbled)?;
        let server_version = Version::parse(&page.metadata.resource_version);
        if let Some(position) = &self.position
            && Version::parse(position).is_after(server_version)
        {
            return Err(Failure::new(
                Cause::OutOfHistory,
                "the server has gone back to an older revision",
            ));
        }
        Ok(())
    }
}
