//! For `--webhooks static`: the webhook configurations, and the cert-manager objects that give them
//! a certificate.

use serde_json::{Value, json};

use super::{admission::hooks, object::object};
use crate::{
    config::{Config, webhooks::Endpoint},
    registry::{Registry, registration::Attribute},
};

/// Where the Deployment mounts the certificate, unless `--webhook-cert-dir` says otherwise.
pub(crate) const CERT_DIR: &str = "/var/run/secrets/webhooks";

/// Not the Secret of self-issued certificates, which has another format.
pub(super) fn secret_name(service: &str) -> String {
    format!("{service}-webhook-cert")
}

/// Has cert-manager fill in an object's `caBundle`.
pub(super) fn injection(config: &Config, service: &str) -> Value {
    json!({"cert-manager.io/inject-ca-from": format!("{}/{}", config.printed_namespace(), secret_name(service))})
}

pub(super) fn objects(config: &Config, registry: &Registry, service: &str) -> Vec<Value> {
    let (operator, namespace) = (&registry.name, config.printed_namespace());
    let endpoint =
        Endpoint::Service { namespace: namespace.into(), name: service.into(), port: 443 };
    let of = |kind, name: &str, spec| {
        object(
            "cert-manager.io/v1",
            kind,
            json!({"name": name, "namespace": namespace}),
            operator,
            json!({"spec": spec}),
        )
    };
    let (root, authority, serving) =
        (format!("{service}-self-signed"), format!("{service}-ca"), secret_name(service));
    // The CA outlasts the certificates that it signs, so their renewal changes no `caBundle`. It
    // keeps its key, so its own renewal leaves them valid.
    let ca = json!({
        "isCA": true, "commonName": "webhook CA", "duration": "87600h0m0s", "privateKey": {"rotationPolicy": "Never"},
        "secretName": authority, "issuerRef": {"name": root},
    });
    let mut objects = vec![
        of("Issuer", &root, json!({"selfSigned": {}})),
        of("Certificate", &authority, ca),
        of("Issuer", &authority, json!({"ca": {"secretName": authority}})),
        of(
            "Certificate",
            &serving,
            json!({"dnsNames": [endpoint.host()], "secretName": serving, "issuerRef": {"name": authority}}),
        ),
    ];
    for (attribute, kind) in [
        (Attribute::Mutate, "MutatingWebhookConfiguration"),
        (Attribute::Validate, "ValidatingWebhookConfiguration"),
    ] {
        let entries: Vec<_> = hooks(registry, attribute)
            .iter()
            .map(|hook| hook.entry(&config.namespaces, &endpoint, None))
            .collect();
        if !entries.is_empty() {
            let metadata =
                json!({"name": operator.as_str(), "annotations": injection(config, service)});
            objects.push(object(
                "admissionregistration.k8s.io/v1",
                kind,
                metadata,
                operator,
                json!({"webhooks": entries}),
            ));
        }
    }
    objects
}
