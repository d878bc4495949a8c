//! The fields of a MutatingWebhookConfiguration or a ValidatingWebhookConfiguration that `doctor`,
//! `plan` and `uninstall` read. These fields are the same in both kinds.

use serde::Deserialize;

use super::CommandContext;
use crate::config::webhooks::CONFIGURATIONS;

/// The API path under which both kinds are served.
pub(super) const ADMISSION_REGISTRATION: &str = "/apis/admissionregistration.k8s.io/v1";

#[derive(Deserialize)]
pub(super) struct WebhookConfigurationList {
    #[serde(default)]
    pub(super) items: Vec<WebhookConfiguration>,
}

#[derive(Deserialize)]
pub(super) struct WebhookConfiguration {
    metadata: Metadata,
    #[serde(default)]
    webhooks: Vec<Webhook>,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Webhook {
    name: String,
    client_config: ClientConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClientConfig {
    /// `None` if the webhook is called at a URL, as it is for an operator that was started with
    /// `--webhook-url`.
    service: Option<ServiceReference>,
    ca_bundle: Option<String>,
}

#[derive(Deserialize)]
struct ServiceReference {
    namespace: String,
}

impl WebhookConfiguration {
    pub(super) fn name(&self) -> &str {
        &self.metadata.name
    }

    pub(super) fn has_webhook(&self, name: &str) -> bool {
        self.webhooks.iter().any(|webhook| webhook.name == name)
    }

    /// Whether any webhook has no `caBundle`.
    pub(super) fn lacks_ca_bundle(&self) -> bool {
        self.webhooks.iter().any(|webhook| webhook.client_config.ca_bundle.is_none())
    }

    /// The namespace of the Service that the webhooks call. All webhooks of one operator call the
    /// same Service, so only the first webhook is read.
    pub(super) fn service_namespace(&self) -> Option<&str> {
        let service = self.webhooks.first()?.client_config.service.as_ref()?;
        Some(&service.namespace)
    }
}

/// Finds the webhook configurations that an earlier release has left behind, if this release has no
/// webhook. Returns the resource of each, such as `validatingwebhookconfigurations`. A
/// configuration is left out if the user may not read it, or if it calls no Service in a given
/// `--own-namespace`.
pub(super) async fn left_over(context: &CommandContext) -> Vec<&'static str> {
    let mut resources = Vec::new();
    if !context.registry.webhooks.is_empty() {
        return resources;
    }
    let own_namespace = context.config.own_namespace.as_deref();
    for resource in CONFIGURATIONS {
        let path = format!("{ADMISSION_REGISTRATION}/{resource}/{}", context.config.name);
        if let Ok(installed) = context.api.get_as::<WebhookConfiguration>(&path).await
            && own_namespace.is_none_or(|own| installed.service_namespace() == Some(own))
        {
            resources.push(resource);
        }
    }
    resources
}
