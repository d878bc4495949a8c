//! Lists a page at a time, straight into the store, so that a relist needs no second copy of it.

use std::collections::HashSet;

use operator_core::{
    backoff::fingerprint,
    failure::{Cause, Failure},
    raw::Page,
    resource::Version,
};

use super::Feed;
use crate::{
    client::{Pages, garbled},
    clock::{self, Stamp},
};

impl Feed<'_> {
    pub(super) async fn list(&mut self) -> Result<(), Failure> {
        let asked = Stamp::now();
        let mut listed = HashSet::new();
        let mut pages =
            Pages::new(self.watched.id.collection_path(self.namespace), self.watched.label_selector());
        while let Some(body) = pages.fetch(&self.cluster.api).await? {
            let items = pages.read(&body)?;
            // Side by side in memory, so that the room that they leave when our writes replace them is whole.
            let prepared: Vec<_> = items.iter().map(|item| self.prepare(item)).collect();
            for (item, prepared) in items.iter().zip(prepared) {
                listed.extend(self.saw(item, Some(asked), prepared).await.map(fingerprint));
            }
        }
        self.lose_unlisted(|key| listed.contains(&fingerprint(key)), asked, Version::parse(&pages.version))
            .await;
        self.advance(&pages.version);
        self.watched.store.tidy();
        (self.asked, self.listed_at) = (Some(asked), Some(clock::now()));
        Ok(())
    }

    async fn lose_unlisted(&self, is_listed: impl Fn(&str) -> bool, asked: Stamp, version: Version) {
        for slot in self.watched.store.slots(self.namespace).iter().filter(|slot| !is_listed(&slot.key)) {
            self.spread(self.watched.store.miss(&slot.key, asked, version), false).await;
        }
    }

    /// A watch from a version that the server has not reached, as after an etcd restore, is
    /// accepted and stays silent. Only a list tells where the server stands.
    pub(super) async fn check_position(&mut self) -> Result<(), Failure> {
        let url = format!("{}?limit=1", self.watched.id.collection_path(self.namespace));
        let body = self.cluster.api.page(&url).await?;
        let page = Page::parse(&body).ok_or_else(garbled)?;
        let theirs = Version::parse(&page.metadata.resource_version);
        if self.position.as_deref().is_some_and(|ours| Version::parse(ours).is_after(theirs)) {
            return Err(Failure::new(Cause::OutOfHistory, "the server has gone back to an older revision"));
        }
        Ok(())
    }
}
