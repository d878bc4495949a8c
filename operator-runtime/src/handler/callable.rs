//! A user's function and its result, with their types erased.

use std::{
    any::{Any, TypeId},
    marker::PhantomData,
    sync::Arc,
    time::Duration,
};

use futures::future::BoxFuture;
use operator_core::status::Variant;
use serde_json::Value;

use super::Context;
use crate::error::short_name;

/// What a handler returned, whatever its type.
#[derive(Default)]
pub struct Returned {
    /// Its JSON, or why it has none.
    pub(crate) json: Option<serde_json::Result<Value>>,
    /// The enums in it.
    pub(crate) variants: Vec<Variant>,
    pub(crate) requeue: Option<Duration>,
    pub(crate) value: Option<Box<dyn Any + Send + Sync>>,
}

type Call = dyn Fn(Context) -> BoxFuture<'static, anyhow::Result<Returned>> + Send + Sync;

/// A user's function, whatever its signature.
#[derive(Clone)]
pub struct Callable {
    pub(crate) call: Arc<Call>,
    /// The type that it returns as state.
    pub(crate) provides: Option<(TypeId, String)>,
}

/// A [`Returned`] that remembers the type of the state in it.
pub struct Read<T = ()>(pub(crate) Returned, PhantomData<fn() -> T>);

impl<T> From<Returned> for Read<T> {
    fn from(returned: Returned) -> Self {
        Self(returned, PhantomData)
    }
}

pub fn callable<T: 'static, F>(call: impl Fn(Context) -> F + Send + Sync + 'static) -> Callable
where
    F: Future<Output = anyhow::Result<Read<T>>> + Send + 'static,
{
    let provides =
        (TypeId::of::<T>() != TypeId::of::<()>()).then(|| (TypeId::of::<T>(), short_name::<T>()));
    let call = move |context| -> BoxFuture<'static, _> {
        let future = call(context);
        Box::pin(async move { future.await.map(|read| read.0) })
    };
    Callable { call: Arc::new(call), provides }
}
