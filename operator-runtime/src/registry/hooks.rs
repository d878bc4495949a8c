//! The functions that an option names: `on_failure`, `finally`, and the `map` of `watches(..)`.
//!
//! Like a handler, such a function takes an object and then extractors. But the macro sees only the
//! function's name and not its parameters, so it cannot write the call. The traits [`Hook`] and
//! [`Mapper`] do that instead. They are implemented for every function with up to eight extractors.
//! The type parameter `Extractors` is the tuple of the extractors' types. rustc infers it, and
//! without it the implementations for different numbers of extractors would overlap.

use std::sync::Arc;

use futures::future::BoxFuture;

use super::registration::{Registration, RelatedWatch, Typed, object};
use crate::{
    config::CacheKey,
    decode::decode,
    extract::{Context, Extract, Needs, ObjectName},
    handler::callable::{Callable, Read, Returned, callable},
};

/// An async function for `on_failure` or `finally`, whose object is a `K`.
#[diagnostic::on_unimplemented(
    message = "this function cannot be called for a `{K}`",
    note = "write `async fn name(object: &{K}, /* up to eight extractors */)`, returning nothing \
            or `Result<()>`"
)]
pub trait Hook<'a, K: 'a, Extractors>: Copy + Send + Sync + 'static {
    /// Notes at start-up what the function's extractors need.
    fn declare(needs: &mut Needs);

    /// Builds the extractors, and returns the function's future.
    fn call(
        self,
        object: &'a K,
        context: &Context,
    ) -> anyhow::Result<BoxFuture<'a, anyhow::Result<()>>>;
}

/// A function for the `map` of a `watches(K)`.
#[diagnostic::on_unimplemented(
    message = "this function cannot map a `{K}` to the objects that it concerns",
    note = "write `fn name(related: &{K}, /* extractors */) -> Vec<ObjectName>`; it is not async"
)]
pub trait Mapper<K, Extractors>: Send + Sync + 'static {
    /// Notes at start-up what the function's extractors need.
    fn declare(needs: &mut Needs);

    /// Returns the reconciler's objects that a change of `related` must wake.
    fn map(&self, related: &K, context: &Context) -> anyhow::Result<Vec<ObjectName>>;
}

/// What a [`Hook`] may return: nothing, or a `Result` of nothing.
pub trait Done {
    fn into_result(self) -> anyhow::Result<()>;
}

impl Done for () {
    fn into_result(self) -> anyhow::Result<()> {
        Ok(())
    }
}

impl<E: Into<anyhow::Error>> Done for Result<(), E> {
    fn into_result(self) -> anyhow::Result<()> {
        self.map_err(Into::into)
    }
}

/// Implements [`Hook`] and [`Mapper`] for the functions that take this many extractors. `_needs`
/// and `_context` have an underscore because they are unused if there is no extractor.
macro_rules! for_extractors {
    ($($extractor:ident)*) => {
        #[diagnostic::do_not_recommend]
        impl<'a, K: 'a, F, Running, $($extractor: Extract),*> Hook<'a, K, ($($extractor,)*)> for F
        where
            F: Fn(&'a K, $($extractor),*) -> Running + Copy + Send + Sync + 'static,
            Running: Future<Output: Done> + Send + 'a,
        {
            fn declare(_needs: &mut Needs) {
                $($extractor::declare(_needs);)*
            }

            fn call(
                self,
                object: &'a K,
                _context: &Context,
            ) -> anyhow::Result<BoxFuture<'a, anyhow::Result<()>>> {
                let running = self(object, $($extractor::extract(_context)?),*);
                Ok(Box::pin(async move { running.await.into_result() }))
            }
        }

        #[diagnostic::do_not_recommend]
        impl<K, F, Found, $($extractor: Extract),*> Mapper<K, ($($extractor,)*)> for F
        where
            F: Fn(&K, $($extractor),*) -> Found + Send + Sync + 'static,
            Found: IntoIterator<Item: Into<ObjectName>>,
        {
            fn declare(_needs: &mut Needs) {
                $($extractor::declare(_needs);)*
            }

            fn map(&self, related: &K, _context: &Context) -> anyhow::Result<Vec<ObjectName>> {
                let found = self(related, $($extractor::extract(_context)?),*);
                Ok(found.into_iter().map(Into::into).collect())
            }
        }
    };
}

for_extractors!();
for_extractors!(E1);
for_extractors!(E1 E2);
for_extractors!(E1 E2 E3);
for_extractors!(E1 E2 E3 E4);
for_extractors!(E1 E2 E3 E4 E5);
for_extractors!(E1 E2 E3 E4 E5 E6);
for_extractors!(E1 E2 E3 E4 E5 E6 E7);
for_extractors!(E1 E2 E3 E4 E5 E6 E7 E8);

/// Erases the type of an `on_failure` or `finally` function, and adds its needs to the handler's.
pub fn hook<K: Sync + 'static, Extractors, F>(
    registration: &mut Registration,
    function: F,
) -> Callable
where
    F: for<'a> Hook<'a, K, Extractors>,
{
    F::declare(&mut registration.needs);
    callable(move |context: Context| async move {
        let running = function.call(object::<K>(&context)?, &context)?;
        running.await?;
        Ok(Read::<()>::from(Returned::default()))
    })
}

/// Adds `watches(K)`, with which a change of any `K` wakes all of the reconciler's objects.
pub fn watches_all<K: Typed>(registration: &mut Registration) {
    let cache = cache_key::<K>(&mut registration.needs);
    registration.watches.push(RelatedWatch { cache, map: None, needs: Needs::default() });
}

/// Adds `watches(K, map = function)`.
pub fn watches<K: Typed, Extractors, F: Mapper<K, Extractors>>(
    registration: &mut Registration,
    function: F,
) {
    // The map's needs count as the handler's, so that the runtime provides them. They are also kept
    // on their own, so that `check/extractors.rs` can refuse an extractor that a handler may take
    // and a map may not, such as `Edit`.
    F::declare(&mut registration.needs);
    let mut needs = Needs::default();
    F::declare(&mut needs);

    let map = Arc::new(move |json: &[u8], context: &Context| {
        let related: K = decode(json).map_err(anyhow::Error::msg)?;
        function.map(&related, context)
    });
    let cache = cache_key::<K>(&mut registration.needs);
    registration.watches.push(RelatedWatch { cache, map: Some(map), needs });
}

fn cache_key<K: Typed>(needs: &mut Needs) -> CacheKey {
    CacheKey { id: K::resource(needs), metadata_only: K::metadata_only() }
}
