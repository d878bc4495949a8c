//! What stands in for the webhooks when their cargo feature is off.

use std::sync::Arc;

use crate::{
    Error,
    engine::Engine,
    manifests::{Crd, permissions::Permissions},
    registry::Blueprint,
};

#[derive(Clone, Default)]
pub(crate) struct Settings {}

#[derive(clap::Args)]
#[group(id = "operator-runtime-webhooks")]
pub(crate) struct Flags {}

pub(crate) struct Webhooks;

impl Settings {
    pub(crate) fn permissions(
        &self,
        _: &Blueprint,
        _namespace: &str,
        _: &mut Permissions,
    ) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) fn service_in_a_pod(
        &self,
        _: &Blueprint,
        _namespace: &str,
    ) -> Result<Option<(String, u16)>, Error> {
        Ok(None)
    }

    pub(crate) fn unclaimed_conversion(
        &self,
        _operator: &str,
        _namespace: &str,
    ) -> Result<serde_json::Value, Error> {
        Err(Error::setup("a CRD with several versions needs the `webhooks` feature of operator-runtime"))
    }
}

impl Flags {
    pub(crate) fn apply(self, _settings: &mut Settings) {}
}

impl Webhooks {
    pub(crate) fn new(_engine: &Arc<Engine>) -> Result<Self, Error> {
        Ok(Self)
    }

    pub(crate) async fn start(&mut self, _crds: &mut [Crd]) -> Result<(), Error> {
        Ok(())
    }

    pub(crate) async fn stop(self) {}
}
