//! Runs the `on::index` functions of a resource when one of its objects changes. `ingest.rs` calls
//! this before it wakes any handler. An index function, or *indexer*, turns an object into pairs of
//! a key and a value, which handlers look up through `Index`.
//!
//! The user's code never stops the watch. If an index function fails, panics or is too slow, the
//! object is left out of that index, with a warning.

use std::{any::Any, time::Duration};

use operator_core::{object::Object, redact::one_line};
use tracing::Instrument;

use super::Reflector;
use crate::{
    handler::{invoke, span},
    panic,
    registry::{Function, ObjectMatcher},
    store::{AnyIndex, Delta, StoreEntry},
};

/// The watch waits for an index function, so the function must be quick.
const INDEX_TIMEOUT: Duration = Duration::from_secs(5);

/// The `Vec<(key, value)>` that an index function returned, with its type erased.
type Pairs = Box<dyn Any + Send + Sync>;

impl Reflector<'_> {
    /// Replaces what the changed object contributes to each index of the resource.
    pub(super) async fn update_indexes(&self, delta: &Delta) {
        let object = delta.after.as_ref().map(|after| Object::shared(&after.json.text()));
        for indexer in &self.registry.by_resource[self.resource.index].indexers {
            let Some((id, _)) = indexer.registration.index else { continue };
            let Some(table) = self.cluster.indexes.get(&id) else { continue };
            match &object {
                Some(object) => self.index_object(indexer, &**table, &delta.entry, object).await,
                None => remove_object(indexer, &**table, &delta.entry),
            }
        }
    }

    /// Replaces the object's pairs in one index. If the function fails, the object is taken out of
    /// the index, with a warning.
    async fn index_object(
        &self,
        indexer: &Function,
        table: &dyn AnyIndex,
        entry: &StoreEntry,
        object: &Object,
    ) {
        let span = span(object, &indexer.handler.key);
        let mut matcher =
            ObjectMatcher::new(std::slice::from_ref(indexer), object.json(), None, object);
        let called = self.call_indexer(indexer, object, &mut matcher).instrument(span.clone());
        let indexed = match called.await {
            Ok(pairs) => replace_pairs(table, entry, pairs),
            Err(why) => Err(why),
        };
        if let Err(why) = indexed {
            let why = self.resource.rules.secrecy.values_of(object).scrub(&why);
            span.in_scope(|| tracing::warn!("left out of the index: {}", one_line(&why)));
            // If the removal panics too, it does so for the reason that was just logged.
            let _ = replace_pairs(table, entry, None);
            table.note_failure(&entry.key);
        } else if matcher.is_partial() {
            // Part of the status did not decode, so the function did not see that part, and some of
            // its pairs may be missing.
            table.note_failure(&entry.key);
        }
    }

    /// Calls the index function, and returns its pairs, or why it failed. Returns `Ok(None)` if the
    /// object does not match the function's filters.
    async fn call_indexer(
        &self,
        indexer: &Function,
        object: &Object,
        matcher: &mut ObjectMatcher<'_>,
    ) -> Result<Option<Pairs>, String> {
        if !self.resource.rules.matches(&indexer.handler, object, matcher)? {
            return Ok(None);
        }
        let mut call = indexer.call_in(self.env, Some(matcher.decoded(&indexer.handler)?));
        call.run.time_limit.get_or_insert(INDEX_TIMEOUT);
        match invoke(&indexer.registration.call, &call.into()).await {
            Ok(returned) if returned.value.is_none() => {
                Err("its function returned an error".into())
            }
            Ok(returned) => Ok(returned.value),
            Err(fault) => Err(fault.message),
        }
    }
}

fn remove_object(indexer: &Function, table: &dyn AnyIndex, entry: &StoreEntry) {
    if replace_pairs(table, entry, None).is_err() {
        tracing::warn!(
            handler = &*indexer.handler.key,
            "cannot take {} out of the index: its key or value panicked",
            entry.key
        );
    }
}

/// Replaces the object's pairs, or with `None` removes them. The table runs the user's `Hash`,
/// `Eq`, `Clone` and `Drop`, so a panic is caught and returned as the error.
fn replace_pairs(
    table: &dyn AnyIndex,
    entry: &StoreEntry,
    pairs: Option<Pairs>,
) -> Result<(), String> {
    panic::catch(|| table.replace(&entry.key, pairs))
}
