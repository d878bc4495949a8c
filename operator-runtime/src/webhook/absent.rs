//! What stands in for the webhooks when their cargo feature is off.

use std::sync::Arc;

use crate::{Error, engine::Engine, manifests::Crd};

pub(crate) struct Webhooks;

impl Webhooks {
    pub(crate) fn new(_engine: &Arc<Engine>) -> Result<Self, Error> {
        Ok(Self)
    }

    pub(crate) async fn start(&mut self, _crds: &mut [Crd]) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) async fn stop(self) {}
}
