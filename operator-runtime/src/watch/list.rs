//! Lists a page at a time, straight into the store, so that a relist needs no second copy of it.

use std::collections::HashSet;

use bytes::Bytes;
use operator_core::{
    backoff::fingerprint,
    client::{PAGE_LIMIT, Pages, garbled},
    failure::{Cause, Failure},
    json::raw::Page,
    resource::Version,
};

use super::Reflector;
use crate::{
    clock::{self, LocalSeq},
    cluster::View,
};

impl Reflector<'_> {
    /// Returns when the list was requested.
    pub(super) async fn list(&mut self) -> Result<LocalSeq, Failure> {
        let asked = LocalSeq::now();
        let version = match self.resource.view {
            View::References => self.list_references().await?,
            _ => self.list_objects(asked).await?,
        };
        self.advance(&version);
        self.resource.store.drop_filtered_out();
        self.asked = Some(asked);
        self.listed_at = Some(clock::now());
        Ok(asked)
    }

    /// Returns the list's version.
    async fn list_objects(&self, asked: LocalSeq) -> Result<String, Failure> {
        let mut listed = HashSet::new();
        let mut pages = Pages::new(self.collection(), self.resource.selection.clone());
        while !pages.is_done() {
            // One for each page, so that a long list lets other namespaces in between.
            let _permit = self.permit().await;
            let Some(body) = pages.fetch(&self.cluster.api).await? else { break };
            let items = pages.read(&body)?;
            // Allocate a page's objects together, so that replacing them later does not fragment
            // the heap.
            let prepared: Vec<_> = items.iter().map(|item| self.prepare(item)).collect();
            for (item, prepared) in items.iter().zip(prepared) {
                listed.extend(self.on_applied(item, Some(asked), prepared).await.map(fingerprint));
            }
        }
        let (store, version) = (&self.resource.store, Version::parse(&pages.version));
        for entry in store.entries(self.namespace.as_deref()) {
            if !listed.contains(&fingerprint(&*entry.key)) && !self.is_still_a_child(&entry).await?
            {
                self.dispatch(store.on_missing_from_list(&entry.key, asked, version), false).await;
            }
        }
        Ok(pages.version)
    }

    /// The shortest list that there is, for its version.
    pub(super) async fn first_page(&self) -> Result<Bytes, Failure> {
        let (url, _permit) = (format!("{}?limit=1", self.collection()), self.permit().await);
        self.cluster.api.page_over(&url, true, Bytes::new(), PAGE_LIMIT).await
    }

    /// Fails if the server's `resourceVersion` is behind ours, as after an etcd restore. The server
    /// accepts a watch from such a version and sends nothing, so only a list reveals it.
    pub(super) async fn check_position(&mut self) -> Result<(), Failure> {
        let body = self.first_page().await?;
        let page = Page::parse(&body).ok_or_else(garbled)?;
        let theirs = Version::parse(&page.metadata.resource_version);
        if self.position.as_deref().is_some_and(|ours| Version::parse(ours).is_after(theirs)) {
            return Err(Failure::new(
                Cause::OutOfHistory,
                "the server has gone back to an older revision",
            ));
        }
        Ok(())
    }
}
