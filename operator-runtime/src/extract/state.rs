//! The [`State`] extractor: a value that all handlers share.

use std::{any::TypeId, ops::Deref, sync::Arc};

use super::{Context, Extract, Needs};
use crate::{error::short_name, handler::undeclared};

/// A value that all handlers share: one given to [`Operator::state`](crate::Operator::state), or
/// returned by an `on::startup` handler. If neither provides a value of type `T`, the operator does
/// not start.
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
    /// For a unit test: a `State` that holds this value.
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
        context.call.states.get().map(Self).ok_or_else(|| undeclared("State"))
    }
}
