//! A user's function and its result, with their types erased.
//!
//! Handlers have any signature, but the registry holds them all in one list. So an attribute such
//! as `on::create` expands to a closure that extracts the parameters, calls the function and
//! converts its result. [`callable`] boxes that closure.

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
    /// The result as JSON for the status, or why it does not serialize.
    pub(crate) json: Option<serde_json::Result<Value>>,
    /// Whether the function has no result, as with `()`. `json` cannot tell, since both `()` and
    /// `None` serialize as null.
    pub(crate) is_unit: bool,
    /// The places in the result that hold an enum, which JSON does not show. In the status, a new
    /// variant replaces the stored variant, and is not merged with it.
    pub(crate) variants: Vec<Variant>,
    /// When a reconciler wants to run again.
    pub(crate) requeue: Option<Duration>,
    /// A result that is not for the status: the value for a `State<T>`, the credentials of
    /// `on::login`, or the pairs of `on::index`.
    pub(crate) value: Option<Box<dyn Any + Send + Sync>>,
}

type ErasedFn = dyn Fn(Context) -> BoxFuture<'static, anyhow::Result<Returned>> + Send + Sync;

/// A user's function, whatever its signature.
#[derive(Clone)]
pub struct Callable {
    pub(crate) call: Arc<ErasedFn>,
    /// The type that the function returns for `State<T>`, and the name of that type.
    pub(crate) provides: Option<(TypeId, String)>,
}

/// A handler's return value, once the generated code has converted ("read") it into a `Returned`.
/// See `registry/returns.rs`. `T` is the type of the value that the handler provides for
/// `State<T>`, or `()` if there is none. From `T`, [`callable`] learns what an `on::startup`
/// handler provides without calling it.
pub struct Read<T = ()>(pub(crate) Returned, PhantomData<fn() -> T>);

impl<T> From<Returned> for Read<T> {
    fn from(returned: Returned) -> Self {
        Self(returned, PhantomData)
    }
}

/// Erases the types of the closure that an attribute expands to.
pub fn callable<T: 'static, F>(call: impl Fn(Context) -> F + Send + Sync + 'static) -> Callable
where
    F: Future<Output = anyhow::Result<Read<T>>> + Send + 'static,
{
    let returns_state = TypeId::of::<T>() != TypeId::of::<()>();
    let provides = if returns_state { Some((TypeId::of::<T>(), short_name::<T>())) } else { None };
    let call: Arc<ErasedFn> = Arc::new(move |context| {
        let future = call(context);
        Box::pin(async move { future.await.map(|read| read.0) })
    });
    Callable { call, provides }
}
