//! Replaces `webhook/mod.rs` in a build without the cargo feature `webhooks`.
//!
//! Such a build cannot have a webhook handler. This `Webhooks` has the same methods as the real one
//! and serves nothing, so the code that starts and stops the operator needs no `cfg`.

use std::sync::Arc;

use crate::{Error, commands::manifests::Crd, handler::Env, registry::Registry};

pub(crate) struct Webhooks;

impl Webhooks {
    pub(crate) fn new(env: &Env, _registry: &Arc<Registry>) -> Result<Self, Error> {
        // `/readyz/webhooks` succeeds, as it does for any operator that has no webhook.
        env.cluster.health.webhooks.lock().serving = true;
        Ok(Self)
    }

    pub(crate) async fn start(&mut self, _crds: &mut [Crd]) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) async fn stop(self) {}
}
