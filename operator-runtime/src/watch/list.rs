//! Lists a page at a time, straight into the store, so that a relist needs no second copy of it.

use std::collections::HashSet;

use operator_core::{
    backoff::fingerprint,
    failure::{Cause, Failure},
    resource::Version,
    wire::Page,
};

use super::Feed;
use crate::{
    api::garbled,
    store::{Stamp, Via},
};

/// Small, until the size of the objects is known.
pub(super) const FIRST_PAGE: usize = 20;
const LARGEST_PAGE: usize = 500;
const PAGE_BYTES: usize = 2 << 20;

impl Feed<'_> {
    pub(super) async fn list(&mut self) -> Result<(), Failure> {
        let asked = Stamp::now();
        let via = Via::List { asked, first: self.listed_at.is_none() };
        let mut listed = HashSet::new();
        let mut next = String::new();
        loop {
            let url = self.url(&[("limit", &self.page_size.to_string()), ("continue", &next)]);
            let body = match self.engine.api.page(&url).await {
                Err(failure) if *failure.cause() == Cause::TooLarge && self.page_size > 1 => {
                    self.page_size /= 2;
                    continue;
                }
                body => body?,
            };
            let Page { metadata, items } = serde_json::from_slice(&body).map_err(|_| garbled())?;
            // Any JSON would pass for an empty page, and so for the deletion of everything.
            if metadata.resource_version.is_empty() {
                return Err(garbled());
            }
            let items = items.unwrap_or_default();
            for item in &items {
                listed.extend(self.saw(item, via).await.map(fingerprint));
            }
            if let Some(each) = body.len().checked_div(items.len()) {
                self.page_size = (PAGE_BYTES / each.max(1)).clamp(2, LARGEST_PAGE);
            }
            next = metadata.next;
            if next.is_empty() {
                let version = Version::parse(&metadata.resource_version);
                self.lose_unlisted(|key| listed.contains(&fingerprint(key)), asked, version).await;
                self.advance(&metadata.resource_version);
                self.watched.store.tidy();
                return Ok(());
            }
        }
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
        let body = self.engine.api.page(&url).await?;
        let page: Page = serde_json::from_slice(&body).map_err(|_| garbled())?;
        match (self.position.as_deref().map(Version::parse), Version::parse(&page.metadata.resource_version))
        {
            (Some(Version::Ordered(ours)), Version::Ordered(theirs)) if ours > theirs => {
                Err(Failure::new(Cause::OutOfHistory, "the server has gone back to an older revision"))
            }
            _ => Ok(()),
        }
    }
}
