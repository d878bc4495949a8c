//! The permissions that an operator needs in order to register its own webhooks.
//!
//! RBAC cannot limit `create` to a name. Every other verb is limited to the operator's own objects.
//!
//! A deployed operator is called through a Service. A *local run*, which is started with
//! `--webhook-url`, is called at that URL.

use super::set::{Permissions, Target};
use crate::{
    Error,
    config::webhooks::{Endpoint, Settings, WebhookMode, role_name, secret_name},
    registry::{Registry, registration::Attribute},
};

/// Adds the permissions to `permissions`. With `--webhooks static` or `off` the operator registers
/// nothing, and needs none.
pub(super) fn add(
    permissions: &mut Permissions,
    settings: &Settings,
    registry: &Registry,
    own_namespace: &str,
) -> Result<(), Error> {
    if registry.webhooks.is_empty() || settings.mode != WebhookMode::Managed {
        return Ok(());
    }
    let operator = registry.name.as_str();
    let endpoint = settings.endpoint(operator, own_namespace)?;
    add_for_configurations(permissions, registry, &endpoint);
    let has_admission =
        registry.webhooks.iter().any(|it| it.registration.attribute != Attribute::Convert);
    if has_admission && matches!(endpoint, Endpoint::Service { .. }) {
        add_for_owner(permissions, role_name(operator, own_namespace));
    }
    for conversion in &registry.conversions {
        let crd_name = conversion.stored.to_string();
        permissions.add(Target::crd(&crd_name), &["get", "patch"], "conversion");
    }

    let (namespace, name) = settings.namespace_and_name_of_service(operator, own_namespace)?;
    // A deployed operator reads its Service to learn the port. A local run does not use the
    // Service. But before a local run takes over a CRD's conversion, it checks that the Service of
    // a deployed operator does not exist.
    let uses_service = matches!(endpoint, Endpoint::Service { .. });
    if uses_service || !registry.conversions.is_empty() {
        let service = Target::all("", "services").in_namespace(&namespace).named(&name);
        permissions.add(service, &["get"], "the webhooks");
    }
    // Without `--webhook-cert-dir`, the replicas issue their own certificates, and share them
    // through a Secret.
    if uses_service && settings.webhook_cert_dir.is_none() {
        let secrets = Target::all("", "secrets").in_namespace(&namespace);
        let why = "the webhooks' certificates";
        permissions.add(secrets, &["create"], why);
        permissions.add(secrets.named(&secret_name(&name)), &["get", "patch"], why);
    }
    Ok(())
}

/// Adds the permission to read the ClusterRole `role`. The operator needs that role's UID to make
/// the role the owner of the webhook configurations. When an uninstall deletes the role, the
/// garbage collector then deletes the configurations too.
fn add_for_owner(permissions: &mut Permissions, role: String) {
    let roles = Target::all("rbac.authorization.k8s.io", "clusterroles");
    // The webhooks also work without an owner, so `doctor` only warns if this permission is missing.
    // But if a handler needs ClusterRoles too, a missing permission for them must stay an error.
    if !permissions.needed.keys().any(|known| known.resource == roles.resource) {
        permissions.dispensable.insert((roles.group.into(), roles.resource.into()));
    }
    permissions.add(roles.named(&role), &["get"], "removing the webhooks with the operator");
    permissions.webhook_role = Some(role);
}

/// Adds the permissions for the mutating and the validating webhook configuration.
fn add_for_configurations(permissions: &mut Permissions, registry: &Registry, endpoint: &Endpoint) {
    let name = endpoint.configuration(registry.name.as_str());
    for (attribute, resource) in [
        (Attribute::Mutate, "mutatingwebhookconfigurations"),
        (Attribute::Validate, "validatingwebhookconfigurations"),
    ] {
        let all = Target::all("admissionregistration.k8s.io", resource);
        let own = all.named(&name);
        let is_used =
            registry.webhooks.iter().any(|function| function.registration.attribute == attribute);
        if is_used {
            permissions.add(all, &["create"], "the webhooks");
            permissions.add(own, &["get", "patch"], "the webhooks");
        }
        // `delete` is granted even for a kind of configuration that this release does not use,
        // because the operator deletes a configuration that an earlier release has left. A local
        // run also deletes its configurations when it stops. And under the admission plugin
        // OwnerReferencesPermissionEnforcement, setting `ownerReferences` needs `delete` too.
        permissions.add(own, &["get", "delete"], "removing webhooks that are no longer served");
    }
}
