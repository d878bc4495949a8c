//! The compile error for a handler that takes kube's `Api`.
//!
//! An `Api` is no extractor, since nothing would say which namespace or which permissions it is
//! for. The usual error for such a type advises a `State`, which is the wrong advice here. So
//! `Api<K>` implements `Extract` only under a bound that no `K` meets, and rustc shows the message
//! of that bound instead.

use kube::Api;

use super::{Context, Extract};

/// Carries the compile error. No type implements this trait.
#[diagnostic::on_unimplemented(
    message = "a handler cannot take `Api<{Self}>`",
    label = "not an extractor",
    note = "take `Client` and call `Api::namespaced(client, namespace)`; or take `Refs<{Self}>` to \
            read one object, or `Children<{Self}>` to make one"
)]
pub trait TakeClientInstead {}

#[doc(hidden)]
impl<K: TakeClientInstead> Extract for Api<K> {
    fn extract(_context: &Context) -> anyhow::Result<Self> {
        anyhow::bail!("a handler cannot take an `Api`; take `Client`")
    }
}
