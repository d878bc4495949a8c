//! Wakes the handlers that have read an object through `Refs`, when that object changes.
//!
//! Such a handler is a *reader* of the object. The watch for readers asks only for metadata and
//! stores nothing: a reader that is woken gets the object from the server again. A reflector calls
//! this code in place of `ingest.rs` if its view is `View::References`.

use std::collections::HashSet;

use operator_core::{
    client::{Pages, garbled},
    failure::Failure,
    json::raw::{Page, RawObject},
};

use super::{
    Reflector,
    ingest::{key_of, version_of},
};
use crate::store::Seen;

impl Reflector<'_> {
    /// Wakes the object's readers if `seen` is news to them. Returns the object's key, or `None` if
    /// the object has no reader.
    pub(super) fn tell_readers(&self, object: &RawObject<'_>, seen: Seen) -> Option<String> {
        let key = key_of(object);
        let has_readers = self.cluster.tell_readers(self.resource, &key, seen);
        if has_readers { Some(key) } else { None }
    }

    /// Wakes the readers of the objects that changed while we did not watch. Returns the
    /// `resourceVersion` to watch from.
    pub(super) async fn list_references(&self) -> Result<String, Failure> {
        let references = &self.resource.references;
        let namespace = self.namespace.as_deref();
        // If there are no readers, a full list is not needed, and a list of one object gives the
        // version to watch from. That list must come before the check for readers. Any reader that
        // registers after the check then reads a state at least as new as that version, so the
        // watch misses none of its changes.
        let body = self.shortest_list().await?;
        if references.keys(namespace).is_empty() {
            let page = Page::parse(&body).ok_or_else(garbled)?;
            return Ok(page.metadata.resource_version);
        }

        let mut pages = Pages::new(self.collection(), self.resource.selection.clone());
        let mut listed_keys = HashSet::new();
        while !pages.is_done() {
            let _permit = self.page_permit().await;
            let Some(body) = pages.fetch(&self.cluster.api).await? else { break };
            for object in pages.read(&body)? {
                if let Some(key) = self.tell_readers(&object, Seen::Listed(version_of(&object))) {
                    listed_keys.insert(key);
                }
            }
        }
        // An object that the list lacks has been deleted, or never existed. A reader that already
        // found it missing is not woken.
        for key in references.keys(namespace) {
            if !listed_keys.contains(&*key) {
                self.cluster.tell_readers(self.resource, &key, Seen::NotListed);
            }
        }
        Ok(pages.version)
    }
}
