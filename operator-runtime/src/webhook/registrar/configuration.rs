//! Reconciles one of the operator's two webhook configurations, the mutating or the validating.
//!
//! The registrar does this every few seconds, and calls each such turn a *round*. The configuration
//! gets a webhook for each handler of its kind, and is deleted if there is no such handler. During
//! a rolling update it also keeps the webhooks of the other release, as `releases.rs` describes. If
//! the same operator is also installed behind another Service, that installation's configuration is
//! never changed.

use k8s_openapi::{
    api::admissionregistration::v1::{ServiceReference, WebhookClientConfig},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use operator_core::{
    backoff::fingerprint,
    client::{Api, Verb},
    failure::{Cause, Failure},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    OwnWebhooks,
    owner::OwnerLookup,
    releases::{DroppedWebhooks, Releases, WebhookList},
    service,
};
use crate::{
    commands::manifests::admission::admission_webhooks,
    config::webhooks::Endpoint,
    registry::{Registry, registration::Attribute},
    webhook::read::get_if_exists,
};

/// A webhook configuration of this operator, and what the registrar remembers about it between
/// rounds.
pub(super) struct Configuration {
    /// The attribute of the handlers that belong in this configuration.
    attribute: Attribute,
    /// The resource, such as `validatingwebhookconfigurations`.
    plural: &'static str,
    pub(super) name: String,
    /// A hash of the webhooks that we last sent, together with the webhooks that the API server
    /// then stored. Some clusters add fields to a webhook, so the stored list never equals the list
    /// that we send. If both lists are as they were at the last write, another write would change
    /// nothing, and is skipped.
    last_write: Option<u64>,
    releases: Releases,
    owner: OwnerLookup,
}

/// The part that we read of a MutatingWebhookConfiguration or a ValidatingWebhookConfiguration.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Stored {
    pub(super) metadata: ObjectMeta,
    /// These stay JSON, so that another release's webhooks are written back with all their fields,
    /// even with a field that our version of k8s-openapi does not know.
    webhooks: Vec<Value>,
}

impl Stored {
    /// The address and the CAs of the first webhook. All webhooks of an installation have the same
    /// Service.
    fn client_config(&self) -> Option<WebhookClientConfig> {
        let client_config = self.webhooks.first()?.get("clientConfig")?;
        WebhookClientConfig::deserialize(client_config).ok()
    }

    /// Extracts the webhooks, and the annotation that lists the running releases. `releases_key` is
    /// the key of that annotation.
    fn into_list(self, releases_key: &str) -> WebhookList {
        let mut annotations = self.metadata.annotations.unwrap_or_default();
        let annotation = annotations.remove(releases_key).unwrap_or_default();
        WebhookList { webhooks: self.webhooks, annotation }
    }
}

impl Configuration {
    pub(super) fn mutating(name: &str) -> Self {
        Self::new(Attribute::Mutate, "mutatingwebhookconfigurations", name)
    }

    pub(super) fn validating(name: &str) -> Self {
        Self::new(Attribute::Validate, "validatingwebhookconfigurations", name)
    }

    fn new(attribute: Attribute, plural: &'static str, name: &str) -> Self {
        let releases = Releases::default();
        Self {
            attribute,
            plural,
            name: name.into(),
            last_write: None,
            releases,
            owner: OwnerLookup::default(),
        }
    }

    pub(super) fn collection_path(&self) -> String {
        format!("/apis/admissionregistration.k8s.io/v1/{}", self.plural)
    }

    fn path(&self) -> String {
        format!("{}/{}", self.collection_path(), self.name)
    }

    /// How `kubectl` refers to the configuration of this kind that is called `name`.
    pub(super) fn kubectl_name(&self, name: &str) -> String {
        format!("{}/{name}", self.plural)
    }

    /// Whether the operator has a handler that belongs in this configuration.
    pub(super) fn is_used(&self, registry: &Registry) -> bool {
        !admission_webhooks(registry, self.attribute).is_empty()
    }

    pub(super) async fn delete(&self, api: &Api) -> Result<(), Failure> {
        api.write_unqueued(Verb::DELETE, &self.path(), &json!({})).await?;
        Ok(())
    }

    /// Creates, updates or deletes the configuration, if it is not as it should be.
    pub(super) async fn reconcile(
        &mut self,
        own: &OwnWebhooks,
        dropped: &DroppedWebhooks,
    ) -> Result<(), Failure> {
        let api = &own.cluster.api;
        let webhooks = admission_webhooks(&own.registry, self.attribute);
        let stored = match get_if_exists::<Stored>(api, &self.path()).await {
            // An operator with no handler for this configuration reads it only to clean up after an
            // earlier release. If RBAC forbids that read, there is no failure to report.
            Err(failure) if webhooks.is_empty() && *failure.cause() == Cause::Rbac => return Ok(()),
            result => result?,
        };
        let client_config = stored.as_ref().and_then(Stored::client_config).unwrap_or_default();
        if let Some(service) = &client_config.service {
            self.check_no_other_installation(own, service).await?;
        }
        if webhooks.is_empty() {
            // The configuration is from an earlier release. That release's replicas may recreate it
            // until they are gone, and a later round then deletes the configuration again.
            if stored.is_some() {
                self.delete(api).await?;
            }
            return Ok(());
        }

        // The configuration may be missing because an uninstall, or a release without webhooks, has
        // removed it while this replica still runs. Then the Service is gone too, and this check
        // fails, so the configuration is not created again.
        if stored.is_none() {
            service::check_and_read_port(api, &mut own.endpoint.clone()).await?;
        }

        let ca_bundle = own.certificates.ca_bundle(client_config.ca_bundle.as_ref());
        let scope = &own.cluster.config.namespaces;
        let own_webhooks: Vec<_> = webhooks
            .iter()
            .map(|webhook| webhook.entry(scope, &own.endpoint, &ca_bundle))
            .collect();
        self.write_if_changed(own, stored, &own_webhooks, dropped).await
    }

    /// Merges this release's webhooks into the stored configuration, and writes the result if it
    /// differs.
    async fn write_if_changed(
        &mut self,
        own: &OwnWebhooks,
        stored: Option<Stored>,
        own_webhooks: &[Value],
        dropped: &DroppedWebhooks,
    ) -> Result<(), Failure> {
        let (verb, path) = match stored {
            Some(_) => (Verb::MERGE, self.path()),
            None => (Verb::CREATE, self.collection_path()),
        };
        let stored = stored.unwrap_or_default();
        let resource_version = stored.metadata.resource_version.clone();
        let owner_references = self.owner.references(own, &stored.metadata).await;
        let releases_key = own.cluster.name.key("releases");
        let stored = stored.into_list(&releases_key);
        let wanted = self.releases.merge(&stored, own_webhooks, dropped);

        let webhooks_are_current = stored.webhooks == wanted.webhooks
            || self.last_write == Some(fingerprint((&wanted.webhooks, &stored.webhooks)));
        if webhooks_are_current
            && stored.annotation == wanted.annotation
            && owner_references.is_none()
        {
            return Ok(());
        }

        let metadata = ObjectMeta {
            name: Some(self.name.clone()),
            resource_version,
            owner_references,
            annotations: Some([(releases_key, wanted.annotation)].into()),
            ..Default::default()
        };
        let body = json!({"metadata": metadata, "webhooks": wanted.webhooks});
        let reply = own.cluster.api.write_unqueued(verb, &path, &body).await?;
        // If the reply is unreadable, the worst outcome is one more write in the next round.
        if let Ok(written) = serde_json::from_slice::<Stored>(&reply) {
            self.last_write = Some(fingerprint((&wanted.webhooks, &written.webhooks)));
        }
        // While releases overlap, the annotation changes in every round. A write that changes only
        // the annotation is not logged.
        if !webhooks_are_current {
            tracing::info!("wrote {}", self.kubectl_name(&self.name));
        }
        Ok(())
    }

    /// Fails if the stored configuration leads to the Service of another installation with the same
    /// operator name. The two installations would keep overwriting each other's webhooks.
    async fn check_no_other_installation(
        &self,
        own: &OwnWebhooks,
        stored: &ServiceReference,
    ) -> Result<(), Failure> {
        let Endpoint::Service { namespace, name, .. } = &own.endpoint else { return Ok(()) };
        if stored.namespace == *namespace && stored.name == *name {
            return Ok(());
        }
        // The configuration is taken over only if the other Service is known to be gone. If that
        // Service cannot be read, its installation may still be running.
        let exists = service::exists(&own.cluster.api, &stored.namespace, &stored.name).await;
        if matches!(exists, Ok(false)) {
            return Ok(());
        }
        let why = format!(
            "the configuration {} belongs to an installation behind the Service {}/{}; give this \
             operator another name, or delete that configuration if its operator is gone",
            self.name, stored.namespace, stored.name
        );
        Err(Failure::new(Cause::Invalid, why))
    }
}
