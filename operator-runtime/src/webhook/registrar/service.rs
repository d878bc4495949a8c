//! Looks up the Service through which the API server reaches an operator's webhooks.

use k8s_openapi::api::core::v1::ServicePort;
use operator_core::{
    client::Api,
    failure::{Cause, Failure},
};
use serde::Deserialize;

use crate::{config::webhooks::Endpoint, net::in_a_pod, webhook::read::get_if_exists};

/// The part of a Service that we read.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Service {
    spec: ServiceSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ServiceSpec {
    ports: Vec<ServicePort>,
}

impl Service {
    /// The port that is named `webhooks`, or else the first port.
    fn webhook_port(&self) -> Option<u16> {
        let ports = &self.spec.ports;
        let named = ports.iter().find(|port| port.name.as_deref() == Some("webhooks"));
        let chosen = named.or(ports.first())?;
        u16::try_from(chosen.port).ok()
    }
}

/// Checks that the endpoint's Service exists, and sets the endpoint's port to the Service's port.
/// The webhooks must not be registered without their Service, since the API server could not call
/// them and would reject the writes that they cover.
pub(super) async fn check_and_read_port(api: &Api, endpoint: &mut Endpoint) -> Result<(), Failure> {
    // An operator that was started with `--webhook-url` has no Service.
    let Endpoint::Service { namespace, name, port } = endpoint else { return Ok(()) };
    let Some(service) = get(api, namespace, name).await? else {
        // `Gone` is retried, and `Invalid` stops the operator. In a pod it is worth waiting, since
        // the Service may be in manifests that are still being applied.
        let cause = if in_a_pod() { Cause::Gone } else { Cause::Invalid };
        let why = format!(
            "there is no Service {namespace}/{name}; create it or name another with \
             --webhook-service; outside a cluster, pass --webhook-url https://HOST:9443"
        );
        return Err(Failure::new(cause, why));
    };
    if let Some(webhook_port) = service.webhook_port() {
        *port = webhook_port;
    }
    Ok(())
}

pub(super) async fn exists(api: &Api, namespace: &str, name: &str) -> Result<bool, Failure> {
    Ok(get(api, namespace, name).await?.is_some())
}

async fn get(api: &Api, namespace: &str, name: &str) -> Result<Option<Service>, Failure> {
    get_if_exists(api, &format!("/api/v1/namespaces/{namespace}/services/{name}")).await
}
