//! Functions that an option names: `on_failure`, `finally` and `map`. They take extractors too.

use std::sync::Arc;

use futures::future::BoxFuture;

use super::registration::{Registration, RelatedWatch, Typed, object};
use crate::{
    config::CacheKey,
    decode::decode,
    extract::{Context, Extract, Needs, ObjectName},
    handler::callable::{Callable, Read, Returned, callable},
};

#[diagnostic::on_unimplemented(
    message = "this function cannot be called for a `{K}`",
    note = "write `async fn name(object: &{K}, /* up to eight extractors */)`, returning nothing \
            or `Result<()>`"
)]
pub trait Hook<'a, K: 'a, Extractors>: Copy + Send + Sync + 'static {
    fn declare(needs: &mut Needs);
    fn call(
        self,
        object: &'a K,
        context: &Context,
    ) -> anyhow::Result<BoxFuture<'a, anyhow::Result<()>>>;
}

#[diagnostic::on_unimplemented(
    message = "this function cannot map a `{K}` to the objects that it concerns",
    note = "write `fn name(related: &{K}, /* extractors */) -> Vec<ObjectName>`; it is not async"
)]
pub trait Mapper<K, Extractors>: Send + Sync + 'static {
    fn declare(needs: &mut Needs);
    fn map(&self, related: &K, context: &Context) -> anyhow::Result<Vec<ObjectName>>;
}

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

            fn call(self, object: &'a K, _context: &Context) -> anyhow::Result<BoxFuture<'a, anyhow::Result<()>>> {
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
                Ok(self(related, $($extractor::extract(_context)?),*).into_iter().map(Into::into).collect())
            }
        }
    };
}

for_extractors!();
for_extractors!(A);
for_extractors!(A B);
for_extractors!(A B C);
for_extractors!(A B C D);
for_extractors!(A B C D E);
for_extractors!(A B C D E G);
for_extractors!(A B C D E G H);
for_extractors!(A B C D E G H I);

pub fn hook<K: Sync + 'static, Extractors, F>(
    registration: &mut Registration,
    function: F,
) -> Callable
where
    F: for<'a> Hook<'a, K, Extractors>,
{
    F::declare(&mut registration.needs);
    callable(move |context: Context| async move {
        function.call(object::<K>(&context)?, &context)?.await?;
        Ok(Read::<()>::from(Returned::default()))
    })
}

pub fn watches_all<K: Typed>(registration: &mut Registration) {
    let cache =
        CacheKey { id: K::resource(&mut registration.needs), metadata_only: K::metadata_only() };
    registration.watches.push(RelatedWatch { cache, map: None, needs: Needs::default() });
}

pub fn watches<K: Typed, Extractors, F: Mapper<K, Extractors>>(
    registration: &mut Registration,
    function: F,
) {
    let mut needs = Needs::default();
    F::declare(&mut needs);
    F::declare(&mut registration.needs);
    let map = move |json: &[u8], context: &Context| {
        function.map(&decode(json).map_err(anyhow::Error::msg)?, context)
    };
    let cache =
        CacheKey { id: K::resource(&mut registration.needs), metadata_only: K::metadata_only() };
    registration.watches.push(RelatedWatch { cache, map: Some(Arc::new(map)), needs });
}
