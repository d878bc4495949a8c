//! A no-op `Webhooks`, for builds without the `webhooks` feature.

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
