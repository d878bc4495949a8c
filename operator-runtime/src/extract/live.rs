//! The [`Live`] extractor: follows the handler's own object while the handler runs.
//!
//! It reads the store, and follows one UID: if the object is deleted and another is created under
//! the same name, the new object is not seen.

use std::{marker::PhantomData, sync::Arc};

use operator_core::object::Object;
use serde::Serialize;
use tokio::sync::watch;

use super::{Context, Extract, Needs, fixture::value_for_test};
use crate::{
    decode::{Decodable, decode},
    handler::{ObjectExtractor, Secrets},
    store::StoreEntry,
};

/// The object's newest state, for a daemon or another handler that runs for long.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::ConfigMap;
/// #[on::daemon]
/// async fn serve(_map: &ConfigMap, mut live: Live<ConfigMap>, stop: Stop) {
///     loop {
///         tokio::select! {
///             map = live.changed() => tracing::info!("now serving {:?}", map.data),
///             () = stop.wait() => return,
///         }
///     }
/// }
/// ```
pub struct Live<K> {
    /// Where newer states come from. `None` in a unit test, and if the object was already gone when
    /// the call began.
    source: Option<Source>,
    /// The state that `changed` last returned, or that the handler was called with.
    last: Arc<Object>,
    /// Each state that is read is noted here, so that its secret values are removed from the call's
    /// messages. `None` in a unit test.
    secrets: Option<Arc<Secrets>>,
    kind: PhantomData<fn() -> K>,
}

/// The object's place in the store.
struct Source {
    entry: Arc<StoreEntry>,
    /// Signals that the entry may hold a newer state. The channel closes when the store forgets the
    /// object.
    changes: watch::Receiver<()>,
}

impl<K: Decodable> Live<K> {
    /// For a unit test: an object that never changes.
    pub fn fixed(object: &K) -> Self
    where
        K: Serialize,
    {
        let last = Arc::new(value_for_test(object).into());
        Self { source: None, last, secrets: None, kind: PhantomData }
    }

    /// The newest state; `None` if it does not decode.
    pub fn get(&self) -> Option<K> {
        match self.newest() {
            Some(json) => decode(&json).ok(),
            None => decode(&self.last.json()).ok(),
        }
    }

    /// Waits for an edit that would run `on::update`, and returns the new state. That is a change
    /// of the labels, the annotations or the body (for most kinds, the spec) since the state that
    /// was last returned. Dropping the future, as `select!` does, loses no edit.
    pub async fn changed(&mut self) -> K {
        loop {
            if let Some(json) = self.newest() {
                let newest = Object::shared(&json);
                if newest.user_content() != self.last.user_content()
                    && let Ok(object) = decode(&json)
                {
                    self.last = Arc::new(newest);
                    return object;
                }
            }
            let Some(source) = &mut self.source else { break };
            if source.changes.changed().await.is_err() {
                break;
            }
        }
        // The object will never change again.
        std::future::pending().await
    }

    /// The JSON of the newest state, if the store still has the object.
    fn newest(&self) -> Option<Arc<[u8]>> {
        let entry = &self.source.as_ref()?.entry;
        let json = entry.with_tracked(self.last.uid(), |tracked| tracked.newest.json.text())?;
        if let Some(secrets) = &self.secrets {
            secrets.note_own_state(&json);
        }
        Some(json)
    }
}

impl<K: Decodable> Extract for Live<K> {
    fn declare(needs: &mut Needs) {
        needs.bound_to_object.push(ObjectExtractor::Live);
        needs.own_type::<K>();
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        let (scope, _) = context.scope()?;
        let changes = scope.entry.with_tracked(scope.object.uid(), |tracked| {
            tracked.signals.get_or_insert_default().changed.subscribe()
        });
        let source = changes.map(|changes| Source { entry: scope.entry.clone(), changes });
        Ok(Self {
            source,
            last: scope.object.clone(),
            secrets: Some(context.secrets().clone()),
            kind: PhantomData,
        })
    }
}
