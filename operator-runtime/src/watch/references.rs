//! Wakes the handlers that read an object through `Refs`. The watch is of metadata, and nothing of
//! it is kept.

use std::collections::HashSet;

use operator_core::{
    client::{Pages, garbled},
    failure::Failure,
    json::raw::{Page, RawObject},
    resource::Version,
};

use super::Reflector;
use crate::store::{self, Seen};

impl Reflector<'_> {
    /// Returns the object's key, if any handler refers to it.
    pub(super) fn on_referenced(
        &self,
        object: &RawObject<'_>,
        seen: fn(Version) -> Seen,
    ) -> Option<String> {
        let key = store::key(Some(&object.meta("namespace")), &object.meta("name"));
        self.cluster
            .tell_readers(
                self.resource,
                &key,
                seen(Version::parse(&object.meta("resourceVersion"))),
            )
            .then_some(key)
    }

    /// Wakes the readers of what has changed unseen. Returns the version to watch from.
    pub(super) async fn list_references(&self) -> Result<String, Failure> {
        let keys = || self.resource.references.keys(self.namespace.as_deref());
        // Whatever is read after this reply is at least as new as its version. So with no reader
        // yet, that will do.
        let body = self.first_page().await?;
        if keys().is_empty() {
            return Ok(Page::parse(&body).ok_or_else(garbled)?.metadata.resource_version);
        }
        let (mut pages, mut listed) =
            (Pages::new(self.collection(), self.resource.selection.clone()), HashSet::new());
        while !pages.is_done() {
            let _permit = self.permit().await;
            let Some(body) = pages.fetch(&self.cluster.api).await? else { break };
            listed.extend(
                pages
                    .read(&body)?
                    .iter()
                    .filter_map(|object| self.on_referenced(object, Seen::Listed)),
            );
        }
        for key in keys().iter().filter(|key| !listed.contains(&***key)) {
            self.cluster.tell_readers(self.resource, key, Seen::NotListed);
        }
        Ok(pages.version)
    }
}
