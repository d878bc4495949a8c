//! Finds the verbs that an operator lacks in order to write roles and bindings.
//!
//! Kubernetes lets nobody hand out a permission that they lack themselves. So any write of a
//! binding, even of an annotation, takes every permission of its role, or else the verb `bind`. A
//! write of a role takes `escalate` likewise. With either verb on every role the operator could make
//! itself the cluster's administrator, so the SDK never grants them. The user declares them.

use operator_core::resource::rbac::Permission;

use super::set::Permissions;
use crate::{config::Namespaces, registry::Registry};

const GROUP: &str = "rbac.authorization.k8s.io";

/// What it takes to write the objects of one resource.
struct Guard {
    plural: &'static str,
    is_namespaced: bool,
    verb: &'static str,
    /// The resources on which the verb can help. The first is the one that is suggested.
    roles: &'static [&'static str],
    /// The Rust type of the first of `roles`.
    role_type: &'static str,
}

const GUARDS: [Guard; 4] = [
    Guard {
        plural: "rolebindings",
        is_namespaced: true,
        verb: "bind",
        roles: &["clusterroles", "roles"],
        role_type: "ClusterRole",
    },
    Guard {
        plural: "clusterrolebindings",
        is_namespaced: false,
        verb: "bind",
        roles: &["clusterroles"],
        role_type: "ClusterRole",
    },
    Guard {
        plural: "roles",
        is_namespaced: true,
        verb: "escalate",
        roles: &["roles"],
        role_type: "Role",
    },
    Guard {
        plural: "clusterroles",
        is_namespaced: false,
        verb: "escalate",
        roles: &["clusterroles"],
        role_type: "ClusterRole",
    },
];

/// Says which verbs the user has yet to declare. Call it once all permissions are collected.
pub(super) fn check(permissions: &mut Permissions, registry: &Registry, namespaces: &Namespaces) {
    for Guard { plural, is_namespaced, verb, roles, role_type } in GUARDS {
        let is_written = has_any(permissions, &["create", "patch", "update"], &[plural]);
        if !is_written || has_any(permissions, &[verb], roles) {
            continue;
        }
        let advice = format!(
            "the operator writes {plural}, which is refused unless it has every permission of that \
             role or the verb `{verb}`; add `#[rbac({role_type}, {verb}, names = [\"the-role\"])]` \
             or the like"
        );
        let is_handled = registry
            .specs()
            .any(|spec| spec.id.group == GROUP && spec.id.plural == plural && spec.is_handled());
        // An operator may well have each permission that it hands out itself. But the objects that
        // it handles are other people's, and can be for any role.
        if !is_handled {
            permissions.warnings.insert(advice);
            continue;
        }
        for namespace in namespaces.to_list(is_namespaced) {
            let permission = Permission {
                namespace: namespace.map(str::to_owned),
                group: GROUP.into(),
                resource: roles[0].into(),
                name: None,
                verb: verb.into(),
            };
            permissions.undeclared.insert(permission, advice.clone());
        }
    }
}

fn has_any(permissions: &Permissions, verbs: &[&str], resources: &[&str]) -> bool {
    permissions.needed.keys().any(|known| {
        known.group == GROUP
            && verbs.contains(&known.verb.as_str())
            && resources.contains(&known.resource.as_str())
    })
}
