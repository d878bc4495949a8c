//! What the webhooks add to `rbac` and `manifests`.

use super::rbac::{CRDS, Permissions, Rule};
use crate::{
    Error,
    config::webhooks::{Endpoint, Settings, WEBHOOK_PORT, WebhookMode, secret_name},
    registry::{Registry, registration::Attribute},
};

impl Settings {
    pub(crate) fn permissions(
        &self,
        registry: &Registry,
        own_namespace: &str,
        found: &mut Permissions,
    ) -> Result<(), Error> {
        if registry.webhooks.is_empty() || self.mode != WebhookMode::Managed {
            return Ok(());
        }
        let operator = registry.name.as_str();
        let endpoint = self.endpoint(operator, own_namespace)?;
        let (name, is_local) =
            (endpoint.configuration(operator), matches!(endpoint, Endpoint::Url { .. }));
        for (attribute, resource) in [
            (Attribute::Mutate, "mutatingwebhookconfigurations"),
            (Attribute::Validate, "validatingwebhookconfigurations"),
        ] {
            let all = Rule { group: "admissionregistration.k8s.io", resource, ..Rule::default() };
            let own = Rule { name: Some(&name), ..all };
            let is_used = registry
                .webhooks
                .iter()
                .any(|function| function.registration.attribute == attribute);
            if is_used {
                found.add(all, &["create"], "the webhooks");
                found.add(own, &["get", "patch"], "the webhooks");
            }
            if is_local || !is_used {
                found.add(own, &["get", "delete"], "removing webhooks that are no longer served");
            }
        }
        for conversion in &registry.conversions {
            let name = conversion.stored.to_string();
            found.add(Rule { name: Some(&name), ..CRDS }, &["get", "patch"], "conversion");
        }
        // A local run also reads the Service, before it replaces the conversion webhook that `crds`
        // printed.
        if let Endpoint::Service { namespace, name, .. } = self.service(operator, own_namespace)?
            && !(is_local && registry.conversions.is_empty())
        {
            let beside = Rule { namespace: Some(&namespace), ..Rule::default() };
            found.add(
                Rule { resource: "services", name: Some(&name), ..beside },
                &["get"],
                "the webhooks",
            );
            if !is_local && self.webhook_cert_dir.is_none() {
                let secrets = Rule { resource: "secrets", ..beside };
                let why = "the webhooks' certificates";
                found.add(secrets, &["create"], why);
                found.add(
                    Rule { name: Some(&secret_name(&name)), ..secrets },
                    &["get", "patch"],
                    why,
                );
            }
        }
        Ok(())
    }

    /// The name and target port of the webhooks' Service, if the Deployment needs one.
    pub(crate) fn service_in_a_pod(
        &self,
        registry: &Registry,
        own_namespace: &str,
    ) -> Result<Option<(String, u16)>, Error> {
        if self.mode == WebhookMode::Off && !registry.conversions.is_empty() {
            return Err(Error::setup(
                "with `--webhooks off` no pod would convert the CRD's versions; leave it out",
            ));
        }
        if registry.webhooks.is_empty() || self.mode == WebhookMode::Off {
            return Ok(None);
        }
        let port = match self.webhook_addr {
            None => WEBHOOK_PORT,
            Some(address) if address.ip().is_unspecified() && address.port() != 0 => address.port(),
            Some(_) => {
                return Err(Error::setup(
                    "a Service could not reach this --webhook-addr; leave it out, or give a port \
                     like :9443",
                ));
            }
        };
        match self.endpoint(registry.name.as_str(), own_namespace)? {
            Endpoint::Url { .. } => {
                Err(Error::setup("--webhook-url is for a local run; leave it out here"))
            }
            Endpoint::Service { namespace, .. } if namespace != own_namespace => {
                Err(Error::Setup(format!(
                    "a Service in {namespace} cannot lead to pods in {own_namespace}; pass \
                     --own-namespace {namespace}"
                )))
            }
            Endpoint::Service { name, .. } => Ok(Some((name, port))),
        }
    }
}
