//! The values behind `State<T>`, of which there is one for each type.
//!
//! `Operator::state` and the `on::startup` handlers provide the values, and all handlers share
//! them.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    sync::Arc,
};

use parking_lot::RwLock;

use crate::decode::Erased;

/// The shared values, by type. Clones share one map.
#[derive(Clone, Default)]
pub(crate) struct States(Arc<RwLock<HashMap<TypeId, Erased>>>);

impl States {
    /// Stores `value` under its own type, in place of any earlier value of that type.
    pub(crate) fn insert(&self, value: Arc<dyn Any + Send + Sync>) {
        self.0.write().insert((*value).type_id(), Erased::new(value));
    }

    pub(crate) fn get<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        let value = Arc::clone(self.0.read().get(&TypeId::of::<T>())?);
        value.downcast().ok()
    }

    #[cfg(feature = "webhooks")]
    pub(crate) fn contains(&self, id: &TypeId) -> bool {
        self.0.read().contains_key(id)
    }

    /// The types that have a value now.
    pub(crate) fn types(&self) -> impl Iterator<Item = TypeId> {
        self.0.read().keys().copied().collect::<Vec<_>>().into_iter()
    }

    /// Drops the values at shutdown. This breaks a reference cycle: a value may hold an extractor,
    /// and an extractor may hold this map.
    pub(crate) fn clear(&self) {
        let values = std::mem::take(&mut *self.0.write());
        // The values' destructors are user code, so they run after the lock is released.
        drop(values);
    }
}
