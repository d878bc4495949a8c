//! The fields of a MutatingWebhookConfiguration or a ValidatingWebhookConfiguration that `doctor`
//! and `uninstall` read. These fields are the same in both kinds.

use serde::Deserialize;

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
