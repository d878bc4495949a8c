//! Decides whether the manifests need a Service for the webhooks, and refuses the webhook flags
//! that cannot work in a pod.

use crate::{
    Error,
    config::webhooks::{Endpoint, Settings, WEBHOOK_PORT, WebhookMode},
    registry::Registry,
};

/// The port of the generated Service, which the API server connects to.
pub(super) const SERVICE_PORT: u16 = 443;

/// The Service through which the API server reaches the operator's pods.
pub(super) struct WebhookService {
    pub(super) name: String,
    /// The port on which the pods serve webhooks.
    pub(super) target_port: u16,
}

/// The webhooks' Service, or `None` if the pods will serve no webhooks.
pub(super) fn service(
    settings: &Settings,
    registry: &Registry,
    own_namespace: &str,
) -> Result<Option<WebhookService>, Error> {
    if settings.mode == WebhookMode::Off && !registry.conversions.is_empty() {
        return Err(Error::setup(
            "with `--webhooks off` no pod would convert the CRD's versions; leave it out",
        ));
    }
    if registry.webhooks.is_empty() || settings.mode == WebhookMode::Off {
        return Ok(None);
    }
    let target_port = target_port(settings)?;
    match settings.endpoint(registry.name.as_str(), own_namespace)? {
        Endpoint::Url { .. } => {
            Err(Error::setup("--webhook-url is for a local run; leave it out here"))
        }
        Endpoint::Service { namespace, .. } if namespace != own_namespace => {
            Err(Error::Setup(format!(
                "a Service in {namespace} cannot lead to pods in {own_namespace}; pass \
                 --own-namespace {namespace}"
            )))
        }
        Endpoint::Service { name, .. } => Ok(Some(WebhookService { name, target_port })),
    }
}

/// The port of `--webhook-addr`. It fails if a Service could not reach that address.
fn target_port(settings: &Settings) -> Result<u16, Error> {
    match settings.webhook_addr {
        None => Ok(WEBHOOK_PORT),
        Some(address) if address.ip().is_unspecified() && address.port() != 0 => Ok(address.port()),
        Some(_) => Err(Error::setup(
            "a Service could not reach this --webhook-addr; leave it out, or give a port like \
             :9443",
        )),
    }
}
