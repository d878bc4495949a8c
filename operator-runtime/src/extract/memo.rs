//! The [`Memo`] extractor: a value that an object's handlers share in memory.

use std::{any::TypeId, ops::DerefMut, sync::Arc};

use parking_lot::Mutex;

use super::{Context, Extract, Needs};
use crate::{
    decode::Erased,
    handler::{ObjectExtractor, undeclared},
};

/// A value in memory for one object, shared by its handlers. It starts as `T::default()`, and is
/// dropped with the object or the process. An object has one value for each type `T`.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::Pod;
/// #[derive(Default)]
/// struct Ticks(u64);
///
/// #[on::timer(interval = "1m")]
/// async fn count(_pod: &Pod, ticks: Memo<Ticks>) {
///     ticks.lock().0 += 1;
/// }
/// ```
#[derive(Debug, Default)]
pub struct Memo<T>(Arc<Mutex<T>>);

impl<T> Memo<T> {
    /// For a unit test: a `Memo` that starts with this value.
    pub fn new(value: T) -> Self {
        Self(Arc::new(Mutex::new(value)))
    }

    /// Gives access to the value. The guard cannot be held across an `.await`.
    pub fn lock(&self) -> impl DerefMut<Target = T> {
        self.0.lock()
    }
}

impl<T> Clone for Memo<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Default + Send + 'static> Extract for Memo<T> {
    fn declare(needs: &mut Needs) {
        needs.memo = true;
        needs.bound_to_object.push(ObjectExtractor::Memo);
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        let (scope, _) = context.scope()?;
        let memos = scope.memos.as_ref().ok_or_else(|| undeclared("Memo"))?;
        let new_value = || Erased::new(Arc::new(Mutex::<T>::default()));
        let memo = Arc::clone(&memos.get_or_insert(TypeId::of::<T>(), new_value));
        memo.downcast().map(Self).map_err(|_| undeclared("Memo"))
    }
}
