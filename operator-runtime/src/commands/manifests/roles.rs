//! The RBAC objects: the operator's ServiceAccount with its roles and bindings, and the roles that
//! an administrator can give to the users of the operator's CRDs.
//!
//! Which permissions the operator needs is decided in [`permissions`].

use std::collections::HashMap;

use k8s_openapi::api::{
    core::v1::ServiceAccount,
    rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject},
};
use operator_core::{
    name::OperatorName,
    resource::rbac::{self, Permission},
};
use serde_json::Value;

use super::{
    Crd,
    manifest::{Manifest, cluster_metadata, metadata_in},
    permissions,
};
use crate::{
    Error,
    config::{Config, Namespaces, webhooks::CONFIGURATIONS},
    registry::Registry,
};

const READ_VERBS: &[&str] = &["get", "list", "watch"];
const WRITE_VERBS: &[&str] = &["create", "delete", "deletecollection", "patch", "update"];

/// What gives the operator its permissions.
pub(super) struct OperatorAccess {
    /// The ServiceAccount, and then each role followed by its binding.
    pub(super) manifests: Vec<Manifest>,
    /// The permissions that could not be worked out, which the user must check.
    pub(super) warnings: Vec<String>,
}

/// What the command `rbac` prints: the objects of [`for_operator`] as JSON, and its warnings.
pub(crate) fn access(
    config: &Config,
    registry: &Registry,
) -> Result<(Vec<Value>, Vec<String>), Error> {
    let OperatorAccess { manifests, warnings } = for_operator(config, registry)?;
    let objects = manifests.into_iter().map(|manifest| manifest.json).collect();
    Ok((objects, warnings))
}

/// The operator's ServiceAccount, with roles that grant exactly what the operator needs: a
/// ClusterRole for the cluster-wide permissions, and a Role in each namespace for the others. The
/// permissions for the webhook configurations are in a second ClusterRole. That ClusterRole is the
/// owner of the configurations, so deleting it deletes the configurations too.
pub(super) fn for_operator(config: &Config, registry: &Registry) -> Result<OperatorAccess, Error> {
    let operator = &registry.name;
    let own_namespace = config.printed_namespace();
    // A pattern or a selector also matches namespaces that do not exist yet. No Role can be printed
    // for those, so such an operator gets its permissions in all namespaces.
    let scope = config.namespaces.fixed().unwrap_or(Namespaces::All);
    let nothing_discovered = HashMap::new();
    let permissions =
        permissions::needed(config, registry, own_namespace, &scope, &nothing_discovered)?;

    let account = ServiceAccount {
        metadata: metadata_in(operator, own_namespace, &operator.dashed()),
        ..Default::default()
    };
    let roles = OperatorRoles::new(operator, own_namespace);
    let mut manifests = vec![Manifest::built_in(&account)];
    let webhook_role = permissions.webhook_role.as_deref();
    let (for_webhooks, others): (Vec<_>, Vec<_>) =
        permissions.needed.keys().partition(|permission| {
            webhook_role.is_some_and(|role| belongs_in_webhook_role(role, permission))
        });
    for (namespace, rules) in rbac::rules(others) {
        let rules = serde_json::from_value(rules.into()).map_err(Error::setup)?;
        manifests.extend(match namespace {
            Some(namespace) => roles.in_namespace(&namespace, rules),
            None => roles.cluster_wide(rules),
        });
    }
    if let Some(name) = webhook_role {
        let rules: Value = rbac::rules(for_webhooks).into_values().flatten().collect();
        let rules = serde_json::from_value(rules).map_err(Error::setup)?;
        manifests.extend(OperatorRoles { name: name.into(), ..roles }.cluster_wide(rules));
    }
    Ok(OperatorAccess { manifests, warnings: permissions.into_warnings() })
}

/// Whether `permission` belongs in the ClusterRole `webhook_role`: the permission is for a webhook
/// configuration, or for reading that ClusterRole itself.
fn belongs_in_webhook_role(webhook_role: &str, permission: &Permission) -> bool {
    let is_for_configurations = CONFIGURATIONS.contains(&permission.resource.as_str());
    let is_for_role = permission.name.as_deref() == Some(webhook_role);
    permission.namespace.is_none() && (is_for_configurations || is_for_role)
}

/// Builds roles that are bound to one of the operator's ServiceAccounts.
pub(super) struct OperatorRoles<'a> {
    operator: &'a OperatorName,
    /// The name of every role and binding.
    name: String,
    account: Subject,
}

impl<'a> OperatorRoles<'a> {
    fn new(operator: &'a OperatorName, own_namespace: &str) -> Self {
        // The name includes the operator's namespace, so that two installations in different
        // namespaces do not replace each other's bindings.
        let name = format!("{}:{own_namespace}", operator.as_str());
        let account = Subject {
            kind: "ServiceAccount".into(),
            name: operator.dashed(),
            namespace: Some(own_namespace.into()),
            ..Default::default()
        };
        Self { operator, name, account }
    }

    /// Builds roles for a ServiceAccount other than that of the operator's pods. The roles are
    /// named `OPERATOR:NAMESPACE:PURPOSE`.
    pub(super) fn for_account(
        operator: &'a OperatorName,
        own_namespace: &str,
        account: &str,
        purpose: &str,
    ) -> Self {
        let mut roles = Self::new(operator, own_namespace);
        roles.name += &format!(":{purpose}");
        roles.account.name = account.into();
        roles
    }

    /// A Role and its RoleBinding.
    fn in_namespace(&self, namespace: &str, rules: Vec<PolicyRule>) -> [Manifest; 2] {
        let metadata = metadata_in(self.operator, namespace, &self.name);
        let role = Role { metadata: metadata.clone(), rules: Some(rules) };
        let binding = RoleBinding {
            metadata,
            role_ref: self.role_ref("Role"),
            subjects: Some(vec![self.account.clone()]),
        };
        [Manifest::built_in(&role), Manifest::built_in(&binding)]
    }

    /// A ClusterRole and its ClusterRoleBinding.
    pub(super) fn cluster_wide(&self, rules: Vec<PolicyRule>) -> [Manifest; 2] {
        let metadata = cluster_metadata(self.operator, &self.name);
        let role =
            ClusterRole { metadata: metadata.clone(), rules: Some(rules), ..Default::default() };
        let binding = ClusterRoleBinding {
            metadata,
            role_ref: self.role_ref("ClusterRole"),
            subjects: Some(vec![self.account.clone()]),
        };
        [Manifest::built_in(&role), Manifest::built_in(&binding)]
    }

    #[allow(clippy::useless_conversion, reason = "`api_group` is an `Option` from Kubernetes 1.36")]
    fn role_ref(&self, kind: &str) -> RoleRef {
        RoleRef {
            api_group: String::from("rbac.authorization.k8s.io").into(),
            kind: kind.into(),
            name: self.name.clone(),
        }
    }
}

/// A viewer and an editor ClusterRole for the objects of the operator's CRDs.
///
/// Whoever edits these objects makes the operator act with all of its permissions. So the roles are
/// bound to nobody, and are not aggregated into Kubernetes' `view` and `edit` roles.
pub(super) fn for_users(operator: &OperatorName, crds: &[Crd]) -> Vec<Manifest> {
    if crds.is_empty() {
        return Vec::new();
    }
    vec![
        user_role(operator, "viewer", crds, READ_VERBS),
        user_role(operator, "editor", crds, &[READ_VERBS, WRITE_VERBS].concat()),
    ]
}

fn user_role(operator: &OperatorName, suffix: &str, crds: &[Crd], verbs: &[&str]) -> Manifest {
    // The operator's own roles are named `OPERATOR:NAMESPACE`. With a colon here too, an operator
    // in the namespace `viewer` would have two ClusterRoles of the same name.
    let name = format!("{}.{suffix}", operator.as_str());
    Manifest::built_in(&ClusterRole {
        metadata: cluster_metadata(operator, &name),
        rules: Some(crds.iter().map(|crd| rule_for_crd(crd, verbs)).collect()),
        ..Default::default()
    })
}

fn rule_for_crd(crd: &Crd, verbs: &[&str]) -> PolicyRule {
    let mut resources = vec![crd.id.plural.clone()];
    if crd.has_scale() {
        resources.push(format!("{}/scale", crd.id.plural));
    }
    PolicyRule {
        api_groups: Some(vec![crd.id.group.clone()]),
        resources: Some(resources),
        verbs: verbs.iter().copied().map(String::from).collect(),
        ..Default::default()
    }
}
