//! From what the server says to the store, the indexes and the queue.

use std::{sync::Arc, time::Duration};

use operator_core::{children::ORPHAN_FINALIZER, object::Object, raw::Wire, resource::Version};
use tracing::Instrument;

use super::{Feed, related};
use crate::{
    clock::Stamp,
    handler::{invoke, span},
    panic,
    registry::{Function, Judgement},
    store::{self, Lane, News, Sighting, Stored, Via},
};

/// The watch waits for an index function, so it must be quick.
const INDEX_TIMEOUT: Duration = Duration::from_secs(5);

impl Feed<'_> {
    /// The state to store, ahead of time, for an object of a first list.
    pub(super) fn prepare(&self, object: &Wire<'_>) -> Option<Arc<[u8]>> {
        let is_wanted = self.asked.is_none()
            && self.watched.concerns(object)
            && self.cluster.tenure.covers(&object.meta("uid"));
        is_wanted.then(|| self.watched.compact(object).into())
    }

    /// Takes in an object from the watch, or from a list that was `asked` for. Returns its key, if it is kept.
    pub(super) async fn saw(
        &self,
        object: &Wire<'_>,
        asked: Option<Stamp>,
        prepared: Option<Arc<[u8]>>,
    ) -> Option<String> {
        let watched = self.watched;
        let key = store::key(Some(&object.meta("namespace")), &object.meta("name"));
        let (uid, tenure) = (object.meta("uid"), &self.cluster.tenure);
        let labels = watched.child_label.as_ref().map(|label| (label, object.strings("labels")));
        let parent_uid = labels.as_ref().and_then(|(label, labels)| labels.get(label));
        let is_wanted =
            (prepared.is_some() || watched.concerns(object)) && watched.is_needed(tenure, &uid, parent_uid);
        if !is_wanted && watched.store.get(&key).is_none() {
            return None;
        }
        let fresh_since = asked.or(self.asked);
        let term = watched
            .is_handled()
            .then(|| tenure.term_of(&uid))
            .flatten()
            .filter(|term| Some(term.began) < fresh_since);
        let first = self.asked.is_none() || term.as_ref().is_some_and(|term| Some(term.began) > self.asked);
        let via = asked.map_or(Via::Watch, |asked| Via::List { asked, first });
        let deleting = !object.meta("deletionTimestamp").is_empty();
        let sighting = Sighting {
            key: &key,
            uid: &uid,
            version: Version::parse(&object.meta("resourceVersion")),
            deleting,
            orphaning: deleting && object.has_finalizer(ORPHAN_FINALIZER),
            parent_uid,
            via,
            term,
        };
        let news =
            watched.store.see(&sighting, || prepared.unwrap_or_else(|| watched.compact(object).into()));
        self.spread(news, matches!(via, Via::List { first: true, .. })).await;
        Some(key)
    }

    pub(super) async fn lost(&self, object: &Wire<'_>) {
        let key = store::key(Some(&object.meta("namespace")), &object.meta("name"));
        if self.watched.store.get(&key).is_some() {
            let last = Stored {
                json: self.watched.compact(object).into(),
                version: Version::parse(&object.meta("resourceVersion")),
            };
            self.spread(self.watched.store.lose(&key, &object.meta("uid"), last), false).await;
        }
    }

    /// Indexes come first, so that whoever is woken finds them up to date.
    pub(super) async fn spread(&self, news: Option<News>, backlog: bool) {
        let Some(news) = news else { return };
        let (cluster, watched) = (self.cluster, self.watched);
        if news.before.is_some() || news.after.is_some() {
            if !watched.index_filters.is_empty() {
                Box::pin(self.index(&news)).await;
            }
            if watched.is_complete() {
                related::wake(self.env, self.registry, watched, &news);
            }
        }
        if news.needs_turn && watched.is_handled() && cluster.is_ready_for(watched) {
            cluster.queue.wake(&news.slot, if backlog { Lane::Backlog } else { Lane::Live });
        }
    }

    async fn index(&self, news: &News) {
        let state = news.after.as_ref().map(|after| (after, Object::parse(&after.json)));
        for indexer in &self.registry.by_resource[self.watched.index].indexers {
            let Some(table) = indexer.entry.index.and_then(|(id, _)| self.cluster.indexes.get(&id)) else {
                continue;
            };
            // `replace` runs the user's `Hash`, `Eq`, `Clone` and `Drop`.
            let replace = |pairs| panic::catch(|| table.replace(&news.slot.key, pairs));
            let Some((stored, object)) = &state else {
                if replace(None).is_err() {
                    tracing::warn!(
                        handler = &*indexer.handler.key,
                        "cannot take {} out of the index: its key or value panicked",
                        news.slot.key
                    );
                }
                continue;
            };
            let span = span(object, &indexer.handler.key);
            if let Err(why) =
                self.pairs(indexer, stored, object).instrument(span.clone()).await.and_then(replace)
            {
                let why = self.watched.rules.secrecy.values_of(object).scrub(&why);
                span.in_scope(|| tracing::warn!("left out of the index: {why}"));
                // If this panics too, it is for the reason that was just logged.
                let _ = replace(None);
            }
        }
    }

    async fn pairs(
        &self,
        indexer: &Function,
        stored: &Stored,
        object: &Object,
    ) -> Result<Option<Box<dyn std::any::Any + Send + Sync>>, String> {
        let mut judgement =
            Judgement::new(std::slice::from_ref(indexer), Arc::clone(&stored.json), None, object);
        if !self.watched.rules.matches(&indexer.handler, object, &mut judgement)? {
            return Ok(None);
        }
        let mut call = indexer.call_in(self.env, Some(judgement.decoded(&indexer.handler)?));
        call.run.time_limit.get_or_insert(INDEX_TIMEOUT);
        Ok(invoke(&indexer.entry.call, &call.into()).await.map_err(|fault| fault.message)?.value)
    }
}
