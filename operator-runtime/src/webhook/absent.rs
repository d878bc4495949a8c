//! Replaces `webhook/mod.rs` in a build without the cargo feature `webhooks`.
//!
//! Such a build cannot have a webhook handler. This `Webhooks` has the same methods as the real one
//! and does nothing, so the code that starts and stops the operator needs no `cfg`.

use std::sync::Arc;

use crate::{Error, commands::manifests::Crd, handler::Env, registry::Registry};

pub(crate) struct Webhooks;

impl Webhooks {
    pub(crate) fn new(_env: &Env, _registry: &Arc<Registry>) -> Result<Self, Error> {
        Ok(Self)
    }

    pub(crate) async fn start(&mut self, _crds: &mut [Crd]) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) async fn stop(self) {}
}
