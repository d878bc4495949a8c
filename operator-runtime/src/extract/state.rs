use std::{
    any::{Any, TypeId},
    collections::HashMap,
    ops::Deref,
    sync::Arc,
};

use parking_lot::RwLock;

use super::{Context, Extract, Needs};
use crate::{
    handler::undeclared,
    registry::registration::{Erased, short_name},
};

/// A value that all handlers share: one given to [`Operator::state`](crate::Operator::state), or
/// returned by an `on::startup` handler. If there is none of that type, the operator does not start.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::Pod;
/// struct Settings { region: String }
///
/// #[on::create]
/// async fn tag(_pod: &Pod, settings: State<Settings>, edit: Edit) {
///     edit.label("region", &settings.region);
/// }
/// ```
#[derive(Debug, Default)]
pub struct State<T>(Arc<T>);

impl<T> State<T> {
    /// For a unit test.
    pub fn new(value: T) -> Self {
        Self(Arc::new(value))
    }
}

impl<T> Clone for State<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Deref for State<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Send + Sync + 'static> Extract for State<T> {
    fn declare(needs: &mut Needs) {
        needs.states.push((TypeId::of::<T>(), short_name::<T>()));
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        let value = context.0.states.0.read().get(&TypeId::of::<T>()).map(|value| Arc::clone(value));
        value.and_then(|value| value.downcast().ok()).map(Self).ok_or_else(|| undeclared("State"))
    }
}

/// The shared values, by type.
#[derive(Clone, Default)]
pub(crate) struct States(Arc<RwLock<HashMap<TypeId, Erased>>>);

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

    /// A state may hold an extractor, which holds the engine, which holds the states.
    pub(crate) fn clear(&self) {
        let values = std::mem::take(&mut *self.0.write());
        drop(values);
    }
}
