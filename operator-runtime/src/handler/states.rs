//! The values behind `State<T>`.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    sync::Arc,
};

use parking_lot::RwLock;

use crate::decode::Erased;

/// The shared values, by type.
#[derive(Clone, Default)]
pub(crate) struct States(pub(crate) Arc<RwLock<HashMap<TypeId, Erased>>>);

impl States {
    pub(crate) fn insert(&self, value: Arc<dyn Any + Send + Sync>) {
        self.0.write().insert((*value).type_id(), Erased::new(value));
    }

    #[cfg(feature = "webhooks")]
    pub(crate) fn contains(&self, id: &TypeId) -> bool {
        self.0.read().contains_key(id)
    }

    pub(crate) fn types(&self) -> impl Iterator<Item = TypeId> {
        self.0.read().keys().copied().collect::<Vec<_>>().into_iter()
    }

    /// Breaks a reference cycle: a state may hold an extractor, which holds the cluster and so the
    /// states.
    pub(crate) fn clear(&self) {
        let values = std::mem::take(&mut *self.0.write());
        drop(values);
    }
}
