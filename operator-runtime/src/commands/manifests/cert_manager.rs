//! The extra objects for `--webhooks static`.
//!
//! In that mode the operator neither registers its webhooks nor issues a certificate. The manifests
//! contain the webhook configurations instead, and cert-manager issues the certificate and fills in
//! each `caBundle`.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::admissionregistration::v1::{
        MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use operator_core::name::OperatorName;
use serde_json::{Value, json};

use super::{
    Crd,
    admission::admission_webhooks,
    manifest::{Manifest, cluster_metadata, metadata_in},
    webhooks::SERVICE_PORT,
};
use crate::{
    config::{Config, webhooks::Endpoint},
    registry::{Registry, registration::Attribute},
};

/// Where the Deployment mounts the certificate, unless `--webhook-cert-dir` says otherwise.
pub(crate) const CERT_DIR: &str = "/var/run/secrets/webhooks";

/// This annotation asks cert-manager to fill in an object's `caBundle`. Its value names a
/// Certificate, as `NAMESPACE/NAME`.
const INJECT_CA_FROM: &str = "cert-manager.io/inject-ca-from";

/// The name of the serving Certificate, and of the Secret in which cert-manager stores it. The
/// certificates that an operator issues itself are in another Secret, which has another format.
pub(super) fn secret_name(service: &str) -> String {
    format!("{service}-webhook-cert")
}

/// The value of [`INJECT_CA_FROM`].
fn serving_certificate(config: &Config, service: &str) -> String {
    format!("{}/{}", config.printed_namespace(), secret_name(service))
}

/// Asks cert-manager to fill in the `caBundle` of each CRD that has a conversion webhook.
pub(super) fn request_ca_injection(crds: &mut [Crd], config: &Config, service: &str) {
    for crd in crds {
        if crd.has_conversion() {
            crd.value["metadata"]["annotations"][INJECT_CA_FROM] =
                serving_certificate(config, service).into();
        }
    }
}

/// The Issuers, the Certificates and the webhook configurations, for the webhooks behind `service`.
pub(super) fn manifests(config: &Config, registry: &Registry, service: &str) -> Vec<Manifest> {
    let namespace = config.printed_namespace();
    let endpoint =
        Endpoint::Service { namespace: namespace.into(), name: service.into(), port: SERVICE_PORT };
    let mut manifests = certificate_chain(&registry.name, namespace, service, &endpoint.host());
    manifests.extend(webhook_configurations(config, registry, service, &endpoint));
    manifests
}

/// A self-signed Issuer signs a CA, and a second Issuer uses that CA to sign the serving
/// certificate for `host`.
///
/// The CA lasts ten years, so renewing the serving certificate changes no `caBundle`. The CA keeps
/// its key when it is renewed itself, so the certificates that it has signed stay valid.
fn certificate_chain(
    operator: &OperatorName,
    namespace: &str,
    service: &str,
    host: &str,
) -> Vec<Manifest> {
    let self_signed = format!("{service}-self-signed");
    let authority = format!("{service}-ca");
    let serving = secret_name(service);
    let authority_spec = json!({
        "isCA": true,
        "commonName": "webhook CA",
        "duration": "87600h0m0s",
        "privateKey": {"rotationPolicy": "Never"},
        "secretName": authority,
        "issuerRef": {"name": self_signed},
    });
    let serving_spec = json!({
        "dnsNames": [host],
        "secretName": serving,
        "issuerRef": {"name": authority},
    });
    let chain: [(&str, &str, Value); 4] = [
        ("Issuer", &self_signed, json!({"selfSigned": {}})),
        ("Certificate", &authority, authority_spec),
        ("Issuer", &authority, json!({"ca": {"secretName": authority}})),
        ("Certificate", &serving, serving_spec),
    ];

    let mut manifests = Vec::new();
    for (kind, name, spec) in chain {
        let metadata = metadata_in(operator, namespace, name);
        manifests.push(Manifest::custom("cert-manager.io/v1", kind, &metadata, &spec));
    }
    manifests
}

/// The mutating and the validating configuration. A configuration with no webhook is left out.
fn webhook_configurations(
    config: &Config,
    registry: &Registry,
    service: &str,
    endpoint: &Endpoint,
) -> Vec<Manifest> {
    let operator = &registry.name;
    let scope = &config.namespaces;
    let injection = BTreeMap::from([(INJECT_CA_FROM.into(), serving_certificate(config, service))]);
    let metadata = ObjectMeta {
        annotations: Some(injection),
        ..cluster_metadata(operator, operator.as_str())
    };
    let mut manifests = Vec::new();

    // Each webhook gets `None` for its `caBundle`, which cert-manager fills in.
    let mutating = admission_webhooks(registry, Attribute::Mutate);
    if !mutating.is_empty() {
        let webhooks =
            mutating.iter().map(|webhook| webhook.mutating_webhook(scope, endpoint, None));
        manifests.push(Manifest::built_in(&MutatingWebhookConfiguration {
            metadata: metadata.clone(),
            webhooks: Some(webhooks.collect()),
        }));
    }

    let validating = admission_webhooks(registry, Attribute::Validate);
    if !validating.is_empty() {
        let webhooks =
            validating.iter().map(|webhook| webhook.validating_webhook(scope, endpoint, None));
        manifests.push(Manifest::built_in(&ValidatingWebhookConfiguration {
            metadata,
            webhooks: Some(webhooks.collect()),
        }));
    }
    manifests
}
